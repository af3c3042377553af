//! A bare branch name means the branch as it is now, and whatever replaces a branch saves it first.

use coppice_tests::*;

/// Shell text for a job that writes half of `result` and waits. After [`finish`] it does its work, and is then named `done`.
fn waiting_job(work: &str) -> String {
    let job = format!(
        r#"trap "{}; exec -a done cat /tmp/never" USR1; echo half >result; read <>/tmp/never"#,
        work.replace('$', r"\$")
    );
    format!("mkfifo /tmp/never; (exec -a waiting bash -c '{job}')")
}

/// Step 1 of `main` has half of `result`. After that step its job finishes the file.
fn finish_after_a_step(rig: &Rig, options: &[&str]) {
    rig.try_arguments(&[&["new", "main"], options].concat()).ok();
    rig.exec("main", &format!("{} & {}", waiting_job("echo $SRANDOM >>result"), eventually("[ -s result ]")));
    finish(rig, "main");
}

fn finish(rig: &Rig, branch: &str) {
    rig.host(&format!("kill -USR1 {}", rig.await_process(branch, "waiting -c")));
    rig.await_process(branch, "done /tmp");
}

/// What the job wrote. No second run of it would write the same.
fn finished(rig: &Rig) -> String {
    let text = rig.run("cat main result");
    assert_eq!(text.lines().count(), 2, "{text}");
    text
}

fn steps(rig: &Rig, rev: &str) -> String {
    column(&rig.json(&format!("log {rev}")), "step").join(" ")
}

#[track_caller]
fn has_the_work(rig: &Rig, branch: &str, text: &str) {
    assert_eq!(rig.exec(branch, "cat result; pgrep -cf '^done'"), format!("{text}\n1"));
}

#[apply(scenario)]
fn reading_and_applying_see_it_and_take_no_step(rig: &Rig) {
    finish_after_a_step(rig, &[]);
    let text = finished(rig);
    assert_eq!([rig.run("cat main@1 result"), rig.run(&format!("cat {} result", rig.id("main")))], ["half"; 2]);
    assert!(rig.run("diff main@1 main").ends_with(&text.replace("half\n", " half\n+")));
    assert!(rig.run("diff main main@1").ends_with(&text.replace("half\n", " half\n-")));
    // The next step builds on what those stored.
    rig.run("gc --keep 0");
    rig.run("apply main");
    assert_eq!((rig.host("cat result"), steps(rig, "main")), (text.clone(), "0 1".to_owned()));
    rig.exec("main", "echo more >>result");
    rig.run("apply main");
    assert_eq!(rig.host("cat result"), format!("{text}\nmore"));
    assert_eq!(rig.json("rollback main main@1")[0]["applied"], serde_json::json!([2, 1]));
    rig.run("verify");
}

#[apply(rootless_scenario)]
fn a_branch_on_disk_has_it_too(rig: &Rig) {
    finish_after_a_step(rig, &[]);
    rig.run("daemon stop");
    let text = finished(rig);
    rig.run("apply main");
    assert_eq!(rig.host("cat result"), text);
    rig.run("fork main copy");
    has_the_work(rig, "copy", &text);
}

#[apply(scenario)]
fn a_fork_has_it_and_merges_back_without_a_conflict(rig: &Rig) {
    finish_after_a_step(rig, &[]);
    rig.run("fork main copy");
    rig.run("fork main bare --files-only --paused");
    let text = finished(rig);
    has_the_work(rig, "copy", &text);
    assert_eq!((steps(rig, "copy"), rig.id("copy@1")), ("0 1 2".to_owned(), rig.id("main@1")));
    rig.exec("copy", "echo rewritten >result");
    rig.run("merge copy main");
    assert_eq!(rig.run("cat main result"), "rewritten");
    rig.run("daemon stop");
    rig.run("gc --keep 0");
    rig.run("resume bare");
    assert_eq!(rig.exec("bare", "cat result; pgrep -cf '^done' || :"), format!("{text}\n0"));
    rig.run("verify");
}

#[apply(rootless_scenario)]
fn a_merge_takes_it_and_the_next_merge_starts_from_there(rig: &Rig) {
    finish_after_a_step(rig, &[]);
    rig.run("fork main@0 other");
    rig.run("merge main other");
    assert_eq!(rig.run("cat other result"), finished(rig));
    assert_eq!(rig.json("merge main other")[0]["step"], serde_json::Value::Null);
    rig.exec("main", "echo rewritten >result");
    rig.run("merge main other");
    assert_eq!(rig.run("cat other result"), "rewritten");
    assert_eq!(rig.run("log --graph").matches("main@1").count(), 1);
}

