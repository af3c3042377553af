//! Listings behave like a map, however they are split.

use coppice_trace::directory::{self, Edits, Listing};
use coppice_trace::{Error, Id, Kind, Meta, Node, OsText, Writer};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::{packed_bytes, scratch_store, seeded};

fn name(number: u32) -> OsText {
    format!("file-{number}").into()
}

fn node(mode: u32) -> Node {
    Node { meta: Meta { mode, ..Meta::default() }, kind: Kind::Fifo }
}

fn numbered(count: u32) -> Listing {
    (0..count).map(|number| (name(number), node(0))).collect()
}

fn build(writer: &mut Writer, listing: &Listing) -> Id {
    let edits = listing.iter().map(|(name, node)| (name.clone(), Some(node.clone()))).collect();
    directory::update(writer, directory::empty(), edits).unwrap()
}

/// Half of these edits remove one of 256 names, so a listing hovers around the size at which it is split.
fn edits() -> impl Strategy<Value = Edits> {
    vec((0..256u32, proptest::option::of(0..3u32)).prop_map(|(number, mode)| (name(number), mode.map(node))), 0..200)
}

proptest! {
    #![proptest_config(seeded(32))]

    #[test]
    fn a_listing_matches_a_map_and_its_id_ignores_its_history(start in 100..160u32, rounds in vec(edits(), 1..8)) {
        let (_folder, store) = scratch_store();
        let (mut writer, mut model) = (store.writer(), numbered(start));
        let mut id = build(&mut writer, &model);
        for edits in rounds {
            let (old_id, old) = (id, model.clone());
            id = directory::update(&mut writer, id, edits.clone())?;
            for (name, node) in edits {
                match node {
                    Some(node) => model.insert(name, node),
                    None => model.remove(&name),
                };
            }
            prop_assert_eq!(&directory::list(&writer, id)?, &model);
            prop_assert_eq!(id, build(&mut writer, &model));
            for name in (0..256).step_by(17).map(name) {
                prop_assert_eq!(directory::lookup(&writer, id, &name)?, model.get(&name).cloned());
            }
            let compare = |name| (old.get(&name).cloned(), model.get(&name).cloned(), name);
            let differing = (0..256).map(name).map(compare).filter(|(old, new, _)| old != new);
            let mut expected: Vec<_> = differing.map(|(old, new, name)| (name, old, new)).collect();
            expected.sort_by(|a, b| a.0.cmp(&b.0));
            prop_assert_eq!(directory::differences(&writer, old_id, id)?, expected);
        }
    }
}

#[test]
fn shrinking_back_across_each_split_gives_the_same_id() {
    let (_folder, store) = scratch_store();
    let mut writer = store.writer();
    let (mut count, mut id) = (3000, build(&mut writer, &numbered(3000)));
    for fewer in [2000, 130, 129, 128, 127, 1, 0] {
        id = directory::update(&mut writer, id, (fewer..count).map(|number| (name(number), None)).collect()).unwrap();
        assert_eq!(id, build(&mut writer, &numbered(fewer)), "at {fewer} entries");
        count = fewer;
    }
    assert_eq!(id, directory::empty());
}

#[test]
fn changing_one_entry_of_many_stores_little() {
    let (folder, store) = scratch_store();
    let mut writer = store.writer();
    let id = build(&mut writer, &numbered(20_000));
    writer.commit(|_| Ok(())).unwrap();
    let (before, mut writer) = (packed_bytes(folder.path()), store.writer());
    directory::update(&mut writer, id, vec![(name(7), Some(node(1)))]).unwrap();
    writer.commit(|_| Ok(())).unwrap();
    assert!((1..8 << 10).contains(&(packed_bytes(folder.path()) - before)));
}

#[test]
fn a_name_that_would_lead_elsewhere_is_never_listed() {
    let (_folder, store) = scratch_store();
    let mut writer = store.writer();
    for name in ["", ".", "..", "a/b"] {
        let id = build(&mut writer, &Listing::from([(name.into(), node(0))]));
        assert!(matches!(directory::list(&writer, id), Err(Error::Malformed { .. })), "{name:?}");
    }
}
