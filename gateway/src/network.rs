//! The way to the model's server.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use coppice_protocols::upstream::Destination;
use coppice_protocols::{ModelClient, Outgoing};
use coppice_runtime::Keys;
use coppice_trace::Id;
use coppice_trace::model::{Ending, Response};
use parking_lot::Mutex;
use reqwest::header::{ACCEPT_ENCODING, AUTHORIZATION, HeaderMap, HeaderName, HeaderValue, SERVER};
use tokio::sync::OwnedMutexGuard;

use crate::answer::{Answer, Progress};
use crate::http::{ResponseHead, is_hop_by_hop};
use crate::request::Request;

/// After this long, siblings go without the first one's cache entry.
const SIBLING_TIMEOUT: Duration = Duration::from_secs(60);

/// Whether the prefix that some forks share is in the server's cache. Whoever is putting it there holds the lock.
type PrefixCached = tokio::sync::Mutex<bool>;

/// What all gateways of a process share.
pub struct Network {
    client: &'static ModelClient,
    siblings: Mutex<HashMap<Id, Weak<PrefixCached>>>,
}

/// A request on its way upstream.
pub(crate) struct Relayed {
    pub request: Arc<Request>,
    pub body: Bytes,
    /// They take the place of the agent's own of those names.
    pub headers: BTreeMap<String, String>,
    pub destination: Destination,
    pub keys: Keys,
    /// What the forks have in common that are to wait for the first of them.
    pub siblings: Option<Id>,
    /// Whether it goes without the agent's login, and so with the upstream's key.
    pub withholds_login: bool,
}

impl Network {
    /// Starts a thread that lasts as long as the process, and makes every connection in the caller's namespace.
    pub fn start() -> Result<Arc<Self>> {
        Ok(Arc::new(Self { client: ModelClient::shared()?, siblings: Mutex::default() }))
    }

    pub(crate) fn ask(self: &Arc<Self>, relayed: Relayed) -> Arc<Answer> {
        let answer = Answer::new(None, Progress::default());
        let cached = relayed.siblings.map(|prefix| {
            let mut all = self.siblings.lock();
            all.retain(|_, cached| cached.strong_count() > 0);
            let cached = all.get(&prefix).and_then(Weak::upgrade).unwrap_or_default();
            all.insert(prefix, Arc::downgrade(&cached));
            cached
        });
        let (network, weak) = (self.clone(), Arc::downgrade(&answer));
        let fetching = self.client.tasks.spawn(async move {
            let lead = match cached.clone() {
                Some(cached) => tokio::time::timeout(SIBLING_TIMEOUT, cached.lock_owned()).await.ok(),
                None => None,
            };
            let fetched = network.fetch(relayed, lead.filter(|is_warm| !**is_warm), &weak).await;
            let ending =
                fetched.map_or_else(|error| Ending::Failed { cause: format!("{error:#}") }, |()| Ending::Complete);
            weak.upgrade().inspect(|answer| answer.update(|progress| progress.ending = Some(ending)));
        });
        *answer.fetching.lock() = Some(fetching.abort_handle());
        answer
    }

    async fn fetch(
        &self,
        relayed: Relayed,
        mut lead: Option<OwnedMutexGuard<bool>>,
        answer: &Weak<Answer>,
    ) -> Result<()> {
        let Relayed { request, body, headers: ordered, destination, keys, withholds_login, .. } = relayed;
        let mut headers = HeaderMap::new();
        for (name, value) in &request.head.headers {
            if !is_hop_by_hop(name) && name != "host" && (name != "content-length" || body.is_empty()) {
                headers.append(HeaderName::try_from(name)?, HeaderValue::from_bytes(value)?);
            }
        }
        for (name, value) in ordered {
            headers.insert(HeaderName::try_from(name)?, HeaderValue::try_from(value)?);
        }
        if withholds_login {
            headers.remove(AUTHORIZATION);
        }
        // The answer is read as well as relayed.
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        let (server, method, is_step) =
            (destination.to_string(), request.head.method.parse()?, request.endpoint.is_some());
        let mut response = self.client.send(Outgoing { destination, method, headers, body, is_step }, &keys).await?;

        let update = |change: &dyn Fn(&mut Progress)| answer.upgrade().iter().for_each(|answer| answer.update(change));
        let is_relayed = |name: &str| !is_hop_by_hop(name) && name != Response::REFUSAL_HEADER;
        let headers = response.headers().filter(|(name, _)| is_relayed(name));
        let head = ResponseHead { status: response.head.status().as_u16(), headers: headers.collect() };
        update(&|progress| progress.head = Some(head.clone()));
        // In llama.cpp a prefix belongs to one slot, and a sibling that finds the slot busy starts from nothing in another.
        let shares_its_cache = response.head.headers().get(SERVER).is_none_or(|name| name != "llama.cpp");
        let ended = loop {
            match response.advance().await {
                Ok(true) => {}
                ended => break ended.map(drop),
            }
            if let Some(mut is_warm) = lead.take_if(|_| shares_its_cache) {
                *is_warm = response.head.status().is_success();
            }
            // An agent that has the last byte moves on, so that byte comes together with the ending.
            if head.length() == Some(response.received) {
                break Ok(());
            }
            let arrived = response.take();
            update(&|progress| progress.body.extend(&arrived));
        };
        let rest = response.finish();
        update(&|progress| {
            progress.body.extend(&rest);
            progress.ending = ended.is_ok().then_some(Ending::Complete);
        });
        ended.with_context(|| format!("the answer from {server} broke off"))
    }
}
