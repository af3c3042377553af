//! `explore` and `bisect`.

use coppice_tests::*;
use serde_json::json;

#[apply(rootless_scenario)]
fn the_examples_find_the_bad_step_and_the_hint_that_mends_it(rig: &Rig) {
    let found = rig.example("bisect").text();
    assert!(
        found.starts_with("The check began to fail at step 4 (3 checks)")
            && found.contains("Call: bash {\"command\": \"sed"),
        "{found}"
    );
    assert!(found.trim_end().ends_with("@3 NAME --say HINT"), "{found}");
    let table = rig.example("explore").text();
    let best: Vec<_> = table.lines().nth(1).unwrap().split_whitespace().collect();
    assert_eq!(
        (&best[..3], best[6..].join(" ")),
        (&["explore-1.3", "1", "3"][..], "2 files +2 -1 \"Replace only whole words.\"".to_owned())
    );
    assert_eq!(table.matches("  0  ").count(), 2, "{table}");
}

#[apply(rootless_scenario)]
fn each_hint_is_tried_with_each_model_and_without_the_checks_files(rig: &Rig) {
    let model = Model::with_commands(&["true", "echo wrong >work; cat hidden/answer"]);
    rig.write("hidden/answer", "right\n");
    rig.record(&model);
    let line = "explore main@2 --say HINT --say _ --model a --model b -n 2 --check-files hidden --json --check _";
    let mut done = json!(null);
    let asked = model.during(|| done = rig.try_with(line, &["", "cmp work $CHECKS/answer"]).object());
    let trials = done["trials"].as_array().unwrap();
    assert_eq!(column(trials, "reward").concat(), "1.0".repeat(4) + &"0.0".repeat(4));
    let cost = json!({ "calls": 2, "recalled_calls": 0, "input_tokens": 200, "cached_tokens": 120, "cache_write_tokens": 0, "output_tokens": 14 });
    assert_eq!((&trials[0]["strategy"]["say"], &trials[0]["cost"]), (&json!("HINT"), &cost));
    assert_eq!((asked.len(), asked.iter().filter(|asked| asked.json()["model"] == "b").count()), (16, 8));
    assert!(asked.iter().filter(|asked| asked.turn() == 2).all(|asked| asked.body.contains("cat: hidden/answer: ")));
    rig.try_run("explore main --check true").fails(1, &["no agent"]);
}

#[apply(rootless_scenario)]
fn the_built_in_agent_is_explored_and_each_strategy_has_its_mean_and_spread(rig: &Rig) {
    let draws = std::sync::Mutex::new(vec![6, 2, 1]);
    let model = Model::start(move |asked, line| {
        let is_hinted = asked.said().last().is_some_and(|(_, text)| text == "HINT");
        match asked.turn() {
            0 => line.act(asked, "base = 10"),
            1 if is_hinted => {
                let more = draws.lock().unwrap().pop().unwrap();
                line.act(asked, &format!("print(base + {more}, file=open('n', 'w'), flush=True)"))
            }
            _ => line.act(asked, "say done"),
        }
    });
    rig.write("n", "0");
    rig.open_session(&model, "", &[]);
    rig.tell("main", "go");
    let line = "explore main@2 --say HINT --say _ -n 3 --name e --score _";
    let done = rig.try_with(&format!("{line} --json"), &["", "cat n"]).object();
    let summary = |it: &serde_json::Value| json!([it["samples"], it["mean"], it["deviation"], it["min"], it["max"]]);
    let expected = [json!([3, 13.0, 7f64.sqrt(), 11.0, 16.0]), json!([3, 0.0, 0.0, 0.0, 0.0])];
    assert_eq!(Vec::from_iter(done["strategies"].as_array().unwrap().iter().map(summary)), expected);
    let table = rig.try_with(line, &["", "cat n"]).ok();
    assert!(table.split_whitespace().collect::<Vec<_>>().join(" ").contains("13 2.646 11 to 16 3 \"HINT\""), "{table}");
    rig.try_run("explore main --check true").fails(1, &["nothing left to do"]);
}

#[apply(rootless_scenario)]
fn bisect_searches_any_history(rig: &Rig) {
    rig.run("new main");
    for command in
        ["echo 1 >n", "true", "echo 3 >n", "echo 4 >n", "echo 5 >n", "sleep 600 &", "kill %1; wait", "echo 8 >n"]
    {
        rig.exec("main", command);
    }
    let bisect = |options: &str, check| rig.try_with(&format!("bisect main --json --retries 0 {options} _"), &[check]);
    let range = |finished: Finished| {
        json!([finished.object()["last_good"], finished.object()["first_bad"]["step"], finished.status])
    };
    assert_eq!(range(bisect("--check", "! grep '[3-8]' n")), json!([2, 3, 0]));
    assert_eq!(range(bisect("-j 3 --good 1 --pass-at -4 --score", "echo -$(cat n)")), json!([4, 5, 0]));
    assert_eq!(range(bisect("--check-sees processes --check", "pgrep sleep")), json!([6, 7, 0]));
    assert_eq!(range(bisect("--check", "grep 4 n && exit 125; ! grep '[58]' n")), json!([3, 5, 1]));
    bisect("--check", "true").fails(1, &["passes at main"]);
    bisect("--check", "./typo").complains(1, &["all 6 checks failed", "status 127", "./typo: No such file"]);
    bisect("--good 5 --check", "grep 1 n").fails(1, &["fails at step 5 too"]);
    assert_eq!(column(&rig.json("ls"), "name"), ["main"]);
    let noted = Vec::from_iter(
        rig.json("log main")
            .into_iter()
            .filter_map(|step| Some(json!([step["step"], column(step["notes"].as_array()?, "action")]))),
    );
    assert_eq!(json!(noted), json!([[3, ["blame"]], [5, ["blame"]], [7, ["blame"]]]), "a probe is no reward");
}

#[apply(rootless_scenario)]
fn a_check_may_do_no_more_than_the_branch_that_it_judges(rig: &Rig) {
    rig.write("secret", "x");
    rig.run("new main");
    rig.run("fork main narrow --hide secret");
    rig.exec("narrow", "touch bad");
    assert_eq!(
        rig.try_with("bisect narrow --json --check _", &["! test -s secret && ! ls bad"]).object()["last_good"],
        0
    );
}
