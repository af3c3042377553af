//! A revision from another store gets what its puller allows, and nothing that it names itself.

use coppice_runtime::Policy;
use coppice_tests::*;
use coppice_trace::{BranchRef, Commit, Objects, Store, Writer};

use crate::agents::COMMANDS;
use crate::remote::neighbour;

/// Pushes a copy of main's tip that another machine, or a forger, might have made.
fn push_altered(rig: &Rig, name: &str, alter: impl FnOnce(&mut Commit, &mut Writer)) {
    rig.run("daemon stop");
    let store = Store::open(&rig.store).unwrap();
    let (mut writer, tip) = (store.writer(), store.refs(|refs| refs.branch("main")).unwrap().unwrap().tip);
    let mut commit: Commit = store.load(tip).unwrap();
    alter(&mut commit, &mut writer);
    let id = writer.save(&commit).unwrap();
    writer
        .commit(|refs| {
            refs.add_commit(id, &commit)
                .and_then(|()| refs.set_branch(&BranchRef::new(name.into(), id, commit.policy, 0)))
        })
        .unwrap();
    drop(store);
    rig.run(&format!("push {name} ../remote"));
}

fn push_with_policy(rig: &Rig, name: &str, alter: impl FnOnce(&mut Policy)) {
    push_altered(rig, name, |commit, writer| {
        let mut policy = writer.load(commit.policy).unwrap();
        alter(&mut policy);
        commit.policy = writer.save(&policy).unwrap();
    });
}

#[apply(rootless_scenario)]
fn it_brings_no_hook_and_no_host(rig: &Rig) {
    let other = neighbour(rig);
    let (server, ran) = (Model::with_commands(&[]), || rig.host("cat ../ran 2>/dev/null | sort -u; : >../ran"));
    let host = server.url.trim_start_matches("http://");
    rig.host(&format!(
        "mkdir locked; echo 'echo env >>../ran' >planted
        coppice new main --gate 'echo gate >>../ran' --review 'echo review >>../ran' --allow-host {host} --env BASH_ENV=planted --pids 99
        coppice exec main --undo 'echo undo >>../ran' true; coppice exec main true
        coppice fork main narrow --ro locked; coppice push main ../remote; coppice push narrow ../remote"
    ));
    assert_eq!(ran(), "env\ngate\nreview");

    let warned = other.try_run("pull ../remote main").stderr;
    assert!(warned.contains("none of its gates") && warned.contains(&format!("no longer reach {host}")), "{warned}");
    let reaches = |branch| other.try_exec(branch, &format!(": </dev/tcp/{}", host.replace(':', "/"))).status == 0;
    other.host("coppice replay main again; coppice rollback again again@0; coppice fork main@1 early; coppice merge main early");
    assert_eq!(["main", "again", "early"].map(reaches), [false; 3]);
    assert!(other.run("rollback main main@0").contains("another store's"));
    other.try_run(&format!("fork main wide --allow-host {host}")).fails(1, &["can only narrow"]);
    assert_eq!(ran(), "");

    other
        .try_with(
            &format!("pull ../remote narrow --allow-host {host} --allow-host example.org --pids 500 --gate _"),
            &["echo own >>../ran"],
        )
        .ok();
    let policy = &other.json("policy narrow")[0];
    assert_eq!((&policy["hosts"], &policy["pids"], reaches("narrow")), (&[host].into(), &99.into(), true));
    other.try_exec("narrow", "touch locked/x").complains(1, &["Read-only"]);
    assert_eq!(ran(), "own");

    other.host("coppice daemon stop; rm $COPPICE_HOME/index.db*");
    other.try_run(&format!("fork {} rebuilt", rig.id("main"))).fails(1, &["lost with the index", "pull it again"]);
    other.run("pull ../remote main rebuilt");
    assert_eq!((reaches("rebuilt"), ran()), (false, String::new()));
}

#[apply(rootless_scenario)]
fn its_upstream_never_gets_a_request(rig: &Rig) {
    let (other, theirs, ours) = (neighbour(rig), Model::with_commands(&COMMANDS), Model::with_commands(&COMMANDS));
    rig.record(&theirs);
    rig.fork_and_wait(&format!("main@2 steered --upstream {}", theirs.url)).ok();
    rig.run("push steered ../remote");
    let asked = theirs.during(|| {
        other.host("coppice pull ../remote steered@3 run; coppice resume run");
        other.try_run("wait run").fails(125, &["needs a fork with --upstream"]);
        other.host("coppice fork run edited --paused; coppice exec edited true; coppice resume edited; coppice replay run again --live");
        other.try_with("fork run undone --paused --review _", &["! grep -q bad"]).ok();
        other.try_exec("undone", "touch bad").fails(126, &[]);
        other.run("resume undone");
        for name in ["edited", "again", "undone"] {
            other.try_run(&format!("wait {name}")).fails(125, &["needs a fork with --upstream"]);
        }
        other.host(&format!("coppice pull ../remote steered@3 named --upstream {}; coppice resume named; coppice wait named", ours.url));
    });
    assert_eq!((asked.len(), ours.requests().len()), (0, 3));
}

