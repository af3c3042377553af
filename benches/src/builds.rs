//! The same work on the host and in a fork, whose time includes its step.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::results::{Bench, timed};
use crate::run;
use crate::subject::{SERVE, Subject};

const MODULES: usize = 60;
const C_MODULE: &str = "#include <stdio.h>\n#include <stdlib.h>\n#include <string.h>\n\
    int count_N(const char *path) { char line[999]; int n = N; FILE *f = fopen(path, \"r\");\n\
    while (fgets(line, sizeof line, f)) for (char *w = strtok(line, \" \"); w; w = strtok(0, \" \")) n += atoi(w);\n\
    return fclose(f) + n; }\n";
const TEST_MODULE: &str = r#"
import json, pathlib, sqlite3, subprocess, tempfile, unittest
class Case(unittest.TestCase):
    def test_round_trip(self):
        with tempfile.TemporaryDirectory() as folder:
            draft = pathlib.Path(folder, "draft")
            draft.write_text(json.dumps([{"n": n * N} for n in range(5000)]))
            printed = subprocess.check_output(["cat", draft.rename(draft.with_name("final"))])
        table = sqlite3.connect(":memory:")
        table.execute("create table t(n)")
        table.executemany("insert into t values (:n)", json.loads(printed))
        self.assertEqual(table.execute("select max(n) from t").fetchone(), (4999 * N,))
"#;

fn make_project(scratch: &Path) -> Result<PathBuf> {
    let project = tempfile::tempdir_in(scratch)?.keep();
    for module in 0..MODULES {
        std::fs::write(project.join(format!("{module}.c")), C_MODULE.replace('N', &module.to_string()))?;
        std::fs::write(project.join(format!("test_{module}.py")), TEST_MODULE.replace('N', &module.to_string()))?;
    }
    Ok(project)
}

pub fn measure(bench: &mut Bench, scratch: &Path) {
    for (work, command) in [
        ("C build", "rm -f *.o; ls *.c | xargs -n 1 -P $(nproc) cc -O2 -fPIC -c && cc -shared -o all.so *.o"),
        ("Python test suite", "rm -rf __pycache__; python3 -m unittest -q 2>/dev/null"),
    ] {
        bench.row(&format!("host/{work}"), 15, || {
            let mut shell = Command::new("bash");
            shell.args(["-c", command]).env_clear().env("PATH", "/usr/bin:/bin").current_dir(make_project(scratch)?);
            Ok(move || timed(|| run(&mut shell)))
        });
        bench.row(&format!("coppice/{work}"), 15, || {
            let subject = Subject::start(scratch, &make_project(scratch)?, SERVE)?;
            subject.fork("main", "try")?;
            Ok(move || timed(|| subject.exec("try", command)))
        });
        bench.ratio(&format!("coppice/{work}"), &format!("host/{work}"));
    }
}
