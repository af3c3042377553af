//! The rules of the source tree that `docs/architecture.md` states and the compiler doesn't check.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use coppice_tests::*;

/// All the source of a module, whether it is a file or a folder.
fn source(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| source(&entry.unwrap().path())).collect(),
        Err(_) if path.extension().is_none() => fs::read_to_string(path.with_extension("rs")).unwrap(),
        Err(_) if path.extension().is_some_and(|ending| ending == "rs") => fs::read_to_string(path).unwrap(),
        Err(_) => String::new(),
    }
}

/// The first name of each path that starts with `crate::`.
fn modules_used(source: &str) -> Vec<&str> {
    let code = source.lines().filter(|line| !line.trim_start().starts_with("//"));
    let paths = code.flat_map(|line| line.split("crate::").skip(1)).flat_map(|rest| match rest.strip_prefix('{') {
        Some(list) => list.split(", ").collect(),
        None => vec![rest],
    });
    paths.map(|path| path.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap()).collect()
}

#[test]
fn each_module_uses_only_those_declared_above_it() {
    for package in ["agents", "daemon", "machine"] {
        let folder = Path::new(CHECKOUT).join(package).join("src");
        let root = source(&folder.join("lib"));
        let declarations = root.lines().filter_map(|line| line.trim_start_matches("pub ").strip_prefix("mod "));
        let modules = Vec::from_iter(declarations.map(|name| name.trim_end_matches(';')));
        assert!(modules.len() >= 4);
        for (place, module) in modules.iter().enumerate() {
            for used in modules_used(&source(&folder.join(module))) {
                assert!(modules[..=place].contains(&used), "in {package}, {module} uses crate::{used}");
            }
        }
    }
}

#[test]
fn the_client_builds_without_the_engine() {
    let mut tree = Command::new(env!("CARGO"));
    tree.args("tree --locked --package coppice-runtime --edges normal --prefix none".split(' ')).current_dir(CHECKOUT);
    let tree = Running::start(tree.stdout(Stdio::piped()).stderr(Stdio::piped())).finish().ok();
    let has = |package: &str| tree.lines().any(|line| line.split(' ').next() == Some(package));
    assert!(has("coppice-trace"), "{tree}");
    for package in ["coppice-checkpoint", "coppice-sandbox", "libsqlite3-sys", "object_store", "oci-spec"] {
        assert!(!has(package), "the client depends on {package}");
    }
}
