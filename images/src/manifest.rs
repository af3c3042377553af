//! Finds an image's settings and layers, by way of its index and manifest.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use coppice_trace::Architecture;

use crate::digest::{Checked, Digest, sha256};

pub const MAX_DOCUMENT_BYTES: u64 = 16 << 20;
const MAX_INDEXES: usize = 8;
const MAX_LAYERS: usize = 1024;
const NAME_ANNOTATIONS: [&str; 2] = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];
/// What `docker save` writes. A newer Docker writes an index too.
pub const SAVED: &str = "manifest.json";
pub const INDEX: &str = "index.json";

/// Where an image's parts are.
pub trait Blobs {
    /// None if there is no such file.
    fn file(&self, path: &Path) -> Result<Option<Box<dyn Read + '_>>>;

    fn blob(&self, digest: &Digest) -> Result<Box<dyn Read + '_>> {
        let path = Path::new("blobs").join(digest.to_string().replace(':', "/"));
        self.file(&path)?.with_context(|| format!("{digest} is missing"))
    }

    fn manifest(&self, digest: &Digest) -> Result<Box<dyn Read + '_>> {
        self.blob(digest)
    }
}

impl Blobs for PathBuf {
    fn file(&self, path: &Path) -> Result<Option<Box<dyn Read + '_>>> {
        ensure!(
            path.components().all(|part| matches!(part, Component::Normal(_))),
            "it names {path:?}, outside itself"
        );
        let path = self.join(path);
        let file = path.is_file().then(|| File::open(&path)).transpose().with_context(|| path.display().to_string())?;
        Ok(file.map(|file| Box::new(file) as _))
    }
}

pub struct Plan {
    pub digest: String,
    pub settings: Settings,
    pub layers: Vec<Layer>,
}

pub struct Layer {
    pub place: Place,
    pub size: Option<u64>,
    /// Of its bytes once they are decompressed.
    pub diff_id: Digest,
}

