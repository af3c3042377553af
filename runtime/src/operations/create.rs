//! Starts a branch on a folder.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use coppice_sandbox::{Cgroups, Layout, Policy};
use coppice_trace::{Branch, Commit, Event, Id, Kind, Meta, Node, OsText, Writer, directory, disk};
use jiff::Timestamp;

use super::import;
use crate::Error;
use crate::api::{Create, Step};
use crate::live::{Live, Origin, memory_enforcer, pids_enforcer};
use crate::runtime::{Caller, Runtime};

/// The sandbox has its own of these.
const SYSTEM_FOLDERS: [&str; 3] = ["/proc", "/sys", "/dev"];
/// Less wouldn't run a shell and one program.
const LEAST_MEMORY: u64 = 16 << 20;
const PIDS: std::ops::RangeInclusive<u32> = 4..=4_000_000;

impl Runtime {
    pub fn create(&self, request: Create, caller: &dyn Caller) -> Result<Step> {
        self.create_with(request, |_| Ok(None), caller)
    }

    /// `agent` stores the record of one that is to start, and gives the event for that.
    pub(super) fn create_with(
        &self,
        request: Create,
        agent: impl FnOnce(&mut Writer) -> Result<Option<(Id, Event)>>,
        caller: &dyn Caller,
    ) -> Result<Step> {
        self.check_free(&request.name)?;
        let mut turn = self.turn(&request.name)?;
        self.check_free(&request.name)?;
        let policy = self.policy_for(&request)?;
        check_limits(&policy, caller)?;
        let project = policy.project.path();

        let mut writer = self.store.writer();
        let layout = Layout::plan(&policy, self.home.path())?;
        let imported = import::import(&mut writer, &policy, caller)?;
        let mut files = directory::graft(&mut writer, directory::empty(), project, imported.node, &meta_for)?;
        for path in layout.mount_points() {
            if directory::find(&writer, files, path)?.is_none() && path.parent().is_some() {
                let node =
                    Node { meta: meta_for(path), kind: Kind::Directory { entries: directory::empty(), opaque: false } };
                files = directory::graft(&mut writer, files, path, node, &meta_for)?;
            }
        }
        let (agent, started) = agent(&mut writer)?.unzip();
        let created = Event::Created { project: policy.project.clone(), files: imported.files, bytes: imported.bytes };
        let commit = Commit {
            parents: Vec::new(),
            step: 0,
            branch: request.name.clone(),
            time: Timestamp::now(),
            policy: writer.save(&policy)?,
            files,
            processes: None,
            shell: None,
            agent,
            gaps: Vec::new(),
            events: [created].into_iter().chain(started).collect(),
        };
        let id = writer.save(&commit)?;
        writer.commit(|_| Ok(())).context("cannot store the project")?;

        // There is no branch until it is known to start, confined.
        let live = Live::start(self, Origin { id: None, commit: &commit, files_only: false, reseed: false }, caller)
            .with_context(|| format!("cannot start {}", request.name))?;
        let branch = Branch::new(request.name, id);
        self.store.update_refs(|refs| refs.add_commit(id, &commit).and_then(|()| refs.set_branch(&branch)))?;
        self.install(&mut turn, &branch, live, caller)?;
        Ok(Step::new(id, commit))
    }

