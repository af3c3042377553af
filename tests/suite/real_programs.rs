//! Programs that agents really run, caught idle and busy. `COPPICE_TEST_MOMENTS` sets at how many moments.

use coppice_tests::*;

const ASK: &str = "curl -sSf http://127.0.0.1:8000";
const WORK: &str = "curl -sSf http://127.0.0.1:8000/work";

fn moments() -> usize {
    std::env::var("COPPICE_TEST_MOMENTS").map_or(1, |count| count.parse().unwrap())
}

/// Runs a command whose step must be complete.
#[track_caller]
fn step(rig: &Rig, branch: &str, command: &str) -> String {
    let done = rig.try_exec(branch, command);
    // Some of these programs look for a newer version of themselves.
    assert!(
        done.stderr.lines().all(|line| !line.contains("warning: ") || line.contains("was refused a connection")),
        "{done}"
    );
    done.ok()
}

fn a_moment() -> String {
    format!("sleep .{:03}", fastrand::u32(..80))
}

/// `ask` prints a token that `start` made up, a colon, and how often it was asked. `work` is a load that mustn't fail.
/// `then` is given each copy once its load has ended.
fn keeps_count(rig: &Rig, start: &str, ask: &str, work: &str, then: impl Fn(&str)) {
    rig.run("new main");
    let first = step(rig, "main", &format!("{start}\n{}", eventually(&format!("{{ {ask}; }} 2>/dev/null"))));
    let token = first.strip_suffix(":1").unwrap_or_else(|| panic!("the first answer is {first}"));
    rig.run("fork main idle");
    assert_eq!(step(rig, "idle", ask), format!("{token}:2"));
    rig.run("discard idle");

    let asking = format!("until [ -e enough ]; do echo $({ask}); done >answers 2>&1 & asking=$!");
    let working = format!("until [ -e enough ]; do {{ {work}; }} >output 2>&1 || cat output - <<<failed; done");
    step(rig, "main", &format!("{asking}; {working} >failures & working=$!; {}", eventually("[ -s answers ]")));
    let check = |branch: &str| {
        let ending = format!("touch enough; wait $asking $working; cat failures answers; {ask}");
        let answers = step(rig, branch, &ending);
        let expected: Vec<_> = (2..).take(answers.lines().count()).map(|count| format!("{token}:{count}")).collect();
        assert_eq!(answers, expected.join("\n"), "{branch}");
    };
    for moment in 0..moments() {
        step(rig, "main", &a_moment());
        rig.run(&format!("fork main busy-{moment}"));
        check(&format!("busy-{moment}"));
        rig.run(&format!("discard busy-{moment}"));
    }
    rig.in_every_copy(|branch| {
        check(branch);
        then(branch);
    });
}

/// Takes steps until `job` ends. From any of them it must succeed, and `check` print `expected`.
fn finishes_from_any_moment(rig: &Rig, job: &str, check: &str, expected: &str) {
    rig.run("new main");
    step(rig, "main", &format!("{{ {job}; echo $? >status; }} >output 2>&1 & job=$!"));
    let mut busy = 1;
    while step(rig, "main", &format!("{}; [ -e status ] || echo busy", a_moment())) == "busy" {
        busy += 1;
        assert!(busy < 2000, "{}", rig.exec("main", "cat output"));
    }
    let ending = format!("wait $job; [ $(<status) = 0 ] || tail -n 30 output; {check}");
    let check = |branch: &str| assert_eq!(step(rig, branch, &ending), expected, "{branch}");
    for moment in fastrand::choose_multiple(1..=busy, moments()).into_iter().chain([busy + 1]) {
        rig.run(&format!("fork main@{moment} at-{moment}"));
        check(&format!("at-{moment}"));
        rig.run(&format!("discard at-{moment}"));
    }
    rig.run(&format!("rollback main main@{}", fastrand::usize(busy * 2 / 3..busy) + 1));
    rig.in_every_copy(check);
}

#[apply(rootless_scenario)]
fn redis_carries_on(rig: &Rig) {
    let start = "redis-server --bind 127.0.0.1 --appendonly yes >log &";
    let script = "redis.call('setnx', 't', ARGV[1]); return redis.call('get', 't') .. ':' .. redis.call('incr', 'n')";
    let ask = format!("redis-cli -e eval \"{script}\" 0 $SRANDOM");
    let work = "redis-cli bgsave; redis-benchmark -q -n 2000 -c 20 -P 4 -r 5000 -d 500 -t set,get";
    keeps_count(rig, start, &ask, work, |_| {});
}

