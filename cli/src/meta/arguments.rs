//! The meta-agents' commands and options.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::builder::TypedValueParser;
use clap::{Args, Subcommand, ValueEnum};
use coppice_agents::{Agent, Check, Controls, ForkAt, MetaModel, Sees, Task, Tasks};
use coppice_runtime::{OsText, parse_duration};

use crate::arguments::Format;
use crate::options::{Limits, Options, Profile, Settings, Upstream, milliseconds, variables};
use crate::session::SetupOptions;

#[derive(Subcommand)]
#[command(defer = true)]
pub enum MetaCommand {
    /// Have a model watch several workers and step in; then merge and check their work
    Supervise {
        /// One worker's prompt; give it once for each
        #[arg(
            long = "worker",
            value_name = "PROMPT",
            required = true,
            requires = "scorer",
            allow_hyphen_values = true
        )]
        workers: Vec<String>,
        /// Run this once in the project, before any worker
        #[arg(long, value_name = "COMMAND")]
        setup: Option<String>,
        /// Look this often, and not after each step
        #[arg(long, value_name = "TIME", value_parser = parse_duration)]
        interval: Option<Duration>,
        /// How often the model may look; with 0 nobody supervises
        #[arg(long, value_name = "N", default_value_t = 100)]
        rounds: usize,
        #[command(flatten)]
        format: Format,
        #[command(flatten)]
        agent: AgentOptions,
        #[command(flatten)]
        meta: MetaOptions,
        #[command(flatten)]
        check: CheckOptions,
        #[command(flatten)]
        job: BudgetedJob,
    },
    /// Fork one step of a run into several strategies at once, and compare how they end
    Explore {
        #[arg(requires = "scorer")]
        rev: String,
        /// A hint to try; give it once for each, and '' for none
        #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
        say: Vec<String>,
        /// A model to try with each hint; give it once for each
        #[arg(long, value_name = "NAME")]
        model: Vec<String>,
        /// Samples of each strategy [default: 1, or 4 of a single one]
        #[arg(short = 'n', long, value_name = "N")]
        samples: Option<usize>,
        #[command(flatten)]
        upstream: Upstream,
        #[command(flatten)]
        settings: Settings,
        #[command(flatten)]
        format: Format,
        #[command(flatten)]
        check: CheckOptions,
        #[command(flatten)]
        job: BudgetedJob,
    },
    /// Find the step at which a check began to fail
    Bisect {
        #[arg(requires = "scorer")]
        rev: String,
        /// A step at which it passes [default: 0, or else the latest that does]
        #[arg(long, value_name = "STEP")]
        good: Option<u64>,
        #[command(flatten)]
        format: Format,
        #[command(flatten)]
        check: CheckOptions,
        #[command(flatten)]
        job: JobOptions,
    },
    /// Have a model improve a workflow's files, replaying only what each edit changes
    Optimize {
        /// A TOML or JSONL file, a Harbor task, or a folder of those
        tasks: PathBuf,
        /// The folder or file to improve, which is laid over each task's project
        #[arg(long, value_name = "PATH", conflicts_with = "dir")]
        workflow: PathBuf,
        /// How many edits may be proposed
        #[arg(long, value_name = "N", default_value_t = 8)]
        rounds: usize,
        /// Recall an answer despite differences in `dates`, in `durations`, or in what a regular expression matches
        #[arg(long, value_name = "PATTERN")]
        mask: Vec<String>,
        /// Run each variant from the start, with no record
        #[arg(long)]
        full_reruns: bool,
        /// Write the winner's files to this folder
        #[arg(long, short, value_name = "DIR")]
        out: Option<PathBuf>,
        #[command(flatten)]
        format: Format,
        #[command(flatten)]
        agent: AgentOptions,
        #[command(flatten)]
        meta: MetaOptions,
        #[command(flatten)]
        job: BudgetedJob,
    },
    /// Try edits to the built-in agent's harness in pairs of runs, and keep one only for a real gain
    Evolve {
        /// A TOML or JSONL file, in which some tasks are held out
        #[arg(conflicts_with_all = ["dir", "no_dir"])]
        tasks: PathBuf,
        /// Try this harness, and have none proposed
        #[arg(long = "try", value_name = "DIR")]
        candidate: Option<PathBuf>,
        /// Try the harness against itself without this refinement, and roll that back unless it is a gain
        #[arg(long, value_name = "ID", conflicts_with = "candidate")]
        refinement: Option<u64>,
        /// How many edits may be proposed
        #[arg(long, value_name = "N", default_value_t = 4)]
        rounds: usize,
        /// Pairs of runs on each task
        #[arg(long, value_name = "N", default_value_t = 5)]
        repeats: usize,
        /// The largest chance of keeping an edit that does nothing
        #[arg(long, value_name = "P", default_value_t = 0.05)]
        alpha: f64,
        /// Leave the harness as it is
        #[arg(long)]
        dry_run: bool,
        #[command(flatten)]
        format: Format,
        #[command(flatten)]
        setup: SetupOptions,
        #[command(flatten)]
        options: Options,
        #[command(flatten)]
        meta: MetaOptions,
        #[command(flatten)]
        job: BudgetedJob,
    },
    /// Score each task's own solution, and the task untouched, to see which are sound here
    Vet {
        /// A TOML or JSONL file, a Harbor task, or a folder of those
        tasks: PathBuf,
        #[command(flatten)]
        format: Format,
        #[command(flatten)]
        options: Options,
        #[command(flatten)]
        job: JobOptions,
    },
    /// Sample a tree of runs for each task, and write tokens and advantages for a GRPO trainer
    Rollout {
        #[command(flatten)]
        tasks: TaskOptions,
        /// Root runs for each task
        #[arg(short = 'G', long, value_name = "N", default_value_t = 8)]
        roots: usize,
        /// Forks of each root; with 0 it is flat GRPO
        #[arg(short = 'K', long, value_name = "N", default_value_t = 4)]
        siblings: usize,
        /// How to choose the turn to fork
        #[arg(long, value_name = "HOW", default_value = "uniform")]
        fork_at: Choice,
        /// The seed of the uniform choice
        #[arg(long, value_name = "N")]
        seed: Option<u64>,
        /// Write each turn's advantage alone, for a server that gives no token ids
        #[arg(long)]
        no_token_ids: bool,
        /// Count each of the agent's calls to the policy's model as a turn
        #[arg(long)]
        no_side_calls: bool,
        /// Keep each run as a branch that can be forked at any step
        #[arg(long)]
        keep: bool,
        /// Label the version of the weights that the server has now; with the same, an unfinished tree goes on
        #[arg(long, value_name = "LABEL")]
        weights: Option<String>,
        /// Let one tree have turns of several models or versions
        #[arg(long)]
        mix_weights: bool,
        /// The header that names each request's tree, for a router [default: x-coppice-tree]
        #[arg(long, value_name = "NAME")]
        tree_header: Option<String>,
        /// [default: the job's name and .jsonl]
        #[arg(long, short, value_name = "FILE")]
        out: Option<PathBuf>,
        #[command(flatten)]
        format: Format,
        #[command(flatten)]
        agent: AgentOptions<false>,
        #[command(flatten)]
        meta: MetaOptions,
        #[command(flatten)]
        check: CheckOptions,
        #[command(flatten)]
        job: BudgetedJob,
    },
    /// Have many workers reach one goal with no leader: a shared main line, a board and messages
    Team(Box<super::team::TeamArguments>),
    /// Print a history as ATIF, Harbor's trajectory format
    Export {
        rev: String,
        /// Write it to this file
        #[arg(long, short, value_name = "FILE")]
        out: Option<PathBuf>,
        /// On one line
        #[arg(long)]
        json: bool,
    },
    /// List the meta-agents' jobs
    Jobs {
        /// Forget these, and discard their branches
        #[arg(long, value_name = "NAME", num_args = 1..)]
        remove: Vec<String>,
        #[command(flatten)]
        format: Format,
    },
    /// For an SDK: reads a request as one line of JSON, and is interrupted when its input ends
    #[command(hide = true)]
    Perform,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Choice {
    Uniform,
    /// The turn whose tokens the model was least sure of
    Entropy,
    /// The turn that the meta-model names
    Meta,
}

