//! An agent in a commit, and back.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, Result};
use coppice_gateway::{Gateway, Network};
use coppice_policy::Policy;
use coppice_profiles::Applied;
use coppice_runtime::api::Size;
use coppice_trace::codec::{self, Encoding, Format};
use coppice_trace::{Content, Event, Id, OsText, Store, Writer};
use serde::{Deserialize, Serialize};

use super::console::Traffic;
use super::login::LoginCopy;
use super::openings::Openings;
use super::turns::Work;
use super::{Agent, AgentIo, Answers, Console, GATEWAY_ADDRESS, Link, OwnedAgent, Screen, Turns};
use crate::control;
use crate::helper::{Launch, ToInit};
use crate::init::Init;
use crate::stdio::End;
use crate::wakeup::Wakeup;

/// An agent as a commit has it, beside its processes.
#[derive(Clone, Serialize, Deserialize)]
pub struct AgentRecord {
    pub program: Vec<OsText>,
    pub terminal: Option<Size>,
    #[serde(flatten)]
    pub life: Life,
    /// What it was sent and had no room for.
    pub input: Content,
    pub is_input_open: bool,
    /// The traced files that nothing has opened yet.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unopened: Vec<OsText>,
    pub gateway: coppice_gateway::State,
    /// What its profile has set up.
    #[serde(default)]
    pub profile: Applied,
    #[serde(default)]
    pub turns: Turns,
    /// The text that draws what its terminal shows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub picture: Option<String>,
}

impl Format for AgentRecord {
    const NAME: &'static str = "agent";
    const VERSION: u32 = 1;
    const ENCODING: Encoding = Encoding::Json;
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(tag = "life", rename_all = "snake_case")]
pub enum Life {
    /// At step 0.
    Unborn,
    Running {
        pid: i32,
    },
    Exited {
        status: i32,
    },
}

/// What goes with each descriptor into the process image.
#[derive(Serialize, Deserialize)]
enum Note {
    Console(End),
    Gateway(Vec<u8>),
}

/// An agent at the instant of a capture.
pub struct AgentSnapshot {
    agent: Arc<Agent>,
    gateway: Option<coppice_gateway::Snapshot>,
    stored: Option<coppice_gateway::Stored>,
    /// What passed through the console. It goes back there unless the snapshot is committed.
    traffic: Option<Traffic>,
    life: Life,
    terminal: Option<Size>,
    input: (Vec<u8>, bool),
    unopened: Vec<OsText>,
    turns: Turns,
    picture: Option<String>,
    is_last: bool,
}

impl AgentIo {
    /// The daemon's descriptors, each with a note, for a capture to treat as any process's.
    pub(crate) fn lend(&mut self) -> Vec<(Vec<u8>, BorrowedFd<'_>)> {
        self.console.relay_all();
        let console = self.console.stdio.ends().map(|(end, fd)| (Note::Console(end), fd));
        let gateway = self.gateway.lend().into_iter().map(|(note, fd)| (Note::Gateway(note), fd));
        console.chain(gateway).map(|(note, fd)| (codec::pack(&note), fd)).collect()
    }

    /// The events for what the user has entered, for a step that is about to be taken. A prompt belongs to the first request
    /// that has it.
    pub(crate) fn take_prompts(&mut self, is_for_request: bool) -> Vec<Event> {
        let mut events = self.turns.take_commands();
        let turn = (is_for_request && self.turns.awaits_prompt()).then(|| self.gateway.latest_turn()).flatten();
        events.extend(turn.and_then(|turn| self.turns.prompt_in(&turn)));
        events
    }

    pub(crate) fn snapshot(&mut self, agent: &Arc<Agent>, is_for_request: bool) -> AgentSnapshot {
        let snapshot = AgentSnapshot {
            agent: agent.clone(),
            gateway: Some(self.gateway.snapshot(is_for_request)),
            stored: None,
            traffic: Some(std::mem::take(&mut self.console.traffic)),
            life: self.life,
            terminal: self.console.terminal,
            input: (self.console.stdio.unsent.clone(), self.console.stdio.is_input_open),
            unopened: self.openings.unopened(),
            turns: self.turns.clone(),
            picture: self.console.screen.as_ref().map(Screen::picture),
            is_last: self.link == Link::Closed,
        };
        self.release_keys();
        agent.wakeup.set();
        snapshot
    }
}

impl AgentSnapshot {
    /// Returns its record, unless the agent has ended, and its events. The commit's parent is `after`.
    pub fn store(
        &mut self,
        answers: &Arc<Answers>,
        after: Id,
        writer: &mut Writer,
    ) -> Result<(Option<Id>, Vec<Event>)> {
        let stored = self.stored.insert(self.gateway.take().context("a snapshot is stored once")?.store(writer)?);
        stored.answers.drain(..).try_for_each(|answer| answers.keep(answer, after))?;
        let mut events = std::mem::take(&mut stored.events);
        events.extend(self.traffic.as_ref().map_or(Ok(None), |traffic| traffic.store(writer))?);
        if let (true, Life::Exited { status }) = (self.is_last, self.life) {
            events.push(Event::AgentExited { status });
            return Ok((None, events));
        }
        let io = self.agent.io();
        let (program, profile) = (io.program.clone(), io.profile.clone());
        drop(io);
        let record = AgentRecord {
            program,
            profile,
            turns: self.turns.clone(),
            picture: self.picture.clone(),
            terminal: self.terminal,
            life: self.life,
            input: Content::store(writer, &self.input.0)?,
            is_input_open: self.input.1,
            unopened: self.unopened.clone(),
            gateway: stored.state.clone(),
        };
        Ok((Some(writer.save(&record)?), events))
    }

