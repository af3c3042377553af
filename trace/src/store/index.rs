//! The SQLite database that says where objects lie and what the refs are.

use std::collections::HashSet;
use std::path::Path;

use rusqlite::types::{FromSql, FromSqlError, FromSqlResult, ValueRef};
use rusqlite::{Connection, OpenFlags, OptionalExtension, Row, params};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::pack::{HEADER, Location};
use crate::{Id, Refs, Result};

/// As a store of version 1 has it.
const SCHEMA: &str = "
    CREATE TABLE packs (
        number INTEGER PRIMARY KEY, length INTEGER NOT NULL, waste INTEGER NOT NULL DEFAULT 0);
    CREATE TABLE objects (
        id BLOB PRIMARY KEY, pack INTEGER NOT NULL, offset INTEGER NOT NULL,
        stored INTEGER NOT NULL, size INTEGER NOT NULL) WITHOUT ROWID;
    CREATE TABLE commits (
        id BLOB PRIMARY KEY, parent BLOB, step INTEGER NOT NULL, files BLOB NOT NULL) WITHOUT ROWID;
    CREATE TABLE branches (
        name TEXT PRIMARY KEY, tip BLOB NOT NULL, saved BLOB, pending TEXT NOT NULL,
        paused INTEGER NOT NULL, orders TEXT NOT NULL, policy BLOB NOT NULL, since INTEGER NOT NULL,
        seal BLOB NOT NULL) WITHOUT ROWID;
    CREATE TABLE handlers (
        branch TEXT NOT NULL, name TEXT NOT NULL, effects TEXT NOT NULL, PRIMARY KEY (branch, name));
    CREATE TABLE compensated (
        id BLOB NOT NULL, place INTEGER NOT NULL, PRIMARY KEY (id, place)) WITHOUT ROWID;
    CREATE TABLE answers (name BLOB PRIMARY KEY, after BLOB NOT NULL, response TEXT NOT NULL);
    CREATE TABLE notes (id BLOB NOT NULL, event TEXT NOT NULL);
    CREATE INDEX notes_by_commit ON notes (id);
    CREATE TABLE abandoned (branch TEXT NOT NULL, tip BLOB NOT NULL, time INTEGER NOT NULL);
    CREATE TABLE applied (origin BLOB NOT NULL, branch TEXT, id BLOB NOT NULL, folder BLOB NOT NULL);
    CREATE TABLE images (name TEXT PRIMARY KEY, stamp BLOB NOT NULL, id BLOB NOT NULL) WITHOUT ROWID;
    CREATE TABLE pulled (id BLOB PRIMARY KEY, receipt BLOB NOT NULL, policy BLOB) WITHOUT ROWID;
    CREATE TABLE applying (name TEXT PRIMARY KEY, intent BLOB NOT NULL, seal BLOB NOT NULL);
    CREATE TABLE damaged (id BLOB PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;";

/// Version 1 freed nothing unasked, so the time for which what it abandoned is kept starts anew.
const TO_VERSION_2: &str = "
    CREATE TABLE deltas (id BLOB NOT NULL, base BLOB NOT NULL, PRIMARY KEY (id, base)) WITHOUT ROWID;
    CREATE INDEX deltas_by_base ON deltas (base);
    CREATE TABLE uncompacted (id BLOB NOT NULL);
    CREATE TABLE thinned (id BLOB PRIMARY KEY) WITHOUT ROWID;
    INSERT INTO uncompacted SELECT id FROM commits ORDER BY step;
    UPDATE abandoned SET time = unixepoch();";

/// A value in a column of text.
pub(crate) struct Json<T>(pub T);

pub(crate) fn json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("stored types have only string keys")
}

impl<T: DeserializeOwned> FromSql for Json<T> {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        serde_json::from_str(value.as_str()?).map(Self).map_err(FromSqlError::other)
    }
}

