//! What a branch sees once the host has changed: the same as a new one would.

use coppice_tests::*;

/// Shell text that replaces each file, as a package manager does.
fn upgrade(files: &str, text: &str) -> String {
    format!("for f in {files}; do echo {text} >$f.new; mv $f.new $f; done")
}

#[apply(scenario)]
fn an_upgrade_is_seen_whole_by_a_branch_and_by_its_forks(rig: &mut Rig) {
    // With the store in the home folder, that has one overlay on another.
    rig.env.remove("COPPICE_HOME");
    rig.store = rig.home.join(".local/share/coppice");
    rig.host("mkdir -p ~/.pyenv/lib ../system; echo 1 | tee {~/.pyenv/lib,../system}/{a,b,gone}; coppice new main");
    rig.exec(
        "main",
        "cat {~/.pyenv/lib,../system}/{a,gone}; ls ~/.pyenv/lib ../system; ! cat {~/.pyenv/lib,../system}/new",
    );
    rig.run("fork main before");
    rig.host(&format!("rm {{~/.pyenv/lib,../system}}/gone; {}", upgrade("{~/.pyenv/lib,../system}/{a,b,new}", "2")));
    rig.run("fork main after");
    for branch in ["main", "before", "after"] {
        let seen = rig.exec(branch, "echo $(cat {~/.pyenv/lib,../system}/{a,b,new,gone} 2>/dev/null; ls ../system)");
        assert_eq!(seen, "2 2 2 2 2 2 a b new", "{branch}");
    }
}

#[apply(scenario)]
fn a_process_keeps_the_file_that_it_holds_and_others_get_the_new_one(rig: &Rig) {
    rig.host(
        "mkdir -p ~/.pyenv ../system; echo 1 | tee ../system/{a,b} ~/.pyenv/c ~/notes; coppice new main --ro ~/notes",
    );
    rig.exec("main", "exec 7<../system/a; mark=kept");
    rig.host(&upgrade("../system/{a,b}", "22"));
    assert_eq!(rig.exec("main", "echo $mark $(cat - ../system/{a,b} <&7)"), "kept 1 22 22");
    rig.host(&format!("mv ~/.pyenv ~/old; mkdir ~/.pyenv; {}", upgrade("~/.pyenv/c ~/notes", "3")));
    assert_eq!(rig.exec("main", "echo $mark $(cat ~/.pyenv/c ~/notes)"), "kept 3 3");
}

#[apply(scenario)]
fn a_folder_that_is_made_later_is_in_the_next_branch(rig: &Rig) {
    rig.host("coppice new first --rw ~; coppice fork first early; mkdir ~/.config; echo 1 >~/.config/a");
    rig.host("coppice fork first late; coppice new second --rw ~");
    for branch in ["first", "early", "late", "second"] {
        assert_eq!(rig.exec(branch, "cat ~/.config/a"), "1", "{branch}");
    }
}

#[apply(scenario)]
fn a_folder_with_a_mount_below_it_is_whole(rig: &Rig) {
    rig.host("mkdir -p ../data/{mount,empty} ~/data/mount; echo 1 >../data/small; truncate -s 9M ../data/large ~/data/large ../single; touch ../data/bound");
    let setup =
        "mount -t tmpfs none ../data/mount; mount -t tmpfs none ~/data/mount; mount --bind ../single ../data/bound";
    let script = "coppice new main --rw ~/data >&2; coppice exec main 'echo 2 >~/data/own'; coppice fork main copy >&2
        coppice exec copy 'stat -c %s ../data/{large,bound} ~/data/large; cat ~/data/own; exec 7<../data/large'
        coppice exec copy 'echo changed >../data/large || :' 2>/dev/null; stat -c %s ../data/large
        echo 3 | tee ../data/{small,new,empty/new} >/dev/null; coppice exec copy 'cat ../data/{small,new,empty/new}'";
    assert_eq!(rig.host_apart("--mount", setup, script), "9437184\n9437184\n9437184\n2\n9437184\n3\n3\n3");
}

#[apply(rootless_scenario)]
fn an_agent_sees_an_upgrade_whole_from_its_next_step(rig: &Rig) {
    rig.host("mkdir ../system; echo 1 | tee ../system/{held,read}");
    let (model, system) = (Model::with_commands(&[]), rig.root.join("system"));
    let code = "
        import time
        held, read = open('../system/held'), lambda: ''.join(open(f'../system/{name}').read().strip() for name in ('held', 'read'))
        before = read()
        work([user('x')])
        while not os.path.exists('../system/done'):
            time.sleep(.05)
            work([user('y')])
        work([user('z')])
        print(before, read(), held.read().strip())";
    let finished = std::thread::scope(|scope| {
        let run = scope.spawn(|| rig.record_python(&model, "", code));
        model.await_requests(2);
        rig.host(&upgrade(&format!("{}/{{held,read,done}}", system.display()), "22"));
        run.join().unwrap()
    });
    assert!(finished.ok().ends_with("11 2222 1"));
}
