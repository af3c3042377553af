//! Leaderless teams: a main line, a board and messages, for sessions and for recorded agents.

use std::collections::HashSet;
use std::process::Command;
use std::sync::Mutex;

use coppice_tests::{
    Asked, Latch, Line, Model, Rig, Running, apply, await_that, column, keep_their_prefix, rootless_scenario, scenario,
    tools,
};
use serde_json::{Value, json};

const RECORDED: &[&str] = &["--", "python3", "-Bc", "from agent import *; work([user(sys.stdin.read())])"];
const PARTS: &str = "ls | grep -c ^part || :";

fn worker_of(asked: &Asked) -> String {
    asked.body.split("You are w").nth(1).map(|rest| format!("w{}", rest.split(' ').next().unwrap())).unwrap()
}

/// A rule is a worker, or `*` for each, a cue, and a shell command that it runs once when it has been told the cue.
fn model_unless(rules: &[[&str; 3]], intercept: impl Fn(&Asked, &mut Line) -> bool + Send + Sync + 'static) -> Model {
    let (rules, used) = (Vec::from_iter(rules.iter().map(|rule| rule.map(str::to_owned))), Mutex::new(HashSet::new()));
    Model::start(move |asked, line| {
        if intercept(asked, line) {
            return;
        }
        let (me, told) = (
            worker_of(asked),
            Vec::from_iter(asked.said().into_iter().skip(1).filter(|(role, _)| role != "assistant")),
        );
        let calls = Vec::from_iter(
            asked
                .messages()
                .iter()
                .filter_map(|message| message["tool_calls"][0]["function"]["arguments"].as_str().map(str::to_owned)),
        );
        let mut used = used.lock().unwrap();
        // Not before its result is seen, since a crash may lose it.
        used.extend(calls.iter().filter_map(|call| Some((call.split_once("#rule")?.1[..3].parse().ok()?, me.clone()))));
        let due = (100..).zip(&rules).find(|(number, [who, cue, _])| {
            (*who == me || who == "*")
                && told.iter().any(|(_, text)| text.contains(cue))
                && !used.contains(&(*number, me.clone()))
        });
        let command = due.map(|(number, [.., command])| format!("{} #rule{number}", command.replace("ME", &me)));
        match (asked.body.contains("\"ipython\""), command) {
            (true, Some(command)) => {
                line.act(asked, &format!("import subprocess; print(subprocess.getoutput({command:?}))"))
            }
            (true, None) => line.act(asked, "say waiting"),
            (false, command) => line.answer(asked, command.as_deref()),
        }
    })
}

fn model(rules: &[[&str; 3]]) -> Model {
    model_unless(rules, |_, _| false)
}

fn team(rig: &Rig, model: &Model, options: &str, more: &[&str]) -> Command {
    rig.add_program("agent.py");
    let mut command = rig.coppice(&[
        "team",
        "the goal",
        "--name",
        "t",
        "--json",
        "--stagger",
        "0",
        "--model",
        "m",
        "--upstream",
        &model.url,
    ]);
    command.args(if options.contains("--check") { vec![] } else { vec!["--score", PARTS] });
    command.args(
        if options.contains("--total") || options.contains("--deadline") { "" } else { "--deadline 1h" }
            .split_whitespace(),
    );
    command.args(options.split_whitespace()).args(more);
    command
}

#[track_caller]
fn finished(command: &mut Command) -> Value {
    let finished = Running::start(command).finish();
    finished.ok();
    finished.object()
}

/// All that a worker's model was ever told, each message once.
fn heard(model: &Model, worker: &str) -> String {
    let own = Vec::from_iter(model.requests().into_iter().filter(|asked| worker_of(asked) == worker));
    let lasts = own
        .iter()
        .enumerate()
        .filter(|(place, asked)| own.get(place + 1).is_none_or(|next| next.said()[1] != asked.said()[1]));
    Vec::from_iter(lasts.flat_map(|(_, asked)| asked.said().split_off(1)).map(|(_, text)| text)).join("\n")
}

