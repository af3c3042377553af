//! `apply --branch`.

use coppice_tests::*;

#[apply(scenario)]
fn it_has_the_commits_and_the_rest_and_nothing_of_the_users_moves(rig: &Rig) {
    rig.repository("printf 'out\\n' >.gitignore; echo '*.txt text' >.gitattributes; mkdir d; touch d/f to-folder");
    rig.host("touch my-notes; coppice new main; echo mine >>b; git add b");
    rig.exec(
        "main",
        r"echo 1 >>a; echo 1 >>b; git commit -qam first; seq 9 >b; rm -r d to-folder; mkdir out to-folder; touch out/x d to-folder/f $'odd\n\xff'
        printf 'x\r\n' >crlf.txt; ln -s a link; chmod +x a",
    );
    let look = "cksum .git/index .git/HEAD a b; ls -A; git for-each-ref | grep -v review";
    let before = rig.host(look);
    assert!(rig.try_with("apply main --branch review/x -m _", &["The $(rest)"]).ok().contains("with 2 commits"));
    assert_eq!(rig.host(look), before);
    assert_eq!(rig.host("git log --format='%an %s' review/x"), "Ada The $(rest)\nAda first\nAda start");
    assert_eq!(
        rig.host("git ls-tree -r --format='%(objectmode) %(objectsize) %(path)' review/x | grep -v ' .git'"),
        "100755 20 a\n100644 18 b\n100644 2 crlf.txt\n100644 0 d\n120000 1 link\n100644 0 \"odd\\n\\377\"\n100644 0 to-folder/f"
    );
    rig.fsck();
}

#[apply(rootless_scenario)]
fn once_it_is_merged_the_agents_next_edits_of_the_same_lines_follow(rig: &Rig) {
    rig.repository("echo out >.gitignore");
    let ways = ["merge -q --no-edit NAME", "merge -q --squash NAME; git commit -qm squashed", "cherry-pick ..NAME"];
    for (number, (way, then)) in ways.iter().flat_map(|way| [(way, "apply"), (way, "sync")]).enumerate() {
        let name = &format!("b{number}");
        rig.host(&format!("rm -rf out; coppice new {name}"));
        rig.exec(name, &format!("echo {name} >>b; git commit -qam one; echo {name}-first >a; mkdir out; touch out/o"));
        rig.run(&format!("apply {name} --branch {name}"));
        rig.exec(name, &format!("echo {name}-second >a"));
        rig.host(&format!("touch {name}; git add {name}; git commit -qm other; git {}", way.replace("NAME", name)));
        rig.run(&format!("{then} {name}"));
        assert_eq!(rig.exec(name, "cat a out/o"), format!("{name}-second"), "{way}");
        rig.run(&format!("apply {name}"));
        assert_eq!(rig.host("cat a out/o; git status -s"), format!("{name}-second\n M a"), "{way}, {then}");
        rig.host("git commit -qam rest");
    }
    rig.fsck();
}

#[apply(rootless_scenario)]
fn one_that_is_not_merged_changes_nothing_and_the_next_builds_on_one_that_is(rig: &Rig) {
    rig.repository("");
    rig.run("new main");
    rig.exec("main", "echo first | tee a b");
    rig.host("coppice apply main --branch one; git checkout -q one; coppice apply main --dry-run; git checkout -q -");
    rig.host("touch c; coppice sync main; rm c; coppice sync main");
    assert_eq!(rig.exec("main", "cat a; echo second >a; git checkout -q b"), "first");
    rig.host("git merge -q --no-ff -m merged one; coppice apply main --branch two; git merge -q --no-ff -m merged two");
    assert_eq!(rig.host("cat a; wc -l <b"), "second\n9");
    rig.try_run("apply main --branch again").fails(1, &["no change"]);
    rig.exec("main", "echo third >a; git commit -qam third");
    rig.host("coppice apply main --branch three; git merge -q --no-ff -m merged three");
    assert_eq!(rig.host("cat a; git log --format=%s | grep -c third"), "third\n1");
    for line in ["apply main", "gc --keep 0", "verify", "log --graph"] {
        rig.run(line);
    }
}

