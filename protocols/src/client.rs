//! Sends requests to models' servers.

use std::net::IpAddr;
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow, ensure};
use coppice_runtime::Keys;
use reqwest::{Client, Request, Response, Url};
use tokio::runtime::Handle;

const MAX_RESPONSE_BYTES: usize = 256 << 20;

/// Checks a server's address, and returns its root, without `/v1`.
pub fn check_upstream(text: &str) -> Result<String> {
    let url = Url::parse(text.trim()).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    let url = url.context("the upstream must be a URL that starts with http:// or https://")?;
    ensure!(
        url.username().is_empty() && url.password().is_none() && url.query().is_none() && url.fragment().is_none(),
        "the upstream's URL is stored, so it can't have a login or a query"
    );
    let root = url.as_str().trim_end_matches('/');
    Ok(root.strip_suffix("/v1").filter(|_| url.path() != "/").unwrap_or(root).to_owned())
}

/// The root of Anthropic's own server, or else of OpenAI's.
pub fn vendor_root(is_anthropic: bool) -> &'static str {
    if is_anthropic { "https://api.anthropic.com" } else { "https://api.openai.com" }
}

/// Overwrites each key that a server has echoed. Returns how many bytes are safe to pass on: the rest may be the start of one.
pub fn redact(keys: &Keys, bytes: &mut [u8]) -> usize {
    for key in keys.secrets() {
        while let Some(start) = memchr::memmem::find(bytes, key).filter(|_| key.iter().any(|byte| *byte != b'*')) {
            bytes[start..start + key.len()].fill(b'*');
        }
    }
    let started = |key: &[u8]| (1..key.len()).rfind(|length| bytes.ends_with(&key[..*length]));
    bytes.len() - keys.secrets().filter_map(started).max().unwrap_or(0)
}

/// A process's one client of models' servers. It follows no redirect, since a key would go along.
pub struct ModelClient {
    /// Runs its requests, on a thread that lasts as long as the process.
    pub tasks: Handle,
    /// One for the rest, and one for plain HTTP on this machine, which needs neither certificates nor a proxy.
    clients: [OnceLock<Result<Client, String>>; 2],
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
        Ok(Self { tasks, clients: Default::default() })
    }

    fn client(&self, url: &Url) -> Result<&Client> {
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let is_local =
            url.scheme() == "http" && (host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback()));
        let client = self.clients[usize::from(is_local)].get_or_init(|| {
            let builder = Client::builder().redirect(reqwest::redirect::Policy::none());
            let builder = if is_local { builder.no_proxy().tls_certs_only([]) } else { builder };
            builder.build().map_err(|error| format!("{:#}", anyhow!(error)))
        });
        client.as_ref().map_err(|cause| anyhow!("{cause}"))
    }

    /// Sends a request, and returns once the response's head is there. `keys` are kept out of its body.
    pub async fn send(&self, request: Request, keys: &Keys) -> Result<ModelResponse> {
        let head = self.client(request.url())?.execute(request).await.map_err(reqwest::Error::without_url)?;
        Ok(ModelResponse { head, keys: keys.clone(), unread: Vec::new(), received: 0 })
    }
}

/// A response whose body is on its way.
pub struct ModelResponse {
    pub head: Response,
    keys: Keys,
    unread: Vec<u8>,
    /// The bytes of the body so far.
    pub received: usize,
}

impl ModelResponse {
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
        let safe = redact(&self.keys, &mut self.unread);
        self.unread.drain(..safe).collect()
    }

    /// All that is left, once no more will come.
    pub fn finish(mut self) -> Vec<u8> {
        redact(&self.keys, &mut self.unread);
        self.unread
    }
}
