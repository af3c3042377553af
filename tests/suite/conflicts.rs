//! What is in the way of an `apply` or a `merge`, and what mustn't be lost in one.

use coppice_tests::*;

const ROWS: &str = r#"
import sqlite3, sys, time
db = sqlite3.connect("app.db", isolation_level=None)
db.execute("pragma journal_mode = wal")
db.execute("create table if not exists t (who)")
db.executemany("insert into t values (?)", [(who,) for who in sys.argv[2:]])
print(*[who for who, in db.execute("select * from t")], flush=True)
time.sleep(int(sys.argv[1]))
db.close()
"#;

#[apply(scenario)]
fn ignored_files_never_block_and_an_ignored_folder_goes_as_a_whole(rig: &Rig) {
    rig.repository("printf '*.pyc\\n.env\\nmodules/\\ndist/\\n' >.gitignore; mkdir modules dist; seq 9 | tee .env modules/old dist/old forced.pyc; git add -f forced.pyc");
    rig.run("new main");
    rig.run("fork main copy");
    let change =
        |who: &str| format!("mkdir -p __pycache__; echo {who} | tee x.pyc __pycache__/y modules/{who} >/dev/null");
    rig.exec("main", &format!("{}; sed -i 1s/.*/agent/ .env; echo agent >dist/old; echo 1 >>a", change("agent")));
    rig.exec("copy", &change("copy"));
    assert!(rig.told("merge copy main").contains("modules"));
    rig.host(&format!("{}; sed -i 9s/.*/user/ .env", change("user")));
    let told = rig.told("apply main --on-conflict take");
    assert!(told.lines().count() == 1 && told.ends_with("__pycache__, modules, .env, x.pyc\n"), "{told}");
    assert_eq!(
        rig.host("echo $(cat x.pyc __pycache__/y dist/old .env) modules/*"),
        "user user agent 1 2 3 4 5 6 7 8 user modules/old modules/user"
    );
    rig.run("apply main --take modules");
    assert_eq!(rig.host("echo modules/*"), "modules/agent modules/old modules/user");
    rig.exec("main", "echo agent >forced.pyc");
    rig.host("echo user >forced.pyc");
    rig.try_run("apply main").fails(1, &["forced.pyc"]);
}

#[apply(scenario)]
fn a_database_and_its_log_are_one_thing(rig: &Rig) {
    rig.write("rows.py", ROWS);
    rig.host("python3 rows.py 0 start; coppice new main; coppice fork main idle");
    rig.exec("main", "read < <(exec python3 rows.py 600 branch)");
    rig.run("merge main idle");
    assert_eq!(rig.exec("idle", "python3 rows.py 0 idle"), "start branch idle");
    rig.try_run("merge idle main").fails(1, &["open for writing", "app.db"]);
    rig.host("python3 rows.py 0 user");
    rig.try_run("apply main").fails(1, &["\n  app.db\n"]);
    rig.try_run("apply main --on-conflict markers").fails(1, &["--take PATH"]);
    rig.run("apply main --keep app.db");
    assert_eq!(rig.host("python3 rows.py 0"), "start user");
    rig.host("exec 3< <(exec python3 rows.py 600 killed); read <&3; coppice apply main --take app.db 2>~/error && exit 1; kill -9 $!; wait $! || :");
    rig.host("grep 'open for writing' ~/error; test -s app.db-wal");
    rig.run("apply main --take app.db");
    assert_eq!(rig.host("python3 rows.py 0"), "start branch");
}

#[apply(rootless_scenario)]
fn a_stale_log_of_the_users_never_meets_the_branchs_database(rig: &Rig) {
    rig.write("rows.py", ROWS);
    rig.host("python3 rows.py 0 start; coppice new main");
    rig.exec("main", "python3 rows.py 0 branch");
    rig.host("exec 3< <(exec python3 rows.py 600 user); read <&3; kill -9 $!; wait $! || :");
    rig.try_run("apply main").fails(1, &["app.db"]);
    rig.run("apply main --on-conflict take");
    assert_eq!(rig.host("python3 rows.py 0"), "start branch");
}

#[apply(scenario)]
fn a_file_is_not_replaced_under_its_writer(rig: &Rig) {
    rig.repository("echo '*.log' >.gitignore; touch dev.log");
    rig.run("new main");
    rig.exec("main", "echo 1 | tee -a a b dev.log");
    let script = "exec 3>>a 4>>dev.log 5<b; coppice apply main 2>&1 | grep -c '^  a$'; coppice apply main --keep a 2>&1 | grep -c 'writing.*dev.log'
        echo mine | tee /dev/fd/4 >&3; tail -qn1 a b dev.log";
    assert_eq!(rig.host(script), "1\n1\nmine\n1\nmine");
}

