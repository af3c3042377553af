//! The register sets beyond the general one: floating point, SVE, SME, the thread pointer, and the keys that sign pointers.

use std::io;

use bytemuck::{Pod, Zeroable};

use crate::sys::ptrace::Tracee;

const FPSIMD: u32 = 2;
const TLS: u32 = 0x401;
const SVE: u32 = 0x405;
const ADDRESS_KEYS: u32 = 0x407;
const GENERIC_KEY: u32 = 0x408;
const ENABLED_KEYS: u32 = 0x40a;
const STREAMING_SVE: u32 = 0x40b;
const ZA: u32 = 0x40c;
const ZT: u32 = 0x40d;
const FPMR: u32 = 0x40e;

/// No set of a fixed size is larger.
const MAX_FIXED_BYTES: usize = 1024;

/// Each set with its bytes, in the order in which they are written.
pub type Sets = Vec<(u32, Vec<u8>)>;

/// What a set starts with whose size goes by the length of the vectors.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    size: u32,
    max_size: u32,
    lengths: [u16; 2],
    flags: u16,
    reserved: u16,
}

/// Reads a register set. None for one that this processor or kernel lacks.
fn read(tracee: Tracee, set: u32, most: usize) -> io::Result<Option<(u32, Vec<u8>)>> {
    let mut bytes = vec![0; most];
    match tracee.register_set(set, &mut bytes) {
        Ok(used) => Ok(Some((set, bytes[..used].to_vec()))),
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(None),
        Err(error) => Err(error),
    }
}

fn read_if_in_use(tracee: Tracee, set: u32) -> io::Result<Option<(u32, Vec<u8>)>> {
    const HAS_WHOLE_VECTORS: u16 = 1;
    let Some((_, bytes)) = read(tracee, set, size_of::<Header>())? else { return Ok(None) };
    let Header { size, flags, .. } = bytemuck::pod_read_unaligned(&bytes);
    let is_in_use = size as usize > size_of::<Header>() && (set == ZA || flags & HAS_WHOLE_VECTORS != 0);
    if is_in_use { read(tracee, set, size as usize) } else { Ok(None) }
}

/// What any system call would destroy: it cuts the vectors to 128 bits, and leaves streaming mode.
pub fn volatile(tracee: Tracee) -> io::Result<Sets> {
    match read_if_in_use(tracee, STREAMING_SVE)? {
        Some(streaming) => Ok([streaming].into_iter().chain(read(tracee, FPMR, MAX_FIXED_BYTES)?).collect()),
        None => Ok(Vec::from_iter(read_if_in_use(tracee, SVE)?)),
    }
}

/// What outlasts a system call.
pub fn lasting(tracee: Tracee) -> io::Result<Sets> {
    let mut sets = Vec::from_iter(read_if_in_use(tracee, ZA)?);
    let with_za = (!sets.is_empty()).then_some(ZT);
    for set in with_za.into_iter().chain([FPSIMD, FPMR, TLS, ADDRESS_KEYS, GENERIC_KEY, ENABLED_KEYS]) {
        sets.extend(read(tracee, set, MAX_FIXED_BYTES)?);
    }
    Ok(sets)
}

pub fn write(tracee: Tracee, sets: &Sets) -> io::Result<()> {
    sets.iter().try_for_each(|(set, bytes)| tracee.set_register_set(*set, bytes))
}

/// The bytes in a vector, for each extension that this processor has.
pub fn lengths() -> impl Iterator<Item = (&'static str, i32)> {
    const PR_SVE_GET_VL: i32 = 51;
    const PR_SME_GET_VL: i32 = 64;
    [("sve", PR_SVE_GET_VL), ("sme", PR_SME_GET_VL)].into_iter().filter_map(|(name, option)| {
        // SAFETY: only numbers are passed.
        let answer = unsafe { libc::prctl(option, 0u64, 0u64, 0u64, 0u64) };
        (answer > 0).then_some((name, answer & 0xffff))
    })
}
