//! The ways to name an image.

use std::fmt::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use coppice_trace::Id;

use crate::build::DOCKERFILE;
use crate::registry::Address;

pub const NO_IMAGE: &str =
    "it is no OCI layout, no `docker save` archive, no folder with a Dockerfile, and no root with a bin or usr folder";
const PIPE: &str = "an image can't come through a pipe or a descriptor; save it to a file";
/// As skopeo and podman spell them.
const PATH_PREFIXES: [&str; 3] = ["oci:", "oci-archive:", "docker-archive:"];
const ARCHIVE_ENDINGS: [&str; 4] = [".tar", ".tar.gz", ".tgz", ".tar.zst"];

pub struct Source {
    /// Its canonical name, however the user spelled it.
    pub name: String,
    pub(crate) kind: Kind,
}

pub(crate) enum Kind {
    Root(PathBuf),
    /// With the name of one of its images.
    Layout(PathBuf, Option<String>),
    Archive(PathBuf, Option<String>),
    Registry(Address),
    /// The folder that it is in, with the name of one of its stages.
    Dockerfile(PathBuf, Option<String>),
}

/// Whether a folder looks like a system's root. A `bin` alone proves little, as many projects have one.
fn has_a_shell(root: &Path) -> bool {
    root.join("etc").is_dir()
        && ["bin/sh", "usr/bin/sh"].iter().any(|shell| root.join(shell).symlink_metadata().is_ok())
}

fn kind_at(path: PathBuf, tag: Option<String>) -> Result<Kind> {
    let has = |name: &str| path.join(name).symlink_metadata().is_ok();
    Ok(match path.metadata()? {
        found if found.is_file() => Kind::Archive(path, tag),
        found if !found.is_dir() => bail!(PIPE),
        _ if has("index.json") && has("blobs") || has("manifest.json") && has("repositories") => {
            Kind::Layout(path, tag)
        }
        _ if path.join(DOCKERFILE).is_file() && !has_a_shell(&path) => Kind::Dockerfile(path, tag),
        _ if tag.is_none() && (has("bin") || has("usr")) => Kind::Root(path),
        _ => bail!(NO_IMAGE),
    })
}

impl Source {
    /// A path, which may have `:TAG` after it and starts at `dir`, or else a reference to a registry.
    pub fn parse(text: &str, dir: &Path) -> Result<Self> {
        ensure!(!text.trim().is_empty(), "its name is empty");
        let stripped = PATH_PREFIXES.iter().find_map(|prefix| text.strip_prefix(prefix));
        let text = stripped.unwrap_or(text);
        let with_tags = text.match_indices(':').map(|(at, _)| (&text[..at], Some(text[at + 1..].to_owned())));
        let readings: Vec<_> =
            [(text, None)].into_iter().chain(with_tags).filter(|(path, _)| !path.is_empty()).collect();
        let is_a_path = stripped.is_some()
            || text.starts_with(['/', '.', '~'])
            || readings.iter().any(|(path, _)| ARCHIVE_ENDINGS.iter().any(|ending| path.ends_with(ending)));

        // These would be the daemon's own.
        let is_a_descriptor = ["/dev/fd", "/dev/stdin", "/proc/self"].iter().any(|own| dir.join(text).starts_with(own));
        ensure!(!is_a_descriptor, PIPE);
        match readings.into_iter().find_map(|(path, tag)| Some((dir.join(path).canonicalize().ok()?, tag))) {
            Some((path, tag)) => {
                let name =
                    format!("{}{}", path.display(), tag.as_ref().map(|tag| format!(":{tag}")).unwrap_or_default());
                match kind_at(path, tag) {
                    // A folder named `debian` or `python` is mostly no image.
                    Err(_) if !is_a_path && !text.contains('/') => {}
                    kind => return Ok(Self { name, kind: kind? }),
                }
            }
            None if is_a_path => return Err(dir.join(text).canonicalize().err().context("it is gone")?.into()),
            None => {}
        }
        Self::named(text).context("it is no path that exists, and no reference to a registry")
    }

    /// A reference to a registry, which is also how an image that is made here is named.
    pub fn named(text: &str) -> Result<Self> {
        Address::parse(text).map(|address| Self { name: address.to_string(), kind: Kind::Registry(address) })
    }

    /// What a Dockerfile in `folder` names. Only what is spelled as a path is one, since a project often has a folder `python`.
    pub(crate) fn in_dockerfile(text: &str, folder: &Path) -> Result<Self> {
        if !text.starts_with(['/', '.']) && !PATH_PREFIXES.iter().any(|prefix| text.starts_with(prefix)) {
            return Self::named(text).context("it is no stage, and no reference to a registry");
        }
        let source = Self::parse(text, folder)?;
        // Or a stranger's Dockerfile could take in a folder such as `~/.local`.
        let is_system = |root: &Path| root.starts_with(folder) || has_a_shell(root);
        ensure!(source.root_folder().is_none_or(is_system), "a root outside the context must have etc and bin/sh");
        Ok(source)
    }

    /// The folder and the stage, if it has to be built.
    pub fn dockerfile(&self) -> Option<(&Path, Option<&str>)> {
        if let Kind::Dockerfile(folder, stage) = &self.kind { Some((folder, stage.as_deref())) } else { None }
    }

    /// The [stamp](Self::stamp) of every [named](Self::named) source.
    pub fn stamp_of_names() -> Id {
        Id::of(&[])
    }

    pub fn root_folder(&self) -> Option<&Path> {
        if let Kind::Root(path) = &self.kind { Some(path) } else { None }
    }

    /// Changes whenever a source on this machine does. No registry is asked.
    pub fn stamp(&self) -> Result<Id> {
        let mut text = String::new();
        let mut add = |found: std::fs::Metadata| {
            write!(text, "{} {} {} {};", found.ino(), found.len(), found.ctime(), found.ctime_nsec())
        };
        match &self.kind {
            Kind::Root(path) => {
                crate::folder::walk(path).flatten().flat_map(|entry| entry.metadata()).try_for_each(add)?
            }
            Kind::Layout(path, _) => {
                ["index.json", "manifest.json"].iter().flat_map(|name| path.join(name).metadata()).try_for_each(add)?
            }
            Kind::Archive(path, _) => add(path.metadata()?)?,
            Kind::Registry(_) | Kind::Dockerfile(..) => {}
        }
        Ok(Id::of(text.as_bytes()))
    }
}
