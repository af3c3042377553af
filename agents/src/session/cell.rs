//! Runs one cell as one step. A call that needs a step of its own, such as a spawn, cuts it into parts.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use coppice_protocols::reply::arguments_of;
use coppice_runtime::api::{self, Executed, Step};
use coppice_runtime::model::ToolCall;
use coppice_runtime::session::{Observation, Sender};
use coppice_runtime::{Client, Error, Event, Id};
use serde_json::{Value, json};

use super::calls::{Answer, StepCall, reply};
use super::conversation::{Conversation, observation};
use super::kernel::{self, CellCommand, KernelOutput};
use super::provider::TOOL;
use super::worker::{Displaced, Worker};
use crate::common::excerpts::brief;

/// Of the start of a cell's output, and of its end, the model is shown this much.
const SHOWN_BYTES: usize = 8 << 10;
const MAX_OUTPUT_BYTES: usize = 64 << 20;
/// How long a cell has to stop once it is interrupted or suspended.
const GRACE: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(10);
const UNDONE: &str = "Variables, files and processes are back as they were before this cell.";

pub fn code_of(call: &ToolCall) -> Result<String, String> {
    match arguments_of(call).as_ref().and_then(|arguments| arguments["code"].as_str()) {
        _ if call.name != TOOL => Err(format!("There is no tool {:?}. Your one tool is {TOOL}.", call.name)),
        Some(code) if code.contains('\0') => Err("The code has a NUL byte.".to_owned()),
        Some(code) => Ok(code.to_owned()),
        None => Err("The arguments must be a JSON object with a string \"code\". Were they cut short?".to_owned()),
    }
}

fn is_bare(step: &Step) -> bool {
    step.commit.events.iter().any(|event| {
        use Event::*;
        matches!(event, Forked { files_only: true, .. } | RolledBack { files_only: true, .. } | ProcessesLost { .. })
    })
}

#[derive(Default)]
struct Excerpt {
    head: Vec<u8>,
    tail: Vec<u8>,
    bytes: usize,
}

impl Excerpt {
    fn add(&mut self, bytes: &[u8]) {
        let (head, tail) = bytes.split_at(bytes.len().min(SHOWN_BYTES - self.head.len()));
        self.head.extend(head);
        self.tail.extend(tail);
        self.tail.drain(..self.tail.len().saturating_sub(SHOWN_BYTES));
        self.bytes += bytes.len();
    }

    fn text(&self, step: u64) -> String {
        let gap = match self.bytes - self.head.len() - self.tail.len() {
            0 => String::new(),
            left_out => format!("\n[coppice] {left_out} bytes are left out here; rlm.output({step}) has them.\n"),
        };
        String::from_utf8_lossy(&[&self.head, gap.as_bytes(), &self.tail].concat()).trim_end().to_owned()
    }
}

#[derive(Default)]
pub struct Cell {
    /// The step before its first part, once that has been sent.
    before: Option<(Id, u64)>,
    output: Excerpt,
    /// For the model, about what happened to the cell.
    remarks: Vec<String>,
    time: Duration,
    /// When it was first interrupted, and how often it has been.
    interrupted: Option<(Instant, u32)>,
}

/// How a part of a cell ended.
enum Part {
    Done,
    Paused(u64, StepCall),
    /// The cell goes on when the session next wakes.
    Suspended,
    Refused(String),
    NoKernel {
        /// The branch started from files alone, and a rollback mustn't bring the processes in.
        was_left_behind: bool,
    },
    Lost(&'static str),
}

impl Cell {
    pub fn begun_in(client: &Client, conversation: &Conversation, log: &[Step]) -> Result<Option<Self>> {
        let Some(command) =
            conversation.next_call().and_then(|call| code_of(call).ok()).map(|code| kernel::command_for(&code))
        else {
            return Ok(None);
        };
        let events =
            log.iter().enumerate().flat_map(|(place, step)| step.commit.events.iter().map(move |event| (place, event)));
        let mut since_it_is_due =
            events.rev().take_while(|(_, event)| !matches!(event, Event::Action(_) | Event::Observation(_)));
        let Some((first, _)) = since_it_is_due.find(
            |(_, event)| matches!(event, Event::Command { command: sent, .. } if sent.bytes() == command.as_bytes()),
        ) else {
            return Ok(None);
        };
        let mut cell = Self { before: Some((log[first - 1].id, log[first - 1].commit.step)), ..Self::default() };
        for step in &log[first..] {
            cell.output.add(client.call(&api::Show::new(step.id.to_string()))?.stdout.as_bytes());
        }
        Ok(Some(cell))
    }

