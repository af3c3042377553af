//! Forks of a shell and a Python HTTP server, beside Docker.

use std::path::Path;

use anyhow::Result;

use crate::docker::Docker;
use crate::results::{Bench, timed};
use crate::subject::{FIRST_COMMAND, SERVE, Subject, make_project};

/// Holds if the server answers.
pub const SERVES: &str = "exec 3<>/dev/tcp/127.0.0.1/8000; printf 'HEAD / HTTP/1.0\\r\\n\\r\\n' >&3; read -r _ code _ <&3; \
                          exec 3>&-; [[ $code = 200 ]]";

pub fn measure(bench: &mut Bench, scratch: &Path) -> Result<()> {
    for files in [50, 50_000] {
        let subject = || Subject::start(scratch, &make_project(scratch, files)?, SERVE);
        for (work, is_first, has_command) in [
            ("fork and command", false, true),
            ("first fork of a step and command", true, true),
            ("fork", false, false),
            ("first fork of a step", true, false),
        ] {
            if files > 50 && !has_command {
                continue;
            }
            bench.row(&format!("coppice/{work}, {files} files"), 200, || {
                let subject = subject()?;
                Ok(move || {
                    if is_first {
                        subject.exec("main", &format!("{SERVES} && echo $RANDOM >note"))?;
                    }
                    let time = timed(|| {
                        subject.fork("main", "try")?;
                        has_command.then(|| subject.exec("try", FIRST_COMMAND)).transpose()
                    })?;
                    subject.check_and_discard("try", SERVES).map(|()| time)
                })
            });
        }
    }
    bench.row("coppice/step, 50 files", 200, || {
        let subject = Subject::start(scratch, &make_project(scratch, 50)?, SERVE)?;
        Ok(move || timed(|| subject.exec("main", "echo $RANDOM >note")))
    });

    match crate::absence(&["dockerd", "docker"]) {
        Some(reason) => bench.note(format!("Docker was not measured: {reason}.")),
        None => measure_docker(bench, scratch),
    }
    for work in ["fork and command", "first fork of a step and command"] {
        let (small, large) = (format!("coppice/{work}, 50 files"), format!("coppice/{work}, 50000 files"));
        bench.ratio(&format!("Docker to coppice: {work}"), "docker/commit, run and exec, 50 files", &small);
        bench.ratio(&format!("50,000 files to 50: {work}"), &large, &small);
    }
    for work in ["fork", "first fork of a step"] {
        bench.ratio(
            &format!("Docker to coppice: {work}"),
            "docker/commit and run, 50 files",
            &format!("coppice/{work}, 50 files"),
        );
    }
    Ok(())
}

fn measure_docker(bench: &mut Bench, scratch: &Path) {
    for (work, has_command) in [("commit, run and exec", true), ("commit and run", false)] {
        bench.row(&format!("docker/{work}, 50 files"), 20, || {
            let docker = Docker::start(scratch, &make_project(scratch, 50)?)?;
            Ok(move || {
                let time = timed(|| {
                    docker.fork("try")?;
                    has_command.then(|| docker.exec("try", FIRST_COMMAND)).transpose()
                })?;
                docker.discard("try").map(|_| time)
            })
        });
    }
}
