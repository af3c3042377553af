//! Forks and steps of a process with 1 GiB of memory.

use std::path::Path;

use anyhow::Result;

use crate::results::{Bench, timed};
use crate::subject::{Readiness, Subject, make_project};

/// For each line, it writes to each page of another MiB and answers with a byte that it has had from the start.
const START: &str = r#"coproc python3 -uc '
import os, sys
heap = bytearray(os.urandom(1 << 30))
for count, _ in enumerate(sys.stdin):
    heap[count % 999 << 20 : count % 999 + 1 << 20 : 4096] = os.urandom(256)
    print(heap[-8:].hex())
'; write() { echo >&${COPROC[1]}; read -ru $COPROC; }; write; token=$REPLY"#;
const WRITE: &str = "write; [[ $REPLY = $token ]]";

pub fn measure(bench: &mut Bench, scratch: &Path) {
    let start = || Subject::start(scratch, &make_project(scratch, 50)?, START);
    bench.row("coppice/step, 1 GiB", 200, || {
        let subject = start()?;
        Ok(move || timed(|| subject.exec("main", WRITE)))
    });
    bench.ratio("criu/dump, 1 GiB", "coppice/step, 1 GiB");
    for (work, readiness, samples) in [
        ("fork", Readiness::Prepared, 100),
        ("unprepared fork", Readiness::Warm, 100),
        ("first fork", Readiness::NeverForked, 50),
        ("fork from disk", Readiness::OnDisk, 20),
    ] {
        bench.row(&format!("coppice/{work}, 1 GiB"), samples, || -> Result<_> {
            let subject = start()?;
            Ok(move || subject.time_fork(readiness, WRITE, None, WRITE))
        });
        bench.ratio("criu/restore, 1 GiB", &format!("coppice/{work}, 1 GiB"));
    }
}
