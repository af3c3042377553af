//! `export`: a branch as a trajectory in Harbor's format.

use coppice_tests::*;
use serde_json::{Value, json};

/// Fails unless Harbor's own validator accepts it.
fn exported(rig: &Rig, revs: &[&str]) -> Vec<Value> {
    let files: Vec<_> = revs.iter().map(|rev| format!("../{rev}.json")).collect();
    revs.iter().zip(&files).for_each(|(rev, file)| drop(rig.run(&format!("export {rev} -o {file}"))));
    let validate = "import sys; from harbor.utils.trajectory_validator import validate_trajectory as ok; exit(not all(map(ok, sys.argv[1:])))";
    Running::start(rig.program(format!("{}/suites/bin/python", tools())).args(["-Bc", validate]).args(&files))
        .finish()
        .ok();
    files.iter().map(|file| serde_json::from_slice(&std::fs::read(rig.project.join(file)).unwrap()).unwrap()).collect()
}

fn outline(trajectory: &Value) -> Vec<String> {
    let step = |step: &Value| {
        let parts = [
            &step["source"],
            &step["message"],
            &step["tool_calls"][0]["arguments"]["command"],
            &step["observation"]["results"][0]["content"],
        ];
        let words: Vec<_> = parts.iter().filter_map(|part| part.as_str()).filter(|word| !word.is_empty()).collect();
        format!("{}{}", if step["is_copied_context"] == true { "copied " } else { "" }, words.join("|"))
    };
    trajectory["steps"].as_array().unwrap().iter().map(step).collect()
}

/// It speaks the protocol that its argument names.
const AGENT: &str = r#"
history = [user("work")]
while True:
    if sys.argv[1] == "messages":
        version = {"anthropic-version": "2023-06-01"}
        blocks = json.load(post(history, headers=version, path="/messages", system="be good", max_tokens=99))["content"]
        history.append({"role": "assistant", "content": blocks})
        calls = [(block["id"], block["input"]) for block in blocks if "input" in block]
        wrap = lambda id, text: user([{"type": "tool_result", "tool_use_id": id, "content": text}])
    else:
        CONNECTION.request("POST", "/v1/responses", json.dumps({"model": "m", "input": history, "instructions": "be good"}))
        history += (items := json.load(CONNECTION.getresponse())["output"])
        calls = [(item["call_id"], json.loads(item["arguments"])) for item in items if "call_id" in item]
        wrap = lambda id, text: {"type": "function_call_output", "call_id": id, "output": text}
    history += [wrap(id, subprocess.getoutput(call["command"])) for id, call in calls or exit()]
"#;

#[apply(rootless_scenario)]
fn any_branch_is_a_valid_trajectory(rig: &Rig) {
    let model = Model::with_commands(&["echo one", "echo wrong"]);
    rig.run("new empty");
    rig.record(&model);
    rig.fork_and_wait("main@2 retry --say HINT").ok();
    rig.exec("retry", "printf after");
    rig.try_with("fork main@2 gated --gate _", &["! grep -q wrong || { echo no; false; }"]).ok();
    rig.run("wait gated");
    rig.write("other.py", format!("from agent import *\n{AGENT}"));
    ["messages", "responses"]
        .iter()
        .for_each(|name| drop(rig.try_record(&model, &format!("{name} -- python3 other.py {name}")).ok()));

    let all = exported(rig, &["retry", "gated", "messages", "responses", "main@2", "empty"]);
    let start = ["copied user|work", "copied agent|thinking|echo one|one"];
    let retry = ["user|HINT", "agent|thinking|echo right|right", "agent|thinking", "agent|printf after|after"];
    assert_eq!(outline(&all[0]), [&start[..], &retry].concat());
    assert_eq!(
        outline(&all[1])[2..],
        ["agent|thinking|echo wrong|This call was refused, and did not run: no", "agent|thinking"]
    );
    for other in &all[2..4] {
        let steps = outline(other).join(" ").replace("thinking|", "");
        assert_eq!(steps, "system|be good user|work agent|echo one|one agent|echo wrong|wrong agent|thinking");
    }
    assert_eq!(outline(&all[4]), ["user|work", "agent|thinking|echo one|one"]);
    assert_eq!(
        all[0]["steps"][1]["metrics"],
        json!({ "prompt_tokens": 100, "completion_tokens": 7, "cached_tokens": 60 })
    );
}
