//! The files that are being optimized, and edits to them.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path};

use anyhow::{Context, Result, ensure};
use coppice_runtime::Id;
use serde::Deserialize;

use crate::jobs::check::archive;

const MAX_FILES: usize = 1000;
const MAX_TEXT_BYTES: usize = 1 << 20;

/// The new text of each path that changes.
pub type Rewrites = BTreeMap<String, String>;

#[derive(Clone, PartialEq)]
pub struct Workflow {
    /// Each with its mode.
    pub files: BTreeMap<String, (u32, Vec<u8>)>,
}

/// Without `old`, the file is written whole.
#[derive(Deserialize)]
pub struct Edit {
    path: String,
    old: Option<String>,
    new: String,
}

impl Workflow {
    pub fn read(root: &Path) -> Result<Self> {
        let mut files = BTreeMap::new();
        for (name, entry) in archive::entries(root)?.into_iter().filter(|(_, entry)| entry.file_type().is_file()) {
            let name = name.to_str().with_context(|| format!("the name of {} isn't UTF-8", name.display()))?;
            files.insert(name.to_owned(), (entry.metadata()?.mode(), std::fs::read(entry.path())?));
        }
        ensure!(
            (1..=MAX_FILES).contains(&files.len()),
            "it must have from 1 to {MAX_FILES} files, and has {}",
            files.len()
        );
        Ok(Self { files })
    }

    pub fn text(&self, path: &str) -> Option<&str> {
        std::str::from_utf8(&self.files.get(path)?.1).ok()
    }

    /// An archive of the files that are picked.
    pub fn pack(&self, is_picked: impl Fn(&str) -> bool) -> Result<Vec<u8>> {
        let mut packed = tar::Builder::new(Vec::new());
        for (name, (mode, bytes)) in self.files.iter().filter(|(name, _)| is_picked(name)) {
            packed.append_data(&mut archive::header(*mode, bytes.len()), name, &bytes[..])?;
        }
        Ok(packed.into_inner()?)
    }

    pub fn digest(&self) -> Result<Id> {
        self.pack(|_| true).map(|bytes| Id::of(&bytes))
    }

    pub fn with(&self, rewrites: &Rewrites) -> Self {
        let mut files = self.files.clone();
        for (path, text) in rewrites {
            let mode = if text.starts_with("#!") { 0o755 } else { 0o644 };
            files.entry(path.clone()).or_insert((mode, Vec::new())).1 = text.clone().into();
        }
        Self { files }
    }

    /// What some edits make of the files. The error is for the model that made them.
    pub fn rewrites(&self, edits: Vec<Edit>) -> Result<Rewrites, String> {
        let mut rewrites = Rewrites::new();
        for Edit { path, old, new } in edits {
            let parts = Path::new(&path).components();
            let is_plain =
                parts.clone().all(|part| matches!(part, Component::Normal(name) if name != ".git" && name.len() < 256));
            let is_nested = |other: &String| {
                *other != path && (Path::new(other).starts_with(&path) || Path::new(&path).starts_with(other))
            };
            if !is_plain
                || parts.count() != path.split('/').count()
                || path.contains('\0')
                || self.files.keys().chain(rewrites.keys()).any(is_nested)
            {
                return Err(format!("{path:?} can't be the path of a file in the workflow"));
            }
            let before = rewrites.get(&path).map(String::as_str).or(self.text(&path));
            // A model writes plain newlines, whatever the file has.
            let is_crlf = before.is_some_and(|text| {
                text.contains("\r\n") && text.matches('\n').count() == text.matches("\r\n").count()
            });
            let fit = |text: String| if is_crlf { text.replace("\r\n", "\n").replace('\n', "\r\n") } else { text };
            let after = match (old.filter(|old| !old.is_empty()).map(fit), before) {
                (None, _) => fit(new),
                (Some(old), Some(before)) if before.matches(&old).count() == 1 => before.replacen(&old, &fit(new), 1),
                (Some(old), Some(before)) => {
                    return Err(format!(
                        "the old text is in {path} {} times, and must be there once",
                        before.matches(&old).count()
                    ));
                }
                (Some(_), None) => return Err(format!("the workflow has no text file {path}")),
            };
            if after.len() > MAX_TEXT_BYTES {
                return Err(format!("{path} would be larger than {} MiB", MAX_TEXT_BYTES >> 20));
            }
            rewrites.insert(path, after);
        }
        rewrites.retain(|path, text| self.text(path) != Some(text));
        if rewrites.is_empty() { Err("the edits change nothing".to_owned()) } else { Ok(rewrites) }
    }

    /// The paths that are new or changed. No edit deletes one.
    pub fn edited_since(&self, earlier: &Self) -> Vec<&String> {
        self.files.iter().filter(|(path, file)| earlier.files.get(*path) != Some(file)).map(|(path, _)| path).collect()
    }

    /// A patch from `earlier` to this.
    pub fn diff(&self, earlier: &Self) -> String {
        let patch = |path: &String| crate::common::excerpts::patch(path, [earlier.text(path), self.text(path)]);
        self.edited_since(earlier).into_iter().map(patch).collect()
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        std::fs::create_dir_all(folder)?;
        let packed = self.pack(|_| true)?;
        let mut archive = tar::Archive::new(&packed[..]);
        archive.set_preserve_mtime(false);
        Ok(archive.unpack(folder)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_stays_inside_the_workflow_and_keeps_its_line_endings() {
        let workflow = Workflow { files: [("a/notes".to_owned(), (0o644, b"one\r\ntwo\r\ntwo\r\n".to_vec()))].into() };
        let edit = |path: &str, old: Option<&str>| {
            workflow.rewrites(vec![Edit { path: path.to_owned(), old: old.map(str::to_owned), new: "1\n2".to_owned() }])
        };
        assert_eq!(edit("a/notes", Some("one\ntwo")).unwrap()["a/notes"], "1\r\n2\r\ntwo\r\n");
        assert!(edit("a/notes", Some("two")).unwrap_err().contains("2 times"));
        assert!(edit("b/new", None).is_ok());
        for path in ["", "/etc/x", "../x", "b/../x", "./x", "b//x", "x/", "a", "a/notes/x", ".git/hooks/x"] {
            assert!(edit(path, None).is_err(), "{path}");
        }
    }
}
