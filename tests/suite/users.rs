//! An image's users without root: with subordinate ids, and without. Only root can give a test's user a range.

use coppice_tests::*;
use serde_json::Value;

use crate::harbor_tasks::{rewards, roll_out_once};

/// The small root, with a file of a user whom the usual range lacks.
const FAR_IMAGE: &str = r#"layout("far", base(), layer(file("srv/far", uid=70000, mode=0o4755)))"#;

/// Each has a name, a right solution, and a test.
const TASKS: [[&str; 3]; 6] = [
    ["su", "useradd -m ann && su ann -c 'id -un >~/who'", "[[ $(cat ~ann/who; stat -c %U ~ann/who) = ann?ann ]]"],
    [
        "postgres",
        "pg_createcluster 15 task -p 5555 --start -- -N && su postgres -c 'createdb -p 5555 shop'",
        "su postgres -c 'psql -p 5555 -c select shop'",
    ],
    [
        "sshd",
        "useradd -ms /bin/bash git -p x; ssh-keygen -qt ed25519 -N '' -f /key; install -Do git /key.pub ~git/.ssh/authorized_keys; \
         mkdir -p /run/sshd; /usr/sbin/sshd",
        "[[ $(ssh -i /key -o StrictHostKeyChecking=no -o BatchMode=yes git@localhost id -un) = git ]]",
    ],
    [
        "setfacl",
        "mkdir -m 700 /srv/team; setfacl -m u:mail:rwx,d:g:news:r /srv/team",
        "getfacl /srv/team | grep -x default:group:news:r-- && setpriv --reuid mail touch /srv/team/new",
    ],
    ["owners", "touch /srv/page; chown www-data:adm /srv/page", "[[ $(stat -c %U:%G /srv/page) = www-data:adm ]]"],
    [
        "set-id",
        "install -o mail -m 4755 /usr/bin/id /srv/id; echo 'news ALL=NOPASSWD: /usr/sbin/chroot' >/etc/sudoers.d/news",
        "[[ $(/srv/id -un; setpriv --reuid news sudo chroot --userspec games / id -un) = mail?games ]]",
    ],
];

fn write_task(rig: &Rig, image: &str, [name, solution, test]: [&str; 3]) {
    rig.write(&format!("suite/{name}/task.toml"), format!("[environment]\ndocker_image = \"{image}\""));
    rig.write(&format!("suite/{name}/instruction.md"), solution);
    let test = format!("#!/bin/bash\n{test}\necho $(($? == 0)) >/logs/verifier/reward.txt");
    rig.write(&format!("suite/{name}/tests/test.sh"), test);
}

fn roll_out_tasks(rig: &Rig) -> Finished {
    let image = debian_with_services();
    TASKS.into_iter().for_each(|task| write_task(rig, &image, task));
    Running::start(&mut rig.coppice(&["images", "add", &image])).finish_however_long().ok();
    roll_out_once(rig, "suite", &["-K0", "--json"])
}

fn scores_six(rig: &Rig) {
    let done = roll_out_tasks(rig);
    done.ok();
    assert_eq!(rewards(rig), "owners=1.0 postgres=1.0 set-id=1.0 setfacl=1.0 sshd=1.0 su=1.0", "{done}");
    assert!(!done.stderr.contains("doctor") && !done.stderr.contains("keeps its full reward"), "{done}");
}

/// Runs a command whose step must be complete.
#[track_caller]
fn step(rig: &Rig, branch: &str, command: &str) -> String {
    let done = rig.try_exec(branch, command);
    assert!(!done.stderr.contains("warning: "), "{done}");
    done.ok()
}

