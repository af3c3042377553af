//! Subscriptions, with the real Claude Code and Codex, made-up tokens and a server on loopback.

use coppice_tests::*;

const CLAUDE: &str = "claude -p _ --allowedTools Bash";
const CODEX: &str = "codex exec _";

fn record(rig: &Rig, vendor: &Vendor, options: &str, agent: &str) -> Finished {
    rig.try_with(&format!("run {options} --upstream {} -- {agent}", vendor.model.url), &["please add one"])
}

#[track_caller]
fn assert_all_present(asked: &[Asked], token: &str) {
    assert!(!asked.is_empty());
    for Asked { headers, .. } in asked {
        assert!(headers["authorization"].ends_with(token) && !headers.contains_key("x-api-key"), "{headers:?}");
    }
}

fn lives_on_its_login(rig: &mut Rig, line: &str, (file, renewal): (&str, &str)) {
    rig.use_subscriptions();
    let (vendor, agent) = (Vendor::start(), line.split(' ').next().unwrap());
    rig.sign_in(agent, "first", true);
    let on_host = rig.host(&format!("cat {file}"));
    assert_all_present(&vendor.model.during(|| record(rig, &vendor, "main", line).ok()), "first");
    assert_eq!((rig.run("cat main work"), rig.host(&format!("cat {file}"))), ("one".to_owned(), on_host));

    // Neither its files nor its processes have a refresh token, and no step's files have the login.
    rig.run("fork main@2 look --paused");
    let search = format!("grep -rsl --exclude=command {REFRESH} ~ /dev/coppice /run /tmp /proc/[0-9]*/environ");
    assert_eq!(rig.exec("look", &format!("{search} || :; grep -c first {file}")), "1");
    assert!(!rig.run("diff main --all").contains(".first") && !rig.run("log main --json").contains("-first"));
    assert!(!rig.host("cat $COPPICE_HOME/daemon.log").contains("first"));

    // The server turns the token down, and the run waits until the user has renewed it.
    vendor.revoke("first");
    let paused = rig.fork_and_wait("main@1 late");
    assert!(paused.status == 125 && paused.stderr.contains(renewal), "{paused}");
    assert!(rig.run("status late").contains("has a login that has expired"));
    rig.sign_in(agent, "second", false);
    let asked = vendor.model.during(|| assert!(rig.try_run("resume late").stderr.contains(renewal)));
    assert_eq!(asked.len(), 0);
    rig.sign_in(agent, "third", true);
    assert_all_present(&vendor.model.during(|| rig.run("wait late")), "third");
    assert_eq!(rig.run("cat late work"), "one");
    rig.run("daemon stop");
    assert_all_present(&vendor.model.during(|| rig.fork_and_wait("main@2 old").ok()), "third");

    for rev in ["main", "main@1", "old"] {
        let refused = rig.try_run(&format!("push {rev} ../remote"));
        assert!(refused.status == 1 && refused.stderr.contains("--with-login"), "{refused}");
    }
    rig.host("[[ ! -e ../remote ]]");
    rig.run("push main ../remote --with-login");
}

#[apply(rootless_scenario)]
fn claude_code(rig: &mut Rig) {
    lives_on_its_login(rig, CLAUDE, ("~/.claude/.credentials.json", "claude auth login"));
}

#[apply(rootless_scenario)]
fn codex(rig: &mut Rig) {
    lives_on_its_login(rig, CODEX, ("~/.codex/auth.json", "codex login"));
}

#[apply(rootless_scenario)]
fn a_login_that_has_expired_is_never_sent_and_the_run_goes_on_once_it_is_renewed(rig: &mut Rig) {
    rig.use_subscriptions();
    let vendor = Vendor::start();
    for (name, line) in [("claude", CLAUDE), ("codex", CODEX)] {
        rig.sign_in(name, "stale", false);
        let paused = record(rig, &vendor, name, line);
        assert!(paused.status == 125 && paused.stderr.contains("outside coppice"), "{paused}");
        rig.sign_in(name, "fresh", true);
        rig.run(&format!("wait {name}"));
        assert_eq!(rig.run(&format!("cat {name} work")), "one");
    }
    assert!(!vendor.model.requests().iter().any(|asked| format!("{:?}", asked.headers).contains("stale")));
}

