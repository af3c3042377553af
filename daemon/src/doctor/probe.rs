//! Tries one feature in a process of its own, which the attempt may confine, move to other namespaces, or kill.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use coppice_machine::HELPER_ARGUMENT;
use coppice_runtime::{Error, Home};
use serde::{Deserialize, Serialize};

use super::features::{FEATURES, Feature, PID_NAMESPACES};

pub const ARGUMENT: &str = "probe";

/// Why a probe failed.
#[derive(Serialize, Deserialize)]
pub(super) struct Lack {
    pub error: Error,
    pub errno: Option<i32>,
    /// Whether a seccomp filter killed it.
    pub was_killed: bool,
    /// False if the probe itself didn't get to run.
    pub was_tried: bool,
}

impl From<anyhow::Error> for Lack {
    fn from(error: anyhow::Error) -> Self {
        let errno = error.chain().find_map(|cause| match cause.downcast_ref::<std::io::Error>() {
            Some(error) => error.raw_os_error(),
            None => cause.downcast_ref::<rustix::io::Errno>().map(|errno| errno.raw_os_error()),
        });
        // Not by `Error::from`: a limit on namespaces is no full disk, though its error is the same.
        let error = error.downcast_ref().cloned().unwrap_or_else(|| Error::failed(format!("{error:#}")));
        Self { error, errno, was_killed: false, was_tried: true }
    }
}

/// Gives what the probe saw. Only the store's needs `home`.
pub(super) fn run(feature: &str, home: Option<&Home>, executable: &Path) -> Result<String, Lack> {
    let untried = |error: anyhow::Error| Lack { was_tried: false, ..error.context("running a probe").into() };
    let mut command = Command::new(executable);
    command.args([HELPER_ARGUMENT, ARGUMENT, feature]).envs(home.map(|home| ("COPPICE_HOME", home.path())));
    let output = command.stdin(Stdio::null()).output().map_err(|error| untried(error.into()))?;
    if output.status.signal() == Some(libc::SIGSYS) {
        return Err(Lack { was_killed: true, ..anyhow::anyhow!("a process that tries it is killed").into() });
    }
    let said = || format!("it ended with {}: {}", output.status, String::from_utf8_lossy(&output.stderr).trim());
    serde_json::from_slice(&output.stdout).with_context(said).map_err(untried)?
}

/// The other side of [`run`].
pub fn serve(name: &str) -> Result<()> {
    let feature = FEATURES.iter().find(|feature| feature.name == name).context("there is no such feature")?;
    Ok(serde_json::to_writer(std::io::stdout(), &attempt(feature)).map(|()| println!())?)
}

fn attempt(feature: &Feature) -> Result<String, Lack> {
    if feature.is_privileged() {
        coppice_sandbox::gain_privileges()?;
    }
    if feature.needs.contains(&PID_NAMESPACES) && std::process::id() != 1 {
        coppice_sandbox::probes::pid_namespaces()?;
        return run(feature.name, None, "/proc/self/exe".as_ref());
    }
    Ok((feature.probe)()?)
}
