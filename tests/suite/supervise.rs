//! `supervise`: workers on one project, and the model that steers them.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use coppice_tests::*;
use serde_json::{Value, json};

fn actions(done: &Value) -> Vec<String> {
    column(done["decisions"].as_array().unwrap(), "action").into_iter().filter(|action| action != "nothing").collect()
}

#[apply(rootless_scenario)]
fn two_workers_collide_unless_they_are_supervised(rig: &Rig) {
    let alone = rig.try_example("supervise --rounds 0 --json");
    alone.fails(1, &["its workers' files conflict"]);
    let alone = alone.object();
    assert_eq!(
        (&alone["conflicts"], &alone["score"]["reward"], &alone["branch"]),
        (&json!(["shop.py"]), &json!(0.0), &Value::Null)
    );
    let done = rig.example("supervise --json").object();
    assert_eq!((actions(&done), &done["score"]["reward"]), (vec!["hand_off".to_owned()], &json!(1.0)));
    assert_eq!(rig.run("cat supervise-2 shop.py").matches("def ").count(), 2);
    assert!(rig.run("log supervise-2.2").contains("supervise-2 on supervise-2.2: starts it again from"));
    let watched = rig.json("watch --from 0 --no-follow").into_iter().filter(|notice| notice["type"] == "decided");
    assert_eq!(watched.count(), done["decisions"].as_array().unwrap().len());
}

#[apply(rootless_scenario)]
fn a_message_reaches_a_worker_at_work_and_a_discard_undoes_its_steps(rig: &Rig) {
    let has_spoken = Arc::new(AtomicBool::new(false));
    let model = Model::start(move |asked, line| {
        let Some(digest) = asked.question() else {
            await_that("the supervisor has spoken", || asked.turn() != 1 || has_spoken.load(SeqCst));
            let last =
                if asked.body.contains("undone what you did") { "touch right" } else { "touch wrong; cat /no/file" };
            return line.answer(asked, ["touch first", "true", last].get(asked.turn()).copied());
        };
        let (worker, earlier) = (&digest["workers"][0], digest["your_earlier_actions"].as_array().unwrap().len());
        let culprit =
            worker["recent"].as_array().unwrap().iter().find(|call| call["called"].to_string().contains("wrong"));
        let action = match (earlier, culprit.filter(|_| digest["all_have_finished"] == true)) {
            (0, _) => json!([{ "action": "say", "worker": 1, "text": "Mind the gap." }]),
            (1, Some(call)) => {
                assert!(
                    worker["changed_files"] == json!(["first", "wrong"]) && worker.to_string().contains("No such file")
                );
                json!([{ "action": "discard", "worker": 1, "step": call["step"], "reason": "Not that." }])
            }
            _ => json!([]),
        };
        line.say(json!({ "actions": action }));
        std::thread::sleep(std::time::Duration::from_millis(200));
        has_spoken.store(true, SeqCst);
    });
    let done = rig
        .try_job(&model, "supervise --worker go --meta-model boss --check _", &["ls first right && ! ls wrong"])
        .object();
    assert_eq!((actions(&done).join(" "), &done["score"]["reward"]), ("say discard".to_owned(), &json!(1.0)));
    let last = model.requests().into_iter().rfind(|asked| asked.question().is_none()).unwrap();
    assert!(last.body.contains("Mind the gap.") && last.body.contains("Not that.") && !last.body.contains("wrong"));
}

#[apply(rootless_scenario)]
fn failures_of_either_model_are_reported_and_mended_by_the_same_command(rig: &Rig) {
    let is_mended = Arc::new(AtomicBool::new(false));
    let flag = is_mended.clone();
    let model = Model::start(move |asked, line| match asked.question() {
        Some(digest) if flag.load(SeqCst) => {
            let say = json!({ "action": "say", "worker": 2, "text": "One more thing." });
            let actions = Vec::from_iter((digest["your_earlier_actions"] == json!([])).then_some(say));
            line.respond(
                200,
                "",
                &json!({ "content": [{ "type": "text", "text": json!({ "actions": actions }).to_string() }] })
                    .to_string(),
            );
        }
        Some(_) => line.respond(
            200,
            "",
            r#"{"content": [{"type": "text", "text": "{\"actions\": [{\"action\": \"fire\"}]}"}]}"#,
        ),
        None if asked.turn() == 1 && asked.number == 3 => line.respond(500, "", "oops"),
        None if asked.body.contains("One more") => line.answer(asked, (asked.turn() == 1).then_some("touch more")),
        None => line
            .answer(asked, (asked.turn() == 0).then(|| format!("touch {}", asked.messages()[0]["content"])).as_deref()),
    });
    let line = "supervise --worker a --worker b -j 1 --interval 1h --meta-model claude-x --check _";
    let first = rig.try_job(&model, line, &["ls a b more"]);
    first.fails(1, &["claude-x gave 3 malformed replies", "unknown variant `fire`"]);
    assert_eq!((&first.object()["score"]["reward"], model.requests().len()), (&json!(0.0), 6 + 9));
    assert_eq!((&*model.requests()[6].path, &first.object()["job"]["retried_runs"]), ("/v1/messages", &json!(1)));

    is_mended.store(true, SeqCst);
    let done = rig.try_job(&model, line, &["ls a b more"]).object();
    assert_eq!(
        (&done["score"]["reward"], &done["job"]["name"], model.requests().len()),
        (&json!(1.0), &json!("supervise-1"), 15 + 4)
    );
}