/// The session is a shell on a terminal, which counts the lines that it is sent. Logins come and go beside it.
fn sshd_forks_under_load(rig: &Rig) {
    rig.run(&format!("new main --image {} --no-dir", debian_with_services()));
    let start = format!(
        r#"{}; cd /tmp; mkfifo in out
        login() {{ ssh -qi /key -o StrictHostKeyChecking=no -o BatchMode=yes git@localhost "$@"; }}
        login -tt 'stty -echo -onlcr; T=$SRANDOM; echo; while read; do echo $T:$((++n)):$(id -un; stat -c %U:%G $(tty)); done' <in >out &
        exec 7>in 8<out; read -u 8; ask() {{ echo >&7; read -t 20 -u 8; echo $REPLY; }}; ask"#,
        TASKS[2][1]
    );
    let first = step(rig, "main", &start);
    let token = first.strip_suffix(":1:git git:tty").unwrap_or_else(|| panic!("the first answer is {first}"));
    // This leaves a process that has changed its root and its user, and waits under a seccomp filter for a login.
    step(rig, "main", "exec 9<>/dev/tcp/localhost/22; echo SSH-2.0-idle >&9; read -u 9; read -N 1 -u 9");
    let load = "until [ -e enough ]; do ask; done >answers & asking=$!
        until [ -e enough ]; do login true || echo failed; done &>failures & working=$!";
    step(rig, "main", &format!("{load}; {}", eventually("[ -s answers ]")));
    let check = |branch: &str| {
        let answers = step(rig, branch, "touch enough; wait $asking $working; cat failures answers; ask");
        let expected = (2..).take(answers.lines().count()).map(|count| format!("{token}:{count}:git git:tty"));
        assert_eq!(answers, Vec::from_iter(expected).join("\n"), "{branch}");
    };
    for _ in 0..std::env::var("COPPICE_TEST_MOMENTS").map_or(3, |count| count.parse().unwrap()) {
        step(rig, "main", &format!("sleep .{:03}", fastrand::u32(..300)));
        rig.run("fork main busy");
        check("busy");
        rig.run("discard busy");
    }
    rig.in_every_copy(check);
}

/// Gives files and processes of several users, and defines `look`, which prints all that they have.
const FURNISH: &str = r#"useradd -m -G adm,mail ann; mkdir -p /srv/d/sub; cd /srv
    cp /usr/bin/id id; cp /usr/bin/cat cat; echo secret >d/file; mkfifo d/fifo; ln -s file d/link
    chown -Rh ann:news d id; chmod 6755 id; chmod 640 d/file; setcap cap_dac_override=ep cat
    setfacl -m u:games:r,g:65534:w d/file; setfacl -m d:u:ann:rx d/sub
    setpriv --reuid ann --regid news --init-groups sleep 600 & job=$!
    chroot --userspec games:games --groups 65534 /srv/.. sleep 600 & jailed=$!
    until [[ $(cat /proc/{$job,$jailed}/comm) = sleep?sleep ]]; do :; done; cd /
    look() ( cd /srv; stat -c '%n %u:%g %a' d d/* id; getfacl -nR d; getcap -n cat; ./id -un
        setpriv --reuid nobody ./cat d/file; setpriv --reuid nobody cat d/file 2>&1
        grep -hE '^(Uid|Gid|Groups|CapEff)' /proc/{$job,$jailed}/status )"#;

fn describe(rig: &Rig, rev: &str) -> Vec<String> {
    use coppice_trace::{Commit, Objects, Store, directory};
    let id = rig.id(rev).parse().unwrap();
    rig.run("daemon stop");
    let copy = tempfile::tempdir().unwrap();
    let script = r#"cd "$0" && cp -r format index.db* packs "$1""#;
    Running::start(std::process::Command::new("sh").args(["-c", script]).arg(&rig.store).arg(copy.path()))
        .finish()
        .ok();
    let store = Store::open(copy.path()).unwrap();
    let files = store.load::<Commit>(id).unwrap().files;
    let paths =
        "/srv/d /srv/d/file /srv/d/fifo /srv/d/link /srv/d/sub /srv/id /srv/cat /home/ann /etc/shadow".split(' ');
    let meta = |path: &str| directory::find(&store, files, path.as_ref()).unwrap().unwrap().meta;
    paths.map(|path| format!("{path} {:?}", coppice_trace::Meta { mtime: (0, 0), ..meta(path) })).collect()
}

fn finding(rig: &Rig, before: &str) -> (String, String) {
    let findings = rig.host(&format!("{before} coppice doctor --json"));
    let mut findings = findings.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let found = findings.find(|finding| finding["check"] == "subordinate ids").unwrap();
    (found["status"].as_str().unwrap().to_owned(), format!("{} {}", found["detail"], found["fixes"]))
}

/// One works inside its new root, one has its working directory outside, and one has changed its root twice.
#[apply(scenario)]
fn processes_keep_their_changed_roots(rig: &Rig) {
    rig.run(&format!("new main --image {} --no-dir", debian()));
    let program = r#"
import os, sys, threading, time
name = sys.argv[1]
held, token = open("/jail/held", "a"), os.urandom(4).hex()
os.chdir("/etc"); os.chroot("/jail")
if name != "outside": os.chdir("/")
if name == "twice": os.chroot("inner"); os.chdir("/")
def work():
    while not os.path.exists("/go"): time.sleep(.01)
    os.rename(f"/{name}", f"/{name}-moved")
    is_same = name == "twice" or os.path.samestat(os.fstat(held.fileno()), os.stat("/held"))
    os.write(os.open(f"/{name}-moved/out", os.O_WRONLY), f"{token} {is_same} {os.path.exists('passwd')}\n".encode())
threading.Thread(target=work).start()
print(token, True, name == "outside", flush=True)"#;
    let start = format!(
        "cat >/jailed.py <<'END'{program}\nEND
        for name in inside outside inner/twice; do
            mkdir -p /jail/$name; touch /jail/$name/out; head -1 <(python3 /jailed.py ${{name#*/}})
        done"
    );
    let expected = step(rig, "main", &start);
    let outputs = "/jail/{inside,outside,inner/twice}-moved/out";
    let ending = format!(
        "touch /jail/{{,inner/}}go; {}; cat {outputs}",
        eventually(&format!("[ $(cat {outputs} 2>&- | wc -l) = 3 ]"))
    );
    rig.in_every_copy(|branch| assert_eq!(step(rig, branch, &ending), expected, "{branch}"));
}

