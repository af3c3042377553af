use std::collections::HashMap;

use coppice_tests::*;
use serde_json::{Value, json};

fn list<T: serde::de::DeserializeOwned>(row: &Value, field: &str) -> Vec<T> {
    serde_json::from_value(row[field].clone()).unwrap()
}

/// In the example each byte is a token, and the fourth turn decides the reward.
#[apply(rootless_scenario)]
fn advantages_point_at_the_decisive_turn(rig: &Rig) {
    let done = rig.example("rollout -G 4 -K 3 -j 1 --fork-at entropy -o rows --json").object();
    // A root has seven turns, and a sibling the last four.
    assert_eq!([&done["turns"], &done["turns_saved"], &done["job"]["cost"]["calls"]], [76, 36, 76]);
    let (rows, mut gradient) = (rig.rows("rows"), HashMap::<u64, f64>::new());
    for row in &rows {
        let text = String::from_utf8(list(row, "completion_ids")).unwrap();
        let (mask, advantages, logprobs): (Vec<u8>, Vec<f64>, Vec<f64>) =
            (list(row, "env_mask"), list(row, "advantages"), list(row, "logprobs"));
        let mut expected = vec![(0, 0.0); text.len()];
        for turn in list::<Value>(row, "turns") {
            let (span, advantage) = (list::<usize>(&turn, "span"), turn["advantage"].as_f64().unwrap());
            let (said, number) = (&text[span[0]..span[1]], turn["turn"].as_u64().unwrap());
            assert!(
                said.starts_with("assistant: ")
                    && said.lines().count() == 1
                    && (number != 4 || logprobs[span[0]] == 0.5f64.ln())
            );
            expected[span[0]..span[1]].fill((1, advantage));
            *gradient.entry(number).or_default() += if said.contains("left") { advantage } else { -advantage };
        }
        assert_eq!((Vec::from_iter(mask.into_iter().zip(advantages)), logprobs.len()), (expected, text.len()));
        assert_eq!(
            (&row["fork_turn"], &row["turns"][0]["turn"]),
            (&json!(4), &json!(if row["sibling"].is_null() { 1 } else { 4 }))
        );

        let root = rows.iter().find(|other| other["root"] == row["root"]).unwrap();
        let shared = [
            list::<u8>(root, "prompt_ids"),
            list(root, "completion_ids")[..list::<usize>(&root["turns"][3], "span")[0]].to_vec(),
        ]
        .concat();
        assert!(row == root || list::<u8>(row, "prompt_ids") == shared);
    }
    assert!(gradient.iter().all(|(turn, other)| *turn == 4 || other.abs() < gradient[&4]), "{gradient:?}");
}

#[apply(rootless_scenario)]
fn a_meta_agent_or_a_seed_chooses_the_turn(rig: &Rig) {
    let model = Model::start(|asked, line| match (asked.question(), asked.messages().len()) {
        (Some(_), 2) => line.say("The second, I think."),
        (Some(_), 4) => line.say(json!({ "turn": 9 })),
        (Some(question), _) => line.say(json!({ "turn": if question["task"] == "go" { 2 } else { 0 } })),
        _ => line.answer(asked, Some("true")),
    });
    let line = "rollout --check true -G 1 -K 1 --max-steps 4 --no-token-ids -o ../rows --model m --prompt";
    rig.try_job(&model, &format!("{line} go --fork-at meta"), &[]).ok();
    // The sibling has only what was left of the budget.
    assert_eq!(
        Vec::from_iter(rig.rows("../rows").iter().map(|row| column(&list(row, "turns"), "turn").concat())),
        ["1234", "234"]
    );
    let asked = model.during(|| {
        rig.try_job(&model, &format!("{line} stay --fork-at meta"), &[]).fails(1, &["3 malformed replies", "turn 0"])
    });
    assert_eq!(asked.iter().filter(|asked| asked.question().is_some()).count(), 3);

    let turns = [1, 2, 1].map(|seed| {
        rig.try_job(&model, &format!("{} go --seed {seed}", line.replace("-G 1", "-G 2")), &[]).ok();
        column(&rig.rows("../rows"), "fork_turn")
    });
    assert!(turns[0] == turns[2] && turns[0] != turns[1], "{turns:?}");
    rig.try_job(&model, "rollout --check true --prompt go --max-steps 1", &[])
        .fails(2, &["no token ids", "--no-token-ids"]);
}

