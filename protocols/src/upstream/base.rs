//! A server's base URL, as its vendor's docs print it.
//!
//! OpenAI's clients put `/chat/completions` after a base, so that has the version in it, if the server has one. Anthropic's
//! and Gemini's clients add the version themselves.

use std::fmt;

use anyhow::{Result, anyhow, ensure};
use coppice_trace::model::Protocol;
use reqwest::Url;

use super::{Candidate, is_on_loopback};
use crate::codec::codec;
use crate::endpoint::{Vendor, segments};

const API_VERSION: &str = "api-version";
/// Azure's deployments need one. This is the last that was released before its paths had versions.
const USUAL_API_VERSION: &str = "2024-10-21";
const AZURE_HOSTS: [&str; 3] = [".openai.azure.com", ".cognitiveservices.azure.com", ".services.ai.azure.com"];

#[derive(Clone)]
pub struct Base {
    url: Url,
    /// The segments of its path, without an endpoint's own.
    path: Vec<String>,
    /// The protocol of the endpoint that it ends in, if any. `path` is then sure to be what comes before an endpoint.
    pub protocol: Option<Protocol>,
    api_version: Option<String>,
}

/// Such as `v1`, `v4` or `v1beta`.
pub fn is_version(segment: &str) -> bool {
    let is_digit = |c: char| c.is_ascii_digit();
    let rest = segment.strip_prefix('v').filter(|rest| rest.starts_with(is_digit));
    rest.is_some_and(|rest| ["", "alpha", "beta"].contains(&rest.trim_matches(is_digit)))
}

/// A request's version, if it has one, and what follows that. None if its path starts in no way that a vendor's does.
fn split_version(vendor: Vendor, target: &str) -> Option<(Option<&str>, &str)> {
    let first = target.strip_prefix('/')?.split(['/', '?']).next()?;
    match (vendor, first) {
        (_, "v1") => Some((Some(first), &target[1 + first.len()..])),
        (Vendor::Gemini, _) if is_version(first) => Some((Some(first), &target[1 + first.len()..])),
        (Vendor::OpenAi, "chat" | "responses") | (Vendor::Anthropic, "messages") | (Vendor::Gemini, "models") => {
            Some((None, target))
        }
        _ => None,
    }
}

impl fmt::Display for Base {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.url.as_str().trim_end_matches('/'))
    }
}

impl Base {
    pub fn parse(text: &str) -> Result<Self> {
        ensure!(
            ["http://", "https://"].iter().any(|scheme| text.to_ascii_lowercase().starts_with(scheme)),
            "the upstream must be a URL that starts with http:// or https://"
        );
        let url = Url::parse(text).map_err(|error| anyhow!("the upstream is no URL: {error}"))?;
        let has_other_query = url.query_pairs().any(|(name, _)| name != API_VERSION);
        ensure!(
            url.username().is_empty() && url.password().is_none() && !has_other_query && url.fragment().is_none(),
            "the upstream's URL is stored, so it can't have a login, a # or a query other than {API_VERSION}"
        );
        let all = Vec::from_iter(url.path().split('/').filter(|segment| !segment.is_empty()));
        let protocol = Protocol::ALL.into_iter().find(|protocol| {
            let path = segments(url.path());
            codec(*protocol).is_at(&Vec::from_iter(path.iter().map(String::as_str)))
        });
        // The endpoint has as many segments as its vendor's path has after the version.
        let own = protocol.map_or(0, |protocol| segments(&codec(protocol).path("m", false)).len() - 1);
        let path = all[..all.len().saturating_sub(own)].iter().map(|&segment| segment.to_owned()).collect();
        let api_version = url.query_pairs().next().map(|(_, version)| version.into_owned());
        Ok(Self { url, path, protocol, api_version })
    }

    /// Whether it is on this machine's loopback, or has the origin of that URL.
    pub fn is_local_or_at(&self, server: &str) -> bool {
        is_on_loopback(&self.url) || Url::parse(server).is_ok_and(|server| server.origin() == self.url.origin())
    }

    fn has_host(&self, end: &str) -> bool {
        self.url.host_str().is_some_and(|host| format!(".{host}").ends_with(end))
    }

    fn is_on_azure(&self) -> bool {
        AZURE_HOSTS.iter().any(|end| self.has_host(end))
    }

