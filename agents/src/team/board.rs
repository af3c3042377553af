//! Short findings and claims that every worker sees.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use anyhow::{Result, ensure};
use coppice_runtime::Id;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::common::excerpts::brief;

/// How many overlapping claims are looked up, so that a claim costs the same in a team of any size.
const MAX_OVERLAPS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
#[non_exhaustive]
pub enum EntryType {
    Observed,
    Fact,
    Fail,
    Claim,
    PatchSummary,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BoardEntry {
    /// From 1.
    pub id: usize,
    pub author: String,
    pub r#type: EntryType,
    /// One line.
    pub text: String,
    pub detail: Option<String>,
    /// A command that shows it, when it is run at `rev`.
    pub evidence: Option<String>,
    pub rev: Option<Id>,
    /// A claim's files, and when it expires.
    pub files: Vec<String>,
    pub until: Option<Timestamp>,
}

impl BoardEntry {
    pub(super) fn new(id: usize, author: String, r#type: EntryType, text: String) -> Self {
        Self { id, author, r#type, text, detail: None, evidence: None, rev: None, files: Vec::new(), until: None }
    }

    /// What a claim holds: its files, or else its words, so that it overlaps a claim in the same words.
    fn keys(&self) -> Vec<String> {
        if self.files.is_empty() {
            vec![format!("\0{}", self.text.to_lowercase().replace('/', " "))]
        } else {
            self.files.clone()
        }
    }
}

impl fmt::Display for BoardEntry {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let kind = serde_json::json!(self.r#type);
        write!(f, "e{} {} {} {}", self.id, self.author, kind.as_str().unwrap_or_default(), self.text)?;
        if !self.files.is_empty() {
            write!(f, " [files: {}]", brief(&self.files.join(","), 200))?;
        }
        let marks = [self.evidence.as_ref().map(|_| " [evidence]"), self.detail.as_ref().map(|_| " [detail]")];
        marks.into_iter().flatten().try_for_each(|mark| f.write_str(mark))
    }
}

/// Terms that must all be there, for each of several alternatives.
pub struct Query(Vec<Vec<String>>);

impl Query {
    /// Words and "phrases", joined by AND or by nothing, and those groups by OR.
    pub fn parse(text: &str) -> Result<Self> {
        ensure!(text.matches('"').count().is_multiple_of(2), "the query has a quote that isn't closed");
        let mut groups = vec![Vec::new()];
        for (place, part) in text.split('"').enumerate() {
            for term in if place % 2 == 1 { vec![part] } else { part.split_whitespace().collect() } {
                match term {
                    "OR" if place % 2 == 0 => groups.push(Vec::new()),
                    "AND" if place % 2 == 0 => {}
                    _ => groups.last_mut().into_iter().for_each(|group| group.push(term.to_lowercase())),
                }
            }
        }
        ensure!(
            groups.iter().all(|group| !group.is_empty()),
            "the query needs words, as in: parser AND FAIL OR \"token list\""
        );
        Ok(Self(groups))
    }
}

#[derive(Default)]
pub struct Board {
    pub entries: Vec<BoardEntry>,
    /// Each entry as it is searched.
    lowercase: Vec<String>,
    /// The claims that hold, by each of their paths and by when they expire.
    held: BTreeMap<String, BTreeSet<usize>>,
    expiries: BTreeSet<(Timestamp, usize)>,
}

impl Board {
    pub fn get(&self, id: usize) -> Option<&BoardEntry> {
        self.entries.get(id.checked_sub(1)?)
    }

    pub fn add(&mut self, entry: BoardEntry) {
        if let Some(until) = entry.until {
            entry.keys().into_iter().for_each(|key| _ = self.held.entry(key).or_default().insert(entry.id));
            self.expiries.insert((until, entry.id));
        }
        let more = entry.files.iter().chain(&entry.detail).chain(&entry.evidence);
        self.lowercase.push(more.fold(entry.to_string(), |text, more| text + "\n" + more).to_lowercase());
        self.entries.push(entry);
    }

    pub fn release(&mut self, id: usize) {
        let Some((entry, until)) = self.entries.get(id - 1).and_then(|entry| Some((entry, entry.until?))) else {
            return;
        };
        self.expiries.remove(&(until, id));
        for key in entry.keys() {
            if self.held.get_mut(&key).is_some_and(|holders| holders.remove(&id) && holders.is_empty()) {
                self.held.remove(&key);
            }
        }
    }

    pub fn claims(&self) -> impl Iterator<Item = &BoardEntry> {
        self.expiries.iter().map(|(_, id)| &self.entries[id - 1])
    }

    /// Others' claims on the same paths, on a folder above them or on something inside.
    pub fn overlaps(&self, claim: &BoardEntry) -> Vec<&BoardEntry> {
        let mut found = BTreeSet::new();
        for key in claim.keys() {
            let (folder, above) =
                (format!("{key}/"), key.match_indices('/').map(|(end, _)| &key[..end]).chain([&*key]));
            let inside = self.held.range(folder.clone()..).take_while(|(path, _)| path.starts_with(&folder));
            let holders =
                above.filter_map(|path| self.held.get(path)).chain(inside.map(|(_, holders)| holders)).flatten();
            found.extend(holders.filter(|id| self.entries[*id - 1].author != claim.author).take(MAX_OVERLAPS));
        }
        found.into_iter().take(MAX_OVERLAPS).map(|id: &usize| &self.entries[id - 1]).collect()
    }

    pub fn search(&self, Query(groups): &Query) -> Vec<&BoardEntry> {
        let matches = |text: &String| groups.iter().any(|terms| terms.iter().all(|term| text.contains(term)));
        self.entries.iter().zip(&self.lowercase).filter(|(_, text)| matches(text)).map(|(entry, _)| entry).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claim(id: usize, text: &str, files: &[&str]) -> BoardEntry {
        let files = files.iter().map(|file| file.to_string()).collect();
        BoardEntry {
            files,
            until: Some(Timestamp::MAX),
            ..BoardEntry::new(id, format!("w{id}"), EntryType::Claim, text.into())
        }
    }

    fn board() -> Board {
        let mut board = Board::default();
        let all =
            [claim(1, "Lexer", &["src/lex"]), claim(2, "the Parser", &["src/lexer.rs"]), claim(3, "Docs or so", &[])];
        all.into_iter().for_each(|entry| board.add(entry));
        board
    }

    #[test]
    fn claims_overlap_by_whole_names_in_either_direction() {
        let mut board = board();
        let rivals = |board: &Board, text, files| {
            Vec::from_iter(board.overlaps(&claim(9, text, files)).iter().map(|entry| entry.id))
        };
        assert_eq!(
            [rivals(&board, "", &["src"]), rivals(&board, "", &["src/lex/a"]), rivals(&board, "DOCS or so", &[])],
            [&[1, 2][..], &[1], &[3]]
        );
        board.release(1);
        assert!(rivals(&board, "Lexer", &["src/lex", "sr"]).is_empty());
    }

    #[test]
    fn and_binds_before_or() {
        let found = |query| Vec::from_iter(board().search(&Query::parse(query).unwrap()).iter().map(|entry| entry.id));
        assert_eq!(
            [found("lexer AND parser OR docs"), found("CLAIM lexer"), found("\"docs OR so\"")],
            [&[2, 3][..], &[1, 2], &[3]]
        );
        assert!(["", "a OR", "\"a"].iter().all(|query| Query::parse(query).is_err()));
    }
}
