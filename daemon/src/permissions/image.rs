//! The policy of a history that stands on an image.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, bail};
use coppice_images::{Account, Composed, USUAL_PATH};
use coppice_policy::Policy;
use coppice_runtime::{Error, api};
use coppice_trace::{OsText, Store, directory};

/// Puts the surroundings of `base` on an image. Without a project, that is the working directory.
pub fn on_image(
    store: &Store,
    mut base: Policy,
    asked: &api::Image,
    (source, Composed { image, services, mounts, .. }): (String, Composed),
    own: BTreeMap<String, OsText>,
) -> Result<Policy> {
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
    let of_image = of_image.filter(|(name, _)| !name.is_empty()).map(|(name, value)| (name.to_owned(), value.into()));
    let env = usual.chain(term).chain(of_image).chain(own).collect();
    let mut root = coppice_policy::Image::new(source, image.digest, image.files);
    (root.uid, root.gid, root.groups, root.workdir, root.has_folder) = (uid, gid, groups, workdir, has_folder);
    if services.len() > 1 && uid != 0 && coppice_sandbox::lack_of_other_users().is_some() {
        let error =
            Error::conflict(format!("services need root, and without subordinate ids a branch has only uid {uid}"));
        bail!(error.hint("pass --user root, or see `coppice doctor`"));
    }
    (root.user, root.services, root.mounts) = (asked.user.clone().unwrap_or(image.user), services, mounts);
    base.hook_env = Some(std::mem::replace(&mut base.env, env));
    (base.image, base.host, base.umask) = (Some(root), String::new(), 0o022);
    Ok(base)
}
