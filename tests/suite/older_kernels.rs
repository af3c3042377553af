//! What `doctor` says where a feature of the kernel is missing, and how coppice does without it.
//!
//! `programs/without.c` takes features away with seccomp filters, which the daemon and its branches inherit.

use coppice_tests::*;
use serde_json::Value;

/// All that Linux 6.2 lacks and a filter can take away.
const SINCE_6_2: &str = "async-protection pagemap-scan handoff watches thread-pidfds barrier-lists";

fn install_without(rig: &Rig) {
    rig.compile("cc", "without.c", "../bin/without");
}

/// Takes these features away from every later `coppice` of the rig.
pub fn take_away(rig: &Rig, features: &str) {
    install_without(rig);
    rig.host(&format!(
        r#"cd ../bin; mv coppice real
        printf '#!/bin/sh\nexec without {features} -- real "$@"' >coppice; chmod +x coppice"#
    ));
}

/// For tests that don't run as root, which needs no user namespace and whose sysctls would be the host's.
fn ordinary_rig() -> Rig {
    Rig::new(User::ordinary())
}

struct Report {
    findings: Vec<Value>,
    status: i32,
}

impl Report {
    /// Shell text that prints one.
    const SCRIPT: &str = "coppice doctor --json && echo 0 || echo $?";

    fn read(text: &str) -> Self {
        let (findings, status) = text.rsplit_once('\n').unwrap();
        let findings = findings.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        Self { findings, status: status.parse().unwrap() }
    }

    fn without(rig: &Rig, features: &str) -> Self {
        Self::read(&rig.host(&format!("without {features} -- {}", Self::SCRIPT)))
    }

    /// The checks that have this status, except those of cgroups and subordinate ids, which depend on the machine.
    fn all(&self, status: &str) -> Vec<&str> {
        let found = self.findings.iter().filter(|finding| finding["status"] == status);
        found
            .map(|finding| finding["check"].as_str().unwrap())
            .filter(|check| !check.ends_with(" limits") && *check != "subordinate ids")
            .collect()
    }

    fn of(&self, check: &str) -> String {
        let finding = self.findings.iter().find(|finding| finding["check"] == check).unwrap();
        let texts = [&finding["detail"], &finding["lost"]].into_iter().chain(finding["fixes"].as_array().unwrap());
        Vec::from_iter(texts.filter_map(Value::as_str)).join("\n")
    }

    #[track_caller]
    fn says(&self, check: &str, words: &[&str]) {
        let said = self.of(check);
        words.iter().for_each(|word| assert!(said.contains(word), "{check} lacks {word:?}: {said}"));
    }

    #[track_caller]
    fn fails_for(&self, checks: &[&str]) {
        assert_eq!((self.status, self.all("failure")), (1, checks.to_vec()), "{:#?}", self.findings);
    }
}

#[apply(scenario)]
fn doctor_passes_where_the_tests_do(rig: &Rig) {
    let report = Report::read(&rig.host(Report::SCRIPT));
    assert_eq!((report.status, ["warning", "skipped"].map(|status| report.all(status))), (0, [vec![], vec![]]));
    report.says("trial fork", &["carried on"]);
}

#[apply(scenario)]
fn doctor_says_what_to_do_about_an_unfit_store(rig: &Rig) {
    let report = Report::read(&rig.host_with_disk("-t ramfs none", Report::SCRIPT));
    report.fails_for(&["store"]);
    report.says("store", &["ramfs", "COPPICE_HOME"]);
}

