//! Allowed hosts for programs that know of no proxy. Each test has a network of its own, with `programs/far_side.py` on it.

use coppice_runtime::effect::{EffectKind, Substitute, Verdict};
use coppice_runtime::{Client, Home, api};
use coppice_tests::*;
use serde_json::{Value, json};

use crate::gates::asked;
use crate::older_kernels::take_away;

/// `greet HOST/PORT...` prints what each server says first, or the last words of the error.
const GREET: &str = r#"greet() { local to said; for to; do said=$(exec 2>&1; read -r line </dev/tcp/$to && echo "$line"); echo "${said##*: }"; done; }"#;
const NO_PROXY: &str = "unset http_proxy https_proxy HTTP_PROXY HTTPS_PROXY no_proxy NO_PROXY NODE_USE_ENV_PROXY";
const REFUSED: &str = "Connection refused";
/// How bash ends its complaint about a name.
const UNKNOWN: &str = "Invalid argument";

/// Runs a script in which `inside BRANCH COMMAND` has `greet` and no proxy variables. The host knows `db.test` and `other.test`
/// from its hosts file, and `*.wild.test` and `short` from its name server. Gives the lines that it prints.
fn on_a_network(rig: &Rig, setup: &str, script: &str) -> Vec<String> {
    rig.add_program("far_side.py");
    rig.write("etc/hosts", "127.0.0.1 localhost\n192.0.2.7 db.test\n192.0.2.8 other.test\n169.254.7.7 link.test\n");
    rig.write("etc/resolv.conf", "nameserver 192.0.2.53\nsearch corp.test\n");
    let setup = format!(
        "for address in 192.0.2.{{7,8,53}} 169.254.7.7 2001:db8::7; do ip address add $address dev lo; done
        echo 0 >/proc/sys/net/ipv4/ip_unprivileged_port_start; echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter
        for name in hosts resolv.conf; do mount --bind etc/$name /etc/$name; done\n{setup}"
    );
    let start = format!(
        r#"{GREET}
        inside() {{ coppice exec $1 "$(declare -f greet); {NO_PROXY}; $2"; }}
        python3 far_side.py 2>/dev/null & until [[ -e ~/questions ]]; do kill -0 $!; sleep .02; done"#
    );
    rig.host_serving(&setup, &format!("{start}\n{script}")).lines().map(str::to_owned).collect()
}

/// The names that reached the host's name server.
fn questions(rig: &Rig) -> String {
    rig.host("sort -u ~/questions | xargs")
}

/// Each as `BY HOST:PORT`.
fn refusals(rig: &Rig, branch: &str) -> Vec<String> {
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let describe = |event: &Value| {
        format!("{} {}:{}", text(&event["by"]), text(&event["effect"]["host"]), event["effect"]["port"])
    };
    rig.events(branch, "refused").iter().map(describe).collect()
}

fn assert_complete(rig: &Rig, branch: &str) {
    assert!(rig.json(&format!("log {branch}")).iter().all(|step| step["complete"] == true), "{branch} is incomplete");
}

