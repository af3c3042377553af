//! Child processes that can neither hang a test nor outlive it.

use std::fmt;
use std::io::{Read, Write};
use std::process::{Child, Command};
use std::sync::mpsc::{self, Receiver};

use crate::waiting::{TIMEOUT, await_that};

/// Killed on drop.
pub struct Running {
    child: Child,
    command: String,
    streams: [Receiver<Vec<u8>>; 2],
}

fn collect(stream: Option<impl Read + Send + 'static>) -> Receiver<Vec<u8>> {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        let mut bytes = Vec::new();
        if let Some(mut stream) = stream {
            stream.read_to_end(&mut bytes).expect("reading a child's output");
        }
        sender.send(bytes)
    });
    receiver
}

impl Running {
    #[track_caller]
    pub fn start(command: &mut Command) -> Self {
        let shown = format!("{:?} {:?}", command.get_program(), command.get_args().collect::<Vec<_>>());
        let mut child = command.spawn().unwrap_or_else(|error| panic!("cannot start {shown}: {error}"));
        let streams = [collect(child.stdout.take()), collect(child.stderr.take())];
        Self { child, command: shown, streams }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Sends the bytes to a piped input, then closes it. The child needn't read them all.
    pub fn feed(mut self, bytes: Vec<u8>) -> Self {
        let mut input = self.child.stdin.take().expect("the input is piped");
        std::thread::spawn(move || input.write_all(&bytes));
        self
    }

    /// Waits without a timeout, for a program that ends itself if it hangs.
    #[track_caller]
    pub fn finish_however_long(mut self) -> Finished {
        self.child.wait().unwrap();
        self.finish()
    }

    #[track_caller]
    pub fn finish(mut self) -> Finished {
        await_that(&format!("{} ends", self.command), || self.child.try_wait().unwrap().is_some());
        let status = self.child.wait().unwrap().code();
        let [Ok(stdout), Ok(stderr)] = self.streams.each_ref().map(|stream| stream.recv_timeout(TIMEOUT)) else {
            panic!("{} has ended, but something still holds its output", self.command);
        };
        let stderr = String::from_utf8_lossy(&stderr).into_owned();
        Finished { command: self.command.clone(), status: status.unwrap_or(-1), stdout, stderr }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub struct Finished {
    command: String,
    /// -1 if a signal ended it.
    pub status: i32,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Finished {
    /// The output without its last line breaks.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).trim_end_matches('\n').to_owned()
    }

    /// The output of a command that must have succeeded.
    #[track_caller]
    pub fn ok(&self) -> String {
        assert_eq!(self.status, 0, "{self}");
        self.text()
    }

    /// Asserts the status, and an error message that has each of the words.
    #[track_caller]
    pub fn fails(&self, status: i32, words: &[&str]) {
        self.complains(status, &[&["error: "], words].concat());
    }

    /// Like [`Finished::fails`], where the message is another program's.
    #[track_caller]
    pub fn complains(&self, status: i32, words: &[&str]) {
        assert_eq!(self.status, status, "{self}");
        for word in words {
            assert!(self.stderr.contains(word), "the error lacks {word:?}: {self}");
        }
    }
}

impl fmt::Display for Finished {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { command, status, stderr, .. } = self;
        write!(f, "{command:.600}\nstatus: {status}\nstdout: {:.3000}\nstderr: {stderr:.3000}", self.text())
    }
}