#[apply(rootless_scenario)]
fn postgresql_carries_on(rig: &Rig) {
    let start = r#"PATH=$(echo /usr/lib/postgresql/*/bin):$PATH; export PGHOST=/tmp PGUSER=me PGDATABASE=postgres
        ((UID)) || as='setpriv --reuid 65534 --regid 65534 --clear-groups'
        (cd /tmp; $as initdb -N -U me -D pg && $as pg_ctl -w -D pg -l pg/log -o '-k /tmp -h 127.0.0.1 -B 16MB' start) &>log
        pgbench -iq &>log; psql -qc "create table t as select $SRANDOM as token, 0 as n""#;
    let ask = r#"psql -qAtc "update t set n = n + 1 returning token || ':' || n""#;
    keeps_count(rig, start, ask, "pgbench -n -h 127.0.0.1 -c 3 -t 30", |branch| {
        let sums = "select sum(abalance) = (select sum(delta) from pgbench_history) from pgbench_accounts";
        assert_eq!(step(rig, branch, &format!("psql -qAt -c checkpoint -c '{sums}'")), "t");
    });
}

#[apply(rootless_scenario)]
fn mariadb_carries_on(rig: &Rig) {
    let start = r#"options="--no-defaults --datadir=$PWD/db --socket=/tmp/db --user=$(id -un) --innodb-log-file-size=4M"
        options+=" --innodb-buffer-pool-size=16M --innodb-flush-method=O_DIRECT"
        mariadb-install-db $options --auth-root-authentication-method=normal --skip-test-db &>log
        /usr/sbin/mariadbd $options --bind-address=127.0.0.1 &>log &
        q() { mariadb --no-defaults -h 127.0.0.1 -u root -Ne "$1"; }; until q 'create database d' 2>/dev/null; do sleep .05; done
        q "use d; create table t as select $SRANDOM as token, 0 as n; create table many (id serial, text text)""#;
    let ask = r#"q "update d.t set n = n + 1; select concat(token, ':', n) from d.t""#;
    let work =
        "q 'use d; insert into many (text) select repeat(seq, 99) from seq_1_to_200; flush tables many for export'";
    keeps_count(rig, start, ask, work, |branch| {
        assert_eq!(
            step(rig, branch, "grep -qF '[aio]' /proc/$(pgrep mariadbd)/maps && q 'check table d.many' | cut -f4"),
            "OK"
        );
    });
}

#[apply(rootless_scenario)]
fn chromium_carries_on_under_playwright(rig: &Rig) {
    rig.add_program("tally_browser.cjs");
    keeps_count(
        rig,
        &format!("NODE_PATH={}/node/node_modules node tally_browser.cjs &>log &", tools()),
        ASK,
        WORK,
        |_| {},
    );
}

#[apply(rootless_scenario)]
fn a_next_dev_server_carries_on_and_compiles_an_edit(rig: &Rig) {
    let counting = "globalThis.tally ??= { token: crypto.randomUUID(), count: 0 };
        export const GET = () => new Response(`${tally.token}:${++tally.count}`)";
    rig.write("app/count/route.js", counting);
    rig.write("app/layout.js", "export default ({ children }) => <html><body>{children}</body></html>");
    rig.write("app/page.js", "export default () => <p>edition-first</p>");
    rig.write("package.json", "{}");
    rig.write("next.config.js", "module.exports = { turbopack: { root: '/' } }");
    rig.host(&format!("ln -s {}/next/node_modules .", tools()));
    let start = format!(
        "NEXT_TELEMETRY_DISABLED=1 node_modules/.bin/next dev -H 127.0.0.1 -p 8000 &>log & {}",
        eventually(&format!("{ASK} &>/dev/null"))
    );
    keeps_count(rig, &start, &format!("{ASK}/count"), ASK, |branch| {
        step(
            rig,
            branch,
            &format!(
                "sed -i s/first/{branch}/ app/page.js; {}",
                eventually(&format!("{ASK} | grep -q edition-{branch}"))
            ),
        );
    });
}

#[apply(rootless_scenario)]
fn a_jvm_carries_on(rig: &Rig) {
    rig.add_program("Tally.java");
    keeps_count(rig, "java -Xmx64m -XX:+UseG1GC Tally.java &", ASK, WORK, |_| {});
}

#[apply(rootless_scenario)]
fn a_go_server_carries_on(rig: &Rig) {
    rig.add_program("tally.go");
    rig.host("go build -o tally tally.go");
    keeps_count(rig, "./tally &", ASK, WORK, |_| {});
}

#[apply(rootless_scenario)]
fn a_repl_in_tmux_carries_on(rig: &Rig) {
    let start = r#"mkfifo reply; tmux new -d -s repl python3; tmux new -d -s noise 'while seq 500; do sleep .01; done'
        tmux send -t repl 'import os; token, n = os.urandom(8).hex(), 0' Enter"#;
    let ask = r#"tmux send -t repl 'n += 1; open("reply", "w").write(f"{token}:{n}")' Enter && cat reply"#;
    keeps_count(rig, start, ask, "tmux capture-pane -p -t noise", |_| {});
}

