//! Files that the daemon keeps up to date in a sandbox's control folder. The sandbox can only read them, and no step holds them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;

use anyhow::Result;
use coppice_sandbox::CONTROL_FOLDER;
use coppice_trace::{Id, OsText};
use rustix::fs::{Mode, OFlags};

const VARIABLES: &str = "variables";

/// A reader finds the old bytes or the new, and never a part.
pub fn replace(control: &OwnedFd, name: &str, bytes: &[u8]) -> Result<()> {
    let (draft, flags) = (format!("{name}.new"), OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC | OFlags::CLOEXEC);
    let mut file = File::from(rustix::fs::openat(control, &draft, flags, Mode::empty())?);
    rustix::fs::fchmod(&file, Mode::from_raw_mode(0o644))?;
    file.write_all(bytes)?;
    Ok(rustix::fs::renameat(control, draft, control, name)?)
}

/// The script that exports the variables which the owner has added. The shell reads it before each command, and so does each
/// bash that an agent starts.
pub fn variables_script() -> String {
    format!("{CONTROL_FOLDER}/{VARIABLES}")
}

/// The script acts once in a shell and its children, so that those can change the variables.
pub fn write_variables(control: &OwnedFd, variables: &BTreeMap<String, OsText>) -> Result<()> {
    let mut assignments = Vec::new();
    for (name, value) in variables {
        let parts = Vec::from_iter(value.bytes().split(|byte| *byte == b'\''));
        assignments.extend([format!(" {name}='").as_bytes(), &parts.join(&br"'\''"[..]), b"'"].concat());
    }
    let mark = Id::of(&assignments).short();
    let start = format!("case ${{COPPICE_ADDED-}} in {mark}) ;; *) builtin export COPPICE_ADDED={mark}");
    replace(control, VARIABLES, &[start.as_bytes(), &assignments, b";; esac\n"].concat())
}