/// With `unix-excl` the log's index is in memory and not in a file, so a store on a full disk still opens.
pub(crate) fn connect(path: &Path) -> Result<Connection> {
    let connection = Connection::open_with_flags_and_vfs(path, OpenFlags::default(), "unix-excl")?;
    connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA temp_store = MEMORY;")?;
    connection.set_prepared_statement_cache_capacity(64);
    Ok(connection)
}

pub(crate) fn create(connection: &Connection) -> Result<()> {
    connection.execute_batch(SCHEMA)?;
    migrate(connection)
}

pub(crate) fn is_outdated(connection: &Connection) -> Result<bool> {
    Ok(!connection.table_exists(None, "deltas")?)
}

pub(crate) fn migrate(connection: &Connection) -> Result<()> {
    Ok(connection.execute_batch(TO_VERSION_2)?)
}

/// Each table and index, as SQLite has its definition. A new database has none.
pub(crate) fn schema(connection: &Connection) -> Result<Vec<String>> {
    let mut query = connection.prepare("SELECT sql FROM sqlite_schema WHERE sql IS NOT NULL ORDER BY name")?;
    Ok(query.query_map([], |row| row.get(0))?.collect::<rusqlite::Result<_>>()?)
}

fn location_in(row: &Row) -> rusqlite::Result<Location> {
    Ok(Location { pack: row.get(0)?, offset: row.get::<_, i64>(1)? as u64, stored: row.get(2)?, size: row.get(3)? })
}

pub(crate) fn locate(connection: &Connection, id: Id) -> Result<Option<Location>> {
    let mut query = connection.prepare_cached("SELECT pack, offset, stored, size FROM objects WHERE id = ?")?;
    Ok(query.query_row([id], location_in).optional()?)
}

/// False if the object is there already.
pub(crate) fn add_object(connection: &Connection, id: Id, at: Location) -> Result<bool> {
    let mut insert = connection.prepare_cached("INSERT OR IGNORE INTO objects VALUES (?, ?, ?, ?, ?)")?;
    Ok(insert.execute(params![id, at.pack, at.offset as i64, at.stored, at.size])? == 1)
}

pub(crate) fn add_bases(connection: &Connection, id: Id, bases: &[Id]) -> Result<()> {
    for base in bases {
        connection.prepare_cached("INSERT OR IGNORE INTO deltas VALUES (?, ?)")?.execute([id, *base])?;
    }
    Ok(())
}

/// Only a delta has any.
pub(crate) fn bases_of(connection: &Connection, id: Id) -> Result<Vec<Id>> {
    Refs(connection).rows("SELECT base FROM deltas WHERE id = ?", [id], |row| row.get(0))
}

pub(crate) fn is_base(connection: &Connection, id: Id) -> Result<bool> {
    Refs(connection).exists("SELECT 1 FROM deltas WHERE base = ?", [id])
}

/// Each delta with each of its bases.
pub(crate) fn all_deltas(connection: &Connection) -> Result<Vec<(Id, Id)>> {
    Refs(connection).rows("SELECT id, base FROM deltas", [], |row| row.try_into())
}

pub(crate) fn add_waste(connection: &Connection, pack: u32, bytes: u64) -> Result<()> {
    let mut count = connection.prepare_cached("UPDATE packs SET waste = waste + ? WHERE number = ?")?;
    count.execute(params![bytes as i64, pack])?;
    Ok(())
}

/// Returns where it was. Its record counts as waste from now on.
pub(crate) fn remove_object(connection: &Connection, id: Id) -> Result<Option<Location>> {
    let mut delete =
        connection.prepare_cached("DELETE FROM objects WHERE id = ? RETURNING pack, offset, stored, size")?;
    let Some(location) = delete.query_row([id], location_in).optional()? else { return Ok(None) };
    connection.prepare_cached("DELETE FROM deltas WHERE id = ?")?.execute([id])?;
    add_waste(connection, location.pack, location.record_bytes()).map(|()| Some(location))
}

