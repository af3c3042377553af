use std::fmt;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::codec::{Encoding, Format};
use crate::{Event, Id};

/// One step: what happened, and the files and processes that it left.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Commit {
    pub parents: Vec<Id>,
    pub step: u64,
    /// The branch on which the step was taken.
    pub branch: String,
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub time: Timestamp,
    /// The sandbox policy under which it ran.
    pub policy: Id,
    /// The root directory of the file tree.
    pub files: Id,
    /// The process image. There is none before the first command, or when there are gaps.
    pub processes: Option<Id>,
    /// The pid of the persistent shell in that image.
    pub shell: Option<i32>,
    /// What it takes to carry on an agent's run, while there is one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub agent: Option<Id>,
    pub gaps: Vec<Gap>,
    pub events: Vec<Event>,
}

impl Commit {
    pub fn is_complete(&self) -> bool {
        self.gaps.is_empty()
    }
}

#[doc(hidden)]
impl Commit {
    /// One that is taken now, with nothing yet but its files.
    pub fn new(branch: String, policy: Id, files: Id) -> Self {
        let (parents, processes, shell, agent, gaps, events) = Default::default();
        Self { parents, step: 0, branch, time: Timestamp::now(), policy, files, processes, shell, agent, gaps, events }
    }

    /// The next step, in which all is as it was in this one. `id` is this one's.
    pub fn followed_by(self, id: Id, branch: String, policy: Id, events: Vec<Event>) -> Self {
        Self { parents: vec![id], step: self.step + 1, branch, time: Timestamp::now(), policy, events, ..self }
    }

    /// For a save, which is no step, the step that it follows.
    pub fn saved_after(&self) -> Option<Id> {
        self.parents.first().copied().filter(|_| self.events.contains(&Event::Saved))
    }

    /// The events of a commit that is no step, for the step that will hold its work.
    pub fn carried(&self) -> Vec<Event> {
        self.events
            .iter()
            .filter(|event| !matches!(event, Event::Saved | Event::FilesChanged { .. }))
            .cloned()
            .collect()
    }

    pub fn without_processes(self) -> Self {
        Self { processes: None, shell: None, agent: None, gaps: Vec::new(), ..self }
    }
}

#[doc(hidden)]
impl Format for Commit {
    const NAME: &'static str = "commit";
    const VERSION: u32 = 1;
    const ENCODING: Encoding = Encoding::Json;

    fn or_thinned(self, is_thinned: impl FnOnce() -> crate::Result<bool>) -> crate::Result<Self> {
        if self.processes.is_none() || !is_thinned()? {
            return Ok(self);
        }
        let gap = Gap { pid: None, program: String::new(), reason: THINNED.to_owned() };
        Ok(Self { processes: None, shell: None, gaps: vec![gap], ..self })
    }
}

/// Something alive in the sandbox that could not be captured.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Gap {
    /// The process as the sandbox numbers it; none for state that no process owns.
    pub pid: Option<i32>,
    pub program: String,
    /// Completes the sentence "pid 41 (ffmpeg) ...".
    pub reason: String,
}

const THINNED: &str = "has only its files in this step, which was thinned";

impl Gap {
    /// Whether the processes were captured, and have been let go of since.
    pub fn is_thinning(&self) -> bool {
        self.reason == THINNED
    }

    /// Whether someone chose not to keep the processes, so that nothing went wrong.
    #[doc(hidden)]
    pub fn is_deliberate(&self) -> bool {
        self.is_thinning() || self.reason == Self::LEFT_OUT
    }

    /// The reason in a step that was to keep only its files.
    #[doc(hidden)]
    pub const LEFT_OUT: &str = "was told to keep only its files";
}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.pid {
            Some(pid) => write!(f, "pid {pid} ({}) {}", self.program, self.reason),
            None => write!(f, "the sandbox {}", self.reason),
        }
    }
}
