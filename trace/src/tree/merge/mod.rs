//! Three-way merge: takes the changes from a base to their side, and works out what they mean for ours.
//!
//! Our side may be a real folder, which is only looked into where they changed something.

mod files;
mod tree;

use std::collections::HashSet;
use std::path::{Path, PathBuf};

pub use files::lines;
use rustix::fs::FileType;
pub use tree::Tree;

use crate::diff::Change;
use crate::{Content, Id, Kind, Meta, Node, Objects, OnConflict, OsText, Result, Writer, directory};

#[derive(Clone, Copy, PartialEq)]
pub enum Found {
    /// The way to the path leads through something that isn't a folder.
    Blocked,
    Nothing,
    /// With its type and permission bits.
    Something(u32),
}

impl Found {
    fn mode(self) -> Option<u32> {
        if let Self::Something(mode) = self { Some(mode) } else { None }
    }
}

fn is_folder(mode: Option<u32>) -> bool {
    mode.is_some_and(|mode| FileType::from_raw_mode(mode).is_dir())
}

/// Our side. No method follows a symbolic link.
pub trait Target {
    fn look(&self, objects: &impl Objects, path: &Path) -> Result<Found>;
    fn names(&self, objects: &impl Objects, path: &Path) -> Result<Vec<OsText>>;
    /// What is at `path` is of the node's type.
    fn has_bytes_of(&self, objects: &impl Objects, path: &Path, node: &Node) -> Result<bool>;
    /// `None` for a file of more than `most` bytes.
    fn read(&self, objects: &impl Objects, path: &Path, most: u64) -> Result<Option<Vec<u8>>>;

    /// The permission bits that count.
    fn permissions(&self) -> u32 {
        0o7777
    }

    /// Whether what was found at `path` is `node`.
    fn holds(&self, objects: &impl Objects, path: &Path, found: Found, node: Option<&Node>) -> Result<bool> {
        let (Some(mode), Some(node)) = (found.mode(), node) else {
            return Ok(found.mode().is_none() && node.is_none());
        };
        Ok((mode ^ node.st_mode()) & (!0o7777 | self.permissions()) == 0 && self.has_bytes_of(objects, path, node)?)
    }
}

#[derive(Clone)]
pub struct Edit {
    pub path: PathBuf,
    pub old_mode: Option<u32>,
    /// A folder's entries have edits of their own.
    pub new: Option<Node>,
}

impl Edit {
    pub fn was_a_folder(&self) -> bool {
        is_folder(self.old_mode)
    }

    pub fn makes_a_folder(&self) -> bool {
        is_folder(self.new.as_ref().map(Node::st_mode))
    }
}

#[derive(Default)]
pub struct Plan {
    /// Parents come before their children.
    pub edits: Vec<Edit>,
    /// Nothing under one of these is listed.
    pub conflicts: Vec<PathBuf>,
    /// The conflicts that were settled with our side.
    pub kept: Vec<PathBuf>,
    /// The files that have conflict markers.
    pub marked: Vec<PathBuf>,
}

/// `changes` has parents before their children, and `source` is the tree that they lead to. Merged files go to `writer`.
pub fn plan(
    writer: &mut Writer,
    changes: Vec<Change>,
    source: Id,
    target: &impl Target,
    on_conflict: &dyn Fn(&Path) -> OnConflict,
) -> Result<Plan> {
    let mut planner = Planner { writer, source, target, plan: Plan::default(), new_folders: HashSet::new() };
    changes
        .into_iter()
        .filter(|change| !change.is_nothing())
        .try_for_each(|change| planner.add(on_conflict(&change.path), change))?;
    planner.spare_folders_in_use()?;
    let mut plan = planner.plan;
    plan.conflicts.sort();
    plan.conflicts.dedup_by(|inner, outer| inner.starts_with(outer));
    plan.kept = plan.conflicts.extract_if(.., |path| on_conflict(path) == OnConflict::Keep).collect();
    let kept: HashSet<_> = plan.kept.iter().map(PathBuf::as_path).collect();
    plan.edits.retain(|edit| !edit.path.ancestors().any(|path| kept.contains(path)));
    Ok(plan)
}

struct Planner<'a, 'store, T> {
    writer: &'a mut Writer<'store>,
    source: Id,
    target: &'a T,
    plan: Plan,
    new_folders: HashSet<PathBuf>,
}

enum Joined {
    AsItIs,
    To(Option<Node>),
    Conflict,
}

impl<T: Target> Planner<'_, '_, T> {
    fn look(&self, path: &Path) -> Result<Found> {
        match path.parent().is_some_and(|parent| self.new_folders.contains(parent)) {
            true => Ok(Found::Nothing),
            false => self.target.look(self.writer, path),
        }
    }

    fn add(&mut self, on_conflict: OnConflict, Change { path, old, new }: Change) -> Result<()> {
        // A socket's file is of no use without its server.
        let [old, new] = [old, new].map(|node| node.filter(|node| node.kind != Kind::Socket));
        let found = self.look(&path)?;
        let may_take =
            found != Found::Blocked && (!is_folder(found.mode()) || is_folder(new.as_ref().map(Node::st_mode)));
        match self.join(&path, old.as_ref(), found, new.as_ref())? {
            Joined::AsItIs => {}
            Joined::To(new) => self.edit(Edit { path, old_mode: found.mode(), new })?,
            Joined::Conflict if on_conflict == OnConflict::Take && may_take => {
                self.edit(Edit { path, old_mode: found.mode(), new })?
            }
            Joined::Conflict
                if on_conflict == OnConflict::Markers
                    && let Some(marked) = self.mark(&path, old.as_ref(), found, new.as_ref())? =>
            {
                self.edit(Edit { path, old_mode: found.mode(), new: Some(marked) })?
            }
            Joined::Conflict => self.plan.conflicts.push(path),
        }
        Ok(())
    }

