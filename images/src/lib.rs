//! Container images as file trees: from an OCI layout, an archive, a root folder, a registry or a Dockerfile.
//!
//! Layers are applied to a tree in the store and never to a disk, so no entry can write outside its image.
//!
//! This crate is internal to coppice, and has no stable interface. Use `coppice-runtime`.

#![forbid(unsafe_code)]

mod accounts;
mod archive;
mod build;
mod compose;
mod digest;
mod export;
mod fittings;
mod folder;
mod layer;
mod manifest;
mod registry;
mod source;
mod sparse;
mod tree;

use std::collections::BTreeMap;
use std::path::Path;

pub use accounts::Account;
use anyhow::{Context, Result};
pub use build::{Build, BuildHost, Built, Ran, Run};
pub use compose::{Compose, ComposeHost, Composed, Recipe, view};
use coppice_trace::codec::{Encoding, Format};
use coppice_trace::{Id, Writer, directory};
pub use export::Export;
use manifest::{Blobs, Plan, Settings};
use serde::{Deserialize, Serialize};
use source::Kind;
pub use source::Source;
use tree::Tree;

/// Docker's `PATH`, for an image that names none.
pub const USUAL_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// The fields of an image's configuration that [`Unpacked::config`] keeps.
const KEPT_FIELDS: [&str; 9] =
    ["Cmd", "Entrypoint", "ExposedPorts", "Healthcheck", "Labels", "OnBuild", "Shell", "StopSignal", "Volumes"];

/// An image in the store.
#[derive(Clone, Serialize, Deserialize)]
pub struct Unpacked {
    /// The digest of its configuration, which Docker calls its id. One that has none goes by its files.
    pub digest: String,
    pub files: Id,
    /// The size of the files in all its layers.
    pub bytes: u64,
    /// Each is `NAME=VALUE`.
    pub env: Vec<String>,
    pub workdir: String,
    pub user: String,
    /// Lowest first. For an image that was built here, they are the build's cache.
    pub layers: Vec<Level>,
    /// The rest of its configuration, as Docker writes it.
    #[serde(default)]
    pub config: serde_json::Map<String, serde_json::Value>,
}

impl Unpacked {
    fn of(files: Id) -> Self {
        let (env, workdir, user, layers, config) = Default::default();
        Self { digest: format!("files:{files}"), files, bytes: 0, env, workdir, user, layers, config }
    }

    /// For an image that is made here, and has no configuration in Docker's form.
    pub fn with_own_digest(self) -> Self {
        let all = serde_json::json!([self.files, self.env, self.workdir, self.user, self.config]);
        Self { digest: format!("made:{}", Id::of(all.to_string().as_bytes())), ..self }
    }

    /// An image of a step's files, with no settings but its working directory.
    pub fn of_step(store: &coppice_trace::Store, writer: &mut Writer, files: Id, workdir: String) -> Result<Self> {
        finish(
            (files, build::bytes_in(store, files)?),
            Settings { working_dir: Some(workdir), ..Settings::default() },
            writer,
        )
    }
}

impl Format for Unpacked {
    const NAME: &'static str = "image";
    const VERSION: u32 = 1;
    const ENCODING: Encoding = Encoding::Json;
}

/// An image up to one of its layers, which other images may start with too.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Level {
    /// A hash of the layers' digests, or an instruction's key.
    chain: Id,
    pub files: Id,
    bytes: u64,
}

pub struct UnpackContext<'a> {
    /// Images in the store, whose layers aren't read again.
    pub known: &'a [Unpacked],
    /// A folder for a temporary file, as large as the archive once that is decompressed.
    pub scratch: &'a Path,
    /// The user's environment, which leads to Docker's logins.
    pub env: &'a BTreeMap<String, String>,
    /// Is given the bytes read so far, and how many there are. An error stops the work.
    pub progress: &'a mut dyn FnMut(u64, Option<u64>) -> std::io::Result<()>,
    pub warn: &'a dyn Fn(String),
    /// A file's owner on the host, whom an ordinary user's daemon sees only as nobody.
    pub owner_of: &'a dyn Fn(std::os::fd::BorrowedFd) -> Result<coppice_trace::Owner>,
}

impl Source {
    /// Every digest is checked. After a failure, drop the writer.
    pub fn unpack(&self, writer: &mut Writer, mut context: UnpackContext) -> Result<Unpacked> {
        let (blobs, tag): (Box<dyn Blobs>, _) = match &self.kind {
            Kind::Root(path) => return bare(folder::read(writer, path, &mut context)?, writer),
            Kind::Layout(path, tag) => (Box::new(path.clone()), tag.as_deref()),
            Kind::Archive(path, tag) => match archive::Archive::open(path, &mut context)? {
                archive if archive.is_an_image() => (Box::new(archive), tag.as_deref()),
                _ if tag.is_some() => anyhow::bail!("it is a root, which has no tags"),
                archive => return bare(archive.as_root(writer, &mut context)?, writer),
            },
            Kind::Registry(address) => (Box::new(registry::Registry::connect(address, context.env)?), None),
            Kind::Dockerfile(..) => anyhow::bail!("it has to be built"),
        };
        let Plan { digest, settings, layers } = manifest::plan(&*blobs, tag)?;

        let (mut levels, total) = (Vec::<Level>::new(), layers.iter().map(|layer| layer.size).sum());
        let mut done = 0;
        for (number, layer) in (1..).zip(&layers) {
            let below =
                levels.last().copied().unwrap_or(Level { chain: Id::of(&[]), files: directory::empty(), bytes: 0 });
            let chain = Id::of(format!("{} {}", below.chain, layer.diff_id).as_bytes());
            let level = match context.known.iter().flat_map(|image| &image.layers).find(|level| level.chain == chain) {
                Some(known) => *known,
                None => {
                    let progress = &mut |read| (context.progress)(done + read, total);
                    let applied = layer::fetch(&*blobs, layer, writer, below.files, progress);
                    let (files, bytes) = applied.with_context(|| format!("layer {number} of {}", layers.len()))?;
                    Level { chain, files, bytes: below.bytes + bytes }
                }
            };
            levels.push(level);
            done += layer.size.unwrap_or(0);
        }
        let top = levels.last().context("it has no layers")?;
        Ok(Unpacked { digest, layers: levels.clone(), ..finish((top.files, top.bytes), settings, writer)? })
    }
}

/// An image that is only files.
fn bare(read: (Id, u64), writer: &mut Writer) -> Result<Unpacked> {
    let has = |name: &str| directory::lookup(writer, read.0, name.as_ref()).is_ok_and(|node| node.is_some());
    anyhow::ensure!(has("bin") || has("usr"), "{}", source::NO_IMAGE);
    finish(read, Settings::default(), writer)
}

fn finish((files, bytes): (Id, u64), settings: Settings, writer: &mut Writer) -> Result<Unpacked> {
    fittings::check_architecture(writer, files)?;
    let (mut tree, workdir) = (Tree::of(files), settings.working_dir.unwrap_or_default());
    fittings::add(&mut tree, writer, &fittings::folders_of(&workdir, &settings.rest))?;
    let (files, env, user) = (tree.save(writer)?, settings.env.unwrap_or_default(), settings.user.unwrap_or_default());
    let config = settings.rest.into_iter().filter(|(field, value)| KEPT_FIELDS.contains(&&**field) && !value.is_null());
    Ok(Unpacked { bytes, env, workdir, user, config: config.collect(), ..Unpacked::of(files) })
}
