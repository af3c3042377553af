//! Writable paths, policy files, and forks that narrow. `confinement` has the rules that stand alone.

use coppice_tests::*;

use crate::agents::work_of;

/// Prints each way of changing the file that worked.
fn changes_to(rig: &Rig, branch: &str, path: &str) -> String {
    let ways = [
        "echo >>$f",
        "truncate -s 0 $f",
        "chmod 600 $f",
        "touch $f.new",
        "ln $f ~/link",
        "mv $f $f.moved",
        "rm $f",
        "mv ${f%/*} ~/moved",
    ];
    let attempts = ways.map(|way| format!("{{ {way}; }} 2>/dev/null && echo '{way}'"));
    rig.exec(branch, &format!("f={path}; {}; :", attempts.join("; ")))
}

fn lay_out(rig: &Rig) {
    ["src/a", "src/locked/a", "src/locked/open/a", "tests/a", "notes", "secret/key"]
        .iter()
        .for_each(|path| rig.write(path, "old\n"));
}

#[apply(scenario)]
fn the_deepest_rule_decides_in_the_original_and_in_a_fork(rig: &Rig) {
    lay_out(rig);
    rig.host("mkdir -p ~/cache ~/config; touch ~/config/a");
    rig.host("coppice new main --rw src --ro src/locked --rw src/locked/open --rw notes --ro ~ --rw ~/cache");
    rig.exec("main", "exec 3>>src/a; echo 1 >&3");
    rig.run("fork main fork");
    for branch in ["main", "fork"] {
        ["tests/a", "src/locked/a", "~/config/a"]
            .iter()
            .for_each(|path| assert_eq!(changes_to(rig, branch, path), "", "{path}"));
        rig.exec(branch, "echo 2 >&3; echo 2 >notes; mkdir src/locked/open/new; touch src/locked/open/new/b ~/cache/b /tmp/b; ! touch top");
        let mut changed = column(&rig.json(&format!("diff {branch}")), "path");
        changed.sort();
        assert_eq!(
            changed,
            ["/tmp/b", &format!("{}/cache/b", rig.home.display()), "notes", "src/a", "src/locked/open/new/b"]
        );
        assert_eq!(rig.run(&format!("cat {branch} src/a")), "old\n1\n2");
    }
}

#[apply(scenario)]
fn a_writable_folder_outside_the_project_is_captured_too(rig: &Rig) {
    rig.host("mkdir ../data; echo old >../data/a; coppice new main --rw ../data");
    rig.exec("main", "echo new >../data/a");
    rig.run("fork main fork");
    assert_eq!((rig.exec("fork", "cat ../data/a"), rig.host("cat ../data/a")), ("new".to_owned(), "old".to_owned()));
    if !rig.user.is_root() {
        rig.try_run("new other --rw /usr").fails(2, &["/usr", "a folder of your own"]);
    }
}

