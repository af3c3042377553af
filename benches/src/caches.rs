//! How much of the prefix that forks share comes from a real server's cache, by its own count.

use std::ffi::OsStr;
use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use coppice_runtime::api;
use coppice_runtime::model::{Order, Usage};

use crate::gateway::agent;
use crate::results::{Bench, timed};
use crate::subject::{Subject, make_project};

const MODEL_VARIABLE: &str = "COPPICE_BENCH_GGUF";
const STEP: u64 = 3;

struct Server(Child, String);

impl Server {
    fn start(model: &OsStr) -> Result<Self> {
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port().to_string();
        let mut command = Command::new("llama-server");
        command.arg("--model").arg(model).args(["--host", "127.0.0.1", "--port", &port, "--ctx-size", "8192"]);
        let server =
            Self(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?, format!("http://127.0.0.1:{port}"));
        let health = format!("{}/health", server.1);
        crate::run(Command::new("curl").args([
            "-sf",
            "--retry",
            "60",
            "--retry-delay",
            "1",
            "--retry-all-errors",
            &health,
        ]))?;
        Ok(server)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Of the answer to the request at which the forks start.
fn usage(subject: &Subject, branch: &str) -> Result<Usage> {
    let steps = subject.client.call(&api::Log::new(branch))?;
    Ok(steps[STEP as usize + 1].tokens.context("the server counted no tokens")?.usage)
}

pub fn measure(bench: &mut Bench, scratch: &Path) {
    let model = std::env::var_os(MODEL_VARIABLE).ok_or_else(|| format!("{MODEL_VARIABLE} names no model"));
    let model = match crate::absence(&["llama-server"], false).map_or(model, Err) {
        Ok(model) => model,
        Err(reason) => return bench.note(format!("The prompt cache was not measured: {reason}.")),
    };
    let mut recording = None;
    for count in [1, 4, 8] {
        let (mut hits, mut round) = (Vec::new(), 0);
        bench.row(&format!("llama-server/{count} forks with a hint, to their ends"), 10, || {
            if recording.is_none() {
                let (server, project) = (Server::start(&model)?, make_project(scratch, 50)?);
                let subject = Subject::start(scratch, &project, ":")?;
                subject.record("run", &project, &server.1, &agent(STEP as usize, 0.0, 80))?;
                recording = Some((usage(&subject, "run")?.input_tokens, subject, server));
            }
            let (prefix, subject, _) = recording.as_ref().context("nothing was recorded")?;
            Ok(|| {
                round += 1;
                let mut fork = api::Fork::new(format!("run@{STEP}"), format!("try-{count}-{round}"));
                // No earlier fork has had this hint, so only the recorded prefix can be in the cache.
                (fork.count, fork.orders) =
                    (Some(count), vec![Order::Say { text: format!("{round}{count} is a hint.") }]);
                timed(|| {
                    for fork in subject.client.call(&fork)? {
                        ensure!(subject.client.call(&api::Wait::new(&fork.name))?.status == Some(0), "a fork failed");
                        hits.push((usage(subject, &fork.name)?.cached_tokens, *prefix));
                    }
                    Ok(())
                })
            })
        });
        if let Some((least, prefix)) = hits.iter().min() {
            let share = 100.0 * *least as f64 / *prefix as f64;
            bench.note(format!("At a fan-out of {count}, each fork had at least {least} of {prefix} shared tokens from the cache: {share:.1}%."));
        }
    }
}
