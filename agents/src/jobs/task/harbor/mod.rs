//! Harbor's task folders, such as Terminal-Bench's. One that asks for more than a branch can give is refused.

mod settings;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use coppice_runtime::{Error, OsText, api};
use regex::Regex;
use settings::{Environment, Healthcheck, Settings, milliseconds, plain};

use super::container::Container;
use super::{Extras, Task, Unfit, fits_a_name, image_in, quoted};
use crate::common::text::typed_file;
use crate::jobs::check::verifier::Verifier;
use crate::jobs::check::{Check, Sees, archive};

const COMPOSE_FILE: &str = "docker-compose.yaml";
const SETTINGS: &str = "task.toml";
const INSTRUCTION: &str = "instruction.md";
const USUAL_CHECK_SECONDS: f64 = 600.0;

/// Empties the verifier's logs of whatever the agent left there. The folder itself may be a volume.
const EMPTY_LOGS: &str = "shopt -s dotglob; { [[ -d /logs/verifier && ! -L /logs/verifier ]] || rm -rf /logs/verifier; } \
    && mkdir -p /logs/verifier && rm -rf /logs/verifier/* && chmod 777 /logs/verifier";
const COPY_TESTS: &str = r#" && rm -rf /tests && cp -R "$CHECKS" /tests"#;
/// Prints the reward that the tests wrote. As in Harbor, tests that write none haven't judged.
const AFTER_TESTS: &str = r#"tail -c 4000 /logs/verifier/test-stdout.txt >&2
if [[ -e /logs/verifier/reward.json ]]; then
  local text=$(</logs/verifier/reward.json) number='[[:space:]]*:[[:space:]]*([-+.eE0-9]+)'
  [[ $text =~ \"reward\"$number ]] && echo "${text//$'\n'/ }" && return
  [[ $text != *,* && $text =~ \"$number ]] && echo "${BASH_REMATCH[1]}" && return
  echo 'reward.json has neither a "reward" nor just one number' >&2
elif [[ -s /logs/verifier/reward.txt ]]; then
  local text=$(</logs/verifier/reward.txt)
  echo "${text//$'\n'/ }" && return
else
  echo 'the tests wrote no reward' >&2
fi
return 125"#;

/// The name in `${NAME}` or `${NAME:-default}`, and that default.
fn variable_in(value: &str) -> Option<(&str, Option<&str>)> {
    let named = value.strip_prefix("${")?.strip_suffix('}')?;
    Some(named.split_once(":-").map_or((named, None), |(name, usual)| (name, Some(usual))))
}

fn missing(name: &str, option: &str) -> Error {
    Error::invalid(format!("the task needs the variable {name}")).hint(format!("pass it on with {option} {name}"))
}

/// Harbor fills `${NAME}` in from the host, where a task could ask for your keys. Here it must have been passed on.
pub fn resolve(value: &str, given: &BTreeMap<String, OsText>) -> Result<OsText> {
    let Some((name, usual)) = variable_in(value) else { return Ok(value.into()) };
    Ok(given.get(name).cloned().or(usual.map(Into::into)).ok_or_else(|| missing(name, "--env"))?)
}

/// Fails if a value that only the tests get names a variable that wasn't passed on.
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

/// Fails for a script that its shell would misread.
pub fn check_script(folder: &Path, name: &str) -> Result<()> {
    let script = std::fs::read(folder.join(name)).with_context(|| format!("its {name}"))?;
    ensure!(!script.windows(2).take(200).any(|pair| pair == b"\r\n"), "its {name} has Windows line endings");
    ensure!(!script.starts_with("\u{feff}".as_bytes()), "its {name} starts with a byte-order mark");
    Ok(())
}

/// The container that a folder of the task defines. `source` is its image, if that isn't built.
fn container(task: &Path, name: &str, source: Option<String>, settings: &Environment) -> Result<Container> {
    let folder = task.join(name);
    let [has_dockerfile, has_compose] = ["Dockerfile", COMPOSE_FILE].map(|file| folder.join(file).is_file());
    let files = (source.is_some() && folder.is_dir() && !has_dockerfile && !has_compose).then(|| folder.clone().into());
    let source = source.or_else(|| has_dockerfile.then(|| folder.display().to_string()));
    ensure!(source.is_some() || has_compose, "it has neither a docker_image nor an {name}/Dockerfile");
    let (mut image, mut compose) = (image_in(task, source.unwrap_or_default()), api::Compose::default());
    if has_compose {
        compose.files.push(folder.join(COMPOSE_FILE).into());
        let mut set = |name: &str, value: String| compose.variables.insert(name.to_owned(), value);
        set("CONTEXT_DIR", folder.display().to_string());
        ["MAIN_IMAGE_NAME", "PREBUILT_IMAGE_NAME"].into_iter().for_each(|name| _ = set(name, image.source.clone()));
        settings.cpus.iter().for_each(|cpus| _ = set("CPUS", plain(cpus)));
        settings.memory()?.iter().for_each(|bytes| _ = set("MEMORY", format!("{}M", bytes >> 20)));
        for (variable, log) in [("VERIFIER_LOGS", "verifier"), ("AGENT_LOGS", "agent"), ("ARTIFACTS", "artifacts")] {
            let (volume, path) = (format!("harbor-{log}"), format!("/logs/{log}"));
            compose.variables.extend([
                (format!("HOST_{variable}_PATH"), volume.clone()),
                (format!("ENV_{variable}_PATH"), path.clone()),
            ]);
            compose.volumes.insert(volume, path);
        }
    }
    compose.is_idle = true;
    (image.compose, image.workdir) = (Some(compose), settings.workdir.clone().map(Into::into));
    let health = settings.healthcheck.as_ref().map(Healthcheck::awaited);
    Ok(Container {
        image,
        env: settings.env.clone(),
        hosts: settings.hosts()?,
        memory: settings.memory()?,
        files,
        health,
    })
}

/// The container of a separate verifier, and whether it has the tests already.
fn container_for_tests(task: &Path, Settings { verifier, environment, .. }: &Settings) -> Result<(Container, bool)> {
    let own = verifier.environment.as_ref().and_then(|own| own.docker_image.clone());
    let is_bundled =
        own.is_some() || ["Dockerfile", COMPOSE_FILE].iter().any(|file| task.join("tests").join(file).is_file());
    let settings = verifier.environment.as_ref().unwrap_or(environment);
    let container = match is_bundled {
        true => Container { files: None, health: None, ..container(task, "tests", own, settings)? },
        false => {
            Container { health: None, ..container(task, "environment", environment.docker_image.clone(), settings)? }
        }
    };
    Ok((container, is_bundled))
}

/// Words for `env`. The shell has each `${NAME}`, which the agent can't have changed there.
fn assignments(variables: &BTreeMap<String, String>) -> String {
    let assign = |(name, value): (&String, &String)| {
        let is_variable = variable_in(value).is_some() && !value.contains(['"', '`', '(', '\\']);
        format!("{}={} ", quoted(name), if is_variable { format!("\"{value}\"") } else { quoted(value) })
    };
    variables.iter().map(assign).collect()
}

fn task(folder: &Path) -> Result<Task> {
    let settings: Settings = super::file::parse_toml(&text(folder, SETTINGS)?).context(SETTINGS)?;
    settings.check()?;
    let Settings { agent, verifier, solution, environment, .. } = &settings;
    let separate = verifier.is_separate()?.then(|| container_for_tests(folder, &settings)).transpose()?;
    let is_bundled = separate.as_ref().is_some_and(|(_, is_bundled)| *is_bundled);
    if !is_bundled || folder.join("tests/test.sh").exists() {
        check_script(folder, "tests/test.sh")?;
    }
    let (hooks, variables) = (verifier.hooks(), assignments(&verifier.env));
    let check = Check {
        command: format!(
            "# /tests may be a copy of $CHECKS.\nenv {variables}/tests/test.sh &>/logs/verifier/test-stdout.txt\n{AFTER_TESTS}"
        ),
        prints_reward: true,
        files: (!is_bundled).then(|| folder.join("tests").into()),
        sees: if separate.is_some() && hooks.is_empty() { Sees::Files } else { Sees::Processes },
        timeout_ms: Some(milliseconds(verifier.timeout_sec.unwrap_or(USUAL_CHECK_SECONDS))),
        ..Check::default()
    };
    let has_solution = folder.join("solution/solve.sh").is_file();
    let of_tests = verifier.environment.as_ref().unwrap_or(environment);
    let extras = Extras {
        container: container(folder, "environment", environment.docker_image.clone(), environment)?,
        user: agent.user(),
        hosts: agent.hosts(environment)?,
        time_ms: agent.timeout_sec.map(milliseconds),
        check_env: verifier.env.values().cloned().collect(),
        verifier: Verifier {
            preparation: format!("{EMPTY_LOGS}{} && chmod +x /tests/test.sh", if is_bundled { "" } else { COPY_TESTS }),
            user: verifier.user(),
            hosts: Some(verifier.hosts(of_tests)?),
            hooks,
            artifacts: settings.artifacts(),
            separate: None,
        },
        // A folder's contents are no part of the request, and another Dockerfile for the tests is another check.
        tests: is_bundled.then(|| archive::digest(&folder.join("tests").into()).ok()).flatten(),
        separate: separate.map(|(container, _)| container),
        solution: has_solution.then(|| folder.join("solution").into()),
    };
    Ok(Task {
        name: folder.file_name().unwrap_or_default().to_string_lossy().replace(|c| !fits_a_name(c), "-"),
        prompt: without_canary(&text(folder, INSTRUCTION)?),
        image: Some(extras.container.image.clone()),
        solution: has_solution
            .then(|| format!("env DEBIAN_FRONTEND=noninteractive {}/solution/solve.sh", assignments(&solution.env))),
        check,
        metadata: super::file::plain_metadata(settings.metadata.clone()),
        extras: Some(extras),
        ..Task::default()
    })
}

/// The folder of Harbor's tasks that a path stands for, if it is a folder or a task's `task.toml`.
pub fn folder_of(path: &Path) -> Option<&Path> {
    let is_settings = path.ends_with(SETTINGS) && path.with_file_name(INSTRUCTION).exists();
    if is_settings { path.parent() } else { Some(path).filter(|path| path.is_dir()) }
}

/// One task, or all that are in the folder or one further down, which is how Harbor downloads them.
pub fn read(root: &Path) -> Result<(Vec<Task>, Unfit)> {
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
                Err(error) => faults.push((place.display().to_string(), format!("{error:#}"))),
            }
            walk.skip_current_dir();
        } else if entry.depth() > 0 && entry.path().join(INSTRUCTION).is_file() {
            faults.push((entry.path().strip_prefix(&root)?.display().to_string(), format!("it has no {SETTINGS}")));
            walk.skip_current_dir();
        }
    }
    ensure!(tasks.len() + faults.len() > 0, "neither it nor a folder in it has a {SETTINGS}");
    Ok((tasks, faults))
}
