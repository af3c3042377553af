//! Where a build copies from: its context, or the files of a stage. No link and no `..` leads out of either.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use coppice_trace::{HardLink, Id, Kind, MAX_DEPTH, Meta, Node, OsText, Writer, directory, disk};
use globset::{GlobBuilder, GlobMatcher};
use rustix::fs::CWD;

/// The folder of a Dockerfile.
pub struct Context {
    folder: PathBuf,
    /// The patterns of `.dockerignore`, each with whether it takes in again what an earlier one left out.
    rules: Vec<(GlobMatcher, bool)>,
    /// The host's paths that are left out whatever the rules say.
    hidden: Vec<PathBuf>,
}

#[derive(Clone, Copy)]
pub enum Origin<'a> {
    Context(&'a Context),
    Tree(Id),
}

/// A file or folder under the empty path, and then all that is in it, parents first.
pub type Entries = Vec<(PathBuf, Node)>;

/// Absolute, and without `.` or `..`.
pub fn cleaned(path: impl AsRef<Path>) -> Result<PathBuf> {
    Ok(directory::resolve(&Path::new("/").join(path), |_| Ok(None))?)
}

/// Keeps the hard links among these entries, numbered by their places. An inode's number would spoil the cache.
fn relink(entries: &mut Entries) {
    let mut groups = HashMap::<u64, Vec<_>>::new();
    for (place, (_, node)) in (0..).zip(entries) {
        if let Kind::File { link, .. } = &mut node.kind
            && let Some(HardLink { group, .. }) = link.take()
        {
            groups.entry(group).or_default().push((place, link));
        }
    }
    for names in groups.into_values().filter(|names| names.len() > 1) {
        let group = names[0].0;
        names.into_iter().for_each(|(_, link)| *link = Some(HardLink { group, names: 0 }));
    }
}

/// As for Docker, braces are only text, and `**.log` reaches into every folder.
fn glob(pattern: &str) -> Result<GlobMatcher> {
    let deep = |part: &str| match part.strip_prefix("**") {
        Some(rest) if !rest.is_empty() => format!("**/*{rest}"),
        _ => part.to_owned(),
    };
    let pattern = Vec::from_iter(pattern.split('/').map(deep)).join("/").replace('{', r"\{").replace('}', r"\}");
    Ok(GlobBuilder::new(&pattern).literal_separator(true).backslash_escape(true).build()?.compile_matcher())
}

impl Context {
    /// With nothing ignored.
    pub fn whole(folder: &Path, hidden: &[PathBuf]) -> Self {
        // A hidden path that holds the whole folder hides it from the branch, but not from the build of its image.
        let inside = hidden.iter().filter(|path| *path != folder && path.starts_with(folder));
        Self { folder: folder.to_owned(), rules: Vec::new(), hidden: inside.cloned().collect() }
    }

    pub fn has(&self, path: &Path) -> bool {
        self.on_host(path).exists() && self.shows(path)
    }

    pub fn open(folder: &Path, dockerfile: &Path, hidden: &[PathBuf]) -> Result<Self> {
        let (mut rules, lists) =
            (Vec::new(), [dockerfile.with_added_extension("dockerignore"), folder.join(".dockerignore")]);
        if let Some(list) = lists.iter().find(|list| list.exists()) {
            let name = list.file_name().unwrap_or_default().display();
            let text = std::fs::read_to_string(list).with_context(|| format!("its {name}"))?;
            for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
                let (pattern, takes_in) = line.trim().strip_prefix('!').map_or((line, false), |rest| (rest, true));
                if !line.starts_with('#') && !pattern.trim().is_empty() {
                    let rule = glob(&cleaned(pattern.trim())?.to_string_lossy()[1..]);
                    rules.push((rule.with_context(|| format!("line {number} of its {name}"))?, takes_in));
                }
            }
        }
        Ok(Self { rules, ..Self::whole(folder, hidden) })
    }

    fn on_host(&self, path: &Path) -> PathBuf {
        self.folder.join(path.strip_prefix("/").unwrap_or(path))
    }

    /// The last rule that matches it or a folder above it decides. A folder stays for the sake of what is taken in again.
    fn shows(&self, path: &Path) -> bool {
        if self.hidden.iter().any(|hidden| self.on_host(path).starts_with(hidden)) {
            return false;
        }
        let ancestors =
            || path.ancestors().filter_map(|each| each.strip_prefix("/").ok()).filter(|each| *each != Path::new(""));
        let Some(last) = self.rules.iter().rposition(|(rule, _)| ancestors().any(|each| rule.is_match(each))) else {
            return true;
        };
        let shows_a_part = || self.names(path).is_ok_and(|names| !names.is_empty());
        self.rules[last].1 || self.rules[last..].iter().any(|(_, takes_in)| *takes_in) && shows_a_part()
    }

    fn names(&self, path: &Path) -> Result<Vec<OsText>> {
        let (place, mut names) = (self.on_host(path), Vec::new());
        if place.symlink_metadata().is_ok_and(|found| found.is_dir()) {
            for entry in std::fs::read_dir(&place).with_context(|| place.display().to_string())? {
                names.extend(Some(OsText::from(&*entry?.file_name())).filter(|name| self.shows(&path.join(name))));
            }
        }
        names.sort();
        Ok(names)
    }

    /// As root's, and with only its mode and time.
    fn node(&self, writer: &mut Writer, path: &Path) -> Result<Option<Node>> {
        let place = self.on_host(path);
        let stat = match rustix::fs::lstat(&place) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => return Ok(None),
            _ if !self.shows(path) => return Ok(None),
            stat => stat.with_context(|| place.display().to_string())?,
        };
        let meta = Meta { uid: 0, gid: 0, ..disk::basic_meta(&stat) };
        if disk::file_type(&stat).is_dir() {
            return Ok(Some(Node::empty_folder(meta)));
        }
        let read = disk::check_access(CWD, place.as_os_str(), &stat, rustix::fs::Access::READ_OK).map_err(Into::into);
        let node = read.and_then(|()| disk::read_leaf(writer, CWD, place.as_os_str(), &stat, directory::empty(), None));
        Ok(node
            .map_err(|error| error.at(&place))?
            .filter(|node| node.kind != Kind::Socket)
            .map(|node| Node { meta, ..node }))
    }
}

