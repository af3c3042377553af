//! Real repositories for a rig.

use crate::Rig;

/// Shell text for the subject of the commit that `HEAD` is at, its branch, and the status.
pub const GIT_STATE: &str = "git log -1 --format=%s; git branch --show-current; git status -s";

impl Rig {
    /// Makes the project a repository on `trunk`, whose commit `start` has the files `a` and `b` of nine lines each.
    /// `more` runs before that commit.
    #[track_caller]
    pub fn repository(&self, more: &str) {
        self.host(&format!(
            "git config --global user.name Ada; git config --global user.email ada@example.org
            git config --global init.defaultBranch trunk; git config --global protocol.file.allow always
            git init -q; seq 9 | tee a b >/dev/null; {more}
            git add .; git commit -qm start"
        ));
    }

    /// Runs coppice, and gives all that it prints to standard error.
    #[track_caller]
    pub fn told(&self, line: &str) -> String {
        let finished = self.try_run(line);
        finished.ok();
        finished.stderr
    }

    /// Asserts that git finds nothing wrong with the project's repository.
    #[track_caller]
    pub fn fsck(&self) {
        assert_eq!(self.host("git fsck --no-dangling --strict 2>&1; find . -name '*.lock' -o -name '.coppice-*'"), "");
    }
}
