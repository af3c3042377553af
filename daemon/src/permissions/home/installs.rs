//! From a program to the install that it is part of, and to the programs that it needs in turn.
//!
//! Many tools keep a login beside their `bin`. So a folder is shown whole only if it is known to be just an install,
//! and of any other only the subfolders that programs are made of.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::{Survey, Visit, entries, name_of, places, read_small, read_start};

pub const PROGRAM_FOLDERS: &[&str] = &["bin", "sbin", "shims", "condabin", ".bin"];
/// What is shown beside `~/bin` and `~/.local/bin`, where `share` holds every program's data.
const LIBRARIES: &[&str] = &["include", "lib", "lib32", "lib64", "libexec"];
const OTHER_PARTS: &[&str] = &[
    "VERSION",
    "_internal",
    "bin",
    "dist",
    "jre",
    "man",
    "modules",
    "node_modules",
    "package.json",
    "plugins",
    "pyvenv.cfg",
    "resources",
    "runtime",
    "sbin",
    "share",
    "toolchains",
    "vendor",
    "versions",
];
/// A folder with one of these is just an install: of conda, a JDK, Go, Maven, Homebrew, Flutter, or pyenv and its like.
const MARKS: &[&str] = &["conda-meta", "lib/jrt-fs.jar", "pkg/tool", "bin/m2.conf", "Cellar", "bin/internal", "shims"];
/// Their programs come from the distribution, and need nothing from a home folder.
const SYSTEM_PATH: &[&str] = &["/bin", "/sbin", "/usr/bin", "/usr/sbin"];
const JAVASCRIPT: &[&str] = &["js", "cjs", "mjs", "ts"];
const OTHER_CODE: &[&str] = &["jar", "node", "py", "so"];
/// Each is a mount.
const MAX_SINGLE_FILES: usize = 100;
const MAX_SOURCE_ENTRIES: usize = 50_000;

pub fn is_executable(path: &Path) -> bool {
    path.metadata().is_ok_and(|found| found.is_file() && found.permissions().mode() & 0o111 != 0)
}

fn has_extension(path: &Path, any: &[&str]) -> bool {
    path.extension().is_some_and(|extension| any.iter().any(|known| extension == *known))
}

/// The program that a script's first line names.
pub fn interpreter_in(script: &str) -> Option<&Path> {
    script.lines().next()?.strip_prefix("#!")?.split_whitespace().next().map(Path::new)
}

/// The folders that a file in `site-packages` adds to Python's path, as `pip install -e` has it do.
pub fn sources_named_in(file: &Path) -> Vec<PathBuf> {
    let is_a_finder = name_of(file).starts_with("__editable__") && has_extension(file, &["py"]);
    let text = (is_a_finder || has_extension(file, &["pth", "egg-link"])).then(|| read_small(file)).flatten();
    let lines = text.iter().flat_map(|text| text.lines()).filter(|line| !is_a_finder || line.starts_with("MAPPING"));
    lines.flat_map(|line| line.split('\'')).filter(|word| word.starts_with('/')).map(PathBuf::from).collect()
}

fn sounds_secret(path: &Path) -> bool {
    const NAMES: &[&str] =
        &[".aws", ".env", ".envrc", ".netrc", ".npmrc", ".pypirc", ".secrets", ".ssh", ".yarnrc.yml"];
    const WORDS: &[&str] = &[
        "apikey",
        "auth",
        "cookies",
        "credential",
        "credentials",
        "creds",
        "key",
        "keys",
        "login",
        "oauth",
        "password",
        "passwords",
        "secret",
        "secrets",
        "token",
        "tokens",
    ];
    const DATA: &[&str] = &["bak", "cfg", "conf", "db", "ini", "json", "pem", "toml", "txt", "xml", "yaml", "yml"];
    let name = name_of(path).to_lowercase();
    let has_word = name.split(|c: char| !c.is_alphanumeric()).any(|word| WORDS.contains(&word));
    let is_data =
        || (path.extension().is_none() || has_extension(path, DATA)) && path.is_file() && !is_executable(path);
    NAMES.contains(&&*name)
        || name.starts_with(".env.")
        || has_extension(path, &["env", "key", "p12", "tfstate", "tfvars"]) && path.is_file()
        || has_word && is_data()
}