/// The mediator answers such a process's `stat`, from the daemon's user namespace.
fn a_restored_process_sees_the_owner_of_what_it_holds(rig: &Rig, owner: &str) {
    rig.run(&format!("new main --image {} --no-dir", debian()));
    let program = r#"import ctypes, os, struct, time
held, found = os.open("/held", os.O_RDONLY), ctypes.create_string_buffer(256)
print(flush=True)
while not os.path.exists("/go"): time.sleep(.01)
ctypes.CDLL(None).statx(held, b"", 0x1000, 0x7ff, found)
print("%d:%d" % os.fstat(held)[4:6], "%d:%d" % struct.unpack_from("II", found, 20), oct(os.fstat(held).st_mode))"#;
    step(
        rig,
        "main",
        &format!("install -m 640 /dev/null /held; chown {owner} /held; exec 7< <(python3 -c '{program}'); read -u 7"),
    );
    rig.run("fork main side");
    assert_eq!(step(rig, "side", "touch /go; cat <&7"), format!("{owner} {owner} 0o100640"));
}

#[test]
fn with_one_user_a_restored_process_sees_its_files_as_roots() {
    a_restored_process_sees_the_owner_of_what_it_holds(&Rig::with_range(None), "0:0");
}

#[test]
fn with_one_user_files_show_the_owners_that_they_would_have() {
    let rig = Rig::with_range(None);
    rig.run(&format!("new main --image {} --no-dir", debian()));
    let furnish = "mkdir -p /srv/d/sub; cd /srv; touch d/{file,back,half} d/sub/inner; ln d/file d/twin; install -m 4755 /bin/true d/set-id
        chown -R 70000:news d; chown 0:0 d/back; chown mail d/half; cp -a d/file kept; cp --preserve=xattr d/file plain
        tar -cf old.tar --owner 501 --group 20 plain; mkdir out; tar -C out -xf old.tar; : >>/etc/shadow";
    rig.exec("main", furnish);
    let look = "cd /srv; stat -c '%n %u:%g' d d/* d/sub/* kept plain out/* /etc/{shadow,gshadow}; stat -c %a d/set-id; stat -Lc %u - <kept";
    let expected = "d 70000:9\nd/back 0:0\nd/file 70000:9\nd/half 8:9\nd/set-id 70000:9\nd/sub 70000:9\nd/twin 70000:9\n\
        d/sub/inner 70000:9\nkept 70000:9\nplain 0:0\nout/plain 501:20\n/etc/shadow 0:42\n/etc/gshadow 0:42\n755\n70000";
    rig.run("fork main moved");
    assert_eq!(step(&rig, "moved", &format!("mv d e; mv e d; {look}")), expected);
    assert_eq!(rig.exec("moved", "chown games d/file; stat -c %U d/twin; chown mail gone 2>&-; echo $?"), "games\n1");
    rig.run("fork main@0 merged");
    rig.run("merge main merged");
    assert_eq!(step(&rig, "merged", look), expected);
    rig.in_every_copy(|branch| assert_eq!(step(&rig, branch, look), expected, "{branch}"));
}

