//! Real coding agents, which run `echo` for a scripted model: the disk that they take, their first forks, and what recording adds.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use coppice_runtime::api;

use crate::gateway::Model;
use crate::results::{Bench, timed};
use crate::subject::{KEY, Subject, make_project};

const ECHOES: &str = include_str!("echoes.py");
const TO_PROMPT: &str = include_str!("to_prompt.py");
const CALLS: usize = 20;

/// The name of each agent's program, and the script that runs it as `$0`.
const CLAUDE: (&str, &str) =
    ("claude", r#"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1 exec "$0" -p count --allowedTools Bash"#);
const OPENCODE: (&str, &str) = (
    "opencode",
    r#"OPENCODE_DISABLE_MODELS_FETCH=1 OPENCODE_DISABLE_AUTOUPDATE=1 ANTHROPIC_BASE_URL=$ANTHROPIC_BASE_URL/v1 \
       exec "$0" run -m anthropic/claude-sonnet-4-6 count"#,
);

fn program((name, script): (&str, &str)) -> Result<Vec<String>> {
    let found: PathBuf = crate::find(name).with_context(|| format!("{name} is not on PATH"))?.canonicalize()?;
    Ok(["bash", "-c", script, &found.to_string_lossy()].map(str::to_owned).into())
}

/// Records the branch `name`, with a model that takes 1 s. Returns the time from its start until its exit was durable.
fn record(
    subject: &Subject,
    project: &Path,
    name: &str,
    agent: (&str, &str),
    calls: usize,
) -> Result<(Duration, Model)> {
    let (model, start) = (Model::of(&[ECHOES, &calls.to_string(), "1"])?, Instant::now());
    subject.record(name, project, &model.url, &program(agent)?)?;
    Ok((start.elapsed(), model))
}

/// Runs its arguments as a program in a new network namespace, which has only loopback.
fn in_own_network() -> Command {
    let mut command = Command::new("/usr/bin/unshare");
    command.args(["--net", "--map-current-user", "--keep-caps", "sh", "-c", r#"ip link set lo up && exec "$@""#, "sh"]);
    command
}

/// Outside a branch, an agent is given a network of its own, with only the model in it.
fn run_directly(scratch: &Path, project: &Path, calls: usize) -> Result<Duration> {
    let (home, mut command) = (tempfile::tempdir_in(scratch)?, in_own_network());
    command.args(["python3", "-c", ECHOES, &calls.to_string(), "1"]).args(program(CLAUDE)?).current_dir(project);
    command.env_clear().env("PATH", "/usr/bin:/bin:/usr/sbin").env("HOME", home.path()).env("ANTHROPIC_API_KEY", KEY);
    Ok(Duration::from_secs_f64(crate::run(&mut command)?.parse()?))
}

/// The script has a network of its own, for the runs outside a branch.
fn measure_start(scratch: &Path, name: &str) -> Result<String> {
    let (subject, folder) = (Subject::empty(scratch)?, tempfile::tempdir_in(scratch)?);
    let (project, agent) = (make_project(folder.path(), 30_000)?, crate::find(name).context("it is not on PATH")?);
    let mut command = in_own_network();
    command.args(["setpriv", "--inh-caps=-all", "--ambient-caps=-all", "python3", "-c", TO_PROMPT]);
    command.arg(subject.command(&[]).get_program()).arg(agent).current_dir(project);
    crate::run(command.env_clear().env("PATH", "/usr/bin:/bin:/usr/sbin").env("HOME", folder.path().join("home")))
}

fn measure_disk(scratch: &Path, agent @ (name, _): (&str, &str)) -> Result<String> {
    let (subject, project) = (Subject::empty(scratch)?, make_project(scratch, 50)?);
    let mut sizes = Vec::new();
    for branch in ["first", "second"] {
        record(&subject, &project, branch, agent, CALLS)?;
        sizes.push(subject.mebibytes_at_rest()?);
    }
    let mut collect = api::Collect::new();
    collect.dry_run = true;
    let shares = subject.client.call(&collect)?.branches;
    let memory = shares.iter().find(|share| share.branch == "first").context("it has no share")?.memory_bytes >> 20;
    let (first, second) = (sizes[0], sizes[1] - sizes[0]);
    Ok(format!(
        "{CALLS} calls of {name} take {first:.0} MiB, of which {memory} are memory. Another run adds {second:.0} MiB."
    ))
}

pub fn measure(bench: &mut Bench, scratch: &Path) {
    for name in ["claude", "codex"].into_iter().filter(|name| crate::absence(&[name], false).is_none()) {
        bench.figure(&format!("agent/to its prompt, {name}"), || measure_start(scratch, name));
    }
    for agent @ (name, _) in [CLAUDE, OPENCODE] {
        if let Some(reason) = crate::absence(&[name], false) {
            bench.note(format!("An agent was not measured: {reason}."));
            continue;
        }
        bench.figure(&format!("agent/disk, {name}"), || measure_disk(scratch, agent));
        bench.row(&format!("agent/first fork, {name}"), CALLS - 2, || {
            let subject = Subject::empty(scratch)?;
            let (_, model) = record(&subject, &make_project(scratch, 50)?, "main", agent, CALLS)?;
            subject.mebibytes_at_rest()?;
            let mut step = 1;
            Ok(move || {
                // The fork needs its model, and the standby of the last one a moment.
                let _ = &model;
                std::thread::sleep(Duration::from_millis(500));
                step += 1;
                let time = timed(|| subject.fork(&format!("main@{step}"), "try"))?;
                subject.discard("try").map(|()| time)
            })
        });
        bench.ratio("criu/restore", &format!("agent/first fork, {name}"));
    }
    if crate::absence(&[CLAUDE.0], false).is_none() {
        bench.figure("agent/30 calls of 1 s, claude", || {
            let (subject, project, mut pairs) = (Subject::empty(scratch)?, make_project(scratch, 50)?, Vec::new());
            for round in 0..3 {
                let direct = run_directly(scratch, &project, 30)?.as_secs_f64();
                let recorded = record(&subject, &project, &format!("run-{round}"), CLAUDE, 30)?.0.as_secs_f64();
                pairs.push(format!(
                    "{recorded:.2} s against {direct:.2} s ({:+.1}%)",
                    100.0 * (recorded / direct - 1.0)
                ));
                subject.mebibytes_at_rest()?;
            }
            Ok(format!("30 calls of claude, recorded in one store that starts empty: {}.", pairs.join(", ")))
        });
    }
}
