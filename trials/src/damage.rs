//! Flips or cuts stored bytes, each time in a fresh copy of one store.

use std::fs::{self, OpenOptions};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use coppice_runtime::{Error, api};
use fastrand::Rng;

use crate::disk::run;
use crate::mirror::{Company, Mirror};
use crate::model::Operation;
use crate::site::Site;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Part {
    Pack,
    Index,
    /// The index's write-ahead log, as a kill leaves it.
    Log,
    Layer,
}

/// Makes a history without discards or `gc`, so that every byte of a pack matters. Each branch ends with a step of its own.
fn build<'a>(site: &'a Site, random: &mut Rng) -> Result<Mirror<'a>> {
    let mut mirror = Mirror::new(site, "damage", Company::Steady, random.fork())?;
    while mirror.age() < 50 || mirror.world.branches.len() < 4 {
        let operation = mirror.choose(None);
        if !matches!(operation, Operation::Gc { .. } | Operation::Discard { .. }) {
            mirror.perform(&operation)?;
        }
    }
    for name in Vec::from_iter(mirror.world.branches.keys().cloned()) {
        mirror.perform(&Operation::look(&name))?;
    }
    site.kill().map(|()| mirror)
}

fn files_in(store: &Path, part: Part) -> Vec<(PathBuf, u64)> {
    let name = match part {
        Part::Pack => "packs",
        Part::Index => "index.db",
        Part::Log => "index.db-wal",
        Part::Layer => "layers",
    };
    let entries = walkdir::WalkDir::new(store.join(name)).sort_by_file_name().into_iter().flatten();
    let files = entries.filter(|entry| entry.file_type().is_file() && entry.file_name() != "boot");
    files
        .filter_map(|file| Some((file.path().to_owned(), file.metadata().ok()?.len())))
        .filter(|file| file.1 > 0)
        .collect()
}

