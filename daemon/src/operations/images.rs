//! Unpacks images once, and keeps them for all their branches.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, bail};
use coppice_images::{Account, Source, UnpackContext, Unpacked};
use coppice_machine::{Caller, progress};
use coppice_policy::Policy;
use coppice_runtime::api::{AddImage, BuildImage, CommitImage, ListImages, RemoveImage, StoredImage};
use coppice_runtime::{Error, api};
use coppice_trace::{KnownImage, Objects, OsText};

use super::build::{self, Options, unfinished};
use crate::daemon::Daemon;

/// How an image is asked for.
pub(super) struct Wanted<'a> {
    pub home: Option<&'a OsText>,
    /// Even if the store has it.
    pub afresh: bool,
    pub build: Options<'a>,
}

/// Those of the images that can be read.
pub(super) fn readable(daemon: &Daemon, images: &[KnownImage]) -> Vec<Unpacked> {
    images.iter().filter_map(|known| daemon.store.load(known.id).ok()).collect()
}

fn name_for(text: &str) -> Result<String, Error> {
    let named = Source::named(text).map(|source| source.name);
    named.map_err(|_| {
        Error::invalid(format!("{text:?} can't name an image")).hint("write NAME or NAME:TAG, in lower case")
    })
}

pub(super) fn source_of(image: &api::Image) -> Result<Source, Error> {
    Source::parse(&image.source, image.from.path())
        .map_err(|error| Error::invalid(format!("cannot use the image {:?}: {error:#}", image.source)))
}

fn describe(source: String, image: Unpacked) -> StoredImage {
    let Unpacked { digest, bytes, env, workdir, user, mut config, .. } = image;
    let own = [("Env", env.into()), ("WorkingDir", workdir.into()), ("User", user.into())];
    config.extend(own.map(|(field, value)| (field.to_owned(), value)));
    StoredImage { source, digest, bytes, config }
}

pub fn add_image(daemon: &Daemon, AddImage { image, home }: AddImage, caller: &dyn Caller) -> Result<StoredImage> {
    let wanted = Wanted { home: home.as_ref(), afresh: true, build: Options::default() };
    unpack(daemon, &image, &wanted, caller).map(|(source, image)| describe(source, image))
}

pub fn build_image(daemon: &Daemon, request: BuildImage, caller: &dyn Caller) -> Result<StoredImage> {
    let BuildImage { image, name, arguments, hosts, no_cache, home } = request;
    let source = source_of(&image)?;
    if source.dockerfile().is_none() {
        bail!(Error::invalid(format!("{} is no folder with a Dockerfile", image.source)));
    }
    let name = name.as_deref().map(name_for).transpose()?;
    let build = Options { hosts: &hosts, arguments, name: name.clone(), ignores_cache: no_cache, ..Options::default() };
    let image = unpacked(daemon, &source, &Wanted { home: home.as_ref(), afresh: false, build }, caller)?;
    Ok(describe(name.unwrap_or(source.name), image))
}

pub fn commit_image(
    daemon: &Daemon,
    CommitImage { rev, name }: CommitImage,
    caller: &dyn Caller,
) -> Result<StoredImage> {
    let (name, commit) = (name_for(&name)?, daemon.branches.source_to_take(&rev, caller)?.commit);
    let policy: Policy = daemon.store.load(commit.policy)?;
    let Some(root) = &policy.image else {
        bail!(
            Error::conflict(format!("{rev} is on the host's files, of which its steps hold only the changes"))
                .hint("start the branch with --image")
        );
    };
    if !root.services.is_empty() {
        bail!(Error::conflict(format!("{rev} has services, and an image is of one")));
    }
    if let Some(path) = policy.hidden.first() {
        bail!(Error::conflict(format!("{path} is hidden from {rev}, and an image can hide nothing")));
    }
    let mut writer = daemon.store.writer();
    let mut image = Unpacked::of_step(&daemon.store, &mut writer, commit.files, root.workdir.to_string())?;
    // The branch's own variables may be keys, so only its image's are passed on.
    match readable(daemon, &daemon.store.refs(|refs| refs.images())?)
        .into_iter()
        .find(|base| base.digest == root.digest)
    {
        Some(base) => (image.env, image.config) = (base.env, base.config),
        None => caller.warn(format!("the store no longer has {}, so the image lacks its settings", root.source)),
    }
    let account = Account::find(&*daemon.store, commit.files, &root.uid.to_string())?;
    image.user = if account.gid == root.gid { root.uid.to_string() } else { format!("{}:{}", root.uid, root.gid) };
    let image = image.with_own_digest();
    let kept = KnownImage { name: name.clone(), stamp: Source::stamp_of_names(), id: writer.save(&image)? };
    writer.commit(|refs| refs.set_image(&kept))?;
    let below = || Ok(Some(daemon.engine.stack_of_image(root.files, &|| Ok(None), caller)?.tree()));
    daemon.engine.stack_of_image(image.files, &below, caller).map(|_| describe(name, image))
}

