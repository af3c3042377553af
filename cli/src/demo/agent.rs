//! An agent makes the same mistake, and is forked at the model call that led to it.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use coppice_runtime::model::Order;
use coppice_runtime::{Client, Event, api};

use crate::render::Out;
use crate::render::style::{BAD, GOOD, HEADING, ID};
use crate::updates::output_of;

const HINT: &str = "The orders are only in memory. Don't restart the server.";

pub fn tell_the_story(client: &Client, project: &Path, out: &mut Out) -> Result<()> {
    let mut command = Command::new("python3");
    command.args(["-c", include_str!("model.py")]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let (mut model, mut port) = (command.spawn().context("the demo needs python3")?, String::new());
    BufReader::new(model.stdout.take().context("the model has no output")?).read_line(&mut port)?;
    let told = record_and_fork(client, project, format!("http://127.0.0.1:{port}"), out);
    model.wait()?;
    told
}

/// Waits for a branch's agent, lists its calls from a step on, and gives its last words.
fn follow(client: &Client, branch: &str, first: usize, out: &mut Out) -> Result<String> {
    let (ended, printed) = output_of(client, &api::Attach::new(branch))?;
    let printed = String::from_utf8_lossy(&printed).trim().to_owned();
    ensure!(ended.status == Some(0), "the agent failed: {printed}");
    for step in &client.call(&api::Log::new(branch))?[first + 1..] {
        for event in &step.commit.events {
            if let Event::ToolCall { call, .. } = event {
                let arguments: serde_json::Value = serde_json::from_str(&call.arguments)?;
                out.span(ID, format!("  {:8}", format!("{branch}@{}", step.commit.step - 1)))?;
                writeln!(out, " the model asks for: {}", arguments["command"].as_str().unwrap_or_default())?;
            }
        }
    }
    Ok(printed)
}

fn record_and_fork(client: &Client, project: &Path, upstream: String, out: &mut Out) -> Result<()> {
    out.line(HEADING, "\nNow an agent gets the task. Its model is scripted, and each request to that is a step.")?;
    let mut run = api::Run::new(api::Create::new("agent", project), ["python3", "agent.py"].map(Into::into));
    (run.upstream, run.detach) = (Some(upstream), true);
    client.call(&run)?;
    writeln!(out, "  coppice run agent -- python3 agent.py")?;
    let careless = follow(client, "agent", 1, out)?;
    out.line(BAD, format!("           {careless}"))?;

    out.line(HEADING, "\nBring that very process back at its third call, with its server, and give it a hint.")?;
    let (mut fork, start) = (api::Fork::new("agent@3", "retry"), Instant::now());
    fork.orders = vec![Order::Say { text: HINT.to_owned() }];
    client.call(&fork)?;
    writeln!(out, "  coppice fork agent@3 retry --say \"{HINT}\"  ({:.1?})", start.elapsed())?;
    let careful = follow(client, "retry", 3, out)?;
    Ok(out.line(GOOD, format!("           {careful}"))?)
}
