//! Reads a layer's entries, and applies them to the tree below.

use std::cell::LazyCell;
use std::collections::HashSet;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use coppice_trace::{Content, Id, Kind, Meta, Node, OsText, Writer, disk};
use tar::EntryType;

use crate::digest::{Checked, Counted};
use crate::manifest::{Blobs, Layer, Place};
use crate::sparse::Sparse;
use crate::tree::Tree;

const WHITEOUT: &[u8] = b".wh.";
/// After that prefix: nothing below shows through this folder.
const OPAQUE: &[u8] = b".wh..opq";
const MAX_NAME_BYTES: usize = 255;
const MAX_PATH_BYTES: usize = 4095;
const MAX_ENTRIES: usize = 10_000_000;
pub const BUFFER_BYTES: usize = 256 << 10;

enum Change {
    Put(Node),
    LinkTo(PathBuf),
    Remove,
    Empty,
}

/// A saved layer doesn't say how it is compressed, so its first bytes do. Also tells whether it was.
pub fn decompressed<'a>(source: impl Read + 'a) -> Result<(Box<dyn Read + 'a>, bool)> {
    let (mut source, mut start) = (source, Vec::new());
    source.by_ref().take(6).read_to_end(&mut start)?;
    let mut source = BufReader::with_capacity(BUFFER_BYTES, io::Cursor::new(start).chain(source));
    Ok(match source.fill_buf()? {
        [0x1f, 0x8b, ..] => (Box::new(flate2::bufread::MultiGzDecoder::new(source)), true),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => (Box::new(zstd::Decoder::with_buffer(source)?), true),
        b"\xfd7zXZ\0" => (Box::new(lzma_rust2::XzReader::new(source, true)), true),
        [b'B', b'Z', b'h', b'1'..=b'9', ..] => (Box::new(bzip2::bufread::MultiBzDecoder::new(source)), true),
        _ => (Box::new(source), false),
    })
}

/// Returns the tree with the layer on it, and the bytes of the layer's files.
pub fn fetch(
    blobs: &dyn Blobs,
    layer: &Layer,
    writer: &mut Writer,
    below: Id,
    progress: &mut dyn FnMut(u64) -> io::Result<()>,
) -> Result<(Id, u64)> {
    let (source, digest) = match &layer.place {
        Place::Blob(digest) => (blobs.blob(digest)?, Some(digest)),
        Place::File(path) => (blobs.file(path)?.with_context(|| format!("{} is missing", path.display()))?, None),
    };
    let mut counted = Counted::new(source.take(layer.size.map_or(u64::MAX, |size| size.saturating_add(1))), progress);
    let mut stored = Checked::new(&mut counted, digest);
    let applied = decompressed(&mut stored).and_then(|(plain, _)| {
        let mut plain = Checked::new(plain, Some(&layer.diff_id));
        match apply(&mut plain, writer, below) {
            Err(error) if is_the_stores(&error) => Err(error),
            applied => plain.verify().context("it is damaged").and(applied),
        }
    });
    if applied.as_ref().is_err_and(is_the_stores) {
        return applied;
    }
    // Damage shows first as all sorts of faults, and this names their cause.
    let verified = stored.verify().context("it is damaged");
    match (counted.failure, layer.size) {
        (Some(cause), _) => bail!(cause),
        (_, Some(size)) if counted.count < size => bail!("it is cut short, at {} of {size} bytes", counted.count),
        _ => verified.and(applied),
    }
}

/// Whether an error is the store's own, and so says nothing about the layer.
fn is_the_stores(error: &anyhow::Error) -> bool {
    use coppice_trace::Error::{File, OverQuota};
    matches!(error.downcast_ref(), Some(File { .. } | OverQuota(_)))
}

pub fn apply(source: impl Read, writer: &mut Writer, below: Id) -> Result<(Id, u64)> {
    let (mut archive, mut changes) = (tar::Archive::new(BufReader::with_capacity(BUFFER_BYTES, source)), Vec::new());
    for entry in archive.entries()? {
        let mut entry = entry.context("it is no tar archive")?;
        let name = entry.path()?.into_owned();
        let mut sparse = Sparse::of(&mut entry).with_context(|| format!("its entry {name:?}"))?;
        let name = sparse.as_mut().and_then(|sparse| sparse.name.take()).unwrap_or(name);
        changes.extend(read(&mut entry, &name, sparse, writer).with_context(|| format!("its entry {name:?}"))?);
        ensure!(changes.len() <= MAX_ENTRIES, "it has more than {MAX_ENTRIES} entries");
    }
    // Whiteouts hide only what is below, wherever in the layer they come.
    changes.sort_by_key(|(_, change)| !matches!(change, Change::Remove | Change::Empty));

    let (mut tree, mut bytes) = (Tree::of(below), 0);
    follow_links_to_whiteouts(&mut changes, &mut tree, writer)?;
    for (number, (path, change)) in changes.into_iter().enumerate() {
        let changed = match change {
            Change::Put(node) => {
                bytes += node.content().map_or(0, |content| content.size);
                tree.put(writer, &path, node)
            }
            Change::LinkTo(target) => tree.link(writer, &path, &target, &format!("{below} {number}")),
            Change::Remove => tree.remove(writer, &path),
            Change::Empty => tree.empty(writer, &path),
        };
        changed.with_context(|| format!("its entry {path:?}"))?;
    }
    Ok((tree.save(writer)?, bytes))
}

