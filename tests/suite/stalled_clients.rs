//! A client that stops reading, as under a pager, holds nothing up and misses nothing.

use std::io::Read;
use std::process::Child;

use coppice_tests::*;

/// A client whose output nobody reads until it is asked for.
struct Stalled(Child);

impl Stalled {
    /// Returns once it has begun to print.
    fn start(rig: &Rig, arguments: &[&str]) -> Self {
        let mut client = Self(rig.coppice(arguments).spawn().unwrap());
        client.0.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        client
    }

    /// Its status, and the number of bytes that it printed.
    fn finish(mut self) -> (i32, u64) {
        let rest = std::io::copy(self.0.stdout.as_mut().unwrap(), &mut std::io::sink()).unwrap();
        (self.0.wait().unwrap().code().unwrap(), 1 + rest)
    }
}

impl Drop for Stalled {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[apply(rootless_scenario)]
fn a_timeout_ends_its_command_and_spares_the_shell(rig: &Rig) {
    rig.run("new main");
    rig.exec("main", "mark=set; line=$(printf %60000s)");
    for (step, command) in [(2, "yes"), (3, "while :; do echo \"$line\"; done")] {
        let client = Stalled::start(rig, &["exec", "main", "--timeout", "1", command]);
        await_that("its step is taken", || rig.json("ls")[0]["step"] == step);
        assert_eq!(client.finish().0, 124);
    }
    assert_eq!(rig.exec("main", "echo $mark"), "set");
}

#[apply(rootless_scenario)]
fn its_command_gives_way_to_a_rollback_a_discard_and_a_stop(rig: &Rig) {
    for (name, order) in [("a", "rollback a a@0"), ("b", "discard b"), ("c", "daemon stop")] {
        rig.run(&format!("new {name}"));
        let _client = Stalled::start(rig, &["exec", name, "yes"]);
        rig.run("gc");
        rig.run(order);
    }
}

#[apply(rootless_scenario)]
fn its_command_waits_for_it_and_none_of_the_output_is_lost(rig: &Rig) {
    rig.run("new main");
    let client = Stalled::start(rig, &["exec", "main", "head -c 12M /dev/zero"]);
    let pid = rig.await_process("main", "head -c");
    let is_blocked = || std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap().contains(") S ");
    await_that("the command is blocked", is_blocked);
    assert_eq!(client.finish(), (0, 12 << 20));
}

#[apply(rootless_scenario)]
fn gc_neither_waits_for_a_file_that_is_being_printed_nor_takes_it(rig: &Rig) {
    rig.run("new main");
    rig.exec("main", "head -c 12M /dev/urandom >big");
    let client = Stalled::start(rig, &["cat", "main", "big"]);
    rig.run("discard main");
    assert_eq!(rig.json("gc --keep 0")[0]["commits"], 2);
    assert_eq!(client.finish(), (0, 12 << 20));
    assert!(rig.json("gc --keep 0")[0]["after"]["steps"].as_u64().unwrap() < 100);
}

#[apply(rootless_scenario)]
fn a_run_and_a_watch_hold_nothing_up(rig: &Rig) {
    let model = Model::with_commands(&[]);
    let _run = Stalled::start(rig, &["run", "main", "--upstream", &model.url, "--", "yes"]);
    let _watch = Stalled::start(rig, &["watch", "main", "--json"]);
    let long = format!(": {}", "x".repeat(100_000));
    (0..3).for_each(|_| _ = rig.exec("main", &long));
    for order in ["gc", "pause main", "resume main", "rollback main main@1", "daemon stop"] {
        rig.run(order);
    }
}
