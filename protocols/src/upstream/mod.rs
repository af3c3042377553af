//! Which server a request goes to, at which URL, and with whose key.

mod base;
mod keys;
#[cfg(test)]
mod tests;

use std::fmt;
use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use base::Base;
use coppice_runtime::Keys;
use coppice_trace::model::Protocol;
pub use keys::PLACEHOLDER_KEY;
use reqwest::Url;

use crate::endpoint::Vendor;

const MAX_UPSTREAMS: usize = 32;

/// The servers of a run, written as `URL` or `NAME=URL` with spaces between them.
///
/// One that is named for a vendor takes that vendor's protocols. One with another name takes the requests whose path
/// starts with that name, and has the key of that name. The rest go to the one without a name, or else to the first with
/// another name, or else to their vendor.
#[derive(Clone, Default)]
pub struct Upstreams(Vec<Upstream>);

#[derive(Clone)]
struct Upstream {
    name: Option<String>,
    base: Base,
}

pub(crate) struct Candidate {
    /// What comes before the endpoint's own path, which is the same for all of a vendor's endpoints on a server.
    pub prefix: String,
    pub url: Url,
}

/// Where one request goes.
pub struct Destination {
    /// The likeliest first. Some base URLs don't say whether `/v1` follows them.
    pub(crate) candidates: Vec<Candidate>,
    base: Base,
    vendor: Option<Vendor>,
    /// None if the request is to have no key.
    key_name: Option<String>,
    /// Whether it is the vendor's own because the user named none.
    is_default: bool,
}

pub(crate) fn is_on_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

/// Checks the text of some upstreams, and gives it as it is stored.
pub fn check_upstream(text: &str) -> Result<String> {
    let upstreams = Upstreams::parse(Some(text))?;
    ensure!(!upstreams.0.is_empty(), "the upstream must be a URL that starts with http:// or https://");
    Ok(upstreams.to_string())
}

/// The upstreams of a run that had `earlier` and is given `later`. A named one takes the place of that name's. One without
/// a name, or with a name that the agent can't know of, takes the place of the vendors' too.
pub fn joined(earlier: Option<&str>, later: &str) -> String {
    let [earlier, mut all] = [earlier, Some(later)].map(|text| Upstreams::parse(text).unwrap_or_default());
    let has_default = all.find(None).is_some() || all.custom_names().any(|name| earlier.find(Some(name)).is_none());
    let is_kept = |old: &&Upstream| all.find(old.name.as_deref()).is_none() && (old.is_custom() || !has_default);
    let kept = Vec::from_iter(earlier.0.iter().filter(is_kept).cloned());
    all.0.extend(kept);
    all.to_string()
}

impl Upstream {
    fn parse(word: &str) -> Result<Self> {
        let named = word.split_once('=').filter(|(name, _)| !name.contains([':', '/']));
        let Some((name, url)) = named else { return Ok(Self { name: None, base: Base::parse(word)? }) };
        let name = name.to_ascii_lowercase();
        let is_word = name.starts_with(|c: char| c.is_ascii_lowercase())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        ensure!(
            is_word,
            "an upstream's name starts with a letter and has only letters, digits and _, as NAME_API_KEY must"
        );
        ensure!(
            !base::is_version(&name) && name != "coppice",
            "an upstream can't have the name {name}, which paths start with"
        );
        Ok(Self { name: Some(name), base: Base::parse(url)? })
    }

    fn is_custom(&self) -> bool {
        self.name.as_ref().is_some_and(|name| Vendor::ALL.iter().all(|vendor| vendor.name() != name))
    }
}

impl fmt::Display for Upstreams {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let word = |Upstream { name, base }: &Upstream| match name {
            Some(name) => format!("{name}={base}"),
            None => base.to_string(),
        };
        f.write_str(&Vec::from_iter(self.0.iter().map(word)).join(" "))
    }
}

impl Upstreams {
    pub fn parse(text: Option<&str>) -> Result<Self> {
        let mut all = Self::default();
        for word in text.unwrap_or_default().split_whitespace() {
            let upstream = Upstream::parse(word)?;
            ensure!(all.0.len() < MAX_UPSTREAMS, "a run can have {MAX_UPSTREAMS} upstreams");
            ensure!(
                all.find(upstream.name.as_deref()).is_none(),
                "two upstreams have the same name, or none; write each as NAME=URL, such as anthropic=URL"
            );
            all.0.push(upstream);
        }
        Ok(all)
    }

