//! A compose project's services in one branch. `task_suites` has real ones, under load.

use coppice_tests::*;

/// Listens on a port, and answers with its name, a token from its memory, and the client's address.
const SERVER: &str = r#"import os, socket, sys
family = socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET
server, token = socket.create_server((sys.argv[1], 80), family=family, dualstack_ipv6=":" in sys.argv[1]), os.urandom(4).hex()
log = open(os.environ.get("LOG", "/dev/null"), "a", 1)
while True:
    with server.accept()[0] as client:
        print(os.environ["HOSTNAME"], file=log)
        client.sendall(f"{os.environ['HOSTNAME']} {token}\n".encode())"#;
const ASK: &str = r#"ask() { head -1 </dev/tcp/$1/80; } 2>/dev/null"#;

fn project(rig: &Rig, services: &str) {
    rig.write("app/server.py", SERVER);
    let top = format!(
        "x-usual: &usual\n  image: {}\n  command: sleep 600\n  volumes: ['./server.py:/server.py:ro']\nservices:\n",
        debian()
    );
    rig.write("app/compose.yaml", format!("\u{feff}{top}{services}").replace('\n', "\r\n"));
}

fn start(rig: &Rig) -> Finished {
    rig.try_run(&format!("new main --compose app/compose.yaml --image {} --no-dir", debian()))
}

const TWO_SERVERS: &str = "
  main:
    volumes: ['shared:/shared', './server.py:/server.py']
    depends_on: { one: { condition: service_healthy }, two: { condition: service_healthy } }
  one:
    <<: *usual
    command: python3 /server.py 0.0.0.0
    environment: [LOG=/data/log, SECRET=of-one]
    volumes: ['./server.py:/server.py:ro', 'shared:/data']
    healthcheck: &check { test: [CMD, bash, -c, ': </dev/tcp/127.0.0.1/80'], interval: 100ms, retries: 200 }
  two:
    <<: *usual
    command: [python3, /server.py, '::']
    container_name: second
    restart: always
    healthcheck: *check
";

#[apply(scenario)]
fn services_share_a_port_and_a_volume_and_fork_together(rig: &Rig) {
    project(rig, TWO_SERVERS);
    start(rig).ok();
    let first = rig.exec("main", &format!("{ASK}; ask one; ask two; ask second; ask localhost || echo closed"));
    let [one, two, second, closed] = Vec::from_iter(first.lines())[..] else { panic!("{first}") };
    assert!(one.starts_with("one ") && two.starts_with("two ") && (second, closed) == (two, "closed"), "{first}");
    let serve =
        format!("HOSTNAME=own python3 /server.py 0.0.0.0 & {}; ask localhost", eventually("ask localhost >/dev/null"));
    let own = rig.exec("main", &serve);
    rig.exec("main", "mkdir /shared/folder; : >/shared/log");
    rig.in_every_copy(|branch| {
        assert_eq!(rig.exec(branch, "ask one; ask two; ask localhost; cat /shared/log"), format!("{one}\n{two}\n{own}\none"));
        let inside = format!("{ASK}; ask localhost; echo $SECRET; mv /data/folder /data/moved; touch /server.py 2>&- && echo writable; ls /shared 2>&- || :");
        let line = ["exec", "--service", "one", branch, "--", "bash", "-c", &inside];
        assert_eq!(rig.try_arguments(&line).ok(), format!("{one}\nof-one"));
        assert_eq!(rig.run(&format!("cat {branch} /shared/log")) + &rig.exec(branch, "ls -d /shared/m*"), "one\none/shared/moved");
    });

    rig.run("fork main bare --files-only");
    assert_ne!(rig.exec("bare", &format!("{ASK}; ask one")), one);
    rig.try_with("exec --service three main _", &["true"]).fails(125, &["no service \"three\"", "one, two, main"]);
}

