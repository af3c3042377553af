use crate::{Meta, Owner};

/// How the user and group ids that the daemon sees in a sandbox relate to those that its processes see, which are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum IdMap {
    Same,
    /// All is the daemon's own user's, who has these ids inside.
    Sole(Owner),
}

impl IdMap {
    pub fn uid_inside(self, uid: u32) -> u32 {
        match self {
            Self::Same => uid,
            Self::Sole(user) => user.uid,
        }
    }

    pub fn gid_inside(self, gid: u32) -> u32 {
        match self {
            Self::Same => gid,
            Self::Sole(user) => user.gid,
        }
    }

    /// A process's supplementary groups, without those that have no id inside.
    pub fn groups_inside(self, groups: Vec<u32>) -> Vec<u32> {
        match self {
            Self::Same => groups,
            Self::Sole(_) => Vec::new(),
        }
    }

    pub fn meta_inside(self, meta: Meta) -> Meta {
        Meta { uid: self.uid_inside(meta.uid), gid: self.gid_inside(meta.gid), ..meta }
    }
}
