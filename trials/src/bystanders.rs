//! What else goes on in a daemon on an ordinary day: an agent, a session, a watcher, status calls and readers that stall.
//!
//! None of them may hang, fail without a fault, or be unable to go on after one.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use coppice_agents::{Follow, Instruct, Instruction, OpenSession};
use coppice_runtime::api::{self, Update};
use coppice_runtime::{ErrorKind, Event};
use coppice_tests::Model;
use serde_json::json;

use crate::site::{Site, await_that, creation};

const AGENT: &str = "bystander-agent";
const SESSION: &str = "bystander-session";
const PAGED: &str = "bystander-paged";
/// A session starts anew at this step, so that its history doesn't fill the disk.
const MAX_SESSION_STEPS: u64 = 20;
/// Leaves the processors to the clients that the faults aim at.
const PACE: Duration = Duration::from_millis(40);

pub struct Bystanders<'a> {
    site: &'a Site,
    project: PathBuf,
    /// The agent's model, whose downloads are large enough to be stored between steps.
    server: Model,
    session_model: Model,
    is_over: Arc<AtomicBool>,
    has_renewed: AtomicBool,
}

type Round<'a> = fn(&Bystanders<'a>) -> Result<()>;

impl<'a> Bystanders<'a> {
    const ROUNDS: [(&'static str, Round<'a>); 5] = [
        ("the agent", Self::follow_agent),
        ("the session", Self::talk_to_session),
        ("the watcher", Self::watch),
        ("the status calls", Self::ask_around),
        ("the stalled readers", Self::stall),
    ];

    pub fn new(site: &'a Site) -> Result<Self> {
        let project = site.folder.join("bystanders");
        fs::create_dir(&project)?;
        fs::write(project.join("agent.py"), include_str!("counting_agent.py"))?;
        fs::write(project.join("count"), "0")?;
        fs::write(project.join("long"), "line\n".repeat(1 << 20))?;
        let server = Model::lax(|asked, line| match &*asked.method {
            "GET" => line.respond(200, "", &format!("{:7} ", asked.number).repeat(140_000)),
            _ => line.answer(asked, None),
        });
        let session_model = Model::playing(&[&["count", "n = globals().get('n', 0) + 1", "say counted"]]).unjudged();
        let bystanders =
            Self { site, project, server, session_model, is_over: Arc::default(), has_renewed: false.into() };
        site.create(PAGED, &bystanders.project)?;
        bystanders.start_agent().and_then(|()| bystanders.start_session()).map(|()| bystanders)
    }

