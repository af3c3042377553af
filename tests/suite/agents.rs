//! Runs: their steps, their forks, and their ends.

use std::sync::{Arc, Barrier};

use coppice_tests::*;

pub const COMMANDS: [&str; 4] = ["echo 1 >>work", "echo 2 >>work", "echo wrong >>work", "echo 4 >>work; cat work"];

pub fn work_of(rig: &Rig, rev: &str) -> String {
    rig.run(&format!("cat {rev} work")).replace('\n', " ")
}

#[apply(scenario)]
fn each_request_is_a_step_of_typed_events(rig: &Rig) {
    let model = Model::with_commands(&["echo hello | tee made"]);
    assert_eq!(rig.record(&model), "thinking");
    let steps = rig.json("log main");
    let kinds = Vec::from_iter(steps.iter().map(|step| column(step["events"].as_array().unwrap(), "type").join(" ")));
    let expected = [
        "created agent_started",
        "model_request",
        "model_response tool_call tool_result model_request files_changed",
        "model_response agent_streams agent_exited files_changed",
    ];
    assert_eq!((kinds, column(&steps, "complete")), (expected.map(String::from).into(), vec!["true".to_owned(); 4]));
    assert_eq!(rig.events("main", "tool_call")[0]["arguments"], r#"{"command":"echo hello | tee made"}"#);
    assert_eq!(rig.json("show main@2")[0]["tool_results"][0][1], "hello");
    assert_eq!(rig.run("show main@2 --request"), model.requests()[1].body);
    assert!(rig.run("show main@2 --response").contains("tee made"));
    let (step, total) = (&steps[3]["tokens"], &rig.json("log main -n 1")[0]["branch_tokens"]);
    assert!(step["input_tokens"] == 100 && step["hit_rate"] == 0.6 && total["output_tokens"] == 14, "{step} {total}");
    let log = rig.run("log main");
    assert!(
        log.contains("100 tokens in (60.0% cached), 7 out") && log.contains("main, up to step 3: 200 tokens"),
        "{log}"
    );
}

#[apply(scenario)]
fn a_fork_is_the_very_process_waiting_on_the_very_request(rig: &Rig) {
    let model = Model::with_commands(&COMMANDS);
    let recorded = model.during(|| rig.record(&model));
    for (name, from, step) in [("a", "main", 3), ("b", "a", 4), ("c", "main", 1), ("d", "main", 5)] {
        let asked = model.during(|| rig.fork_and_wait(&format!("{from}@{step} {name}")).ok());
        assert_eq!(asked.len(), 6 - step);
        if from == "main" {
            assert_eq!((&asked[0].body, &asked[0].headers), (&recorded[step - 1].body, &recorded[step - 1].headers));
        }
        assert_eq!(
            (work_of(rig, name), rig.run(&format!("cat {name} token"))),
            ("1 2 wrong 4".into(), rig.run("cat main token"))
        );
        assert_eq!(rig.json(&format!("log {name}")).len(), 7);
        rig.run("daemon stop");
    }
    rig.fork_and_wait("main@0 anew").ok();
    assert!(work_of(rig, "anew") == "1 2 wrong 4" && rig.run("cat anew token") != rig.run("cat main token"));
    assert_eq!(model.during(|| (rig.run("rollback main main@4"), rig.run("wait main"))).len(), 2);
}

#[apply(scenario)]
fn servers_that_the_agent_started_live_on_in_forks_and_after_its_exit(rig: &Rig) {
    rig.add_program("tally.py");
    let ask = "curl -sf http://127.0.0.1:8000";
    let model =
        Model::with_commands(&[&format!("python3 tally.py >/dev/null 2>&1 & bash -c '{}'", eventually(ask)), ask]);
    rig.record(&model);
    rig.fork_and_wait("main@2 fork").ok();
    let [first, second] = ["main", "fork"].map(|branch| rig.exec(branch, ask));
    assert!(first == second && first.ends_with(":3"), "{first} {second}");
}

#[apply(scenario)]
fn run_and_wait_exit_with_the_agents_status(rig: &Rig) {
    let model = Model::with_commands(&[]);
    let done =
        rig.record_python(&model, "", "work([user('x')]); print('out'); print('err', file=sys.stderr); sys.exit(7)");
    assert_eq!((done.status, done.text(), &*done.stderr), (7, "out".to_owned(), "err\n"));
    for rev in ["main@1 a", "main b"] {
        assert_eq!(rig.fork_and_wait(rev).status, 7);
    }
    rig.write("die.sh", "kill -KILL $$");
    assert_eq!(rig.try_record(&model, "killed -- sh die.sh").status, 137);
}

#[apply(scenario)]
fn no_timeout_of_the_agents_runs_on_while_a_step_is_on_disk(rig: &Rig) {
    let model = Model::with_commands(&[]);
    let code = "start = time.monotonic(); work([user('x')], connection=connect(timeout=30)); keep('waited', str(time.monotonic() - start))";
    rig.record_python(&model, "", code).ok();
    let stepped = wall_clock();
    std::thread::sleep(std::time::Duration::from_secs(2));
    let forked = wall_clock();
    rig.fork_and_wait("main@1 later").ok();
    let waited = |branch: &str| rig.run(&format!("cat {branch} waited")).parse::<f64>().unwrap();
    assert!(waited("later") < waited("main") + (wall_clock() - forked) + (forked - stepped) / 4.0);
}

#[apply(scenario)]
fn a_run_carries_on_from_its_last_step_after_the_daemon_ends(rig: &Rig) {
    let model = Model::start(|asked, line| {
        if !matches!(asked.number, 1 | 3) {
            line.answer(asked, COMMANDS.get(asked.turn()).copied());
        }
    });
    rig.try_record(&model, "main --detach -- python3 agent.py").ok();
    await_that("step 2 is there", || rig.json("log main").len() == 3);
    rig.kill_daemon();
    rig.run("resume main");
    model.await_requests(4);
    rig.run("daemon stop");
    rig.run("wait main");
    let bodies = Vec::from_iter(model.requests().into_iter().map(|asked| asked.body));
    assert!(bodies.len() == 7 && bodies[1] == bodies[2] && bodies[3] == bodies[4]);
    assert_eq!((work_of(rig, "main"), rig.json("log main").len()), ("1 2 wrong 4".to_owned(), 7));
}

#[apply(scenario)]
fn a_paused_fork_asks_nothing_and_can_be_edited_first(rig: &Rig) {
    let model = Model::with_commands(&COMMANDS);
    rig.record(&model);
    let asked = model.during(|| {
        rig.run("fork main@3 edited --paused --say HINT");
        rig.run("daemon stop");
        assert_eq!(rig.exec("edited", "sed -i s/2/two/ work; pgrep -fc agent.py"), "1");
        assert_eq!(column(&rig.json("ls"), "state"), ["paused", "stored"]);
    });
    assert_eq!(asked.len(), 0);
    rig.run("resume edited");
    rig.run("wait edited");
    assert_eq!(work_of(rig, "edited"), "1 two right 4");
    assert_eq!(model.during(|| rig.run("replay edited again")).len(), 0);
    assert_eq!(work_of(rig, "again"), "1 two right 4");
}

#[apply(scenario)]
fn siblings_wait_for_the_first_ones_first_byte(rig: &Rig) {
    let (first_byte, all_came) = (Arc::new(Barrier::new(2)), Barrier::new(4));
    let leader = first_byte.clone();
    let model = Model::start(move |asked, line| {
        // The first fails, and the next takes the lead.
        if asked.number == 1 {
            return line.respond(429, "", "{}");
        }
        if asked.number == 2 {
            leader.wait();
        }
        line.begin_stream();
        line.chunk("first");
        if asked.number > 0 {
            all_came.wait();
        }
        line.chunk("");
    });
    rig.record_python(&model, "", "post([user('x')]).read()").ok();
    rig.run("fork main@1 try -n 5 --say more");
    model.await_requests(3);
    await_that("one fork has ended", || {
        rig.json("ls").iter().filter(|branch| branch["has_agent"] == true).count() == 4
    });
    assert_eq!(model.requests().len(), 3);
    first_byte.wait();
    (1..=5).for_each(|number| drop(rig.run(&format!("wait try-{number}"))));
}

#[apply(rootless_scenario)]
fn siblings_take_turns_at_a_server_whose_cache_serves_one_at_a_time(rig: &Rig) {
    let slot = std::sync::Mutex::new(());
    let model = Model::start(move |_, line| {
        let taken = slot.try_lock();
        let word = if taken.is_ok() { "free" } else { "busy" };
        line.send(&format!("HTTP/1.1 200 OK\r\nserver: llama.cpp\r\ncontent-length: 5\r\n\r\n{word}"));
        std::thread::sleep(std::time::Duration::from_millis(200));
        drop(taken);
        line.send("\n");
    });
    rig.record_python(&model, "", "print(post([user('x')]).read().decode())").ok();
    rig.run("fork main@1 try -n 3");
    assert_eq!([1, 2, 3].map(|number| rig.run(&format!("attach try-{number}"))), ["free"; 3]);
}

#[apply(rootless_scenario)]
fn each_budget_pauses_the_run_and_resuming_gives_as_much_again(rig: &Rig) {
    let model = Model::with_commands(&COMMANDS);
    for (name, limit, word) in [("steps", "--max-steps 2", "steps, 2"), ("tokens", "--max-tokens 200", "214 tokens")] {
        let first = model.during(|| {
            rig.try_record(&model, &format!("{name} {limit} -- python3 agent.py")).fails(125, &[word, "resume"])
        });
        assert_eq!((first.len(), work_of(rig, name)), (2, "1 2".to_owned()));
        rig.run("daemon stop");
        rig.try_run(&format!("wait {name}")).fails(125, &["paused"]);
        let second = model
            .during(|| (rig.run(&format!("resume {name}")), rig.try_run(&format!("wait {name}")).fails(125, &[word])));
        let last = model.during(|| (rig.run(&format!("resume {name}")), rig.run(&format!("wait {name}"))));
        assert_eq!((second.len(), last.len(), work_of(rig, name)), (2, 1, "1 2 wrong 4".to_owned()));
    }
    assert_eq!(model.during(|| rig.fork_and_wait("steps@2 inherits").fails(125, &["steps, 2"])).len(), 2);
    rig.fork_and_wait("steps@2 larger --max-steps 9").ok();

    let model = Model::with_commands(&["until [ -e go ]; do sleep .05; done"]);
    rig.try_record(&model, "time --max-time 1s -- python3 agent.py").fails(125, &["budget of 1s"]);
    rig.exec("time", "touch go");
    rig.run("resume time --max-time 1h");
    rig.run("wait time");
}

#[apply(rootless_scenario)]
fn a_run_that_cannot_store_a_step_pauses_and_loses_nothing(rig: &Rig) {
    let model = Model::with_commands(&["head -c 99M /dev/urandom >big", "echo 2 >work"]);
    rig.run("config quota 90M");
    rig.try_record(&model, "main -- python3 agent.py").fails(125, &["quota", "resume"]);
    rig.run("config quota unlimited");
    rig.run("resume main");
    rig.run("wait main");
    assert_eq!((work_of(rig, "main"), model.requests().len()), ("2".to_owned(), 3));
    assert_eq!(column(&rig.events("main", "model_request"), "call"), ["1", "2", "3"]);
}

#[apply(scenario)]
fn an_agent_that_waits_for_its_model_is_not_idle(rig: &Rig) {
    let model = Model::start(|_, _| {});
    rig.run("config idle-after 1s");
    rig.try_record(&model, "main --detach -- python3 agent.py").ok();
    model.await_requests(1);
    rig.run("new other");
    await_that("the other is on disk", || column(&rig.json("ls"), "state")[1] == "stored");
    assert_eq!(column(&rig.json("ls"), "state")[0], "running");
}

#[apply(scenario)]
fn killing_the_client_of_a_run_ends_its_agent_and_killing_a_waiter_does_not(rig: &Rig) {
    let model = Model::start(|_, _| {});
    rig.add_program("agent.py");
    let run = Running::start(&mut rig.coppice(&["run", "main", "--upstream", &model.url, "--", "python3", "agent.py"]));
    await_that("step 1 is there", || rig.try_run("show main@1").status == 0);
    rig.run("fork main@1 fork");
    drop((run, Running::start(&mut rig.coppice(&["wait", "fork"]))));
    assert_eq!(rig.try_run("wait main").status, 143);
    assert_eq!(rig.events("main", "model_response")[0]["ending"], "abandoned");
    assert_eq!(column(&rig.json("ls"), "has_agent"), ["true", "false"]);
}

#[apply(scenario)]
fn gc_keeps_all_that_a_run_needs(rig: &Rig) {
    let model = Model::with_commands(&COMMANDS);
    rig.record(&model);
    rig.fork_and_wait("main@3 kept --say HINT").ok();
    rig.run("discard main");
    assert!(rig.json("gc --keep 0")[0]["objects"].as_u64() > Some(0));
    rig.run("verify");
    rig.run("daemon stop");
    rig.run("replay kept again");
    rig.fork_and_wait("kept@4 last").ok();
    assert_eq!([work_of(rig, "again"), work_of(rig, "last")], ["1 2 right 4"; 2]);
}

#[apply(scenario)]
fn what_makes_no_sense_for_a_run_is_refused_by_name(rig: &Rig) {
    let model = Model::with_commands(&[]);
    rig.try_record(&model, "a -- no-such-agent").fails(125, &["no-such-agent", "No such file"]);
    rig.try_run("run a --upstream localhost:1 -- true").fails(125, &["http://"]);
    rig.try_run("run a --upstream http://me:secret@127.0.0.1:1 -- true").fails(125, &["login"]);
    rig.try_record(&model, "a --env OPENAI_API_KEY -- true").fails(125, &["OPENAI_API_KEY", "placeholder"]);
    assert_eq!(rig.json("ls").len(), 0);
    rig.record(&model);
    rig.run("new plain");
    rig.try_record(&model, "main -- true").fails(125, &["taken"]);
    for line in [
        "fork main a --say x",
        "fork main@1 a --say x --files-only",
        "fork plain a --model x",
        "say main x",
        "say plain x",
    ] {
        rig.try_run(line).fails(1, &["no agent"]);
    }
    rig.try_arguments(&["fork", "main@1", "a", "--say", " "]).fails(2, &["empty"]);
    rig.try_run("fork main@1 a --call bash={oops").fails(2, &["JSON"]);
    rig.try_run("wait plain").fails(125, &["never had an agent"]);
    rig.fork_and_wait("main@1 bare --files-only").fails(125, &["without its agent"]);
    rig.try_run("show plain --request").fails(1, &["no model request"]);
}

#[apply(rootless_scenario)]
fn a_fork_of_files_alone_has_no_agent_after_a_pause_either(rig: &Rig) {
    rig.record(&Model::with_commands(&[]));
    rig.host("coppice fork main@1 bare --files-only; coppice pause bare; coppice resume bare");
    rig.try_run("wait bare").fails(125, &["without its agent"]);
}

#[apply(rootless_scenario)]
fn resume_stores_the_last_step_of_an_agent_that_exited_on_a_full_store(rig: &Rig) {
    rig.run("config quota 2M");
    let line = "run main --upstream http://127.0.0.1:9 -- sh -c _";
    rig.try_with(line, &["head -c 3M /dev/urandom >f"]).fails(125, &["quota"]);
    rig.run("config quota unlimited");
    assert_eq!(column(&rig.json("resume main"), "has_agent"), ["false"]);
    assert_eq!(rig.exec("main", "wc -c <f"), (3 << 20).to_string());
}
