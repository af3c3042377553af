//! Agents that know nothing of coppice, on each of the protocols, set up as `docs/agents.md` says.

use coppice_tests::*;

use crate::agents::work_of;
use crate::gates::JUDGE;
use crate::python::python;
use crate::steering::assert_hint_stays;

/// Answers the call that has the word `wrong`, in a fork of `main@3`.
const HANDLER: &str = "
import coppice
fork = coppice.Client().branch('main').at(3).fork('answered', paused=True)
def answer(call: coppice.ToolCallIntent):
    return coppice.Answer('HINT') if 'wrong' in str(call.arguments) else None
with fork.handle(answer):
    fork.resume()
    assert fork.wait() == 0";

/// The server rejects what a vendor's would. Returns the requests of the recording.
fn is_recorded_replayed_and_forked(rig: &Rig, line: &str, last: &[&str], masks: &str) -> Vec<Asked> {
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

    let answered = model.during(|| Running::start(python(rig).args(["-c", HANDLER])).finish().ok());
    assert_hint_stays(&[&answered[..], &answered[1..]].concat());
    assert_eq!((work_of(rig, "answered"), answered.len()), ("1 2".to_owned(), 2));

    let call = &rig.events("main", "tool_call")[2];
    let call = format!(
        "{}={}",
        call["name"].as_str().unwrap(),
        call["arguments"].as_str().unwrap().replace("wrong", "supplied")
    );
    rig.try_arguments(&["fork", "main@3", "supplied", "--answer", "Try this.", "--call", &call]).ok();
    rig.run("attach supplied");
    assert_eq!(work_of(rig, "supplied"), "1 2 supplied");
    recorded[2].assert_sdk_takes(str::from_utf8(&rig.try_run("show supplied@4 --response").stdout).unwrap());

    // A later request has each of these turns, and the thoughts that were bound to them.
    rig.try_with("fork main@1 early --say Go --gate _", &["! grep -q 'echo 1'"]).ok();
    rig.run("wait early");
    assert_eq!(work_of(rig, "early"), "2 wrong");
    recorded
}

/// Whether the thoughts of the first reply went back.
fn has_thought(recorded: &[Asked]) -> bool {
    recorded[1].body.contains(&recorded[0].seal)
}

#[apply(rootless_scenario)]
fn mini_swe_agent(rig: &Rig) {
    let line = format!("-- {}/python/bin/mini -y --exit-immediately -m openai/x -t count", tools());
    is_recorded_replayed_and_forked(rig, &line, &["echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"], "");
}

#[apply(rootless_scenario)]
fn pi(rig: &Rig) {
    is_recorded_replayed_and_forked(rig, &format!("-- {}/node/node_modules/.bin/pi -p count", tools()), &[], "");
}

/// For the agents whose side requests the fuller scenario would count.
fn is_recorded_and_replayed(rig: &Rig, model: &Model, line: &str, work: &str) -> Vec<Asked> {
    let recorded = model.during(|| {
        let run = rig.try_record(model, &format!("main --max-steps 9 --max-tokens 1000000 -- {}/{line}", tools()));
        assert!(run.status == 0 && !run.stderr.contains("warning:"), "{run}");
    });
    assert_eq!(model.during(|| rig.run("replay main again")).len(), 0);
    assert_eq!([work_of(rig, "main"), work_of(rig, "again")], [work; 2]);
    recorded
}

#[apply(rootless_scenario)]
fn opencode(rig: &mut Rig) {
    rig.env.remove("OPENAI_API_KEY");
    rig.env.insert("ANTHROPIC_API_KEY", KEY.into());
    let model = Model::start(|asked, line| {
        let command = ["echo 1 >>work", "echo wrong >>work"].get(asked.turn());
        line.answer(asked, command.copied().filter(|_| asked.json()["tools"].is_array()));
    });
    let line = "agents/node_modules/.bin/opencode run -m anthropic/claude-sonnet-4-6 count";
    is_recorded_and_replayed(rig, &model, line, "1 wrong");
    rig.fork_and_wait("main@2 same").ok();
    assert_eq!(work_of(rig, "same"), "1 wrong");
}

