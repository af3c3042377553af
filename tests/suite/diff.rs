//! What `diff` and `show` take for the work.

use coppice_tests::*;

fn listed(rig: &Rig, line: &str) -> String {
    Vec::from_iter(rig.run(&format!("diff --name-status {line}")).lines().map(|line| line[2..].to_owned())).join(" ")
}

#[apply(rootless_scenario)]
fn it_shows_the_work_and_says_what_it_left_out(rig: &Rig) {
    rig.repository(
        "printf '\\xef\\xbb\\xbfmodules/\\r\\n*.o\\r\\n!kept.o\\r\\n{x,y}\\r\\n' >.gitignore; mkdir modules sub; touch modules/forced; git add -f modules/forced
        echo local >>.git/info/exclude; echo '*.swp' >~/.gitignore_global; git config --global core.excludesFile ~/.gitignore_global",
    );
    rig.run("new main");
    rig.exec(
        "main",
        "mkdir -p modules/m .venv; echo '*' >.venv/.gitignore; echo sly >>.git/info/exclude
        echo 1 | tee -a a x sly local a.swp sub/{a,kept}.o modules/{forced,m/1,m/2} .venv/x ~/note /tmp/scratch >/dev/null",
    );
    assert_eq!(listed(rig, "main"), "a modules/forced sly sub/kept.o x");
    let line = r#"Left out: 7 changes that git ignores (".venv", "a.swp", "local", "modules/m", "sub/a.o"), 1 change in git's own folder, 2 changes outside the project"#;
    assert_eq!(rig.told("diff main"), format!("{line}; --all shows them\n"));
    let shown = rig.run("show main");
    assert!(
        shown.ends_with(line) && !shown.contains("b/local") && rig.run("show main --all").contains("b/local"),
        "{shown}"
    );
    assert_eq!(listed(rig, "main -- sub ./a"), "a sub/kept.o");
    assert_eq!(listed(rig, "main -- modules/m/1 /tmp"), "modules/m/1 /tmp/scratch");
    assert_eq!(listed(rig, "main --all").split(' ').count(), 15);
    assert_eq!(column(&rig.json("diff main"), "left_out").iter().filter(|why| *why != "null").count(), 10);
}

#[apply(rootless_scenario)]
fn git_applies_its_patch(rig: &Rig) {
    rig.repository("head -c 70000 /dev/urandom | tee old.bin gone.bin run.bin >/dev/null; touch empty was-file; ln -s a link; printf 'x\\r\\n' >crlf; chmod 664 a");
    rig.run("new main");
    rig.exec(
        "main",
        r"for n in 1 52 53 9999; do head -c $n /dev/zero >new-$n; done; echo 1 >>old.bin; chmod +x run.bin; rm gone.bin empty was-file; ln -s b was-file
        ln -sf b link; printf 'y\r\nz' >>crlf; echo 1 >>a; chmod 600 b; mkdir -p 'a b/é'; seq 2000000 >'a b/é/big'; touch $'tab\t'; git status",
    );
    let look = "find . -name .git -prune -o -type l -printf '%p %l\\n' -o -type f -exec cksum {} + | sort; find . -name .git -prune -o -type f -executable -print";
    let before = rig.host(look);
    assert_eq!(rig.host("coppice diff main >~/patch; git apply --whitespace=nowarn ~/patch 2>&1"), "");
    assert_eq!(rig.host(look), rig.exec("main", look));
    rig.host("git apply -R ~/patch");
    assert_eq!(rig.host(look), before);
}
