#![allow(non_upper_case_globals)]

pub const AUDIT_ARCH: u32 = 0xc000_00b7;

pub const SYS_renameat: i64 = 38;
pub const SYS_sendfile: i64 = 71;

// arm64 lacks these. The filter fails a call with such a number before it looks at any other.
pub const SYS_arch_prctl: i64 = -101;
pub const SYS_chmod: i64 = -102;
pub const SYS_chown: i64 = -103;
pub const SYS_creat: i64 = -104;
pub const SYS_fork: i64 = -105;
pub const SYS_lchown: i64 = -106;
pub const SYS_link: i64 = -107;
pub const SYS_lstat: i64 = -108;
pub const SYS_modify_ldt: i64 = -109;
pub const SYS_open: i64 = -110;
pub const SYS_rename: i64 = -111;
pub const SYS_stat: i64 = -112;
pub const SYS_unlink: i64 = -113;
pub const SYS_utime: i64 = -114;
pub const SYS_utimes: i64 = -115;
pub const SYS_futimesat: i64 = -116;
