//! A download by `curl` from an allowed host, beside the same on the host. The server and the daemon have a network of their own.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::results::Bench;

const SAMPLES: usize = 10;
const WORK: &str = "download of 1 GiB";

/// Its arguments are the number of downloads, and the command that each is run by. It prints the seconds of each.
const SCRIPT: &str = r#"PATH=$PATH:/usr/sbin; unset {http,https,no}_proxy {HTTP,HTTPS,ALL,NO}_PROXY
    ip link set lo up; ip address add 192.0.2.7 dev lo; echo '192.0.2.7 files.test' >hosts; mount --bind hosts /etc/hosts
    coppice() { setpriv --inh-caps=-all --ambient-caps=-all "$COPPICE" "$@"; }
    /usr/bin/python3 -c "$SERVER" & trap "kill $!; coppice daemon stop >&2" EXIT
    until [[ -e ready ]]; do kill -0 $!; sleep .02; done
    mkdir project; cd project; coppice new main --allow-host files.test >&2
    for _ in $(seq $0); do $1 "curl -sSf $2 -o /dev/null -w '%{time_total}\n' files.test:8000"; done"#;

const SERVER: &str = "import socket
server, piece = socket.create_server(('192.0.2.7', 8000)), bytes(range(256)) * 4096
open('ready', 'w')
while True:
    with server.accept()[0] as client:
        client.recv(9999)
        client.sendall(b'HTTP/1.1 200 OK\\r\\nContent-Length: %d\\r\\n\\r\\n' % (1 << 30))
        for _ in range(1024):
            client.sendall(piece)";

fn times(scratch: &Path, runner: &str, options: &str) -> Result<Vec<f64>> {
    let (folder, mut command) = (tempfile::tempdir_in(scratch)?, Command::new("unshare"));
    if !rustix::process::geteuid().is_root() {
        command.args(["--map-current-user", "--keep-caps"]);
    }
    command.args(["--net", "--mount", "bash", "-ec", SCRIPT, &(SAMPLES + 1).to_string(), runner, options]);
    command.current_dir(&folder).env("SERVER", SERVER).env("COPPICE_HOME", folder.path().join("store"));
    crate::run(&mut command)?.lines().map(|line| Ok(line.parse()?)).collect()
}

pub fn measure(bench: &mut Bench, scratch: &Path) {
    if let Some(reason) = crate::absence(&["curl", "unshare", "setpriv"], false) {
        return bench.note(format!("Downloads weren't measured: {reason}"));
    }
    for (subject, runner, options) in [
        ("host", "bash -c", ""),
        ("coppice", "coppice exec main", "--noproxy '*'"),
        ("coppice's proxy", "coppice exec main", ""),
    ] {
        bench.row(&format!("{subject}/{WORK}"), SAMPLES, || {
            let mut times = times(scratch, runner, options)?.into_iter();
            Ok(move || times.next().map(Duration::from_secs_f64).context("there were too few downloads"))
        });
    }
    bench.ratio(&format!("host/{WORK}"), &format!("coppice/{WORK}"));
}