#[apply(rootless_scenario)]
fn nginx_carries_on_and_reloads(rig: &Rig) {
    ["tally.py", "nginx.conf"].into_iter().for_each(|file| rig.add_program(file));
    rig.host("chmod 755 . ..; head -c 3M /dev/urandom >big");
    let start = "python3 tally.py 2>log & /usr/sbin/nginx -p $PWD -c nginx.conf -e error.log";
    let work = "curl -sSf http://127.0.0.1:8080/big | cmp - big";
    keeps_count(rig, start, "curl -sSf http://127.0.0.1:8080", work, |branch| {
        let reload = "sed -i 's|root .;|return 200 reloaded;|' nginx.conf; kill -HUP $(<nginx.pid)";
        step(rig, branch, &format!("{reload}; {}", eventually("curl -s http://127.0.0.1:8080 | grep reloaded")));
    });
}

#[apply(rootless_scenario)]
fn an_ipython_kernel_carries_on(rig: &Rig) {
    rig.add_program("tally_kernel.py");
    keeps_count(rig, &format!("{}/python/bin/python tally_kernel.py 2>log &", tools()), ASK, WORK, |_| {});
}

#[apply(rootless_scenario)]
fn vite_reloads_a_module_that_is_edited_in_a_fork(rig: &Rig) {
    rig.add_program("hot_reload.cjs");
    rig.write("site/index.html", "<script type=module src=/main.js></script>");
    rig.write("site/main.js", "console.log('edition-first'); import.meta.hot.accept()");
    rig.run("new main");
    let modules = format!("{}/node/node_modules", tools());
    let server = format!("{modules}/.bin/vite site --host 127.0.0.1 --port 8000 >log &");
    let browser = format!("NODE_PATH={modules} node hot_reload.cjs >loaded &");
    let up = eventually(&format!("{ASK} &>/dev/null"));
    step(rig, "main", &format!("{server} {up}; {browser} {}", eventually("grep -q first loaded")));
    step(rig, "main", &format!("until [ -e enough ]; do {ASK} >site/page.txt; done &"));
    rig.in_every_copy(|branch| {
        let edit = format!("touch enough; sed -i s/first/{branch}/ site/main.js");
        let loaded = step(rig, branch, &format!("{edit}; {}; uniq loaded", eventually("grep -qv first loaded")));
        assert_eq!(loaded, format!("edition-first\nedition-{branch}"));
    });
}

#[apply(rootless_scenario)]
fn cargo_finishes_a_build(rig: &Rig) {
    let package = |name| format!("[package]\nname = '{name}'\nversion = '0.1.0'\nedition = '2021'\n");
    rig.write("Cargo.toml", package("sum") + "[dependencies]\none.path = 'one'\ntwo.path = 'two'");
    rig.write("src/main.rs", r#"fn main() { println!("{}", one::VALUE + two::value()) }"#);
    rig.write("one/Cargo.toml", package("one"));
    rig.write("one/build.rs", r#"fn main() { println!("cargo:rustc-env=VALUE=forty") }"#);
    rig.write("one/src/lib.rs", r#"pub const VALUE: usize = env!("VALUE").len() * 8;"#);
    rig.write("two/Cargo.toml", package("two"));
    rig.write("two/src/lib.rs", "pub fn value() -> usize { std::collections::BTreeSet::from([1, 2, 1]).len() }");
    let build = format!("PATH={}/rust/bin:$PATH cargo build --offline", tools());
    finishes_from_any_moment(rig, &build, "target/debug/sum", "42");
}

#[apply(rootless_scenario)]
fn pip_finishes_an_install(rig: &Rig) {
    let setup =
        "from setuptools import *\nsetup(name='answer', py_modules=['answer'], ext_modules=[Extension('c', ['c.c'])])";
    rig.write("answer/setup.py", setup);
    rig.write("answer/c.c", "int value(void) { return 42; }");
    rig.write("answer/answer.py", "import ctypes, glob\nprint(ctypes.CDLL(*glob.glob('site/c.*.so')).value())");
    let pip = format!("{}/python/bin/pip install --no-index --no-build-isolation --no-compile", tools());
    let install = format!("{pip} --target site ./answer /usr/share/python-wheels/setuptools-*.whl");
    let check = "PYTHONPATH=site python3 -Sc 'import answer, pkg_resources' 2>/dev/null";
    finishes_from_any_moment(rig, &install, check, "42");
}