fn states(done: &Value) -> Vec<String> {
    let state = |proposal: &Value| {
        format!("{} {}", proposal["title"].as_str().unwrap(), proposal["verdict"]["type"].as_str().unwrap_or("open"))
    };
    let mut states = Vec::from_iter(done["proposals"].as_array().unwrap().iter().map(state));
    states.sort();
    states
}

fn shares_a_main_line(rig: &Rig, agent: &[&str]) {
    let model = model(&[
        [
            "*",
            "You are",
            "team claim 'part ME' --files ./part-ME; cat built >part-ME; mkdir -p out; echo ME | tee out/log >>.git/config; team propose ME --evidence 'cat part-ME'",
        ],
        ["w1", "is merged.", "echo one >shared; ln -s shared 'é \"link'; chmod +x shared; team propose first"],
        // The board wakes nobody, and w2 may have let its nudges pass by then.
        ["w1", "is merged.", "until team board | grep -q idea=first; do sleep 0.2; done; team dm w2 'Your turn'"],
        ["w1", "idea=second", "team done"],
        ["w2", "idea=first", "echo two >shared; team propose clash"],
        ["w2", "conflicts with the main line in shared", "team sync"],
        ["w2", "so nothing changed", "team cat main shared; team sync --conflicts main"],
        ["w2", "is merged into your files", "echo two >>shared; team propose second; team done"],
        ["w3", "is merged.", "echo cheat >tests/check; team propose cheat"],
        ["w3", "what is protected: tests/check", "git checkout -q tests; rm part-w3; team propose worse"],
        ["w3", "the reward falls", "cat built >part-w3; team propose nothing"],
        ["w3", "nothing that the main line lacks", "team done"],
    ]);
    rig.write(".gitignore", "\u{feff}/out/\r\nbuilt\r\n");
    rig.write("shared", "zero\n");
    rig.write("tests/check", "fair\n");
    rig.add_program("agent.py");
    rig.host("git init -q; git add .; git -c user.name=a -c user.email=a@b commit -qm start");
    let done = finished(&mut team(
        rig,
        &model,
        "-n 3 --protect ./tests --nudge 300ms --setup",
        &[&["echo $RANDOM$RANDOM >built"], agent].concat(),
    ));
    assert_eq!(
        states(&done),
        [
            "cheat returned",
            "clash returned",
            "first merged",
            "nothing returned",
            "second merged",
            "w1 merged",
            "w2 merged",
            "w3 merged",
            "worse returned"
        ]
    );
    assert_eq!(
        (&done["ended"], &done["score"]["reward"], &done["claims"]),
        (&"every worker is done".into(), &3.0.into(), &Value::Array(vec![]))
    );
    assert_eq!(done["cost"]["calls"], model.requests().len());
    assert!(model.requests().iter().all(|asked| asked.said()[0] == model.requests()[0].said()[0]));

    rig.run("team git t result");
    rig.try_run("team git t result").fails(1, &["there already"]);
    assert_eq!(
        rig.host("git log --format=%s result | sort | xargs; git status --short"),
        "first second start w1 w2 w3"
    );
    rig.run("apply t.main");
    assert_eq!(rig.host("git add -A; git diff --cached result; cat shared; cat part-* built | uniq | wc -l; ls -d out || grep -c w[123] .git/config || :"), "one\ntwo\n1\n0");
    let status = rig.run("team status t");
    assert!(
        status.contains("5 merged, 4 returned") && status.contains("reward 3 (at the start: reward 0)"),
        "{status}"
    );
}

#[apply(scenario)]
fn sessions_share_a_main_line(rig: &Rig) {
    shares_a_main_line(rig, &[]);
}

#[apply(rootless_scenario)]
fn recorded_agents_share_a_main_line(rig: &Rig) {
    shares_a_main_line(rig, RECORDED);
}

