//! `optimize`: edits of a workflow, which are scored on replays.

use coppice_tests::*;
use serde_json::{Value, json};

#[apply(rootless_scenario)]
fn a_planted_fault_is_mended_on_replays_from_where_it_is_first_read(rig: &Rig) {
    let done = rig.example("optimize --out better --json").object();
    let variants = done["variants"].as_array().unwrap();
    assert_eq!(column(variants, "rejection"), ["null", "it broke a", "null"]);
    assert_eq!(
        (column(variants, "held_out_reward"), &done["winner"]),
        (["0.0", "null", "1.0"].map(String::from).to_vec(), &json!(2))
    );
    assert!(rig.host("cat better/total.sh").contains("$1 * $2"));
    // Two steps come before the first request, and the fourth answer runs the script. Each of the six runs has six calls, and
    // needs the model only for the last, unless its total is the same as before.
    assert_eq!(variants[2]["forked_at"], json!({ "a": 6, "b": 6, "c": 6, "d": 6 }));
    assert_eq!(column(&rig.json("ls"), "name").iter().filter(|name| name.ends_with("start")).count(), 0);
    assert_eq!(["calls", "recalled_calls", "full_calls"].map(|field| &done["savings"][field]), [5, 13, 36]);
}

/// Its two stages have conversations of their own, and it reads the settings of both at its start.
const STAGES: &str = r#"
from agent import *
first, second = open("first").read(), open("second").read()
for prompt in first, second, second:
    post([user(prompt)], temperature=float(open("heat").read())).read()
keep("result", first + second + open("heat").read() + str(os.path.exists("extra")))
"#;

#[apply(rootless_scenario)]
fn only_calls_that_an_edit_changes_reach_the_model(rig: &Rig) {
    for (name, text) in [("main.py", STAGES), ("first", "a"), ("second", "b"), ("heat", "0")] {
        rig.write(&format!("flow/{name}"), text);
    }
    rig.write("task/agent.py", include_str!("../programs/agent.py"));
    rig.write("tasks.toml", "dir = 'task'\nprompt = ''\nscore = \"grep -o '[A1T]' result | wc -l\"\npass_at = 3");
    let model = Model::start(|asked, line| {
        let Some(overview) = asked.question() else { return line.answer(asked, None) };
        let edits = [("first", "A"), ("main.py", "syntax error"), ("heat", "1"), ("extra", "")];
        let (path, text) = edits[overview["pool"].as_array().unwrap().len() - 1];
        line.say(json!({ "action": "propose", "edits": [{ "path": path, "new": text }], "fixes": ["1"] }));
    });
    let optimize = |options: &str| -> (Value, String) {
        let line = format!(
            "optimize tasks.toml --workflow flow --meta-model p --upstream {} --json {options} -- python3 -B main.py",
            model.url
        );
        let mut done = Value::Null;
        let asked = model.during(|| done = rig.try_run(&line).object());
        let word = |asked: &Asked| {
            asked.question().map_or_else(|| column(&asked.messages(), "content").concat(), |_| " ".to_owned())
        };
        (done, asked.iter().map(word).collect())
    };
    assert_eq!(optimize("--name flow --rounds 2").1, "abb A ");
    let (done, asked) = optimize("--name flow");
    assert_eq!((&*asked, &done["winner"], &done["job"]["failures"]), (" Abb ", &json!(4), &json!([])), "{done}");
    assert_eq!(column(done["variants"].as_array().unwrap(), "mean_reward"), ["0.0", "1.0", "null", "2.0", "3.0"]);
    assert_eq!(optimize("--rounds 1 --full-reruns").1, "abb Abb");
}

#[apply(rootless_scenario)]
fn a_replay_ends_as_a_full_rerun_does(rig: &Rig) {
    rig.write("flow/script", "echo 0");
    rig.write("task/agent.py", include_str!("../programs/agent.py"));
    rig.write("tasks.toml", "dir = 'task'\nprompt = 'go'\nscore = 'cat out'\npass_at = 9");
    // Each call is 107 tokens, so the last of these is beyond the budget.
    let commands = ["echo 0 >out; sleep 0.05", "[ script -nt out ] || sh script >out", "true", "echo 5 >out"];
    let model = Model::start(move |asked, line| {
        let Some(overview) = asked.question() else { return line.answer(asked, commands.get(asked.turn()).copied()) };
        let (path, text) = match (overview["pool"].as_array().unwrap().len(), asked.body.contains("belongs to a task"))
        {
            (1, false) => ("agent.py", "mine"),
            (1, true) => ("script", "echo none"),
            _ => ("script", "echo 1"),
        };
        line.say(json!({ "action": "propose", "edits": [{ "path": path, "new": text }], "fixes": ["1"] }));
    });
    for (option, recalled) in [("", 4), (" --full-reruns", 0)] {
        let line = format!("optimize tasks.toml --workflow flow --meta-model p --rounds 2 --max-tokens 300{option}");
        let done = rig.try_job(&model, &line, &[]).object();
        assert_eq!(column(done["variants"].as_array().unwrap(), "mean_reward"), ["0.0", "null", "1.0"]);
        assert!(done["variants"][1]["rewards"] == json!({ "1": 0.0 }) && done["savings"]["recalled_calls"] == recalled);
    }
    // A fork of a replay asks the model.
    let step = rig.json("log optimize-1.1.v2 -n 2")[0]["step"].clone();
    assert_eq!(model.during(|| rig.fork_and_wait(&format!("optimize-1.1.v2@{step} fresh --max-steps 1"))).len(), 1);
}
