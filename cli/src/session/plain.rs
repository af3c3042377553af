//! Follows a session without the terminal UI.

use std::io::{self, Write};
use std::sync::atomic::Ordering;

use anyhow::{Result, bail};
use coppice_agents::{Entry, Follow, Instruction, Session, SessionNews};
use coppice_runtime::session::{Action, StateUpdate};
use coppice_runtime::{Client, Error, ErrorKind, Event};

use crate::render::{printable, printable_json, sessions};

const INTERRUPTED: u8 = 130;

#[derive(Clone, Copy, PartialEq)]
pub enum Output {
    Reply,
    Events,
}

fn status_of(Session { name, stop, .. }: &Session) -> Result<u8> {
    let Some(stop) = stop else { return Ok(0) };
    let error = Error::new(ErrorKind::Failed, format!("{name} has stopped: {stop}"));
    bail!(error.hint(format!("nothing is lost; `coppice agent --name {name} /resume` goes on")))
}

/// Waits until a session has settled. The exit status is 1 if it stopped short.
pub fn wait(client: &Client, name: &str) -> Result<u8> {
    let ended = Follow::until_settled(name).call(client, |_| Ok(()))?;
    ended.stop.iter().for_each(|stop| eprintln!("{name} has stopped: {}", printable(&stop.reason)));
    Ok(ended.stop.is_some().into())
}

/// Follows a session until it has settled, and shows what comes from `first_step` on. Ctrl-C interrupts it and its children.
pub fn follow(client: &Client, name: &str, output: Output, first_step: u64) -> Result<u8> {
    let is_interrupted = crate::meta::interruption::flag()?;
    let (hasty, mut entries) =
        (client.clone().hanging_up_when(move || is_interrupted.load(Ordering::Relaxed)), Vec::<Entry>::new());
    let mut activity = String::new();
    let ended = Follow::until_settled(name).call(&hasty, |news| {
        match news {
            SessionNews::Entries { from, entries: newer, .. } => {
                let older = entries.split_off(from);
                let known = older.iter().zip(&newer).take_while(|(older, newer)| older.event == newer.event).count();
                for entry in newer[known..].iter().filter(|entry| entry.step >= first_step) {
                    match &entry.event {
                        _ if output == Output::Events => {
                            writeln!(io::stdout(), "{}", printable_json(&serde_json::to_string(&entry)?))?
                        }
                        Event::StateUpdate(update @ (StateUpdate::Refined { .. } | StateUpdate::Compacted { .. })) => {
                            sessions::update(update).iter().for_each(|text| eprintln!("{}", printable(text)));
                        }
                        _ => {}
                    }
                }
                entries.extend(newer);
            }
            SessionNews::State { session, .. } if session.activity != activity => {
                activity = session.activity;
                if activity.starts_with("retry") {
                    eprintln!("warning: {}", printable(&activity));
                }
            }
            _ => {}
        }
        Ok(())
    });
    if hasty.is_cancelled() {
        Instruction::Interrupt { with_children: true }.give(client, name)?;
        return Ok(INTERRUPTED);
    }
    let (ended, news) = (ended?, entries.iter().filter(|entry| entry.step >= first_step));
    let actions = news.filter_map(|entry| if let Event::Action(action) = &entry.event { Some(action) } else { None });
    if output == Output::Reply && actions.clone().next_back().is_some_and(|last| last.tool_calls.is_empty()) {
        writeln!(io::stdout(), "{}", printable(Action::last_text(actions).trim_end()))?;
    }
    status_of(&ended)
}
