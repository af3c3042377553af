//! `demo`, the first command that a newcomer runs.

use coppice_tests::*;

#[apply(scenario)]
fn the_demo_finds_the_one_right_fix_forks_an_agent_and_leaves_nothing_behind(rig: &mut Rig) {
    rig.env.insert("TMPDIR", rig.home.clone().into());
    let story = rig.run("demo");
    assert_eq!([": right", ": wrong"].map(|verdict| story.matches(verdict).count()), [1, 2], "{story}");
    assert!(story.contains(r#"is now {"chai""#), "{story}");
    assert!(story.contains("Done: 0 orders") && story.ends_with("Done: 3 orders worth 15."), "{story}");
    assert_eq!(rig.host("find . ~ -mindepth 1"), "");
    assert!(!rig.store.exists());
}

#[apply(rootless_scenario)]
fn the_demo_runs_where_only_the_store_can_hold_branches(rig: &Rig) {
    let container = "mkdir -p ~/{lower,upper,work,tmp}; export TMPDIR=~/tmp
        mount -t overlay none ~/tmp -o userxattr,lowerdir=$HOME/lower,upperdir=$HOME/upper,workdir=$HOME/work";
    let script = "coppice demo | tail -n 1; find ~/tmp $COPPICE_HOME -mindepth 1";
    assert_eq!(rig.host_apart("--mount", container, script).trim(), "Done: 3 orders worth 15.");
}
