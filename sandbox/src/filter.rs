//! The seccomp filter. It refuses what would reach beyond the sandbox, turns away what can't be captured with the
//! error that makes programs fall back, and sends a few calls to the mediator.

use std::ops::Range;
use std::os::fd::OwnedFd;

use anyhow::Result;
use coppice_trace::IdMap;
use libc::*;
use serde::{Deserialize, Serialize};

use crate::arch::{
    AUDIT_ARCH, SYS_arch_prctl, SYS_chmod, SYS_chown, SYS_creat, SYS_fork, SYS_futimesat, SYS_lchown, SYS_link,
    SYS_lstat, SYS_modify_ldt, SYS_open, SYS_rename, SYS_renameat, SYS_stat, SYS_unlink, SYS_utime, SYS_utimes,
};
use crate::sys;

/// What differs between one sandbox's filter and another's.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rules {
    /// A filter can't read `clone3`'s flags, so only a call with this secret as its third argument goes through.
    /// As the sixth, it keeps a call that confines a thread or would be noted from the mediator. Its high word, above
    /// the descriptor, does that for `mmap`.
    pub pass: u64,
    /// Likewise for `userfaultfd`, as its second argument.
    pub userfaultfd_pass: u64,
    /// The fifth argument of a signal stub's calls.
    pub stub_pass: u64,
    /// `stat` calls from this code go to the mediator.
    pub aliased_code: Vec<Range<u64>>,
    /// Whether the layers have hard links, which a first write would split.
    pub has_hard_links: bool,
    /// Whether the aliased code is half-way through reading a folder.
    pub has_listings: bool,
    /// Calls that name a user or group which the sandbox lacks go to the mediator.
    pub ids: IdMap,
    /// Whether services run beside the main one, each with an address of its own.
    pub has_sidecars: bool,
    /// Whether a step could capture guard pages. Otherwise programs find the kernel too old to make them.
    pub allows_guard_pages: bool,
    pub unnoted: Unnoted,
}

/// For the calls that set one of many things: the choices that a step needn't hear of. Others go to the mediator.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Unnoted {
    /// By level.
    pub socket_options: Vec<(u32, Vec<u32>)>,
    pub prctl: Vec<u32>,
    pub arch_prctl: Vec<u32>,
    pub fcntl: Vec<u32>,
}

pub(crate) const SYS_FCHMODAT2: c_long = 452;
pub(crate) const SYS_MSEAL: c_long = 462;
const SYS_SETXATTRAT: c_long = 463;
const SYS_REMOVEXATTRAT: c_long = 466;
const SYS_OPEN_TREE_ATTR: c_long = 467;
const SYS_LSM_SET_SELF_ATTR: c_long = 460;
const SYS_MAP_SHADOW_STACK: c_long = 453;
/// The newest call whose effects are known. A later one might leave something that no step would see.
const SYS_FILE_SETATTR: u32 = 469;
const MADV_GUARD_INSTALL: u32 = 102;
const MAP_DROPPABLE: u32 = 8;
pub(crate) const LASTING_FLAGS: u32 = (MAP_GROWSDOWN | MAP_LOCKED | MAP_HUGETLB) as u32 | MAP_DROPPABLE;
const NEW_NAMESPACES: c_int =
    CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWNET | CLONE_NEWIPC | CLONE_NEWUTS | CLONE_NEWCGROUP;