#[apply(rootless_scenario)]
fn a_finished_tree_lets_go_of_its_processes_unless_it_is_kept(rig: &Rig) {
    let model = Model::with_commands(&["echo 1 >work", "echo 2 >work"]);
    for (option, is_whole) in [("--name plain", false), ("--keep", true)] {
        let line = format!("rollout --check true -G 1 -K 1 --no-token-ids -o ../rows --prompt go {option}");
        rig.try_job(&model, &line, &[]).ok();
        let root = rig.rows("../rows").into_iter().find(|row| row["sibling"].is_null()).unwrap();
        let steps = rig.json(&format!("log {}", root["rev"].as_str().unwrap()));
        let asked = &steps[steps.len() - 2];
        assert_eq!(asked["complete"], is_whole, "{asked}");
        assert_eq!(rig.run(&format!("cat {} work", asked["id"].as_str().unwrap())), "2");
    }
}

#[apply(rootless_scenario)]
fn tokens_are_the_servers_own_or_left_out(rig: &Rig) {
    // As llama-server. The second prompt doesn't extend the first, and the third answer lacks a token.
    let model = Model::start(|asked, line| {
        let prompts =
            [json!([1, 2]), json!([1, 9, 3, 4]), json!([1, 9, 3, 4, 5, 6]), json!([1, 9, 3, 4, 5, 6, 7, 5, 8])];
        let reply = match &*asked.path {
            "/apply-template" => json!({ "prompt": asked.turn() }),
            "/tokenize" => json!({ "tokens": prompts[asked.json()["content"].as_u64().unwrap() as usize] }),
            _ => {
                let call = json!([{ "id": "c", "type": "function", "function": { "name": "bash", "arguments": "{\"command\": \"true\"}" } }]);
                let usage = json!({ "prompt_tokens": prompts[asked.turn()].as_array().unwrap().len(), "completion_tokens": 1 + u8::from(asked.turn() == 2) });
                let logprobs = json!({ "content": [{ "id": 5, "logprob": -0.5 }] });
                json!({ "choices": [{ "message": { "role": "assistant", "tool_calls": call }, "logprobs": logprobs }], "usage": usage })
            }
        };
        line.respond(200, "server: llama.cpp\r\n", &reply.to_string());
    });
    let line = "rollout --check true --prompt go -G 1 -K 0 --max-steps 4 --set temperature=0.5 --set top_logprobs=null -o ../rows";
    assert_eq!(rig.try_job(&model, line, &[]).object()["turns_left_out"], 1);
    let rows = Vec::from_iter(
        rig.rows("../rows").iter().map(|row| json!([row["prompt_ids"], row["completion_ids"], row["env_mask"]])),
    );
    assert_eq!(rows, [json!([[1, 2], [5], [1]]), json!([[1, 9, 3, 4], [5, 6, 7, 5, 8, 5], [1, 0, 0, 0, 0, 1]])]);
    let sent = r#"{"model":"m","messages":[{"role": "user", "content": "go"}],"logprobs":true,"return_token_ids":true,"temperature":0.5}"#;
    assert_eq!(model.requests()[0].body, sent);
}

#[apply(rootless_scenario)]
fn sglang_is_asked_for_the_ids_of_a_stream_in_its_own_words(rig: &Rig) {
    let model = Model::start(|asked, line| {
        assert!(["input", "output"].iter().all(|end| asked.json()[format!("return_{end}_ids_in_sglext")] == true));
        let choice = json!({ "index": 0, "delta": { "content": "a" }, "finish_reason": "stop", "logprobs": { "content": [{ "logprob": -0.5 }] } });
        let ids = json!({ "choices": [], "sglext": { "input_ids": [1, 2], "output_ids": [[3]] } });
        line.respond(200, "", &format!("data: {}\n\ndata: {ids}\n\ndata: [DONE]\n\n", json!({ "choices": [choice] })));
    });
    rig.add_program("agent.py");
    rig.write(
        "main.py",
        "from agent import *\nfor _ in 1, 2: assert post([user('go')], stream=True).read().endswith(b'[DONE]\\n\\n')",
    );
    let options = "--check true --prompt go -G 1 -K 0 --max-steps 2 --model sglang-x -o ../rows";
    rig.run(&format!("rollout {options} --upstream {} -- python3 -B main.py", model.url));
    let row = &rig.rows("../rows")[0];
    assert_eq!(json!([row["prompt_ids"], row["completion_ids"]]), json!([[1, 2], [3]]));
    assert_eq!((model.take_rejections().len(), model.requests().len()), (1, 3));
}

