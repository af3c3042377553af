//! `merge`, and `apply` where it joins two edits. The rules for each path are tested in `trace`.

use coppice_tests::*;

const LIST: &str = "find . -mindepth 1 -printf '%p %y %m %l\\n' | sort; grep -r . | sort";

fn start(rig: &Rig, options: &str) {
    rig.write("lines", "1\n2\n3\n4\n5\n6\n7\n");
    ["script", "gone", "old/deep/a", "swap/a", "flat"].iter().for_each(|path| rig.write(path, "old\n"));
    rig.host("ln -s lines link");
    rig.run(&format!("new main {options}"));
    rig.run("fork main side");
}

#[apply(scenario)]
fn a_merge_gives_what_both_edits_in_turn_would_and_the_processes_live_on(rig: &Rig) {
    start(rig, "");
    let theirs =
        "sed -i 1s/.*/top/ lines; chmod +x script; rm -r gone old swap flat; ln -sf script link; echo new >swap
        mkdir -p flat/in empty; echo new >flat/in/a; ln flat/in/a twin; mkfifo pipe; chmod 2750 empty; echo é >'a b'";
    let ours = "sed -i 7s/.*/end/ lines; echo ours >>script; echo ours >own";
    rig.run("fork main both");
    rig.exec("side", &format!("{theirs}; touch ~/home /tmp/scratch; sleep 601 &"));
    let job = rig.exec("main", &format!("{ours}; exec 3<gone; x=1; sleep 600 & echo $!"));
    let wanted = rig.exec("both", &format!("{theirs}; {ours}; {LIST}"));

    assert!(rig.run("merge side main --dry-run").contains("M\tlines\n"));
    assert!(rig.run("merge side main").ends_with("of side as main@2"));
    assert_eq!(rig.json("log main")[2]["parents"][1], rig.id("side"));
    rig.run("fork main fork");
    for branch in ["main", "fork"] {
        assert_eq!(rig.exec(branch, LIST), wanted);
        let rest = "test twin -ef flat/in/a && ls -A ~ /tmp | grep -c 'home$\\|scratch\\|apply'; echo $x; cat <&3; pgrep sleep";
        assert_eq!(rig.exec(branch, rest), format!("2\n1\nold\n{job}"));
    }
    assert_eq!(rig.run("merge side main"), "main already has all of side");
    rig.run("discard side");
    rig.run("gc --keep 0");
    rig.run("replay main@2 again");
    assert_eq!(rig.exec("again", LIST), wanted);
}

#[apply(rootless_scenario)]
fn a_conflict_changes_nothing_and_lists_its_paths(rig: &Rig) {
    start(rig, "");
    rig.exec("side", "sed -i 1s/.*/theirs/ lines; rm gone; printf 'a\\0' >binary; ln -sf a link; echo new >clean");
    rig.exec("main", "sed -i 1s/.*/ours/ lines; echo more >>gone; printf 'b\\0' >binary; ln -sf b link");
    let before = rig.exec("main", LIST);
    rig.try_run("merge side main")
        .fails(1, &["nothing was changed", ":\n  binary\n  gone\n  lines\n  link\n", "--on-conflict"]);
    assert_eq!((rig.json("log main").len(), rig.exec("main", LIST)), (3, before));

    for (side, wanted) in [("keep", "new\nours\nb\ngone"), ("take", "new\ntheirs\na")] {
        rig.run(&format!("fork main {side} --paused"));
        rig.run(&format!("merge side {side} --on-conflict {side}"));
        rig.run(&format!("resume {side}"));
        assert_eq!(rig.exec(side, "cat clean; head -1 lines; readlink link; ls gone 2>&- || :"), wanted);
    }
    rig.host("mkdir ../elsewhere; coppice new elsewhere --dir ../elsewhere");
    rig.try_run("merge elsewhere main").fails(1, &["another project"]);
}

#[apply(scenario)]
fn a_paused_branchs_processes_do_nothing_before_a_merge_is_written(rig: &Rig) {
    start(rig, "");
    rig.exec("side", "echo new >word");
    // It leaves a dot for each look at the old files. One look may be under way when it is paused.
    let watcher = "while not os.path.exists('word'): os.write(1, b'.')\nopen('done', 'w')";
    rig.exec("main", &format!("python3 -c \"import os\n{watcher}\" >/tmp/looks & until [ -s /tmp/looks ]; do :; done"));
    rig.run("pause main");
    let looks = rig.run("cat main /tmp/looks").len();
    rig.run("merge side main --dry-run");
    assert_eq!(rig.run("cat main /tmp/looks").len(), looks);
    rig.run("merge side main");
    rig.run("resume main");
    let after: usize = rig.exec("main", "until [ -e done ]; do sleep 0.01; done; wc -c </tmp/looks").parse().unwrap();
    assert!(after <= looks + 1, "{after} looks, and {looks} before the merge");
}

#[apply(rootless_scenario)]
fn work_since_the_last_step_is_merged_too(rig: &Rig) {
    start(rig, "");
    rig.exec("side", "sed -i 1s/.*/top/ lines");
    rig.exec("main", "(sleep 600; echo job >>lines; exec sleep 601) &");
    rig.host(&format!("kill {}", rig.await_process("main", "sleep 600")));
    rig.await_process("main", "sleep 601");
    rig.run("merge side main");
    assert_eq!(rig.exec("main", "sed -n '1p;$p' lines"), "top\njob");

    rig.exec("side", "echo more >>script");
    rig.exec("main", "exec 3>>script");
    assert!(rig.try_run("merge side main").stderr.contains("script, and keeps the old file"));
}

