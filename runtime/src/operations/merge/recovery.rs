//! Puts a project folder right after an `apply` that the daemon's end cut short.

use std::path::Path;

use anyhow::Result;
use coppice_trace::{OsText, codec};

use super::folder::Folder;
use super::intent::Intent;
use super::transaction;
use crate::runtime::Runtime;

impl Runtime {
    /// Undoes each that was cut short, and tidies up after each that wasn't. None may be under way. `next` is the folder
    /// that is about to be written.
    pub(crate) fn settle_applies(&self, next: Option<&Path>, warn: &dyn Fn(String)) -> Result<()> {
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
        self.with_room(|| self.store.update_refs(|refs| refs.set_intent(name, intent.map(codec::encode).as_deref())))
    }
}
