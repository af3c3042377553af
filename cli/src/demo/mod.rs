//! Real runs in a scratch store, with no key and no network.

mod agent;
mod shell;

use std::io;
use std::path::Path;

use anyhow::{Context, Result};
use coppice_runtime::{Client, Home, Keys, api};
use tempfile::TempDir;

use crate::render::Out;

const FILES: [(&str, &str); 4] = [
    ("agent.py", include_str!("agent.py")),
    ("shop.py", include_str!("shop.py")),
    ("shop.sh", include_str!("shop.sh")),
    ("prices.json", "{\"tea\": 4, \"cake\": 7}\n"),
];

pub fn run(executable: &Path) -> Result<()> {
    let scratch = tempfile::Builder::new().prefix("coppice-demo-").tempdir().context("making a scratch folder")?;
    // In a container the temporary folder can't hold branches, and the user's store is on a volume.
    let (client, _store) = start_daemon_in(scratch.path(), executable)
        .or_else(|_| start_daemon_in(Home::from_env()?.path(), executable))?;
    let stories =
        [("shop", shell::tell_the_story as fn(&Client, &Path, &mut Out) -> _), ("again", agent::tell_the_story)];
    let outcome = stories.into_iter().try_for_each(|(folder, tell)| {
        let project = scratch.path().join(folder);
        std::fs::create_dir(&project)?;
        FILES.iter().try_for_each(|(name, text)| std::fs::write(project.join(name), text))?;
        tell(&client, &project, &mut Out::new(io::stdout()))
    });
    client.stop_daemon(|_| Ok(()))?;
    outcome
}

fn start_daemon_in(folder: &Path, executable: &Path) -> Result<(Client, TempDir)> {
    // A store takes names that start like this for its own.
    let make = |()| tempfile::Builder::new().prefix("daemon.demo-").tempdir_in(folder);
    let store = std::fs::create_dir_all(folder).and_then(make).context("making a scratch store")?;
    let client = Client::new(Home::at(store.path())?, executable).with_keys(Keys::default());
    client.call(&api::Status::new())?;
    Ok((client, store))
}
