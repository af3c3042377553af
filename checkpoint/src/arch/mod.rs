//! Everything that is particular to a processor: registers, CPU features, and the code that runs in other processes.
//!
//! Each processor's module has the items below. [`Registers`] show a thread in a system call as x86-64's kernel does:
//! just after the call's instruction, with the call's number and arguments, and a result that may ask for a restart.

#![allow(unsafe_code)]

#[cfg_attr(target_arch = "x86_64", path = "x86_64/mod.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64/mod.rs")]
mod native;

pub use native::code::{CODE_BYTES, enter, has_finished};
pub use native::detour::{DetourFrame, Prelude, detour_for};
pub use native::thread::{Kept, confirm_call, extended_registers, put_back, set_extended_registers, take_over};
pub use native::{EpollEvent, GUARDED_CODE, INVENTORY, Registers, address_space_end, calls, stub};
use serde::{Deserialize, Serialize};

#[cfg(not(all(target_os = "linux", target_endian = "little", any(target_arch = "x86_64", target_arch = "aarch64"))))]
compile_error!("coppice needs Linux on x86-64 or arm64");

// SAFETY: each processor's `code.rs` defines this symbol as exactly that many read-only bytes.
unsafe extern "C" {
    safe static coppice_foreign_code: [u8; CODE_BYTES];
}

/// The code that is copied into other processes.
pub fn code() -> &'static [u8; CODE_BYTES] {
    &coppice_foreign_code
}

/// When a call follows its prelude. Otherwise the prelude's result is its own.
pub enum FollowUp {
    /// Once the prelude has transferred that many bytes.
    AfterAllOf(u64),
    Never,
    /// Once the prelude, a `poll`, has found its file ready. If that times out, the result is `EAGAIN`.
    WhenReady,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cpu {
    pub features: Vec<String>,
    /// Programs size their own register save areas by this, once, as they start.
    pub saved_state_bytes: u32,
}

impl Cpu {
    pub fn this() -> &'static Self {
        static THIS: std::sync::LazyLock<Cpu> = std::sync::LazyLock::new(native::cpu::read_cpu);
        &THIS
    }

    /// Why programs that started on `self` can't go on here.
    pub fn obstacle_on(&self, here: &Self) -> Option<String> {
        let missing: Vec<_> = self.features.iter().filter(|name| !here.features.contains(name)).cloned().collect();
        if !missing.is_empty() {
            return Some(format!("its programs started on a CPU with {}, which this one lacks", missing.join(", ")));
        }
        (self.saved_state_bytes != here.saved_state_bytes).then(|| {
            let (theirs, ours) = (self.saved_state_bytes, here.saved_state_bytes);
            format!("its programs started on a CPU that saves {theirs} bytes of registers, and this one saves {ours}")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Cpu;

    #[test]
    fn only_a_lesser_cpu_is_refused_and_by_name() {
        let cpu = |features: &[&str]| Cpu {
            features: features.iter().map(|name| name.to_string()).collect(),
            saved_state_bytes: 832,
        };
        let (lesser, greater) = (cpu(&["avx"]), cpu(&["avx", "avx2", "fma"]));
        assert!(greater.obstacle_on(&lesser).is_some_and(|why| why.contains("avx2, fma")));
        assert_eq!(lesser.obstacle_on(&greater), None);
    }
}
