//! A repository's settings. Many name a program, so only those on a list ever leave a branch.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::Path;

use anyhow::Result;
use coppice_trace::OsText;

use super::Git;
use super::command::{records, split_at};
use super::folders::named_from;
use super::scratch::TempFolder;

/// These say how a repository is laid out, so only a new one takes them.
const OF_LAYOUT: [&str; 14] = [
    "core.autocrlf",
    "core.bare",
    "core.eol",
    "core.filemode",
    "core.ignorecase",
    "core.logallrefupdates",
    "core.repositoryformatversion",
    "core.sparsecheckout",
    "core.sparsecheckoutcone",
    "core.symlinks",
    "extensions.objectformat",
    "extensions.refstorage",
    "extensions.relativeworktrees",
    "lfs.repositoryformatversion",
];
/// Git reaches these without a helper that the address names.
const PLAIN_SCHEMES: [&str; 5] = ["https", "http", "ssh", "git", "file"];

/// The values of each key. Git gives a key's section and name in lower case.
pub type Settings = BTreeMap<OsText, Vec<OsText>>;

fn parse(listed: &[u8]) -> Settings {
    let mut settings = Settings::new();
    for record in records(listed, 0) {
        let (key, value) = if record.contains(&b'\n') { split_at(record, b'\n') } else { (record, &b"true"[..]) };
        settings.entry(OsText::from_bytes(key)).or_default().push(OsText::from_bytes(value));
    }
    settings
}

pub fn read(text: &[u8]) -> Result<Settings> {
    Ok(parse(&Git::plain().run(&["config", "--file", "-", "--no-includes", "--list", "-z"], text)?))
}

fn is_plain_address(address: &OsText) -> bool {
    let address = address.to_string_lossy();
    let has_plain_scheme = address.split_once("://").is_none_or(|(scheme, _)| PLAIN_SCHEMES.contains(&scheme));
    has_plain_scheme && !address.contains("::") && !address.starts_with('-')
}

/// What a repository takes of the settings that a branch has changed.
pub struct Filter<'a> {
    pub git_folder: &'a Path,
    pub project: &'a Path,
    pub is_new: bool,
}

impl Filter<'_> {
    /// `ours` is what the repository has. An address or an upstream that the user has set stays theirs.
    pub fn takes(&self, key: &OsText, values: &[OsText], ours: Option<&Vec<OsText>>) -> bool {
        let key = key.to_string_lossy();
        let (section, name) = (key.split('.').next().unwrap_or_default(), key.rsplit('.').next().unwrap_or_default());
        let is_inside = |path: &OsText| {
            path.path().is_relative() && named_from(self.git_folder, path.bytes()).starts_with(self.project)
        };
        match (section, name) {
            ("core", "worktree") => (self.is_new || ours.is_some()) && values.iter().all(is_inside),
            _ if ours.is_some() || key.matches('.').count() < 2 && !self.is_new => false,
            ("remote" | "submodule", "url") | ("branch", "remote") => values.iter().all(is_plain_address),
            ("remote", "fetch") | ("submodule", "active") | ("branch", "merge") => true,
            ("remote", "promisor" | "partialclonefilter") => self.is_new,
            _ => self.is_new && OF_LAYOUT.contains(&&*key),
        }
    }
}

/// A file of settings with these keys set anew.
pub fn edited(scratch: &Path, text: &[u8], changes: &Settings) -> Result<Vec<u8>> {
    let temp = TempFolder::within(scratch)?;
    let file = temp.path().join("config");
    std::fs::write(&file, text)?;
    for (key, values) in changes {
        for (place, value) in values.iter().enumerate() {
            let action = if place == 0 { "--replace-all" } else { "--add" };
            let words: [&OsStr; 7] =
                ["config".as_ref(), "--file".as_ref(), file.as_ref(), action.as_ref(), "--".as_ref(), key, value];
            Git::plain().within(temp.path()).run(&words, &[])?;
        }
    }
    Ok(std::fs::read(file)?)
}
