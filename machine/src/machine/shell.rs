//! The persistent shell, which is driven through its standard input and reports on its standard output.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result};
use coppice_checkpoint::OutsidePipe;
use coppice_sandbox::CONTROL_FOLDER;
use coppice_trace::LogFailure;
use rustix::fs::OFlags;

use crate::helper::ToInit;
use crate::init::Init;

const ORDERS: &str = "shell orders";
const REPORTS: &str = "shell reports";
/// Makes the shell abandon its command. A real-time signal, which no program sends by accident.
pub const ABANDON: i32 = 63;
/// Lets the `sh` of an image without bash read orders. It comes before each, since a command may remove aliases.
const AS_BASH: &str = "case ${BASH_VERSION-} in '') alias builtin='command ' source=.; PS1= PS2=;; esac\n";
const MAX_STRAY_BYTES: usize = 1 << 20;
/// The status of a command that the shell abandoned.
pub const INTERRUPTED: i32 = 130;

pub struct Shell {
    pub pid: i32,
    orders: File,
    reports: File,
    heard: Vec<u8>,
    /// Tells reports on the running command from anything else that the shell prints.
    mark: String,
    status: Option<i32>,
    /// What else it printed. A shell that exits runs its `EXIT` trap after the command's streams are closed.
    pub stray: Vec<u8>,
}

impl Shell {
    fn new(pid: i32, orders: OwnedFd, reports: OwnedFd) -> Result<Self> {
        [&orders, &reports].into_iter().try_for_each(|pipe| rustix::fs::fcntl_setfl(pipe, OFlags::NONBLOCK))?;
        Ok(Self {
            pid,
            orders: orders.into(),
            reports: reports.into(),
            heard: Vec::new(),
            mark: String::new(),
            status: None,
            stray: Vec::new(),
        })
    }

    pub fn start(init: &Init) -> Result<Self> {
        let ((input, orders), (reports, output)) = (std::io::pipe()?, std::io::pipe()?);
        let pid = init.ask_for_pid(&ToInit::StartShell, &[input.as_fd(), output.as_fd()])?;
        Self::new(pid, orders.into(), reports.into())
    }

    pub fn restored(pid: i32, mut pipes: Vec<(String, OwnedFd)>) -> Result<Self> {
        let mut take = |wanted| Some(pipes.swap_remove(pipes.iter().position(|(label, _)| label == wanted)?).1);
        let (orders, reports) = take(ORDERS).zip(take(REPORTS)).context("the shell came back without its pipes")?;
        Self::new(pid, orders, reports)
    }

    pub fn pipes(&self) -> impl Iterator<Item = OutsidePipe> {
        [(ORDERS, &self.orders, false), (REPORTS, &self.reports, true)].into_iter().filter_map(
            |(label, pipe, is_read_outside)| {
                let stat = rustix::fs::fstat(pipe).ok()?;
                Some(OutsidePipe { label: label.to_owned(), identity: (stat.st_dev, stat.st_ino), is_read_outside })
            },
        )
    }

    /// A shell that can't be written to has ended, and init is about to say so.
    fn order(&mut self, line: &str) {
        self.orders.write_all([AS_BASH, line].concat().as_bytes()).or_debug("write to the shell");
    }

    /// Runs the file `command` of the control folder, with the FIFOs beside it.
    ///
    /// A sourced file runs at the shell's top level, so that `declare` is global, and yet bash prints no notices
    /// about its jobs. The line after it runs even if the command is abandoned.
    pub fn begin(&mut self, has_input: bool, terminal: Option<&str>) {
        (self.mark, self.status) = (format!("@{:x}", jiff::Timestamp::now().as_nanosecond()), None);
        self.stray.clear();
        let (folder, mark) = (CONTROL_FOLDER, &self.mark);
        let input = if has_input { format!("{folder}/stdin") } else { "/dev/null".to_owned() };
        let trap = format!("builtin trap 'builtin trap - INT; builtin kill -INT $$' {ABANDON}");
        let run = match terminal {
            None => format!("builtin source {folder}/command <{input} >{folder}/stdout 2>{folder}/stderr"),
            // The shell leads a session, and would make a terminal that it opened itself its own.
            Some(terminal) => format!("(builtin source {folder}/command) <>{terminal} >&0 2>&0"),
        };
        // `TMOUT` would end the shell while it waits for its next command, and `HISTFILE` have it write a history file.
        self.order(&format!("{trap}; {run}; builtin echo {mark} $?; builtin unset TMOUT HISTFILE\n"));
        self.ask_if_done();
    }

    /// Exports the variables that the owner has added since it last did.
    pub fn read_variables(&mut self) {
        self.order(&format!("builtin source {}\n", crate::control::variables_script()));
    }

    pub fn reseed(&mut self, seed: u32) {
        self.order(&format!("RANDOM={seed}\n"));
    }

    pub fn ask_if_done(&mut self) {
        self.order(&format!("builtin echo {} done\n", self.mark));
    }

    /// Readable when [`Shell::listen`] has something to hear.
    pub fn reports(&self) -> BorrowedFd<'_> {
        self.reports.as_fd()
    }

    /// Returns the command's status once the shell is ready for another.
    pub fn listen(&mut self) -> Option<i32> {
        match (&self.reports).take(64 << 10).read_to_end(&mut self.heard) {
            Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {}
            read => read.or_debug("read from the shell"),
        }
        let whole = self.heard.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
        let lines: Vec<u8> = self.heard.drain(..whole).collect();
        for line in String::from_utf8_lossy(&lines).lines() {
            match line.split_once(&self.mark).map(|(_, word)| word.trim()) {
                Some("done") => return Some(self.status.unwrap_or(INTERRUPTED)),
                Some(word) => self.status = word.parse().ok(),
                None if self.stray.len() < MAX_STRAY_BYTES => self.stray.extend(line.bytes().chain([b'\n'])),
                None => {}
            }
        }
        None
    }
}