const FORBIDDEN: &[c_long] = &[
    SYS_mount,
    SYS_umount2,
    SYS_pivot_root,
    SYS_fsopen,
    SYS_fsconfig,
    SYS_fsmount,
    SYS_fspick,
    SYS_move_mount,
    SYS_open_tree,
    SYS_OPEN_TREE_ATTR,
    SYS_mount_setattr,
    SYS_open_by_handle_at,
    SYS_bpf,
    SYS_perf_event_open,
    SYS_syslog,
    SYS_reboot,
    SYS_quotactl,
    SYS_quotactl_fd,
    SYS_fanotify_init,
];
/// Keyrings are shared with the host, and the mediator follows only the older calls for attributes. The rest can't be captured.
const ABSENT: &[c_long] = &[
    SYS_SETXATTRAT,
    SYS_REMOVEXATTRAT,
    SYS_keyctl,
    SYS_add_key,
    SYS_request_key,
    SYS_io_uring_setup,
    SYS_io_uring_enter,
    SYS_io_uring_register,
    SYS_memfd_secret,
    SYS_modify_ldt,
    SYS_pkey_alloc,
    SYS_mbind,
    SYS_set_mempolicy_home_node,
    SYS_LSM_SET_SELF_ATTR,
    SYS_MAP_SHADOW_STACK,
];
/// A step has to hear of each of these.
pub(crate) const NOTED: [c_long; 5] = [SYS_ioprio_set, SYS_set_mempolicy, SYS_io_submit, SYS_io_destroy, SYS_mq_notify];
const MEDIATED: &[c_long] = &[
    SYS_rename,
    SYS_renameat,
    SYS_renameat2,
    SYS_link,
    SYS_linkat,
    SYS_creat,
    SYS_openat2,
    SYS_truncate,
    SYS_chroot,
    SYS_inotify_add_watch,
    SYS_mlock,
    SYS_mlock2,
    SYS_munlock,
    SYS_mlockall,
    SYS_munlockall,
    SYS_MSEAL,
    SYS_fork,
    SYS_shmat,
    SYS_process_madvise,
];
/// Advice that changes no flag of a mapping, and no other mapping's bytes.
const PASSING_ADVICE: [c_int; 11] = [
    MADV_DONTNEED,
    MADV_FREE,
    MADV_WILLNEED,
    MADV_COLD,
    MADV_PAGEOUT,
    MADV_POPULATE_READ,
    MADV_POPULATE_WRITE,
    MADV_DONTNEED_LOCKED,
    MADV_COLLAPSE,
    MADV_GUARD_INSTALL as c_int,
    MADV_GUARD_INSTALL as c_int + 1,
];
pub(crate) const STATS: [c_long; 5] = [SYS_stat, SYS_lstat, SYS_fstat, SYS_newfstatat, SYS_statx];
pub(crate) const FILE_CHANGES: &[c_long] = &[
    SYS_unlink,
    SYS_unlinkat,
    SYS_chmod,
    SYS_fchmod,
    SYS_fchmodat,
    SYS_FCHMODAT2,
    SYS_chown,
    SYS_lchown,
    SYS_fchown,
    SYS_fchownat,
    SYS_utime,
    SYS_utimes,
    SYS_futimesat,
    SYS_utimensat,
    SYS_setxattr,
    SYS_lsetxattr,
    SYS_fsetxattr,
    SYS_removexattr,
    SYS_lremovexattr,
    SYS_fremovexattr,
];

pub(crate) const WRITING: c_int = O_WRONLY | O_RDWR | O_TRUNC;

/// Each call with the arguments that are uids, and those that are gids.
pub(crate) const ID_CHANGES: [(c_long, &[u32], &[u32]); 10] = [
    (SYS_chown, &[1], &[2]),
    (SYS_lchown, &[1], &[2]),
    (SYS_fchown, &[1], &[2]),
    (SYS_fchownat, &[2], &[3]),
    (SYS_setuid, &[0], &[]),
    (SYS_setreuid, &[0, 1], &[]),
    (SYS_setresuid, &[0, 1, 2], &[]),
    (SYS_setgid, &[], &[0]),
    (SYS_setregid, &[], &[0, 1]),
    (SYS_setresgid, &[], &[0, 1, 2]),
];

type Code = Vec<sock_filter>;

fn instruction(code: u32, k: u32, jt: usize, jf: usize) -> sock_filter {
    let short = |jump: usize| u8::try_from(jump).expect("no block is that long");
    sock_filter { code: code as u16, jt: short(jt), jf: short(jf), k }
}

/// The words of `seccomp_data`.
#[derive(Clone, Copy)]
enum Word {
    Number,
    Architecture,
    AddressLow,
    AddressHigh,
    Low(u32),
    High(u32),
}

