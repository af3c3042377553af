//! The Lean model's executable, and the values that it speaks (`lean/Coppice/Wire.lean`).

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{self, Child, ChildStdin, ChildStdout, Stdio};

use anyhow::{Context, Result};
use coppice_runtime::OnConflict;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Debug, Serialize)]
#[serde(tag = "verb", rename_all = "snake_case")]
pub enum Command {
    Look,
    Write { path: String, text: u32 },
    Spill { path: String },
    Link { path: String, target: u32 },
    Chmod { path: String, executable: bool },
    Remove { path: String },
    Move { path: String, target: String },
    Ask,
    Spawn,
    Reap,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Rev {
    Tip(String),
    Step(String, u64),
    Commit(usize),
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Asked {
    pub read_only: Vec<&'static str>,
    pub writable: Vec<&'static str>,
    pub gates: Vec<&'static str>,
    pub reviews: Vec<&'static str>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Operation {
    Step { name: String, command: Command, answer: u32 },
    Fork { rev: Rev, name: String, files_only: bool, asked: Asked },
    Rollback { name: String, rev: Rev, files_only: bool },
    Merge { rev: Rev, name: String, on_conflict: OnConflict },
    Discard { name: String },
    Gc { keeps_abandoned: bool },
    Restart { is_kill: bool },
}

impl Operation {
    pub fn look(name: &str) -> Self {
        Self::Step { name: name.to_owned(), command: Command::Look, answer: 0 }
    }

    pub fn kind(&self) -> &'static str {
        match self {
            Self::Step { .. } => "step",
            Self::Fork { .. } => "fork",
            Self::Rollback { .. } => "rollback",
            Self::Merge { .. } => "merge",
            Self::Discard { .. } => "discard",
            Self::Gc { .. } => "gc",
            Self::Restart { .. } => "restart",
        }
    }
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Failure {
    NotFound,
    Conflict(BTreeSet<String>),
}

/// By path: `folder`, `file:TEXT`, `program:TEXT` or `link:TARGET`.
pub type Files = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct State {
    pub files: Files,
    pub memory: u32,
    pub jobs: u32,
}

#[derive(Deserialize)]
pub struct Commit {
    pub parents: Vec<usize>,
    pub step: u64,
    pub is_refusal: bool,
    pub state: State,
}

#[derive(Deserialize)]
pub struct Branch {
    pub tip: usize,
    pub step: u64,
    pub live: State,
    /// Those of its paths that are read-only.
    pub read_only: BTreeSet<String>,
    pub gates: Vec<String>,
    pub reviews: Vec<String>,
}

#[derive(Default, Deserialize)]
pub struct World {
    pub commits: usize,
    pub stored: BTreeSet<usize>,
    pub branches: BTreeMap<String, Branch>,
}

pub struct Model {
    process: Child,
    input: ChildStdin,
    output: BufReader<ChildStdout>,
}

impl Model {
    pub fn start(executable: &Path) -> Result<Self> {
        let process = process::Command::new(executable).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut process = process.with_context(|| format!("cannot start {}", executable.display()))?;
        let (input, output) = process.stdin.take().zip(process.stdout.take()).expect("they are piped");
        Ok(Self { process, input, output: BufReader::new(output) })
    }

    pub fn ask<T: DeserializeOwned>(&mut self, question: Value) -> Result<T> {
        let mut answer = String::new();
        self.input.write_all(format!("{question}\n").as_bytes())?;
        self.output.read_line(&mut answer)?;
        serde_json::from_str(&answer).with_context(|| format!("the model answered {question} with {answer:?}"))
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