#[apply(scenario)]
fn the_branchs_own_programs_get_at_no_service_but_by_the_network(rig: &Rig) {
    project(rig, TWO_SERVERS);
    start(rig).ok();
    let before = rig.exec("main", &format!("{ASK}; ask one"));
    let pry = r#"cat /.coppice/services/*/log /.coppice/services/one/root/etc/hosts /proc/1/fd/*/one/root/etc/hosts
        for each in /proc/[0-9]*; do grep -a 'SECRET=[o]f' $each/environ; ls $each/root/data; done
        rm -rf /.coppice; mv /.coppice /moved; kill -KILL -1"#;
    rig.in_every_copy(|branch| {
        assert_eq!(rig.exec(branch, &format!("{{ {pry}; }} 2>/dev/null; ask one")), before, "{branch}")
    });
}

#[apply(rootless_scenario)]
fn services_start_in_order_with_their_variables_and_restart(rig: &Rig) {
    let services = r#"
  app:
    <<: *usual
    entrypoint: [sh, -c, 'cat /work/ready >/started; exec "$$@"', sh]
    command: sleep 600
    working_dir: /home
    env_file: more.env
    environment: { GIVEN: null, PORT: 080, FLAG: no, TEXT: "${FROM_FILE} ${ABSENT:-it's ${GIVEN}} $$HOME" }
    volumes: ['work:/work']
    depends_on: { setup: { condition: service_completed_successfully }, flaky: { condition: service_started } }
  setup: { <<: *usual, command: sh -c 'sleep .3; echo done >/work/ready', volumes: ['work:/work'] }
  flaky: { <<: *usual, command: sh -c 'echo try >>/work/tries; until test -e /work/fail; do sleep .1; done; exit 1', restart: on-failure, volumes: ['work:/work'] }
  tool: { <<: *usual, profiles: [debug], privileged: true }
"#;
    project(rig, services);
    rig.write("app/.env", "# Mine\r\nexport FROM_FILE='a $b' # note\r\nGIVEN=unused\r\n");
    rig.write("app/more.env", "MORE=é ${GIVEN} # note\nPORT=1");
    rig.try_run("new main --compose app/compose.yaml --no-dir").fails(1, &["--service", "app, flaky, setup"]);
    rig.run("new main --compose app/compose.yaml --service app --no-dir --env GIVEN=yes");
    let look = format!("{}; cat /started; echo $PWD,$MORE,$PORT,$FLAG,$TEXT", eventually("[ -s /started ]"));
    assert_eq!(rig.exec("main", &look), "done\n/home,é yes,080,no,a $b it's yes $HOME");
    rig.run("fork main side");
    rig.exec("side", &format!(": >/work/tries >/work/fail; {}", eventually("[ $(wc -l </work/tries) -ge 2 ]")));
}

#[apply(scenario)]
fn a_volume_in_the_project_is_the_project_under_its_policy(rig: &Rig) {
    let services = "
  main: { working_dir: /app, volumes: ['${PWD}:/app', /app/modules] }
  web: { <<: *usual, command: python3 -um http.server -d /site 9000, volumes: ['./site:/site:ro'] }";
    project(rig, services);
    rig.host("cd app; mkdir site; echo old | tee site/page fixed >secret; printf 'FROM %s\\nCOPY . /built' $(grep -o '/.*tar' compose.yaml) >Dockerfile");
    rig.run("new main --compose app/compose.yaml --image app --hide app/secret --ro app/fixed");
    rig.exec("main", "echo new >site/page; touch modules/own");
    let look = "cat secret /built/secret 2>&-; echo x 2>&- >fixed; cat fixed site/page; ls modules; ls /built/site";
    rig.in_every_copy(|branch| assert_eq!(rig.exec(branch, look), "old\nnew\nown\npage"));
    assert_eq!(rig.run("diff main --name-status"), "M\tapp/site/page");
    let fetch = "python3 -c 'import sys, urllib.request as web; print(web.urlopen(sys.argv[1]).read().decode())' \
        http://$(coppice port main 9000 | grep -o '127[0-9.:]*')/page";
    assert_eq!(rig.host(fetch), "new");
    rig.host(&eventually("coppice cat main /.coppice/services/web/log | grep -q 'GET /page'"));
    rig.exec("main", "rm -r site");
    rig.run("fork main without --files-only");
}

