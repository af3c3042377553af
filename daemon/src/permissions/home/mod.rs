//! Works out what a new branch sees of the home folders, which are private but for what its programs need.
//!
//! Installs and caches are shown as they are. Settings are copied into step 0 without their credentials, and so are
//! the links on the way to whatever is shown.

mod agent;
mod installs;
mod places;
mod project;
mod scrub;
mod settings;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::Result;
use coppice_policy::{View, Visibility, credentials_in};
use coppice_profiles::Setup;
use coppice_sandbox::is_store;
use coppice_trace::{Content, Id, Kind, Meta, Node, OsText, Writer, directory, disk};
use scrub::Syntax;

use crate::wording::first_few;

/// The folders of homes, on Linux and under WSL.
const ALL_HOMES: [&str; 2] = ["/home", "/mnt/c/Users"];
const FIRST_PERSONS_UID: u32 = 1000;
/// Where the project is a home folder, it keeps these of the entries that start with a dot.
const PROJECTS_OWN: [&str; 5] = [".git", ".gitattributes", ".github", ".gitignore", ".gitmodules"];
const MAX_SETTINGS_BYTES: u64 = 1 << 20;
const SCRIPT_BYTES: u64 = 4096;
const MAX_NEIGHBOURS: usize = 1000;
const MAX_NAMED: usize = 5;

/// All that says what a branch needs.
pub struct Hints<'a> {
    /// Empty if it is no folder of this host's.
    pub project: &'a Path,
    /// The folder in it that programs start in.
    pub start: &'a Path,
    pub home: Option<&'a Path>,
    pub env: &'a BTreeMap<String, OsText>,
    pub store: &'a Path,
    /// Further private folders.
    pub private: &'a [OsText],
    pub hidden: &'a [OsText],
    /// The read-only and writable paths, as they were named.
    pub asked: &'a [PathBuf],
    /// An agent, with its arguments.
    pub program: &'a [OsText],
    /// What its profile asks for.
    pub setup: Option<&'a Setup>,
}

impl<'a> Hints<'a> {
    /// Those of a user alone, with no project, agent or named path.
    pub fn of_user(home: Option<&'a Path>, env: &'a BTreeMap<String, OsText>, store: &'a Path) -> Self {
        let (project, start) = (Path::new(""), Path::new(""));
        Self { project, start, home, env, store, private: &[], hidden: &[], asked: &[], program: &[], setup: None }
    }

    fn hides(&self, path: &Path) -> bool {
        self.hidden.iter().any(|hidden| path.starts_with(hidden))
    }
}

#[derive(Default)]
pub struct Surveyed {
    pub view: View,
    pub seeds: Seeds,
    /// The git folders outside the project that its work trees belong to.
    pub repositories: Vec<OsText>,
    pub warnings: Vec<String>,
}

/// What step 0 has in private folders.
#[derive(Default)]
pub struct Seeds {
    links: BTreeMap<PathBuf, OsText>,
    files: BTreeMap<PathBuf, String>,
}

impl Seeds {
    pub fn add_to(&self, writer: &mut Writer, mut tree: Id, meta_of: &dyn Fn(&Path) -> Meta) -> Result<Id> {
        let coppice_trace::Owner { uid, gid } = coppice_trace::Owner::current();
        for (path, target) in &self.links {
            let Ok(stat) = rustix::fs::lstat(path) else { continue };
            let node = Node { meta: disk::basic_meta(&stat), kind: Kind::Symlink(target.clone()) };
            tree = directory::graft(writer, tree, path, node, meta_of)?;
        }
        for (path, text) in &self.files {
            let kind = Kind::File { content: Content::store(writer, text.as_bytes())?, link: None };
            let node = Node { meta: Meta { mode: 0o644, uid, gid, ..meta_of(path) }, kind };
            tree = directory::graft(writer, tree, path, node, meta_of)?;
        }
        Ok(tree)
    }
}

