//! `log --graph`, and that what an agent wrote can't act on a terminal.

use coppice_tests::*;

/// The graph without its ids, which differ each time.
fn drawn(rig: &Rig, options: &str) -> String {
    rig.host(&format!("coppice log --graph {options} | sed -E 's/ [0-9a-f]{{12}}//g; s/Started on .*/Started/'"))
}

#[apply(rootless_scenario)]
fn forks_are_drawn_beside_the_line_that_they_leave(rig: &Rig) {
    rig.host(&format!(
        r#"coppice new main --gate '! grep -q forbidden'; coppice exec main 'touch a'; coppice fork main try -n 3
        coppice exec try-1 'touch b'; coppice exec try-2 false || :; coppice exec try-3 'touch lost'
        coppice fork try-1 deep; coppice exec deep 'touch c'; coppice exec try-1 forbidden || :
        coppice exec main 'touch undone'; coppice rollback main main@1; coppice merge deep main
        coppice discard try-3; coppice new other; coppice exec other "{UNCAPTURABLE}"; coppice exec other :; coppice fork other@0 twin"#
    ));
    let family = [
        "◆ main@2 (main) Merged",
        "│ ○ main@2 $ touch undone (abandoned)",
        "├─╯",
        "│ ● try-2@2 (try-2) $ false (status 1)",
        "├─╯",
        "│ × try-1@3 (try-1) Refused by gate: $ forbidden",
        "│ │ ● deep@3 (deep) $ touch c",
        "│ ├─╯",
        "│ ● try-1@2 $ touch b",
        "├─╯",
        "● main@1 $ touch a",
        "● main@0 Started",
    ]
    .join("\n");
    assert_eq!(drawn(rig, "deep"), family);
    assert_eq!(drawn(rig, "other -n 1"), "! other@2 (other) $ : (incomplete)");
    assert!(drawn(rig, "").ends_with(&format!("● other@0 (twin) Started\n\n{family}")));
    assert!(drawn(rig, "--discarded").contains("│ ○ try-3@2 $ touch lost (abandoned)"));
    assert_eq!(column(&rig.json("log --graph main"), "step"), ["0", "1", "2", "3", "3", "2", "2", "2"]);
}

#[apply(rootless_scenario)]
fn forks_of_forks_take_few_lanes(rig: &Rig) {
    rig.host("coppice new b0; for n in {1..14}; do coppice fork b$((n-1)) b$n; coppice exec b$((n-1)) :; coppice exec b$n :; done");
    let drawn = drawn(rig, "");
    assert_eq!((drawn.matches('●').count(), drawn.lines().map(|line| line.matches('│').count()).max()), (29, Some(9)));
}

#[apply(rootless_scenario)]
fn no_command_passes_an_agents_control_characters_on(rig: &Rig) {
    const ACTIVE: &str = "\u{1b}]0;x\u{7}\u{9b}2J\r\u{202e}";
    let script = format!(
        "printf '{ACTIVE}' | tee '{ACTIVE}'; cp /bin/sleep '/tmp/\u{1b}[2J'; '/tmp/\u{1b}[2J' 600 >/dev/null 2>&1 &"
    );
    let model = Model::start(move |asked, line| match asked.turn() {
        0 => line.answer(asked, Some(&format!("{script} :"))),
        _ => line.say(ACTIVE),
    });
    rig.add_program("agent.py");
    rig.try_with("run fix --upstream _ -- python3 -B agent.py", &[&model.url]).ok();
    rig.try_with("feedback fix _", &[ACTIVE]).ok();
    rig.run("fork fix@0 start --files-only");
    let readers = [
        "log fix",
        "log fix --oneline",
        "log --graph",
        "show fix",
        "diff fix --stat",
        "diff fix --name-status",
        "ps fix",
        "watch fix --no-follow",
        "export fix",
        "apply fix --dry-run",
        "merge fix start --dry-run",
        "bisect fix --check '! cat ./*2J*'",
    ];
    let with_json = ["log fix --json", "show fix@2 --json", "diff fix --json", "watch fix --no-follow --json"];
    // A pipe gets a patch's exact bytes.
    let on_a_terminal = ["diff fix", "show fix@2"]
        .map(|line| format!("python3 -c 'import pty, sys; pty.spawn(sys.argv[1:])' coppice {line} | sed 's/\\r$//'"));
    let commands = readers.iter().chain(&with_json).map(|line| format!("coppice {line}")).chain(on_a_terminal);
    for command in commands {
        let printed = rig.host(&format!("NO_COLOR=1 {command} 2>&1"));
        let is_active = |c: char| c.is_control() && !"\n\t".contains(c) || c == '\u{202e}';
        assert!(printed.contains("2J") && !printed.contains(is_active), "{command}: {printed:?}");
    }
}