#[apply(rootless_scenario)]
fn a_login_is_for_its_own_program_and_its_own_vendor(rig: &mut Rig) {
    rig.use_subscriptions();
    let vendor = Vendor::start();
    ["claude", "codex"].iter().for_each(|agent| rig.sign_in(agent, "mine", true));
    let list = "cat ~/.claude/.credentials.json ~/.codex/auth.json 2>/dev/null | grep -c mine || :";
    rig.run("new plain");
    assert_eq!(rig.exec("plain", list), "0");
    for options in ["", "--ro ../home/.claude --ro ../home/.codex"] {
        let line = format!("run -q {options} --upstream {} -- bash -c _", vendor.model.url);
        assert_eq!(rig.try_with(&line, &[list]).ok(), "0");
    }
    rig.host("cp -r ~/.claude ~/.claude-work; touch ~/.claude-work/seen");
    rig.run("new moved-login --ro ../home/.claude-work");
    rig.run("allow plain --ro ../home/.claude-work");
    for branch in ["moved-login", "plain"] {
        assert_eq!(rig.exec(branch, &format!("ls ~/.claude-work; grep -rs {REFRESH} ~ || :")), "seen");
    }
    for option in ["new shown --ro", "allow plain --ro"] {
        let refused = rig.try_run(&format!("{option} ../home/.codex/auth.json"));
        assert!(refused.status != 0 && refused.stderr.contains("refresh token"), "{refused}");
    }
    record(rig, &vendor, "main", CLAUDE).ok();
    assert_eq!(rig.exec("main", "cat ~/.codex/auth.json 2>/dev/null || :"), "");

    // Another company's server, which the user has given a name.
    let other = Vendor::start();
    rig.try_run(&format!("fork main@1 moved --upstream other={}", other.model.url)).ok();
    rig.try_run("wait moved");
    let line = format!("run named --upstream other={} -- {CLAUDE}", other.model.url);
    assert!(!rig.try_with(&line, &["please add one"]).stderr.contains("subscription"));
    let asked = other.model.requests();
    assert!(!asked.is_empty() && !asked.iter().any(|asked| format!("{:?}", asked.headers).contains("mine")));
}

#[apply(rootless_scenario)]
fn a_token_in_a_variable_is_a_login_too(rig: &mut Rig) {
    rig.use_subscriptions();
    let (vendor, other, token) = (Vendor::start(), Vendor::start(), "--env CLAUDE_CODE_OAUTH_TOKEN=sk-ant-oat01-mine");
    assert_all_present(&vendor.model.during(|| record(rig, &vendor, &format!("main {token}"), CLAUDE).ok()), "mine");
    let asked = other.model.during(|| rig.fork_and_wait(&format!("main@1 moved --upstream other={}", other.model.url)));
    assert!(!asked.is_empty() && !asked.iter().any(|asked| format!("{:?}", asked.headers).contains("mine")));
    rig.run("new plain");
    rig.run(&format!("allow plain {token}"));
    for rev in ["main@0", "plain"] {
        assert!(rig.try_run(&format!("push {rev} ../remote")).stderr.contains("--with-login"), "{rev}");
    }
}

#[apply(rootless_scenario)]
fn a_key_outranks_claudes_login_as_it_does_on_the_host(rig: &mut Rig) {
    rig.use_subscriptions();
    rig.env.insert("ANTHROPIC_API_KEY", KEY.into());
    rig.sign_in("claude", "mine", true);
    let vendor = Vendor::start();
    let asked = vendor
        .model
        .during(|| assert!(record(rig, &vendor, "main", CLAUDE).stderr.contains("with your ANTHROPIC_API_KEY")));
    assert!(!asked.is_empty());
    assert!(
        asked.iter().all(|asked| asked.headers["x-api-key"] == KEY && !format!("{:?}", asked.headers).contains("mine"))
    );
    rig.run("push main ../remote");
}
