//! Takes a project folder into the store.

use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use anyhow::Result;
use coppice_sandbox::{Policy, Visibility};
use coppice_trace::{Id, Kind, MAX_DEPTH, Meta, Node, OsText, Writer, directory, disk};
use rustix::fs::CWD;

use crate::Error;
use crate::runtime::{Caller, progress};

pub struct Imported {
    pub node: Node,
    pub files: u64,
    pub bytes: u64,
}

struct Importer<'a, 'store> {
    writer: &'a mut Writer<'store>,
    policy: &'a Policy,
    visibility: &'a Visibility,
    left_out: &'a [OsText],
    caller: &'a dyn Caller,
    progress: &'a mut dyn FnMut(u64, Option<u64>),
    files: u64,
    bytes: u64,
}

pub fn import(
    writer: &mut Writer,
    policy: &Policy,
    (visibility, left_out): (&Visibility, &[OsText]),
    caller: &dyn Caller,
) -> Result<Imported> {
    let mut progress = progress(caller, "taking in files");
    let mut importer =
        Importer { writer, policy, visibility, left_out, caller, progress: &mut progress, files: 0, bytes: 0 };
    let project = policy.project.path();
    match importer.read(CWD, &policy.project, project, directory::names(project).count()) {
        Ok(Some(node)) => Ok(Imported { node, files: importer.files, bytes: importer.bytes }),
        Ok(None) => Err(Error::not_found(format!("the project folder {} is gone", policy.project)).into()),
        Err(error) if error.io_kind() == Some(ErrorKind::PermissionDenied) => {
            Err(Error::failed(format!("cannot take in {error}")).hint("leave it out with --hide PATH").into())
        }
        Err(error) => Err(anyhow::Error::from(error).context("cannot take in the project")),
    }
}

impl Importer<'_, '_> {
    /// `None` for what is left out, or was deleted meanwhile.
    fn read(
        &mut self,
        parent: BorrowedFd,
        name: &OsText,
        path: &Path,
        depth: usize,
    ) -> coppice_trace::Result<Option<Node>> {
        match self.read_existing(parent, name, path, depth) {
            Err(coppice_trace::Error::Io(error)) if error.kind() == ErrorKind::NotFound => Ok(None),
            Ok(node) => Ok(node.map(|node| Node { meta: node.meta.owned_by(self.policy.user()), ..node })),
            Err(error) => Err(error.at(path)),
        }
    }

    fn read_existing(
        &mut self,
        parent: BorrowedFd,
        name: &OsText,
        path: &Path,
        depth: usize,
    ) -> coppice_trace::Result<Option<Node>> {
        if self.caller.hung_up().has_rung() {
            return Err(std::io::Error::from(ErrorKind::Interrupted).into());
        }
        let is_private = self.visibility.is_private(path) && !self.visibility.shows_within(path);
        let is_left_out = self.left_out.iter().any(|left_out| left_out.path() == path);
        let Some(stat) = disk::stat(parent, name)?.filter(|_| !is_private && !is_left_out) else { return Ok(None) };
        let is_folder = disk::file_type(&stat).is_dir();
        // Only something to mount over goes into the store.
        if self.policy.hidden.iter().any(|hidden| hidden.path() == path) {
            let kind = match is_folder {
                true => Kind::Directory { entries: directory::empty(), opaque: false },
                false => Kind::File { content: coppice_trace::Content::store(self.writer, &[])?, link: None },
            };
            return Ok(Some(Node { meta: Meta { mode: 0, ..disk::basic_meta(&stat) }, kind }));
        }
        if !is_folder {
            let node = disk::read_leaf(self.writer, parent, name, &stat, Id::of(self.policy.project.bytes()))?;
            if node.is_none() {
                self.caller.warn(format!("left out the device {}", path.display()));
            }
            self.files += 1;
            self.bytes += node.as_ref().and_then(Node::content).map_or(0, |content| content.size);
            (self.progress)(self.files, None);
            return Ok(node);
        }
        if depth > MAX_DEPTH {
            return Err(coppice_trace::Error::TooDeep(path.to_owned()));
        }
        let folder = disk::open_directory(parent, name)?;
        let mut edits = Vec::new();
        for name in disk::names(&folder)? {
            let node = self.read(folder.as_fd(), &name, &path.join(&name), depth + 1)?;
            edits.push((name, node));
        }
        let entries = directory::update(self.writer, directory::empty(), edits)?;
        Ok(Some(Node { meta: disk::read_meta(&folder, &stat)?, kind: Kind::Directory { entries, opaque: false } }))
    }
}
