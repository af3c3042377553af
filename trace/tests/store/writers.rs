//! A writer's objects appear all at once, or not at all.

use coppice_trace::{Error, Id, Objects, Store};

use crate::{noise, packed_bytes, scratch_store};

/// More than a writer buffers, so that some of it reaches the pack.
const BULK: usize = 3 << 20;

fn commit(store: &Store, bytes: &[u8]) -> Id {
    let mut writer = store.writer();
    let id = writer.put(bytes).unwrap();
    writer.commit(|_| Ok(())).unwrap();
    id
}

#[test]
fn a_dropped_writer_leaves_nothing() {
    let (folder, store) = scratch_store();
    let kept = commit(&store, b"kept");
    let (before, mut writer) = (packed_bytes(folder.path()), store.writer());
    let id = writer.put(&noise(1, BULK)).unwrap();
    assert_eq!(writer.get(id).unwrap().len(), BULK);
    assert!(matches!(store.get(id), Err(Error::Missing(_))));
    drop(writer);
    assert_eq!((store.all_objects().unwrap(), packed_bytes(folder.path())), (vec![kept], before));
}

#[test]
fn a_commit_whose_refs_fail_leaves_nothing() {
    let (folder, store) = scratch_store();
    let mut writer = store.writer();
    let id = writer.put(b"doomed").unwrap();
    writer.commit(|_| Err(Error::Missing(id))).unwrap_err();
    assert_eq!((store.contains(id).unwrap(), packed_bytes(folder.path())), (false, 0));
    assert_eq!(store.get(commit(&store, b"next")).unwrap(), b"next");
}

#[test]
fn reopening_cuts_off_what_a_crash_left() {
    let (folder, store) = scratch_store();
    let kept = commit(&store, b"kept");
    let (before, mut writer) = (packed_bytes(folder.path()), store.writer());
    writer.put(&noise(1, BULK)).unwrap();
    std::mem::forget(writer);
    drop(store);
    assert!(packed_bytes(folder.path()) > before);
    let store = Store::open(folder.path()).unwrap();
    assert_eq!((store.all_objects().unwrap(), packed_bytes(folder.path())), (vec![kept], before));
    assert_eq!(store.get(kept).unwrap(), b"kept");
}

#[test]
fn a_writer_does_not_rely_on_anothers_uncommitted_objects() {
    let (_folder, store) = scratch_store();
    let mut abandoned = store.writer();
    abandoned.put(b"shared").unwrap();
    let id = commit(&store, b"shared");
    drop(abandoned);
    assert_eq!(store.get(id).unwrap(), b"shared");
}
