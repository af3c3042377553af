//! A model's server, asked directly and not through a branch's gateway.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use coppice_protocols::{ModelClient, check_upstream, vendor_root};
use coppice_runtime::{Client, Error, ErrorKind, Keys};
use reqwest::{Method, Request, StatusCode};
use serde_json::Value;
use tokio::time::timeout;

use crate::common::calls::invalid;
use crate::common::excerpts::brief;

const READ_TIMEOUT: Duration = Duration::from_secs(600);
/// Anthropic's API has no default.
pub const MAX_REPLY_TOKENS: u64 = 8192;

pub struct Answer {
    pub status: StatusCode,
    pub retry_after: Option<Duration>,
    pub body: String,
}

pub struct Server {
    root: String,
    pub is_anthropic: bool,
    is_vendors: bool,
}

impl Server {
    pub fn new(upstream: Option<&str>, is_anthropic: bool) -> Result<Self> {
        let root = check_upstream(upstream.unwrap_or(vendor_root(is_anthropic)));
        Ok(Self {
            root: root.map_err(|error| invalid(error.to_string()))?,
            is_anthropic,
            is_vendors: upstream.is_none(),
        })
    }

    fn request(&self, keys: &Keys, path: &str, body: String) -> Result<Request> {
        let key = if self.is_anthropic { &keys.anthropic } else { &keys.openai };
        ensure!(key.is_some() || !self.is_vendors, Error::new(ErrorKind::Conflict, Keys::absence(self.is_anthropic)));
        let mut request = Request::new(Method::POST, format!("{}{path}", self.root).parse()?);
        *request.body_mut() = Some(body.into());
        let headers = request.headers_mut();
        headers.insert("content-type", "application/json".try_into()?);
        if self.is_anthropic {
            headers.insert("anthropic-version", "2023-06-01".try_into()?);
            headers.insert("x-api-key", key.as_deref().unwrap_or_default().try_into()?);
        } else if let Some(key) = key {
            headers.insert("authorization", format!("Bearer {key}").try_into()?);
        }
        Ok(request)
    }

    /// Posts a request, and gives `on_bytes` the body as it comes. It gives up when the client hangs up.
    pub fn send(&self, client: &Client, path: &str, body: String, mut on_bytes: impl FnMut(&[u8])) -> Result<Answer> {
        let (models, request) = (ModelClient::shared()?, self.request(client.keys(), path, body)?);
        let fetching = async {
            let (mut response, mut body) =
                (timeout(READ_TIMEOUT, models.send(request, client.keys())).await??, Vec::new());
            while timeout(READ_TIMEOUT, response.advance()).await?? {
                let arrived = response.take();
                on_bytes(&arrived);
                body.extend(arrived);
            }
            let seconds =
                response.head.headers().get("retry-after").and_then(|value| value.to_str().ok()?.parse().ok());
            let retry_after = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
            let (status, rest) = (response.head.status(), response.finish());
            on_bytes(&rest);
            body.extend(rest);
            anyhow::Ok(Answer { status, retry_after, body: String::from_utf8_lossy(&body).into_owned() })
        };
        models.tasks.block_on(async {
            tokio::select! {
                answer = fetching => answer.with_context(|| format!("no answer from {}", self.root)),
                () = client.until_cancelled() => bail!("it was interrupted"),
            }
        })
    }

    /// Its kind is `Failed` if the cause may pass.
    pub fn refusal(&self, Answer { status, body, .. }: &Answer) -> Error {
        let may_pass = status.is_success() || status.is_server_error() || [408, 429].contains(&status.as_u16());
        let kind = if may_pass { ErrorKind::Failed } else { ErrorKind::Conflict };
        Error::new(kind, format!("{} answered with status {}: {}", self.root, status.as_u16(), brief(body, 400)))
    }

    pub fn post(&self, client: &Client, path: &str, body: String) -> Result<Value> {
        let answer = self.send(client, path, body, |_| {})?;
        if !answer.status.is_success() {
            bail!(self.refusal(&answer));
        }
        serde_json::from_str(&answer.body).with_context(|| format!("{} answered with no JSON", self.root))
    }
}
