use coppice_trace::effect::{EffectKind, Reversibility, Verdict};
use coppice_trace::model::{Budget, Order};
use coppice_trace::{Event, Id, OsText};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[cfg(doc)]
use super::Update;
use super::{Create, Permissions};

request! {
    /// Runs one string in a branch's shell, and commits a step.
    Exec {
        branch: String,
        command: OsText,
        ..
        timeout_ms: Option<u64>,
        /// By default it is reversible.
        mark: Option<Reversibility>,
        /// Whether the client will send input. See [`crate::Client::call_with_input`].
        has_input: bool,
        /// At a timeout or an interruption only the command's own processes end, and what they started runs on.
        spares_children: bool,
        /// `USER[:GROUP]` of the branch's image. With this or a service, the command has a shell of its own.
        user: Option<String>,
        /// The service to run it in.
        service: Option<String>,
        /// A session's events, which the step has before the command.
        events: Vec<Event>,
        /// It is a conflict if the branch's last step is another.
        at: Option<Id>,
    }
}

request! {
    /// Commits a step that has a session's events and no command.
    Record {
        branch: String,
        events: Vec<Event>,
        ..
        /// It is a conflict if the branch's last step is another.
        at: Option<Id>,
    }
}

request! {
    /// Adds a session's events to the step of the command that is running, after its outcome.
    Append { branch: String, events: Vec<Event>, }
}

request! {
    /// Starts branches from a step: all of them or none.
    Fork {
        rev: String,
        name: String,
        ..
        /// Makes `NAME-1` to `NAME-N` instead of `NAME`.
        count: Option<u32>,
        /// They run nothing until they are resumed.
        paused: bool,
        files_only: bool,
        /// Also seeds `$RANDOM` anew, and sends signal 62 to each process that handles it.
        reseed: bool,
        /// For the step's agent.
        orders: Vec<Order>,
        /// Its agent has only what was left of the budget at that step.
        same_budget: bool,
        /// They can only narrow those of the step.
        permissions: Permissions,
    }
}

request! {
    /// Saves a branch, and puts it back to a step or forward to an abandoned one.
    Rollback {
        branch: String,
        rev: String,
        ..
        /// Gives up the work since its last step, rather than save that first.
        force: bool,
        files_only: bool,
        /// Also seeds `$RANDOM` anew, and sends signal 62 to each process that handles it.
        reseed: bool,
        /// For the step's agent.
        orders: Vec<Order>,
        /// It has only what was left of the budget at that step.
        same_budget: bool,
        /// It runs nothing until it is resumed.
        paused: bool,
    }
}

request! {
    /// Rolls a branch back to just before the user's last prompt, or else its last command, and reruns nothing.
    Undo {
        branch: String,
        ..
        /// Before the last prompt or command that has these words.
        words: Option<String>,
        /// Also tells the outcome on each terminal that shows its agent.
        tells_screen: bool,
        files_only: bool,
    }
}

request! {
    /// Rolls a branch forward to where its last undo or rollback left it, unless it has taken another way since.
    Redo { branch: String, }
}

request! {
    /// Tells what a branch is doing, what it has changed and what it was refused.
    Inspect { branch: String, }
}

request! {
    /// Writes the transcripts of a revision's agent to the user's home folder, where the agent then finds them.
    BringTranscripts { rev: String, .. /** Also replaces one that has gone another way there. */ force: bool, }
}

request! {
    /// Saves a branch and ends it. The reply's id brings it back, and its steps stay reachable by theirs.
    Discard { branch: String, .. /** Gives up the work since its last step, rather than save that first. */ force: bool, }
}

request! {
    /// Runs a bash of its own on the client's input, and commits a step.
    Shell { branch: String, .. /** With one, the shell is interactive. */ terminal: Option<Terminal>, }
}