impl From<Choice> for ForkAt {
    fn from(choice: Choice) -> Self {
        match choice {
            Choice::Uniform => Self::Uniform,
            Choice::Entropy => Self::Entropy,
            Choice::Meta => Self::Meta,
        }
    }
}

pub fn absolute(path: PathBuf) -> Result<OsText> {
    Ok(std::path::absolute(path)?.into())
}

#[derive(Args)]
pub struct TaskOptions {
    /// A TOML or JSONL file, a Harbor task, or a folder of those; or give one task with --prompt, --dir and --check
    #[arg(required_unless_present = "prompt", conflicts_with_all = ["prompt", "setup", "dir", "no_dir", "scorer", "check_files", "check_sees", "check_timeout", "pass_at", "score_range"])]
    tasks: Option<PathBuf>,
    /// The one task's prompt
    #[arg(long, value_name = "TEXT", requires = "scorer", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Run this once in its project, before any agent
    #[arg(long, value_name = "COMMAND")]
    setup: Option<String>,
}

impl TaskOptions {
    pub fn read(self, agent: &Agent, check: CheckOptions) -> Result<Tasks> {
        let Some(prompt) = self.prompt else { return Ok(Tasks::File(absolute(self.tasks.unwrap_or_default())?)) };
        let mut task = Task::default();
        (task.dir, task.prompt, task.setup, task.check) =
            (agent.sandbox.dir.clone(), prompt, self.setup, check.read()?);
        Ok(Tasks::List(vec![task]))
    }
}

