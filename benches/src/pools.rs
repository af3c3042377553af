//! How busy a pool keeps a model's server, against a `rollout` for each batch, and what it keeps over many batches.

use std::path::Path;

use crate::results::Bench;
use crate::sdk::Sdk;
use crate::subject::{Subject, make_project};

const TURNS: usize = 6;

pub fn measure(bench: &mut Bench, scratch: &Path) {
    for (manner, name) in [
        ("overlap", "pool/new weights under a new name"),
        ("hold", "pool/held for new weights"),
        ("drain", "pool/drained for new weights"),
        ("anew", "pool/a rollout for each batch"),
        ("flat", "pool/memory and disk"),
    ] {
        bench.figure(name, || {
            let (subject, folder) = (Subject::empty(scratch)?, tempfile::tempdir_in(scratch)?);
            let (executable, project) = (std::env::var("COPPICE")?, make_project(folder.path(), 50)?);
            let (project, program) = (project.to_string_lossy(), crate::meta::program(TURNS));
            let arguments = [&*executable, &project, manner].into_iter().chain(program.iter().map(|word| &**word));
            let sentence = Sdk::start(&subject, include_str!("pools.py"), &Vec::from_iter(arguments))?.line()?;
            Ok(format!("{name}: {}.", sentence.trim()))
        });
    }
}
