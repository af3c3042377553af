//! Picks the next operation. Names and texts are few, so that branches often meet on them.

use coppice_runtime::OnConflict;
use fastrand::Rng;

use crate::mirror::Company;
use crate::model::{Asked, Command, Operation, Rev, World};
use crate::script::FOLDERS;

const MOST_BRANCHES: usize = 5;
const WEIGHTS: [(&str, usize); 7] =
    [("step", 46), ("fork", 12), ("rollback", 10), ("merge", 20), ("discard", 5), ("gc", 4), ("restart", 3)];

pub struct Chooser<'a> {
    pub random: &'a mut Rng,
    pub world: &'a World,
    pub company: Company,
    /// A name that no branch has had.
    pub new_name: String,
}

impl Chooser<'_> {
    /// Half of the time it is of the favoured kind, as far as the number of branches allows.
    pub fn operation(&mut self, favoured: Option<&str>) -> Operation {
        let kinds: Vec<_> = WEIGHTS.iter().flat_map(|(kind, weight)| std::iter::repeat_n(*kind, *weight)).collect();
        let kind =
            favoured.filter(|kind| kinds.contains(kind) && self.random.bool()).unwrap_or_else(|| self.one_of(&kinds));
        let (name, count, files_only) = (self.branch(), self.world.branches.len(), self.once_in(6));
        match kind {
            "fork" | "discard" if count >= MOST_BRANCHES || kind == "discard" && count > 2 => {
                Operation::Discard { name }
            }
            "fork" | "discard" => {
                let name = if self.once_in(20) { name } else { self.new_name.clone() };
                Operation::Fork { rev: self.rev(), name, files_only, asked: self.asked() }
            }
            "rollback" => Operation::Rollback { name, rev: self.rev(), files_only },
            "merge" => {
                let on_conflict = self.one_of(&[OnConflict::Refuse, OnConflict::Keep, OnConflict::Take]);
                Operation::Merge { rev: self.rev(), name, on_conflict }
            }
            "gc" => Operation::Gc { keeps_abandoned: self.once_in(3) },
            "restart" if self.company == Company::Alone => Operation::Restart { is_kill: self.random.bool() },
            _ => Operation::Step { name, command: self.command(), answer: self.random.u32(10..100) },
        }
    }

    fn once_in(&mut self, times: u32) -> bool {
        self.random.u32(..times) == 0
    }

    fn one_of<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.random.usize(..options.len())]
    }

    fn branch(&mut self) -> String {
        self.random.choice(self.world.branches.keys()).expect("the last is never discarded").clone()
    }

    /// A revision, which now and then doesn't exist.
    fn rev(&mut self) -> Rev {
        let name = self.branch();
        let last = self.world.branches[&name].step;
        match self.random.u8(..10) {
            // Another's `gc` may take an abandoned commit at any moment.
            0..2 if self.company != Company::Crowd => Rev::Commit(self.random.usize(..self.world.commits)),
            0..5 => Rev::Step(name, self.random.u64(last.saturating_sub(5)..=last + 1)),
            _ => Rev::Tip(name),
        }
    }

    fn asked(&mut self) -> Asked {
        match self.random.u8(..20) {
            0 | 1 => Asked { read_only: vec![self.one_of(&FOLDERS[1..])], ..Asked::default() },
            2 => Asked { writable: vec!["a", self.one_of(&FOLDERS[1..])], ..Asked::default() },
            3 | 4 => Asked { gates: vec![self.one_of(&["spill", "remove", "ask", "link"])], ..Asked::default() },
            5 | 6 => Asked { reviews: vec!["y"], ..Asked::default() },
            _ => Asked::default(),
        }
    }

    fn command(&mut self) -> Command {
        let top = self.one_of(&["a", "a", "b", "c"]);
        let [folder, other] = self.one_of(&[["d", "e"], ["e", "d"]]).map(|name| format!("{top}/{name}"));
        let path = format!("{}/{}", self.one_of(&[top, &folder]), self.one_of(&["x", "x", "y"]));
        match self.random.u8(..20) {
            0..6 => Command::Write { path, text: self.random.u32(..4) },
            6..8 => Command::Spill { path },
            8 => Command::Link { path, target: self.random.u32(..2) },
            9..12 => Command::Chmod { path, executable: !self.once_in(3) },
            12 => Command::Remove { path },
            13 => Command::Remove { path: folder },
            14 => Command::Move { path: folder, target: other },
            15..17 => Command::Ask,
            17 => Command::Spawn,
            18 => Command::Reap,
            _ => Command::Look,
        }
    }
}
