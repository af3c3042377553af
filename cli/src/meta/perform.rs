//! The meta-agents for an SDK, which can't link them: a request in, and lines of JSON out as the daemon would send them.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, channel};

use anyhow::Result;
use coppice_agents as agents;
use coppice_runtime::{Client, Error};
use serde::{Deserialize, Serialize};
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
    /// Each further line of the input is an order for it.
    Pool(Box<agents::Pool>),
    Vet(agents::Vet),
    Team(Box<agents::Team>),
    Export(String),
}

/// Prints a line of news. A failure is ignored: a reader that has left has closed the input too, which ends the job.
fn tell(news: &impl Serialize) {
    if let Ok(line) = serde_json::to_string(news) {
        let _ = writeln!(io::stdout(), "{line}");
    }
}

fn answer(client: &Client, line: &str, orders: &Receiver<agents::PoolOrder>) -> Result<Value, Error> {
    let listener = &|news| tell(&news);
    let request = serde_json::from_str(line).map_err(|error| Error::invalid(format!("malformed request: {error}")));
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
        Request::Pool(request) => json!(agents::pool(client, &request, orders, (&|news| tell(&news), listener))?),
        Request::Vet(request) => json!(agents::vet(client, &request, listener)?),
        Request::Team(request) => json!(agents::team(client, &request, listener)?),
        Request::Export(rev) => agents::export(client, &rev)?,
    })
}

pub fn perform(client: &Client, is_interrupted: Arc<AtomicBool>) -> Result<()> {
    let mut line = String::new();
    io::stdin().read_line(&mut line)?;
    let (sender, orders) = channel();
    std::thread::Builder::new().spawn(move || {
        for order in io::stdin().lines().map_while(Result::ok).map(|line| serde_json::from_str(&line)) {
            match order {
                Ok(order) => _ = sender.send(order),
                Err(error) => {
                    eprintln!("error: malformed order: {error}");
                    break;
                }
            }
        }
        is_interrupted.store(true, Ordering::Relaxed);
    })?;
    let (kind, mut last) = answer(client, &line, &orders)
        .map_or_else(|error| ("error", json!(error)), |result| ("done", json!({ "result": result })));
    last["type"] = kind.into();
    Ok(writeln!(io::stdout(), "{last}")?)
}
