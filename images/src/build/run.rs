//! `RUN`. What it mounts is put into the tree for the command, and taken out of the result.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use coppice_trace::{Id, Kind, Meta, Node, Writer, directory};

use super::dockerfile::{self, Instruction};
use super::origin::{Entries, Origin, cleaned};
use super::words::Scope;
use super::{Builder, State, copy};
use crate::tree::Tree;
use crate::{Unpacked, fittings};

/// A runtime provides these, so no image keeps what a command writes to them.
const RUNTIMES_FILES: [&str; 3] = ["/etc/hosts", "/etc/hostname", "/etc/resolv.conf"];
const SCRIPT: &str = "/.here-document";

/// A command of a build.
pub struct Run<'a> {
    /// With the environment, user and working directory that the command has.
    pub image: Unpacked,
    pub arguments: &'a [String],
    pub has_network: bool,
    /// The earlier trees from which the image's files were made, oldest first.
    pub lineage: &'a [Id],
}

/// What a command that succeeded has left.
pub struct Ran {
    pub files: Id,
    /// Whether more hosts might have changed that.
    pub lacked_hosts: bool,
}

struct Mount {
    target: PathBuf,
    entries: Entries,
    /// For a cache mount, the key under which its files are kept.
    cache: Option<Id>,
}

fn folder(meta: Meta) -> Entries {
    vec![(PathBuf::new(), Node::empty_folder(meta))]
}

/// Gives a path what it had in `before`, and removes the folders that were made only to hold it.
fn put_back(tree: &mut Tree, writer: &Writer, before: Id, path: &Path) -> Result<()> {
    tree.remove(writer, path)?;
    if let Some(node) = directory::find(writer, before, path)? {
        return tree.put(writer, path, node);
    }
    for above in path.ancestors().skip(1).filter(|above| above.parent().is_some()) {
        if directory::find(writer, before, above)?.is_none() && tree.is_empty_folder(writer, above)? {
            tree.remove(writer, above)?;
        }
    }
    Ok(())
}