impl Origin<'_> {
    fn resolve(self, writer: &Writer, path: &Path) -> Result<PathBuf> {
        Ok(match self {
            Self::Tree(files) => directory::follow(writer, files, path)?.0,
            Self::Context(context) => directory::resolve(path, |path| {
                Ok(context.on_host(path).read_link().ok().filter(|_| context.shows(path)).map(Into::into))
            })?,
        })
    }

    fn node(self, writer: &mut Writer, path: &Path) -> Result<Option<Node>> {
        match self {
            Self::Context(context) => context.node(writer, path),
            Self::Tree(entries) if path.parent().is_none() => {
                let kind = Kind::Directory { entries, opaque: false };
                Ok(Some(Node { meta: Meta { mode: 0o755, ..Meta::default() }, kind }))
            }
            Self::Tree(files) => Ok(directory::find(writer, files, path)?),
        }
    }

    fn names(self, writer: &mut Writer, path: &Path) -> Result<Vec<OsText>> {
        if let Self::Context(context) = self {
            return context.names(path);
        }
        let Some(entries) = self.node(writer, path)?.and_then(|node| node.entries()) else { return Ok(Vec::new()) };
        Ok(directory::list(writer, entries)?.into_keys().collect())
    }

    /// The paths that a source stands for. One without wildcards stands for itself, whether or not it is there.
    pub fn matching(self, writer: &mut Writer, source: &str) -> Result<Vec<PathBuf>> {
        let (mut paths, mut is_pattern) = (vec![PathBuf::from("/")], false);
        for part in directory::names(&cleaned(source)?) {
            is_pattern |= part.to_string_lossy().contains(['*', '?', '[']);
            if !is_pattern {
                paths[0].push(part);
                continue;
            }
            let glob = glob(&part.to_string_lossy())?;
            for folder in std::mem::take(&mut paths) {
                let names = self.resolve(writer, &folder).and_then(|place| self.names(writer, &place))?;
                paths.extend(names.into_iter().filter(|name| glob.is_match(name)).map(|name| folder.join(name)));
            }
        }
        Ok(paths)
    }

    /// Follows a link at `path`, and none below it.
    pub fn read(self, writer: &mut Writer, path: &Path) -> Result<Entries> {
        let top = self.resolve(writer, path)?;
        let place = if matches!(self, Self::Context(_)) { "the context, or is ignored" } else { "its source" };
        let node = self.node(writer, &top)?.with_context(|| format!("{} isn't in {place}", path.display()))?;
        let (mut entries, mut due) = (Entries::new(), vec![(PathBuf::new(), node)]);
        while let Some((path, mut node)) = due.pop() {
            ensure!(path.iter().count() < MAX_DEPTH, "{} lies more than {MAX_DEPTH} folders deep", path.display());
            if let Some(listing) = node.entries() {
                let children = match self {
                    Self::Tree(_) => Vec::from_iter(directory::list(writer, listing)?),
                    Self::Context(context) => {
                        let folder = top.join(&path);
                        let read =
                            |name: OsText| Ok(context.node(writer, &folder.join(&name))?.map(|node| (name, node)));
                        context
                            .names(&folder)?
                            .into_iter()
                            .map(read)
                            .filter_map(Result::transpose)
                            .collect::<Result<_>>()?
                    }
                };
                due.extend(children.into_iter().map(|(name, node)| (path.join(name), node)));
                node = Node::empty_folder(node.meta);
            }
            entries.push((path, node));
        }
        relink(&mut entries);
        Ok(entries)
    }
}
