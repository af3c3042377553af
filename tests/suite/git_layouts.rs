//! Repositories as people really have them: subfolders, work trees, submodules, LFS, signing and hidden files.

use coppice_tests::*;

#[apply(scenario)]
fn started_in_a_subfolder_the_project_is_the_repository(rig: &Rig) {
    rig.repository("mkdir web out; echo 1 | tee web/f web/.env >/dev/null; echo out >.gitignore");
    rig.host("cd web; coppice new main --hide .env; coppice new narrow --only-dir; cd ../out; coppice new ignored");
    assert_eq!(rig.exec("main", "basename $PWD; echo 2 | tee -a f >>../a; git commit -qam two"), "web");
    assert_eq!(rig.run("cat main f"), rig.run("cat main web/f"));
    rig.run("apply main");
    assert_eq!(rig.host(&format!("{GIT_STATE}; tail -qn1 a web/f web/.env")), "two\ntrunk\n2\n2\n1");
    let project = |branch| column(&rig.json(&format!("policy {branch}")), "project").remove(0);
    assert!(project("narrow").ends_with("/web") && project("ignored").ends_with("/out"));
}

#[apply(scenario)]
fn a_linked_work_trees_commits_arrive_and_the_others_stay(rig: &Rig) {
    rig.repository("");
    rig.host("git worktree add -q ~/tree; git worktree add -q ~/third; echo mine >>a; git add a; coppice new main --dir ~/tree");
    rig.exec(
        "main",
        "echo 2 >>b; git commit -qam two; git worktree prune; git update-ref refs/heads/trunk HEAD; git gc -q",
    );
    rig.run("fork main copy");
    assert_eq!(rig.exec("copy", GIT_STATE), "two\ntree");
    assert!(rig.told("apply copy").contains("another work tree has it checked out"));
    assert_eq!(
        rig.host(&format!("{GIT_STATE}; cd ~/tree; {GIT_STATE}; cd ~/third; {GIT_STATE}")),
        "start\ntrunk\nM  a\ntwo\ntree\nstart\nthird"
    );
    rig.host("cd ~/tree; echo 3 >>a; git commit -qam three");
    rig.run("sync copy");
    assert_eq!(rig.exec("copy", GIT_STATE), "three\ntree");
    rig.fsck();
}

#[apply(rootless_scenario)]
fn a_work_tree_inside_its_bare_repository_works(rig: &Rig) {
    rig.repository("");
    rig.host("git clone -q --bare . ~/all.git; cd ~/all.git; git worktree add -q one trunk; git worktree add -q two; coppice new main --dir one");
    assert_eq!(rig.exec("main", "echo 2 >>a; git commit -qam two; ls .. | grep -c two || :"), "0");
    rig.run("apply main");
    assert_eq!(rig.host(&format!("cd ~/all.git/one; {GIT_STATE}")), "two\ntrunk");
}

#[apply(rootless_scenario)]
fn a_work_tree_that_the_branch_made_arrives(rig: &Rig) {
    rig.repository("echo trees >.gitignore");
    rig.run("new main");
    rig.exec("main", "git worktree add -q trees/x; git worktree add -q /tmp/away; (cd trees/x; echo 1 >>a; git commit -qam one; touch n; git add n)");
    rig.run("apply main");
    assert_eq!(rig.host(&format!("git worktree list | wc -l; cd trees/x; {GIT_STATE}")), "2\none\nx\n?? n");
    rig.fsck();
}

fn with_submodule(rig: &Rig) {
    rig.repository(
        "git init -q ~/lib; (cd ~/lib; seq 9 >l; git add l; git commit -qm lib); git submodule -q add ~/lib lib",
    );
}

#[apply(scenario)]
fn a_submodules_commits_arrive(rig: &Rig) {
    with_submodule(rig);
    rig.host("git -C lib checkout -q --detach; coppice new main; coppice new inner --dir lib");
    rig.exec("main", "(cd lib; echo 1 >>l; git commit -qam inner); git commit -qam outer; git clone -q --bare lib /tmp/new; git submodule -q add /tmp/new new");
    rig.run("apply main");
    assert_eq!(
        rig.host(&format!("{GIT_STATE}; cd lib; git fsck; {GIT_STATE}; cd ../new; {GIT_STATE}")),
        "outer\ntrunk\n M .gitmodules\n?? new/\ninner\ninner"
    );
    rig.exec("inner", "git checkout -qb own; touch m; git add m; git commit -qm own");
    rig.run("apply inner");
    assert_eq!(rig.host("git -C lib log -1 --format=%s own"), "own");
    rig.fsck();
}

