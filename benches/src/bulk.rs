//! Steps, forks and new branches beside something large: shared memory, a file, a heap, a history or a project.

use std::path::Path;
use std::process::Command;

use crate::results::{Bench, timed};
use crate::subject::{SERVE, SERVES, STEP, Subject, make_project};

const HISTORY: usize = 1000;
const MODULES: &str =
    "for d in {1..2000}; do mkdir -p node_modules/$d; seq ${d}000 ${d}099 | split -l1 - node_modules/$d/; done";
/// Each line of input changes one in forty of a million objects.
const CHURN: &str = r#"coproc node -e '
const items = Array.from({ length: 1e6 }, (_, id) => ({ id, name: `item ${id}`, hits: 0 }));
process.stdin.on("data", () => { for (let n = 0; n < 1e6; n += 40) items[n].hits++; console.log(items[0].hits); });
'; churn() { echo >&${COPROC[1]}; read -ru $COPROC; }; churn"#;

fn shared_memory(mebibytes: usize) -> String {
    format!(
        "coproc python3 -uc 'import mmap, os, time; memory = mmap.mmap(-1, {mebibytes} << 20)
for _ in range({mebibytes}): memory.write(os.urandom(1 << 20))
print(); time.sleep(1e6)'; read -ru $COPROC"
    )
}

fn measure_steps(bench: &mut Bench, scratch: &Path) {
    let file = |mebibytes| format!("head -c {mebibytes}M /dev/urandom >log");
    let kinds = [
        ("step beside shared memory", shared_memory as fn(usize) -> String, STEP),
        ("line added to a file", file, "echo line >>log"),
    ];
    for (work, first, command) in kinds {
        let rows = [512, 1].map(|mebibytes| {
            let row = format!("bulk/{work}, {mebibytes} MiB");
            bench.row(&row, 50, || {
                let subject = Subject::start(scratch, &make_project(scratch, 50)?, &first(mebibytes))?;
                Ok(move || timed(|| subject.exec("main", command)))
            });
            row
        });
        bench.ratio(&rows[0], &rows[1]);
    }
    if crate::absence(&["node"], false).is_none() {
        bench.figure("bulk/disk, a Node heap", || {
            let subject = Subject::start(scratch, &make_project(scratch, 50)?, CHURN)?;
            let before = subject.mebibytes_at_rest()?;
            (0..20).try_for_each(|_| subject.exec("main", "churn").map(drop))?;
            let each = (subject.mebibytes_at_rest()? - before) / 20.0;
            Ok(format!("A Node heap that changes a little everywhere takes {each:.2} MiB a step."))
        });
    }
    bench.row("bulk/fork from disk, any of 1,000 steps", 100, || {
        let subject = Subject::start(scratch, &make_project(scratch, 50)?, SERVE)?;
        (1..HISTORY).try_for_each(|_| subject.exec("main", &format!("{SERVES} && {STEP}")).map(drop))?;
        subject.mebibytes_at_rest()?;
        let mut random = fastrand::Rng::with_seed(0);
        Ok(move || {
            subject.restart()?;
            let time = timed(|| subject.fork(&format!("main@{}", random.usize(1..=HISTORY)), "try"))?;
            subject.exec("try", SERVES).and_then(|_| subject.discard("try")).map(|()| time)
        })
    });
}

fn measure_projects(bench: &mut Bench, scratch: &Path) {
    let rows = ["bulk/another new and a command, 30,000 files", "bulk/find, 30,000 files"];
    bench.row(rows[0], 30, || {
        let project = make_project(scratch, 30_000)?;
        let (subject, mut count) = (Subject::start(scratch, &project, ":")?, 0);
        Ok(move || {
            count += 1;
            std::fs::write(project.join("edited"), count.to_string())?;
            let create = Subject::creation(&format!("again-{count}"), &project);
            timed(|| subject.client.call(&create).map_err(Into::into).and_then(|_| subject.exec(&create.name, ":")))
        })
    });
    bench.row(rows[1], 30, || {
        let mut find = Command::new("find");
        find.args(["-size", "+1M"]).current_dir(make_project(scratch, 30_000)?);
        Ok(move || timed(|| crate::run(&mut find)))
    });
    bench.ratio(rows[0], rows[1]);

    bench.figure("bulk/200,000 files", || {
        let subject = Subject::start(scratch, &make_project(scratch, 50)?, MODULES)?;
        let laying_out = timed(|| subject.fork("main@1", "try"))?;
        subject.settle().and_then(|()| subject.restart())?;
        let waking = timed(|| subject.exec("try", ":"))?;
        let renaming = timed(|| subject.exec("try", "mv node_modules old"))?;
        Ok(format!(
            "With 200,000 files written, the first fork takes {laying_out:.2?}, its first command under a new daemon {waking:.2?}, \
             and renaming their folder there {renaming:.2?}."
        ))
    });
}

pub fn measure(bench: &mut Bench, scratch: &Path) {
    measure_steps(bench, scratch);
    measure_projects(bench, scratch);
}