#[apply(rootless_scenario)]
fn each_branch_keeps_the_grant_of_its_own_pull(rig: &Rig) {
    let (other, [theirs, first, second]) = (neighbour(rig), [(); 3].map(|()| Model::with_commands(&COMMANDS)));
    rig.record(&theirs);
    rig.run("push main ../remote");
    let askers = |rev: &str| {
        let before = [&first, &second].map(|model| model.requests().len());
        other.fork_and_wait(&format!("{rev} try")).ok();
        other.run("discard try");
        [first.requests().len() > before[0], second.requests().len() > before[1]]
    };
    other.run(&format!("pull ../remote main one --upstream {}", first.url));
    other.run(&format!("pull ../remote main two --upstream {}", second.url));
    other.run("pull ../remote main gated --gate false");
    assert_eq!(["one@3", "two@3"].map(askers), [[true, false], [false, true]]);
    other.try_run("fork gated@3 try").fails(1, &["--upstream"]);
    assert_eq!(
        ["one@1", "gated@1"].map(|rev| other.json(&format!("policy {rev}"))[0]["gates"][0].is_object()),
        [false, true]
    );

    // By now a sandbox stands by for this step.
    other.run(&format!("pull ../remote main one --upstream {}", second.url));
    assert_eq!(askers("one@3"), [false, true]);
}

#[apply(rootless_scenario)]
fn another_base_or_processor_is_refused_by_name(rig: &Rig) {
    let other = neighbour(rig);
    rig.host(
        "mkdir -p ~/.ssh/inner ../volume; echo key >~/.ssh/id; coppice new main; coppice exec main 'echo new >file'",
    );
    push_with_policy(rig, "system", |policy| policy.host = "Plan 9 as uid 7".to_owned());
    push_with_policy(rig, "home", |policy| policy.home = Some("/tmp/theirs".into()));
    push_with_policy(rig, "project", |policy| policy.project = rig.home.join(".ssh/inner").into());
    push_with_policy(rig, "volume", |policy| policy.volumes.push(rig.root.join("volume").into()));
    for (name, cause) in [
        ("system", "on Plan 9 as uid 7, and this is "),
        ("home", "/tmp/theirs"),
        ("project", "no branch may see"),
        ("volume", "--rw"),
    ] {
        assert!(other.try_run(&format!("pull ../remote {name}")).stderr.contains(cause));
        other.try_exec(name, "true").fails(125, &[cause]);
        other.try_run(&format!("fork {name} try --files-only")).fails(1, &[cause]);
        other.try_run(&format!("run try --from {name} -- true")).fails(125, &[cause]);
    }
    other.host("coppice pull ../remote volume --rw ../volume; coppice exec volume true");
    other.try_run("apply system").fails(1, &["on another machine", "--dir"]);
    assert_eq!(other.host("coppice apply system --dir . >/dev/null; cat file"), "new");

    push_with_policy(rig, "inner", |policy| policy.hidden.push(rig.home.join(".ssh/inner").into()));
    other.run("pull ../remote inner");
    other.try_exec("inner", "cat ~/.ssh/id").complains(1, &["No such file"]);
    push_with_policy(rig, "dots", |policy| policy.project = "/tmp/../etc".into());
    other.try_run("pull ../remote dots").fails(1, &["/tmp/../etc"]);

    push_altered(rig, "processor", |commit, writer| {
        let mut image = writer.get(commit.processes.unwrap()).unwrap();
        let feature = image.windows(6).position(|name| name == b"popcnt").unwrap();
        image[feature..][..6].copy_from_slice(b"future");
        commit.processes = Some(writer.put(&image).unwrap());
    });
    assert!(other.try_run("pull ../remote processor").stderr.contains("a CPU with future"));
    other.try_run("fork processor try").fails(1, &["a CPU with future", "--files-only"]);
    other.host("coppice fork processor try --files-only; coppice exec try 'cat file'; coppice verify");
}

#[test]
fn a_process_of_a_second_user_comes_back_only_as_root() {
    let (here, there) = (Rig::new(User::root()), Rig::new(User::ordinary()));
    here.make_images(r#"layout("oci", base())"#);
    here.run("new main --image ../oci --no-dir");
    here.exec("main", "read < <(exec setpriv --reuid 1234 bash -c 'echo; exec sleep 600')");
    here.run("push main ../remote");
    here.carry_remote_to(&there);
    there.run("pull ../remote main");
    there.try_run("fork main try").fails(1, &["ran as uid 1234", "--files-only"]);
}

#[apply(rootless_scenario)]
fn its_policy_shows_no_more_of_the_home_folder_than_the_puller_does(rig: &Rig) {
    let other = neighbour(rig);
    rig.host("mkdir ~/Documents; echo secret >~/Documents/a; ln -s ~/Documents link; coppice new main");
    let documents = rig.home.join("Documents");
    push_with_policy(rig, "unbounded", |policy| policy.view = None);
    push_with_policy(rig, "homeless", |policy| (policy.view, policy.home) = (Some(Default::default()), None));
    push_with_policy(rig, "shown", |policy| policy.view.as_mut().unwrap().shown.push(documents.clone().into()));
    push_with_policy(rig, "path", |policy| drop(policy.env.insert("PYTHONPATH".into(), documents.clone().into())));
    // In the store that recorded it, a policy without a view has the whole home folder, and so have its forks.
    rig.run("fork unbounded copy");
    assert_eq!(rig.exec("copy", "cat ~/Documents/a"), "secret");
    for name in ["unbounded", "homeless", "shown", "path"] {
        other.run(&format!("pull ../remote {name}"));
        other.try_exec(name, "cat ~/Documents/a").complains(1, &["No such file"]);
    }
    other.run("pull ../remote unbounded linked --ro link");
    other.try_exec("linked", "cat link/a").complains(1, &["No such file"]);
    other.host("coppice pull ../remote unbounded whole --rw ~");
    assert_eq!(other.exec("whole", "cat link/a"), "secret");
}
