//! People edit while an agent works: `sync` and `checkout`.

use coppice_tests::*;

#[apply(scenario)]
fn edits_and_commits_come_into_the_running_branch(rig: &Rig) {
    rig.repository("");
    rig.host("git branch old; coppice new main");
    rig.exec("main", "sed -i 1s/.*/agent/ a; KEPT=alive");
    assert!(rig.json("sync main")[0]["step"].is_null());
    rig.host("sed -i 9s/.*/user/ a; git rm -q b; git commit -qam user; git branch -qD old; touch new");
    assert!(rig.run("sync main --dry-run").ends_with("Would sync 3 changes"));
    assert!(rig.run("sync main").ends_with("as main@2"));
    assert_eq!(
        rig.exec("main", &format!("sed -n '1p;$p' a; echo $KEPT; {GIT_STATE}; git branch | wc -l")),
        "agent\nuser\nalive\nuser\ntrunk\n M a\n?? new\n1"
    );
    assert_eq!(rig.run("diff main --name-status"), "M\ta");
    rig.host("sed -i 9s/.*/later/ a; rm new");
    rig.exec("main", "git commit -qam agent");
    rig.run("apply main");
    assert_eq!(rig.host(&format!("sed -n '1p;$p' a; {GIT_STATE}")), "agent\nlater\nagent\ntrunk\n M a");
    rig.host("sed -i 1s/.*/mended/ a");
    rig.run("sync main");
    assert_eq!(rig.exec("main", "sed -n '1p;$p' a; ls"), "mended\nlater\na");
    for line in ["gc --keep 0", "verify", "log --graph", "replay main again --mask [0-9a-f]{7,}"] {
        rig.run(line);
    }
    rig.run("push main ../remote");
    let elsewhere = "export COPPICE_HOME=~/other; trap 'coppice daemon stop' EXIT; coppice pull ../remote main >&2; coppice exec main 'head -n1 a'";
    assert_eq!(rig.host(elsewhere), "mended");
    rig.fsck();
}

#[apply(rootless_scenario)]
fn a_rollback_past_a_sync_takes_back_none_of_the_users_work(rig: &Rig) {
    rig.repository("");
    rig.run("new main");
    rig.exec("main", "echo first >>a");
    rig.host("echo user >>b; git commit -qam user; touch new");
    rig.run("sync main");
    rig.exec("main", "echo second >>a; git commit -qam second");
    rig.run("apply main");
    rig.run("rollback main main@1");
    rig.run("apply main");
    assert_eq!(rig.host("tail -qn1 a b; ls; git log --format=%s | grep -c user"), "first\nuser\na\nb\nnew\n1");
    rig.run("sync main");
    assert_eq!(rig.exec("main", "tail -qn1 a b; ls"), "first\nuser\na\nb\nnew");
}

#[apply(rootless_scenario)]
fn what_a_sync_leaves_out_is_not_written_back_over_the_users(rig: &Rig) {
    rig.repository(
        "mkdir tests out; echo old | tee tests/t out/o .env secret >/dev/null; printf 'out\\n.env\\n' >.gitignore",
    );
    rig.run("new main --ro tests --hide secret");
    rig.exec("main", "echo agent | tee out/o .env a");
    rig.host("echo user | tee tests/t out/o .env secret a");
    rig.try_run("sync main").fails(1, &["\n  a\n", "take (yours)"]);
    let told = rig.told("sync main --take a");
    assert!(told.contains("tests/t") && told.contains(": out"), "{told}");
    assert_eq!(rig.exec("main", "cat tests/t out/o .env a"), "old\nagent\nuser\nuser");
    rig.run("apply main");
    assert_eq!(rig.host("cat tests/t out/o .env secret a | uniq"), "user");
}

#[apply(rootless_scenario)]
fn a_checkout_is_a_copy_that_runs_nothing(rig: &Rig) {
    rig.repository("echo key >secret; echo secret >.gitignore");
    rig.run("new main --hide secret");
    rig.exec("main", "echo 1 >>a; git commit -qam one; echo 2 >>b; git config core.fsmonitor 'touch ran'");
    rig.host("coppice checkout main ~/view/now; coppice checkout main@0 ~/start");
    assert_eq!(
        rig.host(&format!("cd ~/view/now; git fsck; {GIT_STATE}; ls; cd ~/start; {GIT_STATE}")),
        "one\ntrunk\n M b\na\nb\nstart\ntrunk"
    );
    rig.try_run("checkout main ../home").fails(1, &["not empty"]);
    rig.try_run("checkout main inside").fails(2, &["outside the project"]);
    rig.try_run("checkout main@0 ../new --follow").fails(2, &["only a branch"]);
}

