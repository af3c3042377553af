//! Everything that is particular to x86-64: registers, CPU features, and the code that runs in other processes.

#![allow(unsafe_code)]

pub mod stub;

use std::arch::x86_64::__cpuid_count;

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("coppice needs Linux on x86-64");

pub const PAGE: u64 = 4096;
pub const HUGE_PAGE: u64 = 2 << 20;
pub const ADDRESS_SPACE_END: u64 = 0x7fff_ffff_f000;
/// The register set that holds floating-point, vector and protection-key state.
pub const NT_X86_XSTATE: usize = 0x202;
/// Leaf functions may keep data this far below the stack pointer.
const RED_ZONE: u64 = 128;
const CODE_SEGMENT_64: u64 = 0x33;

/// The kernel's `epoll_event`, which only here has no padding.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub struct EpollEvent {
    pub events: u32,
    pub data: u64,
}

/// The kernel's `user_regs_struct`.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable, Serialize, Deserialize)]
#[repr(transparent)]
pub struct Registers([u64; 27]);

const R12: usize = 3;
const RBX: usize = 5;
const RAX: usize = 10;
const ORIG_RAX: usize = 15;
const RIP: usize = 16;
const CS: usize = 17;
const EFLAGS: usize = 18;
const RSP: usize = 19;
/// rdi, rsi, rdx, r10, r8, r9
const ARGUMENTS: [usize; 6] = [14, 13, 12, 7, 9, 8];

impl Registers {
    pub fn ip(&self) -> u64 {
        self.0[RIP]
    }

    pub fn set_ip(&mut self, ip: u64) {
        self.0[RIP] = ip;
    }

    pub fn sp(&self) -> u64 {
        self.0[RSP]
    }

    pub fn is_64_bit(&self) -> bool {
        self.0[CS] == CODE_SEGMENT_64
    }

    /// The system call that the thread was stopped on its way out of.
    pub fn syscall(&self) -> Option<i64> {
        Some(self.0[ORIG_RAX] as i64).filter(|number| *number >= 0)
    }

    pub fn set_syscall(&mut self, number: i64) {
        self.0[ORIG_RAX] = number as u64;
    }

    pub fn result(&self) -> i64 {
        self.0[RAX] as i64
    }

    pub fn set_result(&mut self, result: i64) {
        self.0[RAX] = result as u64;
    }

    /// Ends the system call with this result, whatever would have become of it.
    pub fn finish_call(&mut self, result: i64) {
        self.set_result(result);
        self.set_syscall(-1);
    }

    pub fn arguments(&self) -> [u64; 6] {
        ARGUMENTS.map(|register| self.0[register])
    }

    pub fn set_argument(&mut self, index: usize, value: u64) {
        self.0[ARGUMENTS[index]] = value;
    }

    /// These registers, changed to run the calls at `calls` with the runner in `code`.
    pub fn running(mut self, code: u64, calls: u64) -> Self {
        const TRAP_FLAG: u64 = 1 << 8;
        self.0[RIP] = code + DETOUR_BYTES;
        self.0[RBX] = calls;
        self.0[R12] = 0;
        self.0[EFLAGS] &= !TRAP_FLAG;
        self.set_syscall(-1);
        self
    }

    /// Whether the thread is in a system call that it made from the detour in `code`.
    pub fn is_on_detour(&self, code: u64) -> bool {
        self.ip() == code + SYSCALL_BYTES
    }

    /// Moves an interrupted system call to the detour. The returned frame belongs at the new stack pointer.
    pub fn take_detour(&mut self, code: u64) -> DetourFrame {
        let [a, b, c, d, ..] = self.arguments();
        let frame = DetourFrame { operand: [0; 2], done: 0, arguments: [a, b, c, d], return_to: self.ip() };
        self.0[RSP] -= RED_ZONE + size_of::<DetourFrame>() as u64;
        self.0[RIP] = code + SYSCALL_BYTES;
        frame
    }

    /// Of a thread on the detour: makes its call the sequel of another. The prelude belongs at the new stack pointer.
    pub fn take_prelude(&mut self, code: u64, sequel: FollowUp, prelude: &mut Prelude) {
        let (offset, expected) = match sequel {
            FollowUp::AfterAllOf(bytes) => (AFTER_TRANSFER, bytes.min(i32::MAX as u64)),
            // No call transfers that many.
            FollowUp::Never => (AFTER_TRANSFER, i32::MAX as u64),
            FollowUp::WhenReady => (AFTER_POLL, 0),
        };
        let frame = DetourFrame { return_to: code + offset, ..self.take_detour(code) };
        *prelude = Prelude { frame, expected, number: self.0[ORIG_RAX], ..*prelude };
    }

