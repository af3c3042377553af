//! Directory listings. A large one is split by the hash of each name, so that changing one entry of
//! 50,000 rewrites a few small objects. The split depends on the names alone: equal listings have equal ids.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use crate::codec::{self, Encoding, Format};
use crate::{Error, Id, Kind, Meta, Node, Objects, OsText, Result, Writer};

const MAX_LEAF: usize = 128;
const FANOUT: usize = 16;
/// The kernel's limit.
const MAX_LINKS: usize = 40;

pub type Listing = BTreeMap<OsText, Node>;
/// New nodes by name; `None` removes the name.
pub type Edits = Vec<(OsText, Option<Node>)>;
/// A name with its node before and after.
pub type Difference = (OsText, Option<Node>, Option<Node>);

#[derive(Serialize, Deserialize)]
enum Shard {
    Leaf(Listing),
    /// One shard for each value of the next hex digit of a name's hash, with its number of entries.
    Split(Box<[(Id, u64); FANOUT]>),
}

impl Format for Shard {
    const NAME: &'static str = "directory";
    const VERSION: u32 = 1;
    const ENCODING: Encoding = Encoding::Binary(*b"CPdr");
}

/// The id of the listing without entries, which is known without being stored.
pub fn empty() -> Id {
    static EMPTY: LazyLock<Id> = LazyLock::new(|| Id::of(&codec::encode(&Shard::Leaf(Listing::new()))));
    *EMPTY
}

fn load(objects: &impl Objects, id: Id) -> Result<Shard> {
    if id == empty() {
        return Ok(Shard::Leaf(Listing::new()));
    }
    let shard = objects.load(id)?;
    // Names are joined to real paths, where any of these would lead elsewhere.
    let escapes = |name: &&OsText| matches!(name.bytes(), b"" | b"." | b"..") || name.bytes().contains(&b'/');
    match &shard {
        Shard::Leaf(listing) if let Some(name) = listing.keys().find(escapes) => {
            Err(Error::malformed(Shard::NAME, format!("it holds the name {name:?}")))
        }
        _ => Ok(shard),
    }
}

fn slot(name: &OsStr, depth: usize) -> usize {
    let byte = Id::of(name.as_bytes()).0[depth / 2 % 32];
    usize::from(if depth.is_multiple_of(2) { byte >> 4 } else { byte & 15 })
}

pub fn list(objects: &impl Objects, id: Id) -> Result<Listing> {
    flatten(objects, load(objects, id)?)
}

fn flatten(objects: &impl Objects, shard: Shard) -> Result<Listing> {
    match shard {
        Shard::Leaf(listing) => Ok(listing),
        Shard::Split(parts) => join(objects, &*parts),
    }
}

/// What one stored part of a listing names: further parts, or else nodes.
pub fn parts(objects: &impl Objects, id: Id) -> Result<(Vec<Id>, Listing)> {
    Ok(match load(objects, id)? {
        Shard::Leaf(listing) => (Vec::new(), listing),
        Shard::Split(parts) => (parts.iter().map(|(part, _)| *part).collect(), Listing::new()),
    })
}

fn join(objects: &impl Objects, parts: &[(Id, u64)]) -> Result<Listing> {
    let mut listing = Listing::new();
    for (part, _) in parts {
        listing.extend(list(objects, *part)?);
    }
    Ok(listing)
}

pub fn lookup(objects: &impl Objects, mut id: Id, name: &OsStr) -> Result<Option<Node>> {
    let mut depth = 0;
    loop {
        match load(objects, id)? {
            Shard::Leaf(mut listing) => return Ok(listing.remove(&name.into())),
            Shard::Split(parts) => id = parts[slot(name, depth)].0,
        }
        depth += 1;
    }
}

/// The nodes along `path`, as far as the tree has them. Links are not followed.
pub fn trail(objects: &impl Objects, root: Id, path: &Path) -> Result<Vec<Node>> {
    let mut nodes: Vec<Node> = Vec::new();
    for name in names(path) {
        let Some(parent) = nodes.last().map_or(Some(root), Node::entries) else { break };
        let Some(node) = lookup(objects, parent, name)? else { break };
        nodes.push(node);
    }
    Ok(nodes)
}

pub fn find(objects: &impl Objects, root: Id, path: &Path) -> Result<Option<Node>> {
    let mut nodes = trail(objects, root, path)?;
    Ok(if nodes.len() == names(path).count() { nodes.pop() } else { None })
}

/// Looks a path up as the kernel would, following links within the tree.
pub fn follow(objects: &impl Objects, tree: Id, path: &Path) -> Result<(PathBuf, Option<Node>)> {
    let found = resolve(path, |path| {
        Ok(find(objects, tree, path)?
            .and_then(|node| if let Kind::Symlink(target) = node.kind { Some(target) } else { None }))
    })?;
    find(objects, tree, &found).map(|node| (found, node))
}

