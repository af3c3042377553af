use serde::{Deserialize, Serialize};

use crate::{IdRange, Meta, OsText, Owner, nominal_owner, xattr_ids};

/// How the kernel shows an id that has no mapping.
pub const OVERFLOW_ID: u32 = 65_534;

/// How the user and group ids that the daemon sees in a sandbox relate to those that its processes see, which are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum IdMap {
    #[default]
    Same,
    /// All is the daemon's own user's, who has these ids inside.
    Sole(Owner),
    /// The daemon's own user is root inside, and the other users have subordinate ids.
    Range(IdRange),
}

/// A user's id or a group's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AnyId {
    User(u32),
    Group(u32),
}

impl std::fmt::Display for AnyId {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::User(uid) => write!(out, "uid {uid}"),
            Self::Group(gid) => write!(out, "gid {gid}"),
        }
    }
}

impl AnyId {
    /// The users and groups that an access control list names, given as its extended attribute.
    pub fn all_in_acl(value: &[u8]) -> impl Iterator<Item = Self> {
        xattr_ids::named_in_acl(value)
    }
}

impl IdMap {
    /// That of a sandbox on an image, whose programs start as `user`.
    pub fn of_image(user: Owner) -> Self {
        match IdRange::current() {
            Some(range) => Self::Range(range),
            None if crate::has_other_users() => Self::Same,
            None => Self::Sole(user),
        }
    }

    pub fn range(self) -> Option<IdRange> {
        if let Self::Range(range) = self { Some(range) } else { None }
    }

    pub fn uid_inside(self, uid: u32) -> u32 {
        match self {
            Self::Same => uid,
            Self::Sole(user) => user.uid,
            Self::Range(range) => range.uids.inside(uid).unwrap_or(OVERFLOW_ID),
        }
    }

    pub fn gid_inside(self, gid: u32) -> u32 {
        match self {
            Self::Same => gid,
            Self::Sole(user) => user.gid,
            Self::Range(range) => range.gids.inside(gid).unwrap_or(OVERFLOW_ID),
        }
    }

    /// A process's supplementary groups, without those that have no id inside.
    pub fn groups_inside(self, groups: Vec<u32>) -> Vec<u32> {
        match self {
            Self::Same => groups,
            Self::Sole(_) => Vec::new(),
            Self::Range(range) => {
                // The kernel sorts them by the host's numbers.
                let mut groups = Vec::from_iter(groups.into_iter().filter_map(|gid| range.gids.inside(gid)));
                groups.sort_unstable();
                groups
            }
        }
    }

    /// With the ids in its access control lists and file capabilities too, and under its nominal owner if it has one.
    pub fn meta_inside(self, mut meta: Meta) -> Meta {
        let is_nominal = |(name, _): &mut (OsText, _)| {
            matches!(self, Self::Sole(_)) && name.bytes() == nominal_owner::ATTRIBUTE.as_bytes()
        };
        let nominal =
            meta.xattrs.extract_if(.., is_nominal).last().and_then(|(_, value)| nominal_owner::decode(&value));
        if self != Self::Same {
            for (name, value) in &mut meta.xattrs {
                xattr_ids::translate(name.bytes(), value, |id| match id {
                    AnyId::User(uid) => self.uid_inside(uid),
                    AnyId::Group(gid) => self.gid_inside(gid),
                });
            }
        }
        Meta { uid: self.uid_inside(meta.uid), gid: self.gid_inside(meta.gid), ..meta }.owned_by(nominal)
    }

    /// The id that the daemon has for one inside. None unless the daemon can give a file to it.
    pub fn outside(self, id: AnyId) -> Option<u32> {
        match (self, id) {
            (_, AnyId::User(u32::MAX) | AnyId::Group(u32::MAX)) | (Self::Sole(_), _) => None,
            (Self::Same, AnyId::User(id) | AnyId::Group(id)) => crate::has_other_users().then_some(id),
            (Self::Range(range), AnyId::User(uid)) => range.uids.outside(uid),
            (Self::Range(range), AnyId::Group(gid)) => range.gids.outside(gid),
        }
    }

    /// Whether the sandbox has no such user or group. To the kernel, the highest id means none.
    pub fn lacks(self, id: AnyId) -> bool {
        match (self, id) {
            (_, AnyId::User(u32::MAX) | AnyId::Group(u32::MAX)) | (Self::Same, _) => false,
            (Self::Sole(user), AnyId::User(uid)) => uid != user.uid,
            (Self::Sole(user), AnyId::Group(gid)) => gid != user.gid,
            (Self::Range(_), id) => self.outside(id).is_none(),
        }
    }

    /// Whether it is a subordinate id, which the user namespace of a sandbox on the host's files has but no process there may.
    pub fn withholds(self, id: AnyId) -> bool {
        IdRange::current().filter(|_| self == Self::Same).is_some_and(|range| match id {
            AnyId::User(uid) => range.uids.contains(uid),
            AnyId::Group(gid) => range.gids.contains(gid),
        })
    }

    /// The first id of a file's that the sandbox lacks.
    pub fn lacked_by(self, meta: &Meta) -> Option<AnyId> {
        let acls = meta.xattrs.iter().filter(|(name, _)| xattr_ids::is_acl(name.bytes()));
        let named = acls.flat_map(|(_, value)| xattr_ids::named_in_acl(value));
        [AnyId::User(meta.uid), AnyId::Group(meta.gid)].into_iter().chain(named).find(|id| self.lacks(*id))
    }

    /// Names an id that the sandbox lacks, and the cause of that.
    pub fn explain(self, id: AnyId) -> String {
        match (self, id) {
            (Self::Range(IdRange { uids, .. }), AnyId::User(_)) => {
                format!("{id}, which is beyond your {} subordinate ids in /etc/subuid", uids.count)
            }
            (Self::Range(IdRange { gids, .. }), AnyId::Group(_)) => {
                format!("{id}, which is beyond your {} subordinate ids in /etc/subgid", gids.count)
            }
            (Self::Same, _) => format!("{id}, and without root a branch on the host's files has only your own user"),
            _ => format!("{id}, and without root or subordinate ids a branch has only one user"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Subordinates;

    const IDS: IdMap = IdMap::Range(IdRange {
        uids: Subordinates { own: 1000, first: 100_000, count: 65_536 },
        gids: Subordinates { own: 300_000, first: 200_000, count: 10 },
    });

    #[test]
    fn a_range_maps_each_of_its_ids_both_ways_and_no_other() {
        for (inside, outside) in [(0, 1000), (1, 100_000), (65_536, 165_535)] {
            assert_eq!((IDS.outside(AnyId::User(inside)), IDS.uid_inside(outside)), (Some(outside), inside));
        }
        assert!(IDS.lacks(AnyId::User(65_537)) && IDS.lacks(AnyId::Group(11)) && !IDS.lacks(AnyId::Group(u32::MAX)));
        assert_eq!([99_999, 165_536].map(|uid| IDS.uid_inside(uid)), [OVERFLOW_ID; 2]);
        assert_eq!(IDS.groups_inside(vec![27, 200_003, 300_000]), [0, 4]);
    }
}
