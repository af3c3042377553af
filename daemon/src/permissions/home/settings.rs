//! The settings of git and of the toolchains, of which a branch gets copies.

use std::path::{Path, PathBuf};

use super::scrub::{self, Syntax};
use super::{Survey, places, read_small};

/// Git's keys that name a file of patterns, or a text.
const GIT_FILES: [&str; 3] = ["attributesfile", "excludesfile", "template"];
const GIT_FOLDERS: [&str; 2] = ["hookspath", "templatedir"];
/// What a login shell reads first.
const PROFILES: [&str; 4] = [".profile", ".bash_profile", ".bash_login", ".zprofile"];

impl Survey<'_> {
    pub(super) fn copy_usual_settings(&mut self) {
        for (name, syntax) in places::SETTINGS {
            for path in self.places_of(name) {
                if let Some(text) = self.copy_settings(&path, *syntax, false) {
                    self.follow_settings(&path, &text, *syntax);
                }
            }
        }
        self.write_profile();
    }

    /// Keeps the file itself private, and gives the text that stands in for it. With `only_if_changed`, one that has
    /// nothing to take out is left as it is.
    pub(super) fn copy_settings(&mut self, path: &Path, syntax: Syntax, only_if_changed: bool) -> Option<String> {
        if !path.is_file() || self.copies.contains_key(path) {
            return None;
        }
        let trail = self.trail(path)?;
        let is_in_home = trail.links.iter().any(|(link, _)| self.folders.is_private(link));
        if !is_in_home && !self.folders.is_private(&trail.end) || self.hints.hides(&trail.end) {
            return None;
        }
        if self.hints.asked.iter().any(|asked| asked.canonicalize().is_ok_and(|asked| asked == trail.end)) {
            self.links.extend(trail.links);
            return None;
        }
        let original = read_small(&trail.end).filter(|_| !self.credentials.is_private(&trail.end));
        let text = original.as_deref().and_then(|text| scrub::scrub(text, syntax));
        if only_if_changed && text.is_some() && text == original {
            return None;
        }
        if self.folders.is_private(&trail.end) || !trail.end.starts_with(self.hints.project) {
            self.replaced.insert(trail.end);
        }
        self.copies.insert(path.to_owned(), text.clone()?);
        text
    }

    /// Shows the files and folders that the settings name.
    fn follow_settings(&mut self, path: &Path, text: &str, syntax: Syntax) {
        let home = self.hints.home.unwrap_or("/".as_ref());
        let place = |value: &str| match value.strip_prefix("~/").or(value.strip_prefix("${user.home}/")) {
            Some(rest) => home.join(rest),
            None => path.with_file_name(value),
        };
        let named = |keys: &[&str]| Vec::from_iter(keys.iter().flat_map(|key| scrub::values(text, key)).map(place));
        if syntax == Syntax::Git {
            for included in named(&["path"]) {
                if let Some(text) = self.copy_settings(&included, syntax, false) {
                    self.follow_settings(&included, &text, syntax);
                }
            }
            named(&GIT_FILES).iter().for_each(|file| drop(self.copy_settings(file, Syntax::Plain, false)));
            named(&GIT_FOLDERS).iter().for_each(|folder| self.show_folder(folder));
        } else if syntax == Syntax::Maven {
            let local = text.split("<localRepository>").nth(1).and_then(|rest| rest.split('<').next());
            local.into_iter().for_each(|folder| self.show_folder(&place(folder.trim())));
        } else if path.ends_with("go/env") {
            named(&["GOPATH"]).iter().for_each(|folder| self.show_folder(&folder.join("pkg")));
            named(&["GOMODCACHE", "GOCACHE"]).iter().for_each(|folder| self.show_folder(folder));
        } else if path.ends_with("environments.txt") {
            let environments = text.lines().map(PathBuf::from).filter(|folder| folder.join("conda-meta").is_dir());
            environments.for_each(|folder| self.show_folder(&folder));
        }
    }

    /// Agents run commands in login shells, for which `/etc/profile` may set `PATH` anew. The user's own profile would
    /// mend that, but it may export keys. So the branch gets one that only puts the folders back.
    fn write_profile(&mut self) {
        let Some(home) = self.hints.home.filter(|home| PROFILES.iter().any(|name| home.join(name).exists())) else {
            return;
        };
        let mut text = "# Made by coppice, in place of the profile that is private.\n".to_owned();
        for folder in self.path_folders().iter().rev().filter_map(|folder| folder.to_str()) {
            let quoted = format!("'{}'", folder.replace('\'', r"'\''"));
            text += &format!("case :$PATH: in *:{quoted}:*) ;; *) PATH={quoted}:$PATH ;; esac\n");
        }
        self.copies.entry(home.join(PROFILES[0])).or_insert(text);
    }
}
