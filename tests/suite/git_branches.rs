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
