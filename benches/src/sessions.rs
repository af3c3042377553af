//! How soon the built-in agent's children start, and what spawning and refining leave of its prompt cache.

use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use coppice_agents::{Follow, Instruction, OpenSession, export_session};
use serde_json::Value;

use crate::gateway::Model;
use crate::llama;
use crate::results::{Bench, rest, timed};
use crate::subject::{Subject, make_project};

const SCRIPT: &str = include_str!("sessions.py");
/// It prints the seconds until it had the handle, until the child's model was asked, and until the child's cell ran.
const SPAWN: &str = "start = time.time(); child = rlm('time'); handle = time.time()
print(handle - start, *(float(word) - start for word in (await child.wait()).split()))";
const SAMPLES: usize = 50;

struct Session {
    subject: Subject,
    _model: Model,
}

impl Session {
    fn start(scratch: &Path, counter: Option<&str>, first: &str) -> Result<Self> {
        let (subject, model) =
            (Subject::empty(scratch)?, Model::of(&Vec::from_iter([SCRIPT].into_iter().chain(counter)))?);
        let mut open = OpenSession::default();
        open.branch = Subject::creation("main", &make_project(scratch, 50)?);
        (open.setup.model, open.setup.upstream) = (Some("m".to_owned()), Some(model.url.clone()));
        subject.client.call(&open)?;
        let session = Self { subject, _model: model };
        session.cell("main", first)?;
        session.subject.settle().map(|()| session)
    }

    fn with_a_gibibyte(scratch: &Path) -> Result<Self> {
        let session =
            Self::start(scratch, None, "import os, time; heap = bytearray(os.urandom(1 << 30)); token = heap[-8:]")?;
        // The first fork of all reads the memory from the store.
        session.subject.fork("main", "try")?;
        session.subject.discard("try").map(|()| session)
    }

    fn give(&self, name: &str, instruction: Instruction) -> Result<()> {
        instruction.give(&self.subject.client, name)?;
        let ended = Follow::until_settled(name).call(&self.subject.client, |_| Ok(()))?;
        ended.stop.map_or(Ok(()), |stop| Err(stop.into()))
    }

    fn actions(&self, name: &str) -> Result<Vec<Value>> {
        Ok(export_session(&self.subject.client, name)?.into_iter().filter(|line| line["type"] == "action").collect())
    }

    /// Gives its output.
    fn cell(&self, name: &str, code: &str) -> Result<String> {
        self.give(name, Instruction::Say { text: code.to_owned() })?;
        Ok(self
            .actions(name)?
            .last()
            .and_then(|action| action["text"].as_str())
            .context("there is no reply")?
            .to_owned())
    }

    fn check_and_discard(&self, name: &str) -> Result<()> {
        ensure!(
            self.subject.exec(name, "cell 'len(heap) >> 30, heap[-8:] == token'")? == "(1, True)\n",
            "it lacks the variables"
        );
        self.subject.discard(name)
    }
}

pub fn measure(bench: &mut Bench, scratch: &Path) {
    const FORK: &str = "session/plain fork of a new step, 1 GiB";
    bench.row(FORK, SAMPLES, || {
        let session = Session::with_a_gibibyte(scratch)?;
        Ok(move || {
            // Its second step is one that nothing has prepared for, as a spawn's is.
            session.cell("main", "pass")?;
            let step = session.subject.last_step()?;
            let time = timed(|| session.subject.fork(&step, "try"))?;
            session.check_and_discard("try").map(|()| time)
        })
    });
    const BY_HAND: &str = "session/a step, its plain fork and a cell there, 1 GiB";
    bench.row(BY_HAND, SAMPLES, || {
        let session = Session::with_a_gibibyte(scratch)?;
        Ok(move || {
            session.cell("main", "pass")?;
            rest();
            let start = UNIX_EPOCH.elapsed()?;
            session.subject.exec("main", "cell pass")?;
            session.subject.fork("main", "try")?;
            let ran = Duration::from_secs_f64(session.subject.exec("try", "cell 'time.time()'")?.trim().parse()?);
            session.check_and_discard("try").map(|()| ran - start)
        })
    });
    for (place, until) in ["the handle", "the child's first request", "its first cell runs"].into_iter().enumerate() {
        let row = format!("session/spawn until {until}, 1 GiB");
        bench.row(&row, SAMPLES, || {
            let session = Session::with_a_gibibyte(scratch)?;
            Ok(move || {
                session.cell("main", "pass")?;
                rest();
                let seconds =
                    session.cell("main", SPAWN)?.split(' ').nth(place).context("it printed no time")?.parse()?;
                session.check_and_discard("main.sub1").map(|()| Duration::from_secs_f64(seconds))
            })
        });
        [FORK, BY_HAND].iter().for_each(|plain| bench.ratio(&row, plain));
    }
    bench.row("session/a cell and its reply, with an instant model", 200, || {
        let session = Session::start(scratch, None, "pass")?;
        Ok(move || timed(|| session.give("main", Instruction::Say { text: "pass".to_owned() })))
    });
    measure_cache(bench, scratch);
}

/// The counts are the real server's, for the very requests that the session made. The replies are scripted.
fn measure_cache(bench: &mut Bench, scratch: &Path) {
    let model = match llama::model() {
        Ok(model) => model,
        Err(reason) => return bench.note(format!("A session's prompt cache was not measured: {reason}.")),
    };
    let mut shares = [const { Vec::new() }; 3];
    bench.row("session/a spawn and a refinement on llama-server", 10, || {
        // By default it gives the parent the slot that the child has used, and doesn't look for a longer prefix.
        let server = llama::Server::start(&model, &["--slot-prompt-similarity", "0", "--parallel", "1"])?;
        let shares = &mut shares;
        Ok(move || {
            let first = format!("# {}", Vec::from_iter((0..40).map(|_| fastrand::u32(..).to_string())).join(" "));
            let session = Session::start(scratch, Some(&server.1), &first)?;
            let time = timed(|| {
                session.cell("main", "await rlm('time').wait()")?;
                session.give("main", Instruction::Refine { instructions: String::new() })?;
                session.cell("main", "pass")
            })?;
            let count = |action: &Value, field: &str| action["usage"][field].as_f64().unwrap_or_default();
            let (own, child) = (session.actions("main")?, &session.actions("main.sub1")?[0]);
            let kept = |later: usize| count(&own[later], "cached_tokens") / count(&own[later - 1], "input_tokens");
            let measured = [kept(3), kept(4), count(child, "cached_tokens") / count(child, "input_tokens")];
            shares.iter_mut().zip(measured).for_each(|(all, share)| all.push(share.min(1.0)));
            Ok(time)
        })
    });
    let about =
        ["the request before, after a spawn", "the request before, after a refinement", "a child's first request"];
    for (least, about) in
        shares.into_iter().zip(about).filter_map(|(all, about)| Some((all.into_iter().reduce(f64::min)?, about)))
    {
        bench.note(format!("The cache had at least {:.1}% of {about}.", 100.0 * least));
    }
}