#[apply(scenario)]
fn each_kind_of_rule_opens_what_it_names_and_no_more(rig: &Rig) {
    let script = "coppice new main --allow-host={db.test:7000,'*.wild.test',short,link.test,192.0.2.8:7001,'[2001:db8::7]:7000'} >&2
        inside main 'greet db.test/7000 {A,b}.wild.test/7001 short/7000 192.0.2.8/7001 2001:db8::7/7000'
        inside main 'greet db.test/7001 192.0.2.7/7000 2001:db8::7/7001 link.test/7000 169.254.7.7/7000 a.wild.test/9 other.test/7000'
        coppice new all --allow-host '*' >&2; inside all 'greet other.test/7000 192.0.2.7/7001 link.test/7000 169.254.7.7/7000 240.0.0.9/7000'
        coppice diff --all --name-status main";
    let reached =
        ["192.0.2.7:7000", "192.0.2.7:7001", "192.0.2.8:7001", "192.0.2.8:7000", "192.0.2.8:7001", "2001:db8::7:7000"];
    let by_any = ["192.0.2.8:7000", "192.0.2.7:7001", REFUSED, REFUSED, REFUSED];
    assert_eq!(on_a_network(rig, "", script), [&reached[..], &[REFUSED; 6], &[UNKNOWN], &by_any].concat());

    let connection = &rig.events("main", "connection")[0];
    assert_eq!(
        ["host", "port", "address", "reversibility"].map(|field| connection[field].clone()),
        [json!("db.test"), json!(7000), json!("192.0.2.7:7000"), json!("irreversible")]
    );
    assert_eq!(rig.events("main", "connection_closed")[0]["received"], "192.0.2.7:7000\n".len());
    let by_policy = ["db.test:7001", "192.0.2.7:7000", "[2001:db8::7]:7001", "link.test:7000", "169.254.7.7:7000"];
    let others = ["network a.wild.test:9", "policy other.test:0"].map(str::to_owned);
    assert_eq!(refusals(rig, "main"), [&by_policy.map(|to| format!("policy {to}"))[..], &others].concat());
    assert_eq!(refusals(rig, "all")[2], "resolver 240.0.0.9:7000");
}

#[apply(scenario)]
fn a_refused_name_stays_inside_and_is_reported_once_with_its_remedy(rig: &Rig) {
    rig.write(
        "ask.cjs",
        "const dns = require('dns').promises, other = new dns.Resolver(); other.setServers(['192.0.2.53'])
        const asked = ['TXT', 'MX', 'AAAA'].flatMap(type => [dns.resolve('secret.wild.test', type), other.resolve('secret.test', type)])
        Promise.allSettled([...asked, dns.resolveSrv('_http._tcp.db.test')]).then(all => console.log(all.map(it => it.reason.code).join(' ')))",
    );
    let script = "coppice new main --allow-host db.test --allow-host '*.wild.test' >&2; coppice new none >&2
        inside main 'node ask.cjs; getent hosts secret.wild.test >/dev/null'
        for branch in main none; do
            inside $branch 'LOCALDOMAIN=corp.test greet other.test/7000 pypi.org/443' 2>&1 | grep -o 'coppice allow [^`]*'
            coppice status $branch | grep -o 'a lookup of other.test.*'
        done
        inside none 'until [[ $(greet other.test/7000) = 192* ]]; do sleep .1; done; echo reached' &
        until coppice status none | grep -q 'other.test, 2 times'; do sleep .05; done
        coppice allow none other.test >&2; wait $!; coppice status none | grep -c other.test || :";
    let told = |branch| {
        let [name, registry] = ["other.test", "pypi"].map(|host| format!("coppice allow {branch} {host}"));
        [name.clone(), registry, format!("a lookup of other.test; to allow it: {name}")]
    };
    let codes = "ENODATA ENOTFOUND ".repeat(3) + "ENODATA";
    assert_eq!(
        on_a_network(rig, "", script),
        [&[codes][..], &told("main"), &told("none"), &["reached", "0"].map(str::to_owned)].concat()
    );
    assert_eq!(refusals(rig, "main"), ["policy secret.test:0", "policy other.test:0", "policy pypi.org:0"]);
    assert_eq!(questions(rig), "");
}

#[apply(scenario)]
fn an_address_leads_to_its_name_in_forks_after_a_restart_and_after_a_pull(rig: &Rig) {
    let script = r#"hosts='--allow-host *.wild.test --allow-host db.test'; set -f; coppice new main $hosts >&2
        inside main 'for name in a.wild b.wild db; do read -r address _ < <(getent hosts $name.test); kept+=($address/7000); done
            echo ${kept[2]} >kept'
        coppice fork main fork >&2; inside fork :; coppice fork fork second >&2; coppice daemon stop >&2
        for branch in main second; do inside $branch 'greet ${kept[@]}'; done
        coppice fork main files --files-only >&2; inside files 'greet $(<kept)'
        coppice fork main narrow --allow-host b.wild.test >&2; inside narrow 'greet ${kept[@]}'
        coppice push second ../remote >&2; coppice daemon stop >&2; export COPPICE_HOME=$COPPICE_HOME-2
        coppice pull ../remote second $hosts >&2; inside second 'greet ${kept[@]}'"#;
    let all = ["192.0.2.7:7000", "192.0.2.8:7000", "192.0.2.7:7000"];
    assert_eq!(on_a_network(rig, "", script), [&all[..], &all, &all[2..], &[REFUSED, all[1], REFUSED], &all].concat());
    assert_eq!(refusals(rig, "narrow"), ["policy a.wild.test:7000", "policy db.test:7000"]);
}