/// Where a path leads. `link_at` gives the target of a link, and no link leads above the root.
pub fn resolve(path: &Path, mut link_at: impl FnMut(&Path) -> Result<Option<OsText>>) -> Result<PathBuf> {
    let (mut done, mut rest, mut links) = (PathBuf::from("/"), path.to_owned(), 0);
    loop {
        let mut parts = rest.components();
        let Some(part) = parts.next() else { return Ok(done) };
        let mut after = parts.as_path().to_owned();
        match part {
            Component::ParentDir => drop(done.pop()),
            Component::CurDir => {}
            part => done.push(part),
        }
        if let Some(target) = link_at(&done)? {
            links += 1;
            if links > MAX_LINKS {
                return Err(Error::TooManyLinks(path.to_owned()));
            }
            done.pop();
            after = target.path().join(after);
        }
        rest = after;
    }
}

/// The names that make up a path.
pub fn names(path: &Path) -> impl Iterator<Item = &OsStr> {
    path.components().filter(|part| !matches!(part, Component::RootDir | Component::CurDir)).map(Component::as_os_str)
}

pub fn update(writer: &mut Writer, id: Id, edits: Edits) -> Result<Id> {
    if edits.is_empty() { Ok(id) } else { update_shard(writer, id, edits, 0).map(|(id, _)| id) }
}

fn update_shard(writer: &mut Writer, id: Id, edits: Edits, depth: usize) -> Result<(Id, u64)> {
    match load(writer, id)? {
        Shard::Leaf(mut listing) => {
            for (name, node) in edits {
                match node {
                    Some(node) => listing.insert(name, node),
                    None => listing.remove(&name),
                };
            }
            if listing.len() <= MAX_LEAF {
                return save_leaf(writer, listing);
            }
            let edits = listing.into_iter().map(|(name, node)| (name, Some(node))).collect();
            update_parts(writer, [(empty(), 0); FANOUT], edits, depth)
        }
        Shard::Split(parts) => update_parts(writer, *parts, edits, depth),
    }
}

fn update_parts(writer: &mut Writer, mut parts: [(Id, u64); FANOUT], edits: Edits, depth: usize) -> Result<(Id, u64)> {
    let mut shares: [Edits; FANOUT] = Default::default();
    for edit in edits {
        shares[slot(&edit.0, depth)].push(edit);
    }
    for (part, share) in parts.iter_mut().zip(shares).filter(|(_, share)| !share.is_empty()) {
        *part = update_shard(writer, part.0, share, depth + 1)?;
    }
    let count = parts.iter().map(|(_, count)| count).sum();
    if count <= MAX_LEAF as u64 {
        let listing = join(writer, &parts)?;
        return save_leaf(writer, listing);
    }
    Ok((writer.save(&Shard::Split(Box::new(parts)))?, count))
}

fn save_leaf(writer: &mut Writer, listing: Listing) -> Result<(Id, u64)> {
    let count = listing.len() as u64;
    Ok((writer.save(&Shard::Leaf(listing))?, count))
}

/// Puts `node` at `path` and returns the new root. `meta_of` describes each directory that is missing on the way.
pub fn graft(writer: &mut Writer, root: Id, path: &Path, node: Node, meta_of: &dyn Fn(&Path) -> Meta) -> Result<Id> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
        return Ok(node.entries().unwrap_or(root));
    };
    let (meta, entries, opaque) = match find(writer, root, parent)? {
        _ if parent.parent().is_none() => (Meta::default(), root, false),
        Some(Node { meta, kind: Kind::Directory { entries, opaque } }) => (meta, entries, opaque),
        _ => (meta_of(parent), empty(), false),
    };
    let entries = update(writer, entries, vec![(name.into(), Some(node))])?;
    graft(writer, root, parent, Node { meta, kind: Kind::Directory { entries, opaque } }, meta_of)
}

/// The entries in which two listings differ, sorted by name.
pub fn differences(objects: &impl Objects, old: Id, new: Id) -> Result<Vec<Difference>> {
    if old == new {
        return Ok(Vec::new());
    }
    let mut found = Vec::new();
    match (load(objects, old)?, load(objects, new)?) {
        (Shard::Split(old), Shard::Split(new)) => {
            for (old, new) in old.iter().zip(*new) {
                found.extend(differences(objects, old.0, new.0)?);
            }
        }
        (old, new) => {
            let mut old = flatten(objects, old)?;
            for (name, node) in flatten(objects, new)? {
                let before = old.remove(&name);
                if before.as_ref() != Some(&node) {
                    found.push((name, before, Some(node)));
                }
            }
            found.extend(old.into_iter().map(|(name, node)| (name, Some(node), None)));
        }
    }
    found.sort_by(|a, b| a.0.cmp(&b.0));
    Ok(found)
}
