//! A team as its log has it. A record and the messages that follow from it are one change, so none is lost or doubled.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};

use coppice_runtime::{Id, OnConflict, OsText};
use serde::{Deserialize, Serialize};

use super::board::{Board, BoardEntry, EntryType};
use super::log::{Purpose, Record};
use crate::common::cost::Cost;
use crate::common::excerpts::brief;
use crate::jobs::check::Score;

pub fn name_of(worker: usize) -> String {
    format!("w{}", worker + 1)
}

pub fn worker_named(name: &str) -> Option<usize> {
    name.strip_prefix('w')?.parse::<usize>().ok()?.checked_sub(1).filter(|worker| name_of(*worker) == name)
}

/// Indents a text's later lines, so that none of them can pass for another message.
pub fn indented(text: &str) -> String {
    text.trim().replace('\r', "").replace('\n', "\n    ")
}

/// How much of each a worker has been sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cursors {
    pub board: usize,
    pub channel: usize,
    pub alerts: usize,
    pub mail: usize,
}

#[derive(Clone, Copy)]
pub struct Delivery {
    pub number: u64,
    pub from: Cursors,
    pub upto: Cursors,
    pub opens_turn: bool,
}

#[derive(Default)]
pub struct Member {
    pub turns: u64,
    /// The turn at which it last started from the team's first step.
    pub born_after: u64,
    pub is_in_turn: bool,
    pub is_done: bool,
    /// Each with whether it wakes the worker.
    pub mail: Vec<(String, bool)>,
    pub cursors: Cursors,
    /// The deliveries of its last turn.
    pub deliveries: Vec<Delivery>,
    delivered: u64,
    pub claims: BTreeSet<usize>,
    pub tickets: VecDeque<(String, Purpose)>,
    pub fetches: VecDeque<(Option<Id>, OnConflict)>,
    /// How many of its proposals are yet to be decided.
    pub undecided: usize,
    /// Its steps that the main line has.
    pub accepted: HashSet<Id>,
    pub spent: Cost,
}