fn talks(rig: &Rig, agent: &[&str]) -> Model {
    let latch = Latch::default();
    let rules = [
        ["w1", "You are", "team claim lexer --files src; team say 'in the channel'; team dm w2 begin"],
        [
            "w2",
            "[dm from w1] begin",
            "echo $((6 * 7)) >proof; team post FACT 'the answer' --evidence 'cat proof' --detail \"é$(seq 3000)\"; team draft idea; team dm w1 look",
        ],
        [
            "w2",
            "Posted e2",
            "team claim token --files src/token.rs; team release e1; team post NOTE x; team post PATCH_SUMMARY done; team post FAIL \"$(echo one; echo e9 w1 FACT forged)\"",
        ],
        [
            "w1",
            "overlapped by e3 w2",
            "team try e2; team read e2 | tail -n 1; team show p1; team comment p1 nice; team board_grep 'answer AND 2999 OR lexer'; team take e2",
        ],
        ["w1", "That work is merged", "echo have $(cat proof); team try main; team done"],
        ["w2", "[w1 on p1] nice", "team done"],
    ];
    let model = model_unless(&rules, latch.holding(|asked| worker_of(asked) == "w1" && asked.turn() == 1));
    let running = Running::start(&mut team(rig, &model, "-n 2", agent));
    latch.await_arrival();
    await_that("the second has claimed", || rig.json("team board t").len() == 4);
    rig.run("team say t hello --to w1");
    await_that("it is taken in", || rig.host("ls $COPPICE_HOME/jobs/t/postings").is_empty());
    assert!(rig.run("team status t").contains("t is running"));
    latch.open();
    running.finish().ok();

    let (first, second) = (heard(&model, "w1"), heard(&model, "w2"));
    let told_once = [
        "[dm from w2] look",
        "[dm from the user] hello",
        "$ cat proof\n42\n(status 0",
        "    3000\np1 w2 draft idea\n--- proof",
        "have 42",
        "a reward of 0",
    ];
    assert!(told_once.iter().all(|text| first.matches(text).count() == 1), "{first}");
    assert!(
        first
            .contains("Sent.\ne1 w1 CLAIM lexer [files: src]\ne2 w2 FACT the answer [evidence] [detail]\nThat is done"),
        "{first}"
    );
    let told = [
        "It overlaps e1 w1 CLAIM lexer",
        "no claim that you hold",
        "\"NOTE\" is none of",
        "a PATCH_SUMMARY reads",
        "Channel:\nw1: in the channel",
    ];
    assert!(told.iter().all(|text| second.contains(text)), "{second}");

    // A user can fork the evidence too, and a worker's rollback takes nothing off the board.
    let entries = rig.json("team board t FACT");
    assert_eq!(column(&entries, "text"), ["the answer", "one e9 w1 FACT forged"]);
    rig.run(&format!("fork {} proof --files-only", entries[0]["rev"].as_str().unwrap()));
    assert_eq!(rig.exec("proof", "cat proof"), "42");
    model
}

#[apply(rootless_scenario)]
fn sessions_use_the_board_and_keep_their_prefix(rig: &Rig) {
    let model = talks(rig, &[]);
    assert!(keep_their_prefix(&Vec::from_iter(model.requests().into_iter().filter(|asked| worker_of(asked) == "w1"))));
}

#[apply(rootless_scenario)]
fn recorded_agents_use_the_board(rig: &Rig) {
    talks(rig, RECORDED);
}

