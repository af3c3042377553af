//! Prompts, `undo` and `redo`, with a small agent on a terminal and with plain commands.

use coppice_tests::*;

const CHAT: &str = "from agent import *
import subprocess
talk = []
while line := input(f'[{len(talk)}] '):
    if line[0] == '!': print('ran', subprocess.call(line[1:], shell=True)); continue
    talk.append(user(line))
    open('said', 'a').write(line + '\\n')
    print(work(talk), 'about', line)";

#[apply(scenario)]
fn undo_takes_back_a_command_with_its_processes_and_redo_brings_both_back(rig: &Rig) {
    rig.run("new main");
    assert!(rig.try_run("undo").stderr.contains("main has no prompt or command to take back"));
    rig.exec("main", "x=1; echo one >f; sleep 601 &");
    rig.exec("main", "x=2; echo two >f; kill %1; wait");
    assert!(rig.run("undo").starts_with("Took back: $ x=2;"));
    rig.await_process("main", "sleep 601");
    rig.run("undo");
    assert_eq!(rig.run("diff --name-status"), "");
    rig.run("redo");
    assert_eq!(rig.run("cat f"), "one");
    rig.run("redo");
    assert!(rig.try_run("redo").stderr.contains("nothing to redo"));
    assert_eq!(rig.exec("main", "echo $x $(<f) $(jobs -p)"), "2 two");

    rig.try_with("undo --to _", &["ECHO   two"]).ok();
    assert_eq!(rig.exec("main", "echo $x"), "1");
    assert!(rig.try_run("redo").stderr.contains("nothing to redo"), "it has gone another way");
    rig.write("mine", "");
    rig.run("sync");
    assert!(rig.run("undo").starts_with("Took back: $ echo $x\nTook back: Merged your edits\n"));
    assert!(rig.try_run("undo --to nowhere").stderr.contains("no prompt or command with the words \"nowhere\""));
}

#[apply(scenario)]
fn each_prompt_is_found_by_its_words_and_undone_in_turn(rig: &Rig) {
    let (model, tmux) = (Model::with_commands(&[]), Tmux::start(rig));
    rig.add_program("agent.py");
    rig.write("chat.py", CHAT);
    tmux.press(&[&format!("coppice run main --upstream {} -- python3 -B chat.py", model.url), "Enter"]);
    for (prompt, line) in [("[0]", "mend the café"), ("[2]", "<b>now</b> test it"), ("[4]", "ship it")] {
        tmux.shows(&[prompt]);
        tmux.press(&[line, "Enter"]);
    }
    tmux.shows(&["[6]"]);
    assert_eq!(column(&rig.events("main", "prompt"), "text"), ["mend the café", "<b>now</b> test it", "ship it"]);
    assert!(rig.run("log --grep CAFÉ --oneline").ends_with("> mend the café"));
    assert_eq!(rig.try_with("cat _ said", &["main@/test it"]).ok(), "mend the café");

    let asked = model.during(|| {
        rig.run("undo");
        tmux.shows(&["[4]", "!ship it"]);
        rig.run("daemon stop");
        tmux.press(&["clear; coppice attach", "Enter"]);
        tmux.shows(&["about <b>now</b> test it", "[4]"]);
        assert_eq!(rig.run("undo --to café").matches("Took back").count(), 2);
        tmux.shows(&["[0]", "!café"]);
        tmux.press(&["C-\\"]);
        tmux.shows(&["no prompt or command to take back"]);

        // A key that is no prompt takes a step, and leaves the way back open.
        let before = rig.id("main");
        tmux.press(&["C-u"]);
        await_that("it rests again", || rig.id("main") != before);
        // So does a command that only looks.
        rig.exec("main", "ls");
        rig.run("redo");
        tmux.shows(&["[4]"]);
        rig.run("undo --to café");
        tmux.shows(&["[0]", "!café"]);
    });
    assert_eq!((asked.len(), rig.run("diff --name-status")), (0, String::new()));
    let asked = model.during(|| tmux.enter("again", &["about again"]));
    assert_eq!((asked[0].messages().len(), rig.run("cat said")), (1, "again".to_owned()));

    // A shell line is a turn of its own, and one that is brought back half-way goes on.
    tmux.enter("!touch bang", &["ran 0"]);
    await_that("it is recorded", || rig.run("log --prompts --oneline").contains("!touch bang"));
    assert!(rig.run("undo").starts_with("Took back: !touch bang\nmain is now"));
    assert_eq!(rig.run("diff --name-status"), "A\tsaid");
    tmux.enter("!echo begun $((1+1)); until [ -e /tmp/go ]; do sleep .05; done; exit 7", &["begun 2"]);
    rig.exec("main", ":");
    rig.run("undo");
    assert!(!rig.run("redo").contains("paused"));
    rig.exec("main", "touch /tmp/go");
    tmux.shows(&["ran 7"]);
}

#[apply(rootless_scenario)]
fn a_rest_that_a_review_refuses_is_told_to_the_model_and_ends_in_a_pause(rig: &Rig) {
    let model = Model::with_commands(&[]);
    for (name, work) in [("late", "work([user('go')]); "), ("early", "")] {
        rig.write("chat.py", format!("from agent import *\n{work}keep('bad', '')\ninput()"));
        let line = format!("run {name} -t --review _ --upstream {} -- python3 -B chat.py", model.url);
        rig.add_program("agent.py");
        let run = rig.try_with(&line, &[r#"! grep -q '"bad"'"#]);
        assert!(run.status == 125 && run.stderr.contains("times in a row"), "{run}");
    }
    assert!(model.requests()[1].body.contains("The last step was refused"));
}

#[apply(rootless_scenario)]
fn a_headless_run_is_undone_to_its_start_and_rolled_back_paused_or_with_a_message(rig: &Rig) {
    let model = Model::with_commands(&["echo 1 >>work", "echo wrong >>work"]);
    rig.record(&model);
    let asked = model.during(|| {
        assert!(rig.run("undo").contains("is now at step 0") && rig.run("diff --name-status").is_empty());
        rig.run("redo");
        assert_eq!(rig.run("cat work"), "1\nwrong");
        assert!(rig.run("rollback @2 --paused").contains("paused until `coppice resume main`"));
        assert_eq!(rig.run("cat work"), "1");
    });
    assert_eq!(asked.len(), 0);
    rig.run("resume");
    rig.run("wait");
    rig.run("rollback main @2 --say HINT");
    rig.run("wait");
    assert_eq!(rig.run("cat work"), "1\nright");
}
