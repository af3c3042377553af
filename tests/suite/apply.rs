//! Writing a branch's changes to the real folder.

use coppice_tests::*;

const SNAPSHOT: &str = "find . ../home -printf '%p %M %l\\n' -type f -printf '%p %i %T@\\n' -exec cksum {} + | sort";

fn branch_with(rig: &Rig, host: &str, step: &str) {
    rig.host(host);
    rig.run("new main");
    rig.exec("main", step);
}

#[track_caller]
fn is_refused(rig: &Rig, line: &str, path: &str) {
    let before = rig.host(SNAPSHOT);
    rig.try_run(line).fails(1, &[path]);
    assert_eq!(rig.host(SNAPSHOT), before);
}

#[apply(rootless_scenario)]
fn every_kind_of_change_is_written(rig: &Rig) {
    branch_with(
        rig,
        "mkdir -p gone/deep to-file; touch gone/deep/f to-file/f to-folder mode edited; ln -s a link",
        r"rm -r gone to-file to-folder; mkdir -p to-folder/empty; echo 1 | tee to-file edited $'\xff\n'
        chmod 750 mode; ln -sfn b link; mkdir sealed; touch sealed/f; chmod 555 sealed",
    );
    rig.run("apply main");
    let look = "find . -printf '%p %M %U %l\\n' -type f -exec cksum {} + | sort";
    assert_eq!(rig.host(look), rig.exec("main", look));
}

#[apply(rootless_scenario)]
fn other_files_are_left_alone(rig: &Rig) {
    branch_with(rig, "mkdir old; touch same mine old/f", "rm -r old; echo new >added; touch same ~/outside");
    rig.host("echo edited >mine; touch old/mine");
    let look = "stat -c '%n %i %y %z' same mine old/mine; ls ~";
    let before = rig.host(look);
    rig.run("apply main");
    assert_eq!(rig.host(look), before);
    assert_eq!(rig.host("cat added; ls old"), "new\nmine");
}

#[apply(rootless_scenario)]
fn any_conflict_stops_the_whole_apply(rig: &Rig) {
    branch_with(rig, "echo 1 | tee edited removed", "echo 2 | tee edited added a-first z-last; rm removed");
    for (path, meddle, undo) in [
        ("edited", "cp -p edited ../was; echo 3 >edited; touch -r ../was edited", "echo 1 >edited"),
        ("edited", "rm edited", "echo 1 >edited"),
        ("edited", "ln -sf removed edited", "rm edited; echo 1 >edited"),
        ("removed", "chmod +x removed", "chmod -x removed"),
        ("removed", "echo 3 >removed", "echo 1 >removed"),
        ("added", "echo 3 >added", "rm added"),
        ("added", "mkdir added", "rmdir added"),
    ] {
        rig.host(meddle);
        is_refused(rig, "apply main", path);
        rig.host(undo);
    }
    rig.host("echo 2 >edited");
    rig.run("apply main");
    assert_eq!(rig.host("echo *"), "a-first added edited z-last");
}

#[apply(rootless_scenario)]
fn a_write_that_fails_undoes_those_before_it(rig: &Rig) {
    let script = "cd $DISK; mkdir project; cd project; echo old | tee a z >/dev/null; export COPPICE_HOME=~/store
        coppice new main >&2; coppice exec main 'echo new | tee a z >b; head -c 3M /dev/urandom >m'
        coppice apply main 2>~/error || echo status $?; ls -A; cat a z";
    assert_eq!(rig.host_with_disk("-t tmpfs -o size=1m none", script), "status 1\na\nz\nold\nold");
    rig.host("grep -E '^error: .*(space|full)' ~/error");
}

#[apply(rootless_scenario)]
fn a_link_that_the_user_put_in_the_way_is_not_followed(rig: &Rig) {
    branch_with(rig, "mkdir folder; echo 1 >folder/file", "echo 2 | tee folder/file folder/new");
    rig.host("mv folder ~; ln -s ~/folder folder");
    is_refused(rig, "apply main", "folder");
}

#[apply(rootless_scenario)]
fn a_link_that_the_branch_replaced_is_not_followed(rig: &Rig) {
    branch_with(
        rig,
        "mkdir ~/target; echo outside >~/target/file; ln -s ~/target folder; ln -s ~/target/file file; ln ~/target/file hard",
        "rm folder file; mkdir folder; echo inside | tee folder/file file hard",
    );
    rig.run("apply main");
    assert_eq!(rig.host("echo $(cat ~/target/file folder/file file hard)"), "outside inside inside inside");
}