#[apply(scenario)]
fn a_sibling_keeps_its_files_at_each_step_and_starts_again_if_the_daemon_is_killed(rig: &Rig) {
    // The root makes three calls. The first sibling is held at its last.
    let job = "python3 -c \"import os, time; f = os.open('log', 66); os.write(f, b'open'); time.sleep(600)\" >/dev/null 2>&1 &";
    let model = Model::start(move |asked, line| match (asked.question(), asked.turn()) {
        (Some(_), _) => line.say(json!({ "turn": 1 })),
        (_, 2) if asked.number == 6 => {}
        (_, turn) => line.answer(asked, [job, "until test -s log; do sleep 0.01; done"].get(turn).copied()),
    });
    let line = "rollout --prompt go --check _ -G 1 -K 1 --fork-at meta --meta-model m --no-token-ids -o ../rows";
    let running = Running::start(&mut rig.job(&model, line, &["grep open log"]));
    model.await_requests(7);
    await_that("its step is taken", || rig.json("log rollout-1.1.r1.s1").len() == 5);
    assert_eq!(rig.run("cat rollout-1.1.r1.s1 log"), "open");
    rig.try_run("fork rollout-1.1.r1.s1@4 copy").fails(1, &["keep only its files"]);
    rig.kill_daemon();
    // It is given the two answers that it had, so only the call that was held is made again.
    let job = &running.finish().object()["job"];
    assert_eq!([&job["cost"]["calls"], &job["cost"]["recalled_calls"], &job["retried_runs"]], [7, 2, 1]);
    assert_eq!(model.requests().len(), 8);
    assert_eq!(column(&rig.rows("../rows"), "reward"), ["1.0", "1.0"]);
}

/// An answer with tokens as vLLM gives them. Its prompt is a 1 for each message, and it is one token.
fn with_ids(asked: &Asked, message: Value, more: Value) -> String {
    let choice = json!({ "message": message, "finish_reason": "stop", "token_ids": [1], "logprobs": { "content": [{ "logprob": -0.5 }] } });
    let mut body = json!({ "choices": [choice], "prompt_token_ids": vec![1; asked.messages().len()] });
    body.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap_or_default());
    body.to_string()
}

fn calling(name: &str, arguments: Value) -> Value {
    let function = json!({ "name": name, "arguments": arguments.to_string() });
    json!({ "role": "assistant", "tool_calls": [{ "id": "c", "type": "function", "function": function }] })
}

fn of_turns(rows: &[Value], field: &str) -> Vec<String> {
    column(&Vec::from_iter(rows.iter().flat_map(|row| list(row, "turns"))), field)
}

#[apply(rootless_scenario)]
fn a_helpers_title_is_no_turn_and_leaves_the_policy_its_model(rig: &Rig) {
    let model = Model::start(|asked, line| {
        let is_working = asked.json()["tools"].is_array() && asked.turn() == 0;
        let said = if is_working {
            calling("bash", json!({ "command": "echo $LEVEL >work" }))
        } else {
            json!({ "role": "assistant", "content": "a" })
        };
        line.respond(200, "", &with_ids(asked, said, json!({})));
    });
    rig.add_program("agent.py");
    let tools = "[{'type': 'function', 'function': {'name': 'bash', 'parameters': {'type': 'object'}}}]";
    let title = "post([user('A title?')], model='helper').read()";
    rig.write("main.py", format!("from agent import *\n{title}\nwork([user('go')], tools={tools})\n{title}"));
    let defaults = "dir = 'project'\nprompt = 'go'\nscore = 'cat work'\nenv.LEVEL = '1'\nmetadata.made = 2026-01-02";
    rig.write("../tasks.toml", format!("{defaults}\n[[task]]\nname = 'é'\nenv.LEVEL = '7'\nmetadata.id = [1]"));
    let line = format!("rollout ../tasks.toml -G 1 -K 1 --model policy -o ../rows --json --upstream {}", model.url);
    let done = rig.try_run(&format!("{line} -- python3 -B main.py")).object();
    let rows = rig.rows("../rows");
    assert_eq!((&done["side_calls"], &done["turns"]), (&json!(3), &json!(5 - rows[0]["fork_turn"].as_u64().unwrap())));
    assert!(of_turns(&rows, "model").iter().all(|model| model == "policy"));
    let about = json!([rows[1]["reward"], rows[1]["env"], rows[1]["metadata"], rows[1]["tree"]]);
    assert_eq!(about, json!([7.0, { "LEVEL": "7" }, { "made": "2026-01-02", "id": [1] }, "rollout-1.é"]));
    assert!(model.requests().iter().all(|asked| asked.headers["x-coppice-tree"] == "rollout-1.%C3%A9"));
}

