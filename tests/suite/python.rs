//! The SDK's own tests in `python/tests`, which cover the MCP server and the schemas too, and the examples.

use std::process::Command;

use coppice_tests::*;

fn copy_sdk(rig: &Rig) {
    rig.copy_from_checkout(&["python", "examples", "schema", "scripts", "tests/programs"]);
}

/// The command for `programs/vendors`, without a network.
fn judge(rig: &Rig) -> String {
    format!("unshare --map-root-user --net {}/python/bin/python -B {}/programs/vendors", tools(), rig.root.display())
}

pub fn python(rig: &Rig) -> Command {
    copy_sdk(rig);
    let mut command = rig.program(format!("{}/python/bin/python", tools()));
    command.env("PYTHONPATH", format!("{0}/python:{0}/programs", rig.root.display())).arg("-B");
    command.env("VENDOR_JUDGE", judge(rig)).env("TOOLS", tools());
    command
}

/// With Harbor and Ray, in a network of its own.
fn passes_apart(rig: &Rig, tests: &str) {
    passes_with(rig, "suites", tests);
}

/// Likewise, with the Python in that folder of the test programs.
fn passes_with(rig: &Rig, python: &str, tests: &str) {
    copy_sdk(rig);
    let (root, tools) = (rig.root.display(), tools());
    let settings = format!(
        "PATH=$PATH:{tools}/suites/bin PYTHONPATH={root}/python:{root}/programs PYTHONDONTWRITEBYTECODE=1 RAY_AUTH_TOKEN=test"
    );
    let judge = judge(rig);
    let script = format!(
        "export {settings} TOOLS={tools} VENDOR_JUDGE='{judge}'; {tools}/{python}/bin/python -m unittest discover -s ../python/tests -p {tests} 2>&1"
    );
    assert!(!rig.host_serving("ip address add 10.0.0.1/24 dev lo", &script).contains("Ran 0 tests"));
}

fn passes(rig: &Rig, tests: &str) {
    let finished =
        Running::start(python(rig).args(["-m", "unittest", "discover", "-s", "../python/tests", "-p", tests])).finish();
    finished.ok();
    assert!(!finished.stderr.contains("Ran 0 tests"));
}

#[apply(rootless_scenario)]
fn branches(rig: &Rig) {
    passes(rig, "test_branches.py");
}

#[apply(scenario)]
fn spawned_commands(rig: &Rig) {
    passes(rig, "test_spawned.py");
}

#[apply(scenario)]
fn files(rig: &Rig) {
    passes(rig, "test_files.py");
}

#[apply(rootless_scenario)]
fn handlers(rig: &Rig) {
    passes(rig, "test_handlers.py");
}

#[apply(rootless_scenario)]
fn tasks(rig: &Rig) {
    passes(rig, "test_tasks.py");
}

#[apply(rootless_scenario)]
fn meta_agents(rig: &Rig) {
    passes(rig, "test_meta.py");
}

#[apply(rootless_scenario)]
fn images_and_mini_swe_agent(rig: &Rig) {
    passes(rig, "test_elsewhere.py");
}

#[apply(scenario)]
fn harbor(rig: &Rig) {
    passes_apart(rig, "test_harbor.py");
}

#[apply(scenario)]
fn e2b(rig: &Rig) {
    passes_apart(rig, "test_e2b.py");
}

/// With the older SDK that OpenAI's Agents SDK pins.
#[apply(rootless_scenario)]
fn e2b_under_openai_agents(rig: &Rig) {
    passes_with(rig, "sandboxes", "test_e2b_agents.py");
}

#[apply(scenario)]
fn inspect(rig: &Rig) {
    passes_with(rig, "sandboxes", "test_inspect.py");
}

#[apply(rootless_scenario)]
fn sessions(rig: &Rig) {
    passes(rig, "test_sessions.py");
}

#[apply(rootless_scenario)]
fn ray(rig: &Rig) {
    passes_apart(rig, "test_ray.py");
}

#[apply(rootless_scenario)]
fn pool(rig: &Rig) {
    passes(rig, "test_pool.py");
}

#[apply(rootless_scenario)]
fn trl(rig: &Rig) {
    passes_with(rig, "trainers", "test_trl.py");
}

#[apply(rootless_scenario)]
fn verl(rig: &Rig) {
    passes_with(rig, "trainers", "test_verl.py");
}

#[apply(rootless_scenario)]
fn mcp(rig: &Rig) {
    passes(rig, "test_mcp.py");
}

#[apply(rootless_scenario)]
fn schemas(rig: &Rig) {
    passes(rig, "test_schemas.py");
}

#[apply(rootless_scenario)]
fn surface(rig: &Rig) {
    passes(rig, "test_surface.py");
}

#[apply(rootless_scenario)]
fn the_example_of_forking_a_failed_run(rig: &Rig) {
    let model = Model::with_commands(&["echo wrong >work", "true"]);
    rig.add_program("agent.py");
    let arguments = ["../examples/fork_a_failed_run.py", "grep right work # HINT", "python3", "agent.py"];
    let printed = Running::start(python(rig).env("COPPICE_UPSTREAM", &model.url).args(arguments)).finish().ok();
    assert_eq!((printed.matches("fails").count(), rig.host("cat work")), (3, "right".to_owned()));
}

#[apply(rootless_scenario)]
fn the_example_of_vetoing_a_write(rig: &Rig) {
    let printed = Running::start(python(rig).arg("../examples/veto_a_write.py")).finish().ok();
    let outcomes: Vec<_> = printed.lines().filter(|line| !line.starts_with('$')).collect();
    assert_eq!(outcomes, ["ok", "notes must not be deleted", "tests/all must not be added", "draft"]);
}

#[apply(rootless_scenario)]
fn the_example_of_best_of_n(rig: &Rig) {
    let attempts = std::sync::Mutex::new(vec!["no", "right, at length", "right", "wrong"]);
    let model = Model::start(move |asked, line| {
        let (name, arguments) = match asked.turn() {
            0 => (
                "bash",
                serde_json::json!({ "command": format!("echo {} >work", attempts.lock().unwrap().pop().unwrap()) }),
            ),
            _ => ("finish", serde_json::json!({ "value": "wrote it" })),
        };
        let call = serde_json::json!({ "id": "c", "type": "function", "function": { "name": name, "arguments": arguments.to_string() } });
        line.respond(
            200,
            "",
            &serde_json::json!({ "choices": [{ "message": { "role": "assistant", "tool_calls": [call] } }] })
                .to_string(),
        );
    });
    let mut command = python(rig);
    command.env("COPPICE_UPSTREAM", &model.url).env("COPPICE_MODEL", "m").args([
        "../examples/best_of_n.py",
        "Write it",
        "grep right work",
    ]);
    assert_eq!(Running::start(&mut command).finish().ok(), "2 of 4 pass\napplied: wrote it");
    assert_eq!((rig.host("cat work"), rig.json("ls").len()), ("right".to_owned(), 0));
}