    /// The address of one of the headers of the prelude that was just taken.
    pub fn prelude_header(&self, index: usize) -> u64 {
        self.sp() + (size_of::<DetourFrame>() + index * size_of::<[u64; 7]>()) as u64
    }
}

/// Lets a system call be made again with other arguments, and then puts the original ones back.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct DetourFrame {
    /// Room for a `timespec`, `iovec` or `pollfd` that an argument can point to.
    pub operand: [u64; 2],
    /// Bytes already transferred, which are added to the result.
    pub done: u64,
    pub arguments: [u64; 4],
    return_to: u64,
}

/// A second frame below a detour's, for a call that is made first. The rest fills the red zone between the two.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Prelude {
    pub frame: DetourFrame,
    /// Room for a `msghdr` for each call.
    pub headers: [[u64; 7]; 2],
    expected: u64,
    /// The sequel's system call.
    number: u64,
}

const _: () = assert!(size_of::<Prelude>() == size_of::<DetourFrame>() + RED_ZONE as usize);

/// When a call follows its prelude. Otherwise the prelude's result is its own.
pub enum FollowUp {
    /// Once the prelude has transferred that many bytes.
    AfterAllOf(u64),
    Never,
    /// Once the prelude, a `poll`, has found its file ready. If that times out, the result is `EAGAIN`.
    WhenReady,
}

const SYSCALL_BYTES: u64 = 2;
// Stored threads are at these offsets, and at that of the detour's `syscall`, so none of them may change.
const AFTER_TRANSFER: u64 = 32;
const AFTER_POLL: u64 = 50;
const DETOUR_BYTES: u64 = 64;
pub const CODE_BYTES: usize = 192;

// Position-independent, and copied into other processes. The detour comes first, with the two ends of a prelude. The runner
// then makes the calls of a `script::Call` array at rbx without touching the stack. r12 is where a failure goes.
std::arch::global_asm!(
    ".pushsection .rodata",
    ".globl coppice_foreign_code",
    ".hidden coppice_foreign_code",
    "coppice_foreign_code:",
    "7:  syscall",
    "8:  mov rcx, [rsp + 16]",
    "    jrcxz 3f",
    "    test rax, rax",
    "    jns 2f",
    "    xor eax, eax",
    "2:  add rax, rcx",
    "3:  lea rsp, [rsp + 24]",
    "    pop rdi",
    "    pop rsi",
    "    pop rdx",
    "    pop r10",
    "    ret {red_zone}",
    ".org coppice_foreign_code + {after_transfer}",
    "    cmp eax, [rsp - 16]",
    "    jne 8b",
    "    add [rsp + 16], rax",
    "9:  mov eax, [rsp - 8]",
    "    jmp 7b",
    ".org coppice_foreign_code + {after_poll}",
    "    test eax, eax",
    "    jg 9b",
    "    js 8b",
    "    sub rax, {again}",
    "    jmp 8b",
    ".org coppice_foreign_code + {detour_bytes}",
    "2:  mov eax, [rbx]",
    "    mov rdi, [rbx + 8]",
    "    mov rsi, [rbx + 16]",
    "    mov rdx, [rbx + 24]",
    "    mov r10, [rbx + 32]",
    "    mov r8, [rbx + 40]",
    "    mov r9, [rbx + 48]",
    "    cmp eax, {copy}",
    "    je 4f",
    "    cmp eax, {stop}",
    "    je 6f",
    "    syscall",
    "    test rax, rax",
    "    jnz 3f",
    // A new thread finds its own calls at its stack pointer.
    "    cmp dword ptr [rbx], {clone3}",
    "    jne 3f",
    "    mov rbx, rsp",
    "    jmp 2b",
    "3:  mov [rbx + 56], rax",
    "    cmp rax, -4095",
    "    jb 5f",
    "    cmp dword ptr [rbx + 4], 0",
    "    jne 5f",
    "    mov [r12 + 16], rbx",
    "    mov rbx, r12",
    "    jmp 2b",
    "4:  mov rcx, rdx",
    "    cld",
    "    rep movsb",
    "5:  add rbx, 64",
    "    jmp 2b",
    "6:  mov eax, {gettid}",
    "    syscall",
    "    mov edi, eax",
    "    mov eax, {tkill}",
    "    syscall",
    "    ud2",
    ".org coppice_foreign_code + {code_bytes}",
    ".popsection",
    red_zone = const RED_ZONE,
    after_transfer = const AFTER_TRANSFER,
    after_poll = const AFTER_POLL,
    again = const libc::EAGAIN,
    detour_bytes = const DETOUR_BYTES,
    code_bytes = const CODE_BYTES,
    copy = const crate::script::COPY,
    stop = const crate::script::STOP,
    clone3 = const libc::SYS_clone3,
    gettid = const libc::SYS_gettid,
    tkill = const libc::SYS_tkill,
);

