use std::time::Duration;

use coppice_trace::model::Protocol::{self, Chat, Gemini, Messages, Responses};
use serde_json::{Value, json};

use super::{Answer, Asker, FailureKind, Item, Next, Prompt, Tool, Turn};
use crate::upstream::Upstreams;

fn asker(model: &str, protocol: Option<Protocol>, upstream: Option<&str>) -> Asker {
    Asker::new(model.to_owned(), (protocol, &Upstreams::parse(upstream).unwrap()), Default::default(), 8)
}

fn answer(asker: &mut Asker, status: u16, headers: &[(&str, &str)], body: &Value) -> Next {
    let headers = headers.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect();
    asker.take("it", Ok(Answer { status, headers, body: body.to_string() })).0
}

fn outcome(protocol: Protocol, status: u16, body: &Value) -> String {
    match answer(&mut asker("m", Some(protocol), None), status, &[], body) {
        Next::Done(turn) => format!("cut off: {}", turn.is_cut_off),
        Next::Again { .. } => "again".to_owned(),
        Next::Failed(failure) => format!("{:?}", failure.kind),
    }
}

#[test]
fn a_models_name_and_its_server_decide_the_protocol() {
    let (proxy, google) = (Some("http://proxy"), "https://generativelanguage.googleapis.com/v1beta");
    for (model, upstream, protocol) in [
        ("claude-opus-5-6", proxy, Messages),
        ("gpt-5.4", None, Responses),
        ("gpt-5.10-mini", proxy, Responses),
        ("gpt-6-astra", proxy, Responses),
        ("gpt-5.2-pro", None, Responses),
        ("gpt-5.2", None, Chat),
        ("gpt-35-turbo", proxy, Chat),
        ("gpt-oss-120b", proxy, Chat),
        ("openai/gpt-6-sol", proxy, Chat),
        ("gemini-3.8-flash", None, Gemini),
        ("gemini-3.8-flash", Some("gemini=http://proxy"), Gemini),
        ("gemini-3.8-flash", Some(google), Gemini),
        ("gemini-3.8-flash", Some(&format!("{google}/openai/")), Chat),
        ("gemini-3.8-flash", proxy, Chat),
        ("m", Some("http://proxy/v1/responses"), Responses),
    ] {
        assert_eq!(asker(model, None, upstream).request(&Prompt::default()).endpoint.protocol, protocol, "{model}");
    }
}

#[test]
fn only_a_finished_answer_counts_as_one() {
    let chat = |reason| json!({ "choices": [{ "message": { "content": "a" }, "finish_reason": reason }] });
    let messages = |reason| json!({ "content": [{ "type": "text", "text": "a" }], "stop_reason": reason });
    let responses =
        |reason| json!({ "status": "incomplete", "incomplete_details": { "reason": reason }, "output": [] });
    let gemini =
        |reason| json!({ "candidates": [{ "content": { "parts": [{ "text": "a" }] }, "finishReason": reason }] });
    let refusal = json!({ "type": "message", "content": [{ "type": "refusal", "refusal": "No." }] });
    for (protocol, body, expected) in [
        (Chat, chat("eos"), "cut off: false"),
        (Chat, chat("length"), "cut off: true"),
        (Chat, chat("content_filter"), "Refused"),
        (Chat, chat("error"), "again"),
        (Chat, json!({ "choices": [{ "message": { "refusal": "No." }, "finish_reason": "stop" }] }), "Refused"),
        (Messages, messages("max_tokens"), "cut off: true"),
        (Messages, messages("refusal"), "Refused"),
        (Messages, messages("model_context_window_exceeded"), "Overflow"),
        (Messages, messages("schema_enforcement_failed"), "again"),
        (Responses, responses("max_output_tokens"), "cut off: true"),
        (Responses, responses("content_filter"), "Refused"),
        (Responses, json!({ "status": "completed", "output": [refusal] }), "Refused"),
        (Responses, json!({ "status": "failed", "error": { "code": "server_error" } }), "again"),
        (Responses, json!({ "status": "failed", "error": { "code": "invalid_prompt" } }), "Rejected"),
        (Gemini, json!([gemini("STOP")]), "cut off: false"),
        (Gemini, json!([gemini("")]), "again"),
        (Gemini, gemini("MAX_TOKENS"), "cut off: true"),
        (Gemini, gemini("PROHIBITED_CONTENT"), "Refused"),
        (Gemini, gemini("MALFORMED_FUNCTION_CALL"), "again"),
        (Gemini, json!({ "promptFeedback": { "blockReason": "OTHER" } }), "Refused"),
    ] {
        assert_eq!(outcome(protocol, 200, &body), expected, "{body}");
    }
}