#[apply(rootless_scenario)]
fn qwen_code(rig: &Rig) {
    is_recorded_replayed_and_forked(rig, &format!("-- {}/agents/node_modules/.bin/qwen -y count", tools()), &[], "");
}

/// It has no tools, and takes its edits from a reply's text.
#[apply(rootless_scenario)]
fn aider(rig: &Rig) {
    let model = Model::start(|asked, line| {
        let word = if asked.body.contains("HINT") { "right" } else { "wrong" };
        line.reply(asked, &format!("work\n```\n{word}\n```\n"), None, End::Finished);
    });
    is_recorded_and_replayed(rig, &model, "aider/bin/aider --model openai/x -m count work", "wrong");
    rig.fork_and_wait("main@1 hinted --say HINT").ok();
    assert_eq!(work_of(rig, "hinted"), "right");
}

fn codex_with(rig: &Rig, options: &str) -> Vec<Asked> {
    let provider =
        r#"model_providers.coppice={name="coppice",base_url="http://127.0.0.1:26774/v1",env_key="OPENAI_API_KEY"}"#;
    let codex =
        format!("{}/node/node_modules/.bin/codex exec --skip-git-repo-check --sandbox danger-full-access", tools());
    let line = format!("-- {codex} -c model_provider=coppice -c {provider} {options}count");
    is_recorded_replayed_and_forked(rig, &line, &[], r"--mask dates --mask durations --mask Chunk\sID:\s\w+")
}

#[apply(rootless_scenario)]
fn codex(rig: &Rig) {
    assert!(has_thought(&codex_with(rig, "-m x ")));
}

#[apply(rootless_scenario)]
fn codex_on_its_own_model_with_free_form_tools_in_an_item(rig: &Rig) {
    let recorded = codex_with(rig, "");
    assert!(has_thought(&recorded) && recorded[1].body.contains("additional_tools"));
}

fn claude_code_with(rig: &Rig, options: &str) -> Vec<Asked> {
    let claude = format!("{}/node/node_modules/.bin/claude {options}-p count --allowedTools Bash,Edit,Write", tools());
    let line = format!("--env CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1 -- {claude}");
    let recorded = is_recorded_replayed_and_forked(rig, &line, &[], "--mask dates");
    let outputs = |rev| column(&rig.events(rev, "tool_result"), "output");
    assert_eq!(outputs("same"), outputs("main"));
    recorded
}

#[apply(rootless_scenario)]
fn claude_code(rig: &Rig) {
    assert!(has_thought(&claude_code_with(rig, "")));
}

#[apply(rootless_scenario)]
fn claude_code_with_a_system_message_at_the_end_of_each_request(rig: &Rig) {
    let recorded = claude_code_with(rig, "--model haiku ");
    assert!(has_thought(&recorded) && recorded[2].messages().last().unwrap()["role"] == "system");
}

#[apply(rootless_scenario)]
fn gemini_cli(rig: &mut Rig) {
    rig.env.insert("GEMINI_API_KEY", "gemini-key-5c1e9b".into());
    // It lists its built-in skills in the order that concurrent reads find them, which a replay may not repeat.
    rig.write("../home/.gemini/settings.json", r#"{"skills": {"enabled": false}}"#);
    let line = format!("-- {}/gemini/node_modules/.bin/gemini -y -m x -p count", tools());
    let recorded = is_recorded_replayed_and_forked(rig, &line, &[], "");
    assert!(has_thought(&recorded) && !recorded[0].body.contains("skill-creator"));
    assert_eq!(rig.run("export main").matches("source_call_id").count(), 3);
    for Asked { headers, .. } in recorded {
        assert!(
            headers["x-goog-api-key"] == "gemini-key-5c1e9b" && !format!("{headers:?}").contains(KEY),
            "{headers:?}"
        );
    }
}