#[apply(rootless_scenario)]
fn conflicts_are_settled_by_side_by_path_or_with_markers(rig: &Rig) {
    rig.host("mkdir d; seq 9 | tee kept marked d/taken gone >/dev/null; coppice new main; coppice fork main copy");
    let edit = |who: &str| format!("sed -i 5s/.*/{who}/ kept marked d/taken; echo {who} >added");
    rig.exec("main", &format!("{}; rm gone", edit("agent")));
    rig.exec("copy", &format!("{}; echo 1 >>gone", edit("user")));
    rig.host(&format!("{}; echo 1 >>gone", edit("user")));
    rig.try_run("apply main --on-conflict markers").fails(1, &["\n  gone\nhint"]);
    rig.try_run("apply main --keep d --take d/").fails(2, &["both kept and taken"]);
    let (how, look) = (
        "--on-conflict markers --keep kept --take ./d --keep gone",
        "echo $(sed -sn 5p kept d/taken) $(sed -n 5,9p marked) $(cat added gone | wc -l)",
    );
    for line in ["apply main", "merge main copy"] {
        assert!(rig.told(&format!("{line} {how}")).contains("conflict markers: added, marked"));
    }
    assert_eq!(rig.host(look), "user agent <<<<<<< ours user ======= agent >>>>>>> theirs 15");
    assert_eq!(rig.exec("copy", look), rig.host(look));
    rig.run("replay copy again");
    assert_eq!(rig.exec("again", look), rig.host(look));
}

#[apply(scenario)]
fn a_file_keeps_its_group_acl_and_attributes(rig: &Rig) {
    // Only root can give the rig's user a second group.
    let (is_root, id) = (User::caller().is_root(), rig.user.uid);
    let group = if is_root { 4242 } else { rig.user.gid };
    let script = format!(
        "mkdir shared; touch f; chgrp {group} f shared; chmod 2770 shared; chmod 640 f; setfacl -m u:4343:r f; setfacl -dm g:4444:rw shared
        setfattr -n user.a -v 1 f; setfattr -n user.b -v 1 f; coppice new main >&2; setfattr -n user.a -v mine f
        coppice exec main 'echo 1 | tee f.new shared/new; setfattr -n user.b -v theirs f.new; chmod 640 f.new; mv f.new f' >&2; coppice apply main >&2
        stat -c '%u %g' f shared/new; stat -c %a f; getfacl -cnE f shared/new | grep :4; getfattr -d f | grep user"
    );
    let mut command = rig.program("bash");
    if is_root {
        command = std::process::Command::new("setpriv");
        command
            .args([&format!("--reuid={id}"), &format!("--regid={id}"), "--groups=4242", "bash"])
            .current_dir(&rig.project)
            .envs(&rig.env);
        command
            .stdin(std::process::Stdio::null())
            .stdout(std::process::Stdio::piped())
            .stderr(std::process::Stdio::piped());
    }
    let wanted =
        format!("{id} {group}\n{id} {group}\n640\nuser:4343:r--\ngroup:4444:rw-\nuser.a=\"mine\"\nuser.b=\"theirs\"");
    assert_eq!(Running::start(command.args(["-ec", &script])).finish().ok(), wanted);
}

#[test]
fn what_cannot_be_read_is_left_out_with_a_warning_as_root() {
    // Root can read anything, and only root can make what another user can't.
    User::root();
    let rig = Rig::new(User::ordinary());
    rig.host("mkdir db; touch db/mine; echo db >.gitignore");
    let theirs = rig.project.join("db/data");
    std::os::unix::fs::DirBuilderExt::mode(&mut std::fs::DirBuilder::new(), 0o700).create(&theirs).unwrap();
    assert!(rig.told("new main").contains("may not read: db/data"));
    rig.host("touch new");
    assert_eq!(column(rig.json("sync main")[0]["changes"].as_array().unwrap(), "path"), ["new"]);
    rig.exec("main", "echo 1 >db/mine");
    rig.run("apply main");
    assert_eq!(rig.host("cat db/mine"), "1");
    rig.exec("main", "rm -r db");
    rig.run("apply main --take db");
    assert_eq!(rig.host("ls db"), "data");
}
