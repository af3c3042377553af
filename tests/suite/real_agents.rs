//! Agents that know nothing of coppice, on each of the protocols, set up as `docs/agents.md` says.

use coppice_tests::*;
use serde_json::json;

use crate::agents::work_of;
use crate::gates::JUDGE;
use crate::steering::assert_hint_stays;

fn is_recorded_replayed_and_forked(rig: &Rig, line: &str, last: &[&str], masks: &str) {
    let model = Model::with_commands(&[&["echo 1 >>work", "echo 2 >>work", "echo wrong >>work"], last].concat());
    let recorded = model.during(|| {
        // Forks inherit the budget, under which all that the agent asks for has to be readable.
        let run = rig.try_record(&model, &format!("main --max-steps 9 --max-tokens 1000000 {line}"));
        assert!(run.status == 0 && !run.stderr.contains("warning: the agent's"), "{run}");
    });
    let steps = rig.json("log main");
    assert_eq!((work_of(rig, "main"), recorded.len(), steps.len()), ("1 2 wrong".to_owned(), 4, 6));
    assert!(steps.iter().all(|step| step["complete"] == true) && steps[5]["branch_tokens"]["cached_tokens"] == 240);
    assert!(rig.events("main", "model_request").iter().all(|request| request["prefix_break"].is_null()));
    assert_eq!(rig.events("main", "tool_result").len(), 3);

    assert_eq!(model.during(|| rig.run(&format!("replay main again {masks}"))).len(), 0);
    assert_eq!(work_of(rig, "again"), "1 2 wrong");

    rig.run("daemon stop");
    assert_eq!(model.during(|| rig.fork_and_wait("main@3 same").ok())[0].body, recorded[2].body);
    let hinted = model.during(|| rig.fork_and_wait("main@3 hinted --say HINT").ok());
    assert_hint_stays(&[&recorded[2..3], &hinted].concat());
    assert_eq!((work_of(rig, "hinted"), hinted.len()), ("1 2 right".to_owned(), 2));

    let gated = model.during(|| [rig.try_with("fork main@3 gated --gate _", &[JUDGE]).ok(), rig.run("wait gated")]);
    assert_eq!((work_of(rig, "gated"), gated.len(), gated[1].body.matches("HINT").count()), ("1 2".to_owned(), 2, 1));

    let call = &rig.events("main", "tool_call")[2];
    let call = format!(
        "{}={}",
        call["name"].as_str().unwrap(),
        call["arguments"].as_str().unwrap().replace("wrong", "supplied")
    );
    rig.try_arguments(&["fork", "main@3", "supplied", "--answer", "Try this.", "--call", &call]).ok();
    rig.run("wait supplied");
    assert_eq!(work_of(rig, "supplied"), "1 2 supplied");
}

#[apply(rootless_scenario)]
fn mini_swe_agent(rig: &Rig) {
    let settings =
        "--env MSWEA_CONFIGURED=1 --env MSWEA_COST_TRACKING=ignore_errors --env LITELLM_LOCAL_MODEL_COST_MAP=True";
    let line = format!("{settings} -- {}/python/bin/mini -y --exit-immediately -m openai/x -t count", tools());
    is_recorded_replayed_and_forked(rig, &line, &["echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"], "");
}

#[apply(rootless_scenario)]
fn pi(rig: &Rig) {
    let provider = r#"{"baseUrl": "http://127.0.0.1:26774", "api": "anthropic-messages", "apiKey": "ANTHROPIC_API_KEY", "models": [{"id": "x"}]}"#;
    rig.host(&format!(
        r#"mkdir -p ~/.pi/agent; echo '{{"providers": {{"coppice": {provider}}}}}' >~/.pi/agent/models.json"#
    ));
    let line =
        format!("--env PI_OFFLINE=1 -- {}/node/node_modules/.bin/pi --provider coppice --model x -p count", tools());
    is_recorded_replayed_and_forked(rig, &line, &[], "--mask dates");
}

#[apply(rootless_scenario)]
fn codex(rig: &Rig) {
    let provider =
        r#"model_providers.coppice={name="coppice",base_url="http://127.0.0.1:26774/v1",env_key="OPENAI_API_KEY"}"#;
    let codex =
        format!("{}/node/node_modules/.bin/codex exec --skip-git-repo-check --sandbox danger-full-access", tools());
    let line = format!("-- {codex} -c model_provider=coppice -c {provider} -m x count");
    is_recorded_replayed_and_forked(rig, &line, &[], r"--mask dates --mask durations --mask Chunk\sID:\s\w+");
}

#[apply(rootless_scenario)]
fn claude_code(rig: &Rig) {
    let claude = format!("{}/node/node_modules/.bin/claude -p count --allowedTools Bash,Edit,Write", tools());
    let line = format!("--env CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1 -- {claude}");
    is_recorded_replayed_and_forked(rig, &line, &[], "--mask dates");
    let outputs = |rev| column(&rig.events(rev, "tool_result"), "output");
    assert_eq!(outputs("same"), outputs("main"));
}

#[apply(rootless_scenario)]
fn gemini_cli_is_refused_under_a_gate_and_never_gets_another_vendors_key(rig: &Rig) {
    let model = Model::start(|asked, line| {
        let call = json!({ "functionCall": { "name": "run_shell_command", "args": { "command": "touch ran" } } });
        let part = if asked.number == 0 { call } else { json!({ "text": "done" }) };
        let reply =
            json!({ "candidates": [{ "content": { "role": "model", "parts": [part] }, "finishReason": "STOP" }] });
        line.respond(200, "content-type: text/event-stream\r\n", &format!("data: {reply}\n\n"));
    });
    rig.write(".gemini/settings.json", r#"{"security": {"auth": {"selectedType": "gemini-api-key"}}}"#);
    let settings = "--env GEMINI_API_KEY=own --env GEMINI_CLI_TRUST_WORKSPACE=true";
    let gemini = format!("{}/gemini/node_modules/.bin/gemini -y -m x -p go", tools());
    let line = format!("{settings} --env GOOGLE_GEMINI_BASE_URL=http://127.0.0.1:26774 -- {gemini}");

    let gated = rig.try_record(&model, &format!("gated --gate false --max-steps 1 {line}"));
    gated.complains(1, &["streamGenerateContent was refused", "coppice: this run has a gate"]);
    assert_eq!(model.requests().len(), 0);

    rig.try_record(&model, &format!("free {line}")).complains(0, &["get no steps"]);
    rig.run("cat free ran");
    for Asked { headers, .. } in model.requests() {
        assert!(headers["x-goog-api-key"] == "own" && !format!("{headers:?}").contains(KEY), "{headers:?}");
    }
}