    fn result(&self, call: &ToolCall, step: u64, is_error: bool) -> Event {
        let remarks = self.remarks.iter().map(|remark| format!("[coppice] {remark}"));
        let parts = Vec::from_iter([self.output.text(step)].into_iter().chain(remarks).filter(|part| !part.is_empty()));
        let text = if parts.is_empty() { "(no output)".to_owned() } else { parts.join("\n") };
        Event::Observation(Observation::new(Sender::Cell, call.id.clone(), text, is_error))
    }

    /// Interrupts it when that is due, and tells whether it is to be given up.
    fn police(&mut self, attendance: &CellCommand, must_stop: bool, timeout: Duration) -> bool {
        let why = match &mut self.interrupted {
            Some((since, _)) if since.elapsed() > GRACE => return true,
            // `os.system` and a bare `except` swallow one.
            Some((since, count)) if since.elapsed() > GRACE / 3 * *count => {
                *count += 1;
                None
            }
            None if must_stop => Some(String::new()),
            None if self.time > timeout => Some(format!(" after {timeout:?}")),
            None if self.output.bytes > MAX_OUTPUT_BYTES => {
                Some(format!(" after {} MiB of output", MAX_OUTPUT_BYTES >> 20))
            }
            _ => return false,
        };
        self.interrupted.get_or_insert((Instant::now(), 1));
        self.remarks.extend(why.map(|why| format!("The cell was interrupted{why}.")));
        attendance.tell(&json!({ "interrupt": true }));
        false
    }
}

impl Worker {
    pub fn run_cell(&mut self, call: &ToolCall) -> Result<()> {
        let mut cell = self.begun.take().unwrap_or_default();
        let (mut replies, mut absences) = (Vec::new(), 0);
        let remark = loop {
            let command = match code_of(call) {
                _ if cell.before.is_some() => kernel::RESUME.to_owned(),
                _ if self.me.must_stop() => break "The session was stopped before this cell ran.".to_owned(),
                Ok(code) => kernel::command_for(&code),
                Err(fault) => break fault,
            };
            self.stalls.continuations = 0;
            match self.attend(call, &mut cell, &command, std::mem::take(&mut replies))? {
                Part::Done | Part::Suspended => return Ok(()),
                Part::Paused(id, asked) => replies.push(reply(id, self.perform_at_step(asked))),
                Part::Refused(remark) => break remark,
                Part::Lost(how) => break format!("{how} {}", self.rewind(&mut cell)?),
                // It may only have died since the last step.
                Part::NoKernel { was_left_behind: false } if absences == 0 => {
                    self.rewind(&mut cell)?;
                    (cell, absences) = (Cell::default(), 1);
                }
                Part::NoKernel { .. } if absences < 2 => {
                    self.start_kernel()?;
                    let remarks = vec!["This ran in a new kernel, which has none of the earlier variables.".to_owned()];
                    (cell, absences) = (Cell { remarks, ..Cell::default() }, 2);
                }
                Part::NoKernel { .. } => bail!("its kernel ends as soon as it has started"),
            }
        };
        cell.remarks.push(remark);
        self.push(cell.result(call, self.tip.1 + 1, true));
        Ok(())
    }