/// Flips a bit of one file of that part, or cuts the file short, and says what it did.
fn harm(store: &Path, part: Part, random: &mut Rng) -> Result<String> {
    let (path, length) = random.choice(files_in(store, part)).context("there is no such file")?;
    let (file, bytes) = (OpenOptions::new().write(true).open(&path)?, fs::read(&path)?);
    // Most of a pack is memory pages and most of the index is empty, so the rest is aimed at too.
    let marks: [&[u8]; 4] = [br#"{"format":1"#, b"CPdr", b"CPim", b"damage-"];
    let mark = marks[if matches!(part, Part::Index | Part::Log) { 3 } else { random.usize(..3) }];
    let marked = Vec::from_iter((0..bytes.len()).filter(|at| bytes[*at..].starts_with(mark)));
    let at = match (random.u8(..10), random.choice(marked)) {
        (0, _) => random.u64(..length.min(48)),
        (1..6, Some(start)) => (start as u64 + random.u64(..130)).saturating_sub(40).min(length - 1),
        _ => random.u64(..length),
    };
    if random.u8(..4) == 0 {
        file.set_len(at)?;
        return Ok(format!("{} was cut to {at} of {length} bytes", path.display()));
    }
    let bit = random.u8(..8);
    file.write_all_at(&[bytes[at as usize] ^ 1 << bit], at)?;
    Ok(format!("bit {bit} of byte {at} in {} was flipped", path.display()))
}

fn names_damage(error: &anyhow::Error) -> bool {
    let hint = error.downcast_ref::<Error>().and_then(|error| error.hint.as_deref()).unwrap_or_default();
    format!("{error:#}").contains("damaged") || hint.contains("verify")
}

fn problems(site: &Site) -> Result<Vec<String>> {
    match site.start().and_then(|()| Ok(site.call(&api::Verify::new())?)) {
        Ok(verified) => Ok(verified.problems),
        Err(error) if names_damage(&error) => Ok(vec![error.to_string()]),
        Err(error) => Err(error),
    }
}

fn check_branch(mirror: &Mirror, name: &str) -> Result<()> {
    let (real, modelled) = (mirror.probe(name)?, &mirror.world.branches[name].live);
    ensure!(real == *modelled, "{name} came back wrong\n daemon: {real:?}\n  model: {modelled:?}");
    Ok(())
}

fn check_all(mirror: &Mirror) -> Result<()> {
    mirror.compare_branches()?;
    mirror.world.branches.keys().try_for_each(|name| check_branch(mirror, name))
}

fn after_pack(site: &Site, mirror: &Mirror) -> Result<()> {
    // Before `verify`, since a restore mustn't depend on that having run.
    site.start()?;
    let outcomes = Vec::from_iter(mirror.world.branches.keys().map(|name| (name, check_branch(mirror, name))));
    let problems = problems(site)?;
    ensure!(!problems.is_empty(), "verify found nothing");
    let listed = site.call(&api::ListBranches::new())?;
    for (name, outcome) in outcomes {
        let is_named = problems.iter().any(|problem| problem.starts_with(&format!("the branch {name} ")));
        match outcome {
            Ok(()) => site.tally.count("branch that went on"),
            Err(error) if is_named && names_damage(&error) => site.tally.count("branch that was named and refused"),
            Err(error) => bail!("{error:#}\nand verify said: {problems:#?}"),
        }
        ensure!(is_named || listed.iter().any(|branch| branch.name == *name), "{name} isn't listed");
    }
    // It has many of the same objects, and must rely on none that is damaged.
    site.create("afresh", &site.folder.join("damage"))?;
    let before = mirror.probe("afresh")?;
    site.kill().and_then(|()| site.start())?;
    ensure!(mirror.probe("afresh")? == before, "a new branch came back wrong");
    Ok(())
}

fn after_index(site: &Site, mirror: &Mirror) -> Result<()> {
    if !problems(site)?.is_empty() {
        // Whatever this makes of the damage, it must free nothing that a branch needs.
        let _ = site.collect_all();
        site.stop()?;
        fs::remove_file(site.store().join("index.db"))?;
        site.start().and_then(|()| site.verify()).context("after the index was rebuilt")?;
    }
    let was_rebuilt = site.call(&api::ListBranches::new())?.iter().any(|branch| branch.paused_because.is_some());
    for name in mirror.world.branches.keys().filter(|_| was_rebuilt) {
        site.call(&api::Resume::new(name))?;
    }
    site.tally.count(if was_rebuilt {
        "index or log that was named and rebuilt"
    } else {
        "index or log that was hit where no branch noticed"
    });
    check_all(mirror)
}

fn after_layer(site: &Site, mirror: &Mirror, is_label: bool) -> Result<()> {
    // A restore mustn't depend on `verify` having run, nor `verify` on a restore.
    let copy = site.folder.join("damaged");
    run(Command::new("cp").arg("-a").args([site.store(), &copy]))?;
    site.start().and_then(|()| check_all(mirror)).and_then(|()| site.stop())?;
    fs::remove_dir_all(site.store()).and_then(|()| fs::rename(copy, site.store()))?;
    let was_named = !problems(site)?.is_empty();
    // A label has a weight too, any value of which is as good.
    ensure!(was_named || is_label, "verify found nothing");
    site.tally.count(if was_named {
        "layer that was named and laid out again"
    } else {
        "layer whose label was hit and still read"
    });
    check_all(mirror).and_then(|()| site.verify())
}

pub fn inflict(site: &Site, count: u32, random: &mut Rng) -> Result<()> {
    let (mirror, pristine) = (build(site, random)?, site.folder.join("pristine"));
    fs::rename(site.store(), &pristine)?;
    // Overlayfs leaves folders there that their owner can't read.
    run(Command::new("chmod").args(["-R", "u+rwX", "live", "trash"]).current_dir(&pristine))?;
    fs::remove_dir_all(pristine.join("live"))?;
    for round in 0..count {
        run(Command::new("cp").arg("-a").args([&pristine, site.store()]))?;
        let part = [Part::Pack, Part::Index, Part::Layer, Part::Pack, Part::Log][round as usize % 5];
        if part == Part::Index {
            site.start().and_then(|()| site.stop())?;
        }
        if part == Part::Pack && random.bool() {
            fs::remove_dir_all(site.store().join("layers"))?;
        }
        let harm = harm(site.store(), part, random)?;
        match part {
            Part::Pack => after_pack(site, &mirror),
            Part::Index | Part::Log => after_index(site, &mirror),
            Part::Layer => after_layer(site, &mirror, harm.contains("/label ")),
        }
        .context(harm)?;
        site.tally.count(format!("{part:?} that was damaged").to_lowercase());
        site.stop()?;
        fs::remove_dir_all(site.store())?;
    }
    Ok(())
}
