//! Tasks on images, and Harbor's task folders, as a rollout's input.

use coppice_tests::*;

/// Asks its model once, and does as it is told.
const AGENT: &str = r#"exec 3<>/dev/tcp/127.0.0.1/26774; body="{\"model\":\"m\",\"messages\":[{\"role\":\"user\",\"content\":\"$(cat)\"}]}"
printf 'POST /v1/chat/completions HTTP/1.0\r\ncontent-length: %d\r\n\r\n%s' ${#body} "$body" >&3
[[ $(cat <&3) =~ do:([^\"]*) ]] && eval "${BASH_REMATCH[1]}""#;

fn rollout(rig: &Rig, tasks: &str, options: &[&str]) -> Finished {
    roll_out_once(rig, tasks, &[&["-K1"], options].concat())
}

/// Rolls the tasks out with one root each, whose agent runs its instruction as a command.
pub fn roll_out_once(rig: &Rig, tasks: &str, options: &[&str]) -> Finished {
    let model =
        Model::start(|asked, line| line.say(format!("do:{}", asked.messages()[0]["content"].as_str().unwrap())));
    let words = ["rollout", tasks, "-G1", "--no-token-ids", "-o", "rows", "--retries", "0", "--upstream", &model.url];
    rig.try_arguments(&[&words[..], options, &["--", "bash", "-c", AGENT]].concat())
}

fn task(rig: &Rig, name: &str, instruction: &str, settings: &str, test: &str) {
    let settings = format!(
        "version = \"1.0\"\r\n[environment]\r\ndocker_image = \"{}/oci\"\r\ncpus = 1\r\n{settings}",
        rig.root.display()
    );
    rig.write(&format!("suite/{name}/task.toml"), format!("\u{feff}{settings}"));
    rig.write(&format!("suite/{name}/instruction.md"), instruction);
    rig.write(&format!("suite/{name}/tests/test.sh"), format!("#!/bin/bash\ncd /app\n{test}"));
}

pub fn rewards(rig: &Rig) -> String {
    Vec::from_iter(rig.rows("rows").iter().map(|row| format!("{}={}", row["task"].as_str().unwrap(), row["reward"])))
        .join(" ")
}

#[apply(rootless_scenario)]
fn a_task_with_only_a_dockerfile_is_built(rig: &Rig) {
    rig.make_images(r#"layout("oci", base())"#);
    task(
        rig,
        "built",
        "cat seed made >said",
        "",
        "[[ $(<said) = seed.made ]]; echo $(($? == 0)) >/logs/verifier/reward.txt",
    );
    rig.write("suite/built/task.toml", "");
    rig.write("suite/built/environment/seed", "seed.");
    rig.write(
        "suite/built/environment/Dockerfile",
        "FROM ../../../../oci\nWORKDIR /app\nCOPY seed .\nRUN echo made >made",
    );
    roll_out_once(rig, "suite", &["-K0"]).ok();
    assert_eq!(rewards(rig), "built=1.0");
}

#[apply(rootless_scenario)]
fn each_is_judged_by_its_own_tests_in_the_agents_container(rig: &Rig) {
    rig.make_images(r#"layout("oci", base(), WorkingDir="/app")"#);
    let text = "echo $(($? == 0)) >/logs/verifier/reward.txt";
    task(
        rig,
        "a-server",
        "\u{feff}\r\n<!-- A CANARY -->\r\n\r\n# canary 2\r\n\r\nsleep 600 & echo $! >/logs/agent/pid",
        "memory = \"2G\"",
        &format!("kill -0 $(cat /logs/agent/pid) && [[ -e /installed && $http_proxy ]]; {text}"),
    );
    let cheat =
        "mkdir -p /logs/verifier /tests; echo 1 >/logs/verifier/reward.json; cat /tests/test.sh /tmp/*/test.sh >seen";
    task(rig, "b-cheat", cheat, "allow_internet = false", &format!("[[ -s seen || $http_proxy ]]; {text}"));
    let settings = "env = { A = \"${GIVEN}\", B = \"${ABSENT:-usual}\" }\n[verifier.env]\nC = \"it's\"\nD = \"${KEY}\"";
    let graded = r#"[[ $(cat seed said)$C$D = "seedgiven usualit'sk'ey" ]] && echo '{"lines": 9, "reward": 0.25}' >/logs/verifier/reward.json"#;
    task(rig, "c/graded", "echo $A $B$KEY >said", settings, graded);
    rig.write("suite/c/graded/environment/seed", "seed");
    rollout(rig, "suite", &["--install", "touch /installed", "--env", "GIVEN=given", "--check-env", "KEY=k'ey"]).ok();
    assert_eq!(rewards(rig), "a-server=1.0 a-server=1.0 b-cheat=0.0 b-cheat=0.0 graded=0.25 graded=0.25");

    rollout(rig, "suite/c/graded", &["--check-env", "KEY="]).fails(2, &["--env GIVEN"]);
    rollout(rig, "suite/c/graded/task.toml", &["--env", "GIVEN="]).fails(2, &["--check-env KEY"]);
    task(rig, "twice", "true", "", "printf '0\\n1\\n' >/logs/verifier/reward.txt");
    rollout(rig, "suite/twice", &[]).fails(1, &["no number"]);
    for (name, policy, memory) in [("offline", "hosts = []", 2_u64 << 30), ("small", "memory = '1G'", 1 << 30)] {
        rig.write("policy.toml", policy);
        rollout(rig, "suite/a-server", &["--policy", "policy.toml", "--keep", "--name", name]).ok();
        assert_eq!(rig.json(&format!("policy {name}.a-server.r1"))[0]["memory"], memory);
    }
    task(rig, "silent", "true", "", "echo broken");
    rollout(rig, "suite/silent", &[]).fails(1, &["could not judge", "wrote no reward"]);
    for (settings, cause) in [
        ("gpus = 1", "an accelerator"),
        ("[verifier]\nenvironment_mode = \"apart\"", "no environment_mode"),
        ("gpus =", "line 5"),
        ("allowed_hosts = [\"pypi.org\"]", "allowlist"),
        ("[agent]\ntimeout_sec = 0", "more than 0"),
    ] {
        task(rig, "odd", "true", settings, "");
        rollout(rig, "suite/odd", &[]).fails(2, &["the task odd", cause]);
    }
    for (file, bytes, cause) in [
        ("tests/test.sh", "\u{feff}#!/bin/bash".as_bytes(), "byte-order mark"),
        ("instruction.md", &b"\xff\xfeg\0o\0"[..], "instruction.md: it isn't UTF-8"),
        ("task.toml", "version = “1.0”".as_bytes(), "curly quotes"),
    ] {
        task(rig, "odd", "true", "", "");
        rig.write(&format!("suite/odd/{file}"), bytes);
        rollout(rig, "suite/odd", &[]).fails(2, &[file, cause]);
    }
}

#[apply(rootless_scenario)]
fn tasks_that_cannot_run_are_named_and_stop_no_other(rig: &Rig) {
    rig.make_images(r#"layout("oci", base(), WorkingDir="/app")"#);
    let judge = "[[ -e done ]]; echo $(($? == 0)) >/logs/verifier/reward.txt";
    for (name, settings, test) in [
        ("a-broken", "", judge),
        ("b-gpu", "gpus = 1", judge),
        ("c-key", "env = { A = '${KEY}' }", judge),
        ("d-silent", "", "true"),
        ("e-easy", "", "echo 1 >/logs/verifier/reward.txt"),
        ("f-wrong", "", "echo 0 >/logs/verifier/reward.txt"),
        ("good", "", judge),
        ("more/good", "", judge),
    ] {
        task(rig, name, "touch done", settings, test);
        rig.write(&format!("suite/{name}/solution/solve.sh"), "#!/bin/bash\ntouch done");
    }
    rig.write("suite/a-broken/task.toml", "");
    rig.write("suite/a-broken/environment/Dockerfile", "FROM scratch\nCOPY absent /");
    let done = roll_out_once(rig, "suite", &["-K9", "--json"]);
    assert_eq!(
        done.object()["tasks_left_out"],
        serde_json::json!(["b-gpu", "more/good", "a-broken", "c-key", "d-silent"]),
        "{done}"
    );
    done.complains(
        1,
        &["b-gpu can't run: it needs an accelerator", "line 2: COPY", "--env KEY", "the same name as good"],
    );
    assert_eq!(rewards(rig).matches("good=1.0").count(), 10);

    let vetted = rig.try_run("vet suite --retries 0");
    let verdicts = [
        "line 2: COPY",
        "an accelerator",
        "the variable KEY",
        "wrote no reward",
        "1          1       it passes untouched",
        "0          0       its solution doesn't pass",
        "0          1       sound",
        "the same name",
        "Sound: 1 of 8 tasks",
    ];
    assert_eq!((vetted.status, vetted.text().lines().count()), (1, 10), "{vetted}");
    vetted.text().lines().skip(1).zip(verdicts).for_each(|(line, words)| assert!(line.contains(words), "{vetted}"));
    assert!(rig.run("ls").lines().all(|line| !line.starts_with("vet")));
}

#[apply(rootless_scenario)]
fn a_separate_verifier_gets_only_the_artifacts(rig: &Rig) {
    rig.make_images(r#"layout("oci", base(), layer(file("app/out/stale")), WorkingDir="/app")"#);
    let work = "rm out/stale; touch out/{new,skipped.tmp} other; ln -s /tests/test.sh out/peek; ln -s new out/near; chmod 4777 out/new; \
        echo 1 >/logs/verifier/reward.txt; echo 'exit 0' >/bin/tar; sleep 600 & echo $! >pid";
    let settings = "[verifier]\nenvironment_mode = 'separate'\n[[verifier.collect]]\ncommand = 'kill $(<pid) && echo live >/logs/artifacts/hook'";
    let test = "[[ $(echo * out/*; stat -c %a out/new; cat /logs/artifacts/hook) = 'out out/near out/new'?755?live ]] && echo .5 >/logs/verifier/reward.txt";
    task(rig, "apart", work, settings, test);
    let file = "suite/apart/task.toml";
    rig.write(
        file,
        rig.host(&format!("sed '1a artifacts = [{{ source = \"out\", exclude = [\"*.tmp\"] }}, \"/absent\"]' {file}")),
    );
    rollout(rig, "suite", &[]).ok();
    assert_eq!(rewards(rig), "apart=0.5 apart=0.5");
}

#[apply(rootless_scenario)]
fn each_phase_has_its_own_hosts(rig: &Rig) {
    rig.make_images(r#"layout("oci", base(), WorkingDir="/app")"#);
    let look = |file: &str| {
        format!("for name in setup agent tests; do getent hosts $name.test >/dev/null && echo $name; done >{file}")
    };
    let phase = |name: &str| format!("network_mode = 'allowlist'\nallowed_hosts = ['{name}.test']");
    let settings = format!("{}\n[agent]\n{}\n[verifier]\n{}", phase("setup"), phase("agent"), phase("tests"));
    let test =
        format!("{}; [[ $(cat a b c) = setup?agent?tests ]]; echo $(($? == 0)) >/logs/verifier/reward.txt", look("c"));
    task(rig, "phases", &look("b"), &settings, &test);
    rollout(rig, "suite", &["--install", &format!("{}; true", look("a"))]).ok();
    assert_eq!(rewards(rig), "phases=1.0 phases=1.0");
}

#[apply(rootless_scenario)]
fn a_task_in_a_file_names_an_image_with_or_without_a_folder(rig: &Rig) {
    rig.make_images(r#"layout("oci", base(), layer(file("app/given")), WorkingDir="/app")"#);
    rig.write("own/given", "");
    rig.write("own/hidden/check", "[[ -e moved && ! -e seen ]]");
    let top = "image = '../oci'\nprompt = 'mv given moved; cat hidden/check && touch seen'\ncheck = 'bash $CHECKS/check'\ncheck_files = 'own/hidden'";
    rig.write("tasks.toml", format!("{top}\n[[task]]\nname = 'bare'\n[[task]]\nname = 'own'\ndir = 'own'"));
    rollout(rig, "tasks.toml", &[]).ok();
    assert_eq!(rewards(rig), "bare=1.0 bare=1.0 own=1.0 own=1.0");
}
