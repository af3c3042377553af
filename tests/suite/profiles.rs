//! What a profile shows an agent and sets for it, and the user's own profiles.

use coppice_tests::*;

/// Runs a script in place of the agent, under its profile.
fn as_agent(rig: &Rig, profile: &str, script: &str) -> Finished {
    rig.write("../bin/stand-in", format!("#!/bin/bash\n{script}"));
    rig.host("chmod +x ../bin/stand-in");
    rig.try_run(&format!("run -q --profile {profile} --upstream http://127.0.0.1:9 -- stand-in"))
}

#[apply(rootless_scenario)]
fn a_host_that_the_agent_does_without_marks_no_step_as_refused(rig: &Rig) {
    as_agent(rig, "claude", "curl -s https://api.anthropic.com || true").ok();
    let (graph, shown) = (rig.run("log --graph"), rig.run("show"));
    assert!(!graph.contains("refused"), "{graph}");
    assert!(shown.contains("did without a connection to api.anthropic.com") && !shown.contains("allow"), "{shown}");
}

#[apply(rootless_scenario)]
fn claude_code_gets_its_instructions_skills_and_mcp_servers_and_keeps_its_prompts(rig: &mut Rig) {
    rig.use_subscriptions();
    rig.sign_in("claude", "mine", true);
    rig.write_home(".claude/CLAUDE.md", "Always say OWN-RULE.");
    rig.write_home("dotfiles/brew/SKILL.md", "---\nname: brew\ndescription: OWN-SKILL makes tea\n---\nBoil water.");
    rig.write_home("tools/server.py", "open('/tmp/served', 'w').write('yes')");
    rig.host("mkdir ~/.claude/skills; ln -s ~/dotfiles/brew ~/.claude/skills");
    let server = serde_json::json!({ "command": "python3", "args": [rig.home.join("tools/server.py")] });
    rig.write_home(".claude.json", &serde_json::json!({ "mcpServers": { "own": server } }).to_string());
    // As an editor may save it. Its own sandbox would fail here, whoever turns that on.
    let sandbox = r#"{"sandbox": {"enabled": true, "failIfUnavailable": true},"#;
    rig.write_home(
        ".claude/settings.json",
        &format!("\u{feff}{sandbox}\r\n\r\n\"permissions\": {{\"defaultMode\": \"default\"}}}}\r\n"),
    );
    rig.write(".claude/settings.json", format!("{sandbox} \"model\": \"sonnet\"}}"));

    let vendor = Vendor::start();
    let run = |line: &str| rig.try_with(&format!("run --upstream {} {line}", vendor.model.url), &["please add one"]);
    let asked = vendor.model.during(|| {
        let said = run("asks -- claude -p _").stderr;
        assert!(
            said.lines().next().unwrap().ends_with("and sees your settings.json, .claude.json, CLAUDE.md, skills"),
            "{said}"
        );
    });
    for own in ["OWN-RULE", "OWN-SKILL"] {
        assert!(asked.iter().any(|asked| asked.body.contains(own)), "{own}");
    }
    assert_eq!(rig.run("diff asks --name-status"), "", "it may run no command unasked");
    run("may -- claude -p _ --allowedTools Bash").ok();
    assert_eq!([rig.run("cat may work"), rig.run("cat may /tmp/served")], ["one", "yes"]);
}

