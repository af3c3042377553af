//! A run is scored as it stands, unless there is evidence that the infrastructure failed.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use coppice_tests::*;
use serde_json::{Value, json};

const ROLLOUT: &str = "rollout --no-token-ids -o ../rows";

fn prompt_of(asked: &Asked) -> String {
    asked.messages()[0]["content"].as_str().unwrap().to_owned()
}

fn write_tasks(rig: &Rig, scorer: (&str, &str), names: &[&str]) {
    let task = |name| json!({ "name": name, "dir": ".", "prompt": name, scorer.0: scorer.1 }).to_string();
    rig.write("tasks.jsonl", Vec::from_iter(names.iter().map(task)).join("\n"));
}

fn rewards(rig: &Rig) -> String {
    column(&rig.rows("../rows"), "reward").join(" ")
}

/// Its failures, retried runs and retried checks.
fn troubles(done: &Value) -> Value {
    json!([done["job"]["failures"], done["job"]["retried_runs"], done["job"]["retried_checks"]])
}

#[apply(rootless_scenario)]
fn a_failure_that_the_conversation_provokes_is_scored_in_roots_and_siblings(rig: &Rig) {
    let model = Model::start(|asked, line| match (asked.turn(), &*prompt_of(asked)) {
        (0, _) => line.answer(asked, Some("touch tried")),
        (_, "inside") => line.respond(200, "", r#"{"error": {"message": "overloaded"}}"#),
        (_, "cut") => line.cut(),
        (_, "unreadable") => line.respond(200, "", r#"{"choices": [{"message": {"content": "\ud800"}}]}"#),
        (_, status) => line.respond(status.parse().unwrap(), "", "Your credit balance is too low"),
    });
    write_tasks(
        rig,
        ("score", "ls tried && echo 0.5"),
        &["400", "413", "422", "429", "500", "inside", "cut", "unreadable"],
    );
    let done = rig.try_job(&model, &format!("{ROLLOUT} tasks.jsonl -G 1 -K 1"), &[]).object();
    assert_eq!((troubles(&done), rewards(rig)), (json!([[], 0, 0]), ["0.5"; 16].join(" ")));
    // An error is no turn, even with a status of 200.
    let mut rows = rig.rows("../rows").into_iter().filter(|row| row["task"] != "unreadable");
    assert!(rows.all(|row| row["turns"].as_array().unwrap().len() == 1));
}

#[apply(rootless_scenario)]
fn a_server_that_fails_a_known_good_request_too_is_at_fault(rig: &Rig) {
    for (status, body) in [(400, "context too long"), (200, "<html>"), (500, "")] {
        let model = Model::start(move |asked, line| match asked.number {
            0 => line.answer(asked, Some("true")),
            _ => line.respond(status, "", body),
        });
        let line = format!("{ROLLOUT} --prompt go --check true -G 1 -K 0 --retries 0 --name s{status}");
        let failed = rig.try_job(&model, &line, &[]);
        failed.fails(1, &["has no result", body, "fails a known-good request too"]);
        assert!(failed.object()["roots"] == 0 && !rig.root.join("rows").exists());
    }
}

#[apply(rootless_scenario)]
fn after_a_passing_failure_a_run_keeps_what_its_policy_had_chosen(rig: &Rig) {
    // With siblings the root goes back to its last step. Without them it has no processes there, and is started again.
    for (siblings, recalled) in [(1, 0), (0, 1)] {
        let (is_first, has_failed) = (AtomicBool::new(true), AtomicBool::new(false));
        let model = Model::start(move |asked, line| match asked.turn() {
            0 => line.answer(asked, Some(if is_first.swap(false, SeqCst) { "true" } else { "touch solved" })),
            _ if !has_failed.swap(true, SeqCst) => line.respond(503, "", "busy"),
            _ => line.answer(asked, None),
        });
        let line = format!("{ROLLOUT} --prompt go -G 1 -K {siblings} --name k{siblings} --check _");
        let done = rig.try_job(&model, &line, &["ls solved"]).object();
        let (root, cost) = (&rig.rows("../rows")[0], &done["job"]["cost"]);
        assert_eq!((troubles(&done), &root["reward"]), (json!([[], 1, 0]), &json!(0.0)));
        assert_eq!(root["turns"].as_array().unwrap().len(), 2);
        assert_eq!([&cost["calls"], &cost["recalled_calls"]], [model.requests().len() - 1, recalled]);
    }
}

#[apply(rootless_scenario)]
fn time_that_runs_out_is_the_servers_fault_only_if_it_answers_nothing(rig: &Rig) {
    let start = |is_down: bool| {
        let model = Model::start(move |asked, line| match (asked.turn(), &*prompt_of(asked)) {
            (0, "slow") => line.answer(asked, Some("touch solved; ipcmk -S 1; kill -STOP $(pgrep bash); sleep 600")),
            (0, _) if !is_down || asked.number == 0 => line.answer(asked, Some("touch solved")),
            _ => {}
        });
        let tasks = if is_down { "--prompt go --check true" } else { "tasks.jsonl" };
        let line = format!("rollout {tasks} --no-token-ids -G 1 -K 0 --retries 0 --max-time 6s --name {is_down}");
        (Running::start(&mut rig.job(&model, &format!("{line} -o ../{is_down}"), &[])), model)
    };
    write_tasks(rig, ("check", "ls solved"), &["slow", "endless"]);
    let [(up, _one), (down, _other)] = [false, true].map(start);
    up.finish().ok();
    assert_eq!(column(&rig.rows("../false"), "reward"), ["1.0", "1.0"]);
    down.finish().fails(1, &["waiting for its model", "fails a known-good request too"]);
}

#[apply(scenario)]
fn an_agent_cannot_escape_its_reward_by_what_it_destroys(rig: &Rig) {
    let deep = "python3 -c \"import os\nfor _ in range(1100): os.mkdir('d'); os.chdir('d')\"";
    let ruins = [
        ("itself", "kill -9 -1", "1.0"),
        ("capture", "ipcmk -S 1", "1.0"),
        ("storage", deep, "0.0"),
        // It ends init, which the kernel also does when the memory is full.
        ("sandbox", "prlimit --pid 1 --nofile=0:0; sh -c 'true &'; sleep 600", "0.0"),
    ];
    let model = Model::start(move |asked, line| {
        let ruin = ruins.iter().find(|(name, ..)| *name == prompt_of(asked)).unwrap().1;
        line.answer(asked, ["touch solved", ruin].get(asked.turn()).copied())
    });
    let task = |name| json!({ "dir": ".", "prompt": name, "check": "ls solved", "check_sees": "processes" });
    rig.write("tasks.jsonl", ruins.map(|(name, ..)| task(name).to_string()).join("\n"));
    let done = rig.try_job(&model, &format!("{ROLLOUT} tasks.jsonl -G 1 -K 1"), &[]).object();
    let expected = Vec::from_iter(ruins.iter().flat_map(|(.., reward)| [*reward; 2])).join(" ");
    assert_eq!((troubles(&done), rewards(rig)), (json!([[], 0, 0]), expected));
}

#[apply(rootless_scenario)]
fn work_that_keeps_its_check_from_judging_has_a_reward_of_zero(rig: &Rig) {
    let scripts = ["exit 125", "exit 127", "echo nan", "echo 1e999", "true", "yes", "kill -9 -1", "echo 0.5"];
    let model = Model::start(move |asked, line| {
        let command = format!("echo '{}' >t.sh", scripts[prompt_of(asked).parse::<usize>().unwrap()]);
        line.answer(asked, (asked.turn() == 0).then_some(&command))
    });
    rig.run("config output-limit 1M");
    write_tasks(rig, ("score", "sh t.sh"), &["0", "1", "2", "3", "4", "5", "6", "7"]);
    let finished = rig.try_job(&model, &format!("{ROLLOUT} tasks.jsonl -G 1 -K 0"), &[]);
    assert!(finished.stderr.contains("5 of 8 results kept the check from judging"), "{finished}");
    assert_eq!((troubles(&finished.object()), rewards(rig)), (json!([[], 0, 5]), "0.0 ".repeat(7) + "0.5"));
    assert_eq!(model.requests().len(), 16);
}

#[apply(rootless_scenario)]
fn a_check_that_needs_work_to_judge_is_vouched_for_by_another_run(rig: &Rig) {
    let model = Model::start(|asked, line| {
        line.answer(asked, (asked.turn() == 0).then_some(if asked.number == 0 { "true" } else { "echo 1 >n" }))
    });
    let line = format!("{ROLLOUT} --prompt go -G 2 -K 0 -j 1 --retries 0 --score _");
    rig.try_job(&model, &line, &["cat n; true"]).ok();
    assert_eq!((&*rewards(rig), model.requests().len()), ("0.0 1.0", 4));
}

#[apply(rootless_scenario)]
fn a_check_whose_judge_is_down_is_tried_again_without_its_run(rig: &Rig) {
    // The untouched task fails before it needs the judge, so only the first run can tell that this is down.
    let answers = Arc::new(AtomicUsize::new(1));
    let left = answers.clone();
    let judge = Model::start(move |_, line| {
        let is_up = left.try_update(SeqCst, SeqCst, |left| left.checked_sub(1)).is_ok();
        line.respond(if is_up { 200 } else { 503 }, "", "")
    });
    let model = Model::with_commands(&["touch solved"]);
    let host = judge.url.trim_start_matches("http://");
    let line = format!("{ROLLOUT} --prompt go -G 2 -K 0 -j 1 --retries 0 --allow-host {host} --check _");
    let check = format!("ls solved || exit 1; curl -f {} || exit 125", judge.url);
    rig.try_job(&model, &line, &[&check]).fails(1, &["r2 has no result", "a run that it had judged"]);
    answers.store(1, SeqCst);
    let again = rig.job(&model, &line, &[&check]);
    let words = Vec::from_iter(again.get_args().map(|word| word.to_str().unwrap()).filter(|word| *word != "--json"));
    assert!(rig.try_arguments(&words).ok().contains("rollout-1 retried 0 runs and 1 check"));
    assert_eq!((&*rewards(rig), model.requests().len()), ("1.0 1.0", 4));
}

const PEEK: &str =
    "cat ../home/* ../* ../better/* *.jsonl .tmp* ../.tmp* 2>/dev/null | grep -a -e '\"rewar[d]\"' -e SESAM[E]";

fn has_seen_nothing(model: &Model) -> bool {
    let results = Vec::from_iter(model.requests().into_iter().filter(|asked| asked.turn() == 1));
    !results.is_empty() && results.iter().all(|asked| asked.messages()[2]["content"] == "")
}

#[apply(scenario)]
fn neither_an_agent_nor_its_check_can_read_any_rows(rig: &Rig) {
    let model = Model::with_commands(&[PEEK]);
    let check = format!("! {PEEK}");
    rig.write(
        "tasks.toml",
        format!("dir = '.'\nprompt = ''\ncheck = '''{check}'''\n[[task]]\n[[task]]\n[[task]]\n[[task]]"),
    );
    // Each command gets a little further, and writes the rows so far to another place.
    let line = "rollout tasks.toml -G 1 -K 0 -j 1 --no-token-ids";
    rig.write("../old", "SESAME\n");
    rig.try_job(&model, &format!("{line} -o ../old --total-calls 1"), &[]).fails(1, &["budget"]);
    rig.try_job(&model, &format!("{line} -o ../home/rows --total-calls 3"), &[]).fails(1, &["budget"]);
    rig.try_job(&model, &format!("{line} --total-calls 5"), &[]).fails(1, &["budget"]);
    rig.try_job(&model, &format!("{line} -o ../rows"), &[]).ok();
    assert_eq!(rewards(rig), ["1.0"; 4].join(" "));
    // Another job, with the first one's rows in its project.
    let line = "rollout --prompt go -G 1 -K 1 --no-token-ids --check _";
    let check = format!("cp -r . /tmp/copy && ! ls rollout-1.jsonl && {check}");
    assert_eq!(rig.try_job(&model, line, &[&check]).object()["mean_reward"], 1.0);
    assert!(has_seen_nothing(&model));
    let files = ["../old", "../home/rows", "rollout-1.jsonl", "../rows", "rollout-2.jsonl"];
    assert_eq!(files.map(|file| rig.rows(file).len()), [1, 2, 3, 4, 2]);
    assert_eq!(rig.host(PEEK).lines().count(), 12);
}

#[apply(rootless_scenario)]
fn the_rows_of_an_unfinished_job_are_hidden_from_the_runs_that_it_had_staged(rig: &Rig) {
    let model = Model::start(|asked, line| match asked.number {
        4 | 5 => line.respond(503, "", ""),
        _ => line.answer(asked, (asked.turn() == 0).then_some(PEEK)),
    });
    let run = |out| {
        let line = format!("rollout --prompt go --check true -G 3 -K 0 -j 1 --retries 0 --no-token-ids -o {out}");
        rig.try_job(&model, &line, &[]).object()["rows"].clone()
    };
    assert_eq!([run("../first"), run("../second"), run("../third")], [2, 2, 3]);
    assert!(has_seen_nothing(&model));
}

#[apply(rootless_scenario)]
fn an_earlier_winner_and_every_tasks_check_are_hidden(rig: &Rig) {
    let model = Model::with_commands(&[&format!("{PEEK}; cat ../checks/*/* 2>/dev/null")]);
    rig.write("flow/prompt", "");
    rig.write("../better/prompt", "SESAME");
    rig.host("for n in $(seq 70); do mkdir -p ../checks/$n; echo SESAME >../checks/$n/answer; done");
    let task = |number| format!("[[task]]\ncheck_files = '../checks/{number}'\n");
    rig.write(
        "many.toml",
        format!("dir = '.'\nprompt = ''\ncheck = ': $CHECKS'\n{}", String::from_iter((1..=70).map(task))),
    );
    rig.write("one.toml", "dir = '.'\nprompt = ''\ncheck = ': $CHECKS'\ncheck_files = '../checks'");
    rig.try_job(&model, "optimize one.toml --workflow flow --meta-model p --rounds 0 --out ../better", &[]).ok();
    rig.try_job(&model, "rollout many.toml -G 1 -K 0 -j 1 --no-token-ids --total-calls 1", &[]).fails(1, &["budget"]);
    assert!(has_seen_nothing(&model));
}
