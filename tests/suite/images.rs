//! What a branch on an image sees, and who it is there.

use coppice_tests::*;

const TASK: &str = r#"layout("oci", base(), layer(file("app/data", "1\n"), file("app/secret")), WorkingDir="/app", Env=["A=image", "B=image", "PATH=/usr/bin"])"#;

#[apply(scenario)]
fn it_has_the_images_files_and_settings_and_nothing_of_the_hosts(rig: &Rig) {
    rig.make_images(TASK);
    rig.write("mine", "text");
    rig.run("new main --image ../oci --env B=given");
    let (project, root) = (rig.project.display(), rig.root.display());
    assert_eq!(
        rig.exec("main", "echo $(id -u) $PWD $HOME $USER $A $B $PATH -$LANG"),
        "0 /app /root root image given /usr/bin -"
    );
    assert_eq!(
        rig.exec("main", &format!("echo $(cat {project}/mine; ls {root}; ls /)")),
        "textproject app bin dev etc home lib lib64 proc sys tmp usr var"
    );
    assert_eq!(rig.exec("main", "getent hosts localhost | grep -c localhost"), "1");

    rig.exec(
        "main",
        &format!("rm /usr/bin/xargs; echo 2 >>data; echo more >>{project}/mine; mv /app/secret /tmp; mv /home /moved"),
    );
    let changed = "M\tmine M\t/app/data D\t/app/secret D\t/home/app A\t/moved/app A\t/tmp/secret D\t/usr/bin/xargs";
    assert_eq!(rig.run("diff --name-status --all main").replace('\n', " "), changed);
    rig.run("apply main");
    assert_eq!(rig.host("cat mine; stat -c %u mine"), format!("textmore\n{}", rig.user.uid));
    rig.run("rollback main main@1");
    assert_eq!(
        (rig.exec("main", "ls /usr/bin/xargs"), rig.run("cat main /app/data")),
        ("/usr/bin/xargs".to_owned(), "1".to_owned())
    );
}