#[test]
fn without_a_range_right_solutions_score_or_are_named_failures() {
    let rig = Rig::with_range(None);
    let done = roll_out_tasks(&rig);
    let failures = done.object()["job"]["failures"].as_array().unwrap().clone();
    assert_eq!((done.status, failures.len()), (1, 5), "{done}");
    assert_eq!(rewards(&rig), "owners=1.0");
    for cause in column(&failures, "cause") {
        assert!(cause.contains("only one user") && cause.contains("coppice doctor"), "{cause}");
    }

    // Work that is wrong by itself still scores 0, though apt has given files to its own users.
    let apt = "apt-get -o APT::Sandbox::User=_apt clean; apt-get update; dpkg-deb --help; apt-get -y remove acl; \
        tar -cf /old.tar --owner 501 /etc/hostname; tar -C /tmp -xf /old.tar; mkdir -p /p/DEBIAN; cd /p/DEBIAN; echo chown mail /old.tar | cat <(echo '#!/bin/sh') - >postinst; \
        chmod 755 postinst; { echo Package: own; echo Version: 1; echo Architecture: all; } >control; dpkg-deb -b /p; dpkg -i /p.deb";
    write_task(
        &rig,
        &debian_with_services(),
        ["wrong", apt, "command -v getfacl || ! dpkg -s own | grep -q 'ok installed'"],
    );
    let done = roll_out_once(&rig, "suite/wrong", &["-K0"]);
    assert_eq!(rewards(&rig), "wrong=0.0", "{done}");

    let unpack = "tar -cf /old.tar --owner 501 /etc/hostname; tar -C /tmp -xf /old.tar";
    write_task(
        &rig,
        &debian_with_services(),
        ["tar", unpack, "[[ $(stat -c %u:%g /tmp/etc/* /etc/shadow) = 501:0?0:42 ]]"],
    );
    let done = roll_out_once(&rig, "suite/tar", &["-K0"]);
    assert_eq!(rewards(&rig), "tar=1.0", "{done}");

    write_task(&rig, &debian_with_services(), ["anyway", "touch /made; chown mail /made", "[[ -e /made ]]"]);
    let done = roll_out_once(&rig, "suite/anyway", &["-K0"]);
    assert!(rewards(&rig) == "anyway=1.0" && done.stderr.contains("keeps its full reward"), "{done}");

    for (name, test) in
        [("verifier", "[[ $(su mail -s /bin/sh -c whoami) = mail ]]"), ("unjudged", "chown mail /; exit")]
    {
        write_task(&rig, &debian_with_services(), [name, "true", test]);
        roll_out_once(&rig, &format!("suite/{name}"), &["-K0"]).complains(1, &["its check had", "only one user"]);
    }
    rig.write("mail.toml", "[[task]]\nprompt = 'true'\ncheck = '! test -w /etc'\ndir = 'suite/tar/tests'");
    roll_out_once(&rig, "mail.toml", &["-K0", "--image", &debian(), "--user", "mail"])
        .complains(1, &["root's files to uid 8"]);
    rig.run(&format!("new user --image {} --no-dir --user mail", debian_with_services()));
    assert!(rig.try_exec("user", "sudo true").stderr.contains("ran the set-id program /usr/bin/sudo"));
}

