//! What a handler that allows everything adds to each kind of effect, and what the Python SDK adds to a call.
//!
//! The differences are small, so the subjects take turns, sample by sample.

use std::cell::OnceCell;
use std::io::Write;
use std::net::TcpListener;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use coppice_runtime::Event;
use coppice_runtime::api::{self, Update};
use coppice_runtime::effect::{EffectKind, Verdict};

use crate::gateway::{Model, agent};
use crate::results::Bench;
use crate::sdk::Sdk;
use crate::subject::{Subject, make_project};

const SAMPLES: usize = 300;
/// Each is a branch, named for its handler.
const BRANCHES: [&str; 3] = ["unhandled", "rust", "python"];
const PAUSE: Duration = Duration::from_millis(10);

fn start_sdk(subject: &Subject, work: &str) -> Result<Sdk> {
    Sdk::start(subject, include_str!("sdk.py"), &[work])
}

fn seconds(text: &str) -> Result<Duration> {
    Ok(Duration::from_secs_f64(text.trim().parse()?))
}

fn in_turns(subjects: usize, mut sample: impl FnMut(usize) -> Result<Duration>) -> Result<Vec<Vec<Duration>>> {
    let mut times = vec![Vec::new(); subjects];
    for (round, place) in (0..=SAMPLES).flat_map(|round| (0..subjects).map(move |place| (round, place))) {
        std::thread::sleep(PAUSE);
        let subject = (round + place) % subjects;
        times[subject].push(sample(subject)?);
    }
    Ok(times)
}

/// Samples of how long an effect of this kind takes, for each of the branches.
fn time_effect(subject: &Subject, project: &Path, kind: EffectKind) -> Result<Vec<Vec<Duration>>> {
    if kind == EffectKind::ToolCall {
        let model = Model::start(Some("bash"))?;
        let talk = |name| {
            subject.record(name, project, &model.url, &agent(SAMPLES + 1, 0.05, 10))?.lines().map(seconds).collect()
        };
        return BRANCHES.into_iter().map(talk).collect();
    }
    let server = TcpListener::bind("127.0.0.1:0")?;
    let address = server.local_addr()?;
    std::thread::spawn(move || server.incoming().flatten().try_for_each(|mut client| client.write_all(b"\n")));
    for name in BRANCHES {
        let mut create = api::Create::new(name, project);
        create.permissions.hosts = Some(vec![address.to_string().parse()?]);
        subject.client.call(&create)?;
    }
    let connect = format!("a=$EPOCHREALTIME; read </dev/tcp/127.0.0.1/{} && echo $a $EPOCHREALTIME", address.port());
    in_turns(BRANCHES.len(), |index| {
        if kind == EffectKind::Connection {
            let printed = subject.exec(BRANCHES[index], &connect)?;
            let (start, end) = printed.split_once(' ').context("it printed no times")?;
            return Ok(seconds(end)? - seconds(start)?);
        }
        let (start, mut first_output) = (Instant::now(), None);
        subject.client.call_with(&api::Exec::new(BRANCHES[index], "echo $RANDOM >note; echo"), |update| {
            first_output = matches!(update, Update::Stdout { .. }).then(|| start.elapsed());
            Ok(())
        })?;
        first_output
            .map(|first| if kind == EffectKind::Command { first } else { start.elapsed() })
            .context("it didn't run")
    })
}

fn time_handlers(scratch: &Path, kind: EffectKind) -> Result<Vec<Vec<Duration>>> {
    let project = make_project(scratch, 50)?;
    let subject = Subject::start(scratch, &project, ":")?;
    let mut python = start_sdk(&subject, &format!("{kind:?}"))?;
    python.line()?;
    let (mut request, (ready, is_ready)) =
        (api::Handle::new("rust", ["rust".to_owned()], [kind]), std::sync::mpsc::channel());
    request.upcoming = true;
    let (client, asked) = (&subject.client, std::sync::atomic::AtomicUsize::new(0));
    let allow = |_| {
        asked.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        Verdict::ALLOW
    };
    let times = std::thread::scope(|scope| {
        scope.spawn(|| client.handle(&request, move || _ = ready.send(()), allow));
        is_ready.recv()?;
        let times = time_effect(&subject, &project, kind);
        client.call(&api::Release::new("rust"))?;
        times
    })?;
    let steps = client.call(&api::Log::new("python"))?;
    let was_refused =
        steps.iter().flat_map(|step| &step.commit.events).any(|event| matches!(event, Event::Refused { .. }));
    ensure!(asked.into_inner() > SAMPLES && !was_refused, "a handler wasn't asked, or failed");
    Ok(times)
}

fn time_calls(scratch: &Path, call: &str) -> Result<Vec<Vec<Duration>>> {
    let subject = Subject::start(scratch, &make_project(scratch, 50)?, ":")?;
    let (mut python, mut log) = (start_sdk(&subject, "calls")?, api::Log::new("main"));
    log.limit = Some(1);
    in_turns(2, |index| {
        let start = Instant::now();
        match (index, call) {
            (0, "log") => drop(subject.client.call(&log)?),
            (0, _) => drop(subject.exec("main", ":")?),
            _ => {
                return seconds(&python.ask(call)?);
            }
        }
        Ok(start.elapsed())
    })
}

/// A row for each subject, and how far each is beyond the first.
fn compare(bench: &mut Bench, work: &str, subjects: &[&str], measure: impl Fn() -> Result<Vec<Vec<Duration>>>) {
    let all = OnceCell::new();
    for (index, subject) in subjects.iter().enumerate() {
        bench.row(&format!("{subject}/{work}"), SAMPLES, || {
            let mut times = all.get_or_init(|| measure().expect("measuring failed"))[index].clone().into_iter();
            Ok(move || times.next().context("there were too few samples"))
        });
    }
    subjects[1..]
        .iter()
        .for_each(|subject| bench.difference(&format!("{subject}/{work}"), &format!("{}/{work}", subjects[0])));
}

pub fn measure(bench: &mut Bench, scratch: &Path) {
    for (kind, work) in [
        (EffectKind::Command, "effect: a command's first output"),
        (EffectKind::ToolCall, "effect: a tool call's first byte"),
        (EffectKind::Connection, "effect: a connection's first byte"),
        (EffectKind::Step, "effect: a whole step"),
    ] {
        compare(bench, work, &BRANCHES, || time_handlers(scratch, kind));
    }
    for call in ["log", "exec"] {
        compare(bench, &format!("client call: {call}"), &["rust", "python"], || time_calls(scratch, call));
    }
}
