//! Finds out whether this machine can run coppice, and what to do if it can't.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use crate::live::{memory_enforcer, pids_enforcer};
use crate::runtime::{check_filesystem, filesystem_of};
use crate::{Client, Error, Home, api};

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Finding {
    pub check: &'static str,
    pub ok: bool,
    pub detail: String,
    pub fix: Option<String>,
}

fn finding(check: &'static str, fix: &str, outcome: Result<String>) -> Finding {
    match outcome.map_err(Error::from) {
        Ok(detail) => Finding { check, ok: true, detail, fix: None },
        Err(error) => {
            Finding { check, ok: false, detail: error.message, fix: error.hint.or_else(|| Some(fix.to_owned())) }
        }
    }
}

/// Needs no running daemon. It may move the calling process, which must have one thread, into a user namespace.
/// `executable` is the `coppice` program for a trial run, which uses a scratch store.
pub fn examine(home: &Home, executable: &Path) -> Vec<Finding> {
    let exists = |path: &str, what: &str| {
        Path::new(path).exists().then(|| "present".to_owned()).context(format!("the kernel lacks {what}"))
    };
    let mut findings = vec![
        finding("kernel", "upgrade the kernel", kernel()),
        finding("landlock", "boot with landlock in the lsm= list", landlock()),
        finding(
            "checkpoint support",
            "use a distribution's kernel",
            exists("/proc/sys/kernel/ns_last_pid", "CONFIG_CHECKPOINT_RESTORE"),
        ),
        finding("time namespaces", "use a distribution's kernel", exists("/proc/self/ns/time", "CONFIG_TIME_NS")),
        finding(
            "userfaultfd",
            "use a distribution's kernel",
            exists("/proc/sys/vm/unprivileged_userfaultfd", "CONFIG_USERFAULTFD"),
        ),
        finding(
            "namespaces",
            "check the sysctls user.max_user_namespaces, kernel.unprivileged_userns_clone and \
             kernel.apparmor_restrict_unprivileged_userns; in a container, run it privileged",
            coppice_sandbox::gain_privileges()
                .map(|()| if coppice_sandbox::is_rootless() { "without root" } else { "as root" }.to_owned()),
        ),
    ];
    if findings.iter().all(|finding| finding.ok) {
        let pids = pids_enforcer().unwrap_or("nothing, so it is refused");
        findings.push(finding(
            "limits",
            "",
            Ok(format!("--memory is enforced by {}, and --pids by {pids}", memory_enforcer())),
        ));
        findings.push(finding("store", "set COPPICE_HOME to another folder", store(home)));
    }
    if findings.iter().all(|finding| finding.ok) {
        let scratch = home.path().join(format!("daemon.trial-{}", std::process::id()));
        findings.push(finding("trial fork", "the message names the step that failed", trial(&scratch, executable)));
        let _ = std::fs::remove_dir_all(scratch);
    }
    findings
}

fn kernel() -> Result<String> {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    ensure!(
        [numbers.next(), numbers.next()] >= [Some(6), Some(7)],
        "Linux {release} is older than 6.7, which finds written pages"
    );
    Ok(format!("Linux {release}"))
}

fn landlock() -> Result<String> {
    let version = coppice_sandbox::landlock_abi();
    ensure!(version >= 3, "the kernel has Landlock version {version}, and no branch starts without version 3");
    Ok(format!("version {version}"))
}

fn store(home: &Home) -> Result<String> {
    home.claim()?;
    check_filesystem(home.path())?;
    let (space, filesystem) = (rustix::fs::statvfs(home.path())?, filesystem_of(home.path()));
    let caveat = if filesystem == "tmpfs" { ", so steps won't outlast a restart of the machine" } else { "" };
    let gibibytes = (space.f_bavail * space.f_frsize) as f64 / f64::from(1 << 30);
    Ok(format!("{} has {gibibytes:.1} GiB free on {filesystem}{caveat}", home.path().display()))
}

fn trial(scratch: &Path, executable: &Path) -> Result<String> {
    std::fs::create_dir_all(scratch.join("project"))?;
    let client = Client::new(Home::at(scratch.join("store"))?, executable);
    let run = || {
        let mut create = api::Create::new("trial", scratch.join("project"));
        create.env.insert("PATH".to_owned(), "/usr/bin:/bin".into());
        client.call(&create)?;
        client.call(&api::Exec::new("trial", "echo kept >file; sleep 600 & job=$!"))?;
        client.call(&api::Fork::new("trial", "fork"))?;
        let status = client.call(&api::Exec::new("fork", "kill $job && grep -q kept file"))?.status;
        ensure!(status == 0, "a fork lacked its parent's job or file");
        Ok("a shell and its job carried on in a fork".to_owned())
    };
    let outcome = run();
    client.stop_daemon(|_| Ok(()))?;
    outcome
}
