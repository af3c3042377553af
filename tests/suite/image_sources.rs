//! Where images come from, how their layers add up, and all that can be wrong with one.

use coppice_tests::*;

fn sources(rig: &Rig) -> Vec<String> {
    column(&rig.json("images"), "source")
}

#[apply(rootless_scenario)]
fn every_kind_of_source_gives_the_same_root(rig: &Rig) {
    rig.make_images(r#"layout("oci", base(), layer(file("app/said", "hello")), WorkingDir="/app", Env=["WHO=me"])"#);
    let printed = rig.host_serving(
        "",
        r#"cd ..
        printf 'version: 0.1\nlog: {level: error}\nstorage: {filesystem: {rootdirectory: registry}}\nhttp: {addr: "127.0.0.1:5000"}' >registry.yml
        docker-registry serve registry.yml &>/dev/null &
        copy() { skopeo --insecure-policy --tmpdir . copy --quiet "${@:2}" oci:oci:latest "$1"; }
        copy docker-archive:saved.tar:team/task:v1
        copy oci-archive:oci.tar:latest --dest-compress-format zstd
        gzip -1k saved.tar
        mkdir root; tar -xf saved.tar -O --wildcards '*.tar' | tar -xiC root; tar -cf root.tar -C root .
        until curl -sf 127.0.0.1:5000/v2/ >/dev/null; do sleep .05; done
        copy docker://127.0.0.1:5000/team/task:v1 --dest-tls-verify=false --format v2s2
        digest=$(skopeo inspect --tls-verify=false --format '{{.Digest}}' docker://127.0.0.1:5000/team/task:v1)
        cd project
        for source in ../oci oci:../oci:latest ../saved.tar ../saved.tar.gz:team/task:v1 ../oci.tar ../root ../root.tar \
            127.0.0.1:5000/team/task:v1 "docker://localhost:5000/team/task@$digest"; do
            coppice new b --image $source --no-dir >/dev/null
            coppice exec b 'echo $(cat /app/said) $PWD $WHO'
            coppice discard b >/dev/null
            # Or the next would find its layers unpacked.
            [[ $source = 127* ]] || coppice images remove $source
        done
        coppice images add 127.0.0.1:5000/team/task:v2 2>&1 || :
        coppice images add https://127.0.0.1:5000/team/task:v1 &>/dev/null && echo fetched in the clear
        kill %1; wait
        coppice new offline --image 127.0.0.1:5000/team/task:v1 >/dev/null
        coppice images add 127.0.0.1:5000/team/task:v1 2>&1 || :"#,
    );
    let lines = Vec::from_iter(printed.lines());
    let (whole, bare) = ("hello /app me", "hello /");
    assert_eq!(lines[..9], [whole, whole, whole, whole, whole, bare, bare, whole, whole]);
    assert!(lines[9].contains("team/task:v2") && lines[9].contains("manifest unknown"), "{printed}");
    assert!(lines[10].contains("no answer from 127.0.0.1:5000") && lines[10].contains("refused"), "{printed}");
}

#[apply(rootless_scenario)]
fn each_kind_of_login_works_and_a_bad_line_is_outlasted(rig: &Rig) {
    rig.make_images(r#"layout("oci", base())"#);
    rig.add_program("token_registry.py");
    let printed = rig.host_serving(
        "",
        r#"printf 'version: 0.1\nstorage: {filesystem: {rootdirectory: registry}}\nhttp: {addr: "127.0.0.1:5000"}' >registry.yml
        docker-registry serve registry.yml &>/dev/null & python3 token_registry.py 2>/dev/null &
        for port in 5000 5001; do until curl -s 127.0.0.1:$port/v2/ >/dev/null; do sleep .05; done; done
        skopeo --insecure-policy copy -q --dest-tls-verify=false oci:../oci docker://127.0.0.1:5000/task
        coppice daemon start >/dev/null; mkdir docker bin; export DOCKER_CONFIG=$PWD/docker PATH=$PWD/bin:$PATH
        cat >bin/docker-credential-test <<'END'
#!/bin/bash
[[ "$1 $(cat)" = 'get 127.0.0.1:5001' && $ANSWER ]] && echo "$ANSWER" && exit
echo credentials not found in native keychain; exit 1
END
        chmod +x bin/*; at=127.0.0.1:5001; right=$(printf me:right | base64); other=$(printf web:secret | base64)
        pull() { echo "$1" >docker/config.json; : >seen; coppice images add $at/task 2>&1 | grep ^error || uniq seen | xargs; }
        pull '{"auths": {"http://'$at'/v1/access-token": {"auth": "'$other'"}, "https://'$at'/v1/": {"auth": "'$right'"}}}'
        pull '{"auths": {"'$at'": {"auth": "'$other'", "identitytoken": "identity"}}}'
        ANSWER='{"Username": "me", "Secret": "right"}' pull '{"credsStore": "test"}'
        ANSWER='{"Username": "<token>", "Secret": "identity"}' pull '{"credsStore": "absent", "credHelpers": {"'$at'": "test"}}'
        pull '{"credsStore": "test"}'
        pull '{"credsStore": "absent"}'
        pull '{"auths": {"'$at'": {"auth": "'$other'"}}}'
        touch down; pull '{}'"#,
    );
    let lines = Vec::from_iter(printed.lines());
    assert_eq!(lines[..4], ["me:right resumed", "refresh_token identity", "me:right", "refresh_token identity"]);
    let causes = [
        "without a login",
        "docker-credential-absent",
        "with your login",
        "token service of 127.0.0.1:5001 answered 503",
    ];
    assert!(lines.len() == 8 && lines[4..].iter().zip(causes).all(|(line, cause)| line.contains(cause)), "{printed}");
}

#[apply(rootless_scenario)]
fn a_sparse_file_keeps_its_name_and_its_holes_in_each_format(rig: &Rig) {
    rig.make_images("open('base.tar', 'wb').write(base())");
    rig.host("mkdir ../root; cd ../root; tar -xf ../base.tar; echo start >db; truncate -s 5M db; echo middle >>db; truncate -s 9M db");
    for (index, format) in
        ["gnu", "posix --sparse-version 0.0", "posix --sparse-version 0.1", "posix"].iter().enumerate()
    {
        rig.host(&format!("tar -C ../root --sparse --format {format} -cf ../{index}.tar ."));
        rig.run(&format!("new b{index} --image ../{index}.tar --no-dir"));
        rig.host(&format!("coppice cat b{index} /db | cmp - ../root/db"));
        assert_eq!(rig.exec(&format!("b{index}"), "echo /GNU*"), "/GNU*");
    }
}

#[apply(scenario)]
fn an_image_with_only_sh_has_a_shell_that_lasts_and_forks(rig: &Rig) {
    rig.make_images(r#"layout("oci", base(), layer(file("usr/bin/.wh.bash"), file("usr/bin/sh", Path("/usr/bin/dash").read_bytes())))"#);
    rig.run("new main --image ../oci --no-dir");
    rig.exec("main", "cd /etc; mark=kept; say() { echo $mark $PWD; }; sleep 600 & job=$!; unalias -a");
    rig.try_exec("main", "if then").complains(2, &["Syntax error"]);
    rig.try_exec("main", "echo ${unset?is needed}").complains(2, &["is needed"]);
    for endless in ["sleep 600; mark=lost", "while :; do :; done"] {
        assert_eq!(rig.try_arguments(&["exec", "main", "--timeout", "0.2", endless]).status, 124);
    }
    rig.run("fork main copy");
    rig.try_arguments(&["allow", "copy", "--env", "ADDED=it's"]).ok();
    assert_eq!(rig.exec("copy", "kill $job && say; echo $ADDED $SHELL"), "kept /etc\nit's /bin/sh");
    assert_eq!((rig.try_exec("copy", "exit 7").status, rig.exec("copy", "echo ${mark-new}")), (7, "new".into()));
}

#[apply(rootless_scenario)]
fn a_registry_gets_the_login_that_docker_keeps(rig: &Rig) {
    rig.make_images(r#"layout("oci", base())"#);
    let printed = rig.host_serving(
        "",
        r#"cd ..
        python3 -W ignore -c 'import crypt; print("me:" + crypt.crypt("pass:word", crypt.METHOD_BLOWFISH))' >users
        printf 'version: 0.1\nstorage: {filesystem: {rootdirectory: registry}}\nhttp: {addr: "127.0.0.1:5000"}\n' >registry.yml
        echo 'auth: {htpasswd: {realm: test, path: users}}' >>registry.yml
        docker-registry serve registry.yml &>/dev/null &
        until curl -s 127.0.0.1:5000/v2/ >/dev/null; do sleep .05; done
        skopeo --insecure-policy copy -q --dest-tls-verify=false --dest-creds me:pass:word oci:oci docker://127.0.0.1:5000/task
        coppice images add 127.0.0.1:5000/task 2>&1 || :
        skopeo login --tls-verify=false --authfile ~/.docker/config.json -u me -p pass:word 127.0.0.1:5000 >/dev/null
        coppice images add 127.0.0.1:5000/task --json"#,
    );
    let (refused, added) = printed.split_once('\n').unwrap();
    assert!(refused.contains("without a login") && added.contains("127.0.0.1:5000/task:latest"), "{printed}");
}

#[apply(scenario)]
fn layers_add_up_as_the_specification_says(rig: &mut Rig) {
    if !rig.user.is_root() {
        rig.set_range(None);
    }
    rig.make_images(
        r#"
        lower = layer(
            file("t/gone"), file("t/dir/gone"), file("t/opaque/old"), file("t/opaque/sub/old"), file("t/kept/old"),
            file("t/to-folder"), file("t/to-file/old"), symlink("t/link", "kept"), file("t/first", "linked"), file("t/again", "1"),
            file("t/kept/gone"), symlink("t/was-link", "kept"),
        )
        upper = layer(
            file("t/opaque/sub/new"), file("t/again", "2"), file("t/.wh.gone"), file("t/.wh.dir"), file("t/opaque/.wh..wh..opq"),
            file("t/.wh.again"), file("t/.wh.never"), folder("t/kept", mode=0o710), folder("t/to-folder"), file("t/to-file"),
            file("t/link/through"), hard_link("t/second", "t/first"), entry("t/device", tarfile.CHRTYPE), entry("t/pipe", tarfile.FIFOTYPE),
            file("t/link/.wh.gone"), folder("t/was-link"), file("t/was-link/.wh.old"), file("t/ancient/"),
            file("t/é " + "n" * 200, mode=0o4711, uid=1234, mtime=86400, pax_headers={"SCHILY.xattr.user.overlay.opaque": "y"}),
        )
        layout("oci", base(), lower, upper)"#,
    );
    rig.run("new main --image ../oci --no-dir");
    let listed = rig.exec("main", "cd /t; shopt -s globstar; ls -dF [a-z]*/ kept/* opaque/** again first pipe second to-file device gone 2>/dev/null; :");
    let expected = "again* ancient// first* kept// kept/old* kept/through* link// opaque// opaque// opaque/sub/ opaque/sub/new* pipe| second* to-file* to-folder// was-link//";
    assert_eq!(listed.replace('\n', " "), expected);
    assert_eq!(
        rig.exec("main", "echo $(cat again second; stat -c ' %a %h' kept second; stat -c '%a %u %Y' é*)"),
        "2linked 710 2 755 2 4711 1234 86400"
    );
    rig.run("verify");
}

#[apply(scenario)]
fn no_entry_writes_outside_its_image(rig: &Rig) {
    rig.host("mkdir ../outside; echo mine >../outside/secret");
    let outside = rig.root.join("outside").display().to_string();
    rig.make_images(&format!(
        r#"
        up = "../" * 12 + "{outside}"
        layout("links", base(), layer(symlink("a", "{outside}"), symlink("b", up)), layer(file("a/one"), file("b/two"), file("{outside}/three"), file("a/.wh.secret")))
        layout("dots", base(), layer(file(up + "/four")))
        layout("hard", base(), layer(hard_link("stolen", "{outside}/secret")))
        layout("whiteout", base(), layer(file("usr/.wh...")))
        layout("loop", base(), layer(symlink("c", "c"), file("c/five")))"#
    ));
    rig.run("new main --image ../links --no-dir");
    assert_eq!(rig.exec("main", &format!("echo {outside}/* | grep -o '[a-z]*\\( \\|$\\)'")), "one \nthree \ntwo");
    for (image, cause) in [
        ("dots", "leads out of the image"),
        ("hard", "isn't in the image"),
        ("whiteout", "of no name"),
        ("loop", "too many symbolic"),
    ] {
        rig.try_run(&format!("new bad --image ../{image}")).fails(1, &["layer 2 of 2", cause]);
    }
    assert_eq!(rig.host("cd ../outside; ls; cat secret"), "secret\nmine");
}

#[apply(rootless_scenario)]
fn a_faulty_image_is_refused_by_its_cause_and_leaves_the_store_sound(rig: &Rig) {
    rig.make_images(
        r#"
        for name in "good", "flipped", "short", "missing", "config":
            layout(name, base())
        stored = largest_blob("flipped").read_bytes()
        largest_blob("flipped").write_bytes(stored[:99999] + bytes([stored[99999] ^ 1]) + stored[100000:])
        largest_blob("short").write_bytes(stored[:99999])
        largest_blob("missing").unlink()
        for each in Path("config/blobs/sha256").iterdir():
            each.write_bytes(each.read_bytes().replace(b'"os": "linux"', b'"os":  "linux"'))
        layout("diff", base(), diff_ids=[digest(b"")])
        layout("path", base(), diff_ids=["sha256:../../etc/passwd"])
        layout("arm", base(), architecture="arm64")
        layout("elf", layer(file("bin/sh", b"\x7fELF" + bytes(14) + b"\xb7\0")))
        index("others", latest=for_platforms("others", arm64=manifest("others", [], "arm64"), riscv64=manifest("others", [], "riscv64")))
        index("two", a=manifest("two", [layer(file("a"))]), b=for_platforms("two", arm64=manifest("two", [], "arm64"), amd64=manifest("two", [layer(file("b"))])))
        Path("between.tar").write_bytes(layer(file("usr/a"), file("usr/b"))[:512])"#,
    );
    rig.host("cd ..; tar -cf whole.tar -C good .; head -c 99999 whole.tar >cut.tar; gzip -1c whole.tar | head -c 99999 >cut.tgz; echo text >text; mkdir empty; mkfifo pipe; tar -cf root.tar text");
    for (source, status, causes) in [
        ("flipped", 1, &["layer 1 of 1", "damaged", "its digest should be sha256:"][..]),
        ("short", 1, &["cut short, at 99999 of"]),
        ("missing", 1, &["is missing"]),
        ("config", 1, &["configuration is damaged"]),
        ("diff", 1, &["its digest should be sha256:e3b0c442"]),
        ("path", 1, &["malformed digest"]),
        ("arm", 1, &["linux/arm64", "linux/amd64"]),
        ("elf", 1, &["/bin/sh is for arm64"]),
        ("others", 1, &["linux/arm64, linux/riscv64"]),
        ("two", 1, &["several images", "a, b"]),
        ("two:c", 1, &["no image c"]),
        ("cut.tar", 1, &["cut short"]),
        ("cut.tgz", 1, &["cut short"]),
        ("between.tar", 1, &["cut short"]),
        ("text", 1, &["no tar archive"]),
        ("root.tar:v1", 1, &["no tags"]),
        ("pipe", 2, &["through a pipe"]),
        ("empty", 2, &["no OCI layout"]),
        ("absent", 2, &["No such file"]),
        ("", 1, &["the store is inside it"]),
    ] {
        rig.try_run(&format!("new main --image ../{source}")).fails(status, causes);
    }
    rig.try_run("new main --image /dev/stdin").fails(2, &["save it to a file"]);
    rig.try_run("new main --image Not_A:Ref!").fails(2, &["no reference to a registry"]);
    assert_eq!((rig.json("ls").len(), sources(rig).len(), &rig.json("verify")[0]["objects"]), (0, 0, &0.into()));
    rig.run("new b --image ../two:b --no-dir");
    rig.run("cat b /b");
    rig.try_exec("b", "true").fails(125, &["no bash"]);
    rig.try_run("new main --image ../good --user bob").fails(2, &["no user \"bob\""]);
    rig.try_run("new main --image ../good --rw ../empty").fails(1, &["neither in the image"]);
    rig.run("new main --image ../whole.tar");
    rig.run("new bare --image ../good --no-dir --workdir /etc --ro passwd");
    rig.try_exec("bare", "touch passwd").complains(1, &["Read-only"]);
}

#[apply(rootless_scenario)]
fn an_image_is_unpacked_once_and_its_lower_layers_are_shared(rig: &Rig) {
    rig.make_images(
        r#"[layout(name, base(), layer(file("name", name))) for name in "abc"]; largest_blob("c").unlink()"#,
    );
    let copies = || rig.host("find $COPPICE_HOME/layers -name bash -type f | wc -l");
    for name in ["one", "two"] {
        rig.host(&format!("echo {name} >file; coppice new {name} --image ../a"));
    }
    assert_eq!(copies(), "1");
    rig.host("coppice new b --image ../b; coppice new c --image ../c");
    assert_eq!((rig.exec("c", "cat /name"), copies()), ("c".to_owned(), "2".to_owned()));

    rig.make_images(r#"layout("a", base(), layer(file("name", "changed")))"#);
    rig.run("new three --image ../a");
    assert_eq!(["one", "three"].map(|name| rig.exec(name, "cat /name")), ["a", "changed"]);
    rig.host("coppice discard two three b c; coppice images remove ../a; coppice gc --keep 0; coppice verify");
    assert_eq!((sources(rig).len(), copies()), (2, "2".to_owned()));
    rig.host("coppice daemon stop; coppice new again --image ../c; coppice exec again true; coppice discard again one");
    rig.host("rm -r ../b ../c; coppice images remove ../b; coppice images remove ../c; coppice daemon stop");
    assert_eq!(
        (&rig.json("gc --keep 0")[0]["after"]["steps"].as_u64().map(|bytes| bytes < 4096), copies()),
        (&Some(true), "0".to_owned())
    );
}
