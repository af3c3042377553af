//! Starts a branch with a commit of its own: on a folder, or with a new agent on a step.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use coppice_images::Unpacked;
use coppice_machine::{Caller, StartPoint};
use coppice_policy::{Policy, VolumeMount};
use coppice_runtime::Error;
use coppice_runtime::api::{Create, Step};
use coppice_sandbox::Layout;
use coppice_trace::model::Order;
use coppice_trace::{
    BranchRef, Commit, Content, Event, Id, Kind, Meta, Node, Objects, OsText, Store, Writer, directory, disk,
};

use crate::branch::{BranchGuard, Source, moved_to};
use crate::daemon::Daemon;
use crate::git;
use crate::git::{Hider, Stored};
use crate::history::policies::{check_nothing_hidden_is_held, fork_policy, handlers_at, start_events};
use crate::import::{Earlier, Import, Imported, LastImport};
use crate::operations::build;
use crate::operations::compose::compose;
use crate::operations::images::{Wanted, unpack};
use crate::permissions::{
    AgentRequest, FirstPolicy, Prepared, beginning, empty_project_at, hidden_of_the_host, hosts_in, prepare, project_at,
};

/// Stores the record of an agent that is to start, and gives the event for that.
type StoreAgent<'a> = &'a mut dyn FnMut(&mut Writer, Option<Prepared>) -> Result<(Id, Event)>;

pub struct NewAgent<'a> {
    pub request: AgentRequest,
    pub store: StoreAgent<'a>,
    pub orders: Vec<Order>,
}

pub fn create(daemon: &Daemon, request: Create, caller: &dyn Caller) -> Result<Step> {
    create_with(daemon, request, None, caller)
}

pub fn create_with(daemon: &Daemon, request: Create, agent: Option<NewAgent>, caller: &dyn Caller) -> Result<Step> {
    let (guard, names) = (daemon.branches.lock_new(&request.name)?, (request.name.clone(), request.left_out.clone()));
    let beginning = first_policy(daemon, request, agent.as_ref().map(|agent| agent.request.clone()), caller)?;
    let is_task = beginning.policy.image.is_some() && agent.is_none();
    let step = first_step(daemon, guard, names, beginning, agent, caller)?;
    // A task is mostly tried many times.
    if is_task {
        daemon.engine.pool.note_use(StartPoint::at(step.id, &step.commit));
    }
    Ok(step)
}

/// Starts a branch on an image that is still being built.
pub(super) fn create_for_build(
    daemon: &Daemon,
    request: Create,
    image: (String, Unpacked),
    caller: &dyn Caller,
) -> Result<Step> {
    let (guard, name, agent) =
        (daemon.branches.lock_new(&request.name)?, request.name.clone(), AgentRequest::for_later(&request));
    let beginning =
        beginning(&daemon.store, &daemon.home, (request, agent), None, Some((image.0, image.1.into())), caller)?;
    first_step(daemon, guard, (name, Vec::new()), beginning, None, caller)
}

fn first_step(
    daemon: &Daemon,
    mut guard: BranchGuard,
    (name, left_out): (String, Vec<OsText>),
    beginning: FirstPolicy,
    agent: Option<NewAgent>,
    caller: &dyn Caller,
) -> Result<Step> {
    daemon.engine.check_image_fits(&beginning.policy, caller)?;
    let mut writer = daemon.store.writer();
    let folder = beginning.policy.project.path().to_owned();
    let last = LastImport::of(&daemon.store, &folder).filter(|_| !is_in_memory(&folder));
    let earlier = last.as_ref().map(|(last, tree)| Earlier { tree: *tree, stamps: &last.stamps });
    let Imported { tree: mut files, files: count, bytes, work_trees, stamps, parts_links, .. } =
        first_files(&daemon.store, &mut writer, &beginning, (&left_out, earlier), caller)?;
    let FirstPolicy { policy, prepared, .. } = beginning;
    if let Some(prepared) = prepared.as_ref().filter(|_| agent.is_some()) {
        files = prepared.add_to(&mut writer, files, &policy, caller)?;
    }
    let below = last.map(|(_, tree)| tree).filter(|tree| {
        count > 0
            && !parts_links
            && daemon.engine.layers.contains(*tree)
            && loses_nothing_outside(&writer, &policy, Path::new("/"), [*tree, files]).unwrap_or(false)
    });
    if below.is_some() || !work_trees.is_empty() {
        writer.commit_lazily(|_| Ok(())).context("cannot store the project")?;
        files = laid_out(daemon, (files, below), &work_trees, &policy, caller)?;
        writer = daemon.store.writer();
    }
    let (project, image) = (policy.project.clone(), policy.image.as_ref().map(|image| image.source.clone()));
    let created = Event::Created { project, files: count, bytes, image };
    let (store, orders) = agent.map(|agent| (agent.store, agent.orders)).unzip();
    let (agent, started) = store.map(|store| store(&mut writer, prepared)).transpose()?.unzip();
    let mut commit = Commit::new(name, writer.save(&policy)?, files);
    (commit.agent, commit.events) = (agent, [created].into_iter().chain(started).collect());
    let step = Step::new(guard.create(writer, &commit, &[], orders.unwrap_or_default(), caller)?, commit);
    if count > 0 {
        LastImport { commit: step.id, stamps }.keep(&daemon.store, &folder);
    }

    Ok(step)
}

