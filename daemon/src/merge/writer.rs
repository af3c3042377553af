//! Writes to real folders, one change at a time, and puts one right if the daemon's end cut that short.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use coppice_machine::Caller;
use coppice_trace::merge::Plan;
use coppice_trace::{OsText, Refs, Store, codec};
use parking_lot::{Mutex, MutexGuard};

use super::folder::Folder;
use super::intent::Intent;
use super::transaction::Stage;
use super::{Incoming, transaction};
use crate::attributes::AttributeCopier;
use crate::reserve::Reserve;

/// The only way to write to a real folder. The daemon owns the only one.
pub struct FolderWriter {
    store: Arc<Store>,
    pub attributes: AttributeCopier,
    reserve: Reserve,
    lock: Mutex<()>,
}

/// The sole right to read or write real folders.
pub struct FolderGuard<'a> {
    writer: &'a FolderWriter,
    _alone: MutexGuard<'a, ()>,
}

impl FolderGuard<'_> {
    /// Carries out a plan, so that the next daemon can undo it if this one ends meanwhile. `then` is done in one transaction
    /// with noting that it is whole.
    pub fn write(
        &self,
        incoming: &Incoming,
        plan: &Plan,
        caller: &dyn Caller,
        then: &dyn Fn(&Refs) -> coppice_trace::Result<()>,
    ) -> Result<()> {
        let FolderWriter { store, attributes, reserve, .. } = self.writer;
        let record = |intent: &Intent, stage| {
            let bytes = (stage != Stage::Ended).then(|| codec::encode(intent));
            reserve.spend_on(|| {
                store.update_refs(|refs| {
                    refs.set_intent(&intent.name, bytes.as_deref())?;
                    if stage == Stage::Done { then(refs) } else { Ok(()) }
                })
            })
        };
        let written = incoming.carry_out(plan, Some(attributes), caller, &record);
        reserve.refill();
        written
    }
}

impl FolderWriter {
    pub fn new(store: Arc<Store>, attributes: AttributeCopier, reserve: Reserve) -> Self {
        Self { store, attributes, reserve, lock: Mutex::default() }
    }

    /// Waits for other writes, and puts a folder right if one was cut short there.
    pub fn lock(&self, folder: &Path, caller: &dyn Caller) -> Result<FolderGuard<'_>> {
        let _alone = self.lock.lock();
        self.recover(Some(folder), &|warning| caller.warn(warning))?;
        Ok(FolderGuard { writer: self, _alone })
    }

    /// Undoes each write that was cut short, and tidies up after each that wasn't. None may be under way. `next` is the folder
    /// that is about to be written.
    pub fn recover(&self, next: Option<&Path>, warn: &dyn Fn(String)) -> Result<()> {
        for (name, bytes) in self.store.refs(|refs| refs.intents())? {
            let Some(bytes) = bytes else {
                warn(format!(
                    "the record of an apply that was cut short is damaged; a project may be half changed, with its former files in {name}"
                ));
                self.keep_intent(&name, None)?;
                continue;
            };
            let mut intent: Intent = codec::decode(&bytes)?;
            let is_next = next == Some(intent.root.path());
            if let Err(error) = self.settle(&mut intent, is_next, warn) {
                let error = error.context(format!("an apply to {} was cut short, and can't be undone", intent.root));
                if is_next {
                    return Err(error);
                }
                warn(format!("{error:#}"));
            }
        }
        Ok(())
    }

    fn settle(&self, intent: &mut Intent, is_next: bool, warn: &dyn Fn(String)) -> Result<()> {
        let is_whole = |folder: &Folder| {
            intent.moves.is_empty() || (0..intent.tops.len()).all(|top| folder.folder(&intent.stage(top)).is_ok())
        };
        let open = || Folder::real(intent.root.path(), intent.roots.iter().map(OsText::path));
        let folder = match (intent.root.path().is_dir().then(open).transpose()?.filter(is_whole), is_next) {
            (Some(folder), _) => folder,
            // Its disk may be yet to be mounted.
            (None, false) => return Ok(()),
            (None, true) => {
                warn(format!("an earlier apply was cut short, and can't be undone without its folder {}", intent.name));
                return self.keep_intent(&intent.name, None);
            }
        };
        if !intent.moves.is_empty() {
            intent.undo(&folder)?.iter().for_each(|kept| warn(transaction::was_changed(kept)));
            warn(format!("an apply to {} was cut short, and is undone", intent.root));
            intent.moves.clear();
            self.keep_intent(&intent.name, Some(intent))?;
        }
        intent.remove_stages(&folder).and_then(|()| self.keep_intent(&intent.name, None))
    }

    fn keep_intent(&self, name: &str, intent: Option<&Intent>) -> Result<()> {
        self.reserve
            .spend_on(|| self.store.update_refs(|refs| refs.set_intent(name, intent.map(codec::encode).as_deref())))
    }
}