mod as_root {
    use super::*;

    fn with_range() -> Rig {
        Rig::with_range(Some(USUAL_RANGE))
    }

    #[test]
    fn root_scores_six() {
        scores_six(&Rig::new(User::root()));
    }

    #[test]
    fn a_user_with_a_range_scores_six() {
        scores_six(&with_range());
    }

    #[test]
    fn with_a_range_apt_downloads_as_its_own_user() {
        crate::images::installs_a_package(&with_range(), true);
    }

    #[test]
    fn with_a_range_a_restored_process_sees_the_owners_of_its_files() {
        a_restored_process_sees_the_owner_of_what_it_holds(&with_range(), "8:9");
    }

    #[test]
    fn roots_sshd_forks_with_a_session_under_load() {
        sshd_forks_under_load(&Rig::new(User::root()));
    }

    #[test]
    fn with_a_range_sshd_forks_with_a_session_under_load() {
        sshd_forks_under_load(&with_range());
    }

    #[test]
    fn owners_acls_and_capabilities_are_as_roots_in_every_copy_and_store() {
        let (root, user) = (Rig::new(User::root()), with_range());
        let [expected, seen] = [&root, &user].map(|rig| {
            rig.run(&format!("new main --image {} --no-dir", debian_with_services()));
            step(rig, "main", FURNISH);
            step(rig, "main", "look")
        });
        assert!(expected.contains("ann\nsecret\ncat: d/file: Permission denied"), "{expected}");
        assert_eq!(seen, expected);
        assert_eq!(describe(&user, "main@1"), describe(&root, "main@1"));
        user.in_every_copy(|branch| assert_eq!(step(&user, branch, "look"), expected, "{branch}"));

        user.run("fork main@1 moved");
        let renaming =
            "setpriv --reuid ann mv /srv/d/sub /srv/d/bus; mv /srv/d/bus /srv/d/sub; mv /srv/d /d; mv /d /srv; look";
        assert_eq!(step(&user, "moved", renaming), expected);
        user.run("fork main@0 merged");
        user.run("merge main merged");
        let files = "cd /srv; stat -c '%n %u:%g %a' d d/* id; getfacl -n d/file; getcap -n cat";
        assert_eq!(step(&user, "merged", files), step(&root, "main", files));

        for (from, to, name) in [(&root, &user, "of-root"), (&user, &root, "of-user")] {
            from.run(&format!("push main@1 ../remote {name}"));
            from.carry_remote_to(to);
            to.run(&format!("pull ../remote {name}"));
            assert_eq!(step(to, name, "look"), expected, "{name}");
        }
    }

