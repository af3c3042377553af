//! The ids inside extended attributes, which the kernel gives and takes in the numbers of the caller's user namespace.

use crate::AnyId;

pub const CAPABILITIES: &[u8] = b"security.capability";
/// File capabilities of revision 3 end with the uid that must be root for them to hold. In revision 2 that is 0.
const REVISION_2_BYTES: usize = 20;
/// The high byte of their first word.
const REVISION_AT: usize = 3;

/// A list has a version, and then entries of a tag, permissions and an id.
const ACL_HEADER_BYTES: usize = 4;
const ACL_ENTRY_BYTES: usize = 8;
const ACL_USER: u8 = 2;
const ACL_GROUP: u8 = 8;

pub fn is_acl(name: &[u8]) -> bool {
    name.starts_with(b"system.posix_acl_")
}

fn named_by(entry: &[u8; ACL_ENTRY_BYTES]) -> Option<AnyId> {
    match *entry {
        [ACL_USER, 0, _, _, id @ ..] => Some(AnyId::User(u32::from_le_bytes(id))),
        [ACL_GROUP, 0, _, _, id @ ..] => Some(AnyId::Group(u32::from_le_bytes(id))),
        _ => None,
    }
}

pub fn named_in_acl(value: &[u8]) -> impl Iterator<Item = AnyId> {
    value.get(ACL_HEADER_BYTES..).unwrap_or_default().as_chunks().0.iter().filter_map(named_by)
}

/// Replaces each id in an attribute. What has another shape stays as it is, for the kernel to refuse.
pub fn translate(name: &[u8], value: &mut Vec<u8>, other: impl Fn(AnyId) -> u32) {
    if is_acl(name) {
        for entry in value.get_mut(ACL_HEADER_BYTES..).unwrap_or_default().as_chunks_mut().0 {
            if let Some(id) = named_by(entry) {
                entry[4..].copy_from_slice(&other(id).to_le_bytes());
            }
        }
    } else if name == CAPABILITIES {
        let root = match (value.get(REVISION_AT), value.get(REVISION_2_BYTES..)) {
            (Some(2), Some([])) => 0,
            (Some(3), Some(&[a, b, c, d])) => u32::from_le_bytes([a, b, c, d]),
            _ => return,
        };
        let root = other(AnyId::User(root));
        value.truncate(REVISION_2_BYTES);
        value[REVISION_AT] = if root == 0 { 2 } else { 3 };
        value.extend((root != 0).then_some(root.to_le_bytes()).into_iter().flatten());
    }
}
