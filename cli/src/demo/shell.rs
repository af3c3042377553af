//! A live server is broken, and three fixes are tried from the step before.

use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use anstyle::Style;
use anyhow::{Context, Result, ensure};
use coppice_runtime::{Client, api};

use crate::render::Out;
use crate::render::style::{BAD, GOOD, HEADING, ID};
use crate::updates::output_of;

const MISTAKE: &str = "sed -i s/tea/chai/ prices.json; kill %1; wait; serve";
const FIXES: [&str; 3] = [
    "sed -i s/tea/chai/ prices.json",
    "shop rename tea cake; sed -i s/tea/chai/ prices.json",
    "shop rename tea chai; sed -i s/tea/chai/ prices.json",
];

/// The command's last line of output, and the time until its step was durable.
fn exec(client: &Client, branch: &str, command: &str) -> Result<(String, Duration)> {
    let (mut request, start) = (api::Exec::new(branch, command), Instant::now());
    request.timeout_ms = Some(60_000);
    let (executed, output) = output_of(client, &request)?;
    let output = String::from_utf8_lossy(&output);
    ensure!(
        executed.status == 0,
        "`{command}` ended with status {}; the demo needs bash and python3. {output}",
        executed.status
    );
    Ok((output.lines().last().unwrap_or_default().to_owned(), start.elapsed()))
}

fn write_step(
    out: &mut Out,
    label: &str,
    command: &str,
    (style, outcome): (Style, &str),
    time: Duration,
) -> io::Result<()> {
    out.span(ID, format!("  {label:8}"))?;
    write!(out, " $ {command}\n           ")?;
    out.span(style, outcome)?;
    writeln!(out, "  ({time:.1?})")
}

pub fn tell_the_story(client: &Client, project: &Path, out: &mut Out) -> Result<()> {
    client.call(&api::Create::new("main", project))?;
    let mut step = 0;
    let mut on_main = |out: &mut Out, command: &str| -> Result<String> {
        let (output, time) = exec(client, "main", command)?;
        step += 1;
        write_step(out, &format!("main@{step}"), command, (Style::new(), &output), time)?;
        Ok(output)
    };
    out.line(HEADING, "A shop's server keeps its orders in memory, and nowhere else.")?;
    on_main(out, "source shop.sh; serve")?;
    let before = on_main(out, "shop order tea; shop order tea; shop order cake")?;

    out.line(HEADING, "\nThe task is to rename tea to chai. This try restarts the server, and the orders are gone.")?;
    on_main(out, MISTAKE)?;

    out.line(HEADING, "\nFork the step before, three times. Each fork has the very server, on its own port 8000.")?;
    let (mut fork, start) = (api::Fork::new("main@2", "fix"), Instant::now());
    fork.count = Some(FIXES.len() as u32);
    let forks = client.call(&fork)?;
    writeln!(out, "  coppice fork main@2 fix -n {}  ({:.1?} for all)", forks.len(), start.elapsed())?;

    out.line(HEADING, format!("\nTry a fix in each, side by side. A right one still has {before}."))?;
    let tries = std::thread::scope(|scope| {
        let start = |(fork, fix): (&api::Branch, &str)| {
            let (name, command) = (fork.name.clone(), format!("{fix}; shop total"));
            scope.spawn(move || exec(client, &name, &command).map(|(output, time)| (name, command, output, time)))
        };
        let running: Vec<_> = forks.iter().zip(FIXES).map(start).collect();
        running
            .into_iter()
            .map(|each| each.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect::<Result<Vec<_>>>()
    })?;
    for (name, command, output, time) in &tries {
        let (style, verdict) = if *output == before { (GOOD, "right") } else { (BAD, "wrong") };
        write_step(out, name, command, (style, &format!("{output}: {verdict}")), *time)?;
    }

    let (winner, ..) = tries.iter().find(|(_, _, output, _)| *output == before).context("no fork had the orders")?;
    out.line(HEADING, format!("\nMove main to {winner}, and write its changes to the real folder."))?;
    let start = Instant::now();
    client.call(&api::Rollback::new("main", winner))?;
    writeln!(out, "  coppice rollback main {winner}  ({:.1?})", start.elapsed())?;
    let (output, time) = exec(client, "main", "shop total")?;
    write_step(out, "main@4", "shop total", (Style::new(), &output), time)?;
    client.call(&api::Apply::new("main"))?;
    writeln!(
        out,
        "  coppice apply main\n           prices.json is now {}",
        std::fs::read_to_string(project.join("prices.json"))?.trim()
    )?;
    Ok(())
}
