//! No two copies of a process draw the same from a cryptographic generator.

use std::collections::HashSet;

use coppice_tests::*;

/// Has every program draw once.
const DRAW: &str = "for pipe in ask-*; do echo 1<>$pipe; read -rt 60 <>${pipe/ask/told} && echo $REPLY; done";

/// Starts `main` with programs that print draws for each line of input, and has them seed their generators.
fn start(rig: &Rig, options: &str, programs: &[&str]) -> String {
    ["draw.py", "draw.cjs", "Draw.java"].iter().for_each(|name| rig.add_program(&format!("draws/{name}")));
    rig.run(&format!("new main {options}"));
    let launch =
        |(n, program)| format!("mkfifo ask-{n} told-{n}; exec {{a}}<>ask-{n} {{t}}<>told-{n}; {program} <&$a >&$t &\n");
    let first = rig.exec("main", &(String::from_iter(programs.iter().enumerate().map(launch)) + DRAW));
    assert_eq!(first.lines().count(), programs.len(), "{first}");
    first
}

/// Returns what checks that a branch draws as much as `first`, and nothing that was drawn before.
fn all_new(first: String) -> impl FnMut(&Rig, &str) {
    let mut seen: HashSet<_> = first.split_whitespace().map(str::to_owned).collect();
    let count = seen.len();
    move |rig, branch| {
        let drawn = rig.exec(branch, DRAW);
        assert_eq!(drawn.split_whitespace().count(), count, "{drawn}");
        for word in drawn.split_whitespace() {
            assert!(seen.insert(word.to_owned()), "{branch} repeats {word} in\n{drawn}");
        }
    }
}

fn are_fresh_in_every_copy(rig: &Rig, programs: &[&str]) {
    let mut check = all_new(start(rig, "", programs));
    rig.in_every_copy(|branch| check(rig, branch));
}

#[apply(scenario)]
fn the_systems_libraries_are_fresh(rig: &Rig) {
    let libraries = "ssl libcrypto.so.3 libgnutls.so.30 libnss3.so libgcrypt.so.20 libc.so.6";
    are_fresh_in_every_copy(rig, &[&format!("env -i python3 draws/draw.py {libraries}")]);
}

#[apply(rootless_scenario)]
fn generators_that_programs_bring_along_are_fresh(rig: &Rig) {
    let tools = tools();
    let wheel = format!("{tools}/python/bin/python draws/draw.py cryptography");
    let conda = format!("{tools}/suites/bin/python draws/draw.py ssl");
    let (bun, rust) = (format!("{tools}/bun/node_modules/.bin/bun draws/draw.cjs"), format!("{tools}/rand/draw"));
    are_fresh_in_every_copy(rig, &["node draws/draw.cjs", &wheel, &conda, &bun, &rust]);
}

#[apply(rootless_scenario)]
fn a_jvm_that_is_forked_at_once_is_fresh(rig: &Rig) {
    rig.add_program("draws/Draw.java");
    rig.host("javac -d . draws/Draw.java");
    let mut check = all_new(start(rig, "", &["java -Xshare:auto -XX:+UseSerialGC -Xint Draw"]));
    for round in 0..4 {
        // Forks that follow forks are prepared ahead, which brings them within the time for which Java keeps bytes.
        rig.run(&format!("fork main copy-{round}"));
        check(rig, &format!("copy-{round}"));
        check(rig, "main");
    }
}

#[apply(scenario)]
fn every_way_back_to_a_step_is_fresh_on_an_image(rig: &Rig) {
    let mut check = all_new(start(rig, &format!("--image {}", debian()), &["python3 draws/draw.py ssl"]));
    let step = rig.id("main");
    rig.run("push main ../remote");
    check(rig, "main");
    for name in ["a", "b"] {
        rig.run(&format!("rollback main {step}"));
        check(rig, "main");
        rig.run(&format!("pull ../remote main {name}"));
        check(rig, name);
    }
    for _ in 0..2 {
        rig.run(&format!("rollback main {step}"));
        rig.kill_daemon();
        check(rig, "main");
    }
}

#[apply(rootless_scenario)]
fn a_seeded_generator_of_the_same_kind_stays_as_it_is(rig: &Rig) {
    start(rig, "", &[&format!("{}/rand/draw seeded", tools())]);
    let mut drawn = HashSet::new();
    rig.in_every_copy(|branch| _ = drawn.insert(rig.exec(branch, DRAW)));
    assert!(drawn.len() == 1 && !drawn.contains(""), "{drawn:?}");
}
