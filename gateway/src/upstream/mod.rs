//! The way to the model's server.

mod keys;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use coppice_trace::Id;
use coppice_trace::model::{Ending, Response};
pub use keys::{Keys, PLACEHOLDER_KEY};
use parking_lot::Mutex;
use reqwest::header::{ACCEPT_ENCODING, HeaderMap, HeaderName, HeaderValue, SERVER};
use reqwest::{Client, Url};
use tokio::runtime::Handle;
use tokio::sync::OwnedMutexGuard;

use crate::answer::{Answer, Progress};
use crate::http::{ResponseHead, is_hop_by_hop};
use crate::request::Request;
use crate::route::Vendor;

const MAX_RESPONSE_BYTES: usize = 256 << 20;
/// After this long, siblings go without the first one's cache entry.
const SIBLING_PATIENCE: Duration = Duration::from_secs(60);

/// Returns the server's root, without `/v1`.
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

/// The server that a request goes to. A vendor gets only what is in its own API, since any other request may hold
/// a prompt or a login that was meant for someone else.
pub(crate) fn root_for<'a>(request: &Request, upstream: Option<&'a str>) -> Result<&'a str> {
    let vendors = request.route.vendor.filter(|_| !request.route.has_prefix).map(|vendor| match vendor {
        Vendor::OpenAi => "https://api.openai.com",
        Vendor::Anthropic => "https://api.anthropic.com",
    });
    upstream.or(vendors).context("it is in neither OpenAI's nor Anthropic's API; name its server with --upstream")
}

/// Whether the prefix that some forks share is in the server's cache. Whoever is putting it there holds the lock.
type Warmth = tokio::sync::Mutex<bool>;

/// What all gateways of a process share.
pub struct Network {
    tasks: Handle,
    /// One for plain HTTP on this machine, which needs neither certificates nor a proxy, and one for the rest.
    clients: [OnceLock<Result<Client, String>>; 2],
    siblings: Mutex<HashMap<Id, Weak<Warmth>>>,
}

pub(crate) struct Errand {
    pub request: Arc<Request>,
    pub body: Bytes,
    pub upstream: Option<String>,
    pub keys: Keys,
    /// What the forks have in common that are to wait for the first of them.
    pub siblings: Option<Id>,
}

impl Network {
    /// Starts a thread that lasts as long as the process, and makes every connection in the caller's namespace.
    pub fn start() -> Result<Arc<Self>> {
        // Registries and remote stores need it too.
        #[expect(deprecated, reason = "the other provider adds post-quantum key exchange, and minutes to a build")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let tasks = runtime.handle().clone();
        std::thread::Builder::new()
            .name("upstream".into())
            .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
        Ok(Arc::new(Self { tasks, clients: Default::default(), siblings: Mutex::default() }))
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

    pub(crate) fn ask(self: &Arc<Self>, errand: Errand) -> Arc<Answer> {
        let answer = Answer::new(None, Progress::default());
        let warmth = errand.siblings.map(|prefix| {
            let mut all = self.siblings.lock();
            all.retain(|_, warmth| warmth.strong_count() > 0);
            let warmth = all.get(&prefix).and_then(Weak::upgrade).unwrap_or_default();
            all.insert(prefix, Arc::downgrade(&warmth));
            warmth
        });
        let (network, weak) = (self.clone(), Arc::downgrade(&answer));
        let fetching = self.tasks.spawn(async move {
            let lead = match warmth.clone() {
                Some(warmth) => tokio::time::timeout(SIBLING_PATIENCE, warmth.lock_owned()).await.ok(),
                None => None,
            };
            let fetched = network.fetch(errand, lead.filter(|is_warm| !**is_warm), &weak).await;
            let ending =
                fetched.map_or_else(|error| Ending::Failed { cause: format!("{error:#}") }, |()| Ending::Complete);
            weak.upgrade().inspect(|answer| answer.update(|progress| progress.ending = Some(ending)));
        });
        *answer.fetching.lock() = Some(fetching.abort_handle());
        answer
    }

    async fn fetch(
        &self,
        errand: Errand,
        mut lead: Option<OwnedMutexGuard<bool>>,
        answer: &Weak<Answer>,
    ) -> Result<()> {
        let Errand { request, body, upstream, keys, .. } = errand;
        let root = root_for(&request, upstream.as_deref())?;
        let url = Url::parse(&format!("{root}{}", request.head.target))?;
        let mut headers = HeaderMap::new();
        for (name, value) in &request.head.headers {
            if !is_hop_by_hop(name) && name != "host" && (name != "content-length" || body.is_empty()) {
                headers.append(HeaderName::try_from(name)?, HeaderValue::from_bytes(value)?);
            }
        }
        // The answer is read as well as relayed.
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        keys.add_to(&mut headers, request.route.vendor)?;
        let is_for_anthropic = request.route.vendor == Some(Vendor::Anthropic);
        ensure!(upstream.is_some() || Keys::are_in(&headers), Keys::absence(is_for_anthropic));
        let sending = self.client(&url)?.request(request.head.method.parse()?, url).headers(headers).body(body).send();
        let mut response =
            sending.await.map_err(reqwest::Error::without_url).with_context(|| format!("no answer from {root}"))?;

        let update = |change: &dyn Fn(&mut Progress)| answer.upgrade().iter().for_each(|answer| answer.update(change));
        let is_relayed = |name: &str| !is_hop_by_hop(name) && name != Response::REFUSAL_HEADER;
        let headers = response.headers().iter().filter(|(name, _)| is_relayed(name.as_str())).map(|(name, value)| {
            let mut value = value.as_bytes().to_vec();
            keys.blot_out(&mut value);
            (name.to_string(), String::from_utf8_lossy(&value).into_owned())
        });
        let head = ResponseHead { status: response.status().as_u16(), headers: headers.collect() };
        update(&|progress| progress.head = Some(head.clone()));
        // There a prefix belongs to one slot, and a sibling that finds the slot busy starts from nothing in another.
        let shares_its_cache = response.headers().get(SERVER).is_none_or(|name| name != "llama.cpp");
        let (mut unsent, mut received) = (Vec::new(), 0);
        let ended = loop {
            let chunk = match response.chunk().await {
                Ok(Some(chunk)) => chunk,
                ended => break ended.map(drop).map_err(reqwest::Error::without_url),
            };
            if let Some(mut is_warm) = lead.take_if(|_| shares_its_cache) {
                *is_warm = response.status().is_success();
            }
            received += chunk.len();
            ensure!(received <= MAX_RESPONSE_BYTES, "the response is larger than {} MiB", MAX_RESPONSE_BYTES >> 20);
            unsent.extend(&chunk[..]);
            let safe = keys.blot_out(&mut unsent);
            // An agent that has the last byte moves on, so that byte comes together with the ending.
            if head.length() == Some(received) {
                break Ok(());
            }
            update(&|progress| progress.body.extend(&unsent[..safe]));
            unsent.drain(..safe);
        };
        update(&|progress| {
            progress.body.extend(&unsent);
            progress.ending = ended.is_ok().then_some(Ending::Complete);
        });
        ended.with_context(|| format!("the answer from {root} broke off"))
    }
}
