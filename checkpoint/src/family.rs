//! Parents, sessions and process groups, and an order of forks that makes them again.
//!
//! A session is only ever inherited, and a session or group can only be founded by the process whose pid it
//! bears. Where that process is gone, a stand-in with its pid does the founding and then leaves. A process that its
//! parent can't have made is made by a stand-in in its session, and adopted when that leaves.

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
    /// It is a subreaper while the tree grows.
    pub adopts: bool,
    /// It founds a group for others, and moves to its own once those have joined.
    pub moves: bool,
    /// Made before the process founds a session of its own, so that they stay in the one it came from.
    pub early: Vec<ForkPlan>,
    pub late: Vec<ForkPlan>,
}

impl ForkPlan {
    /// This birth and all that follow from it, in the order in which they happen.
    pub fn walk(&self) -> Vec<&Self> {
        std::iter::once(self).chain(self.early.iter().chain(&self.late).flat_map(Self::walk)).collect()
    }

    /// The processes that are made by their own parents.
    pub fn made_by_parents(&self) -> HashSet<i32> {
        let births = self
            .walk()
            .into_iter()
            .flat_map(|maker| maker.early.iter().chain(&maker.late).map(|it| (maker.kin, it.kin)));
        births.filter(|(maker, kin)| kin.parent == maker.pid).map(|(_, kin)| kin.pid).collect()
    }
}

/// Whether no member of a group has its parent in another group of the same session. Such a group can't be stopped by a
/// terminal's signals.
pub fn is_orphaned(family: &[ProcessIds], group: i32) -> bool {
    let parent = |kin: &ProcessIds| {
        family.iter().find(|other| other.pid == kin.parent).map_or((INIT, INIT), |it| (it.session, it.group))
    };
    !family.iter().any(|kin| kin.group == group && parent(kin).0 == kin.session && parent(kin).1 != group)
}

/// The plan, starting from init. Parents must come before their children, and `taken` is every process and thread id in use.
/// The error is the index of a process whose place can't be reached.
pub fn plan(family: &[ProcessIds], taken: &HashSet<i32>) -> Result<ForkPlan, usize> {
    let init = ProcessIds { pid: INIT, parent: 0, group: INIT, session: INIT, exit_signal: 0 };
    let mut planner = Planner { all: HashMap::from([(INIT, init)]), ..Planner::default() };
    for (index, kin) in family.iter().enumerate() {
        if !planner.all.contains_key(&kin.parent) || planner.all.insert(kin.pid, *kin).is_some() {
            return Err(index);
        }
    }
    let born_in = planner.sessions_at_birth(family);
    let in_use = |pid: &i32| taken.contains(pid) || family.iter().any(|kin| kin.group == *pid || kin.session == *pid);
    let mut spare_pids = (2..).filter(|pid| !in_use(pid));
    let order_under = |parent: ProcessIds, session: Option<&i32>| match session {
        Some(session) if *session != parent.session => {
            (born_in.get(&parent.pid) == Some(session)).then_some(Order::Early)
        }
        _ => Some(Order::Late),
    };

    // The deepest first, since the stand-in for a founder must be below all who are to adopt from its session.
    for kin in family.iter().rev() {
        if let Some(session) = born_in.get(&kin.pid).filter(|session| !planner.all.contains_key(session))
            && order_under(planner.all[&kin.parent], Some(session)).is_none()
        {
            planner.stand_in(*session, kin.parent, *session, *session);
        }
    }
    let mut adoptions = Vec::new();
    for (index, kin) in family.iter().enumerate() {
        let (maker, order) = match order_under(planner.all[&kin.parent], born_in.get(&kin.pid)) {
            Some(order) => (kin.parent, order),
            None => match planner.all[&born_in[&kin.pid]] {
                founder if founder.parent == kin.parent => (founder.pid, Order::Sibling),
                founder => {
                    let pid = spare_pids.next().ok_or(index)?;
                    planner.stand_in(pid, founder.pid, founder.pid, founder.pid);
                    planner.adopters.insert(kin.parent);
                    adoptions.push((index, pid));
                    (pid, Order::Late)
                }
            },
        };
        planner.made_by.entry(maker).or_default().push((*kin, Some(index), order));
    }
    for (index, stand_in) in adoptions {
        if planner.ancestors(stand_in).find(|pid| planner.adopters.contains(pid)) != Some(family[index].parent) {
            return Err(index);
        }
    }
    for kin in family {
        match planner.all.get(&kin.group) {
            Some(founder) if founder.group == kin.group => {}
            Some(_) => _ = planner.movers.insert(kin.group),
            None => planner.stand_in(kin.group, kin.pid, kin.group, kin.session),
        }
    }
    // A group lasts only while it has a member.
    let has_stayer =
        |group| group == INIT || family.iter().any(|kin| kin.group == group && !planner.movers.contains(&kin.pid));
    if let Some(index) = family.iter().position(|kin| planner.movers.contains(&kin.pid) && !has_stayer(kin.group)) {
        return Err(index);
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

#[derive(Default)]
struct Planner {
    /// With init and the stand-ins.
    all: HashMap<i32, ProcessIds>,
    made_by: BTreeMap<i32, Vec<(ProcessIds, Option<usize>, Order)>>,
    adopters: HashSet<i32>,
    movers: HashSet<i32>,
}

impl Planner {
    fn ancestors(&self, pid: i32) -> impl Iterator<Item = i32> {
        let parent = |pid: &i32| self.all.get(pid).map(|kin| kin.parent);
        std::iter::successors(parent(&pid), parent)
    }

    /// The session that each process must be made in. The leader of a session has one only if it is to pass it on.
    fn sessions_at_birth(&self, family: &[ProcessIds]) -> HashMap<i32, i32> {
        let mut born_in = HashMap::new();
        for kin in family.iter().rev() {
            if kin.session != kin.pid {
                born_in.insert(kin.pid, kin.session);
            }
            let parent = self.all[&kin.parent];
            let is_outside = |other: &ProcessIds| self.ancestors(other.pid).all(|pid| pid != parent.pid);
            if let Some(&session) =
                born_in.get(&kin.pid).filter(|it| parent.session == parent.pid && **it != parent.pid)
                && match self.all.get(&session) {
                    Some(founder) => is_outside(founder),
                    None => family.iter().any(|other| other.session == session && is_outside(other)),
                }
            {
                born_in.entry(parent.pid).or_insert(session);
            }
        }
        born_in
    }

    fn stand_in(&mut self, pid: i32, parent: i32, group: i32, session: i32) {
        let kin = ProcessIds { pid, parent, group, session, exit_signal: libc::SIGCHLD as u32 };
        self.all.insert(pid, kin);
        self.made_by.entry(parent).or_default().push((kin, None, Order::Late));
    }

    fn assemble(&mut self, kin: ProcessIds, process: Option<usize>, as_sibling: bool) -> ForkPlan {
        let (adopts, moves) = (self.adopters.contains(&kin.pid), self.movers.contains(&kin.pid));
        let mut birth = ForkPlan { kin, process, as_sibling, adopts, moves, early: Vec::new(), late: Vec::new() };
        for (child, process, order) in self.made_by.remove(&kin.pid).unwrap_or_default() {
            let child = self.assemble(child, process, order == Order::Sibling);
            if order == Order::Early { &mut birth.early } else { &mut birth.late }.push(child);
        }
        birth
    }
}
