//! The names that point into the commit graph, and quick ways through that graph.

use rusqlite::{Connection, OptionalExtension, Params, Row, params};

use super::index::{Json, json};
use crate::effect::EffectKind;
use crate::model::{Order, Response};
use crate::{Commit, Error, Event, Id, OsText, Result};

#[derive(Clone, Debug, PartialEq)]
pub struct BranchRef {
    pub name: String,
    pub tip: Id,
    /// A child of the tip that holds later work but is no step of the history.
    pub saved: Option<Id>,
    /// Events since the tip, which the next step will carry.
    pub pending: Vec<Event>,
    pub is_paused: bool,
    /// What its agent was told since its last commit.
    pub orders: Vec<Order>,
    /// The tip's, or one that allows less.
    pub policy: Id,
    /// The journal's cursor when it was made.
    pub since: u64,
}

impl BranchRef {
    pub fn new(name: String, tip: Id, policy: Id, since: u64) -> Self {
        Self { name, tip, saved: None, pending: Vec::new(), is_paused: false, orders: Vec::new(), policy, since }
    }

    /// SQLite has no checksums. The lists go in as they are stored, which a later version may write differently.
    fn seal(&self, pending: &str, orders: &str) -> Id {
        Id::of(
            json(&(&self.name, self.tip, self.saved, pending, self.is_paused, orders, self.policy, self.since))
                .as_bytes(),
        )
    }

    /// The commit that holds the most of its work.
    pub fn latest(&self) -> Id {
        self.saved.unwrap_or(self.tip)
    }

    /// At a commit that holds all of its work so far.
    pub fn moved_to(&self, tip: Id) -> Self {
        Self { is_paused: self.is_paused, ..Self::new(self.name.clone(), tip, self.policy, self.since) }
    }
}

/// A client that must be asked about some of a branch's effects, whether or not it is still there.
#[derive(Clone, Debug, PartialEq)]
pub struct Handler {
    pub name: String,
    pub effects: Vec<EffectKind>,
}

/// A commit's place in the graph, without its events.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lineage {
    pub id: Id,
    pub parent: Option<Id>,
    pub step: u64,
    pub files: Id,
}

/// A commit whose changes a real folder has.
#[derive(Clone, Debug, PartialEq)]
pub struct Application {
    pub id: Id,
    /// Empty for a commit that was taken from the folder. `None` if it is from no branch, or that branch was deleted.
    pub branch: Option<String>,
    /// Empty once its changes have been taken back.
    pub folder: OsText,
}

/// A view of the refs inside one transaction.
pub struct Refs<'a>(pub(crate) &'a Connection);

fn lineage_of(row: &Row) -> rusqlite::Result<Lineage> {
    Ok(Lineage { id: row.get(0)?, parent: row.get(1)?, step: row.get::<_, i64>(2)? as u64, files: row.get(3)? })
}