#[apply(rootless_scenario)]
fn a_fork_has_what_changed_in_memory_alone(rig: &Rig) {
    rig.run("new main");
    rig.exec("main", &format!("{} & {}", waiting_job(":"), eventually("[ -s result ]")));
    finish(rig, "main");
    rig.run("fork main copy");
    rig.exec("copy", "pgrep -f '^done'");
}

#[apply(rootless_scenario)]
fn a_branch_that_has_done_nothing_is_its_last_step(rig: &Rig) {
    rig.write("file", "text");
    rig.run("new main");
    let start = rig.id("main");
    rig.run("fork main copy");
    assert_eq!(rig.json("discard copy")[0]["id"], *start);
    rig.exec("main", "echo more >>file");
    // The shell may have been caught on its way back to sleep.
    rig.run("fork main first");
    let commits = rig.json("verify")[0]["commits"].clone();
    for line in ["cat main file", "diff main", "apply main", "fork main second", "discard first second"] {
        rig.run(line);
    }
    assert!(rig.json("verify")[0]["commits"].as_u64() <= commits.as_u64().map(|count| count + 2));
}

#[apply(scenario)]
fn undoing_a_rollback_or_a_discard_brings_it_back(rig: &Rig) {
    finish_after_a_step(rig, &[]);
    let text = finished(rig);
    let said = rig.run("rollback main main@0");
    rig.run("gc");
    rig.run(said.split_once("To undo this: coppice ").unwrap().1);
    let left = column(&rig.json("discard main"), "id").remove(0);
    rig.run("gc");
    rig.run(&format!("fork {left} back"));
    has_the_work(rig, "back", &text);
    assert_eq!(steps(rig, "back"), "0 1 2");
}

#[apply(rootless_scenario)]
fn a_rollback_to_its_own_name_keeps_it(rig: &Rig) {
    finish_after_a_step(rig, &[]);
    let text = finished(rig);
    rig.run("rollback main main --files-only");
    assert_eq!(rig.exec("main", "cat result; pgrep -cf '^done' || :"), format!("{text}\n0"));
}

#[apply(rootless_scenario)]
fn its_files_outlive_a_process_that_cannot_be_captured(rig: &Rig) {
    rig.run("new main");
    let job = "import os, signal, time; signal.pthread_sigmask(0, [10]); open('ready', 'w'); signal.sigwait([10]); \
               import socket; a, b = socket.socketpair(); a.send(bytes(1), socket.MSG_OOB); open('result', 'w').write('late'); time.sleep(600)";
    rig.exec("main", &format!("python3 -c \"{job}\" & {}", eventually("[ -e ready ]")));
    rig.run("fork main stopped");
    for branch in ["main", "stopped"] {
        rig.host(&format!("kill -USR1 {}", rig.await_process(branch, "sigwait")));
        await_that("it has written", || rig.try_run(&format!("cat {branch} result")).text() == "late");
    }
    rig.try_run("fork main copy").fails(1, &["urgent data", "@1", "--files-only"]);
    let said = rig.run("rollback main main@0");
    rig.run(said.split_once("To undo this: coppice ").unwrap().1);
    rig.try_run("daemon stop").complains(0, &["stopped will come back with its files", "stopped@1"]);
    assert_eq!(["main", "stopped"].map(|branch| rig.exec(branch, "cat result")), ["late"; 2]);
}

#[apply(rootless_scenario)]
fn a_command_that_is_running_is_neither_awaited_nor_disturbed(rig: &Rig) {
    rig.run("new main");
    rig.exec("main", "mark=set");
    let command = rig.start_exec("main", "echo begun >result; head -n 1 >>result");
    rig.await_process("main", "head -n 1");
    assert_eq!(rig.run("cat main result"), "begun");
    rig.run("apply main");
    rig.run("fork main copy");
    assert_eq!([rig.host("cat result"), rig.exec("copy", "echo $mark $(<result)")], ["begun", "set begun"]);
    command.feed(b"ended\n".into()).finish().ok();
    rig.run("merge main copy");
    assert_eq!(rig.run("cat copy result"), "begun\nended");

    // A job's memory would no longer fit the files.
    rig.exec("main", "sleep 600 &");
    let _command = rig.start_exec("main", "rm result; cat");
    rig.await_process("main", "cat");
    rig.try_run("fork main refused").fails(1, &["in the middle of a command", "@3", "--files-only"]);
    rig.run("fork main bare --files-only");
    assert_eq!(rig.exec("bare", "ls"), "");
}

