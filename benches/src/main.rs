//! Measures coppice through its library, beside its peers, in one run. `scripts/bench` runs this.

mod agents;
mod builds;
mod bulk;
mod caches;
mod criu;
mod crowds;
mod docker;
mod dockerfiles;
mod downloads;
mod e2b;
mod forks;
mod gateway;
mod heaps;
mod images;
mod llama;
mod meta;
mod node;
mod pools;
mod repositories;
mod results;
mod sdk;
mod sessions;
mod subject;
mod supervision;
mod teams;
mod viewer;

use anyhow::Result;
use criterion::Criterion;
use results::Bench;

fn main() -> Result<()> {
    let scratch = tempfile::Builder::new().prefix("coppice-bench-").tempdir_in("/var/tmp")?;
    let filter = std::env::args().skip(1).find(|argument| !argument.starts_with('-')).unwrap_or_default();
    let mut bench = Bench::new(Criterion::default().configure_from_args(), regex::Regex::new(&filter)?);
    for measure in [
        forks::measure,
        docker::measure,
        criu::measure,
        heaps::measure,
        agents::measure,
        bulk::measure,
        crowds::measure,
        builds::measure,
        repositories::measure,
        gateway::measure,
        downloads::measure,
        caches::measure,
        supervision::measure,
        meta::measure,
        pools::measure,
        sessions::measure,
        teams::measure,
        images::measure,
        dockerfiles::measure,
        e2b::measure,
        node::measure,
        viewer::measure,
    ] {
        measure(&mut bench, scratch.path());
    }
    bench.report();
    Ok(())
}

/// Runs a program to its end, and returns what it printed.
fn run(command: &mut std::process::Command) -> Result<String> {
    let output = command.stdin(std::process::Stdio::null()).output()?;
    anyhow::ensure!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

fn find(program: &str) -> Option<std::path::PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH")?).map(|folder| folder.join(program)).find(|path| path.is_file())
}

/// Why a peer can't be measured here.
fn absence(programs: &[&str], needs_root: bool) -> Option<String> {
    let missing = programs.iter().find(|name| find(name).is_none());
    let needs_root =
        (needs_root && !rustix::process::geteuid().is_root()).then(|| format!("{} needs root", programs[0]));
    missing.map(|name| format!("{name} is not on PATH")).or(needs_root)
}
