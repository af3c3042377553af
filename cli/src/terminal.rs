//! Joins the user's terminal to a shell in a branch.

use std::io::{self, IsTerminal};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::Result;
use coppice_runtime::Client;
use coppice_runtime::api::{self, Executed, Size, Update};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};

use crate::updates::Updates;

const RESIZE_CHECKS: Duration = Duration::from_millis(100);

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
    tcgetwinsize(io::stdin()).map(|size| Size { rows: size.ws_row, columns: size.ws_col }).unwrap_or_default()
}

pub fn shell(client: &Client, branch: String) -> Result<Executed> {
    let mut request = api::Shell::new(&branch);
    if !io::stdin().is_terminal() {
        return Updates::for_exec().during(|show| client.shell(&request, io::stdin(), show));
    }
    let mut told = size();
    request.terminal = Some(api::Terminal::new(std::env::var("TERM").unwrap_or_else(|_| "dumb".to_owned()), told));
    let (_until_done, is_done) = mpsc::channel::<()>();
    let resizer = client.clone();
    std::thread::spawn(move || {
        while is_done.recv_timeout(RESIZE_CHECKS) == Err(RecvTimeoutError::Timeout) {
            let now = size();
            if now != told && resizer.call(&api::Resize::new(&branch, now)).is_ok() {
                told = now;
            }
        }
    });
    // Only once the shell has spoken, so that Ctrl-C can end the wait for its turn.
    let mut raw = None;
    Updates::for_exec().during(|show| {
        client.shell(&request, io::stdin(), |update| {
            raw =
                matches!(update, Update::Stdout { .. }).then(|| raw.take().map_or_else(Raw::enter, Ok)).transpose()?;
            show(update)
        })
    })
}
