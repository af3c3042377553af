//! One service as compose describes it. A field that a branch can't honour is refused by its name.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use coppice_policy::{Condition, HealthCheck, Restart};
use serde::Deserialize;
use serde_json::{Map, Value};

/// They tell the engine or the host something, and change nothing that a service's programs can count on.
const IGNORED: [&str; 20] = [
    "annotations",
    "attach",
    "cpu_shares",
    "cpus",
    "develop",
    "domainname",
    "expose",
    "init",
    "labels",
    "logging",
    "mem_limit",
    "mem_reservation",
    "ports",
    "pull_policy",
    "shm_size",
    "stdin_open",
    "stop_grace_period",
    "stop_signal",
    "tty",
    "ulimits",
];

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Spec {
    pub image: Option<String>,
    pub build: Option<BuildSpec>,
    pub command: Option<Words>,
    pub entrypoint: Option<Words>,
    pub environment: BTreeMap<String, Value>,
    pub env_file: Vec<EnvFile>,
    pub working_dir: Option<String>,
    pub user: Option<Value>,
    pub depends_on: BTreeMap<String, Dependency>,
    pub links: Vec<String>,
    pub volumes: Vec<VolumeSpec>,
    pub tmpfs: Vec<String>,
    pub extra_hosts: BTreeMap<String, String>,
    pub networks: BTreeMap<String, Option<Membership>>,
    profiles: Vec<String>,
    hostname: Option<String>,
    container_name: Option<String>,
    healthcheck: Map<String, Value>,
    restart: Option<String>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct BuildSpec {
    pub context: PathBuf,
    pub dockerfile: Option<PathBuf>,
    pub target: Option<String>,
    pub args: BTreeMap<String, Value>,
}

#[derive(Deserialize)]
#[serde(untagged)]
pub enum Words {
    Line(String),
    List(Vec<Value>),
}

#[derive(Deserialize)]
#[serde(untagged)]
pub enum EnvFile {
    Path(PathBuf),
    Long { path: PathBuf, required: Option<bool> },
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Dependency {
    pub condition: Condition,
    pub required: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Membership {
    aliases: Vec<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
pub enum VolumeSpec {
    Short(String),
    Long(Map<String, Value>),
}

/// What a service has at a path.
pub struct Volume {
    pub origin: VolumeOrigin,
    pub target: String,
    pub is_read_only: bool,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum VolumeOrigin {
    Named(String),
    /// A file or folder beside the compose file.
    Path(PathBuf),
    /// One of the branch's project, by its whole path. It is mounted, and not copied.
    Project(PathBuf),
    /// It starts as the image has it, and no other service sees it.
    Anonymous,
    Empty,
}

/// A number or a truth value stands for its text. None for null.
pub fn scalar(value: &Value) -> Option<String> {
    (!value.is_null()).then(|| value.as_str().map_or_else(|| value.to_string(), str::to_owned))
}

impl Words {
    pub fn list(&self) -> Result<Vec<String>> {
        match self {
            Self::Line(line) => shlex::split(line).with_context(|| format!("{line:?} has an open quote")),
            Self::List(words) => Ok(words.iter().filter_map(scalar).collect()),
        }
    }
}

impl VolumeSpec {
    pub fn parse(&self) -> Result<Volume> {
        let origin = |source: &str| match source.starts_with(['.', '/', '~']) {
            true => VolumeOrigin::Path(source.into()),
            false => VolumeOrigin::Named(source.to_owned()),
        };
        let (origin, target, is_read_only) = match self {
            Self::Short(text) => match Vec::from_iter(text.split(':'))[..] {
                [target] => (VolumeOrigin::Anonymous, target, false),
                [source, target] if !source.is_empty() => (origin(source), target, false),
                [source, target, mode] if !source.is_empty() => {
                    (origin(source), target, mode.split(',').any(|it| it == "ro"))
                }
                _ => bail!("the volume {text:?} is not [SOURCE:]TARGET[:MODE]"),
            },
            Self::Long(fields) => {
                let text = |name: &str| fields.get(name).and_then(Value::as_str);
                ensure!(fields.get("volume").is_none_or(|it| it.get("subpath").is_none()), "a subpath isn't supported");
                let origin = match (text("type").unwrap_or("volume"), text("source")) {
                    ("volume", Some(name)) => VolumeOrigin::Named(name.to_owned()),
                    ("volume", None) => VolumeOrigin::Anonymous,
                    ("bind", Some(path)) => VolumeOrigin::Path(path.into()),
                    ("tmpfs", _) => VolumeOrigin::Empty,
                    (other, _) => bail!("a volume of the type {other} isn't supported, or lacks its source"),
                };
                let is_read_only = fields.get("read_only").and_then(scalar).is_some_and(|it| it == "true");
                (origin, text("target").context("a volume needs a target")?, is_read_only)
            }
        };
        Ok(Volume { origin, target: target.to_owned(), is_read_only })
    }
}

impl Spec {
    pub fn parse(value: Value) -> Result<Self> {
        let spec: Self = serde_json::from_value(if value.is_null() { Map::new().into() } else { value })?;
        for (key, value) in &spec.rest {
            let is_idle = [Value::Null, false.into(), Vec::<Value>::new().into()].contains(value);
            let is_harmless = match &**key {
                "platform" => value.as_str().is_some_and(|it| coppice_trace::Architecture::HOST.is_platform(it)),
                "deploy" => {
                    let is_plain =
                        |(key, value): (&String, &Value)| key == "resources" || key == "replicas" && *value == 1;
                    value.as_object().is_some_and(|fields| fields.iter().all(is_plain))
                        && value.pointer("/resources/reservations/devices").is_none()
                }
                _ => key.starts_with("x-") || IGNORED.contains(&&**key),
            };
            ensure!(is_idle || is_harmless, "a branch can't give it `{key}: {value}`");
        }
        Ok(spec)
    }

    /// The other names by which it is reached.
    pub fn aliases(&self) -> impl Iterator<Item = &String> {
        let of_networks = self.networks.values().flatten().flat_map(|membership| &membership.aliases);
        self.hostname.iter().chain(&self.container_name).chain(of_networks)
    }

    pub fn shares_a_network_with(&self, other: &Self) -> bool {
        let is_in =
            |spec: &Self, name: &str| spec.networks.contains_key(name) || spec.networks.is_empty() && name == "default";
        self.networks.keys().map(String::as_str).chain(["default"]).any(|name| is_in(self, name) && is_in(other, name))
    }

    pub fn restart(&self) -> Result<Restart> {
        Ok(match self.restart.as_deref().map(|policy| policy.split(':').next().unwrap_or_default()) {
            None | Some("no") => Restart::No,
            Some("on-failure") => Restart::OnFailure,
            Some("always" | "unless-stopped") => Restart::Always,
            Some(other) => bail!("{other:?} is no way to restart"),
        })
    }

    /// Its own fields come before those of its image's `Healthcheck`.
    pub fn health(&self, of_image: Option<&Value>) -> Result<Option<HealthCheck>> {
        let field = |own: &str, images: &str| (self.healthcheck.get(own), of_image.and_then(|check| check.get(images)));
        let milliseconds = |own, images, usual: u64| {
            match field(own, images) {
                (Some(text), _) => {
                    let duration = text.as_str().and_then(|text| text.parse::<jiff::SignedDuration>().ok());
                    duration
                        .and_then(|it| u64::try_from(it.as_millis()).ok())
                        .with_context(|| format!("{text} is no duration"))
                }
                (_, nanoseconds) => Ok(nanoseconds.and_then(Value::as_u64).unwrap_or_default() / 1_000_000),
            }
            .map(|given| if given == 0 { usual } else { given })
        };
        let test = match field("test", "Test") {
            _ if self.healthcheck.get("disable") == Some(&true.into()) => Vec::new(),
            (Some(Value::String(line)), _) => vec!["CMD-SHELL".to_owned(), line.clone()],
            (own, images) => {
                own.or(images).and_then(Value::as_array).into_iter().flatten().filter_map(scalar).collect()
            }
        };
        let program = match test.split_first().map(|(kind, rest)| (&**kind, rest)) {
            None | Some(("NONE", _)) => return Ok(None),
            Some(("CMD", program)) => program.to_vec(),
            Some(("CMD-SHELL", line)) => vec!["/bin/sh".to_owned(), "-c".to_owned(), line.join(" ")],
            Some(_) => bail!("a health check's test starts with CMD, CMD-SHELL or NONE"),
        };
        let (own, images) = field("retries", "Retries");
        let retries = own.or(images).and_then(scalar).map(|text| text.parse()).transpose().context("its retries")?;
        Ok(Some(HealthCheck {
            program,
            interval_ms: milliseconds("interval", "Interval", 30_000)?,
            timeout_ms: milliseconds("timeout", "Timeout", 30_000)?,
            start_period_ms: milliseconds("start_period", "StartPeriod", 0)?,
            start_interval_ms: milliseconds("start_interval", "StartInterval", 5000)?,
            retries: retries.filter(|count| *count > 0).unwrap_or(3),
        }))
    }
}
