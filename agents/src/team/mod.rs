//! Many workers on one goal with no leader. This only carries their messages and guards their main line.

mod adapter;
mod board;
mod changes;
mod git;
mod listener;
mod log;
mod mainline;
mod schedule;
mod state;
mod status;
mod tool_handler;
mod tools;
mod turn;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::path::{Component, Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
pub use board::{BoardEntry, EntryType};
use coppice_runtime::{Client, Error, ErrorKind, Id, LogFailure, OsText, api};
pub use git::team_to_git;
use log::{Log, Record};
use parking_lot::Mutex;
use schedule::Signal;
use serde::{Deserialize, Serialize};
use serde_json::json;
use state::State;
pub use state::{Proposal, Verdict};
pub use status::{TeamStatus, TeamWorker, search_board, team_status, tell_team};

use crate::common::calls::{pause, within};
use crate::common::excerpts::brief;
use crate::jobs::agent::Agent;
use crate::jobs::blame::Suspect;
use crate::jobs::check::{Check, Sees};
use crate::jobs::job::{Controls, Job, Listener, SERVERS, Standing, perform};
use crate::jobs::task::{Stage, Suite, Task};
use crate::session::{OpenSession, Setup};

const MAX_WORKERS: usize = 4096;
const USUAL_SLOTS: usize = 64;
/// The host that workers' tools call. The name is reserved, so without the team a call goes nowhere.
const HOST: &str = "team.invalid";
const TOOLS_FOLDER: &str = "/run/coppice/bin";
/// With waits that double from a tenth of a second, this outlasts a restart of the daemon.
const TRIES: u32 = 9;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Team {
    pub goal: String,
    pub workers: usize,
    pub dir: OsText,
    /// Runs once, before any worker.
    pub setup: Option<String>,
    /// A proposal is merged only if this succeeds and its reward doesn't fall. It sees the main line and nothing else.
    pub check: Check,
    /// Paths from `dir` that no proposal may change.
    pub protected: Vec<PathBuf>,
    /// Without a program, the workers are sessions of the built-in agent with this model, upstream and settings.
    pub agent: Agent,
    /// The rest of those sessions' setup. Their harness is read-only.
    pub session: Setup,
    /// In place of the prompt that has the workers' loop.
    pub prompt: Option<String>,
    /// Of the team's running time.
    pub deadline_ms: Option<u64>,
    /// Between two workers' first turns.
    pub stagger_ms: u64,
    pub nudge_ms: u64,
    pub claim_ms: u64,
    /// Its `jobs` is how many workers are in a turn at once, by default 64, and its `budget` is each turn's.
    pub controls: Controls,
}

impl Default for Team {
    fn default() -> Self {
        let (goal, dir, setup, check, protected, agent, session, prompt, deadline_ms, controls) = Default::default();
        let (workers, stagger_ms, nudge_ms, claim_ms) = (4, 500, 600_000, 1_800_000);
        Self {
            goal,
            workers,
            dir,
            setup,
            check,
            protected,
            agent,
            session,
            prompt,
            deadline_ms,
            stagger_ms,
            nudge_ms,
            claim_ms,
            controls,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Teamed {
    #[serde(flatten)]
    pub status: TeamStatus,
    pub job: Standing,
}

/// What is counted of a worker, and needn't outlast the team's process.
#[derive(Default)]
struct WorkerCounters {
    recent_calls: VecDeque<Instant>,
    /// Since it last posted or proposed.
    silent_steps: usize,
    fruitless_nudges: usize,
    has_compacted: bool,
    /// By the key of each message of this turn, the last call that sent it.
    senders: HashMap<String, String>,
}

/// What all of a team's threads share.
struct TeamContext<'a> {
    /// The job, on the home node.
    job: &'a Job<'a>,
    request: &'a Team,
    stage: &'a Stage<'a>,
    protected: Vec<PathBuf>,
    /// The step that every worker is a fork of.
    ready: Id,
    log: Log,
    state: Mutex<State>,
    counters: Vec<Mutex<WorkerCounters>>,
    signals: mpsc::Sender<Signal>,
    is_over: Arc<AtomicBool>,
}

impl Team {
    fn is_built_in(&self) -> bool {
        self.agent.is_built_in()
    }

    fn session_setup(&self) -> Setup {
        let Agent { model, upstream, settings, .. } = self.agent.clone();
        Setup { model, upstream, settings, freezes_harness: Some(true), ..self.session.clone() }
    }

    /// The protected paths from the top of the project, with the targets of those that are links.
    fn protected_in(&self, stage: &Stage) -> Vec<PathBuf> {
        let named = self.protected.iter().map(|path| stage.dir().path().join(path));
        let paths = BTreeSet::from_iter(named.flat_map(|path| path.canonicalize().into_iter().chain([path])));
        paths.iter().filter_map(|path| path.strip_prefix(&stage.project).ok()).map(Path::to_owned).collect()
    }

    fn check(&self) -> Result<(), Error> {
        within("the number of workers", self.workers, 1..=MAX_WORKERS)?;
        let (Controls { total_calls, total_tokens, .. }, is_plain) =
            (&self.controls, |part| matches!(part, Component::Normal(_)));
        Err(match self.protected.iter().find(|path| path.as_os_str().is_empty() || !path.components().all(is_plain)) {
            _ if self.goal.trim().is_empty() => Error::invalid("the goal is empty"),
            _ if total_calls.or(*total_tokens).or(self.deadline_ms).is_none() => {
                Error::invalid("a team needs a budget").hint("pass --total-tokens, --total-calls or --deadline")
            }
            Some(path) => Error::invalid(format!(
                "the protected path {} isn't a relative one inside the team's folder",
                path.display()
            )),
            None if self.nudge_ms == 0 || self.claim_ms == 0 => {
                Error::invalid("the time until a nudge, and a claim's, can't be 0")
            }
            None if self.is_built_in() => return self.session_setup().check(),
            None => return self.agent.identity().map(drop),
        })
    }
}

impl TeamContext<'_> {
    /// Appends what `decide` gives while nothing else changes the team, and returns once that is on disk.
    fn write_if<T>(&self, decide: impl FnOnce(&State) -> Result<(Option<Record>, T)>) -> Result<T> {
        let mut state = self.state.lock();
        let (record, outcome) = decide(&state)?;
        let is_urgent = !matches!(record, None | Some(Record::Spent { .. } | Record::Clock { .. }));
        if let Some(record) = record {
            self.log.append(&record)?;
            state.apply(record);
        }
        let stirred = std::mem::take(&mut state.stirred);
        drop(state);
        let synced = if is_urgent { self.log.sync() } else { Ok(()) };
        stirred
            .into_iter()
            .for_each(|worker| self.signals.send(Signal::Stirred(worker)).or_debug("signal the scheduler"));
        synced.map(|()| outcome)
    }

    fn write(&self, record: Record) -> Result<()> {
        self.write_if(|_| Ok((Some(record), ())))
    }

    fn is_over(&self) -> bool {
        self.is_over.load(Ordering::Relaxed) || self.job.client.is_cancelled()
    }

    /// A client for a node, whose calls end with the team or when the flag is set.
    fn client_at(&self, job: &Job, flag: Arc<AtomicBool>) -> Client {
        let (outer, is_over) = (job.client.clone(), self.is_over.clone());
        job.client.clone().hanging_up_when(move || {
            outer.is_cancelled() || [&is_over, &flag].iter().any(|flag| flag.load(Ordering::Relaxed))
        })
    }
}

/// Tries again after whatever may pass.
fn patiently<T>(job: &Job, mut work: impl FnMut() -> Result<T>) -> Result<T> {
    let mut failed = 0;
    loop {
        let error = match work() {
            Ok(done) => return Ok(done),
            Err(error) => error,
        };
        let may_pass =
            error.downcast_ref().is_none_or(|error: &Error| error.kind == ErrorKind::Failed) && !error.is::<Suspect>();
        let backoff = Duration::from_millis(100 << failed);
        failed += 1;
        if !may_pass || failed == TRIES || job.is_lost() || pause(job.client, backoff).is_err() {
            return Err(error);
        }
    }
}

/// The start with the team's tools, and for the built-in agent a kernel.
fn get_ready(job: &Job, request: &Team, stage: &Stage) -> Result<Id> {
    let name = job.branch("ready");
    job.once(&name, || {
        let fork = api::Fork::new(stage.start.id.to_string(), &name);
        job.anew(&name, || job.call(&fork)).context("workers can't be forks of what the setup has left")?;
        let install = format!("mkdir -p {TOOLS_FOLDER} && cat >{TOOLS_FOLDER}/team && chmod +x {TOOLS_FOLDER}/team && export PATH={TOOLS_FOLDER}:$PATH");
        job.prepare(&name, "installing the team's tools", &install, include_bytes!("team.sh").into())?;
        if request.is_built_in() {
            let mut open = OpenSession { setup: request.session_setup(), ..Default::default() };
            open.branch.name = name.clone();
            job.call(&open)?;
        }
        Ok(job.call(&api::Pause::new(&name))?.id)
    })
}

fn begin(job: &Job, request: &Team, stage: &Stage) -> Result<Record> {
    let score = stage.judge.score(job, &job.branch("main"), &stage.start).context("cannot check the start")?;
    if score.status != 0 {
        let said = brief(&score.output, 300);
        job.warn(format!("the check fails at the start, so nothing is merged until one proposal makes it pass; --score lets parts count. It printed {said:?}"));
    }
    for path in &request.protected {
        let found = job.client.call(&api::Cat::new(stage.start.id.to_string(), path.clone()));
        if found.is_err_and(|error| error.kind == ErrorKind::NotFound) {
            job.warn(format!("the protected path {} isn't in the project's folder {}", path.display(), stage.dir()));
        }
    }
    let (goal, project, git_head) = (request.goal.clone(), stage.project.clone(), git::head_of(stage.project.path()));
    Ok(Record::Began {
        version: log::VERSION,
        goal,
        workers: request.workers,
        project,
        git_head,
        start: stage.start.id,
        score,
    })
}

/// Has many workers reach one goal with no leader.
pub fn team(client: &Client, request: &Team, listener: Listener) -> Result<Teamed, Error> {
    request.check()?;
    // The main line has nothing of a worker's but changes to the project.
    let check = Check { sees: Sees::Processes, ..request.check.clone() };
    let task = Task {
        name: "main".into(),
        dir: request.dir.clone(),
        prompt: request.goal.clone(),
        setup: request.setup.clone(),
        check,
        ..Task::default()
    };
    let (suite, mut agent) = (Suite::of_project(task)?, request.agent.clone());
    let rule = format!("{HOST}:80").parse().map_err(|error| anyhow!("{error}"))?;
    agent.sandbox.permissions.hosts.get_or_insert_default().push(rule);
    let api::Create { env, permissions, image, .. } = &agent.sandbox;
    let identity = json!({
        "goal and check": suite.identity,
        "workers": request.workers,
        "agent": [json!([agent.program, agent.install]), json!(Setup { upstream: None, ..request.session_setup() }), json!([env, permissions, image])],
        "rules": [json!(request.protected), json!(request.prompt)],
        SERVERS: agent.upstream,
    });
    let controls = Controls { jobs: request.controls.jobs.or(Some(USUAL_SLOTS)), ..request.controls.clone() };
    let (status, job) = perform((client, listener), ("team", identity), &controls, |job| {
        let (log, mut records) = Log::open(&job.ledger.folder)?;
        let mut stage = job.with_retries(|| suite.stage(job, &suite.tasks[0], &agent, None))?;
        stage.judge.gives_rewards = false;
        let ready = job.with_retries(|| get_ready(job, request, &stage))?;
        if records.is_empty() {
            log.append(records.push_mut(begin(job, request, &stage)?)).and_then(|()| log.sync())?;
        }
        let (state, (signals, heard)) = (State::of(records).context("its log has no start")?, mpsc::channel());
        let counters = (0..request.workers).map(|_| Mutex::default()).collect();
        let team = TeamContext {
            job,
            request,
            stage: &stage,
            protected: request.protected_in(&stage),
            ready,
            log,
            state: state.into(),
            counters,
            signals,
            is_over: Arc::default(),
        };
        team.run(heard)?;
        Ok(TeamStatus::of(&job.ledger.name, &team.state.into_inner()))
    })?;
    Ok(Teamed { status, job })
}

impl TeamContext<'_> {
    fn run(&self, heard: mpsc::Receiver<Signal>) -> Result<()> {
        let job = self.job;
        patiently(job, || self.show_main())?;
        if self.state.lock().ended.is_some() {
            return Ok(());
        }
        job.remark(format!("The team is {0}; `coppice team status {0}` shows it", job.ledger.name));
        job.note_step(self.ready, None);
        let nodes = Vec::from_iter((0..job.node_count()).map(|node| job.at(node)));
        std::thread::scope(|scope| {
            let served = self.start_listeners(scope, &nodes).and_then(|()| {
                scope.spawn(|| self.merge_in_turn());
                self.schedule(scope, heard)
            });
            self.is_over.store(true, Ordering::Relaxed);
            served
        })?;
        if self.state.lock().ended.is_some() {
            for job in &nodes {
                job.call_regardless(&api::Release::new(&job.ledger.name));
                ["gate", "ready", "main.start"]
                    .iter()
                    .for_each(|part| job.call_regardless(&api::Discard::new(job.branch(part))));
            }
        }
        Ok(())
    }
}
