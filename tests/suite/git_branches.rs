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