#[apply(rootless_scenario)]
fn what_a_branch_cannot_give_is_refused_by_name(rig: &Rig) {
    for (fields, words) in [
        ("privileged: true", "`privileged: true`"),
        ("cap_add: [NET_ADMIN]", "cap_add"),
        ("network_mode: host", "network_mode"),
        ("deploy: { replicas: 2 }", "deploy"),
        ("networks: [back]", "share no network"),
        ("volumes: ['/var/run/docker.sock:/docker.sock']", "docker.sock is outside"),
        ("volumes: ['./link:/home']", "link is outside"),
        ("env_file: ../secret", "secret is outside"),
        ("build: ..", "is outside"),
        ("depends_on: [db]", "in a circle"),
        ("depends_on: [web]", "web, which is no service"),
        ("user: '${WHO:?say who}'", "say who"),
        ("command: [", "line 8"),
        (
            "command: 'true'\n    healthcheck: { test: 'true' }\n  cache: *usual\n  main: { depends_on: { db: { condition: service_healthy } } }",
            "main waits for db, which has ended",
        ),
        ("command: sh -c 'echo no config; exit 3'", "ended with status 3\nno config"),
        ("command: sh -c 'echo one; echo two >/dev/stderr; exit 1'", "ended with status 1\none\ntwo"),
        ("environment: !override { A: 1 }", "override"),
        ("command: absent", "cannot run absent"),
        (
            "command: sleep 600\n    healthcheck: { test: 'echo sick; false', interval: 10ms }",
            "unhealthy, and its check printed \"sick\"",
        ),
    ] {
        let waits = if fields.contains("exit 3") {
            "  main: { depends_on: { db: { condition: service_completed_successfully } } }"
        } else {
            ""
        };
        project(rig, &format!("  db:\n    <<: *usual\n    {fields}\n{waits}"));
        rig.host("ln -sfn ~ app/link");
        let done = start(rig);
        assert!(done.status == 1 && done.stderr.contains(words), "{fields}: {done}");
        assert!(rig.json("ls").is_empty());
    }
}

#[test]
fn with_one_user_a_command_as_another_is_noted() {
    let rig = Rig::with_range(None);
    rig.make_images(r#"layout("oci", base())"#);
    rig.run("new main --image ../oci --no-dir");
    let done = rig.try_with("exec --user app main _", &["echo $(id -u) $HOME"]);
    assert!(done.ok() == "0 /home/app" && done.stderr.contains("become uid 1234"), "{done}");
}

mod as_root {
    use super::*;

    #[test]
    fn a_command_runs_as_a_user_of_the_image_and_is_replayed_so() {
        let rig = Rig::with_range(Some(USUAL_RANGE));
        rig.make_images(r#"layout("oci", base(), User="app")"#);
        rig.run("new main --image ../oci --no-dir");
        rig.exec("main", "kept=1");
        let script = "echo given | coppice exec --user root main 'cat >/made; echo late:x:7:8::/late:/bin/sh >>/etc/passwd; sleep 600 & echo $kept$HOME'
            coppice exec --user late main 'id -u; echo $HOME; exit 3' || echo $?
            coppice exec --user root --timeout .2 main 'trap \"\" TERM; sleep 600' || echo $?";
        assert_eq!(rig.host(script), "/root\n7\n/late\n3\n124");
        rig.in_every_copy(|branch| {
            assert_eq!(rig.exec(branch, "echo $kept; stat -c %u /made; cat /made"), "1\n0\ngiven")
        });
        rig.try_with("exec --user nobody main _", &["true"]).fails(125, &["no user \"nobody\""]);
        rig.run("replay main@3 again");
    }
}
