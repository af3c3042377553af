//! Sends requests to models' servers.

use std::collections::HashMap;
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use coppice_runtime::Keys;
use parking_lot::Mutex;
use reqwest::header::{CONTENT_TYPE, HeaderMap};
use reqwest::{Client, Method, Request, Response, Url};
use tokio::runtime::Handle;

use crate::upstream::{Candidate, Destination, is_on_loopback};

const MAX_RESPONSE_BYTES: usize = 256 << 20;
const MAX_KNOWN_PREFIXES: usize = 1024;

/// A request on its way to a server.
pub struct Outgoing {
    pub destination: Destination,
    pub method: Method,
    /// Without the key, or with a placeholder for it.
    pub headers: HeaderMap,
    pub body: Bytes,
    /// Whether it asks a model for its next message. Only the answer to that proves where a server has its API.
    pub is_step: bool,
}

/// Overwrites each key that a server has echoed. Returns how many bytes are safe to pass on: the rest may be the start of one.
fn redact(secrets: &[String], bytes: &mut [u8]) -> usize {
    let keys = || secrets.iter().map(String::as_bytes);
    for key in keys() {
        while let Some(start) = memchr::memmem::find(bytes, key).filter(|_| key.iter().any(|byte| *byte != b'*')) {
            bytes[start..start + key.len()].fill(b'*');
        }
    }
    let started = |key: &[u8]| (1..key.len()).rfind(|length| bytes.ends_with(&key[..*length]));
    bytes.len() - keys().filter_map(started).max().unwrap_or(0)
}

/// A process's one client of models' servers. It follows no redirect, since a key would go along.
pub struct ModelClient {
    /// Runs its requests, on a thread that lasts as long as the process.
    pub tasks: Handle,
    /// One for the rest, and one for plain HTTP on this machine, which needs neither certificates nor a proxy.
    clients: [OnceLock<Result<Client, String>>; 2],
    /// Where each server whose base URL left a doubt has answered for a model.
    prefixes: Mutex<HashMap<String, String>>,
}

impl ModelClient {
    /// The first call starts it, and every connection is then made in that caller's network namespace.
    pub fn shared() -> Result<&'static Self> {
        static SHARED: OnceLock<Result<ModelClient, String>> = OnceLock::new();
        SHARED
            .get_or_init(|| Self::start().map_err(|error| error.to_string()))
            .as_ref()
            .map_err(|cause| anyhow!("{cause}"))
    }

    fn start() -> std::io::Result<Self> {
        // Registries and remote stores need it too. It fails only if the program has chosen one already.
        #[expect(deprecated, reason = "the other provider adds post-quantum key exchange, and minutes to a build")]
        rustls::crypto::ring::default_provider().install_default().unwrap_or_default();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let tasks = runtime.handle().clone();
        std::thread::Builder::new()
            .name("upstream".into())
            .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
        Ok(Self { tasks, clients: Default::default(), prefixes: Mutex::default() })
    }

    fn client(&self, url: &Url) -> Result<&Client> {
        let is_local = url.scheme() == "http" && is_on_loopback(url);
        let client = self.clients[usize::from(is_local)].get_or_init(|| {
            let builder = Client::builder().redirect(reqwest::redirect::Policy::none());
            let builder = if is_local { builder.no_proxy().tls_certs_only([]) } else { builder };
            builder.build().map_err(|error| format!("{:#}", anyhow!(error)))
        });
        client.as_ref().map_err(|cause| anyhow!("{cause}"))
    }

    async fn execute(&self, url: &Url, Outgoing { method, headers, body, .. }: &Outgoing) -> Result<Response> {
        let mut request = Request::new(method.clone(), url.clone());
        (*request.headers_mut(), *request.body_mut()) = (headers.clone(), Some(body.clone().into()));
        let response = self.client(url)?.execute(request).await.map_err(reqwest::Error::without_url);
        response.with_context(|| format!("no answer from {}", url.origin().ascii_serialization()))
    }

    /// Tries the second URL if the server doesn't know the first. A 404 may also be for a model's name, so that response
    /// stands unless the other is from an API.
    async fn execute_at_either(&self, both: [&Candidate; 2], outgoing: &Outgoing) -> Result<Response> {
        let (api, [first, second]) = (outgoing.destination.api(), both);
        let known = self.prefixes.lock().get(&api).cloned();
        if let Some(proven) = both.into_iter().find(|each| Some(&each.prefix) == known.as_ref()) {
            return self.execute(&proven.url, outgoing).await;
        }
        let is_from_an_api = |head: &Response| {
            let is_page =
                head.headers().get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/html"));
            !is_page && !matches!(head.status().as_u16(), 300..400 | 403..=405)
        };
        let (mut taken, mut head) = (first, self.execute(&first.url, outgoing).await?);
        if matches!(head.status().as_u16(), 404 | 405)
            && let Some(other) = self.execute(&second.url, outgoing).await.ok().filter(is_from_an_api)
        {
            (taken, head) = (second, other);
        }
        if outgoing.is_step && head.status().is_success() && is_from_an_api(&head) {
            let mut prefixes = self.prefixes.lock();
            if prefixes.len() >= MAX_KNOWN_PREFIXES {
                prefixes.clear();
            }
            prefixes.insert(api, taken.prefix.clone());
        }
        Ok(head)
    }

    /// Sends a request with its key, and returns once the response's head is there. `keys` are kept out of its body.
    pub async fn send(&self, mut outgoing: Outgoing, keys: &Keys) -> Result<ModelResponse> {
        outgoing.destination.add_key(keys, &mut outgoing.headers)?;
        let head = match &outgoing.destination.candidates[..] {
            [first, second] => self.execute_at_either([first, second], &outgoing).await?,
            candidates => self.execute(&candidates[0].url, &outgoing).await?,
        };
        // What the request holds is no secret from its sender, and the model may have to repeat it.
        let mut secrets = keys.secrets();
        secrets.retain(|key| memchr::memmem::find(&outgoing.body, key.as_bytes()).is_none());
        Ok(ModelResponse { head, secrets, unread: Vec::new(), received: 0 })
    }
}

