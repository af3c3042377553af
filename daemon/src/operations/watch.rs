//! Sends the journal to a client, as it grows.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use coppice_machine::Caller;
use coppice_runtime::Error;
use coppice_runtime::api::{Update, Watch, Watched};
use coppice_trace::Event;

use crate::daemon::Daemon;
use crate::history::revisions::branch;

/// How often to look whether the client has left.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

pub fn watch(
    daemon: &Daemon,
    Watch { branches, from, only_new, no_follow }: Watch,
    caller: &dyn Caller,
) -> Result<Watched> {
    let starts = branches
        .iter()
        .filter(|_| from.is_none())
        .map(|name| Ok(branch(&daemon.store, name)?.since))
        .collect::<Result<Vec<_>>>()?;
    let mut cursor = match (from, starts.iter().min()) {
        (Some(0), _) => daemon.journal.start(),
        (Some(cursor), _) => cursor,
        (None, Some(first)) if !only_new => daemon.journal.start().max(*first),
        (None, _) => daemon.journal.end(),
    };
    caller.tell(Update::Watching { cursor });
    let mut may_be_over = true;
    loop {
        // Before the read, which then has all that they ever did.
        let is_gone = |name: &String| daemon.store.refs(|refs| refs.branch(name)).is_ok_and(|branch| branch.is_none());
        let is_over =
            no_follow || std::mem::take(&mut may_be_over) && !branches.is_empty() && branches.iter().all(is_gone);
        let has_stopped = daemon.branches.have_stopped();
        daemon.journal.read(&mut cursor, |notice| {
            ensure!(!caller.hung_up().is_set(), "the client left");
            let place = branches.iter().position(|name| *name == notice.branch);
            // An earlier branch may have had the same name.
            if branches.is_empty() || place.is_some_and(|place| starts.get(place) < Some(&notice.cursor)) {
                may_be_over |= notice.event == Event::Discarded;
                caller.tell(Update::Notice { notice: notice.into() });
                caller.await_room();
            }
            Ok(())
        })?;
        if is_over || caller.hung_up().is_set() {
            return Ok(Watched { cursor, rewritten: *daemon.rewritten.lock() });
        }
        if has_stopped {
            bail!(Error::failed("the daemon has stopped").hint(format!("--from {cursor} goes on from here")));
        }
        daemon.journal.await_more(cursor, POLL_INTERVAL);
    }
}
