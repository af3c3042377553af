//! Parents, sessions and process groups, and an order of forks that makes them again.
//!
//! A session is only ever inherited, and a session or group can only be founded by the process whose pid it
//! bears. Where that process is gone, a stand-in with its pid does the founding and then leaves.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::proc::{Fields, Stat};

pub const INIT: i32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProcessIds {
    pub pid: i32,
    pub parent: i32,
    pub group: i32,
    pub session: i32,
    pub exit_signal: u32,
}

impl ProcessIds {
    pub fn capture(parent: i32, status: &Fields, stat: &Stat) -> Result<Self> {
        let (pid, group, session) = (status.number("NStgid")?, status.number("NSpgid")?, status.number("NSsid")?);
        Ok(Self { pid, parent, group, session, exit_signal: stat.field(38)? })
    }
}

/// One fork of the plan, and the forks that the new process makes in turn.
#[derive(Debug, PartialEq)]
pub struct ForkPlan {
    pub kin: ProcessIds,
    /// The index of the process in the image; none for a stand-in.
    pub process: Option<usize>,
    /// Made with `CLONE_PARENT`, to be in its maker's session but the child of its maker's parent.
    pub as_sibling: bool,
    /// Made before the process founds a session of its own, so that they stay in the one it came from.
    pub early: Vec<ForkPlan>,
    pub late: Vec<ForkPlan>,
}

impl ForkPlan {
    /// This birth and all that follow from it, in the order in which they happen.
    pub fn walk(&self) -> Vec<&Self> {
        std::iter::once(self).chain(self.early.iter().chain(&self.late).flat_map(Self::walk)).collect()
    }
}

/// The plan, starting from init. `taken` is every process and thread id in use.
/// The error is the index of a process whose place can't be reached.
pub fn plan(family: &[ProcessIds], taken: &HashSet<i32>) -> Result<ForkPlan, usize> {
    let init = ProcessIds { pid: INIT, parent: 0, group: INIT, session: INIT, exit_signal: 0 };
    let mut living: HashMap<i32, ProcessIds> = family.iter().map(|kin| (kin.pid, *kin)).collect();
    living.insert(INIT, init);
    let mut planner = Planner { made_by: BTreeMap::new(), stand_ins: HashMap::new() };
    let in_use = |pid: &i32| taken.contains(pid) || family.iter().any(|kin| kin.group == *pid || kin.session == *pid);
    let mut spare_pids = (2..).filter(|pid| !in_use(pid));

    for (index, kin) in family.iter().enumerate() {
        let parent = *living.get(&kin.parent).ok_or(index)?;
        let leader = living.get(&kin.session).or(planner.stand_ins.get(&kin.session)).copied();
        let grandparent = living.get(&parent.parent);
        let (maker, order) = match leader {
            _ if kin.session == kin.pid || kin.session == parent.session => (parent.pid, Order::Late),
            _ if parent.session == parent.pid && grandparent.is_some_and(|older| older.session == kin.session) => {
                (parent.pid, Order::Early)
            }
            None => {
                planner.stand_in(kin.session, parent.pid, kin.session, kin.session);
                (kin.session, Order::Sibling)
            }
            Some(leader) if leader.parent == parent.pid => (leader.pid, Order::Sibling),
            // A stand-in's children go to init when it leaves.
            Some(leader) if parent.pid == INIT => {
                let pid = spare_pids.next().ok_or(index)?;
                planner.stand_in(pid, leader.pid, leader.pid, leader.pid);
                (pid, Order::Late)
            }
            Some(_) => return Err(index),
        };
        planner.made_by.entry(maker).or_default().push((*kin, Some(index), order));
    }
    for (index, kin) in family.iter().enumerate() {
        match living.get(&kin.group).or(planner.stand_ins.get(&kin.group)) {
            Some(leader) if leader.group == kin.group => {}
            Some(_) => return Err(index),
            None => planner.stand_in(kin.group, kin.pid, kin.group, kin.session),
        }
    }
    let root = planner.assemble(init, None, false);
    let reached: HashSet<usize> = root.walk().iter().filter_map(|birth| birth.process).collect();
    (0..family.len()).find(|index| !reached.contains(index)).map_or(Ok(root), Err)
}

#[derive(Clone, Copy, PartialEq)]
enum Order {
    Early,
    Late,
    Sibling,
}

struct Planner {
    made_by: BTreeMap<i32, Vec<(ProcessIds, Option<usize>, Order)>>,
    stand_ins: HashMap<i32, ProcessIds>,
}

impl Planner {
    fn stand_in(&mut self, pid: i32, parent: i32, group: i32, session: i32) {
        let kin = ProcessIds { pid, parent, group, session, exit_signal: libc::SIGCHLD as u32 };
        self.stand_ins.insert(pid, kin);
        self.made_by.entry(parent).or_default().push((kin, None, Order::Late));
    }

    fn assemble(&mut self, kin: ProcessIds, process: Option<usize>, as_sibling: bool) -> ForkPlan {
        let mut birth = ForkPlan { kin, process, as_sibling, early: Vec::new(), late: Vec::new() };
        for (child, process, order) in self.made_by.remove(&kin.pid).unwrap_or_default() {
            let child = self.assemble(child, process, order == Order::Sibling);
            if order == Order::Early { &mut birth.early } else { &mut birth.late }.push(child);
        }
        birth
    }
}
