"""What a task suite needs of the internet: a registry on localhost:5000, and a Debian mirror at 192.0.2.7.

Run it as root in a network of its own, with the folder of the test programs. It returns once both are serving.
"""

import json
import os
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

from images import digest, file, layer

REGISTRY = "http://localhost:5000/v2"
SOURCES = layer(
    file("etc/apt/sources.list", "deb [trusted=yes] http://192.0.2.7/ ./\n", mode=0o644),
    file("usr/sbin/policy-rc.d", "#!/bin/sh\nexit 101\n"),
)
# As the official image does, it sets a cluster up at first with a server that only its socket reaches.
POSTGRES = """#!/bin/bash -e
if [[ $(id -u) = 0 ]]; then
    install -do postgres -m 700 "$PGDATA" /run/postgresql
    exec setpriv --reuid postgres --regid postgres --init-groups "$0" "$@"
fi
if [[ ! -s $PGDATA/PG_VERSION ]]; then
    initdb --no-sync --auth trust --pwfile <(echo "$POSTGRES_PASSWORD")
    echo 'host all all all scram-sha-256' >>"$PGDATA/pg_hba.conf"
    pg_ctl -wo '-c listen_addresses=' start
    for script in /docker-entrypoint-initdb.d/*.sql; do [[ ! -e $script ]] || psql -v ON_ERROR_STOP=1 -f "$script"; done
    pg_ctl -w stop
fi
exec "$@"
"""


def ask(method, url, data=None, kind="application/octet-stream"):
    return urllib.request.urlopen(urllib.request.Request(url, data, {"Content-Type": kind}, method=method))


def push(name, layers, **settings):
    def upload(data, kind):
        place = ask("POST", f"{REGISTRY}/{name}/blobs/uploads/").headers["Location"]
        ask("PUT", f"{place}&digest={digest(data)}", data)
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": digest(data), "size": len(data)}

    stored = [upload(each, "layer.v1.tar") for each in layers]
    rootfs = {"type": "layers", "diff_ids": [each["digest"] for each in stored]}
    config = json.dumps({"os": "linux", "architecture": "amd64", "config": settings, "rootfs": rootfs}).encode()
    kind = "application/vnd.oci.image.manifest.v1+json"
    manifest = {"schemaVersion": 2, "mediaType": kind, "config": upload(config, "config.v1+json"), "layers": stored}
    ask("PUT", f"{REGISTRY}/{name}/manifests/latest", json.dumps(manifest).encode(), kind)


def await_server(url):
    for _ in range(600):
        try:
            return ask("GET", url)
        except urllib.error.URLError:
            time.sleep(0.05)
    sys.exit(f"{url} doesn't answer")


tools = Path(sys.argv[1])
subprocess.run("ip link set lo up; ip address add 192.0.2.7 dev lo", shell=True, check=True)
storage = {"filesystem": {"rootdirectory": os.path.abspath("registry")}}
Path("registry.yml").write_text(json.dumps({"version": "0.1", "storage": storage, "http": {"addr": "127.0.0.1:5000"}}))
quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
subprocess.Popen(["docker-registry", "serve", "registry.yml"], **quiet)
subprocess.Popen([sys.executable, "-m", "http.server", "-b", "192.0.2.7", "-d", tools / "mirror", "80"], **quiet)
await_server(f"{REGISTRY}/")
await_server("http://192.0.2.7/Packages")

path = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
push("debian", [(tools / "debian.tar").read_bytes(), SOURCES], Env=[path], Cmd=["bash"])
push(
    "postgres",
    [(tools / "services.tar").read_bytes(), SOURCES, layer(file("usr/local/bin/docker-entrypoint.sh", POSTGRES))],
    Env=[f"{path}:/usr/lib/postgresql/15/bin", "PGDATA=/var/lib/postgresql/data"],
    Entrypoint=["docker-entrypoint.sh"],
    Cmd=["postgres", "-c", "listen_addresses=*"],
    Volumes={"/var/lib/postgresql/data": {}},
)
