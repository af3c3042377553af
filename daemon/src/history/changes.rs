//! Compares two steps' files as a person would: by path, with patches, and with the host's file standing in
//! where a step has none of its own.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use coppice_policy::Policy;
use coppice_runtime::api::{Change, Diff, LeftOut, Patch};
use coppice_sandbox::Layout;
use coppice_trace::{Commit, Id, Kind, Node, Objects, OsText, Store, diff, directory};

use super::patch;
use crate::git;
use crate::git::{Class, Classifier, Hash, Stored};
use crate::history::policies::policy_of;

/// `asked` has the options. Its revisions don't count.
pub fn changes_since(store: &Store, from: Id, (id, to): (Id, &Commit), asked: &Diff) -> Result<Vec<Change>> {
    let policy: &Policy = &store.load(policy_of(store, id)?)?;
    let (layout, project) = (&Layout::plan(policy, store.folder())?, policy.project.path());
    let comparison = Comparison { objects: store, policy, layout };
    let differences = comparison.differences(from, to.files)?;
    if differences.is_empty() {
        return Ok(Vec::new());
    }
    let [old, new] = [from, to.files].map(|tree| Stored { store, tree });
    let (mut classifier, hash) = (
        Classifier::new(old, [old, new], policy),
        asked.with_binary_patches.then(|| hash_in(old, project)).transpose()?,
    );
    let named = asked.paths.iter().flat_map(|path| [policy.start().join(path), project.join(path)]);
    let named = named.map(|path| directory::resolve(&path, |_| Ok(None))).collect::<Result<Vec<_>, _>>()?;
    let mut changes = Vec::new();
    for difference in differences.into_iter().flat_map(|it| if asked.with_patches { it.by_type() } else { vec![it] }) {
        let (path, names) = (&difference.path, || named.iter().filter(|named| difference.path.starts_with(named)));
        let Some(mut change) = difference.describe(project).filter(|_| named.is_empty() || names().next().is_some())
        else {
            continue;
        };
        let is_folder = change.new_mode.or(change.old_mode).is_some_and(|mode| mode & libc::S_IFMT == libc::S_IFDIR);
        let class = if policy.is_in_project(path) {
            classifier.class_of(path, is_folder, change.new_mode.is_none())?
        } else {
            Class::Outside
        };
        let is_named = |root: &Path| names().any(|named| named.starts_with(root));
        (change.left_out, change.ignored_as) = match class {
            Class::Git(root) if !is_named(&root) => (Some(LeftOut::Git), None),
            Class::Ignored(root) if !is_named(&root) => {
                (Some(LeftOut::Ignored), Some(root.strip_prefix(project)?.into()))
            }
            Class::Outside if named.is_empty() => (Some(LeftOut::Outside), None),
            _ => (None, None),
        };
        if asked.with_patches && (!asked.work_only || change.left_out.is_none()) {
            comparison.add_patch(&mut change, &difference, hash)?;
        }
        changes.push(change);
    }
    Ok(changes)
}

/// The hash of the project's repository, by which git names a binary file's versions.
fn hash_in(files: Stored, project: &Path) -> Result<Hash> {
    let Some(own) = git::git_folder_of(&files, project)? else { return Ok(Hash::Sha1) };
    Hash::of(&files, &git::common_folder(&files, &own)?)
}

pub struct Comparison<'a, O> {
    pub objects: &'a O,
    pub policy: &'a Policy,
    pub layout: &'a Layout,
}

/// What shows through from the host at a path for which the tree has no node.
pub fn host_entry(objects: &impl Objects, layout: &Layout, tree: Id, path: &Path) -> Result<Option<std::fs::Metadata>> {
    let Some(Ok(metadata)) = layout.shows_host(path).then(|| path.symlink_metadata()) else { return Ok(None) };
    // Through a link of the host's, the path could lead to something hidden.
    let is_direct = path.parent().is_none_or(|folder| folder.canonicalize().is_ok_and(|real| real == folder));
    let is_covered = |node: &Node| node.is_opaque() || node.entries().is_none();
    Ok((is_direct && !directory::trail(objects, tree, path)?.iter().any(is_covered)).then_some(metadata))
}

struct Difference {
    path: PathBuf,
    old: Option<Side>,
    new: Option<Side>,
}

/// One side of a change.
enum Side {
    Stored(Node),
    Host(std::fs::Metadata),
}

impl Side {
    fn mode(&self) -> u32 {
        match self {
            Self::Stored(node) => node.st_mode(),
            Self::Host(metadata) => metadata.mode(),
        }
    }

    fn size(&self) -> u64 {
        match self {
            Self::Stored(node) => node.content().map_or(0, |content| content.size),
            Self::Host(metadata) => {
                if metadata.is_file() {
                    metadata.len()
                } else {
                    0
                }
            }
        }
    }

    /// A folder with entries is implied by those.
    fn is_implied(&self) -> bool {
        matches!(self, Self::Stored(node) if node.entries().is_some_and(|entries| entries != directory::empty()))
    }
}