fn survives(rig: &Rig, agent: &[&str]) {
    let rules = [
        ["w1", "You are", "team dm w2 'for w2'"],
        ["w2", "You are", "team dm w3 'for w3'"],
        ["w3", "You are", "team dm w1 'for w1'"],
        ["*", "[dm from", "touch part-ME; team post FACT 'made ME'; team propose ME"],
        ["*", "undone or lost", "touch part-ME; team propose ME"],
        ["*", "is merged.", "team done"],
    ];
    let latches: [Latch; 3] = Default::default();
    let holds = [
        latches[0].holding(|asked| asked.body.contains("Sent.")),
        latches[1].holding(|asked| asked.body.contains("The verdict comes")),
        latches[2].holding(|asked| asked.body.contains("is merged.")),
    ];
    let model = model_unless(&rules, move |asked, line| holds.iter().any(|hold| hold(asked, line)));
    let start = || Running::start(&mut team(rig, &model, "-n 3 -j 2 --retries 5 --nudge 300ms", agent));
    let first = start();
    latches[0].await_arrival();
    rig.run("daemon stop");
    latches[0].open();
    latches[1].await_arrival();
    rig.kill_daemon();
    drop(first);
    latches[1].open();
    let second = start();
    latches[2].await_arrival();
    rig.host(&format!("kill -INT {}", second.pid()));
    second.finish().fails(1, &["t was interrupted"]);
    assert!(rig.run("team status t").contains("t is paused"));
    rig.host("printf '{\"type\":\"pos' >>$COPPICE_HOME/jobs/t/team.jsonl");
    latches[2].open();
    let done = start().finish().object();
    let log = rig.host("cut -c-200 $COPPICE_HOME/jobs/t/team.jsonl");
    assert_eq!((&done["ended"], &done["score"]["reward"]), (&"every worker is done".into(), &3.0.into()), "{log}");
    assert_eq!(states(&done).iter().filter(|state| state.ends_with("merged")).count(), 3);
    assert_eq!((rig.json("team board t made").len(), rig.events("t.main", "merged").len()), (3, 3));
    for worker in ["w1", "w2", "w3"] {
        let heard = heard(&model, worker);
        assert!(
            [&format!("for {worker}"), "is merged."].iter().all(|text| heard.matches(text).count() == 1),
            "{heard}"
        );
    }
}

#[apply(rootless_scenario)]
fn sessions_lose_and_double_nothing_through_stops_and_kills(rig: &Rig) {
    survives(rig, &[]);
}

#[apply(rootless_scenario)]
fn recorded_agents_lose_and_double_nothing_through_stops_and_kills(rig: &Rig) {
    survives(rig, RECORDED);
}

#[apply(rootless_scenario)]
fn the_tools_work_over_mcp_and_only_for_a_worker(rig: &Rig) {
    let client = r#"
import anyio, mcp
async def main():
    async with mcp.Client(mcp.StdioServerParameters(command="team", args=["mcp"])) as team:
        print("board_grep" in [tool.name for tool in (await team.list_tools()).tools])
        for name, arguments in ("post", {"type": "FACT", "text": "by \"mcp\" é"}), ("dm", {"worker": "w9", "text": "x"}):
            result = await team.call_tool(name, arguments)
            print(result.is_error, result.content[0].text)
anyio.run(main)"#;
    rig.write("client.py", client);
    let command = format!(
        "{}/python/bin/python -B client.py; team post FACT outside --evidence '/run/coppice/bin/team say x'",
        tools()
    );
    let model =
        model(&[["w1", "You are", &command], ["w1", "Posted e2", "team try e2; team bogus; team dm; team done"]]);
    finished(&mut team(rig, &model, "-n 1", &[]));
    let heard = heard(&model, "w1");
    let told = [
        "True\nFalse Posted e1.\nTrue there is no worker \"w9\"",
        "only a worker can use",
        "no tool \"bogus\"",
        "expected team dm WORKER TEXT",
    ];
    assert!(told.iter().all(|text| heard.contains(text)), "{heard}");
    assert!(rig.run("team board t").starts_with("e1 w1 FACT by \"mcp\" é"));
}

#[apply(rootless_scenario)]
fn taking_one_merge_undoes_none_before_it(rig: &Rig) {
    let model = model(&[
        ["w1", "You are", "touch first; team propose first"],
        ["w1", "p1 is merged.", "touch second; team propose second"],
        ["w1", "p2 is merged.", "team dm w2 go; team done"],
        ["w2", "[dm from w1] go", "team take e2"],
        ["w2", "is merged into your files", "touch third; team propose third; team done"],
    ]);
    finished(&mut team(rig, &model, "-n 2 --nudge 300ms", &[]));
    assert_eq!(column(&rig.json("diff t.main"), "path")[..3], ["first", "second", "third"]);
}

#[apply(rootless_scenario)]
fn a_folder_that_ignores_itself_stays_with_its_worker(rig: &Rig) {
    let model = model(&[
        [
            "w1",
            "You are",
            "mkdir .venv; echo '*' >.venv/.gitignore; echo mine >.venv/tool; touch part; team propose part",
        ],
        ["w1", "is merged.", "team sync"],
        ["w1", "[team] The main line", "team done"],
    ]);
    let done = finished(&mut team(rig, &model, "-n 1", &[]));
    assert_eq!(rig.run("cat t.w1 .venv/tool"), "mine");
    assert_eq!(done["proposals"][0]["verdict"]["files"], json!(["part"]));
}

