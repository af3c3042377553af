//! A real terminal, for programs that draw on one.

use std::process::Stdio;
use std::time::{Duration, Instant};

use crate::{Rig, Running, await_that};

/// A server of its own, which ends with it.
pub struct Tmux<'a> {
    rig: &'a Rig,
    _server: Running,
}

impl<'a> Tmux<'a> {
    pub fn start(rig: &'a Rig) -> Self {
        let mut server = rig.program("tmux");
        let server = Running::start(
            server.args(["-S", "../tmux", "-f", "/dev/null", "-D"]).stdout(Stdio::null()).stderr(Stdio::null()),
        );
        let tmux = Self { rig, _server: server };
        let new = ["-NS", "../tmux", "new", "-d", "-x", "100", "-y", "30", "bash", "--norc"];
        await_that("tmux listens", || Running::start(rig.program("tmux").args(new)).finish().status == 0);
        tmux
    }

    #[track_caller]
    pub fn order(&self, words: &[&str]) -> String {
        Running::start(self.rig.program("tmux").args(["-S", "../tmux"]).args(words)).finish().ok()
    }

    #[track_caller]
    pub fn press(&self, keys: &[&str]) {
        self.order(&[&["send"], keys].concat());
    }

    /// Waits until the screen has each of the texts, and none of those that start with `!`.
    #[track_caller]
    pub fn shows(&self, texts: &[&str]) {
        let mut last = String::new();
        await_that(&format!("the screen shows {texts:?}"), || {
            let screen = self.order(&["capture-pane", "-p"]);
            if screen != std::mem::replace(&mut last, screen.clone()) {
                println!("{screen}");
            }
            has_all(&screen, texts)
        });
    }

    /// Types a line. An agent takes an Enter that comes with the text for part of a paste, and drops keys while it draws a
    /// dialog, so Enter is pressed until the screen shows `then`.
    #[track_caller]
    pub fn enter(&self, line: &str, then: &[&str]) {
        self.press(&["-l", line]);
        self.press_until(&["Enter"], then);
    }

    /// Presses keys, and again each time that the screen has been still for a second without those texts.
    #[track_caller]
    pub fn press_until(&self, keys: &[&str], texts: &[&str]) {
        let (mut last, mut due) = (String::new(), Instant::now());
        await_that(&format!("the screen shows {texts:?}"), || {
            let screen = self.order(&["capture-pane", "-p"]);
            if has_all(&screen, texts) {
                return true;
            }
            if screen != last {
                println!("{screen}");
                (last, due) =
                    (screen, Instant::now() + Duration::from_millis(if last.is_empty() { 300 } else { 1000 }));
            } else if due < Instant::now() {
                self.press(keys);
                due = Instant::now() + Duration::from_secs(2);
            }
            false
        });
    }
}

fn has_all(screen: &str, texts: &[&str]) -> bool {
    texts.iter().all(|text| text.strip_prefix('!').map_or(screen.contains(text), |text| !screen.contains(text)))
}
