//! The tutorial, the guides and the README's examples are run as they are written, and print what they show.

use std::fs;
use std::path::Path;

use coppice_tests::*;

/// Stands between two commands' outputs.
const MARK: &str = "-=-=-\n";

/// A page's code blocks in one language.
fn blocks(page: &str, language: &str) -> Vec<String> {
    let text = fs::read_to_string(Path::new(CHECKOUT).join(page)).unwrap();
    text.split("```").filter_map(|block| Some(block.strip_prefix(language)?.strip_prefix('\n')?.to_owned())).collect()
}

/// Each command of a page's `console` blocks, with the lines that are shown as its output.
fn commands(page: &str) -> Vec<(String, Vec<String>)> {
    let mut all = Vec::<(String, Vec<String>)>::new();
    for line in blocks(page, "console").concat().replace("\\\n", "").lines() {
        match (line.strip_prefix("$ "), all.last_mut().unwrap_or(&mut Default::default())) {
            (Some(command), _) => all.push((command.to_owned(), Vec::new())),
            // The reader interrupts it once it has printed all that.
            (None, (command, shown)) if line == "^C" => {
                let last = shown.last().unwrap().trim_matches('…');
                *command = format!("sed '/{last}/q' < <({command})");
            }
            (None, (_, shown)) => shown.push(line.to_owned()),
        }
    }
    all
}

/// In `shown`, `…` stands for any text, and so does a commit's id.
fn is_shown_as(line: &str, shown: &str) -> bool {
    let is_id = |word: &str| word.len() == 12 && word.bytes().all(|byte| byte.is_ascii_hexdigit());
    let shown = Vec::from_iter(shown.split(' ').map(|word| if is_id(word) { "…" } else { word })).join(" ");
    let (mut parts, is_open) = (shown.split('…'), shown.ends_with('…'));
    let start = line.strip_prefix(parts.next().unwrap());
    let rest = start.and_then(|rest| parts.try_fold(rest, |rest, part| Some(rest.split_once(part)?.1)));
    rest.is_some_and(|rest| is_open || rest.is_empty())
}

/// A person takes longer over the next line than a server does to start.
fn await_port(port: u16) -> String {
    format!("until (: </dev/tcp/127.0.0.1/{port}) 2>/dev/null; do sleep 0.05; done")
}

/// Follows a page after the tutorial's setup, and gives each command's output and then that of its Python.
fn follow(rig: &Rig, page: &str) -> Vec<String> {
    rig.copy_from_checkout(&["examples", "python"]);
    rig.host("git config --global user.name Reader; git config --global user.email reader@example.com");
    // The last commands of the README need a real model.
    let commands = Vec::from_iter(commands(page).into_iter().filter(|(command, _)| !command.contains("--model gpt")));
    let python = format!("PYTHONPATH={}/python {}/python/bin/python -B - <<'END'", rig.root.display(), tools());
    let programs = blocks(page, "python").into_iter().map(|code| format!("{python}\n{code}END"));
    let lines =
        commands.iter().map(|(command, _)| command.replace("server &'", &format!("server & {}'", await_port(8000))));
    let steps = String::from_iter(lines.chain(programs).map(|line| format!("printf -- '{MARK}'\n{line}\n")));
    let setup = &blocks("docs/tutorial.md", "sh")[0];
    let said = rig.host_serving("", &format!("exec 2>&1; cd ..\n{setup}{}\n{steps}", await_port(8111)));

    let outputs = Vec::from_iter((said + "\n").split(MARK).skip(1).map(str::to_owned));
    for ((command, shown), output) in commands.iter().zip(&outputs) {
        let mut lines = output.lines();
        for wanted in shown.iter().filter(|line| *line != "…") {
            assert!(lines.any(|line| is_shown_as(line, wanted)), "`{command}` didn't print {wanted:?}, but:\n{output}");
        }
    }
    assert!(outputs.len() >= commands.len().max(3), "{outputs:?}");
    outputs
}

#[apply(rootless_scenario)]
fn the_tutorial(rig: &Rig) {
    follow(rig, "docs/tutorial.md");
    assert_eq!(rig.host("cd ~/coppice-tutorial/project; git status --short --branch"), "## main");
}

#[apply(rootless_scenario)]
fn retrying(rig: &Rig) {
    follow(rig, "docs/guide-retry.md");
}

#[apply(rootless_scenario)]
fn supervising(rig: &Rig) {
    follow(rig, "docs/guide-supervision.md");
}

#[apply(rootless_scenario)]
fn counterfactuals(rig: &Rig) {
    follow(rig, "docs/guide-counterfactuals.md");
}

#[apply(rootless_scenario)]
fn tree_rl(rig: &Rig) {
    let outputs = follow(rig, "docs/guide-tree-rl.md");
    assert!(outputs.last().unwrap().contains("Update 1 has 6 rows\nUpdate 2 has 6 rows"), "{outputs:?}");
}

#[apply(rootless_scenario)]
fn the_readme(rig: &Rig) {
    let said = follow(rig, "README.md").concat();
    assert!(["200 OK", "Pushed main at step 1", "Delete nothing."].iter().all(|text| said.contains(text)), "{said}");
}