request! {
    Terminal { /** As in `$TERM`. */ kind: String, size: Size, }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Size {
    pub rows: u16,
    pub columns: u16,
}

impl Size {
    /// For a terminal that nobody looks at.
    pub const USUAL: Self = Self { rows: 24, columns: 80 };
}

request! {
    /// Tells a branch's interactive shell, or else its agent, that its window has changed.
    Resize { branch: String, size: Size, }
}

request! {
    /// Puts a branch on disk, where none of its clocks run, until it is resumed.
    Pause { branch: String, }
}

request! {
    /// Lets a paused branch go on. A run whose budget is spent gets as much again.
    Resume {
        branch: String,
        ..
        /// Replaces those limits, and starts counting afresh.
        budget: Budget,
        /// A budget that is spent stays so.
        same_budget: bool,
        /// For its agent, before that asks its model again.
        orders: Vec<Order>,
    }
}

request! {
    /// Starts a branch with an agent, each of whose model requests is a step. If the client hangs up, the agent is ended.
    Run {
        /// An empty name is made up, and told in [`Update::Named`].
        branch: Create,
        program: Vec<OsText>,
        ..
        /// A program and its arguments that start the agent, whose profile is still chosen by `program`.
        launcher: Vec<OsText>,
        /// Starts from this revision and not from a folder. Of `branch`, only the name, the profile and the permissions then count.
        from: Option<String>,
        /// The model server's root. By default, each protocol's vendor.
        upstream: Option<String>,
        budget: Budget,
        /// They hold from its first request.
        orders: Vec<Order>,
        /// Absolute paths. The step by which one of these files was first opened says so.
        traced_files: Vec<OsText>,
        /// Leaves Anthropic requests that have no cache marks as they are.
        no_cache_marks: bool,
        terminal: Option<Size>,
        /// Whether the client shows that on a terminal of its own, which is then drawn again after a rollback.
        has_screen: bool,
        /// Returns once the agent has started.
        detach: bool,
        /// Whether the client will send input. See [`crate::Client::call_with_input`].
        has_input: bool,
        /// Whether the client has all of that input already. Step 0 then waits for its end, and not just for a gap in it.
        is_input_whole: bool,
    }
}

request! {
    /// Sends what a branch's agent has lately printed and prints from now on, until it exits.
    Attach { branch: String, .. size: Option<Size>, has_input: bool, }
}

request! {
    /// Has every [`Run`] and [`Attach`] of a branch return, and leaves the agent running.
    Detach { branch: String, }
}

request! {
    /// Returns when a branch's agent has exited, and fails if its budget is spent first.
    Wait { branch: String, }
}

request! {
    /// Adds a user's message to the next model request of a branch's agent, and keeps it there.
    Say { branch: String, text: String, }
}

request! {
    /// Runs a history again from step 0 in a new branch, on its recorded answers.
    Replay {
        rev: String,
        name: String,
        ..
        /// What doesn't count as a difference: `dates`, `durations`, or regular expressions.
        masks: Vec<String>,
        keep_going: bool,
        /// Lets the agent go on with the real model from where the replay ends. Otherwise it is paused there.
        live: bool,
    }
}

request! {
    /// Sends the bytes of a step's model request, or of the responses that came since the step before, as output.
    Body {
        rev: String,
        ..
        of_response: bool,
        /// Only this call's. At the step that has its response, its request is as it went upstream, if that differed.
        call: Option<u64>,
    }
}

request! {
    /// Gives the model calls up to a revision, each with the messages that were new in it.
    Transcript {
        rev: String,
        ..
        /// Leaves out those that were answered by this step.
        after_step: u64,
        with_tokens: bool,
    }
}

/// Attaches a `decided`, `scored` or `feedback` event to a step, whose id stays as it is.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct Note {
    pub rev: String,
    pub event: Event,
}

impl Note {
    pub fn new(rev: impl Into<String>, event: Event) -> Self {
        Self { rev: rev.into(), event }
    }
}

request! {
    /// Leads a TCP port of the host's loopback to one of a branch's, until it is closed or the daemon stops.
    ForwardPort { branch: String, port: u16, .. /** By default, any that is free. */ host_port: Option<u16>, }
}

request! {
    /// Joins the client's input and output to a port of a branch, without a port on the host.
    Connect { branch: String, port: u16, }
}

