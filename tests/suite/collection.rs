//! What the store keeps, and what `gc` frees.

use std::sync::atomic::{AtomicBool, Ordering};

use coppice_tests::*;

fn stored_bytes(rig: &Rig) -> u64 {
    rig.json("gc --dry-run")[0]["before"]["steps"].as_u64().unwrap()
}

fn mebibytes_on_disk(rig: &Rig) -> u64 {
    rig.host("du -smc $COPPICE_HOME/{packs,layers} | tail -n 1 | cut -f1").parse().unwrap()
}

#[apply(rootless_scenario)]
fn a_small_edit_of_a_big_file_stores_little(rig: &Rig) {
    rig.run("new main");
    rig.exec("main", "head -c 30M /dev/urandom >big");
    for edit in
        ["echo x | dd of=big bs=1 seek=9M conv=notrunc", "echo more >>big", "cat - big <<<first >new; mv new big"]
    {
        let before = stored_bytes(rig);
        rig.exec("main", edit);
        assert!(stored_bytes(rig) - before < 1 << 20, "{edit}");
    }
}

#[apply(rootless_scenario)]
fn gc_keeps_what_was_abandoned_recently_and_then_frees_it(rig: &Rig) {
    rig.run("new main");
    rig.exec("main", "mark=first");
    let small = mebibytes_on_disk(rig);
    rig.exec("main", "head -c 20M /dev/urandom >big; mark=second");
    let abandoned = rig.id("main");
    rig.run("rollback main main@1");
    assert!(rig.run("gc").starts_with("Removed 0 commits"));
    rig.run(&format!("fork {abandoned} back"));
    assert_eq!(rig.exec("back", "echo $mark; wc -c <big"), "second\n20971520");
    rig.run("discard back");

    let foreseen = &rig.json("gc --keep 0 --dry-run")[0];
    assert!(mebibytes_on_disk(rig) >= small + 40);
    let done = &rig.json("gc --keep 0")[0];
    assert_eq!((&done["commits"], &foreseen["commits"]), (&2.into(), &2.into()));
    assert!(done["before"]["steps"].as_u64().unwrap() - done["after"]["steps"].as_u64().unwrap() > 20 << 20);
    assert!(mebibytes_on_disk(rig) <= small + 1);
    rig.try_run(&format!("fork {abandoned} back")).fails(1, &["no branch or commit"]);
    rig.run("verify");
    rig.in_every_copy(|branch| assert_eq!(rig.exec(branch, "echo $mark; ls"), "first"));
}

#[apply(rootless_scenario)]
fn gc_keeps_what_a_woken_branch_and_the_next_apply_build_on(rig: &Rig) {
    rig.run("new main");
    rig.exec("main", "echo applied >file");
    rig.run("apply main");
    rig.run("rollback main main@0");
    rig.exec("main", "{ sleep .1; mkdir d; echo between >d/gone; exec sleep 600; } &");
    rig.await_process("main", "sleep 600");
    rig.run("daemon stop");
    rig.exec("main", "rm d/gone");
    rig.run("gc --keep 0");
    rig.exec("main", "echo last >d/other");
    rig.run("apply main");
    assert_eq!(rig.host("find -type f"), "./d/other");
    rig.run("verify");
}

#[apply(rootless_scenario)]
fn everything_goes_with_the_last_branch_and_can_be_stored_again(rig: &Rig) {
    for _ in 0..2 {
        rig.run("new main");
        rig.exec("main", "sleep 600 & job=$!");
        rig.in_every_copy(|branch| _ = rig.exec(branch, "kill $job"));
        rig.run("verify");
        rig.run("discard main fork fork-of-fork from-disk");
        assert!(rig.json("gc --keep 0")[0]["after"]["steps"].as_u64().unwrap() < 100);
    }
}

/// Steps keep bringing back the very contents that `gc` is about to remove.
#[apply(rootless_scenario)]
fn gc_takes_nothing_from_work_that_runs_beside_it(rig: &Rig) {
    rig.run("new main");
    rig.exec("main", "mark=set");
    let is_done = AtomicBool::new(false);
    let work = |seed: u64| {
        let (mut random, name) = (fastrand::Rng::with_seed(seed), format!("worker-{seed}"));
        for _ in 0..12 {
            let count = 60_000 + random.u32(..2);
            rig.run(&format!("fork main {name}"));
            rig.exec(&name, &format!("mkdir d; seq {count} >d/numbers"));
            rig.run(&if random.bool() { format!("rollback {name} {name}") } else { format!("pause {name}") });
            rig.run(&format!("resume {name}"));
            assert_eq!(rig.exec(&name, "echo $mark $(wc -l <d/numbers)"), format!("set {count}"));
            assert_eq!(rig.run(&format!("cat {name} d/numbers")).lines().count(), count as usize);
            rig.run(&format!("discard {name}"));
        }
    };
    let removed = std::thread::scope(|scope| {
        let collector = scope.spawn(|| {
            let rounds = std::iter::repeat_with(|| rig.json("gc --keep 0")[0]["objects"].as_u64().unwrap());
            rounds.take_while(|_| !is_done.load(Ordering::SeqCst)).sum::<u64>()
        });
        let outcomes = [1, 2].map(|seed| scope.spawn(move || work(seed))).map(|worker| worker.join());
        is_done.store(true, Ordering::SeqCst);
        outcomes.into_iter().for_each(Result::unwrap);
        collector.join().unwrap()
    });
    assert!(removed > 0);
    rig.run("verify");
}

#[apply(rootless_scenario)]
fn gc_makes_room_on_a_full_disk(rig: &Rig) {
    let script = "coppice new main; coppice exec main 'mark=set'; coppice fork main big
        coppice exec big 'head -c 15M /dev/urandom >big'; coppice discard big; coppice gc
        ! cat /dev/zero >$DISK/filler; coppice gc --keep 0; coppice exec main 'head -c 4M /dev/urandom >new; echo $mark'";
    assert!(rig.host_with_disk("-t tmpfs -o size=80m tmpfs", script).ends_with("set"));
}

/// The agent's downloads are written to the store between steps, while `gc` retires the packs that they go to.
#[apply(rootless_scenario)]
fn gc_takes_nothing_from_an_agent_that_runs_beside_it(rig: &Rig) {
    let model = Model::start(|asked, line| line.respond(200, "", &format!("{} ", asked.number).repeat(1 << 19)));
    let download = "until [ -e enough ]; do curl -sS $OPENAI_BASE_URL/files/1 | cksum; done";
    rig.run("new keep");
    rig.try_with(&format!("run agent --detach --upstream {} -- bash -c _", model.url), &[download]).ok();
    for round in 1..=5 {
        rig.run("new junk");
        rig.exec("junk", "head -c 4M /dev/urandom >big");
        rig.run("discard junk");
        model.await_requests(2 * round);
        rig.run("gc --keep 0");
        rig.exec("keep", &format!("echo {round} >result"));
    }
    rig.exec("agent", "touch enough");
    rig.run("wait agent");
    rig.run("verify");
    let sizes = Vec::from_iter(rig.events("agent", "api_call").iter().map(|call| call["body"]["size"].as_u64()));
    assert!(sizes.len() == model.requests().len() && sizes.iter().all(|size| *size >= Some(1 << 20)), "{sizes:?}");
    rig.run("daemon stop");
    assert_eq!(rig.run("cat keep result"), "5");
}
