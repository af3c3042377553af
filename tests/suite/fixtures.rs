//! Stores that earlier versions wrote, with `fixtures/make-store`. Every later version must open each, whole.

use coppice_tests::{Rig, apply, column, scenario};

#[apply(scenario)]
fn a_store_of_version_1_opens_whole(rig: &Rig) {
    rig.write("store.tar.gz", include_bytes!("../fixtures/store-1.tar.gz"));
    rig.host("mkdir $COPPICE_HOME; tar --extract --no-same-owner --file store.tar.gz --directory $COPPICE_HOME");
    rig.host("mv $COPPICE_HOME/remote ..");
    let verified = &rig.json("verify")[0];
    assert_eq!(verified["commits"], 15);
    assert_eq!(rig.json("gc")[0]["commits"], 0);

    let branches = rig.json("ls");
    assert_eq!(column(&branches, "name"), ["hinted", "main", "run", "sent", "side"]);
    assert_eq!(column(&branches, "step"), ["5", "3", "7", "0", "3"]);
    assert_eq!(column(&branches, "state"), ["paused", "stored", "stored", "stored", "stored"]);
    assert_eq!(rig.json("log main -n 1")[0]["parents"][1], *rig.id("side"));
    assert_eq!(rig.json("show main@1")[0]["stdout"], "out\n");
    assert_eq!(rig.run("cat main lines"), "one\n2\nthree");
    assert_eq!(rig.run("cat main /mnt/note"), "home");
    assert_eq!(rig.events("side", "refused")[0]["by"], "gate");
    let policy = rig.run("policy side");
    assert!(policy.contains("forbidden") && policy.contains("/mnt/project/many"), "{policy}");
    assert!(policy.lines().any(|line| line.split_whitespace().eq(["shown", "/mnt"])), "{policy}");
    assert!(rig.run("config keep-abandoned").contains("unlimited"));

    assert_eq!(column(&rig.events("run", "model_response"), "text"), ["hi", "hi"]);
    assert!(rig.run("show run@5 --request").ends_with(r#""content":"hello"}]}"#));
    assert_eq!(rig.json("show run@5")[0]["programs"][0][1], "agent");

    assert_eq!(column(&rig.json("images"), "source"), ["/mnt/root"]);
    assert_eq!(rig.json("policy sent")[0]["hosts"], serde_json::json!(["example.org"]));
    rig.host("export COPPICE_HOME=$HOME/empty; coppice pull ../remote sent; coppice cat sent /bin/note >note; coppice daemon stop");
    assert_eq!((rig.run("cat sent /bin/note"), rig.host("cat note")), ("image".to_owned(), "image".to_owned()));

    rig.run("fork main again");
    let look = r"echo $(ls many | wc -l; stat -c '%a' many; stat -c '%h %s' hard sparse; tail -1 large; readlink link
        stat -c %F fifo; cat $'odd\xff'; getfattr --only-values -n user.note large)";
    assert_eq!(rig.exec("again", look), "200 750 2 600004 1 1048576 end lines fifo café kept");
    // The processes themselves are root's, and need the kernel and the processor that they started on.
    if !rig.user.is_root() {
        return;
    }
    let woken = rig.try_exec("hinted", "cat lines");
    if cfg!(target_arch = "aarch64") {
        woken.fails(125, &["started on x86-64", "this machine is arm64", "--files-only"]);
        rig.run("rollback hinted hinted --files-only");
        rig.run("resume hinted");
        return assert_eq!(rig.exec("hinted", "cat lines"), "one\n2\nthree");
    }
    assert!(
        woken.text() == "one\n2\nthree" || ["another kernel", "a CPU"].iter().any(|cause| woken.stderr.contains(cause)),
        "{woken}"
    );
}
