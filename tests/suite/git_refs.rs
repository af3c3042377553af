//! How `apply` and `merge` join repositories: refs, the index, hooks and settings.

use coppice_tests::*;

const ALL_OF_GIT: &str = "find .git -type f -exec cksum {} + | sort";

fn branch_with(rig: &Rig, host: &str, step: &str) {
    rig.repository("");
    rig.host(host);
    rig.run("new main");
    rig.exec("main", step);
}

#[apply(scenario)]
fn commits_arrive_and_the_status_is_the_branchs(rig: &Rig) {
    branch_with(rig, "", "echo 1 >>a; git mv b c; git commit -qam one; git tag -am tag v1; echo loose >>a; touch new");
    assert!(rig.told("apply main").contains("trunk moves to"));
    assert_eq!(rig.host(GIT_STATE), "one\ntrunk\n M a\n?? new");
    assert_eq!(rig.host("git describe; git log -1 --format=%s trunk@{1}"), "v1\nstart");
    assert_eq!(rig.host("find .git ! -user $(id -u)"), "");
    rig.fsck();
}

#[apply(rootless_scenario)]
fn head_follows_onto_a_new_branch_unless_the_user_has_moved_on(rig: &Rig) {
    branch_with(rig, "", "git checkout -qb fix/it; echo 1 >>a; git commit -qam one");
    rig.run("apply main");
    assert_eq!(rig.host(GIT_STATE), "one\nfix/it");
    rig.exec("main", "git checkout -qb other; echo 2 >>a; git commit -qam two");
    rig.host("echo mine >>b; git commit -qam mine");
    assert!(rig.told("apply main").contains("main is on other"));
    assert_eq!(rig.host(&format!("{GIT_STATE}; git log -1 --format=%s other")), "mine\nfix/it\n M a\ntwo");
    rig.fsck();
}

#[apply(rootless_scenario)]
fn after_a_rollback_only_the_branchs_own_commits_are_taken_back(rig: &Rig) {
    branch_with(rig, "", "echo first >f; git add f; git commit -qm first");
    rig.run("apply main");
    rig.host("git branch kept");
    rig.run("rollback main main@0");
    rig.exec("main", "echo second >f; git add f; git commit -qm second");
    rig.run("apply main");
    assert_eq!(rig.host(&format!("{GIT_STATE}; git show kept:f")), "second\ntrunk\nfirst");
    rig.host("git commit -qm mine --allow-empty");
    rig.run("apply main@0");
    assert_eq!(rig.host(GIT_STATE), "mine\ntrunk\n D f");
    rig.fsck();
}

#[apply(rootless_scenario)]
fn where_both_committed_the_files_are_joined_and_the_ref_is_named(rig: &Rig) {
    branch_with(rig, "git branch coppice-main-trunk/in-the-way", "sed -i 1s/.*/agent/ a; git commit -qam agent");
    rig.host("sed -i 9s/.*/user/ a; git commit -qam user");
    for subject in ["agent", "again"] {
        assert!(rig.told("apply main --on-conflict take").contains("the commits of main are on coppice-main-trunk-2"));
        assert_eq!(
            rig.host("git log -1 --format=%s coppice-main-trunk-2; sed -n '1p;$p' a"),
            format!("{subject}\nagent\nuser")
        );
        assert_eq!(rig.host(GIT_STATE), "user\ntrunk\n M a");
        rig.exec("main", "git commit -qm again --allow-empty");
    }
    rig.fsck();
}

#[apply(rootless_scenario)]
fn the_users_stash_tags_branches_and_commits_are_untouched(rig: &Rig) {
    branch_with(
        rig,
        "git tag v1; git branch gone; git branch other; echo mine >>a; git stash -q; git commit -qm mine --allow-empty",
        "git stash drop -q; git branch -qD gone; git commit -q --amend --allow-empty -m rewritten; git tag -f v1; git branch -f other
        git replace HEAD~ HEAD; git replace -d HEAD~; git update-ref refs/replace/$(git rev-parse HEAD) HEAD~; git update-ref refs/remotes/origin/x HEAD
        echo hers >>b; git stash -q",
    );
    let look = "git for-each-ref | grep -v coppice-; git stash list";
    let before = rig.host(look);
    let told = rig.told("apply main");
    assert_eq!(rig.host(look), before);
    assert_eq!(rig.host("git log --no-walk --format=%s coppice-main-{trunk,other,v1}"), "rewritten");
    assert!(told.contains("git stash apply coppice-main-stash"), "{told}");
    assert_eq!(rig.host("git stash apply -q coppice-main-stash; tail -n1 b"), "hers");
    rig.fsck();
}