pub(crate) fn set_pack_length(connection: &Connection, number: u32, length: u64) -> Result<()> {
    let upsert = "INSERT INTO packs (number, length) VALUES (?1, ?2) ON CONFLICT DO UPDATE SET length = ?2";
    connection.prepare_cached(upsert)?.execute(params![number, length as i64])?;
    Ok(())
}

pub(crate) fn remove_pack(connection: &Connection, number: u32) -> Result<()> {
    connection.execute("DELETE FROM packs WHERE number = ?", [number])?;
    Ok(())
}

pub(crate) struct Extent {
    pub number: u32,
    pub length: u64,
    /// The bytes of records that were removed.
    pub waste: u64,
}

impl Extent {
    /// Whether its objects and its waste add up to its length.
    pub fn is_accounted_for(&self, objects: &[(Id, Location)]) -> bool {
        let in_use: u64 = objects.iter().map(|(_, location)| location.record_bytes()).sum();
        self.waste.checked_add(in_use + HEADER.len() as u64) == Some(self.length)
    }
}

pub(crate) fn packs(connection: &Connection) -> Result<Vec<Extent>> {
    let mut query = connection.prepare("SELECT number, length, waste FROM packs ORDER BY number")?;
    let rows = query.query_map([], |row| {
        let (number, length, waste): (_, i64, i64) = row.try_into()?;
        Ok(Extent { number, length: length as u64, waste: waste as u64 })
    })?;
    Ok(rows.collect::<rusqlite::Result<_>>()?)
}

/// Where the last object of a pack ends. This reads every row.
pub(crate) fn end_of_objects(connection: &Connection, pack: u32) -> Result<u64> {
    let query = "SELECT coalesce(max(offset + stored), 0) FROM objects WHERE pack = ?";
    Ok(connection.query_row(query, [pack], |row| row.get::<_, i64>(0))? as u64)
}

pub(crate) fn damaged(connection: &Connection) -> Result<HashSet<Id>> {
    Ok(connection
        .prepare("SELECT id FROM damaged")?
        .query_map([], |row| row.get(0))?
        .collect::<rusqlite::Result<_>>()?)
}

pub(crate) fn set_damaged(connection: &Connection, id: Id, is_damaged: bool) -> Result<()> {
    let change = if is_damaged { "REPLACE INTO damaged VALUES (?)" } else { "DELETE FROM damaged WHERE id = ?" };
    connection.prepare_cached(change)?.execute([id])?;
    Ok(())
}

pub(crate) fn all_objects(connection: &Connection) -> Result<Vec<(Id, Location)>> {
    let mut query = connection.prepare("SELECT pack, offset, stored, size, id FROM objects ORDER BY pack, offset")?;
    Ok(query.query_map([], |row| Ok((row.get(4)?, location_in(row)?)))?.collect::<rusqlite::Result<_>>()?)
}

/// In the order of their places. This reads every row.
pub(crate) fn objects_in(connection: &Connection, pack: u32) -> Result<Vec<(Id, Location)>> {
    let query = "SELECT pack, offset, stored, size, id FROM objects WHERE pack = ? ORDER BY offset";
    Refs(connection).rows(query, [pack], |row| Ok((row.get(4)?, location_in(row)?)))
}

/// What SQLite's own check finds wrong, and whether the tables are this version's.
pub(crate) fn faults(connection: &Connection) -> Result<Vec<String>> {
    let mut query = connection.prepare("PRAGMA integrity_check")?;
    let lines: Vec<String> = query.query_map([], |row| row.get(0))?.collect::<rusqlite::Result<_>>()?;
    let fresh = Connection::open_in_memory()?;
    create(&fresh)?;
    let is_altered = schema(connection)? != schema(&fresh)?;
    Ok(lines
        .into_iter()
        .filter(|line| line != "ok")
        .chain(is_altered.then(|| "its tables are altered".to_owned()))
        .collect())
}
