//! `--allow-host`. Every server is the test's own: on loopback, or in a network namespace that it has made.

use coppice_tests::*;
use serde_json::json;

use crate::gates::{JUDGE, asked};

/// A `curl` that always uses the proxy. It prints the body, or else what the proxy said.
const VIA_PROXY: &str = "curl -sS --noproxy ''";

/// A server that answers with the request's `Host` and path, and its port.
fn echo() -> (Model, String) {
    let server = Model::start(|asked, line| {
        line.respond(200, "connection: close\r\n", &format!("{} {}\n", asked.headers["host"], asked.path))
    });
    let port = server.url.rsplit(':').next().unwrap().to_owned();
    (server, port)
}

/// Runs a script on a network of its own, where `programs/registry.py` is at the ordinary address `registry.test`,
/// and at local ones under other names.
fn with_registry(rig: &Rig, script: &str) -> String {
    rig.add_program("registry.py");
    rig.write("hosts", "127.0.0.1 localhost loop.test\n192.0.2.7 registry.test a.registry.test\n169.254.7.7 link.test\n0.0.0.0 zero.test\n");
    let setup =
        "PATH=$PATH:/usr/sbin; ip link set lo up; ip address add 192.0.2.7 dev lo; ip address add 169.254.7.7 dev lo
        echo 0 >/proc/sys/net/ipv4/ip_unprivileged_port_start; mount --bind hosts /etc/hosts";
    let serve = "setpriv --pdeathsig KILL python3 registry.py registry.test ~/served >/dev/null 2>&1 &
        until [[ -e ~/served/ready ]]; do kill -0 $!; sleep .02; done";
    rig.host_apart("--mount --net", setup, &format!("{serve}\n{script}"))
}

