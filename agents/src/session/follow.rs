//! Shows sessions to clients.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use coppice_runtime::api::{self, State, Update};
use coppice_runtime::{Error, ErrorKind, Requester};

use super::conversation::Conversation;
use super::host::Host;
use super::{Entry, Follow, ListSessions, Session, SessionNews, Status};

/// How often to look whether something else has moved the branch of an idle session.
const TIP_POLL_INTERVAL: Duration = Duration::from_secs(1);

impl Host {
    pub fn list(&self, _: ListSessions, requester: &dyn Requester) -> Result<Vec<Session>> {
        let branches = self.client.call(&api::ListBranches::new())?;
        let states = HashMap::<_, _>::from_iter(branches.iter().map(|branch| (&branch.name, branch.state)));
        let mut table = self.table();
        let roots = table.sessions.keys().filter(|name| table.parent(name).is_none());
        let (names, faults) = (Vec::from_iter(roots.flat_map(|root| table.family(root))), table.faults.clone());
        let mut sessions = names.iter().map(|name| table.describe(name)).collect::<Result<Vec<_>>>()?;
        drop(table);
        faults.into_values().for_each(|fault| requester.tell(Update::Warning { message: fault.message }));
        sessions.retain_mut(|session| {
            let state = states.get(&session.name);
            if session.status == Status::Idle && matches!(state, Some(State::Stored | State::Paused)) {
                session.status = Status::Inactive;
            }
            state.is_some()
        });
        Ok(sessions)
    }

    /// Whether anything has happened to a branch since the cursor, which moves on.
    fn has_news(&self, name: &str, cursor: &mut Option<u64>) -> bool {
        let (mut watch, mut has_news) = (api::Watch::new(), cursor.is_none());
        (watch.branches, watch.from, watch.only_new, watch.no_follow) = (vec![name.to_owned()], *cursor, true, true);
        let watched = self.client.call_with(&watch, |update| {
            has_news |= matches!(update, Update::Notice { .. });
            Ok(())
        });
        *cursor = watched.ok().map(|watched| watched.cursor);
        has_news
    }

    pub fn follow(
        self: &Arc<Self>,
        Follow { session: name, until_settled }: Follow,
        requester: &dyn Requester,
    ) -> Result<Session> {
        self.revive(&name, requester)?;
        let tell = |news: SessionNews| requester.tell(Update::Session { news: serde_json::json!(news) });
        let (mut told, mut seen, mut cursor) = (Vec::<Arc<Entry>>::new(), None::<(u64, Session, String)>, None);
        loop {
            let since = Instant::now();
            let (now, scene, is_settled) = self.await_that(|table| {
                let mut look = || {
                    if table.is_stopping {
                        let error = Error::new(ErrorKind::Failed, "the daemon has stopped");
                        bail!(error.hint(format!(
                            "nothing is lost: `coppice wait {name}` or `coppice attach {name}` goes on"
                        )));
                    }
                    let (session, is_settled) = (table.describe(&name)?, until_settled && table.is_settled(&name));
                    let entry = table.entry(&name)?;
                    let now = (entry.changes, session, entry.draft.clone());
                    let is_due = is_settled || since.elapsed() >= TIP_POLL_INTERVAL || requester.has_left();
                    Ok((is_due || seen.as_ref() != Some(&now)).then(|| (now, entry.scene.clone(), is_settled)))
                };
                look().transpose()
            })?;
            let has_changed = seen.as_ref().is_none_or(|seen| seen.0 != now.0);
            let conversation = match scene {
                Some(scene) => has_changed.then_some(scene),
                None if self.has_news(&name, &mut cursor) || has_changed => {
                    Some(Conversation::of(&self.log(&name)?, Some(self.record(&name)?.depth)))
                }
                None => None,
            };
            if let Some(Conversation { entries }) = conversation {
                let from = told.iter().zip(&entries).take_while(|(a, b)| Arc::ptr_eq(a, b) || a == b).count();
                if seen.is_none() || from < told.len().max(entries.len()) {
                    tell(SessionNews::Entries {
                        from,
                        entries: entries[from..].iter().map(|entry| (**entry).clone()).collect(),
                    });
                }
                told = entries;
            }
            if seen.as_ref().is_none_or(|seen| seen.2 != now.2) {
                tell(SessionNews::Draft { text: now.2.clone() });
            }
            if seen.as_ref().is_none_or(|seen| seen.1 != now.1) {
                tell(SessionNews::State { session: now.1.clone().into() });
            }
            if is_settled || requester.has_left() {
                return Ok(now.1);
            }
            seen = Some(now);
        }
    }
}
