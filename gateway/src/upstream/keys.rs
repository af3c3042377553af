//! The real keys, which are added on the way out and taken out of whatever comes back.

use anyhow::{Context, Result};
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderName, HeaderValue};
use serde::{Deserialize, Serialize};

use crate::route::Vendor;

/// What the agent has in place of each key.
pub const PLACEHOLDER_KEY: &str = "coppice-placeholder-key";
const KEY_HEADERS: [&str; 3] = ["authorization", "x-api-key", "api-key"];
/// A shorter key is a word such as "none", which an answer may have for reasons of its own.
const LEAST_SECRET: usize = 12;

/// The keys for models' servers. They enter neither a sandbox nor the store.
#[derive(Clone, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Keys {
    pub openai: Option<String>,
    pub anthropic: Option<String>,
}

impl std::fmt::Debug for Keys {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Keys").finish_non_exhaustive()
    }
}

impl Keys {
    /// `OPENAI_API_KEY` and `ANTHROPIC_API_KEY`.
    pub fn from_env() -> Self {
        let read = |name| Some(std::env::var(name).ok()?.trim().to_owned()).filter(|key| !key.is_empty());
        let [openai, anthropic] = Self::VARIABLES.map(read);
        Self { openai, anthropic }
    }
}

#[doc(hidden)]
impl Keys {
    pub const VARIABLES: [&str; 2] = ["OPENAI_API_KEY", "ANTHROPIC_API_KEY"];

    /// With those of `earlier` that it lacks.
    pub fn or(&self, earlier: &Self) -> Self {
        let pick = |ours: &Option<String>, theirs: &Option<String>| ours.as_ref().or(theirs.as_ref()).cloned();
        Self { openai: pick(&self.openai, &earlier.openai), anthropic: pick(&self.anthropic, &earlier.anthropic) }
    }

    fn secrets(&self) -> impl Iterator<Item = &[u8]> {
        [&self.openai, &self.anthropic]
            .into_iter()
            .flatten()
            .map(String::as_bytes)
            .filter(|key| key.len() >= LEAST_SECRET)
    }

    pub fn appear_in(&self, text: &[u8]) -> bool {
        self.secrets().any(|key| memchr::memmem::find(text, key).is_some())
    }

    /// For a request to a vendor, which would only refuse it after it had left this machine.
    pub fn absence(is_for_anthropic: bool) -> String {
        format!(
            "{} isn't set; export it, or name a server with --upstream",
            Self::VARIABLES[usize::from(is_for_anthropic)]
        )
    }

    pub(crate) fn are_in(headers: &HeaderMap) -> bool {
        KEY_HEADERS.iter().any(|name| headers.contains_key(*name))
    }

    /// Puts the vendor's key where the placeholder was, or where it usually goes. An agent's own login is left alone.
    pub(crate) fn add_to(&self, headers: &mut HeaderMap, vendor: Option<Vendor>) -> Result<()> {
        let is_placeholder = |value: &HeaderValue| value.as_bytes().ends_with(PLACEHOLDER_KEY.as_bytes());
        let mut places: Vec<_> =
            KEY_HEADERS.into_iter().filter(|name| headers.get(*name).is_some_and(is_placeholder)).collect();
        places.iter().for_each(|name| drop(headers.remove(*name)));
        let is_for_anthropic = vendor == Some(Vendor::Anthropic);
        let key = if is_for_anthropic { &self.anthropic } else { &self.openai };
        let has_own_login = Self::are_in(headers) || headers.contains_key("x-goog-api-key");
        let Some(key) = key.as_ref().filter(|_| vendor.is_some() && !has_own_login) else {
            return Ok(());
        };
        places.extend(places.is_empty().then_some(KEY_HEADERS[usize::from(is_for_anthropic)]));
        for name in places.into_iter().map(HeaderName::from_static) {
            let value =
                HeaderValue::try_from(if name == AUTHORIZATION { format!("Bearer {key}") } else { key.clone() });
            let variable = Self::VARIABLES[usize::from(is_for_anthropic)];
            let mut value =
                value.ok().with_context(|| format!("{variable} has a character that no header can have"))?;
            value.set_sensitive(true);
            headers.insert(name, value);
        }
        Ok(())
    }

    /// Overwrites each key that a server has echoed. Returns how many bytes are safe to pass on: the rest may be the
    /// start of one.
    pub(crate) fn blot_out(&self, bytes: &mut [u8]) -> usize {
        for key in self.secrets() {
            while let Some(start) = memchr::memmem::find(bytes, key).filter(|_| key.iter().any(|byte| *byte != b'*')) {
                bytes[start..start + key.len()].fill(b'*');
            }
        }
        let started = |key: &[u8]| (1..key.len()).rfind(|length| bytes.ends_with(&key[..*length]));
        bytes.len() - self.secrets().filter_map(started).max().unwrap_or(0)
    }
}
