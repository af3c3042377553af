//! Samples trees as a trainer asks for them, on tasks that stay set up. An SDK decides what is sampled when.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::thread::{Builder, Scope, ScopedJoinHandle};
use std::time::Duration;

use anyhow::{Context, Result};
use coppice_runtime::{Client, Error, LogFailure};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::tree::Tree;
use super::{RolledOut, Rollout, rows};
use crate::common::calls::{POLL_INTERVAL, within};
use crate::jobs::advisor::Advisor;
use crate::jobs::episode::Episode;
use crate::jobs::job::{Controls, Job, Listener, Standing, list_jobs, perform, remove_job};
use crate::jobs::task::{Stage, Suite, Tasks};

const KIND: &str = "pool";
const STAGING_POLL_INTERVAL: Duration = Duration::from_millis(2);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pool {
    /// Its file of rows and its `keep` don't count.
    sampling: Rollout,
    /// How many tasks stay set up while no tree needs them.
    warm: usize,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum PoolOrder {
    /// Starts a tree, or goes on with one that is held. It is answered by a `group`, or after a hold by `held`.
    Sample(Box<Wanted>),
    /// Pauses a tree's runs.
    Hold(usize),
    /// Ends a tree, and frees all that it has stored.
    Drop(usize),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Wanted {
    /// A lower one goes first.
    number: usize,
    task: String,
    roots: usize,
    siblings: usize,
    /// Over the agent's.
    settings: BTreeMap<String, Value>,
    weights: String,
    model: Option<String>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum PoolNews {
    /// With each task's name and whether it is held out, and how many runs may go at once.
    Ready {
        name: String,
        tasks: Vec<(String, bool)>,
        width: usize,
    },
    Group {
        number: usize,
        rows: Vec<Box<RawValue>>,
        job: Standing,
    },
    Held {
        number: usize,
    },
    /// For a fault that every tree would meet.
    Refused {
        number: usize,
        error: Error,
    },
}

/// A task that is set up, or is being so.
struct Warm<'a> {
    task: usize,
    label: String,
    stage: OnceLock<Result<Stage<'a>, Error>>,
}

struct Server<'a> {
    job: &'a Job<'a>,
    pool: &'a Pool,
    /// Without its tasks, so that a copy is cheap.
    sampling: Rollout,
    suite: &'a Suite,
    places: HashMap<&'a str, usize>,
    advisor: Option<&'a Advisor>,
    /// The one that was last used is last. With them, how many there have been.
    warm: Mutex<(Vec<Arc<Warm<'a>>>, usize)>,
    tell: &'a (dyn Fn(PoolNews) + Sync),
}

fn part_name(number: usize) -> String {
    format!("g{number}")
}

impl<'a> Server<'a> {
    /// Begins to set the task up unless it is so already. That goes on through a hold, as it asks no model.
    fn warm_up<'s>(&'s self, scope: &'s Scope<'s, '_>, task: usize) -> Result<Arc<Warm<'a>>> {
        let (all, count) = &mut *self.warm.lock();
        let is_usable = |warm: &Arc<Warm>| warm.task == task && !warm.stage.get().is_some_and(Result::is_err);
        if let Some(place) = all.iter().position(is_usable) {
            all[place..].rotate_left(1);
            return Ok(all[all.len() - 1].clone());
        }
        *count += 1;
        let warm = Arc::new(Warm { task, label: format!("t{count}"), stage: OnceLock::new() });
        let own = warm.clone();
        Builder::new().spawn_scoped(scope, move || {
            let (job, what) = (self.job, (&self.suite.tasks[task], &*own.label));
            let stage = job.with_retries(|| self.suite.stage_as(job, what, &self.sampling.agent, None));
            own.stage.get_or_init(|| stage);
        })?;
        all.push(warm.clone());
        Ok(warm)
    }

    /// Takes down the tasks that have been idle longest, and those that couldn't be set up.
    fn cool_down(&self) {
        let cold = {
            let (all, _) = &mut *self.warm.lock();
            let is_idle = |warm: &Arc<Warm>| Arc::strong_count(warm) == 1;
            let mut excess = all.iter().filter(|warm| is_idle(warm)).count().saturating_sub(self.pool.warm);
            Vec::from_iter(all.extract_if(.., |warm| {
                let is_cold = is_idle(warm) && (excess > 0 || warm.stage.get().is_some_and(Result::is_err));
                excess = excess.saturating_sub(is_cold.into());
                is_cold
            }))
        };
        for Warm { label, stage, .. } in cold.into_iter().filter_map(Arc::into_inner) {
            if let Some(Ok(stage)) = stage.into_inner() {
                stage.release();
            }
            self.job.remove_part(&label);
        }
    }

    fn request_for(&self, wanted: &Wanted) -> Result<Rollout, Error> {
        let Wanted { roots, siblings, .. } = *wanted;
        let mut request = Rollout { roots, siblings, weights: Some(wanted.weights.clone()), ..self.sampling.clone() };
        request.agent.settings.extend(wanted.settings.clone());
        request.agent.model = wanted.model.clone().or(request.agent.model);
        request.check().map(|()| request)
    }

    fn group<'s>(&'s self, scope: &'s Scope<'s, '_>, wanted: &Wanted, is_held: &Arc<AtomicBool>) -> Result<PoolNews> {
        let number = wanted.number;
        let place = self
            .places
            .get(&*wanted.task)
            .ok_or_else(|| Error::invalid(format!("there is no task {:?}", wanted.task)))?;
        let request = self.request_for(wanted)?;
        if let Some(reason) = self.job.obstacle() {
            return Err(Error::conflict(format!("the pool starts no more work: {reason}")).into());
        }
        let (warm, flag) = (self.warm_up(scope, *place)?, is_held.clone());
        let is_cancelled = move || flag.load(Ordering::Relaxed);
        let stage = loop {
            match warm.stage.get() {
                Some(stage) => break stage,
                None if is_cancelled() => return Ok(PoolNews::Held { number }),
                None => std::thread::sleep(STAGING_POLL_INTERVAL),
            }
        };
        let (rows, standing) = self.job.part(&part_name(wanted.number), is_cancelled, |job| {
            let stage = match stage {
                Ok(stage) => stage,
                Err(error) => {
                    let hint = error.hint.iter().map(|hint| format!("; {hint}"));
                    job.set_aside(&wanted.task, error.message.clone() + &String::from_iter(hint));
                    return Ok((!job.client.is_cancelled()).then(Vec::new));
                }
            };
            let job = &job.with_budget(stage.job.budget);
            job.await_gc();
            let name = job.branch(part_name(wanted.number));
            let tree =
                Tree { is_kept_together: true, ..request.tree(job, stage, (name, wanted.number), self.advisor)? };
            let (families, is_whole) = tree.grow();
            if !is_whole && job.client.is_cancelled() {
                job.each(&Vec::from_iter(tree.runs()), |name| Episode::pause(job, name));
                return Ok(None);
            }
            if !is_whole {
                tree.runs().try_for_each(|name| Episode::abandon(job, &name))?;
            }
            tree.thin(&families);
            rows::of_tree(job, &request, (stage.task, &tree.name), &families, &mut RolledOut::default()).map(Some)
        })?;
        Ok(rows?.map_or(PoolNews::Held { number }, |rows| PoolNews::Group { number, rows, job: standing }))
    }

    fn sample<'s>(&'s self, scope: &'s Scope<'s, '_>, wanted: &Wanted, is_held: &Arc<AtomicBool>) {
        let refusal = |error: anyhow::Error| PoolNews::Refused { number: wanted.number, error: error.into() };
        (self.tell)(self.group(scope, wanted, is_held).unwrap_or_else(refusal));
        self.cool_down();
    }

    /// Until the client hangs up, which ends every tree.
    fn serve<'s>(&'s self, scope: &'s Scope<'s, '_>, orders: &Receiver<PoolOrder>) -> Result<()> {
        let mut trees = HashMap::<usize, (Arc<AtomicBool>, ScopedJoinHandle<()>)>::new();
        while !self.job.client.is_cancelled() {
            let order = match orders.recv_timeout(POLL_INTERVAL) {
                Err(RecvTimeoutError::Timeout) => continue,
                order => order.context("its orders have ended")?,
            };
            match order {
                PoolOrder::Sample(wanted) => {
                    let (number, is_held) = (wanted.number, Arc::new(AtomicBool::new(false)));
                    let flag = is_held.clone();
                    let thread = Builder::new().spawn_scoped(scope, move || self.sample(scope, &wanted, &flag))?;
                    trees.insert(number, (is_held, thread));
                }
                PoolOrder::Hold(number) => {
                    if let Some((is_held, _)) = trees.get(&number) {
                        is_held.store(true, Ordering::Relaxed);
                    }
                }
                PoolOrder::Drop(number) => {
                    let Some((is_held, thread)) = trees.remove(&number) else { continue };
                    is_held.store(true, Ordering::Relaxed);
                    Builder::new().spawn_scoped(scope, move || {
                        drop(thread.join());
                        self.job.remove_part(&part_name(number));
                    })?;
                }
            }
        }
        Ok(())
    }
}

