//! Control groups, of either version, where this user may make them.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};
use coppice_trace::LogFailure;
use procfs::process::Process;
use rustix::fs::Access;

const PREFIX: &str = "coppice-";

/// Where groups with a controller can be made.
struct Hierarchy {
    folder: PathBuf,
    is_unified: bool,
}

static MEMORY: LazyLock<Option<Hierarchy>> = LazyLock::new(|| Hierarchy::find("memory"));
static PIDS: LazyLock<Option<Hierarchy>> = LazyLock::new(|| Hierarchy::find("pids"));

impl Hierarchy {
    fn find(controller: &str) -> Option<Self> {
        let myself = Process::myself().ok()?;
        let (groups, mounts) = (myself.cgroups().ok()?.0, myself.mountinfo().ok()?.0);
        let separate = groups.iter().find(|group| group.controllers.iter().any(|name| name == controller));
        let own = separate.or_else(|| groups.iter().find(|group| group.hierarchy == 0))?;
        let mount = mounts.iter().find(|mount| match separate {
            Some(_) => mount.fs_type == "cgroup" && mount.super_options.contains_key(controller),
            None => mount.fs_type == "cgroup2",
        })?;
        let own = mount.mount_point.join(Path::new(&own.pathname).strip_prefix(&mount.root).ok()?);
        // In version 2 a group that has processes can't pass a controller on, so ours go beside it.
        let passes_on = |folder: &&Path| {
            let passed = fs::read_to_string(folder.join("cgroup.subtree_control")).unwrap_or_default();
            separate.is_some() || passed.split_ascii_whitespace().any(|name| name == controller)
        };
        let folder = own.ancestors().take(2).find(passes_on)?.to_owned();
        [&folder, &folder.join("cgroup.procs")]
            .iter()
            .try_for_each(|path| rustix::fs::access(*path, Access::WRITE_OK))
            .ok()?;
        remove_leftovers(&folder);
        Some(Self { folder, is_unified: separate.is_none() })
    }
}

/// Removes the groups of daemons that were killed. The kernel refuses to remove one that has processes.
fn remove_leftovers(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let owner = name.to_str().and_then(|name| name.strip_prefix(PREFIX)?.split_once('-')?.0.parse().ok());
        if owner.is_some_and(|pid| Process::new(pid).is_err()) {
            fs::remove_dir(entry.path()).or_debug("remove an old cgroup");
        }
    }
}

/// The groups of one sandbox. Drop this once its processes have ended.
pub struct Cgroups {
    /// Each with its limit, and whether it is of version 2.
    memory: Option<(PathBuf, u64, bool)>,
    pids: Option<(PathBuf, u32)>,
}

impl Cgroups {
    pub fn can_limit_memory() -> bool {
        MEMORY.is_some()
    }

    pub fn can_limit_pids() -> bool {
        PIDS.is_some()
    }

    /// Moves a process that has no children yet into a group for each of the limits that can have one.
    pub fn around(pid: i32, memory: Option<u64>, pids: Option<u32>) -> Result<Self> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let name = format!("{PREFIX}{}-{}", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
        let groups = Self {
            memory: memory.and_then(|most| MEMORY.as_ref().map(|at| (at.folder.join(&name), most, at.is_unified))),
            pids: pids.and_then(|most| PIDS.as_ref().map(|at| (at.folder.join(&name), most))),
        };
        for folder in groups.folders() {
            fs::create_dir_all(folder).with_context(|| format!("making the cgroup {}", folder.display()))?;
            set(folder, "cgroup.procs", pid)?;
        }
        Ok(groups)
    }

    fn folders(&self) -> impl Iterator<Item = &PathBuf> {
        self.memory.iter().map(|group| &group.0).chain(self.pids.iter().map(|group| &group.0))
    }

    pub fn enforce(&self) -> Result<()> {
        if let Some((folder, most, is_unified)) = &self.memory {
            set(folder, if *is_unified { "memory.max" } else { "memory.limit_in_bytes" }, most)?;
            // This file is missing where swap isn't accounted for.
            if *is_unified {
                set(folder, "memory.swap.max", 0)
            } else {
                set(folder, "memory.memsw.limit_in_bytes", most)
            }
            .or_debug("limit swap");
        }
        // Init doesn't count.
        self.pids.iter().try_for_each(|(folder, most)| set(folder, "pids.max", most + 1))
    }

    /// How many processes were killed for memory so far.
    pub fn kills(&self) -> u64 {
        self.memory.as_ref().map_or(0, |(folder, _, is_unified)| {
            count(folder, if *is_unified { "memory.events" } else { "memory.oom_control" }, "oom_kill ")
        })
    }

    /// How many new processes were refused so far.
    pub fn refusals(&self) -> u64 {
        self.pids.as_ref().map_or(0, |(folder, _)| count(folder, "pids.events", "max "))
    }
}

fn set(folder: &Path, file: &str, value: impl ToString) -> Result<()> {
    fs::write(folder.join(file), value.to_string()).with_context(|| format!("setting {file} of {}", folder.display()))
}

fn count(folder: &Path, file: &str, key: &str) -> u64 {
    let text = fs::read_to_string(folder.join(file)).unwrap_or_default();
    text.lines().find_map(|line| line.strip_prefix(key)?.parse().ok()).unwrap_or(0)
}

impl Drop for Cgroups {
    fn drop(&mut self) {
        self.folders().for_each(|folder| fs::remove_dir(folder).or_debug("remove a cgroup"));
    }
}
