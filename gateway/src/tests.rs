//! The parts that work on bytes alone.

use coppice_protocols::check_upstream;
use coppice_protocols::layout::Layout;
use coppice_runtime::Keys;
use coppice_trace::model::{Order, Protocol};
use coppice_trace::{Rope, Store};
use serde_json::{Value, json};

use crate::Masks;
use crate::http::{Arrival, Inbox};
use crate::steering::Steering;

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
    String::from_utf8(steering.steer(protocol, body, 1, false).edited.map_or_else(|| body.to_vec(), Into::into))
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
    let expected = body.replace("} ]", r#"},{"role":"user","content":"\"hi\""} ]"#).replace("\"a\"", "\"b\"");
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
    assert_eq!(sent(&mut steering, Protocol::Responses, next.as_bytes()), next);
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
    steering.rebut((Protocol::Messages, 1), &chat("u1 s"), turn, &[], "undone");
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
fn a_growing_conversation_is_stored_once_and_reads_back_exactly() {
    let folder = tempfile::tempdir().unwrap();
    let (store, mut random) = (Store::open(folder.path()).unwrap(), fastrand::Rng::with_seed(1));
    let mut text = |length| String::from_iter((0..length).map(|_| random.alphanumeric()));
    let (mut writer, tools, mut messages, mut body) = (store.writer(), text(20_000), Vec::new(), String::new());
    for _ in 0..60 {
        messages.push(json!({ "role": "user", "content": text(2000) }));
        body = json!({ "id": text(9), "instructions": tools, "messages": messages, "metadata": text(9), "tools": [tools] }).to_string();
        let rope = Rope::store(&mut writer, &Layout::of(body.as_bytes()).strands()).unwrap();
        assert!(rope.read(&writer).unwrap() == body.as_bytes());
    }
    assert!(store.used_bytes() < body.len() as u64 * 5 / 4, "{} for {}", store.used_bytes(), body.len());
}

#[test]
fn requests_are_the_same_wherever_their_bytes_are_cut() {
    let wire = b"POST /a HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n3\r\nabc\r\nA;x\r\n0123456789\r\n0\r\n\r\n\
        GET /b HTTP/1.1\r\n\r\nPOST /c HTTP/1.1\r\ncontent-length: 2\r\n\r\nhi";
    for size in 1..=wire.len() {
        let (mut inbox, mut seen) = (Inbox::default(), String::new());
        for piece in wire.chunks(size) {
            inbox.bytes.extend(piece);
            while let Arrival::Whole(head, body) = inbox.take_request().unwrap() {
                seen += &format!("{}={} ", head.target, body.escape_ascii());
            }
        }
        assert_eq!(seen, "/a=abc0123456789 /b= /c=hi ");
    }
}

#[test]
fn an_echoed_key_is_blotted_out_wherever_it_is_cut() {
    let mut keys = Keys::default();
    (keys.openai, keys.anthropic) = (Some("sk-sk-0123456789".to_owned()), Some("none".to_owned()));
    for size in 1..30 {
        let (mut unsent, mut passed) = (Vec::new(), Vec::new());
        for piece in b"none sk-sk-sk-0123456789 sk-s!".chunks(size) {
            unsent.extend(piece);
            let safe = coppice_protocols::redact(&keys, &mut unsent);
            passed.extend(unsent.drain(..safe));
        }
        assert_eq!(passed, b"none sk-**************** sk-s!");
    }
}

#[test]
fn an_upstream_is_the_same_with_or_without_v1() {
    for (given, root) in
        [(" http://a:1/v1/\r\n", "http://a:1"), ("https://a/b", "https://a/b"), ("http://v1", "http://v1")]
    {
        assert_eq!(check_upstream(given).unwrap(), root);
    }
}

#[test]
fn the_named_masks_cover_the_usual_spellings_and_no_plain_number() {
    let masks = Masks::new(&["dates".to_owned(), "durations".to_owned()]).unwrap();
    let differs = |a: &str, b: &str| masks.compare("", a.as_bytes(), b.as_bytes()).is_some();
    for (a, b) in [
        ("2026-01-02T03:04:05.6+01:00", "2027-11-12 13:14:15Z"),
        ("Sat Dec  6 07:00:01 UTC 2026", "Sun Jan 17 17:30:59 UTC 2026"),
        ("Sat, 06 Dec 2026 07:00:01 +0000", "Mon, 18 Jan 2027 07:00:02 +0000"),
        ("3 passed in 0.12s", "3 passed in 1m 2s"),
        ("Wall time: 0.5 seconds", "Wall time: 12 ms"),
    ] {
        assert!(!differs(a, b), "{a}");
    }
    assert!(differs("3 passed in 1s", "4 passed in 1s") && differs("5 sheep", "6 sheep"));
}

fn stream(events: Value) -> Vec<u8> {
    events.as_array().unwrap().iter().flat_map(|event| format!("data: {event}\n\n").into_bytes()).collect()
}

fn turn_after_refusal(protocol: Protocol, response: &[u8]) -> Value {
    let refuse = |call| coppice_protocols::reply::ToolResult { call, text: "no".to_owned(), is_error: true };
    let results: Vec<_> =
        coppice_protocols::reply::read(protocol, response).reply.tool_calls.into_iter().map(refuse).collect();
    serde_json::from_str(&format!(
        "[{}]",
        coppice_protocols::reply::turn_with_results(protocol, false, response, &results, "")
    ))
    .unwrap()
}

#[test]
fn a_withheld_turn_goes_back_with_its_thoughts_unchanged() {
    let start = |index, block| json!({ "type": "content_block_start", "index": index, "content_block": block });
    let more = |index, kind: &str, field: &str, text| json!({ "type": "content_block_delta", "index": index, "delta": { "type": kind, field: text } });
    let response = stream(json!([
        start(0, json!({ "type": "thinking", "thinking": "" })),
        more(0, "thinking_delta", "thinking", "h"),
        more(0, "thinking_delta", "thinking", "m"),
        json!({ "type": "content_block_delta", "index": 0, "delta": { "type": "thinking_delta", "estimated_tokens": 50 } }),
        more(0, "signature_delta", "signature", "S"),
        start(1, json!({ "type": "text", "text": "" })),
        start(2, json!({ "type": "tool_use", "id": "a", "name": "ls", "input": {} })),
        more(2, "input_json_delta", "partial_json", ""),
    ]));
    let turn = json!([{ "type": "thinking", "thinking": "hm", "signature": "S" }, { "type": "tool_use", "id": "a", "name": "ls", "input": {} }]);
    let result = json!([{ "type": "tool_result", "tool_use_id": "a", "content": "no", "is_error": true }]);
    assert_eq!(
        turn_after_refusal(Protocol::Messages, &response),
        json!([{ "role": "assistant", "content": turn }, { "role": "user", "content": result }])
    );

    let thought = json!({ "type": "reasoning", "id": "r", "encrypted_content": "E" });
    let call = json!({ "type": "custom_tool_call", "call_id": "a", "name": "patch", "input": "x" });
    let response = json!({ "output": [{ "type": "reasoning", "id": "unkept" }, thought, call] }).to_string();
    let result = json!({ "type": "custom_tool_call_output", "call_id": "a", "output": "no" });
    assert_eq!(turn_after_refusal(Protocol::Responses, response.as_bytes()), json!([thought, call, result]));
}

#[test]
fn no_form_of_tool_call_gets_past_a_gate_unread() {
    let function = json!({ "name": "bash", "arguments": "rm" });
    let delta = |index, delta| stream(json!([{ "choices": [{ "index": index, "delta": delta }] }]));
    let whole = |response: Value| response.to_string().into_bytes();
    let item = json!({ "type": "function_call", "call_id": "a", "name": "bash", "arguments": "rm" });
    for (protocol, response) in [
        (Protocol::Chat, delta(1, json!({ "tool_calls": [{ "index": 0, "id": "a", "function": function }] }))),
        (
            Protocol::Chat,
            delta(0, json!({ "tool_calls": [{ "index": 0, "id": "a", "custom": { "name": "bash", "input": "rm" } }] })),
        ),
        (Protocol::Chat, delta(0, json!({ "function_call": function }))),
        (
            Protocol::Chat,
            whole(json!({ "choices": [{ "message": { "role": "assistant", "function_call": function } }] })),
        ),
        (
            Protocol::Chat,
            whole(
                json!({ "choices": [{}, { "message": { "role": "assistant", "tool_calls": [{ "function": function }] } }] }),
            ),
        ),
        (Protocol::Responses, stream(json!([{ "type": "response.completed", "response": { "output": [item] } }]))),
        (
            Protocol::Responses,
            whole(
                json!({ "output": [{ "type": "local_shell_call", "call_id": "a", "action": { "command": ["rm"] } }] }),
            ),
        ),
        (
            Protocol::Messages,
            stream(
                json!([{ "type": "content_block_start", "index": 0, "content_block": { "type": "tool_use", "id": "a", "name": "bash", "input": { "command": "rm" } } }]),
            ),
        ),
    ] {
        let calls = coppice_protocols::reply::read(protocol, &response).reply.tool_calls;
        assert!(calls.len() == 1 && calls[0].arguments.contains("rm"), "{}", String::from_utf8_lossy(&response));
        let told = turn_after_refusal(protocol, &response).to_string();
        assert!(told.contains("rm") && told.contains("no"), "{told}");
    }
}

#[test]
fn whatever_is_said_and_whenever_each_prompt_starts_with_the_one_before() {
    let mut random = fastrand::Rng::with_seed(7);
    for protocol in [Protocol::Chat, Protocol::Responses, Protocol::Messages].repeat(60) {
        let list = if protocol == Protocol::Responses { "input" } else { "messages" };
        let (mut steering, mut own) = (Steering::default(), vec![json!({ "role": "user", "content": "task" })]);
        let (mut earlier, mut said) = (Vec::new(), Vec::new());
        for _ in 0..8 {
            for _ in 0..random.u8(..3) {
                let text = format!("hint {} {}", said.len(), ["\"", "\\", "\r\n", "é", "]}"][random.usize(..5)]);
                steering.order(Order::Say { text: said.push_mut(text).clone() });
            }
            let request = json!({ list: own });
            let body = if random.bool() { request.to_string() } else { format!("{request:#}") };
            let request: Value = serde_json::from_str(&sent(&mut steering, protocol, body.as_bytes())).unwrap();
            let prompt = request[list].as_array().unwrap().clone();
            assert!(prompt.starts_with(&earlier), "{earlier:?} then {prompt:?}");
            let (theirs, added): (Vec<_>, Vec<_>) = prompt.iter().cloned().partition(|message| own.contains(message));
            let text = |message: &Value| {
                message["content"].as_str().or(message["content"][0]["text"].as_str()).unwrap().to_owned()
            };
            assert_eq!((&theirs, &Vec::from_iter(added.iter().map(text))), (&own, &said));
            earlier = prompt;
            // Few ids and texts, so that messages repeat. Some requests are sent again as they were.
            let id = random.u8(..2).to_string();
            own.extend(match (random.u8(..4), protocol) {
                (0, _) => continue,
                (1, _) => [json!({ "role": "assistant", "content": id }), json!({ "role": "user", "content": id })],
                (_, Protocol::Chat) => [
                    json!({ "role": "assistant", "tool_calls": [{ "id": id, "function": {} }] }),
                    json!({ "role": "tool", "tool_call_id": id, "content": "" }),
                ],
                (_, Protocol::Messages) => [
                    json!({ "role": "assistant", "content": [{ "type": "tool_use", "id": id }] }),
                    json!({ "role": "user", "content": [{ "type": "tool_result", "tool_use_id": id }] }),
                ],
                _ => [
                    json!({ "type": "function_call", "call_id": id }),
                    json!({ "type": "function_call_output", "call_id": id }),
                ],
            });
        }
    }
}