#[apply(rootless_scenario)]
fn what_the_user_has_staged_stays_staged(rig: &Rig) {
    branch_with(rig, "", "sed -i 1s/.*/agent/ a; git commit -qam agent");
    rig.host("sed -i 9s/.*/staged/ a b; touch c; git add .; echo unstaged >>b; touch d; git add -N d");
    rig.run("apply main");
    assert_eq!(rig.host(GIT_STATE), "agent\ntrunk\nM  a\nMM b\nA  c\n A d");
    assert_eq!(rig.host("git diff --cached -U0 a | grep '^[-+][^-+]'"), "-9\n+staged");
    // This staged version is in no file, so it would be lost.
    rig.exec("main", "sed -i 5s/.*/agent/ b; git commit -qam more");
    rig.host("cp b ~/b; sed -i 5s/.*/only-staged/ b; git add b; cp ~/b b");
    assert!(rig.told("apply main").contains("you have staged another version of b"));
    assert_eq!(rig.host("git log -1 --format=%s; git show :b | sed -n 5p; sed -n 5p b"), "agent\nonly-staged\nagent");
    rig.fsck();
}

#[apply(rootless_scenario)]
fn an_edit_as_new_as_the_index_stays_visible(rig: &Rig) {
    branch_with(rig, "git config core.checkStat minimal", "echo 1 >>a; git commit -qam one");
    rig.host("touch -d '1 minute ago' ~/t; touch -r ~/t b; git add b; seq 9 | tac >b; touch -r ~/t b .git/index");
    rig.run("apply main");
    assert_eq!(rig.host("git status -s"), " M b");
}

#[apply(rootless_scenario)]
fn a_merge_that_is_under_way_is_not_disturbed(rig: &Rig) {
    branch_with(
        rig,
        "git checkout -qb side; echo side >>b; git commit -qam side; git checkout -q -",
        "echo 1 >>a; git commit -qam one",
    );
    rig.host("git merge -q --no-ff --no-commit side 2>&1");
    assert!(rig.told("apply main").contains("a merge is under way"));
    assert_eq!(rig.host("git commit -qm merged; git log -1 --format=%s HEAD^1; git status -s"), "start\n M a");
}

#[apply(rootless_scenario)]
fn no_file_that_git_would_run_or_read_arrives_however_it_is_named(rig: &Rig) {
    rig.repository("touch kept");
    for (number, (setup, options, file)) in [
        ("git config --global core.hooksPath hooks", "", "hooks/pre-commit"),
        ("git config --global core.hooksPath hooks; ln -s real hooks", "", "real/pre-commit"),
        ("git config core.hooksPath .husky/_", "", ".husky/pre-commit"),
        ("git config core.hooksPath web/hooks; mkdir web", "--dir web --only-dir", "hooks/pre-commit"),
        ("ln -s ../../check.sh .git/hooks/pre-commit", "", "check.sh"),
        ("rm -r .git/hooks; ln -s ../scripts .git/hooks", "", "scripts/pre-commit"),
        ("git config includeIf.onbranch:later.path ../later.conf", "", "later.conf"),
        ("git config include.path ../one.conf; git config -f one.conf include.path two.conf", "", "two.conf"),
        ("git config -f one.conf core.hooksPath deep; git config include.path ../one.conf", "", "deep/pre-push"),
        ("git init -q inner; git -C inner config core.hooksPath own", "", "inner/own/pre-commit"),
        ("mv ~/.gitconfig dotfile; ln -s $PWD/dotfile ~/.gitconfig", "", "dotfile"),
    ]
    .into_iter()
    .enumerate()
    {
        rig.host(&format!("{setup}; coppice new b{number} {options}"));
        rig.exec(
            &format!("b{number}"),
            &format!("mkdir -p $(dirname {file}); echo '#planted' >>{file}; touch work{number}"),
        );
        let told = rig.told(&format!("apply b{number}"));
        assert!(told.contains("git would run these") && told.contains(file), "{setup}: {told}");
        assert_eq!(rig.host(&format!("grep -rl planted . || :; find -name work{number} | wc -l")), "1", "{setup}");
    }
    rig.host("git config core.hooksPath by/hooks; coppice new link");
    rig.exec("link", "mkdir -p way/hooks; touch way/hooks/pre-commit; ln -s way by");
    assert!(rig.told("apply link").contains("overrides): by"));
}

