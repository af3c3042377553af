//! Fits a repository to life in a branch. None of this goes back to the user's.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use coppice_sandbox::{Policy, Stack};
use coppice_trace::OsText;

use super::folders::{common_folder, git_folder_of};
use super::index::{self, CTIME, GID, Hash, INODE, MTIME, SIZE, UID};
use super::scratch::{Scratch, Write};
use super::{Files, Git};

const SIGNING_KEYS: [&str; 4] = ["commit.gpgsign", "push.gpgsign", "tag.forcesignannotated", "tag.gpgsign"];

pub fn is_about_signing(key: &OsText) -> bool {
    SIGNING_KEYS.iter().any(|each| key.bytes() == each.as_bytes())
}

fn appended(files: &dyn Files, path: PathBuf, lines: &[u8]) -> Result<Write> {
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

/// Has git pass over each hidden path, which looks empty and would be committed so.
pub fn for_hidden_paths(files: &dyn Files, policy: &Policy, scratch: &Path) -> Result<Vec<Write>> {
    let mut by_repository = BTreeMap::<_, Vec<_>>::new();
    for hidden in policy.hidden.iter().map(OsText::path).filter(|path| !path.iter().any(|name| name == ".git")) {
        for top in hidden.ancestors().skip(1).take_while(|top| top.starts_with(&policy.project)) {
            if let Some(git_folder) = git_folder_of(files, top)? {
                by_repository.entry(git_folder).or_default().push(hidden.strip_prefix(top)?.as_os_str());
                break;
            }
        }
    }
    let mut writes = Vec::new();
    for (git_folder, paths) in by_repository.into_iter().filter(|(folder, _)| !policy.protects(folder)) {
        let common = common_folder(files, &git_folder)?;
        let hash = Hash::in_settings(&files.read(&common.join("config"))?.unwrap_or_default());
        let mut copy = Scratch::empty(scratch, &git_folder, hash, false)?;
        copy.copy_index(files, "".as_ref())?;
        let listed = copy.git("").run(&[&["ls-files", "-zt", "--"].map(OsStr::new)[..], &paths].concat(), &[])?;
        let unmarked = listed.split_inclusive(|byte| *byte == 0).filter_map(|record| record.strip_prefix(b"H "));
        let unmarked = Vec::from_iter(unmarked).concat();
        if !unmarked.is_empty() {
            copy.git("").run(&["update-index", "--skip-worktree", "-z", "--stdin"], &unmarked)?;
            writes.extend(copy.writes(files)?.into_iter().filter(|write| write.path.ends_with("index")));
        }
        let exclude = common.join("info/exclude");
        let known = files.read(&exclude)?.unwrap_or_default();
        let is_new = |line: &Vec<u8>| !known.split_inclusive(|byte| *byte == b'\n').any(|known| known == line);
        let lines = Vec::from_iter(paths.iter().map(|path| pattern_for(path)).filter(is_new)).concat();
        if !lines.is_empty() && !writes.iter().any(|write| write.path == exclude) {
            writes.push(appended(files, exclude, &lines)?);
        }
    }
    Ok(writes)
}

/// A line of an ignore file that names just this path.
fn pattern_for(path: &OsStr) -> Vec<u8> {
    let escaped = path.as_bytes().iter().flat_map(|byte| match byte {
        b'\n' => vec![b'?'],
        b'*' | b'?' | b'[' | b'\\' | b' ' => vec![b'\\', *byte],
        _ => vec![*byte],
    });
    [b'/'].into_iter().chain(escaped).chain([b'\n']).collect()
}

/// Git rereads each file whose inode or change time isn't the one in the index, and a layer has others than the host.
/// So each entry that is current for the host's file gets those of the layer's.
pub fn with_stats_of(layers: &Stack, files: &dyn Files, top: &Path, policy: &Policy) -> Result<Option<Write>> {
    let Some(git_folder) = git_folder_of(files, top)? else { return Ok(None) };
    let hash = Hash::in_settings(&files.read(&common_folder(files, &git_folder)?.join("config"))?.unwrap_or_default());
    let path = git_folder.join("index");
    let Some(old) = files.read(&path)? else { return Ok(None) };
    let (Some(entries), Some(laid_top)) = (index::entries(&old, hash), layers.file(top)) else { return Ok(None) };
    let (host, laid, mut new) = (std::fs::File::open(top)?, std::fs::File::open(laid_top)?, old.clone());
    for entry in entries.iter().filter(|entry| !entry.path.is_empty()) {
        let stat = |folder| rustix::fs::statat(folder, &entry.path[..], rustix::fs::AtFlags::SYMLINK_NOFOLLOW);
        let (Ok(host), Ok(laid)) = (stat(&host), stat(&laid)) else { continue };
        // Git keeps the low 32 bits of each.
        let of_content = |it: &rustix::fs::Stat| {
            [(MTIME, it.st_mtime as u32), (MTIME + 1, it.st_mtime_nsec as u32), (SIZE, it.st_size as u32)]
        };
        let of_inode = |it: &rustix::fs::Stat| {
            [(CTIME, it.st_ctime as u32), (CTIME + 1, it.st_ctime_nsec as u32), (INODE, it.st_ino as u32)]
        };
        let mut fields = of_content(&host).into_iter().chain(of_inode(&host)).chain(of_content(&laid));
        if fields.all(|(field, value)| entry.get(&old, field) == value) {
            let (uid, gid) = policy.sole_user().map_or((laid.st_uid, laid.st_gid), |user| (user.uid, user.gid));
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
