//! Brings an agent's own transcripts to the host, where it can then resume them.

use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use coppice_machine::Caller;
use coppice_policy::Policy;
use coppice_runtime::Error;
use coppice_runtime::api::BringTranscripts;
use coppice_trace::{Commit, Content, Event, Id, Objects, OsText, Store, diff, directory};

use crate::daemon::Daemon;
use crate::history::revisions::{history, origin_of};
use crate::permissions::catalog_of;

const MAX_BYTES: u64 = 1 << 30;

/// The files of a step that are its agent's transcripts.
#[derive(Default)]
pub struct Found {
    files: Vec<(PathBuf, Content)>,
    replace: Vec<(String, String)>,
}

impl Found {
    /// The user's own profile of that name says where they are, since the step may be another store's.
    pub fn at(store: &Store, commit: &Commit, profile: &str, caller: &dyn Caller) -> Result<Self> {
        let (policy, variables) = (store.load::<Policy>(commit.policy)?, caller.variables());
        let Some(home) = variables.get("HOME").and_then(|home| Path::new(home).canonicalize().ok()) else {
            return Ok(Self::default());
        };
        let catalog = catalog_of(&home, caller)?;
        let named =
            catalog.named(profile).and_then(|entry| entry.profile.transcripts(&home, policy.workdir(), &variables));
        let Some(transcripts) = named else { return Ok(Self::default()) };
        let folder = Path::new(&transcripts.folder);
        let entries = directory::follow(store, commit.files, folder)?.1.and_then(|node| node.entries());
        let all =
            diff::changes(store, folder, directory::empty(), entries.unwrap_or_else(directory::empty))?.into_iter();
        let files = all.filter(|file| file.path.to_string_lossy().ends_with(&transcripts.ending));
        let files = files.filter_map(|file| Some((file.path, file.new?.content()?))).collect();
        Ok(Self { files, replace: transcripts.replace })
    }

    /// By their lengths alone, which is quick.
    pub fn seem_new(&self) -> bool {
        let is_new = |(path, content): &(PathBuf, Content)| {
            path.metadata().map_or(true, |file| self.replace.is_empty() && file.len() < content.size)
        };
        self.files.iter().any(is_new)
    }

    fn text_of(&self, store: &Store, content: Content) -> Result<String> {
        anyhow::ensure!(content.size <= MAX_BYTES, "it is larger than {} GiB", MAX_BYTES >> 30);
        let text = String::from_utf8(content.read(store)?)?;
        Ok(self.replace.iter().fold(text, |text, (old, new)| text.replace(old, new)))
    }
}

/// The profile of the last agent that was started up to a step.
fn profile_at(store: &Store, id: Id) -> Result<Option<String>> {
    for found in history(store, id) {
        for event in found?.1.events {
            if let Event::AgentStarted { profile, .. } = event {
                return Ok(profile);
            }
        }
    }
    Ok(None)
}

fn write(path: &Path, text: &str) -> Result<()> {
    let folder = path.parent().unwrap_or(path);
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(text.as_bytes())?;
    file.as_file().sync_data()?;
    Ok(file.persist(path).map(drop)?)
}

pub fn bring_transcripts(
    daemon: &Daemon,
    BringTranscripts { rev, force }: BringTranscripts,
    caller: &dyn Caller,
) -> Result<Vec<OsText>> {
    let store = &*daemon.store;
    let (id, commit) = daemon.branches.files_at(&rev)?;
    if !force && store.is_pulled(origin_of(store, id)?.id)? {
        let error = Error::conflict(format!(
            "{rev} was pulled, so another store has chosen the project that its transcripts are of"
        ));
        bail!(error.hint("pass --force if you trust it: the agent on the host acts on what they say"));
    }
    let found = profile_at(store, id)?
        .map(|profile| Found::at(store, &commit, &profile, caller))
        .transpose()?
        .unwrap_or_default();
    if found.files.is_empty() {
        let error = Error::not_found(format!("{rev} has no transcript that its agent's profile knows of"));
        bail!(error.hint(format!("`coppice export {rev}` writes any agent's conversation as JSON")));
    }
    let mut due = Vec::new();
    for (path, content) in &found.files {
        let text =
            found.text_of(store, *content).with_context(|| format!("cannot read {} in {rev}", path.display()))?;
        let on_host = match std::fs::read(path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Vec::new(),
            read => read.with_context(|| format!("cannot read {}", path.display()))?,
        };
        if !force && !text.as_bytes().starts_with(&on_host) {
            let error =
                Error::conflict(format!("{} has turns that {rev} lacks, so nothing was written", path.display()));
            bail!(error.hint("pass --force to replace it"));
        }
        due.push((path, text));
    }
    due.iter()
        .try_for_each(|(path, text)| write(path, text).with_context(|| format!("cannot write {}", path.display())))?;
    Ok(due.into_iter().map(|(path, _)| path.as_path().into()).collect())
}