impl<O: Objects> Comparison<'_, O> {
    /// Without patches, and with none marked as left out.
    pub fn between(&self, from: Id, to: Id) -> Result<Vec<Change>> {
        Ok(self.differences(from, to)?.iter().filter_map(|it| it.describe(self.policy.project.path())).collect())
    }

    /// The project's paths come first.
    fn differences(&self, from: Id, to: Id) -> Result<Vec<Difference>> {
        let mut differences = Vec::new();
        for diff::Change { path, old, new } in diff::changes(self.objects, Path::new("/"), from, to)? {
            let was_replaced = new.as_ref().is_some_and(Node::is_opaque) != old.as_ref().is_some_and(Node::is_opaque);
            let (old, new) = (self.side(from, &path, old)?, self.side(to, &path, new)?);
            let is_unremarkable = match (&old, &new) {
                (Some(old), Some(new)) => !was_replaced && self.are_alike(&path, old, new)?,
                (Some(only), None) | (None, Some(only)) => only.is_implied(),
                (None, None) => true,
            };
            if is_unremarkable {
                continue;
            }
            differences.push(Difference { path, old, new });
        }
        differences.sort_by_key(|difference| !difference.path.starts_with(&self.policy.project));
        Ok(differences)
    }

    fn side(&self, tree: Id, path: &Path, node: Option<Node>) -> Result<Option<Side>> {
        Ok(match node {
            Some(node) => (node.kind != Kind::Whiteout).then_some(Side::Stored(node)),
            None => host_entry(self.objects, self.layout, tree, path)?.map(Side::Host),
        })
    }

    fn are_alike(&self, path: &Path, old: &Side, new: &Side) -> Result<bool> {
        let ((Side::Stored(node), Side::Host(_)) | (Side::Host(_), Side::Stored(node))) = (old, new) else {
            return Ok(false);
        };
        Ok(old.mode() == new.mode()
            && match &node.kind {
                Kind::File { content, .. } => match coppice_trace::disk::open_file(rustix::fs::CWD, path.as_os_str()) {
                    Ok(file) => content.matches(self.objects, &file)?,
                    Err(_) => false,
                },
                Kind::Symlink(target) => path.read_link().is_ok_and(|link| link == target.path()),
                _ => true,
            })
    }

    /// `None` if it can't be read, or is larger than `most`.
    fn bytes(&self, path: &Path, side: Option<&Side>, most: u64) -> Result<Option<Vec<u8>>> {
        Ok(match side {
            Some(side) if side.size() > most => None,
            Some(Side::Stored(Node { kind: Kind::File { content, .. }, .. })) => Some(content.read(self.objects)?),
            Some(Side::Stored(Node { kind: Kind::Symlink(target), .. })) => Some(target.bytes().to_vec()),
            Some(Side::Host(metadata)) if metadata.is_file() => std::fs::read(path).ok(),
            Some(Side::Host(metadata)) if metadata.is_symlink() => {
                path.read_link().ok().map(|link| OsText::from(link).bytes().to_vec())
            }
            _ => Some(Vec::new()),
        })
    }

    /// With `hash`, a binary file gets git's patch for it too.
    fn add_patch(
        &self,
        change: &mut Change,
        Difference { path, old, new }: &Difference,
        hash: Option<Hash>,
    ) -> Result<()> {
        let most = if hash.is_some() { patch::MAX_BINARY_BYTES } else { patch::MAX_TEXT_BYTES };
        let (before, after) = (self.bytes(path, old.as_ref(), most)?, self.bytes(path, new.as_ref(), most)?);
        let both = before.as_deref().zip(after.as_deref());
        change.patch = Some(both.and_then(|(before, after)| patch::text(before, after)).unwrap_or(Patch::Binary));
        if let (Some(Patch::Binary), Some((before, after)), Some(hash)) = (&change.patch, both, hash) {
            change.binary_patch =
                Some(patch::binary([old.as_ref().map(|_| before), new.as_ref().map(|_| after)], hash)?);
        }
        Ok(())
    }
}

impl Difference {
    fn describe(&self, project: &Path) -> Option<Change> {
        Change::new(project, &self.path, self.old.as_ref().map(Side::mode), self.new.as_ref().map(Side::mode))
    }

    /// A patch can't turn one type of file into another, so that is a deletion and an addition.
    fn by_type(self) -> Vec<Self> {
        let Self { path, old, new } = self;
        match (old, new) {
            (Some(old), Some(new)) if (old.mode() ^ new.mode()) & libc::S_IFMT != 0 => vec![
                Self { path: path.clone(), old: Some(old).filter(|old| !old.is_implied()), new: None },
                Self { path, old: None, new: Some(new).filter(|new| !new.is_implied()) },
            ],
            (old, new) => vec![Self { path, old, new }],
        }
    }
}

/// The changes under some folders, each of which keeps its own mode.
pub fn changes_under<'a>(
    store: &Store,
    roots: impl Iterator<Item = &'a std::path::Path>,
    trees: [Id; 2],
) -> Result<Vec<diff::Change>> {
    let mut changes = Vec::new();
    for root in roots {
        let entries = |tree| -> Result<Id> {
            let found = directory::find(store, tree, root)?.and_then(|node| node.entries());
            Ok(if root.parent().is_none() { tree } else { found.unwrap_or_else(directory::empty) })
        };
        changes.extend(diff::changes(store, root, entries(trees[0])?, entries(trees[1])?)?);
    }
    // A work tree may lie inside its repository.
    changes.sort_by(|a, b| a.path.cmp(&b.path));
    changes.dedup_by(|a, b| a.path == b.path);
    // The file that is replaced keeps its own attributes, but for those that the branch has changed.
    for change in &mut changes {
        if let (Some(old), Some(new)) = (&change.old, &mut change.new) {
            new.meta.xattrs.retain(|attribute| !old.meta.xattrs.contains(attribute));
        }
    }
    Ok(changes)
}
