//! Requests to a registry: it signs in when challenged, and tries again after a failure that may pass.
//!
//! The usual client library knows no identity tokens, and drops the status that its token service gave.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, RANGE, RETRY_AFTER, WWW_AUTHENTICATE};
use reqwest::{Client, ClientBuilder, RequestBuilder, Response, StatusCode};
use serde::Deserialize;
use tokio::runtime::Runtime;
use url::{Url, form_urlencoded};

use super::Address;
use super::login::{self, Login};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
const READ_TIMEOUT: Duration = Duration::from_secs(60);
pub const TRIES: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const MAX_REPLY_BYTES: usize = 1 << 20;

pub struct Session<'a> {
    client: Client,
    pub runtime: Runtime,
    address: &'a Address,
    env: &'a BTreeMap<String, String>,
    /// Looked up at the first challenge. One that can't be had only matters if the registry wants it.
    login: OnceCell<Result<Option<Login>>>,
    authorization: RefCell<Option<String>>,
}

/// The pause before the try with this number, which counts from 1.
pub fn pause_before(attempt: u32) -> Duration {
    FIRST_PAUSE * (1 << attempt.saturating_sub(2))
}

pub fn client_settings() -> ClientBuilder {
    let client = Client::builder().connect_timeout(CONNECT_TIMEOUT).read_timeout(READ_TIMEOUT);
    client.user_agent(concat!("coppice/", env!("CARGO_PKG_VERSION")))
}

impl<'a> Session<'a> {
    pub fn new(address: &'a Address, env: &'a BTreeMap<String, String>) -> Result<Self> {
        let client = client_settings().build()?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(Self { client, runtime, address, env, login: OnceCell::new(), authorization: RefCell::default() })
    }

    /// `path` is under the image's repository. The body starts at `offset` if the status is 206.
    pub fn get(&self, path: &str, accept: &str, offset: u64) -> Result<Response> {
        let (Address { reference, is_plain }, registry) = (self.address, self.address.reference.registry());
        let scheme = if *is_plain { "http" } else { "https" };
        let url = format!("{scheme}://{}/v2/{}/{path}", reference.resolve_registry(), reference.repository());
        let url = Url::parse(&url)?;
        let request = || {
            let range = (offset > 0).then(|| (RANGE, format!("bytes={offset}-")));
            let headers =
                self.authorization.borrow().clone().map(|value| (AUTHORIZATION, value)).into_iter().chain(range);
            headers
                .fold(self.client.get(url.clone()).header(ACCEPT, accept), |it, (name, value)| it.header(name, value))
        };
        let mut response = self.send(registry, request)?;
        // A server that it redirects to gets no login, whatever that asks for.
        if response.status() == StatusCode::UNAUTHORIZED && response.url().origin() == url.origin() {
            self.authorization.replace(self.answer(&response)?);
            response = self.send(registry, request)?;
        }
        match response.status() {
            StatusCode::OK | StatusCode::PARTIAL_CONTENT => Ok(response),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Err(self.refusal()),
            _ => Err(self.failure(registry, response)),
        }
    }

    fn refusal(&self) -> anyhow::Error {
        let how = match self.login.get() {
            Some(Ok(Some(_))) => "with your login".to_owned(),
            Some(Err(error)) => format!("without a login, and yours can't be had: {error:#}"),
            _ => "without a login".to_owned(),
        };
        anyhow!("{} has no such image, or refuses it {how}", self.address.reference.registry())
    }

    fn body(&self, mut response: Response) -> Result<Vec<u8>> {
        let mut body = Vec::new();
        while let Some(chunk) = self.runtime.block_on(response.chunk()).map_err(reqwest::Error::without_url)? {
            body.extend(chunk);
            ensure!(body.len() <= MAX_REPLY_BYTES, "its reply is too long");
        }
        Ok(body)
    }