#[apply(rootless_scenario)]
fn a_git_branch_has_the_work_in_a_submodule_too(rig: &Rig) {
    with_submodule(rig);
    rig.run("new main");
    rig.exec("main", "echo loose >>lib/l");
    rig.run("apply main --branch review");
    assert_eq!(rig.host("git -C lib show $(git rev-parse review:lib):l | tail -n1; git status -s"), "loose");
    assert_eq!(rig.host("git -C lib rev-parse review"), rig.host("git rev-parse review:lib"));
}

#[apply(rootless_scenario)]
fn a_nested_repository_is_joined_by_itself(rig: &Rig) {
    rig.repository("echo vendor >.gitignore; git init -q own; (cd own; seq 9 >n; git add n; git commit -qm n); echo own >>.git/info/exclude");
    rig.host("sed -i /own/d .git/info/exclude; coppice new main");
    rig.exec("main", "cd own; echo 1 >>n; git commit -qam agent");
    rig.host("cd own; git commit -qm user --allow-empty");
    assert!(rig.told("apply main").contains("in own/.git, git's trunk stays"));
    assert_eq!(rig.host(&format!("cd own; git fsck; {GIT_STATE}")), "user\ntrunk\n M n");
}

#[apply(rootless_scenario)]
fn every_format_of_repository_is_joined(rig: &Rig) {
    rig.repository("mkdir in out; touch in/f out/f");
    let kinds = [
        ("sha256", "git init -q --object-format=sha256 sha256; cd sha256; seq 9 >a; git add a; git commit -qm start"),
        ("split", "git clone -q $URL split; cd split; git update-index --split-index"),
        ("v4", "git clone -q $URL v4; cd v4; git update-index --index-version 4"),
        ("shallow", "git clone -q --depth 1 $URL shallow"),
        (
            "sparse",
            "git clone -q --filter=blob:none --sparse $URL sparse; cd sparse; git sparse-checkout set --sparse-index in",
        ),
        ("unborn", "git init -q unborn; seq 9 >unborn/a"),
    ];
    rig.host("echo 1 >out/f; git commit -qam second; git config uploadpack.allowFilter true");
    for (name, make) in kinds {
        rig.host(&format!("URL=file://$PWD; cd; ({make}); coppice new {name} --dir {name}"));
        rig.exec(name, "echo 1 >>a; git add a; git commit -qm one; printf '\\0' >logo");
        rig.host(&format!("cd ~/{name}; coppice diff {name} -- logo | git apply --check"));
        rig.run(&format!("apply {name}"));
        assert_eq!(
            rig.host(&format!("cd ~/{name}; git fsck --no-dangling; {GIT_STATE}")),
            "one\ntrunk\n?? logo",
            "{name}"
        );
    }
}

#[apply(rootless_scenario)]
fn large_files_arrive_with_their_pointers(rig: &Rig) {
    rig.repository("git lfs install >/dev/null; git lfs track '*.bin' >/dev/null; echo old >old.bin");
    rig.run("new main");
    rig.exec("main", "echo committed >new.bin; git add .; git commit -qm one; echo loose >old.bin");
    rig.run("apply main --branch review");
    assert_eq!(rig.host("git show review:new.bin review:old.bin | grep -c '^oid sha256'; git status -s"), "2");
    assert_eq!(
        rig.host("for f in new old; do git show review:$f.bin | git lfs smudge; done; rm -r .git/lfs/objects/*"),
        "committed\nloose"
    );
    rig.run("apply main");
    assert_eq!(
        rig.host(&format!("{GIT_STATE}; rm new.bin; git checkout -q new.bin; cat new.bin")),
        "one\ntrunk\n M old.bin\ncommitted"
    );
}

#[apply(rootless_scenario)]
fn a_user_who_signs_gets_commits_and_goes_on_signing(rig: &Rig) {
    rig.repository("");
    rig.host("for s in --global --local; do git config $s commit.gpgSign true; git config $s tag.gpgSign true; done; git config gpg.program false");
    let before = rig.host("cat .git/config");
    rig.run("new main");
    rig.exec("main", "echo 1 >>a; git commit -qam one && git tag -am v v1 && git init -q /tmp/r && git -C /tmp/r commit -qm x --allow-empty");
    rig.exec("main", "echo 2 >>a");
    rig.run("apply main --branch review");
    assert!(!rig.told("apply main").contains("warning"));
    assert_eq!(rig.host("cat .git/config"), before);
    assert_eq!(rig.host(GIT_STATE), "one\ntrunk\n M a");
}

