//! A client that rewrites a project in a branch and applies it, over and over. The real folder must always be one whole
//! generation of it, with that generation's git commit checked out.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use coppice_runtime::api;

use crate::site::Site;

const BRANCH: &str = "applier";
const GENERATIONS_PER_BRANCH: u32 = 12;

/// By path: the type and mode, and the text or target.
type Listing = BTreeMap<String, String>;

/// The project's files in one generation. From one to the next, files are edited, come and go, and change places with folders and links.
fn generation(number: u32) -> Listing {
    let (file, folder) = (format!("file 644 {number}"), |mode: u32| format!("folder {mode}"));
    let (own, [even, odd]) =
        (format!("only-{number}"), [number % 2, 1 - number % 2].map(|parity| format!("swap-{parity}")));
    let mut listing = Listing::from([
        ("same".to_owned(), "file 644 same".to_owned()),
        ("tool".to_owned(), format!("file {} tool", [644, 755][number as usize % 2])),
        ("link".to_owned(), format!("link 777 {number}")),
        ("edited".to_owned(), folder([755, 750][number as usize % 2])),
        (format!("{own}/deep"), folder(755)),
        (format!("{even}/inner"), file.clone()),
        (odd, file.clone()),
        (even, folder(755)),
    ]);
    listing.extend((0..30).map(|index| (format!("edited/{index}"), file.clone())));
    listing.extend((0..10).map(|index| (format!("{own}/deep/{index}"), file.clone())));
    listing.insert(own, folder(750));
    listing
}

/// Shell text that writes and commits a generation. It starts from nothing, so it can be run again.
fn script(listing: &Listing) -> String {
    let line = |(path, entry): (&String, &String)| match Vec::from_iter(entry.split(' '))[..] {
        ["folder", mode] => format!("mkdir -m {mode} {path}\n"),
        ["link", _, target] => format!("ln -s {target} {path}\n"),
        [_, "644", text] => format!("echo {text} >{path}\n"),
        [_, mode, text] => format!("echo {text} >{path}; chmod {mode} {path}\n"),
        _ => unreachable!("a generation has no other entries"),
    };
    // A command that a fault cut short may have left git's locks.
    let commit = "find .git -name '*.lock' -delete; git add -A
        git -c user.name=trial -c user.email= -c gc.auto=0 commit -qm generation --allow-empty";
    format!("rm -rf ./*\n{}{commit}", String::from_iter(listing.iter().map(line)))
}

pub struct Applier<'a> {
    site: &'a Site,
    project: PathBuf,
    /// The generation that the folder has, and the one at which the branch was started.
    applied: u32,
    first: u32,
    has_written_next: bool,
}

impl<'a> Applier<'a> {
    pub fn new(site: &'a Site) -> Result<Self> {
        let project = site.folder.join(BRANCH);
        fs::create_dir(&project)?;
        crate::disk::run(
            std::process::Command::new("bash")
                .args(["-ec", &format!("git init -q\n{}\nsync -f .", script(&generation(0)))])
                .current_dir(&project),
        )?;
        site.create(BRANCH, &project)?;
        Ok(Self { site, project, applied: 0, first: 0, has_written_next: false })
    }

    pub fn next_kind(&self) -> &'static str {
        if self.has_written_next { "apply" } else { "step" }
    }

    pub fn advance(&mut self) -> Result<()> {
        if !self.has_written_next {
            self.site.exec(BRANCH, &script(&generation(self.applied + 1)), String::new())?;
            self.has_written_next = true;
            return Ok(());
        }
        self.site.call(&api::Apply::new(BRANCH))?;
        (self.applied, self.has_written_next) = (self.applied + 1, false);
        self.site.tally.count("apply");
        Ok(())
    }

    fn listing(&self) -> Result<Listing> {
        let mut listing = Listing::new();
        for entry in
            walkdir::WalkDir::new(&self.project).min_depth(1).into_iter().filter_entry(|it| it.file_name() != ".git")
        {
            let (path, metadata) = entry.and_then(|entry| Ok((entry.path().to_owned(), entry.metadata()?)))?;
            let mode = metadata.permissions().mode() & 0o7777;
            let described = match metadata {
                _ if metadata.is_dir() => format!("folder {mode:o}"),
                _ if metadata.is_symlink() => format!("link {mode:o} {}", path.read_link()?.display()),
                _ => format!("file {mode:o} {}", fs::read_to_string(&path)?.trim_end()),
            };
            listing.insert(path.strip_prefix(&self.project)?.to_string_lossy().into_owned(), described);
        }
        Ok(listing)
    }

    /// Counts what a fault has left of an apply. Call it before the next daemon can undo that.
    pub fn note_disorder(&self) {
        let mut found = self.listing().unwrap_or_default();
        let count = found.len();
        found.retain(|path, _| !path.starts_with('.'));
        if ![self.applied, self.applied + 1].map(generation).contains(&found) {
            self.site.tally.count("apply that was cut with some files old and some new");
        } else if found.len() < count {
            self.site.tally.count("apply that was cut with its staging folder in place");
        }
    }

    /// Going back to step 0 starts from what the store believes was applied, so it conflicts if the folder has another.
    fn check_record(&self) -> Result<()> {
        let mut request = api::Apply::new(format!("{BRANCH}@0"));
        request.dry_run = true;
        let changes = self.site.call(&request)?;
        ensure!(changes.is_empty() == (self.applied == self.first), "step 0 is {} changes away", changes.len());
        Ok(())
    }

    pub fn recover(&mut self) -> Result<()> {
        let (found, old) = (self.listing()?, generation(self.applied));
        if self.has_written_next && found == generation(self.applied + 1) {
            (self.applied, self.has_written_next) = (self.applied + 1, false);
        } else {
            let odd = Vec::from_iter(found.iter().filter(|(path, now)| old.get(*path) != Some(now)));
            let missing = Vec::from_iter(old.keys().filter(|path| !found.contains_key(*path)));
            ensure!(
                found == old,
                "the folder isn't generation {}: it has {odd:?}, and lacks {missing:?}",
                self.applied
            );
        }
        self.check_record().with_context(|| format!("the folder isn't generation {} on record", self.applied))?;
        let check = "git fsck --no-dangling --no-progress; test -z \"$(git --no-optional-locks status -s; find .git -name '*.lock' | tee /dev/stderr)\"";
        crate::disk::run(std::process::Command::new("bash").args(["-ec", check]).current_dir(&self.project))
            .with_context(|| format!("the repository isn't that of generation {}", self.applied))?;
        if self.applied >= self.first + GENERATIONS_PER_BRANCH {
            self.site.call(&api::Discard::new(BRANCH))?;
            self.site.create(BRANCH, &self.project)?;
            (self.first, self.has_written_next) = (self.applied, false);
        }
        Ok(())
    }
}
