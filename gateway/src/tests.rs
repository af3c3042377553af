//! The parts that work on bytes alone.

use coppice_protocols::layout::Layout;
use coppice_trace::model::Protocol;
use coppice_trace::{Rope, Store};
use serde_json::json;

use crate::Masks;
use crate::http::{Arrival, Inbox};

#[test]
fn a_growing_conversation_is_stored_once_and_reads_back_exactly() {
    let folder = tempfile::tempdir().unwrap();
    let (store, mut random) = (Store::open(folder.path()).unwrap(), fastrand::Rng::with_seed(1));
    let mut text = |length| String::from_iter((0..length).map(|_| random.alphanumeric()));
    let (mut writer, tools, mut messages, mut body) = (store.writer(), text(20_000), Vec::new(), String::new());
    for _ in 0..60 {
        messages.push(json!({ "role": "user", "content": text(2000) }));
        body = json!({ "id": text(9), "instructions": tools, "messages": messages, "metadata": text(9), "tools": [tools] }).to_string();
        let rope = Rope::store(&mut writer, &Layout::of(&Protocol::Chat.into(), body.as_bytes()).strands()).unwrap();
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