impl Survey<'_> {
    pub(super) fn show_toolchains(&mut self) {
        for name in places::TOOLCHAINS {
            self.places_of(name).iter().for_each(|folder| self.show_folder(folder));
        }
        for list in places::NAMING_TOOLS.iter().filter_map(|name| self.hints.env.get(*name)) {
            for path in std::env::split_paths(&**list) {
                match self.is_the_users(&path).then(|| path.canonicalize().ok()).flatten() {
                    Some(venv) if venv.join("pyvenv.cfg").exists() => self.show_install(&venv),
                    Some(_) => self.show_source(&path, false),
                    None => {}
                }
            }
        }
    }

    /// Whether the user has said where this leads. A path in the project leads wherever the project's author likes.
    pub(super) fn is_the_users(&mut self, path: &Path) -> bool {
        path.is_absolute()
            && self.trail(path).is_some_and(|trail| !trail.links.iter().any(|(link, _)| self.is_in_project(link)))
    }

    pub(super) fn show_path_folder(&mut self, named: &Path) {
        let Some(trail) = self.is_the_users(named).then(|| self.trail(named)).flatten() else { return };
        let folder = trail.end;
        self.links.extend(trail.links);
        if self.is_in_project(&folder) || !self.is_first(Visit::Listed, &folder) {
            return;
        }
        let (is_private, prefix) = (self.folders.is_private(&folder), folder.parent().unwrap_or(&folder));
        let is_bin = PROGRAM_FOLDERS.contains(&&*name_of(&folder));
        // Such as `~/.tool`, which would have the tool's state too.
        let is_mixed =
            self.is_general(&folder) || !is_bin && name_of(&folder).starts_with('.') && !self.is_shown(&folder);
        if is_private && !is_mixed {
            self.show_usual_around(&folder);
            self.show_folder(&folder);
            if is_bin {
                self.show_install(prefix);
            }
        }
        let is_self_contained = SYSTEM_PATH.iter().any(|system| folder == Path::new(system)) || self.is_marked(prefix);
        let mut singles = 0;
        for entry in std::fs::read_dir(&folder).into_iter().flatten().flatten() {
            let (path, is_link) = (entry.path(), entry.file_type().is_ok_and(|kind| kind.is_symlink()));
            if is_private && is_mixed {
                singles += usize::from(is_executable(&path));
                if singles <= MAX_SINGLE_FILES {
                    self.show_program(&path);
                }
            } else if is_link && self.leads_into_private(&path) {
                self.show_program(&path);
            } else if !is_self_contained && is_executable(&path) {
                self.follow_script(&path);
            }
        }
    }

    fn leads_into_private(&mut self, link: &Path) -> bool {
        // One to a neighbour leads where that does.
        self.link_at(link).is_some_and(|target| target.bytes().contains(&b'/'))
            && self.trail(link).is_some_and(|trail| {
                let mut paths = trail.links.iter().map(|(link, _)| link).chain([&trail.end]);
                paths.any(|path| self.folders.is_private(path))
            })
    }

    pub(super) fn show_program(&mut self, named: &Path) {
        let is_code = |path: &Path| is_executable(path) || has_extension(path, &[JAVASCRIPT, OTHER_CODE].concat());
        let Some(trail) = self.trail(named).filter(|trail| trail.end.is_file() && is_code(&trail.end)) else { return };
        // A venv's Python is a link, and is known by where that lies.
        let venvs = trail.links.iter().filter_map(|(link, _)| link.parent()?.parent());
        venvs.filter(|folder| folder.join("pyvenv.cfg").exists()).for_each(|venv| self.show_install(venv));
        let is_from_npm = trail.links.iter().any(|(link, _)| link.iter().any(|name| name == "node_modules"));
        self.links.extend(trail.links);
        let file = trail.end;
        if self.is_in_project(&file) || self.credentials.is_private(&file) || !self.is_first(Visit::Followed, &file) {
            return;
        }
        if self.folders.is_private(&file) {
            self.show_usual_around(&file);
            self.show_around(&file, is_from_npm || has_extension(&file, JAVASCRIPT));
        }
        self.follow_script(&file);
    }

    /// Shows a program's file, with what it is likely to load.
    fn show_around(&mut self, file: &Path, is_javascript: bool) {
        let Some(folder) = file.parent() else { return };
        let near = Vec::from_iter(folder.ancestors().take(4).take_while(|folder| !self.is_general(folder)));
        let is_a_release = |folder: &&Path| {
            let is_a_version = |part: &[u8]| part[0].is_ascii_digit() && part[1] == b'.' && part[2].is_ascii_digit();
            name_of(folder).as_bytes().windows(3).any(is_a_version) || name_of(folder) == "versions"
        };
        if let Some(modules) = folder.ancestors().filter(|folder| name_of(folder) == "node_modules").last() {
            self.show_folder(modules);
        } else if let Some(package) = near.iter().find(|folder| is_javascript && folder.join("package.json").exists()) {
            self.show_source(package, true);
        } else if PROGRAM_FOLDERS.contains(&&*name_of(folder)) {
            self.show_folder(folder);
            self.show_install(folder.parent().unwrap_or(folder));
        } else if near.iter().take(2).any(is_a_release) {
            self.show_folder(folder);
        } else if !near.is_empty() && !self.is_shown(file) {
            self.show_install(folder);
            let neighbours = entries(folder).filter(|path| has_extension(path, &[JAVASCRIPT, OTHER_CODE].concat()));
            neighbours.filter(|path| path.is_file()).take(MAX_SINGLE_FILES).for_each(|path| self.show_folder(&path));
        }
        if !self.is_shown(file) {
            self.shown.insert(file.to_owned());
        }
    }

    /// Follows a script to its interpreter, and a wrapper to the program that it hands its arguments to.
    fn follow_script(&mut self, file: &Path) {
        let Some(script) = read_start(file) else { return };
        let home = self.hints.home.unwrap_or("/".as_ref());
        let last_lines = script.lines().map(str::trim).filter(|line| {
            !line.starts_with('#') && (line.trim_start_matches('\'').starts_with("exec") || line.contains("\"$@\""))
        });
        let words = last_lines.flat_map(|line| line.split([' ', '\t'])).map(|word| word.replace(['"', '\''], ""));
        let place = |word: String| match ["~/", "$HOME/", "${HOME}/"].iter().find_map(|start| word.strip_prefix(start))
        {
            Some(rest) => home.join(rest),
            None => word.into(),
        };
        for program in interpreter_in(&script).map(Path::to_owned).into_iter().chain(words.map(place)) {
            if self.is_first(Visit::Named, &program) && self.is_the_users(&program) {
                self.show_program(&program);
            }
        }
    }

    /// Whether the folder is known to be just an install.
    pub(super) fn is_marked(&self, folder: &Path) -> bool {
        self.folders.is_private(folder)
            && !self.is_general(folder)
            && MARKS.iter().any(|mark| folder.join(mark).exists())
    }

    /// `prefix` is the folder that has a program's `bin`.
    pub(super) fn show_install(&mut self, prefix: &Path) {
        if !self.folders.is_private(prefix) || !self.is_first(Visit::Installed, prefix) {
            return;
        }
        if self.is_marked(prefix) || name_of(prefix) == "node_modules" {
            self.show_folder(prefix);
        } else if !self.is_shown(prefix) {
            let others = if self.is_general(prefix) { &[] } else { OTHER_PARTS };
            LIBRARIES.iter().chain(others).for_each(|part| self.show_folder(&prefix.join(part)));
        }
        if self.is_shown(prefix) {
            self.guard_install(prefix);
        } else if prefix.join("pyvenv.cfg").exists() {
            self.copy_settings(&prefix.join("pip.conf"), super::Syntax::Keys, false);
        }
        self.follow_libraries(prefix);
    }

    /// Follows an install to a venv's own Python, to what `pip install -e` has added, and to what `npm link` has.
    fn follow_libraries(&mut self, prefix: &Path) {
        let venv = read_small(&prefix.join("pyvenv.cfg")).unwrap_or_default();
        super::scrub::values(&venv, "home").for_each(|folder| self.show_path_folder(folder.as_ref()));
        let pythons = entries(&prefix.join("lib")).filter(|folder| name_of(folder).starts_with("python"));
        let files = pythons.flat_map(|folder| entries(&folder.join("site-packages")));
        files.flat_map(|file| sources_named_in(&file)).for_each(|source| self.show_source(&source, true));

        let in_scopes =
            |path: PathBuf| if name_of(&path).starts_with('@') { entries(&path).collect() } else { vec![path] };
        let packages = entries(&prefix.join("lib/node_modules")).flat_map(in_scopes);
        packages.filter(|package| package.is_symlink()).for_each(|package| self.show_source(&package, true));
    }

    /// Another user's toolchain is shown only if something leads into it.
    pub(super) fn show_usual_around(&mut self, path: &Path) {
        if let Some(toolchain) = self.usual_around(path).filter(|_| !self.is_shown(path)) {
            self.show_folder(&toolchain);
        }
    }

    pub(super) fn usual_around(&self, path: &Path) -> Option<PathBuf> {
        let home = self.home_of(path)?;
        places::TOOLCHAINS.iter().map(|name| home.join(name)).find(|toolchain| path.starts_with(toolchain))
    }

    /// Shows a folder or a file, unless it is a general one, without the credentials at its top.
    pub(super) fn show_folder(&mut self, named: &Path) {
        let Some(trail) = named.exists().then(|| self.trail(named)).flatten() else { return };
        let path = trail.end;
        if self.is_general(&path) || self.credentials.is_private(&path) {
            return;
        }
        self.links.extend(trail.links);
        if !self.folders.is_private(&path) || !self.is_first(Visit::Shown, &path) {
            return;
        }
        self.guard_install(&path);
        let shelves = places::SHELVES.iter().map(|shelf| path.join(shelf));
        let is_a_shelf = ["envs", "tools", "virtualenvs", ".virtualenvs"].contains(&&*name_of(&path));
        for install in shelves.chain(is_a_shelf.then(|| path.clone())).flat_map(|shelf| entries(&shelf)) {
            self.guard_install(&install);
        }
        self.shown.insert(path);
    }

    fn guard_install(&mut self, folder: &Path) {
        if folder.is_symlink() || !self.is_first(Visit::Guarded, folder) {
            return;
        }
        for path in entries(folder) {
            let below = |known: &&str| known.split('/').next() == Some(&name_of(&path));
            for (name, syntax) in places::SETTINGS_OF_AN_INSTALL.iter().filter(|(name, _)| below(name)) {
                self.copy_settings(&folder.join(name), *syntax, true);
            }
            let secrets = places::SECRETS_OF_AN_INSTALL.iter().filter(|name| below(name)).map(|name| folder.join(name));
            self.doubtful.extend(secrets.filter(|secret| secret.exists()));
            self.doubtful.extend(sounds_secret(&path).then_some(path));
        }
    }

    /// Shows a folder that someone works in, and that so may have secrets at any depth. Of a package, that leaves
    /// out whatever at its top starts with a dot.
    pub(super) fn show_source(&mut self, named: &Path, is_a_package: bool) {
        let was_shown = named.canonicalize().is_ok_and(|folder| self.is_shown(&folder));
        self.show_folder(named);
        let Some(folder) = named.canonicalize().ok().filter(|folder| !was_shown && self.shown.contains(folder)) else {
            return;
        };
        let mut walk = walkdir::WalkDir::new(&folder).min_depth(1).same_file_system(true).into_iter();
        for _ in 0..MAX_SOURCE_ENTRIES {
            let entry = match walk.next() {
                Some(Ok(entry)) => entry,
                Some(Err(_)) => continue,
                None => return,
            };
            let (path, name) = (entry.path(), name_of(entry.path()));
            let is_doubtful = is_a_package && (name == ".git" || entry.depth() == 1 && name.starts_with('.'))
                || ["secrets", "credentials"].contains(&&*name) && entry.depth() == 1
                || sounds_secret(path);
            if entry.file_type().is_dir() && (is_doubtful || ["node_modules", "site-packages"].contains(&&*name)) {
                walk.skip_current_dir();
            }
            self.doubtful.extend(is_doubtful.then(|| path.to_owned()));
        }
        // What can't be looked through isn't shown.
        if is_a_package {
            self.shown.remove(&folder);
            self.withheld.insert(folder);
        }
    }
}
