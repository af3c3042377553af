//! What programs have learnt from CPUID.

use std::arch::x86_64::__cpuid_count;

use crate::arch::Cpu;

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

pub fn read_cpu() -> Cpu {
    // CPUID is slow under a hypervisor, so each leaf is asked once.
    let leaves = [1, 7, 0x8000_0001].map(|leaf| (leaf, __cpuid_count(leaf, 0)));
    let has = |&&(_, leaf, register, bit): &&(&str, u32, usize, u32)| {
        leaves.iter().any(|(n, r)| *n == leaf && [r.eax, r.ebx, r.ecx, r.edx][register] >> bit & 1 == 1)
    };
    let features = FEATURES.iter().filter(has).map(|feature| feature.0.to_owned()).collect();
    Cpu { features, saved_state_bytes: __cpuid_count(0xd, 0).ebx }
}
