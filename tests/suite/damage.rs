//! What a user can do about a damaged store, and what a killed daemon leaves outside it.

use std::fs;

use coppice_tests::{Rig, Running, User, apply, await_that, column, has_ended, rootless_scenario};

/// Flips a bit of this text in its pack. It first stops the daemon and removes the layers, which could stand in for the store.
fn flip_in_packs(rig: &Rig, text: &str) {
    rig.run("daemon stop");
    rig.host("rm -rf $COPPICE_HOME/layers");
    let hits = fs::read_dir(rig.store.join("packs")).unwrap().filter_map(|pack| {
        let path = pack.unwrap().path();
        let mut bytes = fs::read(&path).unwrap();
        let at = bytes.windows(text.len()).position(|window| window == text.as_bytes())?;
        bytes[at] ^= 1;
        fs::write(path, bytes).ok()
    });
    assert_eq!(hits.count(), 1);
}

#[apply(rootless_scenario)]
fn a_branch_with_a_damaged_tip_is_listed_and_can_be_rolled_back_or_discarded(rig: &Rig) {
    rig.run("new main");
    rig.exec("main", "echo 1 >file");
    for name in ["kept", "dropped"] {
        rig.run(&format!("fork main {name}"));
        rig.exec(name, "echo 2 >file");
        rig.kill_daemon();
        rig.run("daemon start");
        flip_in_packs(rig, &format!(r#""step":2,"branch":"{name}""#));
    }
    assert_eq!(column(&rig.json("ls"), "name"), ["dropped", "kept", "main"]);
    rig.try_exec("kept", "true").fails(125, &["damaged", "coppice verify"]);
    rig.try_run("gc").fails(1, &["damaged"]);
    let found = rig.try_run("verify").text();
    assert!(
        found.contains("the branch kept is damaged")
            && found.contains("last intact step is 1")
            && !found.contains("branch main"),
        "{found}"
    );
    rig.run("rollback kept kept@1");
    rig.run("discard dropped");
    assert_eq!(rig.exec("kept", "cat file"), "1");
    rig.run("gc --keep 0");
    rig.run("verify");
}

#[apply(rootless_scenario)]
fn a_damaged_file_is_mended_by_storing_it_again(rig: &Rig) {
    rig.write("file", "the only copy");
    rig.run("new main");
    flip_in_packs(rig, "the only copy");
    rig.try_run("verify").fails(1, &["damaged"]);
    rig.try_run("fork main try").fails(1, &["damaged"]);
    rig.run("daemon stop");
    rig.run("new again");
    assert_eq!(rig.exec("main", "cat file"), "the only copy");
    rig.run("verify");
}

#[apply(rootless_scenario)]
fn a_lost_index_is_rebuilt_with_the_processes_that_were_saved(rig: &Rig) {
    rig.run("new main");
    rig.exec("main", "secret=42; echo 1 >file");
    rig.run("daemon stop");
    rig.host("truncate -s 5000 $COPPICE_HOME/index.db");
    rig.try_run("ls").fails(1, &["index is damaged", "move index.db out"]);
    rig.host("mv $COPPICE_HOME/index.db ~");
    assert!(rig.try_run("ls").stderr.contains("index was lost"));
    assert!(rig.json("ls")[0]["paused_because"].as_str().unwrap().contains("rebuilt"));
    rig.run("resume main");
    assert_eq!(rig.exec("main", "echo $secret $(cat file)"), "42 1");
    assert_eq!(column(&rig.json("log main"), "step"), ["0", "1", "2"]);
}

#[apply(rootless_scenario)]
fn a_gate_and_its_children_end_with_a_killed_daemon(rig: &Rig) {
    rig.try_with("new main --gate _", &["sleep 600 & echo $$ $! >~/draft; mv ~/draft ~/pids; wait"]).ok();
    let _command = rig.start_exec("main", "true");
    await_that("the gate runs", || rig.home.join("pids").exists());
    rig.kill_daemon();
    for pid in rig.host("cat ~/pids").split(' ') {
        await_that("the gate has ended", || has_ended(pid.parse().unwrap()));
    }
}

#[apply(rootless_scenario)]
fn undoing_an_apply_that_was_killed_spares_what_the_user_changed_since(rig: &Rig) {
    rig.host("for name in {1000..2999}; do echo old >$name; done");
    rig.run("new main");
    let has = |name: &str, text: &str| fs::read_to_string(rig.project.join(name)).unwrap().trim() == text;
    // A kill may come too late, and then it tries again.
    let mut rounds = (0..).map(|round| (round, format!("new-{round}")));
    let (round, _) = rounds
        .find(|(_, text)| {
            rig.exec("main", &format!("for name in *; do echo {text} >$name; done"));
            let daemon = rustix::process::Pid::from_raw(rig.daemon_pid() as i32).unwrap();
            let mut request = rig.program("curl");
            request.arg("--unix-socket").arg(rig.store.join("daemon.sock")).args([
                "http://coppice/v1/apply",
                "-d",
                r#"{"rev":"main"}"#,
            ]);
            let client = Running::start(&mut request);
            await_that("the first file is written", || has("1000", text));
            rustix::process::kill_process(daemon, rustix::process::Signal::KILL).unwrap();
            client.finish();
            await_that("the daemon is dead", || has_ended(daemon.as_raw_pid() as u64));
            let was_cut = !has("2999", text);
            if !was_cut {
                rig.run("apply main");
            }
            was_cut
        })
        .unwrap();
    let former = if round == 0 { "old".to_owned() } else { format!("new-{}", round - 1) };
    rig.host("echo mine | tee -a 1000 >2999");
    // As if its disk weren't mounted yet.
    rig.host("cd ..; mv project away; mkdir project; coppice ls; coppice daemon stop; rmdir project; mv away project");
    assert!(rig.try_run("ls").stderr.contains(".coppice-former-"));
    assert_eq!(rig.host("cat 1000 2999 .coppice-former-*/1000"), format!("new-{round}\nmine\nmine\n{former}"));
    assert_eq!(rig.host("cat {1001..2998} | uniq; ls -A | wc -l"), format!("{former}\n2001"));
}

#[apply(rootless_scenario)]
fn a_file_that_the_user_writes_during_an_apply_is_kept(rig: &Rig) {
    rig.write("z-edited", "old\n");
    rig.run("new main");
    rig.exec("main", "for name in {1000..3999}; do echo new >$name; done; echo new | tee z-added >z-edited");
    for name in ["z-added", "z-edited"] {
        let apply = Running::start(&mut rig.coppice(&["apply", "main"]));
        await_that("it stages files", || fs::read_dir(&rig.project).unwrap().count() > 1);
        rig.write(name, "mine\n");
        apply.finish().fails(1, &[name, "changed meanwhile"]);
        assert_eq!(rig.host(&format!("cat {name}; rm -f z-added; ls -A")), "mine\nz-edited");
    }
}

#[apply(rootless_scenario)]
fn a_damaged_layer_is_refused_while_in_use_and_then_laid_out_again(rig: &Rig) {
    rig.write("file", "hello");
    rig.host("truncate -s 1T sparse");
    rig.run("new main");
    rig.exec("main", "touch ~/brief");
    rig.run("fork main side");
    let damage = "echo -n jello >$(find $COPPICE_HOME/layers -name file -type f)";
    rig.host(damage);
    rig.try_run("verify").fails(1, &["damaged"]);
    rig.try_run("fork main@0 try").fails(1, &["damaged", "daemon stop"]);
    rig.try_exec("main", "cat file").fails(125, &["damaged", "daemon stop"]);
    rig.run("daemon stop");
    assert_eq!(rig.exec("side", "cat file"), "hello");
    rig.run("verify");
}

#[test]
fn a_tree_that_comes_back_is_not_laid_out_over_a_layer_that_stood_on_it() {
    // Only a change in / leaves no folder with a new time, and only root can make one.
    let rig = Rig::new(User::caller());
    let path = if rig.user.is_root() { "/brief" } else { "~/brief" };
    rig.write("file", "hello");
    rig.run("new main");
    rig.exec("main", &format!("touch {path}"));
    rig.run("fork main side");
    rig.exec("main", &format!("rm {path}"));
    rig.run("daemon stop");
    rig.host("echo -n jello >$(find $COPPICE_HOME/layers -name file -type f)");
    rig.try_run("verify").fails(1, &["damaged"]);
    assert_eq!(rig.exec("main", "cat file"), "hello");
}

#[apply(rootless_scenario)]
fn a_fork_that_starts_on_a_nearly_full_disk_can_write_once_there_is_room(rig: &Rig) {
    // Each round leaves one more inode free, so that each part of a start is the one to run out.
    let script = r#"coppice new main >&2; mkdir $DISK/ballast; refused=0
        for free in {0..30}; do
            for ((count = 0; ; count++)); do { : >$DISK/ballast/$count; } 2>/dev/null || break; done
            rm -f $(seq -f $DISK/ballast/%g $free)
            coppice fork main try >/dev/null 2>&1 || refused=$((refused + 1))
            rm $DISK/ballast/*
            if coppice log try &>/dev/null; then coppice exec try 'touch file ~/file'; coppice discard try >&2; fi
        done
        echo $((refused > 0))"#;
    assert_eq!(rig.host_with_disk("-t tmpfs -o nr_inodes=1500 none", script), "1");
}