#[apply(rootless_scenario)]
fn each_missing_feature_fails_alone_and_other_commands_point_at_doctor(rig: &Rig) {
    install_without(rig);
    for (feature, check, words) in [
        ("landlock", "Landlock", &["writes can't be confined", "lsm="][..]),
        ("killable-waits", "seccomp notification", &["no branch starts", "5.19"]),
        ("a-free-listener", "seccomp notification", &["only one", "networkingMode=nat"]),
        ("mount", "mount namespaces", &["no branch can start", "security module"]),
        ("time-namespaces", "time namespaces", &["no process can be restored", "CONFIG_TIME_NS"]),
        ("pivot_root", "pivot_root", &["chroot", "SystemCallFilter="]),
        ("inotify", "inotify", &["daemon can't start", "max_user_instances"]),
        ("ptrace", "ptrace", &["no process can be captured", "ptrace_scope"]),
        ("kcmp", "kcmp", &["CONFIG_KCMP"]),
        ("pidfd_getfd", "pidfd_getfd", &["seccomp filter"]),
        ("clone3", "clone3", &["set_tid", "5.5"]),
    ] {
        let report = Report::without(rig, feature);
        report.fails_for(&[check]);
        report.says(check, words);
        assert_eq!(report.all("warning"), [""; 0], "{feature}");
        // A daemon keeps none of its caller's descriptors, and that listener would close.
        if feature != "a-free-listener" {
            let work = "coppice new $$ && coppice exec $$ : && coppice fork $$ $$-copy";
            let said = rig.host(&format!("without {feature} -- sh -c '{work}' 2>&1 || coppice daemon stop >&2 || :"));
            assert!(said.contains(&format!("without {check}: ")) && said.contains("hint: `coppice doctor`"), "{said}");
        }
    }
}

#[apply(rootless_scenario)]
fn one_failure_hides_no_other_and_no_loss(rig: &Rig) {
    install_without(rig);
    let report = Report::without(rig, "landlock mount kcmp pagemap-scan");
    report.fails_for(&["Landlock", "mount namespaces", "kcmp"]);
    assert_eq!(report.all("warning"), ["PAGEMAP_SCAN"]);
    ["overlayfs", "store"].into_iter().for_each(|check| report.says(check, &["it needs mount namespaces"]));

    let report = Report::without(rig, "userfaultfd-on-pain-of-death");
    report.fails_for(&["userfaultfd write protection"]);
    report.says("userfaultfd write protection", &["is killed", "SystemCallFilter="]);
}

#[apply(scenario)]
fn an_older_kernel_gets_warnings_and_a_working_fork(rig: &Rig) {
    take_away(rig, &format!("{SINCE_6_2} tcp-repair"));
    let report = Report::read(&rig.host(Report::SCRIPT));
    let warnings = [
        ("userfaultfd write protection", ["all of a process's memory", "6.7"]),
        ("PAGEMAP_SCAN", ["all of a process's memory", "6.7"]),
        ("overlayfs write events", ["every file", "6.5"]),
        ("seccomp handoff", ["rename", "6.6"]),
        ("thread pidfds", ["incomplete", "6.9"]),
        ("TCP_REPAIR", ["incomplete", "CAP_NET_ADMIN"]),
    ];
    assert_eq!((report.status, report.all("warning")), (0, warnings.map(|(check, _)| check).to_vec()));
    warnings.iter().for_each(|(check, words)| report.says(check, words));
    report.says("trial fork", &["carried on"]);
    let text = rig.run("doctor");
    assert!(text.contains("warn thread pidfds: ") && text.contains("\n     lost: a step is incomplete"), "{text}");
    assert!(text.contains("\n     fix: use Linux 6.9 or later\n") && !text.contains("FAIL"), "{text}");
}

#[test]
fn a_limit_on_namespaces_is_named_and_is_no_full_disk() {
    let rig = ordinary_rig();
    for (kind, check) in [("user", "user namespaces"), ("net", "network namespaces"), ("pid", "pid namespaces")] {
        let script = format!("coppice new main >~/said 2>&1 || {}", Report::SCRIPT);
        let limit = format!("echo 0 >/proc/sys/user/max_{kind}_namespaces");
        let report = Report::read(&rig.host_apart("--user", &limit, &script));
        report.fails_for(&[check]);
        report.says(check, &[&format!("user.max_{kind}_namespaces")]);
        let said = rig.host("cat ~/said");
        assert!(said.contains("hint: `coppice doctor`") && !report.of(check).contains("disk"), "{said}");
    }
}