#[test]
fn each_servers_overflow_is_told_from_its_other_complaints() {
    let error = |words| json!({ "error": { "message": words } });
    for words in [
        "prompt is too long: 213462 tokens > 200000 maximum",
        "Your input exceeds the context window of this model",
        "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575)",
        "This model's maximum prompt length is 131072 but the request contains 537812 tokens",
        "Please reduce the length of the messages or completion",
        "This endpoint's maximum context length is 8 tokens",
        "the request exceeds the available context size, try increasing it",
        "Input length (9 tokens) exceeds the maximum allowed length (8 tokens)",
        "Your request exceeded model token limit: 8 (requested: 9)",
        "Input is too long for requested model",
    ] {
        assert_eq!([400, 200, 500].map(|status| outcome(Chat, status, &error(words))), ["Overflow"; 3], "{words}");
    }
    for (status, body, expected) in [
        (413, json!("Request Entity Too Large"), "Overflow"),
        (400, error("context_management: Extra inputs are not permitted"), "Rejected"),
        (400, error("the tool's name is too long"), "Rejected"),
        (429, error("Too many tokens, please wait before trying again"), "again"),
        (429, json!({ "error": { "code": "insufficient_quota" } }), "Rejected"),
        (200, json!({ "error": { "code": 402, "message": "Insufficient credits" } }), "Rejected"),
        (200, json!({ "choices": [{ "finish_reason": "error", "error": { "code": 400 } }] }), "Rejected"),
        (200, json!({ "type": "error", "error": { "type": "overloaded_error" } }), "again"),
    ] {
        assert_eq!(outcome(Chat, status, &body), expected, "{body}");
    }
}

#[test]
fn it_waits_as_long_as_the_server_says_in_any_of_its_ways() {
    let pause = |headers: &[_], body: &Value| match answer(&mut asker("m", None, None), 429, headers, body) {
        Next::Again { pause, .. } => Ok(pause),
        Next::Failed(failure) => Err(failure.kind),
        Next::Done(_) => unreachable!(),
    };
    let (none, seconds) = (&json!({}), |seconds| Ok(Duration::from_secs_f64(seconds)));
    assert_eq!(pause(&[("retry-after", "90")], none), seconds(90.0));
    assert_eq!(pause(&[("retry-after", "2"), ("retry-after-ms", "1500")], none), seconds(1.5));
    assert_eq!(pause(&[("retry-after", "Wed, 21 Oct 2015 07:28:00 GMT")], none), seconds(0.0));
    assert_eq!(pause(&[], &json!({ "error": { "details": [{}, { "retryDelay": "17s" }] } })), seconds(17.0));
    assert_eq!(pause(&[("retry-after", "Fri, 01 Jan 2100 00:00:00 GMT")], none), Err(FailureKind::Passing));
    assert_eq!(pause(&[("x-should-retry", "false")], none), Err(FailureKind::Rejected));
}

#[test]
fn a_schema_keeps_its_order_and_a_model_that_does_not_reason_is_not_asked_for_thoughts() {
    let schema = r#"{"type":"object","properties":{"why":{},"answer":{}}}"#;
    let tool = Tool { name: "f".to_owned(), description: String::new(), schema: schema.to_owned() };
    let prompt = Prompt { tools: vec![tool], ..Prompt::default() };
    assert!(Protocol::ALL.iter().all(|it| asker("m", Some(*it), None).request(&prompt).body.contains(schema)));
    let mut asker = asker("m", Some(Responses), None);
    let complaint = json!({ "error": { "message": "Encrypted content is not supported with this model." } });
    assert!(matches!(answer(&mut asker, 400, &[], &complaint), Next::Again { .. }));
    assert!(!asker.request(&prompt).body.contains("include"));
}

#[test]
fn a_turn_whose_last_block_is_no_object_goes_back_as_it_is() {
    let native = Some(vec![json!({ "role": "assistant", "content": ["odd"] })]);
    let turn = Turn { protocol: Messages, reply: Default::default(), native, usage: None, is_cut_off: false };
    let prompt = Prompt { history: vec![Item::Model(turn, Vec::new())], ..Prompt::default() };
    assert!(asker("m", Some(Messages), None).request(&prompt).body.contains(r#"["odd"]"#));
}

#[test]
fn a_server_that_allows_less_than_anthropic_gets_a_lower_cap_once() {
    let mut asker = asker("claude-x", None, None);
    let cap = |asker: &Asker| {
        serde_json::from_str::<Value>(&asker.request(&Prompt::default()).body).unwrap()["max_tokens"].clone()
    };
    let complaint = json!({ "error": { "message": "max_tokens must be at most 8192" } });
    assert_eq!(cap(&asker), 64_000);
    assert!(matches!(answer(&mut asker, 400, &[], &complaint), Next::Again { .. }) && cap(&asker) == 8192);
    assert!(matches!(answer(&mut asker, 400, &[], &complaint), Next::Failed(_)));
}