#[apply(rootless_scenario)]
fn codex_gets_its_instructions_and_stays_read_only_if_it_was(rig: &mut Rig) {
    rig.use_subscriptions();
    rig.write_home(".codex/auth.json", &format!(r#"{{"auth_mode": "apikey", "OPENAI_API_KEY": "{KEY}"}}"#));
    rig.write_home(".codex/AGENTS.md", "Always say OWN-RULE.");
    let vendor = Vendor::start();
    for (index, (settings, may_write)) in [
        ("", true),
        ("sandbox_mode = 'workspace-write'", true),
        ("default_permissions = ':workspace'", true),
        ("sandbox_mode = 'read-only'", false),
        ("default_permissions = ':read-only'", false),
    ]
    .into_iter()
    .enumerate()
    {
        rig.write_home(".codex/config.toml", &format!("model = 'own-model'\n{settings}"));
        let line = format!("run r{index} --upstream {} -- codex exec _", vendor.model.url);
        let asked = vendor.model.during(|| {
            let run = rig.try_with(&line, &["please add one"]);
            assert!(run.status == 0 && run.stderr.contains("read-only sandbox can't start") != may_write, "{run}");
        });
        assert!(asked[0].body.contains("OWN-RULE") && asked[0].json()["model"] == "own-model");
        assert_eq!(asked[0].headers["authorization"], format!("Bearer {KEY}"));
        assert_eq!(rig.run(&format!("diff r{index} --name-status")) == "A\twork", may_write, "{settings}");
    }
    let line = format!("run asked --upstream {} -- codex exec -s workspace-write _", vendor.model.url);
    rig.try_with(&line, &["please add one"]).ok();
    assert_eq!(rig.run("cat asked work"), "one");
    assert_eq!(rig.exec("r0", &format!("grep -rsl {KEY} ~ || :")), "");
}

#[apply(scenario)]
fn an_agent_sees_nothing_else_of_the_home_folder_and_no_secret_of_its_settings(rig: &Rig) {
    let others = r#"{"projects": {"/elsewhere": {"mcpServers": {"x": {"command": "PRIVATE-1"}}}}, "primaryApiKey": "PRIVATE-2",
        "mcpServers": {"db": {"command": "db", "args": ["--token", "PRIVATE-3"], "env": {"DB_PASSWORD": "PRIVATE-4", "LEVEL": "kept"}}}}"#;
    rig.write_home(".claude.json", others);
    for file in [".claude/history.jsonl", ".claude/projects/-elsewhere/a.jsonl", ".codex/AGENTS.md", "notes.txt"] {
        rig.write_home(file, "PRIVATE-5");
    }
    let run = as_agent(
        rig,
        "claude",
        "grep -rs PRIVATE ~; grep -c kept ~/.claude.json; echo $DISABLE_AUTOUPDATER; echo >~/.claude.json",
    );
    assert!(run.stderr.contains("secrets are left out of mcpServers.db.args, mcpServers.db.env.DB_PASSWORD"), "{run}");
    assert_eq!((run.ok(), rig.host("cat ~/.claude.json")), ("1\n1".to_owned(), others.to_owned()));
}

#[apply(rootless_scenario)]
fn a_user_reads_overrides_and_adds_profiles(rig: &Rig) {
    let names = column(&rig.json("profiles"), "name");
    assert_eq!(names, ["aider", "claude", "codex", "gemini", "mini", "opencode", "pi", "qwen"]);
    rig.host(
        "mkdir -p ~/.config/coppice/profiles; cd ~/.config/coppice/profiles
        coppice profiles claude >claude.toml; sed -i 's/^DISABLE_AUTOUPDATER.*/OWN = \"é\"/; s/$/\r/' claude.toml",
    );
    assert_eq!(as_agent(rig, "claude", "echo $OWN ${DISABLE_AUTOUPDATER-unset}").ok(), "é unset");

    rig.write_home(".own/rules.md", "rule");
    let own = ".config/coppice/profiles/own.toml";
    rig.write_home(own, "programs = ['bash']\nshown = ['~/.own']\nenv.OWN_URL = '{gateway}/v1'");
    let run =
        |options: &str| rig.try_with(&format!("run -q {options} -- /bin/bash -c _"), &["echo $OWN_URL; cat ~/.own/*"]);
    assert_eq!(run("").ok(), "http://127.0.0.1:26774/v1\nrule");
    assert_eq!(run("--no-profile").status, 1);

    assert!(run("--profile nobody").stderr.contains("there is no profile \"nobody\""));
    rig.write_home(own, "programs = ['bash']\n\nshwon = []");
    let refused = run("");
    assert!(
        refused.status == 125 && refused.stderr.contains("own.toml is wrong at line 3: unknown field `shwon`"),
        "{refused}"
    );
}

#[apply(rootless_scenario)]
fn settings_that_are_broken_or_name_an_unknown_server_are_refused(rig: &Rig) {
    rig.write_home(".claude/settings.json", "{\n\"model\": sk-oops");
    let refused = as_agent(rig, "claude", ":");
    assert!(
        refused.stderr.contains("settings.json: line 2 is not JSON") && !refused.stderr.contains("oops"),
        "{refused}"
    );
    rig.write_home(".codex/config.toml", "model_provider = 'azure'");
    let refused = rig.try_run("run --profile codex -- true");
    assert!(refused.status == 125 && refused.stderr.contains("--upstream NAME=URL"), "{refused}");
    assert_eq!(rig.json("ls").len(), 0);
}

#[apply(rootless_scenario)]
fn the_server_of_its_settings_counts_unless_an_upstream_takes_its_requests(rig: &mut Rig) {
    rig.use_subscriptions();
    let (own, other) = (Vendor::start(), Vendor::start());
    rig.write_home(".codex/config.toml", &format!("openai_base_url = '{}/v1'", own.model.url));
    rig.write_home(".codex/auth.json", &format!(r#"{{"OPENAI_API_KEY": "{KEY}"}}"#));
    for (name, asked) in [("anthropic=", &own), ("openai=", &other), ("", &other)] {
        let line = format!("run --upstream {name}{} -- codex exec hi", other.model.url);
        assert_eq!(asked.model.during(|| rig.run(&line)).len(), 1, "{name}");
    }
}

#[apply(rootless_scenario)]
fn a_key_goes_only_to_the_server_that_the_user_has_it_for(rig: &mut Rig) {
    rig.use_subscriptions();
    let (first, second) = (Vendor::start(), Vendor::start());
    let settings = |vendor: &Vendor, token: &str| {
        serde_json::json!({ "env": { "ANTHROPIC_BASE_URL": vendor.model.url, "ANTHROPIC_AUTH_TOKEN": token } })
            .to_string()
    };
    rig.write_home(".claude/settings.json", &settings(&first, "token-of-the-first"));
    rig.run("run main -- claude -p hi");
    assert_eq!(first.model.requests().last().unwrap().headers["authorization"], "Bearer token-of-the-first");
    rig.write_home(".claude/settings.json", &settings(&second, "token-of-the-second"));
    assert!(rig.try_run("fork main@1 later").stderr.contains("has changed since this run began"));
    rig.try_run("wait later");
    assert!(!first.model.requests().iter().any(|asked| format!("{:?}", asked.headers).contains("second")));

    // A pulled history can't point at other settings, and brings no transcript unasked.
    rig.write("../theirs/settings.json", settings(&first, "theirs"));
    rig.run(&format!("new steered --env CLAUDE_CONFIG_DIR={}/theirs", rig.root.display()));
    let said = rig.host(
        "for name in main steered; do coppice push $name ../remote; done
        export COPPICE_HOME=$COPPICE_HOME-2; trap 'coppice daemon stop' EXIT
        for name in main steered; do coppice pull ../remote $name; done; ! coppice transcript main 2>&1
        coppice run --from steered --profile claude -- true 2>&1",
    );
    assert!(said.contains("main was pulled") && said.contains(&format!("at anthropic={}", second.model.url)), "{said}");

    // Neither can a clone pick among the user's variables.
    rig.env.insert("DEPLOY_TOKEN", "deploy-secret".into());
    rig.write(".env", "GEMINI_API_KEY=DEPLOY_TOKEN");
    assert!(!as_agent(rig, "gemini", ":").stderr.contains("DEPLOY_TOKEN"));
}

#[apply(rootless_scenario)]
fn a_meta_agent_sets_its_agent_up_by_the_profile(rig: &mut Rig) {
    rig.use_subscriptions();
    rig.sign_in("codex", "mine", true);
    rig.write_home(".codex/AGENTS.md", "Always say OWN-RULE.");
    rig.write(
        "../tasks.toml",
        "[[task]]\nname = 'add'\ndir = 'project'\nprompt = 'please add one'\ncheck = 'grep one work'",
    );
    let vendor = Vendor::start();
    let line = format!(
        "rollout ../tasks.toml -G 1 -K 0 --no-token-ids -o ../rows --upstream {} -- codex exec {{prompt}}",
        vendor.model.url
    );
    let asked = vendor.model.during(|| rig.run(&line));
    assert!(asked[0].body.contains("OWN-RULE") && asked[0].headers["authorization"].ends_with("mine"));
    assert!(rig.host("cat ../rows").contains(r#""reward":1"#));
}
