//! The viewer's page in headless Chromium, on a small store and on a large one.

use std::cell::{OnceCell, RefCell};
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use coppice_runtime::api;

use crate::results::{Bench, timed};
use crate::subject::{STEP, Subject, make_project};

const STEPS_PER_BRANCH: usize = 20;

struct Page {
    script: RefCell<Child>,
    subject: Subject,
}

impl Page {
    /// Each branch is a fork of a random step of an earlier one.
    fn open(scratch: &Path, branches: usize) -> Result<Self> {
        let subject = Subject::start(scratch, &make_project(scratch, 50)?, STEP)?;
        let (mut random, mut steps) = (fastrand::Rng::with_seed(1), vec!["main@1".to_owned()]);
        for name in (1..branches).map(|number| format!("try-{number}")) {
            subject.fork(&steps[random.usize(..steps.len())], &name)?;
            for _ in 0..STEPS_PER_BRANCH {
                steps.push(subject.client.call(&api::Exec::new(&name, STEP))?.step.id.to_string());
            }
            subject.client.call(&api::Pause::new(name))?;
        }
        (2..STEPS_PER_BRANCH).try_for_each(|_| subject.exec("main", STEP).map(drop))?;
        let mut node = Command::new("node");
        node.args(["-e", include_str!("viewer.cjs")]).env("COPPICE_HOME", subject.client.home().path());
        Ok(Self { script: node.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?.into(), subject })
    }

    fn time(&self, work: &str) -> Result<Duration> {
        if work == "log --graph" {
            return timed(|| crate::run(&mut self.subject.command(&["log", "--graph"])));
        }
        let (mut script, mut line) = (self.script.borrow_mut(), String::new());
        writeln!(script.stdin.as_mut().context("it has no input")?, "{work}")?;
        BufReader::new(script.stdout.as_mut().context("it has no output")?).read_line(&mut line)?;
        Ok(Duration::from_secs_f64(line.trim().parse::<f64>()? / 1e3))
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        // This closes its input, at which it ends.
        let _ = self.script.get_mut().wait();
    }
}

pub fn measure(bench: &mut Bench, scratch: &Path) {
    if let Some(reason) = crate::absence(&["chromium", "node"], false) {
        return bench.note(format!("The viewer was not measured: {reason}."));
    }
    let works = [
        ("open", 10),
        ("choose a step", 50),
        ("scroll far", 50),
        ("find", 20),
        ("show a new step", 30),
        ("log --graph", 10),
    ];
    let row = |work: &str, branches: usize| format!("viewer/{work}, {} steps", branches * STEPS_PER_BRANCH);
    for branches in [5, 500] {
        let page = OnceCell::new();
        for (work, samples) in works {
            bench.row(&row(work, branches), samples, || {
                let page = page.get_or_init(|| Page::open(scratch, branches).expect("making the store failed"));
                Ok(move || page.time(work))
            });
        }
    }
    works.iter().for_each(|(work, _)| bench.ratio(&row(work, 500), &row(work, 5)));
}