/// Carries out `orders` until the client hangs up, and then removes itself. `tell` is given `ready`, and then the answers.
pub fn pool(
    client: &Client,
    pool: &Pool,
    orders: &Receiver<PoolOrder>,
    (tell, listener): (&(dyn Fn(PoolNews) + Sync), Listener),
) -> Result<(), Error> {
    let (suite, advisor) = pool.sampling.load()?;
    within("the number of warm tasks", pool.warm, 0..=1 << 16)?;
    // Nothing goes on with one whose program was killed.
    for dead in list_jobs(client)?.iter().filter(|job| job.kind == KIND && !job.is_running) {
        remove_job(client, &dead.name).or_warn("remove a pool that was left behind");
    }
    let (controls, name) = (Controls { restart: false, ..pool.sampling.controls.clone() }, OnceLock::new());
    let served = perform((client, listener), (KIND, json!({ "start": fastrand::u64(..) })), &controls, |job| {
        name.get_or_init(|| job.ledger.name.clone());
        let server = Server {
            job,
            pool,
            sampling: Rollout { tasks: Tasks::default(), keep: false, ..pool.sampling.clone() },
            suite: &suite,
            places: suite.tasks.iter().enumerate().map(|(place, task)| (&*task.name, place)).collect(),
            advisor: advisor.as_ref(),
            warm: Mutex::default(),
            tell,
        };
        suite.unfit.iter().for_each(|(task, cause)| job.warn(format!("task {task} can't run: {cause}")));
        let tasks = Vec::from_iter(suite.tasks.iter().map(|task| (task.name.clone(), task.held_out)));
        tell(PoolNews::Ready { name: job.ledger.name.clone(), tasks, width: job.width });
        let served = std::thread::scope(|scope| server.serve(scope, orders));
        drop(server);
        job.discard_all();
        served
    });
    let Some(name) = name.get() else { return served.map(drop) };
    remove_job(&client.clone().hanging_up_when(|| false), name).or_debug("remove a pool's records");
    if client.is_cancelled() { Ok(()) } else { served.map(drop) }
}