    fn find(&self, name: Option<&str>) -> Option<&Upstream> {
        self.0.iter().find(|each| each.name.as_deref() == name)
    }

    /// Whether no request is left for a vendor's own server.
    pub fn takes_all(&self) -> bool {
        self.0.iter().any(|each| each.name.is_none() || each.is_custom())
    }

    /// The names that aren't a vendor's.
    pub fn custom_names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter(|each| each.is_custom()).filter_map(|each| each.name.as_deref())
    }

    /// Those of a user's keys that a run with these upstreams may send.
    pub fn keys_among(&self, keys: &Keys) -> Keys {
        keys.only(Vendor::ALL.map(Vendor::name).into_iter().chain(self.custom_names()))
    }

    fn of_vendor(&self, vendor: Option<Vendor>) -> Option<&Upstream> {
        let named = vendor.and_then(|vendor| self.find(Some(vendor.name())));
        named.or(self.find(None)).or(self.0.iter().find(|each| each.is_custom()))
    }

    /// The upstream that takes the requests for the vendor of this name, if the user has named one.
    fn for_name(&self, name: &str) -> Option<&Upstream> {
        self.of_vendor(Vendor::ALL.into_iter().find(|vendor| vendor.name() == name))
    }

    /// Whether a login for the vendor of this name would go only to its `server`, or to a proxy on this machine.
    pub fn may_have_login(&self, name: &str, server: &str) -> bool {
        self.for_name(name).is_none_or(|upstream| !upstream.is_custom() && upstream.base.is_local_or_at(server))
    }

    /// Where all requests go that have such a login.
    pub fn for_login(&self, name: &str, server: &str) -> Result<Self> {
        let base = self.for_name(name).map_or_else(|| Base::parse(server), |upstream| Ok(upstream.base.clone()))?;
        Ok(Self(vec![Upstream { name: None, base }]))
    }

    /// The protocol whose endpoint the only upstream's URL ends in.
    pub(crate) fn named_protocol(&self) -> Option<Protocol> {
        if let [only] = &self.0[..] { only.base.protocol } else { None }
    }

    /// Whether a request in Gemini's own protocol would reach a server that is known to speak it.
    pub(crate) fn speaks_gemini(&self) -> bool {
        self.of_vendor(Some(Vendor::Gemini))
            .is_none_or(|each| each.name.as_deref() == Some(Vendor::Gemini.name()) || each.base.is_geminis())
    }

    /// `vendor` owns the API that the request is in, and `target` is its path and query. `has_prefix` says that only
    /// another server than the vendor's could have that path.
    pub fn route(&self, vendor: Option<Vendor>, target: &str, has_prefix: bool) -> Result<Destination> {
        let prefixed = self.0.iter().filter(|each| each.is_custom()).find_map(|each| {
            let rest = target.strip_prefix('/')?.strip_prefix(each.name.as_deref()?)?;
            // The agent's base URL ends in `/v1`, and Anthropic's and Gemini's clients add a version of their own.
            let doubled = rest.strip_prefix("/v1").filter(|rest| rest.split('/').nth(1).is_some_and(base::is_version));
            rest.starts_with('/').then_some((each, doubled.unwrap_or(rest)))
        });
        let (upstream, target) = prefixed.map_or((self.of_vendor(vendor), target), |(each, rest)| (Some(each), rest));
        let base = match upstream {
            Some(upstream) => upstream.base.clone(),
            // Any other request may hold a prompt or a login that was meant for someone else.
            None => Base::parse(vendor.filter(|_| !has_prefix).map(Vendor::root).context(
                "it is in none of OpenAI's, Anthropic's and Gemini's APIs; name its server with --upstream",
            )?)?,
        };
        let custom = upstream.filter(|each| each.is_custom()).and_then(|each| each.name.clone());
        let key_name = vendor.map(|vendor| custom.unwrap_or(vendor.name().to_owned()));
        let mut candidates = base.candidates(vendor, target)?;
        candidates.truncate(if upstream.is_some() { 2 } else { 1 });
        Ok(Destination { candidates, base, vendor, key_name, is_default: upstream.is_none() })
    }
}

impl Destination {
    /// What the requests have in common that have the same prefix on their server.
    pub(crate) fn api(&self) -> String {
        format!("{:?} {self}", self.vendor)
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.base.fmt(f)
    }
}
