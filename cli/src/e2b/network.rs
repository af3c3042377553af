//! E2B's network rules as a branch's hosts, which can only allow.

use anyhow::Result;
use coppice_runtime::{Client, HostRule, api};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::failure::{Failure, refuse_rest};
use super::{Reply, Server, Settings};

const ALL_TRAFFIC: &str = "0.0.0.0/0";

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Network {
    #[serde(skip_serializing_if = "Option::is_none")]
    allow_out: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    deny_out: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_public_traffic: Option<bool>,
    #[serde(rename = "allow_internet_access", skip_serializing_if = "Option::is_none")]
    pub allow_internet_access: Option<bool>,
    #[serde(flatten, skip_serializing)]
    rest: Map<String, Value>,
}

fn names_hosts(settings: &Settings) -> bool {
    settings.permissions.hosts.is_some() || settings.permissions.file.is_some()
}

/// Those that the server was given, or else any but a local one.
pub fn most_hosts(client: &Client, settings: &Settings) -> Result<Vec<HostRule>> {
    if !names_hosts(settings) {
        return Ok(vec!["*".parse()?]);
    }
    let (mut show, mut create) = (api::ShowPolicy::new(), super::build::on_the_host(String::new()));
    (create.permissions.hosts, create.permissions.file) =
        (settings.permissions.hosts.clone(), settings.permissions.file.clone());
    show.of_new = Some(create);
    Ok(client.call(&show)?.policy.hosts)
}

/// What "the internet" is to a sandbox. One that can read the host's files gets none unasked.
pub fn usual_hosts(server: &Server, is_on_image: bool) -> Vec<HostRule> {
    if is_on_image || names_hosts(&server.settings) { server.most_hosts.clone() } else { Vec::new() }
}

impl Network {
    pub fn hosts(&self, server: &Server, is_on_image: bool) -> Reply<Vec<HostRule>> {
        refuse_rest(&self.rest, &["exposeLocalhostPorts"])?;
        let denied = self.deny_out.as_deref().unwrap_or_default();
        let denies_all = self.allow_internet_access == Some(false) || denied.iter().any(|it| it == ALL_TRAFFIC);
        if let (false, [first, ..]) = (denies_all, denied) {
            return Err(Failure::unsupported(format!(
                "denying just {first}; deny {ALL_TRAFFIC}, and allow what is needed"
            )));
        }
        let mut hosts = if denies_all { Vec::new() } else { usual_hosts(server, is_on_image) };
        for text in self.allow_out.iter().flatten() {
            if text == ALL_TRAFFIC {
                hosts.extend_from_slice(&server.most_hosts);
                continue;
            }
            let one = text.strip_suffix(if text.contains(':') { "/128" } else { "/32" }).unwrap_or(text);
            if one.contains('/') {
                return Err(Failure::unsupported(format!("the range of addresses {text}")));
            }
            let rule: HostRule = one.parse().map_err(|cause| Failure::invalid(format!("{text:?}: {cause:#}")))?;
            if !server.most_hosts.iter().any(|most| most.covers(&rule)) {
                return Err(Failure::invalid(format!(
                    "this server may not allow {rule}; start it with --allow-host {rule}"
                )));
            }
            if !hosts.iter().any(|known| known.covers(&rule)) {
                hosts.push(rule);
            }
        }
        Ok(hosts)
    }
}
