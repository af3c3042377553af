//! The profiles that a user has: the built-in ones, with the files in their own folder laid over those.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::places::Variables;
use crate::profile::Profile;

const BUILT_IN: [(&str, &str); 8] = [
    ("aider", include_str!("../built-in/aider.toml")),
    ("claude", include_str!("../built-in/claude.toml")),
    ("codex", include_str!("../built-in/codex.toml")),
    ("gemini", include_str!("../built-in/gemini.toml")),
    ("mini", include_str!("../built-in/mini.toml")),
    ("opencode", include_str!("../built-in/opencode.toml")),
    ("pi", include_str!("../built-in/pi.toml")),
    ("qwen", include_str!("../built-in/qwen.toml")),
];

#[derive(Clone)]
pub struct Entry {
    pub name: String,
    pub profile: Profile,
    /// As it was written.
    pub text: String,
    /// None if it is built in.
    pub file: Option<PathBuf>,
}

pub struct Catalog {
    pub folder: PathBuf,
    pub entries: Vec<Entry>,
}

impl Catalog {
    /// A file of the user's takes the place of the built-in profile of its name, or adds one.
    pub fn of(home: &Path, variables: &Variables) -> Result<Self> {
        let config = variables.get("XDG_CONFIG_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
        let folder = config.unwrap_or_else(|| home.join(".config")).join("coppice/profiles");
        let mut texts: BTreeMap<_, _> = BUILT_IN.map(|(name, text)| (name.to_owned(), (text.to_owned(), None))).into();
        for file in std::fs::read_dir(&folder).into_iter().flatten().flatten().map(|entry| entry.path()) {
            let name = file.file_name().and_then(|name| name.to_str()?.strip_suffix(".toml"));
            if let Some(name) = name.filter(|name| !name.starts_with('.') && file.is_file()) {
                let text = std::fs::read_to_string(&file).with_context(|| format!("cannot read {}", file.display()))?;
                // In `coppice profiles NAME >FILE`, the shell has made the file empty before coppice reads it.
                if !text.is_empty() {
                    texts.insert(name.to_owned(), (text, Some(file)));
                }
            }
        }
        let parse = |(name, (text, file)): (String, (String, Option<PathBuf>))| {
            let profile = toml::from_str(&text).map_err(|error| {
                let line = text.bytes().take(error.span().map_or(0, |span| span.start)).filter(|it| *it == b'\n');
                let file = file.as_deref().unwrap_or(name.as_ref()).display();
                anyhow::anyhow!("the profile {file} is wrong at line {}: {}", line.count() + 1, error.message())
            })?;
            Ok(Entry { name, profile, text, file })
        };
        Ok(Self { folder, entries: texts.into_iter().map(parse).collect::<Result<_>>()? })
    }

    pub fn named(&self, name: &str) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.name == name)
    }

    /// By the last part of the program's path. The user's own come first.
    pub fn for_program(&self, program: &Path) -> Option<&Entry> {
        let name = program.file_name()?.to_str()?;
        let fitting = self.entries.iter().filter(|entry| entry.profile.programs.iter().any(|known| known == name));
        fitting.min_by_key(|entry| entry.file.is_none())
    }
}
