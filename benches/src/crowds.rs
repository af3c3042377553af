//! Many live forks of one step.

use std::path::Path;

use anyhow::{Context, Result};
use coppice_runtime::api;

use crate::results::{Bench, timed};
use crate::subject::{SERVE, SERVES, Subject, make_project};

/// All of the machine's memory that is in use, the kernel's included, but for the contents of files.
pub fn kibibytes_in_use() -> Result<f64> {
    let text = std::fs::read_to_string("/proc/meminfo")?;
    let field = |name: &str| {
        text.lines().find_map(|line| line.strip_prefix(name)?.trim_end_matches("kB").trim().parse::<f64>().ok())
    };
    let others = ["MemFree:", "Active(file):", "Inactive(file):"].map(field).into_iter().sum::<Option<f64>>();
    field("MemTotal:").zip(others).map(|(total, others)| total - others).context("/proc/meminfo lacks a field")
}

pub fn measure(bench: &mut Bench, scratch: &Path) {
    for count in [50, 500] {
        let mut added = Vec::new();
        bench.row(&format!("coppice/{count} forks, for each"), 10, || {
            Ok(|| {
                let subject = Subject::start(scratch, &make_project(scratch, 50)?, SERVE)?;
                let (mut request, before) = (api::Fork::new("main@1", "try"), kibibytes_in_use()?);
                request.count = Some(count);
                let time = timed(|| Ok(subject.client.call(&request)?))?;
                // Each server wakes twice a second, and writes a few pages when it does.
                std::thread::sleep(std::time::Duration::from_secs(1));
                added.push((kibibytes_in_use()? - before) / 1024.0 / f64::from(count));
                [1, count]
                    .into_iter()
                    .try_for_each(|number| subject.exec(&format!("try-{number}"), SERVES).map(drop))?;
                (1..=count).try_for_each(|number| subject.discard(&format!("try-{number}")))?;
                Ok(time / count)
            })
        });
        added.sort_by(f64::total_cmp);
        if let (Some(median), Some(most), 500) = (added.get(added.len() / 2), added.last(), count) {
            bench
                .note(format!("Each of {count} forks added {median:.2} MiB at the median, and {most:.2} MiB at most."));
        }
    }
    bench.ratio("coppice/500 forks, for each", "coppice/50 forks, for each");
}