#[apply(rootless_scenario)]
fn an_agents_edit_after_its_last_answer_is_applied(rig: &Rig) {
    let model = Model::with_commands(&[]);
    rig.add_program("agent.py");
    rig.write(
        "main.py",
        "from agent import *\nwork([user('work')]); keep('edit', TOKEN); os.execlp('sleep', 'sleep', '600')",
    );
    rig.run(&format!("run main --detach --upstream {} -- python3 -B main.py", model.url));
    rig.await_process("main", "sleep 600");
    rig.run("apply main");
    rig.run("fork main copy");
    let token = rig.host("cat edit");
    assert_eq!((token.len(), rig.run("cat copy edit"), model.requests().len()), (16, token.clone(), 1));
    assert_eq!(rig.try_with("run next --from main -- cat edit", &[]).ok(), token);
    assert_eq!(steps(rig, "next"), "0 1 2 3");
}

#[apply(rootless_scenario)]
fn it_leaves_a_reviewed_branch_only_once_it_has_passed(rig: &Rig) {
    let review = format!("! [ -e {}/strict ]", rig.root.display());
    finish_after_a_step(rig, &["--review", &review]);
    rig.host("touch ../strict");
    rig.try_run("apply main").fails(1, &["was undone (review)"]);
    assert_eq!(rig.host("ls"), "");
    rig.host("rm ../strict");
    finish(rig, "main");
    rig.run("apply main");
    assert_eq!((rig.host("cat result"), steps(rig, "main")), (finished(rig), "0 1 2 3".to_owned()));
}

#[apply(rootless_scenario)]
fn a_hook_can_read_the_branch_that_waits_for_it(rig: &Rig) {
    let read = format!("coppice cat main file >>{}/seen", rig.root.display());
    rig.write("file", "old\n");
    rig.try_arguments(&["new", "main", "--gate", &read, "--review", &read]).ok();
    rig.exec("main", "echo new >file");
    // What is under review isn't the branch's yet.
    assert_eq!(rig.host("cat ../seen"), "old\nold");
}

#[apply(rootless_scenario)]
fn a_push_sends_it_and_a_pull_saves_what_it_replaces(rig: &Rig) {
    finish_after_a_step(rig, &[]);
    let (text, remote) = (finished(rig), rig.root.join("remote").display().to_string());
    rig.run(&format!("push main {remote}"));
    rig.run(&format!("pull {remote} main@1 old"));
    assert_eq!(rig.run("cat old result"), "half");
    rig.exec("old", ":");
    rig.run("rollback old old@1");
    finish(rig, "old");
    let own = rig.run("cat old result");
    let pulled = rig.try_run(&format!("pull {remote} main old"));
    pulled.complains(0, &["is now the commit"]);
    has_the_work(rig, "old", &text);
    let left = pulled.stderr.split_once("the commit ").unwrap().1.lines().next().unwrap();
    assert_eq!(rig.run(&format!("cat {left} result")), own);
}

#[apply(rootless_scenario)]
fn on_a_full_disk_it_is_given_up_only_by_force(rig: &Rig) {
    let job = format!("{} & {}", waiting_job("head -c 12M /dev/urandom >big"), eventually("[ -s result ]"));
    std::fs::write(rig.home.join("job"), job).unwrap();
    let script = r#"coppice new quiet >&2; coppice exec quiet :
        for name in a b; do
            coppice new $name >&2; coppice exec $name "$(<~/job)"
            kill -USR1 $(coppice ps $name --json | grep 'waiting -c' | grep -oP 'host_pid":\K\d+')
            until coppice ps $name | grep -q 'done /tmp'; do sleep .05; done
        done
        ! cat /dev/zero >$DISK/filler
        for order in 'rollback a a@0' 'discard a' 'daemon stop'; do coppice $order 2>&1 | grep -c -e --force; done
        coppice daemon status >&2; coppice discard b --force >&2
        rm $DISK/filler; coppice daemon stop; coppice cat a big | wc -c"#;
    assert_eq!(rig.host_with_disk("-t tmpfs -o size=80m tmpfs", script), "1\n1\n1\n12582912");
}
