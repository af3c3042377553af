//! Keeps a client from talking to an older daemon, which would pass over what it doesn't know of a request.

use std::fs::File;

use anyhow::{Context, Result, bail};

use super::Client;
use crate::{Error, api};

const VERSION: &str = env!("CARGO_PKG_VERSION");

fn is_older(version: &str) -> bool {
    let numbers =
        |version: &str| Vec::from_iter(version.split(['.', '-', ' ']).map_while(|part| part.parse::<u64>().ok()));
    numbers(version) < numbers(VERSION)
}

impl Client {
    /// Starts a daemon if there is none. An older one is replaced if that interrupts nothing, and is an error otherwise.
    #[doc(hidden)]
    pub fn ensure_daemon(&self) -> Result<(), Error> {
        drop(self.connect()?);
        Ok(if self.may_be_outdated() { self.replace_older_daemon() } else { Ok(()) }?)
    }

    /// A daemon writes its version into its lock, and the first release left that empty. Another machine's was checked there.
    pub(super) fn may_be_outdated(&self) -> bool {
        self.executable.is_some() && std::fs::read_to_string(self.home.lock()).is_ok_and(|version| is_older(&version))
    }

    pub(super) fn replace_older_daemon(&self) -> Result<()> {
        // Without this lock, one client might stop the daemon that another has just started.
        let folder = File::open(self.home.path()).context("opening the store")?;
        folder.lock().context("locking the store")?;
        let api::Daemon { pid, version, running_branches, .. } = self.call(&api::Status::new())?;
        if !is_older(&version) {
            return Ok(());
        }
        let older = format!("the running daemon is coppice {version}, which is older than this {VERSION}");
        if running_branches > 0 {
            let branches = if running_branches == 1 { "branch" } else { "branches" };
            bail!(Error::conflict(format!("{older}, and has {running_branches} running {branches}")).hint(
                "run `coppice daemon stop`, then this again. That interrupts what they are doing, and saves each with its processes"
            ));
        }
        // Whoever started it by hand may have given it limits or an environment.
        if !std::fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|words| words.ends_with(b"--announce\0")) {
            bail!(
                Error::conflict(format!("{older}, and was started by hand"))
                    .hint("run `coppice daemon stop`, and start it again in the same way with this version")
            );
        }
        self.stop_daemon(|_| Ok(()))?;
        let version = self.call(&api::Status::new())?.version;
        if let Some(executable) = self.executable.as_ref().filter(|_| is_older(&version)) {
            let message =
                format!("{} starts coppice {version}, which is older than this {VERSION}", executable.display());
            bail!(Error::conflict(message).hint("upgrade it, and end any program that still uses the older one"));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::{VERSION, is_older};

    #[test]
    fn versions_are_compared_by_their_numbers() {
        assert_eq!(["", "0.1.0", "0.1.10", VERSION, "10.0.0"].map(is_older), [true, true, true, false, false]);
    }
}
