//! Finds an ordinary user's subordinate ids, and has `newuidmap` and `newgidmap` map them.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, bail, ensure};
use coppice_trace::{IdRange, Subordinates};
use rustix::process::{getegid, geteuid};

use crate::privileges::enter_mapped_by;

/// What distributions give each user.
const USUAL_COUNT: u64 = 65_536;
const USUAL_FIRST: u64 = 100_000;
const TABLES: [&str; 2] = ["/etc/subuid", "/etc/subgid"];
const PROGRAMS: [&str; 2] = ["newuidmap", "newgidmap"];

/// Each line's owner, first id and end.
fn lines(table: &str) -> impl Iterator<Item = (&str, u64, u64)> {
    table.lines().filter_map(|line| {
        let [owner, first, count] = Vec::from_iter(line.trim().split(':'))[..] else { return None };
        let (first, count) = (u64::from(first.parse::<u32>().ok()?), u64::from(count.parse::<u32>().ok()?));
        Some((owner, first, (first + count).min(u32::MAX.into())))
    })
}

/// The longest run of ids that these owners have. The kernel maps no id twice, so `own` ends a run.
fn longest(table: &str, owners: &[String], own: u32) -> Option<Subordinates> {
    let theirs = lines(table).filter(|(owner, ..)| owners.iter().any(|name| name == owner));
    let (mut spans, mut runs) = (Vec::from_iter(theirs.map(|(_, first, end)| (first, end))), Vec::<(u64, u64)>::new());
    spans.sort_unstable();
    for (first, end) in spans {
        match runs.last_mut() {
            Some(last) if first <= last.1 => last.1 = last.1.max(end),
            _ => runs.push((first, end)),
        }
    }
    // Nor is the host's root ever one of them.
    let around_own =
        |(first, end): (u64, u64)| [(first.max(1), end.min(own.into())), (first.max(u64::from(own) + 1), end)];
    let runs = runs.into_iter().flat_map(around_own).filter(|(first, end)| first < end);
    let (first, end) = runs.rev().max_by_key(|(first, end)| end - first)?;
    Some(Subordinates { own, first: first as u32, count: (end - first) as u32 })
}

fn account() -> Option<String> {
    coppice_policy::account().map(|account| account.name)
}

fn table(path: &str) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned()
}

fn find() -> Result<IdRange> {
    let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
    let owners = Vec::from_iter(account().into_iter().chain([uid.to_string()]));
    let of = |path, own| {
        longest(&table(path), &owners, own).with_context(|| format!("{path} has no range for {}", owners[0]))
    };
    Ok(IdRange { uids: of(TABLES[0], uid)?, gids: of(TABLES[1], gid)? })
}

fn program(name: &str) -> Result<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).filter(|folder| folder.is_absolute()).chain(["/usr/bin".into()]);
    let mut places = folders.map(|folder| folder.join(name));
    places.find(|place| place.is_file()).with_context(|| format!("{name} isn't installed"))
}

fn is_under_no_new_privs() -> bool {
    rustix::thread::no_new_privs().unwrap_or(false)
}

/// Moves this process to a user namespace that has the user's own ids and subordinate ones, all under the host's numbers.
/// After a failure it is where it was.
pub(crate) fn enter() -> Result<IdRange> {
    let range = find()?;
    let programs = [program(PROGRAMS[0])?, program(PROGRAMS[1])?];
    ensure!(!is_under_no_new_privs(), "no_new_privs is set, under which newuidmap gains no privilege");
    enter_mapped_by(|pid| {
        let start = |program: &Path, Subordinates { own, first, count }| {
            let mut command = Command::new(program);
            command.arg(pid.to_string()).args([own, own, 1, first, first, count].map(|id| id.to_string()));
            command.env_clear().stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()
        };
        let running = [start(&programs[0], range.uids), start(&programs[1], range.gids)];
        for (name, ended) in PROGRAMS.into_iter().zip(running.map(|child| child?.wait_with_output())) {
            let ended = ended.map_err(|error| anyhow!("{name} can't be run: {error}"))?;
            if !ended.status.success() {
                bail!("{name} failed: {}", String::from_utf8_lossy(&ended.stderr).trim());
            }
        }
        Ok(())
    })?;
    Ok(range)
}

/// What this user has to do in order to have subordinate ids, or with `needs_more` to have as many as is usual.
pub fn advice_on_subordinate_ids(needs_more: bool) -> String {
    if geteuid().is_root() {
        return "start coppice outside this user namespace, or give that more ids, as `unshare --map-auto` does"
            .to_owned();
    }
    let mut steps = Vec::new();
    if PROGRAMS.into_iter().any(|name| program(name).is_err()) {
        steps
            .push("install newuidmap and newgidmap:\n  sudo apt install uidmap    # shadow-utils on Fedora".to_owned());
    }
    if needs_more || find().is_err() {
        let tables = TABLES.map(table);
        let first = tables.iter().flat_map(|table| lines(table)).map(|(.., end)| end).fold(USUAL_FIRST, u64::max);
        let last = first + USUAL_COUNT - 1;
        steps.push(match account() {
            Some(name) => format!(
                "give yourself a range:\n  sudo usermod --add-subuids {first}-{last} --add-subgids {first}-{last} {name}"
            ),
            None => format!("get an account in /etc/passwd for uid {}, and a range for it", geteuid().as_raw()),
        });
    }
    if is_under_no_new_privs() {
        steps.push(
            "start coppice without no_new_privs: in a systemd unit remove NoNewPrivileges=, and in a container the option \
             no-new-privileges"
                .to_owned(),
        );
    }
    if steps.is_empty() {
        steps.push(
            "see that newuidmap and newgidmap are set-uid root on a filesystem without nosuid, that coppice runs under your \
             primary group, and that any container around it has the ids of your range"
                .to_owned(),
        );
    }
    steps.join("\nand ") + "\nThen run `coppice daemon stop`"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_run_of_a_users_lines_is_their_range() {
        let range = |table| {
            longest(table, &["ann".to_owned(), "1000".to_owned()], 1000).map(|range| (range.first, range.count))
        };
        assert_eq!(range("bob:100000:65536\nann:200000:10\n1000:300000:20\n"), Some((300_000, 20)));
        assert_eq!(range("ann:200010:15\n# note\nann:300000:20\nann:200000:10"), Some((200_000, 25)));
        assert_eq!(range("ann:0:65536"), Some((1001, 64_535)));
        assert_eq!(range("ann:4294967290:100"), Some((4_294_967_290, 5)));
        assert_eq!(range("anna:100000:65536\nann:100000:0\nann:x:1\nann:1000:1\nann:5"), None);
    }
}
