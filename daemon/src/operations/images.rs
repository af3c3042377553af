//! Unpacks images once, and keeps them for all their branches.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, bail};
use coppice_images::{Source, UnpackContext, Unpacked};
use coppice_machine::{Caller, progress};
use coppice_runtime::api::{AddImage, ListImages, RemoveImage, StoredImage};
use coppice_runtime::{Error, api};
use coppice_trace::{KnownImage, Objects, OsText};

use crate::daemon::Daemon;

fn source_of(image: &api::Image) -> Result<Source, Error> {
    Source::parse(&image.source, image.from.path())
        .map_err(|error| Error::invalid(format!("cannot use the image {:?}: {error:#}", image.source)))
}

fn describe(source: String, image: Unpacked) -> StoredImage {
    StoredImage { source, digest: image.digest, bytes: image.bytes }
}

pub fn add_image(daemon: &Daemon, AddImage { image, home }: AddImage, caller: &dyn Caller) -> Result<StoredImage> {
    unpack(daemon, &image, home.as_ref(), true, caller).map(|(source, image)| describe(source, image))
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
    let names = [Some(image.source.clone()), in_full, source_of(&image).ok().map(|source| source.name)];
    let all = daemon.store.refs(|refs| refs.images())?;
    let Some(known) = names.into_iter().flatten().find_map(|name| all.iter().find(|known| known.name == name)) else {
        bail!(Error::not_found(format!("there is no image {:?}", image.source)).hint("`coppice images` lists them"));
    };
    daemon.store.update_refs(|refs| refs.remove_image(&known.name))?;
    let unread = StoredImage { source: known.name.clone(), digest: String::new(), bytes: 0 };
    Ok(daemon.store.load(known.id).map_or(unread, |image| describe(known.name.clone(), image)))
}

/// Takes an image into the store, unless that has it already and it isn't wanted `afresh`. Returns its source's name too.
pub(super) fn unpack(
    daemon: &Daemon,
    image: &api::Image,
    home: Option<&OsText>,
    afresh: bool,
    caller: &dyn Caller,
) -> Result<(String, Unpacked)> {
    let source = source_of(image)?;
    unpacked(daemon, &source, home, afresh, caller).map(|image| (source.name, image))
}

fn unpacked(
    daemon: &Daemon,
    source: &Source,
    home: Option<&OsText>,
    afresh: bool,
    caller: &dyn Caller,
) -> Result<Unpacked> {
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

    let load = |known: &KnownImage| daemon.store.load::<Unpacked>(known.id).ok();
    let (known, mut writer) = (Vec::from_iter(all.iter().filter_map(load)), daemon.store.writer());
    let mut tell = progress(caller, "unpacking the image, in MiB");
    let mut progress = |done: u64, total: Option<u64>| {
        tell(done >> 20, total.map(|total| total >> 20));
        if caller.hung_up().is_set() { Err(ErrorKind::ConnectionAborted.into()) } else { Ok(()) }
    };
    let logins = home.map(|home| home.path().join(".docker/config.json"));
    let warn = &|warning| caller.warn(warning);
    let context = UnpackContext {
        known: &known,
        scratch: daemon.store.folder(),
        logins,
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