#[apply(rootless_scenario)]
fn hooks_and_settings_that_run_programs_never_arrive(rig: &Rig) {
    rig.repository("mkdir .githooks; touch .githooks/README; git config core.hooksPath .githooks");
    rig.run("new main");
    rig.exec(
        "main",
        r#"git remote add up https://example.org/x; git remote add bad 'ext::touch ran'; git config alias.st '!touch ran'
        git clone -q . nested; git init -q --bare bare.git; cp -r bare.git plain; mkdir sub; echo 'gitdir: ../nested/.git/logs/x' >sub/.git
        mkdir nested/.git/logs/x; cp -r bare.git/{HEAD,config,objects,refs} nested/.git/logs/x
        for g in .git nested/.git bare.git plain; do git config -f $g/config core.fsmonitor 'touch ran'; done
        for h in .git/hooks nested/.git/hooks bare.git/hooks .githooks; do printf '#!/bin/sh\ntouch ran' | install /dev/stdin $h/post-commit; done"#,
    );
    let told = rig.told("apply main");
    for left_out in
        [".git/hooks/post-commit", ".githooks/post-commit", "alias.st", "core.fsmonitor", "remote.bad.url", "sub/.git"]
    {
        assert!(told.contains(left_out), "{left_out}: {told}");
    }
    assert_eq!(rig.host("grep -rl 'touch ran' . || :; git remote get-url up; ls -A sub"), "https://example.org/x");
    assert_eq!(rig.host(&format!("cd nested; git fsck; {GIT_STATE}")), "start\ntrunk");
    rig.run("apply main --take .githooks");
    rig.host("test -x .githooks/post-commit");
}

#[apply(rootless_scenario)]
fn a_repository_is_never_deleted(rig: &Rig) {
    branch_with(rig, "", "rm -rf .git; echo 1 >>a");
    let before = rig.host(ALL_OF_GIT);
    assert!(rig.told("apply main").contains("deleted .git, which stays"));
    assert_eq!(rig.host(ALL_OF_GIT), before);
    rig.exec("main", "git init -q; git add .; git commit -qm anew");
    assert!(rig.told("apply main").contains("coppice-main-trunk"));
    assert_eq!(rig.host(GIT_STATE), "start\ntrunk\n M a");
    rig.fsck();
}

