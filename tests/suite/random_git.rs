//! Random git operations on both sides never damage a repository, or lose anything of the user's.

use coppice_tests::*;

/// Set `COPPICE_TEST_SEEDS` to try more.
fn seeds() -> std::ops::Range<u32> {
    0..std::env::var("COPPICE_TEST_SEEDS").map_or(4, |count| count.parse().unwrap())
}

/// Runs a script on our side: the folder, or the branch that is merged into.
type Side<'a> = &'a dyn Fn(&str) -> String;

/// Returns whether it went through.
fn join(rig: &Rig, seed: u32, line: &str, (ours, theirs): (Side, &str)) -> bool {
    let tool = "python3 ~/tools/shuffle_git.py";
    let (before, their_head) = (ours(&format!("{tool} describe")), rig.exec(theirs, "git rev-parse HEAD"));
    let joined = rig.try_run(line);
    let after = ours(&format!("{tool} describe"));
    if joined.status != 0 {
        joined.fails(1, &["nothing was changed", "--on-conflict"]);
        assert_eq!(after, before, "seed {seed}: a refusal changed something");
        return false;
    }
    let faults = ours(&format!("{tool} compare {their_head} <<'END'\n{before}\nEND"));
    assert_eq!(faults, "", "seed {seed}: {line}: {joined}");
    true
}

fn start(rig: &Rig, seed: u32) -> impl Fn(&str, u32) -> String {
    rig.host("mkdir -p ~/tools; find . -mindepth 1 -delete");
    rig.add_program("shuffle_git.py");
    rig.host("mv shuffle_git.py ~/tools");
    rig.repository("seq 200 | tee a b c d >/dev/null");
    let shuffle = move |who: &str, round: u32| format!("python3 ~/tools/shuffle_git.py shuffle {who} {seed}.{round}");
    rig.host(&shuffle("user", 0));
    rig.run(&format!("new main{seed} --ro ../home/tools"));
    shuffle
}

#[apply(rootless_scenario)]
fn an_apply_loses_nothing(rig: &Rig) {
    let mut joined = 0;
    for seed in seeds() {
        let (shuffle, main) = (start(rig, seed), format!("main{seed}"));
        for round in 1..=3 {
            rig.exec(&main, &shuffle("agent", round));
            rig.host(&shuffle("user", round));
            let side = (&(|script: &str| rig.host(script)) as Side, &*main);
            if join(rig, seed, &format!("apply {main}"), side)
                || join(rig, seed, &format!("apply {main} --on-conflict keep"), side)
            {
                joined += 1;
            }
            match (seed + round) % 4 {
                0 => _ = rig.run(&format!("rollback {main} {main}@0")),
                1 => _ = rig.run(&format!("sync {main} --on-conflict take")),
                _ => {}
            }
            rig.exec(&main, "git fsck");
        }
    }
    assert_eq!(joined, 3 * seeds().len());
}

#[apply(rootless_scenario)]
fn a_merge_loses_nothing(rig: &Rig) {
    for seed in seeds() {
        let (shuffle, main, other) = (start(rig, seed), format!("main{seed}"), format!("other{seed}"));
        rig.run(&format!("fork {main} {other}"));
        for round in 1..=2 {
            rig.exec(&other, &shuffle("agent", round));
            rig.exec(&main, &shuffle("peer", round));
            let (side, line) =
                ((&(|script: &str| rig.exec(&main, script)) as Side, &*other), format!("merge {other} {main}"));
            assert!(join(rig, seed, &line, side) || join(rig, seed, &format!("{line} --on-conflict keep"), side));
        }
    }
}
