//! Who a thread is and what it may do.

use anyhow::{Context, Result};
use coppice_trace::{AnyId, IdMap, OVERFLOW_ID};
use serde::{Deserialize, Serialize};

use crate::proc::Fields;
use crate::script::{Call, Script};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Credentials {
    /// Real, effective, saved and filesystem.
    uids: [u64; 4],
    gids: [u64; 4],
    groups: Vec<u32>,
    inheritable: u64,
    permitted: u64,
    effective: u64,
    bounding: u64,
    ambient: u64,
    secure_bits: u64,
    no_new_privileges: bool,
}

fn bits(set: u64) -> impl Iterator<Item = u64> {
    (0..64).filter(move |bit| set >> bit & 1 == 1)
}

impl Credentials {
    pub fn capture(status: &Fields, secure_bits: u64) -> Result<Self> {
        let ids = |name| status.list(name)?.try_into().ok().context("a process has four ids");
        Ok(Self {
            uids: ids("Uid")?,
            gids: ids("Gid")?,
            groups: status.list("Groups")?,
            inheritable: status.radix("CapInh", 16)?,
            permitted: status.radix("CapPrm", 16)?,
            effective: status.radix("CapEff", 16)?,
            bounding: status.radix("CapBnd", 16)?,
            ambient: status.radix("CapAmb", 16)?,
            secure_bits,
            no_new_privileges: status.number::<u8>("NoNewPrivs")? == 1,
        })
    }

    pub fn map_ids(&mut self, ids: IdMap) {
        self.uids = self.uids.map(|uid| ids.uid_inside(uid as u32).into());
        self.gids = self.gids.map(|gid| ids.gid_inside(gid as u32).into());
        self.groups = ids.groups_inside(std::mem::take(&mut self.groups));
    }

    /// The first of its ids that a sandbox lacks. One that has a single user does without supplementary groups.
    pub fn lacked_by(&self, ids: IdMap) -> Option<AnyId> {
        let groups = self.groups.iter().copied().filter(|_| ids.range().is_some());
        let gids = self.gids.into_iter().map(|gid| gid as u32).chain(groups).map(AnyId::Group);
        let mut all = self.uids.into_iter().map(|uid| AnyId::User(uid as u32)).chain(gids);
        all.find(|id| ids.lacks(*id) || ids.withholds(*id))
    }

    /// For a thread that starts out as `builder`, with its bounding set cut to `ceiling`. Whatever the image
    /// says, the thread ends up with no capability beyond `ceiling`.
    pub fn restore(&self, builder: &Self, ceiling: u64, script: &mut Script, calls: &mut Vec<Call>) {
        let mut set_capabilities = |effective: u64, permitted: u64| {
            const VERSION_3: u32 = 0x2008_0522;
            let sets = [effective, permitted, self.inheritable & ceiling];
            let halves = [sets.map(|set| set as u32), sets.map(|set| (set >> 32) as u32)];
            Call::new(libc::SYS_capset, [script.value([VERSION_3, 0]), script.value(halves)])
        };
        let with_inheritable = set_capabilities(builder.effective, builder.permitted);
        let last = set_capabilities(self.effective & ceiling, self.permitted & ceiling);

        // Without root the groups are the user's own, and can't be chosen. A group of the host's shows as the overflow id,
        // and an image may have a group of that number too.
        if (self.groups != builder.groups || builder.groups.contains(&OVERFLOW_ID)) && builder.uids[1] == 0 {
            let groups = script.bytes(bytemuck::cast_slice(&self.groups));
            calls.push(Call::new(libc::SYS_setgroups, [self.groups.len() as u64, groups]));
        }
        let changes_ids = (self.uids, self.gids) != (builder.uids, builder.gids);
        if changes_ids {
            let ([ruid, euid, suid, fsuid], [rgid, egid, sgid, fsgid]) = (self.uids, self.gids);
            calls.extend([
                Call::prctl(libc::PR_SET_SECUREBITS, libc::SECBIT_NO_SETUID_FIXUP as u64),
                Call::new(libc::SYS_setresgid, [rgid, egid, sgid]),
                Call::new(libc::SYS_setfsgid, [fsgid]),
                Call::new(libc::SYS_setresuid, [ruid, euid, suid]),
                Call::new(libc::SYS_setfsuid, [fsuid]),
            ]);
        }
        if self.inheritable != 0 {
            calls.push(with_inheritable);
        }
        let raise =
            |bit| Call::new(libc::SYS_prctl, [libc::PR_CAP_AMBIENT as u64, libc::PR_CAP_AMBIENT_RAISE as u64, bit]);
        calls.extend(bits(self.ambient & ceiling).map(raise));
        calls.extend(bits(ceiling & !self.bounding).map(|bit| Call::prctl(libc::PR_CAPBSET_DROP, bit)));
        if changes_ids || self.secure_bits != 0 {
            calls.push(Call::prctl(libc::PR_SET_SECUREBITS, self.secure_bits));
        }
        calls.push(last);
        if self.no_new_privileges {
            calls.push(Call::prctl(libc::PR_SET_NO_NEW_PRIVS, 1));
        }
    }
}