/// A response whose body is on its way.
pub struct ModelResponse {
    pub head: Response,
    secrets: Vec<String>,
    unread: Vec<u8>,
    /// The bytes of the body so far.
    pub received: usize,
}

impl ModelResponse {
    /// With their names in lower case.
    pub fn headers(&self) -> impl Iterator<Item = (String, String)> {
        self.head.headers().iter().map(|(name, value)| {
            let mut value = value.as_bytes().to_vec();
            redact(&self.secrets, &mut value);
            (name.to_string(), String::from_utf8_lossy(&value).into_owned())
        })
    }

    /// Waits for more of the body. Returns false at its end.
    pub async fn advance(&mut self) -> Result<bool> {
        let Some(chunk) = self.head.chunk().await.map_err(reqwest::Error::without_url)? else { return Ok(false) };
        self.received += chunk.len();
        ensure!(self.received <= MAX_RESPONSE_BYTES, "the response is larger than {} MiB", MAX_RESPONSE_BYTES >> 20);
        self.unread.extend(&chunk[..]);
        Ok(true)
    }

    /// What has arrived, up to what may be the start of a key.
    pub fn take(&mut self) -> Vec<u8> {
        let safe = redact(&self.secrets, &mut self.unread);
        self.unread.drain(..safe).collect()
    }

    /// All that is left, once no more will come.
    pub fn finish(mut self) -> Vec<u8> {
        redact(&self.secrets, &mut self.unread);
        self.unread
    }
}

#[cfg(test)]
mod tests {
    use super::{Keys, redact};

    #[test]
    fn an_echoed_key_is_blotted_out_wherever_it_is_cut() {
        let mut keys = Keys::default();
        (keys.openai, keys.anthropic) = (Some("sk-sk-0123456789".to_owned()), Some("none".to_owned()));
        for size in 1..30 {
            let (mut unsent, mut passed) = (Vec::new(), Vec::new());
            for piece in b"none sk-sk-sk-0123456789 sk-s!".chunks(size) {
                unsent.extend(piece);
                let safe = redact(&keys.secrets(), &mut unsent);
                passed.extend(unsent.drain(..safe));
            }
            assert_eq!(passed, b"none sk-**************** sk-s!");
        }
    }

    #[test]
    fn a_key_is_blotted_out_with_escaped_slashes_too_and_a_stock_key_never() {
        let (keys, mut text) =
            (Keys::default().with("a", "sk/0123456789").with("b", "token-abc123"), *br"sk\/0123456789 token-abc123");
        redact(&keys.secrets(), &mut text);
        assert_eq!(&text, b"************** token-abc123");
    }
}