fn load(word: Word) -> Code {
    let offset = match word {
        Word::Number => 0,
        Word::Architecture => 4,
        Word::AddressLow => 8,
        Word::AddressHigh => 12,
        Word::Low(argument) => 16 + 8 * argument,
        Word::High(argument) => 20 + 8 * argument,
    };
    vec![instruction(BPF_LD | BPF_W | BPF_ABS, offset, 0, 0)]
}

fn verdict(action: u32) -> Code {
    vec![instruction(BPF_RET | BPF_K, action, 0, 0)]
}

fn fail(errno: c_int) -> Code {
    verdict(SECCOMP_RET_ERRNO | errno as u32)
}

/// Runs `then` if the loaded word passes `test` against `value`, and otherwise skips it.
fn when(test: u32, value: u32, then: Code) -> Code {
    [vec![instruction(BPF_JMP | test | BPF_K, value, 0, then.len())], then].concat()
}

fn unless(test: u32, value: u32, then: Code) -> Code {
    [vec![instruction(BPF_JMP | test | BPF_K, value, then.len(), 0)], then].concat()
}

fn among(values: impl IntoIterator<Item = impl Into<i64>>, then: Code) -> Code {
    let values: Vec<_> = values.into_iter().map(|value| value.into() as u32).collect();
    let test = |(index, value): (usize, &u32)| {
        let later = values.len() - 1 - index;
        instruction(BPF_JMP | BPF_JEQ | BPF_K, *value, later, if later == 0 { then.len() } else { 0 })
    };
    [values.iter().enumerate().map(test).collect(), then.clone()].concat()
}