pub fn list_images(daemon: &Daemon, _: ListImages, _: &dyn Caller) -> Result<Vec<StoredImage>> {
    let known = daemon.store.refs(|refs| refs.images())?;
    known.into_iter().map(|known| Ok(describe(known.name, daemon.store.load(known.id)?))).collect()
}

pub fn remove_image(daemon: &Daemon, RemoveImage { image }: RemoveImage, _: &dyn Caller) -> Result<StoredImage> {
    // Its source may be gone.
    let path = image.from.path().join(&image.source);
    let resolve = |known: &Path| Some(known.canonicalize().ok()?.join(path.strip_prefix(known).ok()?));
    let in_full = path.ancestors().find_map(resolve).map(|path| path.components().as_path().display().to_string());
    let names = [
        Some(image.source.clone()),
        name_for(&image.source).ok(),
        in_full,
        source_of(&image).ok().map(|source| source.name),
    ];
    let all = daemon.store.refs(|refs| refs.images())?;
    let mut names = names.into_iter().flatten().flat_map(|name| [name.clone(), unfinished(&name)]);
    let Some(known) = names.find_map(|name| all.iter().find(|known| known.name == name)) else {
        bail!(Error::not_found(format!("there is no image {:?}", image.source)).hint("`coppice images` lists them"));
    };
    daemon
        .store
        .update_refs(|refs| refs.remove_image(&known.name).and_then(|_| refs.remove_image(&unfinished(&known.name))))?;
    let unread =
        StoredImage { source: known.name.clone(), digest: String::new(), bytes: 0, config: Default::default() };
    Ok(daemon.store.load(known.id).map_or(unread, |image| describe(known.name.clone(), image)))
}

/// Takes an image into the store, unless that has it already. Returns its source's name too.
pub(super) fn unpack(
    daemon: &Daemon,
    image: &api::Image,
    wanted: &Wanted,
    caller: &dyn Caller,
) -> Result<(String, Unpacked)> {
    let source = source_of(image)?;
    unpacked(daemon, &source, wanted, caller).map(|image| (source.name, image))
}

pub(super) fn unpacked(daemon: &Daemon, source: &Source, wanted: &Wanted, caller: &dyn Caller) -> Result<Unpacked> {
    if let Some(dockerfile) = source.dockerfile() {
        let name = wanted.build.name.as_ref().unwrap_or(&source.name);
        // So that many branches of one task wait for one build. A base takes no lock, since it may lead back here.
        let lock = daemon.unpacking.lock().entry(source.name.clone()).or_default().clone();
        let _alone = (wanted.build.depth == 0).then(|| lock.lock());
        let built = build::build(daemon, dockerfile, name, wanted, caller);
        return built.with_context(|| format!("cannot build {}", dockerfile.0.join("Dockerfile").display()));
    }
    let Wanted { home, afresh, .. } = *wanted;
    let (name, cannot) = (&source.name, || format!("cannot use the image {}", source.name));
    if source.root_folder().is_some_and(|root| daemon.store.folder().starts_with(root)) {
        bail!(Error::conflict(format!("{}: the store is inside it", cannot())));
    }
    let lock = daemon.unpacking.lock().entry(name.clone()).or_default().clone();
    let (_alone, stamp) = (lock.lock(), source.stamp().with_context(cannot)?);
    let all = daemon.store.refs(|refs| refs.images())?;
    if let Some(known) = all.iter().find(|known| !afresh && (&known.name, known.stamp) == (name, stamp)) {
        return Ok(daemon.store.load(known.id)?);
    }

    let (known, mut writer) = (readable(daemon, &all), daemon.store.writer());
    let mut tell = progress(caller, "unpacking the image, in MiB");
    let mut progress = |done: u64, total: Option<u64>| {
        tell(done >> 20, total.map(|total| total >> 20));
        if caller.hung_up().is_set() { Err(ErrorKind::ConnectionAborted.into()) } else { Ok(()) }
    };
    let mut env = caller.variables();
    env.extend(home.map(|home| ("HOME".to_owned(), home.to_string())));
    let warn = &|warning| caller.warn(warning);
    let context = UnpackContext {
        known: &known,
        scratch: daemon.store.folder(),
        env: &env,
        progress: &mut progress,
        warn,
        owner_of: &|file| daemon.folders.attributes.owner_of(file),
    };
    let image = source.unpack(&mut writer, context).with_context(cannot)?;
    let id = writer.save(&image)?;
    writer.commit(|refs| refs.set_image(&KnownImage { name: name.clone(), stamp, id })).with_context(cannot)?;

    // Images with the same lower layers share those on disk too.
    let others = known.iter().filter(|other| other.files != image.files).flat_map(|other| &other.layers);
    let shared =
        image.layers.iter().rfind(|level| level.files != image.files && others.clone().any(|other| other == *level));
    let below =
        || shared.map(|level| Ok(daemon.engine.stack_of_image(level.files, &|| Ok(None), caller)?.tree())).transpose();
    daemon.engine.stack_of_image(image.files, &below, caller).map(|_| image)
}