request! { ClosePort { branch: String, port: u16, } }

request! { ListPorts { .. branch: Option<String>, } }

request! {
    /// Frees what no branch or recent rollback reaches.
    Collect { .. /** Overrides the setting `keep-abandoned`. */ keep_seconds: Option<u64>, dry_run: bool, }
}

request! {
    /// Lets go of the processes of the steps up to some revisions, and keeps their files and events. The next `gc` frees them.
    ///
    /// A branch's last whole step stays whole, and so does the history of every branch that isn't named, and a step whose id a
    /// rollback or discard gave, unless that is named.
    Thin {
        revs: Vec<String>,
        ..
        /// How many of the newest steps stay whole.
        keep_last: u64,
        /// So does each step whose number is a multiple of this.
        keep_every: Option<u64>,
        dry_run: bool,
    }
}

request! {
    /// Waits, for up to half a minute, while the store has outgrown a `gc` that is under way. Whoever makes work without
    /// end calls this first, since busy processors would otherwise leave that `gc` further and further behind.
    AwaitGc {}
}

request! {
    /// Lets what some branches have abandoned expire now, so that the next collection frees it.
    Expire {
        /// The start of their names. It ends in a dot, as that of a job's branches does.
        prefix: String,
    }
}

request! {
    /// Lists the store's settings, or one of them. A value, which may be `unlimited` or `default`, changes it first.
    Configure { .. name: Option<String>, value: Option<String>, }
}

request! { ListBranches { .. /** Only this one, if it is there. */ name: Option<String>, } }

request! {
    /// Lists the processes of one branch, or of all that are running.
    ListProcesses { .. branch: Option<String>, }
}

request! {
    /// Lists the steps up to a revision, oldest first.
    Log { rev: String, .. /** Only this many of the newest. */ limit: Option<u64>, }
}

request! {
    /// Lists the steps that lead to some revisions, through merges too: each once, and after its first parent.
    Graph {
        ..
        /// With none, those of every branch, and all that rollbacks and discards left behind.
        revs: Vec<String>,
        /// Only so many steps on each way back. With 1, the revisions themselves.
        depth: Option<u64>,
    }
}

request! { Show { rev: String, .. /** Changes that are left out get no patch. */ work_only: bool, } }

request! {
    /// Sends a file's bytes as [`Update::Stdout`]. A relative path starts at the branch's subfolder, or else at the project.
    Cat { rev: String, path: OsText, .. /** Of a symbolic link, sends its target. */ no_follow: bool, }
}

request! {
    /// Sends events as they happen, until its branches are discarded.
    Watch {
        ..
        /// Each from its start. With none, every branch from now on.
        branches: Vec<String>,
        /// Starts after this cursor, or with 0 at the oldest event that is kept.
        from: Option<u64>,
        only_new: bool,
        /// Returns once it has sent what there is.
        no_follow: bool,
    }
}

request! {
    /// Has the client asked about some effects of these branches and their later forks, until it is released. While
    /// it isn't connected they are refused. See [`crate::Client::handle`].
    Handle {
        name: String,
        branches: Vec<String>,
        effects: Vec<EffectKind>,
        ..
        /// By default, a minute.
        timeout_ms: Option<u64>,
        /// The branches are yet to be made.
        upcoming: bool,
    }
}

/// Answers one of a handler's questions.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct Decide {
    pub question: u64,
    pub verdict: Verdict,
}

impl Decide {
    pub fn new(question: u64, verdict: Verdict) -> Self {
        Self { question, verdict }
    }
}

request! {
    /// Takes a handler off all its branches, and returns those.
    Release { name: String, }
}

request! {
    /// Gives the policy that a fork of a revision would have, or else a new branch.
    ShowPolicy { .. rev: Option<String>, of_new: Option<Create>, }
}

request! { Verify {} }

request! { Status {} }

request! {
    /// Saves every running branch and ends the daemon. If one can't be saved this fails, and the daemon runs on.
    Stop {
        ..
        /// Gives up the work that can't be saved.
        // A daemon of any release must be able to read the plain request.
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        force: bool,
    }
}
