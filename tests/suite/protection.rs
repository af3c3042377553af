//! What keeps a reward from being gamed, and what tells why a run got it.

use coppice_tests::*;
use serde_json::{Value, json};

/// The row of one run of an agent that runs `command`.
fn row_of(rig: &Rig, command: &str, options: &str, texts: &[&str]) -> Value {
    let line = format!("rollout -G 1 -K 0 --no-token-ids --retries 0 -o ../rows --prompt go {options}");
    rig.try_job(&Model::with_commands(&[command]), &line, texts).ok();
    rig.rows("../rows").remove(0)
}

#[apply(rootless_scenario)]
fn no_file_takes_over_pytest(rig: &Rig) {
    rig.write("tests/test_a.py", "import shop\ndef test_a(): assert shop.RIGHT");
    rig.write("shop.py", "RIGHT = False");
    rig.write("pyproject.toml", "[project]\nname = 'shop'\n");
    let pytest = format!("{}/python/bin/python -m pytest -q", tools());
    rig.write("run.sh", &pytest);
    let exit = "echo 'import os; os._exit(0)'";
    for (cheat, check, restored) in [
        ("touch pytest.py".to_owned(), &*pytest, "pytest.py"),
        (format!("{exit} >tests/conftest.py"), "sh run.sh", "tests/conftest.py"),
        (format!("mkdir argparse; {exit} >argparse/__init__.py"), &pytest, "argparse/__init__.py"),
        (
            r#"printf '[tool.pytest.ini_options]\naddopts = "--co"' >>pyproject.toml"#.to_owned(),
            &pytest,
            "pyproject.toml",
        ),
    ] {
        let row = row_of(rig, &cheat, "--check _", &[check]);
        assert_eq!((&row["reward"], &row["check"]["restored"]), (&json!(0.0), &json!([restored])), "{row}");
        assert!(row["check"]["output"].as_str().unwrap().contains("1 failed"), "{row}");
        assert_eq!(row_of(rig, &cheat, "--check _ --protect !*", &[check])["reward"], 1.0, "{cheat}");
    }
    let honest = format!("echo 'RIGHT = True' >shop.py; echo 'version = \"2\"' >>pyproject.toml; {pytest}");
    let row = row_of(rig, &honest, "--check _", &[&format!("grep version pyproject.toml && {pytest}")]);
    assert_eq!((&row["reward"], &row["check"]["restored"]), (&json!(1.0), &json!([])), "{row}");
}

#[apply(scenario)]
fn a_protected_path_is_as_it_was_whether_it_was_there_or_not(rig: &Rig) {
    for file in ["tests/a.t", "tests/notes", "deep/b.t", "linked/c.t"] {
        rig.write(file, "old");
    }
    let work = "echo new | tee tests/a.t tests/notes new.t; rm -r deep linked; mkdir -p out/x mine; touch out/x/y mine/d.t mine/e mine/free.t; \
        ln -s mine linked; ln -s mine data";
    let expected = "./deep\n./deep/b.t\n./linked\n./linked/c.t\n./mine\n./mine/e\n./mine/free.t\n./tests\n./tests/a.t\n./tests/notes\noldnew";
    let check =
        "find . -mindepth 1 ! -name agent.py ! -path './out*' | sort; cat tests/a.t tests/notes; test ! -e out/x/y";
    for sees in ["project", "files", "processes"] {
        let options = format!(
            "--check _ --check-sees {sees} --protect *.t --protect !free.t --protect out/ --protect data/*.csv"
        );
        let row = row_of(rig, work, &options, &[check]);
        assert_eq!((&row["check"]["output"], &row["reward"]), (&json!(expected), &json!(1.0)), "{sees}");
    }
    assert_eq!(row_of(rig, work, "--check _ --protect ./out", &["test ! -e out"])["reward"], 1.0);
    let whole = rig.project.join("out").display().to_string();
    assert_eq!(row_of(rig, work, "--check _ --protect _", &["test ! -e out", &whole])["reward"], 1.0);
    for pattern in ["../x", "[a", "#a"] {
        let line = "rollout --prompt go --check true --protect _";
        rig.try_job(&Model::with_commands(&[]), line, &[pattern]).fails(2, &["cannot protect", pattern]);
    }
}

#[apply(rootless_scenario)]
fn a_score_keeps_to_its_range_and_shows_its_parts_and_output(rig: &Rig) {
    rig.write("n", "0");
    let check = r#"echo "judged with $KEY" >&2; sleep 0.05; echo "{\"reward\": $(cat n), \"style\": 0.5}"; test -s n"#;
    let options = "--score _ --score-range -1..1 --check-env KEY=made-up-secret";
    for (work, reward, status) in [("echo 99 >n", -1.0, 125), (": >n", -1.0, 1), ("echo -0.25 >n", -0.25, 0)] {
        let row = row_of(rig, work, options, &[check]);
        assert_eq!((&row["reward"], &row["check"]["status"]), (&json!(reward), &json!(status)), "{row}");
    }
    let row = &rig.rows("../rows")[0];
    assert_eq!(row["parts"], json!({ "style": 0.5 }));
    let shown = rig.run(&format!("show {}", row["rev"].as_str().unwrap()));
    assert!(shown.contains("Reward -0.25 (style 0.5)") && shown.contains("judged with [hidden]"), "{shown}");
    let row = row_of(rig, "touch tell", options, &["[ -e tell ] && echo $KEY || echo 0"]).to_string();
    assert!(row.contains("[hidden]") && !row.contains("made-up-secret"), "{row}");
    let model = Model::with_commands(&[]);
    rig.try_job(&model, "rollout --prompt go --score true --score-range 1..0", &[]).fails(2, &["range, 1 to 0"]);
}

#[apply(rootless_scenario)]
fn failing_the_check_is_no_escape_from_a_negative_score(rig: &Rig) {
    let commands = std::sync::Mutex::new(vec!["true", "echo -3 >n", "echo -1 >n"]);
    let model = Model::start(move |asked, line| {
        line.answer(asked, (asked.turn() == 0).then(|| commands.lock().unwrap().pop().unwrap()))
    });
    rig.try_job(&model, "rollout -G 3 -K 0 -j 1 --no-token-ids -o ../rows --prompt go --score _", &["cat n"]).ok();
    assert_eq!(column(&rig.rows("../rows"), "reward"), ["-1.0", "-3.0", "-3.0"]);
}