/// For a branch on the host's files.
pub fn survey(hints: Hints) -> Surveyed {
    let mut survey = Survey::new(hints);
    survey.show_toolchains();
    survey.copy_usual_settings();
    survey.path_folders().iter().for_each(|folder| survey.show_path_folder(folder));
    // The second word may be an interpreter's script.
    for program in survey.hints.program.iter().take(2).filter(|word| word.bytes().contains(&b'/')) {
        let program = survey.hints.start.join(program);
        if survey.is_the_users(&program) {
            survey.show_program(&program);
        }
    }
    survey.hints.setup.into_iter().for_each(|setup| survey.show_agents_files(setup));
    if survey.hints.project.is_absolute() {
        survey.walk_project();
    }
    survey.finish()
}

/// For a branch on an image, which gets nothing of the host's but its project.
pub fn survey_project(hints: Hints) -> Surveyed {
    let mut survey = Survey::new(hints);
    survey.walk_project();
    survey.withheld.clear();
    let mut surveyed = survey.finish();
    surveyed.seeds.links.clear();
    surveyed.seeds.files.retain(|path, _| surveyed.repositories.iter().any(|folder| path.starts_with(folder)));
    surveyed
}

fn name_of(path: &Path) -> Cow<'_, str> {
    path.file_name().unwrap_or_default().to_string_lossy()
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Only a regular file is opened, since a FIFO would wait.
fn read_up_to(path: &Path, most: u64) -> Option<Vec<u8>> {
    let stat = rustix::fs::stat(path).ok().filter(|stat| disk::file_type(stat).is_file())?;
    disk::check_access(rustix::fs::CWD, path.as_os_str(), &stat, rustix::fs::Access::READ_OK).ok()?;
    let (file, mut bytes) = (std::fs::File::open(path).ok()?, Vec::with_capacity(4096));
    file.take(most).read_to_end(&mut bytes).ok().map(|_| bytes)
}

fn read_small(path: &Path) -> Option<String> {
    let bytes = read_up_to(path, MAX_SETTINGS_BYTES).filter(|bytes| (bytes.len() as u64) < MAX_SETTINGS_BYTES)?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

/// The start of a script.
fn read_start(path: &Path) -> Option<String> {
    let bytes = read_up_to(path, SCRIPT_BYTES).filter(|bytes| bytes.starts_with(b"#!"))?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

/// The home folders of this account, of root and of every person in `/etc/passwd`.
fn homes_of_accounts() -> Vec<PathBuf> {
    let own = coppice_policy::account().map(|account| account.home);
    let accounts = std::fs::read_to_string("/etc/passwd").unwrap_or_default();
    let home_in = |line: &str| match Vec::from_iter(line.split(':'))[..] {
        [_, _, uid, _, _, home, ..] if uid.parse().is_ok_and(|uid: u32| uid == 0 || uid >= FIRST_PERSONS_UID) => {
            Some(PathBuf::from(home))
        }
        _ => None,
    };
    accounts.lines().filter_map(home_in).chain(own).chain(["/root".into()]).collect()
}

/// The paths that these folders also have, where their filesystem is mounted more than once.
fn mounted_elsewhere(folders: &BTreeSet<PathBuf>) -> Vec<PathBuf> {
    let Ok(mounts) = procfs::process::Process::myself().and_then(|own| own.mountinfo()) else { return Vec::new() };
    let aliases_of = |folder: &PathBuf| {
        let above = mounts.iter().filter(|mount| folder.starts_with(&mount.mount_point));
        let own = above.max_by_key(|mount| mount.mount_point.as_os_str().len())?;
        let inside = Path::new(&own.root).join(folder.strip_prefix(&own.mount_point).ok()?);
        let others = mounts.iter().filter(|mount| mount.majmin == own.majmin && mount.mnt_id != own.mnt_id);
        Some(others.filter_map(move |mount| Some(mount.mount_point.join(inside.strip_prefix(&mount.root).ok()?))))
    };
    folders.iter().filter_map(aliases_of).flatten().collect()
}

fn list(paths: &[&PathBuf]) -> String {
    first_few(paths.iter().map(|path| path.display().to_string()), MAX_NAMED)
}

/// Where a path leads, and each link on the way with its target.
struct Trail {
    end: PathBuf,
    links: Vec<(PathBuf, OsText)>,
}

struct Survey<'a> {
    hints: Hints<'a>,
    homes: BTreeSet<PathBuf>,
    /// The view before anything is shown.
    folders: Visibility,
    /// These are shown only if the user names them.
    credentials: Visibility,
    /// Settings for which a copy stands in.
    replaced: BTreeSet<PathBuf>,
    stores: BTreeSet<PathBuf>,
    /// What may be a secret in a folder that is shown unasked.
    doubtful: BTreeSet<PathBuf>,
    shown: BTreeSet<PathBuf>,
    repositories: BTreeSet<PathBuf>,
    /// What the project leads to, and isn't shown for that.
    withheld: BTreeSet<PathBuf>,
    links: BTreeMap<PathBuf, OsText>,
    /// By the path at which their programs look for them.
    copies: BTreeMap<PathBuf, String>,
    visited: HashSet<(Visit, PathBuf)>,
    known_links: HashMap<PathBuf, Option<OsText>>,
}

/// What has been done for a path, and needn't be again.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Visit {
    Listed,
    Named,
    Followed,
    Installed,
    Shown,
    Guarded,
}