#[apply(rootless_scenario)]
fn without_a_folder_its_working_directory_is_the_project(rig: &Rig) {
    rig.make_images(TASK);
    rig.run("new main --image ../oci --no-dir --ro /etc --hide /app/secret");
    assert_eq!(
        rig.exec("main", "touch /etc/x 2>/dev/null || echo refused; echo x 2>/dev/null >secret || echo hidden"),
        "refused\nhidden"
    );
    rig.run("fork main side");
    rig.exec("side", "echo 2 >>data; echo new >new");
    rig.run("merge side main");
    assert_eq!(rig.run("diff --name-status main"), "M\tdata\nA\tnew");

    rig.try_run("apply main").fails(1, &["was in its image", "--dir"]);
    rig.host("for copy in one two; do mkdir $copy; echo 1 >$copy/data; coppice apply main --dir $copy; done");
    assert_eq!(rig.host("cat one/* two/*").replace('\n', " "), "1 2 new 1 2 new");

    rig.make_images(r#"layout("other", base(), WorkingDir="/app")"#);
    rig.run("new other --image ../other --no-dir");
    rig.try_run("merge main other").fails(1, &["another base", "/oci"]);
    rig.try_run("rollback other main").fails(1, &["another"]);
    rig.run("new there --image ../oci --no-dir --workdir /made/here");
    assert_eq!(rig.exec("there", "pwd"), "/made/here");
    rig.try_run("new bad --image ../oci --workdir /app/data").fails(2, &["not a folder"]);
}

#[apply(scenario)]
fn it_runs_as_the_images_user_in_every_fork(rig: &Rig) {
    rig.make_images(r#"layout("oci", base(), User="app")"#);
    rig.write("mine", "");
    rig.run("new main --image ../oci");
    rig.exec("main", "echo written >>mine; mark=kept; sleep 600 &");
    rig.run("fork main side");
    let who = "echo $(id -u; id -g; stat -c %u mine; touch ~/new && stat -c %u:%g ~/new) $HOME $mark $(jobs -r | grep -c sleep) | cat /dev/stdin >/dev/stdout";
    assert_eq!(rig.exec("side", who), "1234 1235 1234 1234:1235 /home/app kept 1");
    if rig.user.is_root() {
        assert_eq!(rig.exec("side", "id -G; touch /etc/x 2>/dev/null || echo refused"), "1235 1236\nrefused");
    }
    assert_eq!(rig.try_with("run agent --image ../oci -- bash -c _", &["id -u >/dev/stdout"]).ok(), "1234");
    rig.run("new number --image ../oci --user 77:extra");
    assert_eq!(rig.exec("number", "echo $(id -u; id -g) $HOME"), "77 1236 /");
    rig.run("apply side");
    assert_eq!(rig.host("stat -c %u mine"), rig.user.uid.to_string());
}

#[apply(rootless_scenario)]
fn a_hook_never_runs_with_the_images_variables(rig: &Rig) {
    rig.write("planted", "touch was-run");
    rig.make_images(r#"layout("oci", base(), Env=["BASH_ENV=planted", "PATH=/bin"], WorkingDir="/app")"#);
    rig.try_with("new main --image ../oci --gate _", &["coppice --version >gate-ran"]).ok();
    rig.exec("main", "true");
    assert_eq!(rig.host("ls"), "gate-ran\nplanted");
}

#[apply(scenario)]
fn on_debian_a_task_that_expects_root_installs_a_package_and_forks_its_server(rig: &mut Rig) {
    if !rig.user.is_root() {
        rig.set_range(None);
    }
    installs_a_package(rig, rig.user.is_root());
}

pub fn installs_a_package(rig: &Rig, has_users: bool) {
    rig.run(&format!("new main --image {} --no-dir", debian()));
    let install = r#"mkdir -p /repo /p/DEBIAN /p/usr/bin && cd /repo
        printf 'Package: tool\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: a test\n' >/p/DEBIAN/control
        printf '#!/bin/sh -e\nuseradd -rm tool\nchown tool:adm /usr/bin/tool\n' >/p/DEBIAN/postinst
        printf '#!/bin/sh\necho works\n' >/p/usr/bin/tool && chmod 755 /p/DEBIAN/postinst /p/usr/bin/tool
        dpkg-deb -b /p tool.deb >/dev/null
        { cat /p/DEBIAN/control; echo "Filename: tool.deb"; echo "Size: $(stat -c %s tool.deb)"; echo "SHA256: $(sha256sum <tool.deb | cut -c-64)"; } >Packages
        python3 -Bm http.server -b 127.0.0.1 80 &>/dev/null & until (: </dev/tcp/localhost/80) 2>/dev/null; do sleep .05; done
        echo 'deb [trusted=yes] http://localhost/ ./' >/etc/apt/sources.list"#;
    rig.exec("main", install);
    rig.run("fork main side");
    let installed =
        rig.try_exec("side", "apt-get update -qq && apt-get install -qqy tool; stat -c %U /var/lib/apt/lists/partial");
    assert_eq!(installed.ok().ends_with("_apt") && !installed.stderr.contains("unsandboxed"), has_users, "{installed}");
    let owner = if has_users { "tool" } else { "root" };
    assert_eq!(
        rig.exec("side", "tool; stat -c %U /usr/bin/tool; tar -c --owner 9 -C /p usr | tar -xC /tmp"),
        "works\ntool"
    );
    rig.try_exec("side", "chown 9 /absent").complains(1, &["No such file"]);
    rig.try_exec("main", "tool").complains(127, &["not found"]);

    let switched = rig.try_exec("side", "setpriv --reuid tool id -un");
    assert_eq!((switched.ok(), switched.stderr.contains("only one user")), (owner.to_owned(), !has_users));
}
