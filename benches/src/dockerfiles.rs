//! One Dockerfile, built through each of the two command lines.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::docker::Docker;
use crate::results::{Bench, timed};
use crate::run;
use crate::subject::{Subject, make_project};

/// Its commands are short, so that most of the time is the builder's.
const INSTRUCTIONS: &str = r#"
WORKDIR /app
RUN ["/usr/bin/python3", "-m", "compileall", "-q", "/usr/lib/python3.11/email"]
COPY project-1000 .
RUN grep -r line . >/lines
ENV MODE=test
RUN python3 -c 'import os; open("/random", "wb").write(os.urandom(50 << 20))'
RUN python3 -c 'for n in range(2000): open(f"made-{n}", "w").write(str(n) * 200)'
RUN echo done >/done
"#;
/// Each with whether the base image is there already, and with the build's options.
const KINDS: [(&str, bool, &[&str]); 3] =
    [("cached build", true, &[]), ("uncached build", true, &["--no-cache"]), ("first build", false, &[])];

fn context(scratch: &Path, base: &str) -> Result<PathBuf> {
    let folder = tempfile::tempdir_in(scratch)?.keep();
    make_project(&folder, 1000)?;
    std::fs::write(folder.join("Dockerfile"), format!("FROM {base}{INSTRUCTIONS}"))?;
    Ok(folder)
}

pub fn measure(bench: &mut Bench, scratch: &Path) {
    let has_docker = crate::absence(&["dockerd", "docker"], true).is_none();
    for (work, has_base, options) in KINDS {
        bench.row(&format!("image/{work}"), 10, || {
            let folder = context(scratch, &crate::images::make_image(scratch, 0)?.to_string_lossy())?;
            let build = move |subject: &Subject| {
                timed(|| run(subject.command(&["images", "build", "--tag", "app"]).args(options).arg(&folder)))
            };
            let mut subject = Subject::empty(scratch)?;
            build(&subject)?;
            Ok(move || {
                if !has_base {
                    subject = Subject::empty(scratch)?;
                    run(&mut subject.command(&["ls"]))?;
                }
                subject.settle().and_then(|()| build(&subject))
            })
        });
        if !has_docker {
            continue;
        }
        bench.row(&format!("docker/{work}"), 10, || {
            let (docker, folder) = (Docker::empty(scratch)?, context(scratch, "base")?);
            let archive = crate::images::make_image(scratch, 0)?;
            let build = move |docker: &Docker, has_base: bool| {
                (!has_base).then(|| docker.run(&["import", &archive.to_string_lossy(), "base"])).transpose()?;
                docker.run(&[&["build", "--network=none", "--tag", "app", &folder.to_string_lossy()], options].concat())
            };
            build(&docker, false)?;
            Ok(move || {
                (!has_base).then(|| docker.run(&["system", "prune", "--all", "--force"])).transpose()?;
                run(Command::new("sync").arg("-f").arg(scratch))?;
                timed(|| build(&docker, has_base))
            })
        });
        bench.ratio(&format!("docker/{work}"), &format!("image/{work}"));
    }
}
