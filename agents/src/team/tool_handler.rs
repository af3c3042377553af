//! Does what a worker asks of the team's tools, in its own name and no other.

use std::path::{Component, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use coppice_runtime::{Id, OnConflict, api};
use jiff::Timestamp;

use super::board::{BoardEntry, EntryType, Query};
use super::listener::step_with_call;
use super::log::{Purpose, Record};
use super::state::{Proposal, State, Verdict, indented, name_of, worker_named};
use super::tools::{Tool, help};
use super::{TeamContext, patiently};
use crate::common::calls::output_of;
use crate::common::excerpts::brief;
use crate::jobs::job::Job;

const MAX_LINE_CHARS: usize = 300;
const MAX_TEXT_BYTES: usize = 16 << 10;
const MAX_CALLS_A_MINUTE: usize = 600;
const MAX_CLAIMS: usize = 16;
const MAX_UNDECIDED: usize = 4;
const MAX_LISTED: usize = 100;
const MAX_SHOWN_BYTES: usize = 64 << 10;

pub struct Caller<'a> {
    /// The job, on the worker's node.
    pub job: &'a Job<'a>,
    pub worker: usize,
    pub branch: &'a str,
    /// False for a sub-agent of the worker's.
    pub is_own: bool,
    pub ticket: &'a str,
}

fn one_line(text: &str) -> Result<String> {
    let line = Vec::from_iter(text.split_whitespace()).join(" ");
    ensure!(!line.is_empty(), "the text is empty");
    ensure!(
        line.chars().count() <= MAX_LINE_CHARS,
        "that has more than {MAX_LINE_CHARS} characters; a post's --detail has room for more"
    );
    Ok(line)
}

fn bounded(text: String) -> Result<String> {
    ensure!(
        !text.trim().is_empty() && text.len() <= MAX_TEXT_BYTES,
        "a text has from 1 byte to {} KiB",
        MAX_TEXT_BYTES >> 10
    );
    Ok(text)
}

fn numbered<'a, T>(all: &'a [T], (letter, what): (char, &str), name: &str) -> Result<&'a T> {
    let number = name.strip_prefix(letter).unwrap_or(name).parse::<usize>().ok();
    number
        .and_then(|number| all.get(number.checked_sub(1)?))
        .with_context(|| format!("there is no {what} {name:?}; they are named like {letter}7"))
}

fn entry<'a>(state: &'a State, name: &str) -> Result<&'a BoardEntry> {
    numbered(&state.board.entries, ('e', "entry"), name)
}

fn proposal<'a>(state: &'a State, name: &str) -> Result<&'a Proposal> {
    numbered(&state.proposals, ('p', "proposal"), name)
}

/// The step and the evidence of `main`, a proposal or an entry.
fn target(state: &State, name: &str) -> Result<(Id, Option<String>)> {
    let (rev, evidence) = match name {
        "main" => (Some(state.main()), None),
        _ if name.starts_with('p') => proposal(state, name).map(|found| (found.rev, found.evidence.clone()))?,
        _ if name.starts_with('e') => entry(state, name).map(|found| (found.rev, found.evidence.clone()))?,
        _ => bail!("{name:?} is neither main, a proposal such as p7, nor an entry such as e12"),
    };
    Ok((rev.with_context(|| format!("{name} names no revision, or its step hasn't ended"))?, evidence))
}

fn listed<T: ToString>(all: impl ExactSizeIterator<Item = T>, most: usize) -> String {
    let left_out = all.len().saturating_sub(most);
    let lines = (left_out > 0).then(|| format!("({left_out} earlier ones are left out)"));
    Some(Vec::from_iter(lines.into_iter().chain(all.skip(left_out).map(|item| item.to_string()))).join("\n"))
        .filter(|text| !text.is_empty())
        .unwrap_or_else(|| "(none)".to_owned())
}

fn headline(found: &Proposal) -> String {
    format!("p{} {} {} {}", found.id, found.author, found.state(), found.title)
}

fn sides(conflicts: Option<&str>) -> Result<OnConflict> {
    Ok(match conflicts {
        None => OnConflict::Refuse,
        Some("mine") => OnConflict::Keep,
        Some("main" | "theirs") => OnConflict::Take,
        Some(other) => bail!("conflicts is main or mine, and not {other:?}"),
    })
}

