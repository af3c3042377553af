//! One daemon through many operations. What it holds between two histories must not grow.

use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, ensure};
use coppice_runtime::api;
use fastrand::Rng;

use crate::applier::Applier;
use crate::mirror::{Company, Mirror};
use crate::script;
use crate::site::Site;

const SAMPLES: u32 = 40;
/// Each with how much more than in the second quarter the last may have: caches fill, and idle threads come and go.
const GAUGES: [(&str, u64); 5] =
    [("descriptors", 12), ("threads", 4), ("processes", 2), ("KiB of memory", 4096), ("KiB on disk", 2048)];

fn sample(site: &Site) -> Result<[u64; 5]> {
    let daemon = site.collect_all().and_then(|_| site.daemon())?;
    let (status, children) = (daemon.status()?, daemon.tasks()?.flatten().flat_map(|task| task.children()).flatten());
    let entries = walkdir::WalkDir::new(site.store()).into_iter().flatten().flat_map(|entry| entry.metadata());
    let disk: u64 = entries.map(|entry| entry.blocks() / 2).sum();
    Ok([daemon.fd_count()? as u64, status.threads, children.count() as u64, status.rssanon.unwrap_or(0), disk])
}

/// Fills the daemon's caches. They are bounded, but random work would take a thousand operations to reach those bounds.
fn fill_caches(site: &Site) -> Result<()> {
    let name = "filler";
    site.create(name, &site.folder.join("soak"))?;
    for number in 0..20 {
        let mut fork = api::Fork::new(name, "brief");
        fork.permissions.gates.push(script::gate(&number.to_string()));
        site.exec(name, ":", String::new())?;
        site.call(&fork).and_then(|_| site.call(&api::Discard::new("brief")))?;
    }
    Ok(site.call(&api::Discard::new(name)).map(drop)?)
}

pub fn run(site: &Site, count: u32, random: &mut Rng) -> Result<()> {
    let (mut mirror, mut applier) = (Mirror::new(site, "soak", Company::Steady, random.fork())?, Applier::new(site)?);
    fill_caches(site)?;
    let mut samples = Vec::new();
    for done in 1..=count {
        if done % 20 == 0 {
            applier.advance().and_then(|()| applier.recover())?;
        } else {
            let operation = mirror.choose(None);
            let outcome = mirror.perform(&operation).and_then(|()| mirror.sometimes_replay());
            outcome.with_context(|| format!("after:\n{}", mirror.story()))?;
        }
        if done % (count / SAMPLES).clamp(25, 250) == 0 {
            site.verify().and_then(|()| mirror.renew())?;
            samples.push(sample(site)?);
        }
    }
    ensure!(samples.len() >= 4, "a soak takes at least 100 operations");
    let quarter = samples.len() / 4;
    for (index, (gauge, slack)) in GAUGES.into_iter().enumerate() {
        let values = Vec::from_iter(samples.iter().map(|sample| sample[index]));
        let [early, late] = [&values[quarter..][..quarter], &values[values.len() - quarter..]].map(|part| {
            let mut sorted = part.to_vec();
            *sorted.select_nth_unstable(quarter / 2).1
        });
        site.tally.add(format!("{gauge}, 2nd quarter"), early);
        site.tally.add(format!("{gauge}, 4th quarter"), late);
        ensure!(late <= early + slack, "the {gauge} grew: {values:?}");
    }
    Ok(())
}