    #[test]
    fn the_users_folders_get_no_other_owner_and_the_store_can_be_deleted() {
        let rig = with_range();
        rig.make_images(
            r#"layout("oci", base(), layer(folder("srv/closed", mode=0o555), file("srv/closed/x")), User="app")"#,
        );
        rig.host("git init -q; echo 1 >mine; git add .; git -c user.name=a -c user.email=a@b commit -qm first");
        rig.run("new app --image ../oci");
        rig.exec("app", "mkdir -m 700 ~/own; touch ~/own/file; echo 2 >>mine");
        rig.host("echo 3 >later; coppice sync app");
        assert_eq!(rig.exec("app", "stat -c %u:%g later .git/index"), "1234:1235\n1234:1235");
        rig.run("new main --image ../oci --user root");
        rig.exec("main", "mkdir new; cp /bin/id new; chown -R app:app new; chmod 6755 new/id; chmod 2700 new");
        rig.host("coppice merge app main; coppice fork main side; coppice apply main; coppice checkout main ../copy");
        assert_eq!(rig.run("cat main /home/app/own/file") + &rig.host("cat mine; ls ../copy/new"), "1\n2\nid");
        assert_eq!(rig.host("find . ../copy ! -uid $UID -o ! -gid $(id -g) -o -perm /6000"), "");

        let strangers = "find ../store -type d ! -uid $UID -print -prune | wc -l";
        assert_ne!(rig.host(strangers), "0");
        rig.run("daemon stop");
        assert_eq!(rig.host(strangers), "0");
        let modes = "stat -c %u:%g:%a /home/app /home/app/own /srv/closed";
        assert_eq!(rig.exec("side", modes), "1234:1235:755\n1234:1235:700\n0:0:555");
        rig.host("coppice discard app; coppice gc --keep 0; coppice verify");
        rig.kill_daemon();
        rig.host("coppice daemon stop; rm -r ../store");

        // A daemon ends once its socket is gone.
        rig.host("coppice new again --image ../oci; coppice exec again 'mkdir ~/new; touch ~/new/file'");
        let pid = rig.daemon_pid();
        rig.host("! rm -rf ../store 2>/dev/null");
        await_that("the daemon ends", || has_ended(pid));
        rig.host("rm -r ../store");
    }

    #[test]
    fn a_range_opens_nothing_to_a_branch_on_the_hosts_files() {
        let rig = with_range();
        rig.host("mkdir ~/shown");
        let subordinate = USUAL_RANGE.split(':').next().unwrap();
        let script = format!(
            "mkdir project/theirs shared; echo secret | tee project/secret home/shown/secret home/.gitconfig >shared/secret
            cp /usr/bin/id shared; chown {subordinate}:{subordinate} home/shown/secret home/.gitconfig; chmod 600 home/shown/* home/.gitconfig
            chown -R {subordinate}:{subordinate} project/secret project/theirs shared; chmod 600 */secret; chmod 4755 shared/id"
        );
        Running::start(std::process::Command::new("sh").args(["-ec", &script]).current_dir(&rig.root)).finish().ok();
        assert!(rig.try_run("new main --rw ../home/shown").stderr.contains("left out what you may not read: secret"));
        let look = "id -u; ../shared/id -u; cat secret ../shared/secret 2>/dev/null; grep CapBnd /proc/self/status; touch theirs/new";
        assert_eq!(rig.exec("main", look), format!("{0}\n{0}\nCapBnd:\t{1}", rig.user.uid, "0".repeat(16)));
        rig.try_exec("main", "mv ~/shown/secret ~/shown/moved");
        rig.run("fork main side");
        assert_eq!(rig.exec("side", "ls ~/shown; cat ~/shown/* ~/.gitconfig 2>/dev/null; :"), "secret");
        rig.try_run("apply main").fails(1, &["theirs/new", "Permission denied"]);
        rig.exec("main", "rm theirs/new; chmod 777 theirs");
        rig.try_run("apply main").fails(1, &["theirs", "only its owner"]);
    }

    #[test]
    fn a_store_goes_on_when_its_user_gains_changes_and_loses_a_range() {
        let mut rig = Rig::with_range(None);
        rig.make_images(&format!("{FAR_IMAGE}; layout('oci', base())"));
        let starts =
            [("host", ""), ("root", "--image ../oci"), ("app", "--image ../oci --user app"), ("far", "--image ../far")];
        for (name, options) in starts {
            rig.run(&format!("new {name} {options}"));
            rig.exec(name, "mark=kept; echo 1 >file; sleep 600 >>file & job=$!");
            rig.run(&format!("fork {name} {name}-early"));
        }
        for (round, range) in [Some(USUAL_RANGE), Some("1910000000:66000"), None].into_iter().enumerate() {
            rig.run("daemon stop");
            rig.set_range(range);
            for (name, _) in starts {
                let forked = rig.try_run(&format!("fork {name}@1 {name}-{round}"));
                forked.ok();
                assert_eq!(
                    forked.stderr.contains("/srv/far has uid 70000"),
                    name == "far" && range.is_some(),
                    "{forked}"
                );
                assert_eq!(rig.exec(&format!("{name}-{round}"), "kill $job && echo $mark >>file; cat file"), "1\nkept");
            }
            assert_eq!(rig.exec(&format!("root-{round}"), "stat -c %u /home/app"), "1234");
            if round == 0 {
                rig.exec("root", "setpriv --reuid app sleep 600 & until [[ $(</proc/$!/comm) = sleep ]]; do :; done");
            }
        }
        rig.try_run("fork root second").fails(1, &["ran as uid 1234", "only one user"]);
        rig.host("coppice fork root second --files-only; coppice verify; coppice daemon stop; rm -r ../store");
    }

