//! One history, kept both by the daemon and by the model. Each operation goes to both, and they must agree.

mod compare;
mod real;
mod recover;

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use coppice_runtime::{ErrorKind, Id, api};
use fastrand::Rng;
use serde_json::json;

use self::real::Reply;
use crate::choices::Chooser;
use crate::model::{Command, Failure, Model, Operation, Rev, State, World};
use crate::script::{self, FOLDERS};
use crate::site::Site;

#[derive(Clone, Copy, PartialEq)]
pub enum Company {
    /// It has the daemon to itself, and restarts it now and then.
    Alone,
    /// The same, on one daemon throughout.
    Steady,
    Crowd,
}

pub struct Mirror<'a> {
    site: &'a Site,
    /// The start of its branches' names.
    prefix: String,
    project: PathBuf,
    company: Company,
    random: Rng,
    model: Model,
    pub world: World,
    /// The daemon's id for each of the model's commits.
    ids: Vec<Id>,
    names_used: u32,
    story: Vec<String>,
    /// The operation that a fault kept from being acknowledged.
    unsure: Option<Operation>,
    /// The forks that no synced write of this client has followed.
    unsynced: Vec<String>,
}

impl<'a> Mirror<'a> {
    pub fn new(site: &'a Site, name: &str, company: Company, random: Rng) -> Result<Self> {
        let project = site.folder.join(name);
        FOLDERS.iter().try_for_each(|folder| fs::create_dir_all(project.join(folder)))?;
        let mut mirror = Self {
            site,
            prefix: format!("{name}-"),
            project,
            company,
            random,
            model: Model::start(&site.programs.model)?,
            world: World::default(),
            ids: Vec::new(),
            names_used: 0,
            story: Vec::new(),
            unsure: None,
            unsynced: Vec::new(),
        };
        mirror.renew().map(|()| mirror)
    }

    pub fn clear(&mut self) -> Result<()> {
        for name in std::mem::take(&mut self.world).branches.into_keys() {
            self.site.call(&api::Discard::new(name))?;
        }
        Ok(())
    }

    /// Starts a new history in place of this one.
    pub fn renew(&mut self) -> Result<()> {
        self.clear()?;
        let name = self.new_name();
        self.ids = vec![self.site.create(&name, &self.project)?.id];
        self.world = self.model.ask(json!({ "ask": "create", "name": name, "folders": FOLDERS }))?;
        (self.story, self.unsynced) = Default::default();
        Ok(())
    }

    fn new_name(&mut self) -> String {
        self.names_used += 1;
        format!("{}{}", self.prefix, self.names_used)
    }

    pub fn age(&self) -> usize {
        self.story.len()
    }

    pub fn story(&self) -> String {
        self.story.join("\n")
    }

    pub fn choose(&mut self, favoured: Option<&str>) -> Operation {
        let new_name = self.new_name();
        Chooser { random: &mut self.random, world: &self.world, company: self.company, new_name }.operation(favoured)
    }

    fn perform_in_model(&mut self, operation: &Operation) -> Result<Result<(), Failure>> {
        // To the model a bare name is the branch's last step. It differs from the branch only where that left its processes behind.
        let mut operation = operation.clone();
        if let Operation::Fork { rev: Rev::Tip(source), files_only, .. }
        | Operation::Rollback { rev: Rev::Tip(source), files_only, .. } = &mut operation
        {
            *files_only |=
                self.world.branches.get(source).is_some_and(|branch| (branch.live.memory, branch.live.jobs) == (0, 0));
        }
        let outcome: Result<World, Failure> = self.model.ask(json!({ "ask": "perform", "operation": operation }))?;
        Ok(outcome.map(|world| self.world = world))
    }

    pub fn perform(&mut self, operation: &Operation) -> Result<()> {
        self.request(operation).and_then(|real| self.check(operation, real))
    }

    /// Has the daemon alone do it. A refusal that the model may share is no error.
    pub fn request(&mut self, operation: &Operation) -> Result<Result<Reply, Failure>> {
        self.story.push(format!("{operation:?}"));
        match self.perform_for_real(operation) {
            Ok(reply) => Ok(Ok(reply)),
            Err(error) if error.kind == ErrorKind::NotFound => Ok(Err(Failure::NotFound)),
            Err(error) if error.kind == ErrorKind::Conflict => {
                Ok(Err(Failure::Conflict(error.paths.into_iter().collect())))
            }
            Err(error) => {
                self.unsure = Some(operation.clone());
                Err(error.into())
            }
        }
    }

    /// Has the model do it too. A failure of the daemon comes back as its own error, and a disagreement as any other.
    pub fn check(&mut self, operation: &Operation, real: Result<Reply, Failure>) -> Result<()> {
        let stored = self.world.stored.clone();
        let reply = match (real, self.perform_in_model(operation)?) {
            (Ok(reply), Ok(())) => reply,
            (Err(real), Err(modelled)) if real == modelled => {
                self.site.tally.count(format!("{} that both refused", operation.kind()));
                return self.compare_branches();
            }
            (real, modelled) => bail!("the daemon gave {:?}, and the model {modelled:?}", real.map(drop)),
        };
        self.site.tally.count(operation.kind());
        self.ids.extend(reply.step.as_ref().map(|step| step.id));
        ensure!(self.ids.len() == self.world.commits, "only one of the daemon and the model took a step");
        match operation {
            Operation::Fork { name, .. } => self.unsynced.push(name.clone()),
            Operation::Rollback { .. } | Operation::Discard { .. } => self.unsynced.clear(),
            Operation::Gc { .. } if self.company != Company::Crowd => self.compare_stored(&stored)?,
            _ if reply.step.is_some() => self.unsynced.clear(),
            _ => {}
        }
        if let Some(step) = &reply.step {
            self.compare_step(step, &reply)?;
        }
        if let Operation::Fork { name, .. } | Operation::Rollback { name, .. } = operation {
            self.compare_policy(name)?;
        }
        self.compare_branches()
    }

    /// What a branch really has, by a step that the model doesn't hear of.
    pub fn probe(&self, name: &str) -> Result<State> {
        script::read_state(&self.site.exec(name, &script::of(&Command::Look), String::new())?.1)
    }

    pub fn sometimes_replay(&mut self) -> Result<()> {
        let Some(&id) = self.random.choice(&self.world.stored).filter(|_| self.random.u8(..25) == 0) else {
            return Ok(());
        };
        self.story.push(format!("Replay {id}"));
        let name = self.new_name();
        let replayed = self.site.call(&api::Replay::new(self.ids[id].to_string(), &name))?;
        ensure!(replayed.divergences.is_empty(), "the replay diverged: {:?}", replayed.divergences);
        compare::same("the replay", self.probe(&name)?, self.model.ask(json!({ "ask": "replay", "id": id }))?)?;
        self.site.tally.count("replay");
        Ok(self.site.call(&api::Discard::new(name)).map(drop)?)
    }
}
