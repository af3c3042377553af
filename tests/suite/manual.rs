//! What tells a user how to use the command line: `--help`, completions, and the manual's commands.

use std::fs;
use std::path::Path;

use coppice_tests::*;

fn commands(rig: &Rig) -> Vec<String> {
    let names = rig.host(r"coppice --help | grep -oP '^  \K[a-z]+'");
    names.lines().map(str::to_owned).collect()
}

#[apply(rootless_scenario)]
fn the_help_has_each_command_in_one_group_and_the_first_days_on_top(rig: &Rig) {
    let offered = rig.host("COPPICE_COMPLETE=fish coppice -- coppice '' | grep -oP '^[a-z]+' | grep -vx help | sort");
    let mut listed = commands(rig);
    assert_eq!(listed[..3], ["run", "status", "undo"]);
    listed.sort();
    assert_eq!(listed, Vec::from_iter(offered.lines()));
    assert_eq!(rig.try_run("").stderr.trim_end(), rig.run("help"));
}

/// With `--help` after them, the words are parsed and nothing is done.
fn assert_parse(rig: &Rig, lines: &[&str]) {
    let parse = r#"coppice() {
        local words=(); for word; do [[ $word != -- ]] || break; words+=("$word"); done
        [[ $1 != exec ]] || words=(exec --help "${words[@]:1}")
        command coppice "${words[@]}" --help >/dev/null || echo "coppice $*" >>~/wrong
    }; source() { cat "$@" >/dev/null; }; touch ~/wrong"#;
    assert_eq!(rig.host(&format!("{parse}\n{{ {}\n}} >/dev/null; cat ~/wrong", lines.join("\n"))), "");
}

#[apply(rootless_scenario)]
fn each_command_has_examples_that_it_takes(rig: &Rig) {
    let (names, mut all) = (commands(rig), String::new());
    assert!(names.len() > 40, "{names:?}");
    for name in names {
        let help = rig.run(&format!("{name} --help"));
        let examples = help.split_once("Examples:").map_or("", |(_, examples)| examples);
        assert!(examples.contains(&format!("coppice {name}")), "{name} has no example");
        all += examples;
    }
    assert_parse(rig, &Vec::from_iter(all.lines()));
}

#[apply(rootless_scenario)]
fn the_manual_names_each_command_and_has_none_that_is_wrong(rig: &Rig) {
    let pages = fs::read_dir(Path::new(CHECKOUT).join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages = pages
        .chain([Path::new(CHECKOUT).join("README.md")])
        .filter(|page| page.extension().is_some_and(|end| end == "md"));
    let text = String::from_iter(pages.map(|page| fs::read_to_string(page).unwrap())).replace("\\\n", " ");
    let lines = text.lines().map(|line| line.trim_start_matches("$ ")).filter(|line| line.starts_with("coppice "));
    // Prose and diagrams can start with the name too.
    let names = commands(rig);
    let is_command = |line: &&str| names.iter().any(|name| line.split(' ').nth(1) == Some(name)) && !line.contains('─');
    let lines = Vec::from_iter(lines.filter(is_command).map(|line| line.split(" | ").next().unwrap()));
    assert!(lines.len() > 50, "{lines:?}");
    assert_parse(rig, &lines);
    let reference = fs::read_to_string(Path::new(CHECKOUT).join("docs/commands.md")).unwrap();
    assert_eq!(Vec::from_iter(names.iter().filter(|name| !reference.contains(&format!("`{name}")))), [""; 0]);
}

#[apply(rootless_scenario)]
fn shells_complete_commands_options_and_branch_names(rig: &Rig) {
    let fish = |line: &str| {
        rig.host(&format!("fish -c 'coppice completions fish | source; complete -C \"{line}\"' | cut -f1"))
    };
    assert!(!fish("coppice exec m").contains("main") && !rig.store.exists());
    rig.host("coppice new main; coppice fork main trial --paused");
    assert_eq!(
        ["coppice rollb", "coppice fork main x --pau", "coppice diff main tr"].map(fish),
        ["rollback", "--paused", "trial"]
    );
    for (shell, setup) in [("bash --norc", ":"), ("zsh -f", "autoload -U compinit; compinit -u")] {
        let name = shell.split(' ').next().unwrap();
        let screen = rig.host(&format!(
            r#"tmux() {{ command tmux -S ~/{name} "$@"; }}; trap 'tmux kill-server' EXIT
            shows() {{ until tmux capture-pane -p | grep -q "$1"; do sleep 0.05; done; }}
            tmux new -d {shell}
            tmux send-keys '{setup}; source <(coppice completions {name}); echo $((6 * 7))x' Enter; shows 42x
            tmux send-keys 'coppice lo' Tab 'tri' Tab '--onel' Tab Enter; shows '@0 Started'
            tmux capture-pane -p"#
        ));
        assert!(screen.contains("coppice log trial --oneline"), "{screen}");
    }
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let docs = fs::read_dir(Path::new(CHECKOUT).join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages = docs.chain(["README.md", "CHANGELOG.md"].map(|name| Path::new(CHECKOUT).join(name)));
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
    };
    let mut broken = Vec::new();
    for page in pages.filter(|page| page.extension().is_some_and(|end| end == "md")) {
        let text = fs::read_to_string(&page).unwrap();
        let prose = String::from_iter(text.split("```").step_by(2));
        for link in
            prose.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0)).filter(|it| !it.contains("://"))
        {
            let (file, wanted) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_heading = |text: String| text.lines().any(|line| line.starts_with('#') && anchor(line) == wanted);
            if !target.exists() || !wanted.is_empty() && !fs::read_to_string(target).is_ok_and(has_heading) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}
