//! What many rollouts at once take of a machine, which says how many machines a cluster needs.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use coppice_runtime::api;

use crate::crowds::kibibytes_in_use;
use crate::images::make_image;
use crate::meta::scripted;
use crate::results::Bench;

const RUNS: usize = 200;
/// Long enough that all runs are alive at once.
const MODEL_SECONDS: &str = "3";
const TURNS: usize = 10;

/// The time for which all processors together have been busy, with any process.
fn busy_time() -> Result<Duration> {
    let text = std::fs::read_to_string("/proc/stat")?;
    let ticks: Vec<f64> = text.split_whitespace().skip(1).take(7).map(str::parse).collect::<Result<_, _>>()?;
    let [user, nice, system, _idle, _waiting, hard, soft] = ticks[..] else { anyhow::bail!("/proc/stat is short") };
    Ok(Duration::from_secs_f64((user + nice + system + hard + soft) / rustix::param::clock_ticks_per_second() as f64))
}

/// Also gives the most KiB that were added to the memory in use meanwhile.
pub fn with_peak<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let (before, is_done) = (kibibytes_in_use()?, AtomicBool::new(false));
    std::thread::scope(|scope| {
        let watcher = scope.spawn(|| {
            let mut most = before;
            while !is_done.load(Ordering::Relaxed) {
                most = most.max(kibibytes_in_use().unwrap_or(0.0));
                std::thread::sleep(Duration::from_millis(200));
            }
            most
        });
        let done = work();
        is_done.store(true, Ordering::Relaxed);
        Ok((done?, watcher.join().expect("it only reads") - before))
    })
}

pub fn measure(bench: &mut Bench, scratch: &Path) {
    let (mut memory, mut disk) = (Vec::new(), Vec::new());
    bench.row(&format!("node/processor time for each turn of {RUNS} runs at once"), 10, || {
        Ok(|| {
            let (lab, _model) = scripted(scratch, MODEL_SECONDS)?;
            let image = api::Image::new(make_image(scratch, 0)?.to_string_lossy());
            lab.subject.client.call(&api::AddImage::new(image.clone()))?;
            let (mut request, mut collect) = (lab.request(TURNS, (RUNS, 0), RUNS), api::Collect::new());
            // Without siblings to fork, a root would otherwise keep no processes.
            (request.agent.sandbox.image, request.keep, collect.dry_run) = (Some(image), true, true);
            let stored = || lab.subject.client.call(&collect).map(|collected| collected.before.steps);
            let (bytes, time) = (stored()?, busy_time()?);
            let ((done, _), added) = with_peak(|| lab.roll_out(&request))?;
            let time = busy_time()? - time;
            memory.push(added / 1024.0 / RUNS as f64);
            disk.push((stored()? - bytes) as f64 / 1024.0 / done.turns as f64);
            Ok(time / done.turns as u32)
        })
    });
    for (mut figures, what) in [(memory, "MiB of memory for each run"), (disk, "KiB of the store for each turn")] {
        figures.sort_by(f64::total_cmp);
        if let Some((median, most)) = figures.get(figures.len() / 2).zip(figures.last()) {
            bench.note(format!("{RUNS} runs at once took {median:.1} {what} at the median, and {most:.1} at most."));
        }
    }
}
