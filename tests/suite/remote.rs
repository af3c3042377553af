//! Revisions on their way through a folder or S3.

use coppice_tests::*;

use crate::agents::{COMMANDS, work_of};

/// Another store on the same machine.
pub fn neighbour(rig: &Rig) -> Rig {
    let mut other = Rig::new(rig.user);
    other.env.insert("HOME", rig.home.clone().into());
    other.project = rig.project.clone();
    other
}

fn bytes(rig: &Rig, line: &str) -> u64 {
    rig.json(line)[0]["bytes"].as_u64().unwrap()
}

#[test]
fn a_run_on_an_image_forks_live_for_another_user_and_comes_back() {
    let caller = User::caller();
    let (here, there) = (Rig::new(caller), Rig::new(User::ordinary()));
    let (model, other_model) = (Model::with_commands(&COMMANDS), Model::with_commands(&COMMANDS));
    here.try_record(&model, &format!("main --image {} -- python3 -B agent.py", debian())).ok();
    assert!(here.try_run("push main ../remote").stderr.contains("secrets"));
    here.carry_remote_to(&there);

    there.run("pull ../remote main");
    assert_eq!(column(&there.json("log main"), "id"), column(&here.json("log main"), "id"));
    there.try_run("fork main@3 retry").fails(1, &["--upstream"]);
    let asked = model.during(|| there.fork_and_wait(&format!("main@3 retry --upstream {}", other_model.url)).ok());
    assert_eq!((asked.len(), other_model.requests().len()), (0, 3));
    assert_eq!(
        (there.run("cat retry token"), work_of(&there, "retry")),
        (here.run("cat main token"), work_of(&here, "main"))
    );

    assert!(bytes(&there, "push retry ../remote") < 4 << 20);
    there.carry_remote_to(&here);
    here.run("pull ../remote retry");
    here.fork_and_wait(&format!("retry@5 back --upstream {}", model.url)).ok();
    assert_eq!(here.exec("back", "stat -c %u work"), "0");
    here.run("verify");
}

#[apply(rootless_scenario)]
fn only_what_is_missing_travels(rig: &Rig) {
    let other = neighbour(rig);
    rig.host("head -c 3M /dev/urandom >large; coppice new main");
    rig.exec("main", "mark=1; sleep 600 &");
    assert!(bytes(rig, "push main ../remote") > 3 << 20 && bytes(&other, "pull ../remote main") > 3 << 20);
    assert_eq!((bytes(rig, "push main ../remote"), bytes(&other, "pull ../remote main")), (0, 0));

    rig.exec("main", "mark=2; echo small >small");
    assert!(bytes(rig, "push main ../remote") < 1 << 20 && bytes(&other, "pull ../remote main") < 1 << 20);
    assert_eq!(other.exec("main", "echo $mark $(cat small; jobs -r | wc -l)"), "2 small 1");
    other.try_run("pull ../remote main").fails(1, &["has steps that it lacks"]);
    other.run("pull ../remote main@1 first");
    assert_eq!(other.exec("first", "echo $mark"), "1");

    rig.run("new unrelated");
    let pushed = rig.try_run("push unrelated ../remote main --json");
    assert!(pushed.object()["bytes"].as_u64().unwrap() < 1 << 20 && pushed.stderr.contains(&rig.id("main")));
    other.run(&format!("pull ../remote {} by-id", &rig.id("main")[..8]));
    rig.try_with("push main@1 ../remote _", &["café"]).ok();
    rig.host("cd ../remote/labels; touch .DS_Store torn");
    let listed = other.try_run("pull ../remote");
    assert!(listed.stderr.contains("torn") && !listed.stderr.contains("DS_Store"), "{listed}");
    assert_eq!(column(&other.json("pull ../remote"), "name"), ["café", "main"]);
    rig.try_run("push main s3:/bucket").fails(2, &["s3://BUCKET"]);
    other.host("coppice gc --keep 0; coppice daemon stop; coppice exec by-id true; coppice verify");
}