/// Resolves the links in the path of each whiteout, unless the layer is about to replace one of those links.
fn follow_links_to_whiteouts(changes: &mut [(PathBuf, Change)], tree: &mut Tree, writer: &Writer) -> Result<()> {
    let count = changes.partition_point(|(_, change)| matches!(change, Change::Remove | Change::Empty));
    let (whiteouts, rest) = changes.split_at_mut(count);
    let replaced = LazyCell::new(|| HashSet::<&Path>::from_iter(rest.iter().map(|(path, _)| &**path)));
    let is_link =
        |tree: &mut Tree, path: &Path| matches!(tree.node(writer, path), Ok(Some(Node { kind: Kind::Symlink(_), .. })));
    for (path, change) in whiteouts {
        let name = path.file_name().filter(|_| matches!(change, Change::Remove));
        let folder = name.and(path.parent()).unwrap_or(path);
        let mut place = tree.resolve(writer, folder)?;
        if place != folder && !folder.ancestors().any(|above| replaced.contains(above) && is_link(tree, above)) {
            place.extend(name);
            *path = place;
        }
    }
    Ok(())
}

fn inside(path: &Path) -> Result<PathBuf> {
    let (bytes, mut inside) = (path.as_os_str().as_encoded_bytes(), PathBuf::from("/"));
    ensure!(bytes.len() <= MAX_PATH_BYTES && !bytes.contains(&0), "it is no path that Linux takes");
    for part in path.components() {
        match part {
            Component::ParentDir => ensure!(inside.pop(), "it leads out of the image"),
            Component::Normal(name) if name.len() > MAX_NAME_BYTES => {
                bail!("it has a name of over {MAX_NAME_BYTES} bytes")
            }
            Component::Normal(name) => inside.push(name),
            _ => {}
        }
    }
    Ok(inside)
}

fn read(
    entry: &mut tar::Entry<impl Read>,
    name: &Path,
    sparse: Option<Sparse>,
    writer: &mut Writer,
) -> Result<Option<(PathBuf, Change)>> {
    let (path, kind) = (inside(name)?, entry.header().entry_type());
    let (Some(folder), Some(last)) = (path.parent(), path.file_name()) else { return Ok(None) };
    match last.as_encoded_bytes().strip_prefix(WHITEOUT) {
        Some(OPAQUE) => return Ok(Some((folder.to_owned(), Change::Empty))),
        Some(b"" | b"." | b"..") => bail!("it is a whiteout of no name"),
        Some(hidden) => return Ok(Some((folder.join(OsText::from_bytes(hidden)), Change::Remove))),
        None if kind == EntryType::XGlobalHeader => return Ok(None),
        None => {}
    }
    let target = || entry.link_name_bytes().map(OsText::from_bytes).filter(|target| !target.is_empty());
    // Before tar had a type for folders, their names said so.
    let is_old_folder = kind.is_file() && entry.path_bytes().ends_with(b"/");
    let kind = match kind {
        _ if kind.is_dir() || is_old_folder => {
            return Ok(Some((path, Change::Put(Node::empty_folder(meta_of(entry)?)))));
        }
        EntryType::Link => {
            return Ok(Some((path, Change::LinkTo(inside(target().context("it has no target")?.path())?))));
        }
        EntryType::Symlink => Kind::Symlink(
            target()
                .filter(|to| to.len() <= MAX_PATH_BYTES && !to.bytes().contains(&0))
                .context("it has no valid target")?,
        ),
        EntryType::Fifo => Kind::Fifo,
        // A branch has its own devices.
        EntryType::Char | EntryType::Block => return Ok(Some((path, Change::Remove))),
        _ if let Some(sparse) = sparse => Kind::File { content: sparse.store(&mut *entry, writer)?, link: None },
        _ => {
            let size = entry.size();
            Kind::File { content: Content::store_stream(writer, &mut *entry, size)?, link: None }
        }
    };
    Ok(Some((path, Change::Put(Node { meta: meta_of(entry)?, kind }))))
}

fn meta_of(entry: &mut tar::Entry<impl Read>) -> Result<Meta> {
    let mut xattrs = Vec::new();
    for extension in entry.pax_extensions()?.into_iter().flatten().flatten() {
        let name = extension.key_bytes().strip_prefix(b"SCHILY.xattr.").filter(|name| disk::belongs_to_the_file(name));
        xattrs.extend(name.map(|name| (OsText::from_bytes(name), extension.value_bytes().to_vec())));
    }
    xattrs.sort();
    // Some tools leave these blank.
    let (header, id) = (entry.header(), |id: io::Result<u64>| u32::try_from(id.unwrap_or(0)).context("its owner's id"));
    let mode = if header.entry_type() == EntryType::Symlink { 0o777 } else { header.mode()? & 0o7777 };
    let mtime = (header.mtime().unwrap_or(0).cast_signed(), 0);
    Ok(Meta { mode, uid: id(header.uid())?, gid: id(header.gid())?, mtime, xattrs })
}
