//! Reaches a folder or a bucket.

use std::collections::BTreeMap;
use std::os::unix::fs::DirBuilderExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ClientOptions, ObjectStore, RetryConfig};

const RETRIES: usize = 5;
const RETRY_TIME: Duration = Duration::from_secs(30);
/// For one pack, which slow lines need.
const REQUEST_TIME: Duration = Duration::from_secs(300);
const SILENCE: Duration = Duration::from_secs(30);
/// The settings with which the library has keys, or gets them for a pod's or a container's role.
const SOURCES_OF_KEYS: [&[Key]; 4] = [
    &[Key::AccessKeyId],
    &[Key::WebIdentityTokenFile, Key::RoleArn],
    &[Key::ContainerCredentialsRelativeUri],
    &[Key::ContainerCredentialsFullUri, Key::ContainerAuthorizationTokenFile],
];

pub fn open(url: &str, settings: &BTreeMap<String, String>) -> Result<Arc<dyn ObjectStore>> {
    if url.starts_with('/') {
        let folder = Path::from_absolute_path(url).context("it is no plain path")?;
        return Ok(Arc::new(PrefixStore::new(LocalFileSystem::new().with_fsync(true), folder)));
    }
    let Some(rest) = url.strip_prefix("s3://") else { bail!("a remote store is a folder, or s3://BUCKET/PREFIX") };
    let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
    anyhow::ensure!(!bucket.is_empty() && bucket.chars().all(is_plain), "{bucket:?} is no bucket's name");

    let options = ClientOptions::new().with_timeout(REQUEST_TIME).with_read_timeout(SILENCE).with_allow_http(true);
    let retries = RetryConfig { max_retries: RETRIES, retry_timeout: RETRY_TIME, ..RetryConfig::default() };
    let mut builder = AmazonS3Builder::new().with_client_options(options).with_retry(retries);
    for (name, value) in settings.iter().filter(|(_, value)| !value.trim().is_empty()) {
        if let Ok(key) = name.to_ascii_lowercase().parse() {
            builder = builder.with_config(key, value.trim());
        }
    }
    let endpoint = builder.get_config_value(&Key::S3Endpoint).or(builder.get_config_value(&Key::Endpoint));
    if let Some(endpoint) = &endpoint {
        let is_url = url::Url::parse(endpoint).is_ok_and(|url| ["http", "https"].contains(&url.scheme()));
        anyhow::ensure!(is_url, "the endpoint {endpoint:?} doesn't start with http:// or https://");
    }
    check_sendable(&builder)?;
    // Otherwise the library would ask Amazon's metadata address for keys to another's server.
    let has_all = |keys: &[Key]| keys.iter().all(|key| builder.get_config_value(key).is_some());
    if endpoint.is_some() && !SOURCES_OF_KEYS.into_iter().any(has_all) {
        builder = builder.with_skip_signature(true);
    }
    let store = builder.with_bucket_name(bucket).build().map_err(explain)?;
    Ok(Arc::new(PrefixStore::new(store, Path::parse(prefix.trim_matches('/')).context("its prefix is no plain path")?)))
}

/// The library panics at what can't be part of a request.
fn check_sendable(builder: &AmazonS3Builder) -> Result<()> {
    let is_plain = |text: &str| text.bytes().all(|byte| byte.is_ascii_graphic());
    for key in [Key::AccessKeyId, Key::Token, Key::Region, Key::ContainerCredentialsRelativeUri] {
        let name = key.as_ref().to_ascii_uppercase();
        anyhow::ensure!(
            builder.get_config_value(&key).is_none_or(|value| is_plain(&value)),
            "{name} has a space or a strange character"
        );
    }
    for key in [Key::ContainerCredentialsFullUri, Key::StsEndpoint] {
        let is_url = |value: String| is_plain(&value) && url::Url::parse(&value).is_ok_and(|url| url.has_host());
        anyhow::ensure!(
            builder.get_config_value(&key).is_none_or(is_url),
            "{} is no URL",
            key.as_ref().to_ascii_uppercase()
        );
    }
    if let Some(file) = builder.get_config_value(&Key::ContainerAuthorizationTokenFile) {
        let token = std::fs::read_to_string(&file).with_context(|| format!("cannot read the token {file}"))?;
        anyhow::ensure!(is_plain(&token.replace(' ', "")), "the token {file} has a line break or a strange character");
    }
    Ok(())
}

/// A new folder is its owner's alone, as a store is.
pub fn make(url: &str) -> Result<()> {
    let mut builder = std::fs::DirBuilder::new();
    if url.starts_with('/') {
        builder.recursive(true).mode(0o700).create(url)?;
    }
    Ok(())
}

/// The library's message has all its causes but the last.
pub fn explain(error: object_store::Error) -> anyhow::Error {
    let (message, error) = (error.to_string(), anyhow!(error));
    let cause = error.root_cause().to_string();
    anyhow!(if message.contains(&cause) { message } else { format!("{message}: {cause}") })
}