#[derive(Args)]
#[command(next_help_heading = "The agent")]
pub struct AgentOptions<const NEEDS_PROGRAM: bool = true> {
    /// Ask this model, in place of the one that the agent names
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    #[command(flatten)]
    upstream: Upstream,
    #[command(flatten)]
    settings: Settings,
    /// Install the agent with this, once for each task, as on an image that lacks it
    #[arg(long, value_name = "COMMAND")]
    install: Option<String>,
    #[command(flatten)]
    profile: Profile,
    /// The agent and its arguments; the word {prompt} stands for the prompt, which is otherwise its input
    #[arg(last = true, required = NEEDS_PROGRAM)]
    program: Vec<OsString>,
    #[command(flatten)]
    options: Options,
}

impl<const NEEDS_PROGRAM: bool> AgentOptions<NEEDS_PROGRAM> {
    pub fn read(self) -> Result<Agent> {
        let mut agent = Agent::default();
        agent.install = self.install;
        (agent.model, agent.upstream, agent.settings) = (self.model, self.upstream.text(), self.settings.fields());
        (agent.program, agent.sandbox) = (
            self.program.into_iter().map(Into::into).collect(),
            self.profile.for_branch(self.options.create(String::new())?),
        );
        Ok(agent)
    }
}

#[derive(Args)]
#[command(next_help_heading = "The meta-agent's own model")]
pub struct MetaOptions {
    /// [default: that of --model]
    #[arg(long, value_name = "NAME")]
    meta_model: Option<String>,
    /// [default: that of --upstream]
    #[arg(long, value_name = "[NAME=]URL")]
    meta_upstream: Option<String>,
}

