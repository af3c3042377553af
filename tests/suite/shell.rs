//! The persistent shell, and commands that are awkward to run in one.

use coppice_tests::*;

fn with_timeout(rig: &Rig, command: &str) -> Finished {
    rig.try_arguments(&["exec", "main", "--timeout", "0.5", command])
}

#[apply(rootless_scenario)]
fn shell_state_is_in_every_copy_and_shared_by_none(rig: &Rig) {
    rig.run("new main");
    let before = rig.exec(
        "main",
        "mkdir deep; cd deep; umask 027; declare -A map=([key]=$SRANDOM); export SHOWN=$SRANDOM; sleep 600 &
         state() { echo $$ $PWD ${map[key]}; umask; printenv SHOWN; jobs -pr; }; state",
    );
    rig.in_every_copy(|branch| assert_eq!(rig.exec(branch, "state; cd /; map[key]=other"), before, "{branch}"));
}

#[apply(rootless_scenario)]
fn status_and_streams_are_the_commands_own(rig: &Rig) {
    rig.run("new main");
    for status in [0, 1, 42, 124, 130, 255] {
        let done = rig.try_exec("main", &format!("printf one; printf two >&2; (exit {status})"));
        assert_eq!((done.status, &*done.stdout, &*done.stderr), (status, &b"one"[..], "two"));
    }
    assert_eq!(rig.try_exec("main", "no-such-program").status, 127);
    assert_eq!(rig.try_exec("main", "sh -c 'kill -KILL $$'").status, 137);
}

#[apply(rootless_scenario)]
fn broken_syntax_leaves_the_shell_as_it_was(rig: &Rig) {
    rig.run("new main");
    rig.exec("main", "mark=set");
    for broken in ["echo \"open", "if true; then", "echo $(", "done", "echo ${unset?}"] {
        let done = rig.try_exec("main", broken);
        assert!(done.status != 0 && !done.stderr.is_empty(), "{done}");
        assert_eq!(rig.exec("main", "echo $mark"), "set", "after {broken}");
    }
}

#[apply(rootless_scenario)]
fn a_command_reaches_bash_as_it_was_written(rig: &Rig) {
    rig.run("new main");
    assert_eq!(rig.exec("main", "cat <<'END'\n\ta !! $b \\ é\nEND\necho \"x!y\" # end"), "\ta !! $b \\ é\nx!y");
    assert_eq!(rig.exec("main", ""), "");
    assert_eq!(rig.exec("main", &format!("long={}; echo ${{#long}}", "x".repeat(100_000))), "100000");
}

#[apply(rootless_scenario)]
fn changing_the_shells_own_settings_does_not_break_later_commands(rig: &Rig) {
    rig.run("new main");
    rig.exec("main", "mark=set");
    let settings = ["exec >/dev/null 2>&1 <&-", "PS1=prompt PROMPT_COMMAND='echo prompt'", "set -Cu", "IFS=: PATH="];
    for setting in settings {
        rig.exec("main", setting);
        assert_eq!(rig.exec("main", "echo $mark"), "set", "after {setting}");
    }
}

#[apply(rootless_scenario)]
fn input_is_empty_unless_piped(rig: &Rig) {
    rig.run("new main");
    assert_eq!(rig.exec("main", "wc -c"), "0");
    assert_eq!(rig.start_exec("main", "read -r line; echo $line").feed(b"a\nb\n".into()).finish().ok(), "a");
    assert_eq!(rig.exec("main", "wc -c"), "0", "unread input reached the next command");
}

#[apply(rootless_scenario)]
fn megabytes_of_binary_pass_through_unchanged(rig: &Rig) {
    let mut bytes = vec![0; 6 << 20];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    rig.run("new main");
    let done = rig.start_exec("main", "cat").feed(bytes.clone()).finish();
    assert!(done.status == 0 && done.stdout == bytes, "status {}, {} bytes", done.status, done.stdout.len());
}

#[apply(rootless_scenario)]
fn a_command_does_not_wait_for_input_that_it_never_reads(rig: &Rig) {
    rig.run("new main");
    assert_eq!(rig.start_exec("main", "echo left open").finish().ok(), "left open");
    assert_eq!(rig.start_exec("main", "head -c 3").feed(vec![b'y'; 8 << 20]).finish().ok(), "yyy");
}

#[apply(rootless_scenario)]
fn a_timeout_ends_the_whole_command_and_nothing_else(rig: &Rig) {
    rig.run("new main");
    rig.exec("main", "mark=set; sleep 600 & earlier=$!");
    for endless in [
        "sleep 100",
        "while :; do :; done",
        "while :; do sleep 100; done",
        "sleep 100 | sleep 100",
        "echo $(sleep 100)",
        "(trap '' INT TERM HUP; sleep 100)",
        "spin() { while :; do :; done; }; spin",
        "wait",
        "read -rt 100 < <(sleep 100)",
    ] {
        assert_eq!(with_timeout(rig, &format!("{endless}; touch later")).status, 124, "{endless}");
        let after = rig.try_exec("main", "kill -0 $earlier && [ ! -e later ] && ! pgrep -fx 'sleep 100' && echo $mark");
        assert_eq!(after.text(), "set", "after {endless}: {after}");
    }
}

#[apply(rootless_scenario)]
fn a_command_that_times_out_is_still_a_step(rig: &Rig) {
    rig.run("new main");
    let done = rig.try_arguments(&["exec", "main", "--timeout", "2", "echo begun; echo half >work; sleep 100"]);
    assert_eq!((done.status, &*done.text()), (124, "begun"));
    assert_eq!(rig.run("cat main@1 work"), "half");
}