pub enum Place {
    Blob(Digest),
    File(PathBuf),
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Settings {
    pub env: Option<Vec<String>>,
    pub working_dir: Option<String>,
    pub user: Option<String>,
    #[serde(flatten)]
    pub rest: serde_json::Map<String, serde_json::Value>,
}

#[derive(Deserialize)]
struct Platform {
    os: String,
    architecture: String,
}

impl Platform {
    fn name(&self) -> String {
        format!("{}/{}", self.os, self.architecture)
    }
}

#[derive(Deserialize)]
struct Config {
    os: String,
    architecture: String,
    config: Option<Settings>,
    rootfs: RootFs,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Option<Vec<Digest>>,
}

#[derive(Deserialize)]
struct Descriptor {
    digest: Digest,
    size: u64,
    platform: Option<Platform>,
    annotations: Option<HashMap<String, String>>,
}

/// An index has the first, and a manifest the others.
#[derive(Deserialize)]
struct Document {
    manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: PathBuf,
    repo_tags: Option<Vec<String>>,
    layers: Vec<PathBuf>,
}

/// Also gives the digest that it has.
fn read<T: DeserializeOwned>(what: &str, source: impl Read, expected: Option<&Digest>) -> Result<(T, String)> {
    let (mut source, mut bytes) = (Checked::new(source.take(MAX_DOCUMENT_BYTES + 1), expected), Vec::new());
    source.read_to_end(&mut bytes).with_context(|| format!("reading its {what}"))?;
    ensure!(bytes.len() as u64 <= MAX_DOCUMENT_BYTES, "its {what} is larger than {} MiB", MAX_DOCUMENT_BYTES >> 20);
    source.verify().with_context(|| format!("its {what} is damaged"))?;
    Ok((serde_json::from_slice(&bytes).with_context(|| format!("its {what} is malformed"))?, sha256(&bytes)))
}

/// The one that has this tag, or else the only one.
fn choose<T>(mut all: Vec<T>, tag: Option<&str>, names: impl Fn(&T) -> Vec<String>) -> Result<T> {
    let listed = all.iter().flat_map(&names).collect::<Vec<_>>().join(", ");
    if let Some(tag) = tag {
        let is_it = |name: &String| {
            let is_named = |name: &str| name == tag || name.ends_with(&format!("/{tag}"));
            is_named(name) || name.strip_suffix(":latest").is_some_and(is_named) || name.ends_with(&format!(":{tag}"))
        };
        all.retain(|each| names(each).iter().any(is_it));
        ensure!(!all.is_empty(), "it has no image {tag}, but these: {listed}");
    }
    ensure!(all.len() <= 1, "it holds several images; name one as PATH:TAG: {listed}");
    all.pop().context("it holds no image")
}

fn for_this_machine(mut all: Vec<Descriptor>, tag: Option<&str>) -> Result<Descriptor> {
    let mut others: Vec<_> = all.iter().filter_map(|each| Some(each.platform.as_ref()?.name())).collect();
    others.retain(|name| name != "unknown/unknown");
    others.dedup();
    let ours = Architecture::HOST.platform();
    all.retain(|each| each.platform.as_ref().is_none_or(|platform| platform.name() == ours));
    ensure!(!all.is_empty() || others.is_empty(), "it is for {}, and this machine is {ours}", others.join(", "));
    let names = |each: &Descriptor| -> Vec<String> {
        NAME_ANNOTATIONS.iter().filter_map(|key| each.annotations.as_ref()?.get(*key).cloned()).collect()
    };
    // One image may have several names, or several builds of which the first is for every processor.
    let is_one = |each: &Descriptor| names(each).is_empty() || each.digest.to_string() == all[0].digest.to_string();
    if tag.is_none() && all.iter().all(is_one) {
        all.truncate(1);
    }
    choose(all, tag, names)
}

pub fn plan(blobs: &dyn Blobs, mut tag: Option<&str>) -> Result<Plan> {
    if let Some(list) = blobs.file(SAVED.as_ref())? {
        let saved = choose(read(SAVED, list, None)?.0, tag, |each: &Saved| each.repo_tags.clone().unwrap_or_default())?;
        let named = saved.config.file_stem().and_then(|stem| stem.to_str()?.rsplit(':').next());
        let expected = named.and_then(|hex| Digest::try_from(format!("sha256:{hex}")).ok());
        let file = blobs.file(&saved.config)?.with_context(|| format!("{} is missing", saved.config.display()))?;
        let places = saved.layers.into_iter().map(|path| (Place::File(path), None));
        return with_config(read("configuration", file, expected.as_ref())?, places.collect());
    }

    let mut document: Document = read(INDEX, blobs.file(INDEX.as_ref())?.context("it has no index")?, None)?.0;
    for _ in 0..MAX_INDEXES {
        let Some(manifests) = document.manifests else { break };
        let next = for_this_machine(manifests, tag.take())?.digest;
        document = read("manifest", blobs.manifest(&next)?, Some(&next))?.0;
    }
    let Document { config: Some(config), layers, .. } = document else { bail!("its manifest names no configuration") };
    let places = layers.into_iter().flatten().map(|layer| (Place::Blob(layer.digest), Some(layer.size)));
    with_config(read("configuration", blobs.blob(&config.digest)?, Some(&config.digest))?, places.collect())
}

fn with_config((config, digest): (Config, String), places: Vec<(Place, Option<u64>)>) -> Result<Plan> {
    let Config { os, architecture, config, rootfs } = config;
    let (platform, diff_ids) = (Platform { os, architecture }.name(), rootfs.diff_ids.unwrap_or_default());
    let ours = Architecture::HOST.platform();
    ensure!(platform == ours, "it is for {platform}, and this machine is {ours}");
    ensure!(places.len() == diff_ids.len(), "it has {} layers, and digests for {}", places.len(), diff_ids.len());
    ensure!(places.len() <= MAX_LAYERS, "it has more than {MAX_LAYERS} layers");
    let layers = places.into_iter().zip(diff_ids).map(|((place, size), diff_id)| Layer { place, size, diff_id });
    Ok(Plan { digest, settings: config.unwrap_or_default(), layers: layers.collect() })
}