#[apply(rootless_scenario)]
fn pip_npm_cargo_and_git_work_in_a_fork(rig: &Rig) {
    rig.write(
        "crate/Cargo.toml",
        "[package]\nname = 'app'\nedition = '2021'\n[dependencies]\ntiny = { version = '1', registry = 'test' }\n",
    );
    rig.write("crate/src/lib.rs", "");
    rig.write("fetch", format!(r#"set -e; cert=~/served/cert.pem; url=https://registry.test
        {tools}/python/bin/pip install -q --disable-pip-version-check --no-compile --cert $cert --index-url $url/simple --target site tiny
        npm install --silent --no-audit --no-update-notifier --cafile $cert --registry $url/npm/ tiny
        (cd crate; PATH={tools}/rust/bin CARGO_HTTP_CAINFO=$cert CARGO_REGISTRIES_TEST_INDEX=sparse+$url/index/ cargo fetch -q)
        git -c http.sslCAInfo=$cert clone -q $url/tiny.git secure; git clone -q http://registry.test/tiny.git plain
        cat site/tiny.py node_modules/tiny/index.js ~/.cargo/registry/src/*/tiny-1.0.0/src/lib.rs secure/file plain/file"#, tools = tools()));
    let script = "coppice new main --allow-host registry.test --ro ~/served >&2; coppice fork main fork >&2; coppice exec fork 'bash fetch'";
    assert_eq!(with_registry(rig, script), "from pip\nfrom npm\nfrom cargo\nfrom git\nfrom git");
    let connections = rig.events("fork", "connection");
    assert!(connections.iter().all(|each| each["host"] == "registry.test" && each["reversibility"] == "irreversible"));
    assert!(
        connections.iter().any(|each| each["request"] == "GET /tiny.git/HEAD" && each["address"] == "192.0.2.7:80")
    );
}

#[apply(scenario)]
fn no_name_or_pattern_opens_a_local_address_that_was_not_named(rig: &Rig) {
    let probe = |targets: &str| {
        format!(
            r#"for host in {targets}; do for tunnel in '' -p; do
        {VIA_PROXY} $tunnel -o /dev/null -w '%{{http_code}}/%{{http_connect}} ' -g http://$host/ready 2>/dev/null; done; echo; done"#
        )
    };
    rig.write("local", probe("loop.test link.test zero.test localhost 127.0.0.1 169.254.7.7 0x7f.1 [::ffff:127.0.0.1] [::1] 0.0.0.0 192.0.2.7"));
    rig.write("named", probe("loop.test link.test registry.test a.registry.test a.registry.test:81 192.0.2.7"));
    let script = r#"both() { coppice fork $1 $1-fork >&2; coppice exec $1 "bash $1"; coppice exec $1-fork "bash $1"; }
        coppice new local --allow-host '*' --allow-host loop.test --allow-host link.test >&2; both local
        coppice new named --allow-host loop.test --allow-host link.test --allow-host 169.254.7.7:80 --allow-host '*.registry.test:80' >&2; both named
        coppice exec local 'curl -s --noproxy "*" 169.254.7.7 || curl -s --noproxy "*" link.test || echo no other way'"#;
    let (closed, open) = ("403/000 000/403 \n", "200/000 200/200 \n");
    let (local, named) = (closed.repeat(10) + open, [closed, open, closed, open, closed, closed].concat());
    assert_eq!(with_registry(rig, script), local.repeat(2) + &named.repeat(2) + "no other way");
}

#[apply(scenario)]
fn a_named_port_of_the_hosts_loopback_is_open_and_recorded(rig: &Rig) {
    let ((_server, port), (other, other_port)) = (echo(), echo());
    rig.run(&format!("new main --allow-host localhost:{port}"));
    rig.run("fork main fork");
    rig.run("fork main offline --no-network");
    for branch in ["main", "fork"] {
        assert_eq!(rig.exec(branch, &format!("curl -sS 127.0.0.1:{port}/direct")), format!("127.0.0.1:{port} /direct"));
        assert_eq!(
            rig.exec(branch, &format!("{VIA_PROXY} -H 'Host: other' localhost:{port}/a?b")),
            format!("localhost:{port} /a?b")
        );
        let refused =
            rig.try_exec(branch, &format!("curl -s localhost:{other_port} || {VIA_PROXY} localhost:{other_port}"));
        assert!(
            refused.ok().contains("is not an allowed host") && refused.stderr.contains("was refused a connection"),
            "{}",
            refused.stderr
        );
    }
    assert_eq!(
        rig.exec("offline", &format!("curl -s localhost:{port} || {VIA_PROXY} -f localhost:{port} 2>&- || echo none")),
        "none"
    );
    assert!(other.requests().is_empty());
    assert!(
        rig.exec("main", "exec 3<>/dev/tcp/127.0.0.1/26775; echo '\x16 nonsense' >&3; cat <&3; exec 3>&-")
            .contains("400 Bad Request")
    );

    let closed = rig.events("main", "connection_closed");
    assert!(
        closed.len() == 2
            && closed.iter().all(|each| each["sent"].as_u64() > Some(40) && each["received"].as_u64() > Some(40))
    );
    assert!(
        rig.run("rollback main main@0")
            .contains(&format!("Not undone, step 2: a connection to localhost:{port} (it is irreversible)"))
    );
    rig.try_run("new bad --allow-host localhost:26774").fails(2, &["coppice's own"]);
    rig.try_run("new bad --allow-host a.test:0").fails(2, &["1 to 65535"]);
}

#[apply(scenario)]
fn a_step_leaves_a_connection_alone_and_a_fork_finds_it_reset(rig: &Rig) {
    let (_server, port) = echo();
    rig.run(&format!("new main --allow-host 127.0.0.1:{port}"));
    rig.exec("main", &format!("exec 3<>/dev/tcp/127.0.0.1/{port}; printf 'GET /held HTTP/1.1\\r\\nHost: h\\r\\n' >&3"));
    rig.run("fork main fork");
    assert!(rig.exec("main", "printf '\\r\\n' >&3; head -n 5 <&3").ends_with("h /held"));
    assert!(rig.exec("fork", "! cat <&3 2>&1").contains("reset"));
    assert!(rig.exec("fork", &format!("curl -sS 127.0.0.1:{port}/new")).ends_with("/new"));
}

#[apply(rootless_scenario)]
fn a_gate_is_asked_about_connections_and_an_undone_step_names_them(rig: &Rig) {
    let (server, port) = echo();
    rig.try_with("new main --allow-host 127.0.0.1 --gate _ --review _", &[JUDGE, "! grep -q '\"path\":\"bad\"'"]).ok();
    assert_eq!(rig.exec("main", &format!("curl -sS 127.0.0.1:{port}/wr''ong")), "coppice: HINT");
    assert_eq!(
        asked(rig)[1],
        json!({ "branch": "main", "type": "connection", "host": "127.0.0.1", "port": port.parse::<u16>().unwrap(), "request": "GET /wrong" })
    );
    assert!(server.requests().is_empty());
    rig.try_exec("main", &format!("curl -sS 127.0.0.1:{port} >bad"))
        .fails(126, &["not undone: a connection to 127.0.0.1"]);
}

#[apply(rootless_scenario)]
fn the_daemons_own_proxy_is_used(rig: &Rig) {
    rig.write(
        "proxy.py",
        "import socket
server = socket.create_server(('127.0.0.1', 3128))
open('ready', 'w')
for opening in b'', b'HTTP/1.1 200 OK\\r\\n\\r\\n':
    with server.accept()[0] as client:
        head = client.recv(9999)
        if opening:
            client.send(opening)
            client.recv(9999)
        client.send(b'HTTP/1.0 200 OK\\r\\n\\r\\n' + head)",
    );
    let script = "setpriv --pdeathsig KILL python3 proxy.py & until [[ -e ready ]]; do kill -0 $!; sleep .02; done
        export {HTTP,HTTPS}_PROXY=http://user:word@127.0.0.1:3128; coppice new main --allow-host 192.0.2.7 >&2
        coppice exec main 'curl -sS 192.0.2.7/a; curl -sSp 192.0.2.7:8'";
    let heads = rig.host_apart("--net", "PATH=$PATH:/usr/sbin; ip link set lo up", script);
    assert!(
        heads.starts_with("GET http://192.0.2.7:80/a HTTP/1.1\r\n") && heads.contains("CONNECT 192.0.2.7:8 "),
        "{heads}"
    );
    assert_eq!(heads.matches("Proxy-Authorization: Basic dXNlcjp3b3Jk\r\n").count(), 2);
}

#[apply(rootless_scenario)]
fn each_plain_request_is_decided_even_if_its_server_keeps_the_connection(rig: &Rig) {
    let server = Model::start(|asked, line| line.respond(200, "", &asked.path));
    rig.try_with("new main --allow-host 127.0.0.1 --gate _", &[JUDGE]).ok();
    assert_eq!(
        rig.exec("main", &format!("curl -s --http2 {0}/a {0}/wr''ong {0}/b", server.url)),
        "/acoppice: HINT\n/b"
    );
}

#[apply(rootless_scenario)]
fn an_agent_reaches_its_gateway_whatever_goes_through_the_proxy(rig: &Rig) {
    let model = Model::with_commands(&[]);
    rig.add_program("agent.py");
    rig.run("new start --allow-host 127.0.0.1");
    for options in ["a --from start", "b --allow-host 127.0.0.1", "c --allow-host a.test --env no_proxy=b.test"] {
        assert_eq!(
            model.during(|| _ = rig.try_record(&model, &format!("{options} -- python3 agent.py")).ok()).len(),
            1
        );
    }
}