impl<'a> Survey<'a> {
    fn new(hints: Hints<'a>) -> Self {
        let is_system = |folder: &Path| {
            places::SYSTEM.iter().any(|system| Path::new(system).starts_with(folder)) || super::is_system(folder)
        };
        let real = |folder: &Path| {
            let is_open = rustix::fs::access(folder, rustix::fs::Access::EXEC_OK).is_ok();
            folder
                .canonicalize()
                .ok()
                .filter(|real| folder.is_absolute() && is_open && real.is_dir() && !is_system(real))
        };
        let mut homes: BTreeSet<_> =
            homes_of_accounts().iter().map(AsRef::as_ref).chain(hints.home).filter_map(real).collect();
        homes.extend(mounted_elsewhere(&homes).iter().filter_map(|alias| real(alias)));
        let linked = hints.home.iter().flat_map(|home| places::GENERAL.iter().map(|name| home.join(name)));
        let more = ALL_HOMES.iter().map(PathBuf::from).chain(linked.filter(|folder| folder.is_symlink()));
        let more = more.chain(hints.private.iter().map(|folder| folder.path().to_owned()));
        let more = more.chain(hints.setup.iter().flat_map(|setup| setup.folders.clone()));
        let mut folders = Visibility::default();
        more.filter_map(|folder| real(&folder)).chain(homes.clone()).for_each(|folder| folders.make_private(folder));
        if hints.project.is_absolute() {
            folders.show(hints.project);
        }
        // Whoever works in their home folder means its documents, and not every program's state.
        if let Some(home) = hints.home.filter(|home| hints.project.is_absolute() && home.starts_with(hints.project)) {
            folders.show(home);
            let is_state = |path: &PathBuf| name_of(path).starts_with('.') && !PROJECTS_OWN.contains(&&*name_of(path));
            entries(home).filter(is_state).for_each(|path| folders.make_private(path));
        }
        let (credentials, replaced, stores, doubtful, shown, withheld, links, copies, visited, known_links) =
            Default::default();
        let mut survey = Self {
            hints,
            homes,
            folders,
            credentials,
            replaced,
            stores,
            doubtful,
            shown,
            repositories: BTreeSet::new(),
            withheld,
            links,
            copies,
            visited,
            known_links,
        };
        survey.note_credentials(Vec::from_iter(survey.hints.home.map(Path::to_owned)));
        let named = survey.hints.env.get("HOME").and_then(|home| survey.trail(home.path()));
        survey.links.extend(named.into_iter().flat_map(|trail| trail.links));
        survey
    }

