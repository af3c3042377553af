//! `COPY` and `ADD`, which change a tree in the store and need no sandbox.

use std::io::{Read, Seek};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use coppice_trace::{Content, HardLink, Id, Kind, Meta, Node, OsText, Owner, Writer, directory};
use percent_encoding::percent_decode_str;
use url::Url;

use super::dockerfile::{self, Instruction};
use super::origin::{Entries, Origin, cleaned};
use super::words::{self, Scope};
use super::{Builder, State};
use crate::digest::Digest;
use crate::tree::Tree;
use crate::{Account, layer};

/// Enough to hold the first header of any archive.
const HEAD_BYTES: u64 = 512;

/// What Docker calls a download whose URL ends in no name.
const UNNAMED: &str = "__unnamed__";

/// One of an instruction's sources.
struct Copy {
    name: OsText,
    entries: Entries,
    may_unpack: bool,
}

/// Adds to a key all that counts about some entries. As in Docker, their times don't.
pub fn describe(entries: &Entries, key: &mut Vec<u8>) -> Result<()> {
    for (path, Node { meta, kind }) in entries {
        serde_json::to_writer(&mut *key, &(OsText::from(&**path), meta.mode, meta.uid, meta.gid, &meta.xattrs, kind))?;
    }
    Ok(())
}

pub fn file_of(writer: &mut Writer, text: &str, mode: u32) -> Result<Entries> {
    let kind = Kind::File { content: Content::store(writer, text.as_bytes())?, link: None };
    let mtime = (std::time::UNIX_EPOCH.elapsed()?.as_secs().cast_signed(), 0);
    Ok(vec![(PathBuf::new(), Node { meta: Meta { mode, mtime, ..Meta::default() }, kind })])
}

/// Makes the folders that are missing, for this owner.
pub fn make_folders(tree: &mut Tree, writer: &Writer, path: &Path, owner: Option<Owner>) -> Result<()> {
    let mut place = PathBuf::from("/");
    for name in directory::names(&tree.resolve(writer, path)?) {
        place.push(name);
        match tree.node(writer, &place)? {
            Some(node) => ensure!(node.entries().is_some(), "{} is no folder", place.display()),
            None => {
                tree.put(writer, &place, Node::empty_folder(Meta { mode: 0o755, ..Meta::default() }.owned_by(owner)))?
            }
        }
    }
    Ok(())
}

/// A folder that is at `top` already stays as it is, and gains the entries. `key` is unlike that of any other copy.
pub fn place(tree: &mut Tree, writer: &Writer, top: &Path, entries: Entries, key: Id) -> Result<()> {
    for (path, mut node) in entries {
        let is_top = path == Path::new("");
        let mut path = if is_top { top.to_owned() } else { top.join(path) };
        if node.entries().is_some() || is_top {
            path = tree.resolve(writer, &path)?;
        }
        match (tree.node(writer, &path)?.map(|old| old.entries().is_some()), node.entries().is_some()) {
            (Some(true), true) if is_top || path.parent().is_none() => continue,
            (Some(true), false) => bail!("{} is a folder, which a file can't replace", path.display()),
            (Some(false), true) => bail!("{} is a file, which a folder can't replace", path.display()),
            _ => {}
        }
        if let Kind::File { link: Some(link), .. } = &mut node.kind {
            *link = HardLink::new(format!("{key} {}", link.group).as_bytes(), 0);
        }
        tree.put(writer, &path, node)?;
    }
    Ok(())
}

/// What a file holds, if it is a tar archive. Like Docker, it goes by the bytes and not by the name.
fn unpacked(writer: &mut Writer, content: Content) -> Result<Option<Entries>> {
    let (mut file, mut head) = (tempfile::tempfile_in(writer.scratch())?, Vec::new());
    content.copy_to(writer, &mut file)?;
    file.rewind()?;
    let read = layer::decompressed(&file)?.0.take(HEAD_BYTES).read_to_end(&mut head);
    if read.is_err() || tar::Archive::new(&*head).entries()?.raw(true).next().is_none_or(|entry| entry.is_err()) {
        return Ok(None);
    }
    file.rewind()?;
    let (files, _) = layer::apply(layer::decompressed(&file)?.0, writer, directory::empty())?;
    Origin::Tree(files).read(writer, "/".as_ref()).map(Some)
}

/// As Docker reads `--chown`: a number without a group stands for both.
fn owner_in(writer: &Writer, files: Id, spec: &str) -> Result<Owner> {
    let Account { uid, gid, .. } = Account::find(writer, files, spec)?;
    Ok(Owner { uid, gid: spec.parse().unwrap_or(gid) })
}

