//! A first day with Claude Code and Codex: their terminal UIs in tmux, on a subscription, in a git repository.

use coppice_tests::*;

use crate::agents::work_of;

fn await_rest(rig: &Rig, branch: &str) {
    await_that("the agent rests", || rig.json(&format!("status {branch}"))[0]["awaits_user"] == true);
}

/// `start` gets the agent from its first screen to its prompt. Returns the id that it prints after `resume_command` as it exits.
fn spend_a_day(rig: &mut Rig, agent: &str, start: impl Fn(&Tmux), resume_command: &str) -> String {
    rig.use_subscriptions();
    rig.sign_in(agent, "first", true);
    rig.host(
        "git config --global user.name t; git config --global user.email t@example.org
        git init -qb trunk; echo hi >README; git add .; git commit -qm start",
    );
    let (vendor, tmux, name) = (Vendor::start(), Tmux::start(rig), format!("{agent}-1"));
    tmux.press(&[&format!("coppice run --upstream {} -- {agent}", vendor.model.url), "Enter"]);
    start(&tmux);
    await_rest(rig, &name);
    rig.exec(&name, "python3 -m http.server 8000 >/dev/null 2>&1 &");
    for word in ["one", "two"] {
        tmux.enter(&format!("please add {word}"), &[&format!("added {word}")]);
        await_rest(rig, &name);
    }
    assert_eq!(work_of(rig, &name), "one two");
    let prompts = rig.run("log --prompts --oneline");
    assert!(prompts.contains("> please add one") && prompts.contains("> please add two"), "{prompts}");
    assert!(rig.run("ls").contains("agent waiting") && rig.run("status").contains("is waiting for your input"));
    tmux.press(&["C-z"]);
    tmux.shows(&["no shell to return to"]);
    let serves = eventually("curl -fso /dev/null localhost:8000/README");

    // From a second terminal, and then by the keys.
    let asked = vendor.model.during(|| {
        assert!(rig.run("undo").starts_with("Took back: please add two\n"));
        tmux.shows(&["added one", "!added two", "!please add two"]);
        assert_eq!(work_of(rig, &name), "one");
        tmux.press(&["C-^"]);
        tmux.shows(&["added one", "added two"]);
        assert_eq!(work_of(rig, &name), "one two");
        tmux.press(&["C-\\"]);
        tmux.shows(&["added one", "!added two", "is undone"]);
    });
    assert!(!asked.iter().any(|asked| asked.body.contains("please add two")), "nothing is run again");
    rig.exec(&name, &serves);
    let asked = vendor.model.during(|| tmux.enter("please add three", &["added three"]));
    assert!(!asked.iter().any(|asked| asked.body.contains("please add two")));
    assert_eq!(work_of(rig, &name), "one three");

    tmux.press(&["C-]"]);
    tmux.shows(&[&format!("`coppice attach {name}` joins it")]);
    rig.try_with("fork _ other", &["@/add three"]).ok();
    tmux.press(&["clear; coppice attach other", "Enter"]);
    tmux.shows(&["added one", "!added three"]);
    tmux.enter("please add four", &["added four"]);
    await_rest(rig, "other");
    tmux.enter("/exit", &["exited with status 0", "coppice apply other --branch"]);
    assert!(rig.run("ls").contains("agent exited (0)"));
    rig.run("apply other --branch review");
    assert_eq!(rig.host("git status -s; git branch --show-current; git show review:work"), "trunk\none\nfour");
    assert_eq!(work_of(rig, &name), "one three");

    let requests = vendor.model.requests();
    let mut tokens = requests.iter().filter_map(|asked| asked.headers.get("authorization"));
    assert!(tokens.all(|token| token.ends_with("first")));
    assert_eq!(rig.json("status other")[0]["refused"], serde_json::json!([]));

    let screen = tmux.order(&["capture-pane", "-pJ", "-S", "-"]);
    let id = screen.split_once(resume_command).unwrap().1.split_whitespace().next().unwrap().to_owned();
    assert!(rig.run("transcript other").contains(&id));
    id
}

/// Runs a line outside coppice, where there is no network but a server that keeps the bodies of requests, and gives those.
fn asked_on_the_host(rig: &Rig, line: &str) -> String {
    let serve = "from http.server import *
class Keeper(BaseHTTPRequestHandler):
    def do_GET(me): me.send_error(426)
    def do_POST(me):
        open('../asked', 'ab').write(me.rfile.read(int(me.headers['content-length']))); me.send_error(400)
server = ThreadingHTTPServer(('127.0.0.1', 9000), Keeper); open('../asked', 'w'); server.serve_forever()";
    rig.write("../serve.py", serve);
    let ready = eventually("[[ -e ../asked ]]");
    let script =
        format!("trap - EXIT; python3 ../serve.py 2>/dev/null & {ready}; {line} >&2 </dev/null || :; cat ../asked");
    rig.host_serving("", &script)
}

#[apply(rootless_scenario)]
fn claude_code(rig: &mut Rig) {
    rig.write_home(".claude/settings.json", r#"{"permissions": {"allow": ["Bash"], "defaultMode": "acceptEdits"}}"#);
    let trusted =
        serde_json::json!({ "projects": { rig.project.to_str().unwrap(): { "hasTrustDialogAccepted": true } } });
    rig.write_home(".claude.json", &trusted.to_string());
    let start = |tmux: &Tmux| tmux.shows(&["accept edits on"]);
    let id = spend_a_day(rig, "claude", start, "claude --resume ");
    let asked =
        asked_on_the_host(rig, &format!("ANTHROPIC_BASE_URL=http://127.0.0.1:9000 claude --resume {id} -p more"));
    assert!(asked.contains("please add four") && !asked.contains("please add two"));
}

#[apply(rootless_scenario)]
fn codex(rig: &mut Rig) {
    let start = |tmux: &Tmux| {
        tmux.shows(&["Trust and continue"]);
        tmux.press_until(&["Enter"], &["OpenAI Codex", "!Trust and continue"]);
    };
    let id = spend_a_day(rig, "codex", start, "codex resume ");
    let options = "--disable enable_request_compression -c openai_base_url=http://127.0.0.1:9000/v1";
    let asked = asked_on_the_host(rig, &format!("codex exec {options} resume {id} more 2>../said"));
    assert!(asked.contains("please add four") && !asked.contains("please add two"));
    assert_eq!(rig.host("grep -E '^(provider|sandbox):' ../said"), "provider: openai\nsandbox: read-only");

    // And back into a branch, with the login and then with a key.
    let vendor = Vendor::start();
    for name in ["back", "keyed"] {
        let line = format!("run {name} --upstream {} -- codex exec resume {id} _", vendor.model.url);
        rig.try_with(&line, &["please add five"]).ok();
        assert_eq!(work_of(rig, name), "five");
        rig.write_home(".codex/auth.json", &format!(r#"{{"OPENAI_API_KEY": "{KEY}"}}"#));
    }
}
