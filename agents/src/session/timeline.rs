//! Starts sessions, rolls them back and forks them.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use coppice_runtime::api::{Operation, Step};
use coppice_runtime::{Error, ErrorKind, LogFailure, OsText, Requester, api};
use jiff::Timestamp;

use super::conversation::{Conversation, depth_in};
use super::host::Host;
use super::record::{Birth, Record};
use super::{Cause, OpenSession, Session, Stop, kernel, worker};
use crate::common::calls::{branch_named, policy_at};
use crate::session::harness::Harness;

const MAX_ABANDONED: usize = 256;

/// `3` and `@3` are steps of the session itself.
fn revision(session: &str, rev: &str) -> String {
    let step = rev.strip_prefix('@').unwrap_or(rev);
    if step.len() < 8 && step.parse::<u64>().is_ok() { format!("{session}@{step}") } else { rev.to_owned() }
}

impl Host {
    fn call<O: Operation>(&self, request: &O, requester: &dyn Requester) -> Result<O::Reply, Error> {
        // Telling may block, which a call's own thread mustn't.
        let (sender, updates) = std::sync::mpsc::channel();
        std::thread::scope(|scope| {
            scope.spawn(move || updates.into_iter().for_each(|update| requester.tell(update)));
            self.client.call_with(request, move |update| sender.send(update).map_err(std::io::Error::other))
        })
    }

    pub fn log(&self, rev: &str) -> Result<Vec<Step>, Error> {
        self.client.call(&api::Log::new(rev))
    }

    /// Makes a branch under the first of these names that is free.
    pub fn first_free<T>(
        &self,
        mut names: impl Iterator<Item = String>,
        make: impl Fn(&str) -> Result<T, Error>,
    ) -> Result<(String, T)> {
        loop {
            let name = names.find(|name| !self.table().sessions.contains_key(name)).context("no name is free")?;
            match make(&name) {
                Err(error) if error.kind == ErrorKind::Conflict && branch_named(&self.client, &name)?.is_some() => {}
                made => return Ok((name, made?)),
            }
        }
    }

    pub fn open(self: &Arc<Self>, request: OpenSession, requester: &dyn Requester) -> Result<Session> {
        let OpenSession { branch, from, children_of, setup } = request;
        let given = &branch.name;
        let found = branch_named(&self.client, given)?.filter(|_| from.is_none());
        // Or two might make a session of one branch.
        let _alone = found.as_ref().map(|_| self.adopting.lock());
        if let Some(found) = &found {
            if branch.permissions != api::Permissions::default() || !branch.env.is_empty() || branch.image.is_some() {
                let error = Error::invalid(format!("{given} is there already, so its sandbox can't be given options"));
                bail!(
                    error.hint(format!("a fork can have narrower permissions: pass --from {given} and another name"))
                );
            }
            if found.has_agent {
                let error = Error::new(ErrorKind::Conflict, format!("{given} is the run of another agent"));
                bail!(error.hint(format!("--from {given} starts a session on its files")));
            }
            let known = self.record(given).map_err(Error::from);
            if !known.as_ref().is_err_and(|error| error.kind == ErrorKind::NotFound) {
                let setup = setup.over(&known?.setup);
                setup.check()?;
                self.update(given, |record| record.setup = setup)?;
                return self.table().describe(given);
            }
        }
        let mut setup = setup.over(&Default::default());
        setup.check()?;
        let make = |name: &str| match &from {
            Some(rev) => {
                let mut fork = api::Fork::new(rev, name);
                fork.files_only = self.log(rev)?.last().is_some_and(|step| step.commit.agent.is_some());
                fork.permissions = branch.permissions.clone();
                self.call(&fork, requester).map(drop)
            }
            None => {
                let mut create = branch.clone();
                create.name = name.to_owned();
                self.call(&create, requester).map(drop)
            }
        };
        let name = match &found {
            Some(_) => given.clone(),
            None if given.is_empty() => self.first_free((1..).map(|number| format!("agent-{number}")), make)?.0,
            None => make(given).map(|()| given.clone())?,
        };
        let mut settle_in = || {
            let (project, depth) = (self.client.call(&policy_at(&name))?.policy.project, depth_in(&self.log(&name)?));
            setup.harness.get_or_insert(Harness::of_project(self.client.home(), project.path()).folder().into());
            setup.harness().read()?;
            if depth.is_none() {
                self.client.call(&api::Resume::new(&name))?;
                let mut exec = api::Exec::new(&name, "");
                exec.events.push(worker::started(0));
                kernel::start(&self.client, exec, &setup)?.1?;
            }
            self.add(&name, Record::new(setup.clone(), depth.unwrap_or(0)), requester.keys())?;
            let Some((source, rev)) = children_of.as_ref().zip(from.as_ref()) else { return Ok(()) };
            let log = self.check_is_own(source, rev)?;
            self.copy_children((source, &log), (&name, &branch.permissions.hidden), log[log.len() - 1].commit.time)
        };
        settle_in().inspect_err(|_| {
            if found.is_none() {
                self.client.call(&api::Discard::new(&name)).or_warn("discard a session's branch")
            }
        })?;
        self.table().describe(&name)
    }