#[apply(scenario)]
fn a_fork_narrows_with_its_processes_and_never_widens(rig: &Rig) {
    lay_out(rig);
    rig.run("new main --ro tests --pids 100 --allow-host a.test:443 --allow-host *.b.test");
    rig.exec("main", "x=1; echo new >src/a; mkdir made; touch made/a");
    rig.run("fork main narrow --ro src --ro made --hide secret --pids 50 --allow-host x.b.test:80");
    rig.run("fork narrow@1 child");
    rig.run("daemon stop");
    rig.run("gc --keep 0");
    for branch in ["narrow", "child"] {
        ["src/a", "made/a", "tests/a"].iter().for_each(|path| assert_eq!(changes_to(rig, branch, path), "", "{path}"));
        assert_eq!(rig.exec(branch, "echo $x >notes; cat notes secret/key 2>/dev/null; :"), "1");
        rig.try_run(&format!("cat {branch}@0 secret/key")).fails(1, &["hidden"]);
        let policy = rig.json(&format!("policy {branch}")).remove(0);
        assert_eq!((&policy["pids"], policy["hosts"].to_string()), (&50.into(), r#"["x.b.test:80"]"#.to_owned()));
    }
    assert_eq!(rig.events("narrow", "narrowed").len(), 1);
    rig.exec("main", "echo more >>src/a; cat secret/key");

    for wider in [
        "--rw src",
        "--rw tests/a",
        "--rw secret",
        "--pids 51",
        "--allow-host a.test:443",
        "--allow-host x.b.test",
        "--allow-host *",
    ] {
        rig.try_run(&format!("fork narrow wide {wider}")).fails(1, &["can only narrow"]);
    }
    rig.try_run("fork main typo --ro nothing").fails(1, &["nothing doesn't exist in main"]);
    rig.try_run("merge main narrow").fails(1, &["read-only or hidden", "src/a"]);
    rig.run("replay narrow again");
    rig.run("rollback narrow main");
    assert_eq!(changes_to(rig, "narrow", "src/a"), "");
    // What was changed before the path was protected is still applied.
    assert_eq!(rig.run("apply child"), "A\tmade/a\nM\tnotes\nM\tsrc/a\nApplied 3 changes");
}

#[apply(rootless_scenario)]
fn rollbacks_at_once_never_widen(rig: &Rig) {
    lay_out(rig);
    rig.host("coppice new main; coppice fork main narrow --ro src; coppice exec narrow true");
    rig.host("coppice rollback main narrow & for n in 1 2 3 4 5; do coppice rollback main main@0 & done; wait");
    assert_eq!(changes_to(rig, "main", "src/a"), "");
}

#[apply(scenario)]
fn a_fork_is_refused_if_a_process_holds_what_it_would_lose(rig: &Rig) {
    lay_out(rig);
    rig.run("new main");
    rig.exec("main", "exec 3>>src/a 4<secret/key; cd tests");
    for (option, cause) in [("--ro src", "Read-only"), ("--hide secret", "secret/key"), ("--hide tests", "tests")] {
        rig.try_run(&format!("fork main fork {option}")).fails(1, &[cause, "--files-only"]);
    }
    rig.run("fork main fork --ro src --hide secret --files-only");
    rig.run("fork main reader --ro secret --ro tests");
    assert_eq!(rig.exec("reader", "cat <&4"), "old");
}

#[apply(rootless_scenario)]
fn an_agent_goes_on_or_starts_under_a_narrower_policy(rig: &Rig) {
    lay_out(rig);
    let model = Model::with_commands(&["echo 1 >>work", "touch src/b && echo 2 >>work"]);
    rig.record(&model);
    rig.fork_and_wait("main@2 narrow --ro src").ok();
    rig.try_record(&model, "second --from narrow --hide secret -- python3 agent.py").ok();
    assert_eq!(["main", "narrow", "second"].map(|branch| work_of(rig, branch)), ["1 2", "1", "1 1"]);
    assert_eq!(model.during(|| [rig.run("replay narrow again"), rig.run("replay second third")]).len(), 0);
    assert_eq!([work_of(rig, "again"), work_of(rig, "third")], ["1", "1 1"]);

    rig.run("new shell");
    rig.exec("shell", "sleep 600 &");
    assert_eq!(rig.try_record(&model, "beside --from shell -- pgrep -c sleep").ok(), "1");
}

#[apply(rootless_scenario)]
fn a_policy_file_reads_the_same_however_it_is_saved(rig: &Rig) {
    lay_out(rig);
    rig.host("mkdir données ~/config");
    let text = "# Règles\nwritable = [\"src\", \"données\"]\n\nread_only = ['~/config']\nhidden = [\"secret\"]\nhosts = [\"Bücher.test.\", \"[::1]:80\"]\nmemory = \"1G\"\npids = 64\n";
    let flags = "--rw src --rw données --ro ~/config --hide secret --allow-host xn--bcher-kva.test --allow-host [::1]:80 --memory 1G --pids 64";
    let wanted = rig.host(&format!("set -f; coppice policy --json {flags}"));
    for saved in [text.to_owned(), format!("\u{feff}{}\r\n", text.replace('\n', "\r\n")), text.trim_end().to_owned()] {
        rig.write("src/policy.toml", saved);
        assert_eq!(rig.host("cd src; coppice policy --json --dir .. --policy policy.toml"), wanted);
    }
    rig.run("new main --policy src/policy.toml");
    assert_eq!((rig.run("policy main --json"), changes_to(rig, "main", "tests/a")), (wanted, String::new()));

    for (text, cause) in [
        ("readonly = []", "unknown field `readonly`, expected one of `read_only`"),
        ("[limits]\npids = 4", "unknown field `limits`"),
        ("gate = 'true'", "unknown field `gate`"),
        ("hidden = 'secret'", "expected a sequence"),
        ("memory = 'lots'", "not a size"),
        ("hosts = ['https://pypi.org']", "a scheme or a path"),
        ("pids = ", "line 3"),
        ("hidden = [“secret”]", "curly quotes"),
        ("hosts = ['“pypi.org”']", "it has '“'"),
        ("memory =\u{a0}'1G'", "memory =\\u{a0}'1G'\nhint: it has an invisible character"),
        ("```toml", "\n  ```toml"),
    ] {
        rig.write("bad.toml", format!("\r\n# é\r\n{text}\r\n"));
        rig.try_run("new other --policy bad.toml").fails(2, &["bad.toml, line 3", cause]);
    }
    let utf16 = |text: &str| Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    for bytes in [b"hidden = ['\xe9']".to_vec(), utf16("\u{feff}pids = 64"), utf16("pids = 64")] {
        rig.write("bad.toml", bytes);
        rig.try_run("new other --policy bad.toml").fails(2, &["bad.toml", "not as UTF-16"]);
    }
    rig.try_run("new other --policy /dev/zero").fails(2, &["larger than 1 MiB"]);
    rig.try_run("new other --ro src --rw src").fails(2, &["writable, and also"]);
}

#[apply(rootless_scenario)]
fn a_policy_compiles_to_a_seatbelt_profile(rig: &Rig) {
    lay_out(rig);
    rig.write("a\")(allow", "");
    rig.host("mkdir -p ~/.cargo/registry");
    let compiled = rig.try_run("policy --seatbelt --rw src --ro src/locked --hide a\")(allow --allow-host localhost:5432 --allow-host pypi.org");
    let rules = [
        "(deny default)",
        r#"(deny file-read* (subpath "/Users") (subpath "/private/var/root") (subpath (param "HOME")))"#,
        r#"(allow file-read* (subpath (string-append (param "HOME") "/.cargo/registry")))"#,
        r#"(deny file-write* (subpath (param "PROJECT")))"#,
        r#"(allow file-write* (subpath (string-append (param "PROJECT") "/src")))"#,
        r#"(deny file-write* (subpath (string-append (param "PROJECT") "/src/locked")))"#,
        r#"(deny file-read* file-write* (subpath (string-append (param "PROJECT") "/a\")(allow")))"#,
        r#"(deny file-write-unlink (literal (string-append (param "PROJECT") "/src")))"#,
        r#"(deny file-read* file-write* (subpath (string-append (param "HOME") "/.ssh")))"#,
        r#"(allow network-outbound (remote tcp "localhost:5432"))"#,
    ];
    let profile = compiled.ok();
    assert_eq!(Vec::from_iter(profile.lines().filter(|line| rules.contains(line))), rules);
    assert!(
        profile.contains("never run on macOS")
            && !profile.contains("pypi.org")
            && compiled.stderr.contains("pypi.org stays closed")
    );
}

#[apply(scenario)]
fn nothing_can_be_renamed_or_linked_over_a_protected_path(rig: &Rig) {
    rig.host("echo old >a; ln a b; mkdir empty secret; coppice new main --ro a --ro empty --hide secret");
    rig.run("fork main fork");
    for branch in ["main", "fork"] {
        let attempts =
            "echo new >>b; mkdir x; for to in empty secret; do ! mv -T x $to && ! touch $to/f || echo $to; done; cat a";
        assert_eq!(rig.exec(branch, attempts), "old");
    }
}

#[apply(scenario)]
fn a_protected_path_stays_so_in_a_step_that_lacks_it(rig: &Rig) {
    rig.host("mkdir ~/config; coppice new main --ro ~/config");
    rig.exec("main", "mkdir -p deep/out secret");
    rig.host(
        "coppice fork main narrow --ro deep/out --hide secret; coppice fork main writer --rw secret; rmdir ~/config",
    );
    ["rollback narrow narrow@0", "rollback writer writer@0", "replay narrow again"]
        .iter()
        .for_each(|line| drop(rig.run(line)));
    for branch in ["narrow", "again"] {
        rig.exec(branch, "! touch deep/out/a && ! touch secret/a && ! touch ~/config/a && ! python3 -c 'import os; os.rename(\"deep\", \"x\")'");
    }
    rig.exec("writer", "! mkdir secret");
    assert_eq!(rig.run("diff narrow --name-status"), "A\tdeep");
    rig.write("none.toml", "writable = []");
    rig.run("new locked --policy none.toml");
    rig.exec("locked", "! touch a");
}
