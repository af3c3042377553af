//! `status`, the summary of a run, and commands that name no branch.

use coppice_tests::*;

#[apply(rootless_scenario)]
fn a_run_ends_with_what_changed_and_commands_that_work(rig: &Rig) {
    rig.host(
        "git config --global user.name t; git config --global user.email t@example.org
        git init -q; git commit -qm start --allow-empty; echo __pycache__ >.git/info/exclude",
    );
    let model = Model::with_commands(&["echo 1 >work; curl -s https://example.test"]);
    let run = rig.try_record(&model, "-- python3 agent.py");
    let status = rig.run("status");
    assert!(run.stderr.trim_end().ends_with(&status) && run.ok() == "thinking", "{status}");
    for text in [
        "python3-1 is at step 3: python3 exited with status 0",
        "2 changes",
        "A\twork",
        "allow python3-1 example.test:443",
    ] {
        assert!(status.contains(text), "{status}");
    }
    assert!(!rig.run("ls").contains("running") && column(&rig.json("ls"), "state") == ["exited"]);
    let next = Vec::from_iter(status.split_once("Next:").unwrap().1.lines());
    // A git branch of the work comes before the folder has it.
    next.iter().rev().for_each(|command| drop(rig.host(command)));
    assert_eq!(rig.host("cat work; git show python3-1:work; coppice wait python3-1-retry"), "1\n1");
    assert!(rig.run("status python3-1").contains("which your folder has been given"));
    assert!(!rig.try_record(&model, "-q -- python3 agent.py").stderr.contains("Next:"));
    assert_eq!(column(&rig.json("ls"), "name"), ["python3-1", "python3-1-retry", "python3-2"]);
}

#[apply(rootless_scenario)]
fn status_answers_while_a_command_runs_or_the_model_thinks(rig: &Rig) {
    rig.run("new main");
    let _running = rig.start_exec("main", "touch made; sleep 600");
    rig.await_process("main", "sleep 600");
    assert!(rig.run("status").contains("running $ touch made; sleep 600"));
    let silent = Model::start(|_, _| {});
    rig.try_record(&silent, "run --detach -- python3 agent.py").ok();
    silent.await_requests(1);
    assert!(rig.run("status run").contains("python3 is waiting for the model"));
    rig.run("pause run");
    assert!(rig.run("status run").contains("Next: coppice resume run"));
}

#[apply(rootless_scenario)]
fn a_command_finds_the_only_branch_that_it_could_mean(rig: &Rig) {
    assert!(rig.try_run("diff").stderr.contains("this project has no branch"));
    rig.host("mkdir sub ../other ../third; cd ../other; coppice new elsewhere");
    rig.run("new main");
    rig.try_with("exec _", &["echo 1 >f"]).ok();
    assert_eq!(rig.host("cd sub; coppice diff --name-status; coppice cat f; coppice cat @1 f"), "A\tf\n1\n1");
    for line in ["log", "show", "pause", "resume", "sync", "checkout ../copy", "apply", "rollback @0", "fork copy"] {
        rig.run(line);
    }
    for line in ["undo", "apply", "diff @0", "exec true"] {
        assert!(rig.try_run(line).stderr.contains("say which branch you mean: there are copy, main"), "{line}");
    }
    assert!(rig.try_run("fork main@0").stderr.contains("a name for the fork must follow main@0"));
    assert!(rig.try_run("exec main").stderr.contains("a command must follow main"));
    assert_eq!(rig.try_run("discard").status, 2);
    rig.run("discard main copy");
    assert!(rig.host("cd ../third; coppice status; ! coppice apply").starts_with("elsewhere is at step 0"));
}

#[apply(rootless_scenario)]
fn exec_takes_a_line_or_a_program_with_its_arguments(rig: &Rig) {
    rig.write(".hidden", "");
    rig.run("new main");
    assert!(rig.run("exec main ls -la").contains(".hidden") && rig.run("exec main du -h .hidden") == "0\t.hidden");
    assert_eq!(
        rig.try_with("exec main printf %s| _ _ * --timeout", &["a  b", "$(x);'é"]).ok(),
        "a  b|$(x);'é|*|--timeout|"
    );
    for arguments in ["--user x", "--help me", "--timeout 0", "-- -x", "--service=db"] {
        assert_eq!(rig.run(&format!("exec --timeout=60 main --undo true echo {arguments}")), arguments);
    }
    assert_eq!(rig.run("exec main -- echo --user x"), "--user x");
    assert_eq!(rig.try_with("exec main _ --timeout 0.05", &["sleep 600"]).status, 124);
    let refused = rig.try_with("exec main _ --timout 1", &["sleep 600"]);
    assert!(refused.status == 125 && refused.stderr.contains("quote all of the command"), "{refused}");
}
