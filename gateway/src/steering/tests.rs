use coppice_protocols::Endpoint;
use coppice_protocols::layout::Layout;
use coppice_protocols::reply::{self, ToolResult};
use coppice_trace::model::{Order, Protocol, Reply, ToolCall};
use serde_json::{Value, json};

use super::Steering;

/// `u1` is a user's message, `a1` the model's call with the id 1, `t1` its result, `s` a system prompt. What follows a
/// colon changes only the text.
fn chat(words: &str) -> Vec<u8> {
    let message = |word: &str| {
        let id = word[1..].split(':').next();
        match &word[..1] {
            "s" => json!({ "role": "system", "content": word }),
            "u" => json!({ "role": "user", "content": word }),
            "a" => json!({ "role": "assistant", "content": word, "tool_calls": [{ "id": id, "function": {} }] }),
            _ => json!({ "role": "tool", "tool_call_id": id, "content": word }),
        }
    };
    json!({ "messages": Vec::from_iter(words.split(' ').map(message)) }).to_string().into_bytes()
}

fn sent(steering: &mut Steering, protocol: Protocol, body: &[u8]) -> String {
    String::from_utf8(
        steering.steer(&protocol.into(), body, 1, false).edits.body.map_or_else(|| body.to_vec(), Into::into),
    )
    .unwrap()
}

fn told(text: &str) -> Steering {
    let mut steering = Steering::default();
    steering.order(Order::Say { text: text.to_owned() });
    steering
}

#[test]
fn a_message_keeps_its_place_however_the_agent_edits_its_history() {
    for (first, later) in [
        ("s u1 a1 t1 *", "s u1 a1 t1 * a2 t2"),
        ("s u1 a1 t1 *", "s:later u1 a1 t1:elided * a2 t2"),
        ("u1 a1 t1 a2 t2 *", "u1 a2 t2 * a3 t3"),
        ("u1 a1 t1 a2 t2 *", "u1:summary a2 t2 * a3 t3"),
        ("u1 a1 t1 u:reminder *", "u1 a1 t1 * a2 t2 u:another"),
        ("u1 a1 t1 *", "u1 a1 t1 t9 * a2"),
        ("u1 *", "u1 * u2"),
        ("u1 * a:prefill", "u1 * a1 t1"),
        ("u1 a1 t1 a1 t1 *", "u1 a1 t1 a1 t1 * a1 t1"),
        ("u1 a1 t1 *", "u:title"),
        ("u1 a1 t1 *", "u:subagent a1 t1:other"),
        ("u1 a1 t1 a2 t2 *", "u1 a:summary u2"),
    ] {
        let mut steering = told("*");
        for words in [first, first, later] {
            let request: Value =
                serde_json::from_str(&sent(&mut steering, Protocol::Chat, &chat(&words.replace(" *", "")))).unwrap();
            let texts =
                request["messages"].as_array().unwrap().iter().map(|message| message["content"].as_str().unwrap());
            assert_eq!(Vec::from_iter(texts).join(" "), words);
        }
    }
}