    /// Tells the model what programs have printed that a cell started before a spawn. They keep that part's streams.
    pub fn tell_late_output(&mut self) {
        let text = brief(&std::mem::take(&mut self.late_output), 2 * SHOWN_BYTES);
        if !text.is_empty() {
            self.push(observation(Sender::Notice, format!("[coppice] Meanwhile, your programs also printed:\n{text}")));
        }
    }

    /// Adds an event to the step of the cell that is running.
    pub fn append(&mut self, event: Event) -> Result<()> {
        self.client.call(&api::Append::new(&self.me.name, [event.clone()]))?;
        self.push(event);
        Ok(())
    }

    fn start_kernel(&mut self) -> Result<()> {
        let setup = self.me.record()?.setup;
        let (executed, outcome) = self.at_tip(|worker| Ok(kernel::start(&worker.client, worker.exec(""), &setup)))?;
        self.note_step(&executed.step).and(outcome)
    }

    /// Rolls back to before the cell, keeping what was said up to it. Gives words for the model.
    fn rewind(&mut self, cell: &mut Cell) -> Result<&'static str> {
        let (id, step) = cell.before.take().unwrap_or(self.tip);
        let log = self.me.host.log(&id.to_string())?;
        let mut rollback = api::Rollback::new(&self.me.name, id.to_string());
        rollback.files_only = log.last().is_some_and(|step| !step.complete);
        self.client.call(&rollback)?;
        let entries = &mut self.conversation.entries;
        let due = entries.iter().rposition(|entry| matches!(entry.event, Event::Action(_) | Event::Observation(_)));
        entries.truncate(due.map_or(0, |last| last + 1));
        self.saved = self.saved.min(entries.iter().take_while(|entry| entry.step <= step).count());
        self.tip = (id, step);
        self.publish();
        self.me.host.review_children(&self.me.name, &log)?;
        Ok(if rollback.files_only {
            "The files are back as they were before this cell. Variables and processes are gone."
        } else {
            UNDONE
        })
    }

    fn attend(&mut self, call: &ToolCall, cell: &mut Cell, command: &str, replies: Vec<Value>) -> Result<Part> {
        let (is_first, count) = (cell.before.is_none(), self.conversation.entries.len());
        let record = self.me.record()?;
        let (skills, depth) = (record.setup.harness().read()?.skills().1, record.depth);
        let (executed, part) = self.at_tip(|worker| {
            let before = *if is_first { cell.before.insert(worker.tip) } else { cell.before.get_or_insert(worker.tip) };
            let opening = json!({ "cell": before.0.short(), "skills": skills, "depth": depth, "replies": replies });
            let attendance = CellCommand::begin(&worker.client, worker.exec(command), &opening)?;
            worker.converse(&attendance, call, cell, &opening["cell"])
        })?;
        let Some(executed) = executed else { return Ok(part) };
        if executed.was_interrupted {
            bail!(Displaced);
        }
        if executed.refusal.is_some() {
            self.conversation.entries.truncate(count);
        }
        self.note_step(&executed.step)?;
        if !is_first && executed.step.commit.events.iter().any(|event| matches!(event, Event::BackgroundOutput { .. }))
        {
            self.late_output += &self.client.call(&api::Show::new(executed.step.id.to_string()))?.background_output;
        }
        Ok(match executed.refusal {
            Some(api::Refusal { by, reason, was_undone: true, .. }) => {
                Part::Refused(format!("The {by} refused this step, and it is undone: {reason}"))
            }
            Some(api::Refusal { by, reason, .. }) => Part::Refused(format!("The {by} refused this cell: {reason}")),
            None if executed.step.commit.events.iter().any(|event| {
                matches!(event, Event::Answered { effect: coppice_runtime::effect::Effect::Command { .. }, .. })
            }) =>
            {
                Part::Refused("A supervisor answered this cell, which did not run.".to_owned())
            }
            None => part,
        })
    }