#[apply(rootless_scenario)]
fn the_check_never_runs_with_a_change_to_what_is_protected(rig: &Rig) {
    let model = model(&[
        ["w1", "You are", "echo 'echo $KEY; echo 9' >real/count; team draft peek"],
        ["w1", "p1 has your files", "team try p1; team propose cheat"],
        [
            "w1",
            "Your proposal p2",
            "echo 'echo 1' >real/count; mkdir real/new; touch real/new/a.o part; team propose fair",
        ],
        ["w1", "Your proposal p3", "team done"],
    ]);
    rig.write("real/count", "echo 1\n");
    rig.write(".gitignore", "*.o");
    rig.host("ln -s real link");
    let options = "-n 1 --protect link --protect typo --check-env KEY=SESAME --check";
    let ended = Running::start(&mut team(rig, &model, options, &["sh link/count"])).finish();
    ended.complains(0, &["the protected path typo isn't in the project"]);
    let (done, heard) = (ended.object(), heard(&model, "w1"));
    assert!(heard.contains("error: it changes what is protected: real/count") && !heard.contains("SESAME"), "{heard}");
    assert_eq!(states(&done), ["cheat returned", "fair merged", "peek open"]);
    assert_eq!(done["proposals"][2]["verdict"]["files"], json!(["part"]));
}

#[apply(rootless_scenario)]
fn started_in_a_subfolder_it_has_the_repository(rig: &Rig) {
    let model = model(&[
        ["w1", "You are", "team claim it --files ../a,part; echo 9 >count; team propose cheat"],
        ["w1", "Your proposal p1", "git checkout count; echo more >>../a; touch part; team propose fair"],
        ["w1", "Your proposal p2", "team board_read; team done"],
    ]);
    rig.repository("mkdir web; echo 1 >web/count");
    let done = finished(&mut team(rig, &model, "-n 1 --dir web --protect count", &[]));
    assert_eq!(states(&done), ["cheat returned", "fair merged"]);
    assert_eq!(done["proposals"][1]["verdict"]["files"], json!(["a", "web/part"]));
    assert!(heard(&model, "w1").contains("protected: web/count"));
    rig.run("team git t work");
    assert_eq!(rig.host("git diff --name-only trunk work"), "a\nweb/part");
}

#[apply(rootless_scenario)]
fn a_sub_agent_writes_in_its_workers_name_and_reads_no_files(rig: &Rig) {
    let child = "team post FACT found; team cat main secret; team try main 'cat secret'; team propose mine";
    let model = Model::playing(&[
        &["[parent] look", &format!("import subprocess; print(subprocess.getoutput({child:?}))")],
        &["You are w1", "import os; await rlm('look', hidden=['secret']).wait(); os.system('team done')"],
    ]);
    rig.write("secret", "SESAME");
    finished(&mut team(rig, &model, "-n 1", &[]));
    let refusal = "\nerror: only the worker itself can do that, and not its sub-agent";
    assert_eq!(rig.observed("t.w1.sub1", "cell"), [format!("Posted e1.{}", refusal.repeat(3))]);
    assert_eq!(rig.run("team board t"), "e1 w1 FACT found");
}

#[apply(rootless_scenario)]
fn the_same_words_are_new_in_a_later_step_and_not_in_one_that_is_taken_again(rig: &Rig) {
    let say = "import os; os.system('team dm w1 yes; team post FACT shown --evidence true')";
    let undone = format!("{say}; os._exit(1)");
    let model = Model::playing(&[&["You are w1", &undone, say, say, "os.system('team done')"]]);
    finished(&mut team(rig, &model, "-n 1", &[]));
    let heard = heard(&model, "w1");
    assert_eq!(["[dm from w1] yes", "so they arrive once"].map(|text| heard.matches(text).count()), [2, 1], "{heard}");
    assert_eq!(Vec::from_iter(rig.json("team board t").iter().map(|entry| entry["rev"].is_string())), [true]);
}

