//! Puts services' volumes into the tree. One that a single service writes to is just a folder of its root.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail};
use coppice_policy::{Service, VolumeMount};
use coppice_trace::{Id, Meta, Node, Writer, directory};

use super::spec::{Volume, VolumeOrigin};
use crate::build::copy;
use crate::build::origin::{Context, Origin};
use crate::tree::Tree;

/// A service's own files, and the volumes that it is to have.
pub struct Root<'a> {
    pub service: &'a Service,
    pub files: Id,
    pub volumes: Vec<Volume>,
}

/// Gives each root its volumes, and returns those that have to be mounted. A path in `volumes` starts at `folder`.
pub fn place(
    writer: &mut Writer,
    (folder, hidden): (&Path, &[PathBuf]),
    roots: &mut [Root],
) -> Result<Vec<VolumeMount>> {
    // For each origin, where its files are and each place that shows it.
    let mut uses = BTreeMap::<VolumeOrigin, Vec<(PathBuf, bool)>>::new();
    let (context, mut contents) = (Context::whole(folder, hidden), BTreeMap::<_, Node>::new());
    for Root { service, files, volumes } in roots.iter_mut() {
        volumes.sort_by(|a, b| Path::new(&a.target).cmp(b.target.as_ref()));
        for Volume { origin, target, is_read_only } in &*volumes {
            let (target, found) = directory::follow(writer, *files, &Path::new("/").join(target))?;
            if target.parent().is_none() || ["/proc", "/sys", "/dev"].iter().any(|system| target.starts_with(system)) {
                if *origin == VolumeOrigin::Empty {
                    continue;
                }
                bail!("the service {} can't have a volume at {}", service.name, target.display());
            }
            let empty = |mode| Node::empty_folder(Meta { mode, ..Meta::default() });
            let own = found.filter(|node| node.entries().is_some());
            let node = match (origin, contents.get(origin)) {
                (VolumeOrigin::Empty, _) => empty(0o1777),
                (VolumeOrigin::Anonymous, _) | (VolumeOrigin::Named(_), None) => own.unwrap_or(empty(0o755)),
                // As in Docker, an empty volume takes what the image has there, owner and all.
                (VolumeOrigin::Named(_), Some(known)) => {
                    own.filter(|_| known.entries() == Some(directory::empty())).unwrap_or(known.clone())
                }
                (VolumeOrigin::Project(path), _) if path.is_dir() => empty(0o755),
                (VolumeOrigin::Project(_), _) => copy::file_of(writer, "", 0o644)?.remove(0).1,
                (VolumeOrigin::Path(_), Some(known)) => known.clone(),
                (VolumeOrigin::Path(path), None) if !context.has(path) => empty(0o755),
                (VolumeOrigin::Path(path), None) => {
                    let (mut tree, top) = (Tree::of(directory::empty()), Path::new("/copy"));
                    let entries = Origin::Context(&context).read(writer, &Path::new("/").join(path))?;
                    copy::place(&mut tree, writer, top, entries, Id::of(path.as_os_str().as_encoded_bytes()))?;
                    let copy = tree.save(writer)?;
                    directory::find(writer, copy, top)?.context("the copy is missing")?
                }
            };
            contents.insert(origin.clone(), node.clone());
            *files = directory::graft(writer, *files, &target, node, &|_| Meta { mode: 0o755, ..Meta::default() })?;
            let place = service.root().join(target.strip_prefix("/")?);
            uses.entry(origin.clone()).or_default().push((place, *is_read_only));
        }
    }
    check_apart(&uses)?;

    let (mut mounts, mut folders) = (Vec::new(), Vec::new());
    for (origin, mut places) in uses {
        if let VolumeOrigin::Project(source) = &origin {
            mounts.extend(places.into_iter().map(|(target, is_read_only)| VolumeMount {
                source: source.clone().into(),
                target: target.into(),
                is_read_only,
                is_of_project: true,
            }));
            continue;
        }
        let is_shared = matches!(origin, VolumeOrigin::Named(_) | VolumeOrigin::Path(_))
            && places.len() > 1
            && places.iter().any(|(_, is_read_only)| !is_read_only);
        // The main service's comes first, so that `cat` and `diff` find its files where its programs do.
        places.sort_by_key(|(place, _)| place.starts_with(coppice_trace::SERVICES_FOLDER));
        let home = places[0].0.clone();
        if is_shared {
            let root = roots
                .iter_mut()
                .filter(|root| home.starts_with(root.service.root()))
                .max_by_key(|it| !it.service.is_main);
            let Root { service, files, .. } = root.context("a volume is in no service")?;
            let (path, node) = (Path::new("/").join(home.strip_prefix(service.root())?), contents[&origin].clone());
            // What another volume has put inside it stays.
            if directory::find(writer, *files, &path)?.is_some_and(|it| it.entries() == Some(directory::empty())) {
                *files = directory::graft(writer, *files, &path, node, &|_| Meta::default())?;
            }
        }
        for (target, is_read_only) in places {
            let source = if is_shared { home.clone() } else { target.clone() };
            let mount =
                VolumeMount { source: source.into(), target: target.into(), is_read_only, is_of_project: false };
            if is_shared || is_read_only { &mut mounts } else { &mut folders }.push(mount);
        }
    }
    // One that is just a folder would be covered by a mount above it.
    folders.retain(|folder| VolumeMount::source_of(&mounts, folder.target.path()).is_some());
    mounts.extend(folders);
    mounts.sort_by(|a, b| a.target.path().cmp(b.target.path()));
    check_nesting(&mounts).map(|()| mounts)
}

/// Each path of the project is copied by itself, so a write through one wouldn't show through another that holds it.
fn check_apart(uses: &BTreeMap<VolumeOrigin, Vec<(PathBuf, bool)>>) -> Result<()> {
    let paths = uses.iter().filter_map(|(origin, places)| match origin {
        VolumeOrigin::Path(path) => Some((path, places.iter().any(|(_, is_read_only)| !is_read_only))),
        _ => None,
    });
    for (outer, is_written) in paths.clone() {
        let is_at_odds =
            |(inner, its): &(&PathBuf, bool)| *inner != outer && inner.starts_with(outer) && (is_written || *its);
        if let Some((inner, _)) = paths.clone().find(is_at_odds) {
            bail!(
                "the volume ./{} is inside ./{}, one of them is writable, and each would be a copy",
                inner.display(),
                outer.display()
            );
        }
    }
    Ok(())
}

/// A volume's files lie where its first user has it. Inside a shared one, they would show to that one's other users.
fn check_nesting(mounts: &[VolumeMount]) -> Result<()> {
    for outer in mounts.iter().filter(|outer| outer.source != outer.target && !outer.is_of_project) {
        let is_inside = |inner: &&VolumeMount| {
            !inner.is_of_project && inner.source != outer.source && inner.source.path().starts_with(&outer.source)
        };
        if let Some(inner) = mounts.iter().find(is_inside) {
            bail!("the volume at {} is inside one that services share", inner.target);
        }
    }
    Ok(())
}
