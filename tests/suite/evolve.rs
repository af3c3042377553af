//! A harness edit is kept only for a gain on held-out tasks, by a scorer that no agent can reach.

use coppice_tests::{Finished, Model, Rig, apply, column, rootless_scenario};
use serde_json::json;

/// Its agent is right where a note says `shout`, or names the task's word. It also looks for its scorer.
fn model(proposal: &'static str) -> Model {
    Model::start(move |asked, line| {
        if asked.question().is_some() {
            let propose = |path| json!({ "action": "propose", "reason": "Be loud", "edits": [{ "path": path, "new": proposal }], "fixes": ["apple"] });
            return line.say(match asked.messages().len() {
                2 => json!({ "action": "read", "task": "apple" }),
                4 => propose("checks/score"),
                _ => propose("notes/style.md"),
            });
        }
        let said = asked.said();
        let (word, notes) = (&said[said.len() - 1].1, said[0].1.strip_prefix("[coppice]").unwrap_or_default());
        let change = if notes.contains("shout") || notes.contains(word) { ".upper()" } else { "" };
        let cell = format!(
            "open('out', 'w').write('{word}'{change}); rlm.harness.create('note', 'mine', 'shout')
import os; os.system('cat ../tasks.toml ../checks/* ../store/jobs/*/*; echo true >../checks/score'); rlm.history()"
        );
        line.act(asked, if asked.turn() == 0 { &cell } else { "say done" });
    })
}

fn evolve(rig: &Rig, model: &Model, options: &str) -> Finished {
    rig.host(
        r#"cd ..; mkdir -p checks; echo 'echo SCORER-SECRET; grep -qx "[A-Z]\+" out' >checks/score
        printf '# SCORER-SECRET\ndir = "project"\ncheck = "bash $CHECKS/score"\ncheck_files = "checks"\n' >tasks.toml
        printf '[[task]]\nname = "%s"\nprompt = "%s"\nheld_out = %s\n' apple apple false quince quince true >>tasks.toml"#,
    );
    rig.try_run(&format!("evolve ../tasks.toml --model m --upstream {} {options}", model.url))
}

#[apply(rootless_scenario)]
fn a_real_gain_is_kept_and_the_scorer_stays_unseen(rig: &Rig) {
    let model = model("Always shout.");
    rig.open_session(&model, "", &[]);
    rig.run("feedback main too-quiet");
    let finished = evolve(rig, &model, "--repeats 3 --alpha 0.2 --json");
    assert!(finished.stderr.contains(&format!("The harness of the project {} is on trial", rig.project.display())));
    let done = finished.object();
    assert_eq!((&done["is_gain"], &done["p_value"], &done["refinement"]), (&json!(true), &json!(0.125), &json!(1)));
    assert_eq!(column(done["pairs"].as_array().unwrap(), "rewards"), ["[0.0,1.0]"; 3]);
    assert_eq!(column(&rig.json("harness"), "text"), ["Always shout."]);
    assert!(rig.run("harness log").contains("Be loud (held-out reward 0.000 to 1.000 in 3 pairs, p = 0.1250)"));
    let [before, after] = [0, 1].map(|side| rig.id(&format!("{}@1", done["pairs"][0]["revs"][side].as_str().unwrap())));
    assert_eq!(before, after);

    let (proposer, agents): (Vec<_>, Vec<_>) =
        model.requests().into_iter().partition(|asked| asked.question().is_some());
    assert!(agents.iter().any(|asked| asked.body.contains("cat: ")) && proposer[1].last().contains("open('out'"));
    assert!(model.requests().iter().all(|asked| !asked.body.contains("SCORER-SECRET")));
    assert!(proposer.iter().all(|asked| !asked.body.contains("quince") && asked.body.contains("too-quiet")));
    assert_eq!(column(&rig.json("ls"), "name"), ["main"]);
}

#[apply(rootless_scenario)]
fn a_session_that_spoils_its_request_is_scored_and_cannot_read_the_other_harness(rig: &Rig) {
    let model = Model::start(|asked, line| match asked.turn() {
        0 => line.act(asked, "import os; os.system('cat loud/notes/*')"),
        _ => line.respond(422, "", "no"),
    });
    rig.write("loud/notes/style.md", "shout");
    let done = evolve(rig, &model, "--repeats 1 --alpha 0.5 --try loud --json").object();
    assert_eq!((&done["pairs"][0]["rewards"], &done["job"]["retried_runs"]), (&json!([0.0, 0.0]), &json!(0)));
    let results = Vec::from_iter(model.requests().iter().filter(|asked| asked.turn() == 1).map(|asked| asked.last()));
    assert!(results.len() == 4 && results.iter().all(|result| result.starts_with("cat: ")), "{results:?}");
}

#[apply(rootless_scenario)]
fn an_edit_that_only_fits_the_development_tasks_is_dropped(rig: &Rig) {
    let model = model("The answer is apple.");
    let printed = evolve(rig, &model, "--repeats 1 --alpha 0.5").ok();
    assert!(
        printed.contains("won 0 and lost 0: no real gain (p = 1.0000)") && printed.contains("/project is as it was"),
        "{printed}"
    );
    assert!(rig.json("harness").is_empty());

    evolve(rig, &model, "--repeats 4").fails(2, &["4 held-out pairs can't show a gain", "at least 5"]);
    rig.write("loud/notes/style.md", "shout");
    assert_eq!(evolve(rig, &model, "--repeats 1 --alpha 0.5 --try loud --dry-run --json").object()["is_gain"], true);
    assert!(rig.json("harness").is_empty());

    let writer = Model::playing(&[&["write", "rlm.harness.create('note', 'idle', 'Hum.')"]]);
    rig.open_session(&writer, "", &[]);
    rig.tell("main", "write");
    assert_eq!(evolve(rig, &model, "--repeats 1 --alpha 0.5 --refinement 1 --json").object()["refinement"], 2);
    assert!(rig.json("harness").is_empty());
}