#[apply(scenario)]
fn a_step_is_complete_with_open_sockets_and_a_fork_finds_its_connections_reset(rig: &Rig) {
    let script = r#"coppice new main --allow-host db.test --allow-host '[2001:db8::7]' >&2
        inside main 'exec 3<>/dev/tcp/db.test/7000 4<>/dev/tcp/2001:db8::7/7000; read -r <&3; read -r <&4
            exec 5<>/dev/udp/$(cut -d" " -f2 /etc/resolv.conf)/53; printf "id\1\0\0\1\0\0\0\0\0\0\2db\4test\0\0\1\0\1" >&5
            until read -t 0 <&5; do sleep .01; done'
        coppice fork main fork >&2; coppice fork main offline --no-network >&2; inside offline :; coppice fork offline again >&2
        coppice rollback offline main@1 >&2; inside main 'echo kept >&3; head -n 1 <&3'
        for branch in fork offline again; do
            inside $branch 'for fd in 3 4; do cat <&$fd 2>&1 | grep -o reset; done; head -c 2 <&5; echo; greet db.test/7001'
        done
        inside main 'echo reset >&3; cat <&3 2>&1 | grep -o reset'"#;
    let found = |last| ["reset", "reset", "id", last];
    let expected = [&["kept"][..], &found("192.0.2.7:7001"), &found(UNKNOWN), &found(UNKNOWN), &["reset"]].concat();
    assert_eq!(on_a_network(rig, "", script), expected);
    ["main", "fork", "again"].iter().for_each(|branch| assert_complete(rig, branch));
}

#[apply(rootless_scenario)]
fn a_fork_reads_all_that_a_server_sent_before_it_closed_and_cannot_write(rig: &Rig) {
    let script = r#"coppice new main --allow-host db.test >&2
        inside main 'exec 3<>/dev/tcp/db.test/7000; echo bye >&3; until grep -q ":1B58 08" /proc/net/tcp; do sleep .01; done'
        coppice fork main fork >&2; inside fork 'cat <&3; (while echo more >&3; do sleep .01; done) 2>/dev/null; echo broken'"#;
    assert_eq!(on_a_network(rig, "", script), ["192.0.2.7:7000", "bye", "broken"]);
}

#[apply(scenario)]
fn a_gate_decides_before_the_name_is_looked_up_and_a_step_need_not_wait_for_it(rig: &Rig) {
    rig.write(
        "gate",
        "read -r intent; [[ $intent = *'\"connection\"'* ]] || exit 0; echo $intent >>~/asked; [[ $intent != *wrong* ]] || exit
        [[ $intent != *7001* ]] || until [[ -e ~/go ]]; do sleep .02; done",
    );
    let script = "coppice new main --allow-host '*.wild.test' --gate 'bash gate' >&2
        inside main 'greet wrong.wild.test/7000; greet a.wild.test/7001 >late &'
        until grep -q 7001 ~/asked; do sleep .02; done; inside main :; coppice fork main fork >&2; touch ~/go
        for branch in main fork; do inside $branch 'wait; cat late'; done";
    let said = on_a_network(rig, "", script);
    assert_eq!(said[..2], [REFUSED, "192.0.2.7:7001"]);
    assert!(said[2].contains("reset"), "{said:?}");
    assert_eq!(
        asked(rig)[0],
        json!({ "branch": "main", "type": "connection", "host": "wrong.wild.test", "port": 7000, "request": null })
    );
    assert_eq!(
        (refusals(rig, "main"), questions(rig)),
        (vec!["gate wrong.wild.test:7000".to_owned()], "a.wild.test".to_owned())
    );
    assert_complete(rig, "main");
}

