//! The SQLite database that says where objects lie and what the refs are.

use std::path::Path;

use rusqlite::{Connection, OpenFlags, OptionalExtension, params};

use crate::pack::Location;
use crate::{Id, Result};

const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS packs (number INTEGER PRIMARY KEY, length INTEGER NOT NULL);
    CREATE TABLE IF NOT EXISTS objects (
        id BLOB PRIMARY KEY, pack INTEGER NOT NULL, offset INTEGER NOT NULL,
        stored INTEGER NOT NULL, size INTEGER NOT NULL) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS commits (
        id BLOB PRIMARY KEY, parent BLOB, step INTEGER NOT NULL, files BLOB NOT NULL) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS branches (
        name TEXT PRIMARY KEY, tip BLOB NOT NULL, saved BLOB, pending TEXT NOT NULL) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS abandoned (branch TEXT NOT NULL, tip BLOB NOT NULL, time INTEGER NOT NULL);
    CREATE TABLE IF NOT EXISTS applied (origin BLOB NOT NULL, branch TEXT, id BLOB NOT NULL);";

/// With `unix-excl` the log's index is in memory and not in a file, so a store on a full disk still opens.
pub(crate) fn connect(path: &Path) -> Result<Connection> {
    let connection = Connection::open_with_flags_and_vfs(path, OpenFlags::default(), "unix-excl")?;
    connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA temp_store = MEMORY;")?;
    connection.set_prepared_statement_cache_capacity(32);
    Ok(connection)
}

pub(crate) fn create(connection: &Connection) -> Result<()> {
    Ok(connection.execute_batch(&format!("BEGIN; {SCHEMA} COMMIT;"))?)
}

pub(crate) fn locate(connection: &Connection, id: Id) -> Result<Option<Location>> {
    let mut query = connection.prepare_cached("SELECT pack, offset, stored, size FROM objects WHERE id = ?")?;
    let found = query.query_row([id], |row| {
        let offset = row.get::<_, i64>(1)? as u64;
        Ok(Location { pack: row.get(0)?, offset, stored: row.get(2)?, size: row.get(3)? })
    });
    Ok(found.optional()?)
}

pub(crate) fn add_object(connection: &Connection, id: Id, at: Location) -> Result<()> {
    let mut insert = connection.prepare_cached("INSERT OR IGNORE INTO objects VALUES (?, ?, ?, ?, ?)")?;
    insert.execute(params![id, at.pack, at.offset as i64, at.stored, at.size])?;
    Ok(())
}

pub(crate) fn set_pack_length(connection: &Connection, number: u32, length: u64) -> Result<()> {
    connection.prepare_cached("REPLACE INTO packs VALUES (?, ?)")?.execute(params![number, length as i64])?;
    Ok(())
}

pub(crate) fn pack_lengths(connection: &Connection) -> Result<Vec<(u32, u64)>> {
    let mut query = connection.prepare("SELECT number, length FROM packs ORDER BY number")?;
    let rows = query.query_map([], |row| Ok((row.get(0)?, row.get::<_, i64>(1)? as u64)))?;
    Ok(rows.collect::<rusqlite::Result<_>>()?)
}

pub(crate) fn all_objects(connection: &Connection) -> Result<Vec<Id>> {
    let mut query = connection.prepare("SELECT id FROM objects ORDER BY pack, offset")?;
    Ok(query.query_map([], |row| row.get(0))?.collect::<rusqlite::Result<_>>()?)
}

/// What SQLite's own check finds wrong.
pub(crate) fn faults(connection: &Connection) -> Result<Vec<String>> {
    let mut query = connection.prepare("PRAGMA integrity_check")?;
    let lines: Vec<String> = query.query_map([], |row| row.get(0))?.collect::<rusqlite::Result<_>>()?;
    Ok(lines.into_iter().filter(|line| line != "ok").collect())
}