#[apply(scenario)]
fn a_hidden_file_is_never_committed_as_empty(rig: &Rig) {
    rig.repository("mkdir keys; echo secret | tee .env keys/k late >/dev/null");
    rig.host("echo secret >'un tracked[1]'; coppice new main --hide .env --hide keys --hide 'un tracked[1]'");
    rig.run("fork main copy --hide late");
    assert_eq!(
        rig.exec(
            "copy",
            "git status -s; echo 1 >>a; git add -A && git commit -qam one && git show --format= --name-only"
        ),
        "a"
    );
    rig.run("apply copy");
    assert_eq!(rig.host("git show HEAD:.env HEAD:keys/k HEAD:late"), "secret\nsecret\nsecret");
    rig.exec("copy", "git update-index --no-skip-worktree --cacheinfo 100644,$(git hash-object -w /dev/null),late; git commit -qm empty");
    for line in ["apply copy", "apply copy --branch review"] {
        rig.try_run(line).fails(1, &["changes late, which is hidden"]);
    }
}

/// Shell text that prints each secret among the repository's objects, once git has found the repository sound.
const SECRETS_IN_GIT: &str = "git fsck --no-dangling --no-progress && git status -s &&
    { git cat-file --batch-all-objects --batch; find .git -path '*/lfs/objects/*' -type f -exec cat {} +; } |
    grep -ao 'secret-[a-z]*' | sort -u | xargs";

fn use_newer_git(rig: &mut Rig) {
    rig.env.insert("PATH", format!("{}/bin:{}/newer_git/bin:/usr/bin:/bin", rig.root.display(), tools()).into());
}

#[apply(rootless_scenario)]
fn a_newer_git_has_none_either(rig: &mut Rig) {
    use_newer_git(rig);
    keeps_hidden_paths_from_git(rig);
}

#[apply(scenario)]
fn git_has_no_version_of_a_hidden_path(rig: &Rig) {
    keeps_hidden_paths_from_git(rig);
}

fn keeps_hidden_paths_from_git(rig: &Rig) {
    rig.repository(
        "git lfs install --local >/dev/null; git lfs track -- '*.bin' >/dev/null; mkdir keys; touch keys/empty empty
        echo secret-old >.env; echo secret-large >keys/k.bin; echo secret-late >late; echo secret-shown | tee keys/same same",
    );
    rig.host(
        "echo secret-amended >.env; git commit -qam two; echo secret-new >.env; git commit -qa --amend -m two; git gc -q
        echo secret-stashed >keys/s; git stash -qu -- keys/s; git add -N a; echo secret-synced >later",
    );
    rig.run("new main --hide .env --hide keys --hide later");
    assert_eq!(rig.exec("main", SECRETS_IN_GIT), "secret-late secret-shown");
    rig.exec(
        "main",
        "echo 1 >>a; git stash -q; git stash pop -q; git checkout -qb fix; git commit -qam one; git checkout -q trunk
        git merge -q --no-ff -m joined fix; git reset -q --hard; git gc -q; git log -p -- a >/dev/null",
    );
    assert_eq!(rig.told("apply main").matches("warning").count(), 0);

    rig.host("echo secret-newer >.env; echo 2 >>b; git add .; git commit -qm three");
    rig.run("sync main");
    assert_eq!(
        rig.exec("main", &format!("git gc -q; git log -1 --format=%s; {SECRETS_IN_GIT}")),
        "three\nsecret-late secret-shown"
    );

    // A fork hides more, and then gets commits from a branch that doesn't, and goes back to a step that doesn't.
    rig.run("fork main copy --hide late");
    rig.exec("main", "git checkout -qb side; echo secret-side >late; git commit -qam side; git checkout -q trunk");
    rig.run("merge main copy");
    assert_eq!(rig.exec("copy", &format!("git log -1 --format=%s side; {SECRETS_IN_GIT}")), "side\nsecret-shown");
    rig.exec("copy", "echo 3 >>a; git commit -qam four");
    rig.try_run("apply copy").fails(1, &["hidden", "late"]);
    rig.run("apply main");
    assert_eq!(rig.told("apply copy").matches("warning").count(), 0);
    rig.run("rollback copy main@0");
    assert_eq!(rig.exec("copy", SECRETS_IN_GIT), "secret-shown");

    rig.fsck();
    assert_eq!(
        rig.host("git show HEAD:.env HEAD:later side:late; git remote"),
        "secret-newer\nsecret-synced\nsecret-side"
    );
}

#[apply(rootless_scenario)]
fn a_hidden_submodule_has_no_history_either(rig: &Rig) {
    rig.repository("");
    rig.host(
        "git init -q ~/answers; (cd ~/answers; echo secret-answer >x; git add x; git commit -qm x)
        git submodule -q add ~/answers deep/answers; git commit -qm answers",
    );
    rig.run("new main --hide deep");
    let objects = "git --git-dir .git/modules/deep/answers --work-tree . cat-file --batch-all-objects --batch-check";
    assert_eq!(rig.exec("main", &format!("{objects} | cut -d' ' -f2 | sort -u | xargs")), "commit tree");
}