#[test]
fn an_edit_leaves_every_other_byte_as_it_was() {
    let body =
        "{ \"z\":1.50,\r\n \"messages\" : [ {\"role\":\"user\",\"content\":\"\\u00e9 \\ud83d\"} ] , \"model\":\"a\"}";
    let mut steering = told("\"hi\"");
    steering.order(Order::Model { name: "b".to_owned() });
    let expected = body.replace("} ]", r#"},{"content":"\"hi\"","role":"user"} ]"#).replace("\"a\"", "\"b\"");
    assert_eq!(sent(&mut steering, Protocol::Chat, body.as_bytes()), expected);
    for other in ["not JSON", "[]", r#"{"model":"small","messages":[]}"#] {
        assert_eq!(sent(&mut steering, Protocol::Chat, other.as_bytes()), other);
    }
}

#[test]
fn a_string_of_input_becomes_a_list_and_server_side_history_gets_a_message_once() {
    let mut steering = told("hi");
    let first: Value = serde_json::from_str(&sent(&mut steering, Protocol::Responses, br#"{"input":"task"}"#)).unwrap();
    assert_eq!(
        (&first["input"][0]["content"], &first["input"][1]["content"][0]["text"]),
        (&json!("task"), &json!("hi"))
    );
    let next = r#"{"previous_response_id":"r","input":[{"type":"function_call_output","call_id":"1","output":""}]}"#;
    assert!(steering.steer(&Protocol::Responses.into(), next.as_bytes(), 2, false).edits.body.is_none());
}

#[test]
fn for_anthropic_a_message_goes_before_a_system_message_that_ends_the_request() {
    let mut steering = told("HINT");
    for words in ["u1 s", "u1 s a1 t1"] {
        let request: Value = serde_json::from_str(&sent(&mut steering, Protocol::Messages, &chat(words))).unwrap();
        assert_eq!(request["messages"][1]["content"][0]["text"], "HINT");
    }
}

#[test]
fn for_anthropic_a_withheld_turn_follows_the_system_message_that_its_thoughts_are_bound_to() {
    let (mut steering, turn) = (Steering::default(), br#"{"content":[{"type":"text","text":"turn"}]}"#);
    steering.rebut(&Layout::of(&Protocol::Messages.into(), &chat("u1 s")), 1, turn, &[], "undone");
    steering.order(Order::Say { text: "HINT".to_owned() });
    for words in ["u1 s", "u1 s a1 t1"] {
        let request: Value = serde_json::from_str(&sent(&mut steering, Protocol::Messages, &chat(words))).unwrap();
        let roles = request["messages"].as_array().unwrap()[..5].iter().map(|message| &message["role"]);
        assert_eq!(Vec::from_iter(roles), ["user", "system", "assistant", "user", "user"]);
    }
}

#[test]
fn a_side_request_takes_no_order() {
    let (mut steering, main) = (Steering::default(), br#"{"tools":[],"messages":[{"role":"user","content":"x"}]}"#);
    sent(&mut steering, Protocol::Chat, main);
    steering.order(Order::Say { text: "HINT".to_owned() });
    assert!(!sent(&mut steering, Protocol::Chat, &chat("u:title")).contains("HINT"));
    assert!(sent(&mut steering, Protocol::Chat, main).contains("HINT"));
}

#[test]
fn a_message_that_a_first_request_for_a_title_took_reaches_the_work_too() {
    let (mut steering, main) = (told("HINT"), br#"{"tools":[],"messages":[{"role":"user","content":"x"}]}"#);
    for request in [&chat("u:title")[..], main, main] {
        assert_eq!(sent(&mut steering, Protocol::Chat, request).matches("HINT").count(), 1);
    }
}

#[test]
fn a_message_that_only_failed_requests_had_is_said_again_if_the_agent_starts_afresh() {
    let counts = |requests: &[(&str, bool)]| {
        let mut steering = told("HINT");
        Vec::from_iter(requests.iter().zip(1..).map(|((words, fails), call)| {
            let body = [br#"{"tools":[],"#, &chat(words)[1..]].concat();
            let edits = steering.steer(&Protocol::Chat.into(), &body, call, false).edits;
            if *fails {
                steering.note_failure(call);
            }
            String::from_utf8_lossy(&edits.body.unwrap_or_default()).matches("HINT").count()
        }))
    };
    assert_eq!(counts(&[("u1", true), ("u1", true), ("u:new", false), ("u:new a1 t1", false)]), [1, 1, 1, 1]);
    assert_eq!(counts(&[("u1", true), ("u1", false), ("u1 a1 t1", true), ("u:new", false)]), [1, 1, 1, 0]);
}

#[test]
fn cache_marks_go_only_where_they_may_and_only_if_there_are_none() {
    let mut steering = Steering::default();
    steering.adds_cache_marks = true;
    let (user, model) =
        (|content| json!({ "role": "user", "content": content }), json!({ "role": "assistant", "content": "a" }));
    let last = json!([{ "type": "tool_result", "tool_use_id": "1" }, { "type": "text", "text": " " }]);
    let request = json!({ "system": "", "tools": [{ "name": "t" }], "messages": [user(json!("1")), model, user(json!("2")), model, user(last), model] });
    let marked = sent(&mut steering, Protocol::Messages, request.to_string().as_bytes());
    let parsed: Value = serde_json::from_str(&marked).unwrap();
    for place in ["/tools/0", "/messages/2/content/0", "/messages/4/content/0"] {
        assert_eq!(parsed.pointer(&format!("{place}/cache_control/type")), Some(&json!("ephemeral")), "{marked}");
    }
    assert_eq!(marked.matches("cache_control").count(), 3);
    assert_eq!(parsed["messages"][0]["content"], json!([{ "type": "text", "text": "1" }]));
    assert_eq!(sent(&mut steering, Protocol::Messages, marked.as_bytes()), marked);
}

#[test]
fn a_system_message_that_will_be_cleared_gets_no_mark() {
    let mut steering = Steering { adds_cache_marks: true, ..Steering::default() };
    let system = json!({ "role": "system", "content": "now", "clear_at": "next_user_message" });
    let request = json!({ "messages": [{ "role": "user", "content": "1" }, system] }).to_string();
    let marked: Value = serde_json::from_str(&sent(&mut steering, Protocol::Messages, request.as_bytes())).unwrap();
    assert!(marked["messages"][0]["content"][0]["cache_control"].is_object() && marked["messages"][1] == system);
}

#[test]
fn the_refusal_of_a_programmatic_call_goes_to_its_container_and_a_message_waits() {
    let call = json!({ "type": "tool_use", "id": "a", "name": "f", "input": {}, "caller": { "type": "code_execution_20260120" } });
    let response = json!({ "content": [call], "container": { "id": "box" } }).to_string();
    let call = reply::read(Protocol::Messages, response.as_bytes()).reply.tool_calls.remove(0);
    let (mut steering, results) = (Steering::default(), [ToolResult { call, text: "no".to_owned(), is_error: true }]);
    steering.rebut(&Layout::of(&Protocol::Messages.into(), &chat("u1")), 1, response.as_bytes(), &results, "");
    steering.order(Order::Say { text: "HINT".to_owned() });
    let again = sent(&mut steering, Protocol::Messages, &chat("u1"));
    assert!(again.contains(r#""container":"box""#) && again.contains("tool_result") && !again.contains("HINT"));
    assert!(sent(&mut steering, Protocol::Messages, &chat("u1 a1 u2")).contains("HINT"));
}

#[test]
fn a_refusal_reaches_the_model_of_a_request_that_has_no_input() {
    let call = json!({ "type": "function_call", "call_id": "a", "name": "f", "arguments": "{}" });
    let response = json!({ "id": "r", "output": [call] }).to_string();
    for (request, items) in [(r#"{"prompt":{"id":"p"}}"#, 2), (r#"{"conversation":"c","input":[]}"#, 1)] {
        let call = reply::read(Protocol::Responses, response.as_bytes()).reply.tool_calls.remove(0);
        let (mut steering, results) =
            (Steering::default(), [ToolResult { call, text: "no".to_owned(), is_error: true }]);
        steering.rebut(
            &Layout::of(&Protocol::Responses.into(), request.as_bytes()),
            1,
            response.as_bytes(),
            &results,
            "",
        );
        let again: Value = serde_json::from_str(&sent(&mut steering, Protocol::Responses, request.as_bytes())).unwrap();
        assert_eq!(
            (again["input"].as_array().unwrap().len(), &again["input"][items - 1]["output"]),
            (items, &json!("no"))
        );
    }
}

#[test]
fn for_gemini_the_model_is_in_the_path_and_a_setting_in_the_config() {
    let (mut steering, fields) = (told("hi"), [("top_p", json!(0.5)), ("seed", json!(null)), ("labels", json!({}))]);
    steering.order(Order::Model { name: "models/b/../c?d".to_owned() });
    steering
        .order(Order::Settings { fields: fields.map(|(name, value)| (name.to_owned(), value)).into(), protocol: None });
    let endpoint = Endpoint::new(Protocol::Gemini, "/v1/models/a:streamGenerateContent?key=own&alt=sse");
    let body = br#"{"contents":{"parts":{"text":"x"}},"generation_config":{"topP":1,"seed":2}}"#;
    let edits = steering.steer(&endpoint, body, 1, false).edits;
    assert_eq!(edits.path.unwrap(), "/v1/models/c%3Fd:streamGenerateContent?alt=sse");
    let contents = r#"[{"parts":{"text":"x"}},{"parts":[{"text":"hi"}],"role":"user"}]"#;
    assert_eq!(
        edits.body.unwrap(),
        format!(r#"{{"contents":{contents},"generation_config":{{"topP":0.5}},"labels":{{}}}}"#)
    );
}

#[test]
fn a_supplied_call_has_the_kind_and_the_namespace_of_its_tool() {
    let (custom, function) =
        (|name| json!({ "type": "custom", "name": name }), |name| json!({ "type": "function", "name": name }));
    let namespace = json!({ "type": "namespace", "name": "mail", "tools": [custom("send"), function("read")] });
    let item = json!({ "type": "additional_tools", "role": "developer", "tools": [namespace] });
    let request = json!({ "tools": [function("read")], "input": [item] }).to_string();
    let (mut steering, call) =
        (Steering::default(), |name: &str| ToolCall { name: name.into(), ..ToolCall::default() });
    steering.order(Order::Answer(Reply::new("", ["send", "read", "mail.read"].map(call).into())));
    let (_, response) = steering.steer(&Protocol::Responses.into(), request.as_bytes(), 1, true).supplied.unwrap();
    let output = serde_json::from_str::<Value>(&response).unwrap()["output"].take();
    let calls = output.as_array().unwrap().iter().map(|it| json!([it["type"], it["namespace"], it["name"]]));
    let expected = json!([
        ["custom_tool_call", "mail", "send"],
        ["function_call", null, "read"],
        ["function_call", "mail", "read"]
    ]);
    assert_eq!(Value::from_iter(calls), expected);
}
