//! An image's parts in a registry.

use std::collections::HashMap;
use std::fmt;
use std::io::{self, Cursor, Read};
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::Fuse;
use oci_client::client::{ClientConfig, ClientProtocol, SizedStream};
use oci_client::errors::OciDistributionError;
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference, manifest};
use serde::Deserialize;
use tokio::runtime::Runtime;

use crate::digest::Digest;
use crate::manifest::{Blobs, INDEX};

const CONNECT_TIME: Duration = Duration::from_secs(15);
const READ_TIMEOUT: Duration = Duration::from_secs(60);
const MANIFEST_TYPES: [&str; 4] = [
    manifest::OCI_IMAGE_INDEX_MEDIA_TYPE,
    manifest::OCI_IMAGE_MEDIA_TYPE,
    manifest::IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    manifest::IMAGE_MANIFEST_MEDIA_TYPE,
];

pub struct Address {
    reference: Reference,
    is_plain: bool,
}

impl Address {
    pub fn parse(text: &str) -> Result<Self> {
        let reference = ["docker://", "https://", "http://"].iter().find_map(|scheme| text.strip_prefix(scheme));
        let reference: Reference = reference.unwrap_or(text).parse()?;
        let is_plain = text.starts_with("http://") || is_on_loopback(&reference) && !text.starts_with("https://");
        Ok(Self { reference, is_plain })
    }
}

fn is_on_loopback(reference: &Reference) -> bool {
    let registry = reference.registry();
    let host = registry.rsplit_once(':').map_or(registry, |(host, _)| host).trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let scheme = match (self.is_plain, is_on_loopback(&self.reference)) {
            (true, false) => "http://",
            (false, true) => "https://",
            _ => "",
        };
        write!(f, "{scheme}{}", self.reference.whole())
    }
}

pub struct Registry {
    client: Client,
    reference: Reference,
    login: RegistryAuth,
    threads: Runtime,
}

/// What `docker login` wrote, unless it left that to a credential helper.
fn login(file: Option<&Path>, reference: &Reference) -> Result<RegistryAuth> {
    #[derive(Deserialize)]
    struct Logins {
        #[serde(default)]
        auths: HashMap<String, Login>,
    }
    #[derive(Deserialize)]
    struct Login {
        auth: Option<String>,
    }
    let Some((file, Ok(text))) = file.map(|file| (file, std::fs::read_to_string(file))) else {
        return Ok(RegistryAuth::Anonymous);
    };
    let read = || {
        let Logins { auths } = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
        let is_it = |server: &str| {
            let host = server.rsplit("://").next().and_then(|rest| rest.split('/').next());
            [reference.registry(), reference.resolve_registry()].map(Some).contains(&host)
        };
        let found = auths.into_iter().filter(|(server, _)| is_it(server)).find_map(|(_, login)| login.auth);
        let pair = String::from_utf8(BASE64_STANDARD.decode(found.unwrap_or_default())?)?;
        anyhow::Ok(
            pair.split_once(':').map(|(user, password)| RegistryAuth::Basic(user.to_owned(), password.to_owned())),
        )
    };
    Ok(read().with_context(|| format!("{} is malformed", file.display()))?.unwrap_or(RegistryAuth::Anonymous))
}

impl Registry {
    pub fn connect(address: &Address, logins: Option<&Path>) -> Result<Self> {
        let reference = address.reference.clone();
        let plain = address.is_plain.then(|| reference.registry().to_owned());
        let config = ClientConfig {
            protocol: ClientProtocol::HttpsExcept(plain.into_iter().collect()),
            connect_timeout: Some(CONNECT_TIME),
            read_timeout: Some(READ_TIMEOUT),
            ..ClientConfig::default()
        };
        let threads = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(Self { client: config.try_into()?, login: login(logins, &reference)?, reference, threads })
    }

    fn explain(&self, error: OciDistributionError) -> anyhow::Error {
        let registry = self.reference.registry();
        match error {
            OciDistributionError::UnauthorizedError { .. } | OciDistributionError::AuthenticationFailure(_) => {
                let how = if self.login == RegistryAuth::Anonymous { "without a login" } else { "with your login" };
                anyhow!("{registry} has no such image, or refuses it {how}")
            }
            OciDistributionError::RequestError(error) => {
                anyhow!(error.without_url()).context(format!("no answer from {registry}"))
            }
            error => anyhow!("{error}"),
        }
    }

    fn document(&self, reference: &Reference) -> Result<Box<dyn Read + '_>> {
        let fetched = self.threads.block_on(self.client.pull_manifest_raw(reference, &self.login, &MANIFEST_TYPES));
        Ok(Box::new(Cursor::new(fetched.map_err(|error| self.explain(error))?.0)))
    }
}

impl Blobs for Registry {
    fn file(&self, path: &Path) -> Result<Option<Box<dyn Read + '_>>> {
        (path == Path::new(INDEX)).then(|| self.document(&self.reference)).transpose()
    }

    fn manifest(&self, digest: &Digest) -> Result<Box<dyn Read + '_>> {
        self.document(&self.reference.clone_with_digest(digest.to_string()))
    }

    fn blob(&self, digest: &Digest) -> Result<Box<dyn Read + '_>> {
        let stream = self.threads.block_on(self.client.pull_blob_stream(&self.reference, &*digest.to_string()));
        let stream = stream.map_err(|error| self.explain(error))?.fuse();
        Ok(Box::new(Download { threads: &self.threads, stream, unread: Cursor::default() }))
    }
}

struct Download<'a> {
    threads: &'a Runtime,
    /// Asked again after its end, the stream itself reports a wrong digest.
    stream: Fuse<SizedStream>,
    unread: Cursor<Bytes>,
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.unread.position() == self.unread.get_ref().len() as u64
            && let Some(chunk) = self.threads.block_on(self.stream.next())
        {
            let chunk = chunk.map_err(|error| io::Error::other(format!("its download failed: {:#}", anyhow!(error))));
            self.unread = Cursor::new(chunk?);
        }
        self.unread.read(buffer)
    }
}