    fn policy_for(&self, request: &Create) -> Result<Policy> {
        let project = existing(&request.dir, "the project folder")?;
        if !project.is_dir() {
            bail!(Error::invalid(format!("the project {} is not a folder", request.dir)));
        }
        self.home.check_apart_from(&project)?;
        let is_system =
            |path: &Path| SYSTEM_FOLDERS.iter().any(|folder| path.starts_with(folder)) && !path.starts_with("/dev/shm");
        if is_system(&project) {
            bail!(Error::invalid(format!(
                "the project {} is part of the system, not a folder of files",
                project.display()
            )));
        }
        if let Some((name, _)) = request
            .env
            .iter()
            .find(|(name, value)| name.is_empty() || name.contains(['=', '\0']) || value.bytes().contains(&0))
        {
            bail!(Error::invalid(format!("{name:?} can't be an environment variable")));
        }
        let home = request.home.as_ref().and_then(|home| home.path().canonicalize().ok());
        let home = home.filter(|home| home.is_dir() && !is_system(home) && !home.starts_with(self.home.path()));

        // Of the host's scratch folders a branch sees only the project and the home folder.
        let is_seen = |path: &PathBuf| {
            let is_private =
                ["/tmp", "/run", "/dev/shm"].iter().any(|folder| path.starts_with(folder) && path != Path::new(folder));
            !is_private
                || project.starts_with(path)
                || path.starts_with(&project)
                || home.as_ref().is_some_and(|home| path.starts_with(home))
        };
        let resolve = |paths: &[OsText], what| -> Result<Vec<PathBuf>> {
            let mut paths = paths.iter().map(|path| existing(path, what)).collect::<Result<Vec<_>, _>>()?;
            if let Some(path) = paths.iter().find(|path| is_system(path)) {
                bail!(Error::invalid(format!(
                    "{what} {} is part of the system, of which a branch has its own",
                    path.display()
                )));
            }
            paths.retain(is_seen);
            paths.sort();
            paths.dedup();
            Ok(paths)
        };
        let (read_only, hidden) =
            (resolve(&request.read_only, "the read-only path")?, resolve(&request.hidden, "the hidden path")?);
        if let Some(path) = hidden.iter().find(|path| project.starts_with(path)) {
            bail!(Error::invalid(format!("cannot hide {}: the project is inside it", path.display())));
        }
        Ok(Policy {
            project: project.into(),
            home: home.map(Into::into),
            env: request.env.clone(),
            read_only: read_only.into_iter().map(Into::into).collect(),
            hidden: hidden.into_iter().map(Into::into).collect(),
            umask: request.umask.unwrap_or(0o022) & 0o777,
            memory: request.memory,
            pids: request.pids,
        })
    }
}

fn check_limits(policy: &Policy, caller: &dyn Caller) -> Result<()> {
    if let Some(bytes) = policy.memory {
        if bytes < LEAST_MEMORY {
            bail!(Error::invalid(format!(
                "a memory limit of {bytes} bytes is below the least, {} MiB",
                LEAST_MEMORY >> 20
            )));
        }
        if !Cgroups::can_limit_memory() {
            let enforcer = memory_enforcer();
            caller.warn(format!("with no memory cgroup to use, --memory is enforced by {enforcer}, a moment late"));
        }
    }
    if let Some(most) = policy.pids {
        if !PIDS.contains(&most) {
            bail!(Error::invalid(format!("a limit of {most} pids is not from {} to {}", PIDS.start(), PIDS.end())));
        }
        pids_enforcer()?;
    }
    Ok(())
}

fn existing(path: &OsText, what: &str) -> Result<PathBuf, Error> {
    if path.path().is_relative() {
        return Err(Error::invalid(format!("{what} {path} is not an absolute path")));
    }
    path.path().canonicalize().map_err(|error| match error.kind() {
        std::io::ErrorKind::NotFound => Error::not_found(format!("{what} {path} doesn't exist")),
        _ => Error::failed(format!("cannot reach {what} {path}: {error}")),
    })
}

/// A folder on the way to a mount looks like the host's, and a scratch folder as such folders do.
fn meta_for(path: &Path) -> Meta {
    let host =
        rustix::fs::stat(path).map_or_else(|_| Meta { mode: 0o755, ..Meta::default() }, |stat| disk::basic_meta(&stat));
    if ["/tmp", "/dev/shm"].iter().any(|scratch| path == Path::new(scratch)) {
        Meta { mode: 0o1777, ..host }
    } else {
        host
    }
}
