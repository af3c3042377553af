//! The real keys, which are added on the way out.

use anyhow::{Context, Result};
use coppice_runtime::Keys;
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderName, HeaderValue};

use crate::route::Vendor;

/// What the agent has in place of each key.
pub const PLACEHOLDER_KEY: &str = "coppice-placeholder-key";
const KEY_HEADERS: [&str; 3] = ["authorization", "x-api-key", "api-key"];

pub fn are_in(headers: &HeaderMap) -> bool {
    KEY_HEADERS.iter().any(|name| headers.contains_key(*name))
}

/// Puts the vendor's key where the placeholder was, or where it usually goes. An agent's own login is left alone.
pub fn add(keys: &Keys, headers: &mut HeaderMap, vendor: Option<Vendor>) -> Result<()> {
    let is_placeholder = |value: &HeaderValue| value.as_bytes().ends_with(PLACEHOLDER_KEY.as_bytes());
    let mut places: Vec<_> =
        KEY_HEADERS.into_iter().filter(|name| headers.get(*name).is_some_and(is_placeholder)).collect();
    places.iter().for_each(|name| drop(headers.remove(*name)));
    let is_for_anthropic = vendor == Some(Vendor::Anthropic);
    let key = if is_for_anthropic { &keys.anthropic } else { &keys.openai };
    let has_own_login = are_in(headers) || headers.contains_key("x-goog-api-key");
    let Some(key) = key.as_ref().filter(|_| vendor.is_some() && !has_own_login) else {
        return Ok(());
    };
    places.extend(places.is_empty().then_some(KEY_HEADERS[usize::from(is_for_anthropic)]));
    for name in places.into_iter().map(HeaderName::from_static) {
        let value = HeaderValue::try_from(if name == AUTHORIZATION { format!("Bearer {key}") } else { key.clone() });
        let variable = Keys::VARIABLES[usize::from(is_for_anthropic)];
        let mut value = value.ok().with_context(|| format!("{variable} has a character that no header can have"))?;
        value.set_sensitive(true);
        headers.insert(name, value);
    }
    Ok(())
}
