//! Decides when a piece of work starts, and on which node.

use std::collections::HashMap;

use parking_lot::{Condvar, Mutex};

#[derive(Clone, PartialEq)]
pub enum SlotRequest {
    /// Its branch is there already.
    At(usize),
    /// It forks a step that these have. It goes elsewhere only to a slot that nothing else wants.
    Near(Vec<usize>),
    Anywhere,
}

struct Waiter {
    ticket: u64,
    rank: usize,
    wish: SlotRequest,
}

#[derive(Default)]
struct SlotTable {
    /// The number of free slots, by node. None for a node that is lost or takes no work.
    free: Vec<Option<usize>>,
    waiting: Vec<Waiter>,
    seated: HashMap<u64, usize>,
    tickets: u64,
}

impl SlotTable {
    fn emptiest(&self, nodes: impl DoubleEndedIterator<Item = usize>) -> Option<usize> {
        nodes.rev().filter(|node| self.free[*node] > Some(0)).max_by_key(|node| self.free[*node])
    }

    /// Gives the free slots to those who wait. A lower rank goes first, so that what is begun gets finished.
    fn slot_all(&mut self) {
        self.waiting.sort_by_key(|waiter| (waiter.rank, waiter.wish == SlotRequest::Anywhere, waiter.ticket));
        for may_travel in [false, true] {
            for waiter in std::mem::take(&mut self.waiting) {
                let node = match &waiter.wish {
                    SlotRequest::At(node) if self.free[*node].is_some() => self.emptiest([*node].into_iter()),
                    SlotRequest::Near(nodes) if !may_travel => self.emptiest(nodes.iter().copied()),
                    _ => self.emptiest(0..self.free.len()),
                };
                match node {
                    Some(node) => {
                        self.free[node] = self.free[node].map(|free| free - 1);
                        self.seated.insert(waiter.ticket, node);
                    }
                    None => self.waiting.push(waiter),
                }
            }
        }
    }
}

pub struct Slots(Mutex<SlotTable>, Condvar);

pub struct Slot<'a> {
    slots: &'a Slots,
    pub node: usize,
}

impl Slots {
    /// `counts` has each node's number of slots, or none for a node that takes no work.
    pub fn new(counts: impl Iterator<Item = Option<usize>>) -> Self {
        Self(SlotTable { free: counts.collect(), ..SlotTable::default() }.into(), Condvar::new())
    }

    /// Waits for a slot. None once every node is lost.
    pub fn take(&self, rank: usize, wish: SlotRequest) -> Option<Slot<'_>> {
        let mut table = self.0.lock();
        let ticket = table.tickets;
        table.tickets += 1;
        table.waiting.push(Waiter { ticket, rank, wish });
        table.slot_all();
        self.1.wait_while(&mut table, |table| {
            !table.seated.contains_key(&ticket) && table.free.iter().any(Option::is_some)
        });
        table.seated.remove(&ticket).map(|node| Slot { slots: self, node })
    }

    pub fn close(&self, node: usize) {
        self.change(node, |_| None);
    }

    fn change(&self, node: usize, count: impl FnOnce(usize) -> Option<usize>) {
        let mut table = self.0.lock();
        table.free[node] = table.free[node].and_then(count);
        table.slot_all();
        self.1.notify_all();
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        self.slots.change(self.node, |free| Some(free + 1));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn places(free: &[Option<usize>], wishes: &[SlotRequest]) -> Vec<Option<usize>> {
        let waiting = (0..).zip(wishes).map(|(ticket, wish)| Waiter { ticket, rank: 0, wish: wish.clone() });
        let mut table = SlotTable { free: free.to_vec(), waiting: waiting.collect(), ..SlotTable::default() };
        table.slot_all();
        (0..wishes.len() as u64).map(|ticket| table.seated.get(&ticket).copied()).collect()
    }

    #[test]
    fn a_fork_stays_with_its_parent_while_there_is_room_and_then_travels() {
        let near = SlotRequest::Near(vec![1]);
        assert_eq!(places(&[Some(9), Some(2)], &[near.clone(), near.clone(), near]), [Some(1), Some(1), Some(0)]);
    }

    #[test]
    fn a_fork_leaves_a_slot_elsewhere_to_work_that_needs_no_journey() {
        let wishes = [SlotRequest::Near(vec![1]), SlotRequest::Anywhere, SlotRequest::Near(vec![2])];
        assert_eq!(places(&[Some(1), Some(0), Some(1)], &wishes), [None, Some(0), Some(2)]);
    }

    #[test]
    fn a_branch_is_waited_for_unless_its_node_is_lost() {
        assert_eq!(places(&[Some(2), Some(0), None], &[SlotRequest::At(1), SlotRequest::At(2)]), [None, Some(0)]);
    }
}
