//! Keeps the outline up with the store, and tells a page what has changed since it last asked.
//!
//! It does no work unless a page asks, so the daemon can leave while none is open.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use coppice_agents::{ListSessions, Status};
use coppice_runtime::api::{self, Branch, State, Update};
use coppice_runtime::{Client, Event, Id};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::outline::{Node, Outline};
use crate::updates::call;

/// A branch goes to disk, or wakes, without an event.
const LIST_INTERVAL: Duration = Duration::from_secs(3);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Ask {
    /// That of the last news that the page has.
    version: u64,
    with_discarded: bool,
    /// Even if nothing has changed.
    wants_rows: bool,
}

#[derive(Serialize)]
pub struct News<'a> {
    version: u64,
    is_daemon_running: bool,
    /// The page is to forget the nodes that it has.
    is_fresh: bool,
    /// Each with its place.
    nodes: Vec<(usize, &'a Node)>,
    /// For each, the node's place, its lane, and 1 if it is abandoned.
    rows: Option<Vec<[usize; 3]>>,
    branches: Option<&'a [Tip]>,
}

#[derive(PartialEq, Serialize)]
struct Tip {
    name: String,
    id: Id,
    state: State,
    has_agent: bool,
    /// Its agent or session has work left, and is going on with it unless it is halted.
    has_work: bool,
    is_halted: bool,
    is_session: bool,
    paused_because: Option<String>,
}

pub struct Feed {
    outline: Outline,
    /// The step that the user asked for, which is shown whatever became of its branch.
    start: Option<Id>,
    branches: Vec<Branch>,
    tips: Vec<Tip>,
    listed: Instant,
    cursor: u64,
    /// When steps were last removed or thinned, as a watch gave it when all was read.
    rewritten: Timestamp,
    /// It has missed something, as when `gc` removed the events after its cursor, and must read all again.
    is_behind: bool,
    version: u64,
    /// The version since which places have been the same.
    first_version: u64,
    /// For each node, the version in which it last changed.
    versions: Vec<u64>,
}

pub fn cursor_now(client: &Client) -> Result<api::Watched> {
    let mut watch = api::Watch::new();
    watch.no_follow = true;
    Ok(client.call(&watch)?)
}

impl Feed {
    pub fn read(client: &Client, start: Option<Id>) -> Result<Self> {
        Self::read_as(client, start, 1)
    }

    fn read_as(client: &Client, start: Option<Id>, version: u64) -> Result<Self> {
        let api::Watched { cursor, rewritten, .. } = cursor_now(client)?;
        let mut feed = Self {
            outline: Outline::default(),
            start,
            branches: Vec::new(),
            tips: Vec::new(),
            listed: Instant::now(),
            cursor,
            rewritten,
            is_behind: false,
            version,
            first_version: version,
            versions: Vec::new(),
        };
        feed.list_branches(client)?;
        call(client, &api::Graph::new())?.iter().for_each(|step| _ = feed.add(step, version));
        Ok(feed)
    }

    /// The steps from a place on, each with the number of its notes.
    pub fn steps_from(&self, place: usize) -> Vec<(Id, usize)> {
        self.outline.nodes().iter().skip(place).map(|node| (node.id, node.notes)).collect()
    }

    /// Adds a step to the outline, and tells whether that has changed.
    fn add(&mut self, step: &api::Step, version: u64) -> bool {
        let Some(place) = self.outline.add(step) else { return false };
        self.versions.resize(self.outline.nodes().len(), version);
        self.versions[place] = version;
        true
    }

    /// Lists the branches again, and tells whether any has changed.
    fn list_branches(&mut self, client: &Client) -> Result<bool> {
        let sessions =
            HashMap::<_, _>::from_iter(client.call(&ListSessions::new())?.into_iter().map(|it| (it.name.clone(), it)));
        (self.branches, self.listed) = (client.call(&api::ListBranches::new())?, Instant::now());
        let tips = Vec::from_iter(self.branches.iter().map(|branch| {
            let session = sessions.get(&branch.name);
            let (has_work, is_going) = match session {
                Some(session) => {
                    (session.has_work || session.status == Status::Running, session.status == Status::Running)
                }
                None => {
                    (branch.has_agent && !branch.awaits_user, !matches!(branch.state, State::Stored | State::Paused))
                }
            };
            Tip {
                name: branch.name.clone(),
                id: branch.id,
                state: branch.state,
                has_agent: branch.has_agent,
                has_work,
                is_halted: has_work && !is_going,
                is_session: session.is_some(),
                paused_because: branch.paused_because.clone(),
            }
        }));
        Ok(std::mem::replace(&mut self.tips, tips) != self.tips)
    }

    fn catch_up(&mut self, client: &Client) -> Result<()> {
        let (mut watch, mut due) = (api::Watch::new(), HashSet::new());
        (watch.from, watch.no_follow) = (Some(self.cursor), true);
        let watched = client.call_with(&watch, |update| {
            if let Update::Notice { notice } = update {
                due.extend(if let Event::Committed { id, .. } = notice.event { Some(id) } else { notice.note_on });
            }
            Ok(())
        })?;
        ensure!(watched.rewritten == self.rewritten, "steps may have been removed or thinned");
        if std::mem::replace(&mut self.cursor, watched.cursor) == watched.cursor
            && self.listed.elapsed() < LIST_INTERVAL
        {
            return Ok(());
        }
        let (mut has_changed, mut request, version) =
            (self.list_branches(client)?, api::Graph::new(), self.version + 1);
        due.extend(self.tips.iter().map(|tip| tip.id).filter(|id| self.outline.place_of(*id).is_none()));
        // Mostly each parent is known. A pull brings a whole history, so the reach doubles until all are.
        let mut asked = HashSet::new();
        while !due.is_empty() {
            request.revs = due.iter().map(Id::to_string).collect();
            request.depth = Some(request.depth.map_or(1, |depth| depth.saturating_mul(2)));
            asked.extend(due.drain());
            let steps = client.call(&request)?;
            steps.iter().for_each(|step| has_changed |= self.add(step, version));
            let nodes = steps.iter().filter_map(|step| Some(&self.outline.nodes()[self.outline.place_of(step.id)?]));
            let named = nodes.flat_map(|node| node.parents.iter().chain(&node.drafts));
            due.extend(named.filter(|id| self.outline.place_of(**id).is_none() && !asked.contains(*id)));
        }
        self.version += u64::from(has_changed);
        Ok(())
    }

    pub fn news(&mut self, client: &Client, ask: Ask) -> Result<News<'_>> {
        // This one starts no daemon: an open page mustn't undo `daemon stop`.
        let client = &client.relayed(client.home().clone());
        if client.is_daemon_running() && !self.is_behind {
            self.is_behind = self.catch_up(client).is_err();
        }
        let is_daemon_running = client.is_daemon_running();
        if is_daemon_running && self.is_behind {
            *self = Self::read_as(client, self.start, self.version + 1)?;
        }
        let is_fresh = !(self.first_version..=self.version).contains(&ask.version);
        let has_news = ask.wants_rows || ask.version != self.version;
        let is_new = |(place, _): &(usize, _)| is_fresh || self.versions[*place] > ask.version;
        let rows = || self.outline.rows(&self.branches, ask.with_discarded, self.start);
        Ok(News {
            version: self.version,
            is_daemon_running,
            is_fresh,
            nodes: self.outline.nodes().iter().enumerate().filter(is_new).collect(),
            rows: has_news.then(|| rows().iter().map(|row| [row.node, row.lane, row.is_abandoned.into()]).collect()),
            branches: has_news.then_some(&self.tips),
        })
    }
}
