//! Installing a release, and meeting the daemon of an earlier one.

use coppice_tests::*;

/// Starts a stand-in for the daemon of 0.1.0, which prints each route that it is asked for.
fn older_daemon(rig: &Rig, arguments: &[&str]) -> Running {
    rig.add_program("older_daemon.py");
    let daemon = Running::start(rig.program("python3").arg("older_daemon.py").args(arguments));
    await_that("it listens", || rig.try_run("daemon status").text().contains("0.1.0"));
    daemon
}

fn assert_only_stopped(daemon: Running) {
    assert_eq!(daemon.finish().ok().replace("/v1/status\n", ""), "/v1/stop");
}

#[apply(rootless_scenario)]
fn an_older_daemon_that_runs_nothing_is_replaced_once(rig: &Rig) {
    let older = older_daemon(rig, &["0", "--announce"]);
    for client in ["a", "b", "c"].map(|name| Running::start(&mut rig.coppice(&["new", name]))) {
        client.finish().ok();
    }
    assert_only_stopped(older);
    assert_eq!(column(&rig.json("ls"), "state"), ["running"; 3]);
}

#[apply(rootless_scenario)]
fn one_with_running_branches_is_asked_for_nothing_and_left_to_its_user(rig: &Rig) {
    let older = older_daemon(rig, &["2", "--announce"]);
    rig.try_run("new main").fails(1, &["0.1.0", "2 running branches", "coppice daemon stop"]);
    let sdk = Running::start(crate::python::python(rig).args(["-c", "import coppice; coppice.new('main')"]));
    sdk.finish().fails(1, &["2 running branches", "coppice daemon stop"]);
    rig.run("daemon stop");
    assert_only_stopped(older);
    rig.run("new main");
    let version = "from coppice._wire import VERSION; print('coppice %d.%d.%d' % VERSION)";
    assert_eq!(Running::start(crate::python::python(rig).args(["-c", version])).finish().ok(), rig.run("--version"));
}

#[apply(rootless_scenario)]
fn so_is_one_that_was_started_by_hand(rig: &Rig) {
    let older = older_daemon(rig, &["0"]);
    rig.try_run("ls").fails(1, &["started by hand", "coppice daemon stop"]);
    rig.run("daemon stop");
    assert_only_stopped(older);
}

#[apply(rootless_scenario)]
fn the_install_script_takes_only_what_has_its_checksum(rig: &Rig) {
    rig.write("a release/install.sh", include_str!("../../scripts/install.sh"));
    let pack = |version| {
        rig.write("a release/coppice", format!("#!/bin/sh\necho coppice {version}"));
        rig.host("cd 'a release'; tar -czf coppice-$(uname -m)-linux.tar.gz --mode 755 coppice");
    };
    let install = || Running::start(rig.program("sh").arg("a release/install.sh")).finish();
    pack(1);
    install().fails(1, &["cannot get SHA256SUMS"]);
    rig.host(r"cd 'a release'; sha256sum *.gz | sed 's/$/\r/' >SHA256SUMS");
    assert!(install().ok().contains("Installed coppice 1"));
    pack(2);
    install().fails(1, &["checksum", "nothing was installed"]);
    assert_eq!(rig.host("ls -A ~/.local/bin; ~/.local/bin/coppice"), "coppice\ncoppice 1");
}
