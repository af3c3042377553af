//! What a branch can't see or do, before and after a restore. Every target is the test's own.

use std::net::TcpListener;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use coppice_tests::*;

/// Each command must run and fail, in `main` and in every copy of its shell.
fn is_refused_everywhere(rig: &Rig, commands: &[&str]) {
    rig.exec("main", ":");
    rig.in_every_copy(|branch| {
        for command in commands {
            let done = rig.try_exec(branch, command);
            assert!(matches!(done.status, 1 | 2), "{done}");
        }
    });
}

#[apply(scenario)]
fn a_read_only_path_cannot_be_changed_in_any_way(rig: &Rig) {
    rig.write("outer/locked/file", "original");
    rig.write("single", "original");
    rig.run("new main --ro outer/locked --ro single");
    is_refused_everywhere(
        rig,
        &[
            "echo more >>outer/locked/file",
            "truncate -s 0 single",
            "chmod 777 outer/locked/file",
            "touch outer/locked/new",
            "rm single",
            "ln single alias && echo more >>alias",
            "touch other && mv other single",
            "python3 -c \"import os; os.rename('outer/locked', 'outer/aside')\"",
            "python3 -c \"import os; os.rename('outer', 'aside')\"",
        ],
    );
    assert_eq!(rig.exec("fork", "touch outer/sibling && cat outer/locked/file single"), "originaloriginal");
}

#[apply(scenario)]
fn a_read_only_file_is_not_changed_through_a_hard_link_that_it_had(rig: &Rig) {
    rig.host("mkdir locked; echo original >locked/file; ln locked/file alias");
    rig.run("new main --ro locked");
    rig.try_exec("main", "echo more >>alias");
    rig.in_every_copy(|branch| assert_eq!(rig.exec(branch, "cat locked/file"), "original", "{branch}"));
}

#[apply(scenario)]
fn a_hidden_path_is_in_neither_the_branch_nor_the_store(rig: &Rig) {
    rig.host("mkdir private; echo dummy-secret | tee private/key .env ~/diary; echo plain-text >shown");
    rig.run(&format!("new main --hide private --hide .env --hide {}/diary", rig.home.display()));
    // Commands are stored too, so this one must not spell the secret.
    is_refused_everywhere(rig, &["grep -r dummy.secret . ~", "ls -A private | grep key"]);
    rig.try_run("cat main private/key").fails(1, &["private/key"]);
    assert_eq!(rig.host("cd $COPPICE_HOME; grep -rq plain-text packs; grep -rl dummy-secret packs || :"), "");
    rig.run("apply main");
    assert_eq!(rig.host("cat private/key .env"), "dummy-secret\ndummy-secret");
}

#[apply(scenario)]
fn only_the_listed_variables_are_passed_in(rig: &mut Rig) {
    for name in ["UNLISTED_KEY", "PASSED"] {
        rig.env.insert(name, format!("value-of-{name}").into());
    }
    rig.run("new main --env GIVEN=a=b --env PASSED");
    assert_eq!(rig.exec("main", "printenv GIVEN PASSED LANG"), "a=b\nvalue-of-PASSED\nC.UTF-8");
    is_refused_everywhere(rig, &["printenv COPPICE_HOME", "cat /proc/[0-9]*/environ | grep -a value-of-UNLISTED"]);
}

#[apply(scenario)]
fn credentials_are_hidden_even_if_they_appear_later(rig: &Rig) {
    rig.host("cd; mkdir -p .ssh .config/gh; echo dummy | tee .ssh/key .netrc .config/gh/hosts.yml .config/editor");
    rig.host("coppice new main --rw ~");
    rig.host("mkdir ~/.aws; echo dummy >~/.aws/credentials");
    assert_eq!(rig.exec("main", "grep -rls dummy ~ | sed \"s|$HOME||\""), "/.config/editor");
    is_refused_everywhere(rig, &["cd; grep -rs dummy .ssh .netrc .config/gh .aws | grep dummy"]);
}

#[apply(scenario)]
fn the_store_is_out_of_reach(rig: &Rig) {
    rig.run("new main");
    let store = rig.store.display();
    is_refused_everywhere(rig, &[&format!("cat {store}/format"), &format!("test -e {store}/daemon.sock")]);
}

