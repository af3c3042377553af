use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};

use anyhow::{Context, Result};
use coppice_machine::{Engine, Journal, Supervision};
use coppice_remote::Remote;
use coppice_runtime::{Home, api};
use coppice_trace::Store;
use jiff::Timestamp;
use parking_lot::Mutex;

use crate::attributes::AttributeCopier;
use crate::branch::Branches;
use crate::filesystem::check_filesystem;
use crate::merge::FolderWriter;
use crate::reserve::{Reserve, open_store};
use crate::settings::Settings;
use crate::space::Space;

const REBUILT: &str = "the store's index was lost, and is rebuilt. Each branch is paused at the newest step that was taken on \
    it. Later forks, rollbacks and discards are forgotten, as are handlers and settings such as keep-abandoned";

/// The parts that the daemon's process has one of. It has no rules of its own: each operation takes what it needs from here.
pub struct Daemon {
    pub home: Home,
    pub store: Arc<Store>,
    pub engine: Arc<Engine>,
    pub branches: Branches,
    pub journal: Arc<Journal>,
    pub supervision: Arc<Supervision>,
    pub folders: FolderWriter,
    pub reserve: Reserve,
    pub settings: Mutex<Settings>,
    /// The last few remote stores that were used, with their connections and what is known of their objects.
    pub remotes: Mutex<Vec<(api::Remote, Arc<Remote>)>>,
    pub space: Arc<Space>,
    /// Held by the one `gc` that may run, and by the upkeep in the background.
    pub collecting: Mutex<()>,
    /// Whether steps have been thinned, or made to expire, since the last `gc`.
    pub has_garbage: AtomicBool,
    /// How many of the bytes that the last `gc` found it has kept. Before any `gc`, the store's size at the start.
    pub kept_bytes: AtomicU64,
    /// When stored steps were last removed or thinned, or else the start.
    pub rewritten: Mutex<Timestamp>,
    /// A lock for each source of an image, so that branches which start together unpack it once.
    pub unpacking: Mutex<HashMap<String, Arc<Mutex<()>>>>,
    /// Warnings from the start, which the first client gets.
    pub startup_warnings: Mutex<Vec<String>>,
    pub started: Timestamp,
}

impl Daemon {
    /// Opens the store, and puts right what the last daemon's end cut short.
    pub fn open(home: Home, attributes: AttributeCopier) -> Result<Self> {
        let folder = home.path();
        check_filesystem(folder)?;
        let store = open_store(folder).with_context(|| format!("cannot open the store at {}", folder.display()))?;
        let store = Arc::new(store);
        let engine = Engine::start(store.clone())?;
        let settings = Settings::load(&store)?;
        let space = Space::new(store.clone());
        settings.put_in_force(&engine, &space);
        let journal = Arc::new(Journal::open(folder.join("journal")));
        let supervision = Supervision::new(store.clone(), engine.host_threads.clone());
        let reserve = Reserve::of(&store, engine.cleaner.clone());
        let folders = FolderWriter::new(store.clone(), attributes, reserve.clone());

        let startup_warnings = Mutex::new(Vec::new());
        let warn = |warning: String| {
            tracing::warn!("{warning}");
            startup_warnings.lock().push(warning);
        };
        if store.was_rebuilt() {
            warn(REBUILT.to_owned());
        }
        folders.recover(None, &warn)?;
        reserve.refill();
        Ok(Self {
            branches: Branches::new(
                engine.clone(),
                journal.clone(),
                supervision.clone(),
                reserve.clone(),
                space.clone(),
            ),
            space,
            has_garbage: false.into(),
            rewritten: Timestamp::now().into(),
            kept_bytes: store.used_bytes().into(),
            home,
            store,
            engine,
            journal,
            supervision,
            folders,
            reserve,
            settings: settings.into(),
            remotes: Mutex::default(),
            collecting: Mutex::default(),
            unpacking: Mutex::default(),
            startup_warnings,
            started: Timestamp::now(),
        })
    }
}
