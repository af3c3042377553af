//! Notes, skills, memories and sub-agents outlast a session, and change only by appending to its prompt.

use coppice_tests::{Latch, Model, Rig, apply, await_that, column, keep_their_prefix, rootless_scenario};

#[apply(rootless_scenario)]
fn entries_are_kept_across_sessions_and_can_be_rolled_back(rig: &Rig) {
    let model = Model::playing(&[
        &[
            "learn",
            r#"
            h = rlm.harness
            h.create('note', 'tabs', 'Indent with tabs.'); h.create('memory', 'port', '# The port\nIt is 8123.')
            await h.create('skill', 'maths', '---\ndescription: Doubles\n---\nCall it.', code='def double(x): return x + 2')
            h.create('subagent', 'critic', '---\nmodel: stern\nread_only: .\n---\nFind fault.')
            import maths; wrong = maths.double(5)
            h.update('skill', 'maths', code='def double(x): return x * 2')
            import maths; print(wrong, maths.double(5))
            for words in [('note', 'tabs', 'x'), ('note', '../../x', 'x'), ('skill', 'a-b', 'x'), ('rule', 'x', 'x'), ('note', 'big', 'x' * 70_000)]:
                try: h.create(*words)
                except RuntimeError as error: print(error)"#,
        ],
        &["[parent] Find fault.\n\nlook", "open('new', 'w')", "say refused"],
        &[
            "recall",
            r#"
            import maths
            print(maths.double(21), rlm.harness.read('memory', 'port')['text'][-5:], [e['name'] for e in rlm.harness.list()])
            print(await rlm('look', agent='critic').wait(), rlm.harness.delete('note', 'tabs'))"#,
        ],
    ]);
    rig.open_session(&model, "--name first", &[]);
    rig.tell("first", "learn");
    let said = rig.observed("first", "cell").remove(0);
    let expected = ["7 10", "already", "can't name a note", "can't name a skill", "unknown variant", "64 KiB"];
    assert!(
        said.lines().count() == 6 && said.lines().zip(expected).all(|(line, words)| line.contains(words)),
        "{said}"
    );

    rig.run("daemon stop");
    rig.open_session(&model, "", &[]);
    assert!(rig.tell("main", "recall").ends_with("note tabs is deleted, and no longer holds"));
    assert_eq!(
        rig.observed("main", "cell"),
        ["42 8123. ['tabs', 'maths', 'port', 'critic']\nrefused {'refinement': 6}"]
    );
    assert!(rig.observed("main.sub1", "cell")[0].ends_with("Read-only file system: 'new'"));
    let asked = model.conversation("recall");
    assert_eq!(
        asked[0].said()[0].1,
        "[coppice] Your harness has:\n- note tabs: Indent with tabs.\n- skill maths (import maths): Doubles\n- memory port: The port\n- subagent critic: Find fault."
    );
    assert!(keep_their_prefix(&asked) && asked[0].messages()[0] == model.requests()[0].messages()[0]);
    assert_eq!(model.conversation("look")[0].json()["model"], "stern");

    assert!(rig.run("harness show 5").contains("\n+def double(x): return x * 2"));
    rig.try_run("harness rollback 3").fails(1, &["skills/maths/__init__.py has been changed since"]);
    rig.try_run("harness rollback 9").fails(1, &["no refinement 9"]);
    ["6", "5", "3"].iter().for_each(|id| _ = rig.run(&format!("harness rollback {id}")));
    assert_eq!(column(&rig.json("harness --session first"), "name"), ["tabs", "port", "critic"]);
    assert_eq!(column(&rig.json("harness log"), "by")[5..], ["main", "user", "user", "user"]);
    assert!(rig.try_exec("first", "cell 'rlm.harness.list()'").text().contains("the session's own cells"));
}

#[apply(rootless_scenario)]
fn no_library_silently_takes_the_place_of_a_skill(rig: &Rig) {
    rig.write("kit/skills/json/SKILL.md", "Mine.");
    rig.write("kit/skills/json/__init__.py", "mine = 1");
    let model = Model::playing(&[&[
        "go",
        "from coppice_skills import json; json.mine",
        "rlm.harness.create('skill', 'csv', 'Mine.', code='mine = 2')",
    ]]);
    rig.open_session(&model, "--harness kit", &[]);
    rig.tell("main", "go");
    let results = rig.observed("main", "cell");
    assert!(results[0].ends_with("use `from coppice_skills import json`.\n1"), "{results:?}");
    assert!(results[1].contains("needs another name") && !rig.project.join("kit/skills/csv").exists(), "{results:?}");
}

