//! The headers that a user may add to model requests.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use reqwest::header::HeaderName;

/// Fails for one that could change where a request goes or whose it is. It would be stored, too, which no key may be.
pub fn check_headers(headers: &BTreeMap<String, String>) -> Result<()> {
    for (name, value) in headers {
        let parsed = HeaderName::try_from(name).map(|name| name.to_string()).unwrap_or_default();
        ensure!(parsed.starts_with("x-"), "{name:?} is no header's name that starts with x-");
        ensure!(!parsed.ends_with("api-key") && !parsed.starts_with("x-forwarded-"), "the header {name} can't be set");
        let is_plain = value.bytes().all(|byte| byte.is_ascii_graphic() || byte == b' ');
        ensure!(is_plain, "the header {name} can't have the value {value:?}, which isn't printable ASCII");
    }
    Ok(())
}