/// The policy that a new history would have. Its image is unpacked if need be.
pub(super) fn first_policy(
    daemon: &Daemon,
    request: Create,
    agent: Option<AgentRequest>,
    caller: &dyn Caller,
) -> Result<FirstPolicy> {
    let agent = agent.unwrap_or_else(|| AgentRequest::for_later(&request));
    let is_bare = request.image.is_some() && request.dir.is_empty();
    let project =
        || if request.is_empty { empty_project_at(&request.dir) } else { project_at(&daemon.home, &request.dir) };
    let start = (!is_bare).then(project).transpose()?;
    let image = request.image.as_ref().map(|image| {
        let hosts = image.build_hosts.clone().map_or_else(|| hosts_in(request.permissions.clone()), Ok)?;
        let hidden = hidden_of_the_host(&request, start.as_deref())?;
        let build = build::Options { hosts: &hosts, hidden: &hidden, ..Default::default() };
        let wanted = Wanted { home: request.home.as_ref(), afresh: false, build };
        match &image.compose {
            Some(asked) => compose(daemon, (image, asked), (start.as_deref(), &request), &wanted, caller),
            None => unpack(daemon, image, &wanted, caller).map(|(name, image)| (name, image.into())),
        }
    });
    beginning(&daemon.store, &daemon.home, (request, agent), start, image.transpose()?, caller)
}

fn first_files(
    store: &Store,
    writer: &mut Writer,
    beginning: &FirstPolicy,
    (left_out, earlier): (&[OsText], Option<Earlier>),
    caller: &dyn Caller,
) -> Result<Imported> {
    let FirstPolicy { policy, visibility, seeds, .. } = beginning;
    let image = policy.image.as_ref();
    let meta_of: &dyn Fn(&Path) -> Meta =
        if image.is_some() { &|_| Meta { mode: 0o755, ..Meta::default() } } else { &meta_for };
    let mut imported = Imported::nothing(image.map_or_else(directory::empty, |image| image.files));
    if image.is_none_or(|image| image.has_folder) && !beginning.is_empty {
        let is_left_out = &|path: &Path, _| Ok(left_out.iter().any(|left_out| left_out.path() == path));
        let import = Import { policy, visibility, is_left_out, earlier, caller };
        imported = import.add_to(writer, imported.tree, (policy.project.path(), true), meta_of)?;
    }
    let mut tree = seeds.add_to(writer, imported.tree, meta_of)?;
    if image.is_some() {
        tree = with_resolver(writer, tree, meta_of)?;
    }
    let layout = Layout::plan(policy, store.folder())?;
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
    let mounts = image.map_or(&[][..], |image| &image.mounts);
    // As Docker does, this gives a volume that is inside another its mount point there.
    for (index, VolumeMount { target, .. }) in mounts.iter().enumerate() {
        let Some(point) = VolumeMount::source_of(&mounts[..index], target.path()) else { continue };
        if let (None, Some(like)) =
            (directory::find(writer, tree, &point)?, directory::find(writer, tree, target.path())?)
        {
            let kind = Kind::File { content: Content::store(writer, &[])?, link: None };
            let node = if like.entries().is_some() { Node::empty_folder(like.meta) } else { Node { kind, ..like } };
            tree = directory::graft(writer, tree, &point, node, meta_of)?;
        }
    }
    Ok(Imported { tree, ..imported })
}

/// Gives an image the branch's name server. It is a file of step 0, so it is no change, and a task can still replace it.
fn with_resolver(writer: &mut Writer, tree: Id, meta_of: &dyn Fn(&Path) -> Meta) -> Result<Id> {
    let path = directory::follow(writer, tree, "/etc".as_ref())?.0.join("resolv.conf");
    let kind = Kind::File { content: Content::store(writer, coppice_sandbox::resolv_conf().as_bytes())?, link: None };
    Ok(directory::graft(writer, tree, &path, Node { meta: Meta { mode: 0o644, ..Meta::default() }, kind }, meta_of)?)
}

