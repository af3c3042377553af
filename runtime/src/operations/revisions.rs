//! Finds the branch or the step that a name stands for.

use anyhow::{Result, bail};
use coppice_trace::{Branch, Commit, Id, Lineage, Objects, Refs, Revision};

use crate::Error;
use crate::runtime::{Runtime, Turn};

pub fn check_name(name: &str, what: &str) -> Result<(), Error> {
    let Some(cause) = coppice_trace::fault_in_name(name) else { return Ok(()) };
    let error = Error::invalid(format!("{name:?} can't be {what}: {cause}"));
    Err(error.hint("use letters, digits, '-', '_' and '.', and start with neither '-' nor '.'"))
}

impl Runtime {
    pub(crate) fn branch(&self, name: &str) -> Result<Branch> {
        match self.store.refs(|refs| refs.branch(name))? {
            Some(branch) => Ok(branch),
            None => bail!(self.unknown(name, format!("there is no branch {name:?}"))?),
        }
    }

    pub(super) fn one_branch_or_all(&self, name: Option<&str>) -> Result<Vec<Branch>> {
        name.map_or_else(|| Ok(self.store.refs(|refs| refs.branches())?), |name| Ok(vec![self.branch(name)?]))
    }

    /// Waits for earlier operations on a branch, and gives it as they left it.
    pub(super) fn turn_of(&self, name: &str) -> Result<(Turn, Branch)> {
        self.branch(name)?;
        Ok((self.turn(name)?, self.branch(name)?))
    }

    /// The turn of a name that no branch has. A taken name's may be a long time coming, so that is checked first too.
    pub(super) fn turn_of_new(&self, name: &str) -> Result<Turn> {
        self.check_free(name)?;
        let turn = self.turn(name)?;
        self.check_free(name).map(|()| turn)
    }

    /// The branch by which a revision names its step, if it does.
    pub(super) fn branch_in(&self, rev: &str) -> Result<Option<Branch>> {
        Ok(self.store.refs(|refs| refs.branch(Revision::name_in(rev)))?)
    }

    /// A commit and its first parents, newest first.
    pub(super) fn history(&self, tip: Id) -> impl Iterator<Item = Result<(Id, Commit)>> {
        let load = |id| Ok((id, self.store.load::<Commit>(id)?));
        std::iter::successors(Some(load(tip)), move |last: &Result<(Id, Commit)>| {
            Some(load(*last.as_ref().ok()?.1.parents.first()?))
        })
    }

    pub(crate) fn check_free(&self, name: &str) -> Result<()> {
        check_name(name, "a branch name")?;
        if self.store.refs(|refs| refs.branch(name))?.is_some() {
            let error = Error::conflict(format!("the name {name} is taken by another branch"));
            bail!(error.hint(format!("choose another, or end that one with `coppice discard {name}`")));
        }
        Ok(())
    }

    fn unknown(&self, name: &str, message: String) -> Result<Error> {
        let branches = self.store.refs(|refs| refs.branches())?;
        let scored = branches.iter().map(|branch| (strsim::damerau_levenshtein(name, &branch.name), &branch.name));
        Ok(Error::not_found(message).hint(match scored.min() {
            Some((distance, similar)) if distance <= 2.min(name.chars().count() / 2) => {
                format!("did you mean {similar}?")
            }
            Some(_) => "`coppice ls` lists the branches".to_owned(),
            None => "this store has no branches yet; start one with `coppice new NAME`".to_owned(),
        }))
    }

    /// A branch's name comes before a commit id that is spelled the same.
    pub(super) fn resolve(&self, rev: &str) -> Result<Id> {
        let parsed @ Revision { name, step } = Revision::parse(rev).map_err(|step| {
            Error::invalid(format!("{rev} names no step: {step:?} is not a number"))
                .hint("a revision is NAME, NAME@N or a commit id")
        })?;
        let starting = |refs: &Refs| parsed.id_prefix().map_or(Ok(Vec::new()), |prefix| refs.commits_starting(&prefix));
        let tip = match self.store.refs(|refs| refs.branch(name))? {
            Some(branch) => branch.tip,
            None => match &self.store.refs(starting)?[..] {
                [] => bail!(self.unknown(name, format!("there is no branch or commit {name:?}"))?),
                [only] => *only,
                several => {
                    let ids: Vec<_> = several.iter().map(Id::short).collect();
                    bail!(Error::conflict(format!("{name} is the start of several commit ids: {}", ids.join(", "))));
                }
            },
        };
        let Some(step) = step else { return Ok(tip) };
        let found = self.step_of(tip, step)?;
        if found.step != step {
            let error = Error::not_found(format!("{name} has no step {step}: its last is {}", found.step));
            bail!(error.hint(format!("`coppice log {name}` lists its steps")));
        }
        Ok(found.id)
    }

    /// The last commit up to `tip` whose step is at most `step`.
    pub(super) fn step_of(&self, tip: Id, step: u64) -> Result<Lineage> {
        let found = self.store.refs(|refs| refs.ancestor(tip, |commit| commit.step <= step))?;
        Ok(found.ok_or(coppice_trace::Error::Missing(tip))?)
    }

    pub(super) fn commit_at(&self, rev: &str) -> Result<(Id, Commit)> {
        let id = self.resolve(rev)?;
        Ok((id, self.store.load(id)?))
    }
}
