//! The tools of the MCP server. Each prints what its command would.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use coppice_runtime::api::{self, Operation, Update};
use coppice_runtime::{Client, Error, Event, OnConflict, OsText};
use rmcp::model::{Tool, ToolAnnotations};
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::options::milliseconds;
use crate::output::check_not_refused;
use crate::render::{self, Out};

/// Of a longer result, this much of the start and of the end is kept.
const HALF_BYTES: usize = 32 << 10;
const TIMEOUT_SECONDS: f64 = 600.0;

#[derive(Default)]
struct Excerpt {
    start: Vec<u8>,
    end: VecDeque<u8>,
    omitted: usize,
}

impl Write for Excerpt {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (start, rest) = bytes.split_at(bytes.len().min(HALF_BYTES - self.start.len()));
        self.start.extend(start);
        self.end.extend(rest);
        self.omitted += self.end.drain(..self.end.len().saturating_sub(HALF_BYTES)).len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// What one call of a tool works with, and what it has printed.
pub struct ToolContext {
    client: Client,
    template: Arc<api::Create>,
    printed: Excerpt,
}

pub type Perform = fn(&mut ToolContext, Value) -> Result<()>;

impl ToolContext {
    pub fn new(client: Client, template: Arc<api::Create>) -> Self {
        Self { client, template, printed: Excerpt::default() }
    }

    /// What the tool printed, and whether it failed.
    pub fn report(mut self, perform: Perform, arguments: Value) -> (String, bool) {
        let failure = perform(&mut self, arguments).map_err(Error::from).err();
        if let Some(Error { message, hint, .. }) = &failure {
            let _ = writeln!(
                self.printed,
                "error: {message}{}",
                hint.as_ref().map(|hint| format!("\nhint: {hint}")).unwrap_or_default()
            );
        }
        let Excerpt { mut start, end, omitted } = self.printed;
        if omitted > 0 {
            start.extend(format!("\n[{omitted} bytes are left out]\n").bytes());
        }
        start.extend(end);
        (String::from_utf8_lossy(&start).into_owned(), failure.is_some())
    }

    fn call<O: Operation>(&mut self, request: &O) -> Result<O::Reply> {
        Ok(self.client.call_with(request, |update| match update {
            Update::Stdout { data } | Update::Stderr { data } => self.printed.write_all(&data),
            Update::Warning { message } => writeln!(self.printed, "warning: {message}"),
            Update::Remark { message } => writeln!(self.printed, "note: {message}"),
            _ => Ok(()),
        })?)
    }

    fn show<O: Operation>(
        &mut self,
        request: &O,
        render: impl FnOnce(&mut Out, &O::Reply) -> io::Result<()>,
    ) -> Result<()> {
        let reply = self.call(request)?;
        Ok(render(&mut Out::plain(&mut self.printed), &reply)?)
    }
}

trait Arguments: DeserializeOwned + JsonSchema {
    fn perform(self, context: &mut ToolContext) -> Result<()>;
}

/// Its description is that of its arguments' type.
fn tool<A: Arguments>(name: &'static str, is_read_only: bool) -> (Tool, Perform) {
    let mut schema = schemars::schema_for!(A).as_object().cloned().unwrap_or_default();
    schema.remove("title");
    let about = schema.remove("description").and_then(|about| about.as_str().map(str::to_owned)).unwrap_or_default();
    let perform: Perform =
        |context, arguments| serde_json::from_value::<A>(arguments).context("wrong arguments")?.perform(context);
    (Tool::new(name, about, schema).with_annotations(ToolAnnotations::new().read_only(is_read_only)), perform)
}

pub fn all() -> [(Tool, Perform); 11] {
    [
        tool::<New>("new", false),
        tool::<Exec>("exec", false),
        tool::<Fork>("fork", false),
        tool::<Rollback>("rollback", false),
        tool::<Merge>("merge", false),
        tool::<Sync>("sync", false),
        tool::<Discard>("discard", false),
        tool::<Ls>("ls", true),
        tool::<Log>("log", true),
        tool::<Diff>("diff", true),
        tool::<Cat>("cat", true),
    ]
}

/// Start a branch on the project folder as it is now.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct New {
    name: String,
}

impl Arguments for New {
    fn perform(self, context: &mut ToolContext) -> Result<()> {
        let mut request = api::Create::clone(&context.template);
        request.name = self.name;
        context.show(&request, render::created)
    }
}

/// Run a command in a branch's bash, and commit a step. The directory, variables and background jobs persist.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Exec {
    branch: String,
    command: String,
    /// In seconds; by default 600.
    timeout: Option<f64>,
}

impl Arguments for Exec {
    fn perform(self, context: &mut ToolContext) -> Result<()> {
        let mut request = api::Exec::new(&self.branch, self.command);
        let timeout =
            Duration::try_from_secs_f64(self.timeout.unwrap_or(TIMEOUT_SECONDS)).ok().filter(|time| !time.is_zero());
        request.timeout_ms = Some(milliseconds(timeout.context("the timeout must be above 0")?));
        let executed = context.call(&request)?;
        check_not_refused(executed.refusal.as_ref())?;
        let timed_out =
            executed.step.commit.events.iter().any(|event| matches!(event, Event::Outcome { timed_out: true, .. }));
        let how = if timed_out { "timed out, " } else { "" };
        Ok(write!(
            context.printed,
            "\n[{how}status {}; {}@{}]",
            executed.status, self.branch, executed.step.commit.step
        )?)
    }
}