impl From<MetaOptions> for MetaModel {
    fn from(options: MetaOptions) -> Self {
        let mut meta = Self::default();
        (meta.model, meta.upstream) = (options.meta_model, options.meta_upstream);
        meta
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum Scope {
    /// Its project's files; all else is as it was at the start
    Project,
    /// All its files
    Files,
    /// Its files and its running processes
    Processes,
}

#[derive(Args)]
#[command(next_help_heading = "The check, which runs in a throwaway fork")]
pub struct CheckOptions {
    /// Status 0 is a reward of 1, 125 says that it can't judge, and any other is 0
    #[arg(long, value_name = "COMMAND", group = "scorer")]
    check: Option<String>,
    /// The same, but with status 0 its last line is the reward: a number, or JSON with a "reward" and its parts
    #[arg(long, value_name = "COMMAND", group = "scorer")]
    score: Option<String>,
    /// The rewards that it may print, such as -1..1; work on which it fails gets the lowest
    #[arg(long, value_name = "LOW..HIGH", requires = "score", allow_hyphen_values = true, value_parser = range)]
    score_range: Option<[f64; 2]>,
    /// A file or folder that agents can't see, and that the check finds in the folder $CHECKS
    #[arg(long, value_name = "PATH")]
    check_files: Option<PathBuf>,
    /// How much of an agent's work it is given [default: project]
    #[arg(long, value_name = "WHAT")]
    check_sees: Option<Scope>,
    /// After this long the reward is 0 [default: 10m]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    check_timeout: Option<Duration>,
    /// The least reward that passes [default: the top of the range, or 1]
    #[arg(long, value_name = "REWARD", allow_negative_numbers = true)]
    pass_at: Option<f64>,
}

fn range(text: &str) -> Result<[f64; 2], &'static str> {
    let ends = text.split_once("..").and_then(|(low, high)| Some([low.parse().ok()?, high.parse().ok()?]));
    ends.ok_or("it takes two numbers, as in 0..1")
}

impl CheckOptions {
    pub fn read(self) -> Result<Check> {
        let mut check = Check::default();
        (check.prints_reward, check.command) = (self.score.is_some(), self.check.or(self.score).unwrap_or_default());
        (check.files, check.pass_at) = (self.check_files.map(absolute).transpose()?, self.pass_at);
        (check.timeout_ms, check.range) = (self.check_timeout.map(milliseconds), self.score_range);
        check.sees = match self.check_sees {
            None | Some(Scope::Project) => Sees::Project,
            Some(Scope::Files) => Sees::Files,
            Some(Scope::Processes) => Sees::Processes,
        };
        Ok(check)
    }
}

#[derive(Args)]
#[command(next_help_heading = "The job, which the same command goes on with until it is finished")]
pub struct JobOptions {
    /// Its name, which its branches' names start with
    #[arg(long)]
    name: Option<String>,
    /// Drop what it has done so far
    #[arg(long)]
    restart: bool,
    /// How many runs may go at once [default: 8; all workers of supervise; 64 of a team; or for bisect 1]
    #[arg(long, short, value_name = "N")]
    jobs: Option<usize>,
    /// How often to try again after a failure that is no fault of the agent's
    #[arg(long, value_name = "N", default_value_t = 2)]
    retries: usize,
    /// Set a variable for checks, and for no agent; NAME alone passes on your own value
    #[arg(long, value_name = "NAME=VALUE", value_parser = variables().try_map(as_text))]
    check_env: Vec<(String, String)>,
    /// Give checks these paths as they were at the start, as they get a test runner's files; a pattern as in .gitignore
    #[arg(long, value_name = "PATTERN")]
    protect: Vec<String>,
}

fn as_text((name, value): (String, OsText)) -> Result<(String, String), &'static str> {
    Ok((name, value.to_str().ok_or("the value is not UTF-8")?.to_owned()))
}

impl From<JobOptions> for Controls {
    fn from(JobOptions { name, restart, jobs, retries, check_env, protect }: JobOptions) -> Self {
        let mut controls = Self::default();
        (controls.name, controls.restart, controls.jobs, controls.retries) = (name, restart, jobs, retries);
        controls.check_env.extend(check_env);
        controls.protect = protect;
        controls
    }
}

#[derive(Args)]
pub struct BudgetedJob {
    #[command(flatten)]
    job: JobOptions,
    #[command(flatten)]
    limits: Limits,
    /// Start no more runs once the job has made this many model calls; each run has by default 200 and an hour
    #[arg(long, value_name = "N", help_heading = "Budget")]
    total_calls: Option<u64>,
    /// Or has used this many tokens
    #[arg(long, value_name = "N", help_heading = "Budget")]
    total_tokens: Option<u64>,
}

impl From<BudgetedJob> for Controls {
    fn from(BudgetedJob { job, limits, total_calls, total_tokens }: BudgetedJob) -> Self {
        let mut controls = Self::from(job);
        (controls.budget, controls.total_calls, controls.total_tokens) = (limits.budget(), total_calls, total_tokens);
        controls
    }
}
