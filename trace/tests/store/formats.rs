//! Stored bytes never change unnoticed. If a golden hash must change, so must the format's version.

use std::fs;

use coppice_trace::directory::{self, Edits};
use coppice_trace::effect::Reversibility;
use coppice_trace::{
    Commit, Content, Error, Event, Gap, HardLink, Id, Kind, Meta, Node, Objects, OsText, Output, Rope, Store, codec,
};

use crate::{noise, scratch_store};

pub fn sample_commit() -> Commit {
    let output = Output { content: Content { size: 3, id: Id::of(b"out") }, omitted: 1 };
    let mut commit = Commit::new("main".to_owned(), Id::of(b"policy"), Id::of(b"files"));
    (commit.parents, commit.step) = (vec![Id::of(b"parent")], 2);
    commit.time = "2025-01-02T03:04:05.000000006Z".parse().unwrap();
    (commit.processes, commit.shell) = (Some(Id::of(b"processes")), Some(2));
    commit.gaps = vec![Gap { pid: Some(41), program: "gdb".to_owned(), reason: "is traced".to_owned() }];
    commit.events = vec![
        Event::Command {
            command: OsText::from_bytes(*b"ls \xff"),
            timeout_ms: Some(500),
            interactive: false,
            spares_children: false,
            user: None,
            service: None,
            mark: Reversibility::Irreversible,
        },
        Event::Outcome { status: 1, timed_out: false, duration_us: 9, stdin: output, stdout: output, stderr: output },
        Event::FilesChanged { added: 1, modified: 2, deleted: 3, mark: Reversibility::Reversible },
    ];
    commit
}

/// Entries of every kind in turn.
fn sample_entries(count: usize) -> Edits {
    let xattrs = vec![("user.note".into(), vec![0, 255])];
    let meta = Meta { mode: 0o4755, uid: 1000, gid: 100, mtime: (-1, 999_999_999), xattrs };
    let kinds = [
        Kind::File { content: Content { size: 4, id: Id::of(b"text") }, link: Some(HardLink { group: 7, names: 2 }) },
        Kind::Directory { entries: directory::empty(), opaque: true },
        Kind::Symlink("../target".into()),
        Kind::Fifo,
        Kind::Socket,
        Kind::Whiteout,
    ];
    let entry = |(number, kind)| (format!("entry-{number}").into(), Some(Node { meta: meta.clone(), kind }));
    kinds.into_iter().cycle().take(count).enumerate().map(entry).collect()
}

#[test]
fn the_commit_format_is_pinned() {
    let bytes = codec::encode(&sample_commit());
    assert_eq!(Id::of(&bytes).to_string(), "9b493f1e3751b9e96a061caa17e16c03c74ddf10e36e5124a8698f37fb6bc5ce");
    assert_eq!(codec::decode::<Commit>(&bytes).unwrap(), sample_commit());
}

#[test]
fn the_directory_format_is_pinned_on_both_sides_of_the_split() {
    let (_folder, store) = scratch_store();
    let id_with = |count| directory::update(&mut store.writer(), directory::empty(), sample_entries(count)).unwrap();
    assert_eq!(
        [0, 128, 129].map(|count| id_with(count).to_string()),
        [
            "2b5061c3c3edb0dcdee5b164f5ce5bb76a3e6bc8a855795cafcac819a962797f",
            "0aa629b8a7bf30b131b107486f4944c65763d27f3d912b25911086f00cb1f483",
            "b12dede53698a21ebaa5769b8d6669d479853d7367fd6a0e239f91c95cce216a"
        ]
    );
}

#[test]
fn the_chunk_list_format_and_the_cut_points_are_pinned() {
    let (_folder, store) = scratch_store();
    let content = Content::store(&mut store.writer(), &noise(0, 1 << 20)).unwrap();
    assert_eq!(content.id.to_string(), "775b34587b1413a38878c627af8be0e11137eea76161eaaa7ce80960f4be3057");
}

#[test]
fn the_rope_format_is_pinned() {
    let (_folder, store) = scratch_store();
    let mut writer = store.writer();
    let rope = Rope::store(&mut writer, &[vec![b"a", b"", b"bc"], vec![], vec![b"d"]]).unwrap();
    assert_eq!((rope.size, rope.read(&writer).unwrap()), (4, b"abcd".to_vec()));
    assert_eq!(rope.id.to_string(), "f9b634e8e82fba879bb311adc775f4399d1694c05730f6eeead7ed589bdb79bc");
}

#[test]
fn a_commit_with_a_field_from_the_future_still_reads() {
    let json = String::from_utf8(codec::encode(&sample_commit())).unwrap();
    let extended = json.replace(r#""status":"#, r#""novel":true,"status":"#);
    assert_ne!(extended, json);
    assert_eq!(codec::decode::<Commit>(extended.as_bytes()).unwrap(), sample_commit());
}

#[track_caller]
fn assert_newer<T>(outcome: Result<T, Error>, format: &str) {
    let error = outcome.err().expect("it was accepted");
    assert!(matches!(error, Error::Newer { what, found: 99, .. } if what == format), "{error}");
}

#[test]
fn newer_objects_are_refused() {
    let (_folder, store) = scratch_store();
    let mut writer = store.writer();
    let objects: [&[u8]; 3] = [br#"{"format":99}"#, b"CPdr\x63\0\0\0", b"CPcl\x63\0\0\0"];
    let [commit, listing, chunks] = objects.map(|bytes| writer.put(bytes).unwrap());
    assert_newer(writer.load::<Commit>(commit), "commit");
    assert_newer(directory::list(&writer, listing), "directory");
    assert_newer(Content { size: 1 << 20, id: chunks }.read(&writer), "chunk list");
}

#[test]
fn a_newer_pack_or_store_is_refused() {
    let (folder, store) = scratch_store();
    let mut writer = store.writer();
    let id = writer.put(b"bytes").unwrap();
    writer.commit(|_| Ok(())).unwrap();
    drop(store);

    let pack = folder.path().join("packs/00000000.pack");
    let mut bytes = fs::read(&pack).unwrap();
    // Whose records may be laid out in any other way.
    bytes[4] = 99;
    bytes.insert(8, 0);
    fs::write(pack, bytes).unwrap();
    assert_newer(Store::open(folder.path()).and_then(|store| store.get(id)), "pack");

    fs::write(folder.path().join("format"), "coppice store 99\n").unwrap();
    assert_newer(Store::open(folder.path()), "store");
}
