//! Mistakes and broken surroundings get an error that names the cause, and lose nothing.

use coppice_tests::*;

#[apply(rootless_scenario)]
fn an_unknown_revision_is_named(rig: &Rig) {
    rig.run("new main");
    for command in ["log REV", "show REV", "diff REV", "cat REV f", "fork REV x", "rollback main REV", "apply REV"] {
        rig.try_run(&command.replace("REV", "main@77")).fails(1, &["77", "hint: "]);
        rig.try_run(&command.replace("REV", "0123abcd")).fails(1, &["0123abcd"]);
        rig.try_run(&command.replace("REV", "main@last")).fails(2, &["last"]);
    }
    rig.try_exec("mainn", ":").fails(125, &["mainn", "did you mean main?"]);
    assert_eq!(column(&rig.json("ls"), "name"), ["main"]);
}

#[apply(rootless_scenario)]
fn a_taken_name_is_refused_and_no_fork_of_the_batch_is_made(rig: &Rig) {
    rig.run("new try-2");
    rig.exec("try-2", "mark=set");
    for line in ["new try-2", "fork try-2@0 try-2", "fork try-2 try -n 3"] {
        rig.try_run(line).fails(1, &["try-2", "taken"]);
    }
    assert_eq!(column(&rig.json("ls"), "name"), ["try-2"]);
    assert_eq!(rig.exec("try-2", "echo $mark"), "set");
}

#[apply(rootless_scenario)]
fn an_odd_name_is_refused(rig: &Rig) {
    rig.run("new main");
    for name in ["", "..", "a/b", "a@1", "a b", "a\nb", "-a", &"n".repeat(300)] {
        rig.try_arguments(&["new", "--", name]).fails(2, &["branch name"]);
        rig.try_arguments(&["fork", "main", "--", name]).fails(2, &["branch name"]);
    }
}

#[apply(rootless_scenario)]
fn wrong_usage_has_status_2(rig: &Rig) {
    rig.run("new main");
    for line in ["frok", "fork main", "fork main x -n 0", "exec main --timeout 0 :", "new x --env =1"] {
        rig.try_run(line).fails(2, &[]);
    }
}

#[apply(rootless_scenario)]
fn a_missing_path_is_named(rig: &Rig) {
    for option in ["--dir", "--ro", "--hide"] {
        rig.try_run(&format!("new main {option} nowhere")).fails(1, &["nowhere"]);
    }
    rig.write("plain", "");
    rig.try_run("new main --dir plain").fails(2, &["plain", "not a folder"]);
    assert!(rig.json("ls").is_empty());
}

#[apply(rootless_scenario)]
fn a_branch_outlives_its_project_folder(rig: &Rig) {
    rig.write("inner/file", "kept");
    rig.run("new main --dir inner");
    rig.exec("main", "touch new");
    rig.host("rm -r inner");
    rig.try_run("apply main").fails(1, &["inner"]);
    rig.in_every_copy(|branch| assert_eq!(rig.exec(branch, "cat file"), "kept"));
}

#[apply(rootless_scenario)]
fn a_store_inside_the_project_is_refused_before_it_is_made(rig: &mut Rig) {
    rig.host("ln -s project ../alias");
    for folder in ["project", "alias"] {
        rig.env.insert("COPPICE_HOME", rig.root.join(folder).join("store").into());
        rig.try_run("new main").fails(1, &["inside the project", "hint: "]);
        assert_eq!(rig.host("ls -A"), "");
    }
}

#[apply(rootless_scenario)]
fn a_folder_of_other_files_is_not_taken_for_a_store(rig: &Rig) {
    rig.host("mkdir $COPPICE_HOME; touch $COPPICE_HOME/thesis");
    rig.try_run("new main").fails(1, &["thesis"]);
    assert_eq!(rig.host("ls -A $COPPICE_HOME"), "thesis");
}

#[apply(rootless_scenario)]
fn a_store_on_an_unfit_filesystem_is_refused(rig: &Rig) {
    // ramfs has no extended attributes, which overlayfs needs.
    let said = rig.host_with_disk("-t ramfs none", "coppice new main 2>&1 || echo status $?");
    assert!(said.starts_with("error: ") && said.contains("ramfs") && said.ends_with("status 1"), "{said}");
}

#[apply(rootless_scenario)]
fn a_full_disk_is_named_and_loses_nothing(rig: &Rig) {
    let script = "coppice new main >&2; coppice exec main 'mark=set; echo first >file'
        cat /dev/zero >$DISK/ballast || truncate -s -3M $DISK/ballast
        coppice exec main 'head -c 2M /dev/urandom >bulk' 2>~/error || echo status $?
        coppice cat main file 2>>~/error || coppice cat main@1 file
        rm $DISK/ballast
        coppice exec main 'echo $mark'; coppice daemon stop; coppice verify >&2; coppice cat main bulk | wc -c";
    assert_eq!(rig.host_with_disk("-t tmpfs -o size=48m none", script), "status 125\nfirst\nset\n2097152");
    rig.host("grep -E '^error: .*(space|full)' ~/error; grep 'as main@N' ~/error");
}

#[apply(rootless_scenario)]
fn a_daemon_can_start_on_a_full_disk_to_read_history(rig: &Rig) {
    let script = "coppice new main >&2; coppice exec main 'echo first >file'; coppice daemon stop
        cat /dev/zero >$DISK/ballast || coppice cat main file";
    assert_eq!(rig.host_with_disk("-t tmpfs -o size=48m none", script), "first");
}

#[apply(rootless_scenario)]
fn a_newer_store_is_refused_and_left_as_it_is(rig: &Rig) {
    rig.run("new main");
    rig.run("daemon stop");
    let look = "cd $COPPICE_HOME; find . -type f ! -name 'daemon.*' -exec cksum {} + | sort";
    let before = rig.host(&format!("echo coppice store 99 >$COPPICE_HOME/format; {look}"));
    rig.try_run("ls").fails(1, &["version 99"]);
    assert_eq!(rig.host(look), before);
}

#[apply(rootless_scenario)]
fn damage_is_found_and_never_served(rig: &Rig) {
    rig.run("new main");
    rig.exec("main", "echo precious | tr a-z A-Z >file");
    rig.run("verify");
    rig.run("daemon stop");
    rig.host("LC_ALL=C sed -i s/PRECIOUS/PRECIOUZ/ $COPPICE_HOME/packs/*");
    let verified = rig.try_run("verify");
    verified.fails(1, &["damaged"]);
    assert!(verified.text().contains(&rig.id("main@1")[..12]), "{verified}");
    rig.try_run("cat main file").fails(1, &["damaged"]);
    rig.run("fork main@0 intact");
}