impl Refs<'_> {
    pub(crate) fn rows<T>(
        &self,
        sql: &str,
        params: impl Params,
        read: fn(&Row) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>> {
        Ok(self.0.prepare_cached(sql)?.query_map(params, read)?.collect::<rusqlite::Result<_>>()?)
    }

    pub(crate) fn exists(&self, sql: &str, params: impl Params) -> Result<bool> {
        Ok(self.0.prepare_cached(sql)?.exists(params)?)
    }

    pub(crate) fn run(&self, sql: &str, params: impl Params) -> Result<()> {
        self.0.prepare_cached(sql)?.execute(params)?;
        Ok(())
    }

    fn branches_where(&self, condition: &str, params: impl Params) -> Result<Vec<BranchRef>> {
        let sql =
            format!("SELECT name, tip, saved, pending, paused, orders, policy, since, seal FROM branches {condition}");
        let rows = self.rows(&sql, params, |row| {
            let branch = BranchRef {
                name: row.get(0)?,
                tip: row.get(1)?,
                saved: row.get(2)?,
                pending: row.get::<_, Json<_>>(3)?.0,
                is_paused: row.get(4)?,
                orders: row.get::<_, Json<_>>(5)?.0,
                policy: row.get(6)?,
                since: row.get::<_, i64>(7)?.cast_unsigned(),
            };
            let seal: Id = row.get(8)?;
            let is_intact = branch.seal(row.get_ref(3)?.as_str()?, row.get_ref(5)?.as_str()?) == seal;
            Ok((branch, is_intact))
        })?;
        let damaged =
            |branch: &BranchRef| Error::DamagedIndex(format!("the row of the branch {} is altered", branch.name));
        rows.into_iter().map(|(branch, is_intact)| if is_intact { Ok(branch) } else { Err(damaged(&branch)) }).collect()
    }

    pub fn branches(&self) -> Result<Vec<BranchRef>> {
        self.branches_where("ORDER BY name", [])
    }

    pub fn branch(&self, name: &str) -> Result<Option<BranchRef>> {
        Ok(self.branches_where("WHERE name = ?", [name])?.pop())
    }

    pub fn set_branch(&self, branch: &BranchRef) -> Result<()> {
        let BranchRef { name, tip, saved, pending, is_paused, orders, policy, since } = branch;
        let (pending, orders) = (json(pending), json(orders));
        let seal = branch.seal(&pending, &orders);
        let row = params![name, tip, saved, pending, is_paused, orders, policy, since.cast_signed(), seal];
        self.run("REPLACE INTO branches VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", row)
    }

    pub fn add_branch(&self, branch: &BranchRef, handlers: &[Handler]) -> Result<()> {
        handlers.iter().try_for_each(|handler| self.add_handler(&branch.name, handler))?;
        self.set_branch(branch)
    }

    /// What was said of a commit after it was made, oldest first.
    pub fn notes(&self, id: Id) -> Result<Vec<Event>> {
        self.rows("SELECT event FROM notes WHERE id = ? ORDER BY rowid", [id], |row| Ok(row.get::<_, Json<_>>(0)?.0))
    }

    pub fn add_note(&self, id: Id, event: &Event) -> Result<()> {
        self.run("INSERT INTO notes VALUES (?, ?)", params![id, json(event)])
    }

    /// Oldest first.
    pub fn handlers(&self, branch: &str) -> Result<Vec<Handler>> {
        self.rows("SELECT name, effects FROM handlers WHERE branch = ? ORDER BY rowid", [branch], |row| {
            Ok(Handler { name: row.get(0)?, effects: row.get::<_, Json<_>>(1)?.0 })
        })
    }

    pub fn has_handler(&self, name: &str) -> Result<bool> {
        self.exists("SELECT 1 FROM handlers WHERE name = ?", [name])
    }

    pub fn add_handler(&self, branch: &str, Handler { name, effects }: &Handler) -> Result<()> {
        self.run(
            "INSERT INTO handlers VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET effects = excluded.effects",
            [branch, name, &json(effects)],
        )
    }

    /// Returns the branches that had it.
    pub fn remove_handler(&self, name: &str) -> Result<Vec<String>> {
        self.rows("DELETE FROM handlers WHERE name = ? RETURNING branch", [name], |row| row.get(0))
    }

    /// Whether the undo action has run for the effect at this place among a commit's.
    pub fn is_compensated(&self, id: Id, place: u32) -> Result<bool> {
        self.exists("SELECT 1 FROM compensated WHERE id = ? AND place = ?", params![id, place])
    }

    pub fn set_compensated(&self, id: Id, place: u32) -> Result<()> {
        self.run("INSERT OR IGNORE INTO compensated VALUES (?, ?)", params![id, place])
    }

    /// Keeps a model's response that children of the commit `after` caught half delivered, for as long as that commit.
    pub fn add_answer(&self, name: Id, after: Id, response: &Response) -> Result<()> {
        self.run("INSERT OR IGNORE INTO answers VALUES (?, ?, ?)", params![name, after, json(response)])
    }

    pub fn answer(&self, name: Id) -> Result<Option<Response>> {
        let found = self.rows("SELECT response FROM answers WHERE name = ?", [name], |row| row.get(0))?.pop();
        Ok(found.map(|Json(response)| response))
    }

    /// Each with its name, and the commit that it is kept for.
    pub fn answers(&self) -> Result<Vec<(Id, Id, Response)>> {
        self.rows("SELECT name, after, response FROM answers", [], |row| {
            Ok((row.get(0)?, row.get(1)?, row.get::<_, Json<_>>(2)?.0))
        })
    }

    pub fn delete_branch(&self, name: &str) -> Result<()> {
        // The next branch of this name has nothing to do with what this one applied.
        self.run("UPDATE applied SET branch = NULL WHERE branch = ?", [name])?;
        self.run("DELETE FROM handlers WHERE branch = ?", [name])?;
        self.run("DELETE FROM branches WHERE name = ?", [name])
    }

    /// Notes the tip that a rollback or discard leaves behind.
    pub fn abandon(&self, branch: &BranchRef) -> Result<()> {
        self.run("INSERT INTO abandoned VALUES (?, ?, unixepoch())", params![branch.name, branch.tip])
    }

    /// The tips that were left behind after a time, in seconds since the epoch.
    pub fn abandoned_after(&self, time: i64) -> Result<Vec<Id>> {
        self.rows("SELECT tip FROM abandoned WHERE time > ?", [time], |row| row.get(0))
    }

    /// The tips that a branch of this name has left behind, newest first.
    pub fn abandoned_by(&self, name: &str) -> Result<Vec<Id>> {
        self.rows("SELECT tip FROM abandoned WHERE branch = ? ORDER BY rowid DESC", [name], |row| row.get(0))
    }

    /// Forgets all that names one of these commits, none of which may be a branch's.
    pub fn remove_commits(&self, ids: &[Id]) -> Result<()> {
        ids.iter().try_for_each(|id| self.run("DELETE FROM commits WHERE id = ?", [id]))?;
        self.run("DELETE FROM abandoned WHERE tip NOT IN (SELECT id FROM commits)", [])?;
        self.run("DELETE FROM answers WHERE after NOT IN (SELECT id FROM commits)", [])?;
        self.run("DELETE FROM notes WHERE id NOT IN (SELECT id FROM commits)", [])?;
        self.run("DELETE FROM thinned WHERE id NOT IN (SELECT id FROM commits)", [])?;
        self.run("DELETE FROM uncompacted WHERE id NOT IN (SELECT id FROM commits)", [])?;
        self.run("DELETE FROM pulled WHERE id NOT IN (SELECT id FROM commits)", [])?;
        self.run("DELETE FROM damaged WHERE id NOT IN (SELECT id FROM objects)", [])?;
        self.run("DELETE FROM compensated WHERE id NOT IN (SELECT id FROM commits)", [])?;
        self.run("DELETE FROM applied WHERE id NOT IN (SELECT id FROM commits)", [])
    }

    pub fn add_commit(&self, id: Id, commit: &Commit) -> Result<()> {
        let row = params![id, commit.parents.first(), commit.step as i64, commit.files];
        let is_new = self.0.prepare_cached("INSERT OR IGNORE INTO commits VALUES (?, ?, ?, ?)")?.execute(row)? == 1;
        if is_new && commit.processes.is_some() { self.run("INSERT INTO uncompacted VALUES (?)", [id]) } else { Ok(()) }
    }

    pub fn commits(&self) -> Result<Vec<Lineage>> {
        self.rows("SELECT id, parent, step, files FROM commits", [], lineage_of)
    }

    pub fn lineage(&self, id: Id) -> Result<Lineage> {
        let mut query = self.0.prepare_cached("SELECT id, parent, step, files FROM commits WHERE id = ?")?;
        query.query_row([id], lineage_of).optional()?.ok_or(Error::Missing(id))
    }

    /// The nearest of `id` and its first parents that `wanted` accepts.
    pub fn ancestor(&self, id: Id, mut wanted: impl FnMut(&Lineage) -> bool) -> Result<Option<Lineage>> {
        let mut next = Some(id);
        while let Some(id) = next {
            let lineage = self.lineage(id)?;
            if wanted(&lineage) {
                return Ok(Some(lineage));
            }
            next = lineage.parent;
        }
        Ok(None)
    }

    /// Up to ten commits whose ids start with these hex digits.
    pub fn commits_starting(&self, prefix: &str) -> Result<Vec<Id>> {
        let bounds = (format!("{prefix:0<64}").parse::<Id>(), format!("{prefix:f<64}").parse::<Id>());
        let (Ok(low), Ok(high)) = bounds else { return Ok(Vec::new()) };
        self.rows("SELECT id FROM commits WHERE id BETWEEN ? AND ? LIMIT 10", [low, high], |row| row.get(0))
    }

    /// What was applied from the history that starts at the commit `origin`, newest first.
    pub fn applications(&self, origin: Id) -> Result<Vec<Application>> {
        self.rows("SELECT id, branch, folder FROM applied WHERE origin = ? ORDER BY rowid DESC", [origin], |row| {
            Ok(Application {
                id: row.get(0)?,
                branch: row.get(1)?,
                folder: OsText::from_bytes(row.get::<_, Vec<u8>>(2)?),
            })
        })
    }

    pub fn is_applied(&self, id: Id) -> Result<bool> {
        self.exists("SELECT 1 FROM applied WHERE id = ?", [id])
    }

    /// The first commit of each history that something was applied from.
    pub fn applied_origins(&self) -> Result<Vec<Id>> {
        self.rows("SELECT DISTINCT origin FROM applied", [], |row| row.get(0))
    }

    /// What each `apply` that hasn't ended has set out to do, by name, unless that is damaged.
    pub fn intents(&self) -> Result<Vec<(String, Option<Vec<u8>>)>> {
        self.rows("SELECT name, intent, seal FROM applying ORDER BY rowid DESC", [], |row| {
            let (name, intent, seal): (_, Vec<u8>, Id) = row.try_into()?;
            Ok((name, (Id::of(&intent) == seal).then_some(intent)))
        })
    }

    pub fn set_intent(&self, name: &str, intent: Option<&[u8]>) -> Result<()> {
        match intent {
            Some(intent) => self.run("REPLACE INTO applying VALUES (?, ?, ?)", params![name, intent, Id::of(intent)]),
            None => self.run("DELETE FROM applying WHERE name = ?", [name]),
        }
    }

    pub fn setting(&self, name: &str) -> Result<Option<String>> {
        Ok(self.rows("SELECT value FROM settings WHERE name = ?", [name], |row| row.get(0))?.pop())
    }

    pub fn set_setting(&self, name: &str, value: Option<&str>) -> Result<()> {
        match value {
            Some(value) => self.run("REPLACE INTO settings VALUES (?, ?)", [name, value]),
            None => self.run("DELETE FROM settings WHERE name = ?", [name]),
        }
    }

    /// Notes that a folder no longer has its changes, nor those that were applied from its branch before.
    pub fn withdraw_application(&self, origin: Id, Application { id, branch, folder }: &Application) -> Result<()> {
        self.run(
            "UPDATE applied SET folder = x'' WHERE origin = ? AND folder = ? AND (id = ? OR branch = nullif(?, ''))",
            params![origin, folder.bytes(), id, branch],
        )
    }

    pub fn add_application(&self, origin: Id, application: &Application) -> Result<()> {
        let Application { id, branch, folder } = application;
        self.run("INSERT INTO applied VALUES (?, ?, ?, ?)", params![origin, branch, id, folder.bytes()])
    }
}