#[apply(rootless_scenario)]
fn calls_that_could_be_titles_make_no_rows_until_they_are_declared_turns(rig: &Rig) {
    let model = Model::start(|asked, line| {
        line.respond(200, "", &with_ids(asked, json!({ "role": "assistant", "content": "a" }), json!({})))
    });
    rig.add_program("agent.py");
    rig.write("main.py", "from agent import *\npost([user('A title?')]).read()\npost([user('go')]).read()");
    rig.write("../tasks.toml", "[[task]]\nname = 't'\ndir = 'project'\nprompt = 'go'\ncheck = 'true'");
    let line = format!("rollout ../tasks.toml -G 1 -K 0 -o ../rows --upstream {}", model.url);
    rig.try_run(&format!("{line} -- python3 -B main.py")).fails(2, &["side call", "--no-side-calls"]);
    assert_eq!(rig.project.join("../rows").metadata().map_or(0, |rows| rows.len()), 0);
    let done = rig.try_run(&format!("{line} --json --no-side-calls -- python3 -B main.py")).object();
    assert_eq!((&done["side_calls"], &done["turns"]), (&json!(0), &json!(2)));
}

#[apply(rootless_scenario)]
fn a_job_that_goes_on_mixes_no_weights_unless_it_is_asked_to(rig: &Rig) {
    let model = Model::start(|asked, line| {
        line.respond(200, "", &with_ids(asked, json!({ "role": "assistant", "content": "a" }), json!({})))
    });
    let cases = [
        ("", "", 3, "null null null"),
        (" --weights a", " --weights a", 2, "a a a"),
        (" --weights a", " --weights b", 3, "b b b"),
        (" --weights a", " --weights b --mix-weights", 2, "a b b"),
    ];
    for (number, (first, second, calls, labels)) in cases.into_iter().enumerate() {
        let line = format!("rollout --prompt go --check true -G 3 -K 0 -j 1 -o ../rows --name j{number}");
        rig.try_job(&model, &format!("{line} --total-calls 1{first}"), &[]).fails(1, &["unfinished"]);
        let asked = model.during(|| rig.try_job(&model, &format!("{line}{second}"), &[]).ok());
        assert_eq!((asked.len(), &*of_turns(&rig.rows("../rows"), "weights").join(" ")), (calls, labels), "{second}");
    }
}

#[apply(rootless_scenario)]
fn a_tree_is_sampled_anew_if_its_server_says_that_it_has_changed(rig: &Rig) {
    let model = Model::start(|asked, line| {
        let version = if asked.number < 4 { asked.number.min(1) } else { asked.number };
        let said = json!({ "model": "served", "metadata": { "weight_version": version.to_string() } });
        line.respond(200, "", &with_ids(asked, json!({ "role": "assistant", "content": "a" }), said))
    });
    let line = "rollout --prompt go --check true -G 2 -K 0 -o ../rows --retries 1";
    rig.try_job(&model, line, &[]).ok();
    let rows = rig.rows("../rows");
    assert_eq!([of_turns(&rows, "model"), of_turns(&rows, "weights")], [["served"; 2], ["1"; 2]]);
    rig.try_job(&model, line, &[]).fails(1, &["served at 6, served at 7", "--mix-weights"]);
}

#[apply(rootless_scenario)]
fn the_built_in_agent_is_a_policy_whose_siblings_have_its_kernel(rig: &Rig) {
    let model = Model::start(|asked, line| {
        let cells = [
            "import random; drawn = random.random()".to_owned(),
            format!("open('n', 'w').write(f'{{drawn + {}}}'); None", asked.number),
        ];
        let said = match (asked.question(), cells.get(asked.turn())) {
            (Some(_), _) => json!({ "role": "assistant", "content": "{\"turn\": 2}" }),
            (_, Some(code)) => calling("ipython", json!({ "code": code })),
            _ => json!({ "role": "assistant", "content": "done" }),
        };
        line.respond(200, "", &with_ids(asked, said, json!({})));
    });
    let options = "-G 1 -K 2 --fork-at meta --weights w --set stream=false -o ../rows --model m --score _";
    rig.try_with(&format!("rollout --prompt go {options} --upstream {}", model.url), &["cat n"]).ok();
    let rows = rig.rows("../rows");
    assert_eq!(
        (of_turns(&rows, "turn").concat(), of_turns(&rows, "weights").concat()),
        ("1232323".into(), "w".repeat(7))
    );
    assert_eq!(column(&rows, "env_mask"), ["[1,0,1,0,1]", "[1,0,1]", "[1,0,1]"]);
    let rewards = Vec::from_iter(rows.iter().map(|row| row["reward"].as_f64().unwrap()));
    assert!(
        rewards[1..].iter().all(|it| *it > rewards[0] && (it.fract() - rewards[0].fract()).abs() < 1e-9),
        "{rewards:?}"
    );
    assert!(rig.json("ls").is_empty() && rig.json("sessions").is_empty());
    rig.try_run("rollout --prompt go --check true").fails(2, &["no agent", "--model"]);
}
