//! A program that uses the Python SDK on a subject's store.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::subject::Subject;

/// It ends when this is dropped.
pub struct Sdk(Child, BufReader<ChildStdout>);

impl Sdk {
    pub fn start(subject: &Subject, source: &str, arguments: &[&str]) -> Result<Self> {
        let mut command = Command::new(
            std::env::var_os("COPPICE_BENCH_PYTHON").context("set COPPICE_BENCH_PYTHON, or run scripts/bench")?,
        );
        command.args(["-B", "-c", source]).args(arguments).env("COPPICE_HOME", subject.client.home().path());
        command.env("PYTHONPATH", concat!(env!("CARGO_MANIFEST_DIR"), "/../python"));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let lines = BufReader::new(child.stdout.take().context("it has no output")?);
        Ok(Self(child, lines))
    }

    pub fn line(&mut self) -> Result<String> {
        let mut line = String::new();
        ensure!(self.1.read_line(&mut line)? > 0, "the SDK's program has ended");
        Ok(line)
    }

    pub fn ask(&mut self, question: &str) -> Result<String> {
        writeln!(self.0.stdin.as_ref().context("it has no input")?, "{question}")?;
        self.line()
    }
}

impl Drop for Sdk {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}