#[apply(rootless_scenario)]
fn what_cannot_be_a_branch_is_refused(rig: &Rig) {
    rig.run("new plain");
    rig.try_run("apply plain --branch x").fails(1, &["not a git repository"]);
    rig.repository("");
    rig.run("new main");
    rig.try_run("apply main --branch x").fails(1, &["no commit and no change"]);
    rig.exec("main", "echo 1 >>a; git commit -qam one");
    rig.try_run("apply main --branch trunk").fails(1, &["there already"]);
    for name in ["a..b", "--branch=-f", "HEAD"] {
        let line =
            if name.starts_with('-') { format!("apply main {name}") } else { format!("apply main --branch {name}") };
        rig.try_run(&line).fails(2, &["can't be the name"]);
    }
    assert_eq!(column(&rig.json("apply main --branch x"), "commit"), [rig.exec("main", "git rev-parse HEAD")]);
}

#[apply(rootless_scenario)]
fn what_the_user_changes_after_a_squash_stays(rig: &Rig) {
    rig.repository("");
    for (name, then) in [("one", "coppice sync one"), ("two", ":")] {
        rig.run(&format!("new {name}"));
        rig.exec(name, &format!("sed -i 's/^2$/bug/' a; echo {name} | tee -a b >new"));
        rig.host(&format!(
            "coppice apply {name} --branch {name}; git merge -q --squash {name}; git commit -qm squashed
            sed -i s/bug/2/ a; git rm -q new; git commit -qam fixed; {then}"
        ));
        rig.exec(name, "echo more >>b");
        rig.run(&format!("apply {name}"));
        assert_eq!(rig.host("git status -s; git commit -qam more"), " M b", "{name}");
    }
}

#[apply(rootless_scenario)]
fn it_brings_no_hook_unless_that_is_taken(rig: &Rig) {
    rig.repository("mkdir hooks; touch hooks/README; git config core.hooksPath hooks");
    rig.run("new main");
    rig.exec("main", "echo 1 >>a; printf '#!/bin/sh\\ntouch ~/ran' | install /dev/stdin hooks/post-checkout");
    assert!(rig.told("apply main --branch one").contains("overrides): hooks/post-checkout"));
    rig.host("git checkout -q one; test ! -e ~/ran; git checkout -q trunk; git merge -q one; coppice sync main");
    rig.exec("main", "git add hooks; git commit -qm hook");
    rig.try_run("apply main --branch two").fails(1, &["hooks/post-checkout", "--take"]);
    assert_eq!(rig.host("git branch --list two"), "");
    rig.host("coppice apply main --branch two --take hooks; git cat-file -e two:hooks/post-checkout");
}

#[apply(rootless_scenario)]
fn it_has_none_of_the_users_own_edits_and_moves_forward_with_the_work(rig: &Rig) {
    rig.repository("touch c");
    rig.run("new main");
    rig.exec("main", "echo agent >>a");
    rig.host("echo private >notes; echo user | tee -a b c; git commit -qm c c; echo again >>c; coppice sync main");
    rig.run("apply main --branch review");
    assert_eq!(rig.host("git diff --name-only trunk review"), "a");
    let first = rig.host("git rev-parse review");
    rig.try_run("apply main --branch review").fails(1, &["no change"]);
    rig.exec("main", "git checkout -q a; touch d");
    rig.run("apply main --branch review");
    assert_eq!(rig.host("git diff --name-only trunk review; git rev-parse review~"), format!("d\n{first}"));
    rig.exec("main", "touch e");
    rig.host("git worktree add -q ~/other review");
    rig.try_run("apply main --branch review").fails(1, &["is checked out"]);
}

#[apply(rootless_scenario)]
fn one_that_the_user_has_merged_and_deleted_stays_deleted(rig: &Rig) {
    rig.repository("");
    rig.run("new main");
    rig.exec("main", "echo agent >>a; git commit -qam agent");
    rig.host(
        "echo user >>b; git commit -qam user; coppice sync main; coppice apply main --branch one; git merge -q one",
    );
    rig.exec("main", "echo more >>a");
    rig.host("coppice sync main; git branch -qD one; coppice apply main");
    assert_eq!(rig.host("git branch --list one; git status -s"), " M a");
}
