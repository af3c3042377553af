//! The commands and their arguments.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};
use coppice_runtime::{HostRule, OsText, parse_duration};

use crate::changes::{Apply, Checkout, Diff, Merge, Sync};
use crate::everyday::{Allow, Exec, Rollback, Run, Undo};
use crate::options::{Edits, Limits, Options, Permissions, variables};

/// Record a run, then fork it or roll it back from any step: files and running processes together.
#[derive(Parser)]
#[command(name = "coppice", version)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Args, Clone, Copy)]
pub struct Format {
    /// Print one JSON object a line
    #[arg(long)]
    pub json: bool,
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Start a branch on a folder
    New {
        name: String,
        #[command(flatten)]
        format: Format,
        #[command(flatten)]
        options: Options,
    },
    /// Run a command in a branch's persistent bash, and commit a step
    #[command(
        override_usage = "coppice exec [OPTIONS] [BRANCH] COMMAND\n       coppice exec [OPTIONS] BRANCH PROGRAM ARGUMENT..."
    )]
    Exec(Exec),
    /// Work in a branch from your terminal, and commit a step on leaving
    Shell { branch: Option<String> },
    /// Run your agent in a new branch, and record each of its steps
    Run(Box<Run>),
    /// Join a branch's agent from your terminal; Ctrl-] leaves it running
    Attach {
        branch: Option<String>,
        /// Don't sum the branch up when the agent exits
        #[arg(long, short)]
        quiet: bool,
    },
    /// Say what a branch is doing, what it has changed and what it was refused
    Status {
        branch: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Go back to just before your last prompt or command; Ctrl-\ does that in an agent
    Undo(Undo),
    /// Bring back what the last undo or rollback took; Ctrl-^ does that in an agent
    Redo {
        branch: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Let a branch reach more hosts, or give it a variable or a path
    Allow(Allow),
    /// List the agents' profiles, or print one
    Profiles {
        name: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Copy an agent's transcripts to your home folder, so that it can resume them there
    Transcript {
        rev: Option<String>,
        /// Also replace a transcript on the host that has diverged from the branch's
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Wait for a branch's agent, and exit with its status
    Wait { branch: Option<String> },
    /// Add a user's message to the next model request of a branch's agent
    #[command(override_usage = "coppice say [BRANCH] TEXT")]
    Say {
        branch: String,
        #[arg(allow_hyphen_values = true)]
        text: Option<String>,
    },
    /// Run a history again on its recorded answers; status 1 if it goes differently
    #[command(override_usage = "coppice replay [OPTIONS] [REV] NAME")]
    Replay {
        /// The end of the history to run again
        rev: String,
        /// The new branch that runs it
        name: Option<String>,
        /// Ignore differences in `dates`, in `durations`, or in what a regular expression matches
        #[arg(long, value_name = "PATTERN")]
        mask: Vec<String>,
        /// Report each difference, and go on with the recorded answers
        #[arg(long)]
        keep_going: bool,
        /// Where the replay ends, let the agent go on with the real model
        #[arg(long)]
        live: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Start a branch from any step, with that step's files and processes
    #[command(override_usage = "coppice fork [OPTIONS] [REV] NAME")]
    Fork {
        /// A step, such as main@3, or a branch as it is now
        rev: String,
        /// The new branch
        name: Option<String>,
        /// Make NAME-1 to NAME-N
        #[arg(short = 'n', value_name = "N")]
        count: Option<u32>,
        /// Run nothing until `resume`
        #[arg(long)]
        paused: bool,
        /// Leave the step's processes behind
        #[arg(long)]
        files_only: bool,
        /// Also seed $RANDOM anew, and send signal 62 to each process that handles it
        #[arg(long)]
        reseed: bool,
        #[command(flatten)]
        format: Format,
        #[command(flatten)]
        edits: Edits,
        #[command(flatten)]
        permissions: Permissions,
    },
    /// Put a branch back to a step; what that replaces stays reachable by id
    #[command(override_usage = "coppice rollback [OPTIONS] [BRANCH] REV")]
    Rollback(Rollback),
    /// List the steps up to a revision, newest first (with --json, oldest first)
    Log {
        rev: Option<String>,
        /// Only the steps with a prompt or a command
        #[arg(long, conflicts_with = "graph")]
        prompts: bool,
        /// Only the steps with a prompt or a command that has these words
        #[arg(long, value_name = "WORDS", conflicts_with = "graph", allow_hyphen_values = true)]
        grep: Option<String>,
        /// Draw REV with its forks and what rollbacks left behind, or without REV every branch
        #[arg(long)]
        graph: bool,
        /// Also draw the discarded branches that have no reward or other note
        #[arg(long, requires = "graph")]
        discarded: bool,
        /// Only the newest N
        #[arg(short = 'n', value_name = "N")]
        limit: Option<u64>,
        /// One line for each step
        #[arg(long, conflicts_with = "json")]
        oneline: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Serve a web page on loopback that draws the branches live, and print its address
    View {
        /// The step to open it at
        rev: Option<String>,
        /// By default, any that is free
        #[arg(long)]
        port: Option<u16>,
        #[command(flatten)]
        format: Format,
    },
    /// Show one step: its command, output, processes and changes
    Show {
        rev: Option<String>,
        /// Print the bytes of the step's model request
        #[arg(long, conflicts_with_all = ["json", "response"])]
        request: bool,
        /// Print the bytes of the model's response since the step before
        #[arg(long, conflicts_with = "json")]
        response: bool,
        /// Also show changes in git's own folder, in what it ignores, and outside the project
        #[arg(long)]
        all: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Show the work between two steps: the project, without git's own folder and what git ignores
    #[command(override_usage = "coppice diff [OPTIONS] [[FROM] TO] [-- PATH...]")]
    Diff(Diff),
    /// Print a file as it was at a step
    #[command(override_usage = "coppice cat [OPTIONS] [REV] PATH")]
    Cat {
        rev: String,
        /// Absolute, or relative to the folder that the branch was started in, or else to the project
        path: Option<PathBuf>,
        #[command(flatten)]
        format: Format,
    },
    /// Merge a revision's files into a branch, as one step; a conflict changes nothing
    Merge(Merge),
    /// Merge the project's changes into the real folder, all of them or none, or make a git branch of them
    Apply(Apply),
    /// Merge your edits of the real folder into a branch, as one step
    Sync(Sync),
    /// Write a revision's project to a folder for your editor
    #[command(override_usage = "coppice checkout [OPTIONS] [REV] DIR")]
    Checkout(Checkout),
    /// End branches; their work stays reachable by id
    Discard {
        #[arg(value_name = "BRANCH", required = true)]
        branches: Vec<String>,
        /// Give up their work since the last step, rather than save that first
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Put a branch on disk, where none of its clocks run, until `resume`
    Pause {
        branch: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Let a paused branch go on
    Resume {
        branch: Option<String>,
        #[command(flatten)]
        format: Format,
        #[command(flatten)]
        limits: Limits,
    },
    /// Reach a branch's TCP port from the host, and print the address; without PORT, list those that are forwarded
    Port {
        branch: Option<String>,
        port: Option<u16>,
        /// The port on the host's loopback; by default, any that is free
        #[arg(long, value_name = "PORT", requires = "branch")]
        host_port: Option<u16>,
        /// Stop forwarding the port
        #[arg(long, requires = "branch", conflicts_with = "host_port")]
        close: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Print events as they happen: each BRANCH's from its start, or else every branch's from now on
    Watch {
        #[arg(value_name = "BRANCH")]
        branches: Vec<String>,
        /// Go on after the event that had this cursor; 0 is the oldest that is kept
        #[arg(long, value_name = "CURSOR", conflicts_with = "new")]
        from: Option<u64>,
        /// Skip what has happened so far
        #[arg(long)]
        new: bool,
        /// Print what there is, and exit
        #[arg(long)]
        no_follow: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Show what a revision may do, or without one what these options would allow
    Policy {
        #[arg(conflicts_with_all = ["dir", "env", "root", "Permissions"])]
        rev: Option<String>,
        /// Print it as a profile for macOS's sandbox-exec, where it has never been run
        #[arg(long, conflicts_with = "json")]
        seatbelt: bool,
        #[command(flatten)]
        format: Format,
        #[command(flatten)]
        options: Options,
    },
    /// Take a handler off its branches; one whose program has gone refuses until then
    Release { handler: String },
    /// Serve branches to an MCP client on standard input and output; those that it starts get these options
    Mcp {
        #[command(flatten)]
        options: Options,
    },
    /// Serve another sandbox's API on loopback, and print the variables that point its SDKs there
    Serve {
        api: ServedApi,
        /// By default, any that is free
        #[arg(long)]
        port: Option<u16>,
        /// The image of the template `base` [default: this machine's programs]
        #[arg(long, value_name = "SOURCE")]
        image: Option<String>,
        /// The user of each template that is built on an image [default: the template's own]
        #[arg(long, value_name = "NAME")]
        user: Option<String>,
        #[command(flatten)]
        permissions: Permissions,
    },
    /// Print the JSON Schema of events, or of the daemon's API
    Schema { of: Subject },
    #[command(flatten)]
    Session(crate::session::SessionCommand),
    #[command(flatten)]
    Meta(Box<crate::meta::MetaCommand>),
    /// Send a revision and its history to a remote store, processes included
    Push {
        rev: String,
        /// A folder, or s3://BUCKET/PREFIX with the usual AWS_ variables
        remote: String,
        /// Its name there [default: the branch's, or else only its id]
        name: Option<String>,
        /// Send it even if its processes have held your login, which whoever pulls it can then read
        #[arg(long)]
        with_login: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Take a revision from a remote store as a branch; without REV, list what is there
    Pull {
        /// A folder, or s3://BUCKET/PREFIX with the usual AWS_ variables
        remote: String,
        /// The name or id that it was pushed under, and maybe @N
        rev: Option<String>,
        /// The branch to make, or to move on [default: that name]
        name: Option<String>,
        /// The server that its agent is to ask; its own never comes along
        #[arg(long, value_name = "[NAME=]URL", requires = "rev")]
        upstream: Vec<String>,
        #[command(flatten)]
        format: Format,
        #[command(flatten)]
        permissions: Permissions,
    },
    /// List the images that are unpacked
    #[command(args_conflicts_with_subcommands = true)]
    Images {
        #[command(subcommand)]
        change: Option<ImagesCommand>,
        #[command(flatten)]
        format: Format,
    },
    /// List the branches
    Ls(Format),
    /// List the processes of a branch, or of all running branches
    Ps {
        branch: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Check that this machine can run coppice
    Doctor(Format),
    /// Check every object and step in the store
    Verify(Format),
    /// Free what no branch or recent rollback reaches, and show the store's sizes and each branch's share
    Gc {
        /// Keep what rollbacks and discards left within this time, such as 0, 2h or 7d
        #[arg(long, value_name = "TIME", value_parser = parse_duration)]
        keep: Option<Duration>,
        /// Show what would be freed, and remove nothing
        #[arg(long)]
        dry_run: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Free the processes of old steps, and keep their files and events
    Thin {
        /// A branch, or NAME@N for its history up to there. Steps that other branches have too stay whole, unless those are named.
        #[arg(required = true, value_name = "BRANCH")]
        revs: Vec<String>,
        /// Keep this many of the newest steps whole
        #[arg(long, value_name = "N", default_value_t = 10)]
        keep_last: u64,
        /// Also keep each step whole whose number is a multiple of this
        #[arg(long, value_name = "N")]
        keep_every: Option<u64>,
        /// Count the steps, and change nothing
        #[arg(long)]
        dry_run: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Show or change the store's settings
    Config {
        name: Option<String>,
        /// A size such as 2G, a time such as 5m, `unlimited` or `default`
        value: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Look after the daemon, which other commands start when they need it
    #[command(subcommand)]
    Daemon(DaemonCommand),
    /// Record a run with a live server, break it, and try fixes side by side; then fork an agent
    Demo,
    /// Print the script by which a shell completes commands, options and branch names
    Completions {
        #[arg(value_parser = ["bash", "zsh", "fish"])]
        shell: String,
    },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Subject {
    Events,
    Api,
}

#[derive(Subcommand)]
pub enum ImagesCommand {
    /// Unpack an image ahead, or fetch it again if its tag has moved
    Add {
        source: String,
        #[command(flatten)]
        format: Format,
    },
    /// Build a folder with a Dockerfile; what hasn't changed comes from the last build
    Build {
        #[arg(default_value = ".")]
        dir: String,
        /// A name to use it by, as in --image NAME or FROM NAME
        #[arg(short, long, value_name = "NAME")]
        tag: Option<String>,
        /// The stage to build, if not the last
        #[arg(long, value_name = "STAGE")]
        target: Option<String>,
        /// A value for an ARG; a bare NAME passes your own. It is stored with the build's steps.
        #[arg(long, value_name = "NAME=VALUE", value_parser = variables())]
        build_arg: Vec<(String, OsText)>,
        /// Let its commands reach a name, an address, *.NAME or a registry such as pypi or npm
        #[arg(long, value_name = "HOST[:PORT]")]
        allow_host: Vec<HostRule>,
        /// Run every instruction again
        #[arg(long)]
        no_cache: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Make an image of a revision's files
    Commit {
        rev: String,
        name: String,
        #[command(flatten)]
        format: Format,
    },
    /// Forget an image; `gc` frees it once no branch needs it
    Remove {
        source: String,
        #[command(flatten)]
        format: Format,
    },
}

#[derive(Subcommand)]
pub enum DaemonCommand {
    /// Start the daemon, unless it is running
    Start,
    /// Describe the daemon; status 1 if there is none
    Status(Format),
    /// Save every running branch to disk, and end the daemon
    Stop {
        /// Stop even if some work can't be saved, as on a full disk
        #[arg(long)]
        force: bool,
    },
    /// Print the daemon's log; `coppice config log-level debug` adds every request
    Log {
        /// Only the last lines
        #[arg(short = 'n', long, value_name = "N")]
        lines: Option<usize>,
    },
    /// Run the daemon in the foreground
    Run {
        #[arg(long, hide = true)]
        announce: bool,
    },
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum ServedApi {
    E2b,
}