#[apply(scenario)]
fn the_usual_store_is_hidden_inside_a_visible_home(rig: &mut Rig) {
    rig.env.remove("COPPICE_HOME");
    rig.host("mkdir -p ~/src/app ~/.local/share/tool; echo data >~/.local/share/tool/file");
    (rig.project, rig.store) = (rig.home.join("src/app"), rig.home.join(".local/share/coppice"));
    rig.host("coppice new main --rw ~");
    assert!(rig.store.join("format").exists());
    rig.exec("main", "echo more >>~/.local/share/tool/file");
    is_refused_everywhere(rig, &["cat ~/.local/share/coppice/format"]);
    assert_eq!(rig.exec("fork", "cat ~/.local/share/tool/file"), "data\nmore");
}

#[apply(scenario)]
fn the_hosts_servers_and_processes_are_out_of_reach(rig: &Rig) {
    let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
    let (path, name) = (rig.home.join("service"), rig.root.to_str().unwrap());
    let _by_path = UnixListener::bind(&path).unwrap();
    let _by_name = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name).unwrap()).unwrap();
    std::fs::set_permissions(&path, PermissionsExt::from_mode(0o777)).unwrap();
    let bystander = Running::start(rig.program("sleep").arg("600"));

    let connect = |address| format!("python3 -c \"from socket import *; socket(AF_UNIX).connect('{address}')\"");
    let commands = [
        format!("(exec 3<>/dev/tcp/127.0.0.1/{})", tcp.local_addr().unwrap().port()),
        connect(path.display().to_string()),
        connect(format!("\\0{name}")),
        format!("grep sleep /proc/{}/comm", bystander.pid()),
    ];
    for command in &commands {
        rig.host(command);
    }
    rig.host("coppice new main --rw ~");
    is_refused_everywhere(rig, &commands.each_ref().map(String::as_str));
    assert_eq!(rig.exec("fork", "tail -n +3 /proc/net/dev | grep -v ' lo:' | wc -l"), "0");
}

#[apply(scenario)]
fn the_kernels_settings_and_disks_are_out_of_reach(rig: &Rig) {
    rig.run("new main");
    let commands = ["test -w /proc/sys/vm/swappiness", "test -w /sys/kernel", "find /dev -type b | grep ."];
    is_refused_everywhere(rig, &commands);
}

#[apply(scenario)]
fn a_restored_process_has_the_same_privileges(rig: &Rig) {
    let look = "hostname; grep -hE '^(Uid|Gid|Groups|Cap|NoNewPrivs|Seccomp)' /proc/{$$,$!,self}/status";
    rig.run("new main");
    let before = rig.exec("main", &format!("sleep 600 & {look}"));
    assert!(before.contains("Seccomp:\t2") && before.contains(&format!("Uid:\t{}\t", rig.user.uid)), "{before}");
    let effective = before.lines().find_map(|line| line.strip_prefix("CapEff:\t")).unwrap();
    let effective = u64::from_str_radix(effective, 16).unwrap();
    // NET_ADMIN, SYS_MODULE, SYS_RAWIO and SYS_ADMIN.
    let barred = if rig.user.is_root() { 1 << 12 | 1 << 16 | 1 << 17 | 1 << 21 } else { u64::MAX };
    assert_eq!(effective & barred, 0, "{before}");
    rig.in_every_copy(|branch| assert_eq!(rig.exec(branch, look), before, "{branch}"));
}

#[apply(scenario)]
fn a_killed_daemon_leaves_no_mount_and_no_process(rig: &Rig) {
    rig.run("new main");
    rig.exec("main", "setsid sleep 1234 &");
    rig.run("fork main copy");
    let sleepers = ["main", "copy"].map(|branch| rig.await_process(branch, "sleep 1234"));
    rig.kill_daemon();
    await_that("the branches' processes have ended", || sleepers.into_iter().all(has_ended));
    let mounts = std::fs::read_to_string("/proc/self/mountinfo").unwrap();
    assert!(!mounts.contains(rig.root.to_str().unwrap()), "{mounts}");
}

#[apply(scenario)]
fn the_whole_filesystem_can_be_read_only(rig: &Rig) {
    rig.run("new main --ro /");
    let attempts = "for path in file ~/file /tmp/file /etc/file; do touch $path 2>/dev/null && echo $path; done; :";
    rig.in_every_copy(|branch| assert_eq!(rig.exec(branch, attempts), ""));
}
