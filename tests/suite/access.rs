//! Ways into a branch from the host: forwarded ports and the interactive shell.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};

use coppice_tests::*;

/// Answers each line with its number among all lines, and notes the end of each connection.
const SERVER: &str = "import itertools, socket, socketserver, sys
numbers = itertools.count(1)
class Lines(socketserver.StreamRequestHandler):
    def handle(self):
        for line in self.rfile: self.wfile.write(b'%d %s' % (next(numbers), line))
        open('ended', 'w')
socketserver.TCPServer.address_family = socket.AF_INET6 if ':' in sys.argv[1] else socket.AF_INET
server = socketserver.ThreadingTCPServer((sys.argv[1], 8000), Lines)
open('ready', 'w'); server.serve_forever()";

fn serve(rig: &Rig, address: &str) {
    rig.write("server.py", SERVER);
    rig.run("new main");
    rig.exec("main", &format!("python3 server.py {address} & {}", eventually("[ -e ready ]")));
}

fn say(mut stream: &TcpStream, line: &str) -> String {
    let mut answer = String::new();
    writeln!(stream, "{line}").and_then(|()| BufReader::new(stream).read_line(&mut answer)).unwrap_or_default();
    answer.trim_end().to_owned()
}

fn ask(address: &str) -> String {
    say(&TcpStream::connect(address).unwrap(), "hello")
}

#[apply(rootless_scenario)]
fn a_port_reaches_its_own_branch_through_rollbacks_until_it_is_closed(rig: &Rig) {
    serve(rig, "127.0.0.1");
    rig.run("fork main copy");
    rig.run("daemon stop");
    let (main, copy) = (rig.run("port main 8000"), rig.run("port copy 8000"));
    assert_eq!([ask(&main), ask(&main), ask(&copy)], ["1 hello", "2 hello", "1 hello"]);
    rig.run("rollback main main@1");
    assert_eq!((ask(&main), rig.run("port main 8000")), ("1 hello".to_owned(), main.clone()));
    assert_eq!(ask(&rig.run("port main 9")), "");
    assert_eq!(column(&rig.json("port"), "port"), ["8000", "8000", "9"]);

    let taken = main.rsplit(':').next().unwrap();
    rig.try_run(&format!("port copy 8000 --host-port {taken}")).fails(1, &[taken, "in use"]);
    rig.run("port main 8000 --close");
    rig.run("discard copy");
    assert!(TcpStream::connect(main).is_err() && TcpStream::connect(copy).is_err());
    rig.try_run("port main 8000 --close").fails(1, &["isn't forwarded"]);
}

#[apply(rootless_scenario)]
fn an_open_connection_outlasts_steps_and_is_closed_in_forks(rig: &Rig) {
    serve(rig, "::1");
    let mut stream = TcpStream::connect(rig.run("port main 8000")).unwrap();
    assert_eq!(say(&stream, "before"), "1 before");
    assert_eq!(rig.try_exec("main", ":").stderr, "");
    rig.run("fork main copy");
    rig.exec("copy", &eventually("[ -e ended ]"));
    rig.exec("main", "[ ! -e ended ]");

    let (long, mut answer) = ("x".repeat(5 << 20), String::new());
    write!(stream, "{long}").and_then(|()| stream.shutdown(Shutdown::Write)).unwrap();
    stream.read_to_string(&mut answer).unwrap();
    assert!(answer == format!("2 {long}"));
}

#[apply(rootless_scenario)]
fn a_step_spares_a_connection_that_waits_to_be_accepted(rig: &Rig) {
    serve(rig, "127.0.0.1");
    rig.exec("main", "kill -STOP %1");
    let stream = TcpStream::connect(rig.run("port main 8000")).unwrap();
    await_that("a step notices it", || rig.try_exec("main", ":").stderr.contains("forwarded port"));
    rig.exec("main", "kill -CONT %1");
    assert_eq!(say(&stream, "waited"), "1 waited");
}

#[apply(rootless_scenario)]
fn the_shell_is_interactive_and_leaves_a_step(rig: &Rig) {
    rig.add_program("typist.py");
    rig.run("new main");
    rig.exec("main", "mkdir sub; cd sub; export shown=yes; greet() { echo hello $1; }; mark=set");
    assert_eq!(rig.host("python3 typist.py"), "status 3");
    assert_eq!(rig.run("cat main sub/typed"), "hello yes");
    assert_eq!(column(&rig.json("log main"), "complete"), ["true"; 3]);
    rig.in_every_copy(|branch| assert_eq!(rig.exec(branch, "echo $mark; pgrep -c sleep"), "set\n1"));
}

#[apply(rootless_scenario)]
fn the_shell_runs_a_script_that_is_piped_in(rig: &Rig) {
    rig.run("new main");
    assert_eq!(rig.host("printf 'echo one >file\\ncat file\\n' | coppice shell main"), "one");
    rig.try_run("shell other").fails(125, &["no branch"]);
}
