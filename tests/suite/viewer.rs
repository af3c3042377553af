//! `coppice view`, in a real browser and against requests that aren't its page's.

use coppice_tests::*;
use serde_json::json;

const MARKUP: &str = r#"<img src=x onerror=alert(1)><b id=x>"#;

/// Plays a scene of `programs/viewer.mjs`.
fn play(rig: &Rig, arguments: &[&str]) {
    rig.add_program("viewer.mjs");
    let mut node = rig.program("node");
    node.env("NODE_PATH", format!("{}/node/node_modules", tools()))
        .envs(std::env::vars().filter(|(name, _)| name == "SCREENSHOTS"));
    Running::start(node.arg("viewer.mjs").args(arguments)).finish().ok();
}

#[apply(rootless_scenario)]
fn the_page_follows_steps_and_forks_compares_and_rolls_back_by_keyboard(rig: &Rig) {
    play(rig, &["steps", UNCAPTURABLE]);
}

#[apply(rootless_scenario)]
fn the_page_shows_and_steers_runs_and_sessions_whose_text_stays_text(rig: &Rig) {
    let command = format!(r"printf '{MARKUP}\e[2J\342\200\256' | tee '{MARKUP}'");
    let model =
        Model::playing_unless(&[&["Count", "total = 41", "say done"], &["Go on", "total + 1"]], move |asked, line| {
            let is_of_run = !asked.body.contains("ipython");
            if is_of_run {
                line.answer(asked, (asked.turn() == 0).then_some(&command));
            }
            is_of_run
        });
    rig.add_program("agent.py");
    play(rig, &["runs", &model.url, MARKUP]);
    let lasts = Vec::from_iter(model.requests().iter().map(Asked::last));
    assert!(["Think again", MARKUP].iter().all(|said| lasts.iter().any(|last| last == said)), "{lasts:?}");
}

#[apply(rootless_scenario)]
fn the_page_acts_on_the_followed_branch_undoes_a_rollback_and_keeps_its_place(rig: &Rig) {
    play(rig, &["following"]);
}

#[apply(rootless_scenario)]
fn the_page_shows_what_a_patch_hides_and_finds_output_diffs_and_culprits(rig: &Rig) {
    play(rig, &["files"]);
}

#[apply(rootless_scenario)]
fn a_message_is_shown_where_a_model_read_it_and_a_halted_agent_is_resumed(rig: &Rig) {
    let project = rig.project.clone();
    let model = Model::start(move |asked, line| {
        await_that("it may answer", || project.join(format!("turn-{}", asked.turn())).exists());
        line.answer(asked, (asked.turn() == 0).then_some("true"));
    });
    rig.add_program("agent.py");
    play(rig, &["messages", &model.url]);
}

#[apply(rootless_scenario)]
fn the_page_shows_real_agents_prompts_models_thinking_edits_and_errors(rig: &mut Rig) {
    rig.env.extend([("ANTHROPIC_API_KEY", KEY.into()), ("GEMINI_API_KEY", KEY.into())]);
    rig.write("notes", "old line\n");
    let file = rig.project.join("notes");
    let model = Model::start(move |asked, line| {
        let edit = json!({ "file_path": file, "old_string": "old line", "new_string": "new line" });
        let calls = [("Read", json!({ "file_path": file })), ("Edit", edit)];
        match calls.get(asked.turn()).filter(|_| asked.body.contains("mend it")) {
            _ if asked.body.contains("Lost words") => line.respond(
                400,
                "",
                r#"{"type":"error","error":{"type":"invalid_request_error","message":"Out of credit"}}"#,
            ),
            call => line.reply(
                asked,
                "Right.",
                call.map(|(name, input)| (format!("call_{}", asked.number), *name, input.clone())),
                End::Finished,
            ),
        }
    });
    let run = |name, agent: &str, words: &[&str]| {
        let program = format!("{}/{agent}", tools());
        rig.try_arguments(&[&["run", name, "--upstream", &model.url, "--", &program], words].concat()).ok();
    };
    run(
        "claude",
        "node/node_modules/.bin/claude",
        &["--model", "claude-sonnet-4-6", "-p", "mend it", "--allowedTools", "Read,Edit"],
    );
    run("gemini", "gemini/node_modules/.bin/gemini", &["-m", "gemini-2.5-pro", "-p", "greet"]);
    rig.try_with("fork claude@1 other --model claude-opus-4-6 --say _", &["Take care"]).ok();
    rig.try_with("fork claude@1 refused --say _", &["Lost words"]).ok();
    ["other", "refused"].into_iter().for_each(|name| drop(rig.try_run(&format!("wait {name}"))));
    play(rig, &["recorded"]);
}

#[apply(rootless_scenario)]
fn a_jobs_runs_are_ranked_by_task_and_compared_on_a_phone_too(rig: &Rig) {
    let model = Model::start(|asked, line| {
        line.answer(asked, (asked.turn() < 2).then_some(&format!("echo 0.{:03} >score", asked.number)));
    });
    let task = |name| format!("[[task]]\nname = '{name}'\ndir = 'project'\nprompt = 'work'\nscore = 'cat score'\n");
    rig.write("../tasks.toml", task("first") + &task("second"));
    let line = "rollout ../tasks.toml --name a-rather-long-name --roots 2 --siblings 2 --no-token-ids --out ../rows";
    rig.try_job(&model, line, &[]).ok();
    play(rig, &["job"]);
}

#[apply(rootless_scenario)]
fn the_page_has_elements_only_for_the_rows_in_sight(rig: &Rig) {
    play(rig, &["crowd"]);
}

#[apply(rootless_scenario)]
fn only_its_own_page_is_let_in(rig: &Rig) {
    let script = r#"
        coppice new main >&2
        read -r url < <(exec coppice view --port 7000)
        read -r other < <(exec coppice view)
        fork='{"id": '$(coppice log main --json | grep -oP '"id":\K"\w+"')', "through": null, "name": "try", "say": "", "files_only": false}'
        ask() { curl -so /dev/null -w '%{http_code} ' "$@" || :; }
        ask "$url"; ask -L "${url%/}"; ask "${url}main.js" -H 'Host: localhost:9000' -H 'Origin: http://localhost:9000'; echo
        for wrong in http://127.0.0.1:7000/ "${url%?/}/" "http://127.0.0.1:7000/${other#http://*/}"; do
            ask "$wrong"; ask "${wrong}api/fork" -d "$fork"
        done
        for header in 'Host: example.com:7000' 'Host: localhost.example.com' Host: 'Origin: null' 'Origin: http://127.0.0.1:7001'; do
            ask "$url" -H "$header"; ask "${url}api/fork" -H "$header" -d "$fork"
        done; echo
        ask "${url}api/fork?name=try"; ask "${url}api/fork" -d '{'; ask "${url}api/exec" -d '{}'; ask "${url/127.0.0.1/10.0.0.1}"; echo
        coppice ls --json | wc -l
        ask "${url}api/fork" -d "$fork"; ask "${url}api/fork" -d "$fork"; echo
        coppice view --port 7000 2>&1 || coppice view nothing 2>&1 || :"#;
    let said = rig.host_serving("ip address add 10.0.0.1/24 dev lo", script);
    let lines = Vec::from_iter(said.lines().map(str::trim));
    assert_eq!(lines[..5], ["200 200 200", ["403"; 16].join(" ").as_str(), "405 400 404 000", "1", "200 409"]);
    assert!(said.contains("cannot listen on port 7000") && said.contains(r#"no branch or commit "nothing""#), "{said}");
}
