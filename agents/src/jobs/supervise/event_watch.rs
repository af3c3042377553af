//! Follows the workers' events, for what no step holds yet.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use coppice_runtime::api::{self, Notice, Update};
use coppice_runtime::{Client, Event};
use parking_lot::{Condvar, Mutex};

#[derive(Default)]
struct Seen {
    has_news: bool,
    /// The tool calls of each branch since its last step.
    calls: HashMap<String, Vec<String>>,
}

/// Its watch ends when it is dropped. Should that end sooner, with its daemon, each wait only lasts its full time.
pub struct EventWatch(Arc<(Mutex<Seen>, Condvar)>);

impl EventWatch {
    /// Watches the branches whose names have this prefix.
    pub fn start(client: &Client, prefix: String) -> std::io::Result<Self> {
        let event_watch = Self(Arc::default());
        let (shared, alive) = (Arc::downgrade(&event_watch.0), Arc::downgrade(&event_watch.0));
        let client = client.clone().hanging_up_when(move || alive.strong_count() == 0);
        std::thread::Builder::new().spawn(move || {
            client.call_with(&api::Watch::new(), |update| {
                if let (Update::Notice { notice }, Some(shared)) = (update, shared.upgrade())
                    && notice.branch.starts_with(&prefix)
                {
                    Self(shared).note(*notice);
                }
                Ok(())
            })
        })?;
        Ok(event_watch)
    }

    fn note(&self, Notice { branch, event, .. }: Notice) {
        let mut seen = self.0.0.lock();
        match event {
            Event::ToolCall { call, .. } => {
                seen.calls.entry(branch).or_default().push(format!("{} {}", call.name, call.arguments))
            }
            Event::Committed { .. } | Event::Paused { .. } | Event::RolledBack { .. } | Event::Discarded => {
                seen.calls.remove(&branch);
                seen.has_news = true;
                self.0.1.notify_one();
            }
            _ => {}
        }
    }

    /// Waits until a worker has taken a step or paused itself.
    pub fn wait(&self, timeout: Duration) {
        let mut seen = self.0.0.lock();
        self.0.1.wait_while_for(&mut seen, |seen| !seen.has_news, timeout);
        seen.has_news = false;
    }

    pub fn calls_under_way(&self, branch: &str) -> Vec<String> {
        self.0.0.lock().calls.get(branch).cloned().unwrap_or_default()
    }
}
