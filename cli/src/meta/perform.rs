//! The meta-agents for an SDK, which can't link them: a request in, and lines of JSON out as the daemon would send them.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use coppice_agents as agents;
use coppice_runtime::{Client, Error, ErrorKind};
use serde::Deserialize;
use serde_json::{Value, json};

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Request {
    Supervise(agents::Supervise),
    Explore(agents::Explore),
    Bisect(agents::Bisect),
    Optimize(agents::Optimize),
    Evolve(Box<agents::Evolve>),
    Rollout(agents::Rollout),
    Vet(agents::Vet),
    Team(Box<agents::Team>),
    Export(String),
}

fn answer(client: &Client, line: &str) -> Result<Value, Error> {
    let listener = &|news| _ = writeln!(io::stdout(), "{}", json!(news));
    let request = serde_json::from_str(line)
        .map_err(|error| Error::new(ErrorKind::Invalid, format!("malformed request: {error}")));
    Ok(match request? {
        Request::Supervise(request) => json!(agents::supervise(client, &request, listener)?),
        Request::Explore(request) => json!(agents::explore(client, &request, listener)?),
        Request::Bisect(request) => json!(agents::bisect(client, &request, listener)?),
        Request::Optimize(request) => json!(agents::optimize(client, &request, listener)?),
        Request::Evolve(mut request) => {
            request.setup.harness.get_or_insert(crate::session::harness_here(client.home())?.folder().into());
            json!(agents::evolve(client, &request, listener)?)
        }
        Request::Rollout(request) => json!(agents::rollout(client, &request, listener)?),
        Request::Vet(request) => json!(agents::vet(client, &request, listener)?),
        Request::Team(request) => json!(agents::team(client, &request, listener)?),
        Request::Export(rev) => agents::export(client, &rev)?,
    })
}

pub fn perform(client: &Client, is_interrupted: Arc<AtomicBool>) -> Result<()> {
    let mut line = String::new();
    io::stdin().read_line(&mut line)?;
    std::thread::Builder::new().spawn(move || {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        is_interrupted.store(true, Ordering::Relaxed);
    })?;
    let (kind, mut last) = answer(client, &line)
        .map_or_else(|error| ("error", json!(error)), |result| ("done", json!({ "result": result })));
    last["type"] = kind.into();
    Ok(writeln!(io::stdout(), "{last}")?)
}
