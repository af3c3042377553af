//! A job on several daemons. Its ledger and its tasks stay at home, which is node 0, and steps travel as they are needed.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, bail};
use coppice_runtime::{Client, Error, ErrorKind, Home, Id, OsText, api};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Job;
use super::slots::{Slot, SlotRequest, Slots};
use crate::common::calls::{policy_at, within};

const HOME: usize = 0;
/// Each slot is a thread of this process.
const MAX_SLOTS: usize = 4096;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Cluster {
    /// Every node must reach it, and so must this machine.
    pub remote: api::Remote,
    pub nodes: Vec<Node>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Node {
    /// The same whenever a job goes on.
    pub name: String,
    /// A folder with a socket `daemon.sock` that leads to its daemon.
    pub relay: OsText,
}

/// No node that is left has the step, and it was never sent.
#[derive(Debug, thiserror::Error)]
#[error("the step {} was lost with its node", .0.short())]
pub struct Lost(Id);

/// What a step had where it came from, which a pull drops unless it is told.
#[derive(Clone, Serialize, Deserialize)]
struct Grant {
    permissions: api::Permissions,
    upstream: Option<String>,
}

struct Member {
    name: String,
    client: Client,
    is_lost: AtomicBool,
}

#[derive(Default)]
struct Locations {
    /// By node: whether the job has made the step there or brought it there. The lock is held while it is brought.
    nodes: Mutex<HashMap<usize, Arc<Mutex<bool>>>>,
    /// The nodes that are known to have the step.
    warm: Mutex<Vec<usize>>,
    /// Its name at home, where that carries more than its id.
    alias: Mutex<Option<String>>,
    sending: Mutex<()>,
}

pub struct Nodes {
    members: Vec<Member>,
    remote: Option<api::Remote>,
    pub slots: Slots,
    pub width: usize,
    steps: Mutex<HashMap<Id, Arc<Locations>>>,
}

impl Nodes {
    pub fn new(home: &Client, cluster: Option<&Cluster>, slots: usize) -> Result<Self, Error> {
        let member = |name: &str, client| Member { name: name.to_owned(), client, is_lost: false.into() };
        let (mut members, mut works_at_home) = (vec![member("home", home.clone())], cluster.is_none());
        if let Some(Cluster { nodes, .. }) = cluster {
            within("the number of runs at once, on all nodes together", slots * nodes.len(), 1..=MAX_SLOTS)?;
            let identity =
                |client: &Client| client.call(&api::Status::new()).map(|daemon| (daemon.pid, daemon.started));
            let mut seen = vec![identity(home)?];
            for Node { name, relay } in nodes {
                let client = home.relayed(Home::at(relay)?);
                // One that doesn't answer is found to be lost like any other.
                match identity(&client) {
                    Ok(its) if its == seen[HOME] => works_at_home = true,
                    Ok(its) if seen.contains(&its) => {}
                    its => {
                        seen.extend(its);
                        members.push(member(name, client));
                    }
                }
            }
        }
        let counts = (0..members.len()).map(|node| (node != HOME || works_at_home).then_some(slots));
        let (width, remote) = (counts.clone().flatten().sum(), cluster.map(|cluster| cluster.remote.clone()));
        Ok(Self { slots: Slots::new(counts), members, remote, width, steps: Mutex::default() })
    }

    pub fn count(&self) -> usize {
        self.members.len()
    }

    pub fn clients(&self) -> Vec<Client> {
        self.members.iter().map(|member| member.client.clone()).collect()
    }

    fn of(&self, id: Id) -> Arc<Locations> {
        self.steps.lock().entry(id).or_default().clone()
    }
}

pub fn check_alone(controls: &super::Controls, kind: &str) -> Result<(), Error> {
    controls
        .cluster
        .as_ref()
        .map_or(Ok(()), |_| Err(Error::invalid(format!("{kind} runs on one machine, and takes no cluster"))))
}

impl<'a> Job<'a> {
    pub fn at(&self, node: usize) -> Self {
        Self { client: &self.clients[node], node, ..*self }
    }

    /// A place on a node, for as long as it is held. None once every node is lost.
    pub fn take_slot(&self, wish: SlotRequest) -> Option<(Slot<'a>, Self)> {
        let slot = self.nodes.slots.take(0, wish)?;
        let job = self.at(slot.node);
        Some((slot, job))
    }

    pub fn node_count(&self) -> usize {
        self.nodes.count()
    }

    pub fn is_spread(&self) -> bool {
        self.nodes.count() > 1
    }

    pub fn node_name(&self) -> &'a str {
        &self.nodes.members[self.node].name
    }

    pub(super) fn was_lost(&self) -> bool {
        self.nodes.members[self.node].is_lost.load(Ordering::Relaxed)
    }

    /// Whether this node is lost. It asks the node, so it is for after something has failed there.
    pub fn is_lost(&self) -> bool {
        if self.node != HOME
            && !self.was_lost()
            && self.client.call(&api::Status::new()).is_err()
            && !self.client.is_cancelled()
            && !self.nodes.members[self.node].is_lost.swap(true, Ordering::Relaxed)
        {
            self.warn(format!("the node {} is lost, and its unfinished work is done again", self.node_name()));
            self.nodes.slots.close(self.node);
        }
        self.was_lost()
    }

    pub(super) fn living(&self) -> impl Iterator<Item = Self> {
        (0..self.nodes.count()).map(|node| self.at(node)).filter(|job| !job.was_lost())
    }

    /// The node that was last given this run, unless that has left the cluster.
    pub fn node_of(&self, run: &str) -> Option<Self> {
        let Some(name) = self.ledger.get::<String>(&format!("{run}.node")) else { return Some(self.at(HOME)) };
        self.living().find(|job| job.node_name() == name)
    }

    pub fn note_node_of(&self, run: &str) -> Result<()> {
        let key = format!("{run}.node");
        if self.node == HOME {
            self.ledger.forget(&key);
            return Ok(());
        }
        self.ledger.put(&key, &self.node_name())
    }

    pub fn wish_near(&self, id: Id) -> SlotRequest {
        if self.is_spread() { SlotRequest::Near(self.nodes.of(id).warm.lock().clone()) } else { SlotRequest::Anywhere }
    }

    /// Notes that a step was made on this node. At home, `rev` may name it by a branch.
    pub fn note_step(&self, id: Id, rev: Option<&str>) {
        if self.is_spread() {
            let step = self.nodes.of(id);
            step.nodes.lock().insert(self.node, Arc::new(true.into()));
            step.warm.lock().push(self.node);
            *step.alias.lock() = rev.map(str::to_owned);
        }
    }

    /// For a step that no more work will need: lets go of the copies that other nodes have.
    pub fn release(&self, id: Id) {
        let Some(step) = self.nodes.steps.lock().remove(&id) else { return };
        let nodes = Vec::from_iter(step.nodes.lock().keys().copied());
        for node in nodes.into_iter().map(|node| self.at(node)) {
            node.remove_branches(&self.held(id));
        }
    }

    /// What the name of the branch starts with that keeps a step on a node to which it has travelled.
    fn held(&self, id: Id) -> String {
        self.branch(format!("held-{}.", id.short()))
    }

    /// How this node names a step that it has.
    fn rev_of(&self, id: Id) -> String {
        let alias = (self.node == HOME && self.is_spread()).then(|| self.nodes.of(id).alias.lock().clone());
        alias.flatten().unwrap_or_else(|| id.to_string())
    }

    /// A node that has the step.
    pub fn holder_of(&self, id: Id) -> Result<Self> {
        if !self.is_spread() {
            return Ok(*self);
        }
        let warm = self.nodes.of(id).warm.lock().clone();
        for job in warm.into_iter().map(|node| self.at(node)).chain(self.living()) {
            match job.tip(&id.to_string()) {
                Ok(_) => return Ok(job),
                Err(error) if error.downcast_ref().is_some_and(|error: &Error| error.kind == ErrorKind::NotFound) => {}
                Err(_) if job.is_lost() => {}
                Err(error) => return Err(error),
            }
        }
        bail!(Lost(id))
    }

    fn remote(&self) -> Result<api::Remote> {
        self.nodes.remote.clone().context("there is no remote store")
    }

    fn sent_key(&self, id: Id) -> Result<String> {
        Ok(format!("sent-{}", Id::of(format!("{} {id}", self.remote()?.url).as_bytes())))
    }

    fn push(&self, id: Id) -> Result<Grant> {
        let rev = self.rev_of(id);
        let (shown, mut permissions) = (self.client.call(&policy_at(&rev))?, api::Permissions::default());
        // The job puts its own on each node.
        if let Some(handler) = shown.handlers.iter().find(|handler| **handler != self.ledger.name) {
            bail!(Error::invalid(format!("{rev} has the handler {handler}, which can't follow it to other nodes")));
        }
        let policy = shown.policy;
        // Named again, since a node shows unasked only what its own `PATH` leads to.
        let paths = policy.view.iter().flat_map(|view| &view.shown).cloned();
        (permissions.read_only, permissions.writable) = paths
            .filter(|path| !path.path().starts_with(&policy.project) && !policy.hides(path.path()))
            .partition(|path| policy.protects(path.path()));
        permissions.writable.extend(policy.volumes);
        permissions.hosts = Some(policy.hosts);
        (permissions.gates, permissions.reviews) = (policy.gates, policy.reviews);
        // Its warning of secrets was given once, for the whole job.
        self.client.call(&api::Push::new(rev, self.remote()?))?;
        Ok(Grant { permissions, upstream: shown.upstream })
    }

    fn pull(&self, id: Id, name: &str, Grant { permissions, upstream }: Grant) -> Result<()> {
        let mut pull = api::Pull::new(self.remote()?, id.to_string());
        (pull.name, pull.permissions, pull.upstream) = (Some(name.to_owned()), permissions, upstream);
        Ok(self.anew(name, || self.client.call(&pull)).map(drop)?)
    }

    /// Sees to it that this node has the step.
    pub fn bring(&self, id: Id) -> Result<()> {
        if !self.is_spread() {
            return Ok(());
        }
        let (step, key) = (self.nodes.of(id), self.sent_key(id)?);
        let slot = step.nodes.lock().entry(self.node).or_default().clone();
        let mut is_here = slot.lock();
        if *is_here {
            return Ok(());
        }
        let sending = step.sending.lock();
        let grant = loop {
            if let Some(grant) = self.ledger.get(&key) {
                break Some(grant);
            }
            let holder = self.holder_of(id)?;
            match (holder.node != self.node).then(|| holder.push(id)).transpose() {
                Err(_) if holder.is_lost() => {}
                Ok(Some(grant)) => self.ledger.put(&key, &grant)?,
                here => break here?,
            }
        };
        drop(sending);
        if let Some(grant) = grant {
            // Someone may have emptied the remote store since, so the next try sends it again.
            let name = self.held(id) + "copy";
            let pulled = self.pull(id, &name, grant);
            if pulled.is_err() && !self.is_lost() {
                self.ledger.forget(&key);
            }
            pulled.map_err(|error| anyhow::anyhow!("{error:#}"))?;
        }
        *is_here = true;
        step.warm.lock().push(self.node);
        Ok(())
    }

    /// Gives the user's own store a finished run, as a branch of the same name.
    pub fn send_home(&self, name: &str, id: Id) -> Result<()> {
        if self.node != HOME {
            let grant = self.push(id)?;
            self.ledger.put(&self.sent_key(id)?, &grant)?;
            self.at(HOME).pull(id, name, grant)?;
            self.at(HOME).note_step(id, None);
        }
        Ok(())
    }

    pub fn has_lost(&self, id: Id) -> bool {
        let was_sent = || self.sent_key(id).is_ok_and(|key| self.ledger.get::<Grant>(&key).is_some());
        self.holder_of(id).is_err_and(|error| error.is::<Lost>()) && !was_sent()
    }

    /// Discards the job's branches on other nodes, and its copies of steps. Only the results at home are wanted.
    pub(super) fn leave_nodes(&self) {
        let held = self.branch("held-");
        self.each(&Vec::from_iter(self.living().filter(|_| self.is_spread())), |job| {
            let all = job.client.call(&api::ListBranches::new()).into_iter().flatten().map(|branch| branch.name);
            let ours =
                all.filter(|name| name.starts_with(&held) || job.node != HOME && name.starts_with(&self.branch("")));
            ours.for_each(|name| job.call_regardless(&api::Discard::new(name)));
        });
    }
}
