//! Compares two steps' files as a person would: by path, with patches, and with the host's file standing in
//! where a step has none of its own.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use coppice_sandbox::{Layout, Policy};
use coppice_trace::{Commit, Id, Kind, Node, Objects, OsText, diff, directory};
use similar::{ChangeTag, TextDiff};

use crate::api::{Change, ChangeKind, Diff, Patch};
use crate::runtime::{Caller, Runtime};

const MAX_TEXT_BYTES: u64 = 8 << 20;
/// After this the patch is still right, but no longer the shortest.
const DIFF_TIME: Duration = Duration::from_secs(1);

impl Runtime {
    pub fn diff(&self, request: Diff, _: &dyn Caller) -> Result<Vec<Change>> {
        let (id, to) = self.files_at(&request.to)?;
        let from = match &request.from {
            Some(rev) => self.files_at(rev)?.1.files,
            None => self.origin_of(id)?.files,
        };
        self.changes_since(from, (id, &to), request.with_patches)
    }

    pub(super) fn changes_since(&self, from: Id, (id, to): (Id, &Commit), with_patches: bool) -> Result<Vec<Change>> {
        let policy: Policy = self.store.load(self.policy_of(id)?)?;
        let layout = Layout::plan(&policy, self.home.path())?;
        Comparison { objects: &*self.store, policy: &policy, layout: &layout, with_patches }.between(from, to.files)
    }
}

pub struct Comparison<'a, O> {
    pub objects: &'a O,
    pub policy: &'a Policy,
    pub layout: &'a Layout,
    pub with_patches: bool,
}

/// What shows through from the host at a path for which the tree has no node.
pub fn host_entry(objects: &impl Objects, layout: &Layout, tree: Id, path: &Path) -> Result<Option<std::fs::Metadata>> {
    let Some(Ok(metadata)) = layout.shows_host(path).then(|| path.symlink_metadata()) else { return Ok(None) };
    // Through a link of the host's, the path could lead to something hidden.
    let is_direct = path.parent().is_none_or(|folder| folder.canonicalize().is_ok_and(|real| real == folder));
    let is_covered = |node: &Node| node.is_opaque() || node.entries().is_none();
    Ok((is_direct && !directory::trail(objects, tree, path)?.iter().any(is_covered)).then_some(metadata))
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

impl Change {
    /// `None` if there is nothing on either side.
    pub(super) fn new(project: &Path, path: &Path, old_mode: Option<u32>, new_mode: Option<u32>) -> Option<Self> {
        let change = match (old_mode, new_mode) {
            (None, None) => return None,
            (None, Some(_)) => ChangeKind::Added,
            (Some(_), None) => ChangeKind::Deleted,
            (Some(_), Some(_)) => ChangeKind::Modified,
        };
        let path = path
            .strip_prefix(project)
            .map_or(path, |inside| if inside.as_os_str().is_empty() { Path::new(".") } else { inside });
        let path_bytes = path.to_str().is_none().then(|| path.into());
        Some(Self { path: path.to_string_lossy().into_owned(), path_bytes, change, old_mode, new_mode, patch: None })
    }
}

impl<O: Objects> Comparison<'_, O> {
    /// The project's paths come first.
    pub fn between(&self, from: Id, to: Id) -> Result<Vec<Change>> {
        let mut changes = Vec::new();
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
            // A patch can't turn one type of file into another.
            let file_type = |side: &Side| side.mode() & libc::S_IFMT;
            let parts = match (old, new) {
                (Some(old), Some(new)) if self.with_patches && file_type(&old) != file_type(&new) => {
                    vec![
                        (Some(old).filter(|old| !old.is_implied()), None),
                        (None, Some(new).filter(|new| !new.is_implied())),
                    ]
                }
                both => vec![both],
            };
            for (old, new) in parts {
                let modes = [&old, &new].map(|side| side.as_ref().map(Side::mode));
                if let Some(change) = Change::new(self.policy.project.path(), &path, modes[0], modes[1]) {
                    let patch = self.with_patches.then(|| self.patch(&path, old, new)).transpose()?;
                    changes.push(Change { patch, ..change });
                }
            }
        }
        changes.sort_by_key(|change| change.path.starts_with('/'));
        Ok(changes)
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

    /// `None` if it isn't text.
    fn text(&self, path: &Path, side: Option<Side>) -> Result<Option<Vec<u8>>> {
        let bytes = match side {
            Some(side) if side.size() > MAX_TEXT_BYTES => None,
            Some(Side::Stored(Node { kind: Kind::File { content, .. }, .. })) => Some(content.read(self.objects)?),
            Some(Side::Stored(Node { kind: Kind::Symlink(target), .. })) => Some(target.bytes().to_vec()),
            Some(Side::Host(metadata)) if metadata.is_file() => std::fs::read(path).ok(),
            Some(Side::Host(metadata)) if metadata.is_symlink() => {
                path.read_link().ok().map(|link| OsText::from(link).bytes().to_vec())
            }
            _ => Some(Vec::new()),
        };
        Ok(bytes.filter(|bytes| !bytes.contains(&0)))
    }

    fn patch(&self, path: &Path, old: Option<Side>, new: Option<Side>) -> Result<Patch> {
        let Some((old, new)) = self.text(path, old)?.zip(self.text(path, new)?) else { return Ok(Patch::Binary) };
        // Only a line feed ends a line for git and patch.
        let [old, new] = [&old, &new].map(|bytes| bytes.split_inclusive(|byte| *byte == b'\n').collect::<Vec<_>>());
        let diff = TextDiff::configure().timeout(DIFF_TIME).diff_slices(&old, &new);
        let (mut hunks, mut insertions, mut deletions) = (Vec::new(), 0, 0);
        for hunk in diff.unified_diff().iter_hunks() {
            hunks.extend(format!("{}\n", hunk.header()).bytes());
            for line in hunk.iter_changes() {
                insertions += u64::from(line.tag() == ChangeTag::Insert);
                deletions += u64::from(line.tag() == ChangeTag::Delete);
                hunks.extend(line.tag().to_string().bytes().chain(line.value().iter().copied()));
                if !line.value().ends_with(b"\n") {
                    hunks.extend(b"\n\\ No newline at end of file\n");
                }
            }
        }
        Ok(Patch::Text { hunks: OsText::from_bytes(hunks), insertions, deletions })
    }
}
