//! Writes a part of a stored tree as a tar archive that is safe to unpack.

use std::io::Write;
use std::path::{Component, Path, PathBuf};

use anyhow::Result;
use coppice_trace::{Kind, Node, Objects, directory};
use globset::{Glob, GlobSet};
use tar::{EntryType, Header};

const BLOCK: u64 = 512;

/// Whether a link at `path` leads to something under the archive's top, whatever the links on its way.
fn stays_inside(path: &Path, target: &Path) -> bool {
    let ups = target.components().take_while(|part| matches!(part, Component::ParentDir | Component::CurDir));
    let rest_descends = target.components().skip(ups.clone().count()).all(|part| matches!(part, Component::Normal(_)));
    rest_descends && ups.filter(|part| *part == Component::ParentDir).count() < path.iter().count()
}

/// The entries of an archive, each folder before what is in it.
pub struct Export(Vec<(PathBuf, Node)>);

impl Export {
    /// `node` gets this name. Under it, what one of `excluded` matches is left out, as by tar's `--exclude`. So are links that
    /// lead out of it.
    pub fn of(objects: &impl Objects, (name, node): (&Path, Node), excluded: &[String]) -> Result<Self> {
        let mut patterns = GlobSet::builder();
        for pattern in excluded {
            patterns.add(Glob::new(pattern)?).add(Glob::new(&format!("**/{pattern}"))?);
        }
        let (patterns, mut entries, mut due) = (patterns.build()?, Vec::new(), vec![(PathBuf::new(), node)]);
        while let Some((path, node)) = due.pop() {
            if let Some(listing) = node.entries() {
                let inner = directory::list(objects, listing)?.into_iter().map(|(name, node)| (path.join(name), node));
                due.extend(inner.filter(|(path, _)| !patterns.is_match(Path::new(".").join(path))).rev());
            }
            if !matches!(&node.kind, Kind::Symlink(target) if !stays_inside(&path, target.path())) {
                entries.push((PathBuf::from_iter(name.iter().chain(&path)), node));
            }
        }
        Ok(Self(entries))
    }

    /// Without FIFOs and sockets. Nothing has an owner or a set-id bit, and only its owner may write to it.
    pub fn write(self, objects: &impl Objects, out: impl Write) -> Result<()> {
        let mut archive = tar::Builder::new(out);
        for (place, Node { meta, kind }) in self.0 {
            let mut header = Header::new_gnu();
            header.set_mode(meta.mode & 0o755 | 0o600);
            header.set_mtime(meta.mtime.0.max(0) as u64);
            header.set_size(0);
            header.set_uid(0);
            header.set_gid(0);
            match kind {
                Kind::Directory { .. } => {
                    header.set_entry_type(EntryType::Directory);
                    header.set_mode(0o755);
                    archive.append_data(&mut header, place, std::io::empty())?;
                }
                Kind::File { content, .. } => {
                    header.set_size(content.size);
                    // The header alone, since the bytes are written and can't be read.
                    archive.append_data(&mut header, place, std::io::empty())?;
                    content.copy_to(objects, archive.get_mut())?;
                    archive
                        .get_mut()
                        .write_all(&vec![0; (content.size.next_multiple_of(BLOCK) - content.size) as usize])?;
                }
                Kind::Symlink(target) => {
                    header.set_entry_type(EntryType::Symlink);
                    archive.append_link(&mut header, place, target.path())?;
                }
                _ => {}
            }
        }
        Ok(archive.into_inner()?.flush()?)
    }
}