#[test]
fn the_limits_of_ubuntu_and_debian_on_user_namespaces_are_told_apart() {
    let rig = ordinary_rig();
    install_without(&rig);
    let under = |sysctl: &str, feature: &str| {
        let setup = format!("mount -t tmpfs none /proc/sys/kernel; (cd /proc/sys/kernel; : >ns_last_pid; {sysctl})");
        let script = format!("ln -sf ../bin/coppice; without {feature} -- ./{}", Report::SCRIPT);
        let report = Report::read(&rig.host_apart("--mount", &setup, &script));
        report.fails_for(&["user namespaces"]);
        assert!(report.all("ok").contains(&"Landlock") && report.all("skipped").contains(&"overlayfs"));
        report.of("user namespaces")
    };
    let ubuntu = under("echo 1 | tee apparmor_restrict_unprivileged_userns >unprivileged_userns_clone", "capabilities");
    let profile = format!(r#"profile coppice "{}/bin/coppice" flags=(unconfined) {{ userns, }}"#, rig.root.display());
    assert!(ubuntu.contains(&profile) && !ubuntu.contains("userns_clone"), "{ubuntu}");
    assert!(ubuntu.contains("sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0"), "{ubuntu}");
    let debian = under("echo 0 | tee apparmor_restrict_unprivileged_userns >unprivileged_userns_clone", "unshare");
    assert!(
        debian.contains("sudo sysctl kernel.unprivileged_userns_clone=1") && !debian.contains("AppArmor"),
        "{debian}"
    );
}

#[test]
fn a_container_is_told_which_options_it_needs() {
    let rig = ordinary_rig();
    install_without(&rig);
    let container = "mount -t tmpfs none /run; : >/run/.containerenv; mount --bind /dev/null /proc/loadavg
        mount -t tmpfs none /sys/fs/cgroup
        mkdir -p ~/{lower,upper,work,root}; export COPPICE_HOME=~/root/store
        mount -t overlay none ~/root -o userxattr,lowerdir=$HOME/lower,upperdir=$HOME/upper,workdir=$HOME/work";
    let inside = |features: &str| {
        Report::read(&rig.host_apart("--mount", container, &format!("without {features} -- {}", Report::SCRIPT)))
    };
    let options = ["seccomp=unconfined", "apparmor=unconfined", "systempaths=unconfined", "unmask=ALL"];

    let filtered = inside("unshare kcmp pidfd_getfd clone3 userfaultfd");
    filtered.fails_for(&["user namespaces", "kcmp", "pidfd_getfd"]);
    filtered.all("failure").into_iter().for_each(|check| filtered.says(check, &options));
    let masked = inside("");
    masked.fails_for(&["new /proc, /sys and /dev", "store"]);
    masked.says("new /proc, /sys and /dev", &[&["mounting a new /proc"], &options[..]].concat());
    masked.says("store", &["(overlay)", "-v coppice:/store -e COPPICE_HOME=/store"]);
    masked.says("memory limits", &["docker run --memory"]);
}

#[test]
fn a_store_of_another_users_is_not_blamed_on_its_filesystem() {
    let mut rig = ordinary_rig();
    rig.env.insert("COPPICE_HOME", "/var/tmp".into());
    let report = Report::read(&rig.host(Report::SCRIPT));
    report.fails_for(&["store"]);
    report.says("store", &["belongs to another user", "chown"]);
    rig.try_run("ls").fails(1, &["belongs to another user"]);
}

#[test]
fn pids_are_refused_where_the_limit_would_be_the_whole_machines() {
    let rig = ordinary_rig();
    let script = format!("setarch --uname-2.6 sh -c 'coppice new main --pids 9 >~/said 2>&1 || {}'", Report::SCRIPT);
    let report = Report::read(&rig.host_apart("--mount", "mount -t tmpfs none /sys/fs/cgroup", &script));
    assert_eq!(report.status, 0, "{:#?}", report.findings);
    report.says("pid limits", &["--pids is refused", "systemd-run"]);
    report.says("memory limits", &["a watch", "overshoot"]);
    assert!(rig.host("cat ~/said").contains("--pids can't be enforced"));
}

#[apply(scenario)]
fn doctor_speaks_of_the_cgroups_of_the_daemon_that_runs(rig: &Rig) {
    let hide = "mount -t tmpfs none /sys/fs/cgroup";
    let limits = |report: Report| ["memory limits", "pid limits"].map(|check| report.of(check));
    let apart = || limits(Report::read(&rig.host_apart("--mount", hide, &format!("trap - EXIT; {}", Report::SCRIPT))));
    let here = || limits(Report::read(&rig.host(Report::SCRIPT)));
    let (without, usual) = (apart(), here());
    rig.run("daemon start");
    assert_eq!(apart(), usual);
    rig.run("daemon stop");
    rig.host_apart("--mount", hide, "trap - EXIT; coppice daemon start");
    assert_eq!((here(), &rig.json("daemon status")[0]["cgroups"]), (without, &serde_json::json!([])));
}

#[apply(scenario)]
fn memory_is_as_it_was_at_each_step_without_pagemap_scan(rig: &Rig) {
    take_away(rig, SINCE_6_2);
    rig.memory_survives_shuffling(8);
}

#[apply(rootless_scenario)]
fn memory_is_as_it_was_at_each_step_without_userfaultfd(rig: &Rig) {
    take_away(rig, "userfaultfd");
    rig.memory_survives_shuffling(4);
}

#[apply(scenario)]
fn a_fork_on_an_older_kernel_has_its_scattered_pages_and_barriers(rig: &Rig) {
    take_away(rig, SINCE_6_2);
    rig.python_survives(
        "
        import ctypes
        NORESERVE, PAGEOUT, GUARD_INSTALL = 0x4000, 21, 102
        libc = ctypes.CDLL(None)
        reserved = mmap.mmap(-1, 1 << 45, mmap.MAP_PRIVATE | NORESERVE, 0)
        sparse = mmap.mmap(-1, 1 << 30, mmap.MAP_PRIVATE | NORESERVE)
        places = [0, (128 << 20) - 2, 700 << 20, (1 << 30) - 4]
        for place in places: sparse[place:place + 4] = b'kept'
        sparse.madvise(PAGEOUT)
        start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(sparse)) + (700 << 20))
        same(libc.mprotect(start, 4096, 0), 0)

        with open('backing', 'wb') as file: file.write(b'x' * 8192)
        copy = mmap.mmap(os.open('backing', os.O_RDONLY), 8192, mmap.MAP_PRIVATE)
        copy[:4096] = bytes(4096)
        copy.madvise(PAGEOUT)
        same(libc.madvise(start, 4096, GUARD_INSTALL), -1)
        barrier = lambda command: libc.syscall(324, command, 0, 0)
        same(barrier(16), 0)",
        "
        same(libc.mprotect(start, 4096, 3), 0)
        same(([sparse[place:place + 4] for place in places], sparse[5 << 20]), ([b'kept'] * 4, 0))
        same(copy[:], bytes(4096) + b'x' * 4096)
        same([barrier(8), barrier(32)], [0, -1])",
    );
}

