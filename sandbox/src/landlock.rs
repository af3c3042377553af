//! A second lock on top of the mounts: writes only where a step captures them.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result, ensure};
use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, PathBeneath, PathFd, Ruleset, RulesetAttr, RulesetCreatedAttr,
    RulesetStatus, Scope,
};

use crate::layout::Layout;

/// The first version that can refuse `truncate`.
const FLOOR: ABI = ABI::V3;

pub(crate) fn check_version() -> Result<()> {
    let (version, floor) = (crate::sys::landlock_abi().context("asking for Landlock's version")?, FLOOR as i64);
    ensure!(version >= floor, "the kernel has Landlock version {version}, and coppice needs {floor}");
    Ok(())
}

pub(crate) fn restrict(layout: &Layout, shadow: Option<&OwnedFd>) -> Result<()> {
    check_version()?;
    let writes = AccessFs::from_write(FLOOR);
    let mut rules = Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(writes)?
        // Namespaces already see to these two.
        .set_compatibility(CompatLevel::BestEffort)
        .scope(Scope::from_all(ABI::V6))?
        .create()?
        .set_compatibility(CompatLevel::HardRequirement);
    let writable = layout.captured_mounts().chain(layout.access.writable.iter().map(|path| path.path()));
    for path in writable.filter(|path| !layout.access.is_read_only(path) && path.exists()) {
        let rights = if path.is_dir() {
            writes & !(AccessFs::MakeChar | AccessFs::MakeBlock)
        } else {
            writes & AccessFs::from_file(FLOOR)
        };
        rules = rules.add_rule(PathBeneath::new(PathFd::new(path)?, rights))?;
    }
    if let Some(shadow) = shadow {
        rules = rules.add_rule(PathBeneath::new(shadow, writes & !(AccessFs::MakeChar | AccessFs::MakeBlock)))?;
    }
    // A message queue is opened through a mount of the kernel's own, from which no path leads up to `/dev`.
    for folder in ["/dev", "/dev/mqueue", "/proc"] {
        rules = rules.add_rule(PathBeneath::new(PathFd::new(folder)?, AccessFs::WriteFile | AccessFs::Truncate))?;
    }
    // The bounding set already limits what a set-uid program gains, and `su` needs such programs to work.
    let status = rules.no_new_privs(false).restrict_self()?;
    ensure!(status.ruleset != RulesetStatus::NotEnforced, "the kernel didn't enforce them");
    Ok(())
}