#[test]
fn a_handler_answers_in_a_servers_place() {
    let rig = Rig::new(User::caller());
    rig.run("new main --allow-host api.test");
    let client = Client::new(Home::at(&rig.store).unwrap(), rig.root.join("bin/coppice"));
    let (request, (ready, is_ready)) =
        (api::Handle::new("mock", ["main".to_owned()], [EffectKind::Connection]), std::sync::mpsc::channel());
    let decide = |_| Verdict::Answer { answer: Substitute::new("made up", None) };
    let handling = std::thread::spawn(move || client.handle(&request, || ready.send(()).unwrap(), decide));
    is_ready.recv().unwrap();
    assert_eq!(rig.exec("main", "cat </dev/tcp/api.test/25"), "made up");
    assert_eq!(rig.events("main", "answered")[0]["effect"]["host"], "api.test");
    rig.run("release mock");
    handling.join().unwrap().unwrap();
}

#[apply(rootless_scenario)]
fn the_proxy_takes_a_names_address_and_leaves_the_branchs_own_alone(rig: &Rig) {
    let script = r#"coppice new main --allow-host db.test:7000 >&2
        coppice exec main 'read -r address _ < <(getent hosts db.test); curl -sN --http0.9 $address:7000 | head -n 1
            curl -s $(hostname -I | cut -d" " -f1):7000 || echo $?'"#;
    assert_eq!(on_a_network(rig, "", script), ["192.0.2.7:7000", "7"]);
    assert_eq!(column(&rig.events("main", "connection"), "request"), ["GET /"]);
}

#[apply(rootless_scenario)]
fn where_no_interface_can_be_made_the_proxy_works_and_a_lookup_says_why_it_fails(rig: &Rig) {
    take_away(rig, "packet-sockets");
    let script = r#"coppice new main --allow-host db.test >&2; coppice fork main fork >&2
        inside main 'greet db.test/7000' 2>&1 | grep -o 'only the proxy.*socket'
        coppice exec fork 'curl -sS --http0.9 db.test:7000 | head -n 1'"#;
    let cause = "only the proxy works, since the branch has no network interface: making a packet socket";
    assert_eq!(on_a_network(rig, "", script), [cause, "192.0.2.7:7000"]);
}

#[apply(scenario)]
fn its_own_servers_keep_their_ports(rig: &Rig) {
    rig.write(
        "own.py",
        "import socket
names = socket.socket(type=socket.SOCK_DGRAM); names.bind(('0.0.0.0', 53))
server = socket.socket(); server.bind(('0.0.0.0', 7000)); server.listen(); print(flush=True)
while True:
    with server.accept()[0] as client: client.send(b'own\\n')",
    );
    let script = r#"coppice new main --allow-host db.test:7000 >&2; coppice new none >&2
        inside main 'exec 3<>/dev/tcp/db.test/7000'
        for branch in main none; do inside $branch 'read < <(exec python3 own.py)'; done
        coppice allow none db.test >&2; coppice fork main fork >&2
        for branch in main none fork; do inside $branch 'greet localhost/7000 $(hostname -I | cut -d" " -f1)/7000 db.test/7000'; done
        coppice port fork 7000 --host-port 7002 >&2; [[ $(greet 127.0.0.1/7002) = own ]]"#;
    assert_eq!(on_a_network(rig, "", script), ["own", "own", "192.0.2.7:7000"].repeat(3));
}

