//! A Harbor task's `task.toml`.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use coppice_runtime::{HostRule, parse_size};
use serde::Deserialize;
use toml::Value;

use crate::common::text::quoted;
use crate::jobs::check::verifier::{Artifact, Hook, MAIN};

const PUBLISHED: &str = "/logs/artifacts";

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub agent: Phase,
    pub verifier: Phase,
    pub solution: Phase,
    pub environment: Environment,
    pub metadata: BTreeMap<String, serde_json::Value>,
    artifacts: Vec<ArtifactEntry>,
    steps: Vec<Value>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Phase {
    pub timeout_sec: Option<f64>,
    pub env: BTreeMap<String, String>,
    user: Option<Value>,
    network_mode: Option<String>,
    allowed_hosts: Vec<String>,
    pub environment: Option<Environment>,
    environment_mode: Option<String>,
    collect: Vec<CollectEntry>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Environment {
    pub docker_image: Option<String>,
    pub workdir: Option<String>,
    pub env: BTreeMap<String, String>,
    pub cpus: Option<Value>,
    memory_mb: Option<u64>,
    memory: Option<String>,
    network_mode: Option<String>,
    allowed_hosts: Vec<String>,
    allow_internet: Option<bool>,
    pub healthcheck: Option<Healthcheck>,
    os: Option<String>,
    gpus: u64,
    tpu: Option<Value>,
    mcp_servers: Vec<Value>,
}

#[derive(Clone, Deserialize)]
pub struct Healthcheck {
    command: String,
    interval_sec: Option<f64>,
    timeout_sec: Option<f64>,
    start_period_sec: Option<f64>,
    retries: Option<u32>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum ArtifactEntry {
    Path(String),
    Long {
        source: String,
        service: Option<String>,
        #[serde(default)]
        exclude: Vec<String>,
    },
}

#[derive(Deserialize)]
struct CollectEntry {
    command: String,
    service: Option<String>,
    timeout_sec: Option<f64>,
    user: Option<Value>,
}

pub fn milliseconds(seconds: f64) -> u64 {
    (seconds * 1000.0) as u64
}

/// A string without its quotes, or a number.
pub fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

fn hosts(mode: &str, allowed: &[String]) -> Result<Vec<HostRule>> {
    match mode {
        "allowlist" => allowed.iter().map(|host| host.parse()).collect(),
        _ if !allowed.is_empty() => bail!("its allowed_hosts need network_mode = \"allowlist\""),
        "public" => Ok(vec!["*".parse()?]),
        "no-network" => Ok(Vec::new()),
        other => bail!("{other:?} is no network mode"),
    }
}

fn sidecar(service: &Option<String>) -> Option<String> {
    service.clone().filter(|name| name != MAIN)
}

impl Healthcheck {
    /// A command that returns once this holds.
    pub fn awaited(&self) -> String {
        let (pause, timeout) = (self.interval_sec.unwrap_or(5.0).max(0.1), self.timeout_sec.unwrap_or(30.0));
        let tries = f64::from(self.retries.unwrap_or(3)) + (self.start_period_sec.unwrap_or(0.0) / pause).ceil();
        let command = quoted(&self.command);
        format!(
            "for ((n = 1; ; n++)); do timeout {timeout} bash -c {command} && break; ((n < {tries})) || exit; sleep {pause}; done"
        )
    }
}

impl Phase {
    pub fn user(&self) -> Option<String> {
        self.user.as_ref().map(plain)
    }

    /// The hosts that the phase may reach: its own, or else its environment's.
    pub fn hosts(&self, environment: &Environment) -> Result<Vec<HostRule>> {
        match &self.network_mode {
            None if self.allowed_hosts.is_empty() => environment.hosts(),
            mode => hosts(mode.as_deref().unwrap_or_default(), &self.allowed_hosts),
        }
    }

    pub fn is_separate(&self) -> Result<bool> {
        match (self.environment_mode.as_deref(), self.environment.is_some()) {
            (Some("shared"), true) => bail!("a shared verifier can't have an environment"),
            (None | Some("shared"), has_environment) => Ok(has_environment),
            (Some("separate"), _) => Ok(true),
            (Some(other), _) => bail!("{other:?} is no environment_mode"),
        }
    }

    pub fn hooks(&self) -> Vec<Hook> {
        let hook = |CollectEntry { command, service, timeout_sec, user }: &CollectEntry| Hook {
            command: command.clone(),
            service: sidecar(service),
            user: user.as_ref().map(plain),
            timeout_ms: milliseconds(timeout_sec.unwrap_or(60.0)),
        };
        self.collect.iter().map(hook).collect()
    }
}

impl Environment {
    pub fn hosts(&self) -> Result<Vec<HostRule>> {
        let usual = if self.allow_internet == Some(false) { "no-network" } else { "public" };
        hosts(self.network_mode.as_deref().unwrap_or(usual), &self.allowed_hosts)
    }

    /// In bytes.
    pub fn memory(&self) -> Result<Option<u64>> {
        let of_megabytes = self.memory_mb.map(|size| size.saturating_mul(1 << 20));
        Ok(of_megabytes.or(self.memory.as_deref().map(parse_size).transpose()?))
    }
}

impl Settings {
    /// Fails for what a branch can't give.
    pub fn check(&self) -> Result<()> {
        for environment in [&self.environment].into_iter().chain(&self.verifier.environment) {
            let needs = [
                (!self.steps.is_empty(), "several steps"),
                (environment.gpus > 0 || environment.tpu.is_some(), "an accelerator"),
                (
                    environment.os.as_deref().is_some_and(|os| !os.eq_ignore_ascii_case("linux")),
                    "another system than Linux",
                ),
                (!environment.mcp_servers.is_empty(), "MCP servers"),
            ];
            if let Some((_, what)) = needs.into_iter().find(|(is_needed, _)| *is_needed) {
                bail!("it needs {what}, which a job doesn't have");
            }
        }
        let times = [self.agent.timeout_sec, self.verifier.timeout_sec]
            .into_iter()
            .chain(self.verifier.collect.iter().map(|it| it.timeout_sec));
        ensure!(times.flatten().all(|seconds| seconds >= 0.001), "a timeout_sec must be more than 0");
        Ok(())
    }

    /// The task's artifacts, with the folder that every task publishes. Of two with one path, the first counts.
    pub fn artifacts(&self) -> Vec<Artifact> {
        let at = |path: &str| Artifact { path: path.to_owned(), service: None, exclude: Vec::new() };
        let mut all = Vec::from_iter(self.artifacts.iter().map(|entry| match entry {
            ArtifactEntry::Path(path) => at(path),
            ArtifactEntry::Long { source, service, exclude } => {
                Artifact { service: sidecar(service), exclude: exclude.clone(), ..at(source) }
            }
        }));
        if all.iter().all(|it| it.service.is_some() || it.path.trim_end_matches('/') != PUBLISHED) {
            all.insert(0, at(PUBLISHED));
        }
        all.sort_by_key(|artifact| artifact.service.is_some());
        all
    }
}