    /// Keeps them all at work meanwhile. Once `has_struck` is set, a call may fail.
    pub fn during<T>(
        &self,
        has_struck: &AtomicBool,
        has_failed: &AtomicBool,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.is_over.store(false, Ordering::SeqCst);
        std::thread::scope(|scope| {
            let repeat = |round: Round<'a>| {
                while !self.is_over.load(Ordering::SeqCst) {
                    match round(self) {
                        Ok(()) => std::thread::sleep(PACE),
                        Err(error) if has_struck.load(Ordering::SeqCst) && error.is::<coppice_runtime::Error>() => {
                            break;
                        }
                        Err(error) => return Err(error).inspect_err(|_| has_failed.store(true, Ordering::SeqCst)),
                    }
                }
                Ok(())
            };
            let threads = Self::ROUNDS.map(|(who, round)| scope.spawn(move || repeat(round).context(who)));
            let outcome = work();
            self.is_over.store(true, Ordering::SeqCst);
            threads.into_iter().try_for_each(|thread| thread.join().expect("no bystander panics")).and(outcome)
        })
    }

    /// After a fault, the agent and the session must go on from where they were.
    pub fn recover(&self) -> Result<()> {
        let before = self.branch(AGENT)?;
        self.site.call(&api::Resume::new(AGENT))?;
        let has_gone_on = || self.branch(AGENT).map(|now| now.step > before.step || !now.has_agent);
        await_that("the agent goes on", has_gone_on)
            .with_context(|| format!("from {before:?}, with {:?}", self.site.call(&api::ListProcesses::new())))?;
        if !self.branch(AGENT)?.has_agent {
            self.renew_agent(self.site.call(&api::Wait::new(AGENT))?)?;
        }
        self.talk_to_session().context("the session")?;
        if self.branch(SESSION)?.step > MAX_SESSION_STEPS {
            self.site.call(&Instruct::new(SESSION, Instruction::Remove))?;
            self.start_session()?;
        }
        self.site.call(&api::Rollback::new(PAGED, format!("{PAGED}@0")))?;
        // Without a `gc`, the discarded agents would fill the disk before they expire.
        let is_due = self.has_renewed.swap(false, Ordering::SeqCst);
        if is_due { self.site.collect_all().map(drop) } else { Ok(()) }
    }

    fn branch(&self, name: &str) -> Result<api::Branch> {
        let mut request = api::ListBranches::new();
        request.name = Some(name.to_owned());
        self.site.call(&request)?.pop().with_context(|| format!("{name} is lost"))
    }

    fn start_agent(&self) -> Result<()> {
        let mut run = api::Run::new(creation(AGENT, &self.project), ["python3", "agent.py"].map(Into::into));
        (run.upstream, run.detach) = (Some(self.server.url.clone()), true);
        Ok(self.site.call(&run).map(drop)?)
    }

    fn renew_agent(&self, ended: api::Ended) -> Result<()> {
        ensure!(ended.status == Some(0), "the agent's memory and files parted: it ended with {:?}", ended.status);
        self.site.tally.count("agent that ran to its end");
        self.site.call(&api::Discard::new(AGENT))?;
        self.has_renewed.store(true, Ordering::SeqCst);
        self.start_agent()
    }

    fn follow_agent(&self) -> Result<()> {
        self.site.follow(&api::Attach::new(AGENT), &self.is_over, |_| Ok(()))?;
        Ok(())
    }

    fn start_session(&self) -> Result<()> {
        let mut open = OpenSession::default();
        open.branch = creation(SESSION, &self.project);
        (open.setup.model, open.setup.upstream) = (Some("m".to_owned()), Some(self.session_model.url.clone()));
        Ok(self.site.call(&open).map(drop)?)
    }

    fn talk_to_session(&self) -> Result<()> {
        let before = self.branch(SESSION)?.step;
        self.site.call(&Instruct::new(SESSION, Instruction::Say { text: "count".to_owned() }))?;
        let session = self.site.call(&Follow::until_settled(SESSION))?;
        if self.branch(SESSION)?.step == before {
            Err(coppice_runtime::Error::new(ErrorKind::Failed, format!("it took no step: {session:?}")))?;
        }
        self.site.tally.count("message that a session answered");
        Ok(())
    }

    fn watch(&self) -> Result<()> {
        let (mut last, mut is_in_order) = (0, true);
        let watched = self.site.follow(&api::Watch::new(), &self.is_over, |update| {
            if let Update::Notice { notice } = update {
                is_in_order &= std::mem::replace(&mut last, notice.cursor) < notice.cursor;
                self.site.tally.count("event that a watcher saw");
            }
            Ok(())
        });
        ensure!(is_in_order, "its events came out of order");
        Ok(watched.map(drop)?)
    }

    fn ask_around(&self) -> Result<()> {
        (0..10).try_for_each(|_| self.site.call(&api::Status::new()).map(drop))?;
        self.site.call(&api::ListProcesses::new())?;
        self.site.call(&api::Diff::new(AGENT))?;
        self.site.tally.count("round of status calls");
        Ok(())
    }

    /// Two readers stop at their first bytes, while events are added to the command's step and a rollback ends it.
    fn stall(&self) -> Result<()> {
        let (has_begun, may_leave) = (AtomicBool::new(false), Arc::new(AtomicBool::new(false)));
        let stall = |is_command| {
            has_begun.fetch_or(is_command, Ordering::SeqCst);
            while !may_leave.load(Ordering::SeqCst) {
                std::thread::sleep(PACE / 4);
            }
            io::Result::Ok(())
        };
        let is_output = |update| matches!(update, Update::Stdout { .. });
        let (command, file) = (api::Exec::new(PAGED, "yes"), api::Cat::new(PAGED, "long"));
        std::thread::scope(|scope| {
            let paged = scope.spawn(|| {
                self.site.follow(&command, &may_leave, |it| if is_output(it) { stall(true) } else { Ok(()) })
            });
            scope.spawn(|| self.site.follow(&file, &may_leave, |it| if is_output(it) { stall(false) } else { Ok(()) }));
            let interfere = || {
                await_that("the command prints", || Ok(has_begun.load(Ordering::SeqCst) || paged.is_finished()))?;
                let event: Event =
                    serde_json::from_value(json!({ "type": "observation", "from": "notice", "text": "x" }))?;
                for _ in 0..10 {
                    self.site.call(&api::Append::new(PAGED, vec![event.clone()]))?;
                    std::thread::sleep(PACE);
                }
                self.site.call(&api::Rollback::new(PAGED, format!("{PAGED}@0")))?;
                self.site.tally.count("rollback past a stalled reader");
                Ok(())
            };
            let outcome = interfere();
            may_leave.store(true, Ordering::SeqCst);
            outcome
        })
    }
}
