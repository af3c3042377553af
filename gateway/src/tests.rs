//! The parts that work on bytes alone.

use coppice_trace::model::{Order, Protocol};
use coppice_trace::{Rope, Store};
use serde_json::{Value, json};

use crate::http::{Arrival, Inbox};
use crate::layout::Layout;
use crate::steering::Steering;
use crate::{Keys, Masks, check_upstream};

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
    let keys = Keys { openai: Some("sk-sk-0123456789".to_owned()), anthropic: Some("none".to_owned()) };
    for size in 1..30 {
        let (mut unsent, mut passed) = (Vec::new(), Vec::new());
        for piece in b"none sk-sk-sk-0123456789 sk-s!".chunks(size) {
            unsent.extend(piece);
            let safe = keys.blot_out(&mut unsent);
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
