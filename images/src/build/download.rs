//! A URL in `ADD`. It is fetched under the rules of a branch's hosts, at every redirect.

use std::collections::{BTreeMap, HashMap};
use std::io::{Seek, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use coppice_policy::HostRule;
use coppice_trace::{Content, Id, Kind, Meta, Node, directory};
use reqwest::header::{ETAG, IF_MODIFIED_SINCE, IF_NONE_MATCH, LAST_MODIFIED, LOCATION};
use reqwest::redirect::Policy;
use reqwest::{Client, Response, StatusCode};
use url::Url;

use super::Builder;
use super::origin::Entries;
use crate::digest::{Checked, Digest};
use crate::registry::client_settings;

const MAX_REDIRECTS: usize = 20;
const MAX_BYTES: u64 = 64 << 30;
/// The cache keeps a folder with the download, and with the headers that ask whether it has changed.
const FILE: &str = "/file";
const CONDITIONS: &str = "/conditions";

/// It connects only to the addresses that were checked here, or to the daemon's own proxy.
fn client_for(url: &Url, hosts: &[HostRule]) -> Result<Client> {
    ensure!(["http", "https"].contains(&url.scheme()) && !url.path().ends_with(".git"), "only a file's http URL works");
    let (host, port) = url.host_str().zip(url.port_or_known_default()).context("it has no host")?;
    let target = HostRule::only(host, port)?;
    ensure!(hosts.iter().any(|rule| rule.admits(&target)), "a build reaches {target} only with --allow-host {target}");
    // A name that only the proxy can resolve has none.
    let all = url.socket_addrs(|| None).unwrap_or_default();
    let allowed: Vec<SocketAddr> = all.iter().copied().filter(|it| HostRule::may_lead_to(hosts, *it)).collect();
    if let ([first, ..], []) = (&all[..], &allowed[..]) {
        bail!("{target} leads to {first}, a local address that is not allowed");
    }
    let settings = client_settings().redirect(Policy::none()).resolve_to_addrs(host, &allowed);
    Ok(if allowed.iter().any(|it| it.ip().is_loopback()) { settings.no_proxy() } else { settings }.build()?)
}

async fn get(mut url: Url, conditions: &HashMap<String, String>, hosts: &[HostRule]) -> Result<Response> {
    for _ in 0..=MAX_REDIRECTS {
        let request = client_for(&url, hosts)?.get(url.clone()).headers(conditions.try_into()?);
        let response = request.send().await.map_err(reqwest::Error::without_url)?;
        match (response.status(), response.headers().get(LOCATION)) {
            (StatusCode::OK | StatusCode::NOT_MODIFIED, _) => return Ok(response),
            (status, Some(next)) if status.is_redirection() => url = url.join(next.to_str()?)?,
            (status, _) => bail!("the server answered {status}"),
        }
    }
    bail!("it redirects more than {MAX_REDIRECTS} times")
}

impl Builder<'_> {
    /// A file that is known is fetched again only if the server has a newer one. With a `checksum`, the server isn't asked.
    pub(super) fn download(&mut self, url: &Url, checksum: Option<&Digest>, line: usize) -> Result<Entries> {
        let key = Id::of(&serde_json::to_vec(&("download", url.as_str(), checksum.map(Digest::to_string)))?);
        let (store, known) = (self.store, self.recall_cache(key));
        let find = |name: &str| known.map(|it| directory::find(store, it, Path::new(name))).transpose();
        let (old, conditions) = (find(FILE)?.flatten(), find(CONDITIONS)?.flatten().and_then(|node| node.content()));
        let alone = |node| vec![(PathBuf::new(), node)];
        if let Some(old) = old.clone().filter(|_| checksum.is_some()) {
            return Ok(alone(old));
        }
        let conditions = conditions.map(|it| anyhow::Ok(serde_json::from_slice(&it.read(store)?)?)).transpose()?;

        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let mut response = runtime.block_on(get(url.clone(), &conditions.unwrap_or_default(), self.build.hosts))?;
        if response.status() == StatusCode::NOT_MODIFIED {
            return old.map(alone).context("the server answered 304 Not Modified");
        }
        let mut writer = store.writer();
        let mut file = tempfile::tempfile_in(writer.scratch())?;
        while let Some(chunk) = runtime.block_on(response.chunk()).map_err(reqwest::Error::without_url)? {
            self.host.begin(line)?;
            file.write_all(&chunk)?;
            ensure!(file.stream_position()? <= MAX_BYTES, "it is larger than {} GiB", MAX_BYTES >> 30);
        }
        let size = file.stream_position()?;
        file.rewind()?;
        Checked::new(&file, checksum).verify()?;
        file.rewind()?;

        let header = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
        let conditions = [(IF_NONE_MATCH, header(ETAG)), (IF_MODIFIED_SINCE, header(LAST_MODIFIED))];
        let conditions = BTreeMap::from_iter(conditions.iter().filter_map(|(name, it)| Some((name.as_str(), (*it)?))));
        let modified = header(LAST_MODIFIED).and_then(|text| jiff::fmt::rfc2822::parse(text).ok());
        let meta =
            Meta { mode: 0o600, mtime: (modified.map_or(0, |it| it.timestamp().as_second()), 0), ..Meta::default() };
        let node_of = |content| Node { meta: meta.clone(), kind: Kind::File { content, link: None } };
        let node = node_of(Content::store_stream(&mut writer, &file, size)?);
        let noted = node_of(Content::store(&mut writer, &serde_json::to_vec(&conditions)?)?);
        let mut kept = directory::empty();
        for (name, node) in [(FILE, node.clone()), (CONDITIONS, noted)] {
            kept = directory::graft(&mut writer, kept, name.as_ref(), node, &|_| Meta::default())?;
        }
        writer.commit_lazily(|_| Ok(()))?;
        self.keep(key, kept);
        Ok(alone(node))
    }
}
