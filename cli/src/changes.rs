//! The commands that compare files, and move them between branches and real folders.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, ValueEnum};
use coppice_runtime::api::{self, Change, Patch};
use coppice_runtime::{Client, OnConflict, OsText};

use crate::arguments::Format;
use crate::implied::{self, Fit};
use crate::output::{check_not_refused, print};
use crate::render::{self, counted, one_line};
use crate::updates::call;

fn texts(paths: Vec<PathBuf>) -> Vec<OsText> {
    paths.into_iter().map(Into::into).collect()
}

fn absolute(dir: Option<PathBuf>) -> io::Result<Option<OsText>> {
    dir.map(|dir| std::path::absolute(dir).map(Into::into)).transpose()
}

#[derive(Args)]
pub struct Diff {
    /// Unless FROM is given, it is step 0 of TO, or your folder at its last sync
    #[arg(value_name = "REV", num_args = 1..=2)]
    revs: Vec<String>,
    /// Only these, even if they are ignored or outside the project
    #[arg(value_name = "PATH", last = true)]
    paths: Vec<PathBuf>,
    /// Also show changes in git's own folder, in what it ignores, and outside the project
    #[arg(long)]
    all: bool,
    /// Count the changed lines of each file
    #[arg(long, conflicts_with_all = ["json", "name_status"])]
    stat: bool,
    /// List the paths, each with A, M or D
    #[arg(long, conflicts_with = "json")]
    name_status: bool,
    #[command(flatten)]
    format: Format,
}

