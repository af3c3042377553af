//! Starts a branch with a commit of its own: on a folder, or with a new agent on a step.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use coppice_sandbox::{Layout, Policy};
use coppice_trace::model::Order;
use coppice_trace::{Branch, Commit, Event, Handler, Id, Meta, Node, Objects, OsText, Writer, directory, disk};

use super::import::{Import, Imported};
use super::permissions::Beginning;
use super::present::Source;
use super::saves::moved_to;
use crate::Error;
use crate::api::{Create, Step};
use crate::git::{self, Hider, Stored};
use crate::live::{Live, Origin};
use crate::runtime::{Caller, Runtime, Turn};

/// Stores the record of an agent that is to start, and gives the event for that.
type StoreAgent<'a> = &'a mut dyn FnMut(&mut Writer) -> Result<(Id, Event)>;

pub struct NewAgent<'a> {
    pub store: StoreAgent<'a>,
    pub orders: Vec<Order>,
}

impl Runtime {
    pub fn create(&self, request: Create, caller: &dyn Caller) -> Result<Step> {
        self.create_with(request, None, caller)
    }

    pub(super) fn create_with(&self, request: Create, agent: Option<NewAgent>, caller: &dyn Caller) -> Result<Step> {
        let (turn, name) = (self.turn_of_new(&request.name)?, request.name.clone());
        let left_out = request.left_out.clone();
        let beginning = self.beginning(request, caller)?;
        let mut writer = self.store.writer();
        let Imported { tree: mut files, files: count, bytes, work_trees, .. } =
            self.first_files(&mut writer, &beginning, &left_out, caller)?;
        let policy = beginning.policy;
        if !work_trees.is_empty() {
            writer.commit_lazily(|_| Ok(())).context("cannot store the project")?;
            files = self.fitted_for_git(files, &work_trees, &policy, caller)?;
            writer = self.store.writer();
        }
        let (project, image) = (policy.project.clone(), policy.image.as_ref().map(|image| image.source.clone()));
        let created = Event::Created { project, files: count, bytes, image };
        let (store, orders) = agent.map(|agent| (agent.store, agent.orders)).unzip();
        let (agent, started) = store.map(|store| store(&mut writer)).transpose()?.unzip();
        let mut commit = Commit::new(name, writer.save(&policy)?, files);
        (commit.agent, commit.events) = (agent, [created].into_iter().chain(started).collect());
        let step = self.found(turn, writer, commit, (&[], orders.unwrap_or_default()), caller)?;
        // A task is mostly tried many times.
        if policy.image.is_some() && agent.is_none() {
            self.warm.note_use(Origin::at(step.id, &step.commit));
        }
        Ok(step)
    }

    fn first_files(
        &self,
        writer: &mut Writer,
        beginning: &Beginning,
        left_out: &[OsText],
        caller: &dyn Caller,
    ) -> Result<Imported> {
        let Beginning { policy, visibility, seeds } = beginning;
        let image = policy.image.as_ref();
        let meta_of: &dyn Fn(&Path) -> Meta =
            if image.is_some() { &|_| Meta { mode: 0o755, ..Meta::default() } } else { &meta_for };
        let mut imported = Imported::nothing(image.map_or_else(directory::empty, |image| image.files));
        if image.is_none_or(|image| image.has_folder) {
            let is_left_out = &|path: &Path, _| Ok(left_out.iter().any(|left_out| left_out.path() == path));
            let import = Import { policy, visibility, is_left_out, earlier: None, caller };
            imported = import.add_to(writer, imported.tree, (policy.project.path(), true), meta_of)?;
        }
        let mut tree = seeds.add_to(writer, imported.tree, meta_of)?;
        let layout = Layout::plan(policy, self.home.path())?;
        for path in layout.mount_points().chain([policy.workdir()]).filter(|path| path.parent().is_some()) {
            let nodes = directory::trail(writer, tree, path)?;
            if nodes.iter().any(|node| node.entries().is_none()) && path == policy.workdir() {
                bail!(Error::invalid(format!("the working directory {} is not a folder", path.display())));
            }
            if nodes.len() < directory::names(path).count() {
                tree = directory::graft(
                    writer,
                    tree,
                    path,
                    Node::empty_folder(meta_of(path).owned_by(policy.user())),
                    meta_of,
                )?;
            }
        }
        Ok(Imported { tree, ..imported })
    }