    fn note_credentials(&mut self, homes: Vec<PathBuf>) {
        let moved = [".cargo/credentials", ".cargo/credentials.toml"].iter().flat_map(|name| self.places_of(name));
        for path in credentials_in(&homes, places::CREDENTIALS).into_iter().chain(Vec::from_iter(moved)) {
            // Someone who works inside such a folder means to show it.
            if !self.hints.project.starts_with(&path) {
                self.credentials.make_private(path);
            }
        }
    }

    fn is_first(&mut self, visit: Visit, path: &Path) -> bool {
        self.visited.insert((visit, path.to_owned()))
    }

    /// Where the branch's programs look for what is usually at this path in the home folder.
    fn places_of(&self, name: &str) -> Vec<PathBuf> {
        let moved = places::MOVED_BY.iter().filter_map(|(variable, usual)| {
            Some(self.hints.env.get(*variable)?.path().join(Path::new(name).strip_prefix(usual).ok()?))
        });
        self.hints.home.map(|home| home.join(name)).into_iter().chain(moved.filter(|path| path.is_absolute())).collect()
    }

    fn path_folders(&self) -> Vec<PathBuf> {
        let folders = self.hints.env.get("PATH").into_iter().flat_map(|path| std::env::split_paths(&**path));
        folders.filter(|folder| folder.is_absolute()).collect()
    }

    fn link_at(&mut self, path: &Path) -> Option<OsText> {
        if !self.known_links.contains_key(path) {
            self.known_links.insert(path.to_owned(), path.read_link().ok().map(Into::into));
        }
        self.known_links[path].clone()
    }

    /// `None` if it leads nowhere.
    fn trail(&mut self, path: &Path) -> Option<Trail> {
        let mut links = Vec::new();
        let end = directory::resolve(path, |path| {
            Ok(self.link_at(path).inspect(|target| links.push((path.to_owned(), target.clone()))))
        });
        end.ok().filter(|end| end.exists()).map(|end| Trail { end, links })
    }

    fn is_in_project(&self, path: &Path) -> bool {
        self.hints.project.is_absolute() && path.starts_with(self.hints.project) && !self.folders.is_private(path)
    }

    fn is_shown(&self, path: &Path) -> bool {
        path.ancestors().any(|above| self.shown.contains(above))
    }

