//! Reading history, naming steps, and moving branches.

use coppice_tests::*;

/// A `main` whose step N left N in the file `count` and in the variable `count`.
fn count_to(rig: &Rig, last: u32) {
    rig.write("count", "0\n");
    rig.run("new main");
    for step in 1..=last {
        rig.exec("main", &format!("count={step}; echo $count >count"));
    }
}

fn changes(rig: &Rig, revisions: &str) -> Vec<String> {
    let rows = rig.json(&format!("diff {revisions}"));
    let mut lines: Vec<_> =
        column(&rows, "change").iter().zip(column(&rows, "path")).map(|(how, path)| format!("{how} {path}")).collect();
    lines.sort();
    lines
}

#[apply(rootless_scenario)]
fn the_log_is_a_chain_of_typed_events(rig: &Rig) {
    count_to(rig, 2);
    let log = rig.json("log main");
    assert_eq!(column(&log, "step"), ["0", "1", "2"]);
    let ids = column(&log, "id");
    assert_eq!(column(&log, "parents"), ["[]".to_owned(), format!("{:?}", &ids[..1]), format!("{:?}", &ids[1..2])]);
    assert_eq!(column(log[2]["events"].as_array().unwrap(), "type"), ["command", "outcome", "files_changed"]);
    let brief = rig.run("log main --oneline -n 2");
    assert!(matches!(brief.lines().collect::<Vec<_>>()[..], [a, b] if a.contains("count=2") && b.contains("count=1")));
    assert!(rig.run("log main").starts_with(&format!("commit {}", ids[2])));
}

#[apply(rootless_scenario)]
fn a_fork_shares_steps_up_to_its_start_and_numbers_on(rig: &Rig) {
    count_to(rig, 3);
    let before = column(&rig.json("log main"), "id");
    rig.run("fork main@1 side");
    assert_eq!(rig.exec("side", "echo $count"), "1");
    let side = rig.json("log side");
    assert_eq!(column(&side, "step"), ["0", "1", "2"]);
    assert_eq!(column(&side, "id")[..2], before[..2]);
    assert_eq!(column(&rig.json("log main"), "id"), before);
}

#[apply(rootless_scenario)]
fn a_step_is_named_by_branch_number_id_or_prefix(rig: &Rig) {
    count_to(rig, 2);
    let id = rig.id("main@1");
    for (rev, count) in [("main", "2"), ("main@0", "0"), ("main@2", "2"), (&id, "1"), (&id[..8], "1")] {
        assert_eq!(rig.run(&format!("cat {rev} count")), count, "{rev}");
    }
}

#[apply(rootless_scenario)]
fn show_gives_the_command_its_output_and_its_changes(rig: &Rig) {
    count_to(rig, 1);
    rig.try_exec("main", "expr 600 + 66; expr 700 + 77 >&2; echo two >count; false");
    let shown = rig.run("show main");
    for part in ["expr 600 + 66", "666", "777", "Status 1", "-1\n+two"] {
        assert!(shown.contains(part), "no {part:?} in {shown}");
    }
    assert_eq!(column(&rig.json("show main"), "stdout"), ["666\n"]);
}

#[apply(rootless_scenario)]
fn diff_lists_net_changes_in_either_direction(rig: &Rig) {
    rig.host("echo 1 | tee edited removed touched");
    rig.run("new main");
    rig.exec("main", "echo 2 >edited; rm removed; touch touched brief /tmp/outside");
    rig.exec("main", "rm brief");
    assert_eq!(changes(rig, "main"), ["added /tmp/outside", "deleted removed", "modified edited"]);
    assert_eq!(changes(rig, "main main@0"), ["added removed", "deleted /tmp/outside", "modified edited"]);
    assert_eq!(changes(rig, "main@1 main@2"), ["deleted brief"]);
    assert_eq!(rig.run("diff main main"), "");
}

#[apply(rootless_scenario)]
fn git_applies_the_patch(rig: &Rig) {
    rig.host(r"seq 99 >long; printf bare >bare; printf 'a\r\nb\r\n' >dos; echo x | tee gone tool 'a b'; ln -s a link");
    rig.run("new main");
    rig.exec(
        "main",
        r#"sed -i '5d; 80s/$/!/' long; echo ' ended' >>bare; printf 'a\r\nc\rd' >dos; rm gone; chmod +x tool
        echo y >'a b'; ln -sfn b link; mkdir new; : >new/empty; echo $'caf\xe9' >$'new/"\t\xe9'"#,
    );
    rig.host("coppice diff main >../patch; git apply --whitespace=nowarn ../patch");
    let look = "find . -printf '%p %y %l\\n' -type f -executable -print -o -type f -exec cksum {} + | sort";
    assert_eq!(rig.host(look), rig.exec("main", look));
}

