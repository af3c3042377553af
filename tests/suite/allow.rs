//! `allow`: the owner widens a branch, and nobody else does.

use coppice_tests::*;

fn server() -> (Model, String) {
    let server = Model::start(|_, line| line.respond(200, "connection: close\r\n", "reached"));
    let host = server.url.trim_start_matches("http://").to_owned();
    (server, host)
}

fn reaches(rig: &Rig, branch: &str, host: &str) -> bool {
    rig.exec(branch, &format!("curl -s --noproxy '' {host} || :")) == "reached"
}

#[apply(scenario)]
fn a_refusal_names_the_command_that_allows_it_without_a_restart(rig: &Rig) {
    let (_server, host) = server();
    rig.run("new main");
    let pid = rig.exec("main", "sleep 600 & echo $!");
    let (refused, command) =
        (rig.try_exec("main", &format!("curl -s --noproxy '' {host}")), format!("coppice allow main {host}"));
    assert!(refused.stderr.contains(&command) && rig.run("status").contains(&command), "{refused}");
    rig.run("fork main early");

    let on_host = rig.await_process("main", "sleep 600");
    rig.host(&command);
    assert!(reaches(rig, "main", &host) && !rig.run("status main").contains("Refused"));
    assert_eq!((rig.exec("main", "echo $!"), rig.await_process("main", "sleep 600")), (pid, on_host));
    assert!(rig.run("log main").contains(&format!("Allowed by the owner: {host}")));

    // The branch keeps it wherever it goes. Only forks of it as it is from then on get it.
    rig.run("rollback main @1");
    rig.run("daemon stop");
    ["main late", "main@1 old"].iter().for_each(|line| drop(rig.run(&format!("fork {line}"))));
    assert_eq!(["main", "late", "early", "old"].map(|branch| reaches(rig, branch, &host)), [true, true, false, false]);
    assert_eq!(rig.try_run(&format!("fork early wider --allow-host {host}")).status, 1);
    rig.run("rollback early late");
    rig.run("merge late old");
    assert_eq!(["early", "old"].map(|branch| reaches(rig, branch, &host)), [false; 2]);

    rig.run("push late ../remote");
    let pulled = rig.host(&format!("export COPPICE_HOME=$COPPICE_HOME-2; trap 'coppice daemon stop' EXIT
        coppice pull ../remote late >&2; coppice rollback late @1 >&2; coppice exec late \"curl -s --noproxy '' {host}\""));
    assert!(pulled.contains("is not an allowed host"), "{pulled}");
    assert!(rig.try_exec("early", &format!("coppice allow early {host}")).status != 0 && !reaches(rig, "early", &host));
}

#[apply(rootless_scenario)]
fn a_command_or_an_agent_that_is_waiting_for_the_host_gets_it(rig: &Rig) {
    let (_server, host) = server();
    let retry = format!("until curl -fs --noproxy '' {host} >got; do sleep .05; done");
    rig.run("new main");
    let waiting = rig.start_exec("main", &retry);
    let model = Model::with_commands(&[&retry]);
    rig.try_record(&model, "run --detach -- python3 agent.py").ok();
    for branch in ["main", "run"] {
        await_that("status has the refusal", || rig.run(&format!("status {branch}")).contains("to allow it"));
        rig.run(&format!("allow {branch} {host}"));
    }
    waiting.finish().ok();
    rig.run("wait run");
    for branch in ["main", "run"] {
        assert_eq!(
            (rig.run(&format!("cat {branch} got")), rig.events(branch, "allowed").len()),
            ("reached".to_owned(), 1)
        );
    }
}

#[apply(rootless_scenario)]
fn a_name_stands_for_a_registry(rig: &Rig) {
    rig.run("new main");
    assert!(
        rig.try_exec("main", "curl -s https://files.pythonhosted.org").stderr.contains("`coppice allow main pypi`")
    );
    assert_eq!(rig.run("allow pypi"), "main may now reach files.pythonhosted.org:443, pypi.org:443");
    assert!(rig.run("policy main").contains("files.pythonhosted.org:443"));
    assert!(rig.run("policy --allow-host npm").contains("registry.npmjs.org:443"));
    assert!(rig.try_run("allow mian npm").stderr.contains("there is no branch \"mian\""));
    assert!(rig.try_run("allow main").stderr.contains("there is nothing to allow"));
}

#[apply(scenario)]
fn later_commands_get_a_variable_and_a_path(rig: &Rig) {
    rig.host("mkdir ~/data ~/cache; echo rows >~/data/table; echo old >~/cache/f; echo no >~/other");
    rig.run("new main");
    rig.exec("main", "kept=1; sleep 600 &");
    let value = "it's $(not) `run`\né";
    rig.try_with("allow --env _ --ro ../home/data --rw ../home/cache", &[&format!("STAGE={value}")]).ok();
    let look = r#"echo "$STAGE" $kept $(jobs -p | wc -l); cat ~/data/table; echo new >~/cache/f; ! touch ~/data/x && ! cat ~/other"#;
    assert_eq!(rig.exec("main", look), format!("{value} 1 1\nrows"));
    assert_eq!(
        (rig.exec("main", "unset STAGE; cat ~/cache/f"), rig.host("cat ~/cache/f")),
        ("new".to_owned(), "old".to_owned())
    );
    assert_eq!(rig.exec("main", "echo ${STAGE-unset}"), "unset");
    assert!(!rig.run("log main").contains("not) `run`"), "the log has its name alone");
    assert!(rig.try_run("allow --env UID=1").stderr.contains("it is the shell's own"));
}

#[apply(scenario)]
fn a_folder_above_the_project_is_shown_and_the_project_stays_writable(rig: &Rig) {
    let script =
        "mkdir -p ~/src/{shop/tests,lib}; echo seen >~/src/lib/f; cd ~/src/shop; coppice new main --ro tests >&2
        coppice allow --ro ~/src >&2; coppice allow --ro ~ 2>&1 | grep 'would be read-only too' >&2
        check='cat ../lib/f; touch a && ! touch ../lib/b && ! touch tests/c'
        coppice exec \"$check\"; coppice rollback @0 >&2; coppice exec \"$check\"";
    assert_eq!(rig.host(script), "seen\nseen");
}

#[apply(rootless_scenario)]
fn the_tools_of_a_running_claude_code_or_codex_get_a_variable(rig: &mut Rig) {
    rig.use_subscriptions();
    let model = Model::with_commands(&["true", "printenv STAGE >got"]);
    for (name, line) in [("claude", "-p count --allowedTools Bash"), ("codex", "exec count")] {
        assert_eq!(rig.try_record(&model, &format!("{name} --max-steps 1 -- {name} {line}")).status, 125);
        rig.run(&format!("allow {name} --env STAGE=late"));
        rig.run(&format!("resume {name} --max-steps 9"));
        rig.run(&format!("wait {name}"));
        assert_eq!(rig.run(&format!("cat {name} got")), "late");
    }
}