    #[test]
    fn an_id_beyond_the_range_is_named() {
        let (root, rig) = (Rig::new(User::root()), with_range());
        let cause = "uid 70000, which is beyond your 65536 subordinate ids in /etc/subuid";
        for rig in [&root, &rig] {
            rig.make_images(&format!("{FAR_IMAGE}; layout('oci', base())"));
        }
        rig.try_run("new main --image ../far").fails(1, &["/srv/far", cause]);
        rig.try_run("new main --image ../oci --user 70000").fails(1, &["user", cause]);
        rig.run("new main --image ../oci");
        step(&rig, "main", "touch file; chown 65536:65536 file");
        let given = rig.try_exec("main", "chown 70000 file && stat -c %u file");
        assert!(given.text() == "65536" && given.stderr.contains(cause), "{given}");
        rig.try_exec("main", "setpriv --reuid 70000 true").complains(127, &["Invalid argument", cause]);
        write_task(&rig, &debian_with_services(), ["escape", "touch /made; chown 70000 /made", "false"]);
        let done = roll_out_once(&rig, "suite/escape", &["-K0"]);
        assert!(rewards(&rig) == "escape=0.0" && done.stderr.contains(cause), "{done}");

        root.host("coppice new far --image ../far --no-dir; coppice push far ../remote");
        root.carry_remote_to(&rig);
        rig.run("pull ../remote far");
        rig.try_run("fork far copy").fails(1, &["/srv/far", cause]);
    }

    #[test]
    fn a_root_folder_keeps_its_owners() {
        let rig = with_range();
        rig.make_images("open('base.tar', 'wb').write(base())");
        let script = "for root in of-root of-user; do mkdir $root; tar -xf base.tar -C $root; done
            chown -Rh 33:33 of-user; chown 1900001233:1900001234 of-user/home/app";
        Running::start(std::process::Command::new("sh").args(["-ec", script]).current_dir(&rig.root)).finish().ok();
        for name in ["of-root", "of-user"] {
            rig.run(&format!("new {name} --image ../{name}"));
            assert_eq!(rig.exec(name, "stat -c %u:%g /etc/passwd /home/app"), "0:0\n1234:1235", "{name}");
        }
    }

    #[test]
    fn doctor_has_the_fix_for_each_lack_of_a_range() {
        let mut rig = Rig::with_range(None);
        let warns = |rig: &Rig, before, words: &[&str]| {
            let (status, text) = finding(rig, before);
            assert!(status == "warning" && words.iter().all(|word| text.contains(word)), "{status}: {text}");
        };
        warns(
            &rig,
            "",
            &["/etc/subuid has no range", "usermod --add-subuids 100000-165535 --add-subgids 100000-165535"],
        );
        rig.run("ls");
        rig.set_range(Some(USUAL_RANGE));
        warns(&rig, "", &["the daemon that runs has none", "coppice daemon stop"]);
        rig.run("daemon stop");
        assert_eq!(finding(&rig, "").0, "ok");
        warns(&rig, "setpriv --no-new-privs", &["no_new_privs is set", "NoNewPrivileges="]);
        rig.host("cp /usr/bin/newuidmap ../bin");
        warns(&rig, "", &["newuidmap failed", "set-uid root"]);
        rig.host("rm ../bin/newuidmap");
        rig.set_range(Some("1900000000:1000"));
        warns(&rig, "", &["uids up to 1000", "--add-subuids 1900001000-1900066535"]);
    }
}