/// Whether a folder is on tmpfs, where a write through a map need change none of a file's times.
fn is_in_memory(folder: &Path) -> bool {
    rustix::fs::statfs(folder).is_ok_and(|filesystem| filesystem.f_type == libc::TMPFS_MAGIC)
}

/// Whether the second listing has every name of the first, outside the project. In a layer over the first, the lack of one
/// would hide the host's file.
fn loses_nothing_outside(objects: &impl Objects, policy: &Policy, folder: &Path, [old, new]: [Id; 2]) -> Result<bool> {
    for (name, old, new) in directory::differences(objects, old, new)? {
        let (path, entries) = (folder.join(&name), |node: &Option<Node>| node.as_ref().and_then(Node::entries));
        let is_kept = match (entries(&old), entries(&new)) {
            (Some(_), Some(_)) if policy.roots().any(|root| root == path) => true,
            (Some(old), Some(new)) => loses_nothing_outside(objects, policy, &path, [old, new])?,
            _ => new.is_some(),
        };
        if !is_kept {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Lays a tree out, over a like one if there is any. Gives it with what git needs to work in a branch as it does on the host.
fn laid_out(
    daemon: &Daemon,
    (tree, like): (Id, Option<Id>),
    work_trees: &[PathBuf],
    policy: &Policy,
    caller: &dyn Caller,
) -> Result<Id> {
    let below = || {
        if like.is_some() {
            return Ok(like);
        }
        Ok(policy
            .image
            .as_ref()
            .map(|it| daemon.engine.stack_of_image(it.files, &|| Ok(None), caller))
            .transpose()?
            .map(|it| it.tree()))
    };
    let (layers, mut files) =
        (daemon.engine.stack_on((tree, policy.ids()), &below, caller)?, Stored { store: &daemon.store, tree });
    if work_trees.is_empty() {
        return Ok(tree);
    }
    for top in work_trees {
        files = files.with_writes(git::with_stats_of(&layers, &files, top, policy)?)?;
        files = files.with_writes(git::without_signing(&files, top, policy.home.as_ref().map(OsText::path))?)?;
    }
    files = Hider { policy, layers: Some(&layers), scratch: &daemon.store.scratch() }.hide(files)?;
    daemon.engine.stack_on((files.tree, policy.ids()), &|| Ok(Some(tree)), caller).map(|layers| layers.tree())
}

/// Starts a branch with a new agent on a revision. The step's processes come along, unless an agent is among them.
pub fn create_on(daemon: &Daemon, rev: &str, request: Create, agent: NewAgent, caller: &dyn Caller) -> Result<Step> {
    let Source { id: from, commit: parent, is_files_only } = daemon.branches.source_to_take(rev, caller)?;
    let mut guard = daemon.branches.lock_new(&request.name)?;
    let files_only = is_files_only || parent.agent.is_some() || !parent.is_complete();
    parent
        .gaps
        .first()
        .inspect(|gap| caller.warn(format!("{} has none of the processes of {rev}: {gap}", request.name)));
    // A save is no step, so the new one follows that one's step.
    let before = moved_to(&BranchRef::new(String::new(), from, parent.policy, 0), from, &parent, false);
    let interim = Event::interim_in(&before.pending).map(|id| Event::Interim { id });
    let parent = if files_only { parent.without_processes() } else { parent };
    let policy = fork_policy(&daemon.store, rev, (from, &parent), request.permissions, caller)?;
    check_nothing_hidden_is_held(&daemon.store, &parent, policy).with_context(|| format!("cannot start from {rev}"))?;

    let (narrower, mut files) =
        (daemon.store.load::<Policy>(policy)?, Stored { store: &daemon.store, tree: parent.files });
    if narrower.hides_more_than(&daemon.store.load(parent.policy)?) {
        files = Hider { policy: &narrower, layers: None, scratch: &daemon.store.scratch() }.hide(files)?;
    }

    let prepared = prepare(&daemon.store, &narrower, Some(files.tree), agent.request, caller)?;
    let point = StartPoint { policy, ..StartPoint::at(from, &parent) };
    let forked = start_events(&daemon.store, point, Event::Forked { from, files_only, reseed: false })?;
    let mut writer = daemon.store.writer();
    if let Some(prepared) = &prepared {
        files.tree = prepared.add_to(&mut writer, files.tree, &narrower, caller)?;
    }
    let ((agent, started), orders) = ((agent.store)(&mut writer, prepared)?, agent.orders);
    let events = interim.into_iter().chain(forked).chain([started]).collect();
    let handlers = handlers_at(&daemon.store, rev, &parent)?;
    let mut commit = parent.followed_by(before.tip, request.name, policy, events);
    (commit.agent, commit.files) = (Some(agent), files.tree);
    Ok(Step::new(guard.create(writer, &commit, &handlers, orders, caller)?, commit))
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
