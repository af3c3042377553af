//! `coppice serve e2b`, through E2B's own Python SDK.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use crate::results::{Bench, rest};
use crate::sdk::Sdk;
use crate::subject::Subject;

/// On the image that Docker is measured with. The program ends before the daemon does.
fn start(scratch: &Path) -> Result<(Sdk, Subject)> {
    let (subject, image) = (Subject::empty(scratch)?, crate::images::make_image(scratch, 0)?);
    let arguments = [&*std::env::var("COPPICE")?, &image.to_string_lossy()].map(str::to_owned);
    Ok((Sdk::start(&subject, include_str!("e2b_client.py"), &[&arguments[0], &arguments[1]])?, subject))
}

pub fn measure(bench: &mut Bench, scratch: &Path) {
    for (name, function) in [
        ("e2b/create and a first command", "create"),
        ("e2b/fork and a first command", "fork"),
        ("e2b/a command that does nothing", "nothing"),
        ("e2b/the same through coppice's SDK", "nothing_of_ours"),
    ] {
        bench.row(name, 100, || {
            let mut both = start(scratch)?;
            Ok(move || {
                let (sdk, _) = &mut both;
                rest();
                Ok(Duration::from_secs_f64(sdk.ask(function)?.trim().parse()?))
            })
        });
    }
    bench.ratio("docker/run and exec on an image", "e2b/create and a first command");
    bench.ratio("docker/run and exec on an image", "e2b/fork and a first command");
    bench.difference("e2b/a command that does nothing", "e2b/the same through coppice's SDK");
    for function in ["crowd", "files"] {
        bench.figure(&format!("e2b/{function}"), || start(scratch)?.0.ask(function));
    }
}