#[apply(rootless_scenario)]
fn branches_that_merge_again_or_crosswise_start_from_what_they_share(rig: &Rig) {
    start(rig, "");
    rig.exec("side", "sed -i 1s/.*/side/ lines");
    rig.exec("main", "sed -i 7s/.*/main/ lines");
    rig.run("merge side main");
    rig.run("merge main@1 side");
    // With either of the two common steps as the base, one of these would be lost or conflict.
    rig.exec("side", "sed -i 7s/.*/7/ lines");
    rig.exec("main", "sed -i 1s/.*/1/ lines");
    rig.run("merge side main");
    assert_eq!(rig.run("diff main"), "");

    rig.run("new apart");
    for word in ["one", "two"] {
        rig.exec("apart", &format!("sed -i 4s/.*/{word}/ lines"));
        rig.run("merge apart main");
        assert_eq!(rig.exec("main", "sed -n 4p lines"), word);
    }
}

#[apply(scenario)]
fn the_hosts_files_are_the_base_outside_the_project(rig: &Rig) {
    rig.host("cd; seq 7 >rc; mkdir -p gone/deep fresh; touch gone/deep/a gone/b fresh/a single");
    start(rig, &format!("--rw {}", rig.home.display()));
    rig.exec("side", "cd; sed -i 1s/.*/top/ rc; rm -r gone fresh single; mkdir fresh; touch fresh/b");
    rig.exec("main", "cd; sed -i 7s/.*/end/ rc");
    rig.run("merge side main");
    rig.run("fork main fork");
    assert_eq!(rig.exec("fork", "find * | sort; sed -n '1p;$p' rc"), "fresh\nfresh/b\nrc\ntop\nend");
    assert_eq!(rig.host("ls ~"), "fresh\ngone\nrc\nsingle");

    rig.exec("side", "echo theirs >/tmp/log; touch $OLDPWD/wanted");
    rig.exec("main", "echo ours >/tmp/log");
    rig.try_run("merge side main").fails(1, &["/tmp/log", "--project-only"]);
    assert_eq!(rig.run("merge side main --project-only"), "A\twanted\nMerged 1 change of side as main@4");
}

#[apply(rootless_scenario)]
fn a_merge_never_follows_a_link_and_writes_across_mounts(rig: &Rig) {
    start(rig, "--rw old --rw swap");
    rig.exec("side", "touch old/deep/b swap/b");
    rig.exec("main", "rm -r old/deep; ln -s /tmp old/deep");
    rig.try_run("merge side main").fails(1, &["old/deep/b"]);
    rig.exec("main", "rm old/deep");
    rig.run("merge side main");
    assert_eq!(rig.exec("main", "find old swap /tmp -mindepth 1 | sort"), "old/deep\nold/deep/b\nswap/a\nswap/b");
}

#[apply(rootless_scenario)]
fn a_running_agent_goes_on_with_the_merged_files(rig: &Rig) {
    let model = Model::with_commands(&["until test -e gift; do sleep .02; done; cat gift >work"]);
    rig.try_record(&model, "main --detach -- python3 agent.py").ok();
    rig.await_process("main", "until test");
    rig.run("new side");
    rig.exec("side", "echo given >gift");
    rig.run("merge side main");
    rig.run("wait main");
    assert_eq!(rig.run("cat main work"), "given");
}

#[apply(rootless_scenario)]
fn apply_joins_a_branchs_edit_with_the_users(rig: &Rig) {
    rig.write("lines", "é\r\n2\r\n3\r\n4");
    rig.run("new main");
    rig.exec("main", "sed -i 1s/é/top/ lines; chmod +x lines");
    rig.host("sed -i 4s/4/end/ lines");
    rig.run("apply main");
    assert_eq!(rig.host("test -x lines; cat lines"), "top\r\n2\r\n3\r\nend");
    rig.run("apply main@0");
    assert_eq!(rig.host("test ! -x lines; cat lines"), "é\r\n2\r\n3\r\nend");
}

#[apply(rootless_scenario)]
fn merging_back_takes_only_the_other_sides_own_work(rig: &Rig) {
    rig.host("echo 1 >f; echo secret >.env; coppice new a --hide .env; echo 2 >f; echo mine >notes; coppice new b");
    rig.exec("b", "touch b ~/installed");
    rig.run("merge b a --project-only");
    rig.exec("a", "touch a");
    assert_eq!(rig.run("merge a b"), "A\ta\nMerged 1 change of a as b@2");
    assert_eq!(rig.run("merge b a"), format!("A\t{}/installed\nMerged 1 change of b as a@3", rig.home.display()));
}

#[apply(rootless_scenario)]
fn apply_keeps_a_users_revert_and_follows_a_merge(rig: &Rig) {
    start(rig, "");
    for command in ["echo new >script", "echo new >gone; touch x"] {
        rig.exec("side", command);
        rig.run("apply side");
    }
    rig.host("echo old >gone");
    rig.try_with("exec side --undo true _", &["rm x; touch y"]).ok();
    rig.exec("main", ":");
    rig.run("merge side main");
    assert_eq!(rig.run("apply main"), "D\tx\nA\ty\nApplied 2 changes");
    assert!(rig.run("rollback main main@1").contains("only a rollback of side undoes it"));
}