impl Caller<'_> {
    /// A key for some words in the worker's present turn. A step that is taken again after a crash gives the same key.
    fn key(&self, state: &State, words: impl serde::Serialize) -> String {
        Id::of(serde_json::json!([self.worker, state.members[self.worker].turns, words]).to_string().as_bytes())
            .to_string()[..32]
            .to_owned()
    }

    fn check_is_own(&self) -> Result<()> {
        ensure!(self.is_own, "only the worker itself can do that, and not its sub-agent");
        Ok(())
    }

    /// The ticket of a call that is about the worker's files, which no sub-agent may make.
    fn own_ticket(&self) -> Result<String> {
        self.check_is_own().map(|()| format!("{}/{}", self.worker, self.ticket))
    }
}

impl TeamContext<'_> {
    pub(super) fn perform(&self, caller: &Caller, tool: Tool) -> Result<String> {
        let (worker, me) = (caller.worker, name_of(caller.worker));
        let mut counters = self.counters[worker].lock();
        counters.recent_calls.retain(|time| time.elapsed() < Duration::from_secs(60));
        ensure!(
            counters.recent_calls.len() < MAX_CALLS_A_MINUTE,
            "a worker may make {MAX_CALLS_A_MINUTE} calls a minute"
        );
        counters.recent_calls.push_back(Instant::now());
        if matches!(tool, Tool::Post { .. } | Tool::Claim { .. } | Tool::Propose { .. } | Tool::Draft { .. }) {
            (counters.silent_steps, counters.fruitless_nudges) = (0, 0);
        }
        drop(counters);
        // A sub-agent may have narrower permissions than the revisions that these would show it.
        if matches!(tool, Tool::Show { proposal: Some(_) } | Tool::Try { .. } | Tool::Cat { .. } | Tool::Done) {
            caller.check_is_own()?;
        }
        match tool {
            Tool::Help => Ok(help()),
            Tool::Status => {
                let state = self.state.lock();
                Ok(format!(
                    "{}\nClaims:\n{}",
                    self.standing(&state, worker),
                    listed(Vec::from_iter(state.board.claims()).iter(), MAX_LISTED)
                ))
            }
            Tool::Board { count } => {
                let count = count.map_or(Ok(MAX_LISTED), |count| count.parse()).context("the count is no number")?;
                Ok(listed(self.state.lock().board.entries.iter(), count.min(super::turn::MAX_ENTRIES_TOLD)))
            }
            Tool::BoardGrep { query } => {
                Ok(listed(self.state.lock().board.search(&Query::parse(&query)?).iter(), MAX_LISTED))
            }
            Tool::Read { entry: name } => {
                let found = entry(&self.state.lock(), &name)?.clone();
                let fields = [
                    ("revision", found.rev.map(|rev| rev.short())),
                    ("evidence", found.evidence.clone()),
                    ("detail", found.detail.clone()),
                ];
                Ok(fields.into_iter().fold(found.to_string(), |text, (field, value)| {
                    text + &value.map(|value| format!("\n{field}: {}", indented(&value))).unwrap_or_default()
                }))
            }
            Tool::Post { r#type, text, detail, evidence } => self.post(caller, &r#type, &text, detail, evidence),
            Tool::Claim { text, files } => self.claim(caller, &text, files.as_deref().unwrap_or_default()),
            Tool::Release { entry: name } => {
                let state = self.state.lock();
                let (held, named) = (
                    state.members[worker].claims.clone(),
                    name.map(|name| entry(&state, &name).map(|found| found.id)).transpose()?,
                );
                drop(state);
                ensure!(named.is_none_or(|id| held.contains(&id)), "that is no claim that you hold");
                let mut due = held.into_iter().filter(|id| named.is_none_or(|named| named == *id));
                due.try_for_each(|entry| self.write(Record::Released { entry, has_expired: false }))
                    .map(|()| "Released.".to_owned())
            }
            Tool::Say { text } => {
                let text = format!("{me}: {}", indented(&bounded(text)?));
                self.send(caller, &["say", &text], |key| Record::Sent {
                    key,
                    to: None,
                    text: text.clone(),
                    wakes: false,
                })
            }
            Tool::Dm { worker: name, text } => {
                let to = worker_named(&name).filter(|other| *other < self.request.workers);
                let to = Some(to.with_context(|| {
                    format!("there is no worker {name:?}; they are w1 to w{}", self.request.workers)
                })?);
                let text = format!("[dm from {me}] {}", indented(&bounded(text)?));
                self.send(caller, &["dm", &name, &text], |key| Record::Sent {
                    key,
                    to,
                    text: text.clone(),
                    wakes: true,
                })
            }
            Tool::Comment { proposal: name, text } => {
                let (id, text) = (proposal(&self.state.lock(), &name)?.id, bounded(text)?);
                self.send(caller, &["comment", &name, &text], |key| Record::Commented {
                    key,
                    proposal: id,
                    worker,
                    text: text.clone(),
                })
            }
            Tool::Propose { title, evidence } => self.propose(caller, &title, evidence, false),
            Tool::Draft { title, evidence } => self.propose(caller, &title, evidence, true),
            Tool::Show { proposal: None } => Ok(listed(self.state.lock().proposals.iter().map(headline), MAX_LISTED)),
            Tool::Show { proposal: Some(name) } => {
                let found = proposal(&self.state.lock(), &name)?.clone();
                let mut lines = vec![headline(&found)];
                lines.extend(
                    found
                        .evidence
                        .iter()
                        .map(|command| format!("evidence: {}", indented(command)))
                        .chain(found.comments.clone()),
                );
                lines.extend(found.verdict.iter().filter_map(|verdict| {
                    if let Verdict::Returned { reason } = verdict { Some(indented(reason)) } else { None }
                }));
                lines
                    .extend(found.rev.map(|rev| patiently(caller.job, || self.patch_of(caller.job, rev))).transpose()?);
                Ok(brief(&lines.join("\n"), MAX_SHOWN_BYTES))
            }
            Tool::Try { target: name, command } => {
                let (rev, evidence) = target(&self.state.lock(), &name)?;
                self.try_out(caller.job, rev, command.or(evidence)).map(|output| brief(&output, MAX_SHOWN_BYTES))
            }
            Tool::Cat { target: name, path } => {
                let rev = target(&self.state.lock(), &name)?.0;
                let (_, bytes) = output_of(caller.job.holder_of(rev)?.client, &api::Cat::new(rev.to_string(), &*path))?;
                ensure!(
                    bytes.len() <= 16 * MAX_SHOWN_BYTES,
                    "{path} is larger than {} KiB; `team try` can run a command on it",
                    16 * MAX_SHOWN_BYTES / 1024
                );
                let text = String::from_utf8(bytes)
                    .ok()
                    .filter(|text| !text.contains('\0'))
                    .with_context(|| format!("{path} isn't text"))?;
                Ok(text.strip_suffix('\n').unwrap_or(&text).to_owned())
            }
            Tool::Sync { conflicts } => self.ask_to_fetch(caller, None, conflicts.as_deref()),
            Tool::Take { target: name, conflicts } => self.ask_to_fetch(caller, Some(&name), conflicts.as_deref()),
            Tool::Done => self.write(Record::Done { worker }).map(|()| "You can end your turn.".to_owned()),
        }
    }

    /// The same words are another message only once the step that last sent them has ended, and is kept.
    fn send(&self, caller: &Caller, words: &[&str], make: impl FnOnce(String) -> Record) -> Result<String> {
        let mut key = caller.key(&self.state.lock(), (caller.branch, words));
        let earlier = self.counters[caller.worker].lock().senders.insert(key.clone(), caller.ticket.to_owned());
        if let Some(earlier) = earlier.filter(|earlier| earlier != caller.ticket)
            && step_with_call(&caller.job.client.call(&api::Log::new(caller.branch))?, &earlier).is_some()
        {
            key = caller.key(&self.state.lock(), (key, caller.ticket));
        }
        self.write_if(|state| {
            Ok(match state.known.contains_key(&key) {
                true => (None, "Sent. You had sent these words already, so they arrive once.".to_owned()),
                false => (Some(make(key)), "Sent.".to_owned()),
            })
        })
    }

    fn post(
        &self,
        caller: &Caller,
        kind: &str,
        text: &str,
        detail: Option<String>,
        mut evidence: Option<String>,
    ) -> Result<String> {
        let (text, known) = (one_line(text)?, serde_json::from_value(kind.to_uppercase().into()).ok());
        let kind =
            known.with_context(|| format!("{kind:?} is none of OBSERVED, FACT, FAIL, CLAIM and PATCH_SUMMARY"))?;
        if kind == EntryType::Claim {
            return self.claim(caller, &text, "");
        }
        if kind == EntryType::PatchSummary {
            let fields =
                text.strip_prefix("files=").and_then(|rest| rest.split_once(" | idea=")?.1.split_once(" | evidence="));
            let (_, command) =
                fields.context("a PATCH_SUMMARY reads: files=a,b | idea=what it does | evidence=a command")?;
            evidence = evidence.or(Some(command.to_owned()));
        }
        let ticket = if evidence.is_some() { caller.own_ticket()? } else { String::new() };
        let (detail, evidence) = (detail.map(bounded).transpose()?, evidence.map(bounded).transpose()?);
        self.write_if(|state| {
            let (key, next) = (caller.key(state, (kind, &text, &detail, &evidence)), state.board.entries.len() + 1);
            let (id, worker) = (state.known.get(&key).copied().unwrap_or(next), caller.worker);
            let entry = BoardEntry { detail, evidence, ..BoardEntry::new(id, name_of(worker), kind, text) };
            let record = match state.board.get(id) {
                None => Some(Record::Posted { key, ticket, worker, entry }),
                // The step that first posted it may be lost.
                Some(first)
                    if first.evidence.is_some() && first.rev.is_none() && !state.known.contains_key(&ticket) =>
                {
                    Some(Record::Asked { ticket, worker, purpose: Purpose::Evidence(id) })
                }
                Some(_) => None,
            };
            Ok((record, format!("Posted e{id}.")))
        })
    }

    fn claim(&self, caller: &Caller, text: &str, files: &str) -> Result<String> {
        let tidy = |path: &str| {
            let mut whole = PathBuf::new();
            for part in self.stage.dir().path().join(path).components() {
                if part == Component::ParentDir { _ = whole.pop() } else { whole.push(part) }
            }
            let path = whole.strip_prefix(&self.stage.project).unwrap_or(&whole);
            one_line(&path.to_string_lossy()).context("a claim can't be on the whole project")
        };
        let files =
            files.split(',').map(str::trim).filter(|path| !path.is_empty()).map(tidy).collect::<Result<Vec<_>>>()?;
        let (text, worker, lasts) = (one_line(text)?, caller.worker, Duration::from_millis(self.request.claim_ms));
        self.write_if(|state| {
            let (key, next) = (caller.key(state, caller.ticket), state.board.entries.len() + 1);
            let (id, until) =
                (state.known.get(&key).copied().unwrap_or(next), Some(Timestamp::now().saturating_add(lasts)?));
            let entry = BoardEntry { files, until, ..BoardEntry::new(id, name_of(worker), EntryType::Claim, text) };
            ensure!(
                state.members[worker].claims.len() < MAX_CLAIMS || id != next,
                "you hold {MAX_CLAIMS} claims; release some"
            );
            let rivals = state.board.overlaps(&entry).into_iter().map(|rival| format!("\nIt overlaps {rival}"));
            let reply = format!("Claimed as e{id}, for {lasts:?}.") + &rivals.collect::<String>();
            Ok(((id == next).then_some(Record::Posted { key, ticket: String::new(), worker, entry }), reply))
        })
    }

    fn propose(&self, caller: &Caller, title: &str, evidence: Option<String>, is_draft: bool) -> Result<String> {
        let (ticket, title, evidence, worker) =
            (caller.own_ticket()?, one_line(title)?, evidence.map(bounded).transpose()?, caller.worker);
        self.write_if(|state| {
            let (known, next) = (state.known.get(&ticket).copied(), state.proposals.len() + 1);
            ensure!(
                known.is_some() || state.members[worker].undecided < MAX_UNDECIDED,
                "you have {MAX_UNDECIDED} proposals waiting already"
            );
            let sequel = if is_draft {
                "Tell your peers of it, and propose when it is ready."
            } else {
                "The verdict comes as a message."
            };
            let reply =
                format!("p{} has your files as this command or cell leaves them. {sequel}", known.unwrap_or(next));
            Ok((known.is_none().then_some(Record::Proposed { ticket, worker, title, evidence, is_draft }), reply))
        })
    }

    fn ask_to_fetch(&self, caller: &Caller, name: Option<&str>, conflicts: Option<&str>) -> Result<String> {
        let (ticket, on_conflict) = (caller.own_ticket()?, sides(conflicts)?);
        self.write_if(|state| {
            let peer =
                name.filter(|name| *name != "main").map(|name| target(state, name)).transpose()?.map(|(rev, _)| rev);
            let asked = (!state.known.contains_key(&ticket)).then_some(Record::Asked {
                ticket,
                worker: caller.worker,
                purpose: Purpose::Fetch { peer, on_conflict },
            });
            Ok((asked, "That is done after this command or cell. A message tells you when.".to_owned()))
        })
    }
}