    /// Takes the cell's output and answers its calls, until the command ends or the cell is given up.
    fn converse(
        &mut self,
        attendance: &CellCommand,
        call: &ToolCall,
        cell: &mut Cell,
        name: &Value,
    ) -> Result<Result<(Option<Executed>, Part), Error>> {
        self.me.show_activity("running a cell");
        let timeout = Duration::from_millis(self.me.record()?.setup.cell_timeout_ms());
        let (mut ending, mut is_attached, mut waits, mut looked) = (None, false, Vec::new(), Instant::now());
        let mut leaving_since = None;
        // A rollback would end whatever it is waiting behind, such as a command of the user's.
        let give_up = |is_attached, how| match is_attached {
            true => Ok(Ok((None, Part::Lost(how)))),
            false => bail!("its cell could not begin, since the branch is busy or the kernel doesn't answer"),
        };
        loop {
            match attendance.hear(POLL_INTERVAL) {
                Some(KernelOutput::Ended(ended)) => {
                    let is_sound = ended.as_ref().as_ref().is_ok_and(|executed| executed.status == 0);
                    let part = match ending {
                        Some(part @ Part::Done) => part,
                        Some(part) if is_sound => part,
                        _ if is_attached => Part::Lost("The kernel died."),
                        _ => Part::NoKernel { was_left_behind: ended.iter().any(|executed| is_bare(&executed.step)) },
                    };
                    return Ok(ended.map(|executed| (Some(executed), part)));
                }
                Some(KernelOutput::Output(bytes)) => {
                    cell.output.add(&bytes);
                    self.me.show_draft(&String::from_utf8_lossy(&bytes));
                }
                // After that, the kernel makes each call again when it is next attended to.
                Some(KernelOutput::Call(line)) if ending.is_none() => {
                    let id = line["id"].as_u64().unwrap_or_default();
                    match serde_json::from_value(line).map_err(Into::into).and_then(|asked| self.perform(id, asked)) {
                        Ok(Answer::Attached) => is_attached = true,
                        Ok(Answer::Done { cell: which, succeeded }) => {
                            attendance.tell(&reply(id, Ok(json!(""))));
                            if which == *name {
                                self.append(cell.result(call, self.tip.1 + 1, !succeeded))?;
                                ending = Some(Part::Done);
                            }
                        }
                        Ok(Answer::AtStep(asked)) => ending = Some(Part::Paused(id, asked)),
                        Ok(Answer::Later(child)) => waits.push((id, child)),
                        Ok(Answer::NoLonger(child)) => {
                            waits.iter().position(|(_, awaited)| *awaited == child).map(|oldest| waits.remove(oldest));
                            attendance.tell(&reply(id, Ok(json!(""))));
                        }
                        Ok(Answer::Now(result)) => attendance.tell(&reply(id, Ok(result))),
                        Err(error) => attendance.tell(&reply(id, Err(error))),
                    }
                }
                _ => {}
            }
            let elapsed = std::mem::replace(&mut looked, Instant::now()).elapsed();
            if ending.is_none() && self.me.host.table().suspends(&self.me.name) {
                ending = Some(Part::Suspended);
            }
            if ending.is_some() {
                let since = *leaving_since.get_or_insert_with(|| {
                    attendance.tell(&json!({ "leave": true }));
                    Instant::now()
                });
                if matches!(ending, Some(Part::Suspended)) && since.elapsed() > GRACE {
                    return give_up(
                        is_attached,
                        "The session was suspended, and this cell didn't let itself be saved.",
                    );
                }
                continue;
            }
            waits.retain(|(id, child)| {
                self.outcome_of(child).map(|outcome| attendance.tell(&reply(*id, outcome))).is_none()
            });
            // Children have limits of their own.
            cell.time += if waits.is_empty() { elapsed } else { Duration::ZERO };
            if cell.police(attendance, self.me.must_stop(), timeout) {
                return give_up(is_attached, "It would not stop.");
            }
        }
    }
}