#[apply(scenario)]
fn the_first_status_in_a_fork_reads_only_what_has_changed(rig: &Rig) {
    rig.repository("echo '* filter=note' >.gitattributes; touch -d '1 hour ago' a b .gitattributes");
    rig.host("git config filter.note.clean 'echo %f >>~/read; cat'; cp -p b ~/b; seq 9 | tac >b; touch -r ~/b b");
    rig.run("new main");
    rig.run("fork main copy");
    assert_eq!(rig.exec("copy", "git status -s; cat ~/read; git fsck"), " M b\nb");
}

#[apply(rootless_scenario)]
fn a_clone_that_borrows_its_objects_is_joined(rig: &Rig) {
    rig.repository("echo secret-old >.env");
    rig.host("git clone -q --bare . ~/lender; rm -rf .git a b .env; git clone -q --shared ~/lender .");
    rig.try_run("new blind --hide .env").fails(1, &["borrows objects", "git repack"]);
    rig.host("coppice new main --ro ~/lender; coppice fork main other");
    rig.exec("main", "echo 1 >>a; git commit -qam one");
    rig.run("merge main other");
    rig.exec("other", "echo 2 >>b; git commit -qam two; git fsck --no-dangling");
    rig.run("apply other");
    rig.host("echo 3 >>b; git commit -qam three; coppice sync main");
    assert_eq!(rig.exec("main", "git log --format=%s | xargs; git status -s"), "three two one start");
    rig.fsck();
    rig.host("git repack -qad; rm .git/objects/info/alternates; coppice new blind --hide .env");
    assert_eq!(rig.exec("blind", &format!("git log -1 --format=%s; {SECRETS_IN_GIT}")), "three");
}

#[apply(rootless_scenario)]
fn a_reftable_is_joined(rig: &mut Rig) {
    use_newer_git(rig);
    rig.env.insert("GIT_DEFAULT_REF_FORMAT", "reftable".into());
    rig.repository("test -d .git/reftable");
    rig.run("new main");
    rig.exec("main", "echo 1 >>a; git commit -qam one; git checkout -qb fix; echo 2 >>a; git commit -qam two; git worktree add -q tree");
    rig.run("apply main");
    assert_eq!(
        rig.host(&format!("{GIT_STATE}; git log -1 --format=%s trunk; cd tree; {GIT_STATE}")),
        "two\nfix\n?? tree/\none\ntwo\ntree"
    );
    rig.host("echo 3 >>b; git commit -qam three");
    rig.run("sync main");
    rig.exec("main", "echo loose >>a");
    rig.run("apply main --branch review");
    assert_eq!(rig.host("git log -1 --format=%s review~"), "three");
    rig.fsck();
}

#[apply(rootless_scenario)]
fn a_hidden_file_that_was_only_staged_is_gone_from_git_too(rig: &Rig) {
    rig.repository("echo secret-first >.env");
    rig.host(
        "git worktree add -q ~/linked; echo secret-unstaged >.env; git add .env; git restore --staged .env
        echo secret-tree >.env; git add .env; git update-ref refs/tools/x $(git write-tree); echo secret-staged >.env; git add .env
        cd ~/linked; echo secret-linked >.env; echo secret-shown >other; git add .env other",
    );
    rig.host("coppice new main --hide .env; cd ~/linked; coppice new linked --hide .env");
    let secrets = "git fsck --no-dangling --no-progress && git gc -q && git cat-file --batch-all-objects --batch | grep -ao 'secret-[a-z]*'";
    assert_eq!([rig.exec("main", secrets), rig.exec("linked", secrets)], ["secret-shown"; 2]);
}

#[apply(rootless_scenario)]
fn a_commit_of_the_users_that_changes_a_hidden_file_can_be_merged_in_the_branch(rig: &Rig) {
    rig.repository("echo secret-first >.env");
    rig.run("new main --hide .env");
    rig.exec("main", "echo 1 >>a; git commit -qam agent");
    rig.host("echo secret-second >.env; git commit -qam user; coppice sync main");
    rig.run("fork main other");
    rig.exec("main", "git merge --no-edit coppice-your-folder-trunk");
    rig.exec("other", "git rebase coppice-your-folder-trunk");
    for name in ["main", "other"] {
        assert_eq!(rig.exec(name, SECRETS_IN_GIT), "");
    }
    assert_eq!(rig.told("apply other").matches("warning").count(), 0);
    assert_eq!(rig.host("git status -s; git log --format=%s | xargs; cat .env"), "agent user start\nsecret-second");
}
