//! A subscription's login, which the agent keeps in a file on the host.
//!
//! The agent in a branch reads a copy, and presents the token itself. The copy has only the values that the profile lists, so
//! never a refresh token: using one ends every other copy of it.

use std::path::{Path, PathBuf};

use anyhow::Result;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::document::{self, Node, Patterns, Syntax};
use crate::places::Places;
use crate::profile::LoginFile;

/// How to read one user's login. It holds no token, so a step can keep it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Login {
    pub file: PathBuf,
    /// The name of the upstream that it is for.
    pub name: String,
    /// The vendor's server.
    pub server: String,
    /// What the user does on the host once it has expired.
    pub renew: String,
    /// The branch's variable that has the token, in place of the file.
    #[serde(default)]
    pub variable: Option<String>,
    token: String,
    refresh_token: String,
    expires: Option<String>,
    keep: Vec<String>,
    set: Option<Node>,
}

/// A login as it is on the host at one moment.
pub struct Token {
    pub access: String,
    pub has_expired: bool,
    /// The text of the branch's file.
    pub copy: String,
}

/// In milliseconds since the epoch.
fn expiry_of_jwt(token: &str) -> Option<i64> {
    let claims = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?.trim_end_matches('=')).ok()?;
    serde_json::from_slice::<serde_json::Value>(&claims).ok()?["exp"].as_i64()?.checked_mul(1000)
}

impl Login {
    pub(crate) fn new(login: &LoginFile, places: &Places) -> Result<Self> {
        let LoginFile { file, name, server, renew, token, refresh_token, expires, keep, set, .. } = login.clone();
        Ok(Self {
            file: places.path(&file)?,
            name,
            server,
            renew,
            variable: None,
            token,
            refresh_token,
            expires,
            keep,
            set,
        })
    }

    pub(crate) fn in_variable(self, variable: Option<String>) -> Self {
        let renew = variable.as_ref().map_or(self.renew, |name| format!("start a new run with another {name}"));
        Self { variable, renew, ..self }
    }

    /// None if nobody is signed in.
    pub fn read(&self) -> Result<Option<Token>> {
        let Some(mut document) = document::read(&self.file)? else { return Ok(None) };
        let text_at = |at: &str| document.get(at)?.text();
        let (Some(access), refresh) = (text_at(&self.token), text_at(&self.refresh_token)) else { return Ok(None) };
        let expiry = match &self.expires {
            Some(at) => text_at(at).and_then(|time| time.parse().ok()),
            None => expiry_of_jwt(&access),
        };
        let kept = Patterns { all: &self.keep, projects: &[] };
        // The refresh token is left out even if a user's own profile would keep it.
        document.retain(&mut |keys, node| kept.matches(keys) && (refresh.is_none() || node.text() != refresh));
        self.set.iter().for_each(|set| document.merge(set, true));
        let has_expired = expiry.is_some_and(|time| time <= Timestamp::now().as_millisecond());
        Ok(Some(Token { access, has_expired, copy: Syntax::of(&self.file).print(&document)? }))
    }
}

const FILE_NAMES: [&str; 3] = ["auth.json", ".credentials.json", "oauth_creds.json"];

/// The files of a folder that [`has_refresh_token`] holds for.
pub fn refresh_tokens_in(folder: &Path) -> Vec<PathBuf> {
    FILE_NAMES.iter().map(|name| folder.join(name)).filter(|path| has_refresh_token(path)).collect()
}

/// Whether this is the file of some agent's login, and has a refresh token.
pub fn has_refresh_token(path: &Path) -> bool {
    let is_a_login = FILE_NAMES.iter().any(|name| path.ends_with(name));
    let Some(Ok(Some(mut document))) = is_a_login.then(|| document::read(path)) else { return false };
    let is_its_key = |key: &&str| ["refresh", "refresh_token", "refreshToken"].contains(key);
    document.retain(&mut |keys, node| keys.last().is_some_and(is_its_key) && node.text().is_some());
    !document.texts().is_empty()
}