/// Start a branch from any step, with that step's files and running processes.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Fork {
    /// NAME, NAME@STEP or a commit id.
    rev: String,
    name: String,
    /// Make NAME-1 to NAME-COUNT.
    count: Option<u32>,
    /// Leave the processes behind.
    #[serde(default)]
    files_only: bool,
}

impl Arguments for Fork {
    fn perform(self, context: &mut ToolContext) -> Result<()> {
        let mut request = api::Fork::new(self.rev, self.name);
        (request.count, request.files_only) = (self.count, self.files_only);
        context.show(&request, |out, forks| render::forked(out, forks))
    }
}

/// Put a branch's files and processes back to a step. The abandoned steps stay reachable by id.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Rollback {
    branch: String,
    /// NAME@STEP or a commit id.
    rev: String,
    /// Leave the processes behind.
    #[serde(default)]
    files_only: bool,
}

impl Arguments for Rollback {
    fn perform(self, context: &mut ToolContext) -> Result<()> {
        let mut request = api::Rollback::new(self.branch, self.rev);
        request.files_only = self.files_only;
        context.show(&request, render::rolled_back)
    }
}

/// Merge a revision's files into a branch, as one step. A conflict changes nothing and lists its paths.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Merge {
    from: String,
    into: String,
    /// Leave out what it changed elsewhere, such as in the home folder.
    #[serde(default)]
    project_only: bool,
    #[serde(default)]
    on_conflict: OnConflict,
    /// Paths at and under which a conflict leaves the file of `into`.
    #[serde(default)]
    keep: Vec<String>,
    /// Those at and under which it takes that of `from`.
    #[serde(default)]
    take: Vec<String>,
}

impl Arguments for Merge {
    fn perform(self, context: &mut ToolContext) -> Result<()> {
        let mut request = api::Merge::new(self.from, self.into);
        (request.project_only, request.on_conflict) = (self.project_only, self.on_conflict);
        (request.keep, request.take) = (paths(self.keep), paths(self.take));
        let merged = context.call(&request)?;
        check_not_refused(merged.refusal.as_ref())?;
        Ok(render::merged(&mut Out::plain(&mut context.printed), &request, &merged)?)
    }
}

fn paths(named: Vec<String>) -> Vec<OsText> {
    named.into_iter().map(Into::into).collect()
}

/// Bring the user's edits of the real project folder into a branch, as one step. A conflict changes nothing and lists its paths.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Sync {
    branch: String,
    /// `keep` is the branch's side, and `take` the user's.
    #[serde(default)]
    on_conflict: OnConflict,
}

impl Arguments for Sync {
    fn perform(self, context: &mut ToolContext) -> Result<()> {
        let mut request = api::SyncFolder::new(self.branch);
        request.on_conflict = self.on_conflict;
        let merged = context.call(&request)?;
        check_not_refused(merged.refusal.as_ref())?;
        Ok(render::synced(&mut Out::plain(&mut context.printed), &request, &merged)?)
    }
}

/// End a branch.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Discard {
    branch: String,
}

impl Arguments for Discard {
    fn perform(self, context: &mut ToolContext) -> Result<()> {
        context
            .show(&api::Discard::new(self.branch), |out, branch| render::discarded(out, std::slice::from_ref(branch)))
    }
}

/// List the branches.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Ls {}

impl Arguments for Ls {
    fn perform(self, context: &mut ToolContext) -> Result<()> {
        context.show(&api::ListBranches::new(), |out, branches| render::branches(out, branches))
    }
}

/// List the steps up to a revision, newest first.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Log {
    rev: String,
    /// Only this many of the newest.
    limit: Option<u64>,
}

impl Arguments for Log {
    fn perform(self, context: &mut ToolContext) -> Result<()> {
        let mut request = api::Log::new(self.rev);
        request.limit = self.limit;
        context.show(&request, |out, steps| render::log_in_brief(out, steps))
    }
}

/// Show how the project differs between two revisions, as a patch. Git's own folder and what it ignores are left out.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Diff {
    to: String,
    /// By default, step 0 or the last sync.
    from: Option<String>,
    /// Only these paths, even if they are ignored or outside the project.
    #[serde(default)]
    paths: Vec<String>,
}

impl Arguments for Diff {
    fn perform(self, context: &mut ToolContext) -> Result<()> {
        let mut request = api::Diff::new(self.to);
        (request.from, request.paths) = (self.from, paths(self.paths));
        (request.with_patches, request.work_only) = (true, true);
        context.show(&request, |out, changes| {
            if changes.is_empty() { writeln!(out, "No file differs") } else { render::work(out, changes) }
        })
    }
}

/// Read a file as it was at a revision.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Cat {
    rev: String,
    /// Absolute, or relative to the folder that the branch was started in, or else to the project.
    path: String,
}

impl Arguments for Cat {
    fn perform(self, context: &mut ToolContext) -> Result<()> {
        context.call(&api::Cat::new(self.rev, self.path))
    }
}