impl Builder<'_> {
    fn mount(&mut self, state: &State, spec: &str, scope: &Scope) -> Result<Mount> {
        let spec = scope.expand(spec)?;
        let mut fields = BTreeMap::from_iter(spec.split(',').map(|field| field.split_once('=').unwrap_or((field, ""))));
        let mut take = |names: &[&'static str]| names.iter().filter_map(|name| fields.remove(name)).last();
        let kind = take(&["type"]).unwrap_or("bind");
        ensure!(["bind", "cache", "tmpfs"].contains(&kind), "--mount=type={kind} isn't supported");
        let target = take(&["target", "dst", "destination"]).context("a mount needs a target")?;
        let target = cleaned(Path::new(&state.workdir).join(target))?;
        let (source, from, id) = (take(&["source", "src"]), take(&["from"]), take(&["id"]));
        let mut number = |name, radix, usual| {
            take(&[name])
                .map_or(Ok(usual), |text| u32::from_str_radix(text, radix))
                .with_context(|| format!("its {name}"))
        };
        let meta = Meta {
            mode: number("mode", 8, 0o755)?,
            uid: number("uid", 10, 0)?,
            gid: number("gid", 10, 0)?,
            ..Meta::default()
        };
        // Each command has a copy, so these change nothing.
        take(&["sharing", "rw", "readwrite", "ro", "readonly", "size"]);
        if let Some((name, _)) = fields.pop_first() {
            bail!("a mount's {name:?} isn't supported");
        }
        ensure!(kind == "bind" || source.or(from).is_none(), "only a bind mount can have a source");

        let origin = self.origin(from)?;
        let mut writer = self.store.writer();
        let name = format!("cache {} {} {}", id.unwrap_or(&target.to_string_lossy()), meta.uid, meta.gid);
        let cache = (kind == "cache").then(|| Id::of(name.as_bytes()));
        let entries = match (kind, cache.and_then(|key| self.recall_cache(key))) {
            ("bind", _) => origin.read(&mut writer, &cleaned(source.unwrap_or("/"))?)?,
            ("tmpfs", _) => folder(Meta { mode: 0o1777, ..meta }),
            (_, Some(entries)) => {
                vec![(PathBuf::new(), Node { meta, kind: Kind::Directory { entries, opaque: false } })]
            }
            (_, None) => folder(meta),
        };
        if kind == "bind" && matches!(origin, Origin::Context(_)) {
            writer.commit_lazily(|_| Ok(()))?;
        }
        let target = directory::follow(self.store, state.files, &target)?.0;
        ensure!(target.parent().is_some(), "nothing can be mounted on /");
        Ok(Mount { target, entries, cache })
    }

    fn arguments(&self, state: &State, instruction: &Instruction, mounts: &mut Vec<Mount>) -> Result<Vec<String>> {
        if let Some(list) = instruction.list() {
            ensure!(!list.is_empty(), "it names no program");
            return Ok(list);
        }
        let Instruction { text, documents, .. } = instruction;
        let is_all_document = dockerfile::marker_in(text).is_some_and(|marker| !marker.trim().contains([' ', '\t']));
        let script = match &documents[..] {
            [document] if is_all_document && document.body.starts_with("#!") => {
                let mut writer = self.store.writer();
                mounts.push(Mount {
                    target: SCRIPT.into(),
                    entries: copy::file_of(&mut writer, &document.body, 0o755)?,
                    cache: None,
                });
                writer.commit_lazily(|_| Ok(()))?;
                SCRIPT.to_owned()
            }
            [document] if is_all_document => document.body.clone(),
            _ => documents
                .iter()
                .fold(text.clone(), |script, document| format!("{script}\n{}{}", document.body, document.name)),
        };
        Ok(state.in_shell(script))
    }

    pub(super) fn run(&mut self, state: &mut State, instruction: &Instruction, scope: &Scope) -> Result<()> {
        let has_network = match instruction.options("network").last() {
            None | Some("default") => true,
            Some("none") => false,
            Some(other) => bail!("--network={other} isn't supported"),
        };
        let mut mounts =
            instruction.options("mount").map(|spec| self.mount(state, spec, scope)).collect::<Result<Vec<_>>>()?;
        let arguments = self.arguments(state, instruction, &mut mounts)?;
        mounts.sort_by(|a, b| a.target.cmp(&b.target));
        let State { files, user, workdir, .. } = &*state;
        let mut key =
            serde_json::to_vec(&(&arguments, files, &scope.variables, user, workdir, has_network, self.has_users))?;
        for Mount { target, entries, cache } in &mounts {
            serde_json::to_writer(&mut key, &(target.to_string_lossy(), cache))?;
            cache.is_none().then(|| copy::describe(entries, &mut key)).transpose()?;
        }
        let key = Id::of(&key);
        // `apt-get update` succeeds without a network. Such a result must not outlive a change of hosts.
        let key_with_hosts = Id::of(&serde_json::to_vec(&(key, self.build.hosts))?);
        if self.recall(state, key) || self.recall(state, key_with_hosts) {
            return Ok(());
        }

        let (mut tree, mut writer) = (Tree::of(state.files), self.store.writer());
        fittings::add(&mut tree, &mut writer, std::slice::from_ref(&state.workdir))?;
        for Mount { target, entries, .. } in &mut mounts {
            tree.remove(&writer, target)?;
            copy::place(&mut tree, &writer, target, std::mem::take(entries), key)?;
        }
        let files = tree.save(&mut writer)?;
        writer.commit_lazily(|_| Ok(()))?;
        let env = scope.variables.iter().map(|(name, value)| format!("{name}={value}")).collect();
        let image = Unpacked { env, ..state.image(files) };
        let after = self.host.run(Run { image, arguments: &arguments, has_network, lineage: &state.lineage });
        let Ran { files: after, lacked_hosts } =
            after.inspect_err(|_| self.failed = Some(State { files, ..state.clone() }))?;
        state.lineage.extend([files, after]);

        for mount in &mounts {
            let entries = directory::find(self.store, after, &mount.target)?.and_then(|node| node.entries());
            mount.cache.zip(entries).into_iter().for_each(|(key, files)| self.keep(key, files));
        }
        let (before, key) = (state.files, if lacked_hosts { key_with_hosts } else { key });
        self.edit(state, key, self.store.writer(), |tree, writer| {
            *tree = Tree::of(after);
            let targets = mounts.iter().rev().map(|mount| &*mount.target);
            let mut paths = targets.chain(RUNTIMES_FILES.map(Path::new));
            paths.try_for_each(|path| put_back(tree, writer, before, path))
        })
    }
}
