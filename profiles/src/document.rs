//! An agent's file of settings as a tree, whichever syntax it has.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

/// Claude Code keeps some megabytes of state beside its settings.
const MAX_BYTES: u64 = 64 << 20;

/// Keys keep their order, which decides between the rules of some agents' permissions.
pub type Table = IndexMap<String, Node>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Node {
    Null,
    Bool(bool),
    Integer(i64),
    Float(f64),
    Text(String),
    List(Vec<Node>),
    Table(Table),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Syntax {
    /// With comments and trailing commas.
    Json,
    Toml,
    Yaml,
    Dotenv,
}

impl Syntax {
    pub fn of(path: &Path) -> Self {
        match path.to_string_lossy().rsplit('.').next() {
            Some("toml") => Self::Toml,
            Some("yaml" | "yml") => Self::Yaml,
            Some("env") => Self::Dotenv,
            _ => Self::Json,
        }
    }

    /// An error quotes nothing, since the line may hold a secret.
    pub fn parse(self, text: &str) -> Result<Node> {
        let text = text.trim_start_matches('\u{feff}');
        let line_of = |offset: usize| text.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1;
        let (name, parsed) = match self {
            Self::Json => {
                let parsed = jsonc_parser::parse_to_serde_value(text, &Default::default());
                ("JSON", parsed.map_err(|error| Some(error.line_display())))
            }
            Self::Toml => ("TOML", toml::from_str(text).map_err(|error| error.span().map(|span| line_of(span.start)))),
            Self::Yaml => ("YAML", yaml_serde::from_str(text).map_err(|error| error.location().map(|it| it.line()))),
            Self::Dotenv => {
                // A NUL hides each `$`, or the parser would fill references in from the daemon's own variables.
                let text = text.replace('$', "\0").replace("\\\0", "\\$");
                let pairs = dotenvy::from_read_iter(text.as_bytes())
                    .map(|pair| pair.map(|(name, value)| (name, Node::Text(value.replace('\0', "$")))));
                ("a list of NAME=VALUE", pairs.collect::<Result<_, _>>().map(Node::Table).map_err(|_| None))
            }
        };
        match parsed {
            Ok(Node::Null) => Ok(Node::empty()),
            Ok(node) => Ok(node),
            Err(Some(line)) => anyhow::bail!("line {line} is not {name}"),
            Err(None) => anyhow::bail!("it is not {name}"),
        }
    }

    pub fn print(self, node: &Node) -> Result<String> {
        Ok(match self {
            Self::Json => serde_json::to_string_pretty(node)? + "\n",
            Self::Toml => toml::to_string(node)?,
            Self::Yaml => yaml_serde::to_string(node)?,
            Self::Dotenv => {
                let line = |(name, value): (&String, &Node)| Ok(format!("{name}={}\n", serde_json::to_string(value)?));
                node.entries().map(line).collect::<Result<_>>()?
            }
        })
    }
}

/// None if there is no such file.
pub fn read(path: &Path) -> Result<Option<Node>> {
    let read = || {
        let mut text = String::new();
        std::fs::File::open(path)?.take(MAX_BYTES).read_to_string(&mut text)?;
        ensure!((text.len() as u64) < MAX_BYTES, "it is larger than {} MiB", MAX_BYTES >> 20);
        Syntax::of(path).parse(&text)
    };
    // A FIFO would wait.
    path.is_file().then(read).transpose().with_context(|| format!("cannot read {}", path.display()))
}

/// Keys with dots between them. `*` stands for any one key, `**` for any rest, and `{project}` for the path of a folder
/// that one of `projects` is in.
#[derive(Clone, Copy)]
pub struct Patterns<'a> {
    pub all: &'a [String],
    pub projects: &'a [&'a Path],
}

impl Patterns<'_> {
    pub fn matches(&self, keys: &[&str]) -> bool {
        self.all.iter().any(|pattern| {
            let mut keys = keys.iter();
            for part in pattern.split('.') {
                let fits = |key: &&str| match part {
                    "{project}" => key.starts_with('/') && self.projects.iter().any(|project| project.starts_with(key)),
                    _ => part == "*" || part == *key,
                };
                if part == "**" || !keys.next().is_some_and(fits) {
                    return part == "**";
                }
            }
            keys.next().is_none()
        })
    }
}

impl Node {
    pub fn empty() -> Self {
        Self::Table(Table::new())
    }

    pub fn entries(&self) -> impl Iterator<Item = (&String, &Self)> {
        if let Self::Table(table) = self { Some(table) } else { None }.into_iter().flatten()
    }

    /// `at` has dots between its keys.
    pub fn get(&self, at: &str) -> Option<&Self> {
        at.split('.').try_fold(self, |node, key| if let Self::Table(table) = node { table.get(key) } else { None })
    }

    /// None for a table, a list, and what means "not set".
    pub fn text(&self) -> Option<String> {
        match self {
            Self::Text(text) => Some(text.trim().to_owned()).filter(|text| !text.is_empty()),
            Self::Integer(number) => Some(number.to_string()),
            Self::Bool(true) => Some("true".to_owned()),
            _ => None,
        }
    }

    /// Lets `keeps` change or drop each value that is no table, given the keys that lead to it. A table that loses its last
    /// value goes too.
    pub fn retain(&mut self, keeps: &mut impl FnMut(&[&str], &mut Self) -> bool) {
        self.retain_below(&[], keeps);
    }

    fn retain_below(&mut self, keys: &[&str], keeps: &mut impl FnMut(&[&str], &mut Self) -> bool) -> bool {
        match self {
            Self::Table(table) if !table.is_empty() => {
                table.retain(|key, node| node.retain_below(&[keys, &[key]].concat(), keeps));
                !table.is_empty()
            }
            _ => keeps(keys, self),
        }
    }

    /// Adds the values of `more`. Where both have one, that of `more` wins only if `overrides`.
    pub fn merge(&mut self, more: &Self, overrides: bool) {
        match (self, more) {
            (Self::Table(table), Self::Table(more)) => {
                for (key, node) in more {
                    table.entry(key.clone()).or_insert_with(|| node.clone()).merge(node, overrides);
                }
            }
            (own, _) if overrides => *own = more.clone(),
            _ => {}
        }
    }

    /// With each text changed, in its keys too.
    pub fn map_texts(&self, change: &impl Fn(&str) -> String) -> Self {
        match self {
            Self::Text(text) => Self::Text(change(text)),
            Self::List(all) => Self::List(all.iter().map(|node| node.map_texts(change)).collect()),
            Self::Table(all) => Self::Table(all.iter().map(|(key, it)| (change(key), it.map_texts(change))).collect()),
            other => other.clone(),
        }
    }

    /// Each text in it, at any depth.
    pub fn texts(&self) -> Vec<&str> {
        match self {
            Self::Text(text) => vec![text],
            Self::List(all) => all.iter().flat_map(Self::texts).collect(),
            _ => self.entries().flat_map(|(_, node)| node.texts()).collect(),
        }
    }
}
