//! Branches on disk: paused, or idle.

use std::time::Duration;

use coppice_tests::*;

fn state(rig: &Rig, branch: &str) -> String {
    let branches = rig.json("ls");
    branches.iter().find(|each| each["name"] == branch).unwrap()["state"].as_str().unwrap().to_owned()
}

#[apply(rootless_scenario)]
fn a_pause_keeps_the_work_since_the_last_step_and_takes_no_step(rig: &Rig) {
    rig.run("new main");
    rig.exec("main", "mkfifo go; { sleep .2; echo later >file; echo said; exec cat go; } & job=$!");
    let pid = rig.await_process("main", "cat go");
    assert_eq!(rig.run("pause main"), "main is paused");
    await_that("its processes are gone", || has_ended(pid));
    rig.try_exec("main", ":").fails(125, &["main is paused", "coppice resume main"]);
    rig.run("daemon stop");
    assert_eq!((state(rig, "main"), rig.json("log main").len()), ("paused".to_owned(), 2));
    assert_eq!(rig.run("resume main"), "main is running");
    assert_eq!(rig.exec("main", "cat file; : >go; wait $job"), "later");
    assert_eq!(rig.json("show main")[0]["background_output"], "said\n");
}

#[apply(rootless_scenario)]
fn a_pause_runs_no_timeout_down(rig: &Rig) {
    rig.add_program("clocks.py");
    rig.run("new main");
    rig.exec("main", &format!("python3 clocks.py >report & {}", eventually("[ -e ready ]")));
    rig.run("pause main");
    let paused = wall_clock();
    std::thread::sleep(Duration::from_secs(2));
    let resumed = wall_clock();
    rig.run("resume main");
    assert_eq!(rig.exec("main", &format!("echo {} >away; mv away go; wait; cat report", resumed - paused)), "on time");
}

#[apply(rootless_scenario)]
fn a_paused_fork_runs_nothing_and_stays_paused_through_a_rollback(rig: &Rig) {
    rig.run("new main");
    rig.exec("main", "mark=one");
    rig.exec("main", "mark=two");
    rig.run("fork main copy --paused");
    rig.run("rollback copy main@1");
    assert_eq!((state(rig, "copy"), rig.json("ps copy").len()), ("paused".to_owned(), 0));
    rig.run("resume copy");
    assert_eq!(rig.exec("copy", "echo $mark"), "one");
}

#[apply(rootless_scenario)]
fn a_branch_that_cannot_be_captured_refuses_to_pause(rig: &Rig) {
    rig.run("new main");
    rig.exec("main", &format!("{UNCAPTURABLE} job=$!"));
    rig.try_run("pause main").fails(1, &["cannot pause main", "urgent data"]);
    rig.exec("main", "kill $job");
    rig.run("pause main");
}

#[apply(rootless_scenario)]
fn only_an_idle_branch_goes_to_disk_and_it_wakes_on_use(rig: &Rig) {
    rig.run("new idle");
    rig.exec("idle", "sleep infinity & job=$!");
    for name in ["computing", "forwarded", "commanded", "uncapturable"] {
        rig.run(&format!("fork idle {name}"));
    }
    rig.exec("computing", "while :; do :; done &");
    rig.run("port forwarded 8000");
    let _waiting = rig.start_exec("commanded", "cat");
    rig.await_process("commanded", "cat");
    rig.exec("uncapturable", UNCAPTURABLE);
    rig.run("config idle-after 1s");
    for _ in 0..2 {
        await_that("it is on disk", || state(rig, "idle") == "stored");
        rig.exec("idle", "kill -0 $job");
    }
    assert_eq!(column(&rig.json("ls"), "state")[..3], ["busy", "running", "running"]);
    assert_eq!(state(rig, "uncapturable"), "running");
}

/// Each would go to disk with the branch `plain`, if it weren't for its timer.
#[apply(rootless_scenario)]
fn a_branch_that_waits_for_a_timer_stays_awake(rig: &Rig) {
    let waits = [
        "time.sleep(600)",
        "libc.usleep(600_000_000)",
        "select.select([], [], [], 600)",
        "select.poll().poll(600_000)",
        "select.epoll().poll(600)",
        "threading.Event().wait(600)",
        "signal.sigtimedwait([10], 600)",
        "signal.alarm(600); signal.pause()",
        "libc.timer_create(1, None, ctypes.byref(t := ctypes.c_void_p())); libc.timer_settime(t, 0, later, None); signal.pause()",
        "libc.timerfd_settime(fd := libc.timerfd_create(1, 0), 0, later, None); os.read(fd, 8)",
        "a, b = socket.socketpair(); a.setsockopt(1, socket.SO_RCVTIMEO, later[16:]); a.recv(1)",
    ];
    let plain = "threading.Thread(target=threading.Event().wait).start(); select.poll().poll()";
    let names = Vec::from_iter((0..waits.len()).map(|number| format!("timed-{number}")));
    for (name, wait) in names.iter().map(String::as_str).zip(waits).chain([("plain", plain)]) {
        let code = format!(
            "import ctypes, os, select, signal, socket, struct, threading, time; libc = ctypes.CDLL(None); \
             later = struct.pack('4q', 0, 0, 600, 0); print(flush=True); {wait}"
        );
        rig.run(&format!("new {name}"));
        rig.exec(name, &format!("read < <(exec python3 -c \"{code}\")"));
    }
    rig.run("config idle-after 1s");
    for _ in 0..2 {
        await_that("it is on disk", || state(rig, "plain") == "stored");
        rig.exec("plain", ":");
    }
    for (name, wait) in names.iter().zip(waits) {
        assert_eq!(state(rig, name), "running", "{wait}");
    }
}

#[apply(rootless_scenario)]
fn an_idle_branch_finishes_its_timed_job_and_then_goes_to_disk(rig: &Rig) {
    rig.run("config idle-after 1s");
    rig.run("new main");
    rig.exec("main", "{ sleep 3; echo finished >result; } &");
    await_that("it is on disk", || state(rig, "main") == "stored");
    assert_eq!(rig.run("cat main result"), "finished");
}

#[apply(rootless_scenario)]
fn an_idle_daemon_leaves_and_no_client_notices(rig: &Rig) {
    rig.run("new main");
    rig.exec("main", "mark=set");
    let pid = rig.daemon_pid();
    rig.run("config idle-after 0");
    await_that("the daemon has left", || has_ended(pid));
    // Around the moment at which the next daemon leaves.
    for pause in [500, 900, 1100] {
        rig.run("ls");
        std::thread::sleep(Duration::from_millis(pause));
    }
    assert_eq!(rig.exec("main", "echo $mark"), "set");
}