#[apply(rootless_scenario)]
fn many_connections_and_long_streams_arrive_whole_and_other_udp_fails_at_once(rig: &Rig) {
    rig.write(
        "load.py",
        "import os, socket, concurrent.futures
def echo(size):
    data = os.urandom(size)
    with socket.create_connection(('db.test', 7000)) as server, concurrent.futures.ThreadPoolExecutor() as sender:
        sender.submit(lambda: (server.sendall(data), server.shutdown(socket.SHUT_WR)))
        return server.makefile('rb').read() == b'192.0.2.7:7000\\n' + data
print(sum(concurrent.futures.ThreadPoolExecutor(300).map(echo, [30 << 20] + [999] * 599)))
for family, address in (socket.AF_INET, 'db.test'), (socket.AF_INET6, '2001:db8::7'):
    udp = socket.socket(family, socket.SOCK_DGRAM); udp.connect((address, 123)); udp.send(b'x')
    try: udp.recv(1)
    except ConnectionRefusedError: print('refused')",
    );
    let script = "coppice new main --allow-host db.test >&2; inside main 'python3 load.py'";
    assert_eq!(on_a_network(rig, "", script), ["600", "refused", "refused"]);
    assert_eq!(rig.events("main", "connection").len(), 600);
}

#[apply(scenario)]
fn every_resolver_works_on_the_hosts_files_and_on_images(rig: &Rig) {
    rig.write("etc/nsswitch.conf", "passwd: files\nhosts: files resolve [!UNAVAIL=return]\n");
    rig.write(
        "musl.c",
        r#"#include <netdb.h>
        #include <unistd.h>
        int main() {
            struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_ADDRCONFIG}, *found;
            char said[99];
            if (getaddrinfo("db.test", "7000", &hints, &found)) return 1;
            int server = socket(found->ai_family, SOCK_STREAM, 0);
            return connect(server, found->ai_addr, found->ai_addrlen) || write(1, said, read(server, said, 99)) < 0;
        }"#,
    );
    rig.write(
        "pure.go",
        r#"package main
        import ("net"; "os")
        func main() {
            server, _ := net.Dial("tcp", "db.test:7000")
            said := make([]byte, 99)
            count, _ := server.Read(said)
            os.Stdout.Write(said[:count])
        }"#,
    );
    rig.host("musl-gcc -static -o musl musl.c; CGO_ENABLED=0 go build -o pure pure.go");
    rig.make_images(
        r#"
        layout("bare", base())
        layout("linked", base(), layer(symlink("etc/resolv.conf", "../run/systemd/resolve/stub-resolv.conf")))"#,
    );
    let script = r#"coppice new host --allow-host db.test >&2; coppice new bare --image ../bare --allow-host db.test >&2
        coppice new linked --image ../linked --user app >&2; inside linked 'getent hosts db.test' 2>&1 | grep -o 'coppice allow [^`]*'
        coppice allow linked db.test >&2
        for branch in host bare linked; do
            inside $branch 'exec 3<>/dev/tcp/db.test/7000'; coppice fork $branch $branch-2 >&2
            inside $branch-2 './musl; ./pure; greet db.test/7000'; coppice diff --all --name-status $branch-2
        done
        inside host 'greet $(node -e "dns.resolve4(\"db.test\", (_, all) => console.log(all[0]))")/7000'
        inside bare 'echo nameserver 192.0.2.99 >/etc/resolv.conf; greet db.test/7000'"#;
    let said = on_a_network(rig, "mount --bind etc/nsswitch.conf /etc/nsswitch.conf", script);
    assert_eq!(said, [&["coppice allow linked db.test"][..], &["192.0.2.7:7000"; 11]].concat());
}

#[apply(rootless_scenario)]
fn a_host_behind_the_daemons_own_proxy_is_reached(rig: &Rig) {
    rig.write(
        "proxy.py",
        "import socket
server = socket.create_server(('127.0.0.1', 3128))
open('ready', 'w')
for status in b'200 OK', b'403 Forbidden':
    with server.accept()[0] as client:
        client.send(b'HTTP/1.1 %s\\r\\n\\r\\n%s\\n' % (status, client.recv(9999).splitlines()[0]))",
    );
    let script = "python3 proxy.py & until [[ -e ready ]]; do kill -0 $!; sleep .02; done
        export HTTPS_PROXY=http://127.0.0.1:3128; coppice new main --allow-host far.test >&2; inside main 'greet far.test/{22,23}'";
    assert_eq!(on_a_network(rig, "", script), ["CONNECT far.test:22 HTTP/1.1", REFUSED]);
    assert!(rig.events("main", "refused")[0]["reason"].as_str().unwrap().contains("403 Forbidden"));
}

