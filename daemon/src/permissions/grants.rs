//! Checks what the store's owner wants to add to a branch's permissions.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use coppice_machine::{Caller, proxy_env};
use coppice_policy::{Grants, Policy};
use coppice_runtime::Error;
use coppice_runtime::api::Allow;
use coppice_sandbox::Layout;
use coppice_trace::{OsText, Store};

use super::{Hints, MAX_RULES, Role, check_has_no_refresh_token, checked_hosts, existing, home};

/// A shell can't set them, or would act on them.
const RESERVED_VARIABLES: [&str; 9] =
    ["BASHOPTS", "BASH_ENV", "BASH_VERSINFO", "COPPICE_ADDED", "EUID", "PPID", "PWD", "SHELLOPTS", "UID"];
/// The kernel starts no program that has a longer one.
const MAX_VARIABLE_BYTES: usize = 127 << 10;

fn check_variable(name: &str, value: &OsText) -> Result<(), Error> {
    let is_word =
        name.starts_with(|c: char| !c.is_ascii_digit()) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    let fault = match () {
        () if !is_word => "a shell's variables have only letters, digits and _",
        () if RESERVED_VARIABLES.contains(&name) => "it is the shell's own",
        () if value.bytes().contains(&0) => "its value has a NUL byte",
        () if name.len() + value.len() > MAX_VARIABLE_BYTES => "its value is longer than 127 KiB",
        () => return Ok(()),
    };
    Err(Error::invalid(format!("cannot add the variable {name:?}: {fault}")))
}

/// Where a path leads, if that is private to the branch and can be shown.
fn path_to_show(
    store: &Store,
    policy: &Policy,
    named: &Path,
    role: Role,
    caller: &dyn Caller,
) -> Result<Option<PathBuf>> {
    let path = existing(named, role)?;
    let (shown, layout) = (path.display(), Layout::plan(policy, store.folder())?);
    check_has_no_refresh_token(&path)?;
    if role == Role::ReadOnly && policy.home.as_ref().is_some_and(|home| home.path().starts_with(&path)) {
        let error =
            Error::conflict(format!("cannot add {role} {shown}: the branch's own files there would be read-only too"));
        bail!(error.hint("name a folder inside it, or pass --rw, whose writes stay in the branch"));
    }
    let is_private = policy.view.is_some() && policy.visibility().is_private(&path) && !policy.hides(&path);
    if is_private && !policy.is_in_project(&path) {
        let mut grants = Grants::default();
        grants.writable.push(path.clone().into());
        if Layout::plan(&policy.widened(&grants), store.folder())?.shows_host(&path) {
            if path != named {
                caller.remark(format!("{} leads to {shown}, and is shown only there", named.display()));
            }
            return Ok(Some(path));
        }
    }
    let is_seen = !is_private && !policy.hides(&path) && (layout.shows_host(&path) || policy.is_in_project(&path));
    if is_seen && (role == Role::ReadOnly || layout.captures(&path) && !policy.protects(&path)) {
        caller.remark(format!("it sees {shown} already"));
        return Ok(None);
    }
    let error =
        Error::conflict(format!("cannot add {role} {shown}: only what is private in a home folder can be shown later"));
    bail!(error.hint("`coppice policy` shows the branch's paths, and `new` or `run` takes others"))
}

pub fn grants_for(store: &Store, policy: &Policy, request: Allow, caller: &dyn Caller) -> Result<Grants> {
    let Allow { hosts, env, read_only, writable, replaces_hosts, .. } = request;
    let count = hosts.len() + env.len() + read_only.len() + writable.len();
    if count == 0 && !replaces_hosts {
        bail!(
            Error::invalid("there is nothing to allow")
                .hint("name a host, a registry such as pypi, --env NAME or --ro PATH")
        );
    }
    let Grants { env: earlier, read_only: shown, writable: also_shown, .. } = &policy.granted;
    if count + policy.hosts.len() + earlier.len() + shown.len() + also_shown.len() > MAX_RULES {
        bail!(Error::invalid(format!("a policy can name at most {MAX_RULES} paths, hosts and added variables")));
    }
    env.iter().try_for_each(|(name, value)| check_variable(name, value))?;

    let mut grants = Grants::default();
    (grants.hosts, grants.env) = (checked_hosts(hosts)?, env);
    if !grants.hosts.is_empty() {
        // Those that the history began without, or that a loopback host changes.
        let all = [policy.hosts.clone(), grants.hosts.clone()].concat();
        for ((name, wanted), (_, usual)) in proxy_env::environment(&all).zip(proxy_env::environment(&policy.hosts)) {
            if !policy.env.contains_key(name) || wanted != usual {
                grants.env.entry(name.to_owned()).or_insert(wanted.into());
            }
        }
    }
    let resolve = |paths: Vec<OsText>, role| -> Result<Vec<PathBuf>> {
        paths.iter().filter_map(|path| path_to_show(store, policy, path.path(), role, caller).transpose()).collect()
    };
    let (read_only, writable) = (resolve(read_only, Role::ReadOnly)?, resolve(writable, Role::Writable)?);
    let asked = [read_only.clone(), writable.clone()].concat();
    if !asked.is_empty() {
        let user = Hints::of_user(policy.home.as_ref().map(OsText::path), &policy.env, store.folder());
        let hints = Hints { hidden: &policy.hidden, asked: &asked, ..user };
        let is_below = |path: &OsText| asked.iter().any(|shown| path.path() != shown && path.path().starts_with(shown));
        grants.private = home::survey(hints).view.private.into_iter().filter(is_below).collect();
    }
    [grants.read_only, grants.writable] =
        [read_only, writable].map(|paths| paths.into_iter().map(Into::into).collect());
    Ok(grants)
}