    fn failure(&self, server: &str, response: Response) -> anyhow::Error {
        let status = response.status();
        let body = self.body(response).ok().and_then(|body| serde_json::from_slice::<serde_json::Value>(&body).ok());
        let message = body.as_ref().and_then(|body| body["errors"][0]["message"].as_str());
        anyhow!("{server} answered {status}{}", message.map(|message| format!(": {message:?}")).unwrap_or_default())
    }

    fn send(&self, server: &str, request: impl Fn() -> RequestBuilder) -> Result<Response> {
        let mut attempt = 1;
        loop {
            let sent = self.runtime.block_on(async { request().send().await });
            attempt += 1;
            let pause = match &sent {
                Ok(response) if matches!(response.status().as_u16(), 408 | 429 | 500 | 502..=504) => {
                    let asked = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
                    Some(asked.map_or(pause_before(attempt), Duration::from_secs))
                }
                // Each further try of a server that is out of reach would take as long.
                Err(error) if error.is_request() && !error.is_timeout() => Some(pause_before(attempt)),
                _ => None,
            };
            match pause.filter(|pause| attempt <= TRIES && *pause <= LONGEST_PAUSE) {
                Some(pause) => std::thread::sleep(pause),
                None => {
                    return sent
                        .map_err(reqwest::Error::without_url)
                        .with_context(|| format!("no answer from {server}"));
                }
            }
        }
    }

    /// The `Authorization` that meets a challenge.
    fn answer(&self, response: &Response) -> Result<Option<String>> {
        let registry = self.address.reference.registry();
        let login = self.login.get_or_init(|| login::find(registry, self.env)).as_ref().ok().and_then(Option::as_ref);
        let headers = response.headers().get_all(WWW_AUTHENTICATE).iter().filter_map(|value| value.to_str().ok());
        let mut challenges = headers.filter_map(|header| http_auth::parse_challenges(header).ok()).flatten();
        let basic = match login {
            Some(Login::Password { user, password }) => {
                Some(format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}"))))
            }
            _ => None,
        };
        let Some(bearer) = challenges.find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer")) else {
            return Ok(basic);
        };
        let parameter = |name: &str| {
            bearer.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.to_unescaped())
        };
        let mut realm = parameter("realm").and_then(|realm| Url::parse(&realm).ok());
        let realm = realm.as_mut().with_context(|| format!("{registry} names no token service"))?;
        if login.is_some() && realm.scheme() != "https" && !self.address.is_plain {
            bail!("{registry} asks for your login to be sent without encryption");
        }
        let scope = ("scope", format!("repository:{}:pull", self.address.reference.repository()));
        let fields = parameter("service").map(|service| ("service", service)).into_iter().chain([scope]);
        let server = format!("the token service of {registry}");
        let response = if let Some(Login::IdentityToken(token)) = login {
            let grant = [("grant_type", "refresh_token"), ("refresh_token", token), ("client_id", "coppice")];
            let form =
                form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).extend_pairs(grant).finish();
            let post = || self.client.post(realm.clone()).header(CONTENT_TYPE, "application/x-www-form-urlencoded");
            self.send(&server, || post().body(form.clone()))?
        } else {
            realm.query_pairs_mut().extend_pairs(fields);
            self.send(&server, || {
                basic.iter().fold(self.client.get(realm.clone()), |it, basic| it.header(AUTHORIZATION, basic))
            })?
        };

        #[derive(Deserialize)]
        struct Grant {
            token: Option<String>,
            access_token: Option<String>,
        }
        match response.status().as_u16() {
            200 => {}
            400 | 401 | 403 => return Err(self.refusal()),
            _ => return Err(self.failure(&server, response)),
        }
        let grant = serde_json::from_slice::<Grant>(&self.body(response).context(server.clone())?).ok();
        let token = grant.and_then(|grant| grant.token.filter(|token| !token.is_empty()).or(grant.access_token));
        Ok(Some(format!("Bearer {}", token.with_context(|| format!("{server} gave no token"))?)))
    }
}
