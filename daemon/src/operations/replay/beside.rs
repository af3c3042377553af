//! Does again what clients did beside the shell: spawned commands, what they were sent, and edits of files.

use std::collections::BTreeMap;
use std::io::Seek;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use coppice_gateway::Difference;
use coppice_runtime::Error;
use coppice_runtime::api::Actor;
use coppice_trace::spawned::{Edit, Exited, Sent, Spawned};
use coppice_trace::{Commit, Content, Event, Id, Output, directory};

use super::{POLL_INTERVAL, Player, QUIET_TIME};
use crate::history::revisions::files_of;
use crate::history::services::files_of_service;
use crate::operations::{files, spawn};

/// A command may take this many times as long as it did, and [`EXIT_SLACK`] more.
const EXIT_FACTOR: u32 = 10;
const EXIT_SLACK: Duration = Duration::from_secs(10);
/// A longer wait before a command is cut to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

pub enum Act {
    Spawn(Spawned, Option<Content>),
    Send {
        id: String,
        sent: Vec<Sent>,
        input: Content,
        /// How many bytes of that came earlier.
        skip: u64,
    },
    /// With the commit that has the files which it wrote.
    Edit(Event, Id),
    /// With all that it had printed, unless that depends on timing.
    Exit(Exited, Option<Vec<[Output; 2]>>),
    Step,
}

/// A step has a command's input after all of its starts. This puts a piece before the first command that started later.
fn place_of_send(acts: &[Act], to: &str, newest_pid: i32) -> usize {
    let is_earlier = |act: &Act| match act {
        Act::Spawn(spawned, _) => spawned.id == to || spawned.pid == newest_pid,
        Act::Send { id, .. } => id == to,
        _ => false,
    };
    let from = acts.iter().rposition(is_earlier).map_or(0, |place| place + 1);
    (from..acts.len()).find(|place| matches!(acts[*place], Act::Spawn(..))).unwrap_or(acts.len())
}

/// Follows spawned commands through a history.
#[derive(Default)]
pub struct Reader(BTreeMap<String, Option<Vec<[Output; 2]>>>);

impl Reader {
    /// A step's acts: those that come before anything else that it has, and those that come last.
    ///
    /// What a client did while an `exec` ran is thus done before that, which may be waiting for it.
    pub fn acts_in(&mut self, id: Id, Commit { events, .. }: &Commit) -> [Vec<Act>; 2] {
        let (mut first, mut last) = (Vec::new(), Vec::new());
        for event in events {
            match event {
                Event::Spawned(spawned) => {
                    let variables = events.iter().find_map(|event| match event {
                        Event::SpawnedStreams { id, variables, .. } if *id == spawned.id => *variables,
                        _ => None,
                    });
                    self.0.insert(spawned.id.clone(), spawned.terminal.is_none().then(Vec::new));
                    first.push(Act::Spawn(spawned.clone(), variables));
                }
                Event::SpawnedStreams { id, sent, stdin, stdout, stderr, .. } => {
                    if let Some(printed) = self.0.get_mut(id) {
                        printed.iter_mut().for_each(|printed| printed.push([*stdout, *stderr]));
                        printed.take_if(|_| {
                            sent.iter().any(|it| it.signal.is_some()) || stdout.omitted + stderr.omitted > 0
                        });
                    }
                    let mut skip = 0;
                    for sent in sent.chunk_by(|one, next| one.newest_pid == next.newest_pid) {
                        let place = place_of_send(&first, id, sent[0].newest_pid);
                        first.insert(
                            place,
                            Act::Send { id: id.clone(), sent: sent.to_vec(), input: stdin.content, skip },
                        );
                        skip += sent.iter().map(|each| each.input).sum::<u64>();
                    }
                }
                Event::Edited { files, .. } => first.push(Act::Edit(event.clone(), files.unwrap_or(id))),
                Event::Exited(exited) => {
                    let printed = self.0.remove(&exited.id).flatten().filter(|_| !exited.timed_out);
                    last.push(Act::Exit(exited.clone(), printed));
                }
                _ => {}
            }
        }
        let has_own_cause = |event: &Event| {
            matches!(
                event,
                Event::Command { .. }
                    | Event::ModelRequest(_)
                    | Event::Merged { .. }
                    | Event::Rested
                    | Event::AgentExited { .. }
            )
        };
        let is_beside = |event: &Event| matches!(event, Event::Exited(_) | Event::Edited { .. });
        last.extend((events.iter().any(is_beside) && !events.iter().any(has_own_cause)).then_some(Act::Step));
        [first, last]
    }
}

