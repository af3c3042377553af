//! A Docker daemon of the benchmark's own, in private network and mount namespaces.

use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::results::{Bench, timed};
use crate::run;
use crate::subject::{FIRST_COMMAND, SERVE, make_project};

/// Adds the host's bash, Python and a few tools with their libraries to an archive, and the project.
const PACK: &str = r#"
    programs=$(echo /bin/sh /bin/bash; printf "/usr/bin/%s " bash chown grep mkdir python3 sleep tail tee)
    library=$(/usr/bin/python3 -c 'import os; print(os.path.dirname(os.__file__))')
    shared=$(ldd $programs "$library"/lib-dynload/*.so | grep -o '/lib[^ ]* (' | tr -d '(' | sort -u)
    tar -rhf "$1" --hard-dereference --ignore-failed-read $programs "$library" $shared "$2"
"#;

pub fn pack(archive: &Path, project: &Path) -> Result<()> {
    run(Command::new("sh").args(["-c", PACK, "sh"]).arg(archive).arg(project)).map(drop)
}

pub fn measure(bench: &mut Bench, scratch: &Path) {
    if let Some(reason) = crate::absence(&["dockerd", "docker"], true) {
        return bench.note(format!("Docker was not measured: {reason}."));
    }
    for (work, has_command) in [("commit, run and exec", true), ("commit and run", false)] {
        bench.row(&format!("docker/{work}"), 20, || {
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
    for (work, has_command) in [("run and exec", true), ("run", false)] {
        bench.row(&format!("docker/{work} on an image"), 20, || {
            let docker = Docker::start(scratch, &make_project(scratch, 50)?)?;
            Ok(move || {
                let time = timed(|| {
                    docker.start_container("try", "base")?;
                    has_command.then(|| docker.exec("try", FIRST_COMMAND)).transpose()
                })?;
                docker.run(&["rm", "--force", "try"]).map(|_| time)
            })
        });
    }
}

pub struct Docker {
    daemon: Child,
    folder: PathBuf,
    cgroup: String,
}

impl Docker {
    pub fn empty(scratch: &Path) -> Result<Self> {
        let folder = tempfile::tempdir_in(scratch)?.keep();
        let cgroup = format!("coppice-bench-{}", std::process::id());
        std::fs::write(
            folder.join("daemon.json"),
            format!(r#"{{"deprecated-key-path": "{}/key.json"}}"#, folder.display()),
        )?;
        let script = r#"mount -t tmpfs run /run && exec dockerd --iptables=false --bridge=none --config-file daemon.json \
            --data-root "$PWD/data" --host "unix://$PWD/socket" --cgroup-parent "/$1""#;
        let mut command = Command::new("unshare");
        command.args(["--net", "--mount", "sh", "-c", script, "sh", &cgroup]).current_dir(&folder);
        let log = std::fs::File::create(folder.join("log"))?;
        let docker = Self { daemon: command.stdout(Stdio::null()).stderr(log).spawn()?, folder, cgroup };
        let start = Instant::now();
        while docker.run(&["version"]).is_err() {
            let log = std::fs::read_to_string(docker.folder.join("log"))?;
            ensure!(start.elapsed() < Duration::from_secs(30), "dockerd didn't start:\n{log}");
            std::thread::sleep(Duration::from_millis(200));
        }
        Ok(docker)
    }

    /// With a container `main` in which the server runs.
    fn start(scratch: &Path, project: &Path) -> Result<Self> {
        let docker = Self::empty(scratch)?;
        let archive = docker.folder.join("image.tar");
        pack(&archive, project)?;
        docker.run(&[
            "import",
            "--change",
            &format!("WORKDIR {}", project.display()),
            &archive.to_string_lossy(),
            "base",
        ])?;
        docker.start_container("main", "base")?;
        docker.exec("main", &SERVE.replace(" & ", " &>/dev/null & "))?;
        rustix::fs::syncfs(std::fs::File::open(scratch)?)?;
        Ok(docker)
    }

    pub fn run(&self, arguments: &[&str]) -> Result<String> {
        run(Command::new("docker").arg(format!("--host=unix://{}/socket", self.folder.display())).args(arguments))
    }

    fn start_container(&self, name: &str, image: &str) -> Result<String> {
        self.run(&[
            "run",
            "--detach",
            "--pull=never",
            "--network=none",
            "--name",
            name,
            image,
            "/usr/bin/sleep",
            "infinity",
        ])
    }

    /// The nearest that Docker has to a fork. No process comes along.
    fn fork(&self, name: &str) -> Result<String> {
        self.run(&["commit", "main", name])?;
        self.start_container(name, name)
    }

    fn exec(&self, name: &str, command: &str) -> Result<String> {
        self.run(&["exec", name, "/usr/bin/bash", "-c", command])
    }

    fn discard(&self, name: &str) -> Result<String> {
        self.run(&["rm", "--force", name])?;
        self.run(&["rmi", name])
    }
}

impl Drop for Docker {
    fn drop(&mut self) {
        let _ = self.run(&["rm", "--force", "main"]);
        let _ = rustix::process::kill_process(
            rustix::process::Pid::from_child(&self.daemon),
            rustix::process::Signal::TERM,
        );
        let _ = self.daemon.wait();
        let hierarchies = std::fs::read_dir("/sys/fs/cgroup").into_iter().flatten().flatten().map(|entry| entry.path());
        for ours in hierarchies.chain(["/sys/fs/cgroup".into()]).map(|root| root.join(&self.cgroup)) {
            let _ = std::fs::remove_dir(ours.join("buildkit"));
            let _ = std::fs::remove_dir(ours);
        }
    }
}