    /// Whether it is Azure's, or a proxy with Azure's paths.
    pub fn is_azures(&self) -> bool {
        self.is_on_azure()
            || self.api_version.is_some()
            || self.path.windows(2).any(|it| it == ["openai", "deployments"])
    }

    pub fn is_openrouters(&self) -> bool {
        self.has_host(".openrouter.ai")
    }

    pub fn is_geminis(&self) -> bool {
        self.has_host(".generativelanguage.googleapis.com") && self.path.last().is_none_or(|last| last != "openai")
    }

    /// The paths that may come before `rest` in OpenAI's API, the likeliest first.
    fn openai_paths<'a>(&self, path: &[&'a str], rest: &str) -> Vec<Vec<&'a str>> {
        let (direct, versioned) = (path.to_vec(), [path, &["v1"]].concat());
        let is_dated = self.api_version.is_some() || rest.contains(API_VERSION);
        match path {
            // A deployment has only the older endpoints.
            [azure @ .., "deployments", _] if self.is_azures() && rest.starts_with("/responses") => {
                vec![[azure, if is_dated { &[] } else { &["v1"] }].concat()]
            }
            [] | ["openai"] if self.is_on_azure() => vec![if is_dated { vec!["openai"] } else { vec!["openai", "v1"] }],
            _ if self.protocol.is_some() || path.ends_with(&["v1"]) => vec![direct],
            _ if self.is_azures() || path.iter().any(|segment| is_version(segment)) => vec![direct, versioned],
            // Every server that runs on one's own machine has it.
            [] if self.url.scheme() == "http" => vec![versioned],
            _ => vec![versioned, direct],
        }
    }

    fn gemini_paths<'a>(&self, path: &[&'a str], version: Option<&'a str>) -> Vec<Vec<&'a str>> {
        match path {
            _ if self.protocol.is_some() => vec![path.to_vec()],
            [root @ .., own] | [root @ .., own, "openai"] if is_version(own) => {
                vec![[root, &[version.unwrap_or(own)]].concat()]
            }
            _ => {
                let is_direct = path.iter().any(|segment| is_version(segment));
                let versioned = [path, &[version.unwrap_or("v1beta")]].concat();
                is_direct.then(|| path.to_vec()).into_iter().chain([versioned]).collect()
            }
        }
    }

    fn candidate(&self, path: &[&str], rest: &str) -> Result<Candidate> {
        let prefix = String::from_iter(path.iter().map(|segment| format!("/{segment}")));
        let mut url = Url::parse(&format!("{}{prefix}{rest}", self.url.origin().ascii_serialization()))?;
        let usual = (self.is_on_azure() && path.contains(&"deployments")).then_some(USUAL_API_VERSION);
        let version = self.api_version.as_deref().or(usual);
        if let Some(version) = version.filter(|_| url.query_pairs().all(|(name, _)| name != API_VERSION)) {
            url.query_pairs_mut().append_pair(API_VERSION, version);
        }
        Ok(Candidate { prefix, url })
    }

    /// The URLs at which the server may take a request of a vendor's API, the likeliest first.
    pub(super) fn candidates(&self, vendor: Option<Vendor>, target: &str) -> Result<Vec<Candidate>> {
        let path = Vec::from_iter(self.path.iter().map(String::as_str));
        let mut root = path.strip_suffix(&["v1"]).unwrap_or(&path);
        // Azure's own client writes the whole path.
        if let Some(own) =
            path.iter().position(|segment| *segment == "openai").filter(|_| target.starts_with("/openai/"))
        {
            root = &path[..own];
        }
        let Some((vendor, (version, rest))) = vendor.and_then(|vendor| Some((vendor, split_version(vendor, target)?)))
        else {
            return Ok(vec![self.candidate(root, target)?]);
        };
        let mut paths = match vendor {
            Vendor::OpenAi => self.openai_paths(&path, rest),
            Vendor::Anthropic if self.protocol.is_some() => vec![path.clone()],
            Vendor::Anthropic => vec![[root, &["v1"]].concat()],
            Vendor::Gemini => self.gemini_paths(&path, version),
        };
        // An agent that names no version may know its server better.
        if version.is_none() && self.protocol.is_none() && paths.iter().all(|known| known != root) {
            paths.push(root.to_vec());
        }
        paths.iter().map(|path| self.candidate(path, rest)).collect()
    }
}
