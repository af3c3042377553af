//! The login that Docker keeps for a registry: with a credential helper, or in its `config.json`.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Read, Seek, Write};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;

/// Docker Hub's login is kept under this name. Longer ones that start with it hold the tokens of Docker's website.
const HUB: &str = "https://index.docker.io/v1/";
const HUB_HOSTS: [&str; 3] = ["docker.io", "index.docker.io", "registry-1.docker.io"];
/// A helper may have to ask for a keyring's passphrase.
const HELPER_TIMEOUT: Duration = Duration::from_secs(120);

pub enum Login {
    Password {
        user: String,
        password: String,
    },
    /// An OAuth refresh token, which only the registry's token service gets.
    IdentityToken(String),
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Config {
    auths: BTreeMap<String, Entry>,
    creds_store: String,
    cred_helpers: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry {
    auth: String,
    username: String,
    password: String,
    identitytoken: String,
}

impl Entry {
    fn login(&self) -> Result<Option<Login>> {
        if !self.identitytoken.is_empty() {
            return Ok(Some(Login::IdentityToken(self.identitytoken.clone())));
        }
        let pair = String::from_utf8(BASE64_STANDARD.decode(&self.auth)?)?;
        let (user, password) = pair.split_once(':').unwrap_or((&self.username, &self.password));
        Ok((!user.is_empty()).then(|| Login::Password { user: user.to_owned(), password: password.to_owned() }))
    }
}

/// Whether a key of `auths` stands for the whole of this registry.
fn is_key_of(key: &str, registry: &str) -> bool {
    let address = key.split_once("://").map_or(key, |(_, rest)| rest);
    let (host, path) = address.split_once('/').unwrap_or((address, ""));
    ["", "v1", "v2"].contains(&path.trim_end_matches('/'))
        && (host == registry || [host, registry].iter().all(|name| HUB_HOSTS.contains(name)))
}

/// `env` is the user's environment.
pub fn find(registry: &str, env: &BTreeMap<String, String>) -> Result<Option<Login>> {
    let chosen = env.get("DOCKER_CONFIG").filter(|folder| !folder.is_empty());
    ensure!(chosen.is_none_or(|folder| folder.starts_with('/')), "DOCKER_CONFIG is not an absolute path");
    let Some(folder) = chosen.cloned().or_else(|| env.get("HOME").map(|home| format!("{home}/.docker"))) else {
        return Ok(None);
    };
    let file = Path::new(&folder).join("config.json");
    let text = match std::fs::read_to_string(&file) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => return Ok(None),
        text => text.with_context(|| format!("cannot read {}", file.display()))?,
    };
    let (text, malformed) = (text.trim_start_matches('\u{feff}').trim(), || format!("{} is malformed", file.display()));
    let config: Config = serde_json::from_str(if text.is_empty() { "{}" } else { text }).with_context(malformed)?;

    let server = if HUB_HOSTS.contains(&registry) { HUB } else { registry };
    let helper = config.cred_helpers.get(server).unwrap_or(&config.creds_store);
    if !helper.is_empty() {
        let program = format!("docker-credential-{helper}");
        let asked = ask(&program, server, env).with_context(|| format!("{program}, which {} names", file.display()));
        if let Some(login) = asked? {
            return Ok(Some(login));
        }
    }
    let like = || config.auths.iter().find(|(key, _)| is_key_of(key, registry)).map(|(_, entry)| entry);
    config.auths.get(server).or_else(like).map_or(Ok(None), Entry::login).with_context(malformed)
}

fn ask(program: &str, server: &str, env: &BTreeMap<String, String>) -> Result<Option<Login>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Answer {
        username: String,
        secret: String,
    }
    ensure!(!program.contains('/'), "it is no plain name");
    let memory = || rustix::fs::memfd_create("helper", rustix::fs::MemfdFlags::CLOEXEC).map(std::fs::File::from);
    let (mut input, mut output, mut errors) = (memory()?, memory()?, memory()?);
    input.write_all(server.as_bytes()).and_then(|()| input.rewind())?;
    let mut command = Command::new(program);
    command.arg("get").env_clear().envs(env).stdin(input).stdout(output.try_clone()?).stderr(errors.try_clone()?);
    let (mut child, start) = (command.spawn().context("it can't be started")?, Instant::now());
    let status = loop {
        match child.try_wait()? {
            Some(status) => break status,
            None if start.elapsed() < HELPER_TIMEOUT => std::thread::sleep(Duration::from_millis(5)),
            None => {
                child.kill().and_then(|()| child.wait())?;
                bail!("it gave no answer in {} s", HELPER_TIMEOUT.as_secs());
            }
        }
    };
    let text = |file: &mut std::fs::File| file.rewind().and_then(|()| std::io::read_to_string(file.take(1 << 20)));
    let answer = text(&mut output)?;
    if !status.success() {
        let complaint = answer + &text(&mut errors)?;
        ensure!(complaint.contains("credentials not found"), "it failed: {}", complaint.trim());
        return Ok(None);
    }
    // The parser's own message might quote a secret.
    let Answer { username, secret } = serde_json::from_str(&answer).ok().context("its answer is malformed")?;
    Ok(match &*username {
        _ if secret.is_empty() => None,
        "<token>" => Some(Login::IdentityToken(secret)),
        _ => Some(Login::Password { user: username, password: secret }),
    })
}
