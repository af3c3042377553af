//! Fits a repository to life in a branch. None of this goes back to the user's.

use std::path::{Path, PathBuf};

use anyhow::Result;
use coppice_policy::Policy;
use coppice_sandbox::Stack;
use coppice_trace::OsText;

use super::folders::{common_folder, git_folder_of};
use super::index::{self, CTIME, GID, Hash, INODE, MTIME, SIZE, UID};
use super::scratch::Write;
use super::{Files, Git};

const SIGNING_KEYS: [&str; 4] = ["commit.gpgsign", "push.gpgsign", "tag.forcesignannotated", "tag.gpgsign"];

pub fn is_about_signing(key: &OsText) -> bool {
    SIGNING_KEYS.iter().any(|each| key.bytes() == each.as_bytes())
}

pub fn appended(files: &dyn Files, path: PathBuf, lines: &[u8]) -> Result<Write> {
    let old = files.read(&path)?;
    let new = [old.as_deref().unwrap_or_default(), b"\n# Added by coppice, for this branch alone.\n", lines].concat();
    Ok(Write { path, old, new: Some(new) })
}

/// A branch has no key, so the repository at `top` gets settings that override any wish to sign.
pub fn without_signing(files: &dyn Files, top: &Path, home: Option<&Path>) -> Result<Option<Write>> {
    let Some(git_folder) = git_folder_of(files, top)? else { return Ok(None) };
    let git = Git::plain().with("GIT_CONFIG_NOSYSTEM", "0").with("GIT_DIR", &git_folder);
    let git = home.into_iter().fold(git, |git, home| git.with("HOME", home));
    // Without git on the host, nobody signs.
    let Ok(Some(_)) = git.ask(&["config", "--get-regexp", &SIGNING_KEYS.join("|")]) else { return Ok(None) };
    let lines = SIGNING_KEYS.map(|key| format!("[{} = false\n", key.replace('.', "]\n\t"))).concat();
    appended(files, common_folder(files, &git_folder)?.join("config"), lines.as_bytes()).map(Some)
}

/// Git rereads each file whose inode or change time isn't the one in the index, and a layer has others than the host.
/// So each entry that is current for the host's file gets those of the layer's.
pub fn with_stats_of(layers: &Stack, files: &dyn Files, top: &Path, policy: &Policy) -> Result<Option<Write>> {
    let Some(git_folder) = git_folder_of(files, top)? else { return Ok(None) };
    let hash = Hash::of(files, &common_folder(files, &git_folder)?)?;
    let path = git_folder.join("index");
    let Some(old) = files.read(&path)? else { return Ok(None) };
    let Some(entries) = index::entries(&old, hash) else { return Ok(None) };
    let laid =
        layers.places(top).filter(|place| place.is_dir()).map(std::fs::File::open).collect::<Result<Vec<_>, _>>()?;
    let (host, mut new, ids) = (std::fs::File::open(top)?, old.clone(), policy.ids());
    for entry in entries.iter().filter(|entry| !entry.path.is_empty()) {
        let stat = |folder| rustix::fs::statat(folder, &entry.path[..], rustix::fs::AtFlags::SYMLINK_NOFOLLOW);
        let (Ok(host), Some(laid)) = (stat(&host), laid.iter().find_map(|layer| stat(layer).ok())) else { continue };
        // Git keeps the low 32 bits of each.
        let of_content = |it: &rustix::fs::Stat| {
            [(MTIME, it.st_mtime as u32), (MTIME + 1, it.st_mtime_nsec as u32), (SIZE, it.st_size as u32)]
        };
        let of_inode = |it: &rustix::fs::Stat| {
            [(CTIME, it.st_ctime as u32), (CTIME + 1, it.st_ctime_nsec as u32), (INODE, it.st_ino as u32)]
        };
        let mut fields = of_content(&host).into_iter().chain(of_inode(&host)).chain(of_content(&laid));
        if fields.all(|(field, value)| entry.get(&old, field) == value) {
            let (uid, gid) = (ids.uid_inside(laid.st_uid), ids.gid_inside(laid.st_gid));
            for (field, value) in of_inode(&laid).into_iter().chain([(UID, uid), (GID, gid)]) {
                entry.set(&mut new, field, value);
            }
        }
    }
    if new == old {
        return Ok(None);
    }
    index::seal(&mut new, hash);
    Ok(Some(Write { path, old: Some(old), new: Some(new) }))
}