    /// A child belongs to its parent while the step of its birth is in the parent's history.
    pub fn review_children(&self, name: &str, log: &[Step]) -> Result<()> {
        let (steps, offspring) =
            (HashSet::<_>::from_iter(log.iter().map(|step| step.id)), self.table().offspring(name));
        for child in offspring {
            let Some(birth) = self.record(&child)?.birth else { continue };
            let is_disowned = !steps.contains(&birth.step);
            if is_disowned == birth.is_disowned {
                continue;
            }
            self.update(&child, |record| record.birth.iter_mut().for_each(|birth| birth.is_disowned = is_disowned))?;
            if is_disowned {
                let family = self.table().family(&child);
                family
                    .iter()
                    .try_for_each(|member| self.halt(member, "its parent was rolled back to before its birth"))?;
                self.update(name, |record| record.inbox.retain(|letter| letter.report_of.as_ref() != Some(&child)))?;
            }
        }
        Ok(())
    }

    pub fn roll_back(self: &Arc<Self>, name: &str, rev: &str, requester: &dyn Requester) -> Result<()> {
        let rev = revision(name, rev);
        self.check_is_own(name, &rev)?;
        self.halt(name, "it was rolled back")?;
        let _still = self.hold(name)?;
        let rolled = self.call(&api::Rollback::new(name, rev), requester)?;
        for effect in &rolled.not_undone {
            requester.tell(api::Update::Warning { message: format!("{effect} is not undone") });
        }
        self.update(name, |record| {
            record.halt(Stop::new(Cause::User, format!("it was rolled back to step {}", rolled.branch.step)));
            record.abandoned.push(rolled.abandoned);
            record.abandoned.drain(..record.abandoned.len().saturating_sub(MAX_ABANDONED));
        })?;
        self.change(name, |entry| entry.changes += 1)?;
        self.review_children(name, &self.log(name)?)
    }

    /// Fails unless a revision is of the session's own conversation. Gives the history up to that revision.
    fn check_is_own(&self, name: &str, rev: &str) -> Result<Vec<Step>> {
        let (log, record) = (self.log(rev)?, self.record(name)?);
        if depth_in(&log).unwrap_or(0) != record.depth
            && record.birth.map(|birth| birth.step) != log.last().map(|step| step.id)
        {
            let error =
                Error::new(ErrorKind::Conflict, format!("{rev} is a step of another conversation than {name}'s"));
            bail!(error.hint("its parent or child has it"));
        }
        Ok(log)
    }

    pub fn fork(
        &self,
        name: &str,
        rev: Option<&str>,
        copy: Option<String>,
        requester: &dyn Requester,
    ) -> Result<String> {
        let log = self.check_is_own(name, &revision(name, rev.unwrap_or(name)))?;
        let (own, tip) = (self.log(name)?, &log[log.len() - 1]);
        // By the session's name, a step has no wider permissions than the session has now.
        let is_in_own = own.iter().any(|step| step.id == tip.id);
        let rev = if is_in_own { format!("{name}@{}", tip.commit.step) } else { tip.id.to_string() };
        let make = |copy: &str| self.call(&api::Fork::new(&rev, copy), requester);
        let copy = match copy {
            Some(copy) => make(&copy).map(|_| copy)?,
            None => self.first_free((2..).map(|number| format!("{name}-{number}")), make)?.0,
        };
        let source = self.record(name)?;
        let mut record = Record { birth: None, ..copy_of(&source) };
        record.halt(Stop::new(Cause::User, format!("it was forked from {name}@{}", tip.commit.step)));
        let keys = requester.keys().or(&self.table().root(name)?.keys);
        self.add(&copy, record, keys)?;
        let time = if own.last().is_some_and(|last| last.id == tip.id) { Timestamp::now() } else { tip.commit.time };
        self.copy_children((name, &log), (&copy, &[]), time).map(|()| copy)
    }

    /// Gives `parent` forks of the children that `source` had at `time`. They stay on disk until they are woken.
    fn copy_children(
        &self,
        (source, log): (&str, &[Step]),
        (parent, hidden): (&str, &[OsText]),
        time: Timestamp,
    ) -> Result<()> {
        let offspring = self.table().offspring(source);
        for child in offspring {
            let original = self.record(&child)?;
            let Some(birth) = original.birth.clone().filter(|birth| log.iter().any(|step| step.id == birth.step))
            else {
                continue;
            };
            let mut log = self.log(&child)?;
            log.retain(|step| step.commit.time <= time);
            let (tip, conversation) = (&log[log.len() - 1], Conversation::of(&log, Some(original.depth)));
            let (copy, _) = self.first_free(child_names(parent, &birth.name), |copy| {
                let mut fork = api::Fork::new(format!("{child}@{}", tip.commit.step), copy);
                (fork.paused, fork.files_only, fork.permissions.hidden) = (true, !tip.complete, hidden.to_vec());
                self.client.call(&fork)
            })?;
            let has_work = conversation.entries.is_empty() || !conversation.is_at_rest();
            let reported = conversation.last_action().map(|(step, _)| step).filter(|_| !has_work);
            let birth = Some(Birth { parent: parent.to_owned(), is_disowned: false, reported, ..birth });
            self.add(&copy, Record { birth, has_work, ..copy_of(&original) }, Default::default())?;
            self.copy_children((&child, &log), (&copy, hidden), time)?;
        }
        Ok(())
    }
}

/// The names to try for a child's session. A child of an abandoned step may have the first.
pub fn child_names(parent: &str, name: &str) -> impl Iterator<Item = String> {
    let first = format!("{parent}.{name}");
    [first.clone()].into_iter().chain((2..).map(move |number| format!("{first}-{number}")))
}

fn copy_of(source: &Record) -> Record {
    let Record { setup, title, tree, depth, may_edit_harness, .. } = source.clone();
    Record { title, tree, may_edit_harness, ..Record::new(setup, depth) }
}
