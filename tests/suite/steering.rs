//! The counterfactual edits, in each protocol, with the vendors' own packages as clients.

use std::sync::{Arc, Barrier};

use coppice_tests::*;
use serde_json::Value;

use crate::agents::{COMMANDS, work_of};

/// A message without its cache marks, which move with the end of the conversation.
fn without_marks(value: &Value) -> Value {
    match value {
        // Some agents make a list of just the string that they mark.
        Value::Array(items) if items.len() == 1 && items[0]["type"] == "text" => items[0]["text"].clone(),
        Value::Array(items) => items.iter().map(without_marks).collect(),
        Value::Object(fields) => fields
            .iter()
            .filter(|(name, _)| *name != "cache_control")
            .map(|(name, value)| (name.clone(), without_marks(value)))
            .collect(),
        other => other.clone(),
    }
}

/// Each request extends the one before, and all but the first have the hint once. That may come before a system message
/// that ends the first, which no user's message can follow.
#[track_caller]
pub fn assert_hint_stays(requests: &[Asked]) {
    let mut histories =
        Vec::from_iter(requests.iter().map(|asked| Vec::from_iter(asked.messages().iter().map(without_marks))));
    assert!(histories.len() > 2);
    histories[0].pop_if(|last| last["role"] == "system");
    for (pair, asked) in histories.windows(2).zip(&requests[1..]) {
        assert!(pair[1].starts_with(&pair[0]) && asked.body.matches("HINT").count() == 1, "{pair:?}");
    }
}

fn edits_work_with(rig: &Rig, protocol: &str) {
    let model = Model::with_commands(&["echo 1 >>work", "echo wrong >>work"]);
    rig.add_program("sdk_agent.py");
    let recorded = model.during(|| {
        rig.try_record(&model, &format!("main -- {}/python/bin/python sdk_agent.py {protocol}", tools())).ok()
    });
    let usage = Vec::from_iter(rig.events("main", "model_response").iter().map(|response| response["usage"].clone()));
    let counts = ["input_tokens", "cached_tokens", "output_tokens"].map(|field| column(&usage, field).concat());
    assert_eq!(counts, ["100", "60", "7"].map(|count| count.repeat(6)));
    assert_eq!(column(&rig.events("main", "tool_call"), "arguments")[2], r#"{"command":"echo 1 >>work"}"#);
    assert_eq!(rig.events("main", "tool_result").len(), 4);
    assert!(rig.events("main", "model_request").iter().all(|request| request["prefix_break"].is_null()));
    assert_eq!(recorded[1].body.matches("cache_control").count(), if protocol == "messages" { 3 } else { 0 });

    // The second conversation, which is the streamed one, knows nothing of what was said in the first.
    let hinted = model.during(|| rig.fork_and_wait("main@2 hinted --say HINT --model other").ok());
    assert_hint_stays(&[&recorded[1..2], &hinted[..2]].concat());
    assert!(hinted.iter().all(|asked| asked.json()["model"] == "other" || asked.path.contains("/models/other:")));
    assert_eq!(work_of(rig, "hinted"), "1 right 1 wrong");
    assert_eq!(model.during(|| rig.fork_and_wait("hinted@3 same").ok())[0].body, hinted[1].body);

    for (step, expected) in [(2, "1 mine 1 wrong"), (5, "1 wrong 1 mine")] {
        let (rev, name) = (format!("main@{step}"), format!("called-{step}"));
        let call = r#"bash={"command": "echo mine >>work"}"#;
        let asked = model.during(|| {
            (
                rig.try_arguments(&["fork", &rev, &name, "--answer", "So:", "--call", call]).ok(),
                rig.run(&format!("wait {name}")),
            )
        });
        assert_eq!((&*work_of(rig, &name), asked.len()), (expected, 6 - step));
        let supplied = |name: &str| rig.try_run(&format!("show {name}@{} --response", step + 1)).stdout;
        recorded[step - 1].assert_sdk_takes(str::from_utf8(&supplied(&name)).unwrap());
        rig.try_arguments(&["fork", &rev, &format!("told-{step}"), "--answer", "\"é\"\n"]).ok();
        assert!(rig.run(&format!("attach told-{step}")).contains("\"é\""));
        recorded[step - 1].assert_sdk_takes(str::from_utf8(&supplied(&format!("told-{step}"))).unwrap());
    }
    assert_eq!(model.during(|| rig.run("replay called-5 again")).len(), 0);
}

#[apply(rootless_scenario)]
fn edits_work_with_chat_completions(rig: &Rig) {
    edits_work_with(rig, "chat");
}

#[apply(rootless_scenario)]
fn edits_work_with_responses(rig: &Rig) {
    edits_work_with(rig, "responses");
}

#[apply(rootless_scenario)]
fn edits_work_with_messages(rig: &Rig) {
    edits_work_with(rig, "messages");
}

#[apply(rootless_scenario)]
fn edits_work_with_gemini(rig: &Rig) {
    edits_work_with(rig, "gemini");
}

#[apply(rootless_scenario)]
fn what_is_said_to_a_live_run_joins_its_next_request_and_outlasts_the_daemon(rig: &Rig) {
    let said = Arc::new(Barrier::new(2));
    let until_said = said.clone();
    let model = Model::start(move |asked, line| {
        (asked.number == 1).then(|| until_said.wait());
        line.answer(asked, COMMANDS.get(asked.turn()).copied());
    });
    rig.try_record(&model, "main --detach -- python3 agent.py").ok();
    model.await_requests(2);
    rig.try_arguments(&["say", "main", "HINT: \"quotes\", é, \\ and\r\nlines"]).ok();
    said.wait();
    rig.run("wait main");
    let requests = model.requests();
    assert_hint_stays(&requests[1..]);
    assert_eq!(requests[2].messages()[5]["content"], "HINT: \"quotes\", é, \\ and\r\nlines");
    rig.run("daemon stop");
    assert_eq!(model.during(|| rig.fork_and_wait("main@3 fork").ok())[0].body, requests[2].body);
}

#[apply(rootless_scenario)]
fn a_fork_can_ask_another_server(rig: &Rig) {
    let (first, second) = (Model::with_commands(&COMMANDS), Model::with_commands(&["", "", "echo other >>work"]));
    rig.record(&first);
    rig.fork_and_wait(&format!("main@3 moved --upstream {}/v1", second.url)).ok();
    assert_eq!((work_of(rig, "moved"), first.requests().len()), ("1 2 other".to_owned(), 5));
    assert_eq!(second.requests()[0].path, "/v1/chat/completions");
    assert_eq!(second.during(|| (rig.run("replay moved@4 again --live"), rig.run("wait again"))).len(), 1);
}