    fn home_of<'p>(&self, path: &'p Path) -> Option<&'p Path> {
        let is_in_homes = |folder: &Path| ALL_HOMES.iter().any(|all| folder.parent() == Some(all.as_ref()));
        path.ancestors().find(|folder| self.homes.contains(*folder) || is_in_homes(folder))
    }

    /// Whether it holds too much to be taken for one program's.
    fn is_general(&self, folder: &Path) -> bool {
        match self.home_of(folder) {
            Some(home) => places::GENERAL.iter().any(|name| folder == home.join(name)),
            None => self.folders.private_root(folder) == Some(folder) || folder.parent().is_none(),
        }
    }

    fn finish(mut self) -> Surveyed {
        let mut asked = Vec::new();
        for path in self.hints.asked {
            if let Some(trail) = self.is_the_users(path).then(|| self.trail(path)).flatten() {
                self.links.extend(trail.links);
                asked.push(trail.end);
            }
        }
        // A rule about a folder further up, such as `--ro /`, is meant to protect.
        asked.retain(|path| {
            self.folders.is_private(path) || self.credentials.is_private(path) || self.replaced.contains(path)
        });
        // A variable such as `CODEX_HOME` can put a login in any folder.
        let folders = asked.iter().flat_map(|path| entries(path).take(MAX_NEIGHBOURS).chain([path.clone()]));
        for login in Vec::from_iter(folders.flat_map(|folder| coppice_profiles::refresh_tokens_in(&folder))) {
            self.credentials.make_private(login);
        }
        let others = self.shown.iter().chain(&asked).flat_map(|path| match self.home_of(path) {
            Some(home) => vec![home.to_owned()],
            None if ALL_HOMES.iter().any(|all| path == Path::new(all)) => entries(path).collect(),
            None => Vec::new(),
        });
        let mut others: BTreeSet<_> = others.collect();
        self.hints.home.inspect(|home| _ = others.remove(*home));
        self.note_credentials(others.into_iter().collect());
        if let Some(folder) = self.hints.store.parent().filter(|folder| !self.folders.is_private(folder)) {
            self.stores
                .extend(entries(folder).take(MAX_NEIGHBOURS).filter(|path| path != self.hints.store && is_store(path)));
        }

        let visibility = self.visibility(&asked);
        let (seeds, mut view) = (self.seeds(&visibility), visibility.view());
        view.copied = seeds.files.keys().map(|path| path.as_path().into()).collect();
        let mut repositories = Vec::from_iter(self.repositories.iter().map(|folder| OsText::from(&**folder)));
        repositories.dedup_by(|inner, outer| inner.path().starts_with(outer));
        Surveyed { warnings: self.warnings(&visibility, &view), view, seeds, repositories }
    }

    fn visibility(&self, asked: &[PathBuf]) -> Visibility {
        let mut visibility = self.folders.clone();
        let is_unasked = |path: &&PathBuf| !asked.iter().any(|asked| path.starts_with(asked));
        self.doubtful.iter().filter(is_unasked).for_each(|path| visibility.make_private(path));
        self.shown.iter().filter(|path| !self.credentials.is_private(path)).for_each(|path| visibility.show(path));
        let credentials = self.credentials.view().private;
        let firm = credentials.iter().map(OsText::path).chain(self.replaced.iter().map(AsRef::as_ref));
        firm.for_each(|path| visibility.make_private(path));
        asked.iter().for_each(|path| visibility.show(path));
        self.stores.iter().for_each(|path| visibility.make_private(path));
        visibility
    }

    fn seeds(&mut self, visibility: &Visibility) -> Seeds {
        let mut links = std::mem::take(&mut self.links);
        links.retain(|link, _| visibility.is_private(link) && !self.hints.hides(link));
        let mut files = BTreeMap::new();
        for (path, text) in std::mem::take(&mut self.copies) {
            // Only the links that the branch has are on the way.
            let link_at = |path: &Path| {
                Ok(self.link_at(path).filter(|_| links.contains_key(path) || !visibility.is_private(path)))
            };
            let folder = path.parent().and_then(|folder| directory::resolve(folder, link_at).ok());
            let Some(place) = folder.zip(path.file_name()).map(|(folder, name)| folder.join(name)) else { continue };
            if visibility.is_private(&place) && !self.hints.hides(&place) {
                links.remove(&place);
                files.insert(place, text);
            }
        }
        Seeds { links, files }
    }

    fn warnings(&self, visibility: &Visibility, view: &View) -> Vec<String> {
        let withheld = Vec::from_iter(self.withheld.iter().filter(|path| visibility.is_private(path)));
        let is_left_out = |path: &PathBuf| {
            self.hints.project.is_absolute() && path.starts_with(self.hints.project) && path.symlink_metadata().is_ok()
        };
        let left_out = Vec::from_iter(view.private.iter().map(|path| path.path().to_owned()).filter(is_left_out));
        let warnings = [
            (withheld, "the project leads to what is private"),
            (left_out.iter().collect(), "the project has a home folder or a store in it, and these are left out"),
        ];
        let warnings = warnings.into_iter().filter(|(paths, _)| !paths.is_empty());
        warnings.map(|(paths, what)| format!("{what}: {}; --ro PATH shows a path", list(&paths))).collect()
    }
}