impl Player<'_> {
    /// Returns whether the condition came to hold in time.
    fn wait_until(&self, timeout: Duration, holds: impl Fn(Duration) -> bool) -> bool {
        let start = Instant::now();
        while !holds(start.elapsed()) {
            if start.elapsed() > timeout || self.caller.hung_up().is_set() {
                return false;
            }
            std::thread::sleep(POLL_INTERVAL / 50);
        }
        true
    }

    pub(super) fn act_beside(&mut self, step: u64, act: Act) -> Result<()> {
        let (daemon, caller, store) = (self.daemon, self.caller, &*self.daemon.store);
        let commands = self.guard.machine()?.spawned.clone();
        match act {
            Act::Spawn(spawned, variables) => {
                let variables =
                    variables.map(|it| anyhow::Ok(serde_json::from_slice(&it.read(store)?)?)).transpose()?;
                self.wait_until(Duration::from_millis(spawned.after_ms).min(LONGEST_PAUSE), |_| false);
                self.guard.beside(|beside| spawn::start(daemon, &beside, spawned, variables.unwrap_or_default()))?;
            }
            Act::Send { id, sent, input, skip } => {
                let input = input.read(store)?;
                let mut rest = input.get(skip as usize..).unwrap_or_default();
                for each in sent {
                    // A long wait was a person's, and ends once the command has printed as much as it had then.
                    let gap = Duration::from_millis(each.after_ms);
                    self.wait_until(gap + QUIET_TIME, |waited| {
                        commands.printed(&id).is_none_or(|bytes| bytes >= each.printed && waited >= gap.min(QUIET_TIME))
                    });
                    let bytes = rest.split_off(..each.input as usize).unwrap_or_default();
                    // If it has ended or closed its input, its exit shows the difference.
                    self.wait_until(EXIT_SLACK, |_| commands.send(&id, each, bytes).unwrap_or(true));
                }
            }
            Act::Edit(Event::Edited { mut edits, user, service, mark, .. }, commit) => {
                let (_in_use, mut writer) = (store.in_use(), store.writer());
                let policy = self.guard.machine()?.policy.clone();
                let tree = files_of_service(&mut writer, &policy, files_of(store, commit)?, service.as_deref())?;
                let mut input = tempfile::tempfile_in(store.scratch())?;
                for edit in &mut edits {
                    let Edit::Write { path, size, .. } = edit else { continue };
                    let content = directory::follow(&writer, tree, path.path())?.1.and_then(|node| node.content());
                    let content = content.ok_or_else(|| {
                        Error::conflict(format!(
                            "step {step} wrote {path} and doesn't have it, so it can't be replayed"
                        ))
                    })?;
                    content.copy_to(&writer, &mut input)?;
                    *size = Some(content.size);
                }
                input.rewind()?;
                let edit = (edits, Actor { user, service }, mark);
                let report = self.guard.beside(|beside| files::apply(daemon, &beside, edit, Some(&input), caller))?;
                let outcome = report.error.map_or_else(|| "is done".to_owned(), |error| error.message);
                self.note(step, Difference::between("the edit of files", "is done", &outcome));
            }
            Act::Exit(recorded, printed) => {
                let (id, time) = (&recorded.id, Duration::from_micros(recorded.duration_us));
                self.wait_until(time * EXIT_FACTOR + EXIT_SLACK, |_| commands.printed(id).is_none());
                let (past, (recent, _)) = (self.guard.branch().past_of(id, false)?, commands.follow(id)?);
                let status = past.exited.map_or_else(|| "none".to_owned(), |exited| exited.status.to_string());
                let mut differences = Vec::new();
                for (stream, place) in ["output", "errors"].into_iter().enumerate().filter(|_| printed.is_some()) {
                    let read = |all: &[[Output; 2]]| {
                        all.iter().map(|it| it[stream].content.read(store)).collect::<Result<Vec<_>, _>>()
                    };
                    let (before, mut now) =
                        (read(printed.as_deref().context("it is there")?)?.concat(), read(&past.printed)?.concat());
                    now.extend(recent[stream].bytes.iter());
                    differences.extend(self.masks.compare(
                        &format!("the {place} of `{}`", recorded.command),
                        &before,
                        &now,
                    ));
                }
                // What a signal finds a command doing depends on timing, and so does its status then.
                if printed.is_some() || status == "none" {
                    let place = format!("the status of `{}`", recorded.command);
                    differences.extend(Difference::between(&place, &recorded.status.to_string(), &status));
                }
                self.note(step, differences);
            }
            Act::Step => self.guard.beside(|mut beside| beside.step(&|warning| caller.warn(warning)).map(drop))?,
            Act::Edit(..) => {}
        }
        Ok(())
    }
}
