//! The subordinate ids that an ordinary user's daemon has.

use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

static CURRENT: OnceLock<IdRange> = OnceLock::new();

/// One line of `/etc/subuid` or `/etc/subgid`, with the user's own id of that kind.
///
/// Inside an image, 0 is the own id and 1 is the first subordinate one, as in a rootless container.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Subordinates {
    pub own: u32,
    pub first: u32,
    /// Also the highest id inside.
    pub count: u32,
}

impl Subordinates {
    /// Whether an id of the host's is a subordinate one.
    pub fn contains(self, id: u32) -> bool {
        id.checked_sub(self.first).is_some_and(|offset| offset < self.count)
    }

    pub fn inside(self, id: u32) -> Option<u32> {
        if id == self.own { Some(0) } else { self.contains(id).then(|| id - self.first + 1) }
    }

    pub fn outside(self, id: u32) -> Option<u32> {
        if id == 0 { Some(self.own) } else { (id <= self.count).then(|| self.first + (id - 1)) }
    }
}

/// A user's subordinate uids and gids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct IdRange {
    pub uids: Subordinates,
    pub gids: Subordinates,
}

impl IdRange {
    /// The one that this process has in its user namespace, under the host's numbers.
    pub fn current() -> Option<Self> {
        CURRENT.get().copied()
    }

    /// For the process that has just entered such a namespace.
    pub fn make_current(self) {
        CURRENT.get_or_init(|| self);
    }
}
