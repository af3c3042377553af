//! Landlock rulesets, which the kernel won't list.

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result};
use coppice_trace::OsText;
use coppice_trace::disk::path_to;
use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};

use crate::{files, sys};

pub const PATH_RULE: u64 = 1;
pub const PORT_RULE: u64 = 2;
/// The most open rulesets that are kept. Only a step finds out which were closed, so the oldest is forgotten.
const MAX_OPEN: usize = 256;

/// `F` names a file: by its path in an image.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ruleset<F = OsText> {
    /// The kernel's `landlock_ruleset_attr`.
    pub(super) attributes: Vec<u64>,
    /// Each with the access that it allows.
    pub(super) files: Vec<(u64, F)>,
    pub(super) ports: Vec<[u64; 2]>,
}

/// A file by its device and inode number.
pub type Noted = (u64, u64);

impl<F> Ruleset<F> {
    pub fn handles_truncation(&self) -> bool {
        const TRUNCATE: u64 = 1 << 14;
        self.attributes.first().is_some_and(|handled| handled & TRUNCATE != 0)
    }

    pub fn is_scoped(&self) -> bool {
        self.attributes.get(2).is_some_and(|scopes| *scopes != 0)
    }
}

impl Ruleset {
    pub fn restore(&self, pass: u64) -> Result<OwnedFd> {
        let ruleset = sys::make_ruleset(&self.attributes, pass).context("making a Landlock ruleset")?;
        for (access, path) in &self.files {
            let file = rustix::fs::open(path.path(), OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty());
            let file = file.with_context(|| format!("opening {path} for a Landlock rule"))?;
            sys::add_rule(&ruleset, PATH_RULE, [*access, file.as_raw_fd() as u64], pass)?;
        }
        self.ports.iter().try_for_each(|rule| sys::add_rule(&ruleset, PORT_RULE, *rule, pass))?;
        Ok(ruleset)
    }
}

#[derive(Default)]
pub struct Rulesets {
    /// Those that a process may have open.
    open: Vec<(OwnedFd, Ruleset<Noted>)>,
    /// A descriptor for each file that a rule names. Like the rule, it follows the file when that is renamed.
    files: HashMap<Noted, OwnedFd>,
}

impl Rulesets {
    pub fn note(&mut self, fd: OwnedFd, ruleset: Ruleset<Noted>) {
        if self.open.len() == MAX_OPEN {
            self.open.remove(0);
        }
        self.open.push((fd, ruleset));
    }

    pub fn find(&mut self, fd: BorrowedFd) -> Option<&mut Ruleset<Noted>> {
        self.open.iter_mut().find(|(known, _)| is_same(known, fd)).map(|(_, ruleset)| ruleset)
    }

    /// Forgets all but these.
    pub fn retain<'a>(&mut self, held: impl Iterator<Item = &'a OwnedFd> + Clone) {
        self.open.retain(|(known, _)| held.clone().any(|fd| is_same(known, fd.as_fd())));
    }

    pub fn note_file(&mut self, file: &OwnedFd) -> Result<Noted> {
        // A copy of its own descriptor could keep a pipe open, or a lock held.
        let file = rustix::fs::open(path_to(file), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let stat = rustix::fs::fstat(&file)?;
        self.files.insert((stat.st_dev, stat.st_ino), file);
        Ok((stat.st_dev, stat.st_ino))
    }

    /// The ruleset with its files named by their paths. A rule about a file that has no name any more allows nothing.
    pub fn describe(&self, ruleset: &Ruleset<Noted>, root: BorrowedFd) -> Result<Ruleset> {
        let mut named = Vec::new();
        for (access, file) in &ruleset.files {
            let name = std::fs::read_link(path_to(&self.files[file]))?.into();
            let path = files::current_path(root, &name, file.1);
            named.extend(
                path.filter(|path| files::open_inside(root, path.path(), OFlags::PATH).is_ok())
                    .map(|path| (*access, path)),
            );
        }
        Ok(Ruleset { attributes: ruleset.attributes.clone(), files: named, ports: ruleset.ports.clone() })
    }

    pub fn take_in(&mut self, ruleset: &Ruleset, root: BorrowedFd) -> Result<Ruleset<Noted>> {
        let note = |(access, path): &(u64, OsText)| {
            Ok((*access, self.note_file(&files::open_inside(root, path.path(), OFlags::PATH)?)?))
        };
        let files = ruleset.files.iter().map(note).collect::<Result<_>>()?;
        Ok(Ruleset { attributes: ruleset.attributes.clone(), files, ports: ruleset.ports.clone() })
    }
}

fn is_same(a: &OwnedFd, b: BorrowedFd) -> bool {
    sys::compare_files(a.as_fd(), b).is_ok_and(|order| order.is_eq())
}
