use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use coppice_policy::Policy;
use coppice_runtime::{Error, Home};
use coppice_trace::{Id, OsText, Owner, Store};

use super::folder::Folder;
use crate::permissions::project_at;

/// A real folder that stands for a history's project.
#[derive(Clone)]
pub struct Target {
    pub path: PathBuf,
    /// Whether the history began there, and so has its repositories.
    pub is_the_project: bool,
    /// Whether the steps' owners are this machine's users.
    pub has_same_owners: bool,
}

impl Target {
    pub fn open(&self, policy: &Policy) -> Result<Folder> {
        let roots = policy.roots().take(if self.is_the_project { usize::MAX } else { 1 });
        let mut folder = Folder::real(&self.path, roots)
            .with_context(|| format!("cannot open the project folder {}", self.path.display()))?;
        if !self.has_same_owners {
            let found = rustix::fs::stat(&self.path)?;
            folder.owner = Some(Owner { uid: found.st_uid, gid: found.st_gid });
        }
        Ok(folder)
    }
}

/// `action` is such as "apply main".
pub fn target_of(
    store: &Store,
    home: &Home,
    action: &str,
    dir: Option<&OsText>,
    origin: Id,
    policy: &Policy,
) -> Result<Target> {
    let place = match &policy.image {
        _ if store.is_pulled(origin)? => Some("on another machine"),
        Some(image) if !image.has_folder => Some("in its image"),
        _ => None,
    };
    let path = match (dir, place) {
        (Some(dir), _) => project_at(home, dir)?,
        (None, None) => policy.project.path().to_owned(),
        (None, Some(place)) => {
            let error = Error::conflict(format!("cannot {action}: its project, {}, was {place}", policy.project));
            bail!(error.hint("name the folder with --dir"))
        }
    };
    let is_the_project = place.is_none() && path == policy.project.path();
    Ok(Target { path, is_the_project, has_same_owners: is_the_project && policy.image.is_none() })
}
