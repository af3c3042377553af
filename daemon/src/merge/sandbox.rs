//! Changes that the daemon makes to a running machine's files, other than merges.

use std::collections::BTreeMap;
use std::path::{Component, PathBuf};

use anyhow::{Result, bail};
use coppice_machine::{Caller, Machine};
use coppice_trace::{Commit, Content, Id, Kind, Meta, Node, Objects, OnConflict, Store, diff, directory};

use super::{Folder, Incoming};
use crate::git::{Hider, Stored};

/// Keeps from git what a machine's policy hides and that of the commit `tip` didn't. Nothing may have run in it yet.
pub fn hide_from_git(store: &Store, machine: &Machine, tip: Id, caller: &dyn Caller) -> Result<()> {
    if !machine.policy.hides_more_than(&store.load(store.load::<Commit>(tip)?.policy)?) {
        return Ok(());
    }
    let (_in_use, scratch) = (store.in_use(), &store.scratch());
    let files = Stored { store, tree: machine.recorder.lock().read_files(store)? };
    let hidden = Hider { policy: &machine.policy, layers: Some(&machine.layers), scratch }.hide(files)?;
    let (folder, action) = (Folder::of_sandbox(machine)?, "keep hidden paths from git".to_owned());
    let mut incoming = Incoming::new(store, folder, machine.policy.clone(), hidden.tree, action);
    incoming.changes = diff::changes(store, "/".as_ref(), files.tree, hidden.tree)?;
    if incoming.is_empty() { Ok(()) } else { incoming.write(caller).map(drop) }
}

/// What it takes for a sandbox at `commit` to have these texts. A path without one is deleted.
pub fn amendment<'a>(
    store: &'a Store,
    machine: &Machine,
    commit: &Commit,
    files: &BTreeMap<String, Option<String>>,
) -> Result<Incoming<'a>> {
    let (folder, action) = (Folder::of_sandbox(machine)?, "amend the step".to_owned());
    let mut incoming = Incoming::new(store, folder, machine.policy.clone(), commit.files, action);
    incoming.choices.otherwise = OnConflict::Take;
    let writer = incoming.writer.get_mut();
    for (name, text) in files {
        let path: PathBuf = machine.policy.project.path().join(name).components().collect();
        let old = directory::find(writer, commit.files, &path)?.filter(|node| node.kind != Kind::Whiteout);
        if path.components().any(|part| part == Component::ParentDir)
            || !machine.layout.captures(&path)
            || old.as_ref().and_then(Node::entries).is_some()
        {
            bail!("{name} is no file that a step can hold");
        }
        let coppice_trace::Owner { uid, gid } = coppice_trace::Owner::current();
        let new =
            Meta { mode: 0o666 & !machine.policy.umask, uid, gid, ..Meta::default() }.owned_by(machine.policy.user());
        let meta = old.clone().filter(|node| node.content().is_some()).map_or(new, |node| node.meta);
        let content = text.as_ref().map(|text| Content::store(writer, text.as_bytes())).transpose()?;
        let change = diff::Change {
            path,
            old,
            new: content.map(|content| Node { meta, kind: Kind::File { content, link: None } }),
        };
        incoming.changes.extend((!change.is_nothing()).then_some(change));
    }
    Ok(incoming)
}
