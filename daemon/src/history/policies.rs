//! The policy that holds for a step in this store. One that starts from a step never allows more than that.

use anyhow::{Result, bail};
use coppice_checkpoint::Image;
use coppice_machine::{Caller, StartPoint};
use coppice_policy::{Grants, Policy};
use coppice_runtime::Error;
use coppice_runtime::api::Permissions;
use coppice_sandbox::Layout;
use coppice_trace::{Commit, Event, Handler, Id, Objects, Store, Terms};

use crate::history::revisions::branch_in;
use crate::permissions::{Asked, Grant, asked_of};

/// The policy of a commit, in this store.
pub fn policy_of(store: &Store, id: Id) -> Result<Id> {
    let own = || Ok(store.load::<Commit>(id)?.policy);
    match store.refs(|refs| refs.terms(id))? {
        None => own(),
        Some(Terms { policy: Some(policy), .. }) => Ok(policy),
        Some(_) => keep(store, &Grant::none_applied_to(store.load(own()?)?, store.folder())?),
    }
}

pub fn keep(store: &Store, policy: &Policy) -> Result<Id> {
    let mut writer = store.writer();
    let id = writer.save(policy)?;
    Ok(if store.contains(id)? { id } else { writer.commit(|_| Ok(())).map(|()| id)? })
}

/// What both allow, unless they are for different projects or environments. It is fit for a step that has `theirs`.
pub fn shared_policy(store: &Store, ours: Id, theirs: Id) -> Result<Option<Id>> {
    if ours == theirs {
        return Ok(Some(ours));
    }
    let own: Policy = store.load(ours)?;
    // Stored again, one of an earlier format would get another id.
    let keep = |shared: Policy| if shared == own { Ok(ours) } else { keep(store, &shared) };
    let theirs = store.load(theirs)?;
    own.shared_with(&theirs).map(|shared| keep(shared.with_interface_of(&theirs))).transpose()
}

/// What a branch may do at another step: what both allow, and all that the owner has granted to the branch.
pub fn policy_for_branch(store: &Store, branch: Id, step: Id) -> Result<Option<Id>> {
    let granted = if branch == step { Grants::default() } else { store.load::<Policy>(branch)?.granted };
    let step = if granted.is_empty() { step } else { keep(store, &store.load::<Policy>(step)?.widened(&granted))? };
    shared_policy(store, branch, step)
}

pub fn allowed_event(
    policy: Id,
    Grants { hosts, env, read_only, writable, .. }: Grants,
    replaces_hosts: bool,
) -> Event {
    let (hosts, variables) = (hosts.iter().map(ToString::to_string).collect(), env.into_keys().collect());
    Event::Allowed { policy, hosts, variables, paths: [read_only, writable].concat(), replaces_hosts }
}

/// The pending events of a branch that starts here: `start`, and how its policy differs from the commit's.
pub fn start_events(store: &Store, from: StartPoint, start: Event) -> Result<Vec<Event>> {
    let (mut events, policy) = (vec![start], from.policy);
    if policy != from.commit.policy {
        let (before, now) = (store.load::<Policy>(from.commit.policy)?, store.load::<Policy>(policy)?);
        let granted = now.granted.since(&before.granted);
        let is_narrowed = granted.is_empty() || before.widened(&granted) != now;
        events.extend((!granted.is_empty()).then(|| allowed_event(policy, granted, false)));
        events.extend(is_narrowed.then_some(Event::Narrowed { policy }));
    }
    Ok(events)
}

/// A step's policy, narrowed to that of the branch that `rev` names it by. A bare name has the branch's grants too.
pub fn policy_at(store: &Store, rev: &str, id: Id) -> Result<Id> {
    let own = policy_of(store, id)?;
    let Some(branch) = branch_in(store, rev)? else { return Ok(own) };
    let share = if rev == branch.name { policy_for_branch } else { shared_policy };
    let Some(shared) = share(store, branch.policy, own)? else { return Ok(own) };
    // A pulled step's own is that of its latest pull, which may have been for another branch.
    Ok(if shared != branch.policy && store.is_pulled(id)? { branch.policy } else { shared })
}

/// The handlers of the branch that `rev` names, or else of the one on which the step was taken.
pub fn handlers_at(store: &Store, rev: &str, commit: &Commit) -> Result<Vec<Handler>> {
    let branch = branch_in(store, rev)?.map_or_else(|| commit.branch.clone(), |branch| branch.name);
    Ok(store.refs(|refs| refs.handlers(&branch))?)
}

pub fn fork_policy(
    store: &Store,
    rev: &str,
    (id, commit): (Id, &Commit),
    given: Permissions,
    caller: &dyn Caller,
) -> Result<Id> {
    let inherited = policy_at(store, rev, id)?;
    if given == Permissions::default() {
        return Ok(inherited);
    }
    let base: Policy = store.load(inherited)?;
    let layout = Layout::plan(&base, store.folder())?;
    let Asked { policy: asked, writable, .. } = asked_of(store, (rev, commit), (&base, &layout), given, caller)?;
    let path = writable.iter().find(|path| base.protects(path.path()) || !layout.captures(path.path()));
    let host = asked.hosts.iter().find(|host| !base.hosts.iter().any(|rule| rule.covers(host)));
    let is_more = |asked: Option<u64>, most: Option<u64>| most.is_some() && asked > most;
    let excess = [
        path.map(|path| format!("write to {path}")),
        host.map(|host| format!("reach {host}")),
        is_more(asked.memory, base.memory).then(|| "use that much memory".to_owned()),
        is_more(asked.pids.map(u64::from), base.pids.map(u64::from)).then(|| "have that many processes".to_owned()),
    ];
    if let Some(excess) = excess.into_iter().flatten().next() {
        let error = Error::conflict(format!("a fork can only narrow its permissions, and {rev} may not {excess}"));
        bail!(error.hint(format!("`coppice policy {rev}` shows what it may do")));
    }
    let mut policy = base.shared_with(&asked).expect("it has the same surroundings");
    policy.hosts = asked.hosts;
    policy = policy.with_interface_of(&base);
    if policy == base { Ok(inherited) } else { keep(store, &policy) }
}

/// Fails if a process holds a path that `policy` newly hides. A restore would give it an empty file, or its old one back.
pub fn check_nothing_hidden_is_held(store: &Store, commit: &Commit, policy: Id) -> Result<()> {
    let Some(image) = commit.processes.filter(|_| policy != commit.policy) else { return Ok(()) };
    let (image, policy, before) =
        (store.load::<Image>(image)?, store.load::<Policy>(policy)?, store.load::<Policy>(commit.policy)?);
    match image.named_paths().find(|path| policy.hides(path) && !before.hides(path)) {
        Some(path) => {
            bail!(Error::conflict(format!("one of its processes holds {}, which is to be hidden", path.display())))
        }
        None => Ok(()),
    }
}

pub fn check_permitted(store: &Store, from: StartPoint) -> Result<()> {
    if from.files_only { Ok(()) } else { check_nothing_hidden_is_held(store, from.commit, from.policy) }
}
