use std::sync::{Arc, Once};

use anyhow::{Context, Result};
use coppice_checkpoint::Backups;
use coppice_gateway::Network;
use coppice_policy::Policy;
use coppice_runtime::Home;
use coppice_sandbox::{Layers, Stack, Watcher};
use coppice_trace::{Commit, Id, IdMap, IdRange, LogFailure, Objects, Owner, Store};

use super::start::Pool;
use crate::agent::Answers;
use crate::caller::{Caller, progress};
use crate::cleaner::Cleaner;
use crate::drain::Drain;
use crate::host_threads::HostThreads;

/// The stack of each thread that may walk a file tree, which is done by recursion.
pub const STACK_BYTES: usize = 32 << 20;

/// What all machines of one store share: caches, and the threads that serve them all. The daemon owns the only one.
pub struct Engine {
    pub store: Arc<Store>,
    pub layers: Layers,
    pub backups: Backups,
    pub pool: Pool,
    pub cleaner: Cleaner,
    pub answers: Arc<Answers>,
    pub host_threads: HostThreads,
    pub(super) watcher: Arc<Watcher>,
    pub(super) drain: Arc<Drain>,
    pub(super) network: Arc<Network>,
    has_other_owners: Once,
}

impl Engine {
    /// Clears away what an earlier daemon's machines left, and starts threads that last as long as the process.
    pub fn start(store: Arc<Store>) -> Result<Arc<Self>> {
        let folder = store.folder();
        let cleaner = Cleaner::start(folder.join("trash"))?;
        cleaner.remove_now_or_soon(&store.scratch());
        // Layers are never synced, so those from before a restart of the host may be incomplete. They are also
        // made again when the range of subordinate ids has changed, since their files' owners come from that.
        let (mut boot, note) = (std::fs::read("/proc/sys/kernel/random/boot_id")?, folder.join("layers/boot"));
        if let Some(IdRange { uids, gids }) = IdRange::current() {
            boot.extend(format!("{}:{} {}:{}\n", uids.first, uids.count, gids.first, gids.count).into_bytes());
        }
        let is_new_boot = std::fs::read(&note).ok().as_ref() != Some(&boot);
        if is_new_boot {
            cleaner.remove_now_or_soon(&folder.join("layers"));
        }
        let layers = Layers::open(folder.join("layers"))?;
        if is_new_boot {
            std::fs::write(&note, boot).with_context(|| format!("writing {}", note.display()))?;
        }
        let engine = Arc::new(Self {
            layers,
            backups: Backups::default(),
            watcher: Watcher::start()?,
            pool: Pool::start(&store, cleaner.clone())?,
            drain: Drain::start()?,
            host_threads: HostThreads::start()?,
            network: Network::start()?,
            answers: Answers::new(store.clone()),
            has_other_owners: Once::new(),
            cleaner,
            store,
        });
        engine.pool.attach(&engine);
        Ok(engine)
    }

    /// Waits until all that has ended is deleted, and leaves what remains so that the store's owner can delete it.
    /// No machine may start afterwards.
    pub fn finish(&self) {
        self.cleaner.finish();
        self.layers.hand_back().or_warn("hand the layers back");
        std::fs::remove_file(self.store.folder().join(Home::OTHER_OWNERS)).or_debug("remove the note of other owners");
    }

    /// The layers for a tree, built on those of the commit `near`, or of one of its ancestors.
    pub fn stack(&self, tree: Id, near: Id, caller: &dyn Caller) -> Result<Stack> {
        let policy = self.store.load::<Policy>(self.store.load::<Commit>(near)?.policy)?;
        let image = || -> Result<Option<Id>> {
            let files = policy.image.as_ref().map(|image| image.files).filter(|files| *files != tree);
            let stack = files.map(|files| self.stack_of_image(files, &|| Ok(None), caller)).transpose()?;
            Ok(stack.map(|stack| stack.tree()))
        };
        let below = || self.nearest_laid_out(near)?.map_or_else(image, |tree| Ok(Some(tree)));
        self.stack_on((tree, policy.ids()), &below, caller)
    }

    /// Like [`Engine::stack_on`], for an image's own files. They are laid out alike for each of its users.
    pub fn stack_of_image(
        &self,
        tree: Id,
        below: &dyn Fn() -> Result<Option<Id>>,
        caller: &dyn Caller,
    ) -> Result<Stack> {
        self.stack_on((tree, IdMap::of_image(Owner::ROOT)), below, caller)
    }

    /// The layers for a tree, in a sandbox with these ids. If it has none yet, `below` gives a tree that has, to build on.
    pub fn stack_on(
        &self,
        (tree, ids): (Id, IdMap),
        below: &dyn Fn() -> Result<Option<Id>>,
        caller: &dyn Caller,
    ) -> Result<Stack> {
        if ids.range().is_some() {
            let note = || std::fs::write(self.store.folder().join(Home::OTHER_OWNERS), "");
            self.has_other_owners.call_once(|| note().or_warn("note that the store has other owners"));
        }
        let mut progress = progress(caller, "laying out files");
        self.layers.stack(&*self.store, (tree, ids), below, &mut |done, total| progress(done, Some(total)))
    }

    /// The tree of the nearest of a commit and its ancestors that has a layer.
    pub fn nearest_laid_out(&self, commit: Id) -> Result<Option<Id>> {
        let found = self.store.refs(|refs| refs.ancestor(commit, |commit| self.layers.contains(commit.files)))?;
        Ok(found.map(|commit| commit.files))
    }
}