#[apply(rootless_scenario)]
fn a_broken_transfer_resumes_and_damage_is_named(rig: &Rig) {
    let other = neighbour(rig);
    rig.host("head -c 30M /dev/urandom >large; coppice new main; coppice push main ../remote");
    // As a push leaves it that is killed: some packs, one of them without its index, and no label.
    rig.host("cd ../remote; rm labels/*; rm indexes/$(ls -S packs | head -1)");
    other.try_run("pull ../remote main").fails(1, &["nothing was pushed under that name"]);
    assert!((8 << 20..9 << 20).contains(&bytes(rig, "push main ../remote")));

    let pack = rig.host("cd ../remote; pack=packs/$(ls -S packs | head -1); printf x | dd of=$pack bs=1 seek=99999 conv=notrunc status=none; echo $pack");
    other.try_run("pull ../remote main").fails(1, &["damaged", &pack]);
    assert_eq!(other.json("ls").len(), 0);
    other.run("verify");
    rig.host(&format!("rm ../remote/{pack}"));
    other.try_run("pull ../remote main").fails(1, &["lacks the object", "push the revision again"]);
    rig.run("push main ../remote");
    assert!(bytes(&other, "pull ../remote main") < 1 << 20);
    other.host("coppice cat main large | cmp - large");
}

#[apply(rootless_scenario)]
fn a_place_that_is_no_remote_store_is_refused(rig: &Rig) {
    rig.host(r#"coppice new main; touch ../file; mkdir ../newer; echo '{"format": 2}' >../newer/coppice-remote"#);
    rig.try_run("pull ../absent main").fails(1, &["nothing was ever pushed"]);
    rig.try_run("push main ../file").fails(1, &["cannot push main to", "/file"]);
    rig.try_run("push main ../newer").fails(1, &["version 2", "upgrade"]);
    rig.try_run("push main ftp://host/path").fails(2, &["a folder, or s3://"]);
    rig.try_run("push main s3:///path").fails(2, &["no bucket's name"]);
    rig.try_run("push main ../store/packs").fails(2, &["inside the store"]);
    rig.try_run("push main ../remote ../name").fails(2, &["can't be"]);
    rig.run("push main ../remote");
    rig.try_run("pull ../remote main@7 late").fails(1, &["no step 7"]);
    assert_eq!(rig.host("ls ..").replace('\n', " "), "bin file home newer project remote store");
}

#[apply(rootless_scenario)]
fn s3_carries_a_live_step_and_its_failures_are_named(rig: &Rig) {
    let script = r#"export AWS_ACCESS_KEY_ID=key AWS_SECRET_ACCESS_KEY=not-for-the-store AWS_ENDPOINT_URL=http://127.0.0.1:8333
        other() { COPPICE_HOME=$COPPICE_HOME-2 coppice "$@"; }
        failure() { "$@" 2>&1 | grep ^error; }
        coppice new main >/dev/null; coppice exec main 'mark=alive; head -c 9M /dev/urandom >large'
        failure coppice push main s3://runs/a/b
        mkdir ../weed; (cd ../weed; exec $WEED server -s3 -ip 127.0.0.1 -master.raftHashicorp -master.volumeSizeLimitMB 64 -volume.max 20 -volume.minFreeSpace 1MiB -dir .) &>../weed.log &
        s3() { curl -sf -m 5 --aws-sigv4 aws:amz:us-east-1:s3 -u key:$AWS_SECRET_ACCESS_KEY -H 'x-amz-content-sha256: UNSIGNED-PAYLOAD' -X PUT "${@:2}" $AWS_ENDPOINT_URL/$1; }
        until s3 runs; s3 runs/ready -d x; do sleep .1; done
        AWS_SECRET_ACCESS_KEY=wrong failure coppice push main s3://runs/a/b
        mkdir ../role; echo pod >../role/token
        echo '{"AccessKeyId": "key", "SecretAccessKey": "not-for-the-store", "Token": "", "Expiration": "2999-01-01T00:00:00Z"}' >../role/keys
        python3 -m http.server -b 127.0.0.1 -d ../role 8400 &>/dev/null & until curl -sf 127.0.0.1:8400/keys >/dev/null; do sleep .05; done
        as_pod() { AWS_ACCESS_KEY_ID= AWS_SECRET_ACCESS_KEY= AWS_CONTAINER_CREDENTIALS_FULL_URI=http://127.0.0.1:8400/keys \
            AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE=$PWD/../role/token coppice push main s3://runs/a/b; }
        failure as_pod | grep -q 'line break'; printf pod >../role/token; as_pod >/dev/null
        other pull s3://runs/a/b main >/dev/null; other exec main 'echo $mark'; other verify >/dev/null; other daemon stop
        grep -rlF $AWS_SECRET_ACCESS_KEY $COPPICE_HOME* || echo no secret"#;
    let printed = rig.host_serving(&format!("export WEED={}/suites/bin/weed", tools()), script);
    let lines = Vec::from_iter(printed.lines().filter(|line| !line.is_empty()));
    assert!(
        lines[0].contains("s3://runs/a/b") && lines[0].contains("refused") && lines[1].contains("403"),
        "{printed}"
    );
    assert_eq!(lines[2..], ["alive", "no secret"]);
}