impl Builder<'_> {
    pub(super) fn copy(&mut self, state: &mut State, instruction: &Instruction, scope: &Scope) -> Result<()> {
        let option = |name| instruction.options(name).last().map(|value| scope.expand(value)).transpose();
        let origin = self.origin(option("from")?.as_deref())?;
        let mut writer = self.store.writer();
        let owner = option("chown")?.map(|spec| owner_in(&writer, state.files, &spec)).transpose()?;
        let octal = |text: String| u32::from_str_radix(&text, 8).ok().filter(|mode| *mode <= 0o7777);
        let mode = option("chmod")?.map(|text| octal(text).context("--chmod takes only an octal mode")).transpose()?;

        let split = || words::split(&instruction.text, scope.escape).into_iter().map(str::to_owned).collect();
        let arguments = instruction.list().unwrap_or_else(split);
        let [sources @ .., target] = &arguments[..] else { bail!("it needs a source and a destination") };
        ensure!(!sources.is_empty(), "it needs a source and a destination");
        let checksum = option("checksum")?.map(Digest::try_from).transpose()?;
        let (mut copies, mut documents) = (Vec::<Copy>::new(), instruction.documents.iter());
        for source in sources {
            if let Some(document) = dockerfile::marker_in(source).and_then(|_| documents.next()) {
                let body =
                    if document.expands { scope.expand_document(&document.body)? } else { document.body.clone() };
                let entries = file_of(&mut writer, &body, 0o644)?;
                copies.push(Copy { name: document.name.as_str().into(), entries, may_unpack: false });
                continue;
            }
            let source = scope.expand(source)?;
            let is_add = instruction.keyword == "ADD";
            if source.contains("://") || source.starts_with("git@") {
                ensure!(is_add, "only ADD takes a URL");
                let url = Url::parse(&source).context("a git repository as a source isn't supported")?;
                let name = percent_decode_str(url.path().rsplit('/').next().unwrap_or_default()).decode_utf8()?;
                let name = Path::new(&*name).file_name().unwrap_or(UNNAMED.as_ref()).into();
                let entries = self.download(&url, checksum.as_ref(), instruction.line);
                let entries =
                    entries.with_context(|| format!("{}{}", url.origin().ascii_serialization(), url.path()))?;
                copies.push(Copy { name, entries, may_unpack: false });
                continue;
            }
            ensure!(checksum.is_none(), "--checksum is only for a URL");
            for path in origin.matching(&mut writer, &source)? {
                let (name, entries) = (path.file_name().unwrap_or_default().into(), origin.read(&mut writer, &path)?);
                copies.push(Copy { name, entries, may_unpack: is_add });
            }
        }

        let target = scope.expand(target)?;
        let names_a_folder = target.ends_with('/') || target == "." || target.ends_with("/.");
        let target = cleaned(Path::new(&state.workdir).join(target))?;
        let mut key = serde_json::to_vec(&("COPY", state.files, &target, names_a_folder, owner, mode))?;
        for Copy { name, entries, may_unpack } in &copies {
            serde_json::to_writer(&mut key, &(name, may_unpack))?;
            describe(entries, &mut key)?;
        }
        let key = Id::of(&key);
        self.edit(state, key, writer, |tree, writer| {
            let place_of_target = tree.resolve(writer, &target)?;
            let is_folder =
                names_a_folder || tree.node(writer, &place_of_target)?.is_some_and(|node| node.entries().is_some());
            let are_all_folders = copies.iter().all(|copy| copy.entries[0].1.entries().is_some());
            ensure!(
                is_folder || are_all_folders || copies.len() <= 1,
                "with several sources, the destination must end in /"
            );
            for (index, Copy { name, mut entries, may_unpack }) in copies.into_iter().enumerate() {
                let archive = entries[0].1.content().filter(|_| may_unpack).map(|content| unpacked(writer, content));
                let members = archive.transpose().with_context(|| name.to_string())?.flatten();
                // As in Docker, an archive's members keep their modes.
                let mode = mode.filter(|_| members.is_none());
                entries = members.unwrap_or(entries);
                for (_, node) in &mut entries {
                    let mode = mode.filter(|_| !matches!(node.kind, Kind::Symlink(_))).unwrap_or(node.meta.mode);
                    node.meta = Meta { mode, ..std::mem::take(&mut node.meta) }.owned_by(owner);
                }
                // Of a folder only the contents are copied, and not its mode or owner.
                let (top, folder) = match (entries[0].1.entries(), is_folder) {
                    (Some(_), _) => (target.clone(), &*target),
                    (None, true) => (target.join(&name), &*target),
                    (None, false) => (target.clone(), target.parent().unwrap_or(&target)),
                };
                make_folders(tree, writer, folder, owner)?;
                place(tree, writer, &top, entries, Id::of(format!("{key} {index}").as_bytes()))?;
            }
            Ok(())
        })
    }
}
