pub use libc::{
    SYS_arch_prctl, SYS_chmod, SYS_chown, SYS_creat, SYS_fork, SYS_futimesat, SYS_lchown, SYS_link, SYS_lstat,
    SYS_modify_ldt, SYS_open, SYS_rename, SYS_renameat, SYS_sendfile, SYS_stat, SYS_unlink, SYS_utime, SYS_utimes,
};

pub const AUDIT_ARCH: u32 = 0xc000_003e;
