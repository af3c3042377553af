//! What an agent's profile shows of the home folder, and what it keeps private.

use coppice_profiles::Setup;

use super::{Survey, entries};

impl Survey<'_> {
    pub(super) fn show_agents_files(&mut self, setup: &Setup) {
        let (project, asked) = (self.hints.project, self.hints.asked);
        for path in setup.credentials.iter().filter_map(|path| path.canonicalize().ok()) {
            // Settings may hold a key, and then their copy stands in for them.
            let is_copied = setup.files.keys().any(|copied| copied.canonicalize().is_ok_and(|it| it == path));
            if !is_copied && !path.starts_with(project) {
                self.credentials.make_private(path);
            }
        }
        for path in setup.files.keys().filter_map(|path| path.canonicalize().ok()) {
            if self.folders.is_private(&path) && !asked.contains(&path) {
                self.replaced.insert(path);
            }
        }
        for folder in &setup.folders {
            let links = self.trail(folder).into_iter().flat_map(|trail| trail.links);
            self.links.extend(links);
        }
        for path in &setup.shown {
            self.show_folder(path);
            // Skills are often links into a folder of dotfiles.
            entries(path).filter(|entry| entry.is_symlink()).for_each(|link| self.show_folder(&link));
        }
        for program in &setup.programs {
            if self.is_the_users(program) {
                self.show_program(program);
            }
        }
    }
}
