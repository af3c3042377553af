//! Joins the user's terminal to a shell or an agent in a branch.

use std::io::{self, IsTerminal, Read};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Result;
use coppice_runtime::Client;
use coppice_runtime::api::{self, Ended, Executed, Operation, Size, Update};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::FileType;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};

use crate::updates::Updates;

const RESIZE_CHECKS: Duration = Duration::from_millis(100);
/// Ctrl-], plainly and as terminals report it that an agent has put in their extended modes.
const DETACH_KEYS: [&[u8]; 3] = [b"\x1d", b"\x1b[93;5u", b"\x1b[27;5;93~"];
/// Ctrl-\, likewise.
const UNDO_KEYS: [&[u8]; 3] = [b"\x1c", b"\x1b[92;5u", b"\x1b[27;5;92~"];
/// Ctrl-^, which is Ctrl-6 with or without Shift.
const REDO_KEYS: [&[u8]; 9] = [
    b"\x1e",
    b"\x1b[54;5u",
    b"\x1b[54;6u",
    b"\x1b[54:94;6u",
    b"\x1b[94;5u",
    b"\x1b[94;6u",
    b"\x1b[27;5;54~",
    b"\x1b[27;5;94~",
    b"\x1b[27;6;94~",
];

/// A branch's name, which a run without one learns from the daemon.
type Name = Arc<OnceLock<String>>;

/// Every key goes to the branch until this is dropped.
struct Raw(Termios);

impl Raw {
    fn enter() -> io::Result<Self> {
        let usual = tcgetattr(io::stdin())?;
        let mut raw = usual.clone();
        raw.make_raw();
        tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(usual))
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        let _ = tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}

fn size() -> Size {
    let size = tcgetwinsize(io::stdin()).map(|size| Size { rows: size.ws_row, columns: size.ws_col });
    size.ok().filter(|size| size.rows > 0).unwrap_or(Size::USUAL)
}

/// Whether standard input is a pipe, a socket or a file. A terminal or /dev/null is none of those.
pub fn is_input_piped() -> bool {
    let stdin = rustix::fs::fstat(io::stdin()).map(|stat| FileType::from_raw_mode(stat.st_mode));
    matches!(stdin, Ok(FileType::Fifo | FileType::Socket | FileType::RegularFile))
}

/// Whether standard input is a file, or a pipe whose writers have all finished.
fn is_input_whole() -> bool {
    let stdin = io::stdin();
    let mut polled = [PollFd::new(&stdin, PollFlags::empty())];
    rustix::fs::fstat(&stdin).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode) == FileType::RegularFile)
        || poll(&mut polled, Some(&Timespec::default())).is_ok() && polled[0].revents().contains(PollFlags::HUP)
}

/// Tells the branch of each change of the window's size, until the result is dropped.
fn follow_size(client: &Client, branch: &str) -> impl Sized + use<> {
    let (client, branch, mut told, (until_done, is_done)) =
        (client.clone(), branch.to_owned(), size(), mpsc::channel::<()>());
    std::thread::spawn(move || {
        while is_done.recv_timeout(RESIZE_CHECKS) == Err(RecvTimeoutError::Timeout) {
            let now = size();
            if now != told && client.call(&api::Resize::new(&branch, now)).is_ok() {
                told = now;
            }
        }
    });
    until_done
}

/// Makes a request that takes the user's input. The terminal is raw from the update that `starts`, so that until then Ctrl-C ends the wait.
fn converse<O: Operation>(
    client: &Client,
    branch: &Name,
    request: &O,
    input: impl Read + Send + 'static,
    starts: fn(&Update) -> bool,
) -> Result<O::Reply> {
    let (mut raw, mut following) = (None, None);
    Updates::for_exec().during(|show| {
        client.call_with_input(request, input, |update| {
            if let Update::Named { branch: name } = &update {
                branch.get_or_init(|| name.clone());
            }
            if following.is_none() && starts(&update) && io::stdin().is_terminal() {
                following = branch.get().map(|name| follow_size(client, name));
            }
            raw.take_if(|_| matches!(update, Update::Warning { .. } | Update::Remark { .. }));
            show(update)?;
            if following.is_some() && raw.is_none() {
                raw = Some(Raw::enter()?);
            }
            Ok(())
        })
    })
}

pub fn shell(client: &Client, branch: String) -> Result<Executed> {
    let mut request = api::Shell::new(&branch);
    let kind = std::env::var("TERM").unwrap_or_else(|_| "dumb".to_owned());
    request.terminal = io::stdin().is_terminal().then(|| api::Terminal::new(kind, size()));
    converse(client, &Arc::new(branch.into()), &request, io::stdin(), |update| matches!(update, Update::Stdout { .. }))
}

/// The user's input. If it comes from a terminal, three keys are coppice's own.
struct Keyboard(Client, Name);

impl Read for Keyboard {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let count = io::stdin().read(buffer)?;
            let (Self(client, name), key) = (&*self, &buffer[..count]);
            let Some(name) = name.get().filter(|_| io::stdin().is_terminal()) else { return Ok(count) };
            if DETACH_KEYS.contains(&key) {
                client.call(&api::Detach::new(name)).map_err(io::Error::other)?;
            } else if let Some(undo) =
                UNDO_KEYS.iter().find(|undo| count > 0 && key.chunks(undo.len()).all(|it| it == **undo))
            {
                let mut request = api::Undo::new(name);
                request.tells_screen = true;
                // The screen has been told why.
                key.chunks(undo.len()).for_each(|_| drop(client.call(&request)));
            } else if !REDO_KEYS.contains(&key) || client.call(&api::Redo::new(name)).is_err() {
                // With nothing to redo, the key is the agent's: editors use it.
                return Ok(count);
            }
        }
    }
}

/// Also gives the branch's name, which is made up if `branch` is empty.
fn follow_agent(client: &Client, branch: &str, request: &impl Operation<Reply = Ended>) -> Result<(String, Ended)> {
    let name = Arc::new(if branch.is_empty() { OnceLock::new() } else { branch.to_owned().into() });
    let keyboard = Keyboard(client.clone(), name.clone());
    let ended =
        converse(client, &name, request, keyboard, |update| *update == Update::Attached { has_terminal: true })?;
    Ok((name.get().cloned().unwrap_or_default(), ended))
}

pub fn run(client: &Client, mut request: api::Run, wants_terminal: bool) -> Result<(String, Ended)> {
    let is_interactive = io::stdin().is_terminal() && !request.detach;
    request.terminal = (wants_terminal || is_interactive && io::stdout().is_terminal()).then(size);
    request.has_input = is_input_piped() || is_interactive && request.terminal.is_some();
    request.has_screen = is_interactive && io::stdout().is_terminal();
    request.is_input_whole = is_input_whole();
    follow_agent(client, &request.branch.name, &request)
}

pub fn attach(client: &Client, branch: String) -> Result<(String, Ended)> {
    let mut request = api::Attach::new(&branch);
    request.size = io::stdin().is_terminal().then(size);
    request.has_input = request.size.is_some() || is_input_piped();
    follow_agent(client, &branch, &request)
}