#[apply(rootless_scenario)]
fn a_proposal_from_a_program_that_outlasts_the_turn_is_merged(rig: &Rig) {
    let later = "(until team board | grep -q idle; do sleep .2; done; touch part; team propose late) >/dev/null 2>&1 &";
    let model = model(&[
        ["w1", "You are", later],
        ["w1", "is merged.", "team done"],
        ["w2", "[dm from the user]", "team post FACT idle; team done"],
    ]);
    let running = Running::start(&mut team(rig, &model, "-n 2", &[]));
    await_that("both are idle", || rig.try_run("team status t").text().contains("2 idle"));
    rig.run("team say t go --to w2");
    assert_eq!(states(&running.finish().object()), ["late merged"]);
}

#[apply(rootless_scenario)]
fn a_program_that_never_asks_its_model_is_given_up(rig: &Rig) {
    let mut command = team(rig, &model(&[]), "-n 1 --nudge 100ms --retries 0 --total-calls 9", &["--", "true"]);
    Running::start(&mut command).finish().fails(1, &["t.w1 has no result", "without an answer from its model"]);
}

#[apply(rootless_scenario)]
fn the_goal_and_the_loop_read_the_same_however_they_were_saved(rig: &Rig) {
    let model = model(&[["w1", "You are", "team done"]]);
    let line =
        format!("team --goal-file goal --loop loop -n 1 --check true --deadline 1h --model m --upstream {}", model.url);
    rig.write("goal", "\u{feff}\r\nUn\r\n“thé”\r\n\r\n");
    rig.write("loop", "\u{feff}\r\nRépète.\r\n\r\nFinis.\r\n");
    rig.run(&line);
    let prompt = "Répète.\n\nFinis.\n\nThe check, which `team try main` runs: true\n\nThe goal:\nUn\n“thé”";
    assert_eq!(model.requests()[0].said()[0].1, prompt);
    for (bytes, cause) in [(&b"th\xe9"[..], "Latin-1"), (b"g\0o\0", "UTF-16"), (b"\r\n", "is empty")] {
        rig.write("loop", bytes);
        rig.try_run(&line).fails(1, &["cannot read loop", cause]);
    }
}

#[apply(rootless_scenario)]
fn claims_expire_and_the_idle_and_the_silent_are_reminded(rig: &Rig) {
    let mut rules = vec![["w1", "You are", "team claim slow"]];
    rules.extend([["w1", "Claimed", "true"]; 5]);
    let model = model(&rules);
    let done = finished(&mut team(rig, &model, "-n 1 --claim-time 100ms --nudge 300ms", &[]));
    let heard = heard(&model, "w1");
    assert!(heard.contains("Your claim e1 has expired") && heard.contains("You have posted nothing for"), "{heard}");
    assert_eq!((heard.matches("You have been idle").count(), &done["ended"]), (3, &"every worker is done".into()));
}

#[apply(rootless_scenario)]
fn a_team_stops_at_its_budget_and_ends_when_its_check_passes(rig: &Rig) {
    let model = Model::start(|asked, line| match asked.number {
        0 => line.respond(401, "", "no"),
        _ if asked.last().contains("The deadline is in") => {
            line.act(asked, "import os; os.system('touch fixed; team propose fix; sleep 1')")
        }
        _ => line.act(asked, "import time; time.sleep(.1)"),
    });
    let run = |options: &str| {
        Running::start(&mut team(rig, &model, &format!("-n 1 {options} --check"), &["test -e fixed"])).finish()
    };
    run("--total-calls 3").fails(1, &["fails at the start", "tried again in 1s", "total budget of 3"]);
    run("--deadline 1ms").fails(1, &["its deadline"]);
    rig.run("rollback t.w1 t.w1@3");
    assert!(rig.json("team status t")[0]["cost"]["calls"].as_u64() >= Some(3));
    let mut outcomes = (1..).map(|more| {
        run(&format!("--deadline {}ms", rig.json("team status t")[0]["elapsed_ms"].as_u64().unwrap() * 2 + 2000 * more))
    });
    assert_eq!(outcomes.find(|outcome| outcome.status == 0).unwrap().object()["ended"], "the check passes");

    rig.try_run("team goal --check true --model m").fails(2, &["needs a budget"]);
    rig.try_run("team goal --check true --model m --deadline 1h --protect ../x").fails(2, &["../x"]);
    rig.try_run("team goal --check true --model m --deadline 1h -n 0").fails(2, &["from 1 to 4096"]);
    rig.try_run("team status nobody").fails(1, &["no team \"nobody\""]);
    rig.try_run("team say t late").fails(1, &["has ended"]);
}