#[apply(scenario)]
fn psql_ssh_git_fetch_and_a_websocket_work_in_a_fork(rig: &Rig) {
    // Without root, each file of root's that `ssh_config` includes seems to be nobody's. This one has only comments.
    let (drop_ins, User { uid, gid }) = (rig.root.join("ssh_config.d"), rig.user);
    std::fs::create_dir(&drop_ins).unwrap();
    std::fs::write(drop_ins.join("site.conf"), "Include /etc/pam.conf\nHost forge\nHostName db.test\n").unwrap();
    rig.write("etc/passwd", format!("me:x:{uid}:{gid}::{}:/bin/bash\nsshd:x:65534:65534::/:\n", rig.home.display()));
    rig.write(
        "web.cjs",
        "const server = require('http').createServer((_, reply) => reply.end('from fetch')).listen(80, '192.0.2.7')
        new (require('ws').Server)({ server }).on('connection', client => client.on('message', text => client.send(`from ${text}`)))",
    );
    rig.write(
        "client.cjs",
        "fetch('http://db.test').then(reply => reply.text()).then(text => {
            const socket = new (require('ws'))('ws://db.test').on('open', () => socket.send('a WebSocket'))
            socket.on('message', reply => { console.log(`${text}\n${reply}`); socket.close() })
        })",
    );
    rig.write(
        "clients",
        "set -e; ssh='ssh -i key -o UserKnownHostsFile=known_hosts -o BatchMode=yes'
        psql -h db.test -U me -Atc \"select 'from psql'\" postgres; $ssh forge echo from ssh
        GIT_SSH_COMMAND=$ssh git clone -q db.test:/tmp/repository clone; cat clone/file; node client.cjs",
    );
    let setup = "mount --bind ../ssh_config.d /etc/ssh/ssh_config.d; mount --bind etc/passwd /etc/passwd
        mount -t tmpfs -o mode=755 none /run; mkdir /run/sshd";
    let script = format!(
        r#"export NODE_PATH={tools}/node/node_modules; node web.cjs &
        ssh-keygen -qt ed25519 -N '' -f key; echo "db.test $(<key.pub)" >known_hosts
        /usr/sbin/sshd -f /dev/null -h $PWD/key -o ListenAddress=192.0.2.7 -o AuthorizedKeysFile=$PWD/key.pub -o StrictModes=no -o PidFile=none
        ((UID)) || as='setpriv --reuid 65534 --regid 65534 --clear-groups'
        (cd /tmp; PATH=$(echo /usr/lib/postgresql/*/bin):$PATH; $as initdb -N -U me -D pg; echo 'host all all all trust' >>pg/pg_hba.conf
            $as pg_ctl -w -D pg -l pg/log -o '-k /tmp -h 192.0.2.7 -B 16MB' start
            git init -q repository; cd repository; echo from git >file; git add .; git -c user.name=me -c user.email=me commit -qm first) >&2
        until (: </dev/tcp/db.test/80 </dev/tcp/db.test/22) 2>/dev/null; do sleep .05; done
        coppice new main --allow-host db.test --env NODE_PATH >&2; coppice fork main fork >&2; inside fork 'bash clients'"#,
        tools = tools()
    );
    assert_eq!(
        on_a_network(rig, setup, &script),
        ["psql", "ssh", "git", "fetch", "a WebSocket"].map(|name| format!("from {name}"))
    );
    assert_eq!(column(&rig.events("fork", "connection"), "port"), ["5432", "22", "22", "80", "80"]);
}