    /// Call this once it is committed. Returns whether the agent has ended.
    pub fn acknowledge(mut self) -> bool {
        self.traffic = None;
        let mut io = self.agent.io();
        self.stored.take().into_iter().for_each(|stored| io.gateway.acknowledge(stored));
        self.is_last
    }
}

impl Drop for AgentSnapshot {
    fn drop(&mut self) {
        if let Some(earlier) = self.traffic.take() {
            let traffic = &mut self.agent.io().console.traffic;
            let later = std::mem::replace(traffic, earlier);
            traffic.append(later);
        }
    }
}

impl AgentRecord {
    /// Whether it waits at its prompt, and so does nothing by itself.
    pub fn is_at_rest(&self) -> bool {
        !self.turns.is_rest_due(Work { calls: self.gateway.calls(), has_open_calls: false })
    }

    /// What its terminal shows, if it has one.
    pub fn screen(&self) -> Option<Screen> {
        let mut screen = Screen::new(self.terminal?);
        screen.feed(self.picture.as_deref().unwrap_or_default().as_bytes());
        Some(screen)
    }

    /// Brings the agent back on the descriptors that a restore handed over. Its gateway is held, and nothing moves until
    /// it is pumped.
    pub(crate) fn restore(
        self,
        store: &Arc<Store>,
        network: &Arc<Network>,
        answers: &Answers,
        lent: Vec<(Vec<u8>, OwnedFd)>,
    ) -> Result<OwnedAgent> {
        let (mut console, mut sockets) = (Console::default(), Vec::new());
        (console.terminal, console.stdio.is_input_open) = (self.terminal, self.is_input_open);
        (console.stdio.unsent, console.screen) = (self.input.read(&**store)?, self.screen());
        for (note, fd) in lent {
            match codec::unpack("note", &note)? {
                Note::Console(end) => console.stdio.add(end, fd)?,
                Note::Gateway(note) => sockets.push((note, fd)),
            }
        }
        let wakeup = Arc::new(Wakeup::default());
        // Made now, while a lack of descriptors can still fail the restore.
        wakeup.fd()?;
        let outside = (network.clone(), wakeup.clone().into());
        let gateway = Gateway::restore(self.gateway, sockets, outside, store, |name| answers.find(name))?;
        let io = AgentIo {
            gateway,
            console,
            life: self.life,
            openings: Openings::of(self.unopened),
            program: self.program,
            profile: self.profile,
            keyboard: Default::default(),
            turns: self.turns,
            rest: Default::default(),
            exit: None,
            link: Link::Open,
            is_being_served: false,
            is_sealed: false,
        };
        Ok(OwnedAgent(Agent { io: io.into(), wakeup, has_moved: Default::default() }.into()))
    }
}

impl AgentIo {
    /// Puts its login where it can read that, if it has one. It mustn't have run yet.
    pub(crate) fn give_login(&mut self, control: &OwnedFd, policy: &Policy) -> Result<()> {
        let copy = self.profile.login.clone().map(|login| LoginCopy::new(login, control, policy)).transpose()?;
        copy.into_iter().for_each(|copy| self.gateway.set_login(Box::new(copy)));
        Ok(())
    }

    /// Has init tell of a restored agent's exit. It mustn't have run yet.
    pub(crate) fn await_exit(&mut self, init: &Init) -> Result<()> {
        let Life::Running { pid } = self.life else { return Ok(()) };
        init.send(&ToInit::Watch(pid), &[self.exit_pipe()?.as_fd()])
    }

    /// Returns init's end.
    fn exit_pipe(&mut self) -> Result<OwnedFd> {
        let (ours, theirs) = std::io::pipe()?;
        self.exit = Some(File::from(OwnedFd::from(ours)).into());
        Ok(theirs.into())
    }

    /// Starts the agent if it is unborn.
    pub(crate) fn launch(&mut self, init: &Init) -> Result<()> {
        if self.life != Life::Unborn {
            return Ok(());
        }
        let theirs = self.exit_pipe()?;
        let mut env = self.gateway.variables(&format!("http://{GATEWAY_ADDRESS}"))?;
        // A first shell whose input is a socket, as Node's children's is, takes itself for a remote one and skips `BASH_ENV`.
        env.extend([("BASH_ENV".to_owned(), control::variables_script()), ("SHLVL".to_owned(), "1".to_owned())]);
        env.retain(|(name, _)| !self.profile.env.contains_key(name));
        env.extend(self.profile.env.iter().filter_map(|(name, value)| Some((name.clone(), value.clone()?))));
        let launch = Launch { program: self.program.clone(), env, has_terminal: self.console.terminal.is_some() };
        self.gateway.listen(init.listen(GATEWAY_ADDRESS).context("opening the gateway")?)?;
        let [input, output, errors] = self.console.stdio.open(init.pid, self.console.terminal)?;
        let files = [input.as_fd(), output.as_fd(), errors.as_fd(), theirs.as_fd()];
        let pid = init.ask_for_pid(&ToInit::StartAgent(launch), &files)?;
        self.life = Life::Running { pid };
        Ok(())
    }
}