fn program(rules: &Rules) -> Code {
    let (allow, mediate) = (|| verdict(SECCOMP_RET_ALLOW), || verdict(SECCOMP_RET_USER_NOTIF));
    // Looks at one call's arguments, and allows it if `checks` come to no verdict.
    let on = |number: c_long, checks: &[Code]| when(BPF_JEQ, number as u32, [checks.concat(), allow()].concat());
    let with_flags =
        |number, argument, flags: u32, then| on(number, &[load(Word::Low(argument)), when(BPF_JSET, flags, then)]);
    let unless_passed = |argument, pass: u64, then: Code| {
        let half = |word, value: u64| [load(word), unless(BPF_JEQ, value as u32, then.clone())].concat();
        [half(Word::Low(argument), pass), half(Word::High(argument), pass >> 32), allow()].concat()
    };
    let with_pass = |number, argument, pass| on(number, &[unless_passed(argument, pass, fail(ENOSYS))]);
    let opening = |number, flags| {
        // Neither way of making a new file can write to an old one.
        let is_new = [
            when(BPF_JSET, (O_TMPFILE & !O_DIRECTORY) as u32, allow()),
            when(BPF_JSET, O_CREAT as u32, when(BPF_JSET, O_EXCL as u32, allow())),
        ];
        on(number, &[load(Word::Low(flags)), is_new.concat(), when(BPF_JSET, WRITING as u32, mediate())])
    };
    let from_stub = |then| {
        let high = [load(Word::High(4)), when(BPF_JEQ, (rules.stub_pass >> 32) as u32, then)].concat();
        [load(Word::Low(4)), when(BPF_JEQ, rules.stub_pass as u32, high)].concat()
    };
    let unless_ours = || unless_passed(5, rules.pass, mediate());
    let unless_protocol =
        |protocol: c_int| [load(Word::Low(2)), when(BPF_JEQ, protocol as u32, fail(EPROTONOSUPPORT)), allow()].concat();
    let unless_among = |argument, choices: &[u32]| {
        [load(Word::Low(argument)), among(choices.iter().copied(), allow()), unless_ours()].concat()
    };
    let Unnoted { socket_options, prctl, arch_prctl, fcntl } = &rules.unnoted;
    let at_level = |(level, names): &(u32, Vec<u32>)| {
        when(BPF_JEQ, *level, [load(Word::Low(2)), among(names.iter().copied(), allow()), load(Word::Low(1))].concat())
    };
    let no_guards = (!rules.allows_guard_pages).then(|| when(BPF_JEQ, MADV_GUARD_INSTALL, fail(EINVAL)));
    let mut parts = vec![
        load(Word::Architecture),
        unless(BPF_JEQ, AUDIT_ARCH, fail(ENOSYS)),
        load(Word::Number),
        // The calls of x32 have higher numbers too.
        when(BPF_JGT, SYS_FILE_SETATTR, fail(ENOSYS)),
        on(
            SYS_mmap,
            &[
                load(Word::High(4)),
                when(BPF_JEQ, (rules.pass >> 32) as u32, allow()),
                load(Word::Low(3)),
                when(BPF_JSET, LASTING_FLAGS, mediate()),
                when(BPF_JSET, MAP_ANONYMOUS as u32, allow()),
                when(BPF_JSET, MAP_SHARED as u32, mediate()),
            ],
        ),
        opening(SYS_openat, 2),
        opening(SYS_open, 1),
        on(SYS_rt_sigaction, &[from_stub(allow()), mediate()]),
        on(SYS_restart_syscall, &[from_stub(mediate())]),
        on(SYS_fcntl, &[unless_among(1, fcntl)]),
        on(
            SYS_madvise,
            &[load(Word::Low(2)), no_guards.unwrap_or_default(), among(PASSING_ADVICE, allow()), unless_ours()],
        ),
        on(SYS_setsockopt, &[load(Word::Low(1)), socket_options.iter().flat_map(at_level).collect(), unless_ours()]),
        // A child with page tables of its own, or a second mapping, could write to shared memory and be gone by the next step.
        on(
            SYS_clone,
            &[
                load(Word::Low(0)),
                when(BPF_JSET, NEW_NAMESPACES as u32, fail(EPERM)),
                unless(BPF_JSET, CLONE_VM as u32, mediate()),
            ],
        ),
        on(
            SYS_mremap,
            &[
                load(Word::Low(3)),
                when(BPF_JSET, MREMAP_DONTUNMAP as u32, mediate()),
                load(Word::Low(1)),
                when(BPF_JEQ, 0, [load(Word::High(1)), when(BPF_JEQ, 0, mediate())].concat()),
            ],
        ),
        // A restore makes and joins a time namespace. That takes a capability which no program in a sandbox has.
        with_flags(SYS_unshare, 0, NEW_NAMESPACES as u32, fail(EPERM)),
        on(SYS_setns, &[load(Word::Low(1)), unless(BPF_JEQ, CLONE_NEWTIME as u32, fail(EPERM))]),
        with_pass(SYS_clone3, 2, rules.pass),
        with_pass(SYS_userfaultfd, 1, rules.userfaultfd_pass),
        on(
            SYS_prctl,
            &[load(Word::Low(0)), when(BPF_JEQ, PR_SET_SECCOMP as u32, unless_ours()), unless_among(0, prctl)],
        ),
        on(SYS_seccomp, &[load(Word::Low(0)), when(BPF_JEQ, SECCOMP_SET_MODE_FILTER, unless_ours())]),
        on(SYS_landlock_create_ruleset, &[load(Word::Low(2)), when(BPF_JEQ, 0, unless_ours())]),
        among([SYS_landlock_add_rule, SYS_landlock_restrict_self], unless_ours()),
        on(SYS_arch_prctl, &[unless_among(0, arch_prctl)]),
        // This one is noted even with the pass, which a restore gives it to get by the program's own filters.
        among([SYS_mq_notify], mediate()),
        among(NOTED, unless_ours()),
        on(
            SYS_socket,
            &[
                load(Word::Low(0)),
                among([AF_INET, AF_INET6], unless_protocol(IPPROTO_MPTCP)),
                when(BPF_JEQ, AF_NETLINK as u32, unless_protocol(NETLINK_AUDIT)),
                // Other families, such as vsock, know no network namespace.
                unless(BPF_JEQ, AF_UNIX as u32, fail(EAFNOSUPPORT)),
            ],
        ),
        among(FORBIDDEN.iter().copied(), fail(EPERM)),
        among(ABSENT.iter().copied(), fail(ENOSYS)),
        among(MEDIATED.iter().copied(), mediate()),
    ];
    parts.extend(rules.has_sidecars.then(|| among([SYS_bind, SYS_connect], mediate())));
    // With one user, files have nominal owners.
    if let IdMap::Sole(_) = rules.ids {
        let changes = [SYS_chown, SYS_lchown, SYS_fchown, SYS_fchownat, SYS_setxattr, SYS_lsetxattr, SYS_fsetxattr];
        let removals = [SYS_removexattr, SYS_lremovexattr, SYS_fremovexattr];
        parts.push(among([&STATS[..], &changes, &removals].concat(), mediate()));
    }
    let known_ids = match rules.ids {
        IdMap::Same => None,
        IdMap::Sole(user) => Some([(user.uid, user.uid), (user.gid, user.gid)]),
        IdMap::Range(range) => Some([(0, range.uids.count), (0, range.gids.count)]),
    };
    if let Some([users, groups]) = known_ids {
        let rest = |number| (rules.has_hard_links && FILE_CHANGES.contains(&number)).then(mediate).unwrap_or_default();
        for (number, uids, gids) in ID_CHANGES {
            let ids =
                uids.iter().map(|argument| (*argument, users)).chain(gids.iter().map(|argument| (*argument, groups)));
            let unless_known = |(argument, (lowest, highest))| {
                let above = when(BPF_JGT, highest, unless(BPF_JEQ, u32::MAX, mediate()));
                [load(Word::Low(argument)), unless(BPF_JGE, lowest, mediate()), above].concat()
            };
            parts.push(on(number, &Vec::from_iter(ids.map(unless_known).chain([rest(number)]))));
        }
        // A shorter value is no ACL that names anyone.
        const NAMING_ACL_BYTES: u32 = 44;
        for number in [SYS_setxattr, SYS_lsetxattr, SYS_fsetxattr] {
            parts.push(on(number, &[load(Word::Low(3)), when(BPF_JGE, NAMING_ACL_BYTES, mediate()), rest(number)]));
        }
        let sole_uid = if let IdMap::Sole(user) = rules.ids { Some(user.uid) } else { None };
        let no_groups = if sole_uid == Some(0) { fail(0) } else { allow() };
        parts.push(on(SYS_setgroups, &[load(Word::Low(0)), when(BPF_JEQ, 0, no_groups), mediate()]));
        parts.extend(sole_uid.is_some_and(|uid| uid != 0).then(|| among([SYS_execve], mediate())));
    }
    if rules.has_hard_links {
        parts.push(among(FILE_CHANGES.iter().copied(), mediate()));
    }
    if !rules.aliased_code.is_empty() {
        let asked = STATS.into_iter().chain(rules.has_listings.then_some(SYS_getdents64));
        parts.extend([among(asked, vec![instruction(BPF_JMP | BPF_JA, 1, 0, 0)]), allow()]);
        parts.extend(rules.aliased_code.iter().flat_map(pieces).take(MAX_PIECES).map(|(high, low, last)| {
            let inside = [load(Word::AddressLow), when(BPF_JGE, low, unless(BPF_JGT, last, mediate()))].concat();
            [load(Word::AddressHigh), when(BPF_JEQ, high, inside)].concat()
        }));
        // Beyond what a filter can list, every process is asked about.
        if rules.aliased_code.iter().flat_map(pieces).count() > MAX_PIECES {
            parts.push(mediate());
        }
    }
    parts.push(allow());
    parts.concat()
}

const MAX_PIECES: usize = 500;

/// A range as 32-bit comparisons: the high word, and the first and last low word.
fn pieces(range: &Range<u64>) -> impl Iterator<Item = (u32, u32, u32)> + use<> {
    let (first, last) = (range.start, range.end);
    (first >> 32..=last >> 32)
        .map(move |high| (high as u32, first.max(high << 32) as u32, last.min(high << 32 | 0xffff_ffff) as u32))
}

pub(crate) fn install(rules: &Rules) -> Result<OwnedFd> {
    Ok(sys::install_filter(&program(rules))?)
}