#[apply(rootless_scenario)]
fn a_damaged_object_or_a_lock_refuses_it_whole(rig: &Rig) {
    branch_with(rig, "", "echo 1 >>a; git commit -qam one");
    rig.run("fork main bad");
    rig.exec("bad", r#"at() { git rev-parse $1 | sed 's|..|.git/objects/&/|'; }; cp -f $(at HEAD:b) $(at HEAD:a)"#);
    rig.host("touch .git/index.lock");
    let before = rig.host(&format!("{ALL_OF_GIT}; cat a"));
    rig.try_run("apply bad").fails(1, &["cannot join the repository .git", "--no-git"]);
    rig.try_run("apply main").fails(1, &["index.lock"]);
    assert_eq!(rig.host(&format!("{ALL_OF_GIT}; cat a")), before);
    rig.run("apply bad --no-git");
    assert_eq!(rig.host(&format!("rm .git/index.lock; {GIT_STATE}")), "start\ntrunk\n M a");
}

#[apply(rootless_scenario)]
fn a_repack_on_either_side_loses_and_doubles_nothing(rig: &Rig) {
    branch_with(
        rig,
        "git checkout -qb side; echo side >c; git add c; git commit -qm side; git checkout -q -",
        "git merge -q side; echo 1 >>a; git commit -qam one; git gc -q --prune=now",
    );
    rig.host("git branch -qD side; git reflog expire --expire=now --all; git gc -q --prune=now");
    rig.run("apply main");
    assert_eq!(rig.host(&format!("{GIT_STATE}; git count-objects -v | grep in-pack")), "one\ntrunk\nin-pack: 9");
    rig.fsck();
}

#[apply(scenario)]
fn a_merge_joins_repositories_as_an_apply_does(rig: &Rig) {
    branch_with(rig, "git gc -q", "git status -s");
    rig.run("fork main try -n 2");
    rig.exec("try-1", "echo 1 >>a; git commit -qam one; touch .git/hooks/pre-push");
    rig.exec("try-2", "echo 2 >>b; git commit -qam two; git gc -q --prune=now");
    assert!(rig.told("merge try-1 main").contains("pre-push"));
    assert_eq!(rig.exec("main", GIT_STATE), "one\ntrunk");
    assert!(rig.told("merge try-2 main --on-conflict take").contains("coppice-try-2-trunk"));
    let look = format!("git fsck --no-dangling; {GIT_STATE}; git log -1 --format=%s coppice-try-2-trunk");
    assert_eq!(rig.exec("main", &look), "one\ntrunk\n M b\ntwo");
    rig.run("apply main");
    assert_eq!(rig.host(&look), "one\ntrunk\n M b\ntwo");
    rig.run("replay main again --mask [0-9a-f]{7,}");
}

#[apply(rootless_scenario)]
fn a_second_fork_is_joined_with_the_first_or_replaces_it(rig: &Rig) {
    branch_with(rig, "", ":");
    rig.run("fork main try -n 3");
    rig.exec("try-1", "sed -i 1s/.*/one/ a; touch one; git add .; git commit -qm one");
    rig.exec("try-2", "sed -i 9s/.*/two/ a");
    rig.exec("try-3", "sed -i 1s/.*/three/ a; git commit -qam three");
    for branch in ["try-1", "try-2", "main"] {
        rig.run(&format!("apply {branch}"));
    }
    assert_eq!(rig.host("sed -n '1p;$p' a; sed -i 5s/.*/mine/ a"), "one\ntwo");
    rig.try_run("apply try-3").fails(1, &["\n  a", "--replace"]);
    rig.run("apply try-3 --replace");
    assert_eq!(rig.host(&format!("echo $(cat a) *; {GIT_STATE}")), "three 2 3 4 mine 6 7 8 9 a b\nthree\ntrunk\n M a");
    rig.run("apply try-2");
    assert_eq!(rig.host("tail -n1 a"), "two");
    rig.fsck();
}

#[apply(rootless_scenario)]
fn a_commit_of_the_users_that_came_through_another_history_is_not_taken_back(rig: &Rig) {
    branch_with(rig, "", ":");
    rig.host("git commit -qm mine --allow-empty; coppice new later");
    rig.exec("later", "echo 1 >>a; git commit -qam one");
    for line in ["merge later main", "apply main", "rollback main main@0", "apply main"] {
        rig.run(line);
    }
    assert_eq!(rig.host("git log --format=%s | grep -c mine"), "1");
}

#[apply(rootless_scenario)]
fn a_user_who_has_switched_branches_is_told_where_the_commits_are(rig: &Rig) {
    branch_with(rig, "git branch old", "echo 1 >>a; git commit -qam one");
    rig.host("git checkout -q old");
    assert!(rig.told("apply main").contains("you have left git's trunk"));
    assert_eq!(rig.host(&format!("{GIT_STATE}; git log -1 --format=%s trunk")), "start\nold\n M a\none");
}
