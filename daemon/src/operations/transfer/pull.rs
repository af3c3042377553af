//! Takes a revision in as a branch. Its commits are stored last, in one transaction with their terms.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyhow::{Context, Result, bail};
use coppice_checkpoint::Image;
use coppice_machine::Caller;
use coppice_policy::Policy;
use coppice_remote::Remote;
use coppice_runtime::Error;
use coppice_runtime::api::{Pull, RemoteRevision, Transferred};
use coppice_trace::{BranchRef, Commit, Event, Id, Objects, Receipt, Revision, Store, Terms, Writer};

use super::Label;
use super::download::{Arrived, Outline};
use crate::branch::moved_to;
use crate::daemon::Daemon;
use crate::history::revisions::check_name;
use crate::operations::start::checked_upstream;
use crate::operations::transfer::open_remote;
use crate::permissions::{Grant, grant};

fn find_label(remote: &Remote, revision: &Revision) -> Result<Label> {
    if let Some(label) = remote.label(revision.name)? {
        return Ok(label);
    }
    let is_meant =
        |name: &str| name.parse::<Id>().is_ok() && revision.id_prefix().is_some_and(|start| name.starts_with(&start));
    let mut found = remote.labels(is_meant)?;
    match found.pop() {
        Some((_, label)) if found.is_empty() => label,
        Some(_) => bail!(Error::conflict(format!("{} is the start of several ids there", revision.name))),
        None => bail!(
            Error::not_found("nothing was pushed under that name or id").hint("`coppice pull REMOTE` lists what was")
        ),
    }
}

pub fn pull(daemon: &Daemon, request: Pull, caller: &dyn Caller) -> Result<Transferred> {
    receive(daemon, &request, caller)
        .with_context(|| format!("cannot pull {} from {}", request.rev, request.remote.url))
}

fn receive(daemon: &Daemon, request: &Pull, caller: &dyn Caller) -> Result<Transferred> {
    let revision =
        Revision::parse(&request.rev).map_err(|step| Error::invalid(format!("{step:?} is not a step's number")))?;
    let name = request.name.clone().unwrap_or_else(|| match revision.name.parse::<Id>() {
        Ok(id) => format!("pulled-{}", id.short()),
        Err(_) => revision.name.to_owned(),
    });
    check_name(revision.name, "a pushed revision's name").and(check_name(&name, "a branch name"))?;
    let upstream = request.upstream.as_deref().map(checked_upstream).transpose()?;
    let remote = open_remote(daemon, &request.remote, false)?;
    let label = find_label(&remote, &revision)?;
    remote.refresh()?;

    let outline = Outline::new(&daemon.store, &remote, &label, caller);
    let (mut id, mut tip) = (label.id, outline.load::<Commit>(label.id)?);
    while let Some(step) = revision.step.filter(|step| *step != tip.step || tip.saved_after().is_some()) {
        let earlier = tip.parents.first().filter(|_| step <= tip.step);
        id = *earlier.ok_or_else(|| Error::not_found(format!("it has no step {step}: its last is {}", label.step)))?;
        tip = outline.load(id)?;
    }
    check_continues(&daemon.store, &name, id, &outline)?;
    let Arrived { mut writer, commits, thinned, traffic } = outline.fetch(id)?;
    let tip = commits[&id].clone();

    let theirs: Policy = writer.load(label.policy)?;
    let grant = grant(&daemon.store, &writer, &tip, request, upstream, caller)?;
    let mut guard = daemon.branches.lock_name(&name)?;
    let former = check_continues(&daemon.store, &name, id, &writer)?;
    let terms = terms_for(&daemon.store, &mut writer, &commits, (id, &theirs), &grant)?;
    let own = terms.get(&id).and_then(|terms| terms.policy);
    let mut policy: Policy = writer.load(own.unwrap_or(tip.policy))?;
    if own.is_none() && request.permissions != Default::default() {
        policy = policy.within(&grant.rights);
    }
    if let Some(former) = &former {
        // A branch stays under its gates. One that was only pulled may be granted more.
        let mut most: Policy = daemon.store.load(former.policy)?;
        if daemon.store.is_pulled(former.tip)? {
            (most.hosts, most.view) = (policy.hosts.clone(), policy.view.clone());
        }
        most.granted_upstream = grant.rights.granted_upstream.clone().or(most.granted_upstream);
        most.obstacle = None;
        policy = policy.within(&most);
    }

    let since = former.as_ref().map_or(daemon.journal.end(), |former| former.since);
    let mut branch = moved_to(&BranchRef::new(name.clone(), id, writer.save(&policy)?, since), id, &tip, true);
    let forked = Event::Forked { from: id, files_only: false, reseed: false };
    let narrowed = (branch.policy != tip.policy).then_some(Event::Narrowed { policy: branch.policy });
    let news = Vec::from_iter([forked].into_iter().chain(narrowed));
    branch.is_paused = tip.agent.is_some();
    branch.pending.extend(news.clone());
    let stays = former.as_ref().is_some_and(|former| {
        [former.tip, former.latest()].contains(&id) && (own.is_none() || former.policy == branch.policy)
    });
    let mut left = None;
    if former.is_some() && !stays {
        let abandoned = guard
            .save_before("replace it", false)
            .map_err(|error| Error::from(error).hint("name another branch for it: coppice pull REMOTE REV NAME"))?;
        let former = guard.head()?;
        if abandoned != former.tip && !daemon.store.is_pulled(abandoned)? {
            caller.warn(format!("what {name} had done since its last step is now the commit {}", abandoned.short()));
            left = Some(BranchRef { tip: abandoned, ..former });
        }
    }
    writer.commit(|refs| {
        // They are compacted in this order.
        let mut oldest_first = Vec::from_iter(&commits);
        oldest_first.sort_by_key(|(_, commit)| (commit.step, commit.time));
        oldest_first.into_iter().try_for_each(|(id, commit)| refs.add_commit(*id, commit))?;
        thinned.iter().try_for_each(|id| refs.set_thinned(*id, true))?;
        refs.set_thinned(id, thinned.contains(&id))?;
        terms.iter().try_for_each(|(id, terms)| refs.set_terms(*id, terms))?;
        for (name, after, response) in label.answers.iter().filter(|(_, after, _)| commits.contains_key(after)) {
            refs.add_answer(*name, *after, response)?;
        }
        for (id, note) in label.notes.iter().filter(|(id, _)| commits.contains_key(id)) {
            if matches!(note, Event::Decided { .. } | Event::Scored { .. } | Event::Feedback { .. })
                && !refs.notes(*id)?.contains(note)
            {
                refs.add_note(*id, note)?;
            }
        }
        left.iter().try_for_each(|left| refs.abandon(left))?;
        if stays { Ok(()) } else { refs.set_branch(&branch) }
    })?;
    if !stays {
        guard.end_machine();
        daemon.journal.publish(&name, news);
    }
    warnings_about(&daemon.store, &tip, (&theirs, &policy))?
        .into_iter()
        .for_each(|warning| caller.warn(format!("{name} {warning}")));
    Ok(Transferred {
        revision: RemoteRevision { name, id, step: tip.step },
        objects: traffic.objects,
        bytes: traffic.bytes,
    })
}