#[apply(rootless_scenario)]
fn a_refinement_is_planned_in_the_background_and_keeps_the_prefix(rig: &Rig) {
    let latch = Latch::default();
    let plan = r#"say So: {"reason": "Tests were skipped", "edits": [{"how": "update", "kind": "note", "name": "habits", "old": "Be quick.", "text": "Run the tests."}]}"#;
    let scripts: &[&[&str]] = &[
        &["That can't be used", plan],
        &["Step back", "print('no plan')"],
        &["work", "refine.run('about tests')", "refine.status()['state']"],
        &["status", "print(refine.status()['done'][0]['diff'])"],
    ];
    let model = Model::playing_unless(scripts, latch.holding(|asked| asked.last().contains("Step back")));
    rig.write("kit/notes/habits.md", "\u{feff}Be kind.\r\nBe quick.\r\n");
    rig.open_session(&model, "--harness kit --model claude-x", &[]);
    rig.try_with("feedback main _ --score 0", &["It never ran the tests"]).ok();
    rig.run("say main work");
    latch.await_arrival();
    await_that("the turn is over", || rig.session("main")["activity"] == "refining");
    assert_eq!(rig.observed("main", "cell"), ["'planning'", "'planning'"]);
    latch.open();
    rig.run("wait main");
    assert!(rig.tell("main", "status").ends_with(" Be kind.\n-Be quick.\n+Run the tests."));

    let (aside, own): (Vec<_>, Vec<_>) =
        model.requests().into_iter().partition(|asked| asked.body.contains("Step back"));
    assert!(aside[0].extends(&own[1]) && keep_their_prefix(&aside) && keep_their_prefix(&own));
    assert!(["It never ran the tests", "about tests"].iter().all(|words| aside[0].last().contains(words)));
    assert!(own[3].body.contains(r"Your harness has changed:\n- note habits: Be kind.\nRun the tests."));
    assert!(rig.tell("main", "/unrefine 1").ends_with("+Be quick."));
    rig.try_tell("main", "/refine").complains(0, &["Refinement 3: Tests were skipped"]);
    rig.try_tell("main", "/refine").complains(0, &["No refinement", "0 times"]);
    assert!(rig.run("log main").contains("Feedback (0): It never ran the tests"));
    rig.try_run("feedback main --score nan").fails(2, &["number"]);

    rig.write("kit/notes/latin.md", b"caf\xe9");
    rig.try_tell("main", "status").fails(1, &["notes/latin.md", "UTF-8"]);
}

#[apply(rootless_scenario)]
fn a_definition_keeps_its_permissions_however_it_was_saved(rig: &Rig) {
    let spawn = "
        for name in 'listed', 'curly', 'open':
            try: await rlm('look', agent=name).wait()
            except RuntimeError as error: print(error)";
    let model = Model::playing(&[&["[parent] Voilà.\n\nlook", "open('new', 'w')"], &["spawn", spawn]]);
    rig.write("kit/subagents/listed.md", "\u{feff}\r\n--- \r\nread_only:\r\n  - '.'\r\n\r\n---\r\nVoilà.\r\n");
    rig.write("kit/subagents/curly.md", "---\nmodel: “stern”\n---\nVoilà.");
    rig.write("kit/subagents/open.md", "---\nread_only: .\nVoilà.");
    rig.write("kit/skills/café/SKILL.md", "\u{feff}---\r\ndescription: >\r\n  Use when:\r\n  thé\r\n---\r\n");
    assert_eq!(column(&rig.json("harness --harness kit"), "description")[0], "Use when: thé");
    rig.open_session(&model, "--harness kit", &[]);
    assert_eq!(
        rig.tell("main", "spawn"),
        "cannot use subagents/curly.md: its model has curly quotes\n\
         cannot use subagents/open.md: its front matter has no closing line of ---"
    );
    assert!(rig.observed("main.sub1", "cell")[0].ends_with("Read-only file system: 'new'"));
    rig.write("kit/notes/wide.md", b"h\0i\0");
    rig.try_run("harness --harness kit").fails(1, &["notes/wide.md", "not as UTF-16"]);
}

#[apply(rootless_scenario)]
fn a_refinement_that_a_crash_cut_short_is_finished(rig: &Rig) {
    let pending = r#"{"version":1,"id":1,"time":"2026-01-01T00:00:00Z","by":"a","reason":"r","diff":"",
        "before":{"notes/a.md":null,"notes/b.md":null},"after":{"notes/a.md":"A","notes/b.md":"B"}}"#;
    rig.write("kit/.refinements/pending.json", pending);
    rig.write("kit/notes/a.md", "A");
    assert_eq!(column(&rig.json("harness --harness kit"), "text"), ["A", "B"]);
    rig.run("harness --harness kit rollback 1");
    assert!(rig.json("harness --harness kit").is_empty());
}