impl Diff {
    pub fn run(self, client: &Client) -> Result<u8> {
        let Self { mut revs, paths, all, stat, name_status, format } = self;
        let mut request = api::Diff::new(implied::rev(client, revs.pop(), Fit::Any)?);
        request.from = revs.pop().map(|rev| implied::rev(client, Some(rev), Fit::Any)).transpose()?;
        request.paths = texts(paths);
        (request.with_patches, request.work_only) = (!format.json && !name_status, !all);
        request.with_binary_patches = request.with_patches && !stat && !io::stdout().is_terminal();
        let mut changes = call(client, &request)?;
        let left_out = (!all && !format.json).then(|| Change::keep_work(&mut changes)).flatten();
        let for_people = match (stat, name_status) {
            (true, _) => render::stat,
            (_, true) => render::name_status,
            _ => render::patches,
        };
        let status = print(format, &changes, for_people)?;
        let lacks_patch = |change: &&Change| change.patch == Some(Patch::Binary) && change.binary_patch.is_none();
        for change in changes.iter().filter(lacks_patch).filter(|_| request.with_binary_patches) {
            eprintln!("warning: {} is too large for a patch", one_line(&change.path));
        }
        left_out.inspect(|line| eprintln!("{}; --all shows them", one_line(line)));
        Ok(status)
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum Side {
    /// Leave the file that is there
    Keep,
    /// Take the file that is coming in
    Take,
    /// Write both versions of the lines, between git's markers
    Markers,
}

#[derive(Args)]
struct Settling {
    /// Settle each conflict in this way
    #[arg(long, value_name = "HOW")]
    on_conflict: Option<Side>,
    /// Settle the conflicts at and under this path of the project with the file that is there
    #[arg(long, value_name = "PATH")]
    keep: Vec<PathBuf>,
    /// Settle them with the file that is coming in
    #[arg(long, value_name = "PATH")]
    take: Vec<PathBuf>,
    /// Leave git's own folders as they are, and so bring no commits
    #[arg(long)]
    no_git: bool,
    /// Check and list the changes, and write nothing
    #[arg(long)]
    dry_run: bool,
}

impl Settling {
    /// As the requests have them: `on_conflict`, `keep`, `take`, `no_git` and `dry_run`.
    fn fields(self) -> (OnConflict, Vec<OsText>, Vec<OsText>, bool, bool) {
        let on_conflict = match self.on_conflict {
            None => OnConflict::Refuse,
            Some(Side::Keep) => OnConflict::Keep,
            Some(Side::Take) => OnConflict::Take,
            Some(Side::Markers) => OnConflict::Markers,
        };
        (on_conflict, texts(self.keep), texts(self.take), self.no_git, self.dry_run)
    }
}

#[derive(Args)]
pub struct Merge {
    from: String,
    into: String,
    /// Leave out what it changed elsewhere, such as in the home folder
    #[arg(long)]
    project_only: bool,
    #[command(flatten)]
    settling: Settling,
    #[command(flatten)]
    format: Format,
}

impl Merge {
    pub fn run(self, client: &Client) -> Result<u8> {
        let mut request = api::Merge::new(self.from, self.into);
        request.project_only = self.project_only;
        (request.on_conflict, request.keep, request.take, request.no_git, request.dry_run) = self.settling.fields();
        let merged = call(client, &request)?;
        check_not_refused(merged.refusal.as_ref())?;
        print(self.format, &[&merged], |out, _| render::merged(out, &request, &merged))
    }
}

#[derive(Args)]
pub struct Apply {
    rev: Option<String>,
    /// Make this git branch of its commits, and one more for the rest; your files, index and HEAD stay as they are
    #[arg(long = "branch", value_name = "NAME", conflicts_with_all = ["on_conflict", "keep", "no_git", "dry_run", "replace"])]
    git_branch: Option<String>,
    /// The message of that last commit
    #[arg(short, long, requires = "git_branch")]
    message: Option<String>,
    /// Write to this folder; it is needed where the project was in an image, or on another machine
    #[arg(long)]
    dir: Option<PathBuf>,
    /// Take back what other branches have applied, rather than join this with it
    #[arg(long)]
    replace: bool,
    #[command(flatten)]
    settling: Settling,
    #[command(flatten)]
    format: Format,
}

impl Apply {
    pub fn run(self, client: &Client) -> Result<u8> {
        let rev = implied::rev(client, self.rev, Fit::OfThisProject)?;
        if let Some(name) = self.git_branch {
            let mut request = api::MakeGitBranch::new(rev, name);
            (request.dir, request.message, request.env) = (absolute(self.dir)?, self.message, api::git_variables());
            request.take = self.settling.fields().2;
            return print(self.format, &[call(client, &request)?], |out, made| {
                let api::GitBranch { name, commit, commits, .. } = &made[0];
                writeln!(
                    out,
                    "Made the git branch {} at {commit:.10}, with {}",
                    one_line(name),
                    counted(*commits, "commit")
                )
            });
        }
        let mut request = api::Apply::new(rev);
        (request.dir, request.replace, request.env) = (absolute(self.dir)?, self.replace, api::git_variables());
        (request.on_conflict, request.keep, request.take, request.no_git, request.dry_run) = self.settling.fields();
        // If the daemon was killed half-way, the next one puts the folder right as it starts.
        let changes = call(client, &request).inspect_err(|_| drop(call(client, &api::Status::new())))?;
        print(self.format, &changes, |out, changes| render::applied(out, changes, request.dry_run))
    }
}

#[derive(Args)]
pub struct Sync {
    branch: Option<String>,
    /// Read this folder; it is needed where the project was in an image, or on another machine
    #[arg(long)]
    dir: Option<PathBuf>,
    #[command(flatten)]
    settling: Settling,
    #[command(flatten)]
    format: Format,
}

impl Sync {
    pub fn run(self, client: &Client) -> Result<u8> {
        let mut request = api::SyncFolder::new(implied::branch(client, self.branch, Fit::OfThisProject)?);
        request.dir = absolute(self.dir)?;
        (request.on_conflict, request.keep, request.take, request.no_git, request.dry_run) = self.settling.fields();
        let merged = call(client, &request)?;
        check_not_refused(merged.refusal.as_ref())?;
        print(self.format, &[&merged], |out, _| render::synced(out, &request, &merged))
    }
}

#[derive(Args)]
pub struct Checkout {
    rev: String,
    /// A new or empty folder outside the project
    dir: Option<PathBuf>,
    /// Until you interrupt it, keep the folder up with the branch, and put what you save there into the branch
    #[arg(long)]
    follow: bool,
    #[command(flatten)]
    format: Format,
}

impl Checkout {
    pub fn run(self, client: &Client) -> Result<u8> {
        let (rev, dir) = implied::pair(client, (self.rev, self.dir), "a folder", Fit::Any)?;
        let mut request = api::Checkout::new(&rev, std::path::absolute(&dir)?);
        request.follow = self.follow;
        let (rev, dir) = (one_line(&rev), one_line(&dir.to_string_lossy()));
        print(self.format, &call(client, &request)?, |out, _| writeln!(out, "Wrote {rev} to {dir}"))
    }
}