#[apply(rootless_scenario)]
fn it_can_be_used_again_after_further_steps(rig: &Rig) {
    branch_with(rig, "echo 0 >file", "echo 1 | tee file brief handed-over");
    rig.run("apply main");
    assert!(rig.json("apply main").is_empty());
    rig.host("echo mine >handed-over");
    rig.run("daemon stop");
    rig.exec("main", "echo 2 >file; rm brief");
    rig.run("apply main");
    assert_eq!(rig.host("echo * $(cat *)"), "file handed-over 2 mine");
}

#[apply(rootless_scenario)]
fn after_a_rollback_it_takes_back_what_was_abandoned(rig: &Rig) {
    branch_with(rig, "echo 0 >file", "echo 1 >file");
    rig.exec("main", "echo 2 | tee file mistake");
    rig.run("apply main");
    rig.run("rollback main main@1");
    rig.run("apply main");
    assert_eq!(rig.host("echo * $(cat *)"), "file 1");
}

#[apply(rootless_scenario)]
fn a_dry_run_lists_the_changes_and_writes_nothing(rig: &Rig) {
    branch_with(rig, "touch old", "mv old new");
    let before = rig.host(SNAPSHOT);
    let planned = rig.json("apply main --dry-run");
    assert_eq!(column(&planned, "path"), ["new", "old"]);
    assert_eq!(rig.host(SNAPSHOT), before);
    assert_eq!(rig.json("apply main"), planned);
}

#[apply(rootless_scenario)]
fn siblings_can_be_applied_in_turn_and_again(rig: &Rig) {
    rig.run("new main");
    rig.run("fork main try -n 2");
    rig.exec("try-1", "echo one >x");
    rig.exec("try-2", "echo two >x");
    for (branch, text) in [("try-1", "one"), ("try-2", "two"), ("try-1", "one"), ("try-2", "two")] {
        rig.run(&format!("apply {branch} --replace"));
        assert_eq!(rig.host("cat x"), text);
    }
    rig.exec("try-1", "touch y");
    is_refused(rig, "apply try-1", "x");
    rig.run("apply try-1 --replace");
    assert_eq!(rig.host("cat x; rm x y"), "one");
    rig.run("apply try-1");
    assert_eq!(rig.host("ls -A"), "x\ny");
}

#[apply(rootless_scenario)]
fn a_reused_name_does_not_undo_its_predecessor(rig: &Rig) {
    rig.run("new main");
    for feature in ["a", "b"] {
        rig.run("fork main task");
        rig.exec("task", &format!("touch {feature}"));
        rig.run("apply task");
        rig.run("discard task");
    }
    assert_eq!(rig.host("ls -A"), "a\nb");
}

#[apply(rootless_scenario)]
fn one_that_version_1_left_half_done_is_undone(rig: &Rig) {
    rig.run("new main");
    rig.run("daemon stop");
    rig.host(
        "mkdir .coppice-apply-1; echo old >.coppice-apply-1/old-0; echo new >f; touch -d @7 f .coppice-apply-1/old-0",
    );
    let moves =
        serde_json::json!([{ "path": "f", "top": 0, "old": { "leaf": [4, 7, 0] }, "new": { "leaf": [4, 7, 0] } }]);
    let intent = serde_json::json!({ "format": 1, "root": rig.project, "name": ".coppice-apply-1", "tops": [""], "moves": moves });
    let store = coppice_trace::Store::open(&rig.store).unwrap();
    store.update_refs(|refs| refs.set_intent(".coppice-apply-1", Some(intent.to_string().as_bytes()))).unwrap();
    drop(store);
    assert!(rig.told("ls").contains("is undone"));
    assert_eq!(rig.host("ls -A; cat f"), "f\nold");
}

#[apply(scenario)]
fn a_project_on_a_filesystem_without_extended_attributes_is_applied_to(rig: &Rig) {
    let script = r#"
        cd shared; git init -q; echo old >file; git add file; git -c user.name=a -c user.email=a@example.com commit -qm first
        coppice new main >&2
        coppice exec main 'echo new >file; mkdir made; echo too >made/file; setfattr -n user.origin -v here file made made/file'
        coppice apply main 2>&1 | grep warning
        coppice checkout main ../elsewhere/copy >&2
        cat file made/file ../elsewhere/copy/file"#;
    let output =
        rig.host_apart("--mount", "for it in shared elsewhere; do mkdir $it; mount -t ramfs none $it; done", script);
    let (warning, contents) = output.split_once('\n').unwrap();
    assert!(warning.contains("no extended attributes") && warning.contains("shared/file and 1 more"), "{warning}");
    assert_eq!(contents, "new\ntoo\nnew");
}
