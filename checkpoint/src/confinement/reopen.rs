//! Open files that Landlock rules keep from being truncated.
//!
//! The kernel decides that as a file is opened, and init, which opens the files of a restore, is under no such rules.
//! So those of confined processes are opened once more, by a thread that is.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;

use anyhow::{Context, Result};

use super::LayerId;
use crate::files::Opened;
use crate::image::Image;
use crate::{proc, sys};

/// Runs in init once every process is born. `rulesets` are those of the image's layers.
pub fn reopen_under_rules(
    image: &Image,
    rulesets: &BTreeMap<LayerId, OwnedFd>,
    opened: &mut Opened,
    pass: u64,
) -> Result<()> {
    let relevant = image.confinement.rulesets().filter(|(_, ruleset)| ruleset.handles_truncation());
    let relevant: BTreeSet<_> = relevant.map(|(id, _)| id).collect();
    if relevant.is_empty() {
        return Ok(());
    }
    // Any thread that holds a file may have opened it, so only the layers count that all of them are under.
    let mut common = BTreeMap::new();
    for living in image.living() {
        for top in living.threads.iter().map(|thread| thread.confinement).collect::<BTreeSet<_>>() {
            let own: BTreeSet<_> = image.confinement.rulesets_under(top).collect();
            for descriptor in &living.descriptors {
                common.entry(descriptor.description).or_insert_with(|| relevant.clone()).retain(|id| own.contains(id));
            }
        }
    }
    for (index, layers) in
        common.into_iter().filter(|(index, layers)| !layers.is_empty() && image.files.is_written(*index))
    {
        let open = || {
            layers.iter().try_for_each(|id| sys::restrict_thread(&rulesets[id], pass))?;
            // One that the rules don't let it open was open before them.
            anyhow::Ok(image.files.open_again(opened, index).ok())
        };
        let confined = std::thread::scope(|scope| {
            std::thread::Builder::new().spawn_scoped(scope, open)?.join().ok().context("a thread panicked")?
        });
        if let Some(file) = confined? {
            opened.descriptions[index] = file;
        }
    }
    // Such a thread's id may be one that a restored thread needs.
    while proc::threads(1).len() > 1 {
        std::thread::yield_now();
    }
    Ok(())
}