    /// Our text file with conflict markers, and with our mode.
    fn mark(&mut self, path: &Path, old: Option<&Node>, found: Found, new: Option<&Node>) -> Result<Option<Node>> {
        let mode = found.mode().filter(|mode| FileType::from_raw_mode(*mode).is_file());
        let (Some(mode), Some(new), Some(theirs)) = (mode, new, new.and_then(Node::content)) else { return Ok(None) };
        let base = old.and_then(Node::content);
        let is_small = base.iter().chain([&theirs]).all(|content| content.size <= files::MAX_TEXT_BYTES);
        let Some(ours) = self.target.read(self.writer, path, files::MAX_TEXT_BYTES)?.filter(|_| is_small) else {
            return Ok(None);
        };
        let base = base.map(|base| base.read(self.writer)).transpose()?.unwrap_or_default();
        let Some((text, is_marked)) = files::with_markers(&base, &ours, &theirs.read(self.writer)?) else {
            return Ok(None);
        };
        self.plan.marked.extend(is_marked.then(|| path.to_owned()));
        let kind = Kind::File { content: Content::store(self.writer, &text)?, link: None };
        Ok(Some(Node { meta: Meta { mode: mode & 0o7777, ..new.meta.clone() }, kind }))
    }

    fn join(&mut self, path: &Path, old: Option<&Node>, found: Found, new: Option<&Node>) -> Result<Joined> {
        let holds = |node| self.target.holds(self.writer, path, found, node);
        let [was_folder, is_our_folder, is_their_folder] =
            [old.map(Node::st_mode), found.mode(), new.map(Node::st_mode)].map(is_folder);
        if old.is_none() && new.is_none() || holds(new)? || is_our_folder && is_their_folder && !was_folder {
            return Ok(Joined::AsItIs);
        }
        if found != Found::Blocked && holds(old)? || was_folder && is_our_folder && !is_their_folder {
            return Ok(Joined::To(new.cloned()));
        }
        let (Some(old), Some(mode), Some(new)) = (old, found.mode(), new) else { return Ok(Joined::Conflict) };
        let bits = self.target.permissions();
        let types = [old.st_mode(), mode, new.st_mode()].map(FileType::from_raw_mode);
        let merged_mode = files::pick(old.meta.mode & bits, mode & bits, new.meta.mode & bits);
        let Some(merged_mode) = merged_mode.filter(|_| types == [types[0]; 3]) else { return Ok(Joined::Conflict) };
        let Some(kind) = self.join_bytes(path, old, new)? else { return Ok(Joined::Conflict) };
        let merged = Node { meta: Meta { mode: merged_mode, ..new.meta.clone() }, kind };
        Ok(if self.target.holds(self.writer, path, found, Some(&merged))? {
            Joined::AsItIs
        } else {
            Joined::To(Some(merged))
        })
    }

    fn join_bytes(&mut self, path: &Path, old: &Node, new: &Node) -> Result<Option<Kind>> {
        if self.target.has_bytes_of(self.writer, path, old)? || self.target.has_bytes_of(self.writer, path, new)? {
            return Ok(Some(new.kind.clone()));
        }
        let Some((base, theirs)) = old.content().zip(new.content()) else { return Ok(None) };
        let merged = if base == theirs {
            self.target.read(self.writer, path, u64::MAX)?
        } else if base.size.max(theirs.size) <= files::MAX_TEXT_BYTES
            && let Some(ours) = self.target.read(self.writer, path, files::MAX_TEXT_BYTES)?
        {
            lines(&base.read(self.writer)?, &ours, &theirs.read(self.writer)?)
        } else {
            None
        };
        merged.map(|bytes| Ok(Kind::File { content: Content::store(self.writer, &bytes)?, link: None })).transpose()
    }

    fn edit(&mut self, edit: Edit) -> Result<()> {
        // A folder that we deleted comes back for what they added to it.
        if let Some(parent) = edit.path.parent().filter(|parent| parent.file_name().is_some())
            && edit.old_mode.is_none()
            && !self.new_folders.contains(parent)
            && self.look(parent)? == Found::Nothing
        {
            let new = directory::find(self.writer, self.source, parent)?;
            let plain = || Node::empty_folder(Meta { mode: 0o755, ..Meta::default() });
            let new = new.filter(|node| node.entries().is_some()).unwrap_or_else(plain);
            self.edit(Edit { path: parent.to_owned(), old_mode: None, new: Some(new) })?;
        }
        if edit.makes_a_folder() && !edit.was_a_folder() {
            self.new_folders.insert(edit.path.clone());
        }
        self.plan.edits.push(edit);
        Ok(())
    }

    /// A folder that they deleted stays for what we added to it.
    fn spare_folders_in_use(&mut self) -> Result<()> {
        let (mut removed, mut kept) = (HashSet::new(), Vec::new());
        for edit in std::mem::take(&mut self.plan.edits).into_iter().rev() {
            if edit.was_a_folder()
                && !edit.makes_a_folder()
                && !self
                    .target
                    .names(self.writer, &edit.path)?
                    .iter()
                    .all(|name| removed.contains(&edit.path.join(name)))
            {
                self.plan.conflicts.extend(edit.new.is_some().then_some(edit.path));
                continue;
            }
            removed.extend(edit.new.is_none().then(|| edit.path.clone()));
            kept.push(edit);
        }
        self.plan.edits.extend(kept.into_iter().rev());
        Ok(())
    }
}
