//! Saves every running branch, so that the daemon can end.

use anyhow::{Result, bail};

use super::saves::Purpose;
use crate::Error;
use crate::live::Lag;
use crate::runtime::{Runtime, Turn};

impl Runtime {
    /// Saves and ends every running branch. No operation changes a branch afterwards.
    ///
    /// Unless it is forced, it fails if a branch's work can't be stored. That one runs on, and so must the daemon.
    pub(crate) fn shut_down(&self, force: bool, warn: &dyn Fn(String)) -> Result<()> {
        let stopping = self.begin_stopping();
        let mut unsaved = self.suspend_all(false, warn);
        if !unsaved.is_empty() {
            // The others' sandboxes have given their space back by now.
            self.free_room();
            unsaved = self.suspend_all(force, warn);
        }
        if let Some((_, cause)) = unsaved.first() {
            self.make_reserve();
            let names = Vec::from_iter(unsaved.iter().map(|(name, _)| &**name)).join(", ");
            let message = format!("the daemon runs on, since it cannot save the work of {names}: {cause}");
            bail!(Error { message, ..cause.clone() }.or_hint("run `coppice daemon stop --force` to give that work up"));
        }
        stopping.finish();
        self.answers.finish();
        self.warm.close();
        let _ = self.store.checkpoint();
        self.janitor.finish();
        let _ = std::fs::remove_file(self.home.socket());
        Ok(())
    }

    /// Returns the branches that still run, each with the cause.
    fn suspend_all(&self, force: bool, warn: &dyn Fn(String)) -> Vec<(String, Error)> {
        let mut unsaved = Vec::new();
        for (name, slot) in self.slots() {
            let mut turn = Turn::interrupting(slot);
            match self.save_for_stop(&mut turn, &name) {
                Ok(warning) => warning.into_iter().for_each(warn),
                Err(error) if force => warn(format!("{name} will come back as it was at its last step: {error:#}")),
                Err(error) => {
                    unsaved.push((name, error.into()));
                    continue;
                }
            }
            turn.replace(None);
        }
        unsaved
    }

    fn save_for_stop(&self, turn: &mut Turn, name: &str) -> Result<Option<String>> {
        let Some(live) = turn.live.as_mut().filter(|live| live.is_alive()) else { return Ok(None) };
        // Such a branch is saved only for its clocks' sake.
        let has_no_work = live.recorder.lock().lag(&self.store) != Lag::Work;
        let saved = self.branch(name).and_then(|branch| self.save(&branch, live, Purpose::Stop));
        if has_no_work { Ok(saved.unwrap_or_default()) } else { saved }
    }
}
