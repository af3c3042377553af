//! Unpacks images once, and keeps them for all their branches.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, bail};
use coppice_images::{Account, Source, Unpacked, Workshop};
use coppice_sandbox::Policy;
use coppice_trace::{KnownImage, Objects, OsText, directory};

use crate::Error;
use crate::api::{self, AddImage, ListImages, RemoveImage, StoredImage};
use crate::runtime::{Caller, Runtime, progress};

/// Docker's, for an image that names none.
const USUAL_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

fn source_of(image: &api::Image) -> Result<Source, Error> {
    Source::parse(&image.source, image.from.path())
        .map_err(|error| Error::invalid(format!("cannot use the image {:?}: {error:#}", image.source)))
}

fn describe(source: String, image: Unpacked) -> StoredImage {
    StoredImage { source, digest: image.digest, bytes: image.bytes }
}

impl Runtime {
    pub fn add_image(&self, AddImage { image, home }: AddImage, caller: &dyn Caller) -> Result<StoredImage> {
        let source = source_of(&image)?;
        self.unpacked(&source, home.as_ref(), true, caller).map(|image| describe(source.name, image))
    }

    pub fn list_images(&self, _: ListImages, _: &dyn Caller) -> Result<Vec<StoredImage>> {
        let known = self.store.refs(|refs| refs.images())?;
        known.into_iter().map(|known| Ok(describe(known.name, self.store.load(known.id)?))).collect()
    }

    pub fn remove_image(&self, RemoveImage { image }: RemoveImage, _: &dyn Caller) -> Result<StoredImage> {
        // Its source may be gone.
        let path = image.from.path().join(&image.source);
        let resolve = |known: &Path| Some(known.canonicalize().ok()?.join(path.strip_prefix(known).ok()?));
        let in_full = path.ancestors().find_map(resolve).map(|path| path.components().as_path().display().to_string());
        let names = [Some(image.source.clone()), in_full, source_of(&image).ok().map(|source| source.name)];
        let all = self.store.refs(|refs| refs.images())?;
        let Some(known) = names.into_iter().flatten().find_map(|name| all.iter().find(|known| known.name == name))
        else {
            bail!(
                Error::not_found(format!("there is no image {:?}", image.source)).hint("`coppice images` lists them")
            );
        };
        self.store.update_refs(|refs| refs.remove_image(&known.name))?;
        let unread = StoredImage { source: known.name.clone(), digest: String::new(), bytes: 0 };
        Ok(self.store.load(known.id).map_or(unread, |image| describe(known.name.clone(), image)))
    }

    fn unpacked(&self, source: &Source, home: Option<&OsText>, afresh: bool, caller: &dyn Caller) -> Result<Unpacked> {
        let (name, cannot) = (&source.name, || format!("cannot use the image {}", source.name));
        if source.root_folder().is_some_and(|root| self.home.path().starts_with(root)) {
            bail!(Error::conflict(format!("{}: the store is inside it", cannot())));
        }
        let lock = self.unpacking.lock().entry(name.clone()).or_default().clone();
        let (_alone, stamp) = (lock.lock(), source.stamp().with_context(cannot)?);
        let all = self.store.refs(|refs| refs.images())?;
        if let Some(known) = all.iter().find(|known| !afresh && (&known.name, known.stamp) == (name, stamp)) {
            return Ok(self.store.load(known.id)?);
        }

        let load = |known: &KnownImage| self.store.load::<Unpacked>(known.id).ok();
        let (known, mut writer) = (Vec::from_iter(all.iter().filter_map(load)), self.store.writer());
        let mut tell = progress(caller, "unpacking the image, in MiB");
        let mut progress = |done: u64, total: Option<u64>| {
            tell(done >> 20, total.map(|total| total >> 20));
            if caller.hung_up().has_rung() { Err(ErrorKind::ConnectionAborted.into()) } else { Ok(()) }
        };
        let logins = home.map(|home| home.path().join(".docker/config.json"));
        let warn = &|warning| caller.warn(warning);
        let shop = Workshop { known: &known, scratch: self.home.path(), logins, progress: &mut progress, warn };
        let image = source.unpack(&mut writer, shop).with_context(cannot)?;
        let id = writer.save(&image)?;
        writer.commit(|refs| refs.set_image(&KnownImage { name: name.clone(), stamp, id })).with_context(cannot)?;

        // Images with the same lower layers share those on disk too.
        let others = known.iter().filter(|other| other.files != image.files).flat_map(|other| &other.layers);
        let shared = image
            .layers
            .iter()
            .rfind(|level| level.files != image.files && others.clone().any(|other| other == *level));
        let below = || shared.map(|level| Ok(self.stack_on(level.files, &|| Ok(None), caller)?.tree())).transpose();
        self.stack_on(image.files, &below, caller).map(|_| image)
    }

    /// Puts the surroundings of `base` on an image. Without a project, that is the working directory.
    pub(super) fn on_image(
        &self,
        mut base: Policy,
        asked: &api::Image,
        own: BTreeMap<String, OsText>,
        caller: &dyn Caller,
    ) -> Result<Policy> {
        let source = source_of(asked)?;
        let (image, store) = (self.unpacked(&source, base.home.as_ref(), false, caller)?, &*self.store);
        let Account { name, uid, gid, groups, home } =
            Account::find(store, image.files, asked.user.as_ref().unwrap_or(&image.user))
                .map_err(|error| Error::invalid(format!("{error:#}")))?;

        let has_folder = !base.project.is_empty();
        let follow = |path: &Path| directory::follow(store, image.files, path).map(|(path, _)| OsText::from(path));
        if has_folder && (base.project.path().parent().is_none() || follow(base.project.path())? != base.project) {
            let error = Error::conflict(format!("the project {} can't have the same path in the image", base.project));
            bail!(error.hint("choose another folder with --dir, or none with --no-dir"));
        }
        let workdir = match &asked.workdir {
            Some(path) if path.path().is_relative() || path.bytes().contains(&0) => {
                bail!(Error::invalid(format!("the working directory {path} is not an absolute path")))
            }
            Some(path) => follow(path.path())?,
            None if has_folder && matches!(&*image.workdir, "" | "/") => base.start().into(),
            None => follow(image.workdir.as_ref())?,
        };
        if !has_folder {
            base.project = workdir.clone();
        }

        let usual = [("PATH", Some(USUAL_PATH.to_owned())), ("HOME", Some(home)), ("USER", name)];
        let usual = usual.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?.into())));
        let term = base.env.get_key_value("TERM").map(|(name, value)| (name.clone(), value.clone()));
        let of_image = image.env.iter().filter(|line| !line.contains('\0')).filter_map(|line| line.split_once('='));
        let of_image =
            of_image.filter(|(name, _)| !name.is_empty()).map(|(name, value)| (name.to_owned(), value.into()));
        let env = usual.chain(term).chain(of_image).chain(own).collect();
        let mut root = coppice_sandbox::Image::new(source.name, image.digest, image.files);
        (root.uid, root.gid, root.groups, root.workdir, root.has_folder) = (uid, gid, groups, workdir, has_folder);
        base.hook_env = Some(std::mem::replace(&mut base.env, env));
        (base.image, base.host, base.umask) = (Some(root), String::new(), 0o022);
        Ok(base)
    }
}
