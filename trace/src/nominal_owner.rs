//! The owner that a file would have, in a sandbox with only one user. It is kept in an extended attribute, which only
//! files and folders can have. Steps hold it as the file's owner, and never hold the attribute.

use crate::Owner;

/// A file without it is the only user's.
pub const ATTRIBUTE: &str = "user.coppice.owner";

pub fn encode(Owner { uid, gid }: Owner) -> String {
    format!("{uid}:{gid}")
}

pub fn decode(value: &[u8]) -> Option<Owner> {
    let (uid, gid) = str::from_utf8(value).ok()?.split_once(':')?;
    Some(Owner { uid: uid.parse().ok()?, gid: gid.parse().ok()? })
}