#[apply(rootless_scenario)]
fn a_noisy_job_runs_on_without_being_heard_in_later_commands(rig: &Rig) {
    rig.run("new main");
    // Each round prints more than a pipe holds.
    rig.exec("main", "while :; do seq 20000; seq 20000 >&2; : >round; sleep .1; done &");
    let two_rounds = format!("rm -f round; {0} && rm round && {0} && echo quiet", eventually("[ -e round ]"));
    rig.in_every_copy(|branch| {
        let done = rig.try_exec(branch, &two_rounds);
        assert_eq!((&*done.ok(), &*done.stderr), ("quiet", ""), "{branch}");
    });
}

#[apply(rootless_scenario)]
fn after_the_shell_ends_the_next_step_has_a_new_one(rig: &Rig) {
    rig.run("new main");
    for (ending, status) in [("exit 3", 3), ("exit", 0), ("exec false", 1), ("kill -KILL $$", 137)] {
        assert_eq!(rig.try_exec("main", &format!("mark=set; cd /tmp; {ending}")).status, status, "{ending}");
        assert_eq!(rig.exec("main", "echo ${mark-new} $PWD"), format!("new {}", rig.project.display()));
    }
}

#[apply(rootless_scenario)]
fn a_step_whose_shell_exited_can_be_forked(rig: &Rig) {
    rig.run("new main");
    assert_eq!(rig.try_exec("main", "echo kept >file; exit 5").status, 5);
    rig.in_every_copy(|branch| assert_eq!(rig.exec(branch, "cat file"), "kept"));
}

#[apply(rootless_scenario)]
fn killing_the_client_ends_its_command_and_frees_the_branch(rig: &Rig) {
    rig.run("new main");
    let client = rig.start_exec("main", "mark=set; sleep 1234; touch later");
    rig.await_process("main", "sleep 1234");
    drop(client);
    assert_eq!(rig.exec("main", "echo $mark; ls; pgrep -x sleep || :"), "set");
}

#[apply(rootless_scenario)]
fn a_reader_that_leaves_ends_an_endless_command(rig: &Rig) {
    rig.run("new main");
    assert_eq!(rig.host("coppice exec main yes | head -n 1"), "y");
    assert_eq!(rig.exec("main", "pgrep -x yes || echo ended"), "ended");
}

#[apply(rootless_scenario)]
fn a_timeout_keeps_the_state_of_a_shell_that_is_opening_a_fifo(rig: &Rig) {
    rig.run("new main");
    rig.exec("main", "mark=set; mkfifo fifo");
    assert_eq!(with_timeout(rig, "read -r <fifo").status, 124);
    assert_eq!(rig.exec("main", "echo $mark"), "set");
}

#[apply(rootless_scenario)]
fn only_background_commands_are_jobs(rig: &Rig) {
    rig.run("new main");
    let job = rig.exec("main", "mkdir logs; sleep 600 & echo $!");
    assert_eq!(rig.exec("main", "jobs -p; kill %1"), job);
}

#[apply(rootless_scenario)]
fn a_script_does_what_it_does_under_plain_bash(rig: &Rig) {
    rig.run("new main");
    let scripts = [
        "sh -c 'kill -INT $$'; echo went on after $?",
        "for n in 1 2; do sh -c 'kill -TERM $$'; echo $n $?; done",
        "sleep .1 & wait $!; echo $?",
        "(exit 4) & wait -n; echo $?",
        "diff <(echo a) <(echo b); echo $?",
        "yes | head -n 1; echo ${PIPESTATUS[@]}",
        "setsid sh -c 'sleep .1; exit 6'; echo $?",
        "trap 'echo cleaned up' EXIT; exit 4",
    ];
    let outcome = |done: Finished| (done.status, done.text());
    let compare = |script| {
        let plain = Running::start(rig.program("env").args(["--default-signal", "bash", "-c", script])).finish();
        (script, outcome(rig.try_exec("main", script)), outcome(plain))
    };
    let differing: Vec<_> = scripts.into_iter().map(compare).filter(|(_, ours, plain)| ours != plain).collect();
    assert!(differing.is_empty(), "each script, then here, then in bash: {differing:?}");
}

#[apply(rootless_scenario)]
fn a_profile_that_locks_the_prompt_command_does_not_wedge_the_branch(rig: &Rig) {
    rig.run("new main");
    rig.try_exec("main", "readonly PROMPT_COMMAND");
    assert_eq!(rig.exec("main", "echo heard"), "heard");
}

#[apply(rootless_scenario)]
fn a_command_inherits_three_streams_that_it_can_reopen_and_nothing_else(rig: &Rig) {
    rig.run("new main");
    rig.exec("main", ":");
    rig.in_every_copy(|branch| {
        let done = rig.try_exec(branch, "echo one >/dev/stdout; echo two >/dev/stderr; cat /dev/stdin");
        assert_eq!((&*done.ok(), &*done.stderr), ("one", "two\n"), "{branch}");
        // The fourth is the folder that ls is reading.
        assert_eq!(rig.exec(branch, "ls -m /proc/self/fd"), "0, 1, 2, 3", "{branch}");
        assert_eq!(rig.exec(branch, r"grep -cP '^Sig(Blk|Ign):\t0+$' /proc/self/status"), "2", "{branch}");
    });
}