#[apply(rootless_scenario)]
fn a_stuck_worker_is_seen_and_each_message_is_kept(rig: &Rig) {
    let model = Model::start(|asked, line| {
        let Some(digest) = asked.question() else {
            return line.answer(asked, (!asked.body.contains("Too slow")).then_some("sleep 600"));
        };
        let (worker, said) = (&digest["workers"][0], digest["your_earlier_actions"].as_array().unwrap().len());
        let actions = match said {
            0 if worker["running_now"].to_string().contains("sleep 600") => {
                json!([{ "action": "discard", "worker": 1, "step": worker["first_and_last_step"][1], "reason": "Too slow." }])
            }
            1 | 2 if digest["all_have_finished"] == true => json!([{ "action": "say", "worker": 1, "text": "Again." }]),
            _ => json!([]),
        };
        line.say(json!({ "actions": actions }));
    });
    rig.try_job(&model, "supervise --worker go --meta-model boss --interval 200ms --check true", &[]).ok();
    let last = model.requests().into_iter().rfind(|asked| asked.question().is_none()).unwrap();
    assert_eq!((last.body.matches("Too slow.").count(), last.body.matches("Again.").count()), (1, 2));
}

#[apply(rootless_scenario)]
fn the_status_tells_whether_the_merged_work_passes(rig: &Rig) {
    let model = Model::with_commands(&[]);
    for (scorer, command, status) in [("--check", "false", 1), ("--score", "echo 0", 1), ("--score", "echo 0.5", 0)] {
        let finished = rig.try_job(&model, &format!("supervise --worker go --rounds 0 {scorer} _"), &[command]);
        assert_eq!((finished.status, &finished.object()["branch"].is_string()), (status, &true), "{command}");
    }
}

#[apply(rootless_scenario)]
fn workers_that_use_git_and_leave_byte_code_do_not_collide(rig: &Rig) {
    rig.repository("echo '*.pyc' >.gitignore");
    let model = Model::start(|asked, line| {
        if asked.question().is_some() {
            return line.say(json!({ "actions": [] }));
        }
        let file = if asked.body.contains("first job") { "a" } else { "b" };
        let command = format!("git status; echo {file} | tee -a {file} x.pyc; git commit -qam {file}");
        line.answer(asked, (asked.turn() == 0).then_some(&command));
    });
    let line = "supervise --worker _ --worker _ --meta-model boss --check _";
    let done = rig.try_job(&model, line, &["first job", "second job", "grep a a && grep b b"]).object();
    assert_eq!((&done["conflicts"], &done["score"]["reward"]), (&json!([]), &json!(1.0)));
    let digests = Vec::from_iter(model.requests().iter().filter_map(Asked::question));
    assert!(!digests.is_empty());
    for digest in digests {
        let changed = column(digest["workers"].as_array().unwrap(), "changed_files").concat();
        assert!(!changed.contains('.'), "{changed}");
    }
}

#[apply(rootless_scenario)]
fn started_in_a_subfolder_the_workers_have_the_repository_without_the_checks(rig: &Rig) {
    rig.repository("mkdir web checks; ln -s ../agent.py web; echo 'grep more ../a && test ! -s seen' >checks/run");
    let model =
        Model::with_commands(&["git log && echo more >>../a; { cat ../checks/run; git show HEAD:checks/run; } >seen"]);
    let line = "supervise --dir web --worker go --rounds 0 --check-files checks --check _";
    let done = rig.try_job(&model, line, &["sh $CHECKS/run"]).object();
    assert_eq!(done["score"]["reward"], json!(1.0), "{done}");
    rig.run(&format!("apply {}", done["branch"].as_str().unwrap()));
    assert_eq!(rig.host("git status -s -uno"), " M a");
}