#[apply(scenario)]
fn a_followed_folder_keeps_up_both_ways(rig: &Rig) {
    rig.repository("mkdir ro; echo old >ro/f; echo target >.gitignore");
    rig.run("new main --ro ro");
    let following = Running::start(&mut rig.coppice(&["checkout", "main", "../view", "--follow"]));
    let await_view =
        |test: &str| rig.host(&format!("{}; cd ../view; {}", eventually("[ -e ../view/a ]"), eventually(test)));
    rig.exec("main", "sed -i 1s/.*/agent/ a; git commit -qam agent; mkdir -p d/e; touch d/e/f");
    await_view("[ -e d/e/f -a \"$(git log -1 --format=%s)\" = agent ]");
    rig.host("cd ../view; mkdir target; touch target/junk; echo mine >ro/f; rm -r d; sed -i 9s/.*/user/ a; touch last");
    await_that("the branch has the edits", || rig.try_run("cat main last").status == 0);
    assert_eq!(rig.exec("main", "sed -n '1p;$p' a; cat ro/f; ls; rm b"), "agent\nuser\nold\na\nb\nlast\nro");
    await_view("[ ! -e b ]");
    for line in ["gc --keep 0", "replay main again --mask [0-9a-f]{7,}", "push main ../remote"] {
        rig.run(line);
    }
    rig.host("export COPPICE_HOME=~/other; trap 'coppice daemon stop' EXIT; coppice pull ../remote main; coppice cat main last; coppice verify");
    rig.run("rollback main main@0");
    await_view("[ -e b -a ! -e last -a \"$(git log -1 --format=%s)\" = start ]");
    rig.run("discard main");
    following.finish().fails(1, &["ro/f is read-only", "no branch"]);
    assert_eq!(rig.host("git status -s"), "");
}

#[apply(rootless_scenario)]
fn a_git_branch_that_a_sync_could_not_follow_stays_checked_out(rig: &Rig) {
    rig.repository("");
    rig.run("new main");
    rig.exec("main", "echo agent >>a; git commit -qam agent");
    rig.host("git checkout -qb feature; echo user >>b; git commit -qam user");
    rig.run("sync main");
    assert_eq!(rig.exec("main", GIT_STATE), "agent\ntrunk\n M b");
    rig.run("apply main");
    assert_eq!(rig.host(&format!("{GIT_STATE}; git log -1 --format=%s trunk")), "user\nfeature\n M a\nagent");
}

#[apply(rootless_scenario)]
fn what_an_apply_leaves_out_stays_due_and_no_sync_erases_it(rig: &Rig) {
    rig.repository("mkdir build .husky; echo old | tee build/o .husky/h .env >/dev/null; printf 'build\\n.env\\n' >.gitignore; git config core.hooksPath .husky");
    rig.run("new main");
    rig.exec("main", "echo agent | tee build/o .husky/h; rm .env; echo 1 >>a; git commit -qm one a");
    rig.host("touch build/mine");
    assert!(rig.told("apply main --no-git").contains("are yours and stay (--take PATH overrides): .env"));
    rig.host("echo user >>b");
    rig.run("sync main");
    assert_eq!(rig.exec("main", "cat build/o .husky/h; ls build; test ! -e .env && echo 2 >>a"), "agent\nagent\no");
    assert_eq!(rig.host("cat build/o .husky/h .env | uniq"), "old");
    assert!(!rig.told("apply main --take build --take .husky --keep .env").contains("warning"));
    assert_eq!(rig.host("cat build/o .husky/h .env; git log -1 --format=%s"), "agent\nagent\nold\none");
    rig.exec("main", "echo 3 >>a");
    assert_eq!(rig.told("apply main"), "");
    for line in ["gc --keep 0", "verify", "log --graph"] {
        rig.run(line);
    }
}

#[apply(rootless_scenario)]
fn what_was_left_out_of_one_fork_stays_due_after_another_is_applied(rig: &Rig) {
    rig.repository("mkdir hooks; echo old >hooks/h; git config core.hooksPath hooks");
    rig.run("new main");
    rig.exec("main", "echo agent >hooks/h");
    rig.run("apply main");
    rig.run("fork main other");
    rig.exec("other", "echo 1 >>a");
    assert!(rig.told("apply other").contains("hooks/h"));
    rig.host("echo user >>b; coppice sync main");
    assert_eq!(rig.exec("main", "cat hooks/h; tail -qn1 a b"), "agent\n1\nuser");
    rig.run("apply main --take hooks");
    assert_eq!(rig.host("cat hooks/h"), "agent");
    rig.host("echo user >hooks/h; coppice sync main");
    assert_eq!(rig.exec("main", "cat hooks/h"), "user");
}

#[apply(rootless_scenario)]
fn where_both_committed_the_branch_keeps_its_commits_and_a_git_branch_merges_the_users(rig: &Rig) {
    rig.repository("touch fixed");
    rig.run("new main --ro fixed");
    rig.exec("main", "echo agent >>a; git commit -qam agent");
    rig.host("echo user | tee -a b fixed; git commit -qam user");
    rig.run("apply main");
    rig.run("sync main");
    assert_eq!(rig.exec("main", GIT_STATE), "agent\ntrunk\n M b");
    rig.run("apply main --branch review");
    assert_eq!(rig.host("git diff --name-only trunk...review; git log -1 --format=%s review^"), "a\nagent");
    rig.exec("main", "git checkout -qb clash HEAD~; echo clash >>a; git commit -qam clash; git rebase trunk || :");
    rig.try_run("apply main --branch half").fails(1, &["middle of a rebase"]);
}

#[apply(rootless_scenario)]
fn a_rollback_past_a_sync_takes_back_the_branchs_work_or_conflicts(rig: &Rig) {
    rig.repository("");
    rig.host("coppice new main; echo user >>b; git commit -qam user; coppice sync main");
    rig.exec("main", "echo agent >>a; git commit -qam agent");
    for line in ["apply main", "rollback main main@0", "apply main"] {
        rig.run(line);
    }
    assert_eq!(rig.host(GIT_STATE), "user\ntrunk");
    rig.host("coppice new lines; for i in 1 2; do coppice exec lines \"echo A$i >>a\"; coppice apply lines; echo H$i >>a; coppice sync lines; done");
    rig.run("rollback lines lines@1");
    rig.try_run("apply lines").fails(1, &["\n  a\n"]);
}