impl Member {
    /// Whether a turn is under way, or something waits for one.
    pub fn is_due(&self) -> bool {
        self.is_in_turn
            || self.turns == self.born_after
            || !self.tickets.is_empty()
            || self.mail[self.cursors.mail..].iter().any(|(_, wakes)| *wakes)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Verdict {
    /// `rev` is the main line with it.
    #[non_exhaustive]
    Merged { rev: Id, files: Vec<String> },
    #[non_exhaustive]
    Returned { reason: String },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Proposal {
    /// From 1.
    pub id: usize,
    pub author: String,
    pub title: String,
    pub evidence: Option<String>,
    /// It is only for peers to look at.
    pub is_draft: bool,
    /// The author's step.
    pub rev: Option<Id>,
    pub comments: Vec<String>,
    pub verdict: Option<Verdict>,
}

impl Proposal {
    /// `merged`, `returned`, `draft` or `queued`.
    pub fn state(&self) -> &'static str {
        match self.verdict {
            Some(Verdict::Merged { .. }) => "merged",
            Some(_) => "returned",
            None if self.is_draft => "draft",
            None => "queued",
        }
    }
}

pub struct State {
    pub goal: String,
    pub project: OsText,
    pub git_head: Option<String>,
    /// The main line's steps, from its start.
    pub line: Vec<Id>,
    pub on_line: HashSet<Id>,
    pub first_score: Score,
    pub score: Score,
    pub members: Vec<Member>,
    pub board: Board,
    pub channel: Vec<String>,
    pub alerts: Vec<String>,
    pub proposals: Vec<Proposal>,
    /// The proposals to merge, and those that are merged.
    pub queue: VecDeque<usize>,
    pub merged: Vec<usize>,
    /// The number of the entry or proposal that each key or ticket made.
    pub known: HashMap<String, usize>,
    pub spent: Cost,
    pub elapsed_ms: u64,
    pub ended: Option<String>,
    /// Those who have got something since this was last emptied.
    pub stirred: Vec<usize>,
}

impl State {
    /// None unless the team has begun.
    pub fn of(records: Vec<Record>) -> Option<Self> {
        let mut records = records.into_iter();
        let Record::Began { goal, workers, project, git_head, start, score, .. } = records.next()? else { return None };
        let (board, channel, alerts, proposals, queue, merged, known, spent, elapsed_ms, ended, stirred) =
            Default::default();
        let mut state = Self {
            goal,
            project,
            git_head,
            line: vec![start],
            on_line: [start].into(),
            first_score: score.clone(),
            score,
            members: (0..workers).map(|_| Member::default()).collect(),
            board,
            channel,
            alerts,
            proposals,
            queue,
            merged,
            known,
            spent,
            elapsed_ms,
            ended,
            stirred,
        };
        records.for_each(|record| state.apply(record));
        state.stirred.clear();
        Some(state)
    }

    pub fn main(&self) -> Id {
        self.line[self.line.len() - 1]
    }

    fn mail(&mut self, worker: usize, text: String, wakes: bool) {
        self.members[worker].mail.push((text, wakes));
        self.stirred.push(worker);
    }

    /// Only a turn finds a call's step, so one from a program that outlasts the worker's turn starts another.
    fn await_step(&mut self, worker: usize, ticket: String, purpose: Purpose) {
        self.members[worker].tickets.push_back((ticket, purpose));
        self.stirred.extend((!self.members[worker].is_in_turn).then_some(worker));
    }

    fn release(&mut self, entry: usize) -> Option<usize> {
        let holder = worker_named(&self.board.get(entry)?.author)?;
        self.board.release(entry);
        self.members[holder].claims.remove(&entry).then_some(holder)
    }

    fn post(&mut self, worker: usize, entry: BoardEntry) {
        if entry.until.is_some() {
            let is_same = |id: &usize| {
                self.board.get(*id).is_some_and(|old| (&old.text, &old.files) == (&entry.text, &entry.files))
            };
            let renewed = self.members[worker].claims.iter().copied().find(is_same);
            let rivals = self.board.overlaps(&entry).into_iter().filter(|_| renewed.is_none());
            for (holder, id) in
                Vec::from_iter(rivals.filter_map(|rival| Some((worker_named(&rival.author)?, rival.id))))
            {
                self.mail(holder, format!("[team] Your claim e{id} is overlapped by {entry}"), true);
            }
            renewed.into_iter().for_each(|old| _ = self.release(old));
            self.members[worker].claims.insert(entry.id);
            self.members[worker].is_done = false;
        }
        self.board.add(entry);
    }

    fn decide(&mut self, id: usize, verdict: Verdict) {
        let Proposal { author, title, evidence, rev: own, is_draft, .. } = self.proposals[id - 1].clone();
        let worker = worker_named(&author).expect("only workers propose");
        self.queue.pop_front_if(|first| *first == id);
        self.members[worker].undecided -= usize::from(!is_draft);
        let words = match &verdict {
            Verdict::Returned { reason } => {
                self.members[worker].is_done = false;
                format!("came back: {}", indented(reason))
            }
            Verdict::Merged { rev, files } => {
                self.line.push(*rev);
                self.on_line.insert(*rev);
                self.merged.push(id);
                self.members[worker].accepted.extend(own);
                let is_met = |claim: &&BoardEntry| {
                    claim.files.is_empty()
                        || claim
                            .files
                            .iter()
                            .any(|path| files.iter().any(|file| std::path::Path::new(file).starts_with(path)))
                };
                let claims = self.members[worker].claims.iter().filter_map(|id| self.board.get(*id));
                Vec::from_iter(claims.filter(is_met).map(|claim| claim.id))
                    .into_iter()
                    .for_each(|claim| _ = self.release(claim));
                let shown = evidence.as_deref().map_or("the check".to_owned(), |command| brief(command, 80));
                let text = format!("files={} | idea={title} | evidence={shown}", brief(&files.join(","), 120))
                    .replace(['\n', '\r'], " ");
                let entry = BoardEntry::new(self.board.entries.len() + 1, author, EntryType::PatchSummary, text);
                self.board.add(BoardEntry { evidence, rev: Some(*rev), ..entry });
                "is merged.".to_owned()
            }
        };
        self.proposals[id - 1].verdict = Some(verdict);
        self.mail(worker, format!("[team] Your proposal p{id} {words}"), !self.members[worker].is_done);
    }

    fn bind(&mut self, worker: usize, rev: Option<Id>) {
        match (self.members[worker].tickets.pop_front().map(|(_, purpose)| purpose), rev) {
            (Some(Purpose::Evidence(id)), Some(_)) => self.board.entries[id - 1].rev = rev,
            (Some(Purpose::Proposal(id)), None) => {
                self.decide(id, Verdict::Returned { reason: "the step that made it was undone or lost".to_owned() });
            }
            (Some(Purpose::Proposal(id)), _) => {
                self.proposals[id - 1].rev = rev;
                self.queue.extend((!self.proposals[id - 1].is_draft).then_some(id));
            }
            (Some(Purpose::Fetch { peer, on_conflict }), Some(_)) => {
                self.members[worker].fetches.push_back((peer, on_conflict))
            }
            _ => {}
        }
    }

    pub fn apply(&mut self, record: Record) {
        match record {
            Record::Began { .. } => {}
            Record::Posted { key, ticket, worker, entry } => {
                self.known.insert(key, entry.id);
                if entry.evidence.is_some() {
                    self.await_step(worker, ticket, Purpose::Evidence(entry.id));
                }
                self.post(worker, entry);
            }
            Record::Released { entry, has_expired } => {
                if let Some(holder) = self.release(entry).filter(|_| has_expired) {
                    self.mail(
                        holder,
                        format!("[team] Your claim e{entry} has expired. Claim it again if you are still at it."),
                        false,
                    );
                }
            }
            Record::Sent { key, to, text, wakes } => {
                self.known.extend((!key.is_empty()).then_some((key, 0)));
                match to {
                    Some(worker) => self.mail(worker, text, wakes),
                    None => self.channel.push(text),
                }
            }
            Record::Alerted { text } => self.alerts.push(text),
            Record::Proposed { ticket, worker, title, evidence, is_draft } => {
                let (id, author) = (self.proposals.len() + 1, name_of(worker));
                self.proposals.push(Proposal {
                    id,
                    author,
                    title,
                    evidence,
                    is_draft,
                    rev: None,
                    comments: Vec::new(),
                    verdict: None,
                });
                self.known.insert(ticket.clone(), id);
                self.await_step(worker, ticket, Purpose::Proposal(id));
                self.members[worker].undecided += usize::from(!is_draft);
            }
            Record::Commented { key, proposal, worker, text } => {
                self.known.insert(key, 0);
                let (commented, text) = (&mut self.proposals[proposal - 1], indented(&text));
                commented.comments.push(format!("{}: {text}", name_of(worker)));
                if let Some(author) = worker_named(&commented.author).filter(|author| *author != worker) {
                    self.mail(author, format!("[{} on p{proposal}] {text}", name_of(worker)), true);
                }
            }
            Record::Asked { ticket, worker, purpose } => {
                self.known.insert(ticket.clone(), 0);
                self.await_step(worker, ticket, purpose);
            }
            Record::Bound { worker, rev } => self.bind(worker, rev),
            Record::Fetched { worker, words } => {
                self.members[worker].fetches.pop_front();
                self.mail(worker, format!("[team] {}", indented(&words)), true);
            }
            Record::Decided { proposal, verdict, score } => {
                score.into_iter().for_each(|score| self.score = score);
                self.decide(proposal, verdict);
            }
            Record::Told { worker, upto, opens_turn, forgets_board } => {
                let member = &mut self.members[worker];
                if opens_turn {
                    (member.turns, member.is_in_turn, member.deliveries) = (member.turns + 1, true, Vec::new());
                }
                let from = Cursors { board: if forgets_board { 0 } else { member.cursors.board }, ..member.cursors };
                (member.delivered, member.cursors) = (member.delivered + 1, upto);
                member.deliveries.push(Delivery { number: member.delivered, from, upto, opens_turn });
            }
            Record::Rested { worker, unheard } => {
                let member = &mut self.members[worker];
                member.is_in_turn = false;
                let first = member.deliveries.iter().find(|delivery| Some(delivery.number) == unheard);
                member.cursors = first.map_or(member.cursors, |delivery| delivery.from);
            }
            Record::Reborn { worker } => {
                while !self.members[worker].tickets.is_empty() {
                    self.bind(worker, None);
                }
                let member = &mut self.members[worker];
                let lost_turn = member.deliveries.first().filter(|_| member.is_in_turn);
                member.cursors = Cursors { board: 0, ..lost_turn.map_or(member.cursors, |opening| opening.from) };
                (member.born_after, member.is_in_turn, member.is_done) = (member.turns, false, false);
                member.fetches.clear();
                self.mail(worker, "[team] Your machine was lost, and with it what you hadn't merged.".to_owned(), true);
            }
            Record::Done { worker } => {
                self.members[worker].is_done = true;
                self.members[worker].claims.clone().into_iter().for_each(|claim| _ = self.release(claim));
            }
            Record::Spent { worker, cost } => {
                for spent in [&mut self.members[worker].spent, &mut self.spent] {
                    *spent = [*spent, cost].into_iter().sum();
                }
            }
            Record::Clock { elapsed_ms } => self.elapsed_ms = elapsed_ms,
            Record::Ended { reason } => self.ended = Some(reason),
        }
    }
}