    /// The tree with what git needs to work in a branch as it does on the host.
    fn fitted_for_git(&self, tree: Id, work_trees: &[PathBuf], policy: &Policy, caller: &dyn Caller) -> Result<Id> {
        let image = || {
            Ok(policy
                .image
                .as_ref()
                .map(|it| self.stack_on(it.files, &|| Ok(None), caller))
                .transpose()?
                .map(|it| it.tree()))
        };
        let (layers, mut files) = (self.stack_on(tree, &image, caller)?, Stored { store: &self.store, tree });
        for top in work_trees {
            files = files.with_writes(git::with_stats_of(&layers, &files, top, policy)?)?;
            files = files.with_writes(git::without_signing(&files, top, policy.home.as_ref().map(OsText::path))?)?;
        }
        files = Hider { policy, layers: Some(&layers), scratch: &self.home.scratch() }.hide(files)?;
        self.stack_on(files.tree, &|| Ok(Some(tree)), caller).map(|layers| layers.tree())
    }

    /// The step's processes come along, unless an agent is among them.
    pub(super) fn create_on(&self, rev: &str, request: Create, agent: NewAgent, caller: &dyn Caller) -> Result<Step> {
        let Source { id: from, commit: parent, is_files_only } = self.source_to_take(rev, caller)?;
        let turn = self.turn_of_new(&request.name)?;
        let files_only = is_files_only || parent.agent.is_some() || !parent.is_complete();
        parent
            .gaps
            .first()
            .inspect(|gap| caller.warn(format!("{} has none of the processes of {rev}: {gap}", request.name)));
        // A save is no step, so the new one follows that one's step.
        let before = moved_to(&Branch::new(String::new(), from, parent.policy, 0), from, &parent, false);
        let interim = Event::interim_in(&before.pending).map(|id| Event::Interim { id });
        let parent = if files_only { parent.without_processes() } else { parent };
        let policy = self.fork_policy(rev, (from, &parent), request.permissions, caller)?;
        self.check_nothing_hidden_is_held(&parent, policy).with_context(|| format!("cannot start from {rev}"))?;

        let (narrower, mut files) =
            (self.store.load::<Policy>(policy)?, Stored { store: &self.store, tree: parent.files });
        if narrower.hides_more_than(&self.store.load(parent.policy)?) {
            files = Hider { policy: &narrower, layers: None, scratch: &self.home.scratch() }.hide(files)?;
        }

        let mut writer = self.store.writer();
        let ((agent, started), orders) = ((agent.store)(&mut writer)?, agent.orders);
        let narrowed = (policy != parent.policy).then_some(Event::Narrowed { policy });
        let events = interim
            .into_iter()
            .chain([Event::Forked { from, files_only, reseed: false }])
            .chain(narrowed)
            .chain([started])
            .collect();
        let handlers = self.handlers_at(rev, &parent)?;
        let mut commit = parent.followed_by(before.tip, request.name, policy, events);
        (commit.agent, commit.files) = (Some(agent), files.tree);
        self.found(turn, writer, commit, (&handlers, orders), caller)
    }

    fn found(
        &self,
        mut turn: Turn,
        mut writer: Writer,
        commit: Commit,
        (handlers, orders): (&[Handler], Vec<Order>),
        caller: &dyn Caller,
    ) -> Result<Step> {
        let id = writer.save(&commit)?;
        // The branch makes it durable.
        writer.commit_lazily(|refs| refs.add_commit(id, &commit)).context("cannot store the project")?;
        // There is no branch until it is known to start, confined.
        let live = Live::start(self, Origin::at(id, &commit), caller)
            .with_context(|| format!("cannot start {}", commit.branch))?;
        let branch = Branch { orders, ..Branch::new(commit.branch.clone(), id, commit.policy, self.journal.end()) };
        self.store.update_refs(|refs| refs.add_branch(&branch, handlers))?;
        self.announce_commit(&branch, Some(id), &commit);
        self.install(&mut turn, &branch, live, caller)?;
        Ok(Step::new(id, commit))
    }
}

/// A folder on the way to a mount looks like the host's, and a scratch folder as such folders do.
fn meta_for(path: &Path) -> Meta {
    let host =
        rustix::fs::stat(path).map_or_else(|_| Meta { mode: 0o755, ..Meta::default() }, |stat| disk::basic_meta(&stat));
    if ["/tmp", "/dev/shm"].iter().any(|scratch| path == Path::new(scratch)) {
        Meta { mode: 0o1777, ..host }
    } else {
        host
    }
}
