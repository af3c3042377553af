//! Feeds any bytes to what reads an agent's requests and a model's responses.

use coppice_protocols::conversation::Conversation;
use coppice_protocols::layout::Layout;
use coppice_protocols::reply::{self, ToolResult};
use coppice_trace::codec;
use coppice_trace::model::{Order, Protocol, Reply};
use serde::de::IgnoredAny;

use crate::http::{Arrival, Inbox};
use crate::steering::Steering;

const PROTOCOLS: [Protocol; 3] = [Protocol::Chat, Protocol::Responses, Protocol::Messages];

fn is_json(bytes: &[u8]) -> bool {
    serde_json::from_slice::<IgnoredAny>(bytes).is_ok()
}

pub fn model_stream(bytes: &[u8]) {
    reply::sampled(bytes);
    for protocol in PROTOCOLS {
        let read = reply::read(protocol, bytes).reply;
        if let Ok(exact) = reply::read_exactly(protocol, bytes) {
            let calls = |exact: reply::Exact| Vec::from_iter(exact.calls.into_iter().map(|call| call.call));
            let delivered = exact.rewritten.as_deref().map_or(bytes, str::as_bytes);
            let again = reply::read_exactly(protocol, delivered).map(calls);
            assert_eq!(again.as_ref(), Ok(&calls(exact)), "the agent must get the calls that the gate is asked about");
        }
        let _ = reply::check_has_no_output(bytes);
        let refuse = |call| ToolResult { call, text: "no".to_owned(), is_error: true };
        let results: Vec<_> = read.tool_calls.iter().cloned().map(refuse).collect();
        let turn = reply::turn_with_results(protocol, false, bytes, &results, "remark");
        assert!(is_json(format!("[{turn}]").as_bytes()), "a withheld turn must be JSON: {turn}");
        for request in [r#"{"stream":true}"#, "{}"] {
            let again = reply::read(protocol, reply::write(protocol, request.as_bytes(), &read).1.as_bytes());
            assert!(again.is_whole);
            let names = |reply: &Reply| Vec::from_iter(reply.tool_calls.iter().map(|call| call.name.clone()));
            assert_eq!((&again.reply.text, names(&again.reply)), (&read.text, names(&read)));
        }
    }
}

/// The requests that come whole, and the status of the refusal that ends them.
fn arrivals<'a>(pieces: impl Iterator<Item = &'a [u8]>) -> (Vec<Vec<u8>>, Option<u16>) {
    let (mut inbox, mut bodies) = (Inbox::default(), Vec::new());
    for piece in pieces {
        inbox.bytes.extend(piece);
        loop {
            match inbox.take_request() {
                Ok(Arrival::Whole(head, body)) => bodies.push([codec::pack(&head), body.to_vec()].concat()),
                Ok(Arrival::Partial { .. }) => break,
                Err(refusal) => return (bodies, Some(refusal.0)),
            }
        }
    }
    (bodies, None)
}

/// As HTTP, and as one or two bodies with a zero byte between them.
pub fn request(bytes: &[u8]) {
    assert_eq!(
        arrivals(bytes.chunks(bytes.len() / 16 + 1)),
        arrivals([bytes].into_iter()),
        "it matters where it is cut"
    );
    let mut bodies = bytes.splitn(2, |byte| *byte == 0);
    let (bytes, later) = (bodies.next().unwrap_or_default(), bodies.next().unwrap_or_default());
    let layout = Layout::of(bytes);
    assert!(layout.strands().concat().concat() == bytes, "it must be stored as it is");
    let conversation = Conversation::of(&layout);
    assert!(conversation.extends(&conversation));
    for protocol in PROTOCOLS {
        let mut steering = Steering::default();
        steering.adds_cache_marks = true;
        steering.order(Order::Say { text: "hint".to_owned() });
        steering.order(Order::Model { name: "other".to_owned() });
        let [first, again] = [1, 2].map(|call| steering.steer(protocol, bytes, call, false).edited);
        assert!(first.as_deref().is_none_or(is_json), "an edited request must be JSON");
        assert_eq!(first, again, "a request that is sent again must be edited the same");
        assert!(
            steering.steer(protocol, later, 3, false).edited.as_deref().is_none_or(is_json),
            "and so must a later one"
        );
    }
}
