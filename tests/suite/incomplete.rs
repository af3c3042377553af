//! Steps with a process that can't be captured.

use coppice_tests::*;

/// `main@1` is complete and `main@2` isn't. Returns how the second command ended; its output is the tracer's token.
fn start_tracing(rig: &Rig) -> Finished {
    rig.add_program("subject.h");
    rig.add_program("traced.c");
    rig.host("cc -o traced traced.c");
    rig.run("new main");
    rig.exec("main", "mark=set");
    rig.try_exec("main", &format!("echo second >file; ./traced & {}; cat /tmp/ready", eventually("[ -s /tmp/ready ]")))
}

#[apply(scenario)]
fn an_incomplete_step_names_the_process(rig: &Rig) {
    let done = start_tracing(rig);
    assert!(done.status == 0 && done.stderr.starts_with("warning: ") && done.stderr.contains("debuggee"), "{done}");
    assert_eq!(column(&rig.json("log main"), "complete"), ["true", "true", "false"]);
    assert!(rig.run("show main").contains("debuggee"));
}

#[apply(scenario)]
fn an_incomplete_step_is_restored_only_with_files_only(rig: &Rig) {
    start_tracing(rig);
    rig.try_run("fork main copy").fails(1, &["debuggee", "hint: ", "--files-only"]);
    rig.try_run("rollback main main@2").fails(1, &["debuggee", "--files-only"]);
    assert_eq!(column(&rig.json("ls"), "name"), ["main"]);
    rig.run("fork main copy --files-only");
    assert_eq!(rig.exec("copy", "cat file; echo ${mark-unset}; pgrep debuggee || :"), "second\nunset");
    rig.run("fork main@1 earlier");
    assert_eq!(rig.exec("earlier", "echo $mark"), "set");
}

#[apply(scenario)]
fn the_live_branch_is_unharmed_and_becomes_complete_again(rig: &Rig) {
    let token = start_tracing(rig).ok();
    let finish = format!("touch /tmp/go; wait; {}; cat /tmp/verdict", eventually("! pgrep debuggee >/dev/null"));
    assert_eq!(rig.exec("main", &finish), token);
    rig.in_every_copy(|branch| assert_eq!(rig.exec(branch, "echo $mark"), "set"));
}

#[apply(scenario)]
fn coming_back_from_an_incomplete_step_says_what_was_lost(rig: &Rig) {
    start_tracing(rig);
    rig.kill_daemon();
    let done = rig.try_exec("main", "cat file");
    assert!(done.ok() == "second" && done.stderr.contains("debuggee"), "{done}");
}
