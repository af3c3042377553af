use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use coppice_trace::merge::{self, Tree};
use coppice_trace::{Content, Id, Kind, Meta, Node, OnConflict, Writer, diff, directory};

use crate::scratch_store;

/// A word for each node, such as `a/b=text`, `a/x=text*` if it is executable, `a/l>target` or `empty/`.
pub fn tree(writer: &mut Writer, words: &str) -> Id {
    let meta = |mode| Meta { mode, ..Meta::default() };
    words.split_whitespace().fold(directory::empty(), |root, word| {
        let (path, mode, kind) = match word.split_once(['=', '>']) {
            Some((path, target)) if word.contains('>') => (path, 0o777, Kind::Symlink(target.into())),
            Some((path, text)) => {
                let content = Content::store(writer, text.trim_end_matches('*').replace(',', "\n").as_bytes()).unwrap();
                (path, if text.ends_with('*') { 0o755 } else { 0o644 }, Kind::File { content, link: None })
            }
            None => (word, 0o755, Kind::Directory { entries: directory::empty(), opaque: false }),
        };
        directory::graft(writer, root, &Path::new("/").join(path), Node { meta: meta(mode), kind }, &|_| meta(0o755))
            .unwrap()
    })
}

pub fn merged(writer: &mut Writer, [base, ours, theirs]: [Id; 3]) -> Result<Id, Vec<PathBuf>> {
    let changes = diff::changes(writer, Path::new(""), base, theirs).unwrap();
    let plan = merge::plan(writer, changes, theirs, &Tree(ours), &|_| OnConflict::Refuse).unwrap();
    if plan.conflicts.is_empty() { Ok(Tree(ours).edited(writer, plan.edits).unwrap()) } else { Err(plan.conflicts) }
}

#[test]
fn each_kind_of_change_merges_or_conflicts_the_same_either_way() {
    let (_folder, store) = scratch_store();
    let writer = &mut store.writer();
    for (base, one, other, wanted) in [
        ("f=1,2,3", "f=x,2,3", "f=1,2,y", Some("f=x,2,y")),
        ("f=1,2,3", "f=x,2,3", "f=1,2,3*", Some("f=x,2,3*")),
        ("f=\0", "f=\0x", "f=\0*", Some("f=\0x*")),
        ("f=1", "f=x", "f=x*", Some("f=x*")),
        ("f=1 g=1", "g=1", "f=1", Some("")),
        ("f=1", "", "", Some("")),
        ("", "f=1", "f=1", Some("f=1")),
        ("", "d/a=1", "d/b=1", Some("d/a=1 d/b=1")),
        ("d/e/a=1", "", "d/e/a=1 d/e/b=1", Some("d/e/b=1")),
        ("l>a f=1", "l>b f=1", "l>a f>l", Some("l>b f>l")),
        ("d/a=1 f=1", "d=1 f=1", "d/a=1 f/a=1", Some("d=1 f/a=1")),
        ("f=1,2,3", "f=x,2,3", "f=y,2,3", None),
        ("f=1,2,3", "f=x,2,3", "f=1,y,3", None),
        ("f=\0,2,3,4", "f=\0,x,3,4", "f=\0,2,3,y", None),
        ("f=1", "", "f=2", None),
        ("f=1", "", "f=1*", None),
        ("", "f=1", "f=2", None),
        ("", "f=1", "f=1*", None),
        ("", "f=1", "f/a=1", None),
        ("l>a", "l>b", "l>c", None),
        ("f=1", "f>a", "f=2", None),
        ("d/a=1", "d=1", "d/a=1 d/b=1", None),
        ("d/a=1", "", "d/a=2", None),
    ] {
        let wanted = wanted.map(|words| tree(writer, words));
        for sides in [[base, one, other], [base, other, one]] {
            let trees = sides.map(|words| tree(writer, words));
            assert_eq!(merged(writer, trees).ok(), wanted, "{sides:?}");
        }
    }
}

#[test]
fn changes_to_different_files_always_merge() {
    let (_folder, store) = scratch_store();
    let (writer, mut random) = (&mut store.writer(), fastrand::Rng::with_seed(5));
    for _ in 0..200 {
        let mut sides: [BTreeMap<String, &str>; 4] = Default::default();
        for _ in 0..8 {
            let path = format!("{}f{}", ["", "a/", "a/b/", "c/"][random.usize(..4)], random.u8(..3));
            let [old, new] = [(); 2].map(|()| ["", "=1", "=2", "=1*", ">x"][random.usize(..5)]);
            let versions = if random.bool() { [old, new, old, new] } else { [old, old, new, new] };
            sides.iter_mut().zip(versions).for_each(|(side, version)| _ = side.insert(path.clone(), version));
        }
        let words = sides.map(|side| {
            side.iter()
                .filter(|(_, node)| !node.is_empty())
                .map(|(path, node)| format!("{path}{node} "))
                .collect::<String>()
        });
        let [base, ours, theirs, wanted] = words.each_ref().map(|words| tree(writer, words));
        let [one_way, other_way] =
            [[base, ours, theirs], [base, theirs, ours]].map(|trees| merged(writer, trees).unwrap());
        // A folder that each side emptied of different files stays.
        let differences = diff::changes(writer, Path::new(""), wanted, one_way).unwrap();
        assert!(
            one_way == other_way
                && differences
                    .iter()
                    .all(|change| change.old.is_none() && change.new.as_ref().unwrap().entries().is_some()),
            "{words:?}"
        );
    }
}

#[test]
fn lines_merge_as_in_git() {
    let (folder, mut random, mut clean) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(5), 0);
    for _ in 0..300 {
        let ending = ["\n", "\r\n"][random.usize(..2)];
        let base: Vec<_> = (0..random.usize(..16)).map(|number| format!("é{number}{ending}")).collect();
        let is_cut = random.bool();
        let mut edited = |edits| {
            let mut lines = base.clone();
            for edit in 0..edits {
                let start = random.usize(..=lines.len());
                let (end, new) = (
                    lines.len().min(start + random.usize(..3)),
                    random.bool().then(|| format!("new {edit} {}{ending}", random.u8(..2))),
                );
                lines.splice(start..end, new);
            }
            let text = lines.concat();
            if is_cut { text.trim_end().to_owned() } else { text }
        };
        let versions = [edited(2), edited(0), edited(2)];
        ["ours", "base", "theirs"]
            .iter()
            .zip(&versions)
            .for_each(|(name, text)| std::fs::write(folder.path().join(name), text).unwrap());
        let git = Command::new("git")
            .args(["merge-file", "-p", "ours", "base", "theirs"])
            .current_dir(&folder)
            .output()
            .unwrap();
        let [ours, base, theirs] = versions.each_ref().map(String::as_bytes);
        let text = |bytes| String::from_utf8(bytes).unwrap();
        assert_eq!(
            merge::lines(base, ours, theirs).map(text),
            git.status.success().then(|| text(git.stdout)),
            "{versions:?}"
        );
        clean += u32::from(git.status.success());
    }
    assert!((50..250).contains(&clean), "{clean}");
}