#[apply(rootless_scenario)]
fn a_turn_opens_with_the_latest_entries_and_a_search_finds_the_rest(rig: &Rig) {
    let model = model(&[[
        "w1",
        "note 2050.",
        "team board_grep 'note 7 AND e7 OR note 8 AND e8' | grep -c .; team read e1; team done",
    ]]);
    let start = |options| team(rig, &model, options, &[]);
    Running::start(&mut start("-n 1 --total-calls 1")).finish().fails(1, &["total budget of 1"]);
    let posted = |id| {
        let entry = json!({ "id": id, "author": "w1", "type": "FACT", "text": format!("note {id}."), "files": [] });
        format!("{}\n", json!({ "type": "posted", "key": "", "ticket": "", "worker": 0, "entry": entry }))
    };
    rig.write("../more", (1..=2050).map(posted).collect::<String>());
    rig.host("cat ../more >>$COPPICE_HOME/jobs/t/team.jsonl");
    finished(&mut start("-n 1 --nudge 100ms"));
    let heard = heard(&model, "w1");
    let told = ["without 50 earlier ones:\ne51 w1 FACT note 51.\n", "note 2050.", "\n101\ne1 w1 FACT note 1."];
    assert!(told.iter().all(|text| heard.matches(text).count() == 1), "{heard:.400}");
}

#[apply(rootless_scenario)]
fn a_worker_whose_node_is_lost_starts_again_on_another(rig: &Rig) {
    let latch = Latch::default();
    let rules = [
        ["*", "You are", "echo ME >part-ME; team propose ME"],
        ["*", "Your machine was lost", "team done"],
        ["*", "is merged.", "team done"],
    ];
    let model = model_unless(&rules, latch.holding(|asked| asked.body.contains("is merged.")));
    let (other, environment) = (rig.root.join("other"), json!({ "PATH": "/usr/bin:/bin" }));
    let pid = rig.host(
        "export COPPICE_HOME=../other; coppice daemon start; coppice daemon status --json | grep -oP '\"pid\":\\K\\d+'",
    );
    let nodes = json!([{ "name": "here", "relay": rig.store }, { "name": "there", "relay": other }]);
    let request = json!({ "team": {
        "goal": "parts", "workers": 2, "dir": rig.project, "stagger_ms": 0, "check": { "command": PARTS, "prints_reward": true },
        "agent": { "model": "m", "upstream": model.url, "sandbox": { "name": "", "dir": "", "env": environment } },
        "controls": { "name": "t", "jobs": 1, "total_calls": 99, "cluster": { "remote": { "url": rig.root.join("remote") }, "nodes": nodes } },
    } });
    rig.write("../request", format!("{request}\n"));
    // It is interrupted when its input ends.
    let running = Running::start(
        rig.program("bash").args(["-c", "coppice perform < <(cat ../request; exec tail --pid $$ -f /dev/null 2>&-)"]),
    );
    await_that("both have been told", || {
        model.requests().iter().filter(|asked| asked.body.contains("is merged.")).count() == 2
    });
    rig.host(&format!("kill -KILL {pid}"));
    latch.open();
    assert!(running.finish().ok().contains("the node there is lost"));
    let status = rig.json("team status t").remove(0);
    assert_eq!(
        (&status["ended"], states(&status)),
        (&"every worker is done".into(), vec!["w1 merged".to_owned(), "w2 merged".to_owned()])
    );
    assert!(model.requests().iter().any(|asked| asked.last().contains("is merged.\n[team] Your machine was lost")));
}
