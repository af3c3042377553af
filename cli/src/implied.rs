//! Finds the branch that a command means when it names none.

use anyhow::{Result, bail};
use coppice_runtime::api::{Branch, ListBranches, State};
use coppice_runtime::{Client, Error, ErrorKind};

use crate::updates::call;

const MAX_NAMED: usize = 8;

/// What a command can act on.
#[derive(Clone, Copy, PartialEq)]
pub enum Fit {
    Any,
    /// Any branch of this project. The command reads or writes the real folder, so another project's is never implied.
    OfThisProject,
    /// Any branch. Of several, it is the only one with an agent, if that also took the latest step.
    InUse,
    WithAgent,
    Paused,
}

fn choose(all: Vec<Branch>, fit: Fit) -> Result<String> {
    let here = std::env::current_dir().unwrap_or_default();
    let (ours, others): (Vec<_>, Vec<_>) =
        all.into_iter().partition(|branch| !branch.project.is_empty() && here.starts_with(&branch.project));
    let all = if ours.is_empty() && fit != Fit::OfThisProject { others } else { ours };
    let latest = all.iter().map(|branch| branch.time).max();
    let fitting = Vec::from_iter(all.iter().filter(|branch| match fit {
        Fit::Any | Fit::OfThisProject => true,
        Fit::InUse | Fit::WithAgent => branch.has_agent,
        Fit::Paused => branch.state == State::Paused,
    }));
    let names = match (&all[..], &fitting[..]) {
        ([], _) => {
            let error = Error::new(ErrorKind::NotFound, "this project has no branch");
            bail!(error.hint("`coppice run -- AGENT` starts one, and `coppice ls` lists those of all projects"))
        }
        ([sole], _) => return Ok(sole.name.clone()),
        (_, [sole]) if fit != Fit::InUse || Some(sole.time) == latest => return Ok(sole.name.clone()),
        _ => Vec::from_iter(all.iter().take(MAX_NAMED).map(|branch| &*branch.name)).join(", "),
    };
    let more = if all.len() > MAX_NAMED { " and others" } else { "" };
    let error = Error::invalid(format!("say which branch you mean: there are {names}{more}"));
    bail!(error.hint("`coppice ls` tells what each is doing"))
}

pub fn branch(client: &Client, given: Option<String>, fit: Fit) -> Result<String> {
    given.map_or_else(|| choose(call(client, &ListBranches::new())?, fit), Ok)
}

/// The given revision, or the implied branch. `@N` and `@/WORDS` get the implied branch's name.
pub fn rev(client: &Client, given: Option<String>, fit: Fit) -> Result<String> {
    match given {
        Some(step) if step.starts_with('@') => Ok(branch(client, None, fit)? + &step),
        given => branch(client, given, fit),
    }
}

/// A revision that must be given. `@N` and `@/WORDS` get the implied branch's name.
pub fn completed(client: &Client, given: String) -> Result<String> {
    rev(client, Some(given), Fit::InUse)
}

/// Reads `[REV] WORD`, where `what` says what the word is. A lone word that names a branch is an error.
pub fn pair<T: From<String>>(
    client: &Client,
    (first, second): (String, Option<T>),
    what: &str,
    fit: Fit,
) -> Result<(String, T)> {
    if let Some(second) = second {
        return Ok((rev(client, Some(first), fit)?, second));
    }
    let all = call(client, &ListBranches::new())?;
    let name = first.split_once('@').map_or(&*first, |(name, _)| name);
    if name.is_empty() || all.iter().any(|branch| branch.name == name) {
        bail!(Error::invalid(format!("{what} must follow {first}")));
    }
    Ok((choose(all, fit)?, first.into()))
}

pub fn is_a_branch(client: &Client, name: &str) -> Result<bool> {
    Ok(call(client, &ListBranches::new())?.iter().any(|branch| branch.name == name))
}
