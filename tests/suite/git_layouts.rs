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

#[apply(scenario)]
fn the_first_status_in_a_fork_reads_only_what_has_changed(rig: &Rig) {
    rig.repository("echo '* filter=note' >.gitattributes; touch -d '1 hour ago' a b .gitattributes");
    rig.host("git config filter.note.clean 'echo %f >>~/read; cat'; cp -p b ~/b; seq 9 | tac >b; touch -r ~/b b");
    rig.run("new main");
    rig.run("fork main copy");
    assert_eq!(rig.exec("copy", "git status -s; cat ~/read; git fsck"), " M b\nb");
}

#[apply(rootless_scenario)]
fn a_reftable_is_joined(rig: &mut Rig) {
    rig.env.insert("PATH", format!("{}/bin:{}/newer_git/bin:/usr/bin:/bin", rig.root.display(), tools()).into());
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