/// Gives the branch of that name, and fails if it has steps that `id` doesn't come of.
fn check_continues(store: &Store, name: &str, id: Id, objects: &impl Objects) -> Result<Option<BranchRef>> {
    let Some(branch) = store.refs(|refs| refs.branch(name))? else { return Ok(None) };
    let mut next = Some(id);
    while let Some(id) = next.filter(|id| *id != branch.tip) {
        next = objects.load::<Commit>(id)?.parents.first().copied();
    }
    if next.is_none() {
        let error = Error::conflict(format!("the branch {name} has steps that it lacks"));
        bail!(error.hint("name another branch for it: coppice pull REMOTE REV NAME"));
    }
    Ok(Some(branch))
}

/// For each commit that wasn't made in this store. The tip gets no more than its branch had.
fn terms_for(
    store: &Store,
    writer: &mut Writer,
    commits: &HashMap<Id, Commit>,
    (tip, of_branch): (Id, &Policy),
    grant: &Grant,
) -> Result<HashMap<Id, Terms>> {
    let mut pulled = Vec::new();
    for id in commits.keys() {
        let is_known = store.refs(|refs| refs.lineage(*id)).is_ok();
        pulled.extend((!is_known || store.is_pulled(*id)?).then_some(*id));
    }
    pulled.sort();
    let (receipt, mut granted) = (writer.save(&Receipt { pulled: pulled.clone() })?, HashMap::new());
    let mut terms = HashMap::new();
    for id in pulled {
        let key = (commits[&id].policy, id == tip);
        if let Entry::Vacant(entry) = granted.entry(key) {
            let own: Policy = writer.load(key.0)?;
            let policy = grant.applied_to(if id == tip { own.within(of_branch) } else { own }, store.folder())?;
            entry.insert(writer.save(&policy)?);
        }
        terms.insert(id, Terms { receipt, policy: Some(granted[&key]) });
    }
    Ok(terms)
}

/// Each completes a sentence about the branch.
fn warnings_about(store: &Store, tip: &Commit, (theirs, ours): (&Policy, &Policy)) -> Result<Vec<String>> {
    let image = tip.processes.map(|image| store.load::<Image>(image)).transpose()?;
    let unfit = image.and_then(|image| image.check_machine().and(image.check_ids(ours.ids())).err());
    let hosts: Vec<_> =
        theirs.hosts.iter().filter(|host| !ours.hosts.contains(host)).map(ToString::to_string).collect();
    let (seen, mut lost) = (ours.visibility(), theirs.view.clone().unwrap_or_default().shown);
    lost.extend(theirs.home.clone().filter(|_| theirs.view.is_none() && theirs.image.is_none()));
    lost.retain(|path| *path != ours.project && seen.is_private(path.path()) && path.path().exists());
    let lost = Vec::from_iter(lost.iter().map(ToString::to_string));
    let has_lost_hooks = theirs.gates.len() + theirs.reviews.len() > 0 && ours.gates.len() + ours.reviews.len() == 0;
    let warnings = [
        ours.obstacle.as_ref().map(|obstacle| format!("can be read, but can't run here: {obstacle}")),
        unfit.map(|cause| format!("can be forked only with --files-only: {cause}")),
        (!hosts.is_empty())
            .then(|| format!("may no longer reach {}; pull it with --allow-host for that", hosts.join(", "))),
        (!lost.is_empty() && ours.obstacle.is_none())
            .then(|| format!("no longer sees {}; pull it with --ro or --rw for that", lost.join(", "))),
        has_lost_hooks.then(|| "has none of its gates and reviews, which never come from another store".to_owned()),
    ];
    Ok(warnings.into_iter().flatten().collect())
}