#[apply(rootless_scenario)]
fn a_step_finds_each_write_without_events(rig: &Rig) {
    take_away(rig, SINCE_6_2);
    rig.run("new main");
    rig.exec("main", "mkdir -p deep/er; echo 0 >deep/er/file; sleep .1");
    for digit in ["1", "2", "3"] {
        rig.exec("main", &format!("echo {digit} 1<>deep/er/file"));
        assert_eq!(rig.run("cat main deep/er/file"), digit);
    }
}

#[apply(rootless_scenario)]
fn what_needs_a_missing_feature_is_named_and_unharmed(rig: &Rig) {
    take_away(rig, "thread-pidfds tcp-repair");
    let program = "import ctypes, socket, sys, threading\n\
        def answer(): open('ready', 'w'); open('ask').read(); print(reply(), flush=True)\n\
        if sys.argv[1] == 'thread':\n \
            reply = lambda: 'alive'; threading.Thread(target=answer).start(); ctypes.CDLL(None).syscall(60, 0)\n\
        server = socket.create_server(('127.0.0.1', 0)); client = socket.create_connection(server.getsockname())\n\
        client.send(b'alive'); reply = lambda: server.accept()[0].recv(9).decode(); answer()";
    rig.write("hold.py", program);
    for (kind, words, state) in [("thread", "before Linux 6.9", 'Z'), ("backlog", "TCP_REPAIR", 'S')] {
        rig.run(&format!("new {kind}"));
        let ready = eventually(&format!("[ -e ready ] && grep -q 'State:.{state}' /proc/$!/status"));
        rig.try_exec(kind, &format!("mkfifo ask; python3 hold.py {kind} >said & {ready}")).complains(0, &[words]);
        assert_eq!(rig.exec(kind, &format!(": >ask; {}; cat said", eventually("grep -q e said"))), "alive");
    }
}