// SAFETY: the assembly above defines this symbol as exactly that many read-only bytes.
unsafe extern "C" {
    safe static coppice_foreign_code: [u8; CODE_BYTES];
}

pub fn code() -> &'static [u8; CODE_BYTES] {
    &coppice_foreign_code
}

/// Whether a thread has just sent itself the signal that ends a batch.
pub fn has_finished(registers: &Registers, code: u64) -> bool {
    registers.syscall() == Some(libc::SYS_tkill) && (code..code + CODE_BYTES as u64).contains(&registers.ip())
}

/// Leaves this program for good, to run the calls at `calls`.
///
/// # Safety
/// `code` must be an executable copy of [`code`], and the other two must be arrays of calls.
pub unsafe fn enter(code: u64, calls: u64, on_failure: u64) -> ! {
    // SAFETY: the caller vouches for the addresses. rbx can be overwritten because nothing returns.
    unsafe {
        std::arch::asm!(
            "mov rbx, rsi", "jmp rax",
            in("rax") code + DETOUR_BYTES, in("rsi") calls, in("r12") on_failure, options(noreturn)
        )
    }
}

/// The instruction sets that programs pick their code by, as (name, CPUID leaf, register, bit).
const FEATURES: &[(&str, u32, usize, u32)] = &[
    ("sse3", 1, 2, 0),
    ("pclmulqdq", 1, 2, 1),
    ("ssse3", 1, 2, 9),
    ("fma", 1, 2, 12),
    ("cx16", 1, 2, 13),
    ("sse4_1", 1, 2, 19),
    ("sse4_2", 1, 2, 20),
    ("movbe", 1, 2, 22),
    ("popcnt", 1, 2, 23),
    ("aes", 1, 2, 25),
    ("xsave", 1, 2, 26),
    ("avx", 1, 2, 28),
    ("f16c", 1, 2, 29),
    ("rdrand", 1, 2, 30),
    ("bmi1", 7, 1, 3),
    ("avx2", 7, 1, 5),
    ("bmi2", 7, 1, 8),
    ("rtm", 7, 1, 11),
    ("avx512f", 7, 1, 16),
    ("avx512dq", 7, 1, 17),
    ("rdseed", 7, 1, 18),
    ("adx", 7, 1, 19),
    ("avx512ifma", 7, 1, 21),
    ("avx512cd", 7, 1, 28),
    ("sha_ni", 7, 1, 29),
    ("avx512bw", 7, 1, 30),
    ("avx512vl", 7, 1, 31),
    ("avx512vbmi", 7, 2, 1),
    ("ospke", 7, 2, 4),
    ("avx512_vbmi2", 7, 2, 6),
    ("gfni", 7, 2, 8),
    ("vaes", 7, 2, 9),
    ("vpclmulqdq", 7, 2, 10),
    ("avx512_vnni", 7, 2, 11),
    ("avx512_bitalg", 7, 2, 12),
    ("avx512_vpopcntdq", 7, 2, 14),
    ("rdpid", 7, 2, 22),
    ("avx512_fp16", 7, 3, 23),
    ("amx_tile", 7, 3, 24),
    ("abm", 0x8000_0001, 2, 5),
    ("sse4a", 0x8000_0001, 2, 6),
];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cpu {
    pub features: Vec<String>,
    /// Programs size their own register save areas by this, once, as they start.
    pub saved_state_bytes: u32,
}

impl Cpu {
    pub fn this() -> &'static Self {
        static THIS: std::sync::LazyLock<Cpu> = std::sync::LazyLock::new(|| {
            // CPUID is slow under a hypervisor, so each leaf is asked once.
            let leaves = [1, 7, 0x8000_0001].map(|leaf| (leaf, __cpuid_count(leaf, 0)));
            let has = |&&(_, leaf, register, bit): &&(&str, u32, usize, u32)| {
                leaves.iter().any(|(n, r)| *n == leaf && [r.eax, r.ebx, r.ecx, r.edx][register] >> bit & 1 == 1)
            };
            let features = FEATURES.iter().filter(has).map(|feature| feature.0.to_owned()).collect();
            Cpu { features, saved_state_bytes: __cpuid_count(0xd, 0).ebx }
        });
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
