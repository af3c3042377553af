//! Images that are built from a Dockerfile.

use coppice_tests::*;
use serde_json::json;

/// Writes the Dockerfile of the context `app`. In it, `BASE` stands for a small image.
fn dockerfile(rig: &Rig, text: &str) {
    if !rig.root.join("oci").exists() {
        rig.make_images(r#"layout("oci", base(), Cmd=["bash"], Env=["PATH=/usr/bin", "OLD=base"])"#);
    }
    let lines = text.lines().map(|line| line.strip_prefix("        ").unwrap_or(line));
    rig.write("app/Dockerfile", Vec::from_iter(lines).join("\n").replace("BASE", "../../oci"));
}

fn look(rig: &Rig, image: &str, command: &str) -> String {
    rig.run(&format!("new look --image {image} --no-dir"));
    let seen = rig.exec("look", command);
    rig.run("discard look");
    seen
}

#[apply(scenario)]
fn stages_variables_and_here_documents_work_as_under_docker(rig: &Rig) {
    rig.write("app/greeting", "hello");
    dockerfile(
        rig,
        r#"# syntax=docker/dockerfile:1
        ARG FROM=BASE WHO=nobody
        FROM --platform=$BUILDPLATFORM $FROM AS First
        ARG WHO
        ARG FILE=/a/b.tar.gz OLD=argument
        COPY greeting /
        RUN echo "$(cat /greeting) $WHO $OLD" \
            # A comment and a blank line don't end it.

            >/made && rm /greeting && echo 1.2.3.4 lost >>/etc/hosts; sleep 600 &
        ENV A="x y" B=${UNSET:-${WHO}}\ z C='$A' D=${FILE##*/}:${FILE%.*}:${FILE//./-}:${WHO:+set}
        ENV E  two  words $A
        FROM first AS unused
        RUN false
        FROM first
        WORKDIR /srv
        workdir app
        COPY --from=0 /made .
        RUN cat <<ONE >one && cat <<-'TWO' >two
        $WHO # kept
        ONE
        	$WHO
        	TWO
        RUN <<\EOF
        echo $((1 << 2)) >three
        EOF
        RUN <<EOF
        #!/usr/bin/env bash
        echo ${USER-no user} $HOME $PWD >four
        EOF
        COPY <<five <<'six' ./
        "$WHO" \$A
        five
        $WHO
        six
        SHELL ["bash", "-ec"]
        RUN ["bash", "-c", "echo \"it's $0\" >seven", "exec form"]
        EXPOSE 80 53-54/UDP
        LABEL a.b="c d"
        HEALTHCHECK --interval=1m30s --retries=2 CMD test -e made
        ENTRYPOINT echo hi"#,
    );
    let built = &rig.json("images build app --build-arg WHO=world -t mine")[0];
    let expected = json!({
        "Entrypoint": ["bash", "-ec", "echo hi"],
        "Env": ["PATH=/usr/bin", "OLD=base", "A=x y", "B=world z", "C=$A", "D=b.tar.gz:/a/b.tar:/a/b-tar-gz:set", "E=two  words x y"],
        "ExposedPorts": { "53/udp": {}, "54/udp": {}, "80/tcp": {} },
        "Healthcheck": { "Test": ["CMD-SHELL", "test -e made"], "Interval": 90_000_000_000_u64, "Retries": 2 },
        "Labels": { "a.b": "c d" },
        "Shell": ["bash", "-ec"],
        "User": "",
        "WorkingDir": "/srv/app",
    });
    assert_eq!(built["config"], expected);
    assert_eq!(
        look(
            rig,
            "mine",
            "cat made one two three four five six seven; echo ${WHO-gone}; echo $(ls -A /); grep -c . /etc/hosts"
        ),
        "hello world argument\nworld # kept\n$WHO\n4\nno user /root /srv/app\n\"world\" $A\n$WHO\nit's exec form\ngone\n\
         bin dev etc home lib lib64 made proc srv sys tmp usr\n2"
    );
    assert_eq!(look(rig, "./app:first", "cat /made"), "hello nobody argument");
    assert!(rig.json("ls").is_empty());
}

#[apply(rootless_scenario)]
fn copy_and_add_take_only_what_the_context_shows(rig: &Rig) {
    rig.host(
        "mkdir -p app/{src/deep,logs/old,empty}; cd app; touch src/{a.py,b.py,deep/c.pyc,é\\ f} logs/{x,old/keep} .env ../outside
        chmod 750 src/a.py; ln -s a.py src/link; ln -s src via; ln -s ../outside escape; tar -czf packed.bin -C src a.py
        echo text | gzip >plain.gz; printf '\\357\\273\\277# no\\r\\n**.pyc\\r\\n\\r\\n/logs/\\r\\n!logs/old/keep\\r\\n.env\\r\\n' >.dockerignore",
    );
    dockerfile(
        rig,
        r#"FROM BASE
        WORKDIR /out
        COPY . all
        COPY --chmod=600 via/*.py absent* some/
        COPY ["src/é f", "/out/re named"]
        COPY src/link /bin
        ADD packed.bin plain.gz added/
        COPY --chown=app:extra src /out/owned/src"#,
    );
    let listing = "shopt -s globstar dotglob; echo all/**; echo some/* re* added/*; stat -c '%a %F' some/a.py /usr/bin/link all/src/link";
    assert_eq!(
        look(rig, "app", listing),
        "all/ all/.dockerignore all/Dockerfile all/empty all/escape all/logs all/logs/old all/logs/old/keep all/packed.bin all/plain.gz \
         all/src all/src/a.py all/src/b.py all/src/deep all/src/link all/src/é f all/via\n\
         some/a.py some/b.py re named added/a.py added/plain.gz\n\
         600 regular empty file\n750 regular empty file\n777 symbolic link"
    );
    for source in ["../outside", "escape", ".env", "logs/x"] {
        dockerfile(rig, &format!("FROM BASE\nCOPY {source} /"));
        rig.try_run("images build app").fails(1, &["line 2", "isn't in the context"]);
    }
}

/// The values are those of Docker 26.
#[apply(rootless_scenario)]
fn copies_get_dockers_links_and_modes(rig: &Rig) {
    rig.host(
        "mkdir -pm 700 app/src; cd app; echo x >src/a; ln src/a src/b
        python3 -c 'import shutil; [shutil.make_archive(kind, kind, \"src\") for kind in (\"xztar\", \"bztar\")]'",
    );
    let copies =
        "COPY --chmod=750 src /all\nCOPY src/a src/b /each/\nADD --chmod=700 *.xz /xz/\nADD *.bz2 /bz/\nVOLUME /data";
    dockerfile(rig, &format!("FROM BASE\n{copies}"));
    let seen =
        look(rig, "app", "echo $(stat -c %a /all /all/a /data /xz/a; stat -c %h /all/a /each/a; cat /xz/a /bz/b)");
    assert_eq!(seen, "755 750 755 644 2 1 x x");
}

/// Serves the folder `www` at the port in the file `port`. `/away` redirects to a port that no build is allowed.
const WEB_SERVER: &str = r#"import http.server as web
class Handler(web.SimpleHTTPRequestHandler):
    def do_GET(self):
        place = {"/away": "http://127.0.0.1:1/", "/moved": "/a%20b.tar", "/circle": "/circle"}.get(self.path)
        if not place: return super().do_GET()
        self.send_response(302); self.send_header("Location", place); self.end_headers()
    def log_request(self, code, *_): print(int(code), file=open("../statuses", "a"))
__import__("os").chdir("www")
server = web.HTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, file=open("../port", "w"), flush=True)
server.serve_forever()"#;

#[apply(rootless_scenario)]
fn add_fetches_a_url_from_allowed_hosts_and_again_when_it_changes(rig: &Rig) {
    rig.host("mkdir www; tar -cf 'www/a b.tar' -T /dev/null; echo one >www/text; touch -d @1000000000 www/*");
    let _server = Running::start(rig.program("python3").args(["-c", WEB_SERVER]));
    let host = format!("127.0.0.1:{}", rig.host(&format!("{}; cat port", eventually("[ -s port ]"))));
    let build = |line: &str| {
        dockerfile(rig, &format!("FROM BASE\nADD {}", line.replace("URL", &format!("http://{host}"))));
        rig.try_run(&format!("images build app -t got --allow-host {host}"))
    };
    let all = "URL/text URL/a%20b.tar URL/moved /got/";
    build(all).ok();
    let seen = look(rig, "got", "cd /got; cat text; stat -c '%n %a %s %Y' a* moved");
    assert_eq!(seen, "one\na b.tar 600 10240 1000000000\nmoved 600 10240 1000000000");
    rig.host("echo two >www/text; rm statuses");
    build(all).ok();
    assert_eq!((&*look(rig, "got", "cat /got/text"), &*rig.host("echo $(<statuses)")), ("two", "200 304 302 304"));
    rig.try_run("images build app --allow-host *").fails(1, &["line 2", &format!("--allow-host {host}")]);

    let sum = rig.host("sha256sum <www/text | cut -c-64");
    build(&format!("--checksum=sha256:{sum} URL/moved /")).fails(1, &["its digest should be"]);
    build(&format!("--checksum=sha256:{sum} URL/text /")).ok();
    for (path, words) in [("away", "--allow-host 127.0.0.1:1"), ("circle", "more than 20"), ("absent", "404")] {
        build(&format!("URL/{path} /")).fails(1, &["line 2", words]);
    }
}

#[apply(rootless_scenario)]
fn only_what_follows_a_change_runs_again(rig: &Rig) {
    let text = "FROM BASE\nRUN echo $SRANDOM >/first\nCOPY input /\nRUN --mount=type=cache,target=/var/cache/it \
        --mount=source=lent,target=/mnt/lent echo $SRANDOM >/second; cat /mnt/lent >>/var/cache/it/log; cp /var/cache/it/log /log";
    dockerfile(rig, text);
    rig.host("echo 1 >app/input; echo a >app/lent");
    let seen = || {
        Vec::from_iter(
            look(rig, "app", "cat /first /second; echo $(</log); [ ! -e /var -a ! -e /mnt ]")
                .lines()
                .map(str::to_owned),
        )
    };
    let at_first = seen();
    rig.host("touch -d yesterday app/input; touch app/unused; coppice gc; coppice daemon stop");
    dockerfile(rig, &format!("\u{feff}# é\n\n{text}\n").replace('\n', "\r\r\n"));
    assert_eq!(seen(), at_first);

    for (change, log) in [("echo 2 >app/input", "a a"), ("echo b >app/lent", "a a b")] {
        rig.host(change);
        let again = seen();
        assert!(again[0] == at_first[0] && again[1] != at_first[1] && again[2] == log, "{again:?}");
    }
    rig.run("images build app --no-cache");
    assert!(matches!(&seen()[..], [first, _, log] if *first != at_first[0] && log == "b"));
    rig.run("verify");
}

#[apply(rootless_scenario)]
fn a_failed_command_leaves_its_branch_which_can_become_an_image(rig: &Rig) {
    dockerfile(rig, "FROM BASE\nRUN echo $SRANDOM >/kept\nRUN touch /half; echo no such package >&2; exit 3");
    for _ in 0..2 {
        rig.try_run("new main --image app").fails(1, &["app/Dockerfile", "line 3", "status 3", "no such package"]);
    }
    let [name] = &column(&rig.json("ls"), "name")[..] else { panic!("one branch should be left") };
    rig.run(&format!("fork {name}@0 before"));
    let kept = rig.exec("before", "[ ! -e /half ] && cat /kept");
    rig.exec(name, "rm /half; echo mended >/note");
    rig.run(&format!("images commit {name} mended:v1"));

    dockerfile(rig, "FROM BASE\nRUN echo $SRANDOM >/kept\nCOPY --from=mended:v1 /note /");
    assert_eq!(look(rig, "app", "cat /kept /note"), format!("{kept}\nmended"));
    assert_eq!(look(rig, "mended:v1", "echo $OLD; cat /note; [ ! -e /half ]"), "base\nmended");
    assert!(column(&rig.json("images"), "source").iter().all(|source| !source.contains("unfinished")));
    for value in ["first", "second"] {
        dockerfile(rig, &format!("FROM BASE\nENV OLD={value}"));
        rig.run(&format!("images build app -t {value}"));
        rig.run(&format!("new {value} --image {value} --no-dir"));
        assert_eq!(rig.json(&format!("images commit {value} copy"))[0]["config"]["Env"][1], format!("OLD={value}"));
    }
    rig.host("coppice images build app -t app; coppice images remove app; ! coppice images | grep '^app'");
    rig.run("new host");
    rig.try_run("images commit host other").fails(1, &["the host's files"]);
}

#[apply(rootless_scenario)]
fn a_build_has_only_the_hosts_that_it_is_allowed(rig: &Rig) {
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = server.local_addr().unwrap();
    let connect = format!("bash -c ': </dev/tcp/127.0.0.1/{}'", address.port());
    dockerfile(rig, &format!("FROM BASE\nRUN {connect}\nRUN --network=none ! {connect}"));
    rig.try_run("images build app").fails(1, &["line 2", "refused"]);
    rig.run(&format!("new main --image app --allow-host {address}"));
    assert!(rig.try_run("images build app --build-arg TYPO=1").stderr.contains("no ARG TYPO"));

    dockerfile(
        rig,
        &format!("FROM BASE\nRUN {connect} && touch /reached || :\nRUN [ -e /reached ] || getent hosts a.test"),
    );
    rig.try_run("images build app").fails(1, &["line 3", "--allow-host"]);
    rig.run(&format!("images build app --allow-host {address}"));
}

#[apply(rootless_scenario)]
fn what_cannot_be_built_is_named_with_its_line(rig: &Rig) {
    rig.host("mkdir -p ~/.local/bin");
    let private = format!("FROM BASE\nCOPY --from={} / /", rig.host("echo ~/.local"));
    let doubling = format!("FROM BASE\nENV A=x{}", "\nENV A=$A$A".repeat(40));
    let long = format!("FROM BASE\nENV A={}", "x".repeat(100_000));
    let squared = format!("{long}\nENV B=${{A//?/$A}}");
    let repeated = format!("{long}\nCOPY <<EOF /a\n{}\nEOF", "$A ".repeat(100_000));
    let nested = format!("FROM BASE\nENV A={}", "${A:-".repeat(100_000));
    for (text, status, causes) in [
        ("# nothing", 2, &["no FROM"][..]),
        ("RUN true", 2, &["line 1", "before any FROM"]),
        ("FROM BASE\nRUN false\nONBUILD RUN true", 2, &["line 3", "ONBUILD"]),
        ("FROM BASE\nCOPY --parents a b", 2, &["line 2", "--parents"]),
        ("FROM BASE\nRUN cat <<EOF\nx", 2, &["line 2", "EOF has no end"]),
        ("FROM BASE\nRUN --mount=type=secret,id=a true", 1, &["line 2", "secret"]),
        ("FROM BASE\nADD https://example.test/a /", 1, &["line 2", "--allow-host example.test:443"]),
        ("FROM BASE\nADD git@example.test:a.git /", 1, &["line 2", "git repository"]),
        ("FROM BASE\nENV A=\"b", 1, &["line 2", "is missing"]),
        ("FROM BASE\nUSER bob\nRUN true", 2, &["line 3", "no user \"bob\""]),
        ("FROM --platform=linux/arm64 BASE", 1, &["line 1", "linux/arm64"]),
        ("FROM BASE AS a\nCOPY --from=a / /", 1, &["line 2", "needs itself"]),
        ("FROM .", 1, &["each other's base"]),
        (&private, 1, &["line 2", "outside the context"]),
        (&doubling, 1, &["line 20", "longer than"]),
        (&squared, 1, &["line 3", "longer than"]),
        (&repeated, 1, &["line 3", "longer than"]),
        (&nested, 1, &["line 2", "nested"]),
    ] {
        dockerfile(rig, text);
        rig.try_run("images build app").fails(status, causes);
    }
    rig.try_run("images build .").fails(2, &["Dockerfile"]);
    assert!(rig.json("ls").is_empty());
}

mod as_root {
    use super::*;

    #[test]
    fn owners_are_kept_as_root_and_with_a_range() {
        for rig in &[Rig::new(User::root()), Rig::with_range(Some(USUAL_RANGE))] {
            rig.write("app/file", "");
            dockerfile(
                rig,
                "FROM BASE AS first\nCOPY --chown=app:extra file /a/b\nRUN touch /c; chown 7:8 /c\nUSER app\nWORKDIR /w\nRUN id -G >d
                FROM first\nCOPY --from=first /c /e\nCOPY --chown=app file /f\nCOPY file /g",
            );
            assert_eq!(
                look(rig, "app", "id -u; cat d; echo $(stat -c %u:%g /a /a/b /c /w d /e /f /g)"),
                "1234\n1235 1236\n1234:1236 1234:1236 7:8 1234:1235 1234:1235 7:8 1234:1235 0:0"
            );
        }
    }
}