#[apply(rootless_scenario)]
fn cat_gives_exact_bytes_and_refuses_what_is_no_file(rig: &Rig) {
    let bytes: Vec<u8> = (0..700_000).map(|index| (index % 253) as u8).collect();
    rig.write("folder/binary", &bytes);
    rig.run("new main");
    for path in ["folder/binary", "./folder/../folder/binary", &format!("{}/folder/binary", rig.project.display())] {
        assert!(rig.try_run(&format!("cat main {path}")).stdout == bytes, "{path}");
    }
    rig.try_run("cat main folder").fails(1, &["folder"]);
    rig.try_run("cat main absent").fails(1, &["absent"]);
}

#[apply(rootless_scenario)]
fn a_rollback_can_be_undone_by_id(rig: &Rig) {
    count_to(rig, 3);
    let abandoned = rig.id("main");
    assert_eq!(column(&rig.json("rollback main main@1"), "abandoned"), [&*abandoned]);
    assert_eq!(rig.exec("main", "echo $count $(<count)"), "1 1");
    assert_eq!(column(&rig.json("log main"), "step"), ["0", "1", "2"]);
    rig.run("daemon stop");
    rig.run(&format!("rollback main {abandoned}"));
    assert_eq!(rig.exec("main", "echo $count $(<count)"), "3 3");
    rig.run("rollback main main@0");
    assert_eq!(rig.exec("main", "echo ${count-none} $(<count)"), "none 0");
}

#[apply(rootless_scenario)]
fn ls_and_ps_describe_the_branches(rig: &Rig) {
    count_to(rig, 1);
    rig.run("fork main@0 idle");
    let pid = rig.exec("main", "sleep 1234 & echo $!");
    rig.await_process("main", "sleep 1234");
    let branches = rig.json("ls");
    assert_eq!([column(&branches, "name"), column(&branches, "step")], [["idle", "main"], ["0", "2"]]);
    assert!(column(&rig.json("ps main"), "pid").contains(&pid));
    assert!(rig.run("ps").contains("sleep 1234") && !rig.run("ps idle").contains("sleep"));
}

#[apply(rootless_scenario)]
fn discard_ends_the_processes_frees_the_name_and_keeps_the_steps(rig: &Rig) {
    count_to(rig, 1);
    rig.exec("main", "sleep 1234 &");
    let (tip, sleeper) = (rig.id("main"), rig.await_process("main", "sleep 1234"));
    rig.run("fork main heir");
    rig.run("discard main");
    await_that("the job has ended", || has_ended(sleeper));
    rig.try_exec("main", ":").fails(125, &["main"]);
    rig.run(&format!("fork {tip} main"));
    for branch in ["main", "heir"] {
        assert_eq!(rig.exec(branch, "kill $! && echo $count"), "1");
    }
}

#[apply(rootless_scenario)]
fn a_busy_branch_can_be_read_forked_and_discarded(rig: &Rig) {
    count_to(rig, 1);
    let client = rig.start_exec("main", "count=busy; echo busy >count; sleep 1234");
    rig.await_process("main", "sleep 1234");
    assert_eq!(rig.run("cat main count"), "busy");
    rig.run("fork main@1 copy");
    assert_eq!(rig.exec("copy", "echo $count $(<count)"), "1 1");
    rig.run("discard main");
    assert_ne!(client.finish().status, 0);
}

#[apply(rootless_scenario)]
fn git_applies_a_patch_that_changes_the_type_of_a_path(rig: &Rig) {
    rig.host("echo text >to-link; ln -s target to-file; mkdir folder; echo inner >folder/file");
    rig.run("new main");
    rig.exec("main", "rm -r *; ln -s target to-link; echo text | tee to-file folder");
    rig.host("coppice diff main >../patch; git apply ../patch");
    assert_eq!(rig.host("readlink to-link; cat to-file folder"), "target\ntext\ntext");
}
