//! A harness's files, read as notes, skills, memories and sub-agents.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Result, bail, ensure};
use coppice_runtime::Id;
use serde::{Deserialize, Serialize};

use super::front_matter;
use crate::common::excerpts::brief;
use crate::common::text::as_typed;

pub const MAX_FILES: usize = 2000;
pub const MAX_FILE_BYTES: usize = 256 << 10;
/// They are in every prompt.
const MAX_NOTES_BYTES: usize = 64 << 10;
const MAX_NAME_BYTES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum EntryKind {
    Note,
    Skill,
    Memory,
    Subagent,
}

impl EntryKind {
    pub(super) const ALL: [Self; 4] = [Self::Note, Self::Skill, Self::Memory, Self::Subagent];

    pub(super) fn folder(self) -> &'static str {
        ["notes", "skills", "memories", "subagents"][self as usize]
    }

    fn text_file(self, name: &str) -> String {
        format!("{}/{name}{}", self.folder(), if self == Self::Skill { "/SKILL.md" } else { ".md" })
    }
}

impl fmt::Display for EntryKind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(["note", "skill", "memory", "subagent"][*self as usize])
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HarnessEntry {
    pub kind: EntryKind,
    pub name: String,
    /// From its front matter, or else its first line.
    pub description: String,
    pub text: String,
    /// A skill's `__init__.py`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum How {
    Create,
    Update,
    Delete,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Edit {
    pub how: How,
    pub kind: EntryKind,
    pub name: String,
    pub text: Option<String>,
    pub code: Option<String>,
    /// In an update, the part that `text` or `code` takes the place of.
    pub old: Option<String>,
}

/// The new text of each path, or none where it is deleted.
pub type Rewrites = BTreeMap<String, Option<String>>;

/// Text by path.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Contents(pub BTreeMap<String, String>);

/// The entry that a file belongs to, if a harness can have it.
pub fn owner_of(path: &str) -> Option<(EntryKind, &str)> {
    let (folder, rest) = path.split_once('/')?;
    let kind = EntryKind::ALL.into_iter().find(|kind| kind.folder() == folder)?;
    let name = match kind {
        _ if rest.split('/').any(|part| part.is_empty() || part.starts_with('.') || part == "__pycache__") => None,
        EntryKind::Skill => Some(rest.split_once('/')?.0),
        _ => rest.strip_suffix(".md").filter(|name| !name.contains('/')),
    };
    Some((kind, name?))
}

fn code_file(name: &str) -> String {
    format!("skills/{name}/__init__.py")
}

fn check_name(kind: EntryKind, name: &str) -> Result<()> {
    let (more, about) = if kind == EntryKind::Skill { ("_", "and '_'") } else { ("-_", "'-' and '_'") };
    let is_plain = name.chars().all(|c| c.is_alphanumeric() || more.contains(c)) && name.len() <= MAX_NAME_BYTES;
    ensure!(
        is_plain && name.starts_with(char::is_alphabetic),
        "{name:?} can't name a {kind}: start with a letter, and use up to {MAX_NAME_BYTES} letters, digits {about}"
    );
    Ok(())
}

impl Contents {
    pub fn entry(&self, kind: EntryKind, name: &str) -> Option<HarnessEntry> {
        let path = kind.text_file(name);
        let text = self.0.get(&path).filter(|_| owner_of(&path) == Some((kind, name)))?;
        let (fields, body) = front_matter(text);
        let first_line = || body.lines().next().unwrap_or_default().trim_start_matches('#');
        let description = brief(fields.get("description").map_or_else(first_line, String::as_str), 300);
        let code = self.0.get(&code_file(name)).filter(|_| kind == EntryKind::Skill).cloned();
        Some(HarnessEntry { kind, name: name.to_owned(), description, text: text.clone(), code })
    }

    pub fn entries(&self) -> Vec<HarnessEntry> {
        let mut owners = Vec::from_iter(self.0.keys().filter_map(|path| owner_of(path)));
        owners.sort();
        owners.dedup();
        owners.into_iter().filter_map(|(kind, name)| self.entry(kind, name)).collect()
    }

    fn files_of(&self, kind: EntryKind, name: &str) -> impl Iterator<Item = (&String, &String)> {
        let folder = kind.text_file(name).replace("/SKILL.md", "/");
        self.0
            .range(folder.clone()..)
            .take_while(move |(path, _)| path.starts_with(&folder))
            .filter(move |(path, _)| owner_of(path) == Some((kind, name)))
    }

    pub fn digest_of(&self, entry: &HarnessEntry) -> String {
        Id::of(serde_json::json!(Vec::from_iter(self.files_of(entry.kind, &entry.name))).to_string().as_bytes()).short()
    }

    /// The files of all skills, by their paths from the folder that they are imported from, and a digest of them.
    pub fn skills(&self) -> (BTreeMap<&str, &String>, String) {
        let files =
            BTreeMap::from_iter(self.0.iter().filter_map(|(path, text)| Some((path.strip_prefix("skills/")?, text))));
        let digest = Id::of(serde_json::json!(files).to_string().as_bytes()).short();
        if files.is_empty() { (files, String::new()) } else { (files, digest) }
    }

    pub fn check(&self) -> Result<()> {
        ensure!(self.0.len() <= MAX_FILES, "a harness has at most {MAX_FILES} files");
        for (path, text) in &self.0 {
            let Some((kind, name)) = owner_of(path) else {
                bail!("{path} has no place in a harness: use notes/, memories/ or subagents/NAME.md, or skills/NAME/")
            };
            ensure!(text.len() <= MAX_FILE_BYTES, "{path} is larger than {} KiB", MAX_FILE_BYTES >> 10);
            ensure!(!text.contains('\0'), "{path} has a NUL byte");
            ensure!(self.0.contains_key(&kind.text_file(name)), "the skill {name} has no SKILL.md");
        }
        let notes = self.0.iter().filter(|(path, _)| path.starts_with("notes/")).map(|(_, text)| text.len());
        ensure!(
            notes.sum::<usize>() <= MAX_NOTES_BYTES,
            "the notes have more than {} KiB together; a memory is read only when it is needed",
            MAX_NOTES_BYTES >> 10
        );
        Ok(())
    }

    pub fn with(&self, rewrites: &Rewrites) -> Self {
        let mut files = self.0.clone();
        for (path, text) in rewrites {
            match text {
                Some(text) => files.insert(path.clone(), text.clone()),
                None => files.remove(path),
            };
        }
        Self(files)
    }

    /// What turns this into the other.
    pub fn rewrites_to(&self, other: &Self) -> Rewrites {
        let paths = self.0.keys().chain(other.0.keys()).filter(|path| self.0.get(*path) != other.0.get(*path));
        paths.map(|path| (path.clone(), other.0.get(path).cloned())).collect()
    }

    pub fn edited(&self, Edit { how, kind, name, text, code, old }: &Edit) -> Result<Self> {
        let (mut rewrites, exists) = (Rewrites::new(), self.entry(*kind, name).is_some());
        ensure!(code.is_none() || *kind == EntryKind::Skill, "only a skill has code");
        match how {
            How::Create if exists => bail!("there is a {kind} {name:?} already; update it"),
            How::Create if text.is_none() => bail!("a new {kind} needs a text"),
            How::Create => check_name(*kind, name)?,
            _ if !exists => bail!("there is no {kind} {name:?}"),
            How::Update => {}
            How::Delete => {
                return Ok(self.with(&self.files_of(*kind, name).map(|(path, _)| (path.clone(), None)).collect()));
            }
        }
        for (path, new) in [(kind.text_file(name), text), (code_file(name), code)] {
            let (Some(new), before) = (new, self.0.get(&path).map_or("", String::as_str)) else { continue };
            let after = match old.as_ref().filter(|old| !old.is_empty() && *how == How::Update) {
                None => new.clone(),
                Some(old) if before.matches(old).count() == 1 => before.replacen(old, new, 1),
                Some(old) => {
                    bail!("the old text is in {path} {} times, and must be there once", before.matches(old).count())
                }
            };
            rewrites.insert(path, Some(as_typed(&after)));
        }
        let edited = self.with(&rewrites);
        edited.check().map(|()| edited)
    }
}
