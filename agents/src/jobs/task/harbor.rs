//! Harbor's task folders, such as Terminal-Bench 2's. One that asks for more than a branch can give is refused.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use coppice_runtime::{Error, OsText, parse_size};
use regex::Regex;
use serde::Deserialize;
use toml::Value;

use super::{Extras, Task, fits_a_name, image_in, quoted};
use crate::common::calls::invalid;
use crate::common::text::typed_file;
use crate::jobs::check::{Check, Sees};

const SETTINGS: &str = "task.toml";
const INSTRUCTION: &str = "instruction.md";
const USUAL_CHECK_SECONDS: f64 = 600.0;

const MAKE_LOGS: &str = "mkdir -p /logs/agent /logs/artifacts || exit";
/// Whatever the agent left at these paths goes. As in Harbor, tests that write no reward haven't judged.
const BEFORE_TESTS: &str = r#"rm -rf /tests /logs/verifier && mkdir -p /logs/verifier && cp -R "$CHECKS" /tests && chmod +x /tests/test.sh || return 125"#;
const AFTER_TESTS: &str = r#"tail -c 4000 /logs/verifier/test-stdout.txt >&2
if [[ -e /logs/verifier/reward.json ]]; then
  local text=$(</logs/verifier/reward.json) number='[[:space:]]*:[[:space:]]*([-+.eE0-9]+)'
  [[ $text =~ \"reward\"$number || $text != *,* && $text =~ \"$number ]] && echo "${BASH_REMATCH[1]}" && return
  echo 'reward.json has neither a "reward" nor just one number' >&2
elif [[ -s /logs/verifier/reward.txt ]]; then
  local text=$(</logs/verifier/reward.txt)
  echo "${text//$'\n'/ }" && return
else
  echo 'the tests wrote no reward' >&2
fi
return 125"#;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Settings {
    agent: Phase,
    verifier: Phase,
    environment: Environment,
    steps: Vec<Value>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Phase {
    timeout_sec: Option<f64>,
    env: BTreeMap<String, String>,
    user: Option<Value>,
    network_mode: Option<String>,
    allowed_hosts: Option<Vec<String>>,
    environment: Option<Value>,
    environment_mode: Option<String>,
    collect: Vec<Value>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Environment {
    docker_image: Option<String>,
    workdir: Option<String>,
    env: BTreeMap<String, String>,
    memory_mb: Option<u64>,
    memory: Option<String>,
    network_mode: Option<String>,
    allowed_hosts: Vec<String>,
    allow_internet: Option<bool>,
    healthcheck: Option<Healthcheck>,
    os: Option<String>,
    gpus: u64,
    tpu: Option<Value>,
    mcp_servers: Vec<Value>,
}

#[derive(Deserialize)]
struct Healthcheck {
    command: String,
    interval_sec: Option<f64>,
    timeout_sec: Option<f64>,
    start_period_sec: Option<f64>,
    retries: Option<u32>,
}

impl Healthcheck {
    /// A command that returns once this holds.
    fn awaited(&self) -> String {
        let (pause, timeout) = (self.interval_sec.unwrap_or(5.0).max(0.1), self.timeout_sec.unwrap_or(30.0));
        let tries = f64::from(self.retries.unwrap_or(3)) + (self.start_period_sec.unwrap_or(0.0) / pause).ceil();
        let command = quoted(&self.command);
        format!(
            "for ((n = 1; ; n++)); do timeout {timeout} bash -c {command} && break; ((n < {tries})) || exit; sleep {pause}; done"
        )
    }
}

impl Settings {
    fn lack(&self, folder: &Path) -> Option<&'static str> {
        let Self { agent, verifier, environment, steps } = self;
        let is_other_user = |phase: &Phase| {
            phase
                .user
                .as_ref()
                .is_some_and(|user| !matches!(user.as_str(), Some("root" | "0")) && user.as_integer() != Some(0))
        };
        let has_own_network = |phase: &Phase| {
            phase.network_mode.as_deref().is_some_and(|mode| mode != self.network_mode())
                || phase.allowed_hosts.as_ref().is_some_and(|hosts| *hosts != environment.allowed_hosts)
        };
        let needs = [
            (folder.join("environment/docker-compose.yaml").exists(), "several containers"),
            (!steps.is_empty(), "several steps"),
            (environment.gpus > 0 || environment.tpu.is_some(), "an accelerator"),
            (environment.os.as_deref().is_some_and(|os| os != "linux"), "another system than Linux"),
            (!environment.mcp_servers.is_empty(), "MCP servers"),
            (
                verifier.environment.is_some() || verifier.environment_mode.as_deref() == Some("separate"),
                "a container for its tests",
            ),
            (!verifier.collect.is_empty(), "hooks that collect its artifacts"),
            (is_other_user(agent) || is_other_user(verifier), "a user other than root"),
            (has_own_network(agent) || has_own_network(verifier), "a network that changes between its phases"),
        ];
        needs.into_iter().find_map(|(is_needed, what)| is_needed.then_some(what))
    }

    fn network_mode(&self) -> &str {
        let usual = if self.environment.allow_internet == Some(false) { "no-network" } else { "public" };
        self.environment.network_mode.as_deref().unwrap_or(usual)
    }
}

/// The name in `${NAME}` or `${NAME:-default}`, and that default.
fn variable_in(value: &str) -> Option<(&str, Option<&str>)> {
    let named = value.strip_prefix("${")?.strip_suffix('}')?;
    Some(named.split_once(":-").map_or((named, None), |(name, usual)| (name, Some(usual))))
}

fn missing(name: &str, option: &str) -> Error {
    invalid(format!("the task needs the variable {name}")).hint(format!("pass it on with {option} {name}"))
}

/// Harbor fills `${NAME}` in from the host, where a task could ask for your keys. Here it must have been passed on.
pub fn resolve(value: &str, given: &BTreeMap<String, OsText>) -> Result<OsText> {
    let Some((name, usual)) = variable_in(value) else { return Ok(value.into()) };
    Ok(given.get(name).cloned().or(usual.map(Into::into)).ok_or_else(|| missing(name, "--env"))?)
}

/// For a value that only the tests get.
pub fn check_given(value: &str, is_given: impl Fn(&str) -> bool) -> Result<(), Error> {
    match variable_in(value) {
        Some((name, None)) if !is_given(name) => Err(missing(name, "--check-env")),
        _ => Ok(()),
    }
}

/// Harbor keeps the comments that mark a benchmark's text from agents, and so they stay out of training rows.
fn without_canary(instruction: &str) -> String {
    static MARKS: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?i)\A(?:[ \t]*(?:<!--.*canary.*-->[ \t]*|#.*canary.*)?(?:\n|\z))*").expect("it is valid")
    });
    MARKS.replace(instruction, "").into_owned()
}

fn text(folder: &Path, name: &str) -> Result<String> {
    typed_file(&folder.join(name)).with_context(|| format!("its {name}"))
}

fn task(folder: &Path) -> Result<Task> {
    let settings: Settings = super::file::parse_toml(&text(folder, SETTINGS)?).context(SETTINGS)?;
    if let Some(what) = settings.lack(folder) {
        bail!("it needs {what}, which a rollout doesn't have");
    }
    let script = std::fs::read(folder.join("tests/test.sh")).context("its tests/test.sh")?;
    ensure!(!script.windows(2).take(200).any(|pair| pair == b"\r\n"), "its tests/test.sh has Windows line endings");
    ensure!(!script.starts_with("\u{feff}".as_bytes()), "its tests/test.sh starts with a byte-order mark");
    let times = [settings.agent.timeout_sec, settings.verifier.timeout_sec];
    ensure!(times.into_iter().flatten().all(|seconds| seconds >= 0.001), "a timeout_sec must be more than 0");
    let hosts = match settings.network_mode() {
        mode if mode != "allowlist" && !settings.environment.allowed_hosts.is_empty() => {
            bail!("its allowed_hosts need network_mode = \"allowlist\"")
        }
        "public" => vec!["*".parse()?],
        "no-network" => Vec::new(),
        "allowlist" => settings.environment.allowed_hosts.iter().map(|host| host.parse()).collect::<Result<_>>()?,
        other => bail!("{other:?} is no network mode"),
    };
    let Settings { agent, verifier, environment, .. } = settings;
    let has_dockerfile = folder.join("environment/Dockerfile").exists();
    let source = environment.docker_image.or_else(|| has_dockerfile.then(|| "./environment".to_owned()));
    let mut image = image_in(folder, source.context("it has neither a docker_image nor an environment/Dockerfile")?);
    (image.user, image.workdir) = (Some("0".to_owned()), environment.workdir.map(Into::into));

    // The check's shell has `${NAME}`, which the agent can't have changed there.
    let assign = |(name, value): (&String, &String)| {
        let is_variable = variable_in(value).is_some() && !value.contains(['"', '`', '(', '\\']);
        format!("{}={} ", quoted(name), if is_variable { format!("\"{value}\"") } else { quoted(value) })
    };
    let variables: String = verifier.env.iter().map(assign).collect();
    let milliseconds = |seconds: f64| (seconds * 1000.0) as u64;
    let check = Check {
        command: format!(
            "{BEFORE_TESTS}\nenv {variables}/tests/test.sh &>/logs/verifier/test-stdout.txt\n{AFTER_TESTS}"
        ),
        prints_reward: true,
        files: Some(folder.join("tests").into()),
        sees: Sees::Processes,
        timeout_ms: Some(milliseconds(verifier.timeout_sec.unwrap_or(USUAL_CHECK_SECONDS))),
        pass_at: None,
    };
    let own = folder.join("environment");
    let extras = Extras {
        env: environment.env,
        check_env: verifier.env.into_values().collect(),
        hosts,
        memory: environment.memory_mb.map(|size| size << 20).or(environment
            .memory
            .as_deref()
            .map(parse_size)
            .transpose()?),
        time_ms: agent.timeout_sec.map(milliseconds),
        files: (own.is_dir() && !has_dockerfile).then(|| own.into()),
    };
    Ok(Task {
        name: folder.file_name().unwrap_or_default().to_string_lossy().replace(|c| !fits_a_name(c), "-"),
        prompt: without_canary(&text(folder, INSTRUCTION)?),
        setup: Some(format!(
            "{MAKE_LOGS}\n{}",
            environment.healthcheck.as_ref().map(Healthcheck::awaited).unwrap_or_default()
        )),
        image: Some(image),
        check,
        extras,
        ..Task::default()
    })
}

/// What a path stands for, if that is Harbor's.
pub fn folder_of(path: &Path) -> Option<&Path> {
    let is_settings = path.ends_with(SETTINGS) && path.with_file_name(INSTRUCTION).exists();
    if is_settings { path.parent() } else { Some(path).filter(|path| path.is_dir()) }
}

/// One task, or all that are in the folder or one further down, which is how Harbor downloads them.
pub fn read(root: &Path) -> Result<Vec<Task>> {
    let root = root.canonicalize()?;
    let mut walk = walkdir::WalkDir::new(&root).follow_links(true).max_depth(2).sort_by_file_name().into_iter();
    let (mut tasks, mut faults, mut places) = (Vec::new(), Vec::new(), BTreeMap::new());
    while let Some(entry) = walk.next().transpose()? {
        if entry.path().join(SETTINGS).is_file() {
            let place =
                if entry.depth() == 0 { entry.file_name().as_ref() } else { entry.path().strip_prefix(&root)? };
            let read = task(entry.path()).and_then(|task| match places.insert(task.name.clone(), place.to_owned()) {
                Some(other) => bail!("it has the same name as {}", other.display()),
                None => Ok(task),
            });
            match read {
                Ok(task) => tasks.push(task),
                Err(error) => faults.push(format!("the task {}: {error:#}", place.display())),
            }
            walk.skip_current_dir();
        }
    }
    ensure!(faults.is_empty(), faults.join("; "));
    ensure!(!tasks.is_empty(), "neither it nor a folder in it has a {SETTINGS}");
    Ok(tasks)
}
