//! Finds out whether this machine can run coppice, what it must do without, and what to do about either.

mod features;
mod fixes;
pub mod probe;

use std::path::Path;

use anyhow::{Result, ensure};
use coppice_runtime::{Client, Error, Home, api};
use coppice_trace::LogFailure;
use features::{FEATURES, Feature, STORE};
use serde::Serialize;

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Finding {
    pub check: &'static str,
    pub status: Health,
    /// What was seen. It may be empty where all is well.
    pub detail: String,
    /// What can't be done as things are.
    pub lost: Option<&'static str>,
    /// One for each cause that may apply, the likeliest first.
    pub fixes: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Health {
    Ok,
    /// coppice runs, and does without something.
    Warning,
    /// coppice can't run.
    Failure,
    /// It can't be tried until another failure is mended.
    Skipped,
}

impl Finding {
    fn plain(check: &'static str, status: Health, detail: String) -> Self {
        Self { check, status, detail, lost: None, fixes: Vec::new() }
    }
}

/// Needs no running daemon. `executable` is the `coppice` program, which tries each of the kernel's features in a
/// process of its own, and then a fork in a scratch store.
pub fn examine(home: &Home, executable: &Path) -> Vec<Finding> {
    const TRIAL: &str = "trial fork";
    let release = format!("Linux {}", rustix::system::uname().release().to_string_lossy());
    let mut findings = vec![Finding::plain("kernel", Health::Ok, release)];
    for feature in FEATURES {
        findings.push(judge(feature, &findings, home, executable));
    }
    if findings.iter().any(|finding| finding.status == Health::Failure) {
        findings.push(Finding::plain(TRIAL, Health::Skipped, "it needs all that failed above".to_owned()));
        return findings;
    }
    let scratch = home.path().join(format!("daemon.trial-{}", std::process::id()));
    findings.push(match trial(&scratch, executable).map_err(Error::from) {
        Ok(detail) => Finding::plain(TRIAL, Health::Ok, detail),
        Err(Error { message, hint, .. }) => {
            Finding { fixes: Vec::from_iter(hint), ..Finding::plain(TRIAL, Health::Failure, message) }
        }
    });
    std::fs::remove_dir_all(scratch).or_debug("remove the folder of a trial");
    findings
}

fn judge(feature: &Feature, earlier: &[Finding], home: &Home, executable: &Path) -> Finding {
    let Feature { name, needs, is_required, lost, .. } = *feature;
    match earlier.iter().find(|finding| needs.contains(&finding.check) && finding.status != Health::Ok) {
        Some(cause) if cause.status == Health::Skipped => Finding { check: name, ..cause.clone() },
        Some(cause) => Finding::plain(name, Health::Skipped, format!("it needs {}", cause.check)),
        None => match probe::run(name, Some(home), executable) {
            Ok(detail) => Finding::plain(name, Health::Ok, detail),
            Err(lack) => Finding {
                check: name,
                status: if is_required || lack.was_killed { Health::Failure } else { Health::Warning },
                fixes: fixes::advise(feature, &lack, executable),
                detail: lack.error.message,
                lost: Some(if lack.was_killed { "the daemon would be killed too" } else { lost }),
            },
        },
    }
}

/// Gives the first feature that coppice needs and this machine lacks, or else `error`. It takes a while.
pub(crate) fn blame_the_host(error: anyhow::Error) -> anyhow::Error {
    let mut required = FEATURES.iter().filter(|feature| feature.is_required && feature.name != STORE);
    let explain = |Feature { name, .. }: &Feature| {
        let lack = probe::run(name, None, "/proc/self/exe".as_ref()).err().filter(|lack| lack.was_tried)?;
        let error = Error::failed(format!("coppice can't run here without {name}: {}", lack.error));
        Some(error.hint("`coppice doctor` lists all that is missing, and how to get it").into())
    };
    required.find_map(explain).unwrap_or(error)
}

fn trial(scratch: &Path, executable: &Path) -> Result<String> {
    std::fs::create_dir_all(scratch.join("project"))?;
    let client = Client::new(Home::at(scratch.join("store"))?, executable);
    let run = || {
        let mut create = api::Create::new("trial", scratch.join("project"));
        create.env.insert("PATH".to_owned(), "/usr/bin:/bin".into());
        client.call(&create)?;
        client.call(&api::Exec::new("trial", ": >file; sleep 600 & job=$!"))?;
        client.call(&api::Exec::new("trial", "echo kept >>file"))?;
        client.call(&api::Fork::new("trial", "fork"))?;
        let status = client.call(&api::Exec::new("fork", "kill $job && grep -q kept file"))?.status;
        ensure!(status == 0, "a fork lacked its parent's job or file");
        Ok("a shell and its job carried on in a fork".to_owned())
    };
    let outcome = run();
    client.stop_daemon(|_| Ok(()))?;
    outcome
}
