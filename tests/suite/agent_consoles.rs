//! An agent's input and output, on pipes and on a terminal.

use std::process::Stdio;

use coppice_tests::*;

const CHAT: &str = "from agent import *
import termios
time.sleep(.3)
termios.tcflush(0, termios.TCIFLUSH)
talk = []
while (line := input(f'{len(talk)} {tuple(os.get_terminal_size())}> ')) != 'bye':
    talk.append(user(line))
    print(work(talk), 'about', line)
open('/dev/tty', 'w').write(TOKEN)
keep('talk', ' '.join(message['content'] for message in talk))";

fn at_terminal(rig: &Rig, dialogue: &[&str], line: &str) -> Finished {
    rig.add_program("terminal_user.py");
    Running::start(
        rig.program("python3").arg("terminal_user.py").args(dialogue).args(["--", "coppice"]).args(line.split(' ')),
    )
    .finish()
}

#[apply(rootless_scenario)]
fn an_interactive_agent_keeps_its_terminal_and_a_user_can_attach_to_a_fork(rig: &Rig) {
    let model = Model::with_commands(&[]);
    rig.add_program("agent.py");
    rig.write("chat.py", CHAT);
    let run = format!("run main --upstream {} -- python3 -B chat.py", model.url);
    let first = at_terminal(rig, &["0 (99, 33)> ", "one\r", "2 (", "two\r", "4 (", "\x1d"], &run).ok();
    assert!(first.contains("thinking about two") && first.contains("coppice attach main"), "{first}");
    let token =
        at_terminal(rig, &["4 (", "bye\r"], "attach main -q").ok().trim_end().rsplit('\n').next().unwrap().to_owned();

    rig.run("daemon stop");
    // Step 1 is its first rest, and step 2 its first request.
    rig.run("fork main@2 fork");
    let forked = at_terminal(rig, &["2 (", "other\r", "4 (", "bye\r"], "attach fork").ok();
    assert!(
        forked.contains("0 (99, 33)> one") && forked.contains("thinking about one") && forked.contains(&token),
        "{forked}"
    );
    assert_eq!(rig.run("cat fork talk"), "one thinking other thinking");
    rig.run("replay fork again");
    assert_eq!(rig.run("cat again talk"), "one thinking other thinking");

    rig.run("fork main@4 interrupted");
    assert_eq!(at_terminal(rig, &["4 (", "\x03"], "attach interrupted").status, 130);
}

#[apply(rootless_scenario)]
fn what_an_agent_draws_is_shown_as_its_terminal_has_it(rig: &Rig) {
    rig.write("draw.sh", r"printf 'wait\r\033[K\033[1mready\033[m\n'; read -r; printf '\033[2A\033[Kdone\n'");
    at_terminal(rig, &["ready", "\x1d"], "run main --upstream http://127.0.0.1:9 -- bash draw.sh").ok();
    let hint = rig.host(
        "timeout 600 coppice wait main 2>../hint & until [ -s ../hint ]; do sleep .01; done; kill $!; cat ../hint",
    );
    assert!(hint.contains("coppice attach main"), "{hint}");
    at_terminal(rig, &["ready", "go\r"], "attach main -q").ok();
    let shown = rig.run("show main");
    assert!(shown.contains("The agent's terminal:\n    done\n    go") && !shown.contains(r"\u{1b}"), "{shown}");
    assert!(rig.run("show main --all").contains(r"\u{1b}[2A"));
}

#[apply(rootless_scenario)]
fn piped_input_that_was_unread_is_there_in_every_fork(rig: &Rig) {
    let model = Model::with_commands(&[]);
    rig.add_program("agent.py");
    rig.write("main.py", "from agent import *\nwork([user(input())])\nkeep('rest', str(len(sys.stdin.read())))");
    rig.host(&format!(
        "{{ echo task; head -c 300000 /dev/zero; }} >input; coppice run main --upstream {} -- python3 main.py <input",
        model.url
    ));
    rig.run("daemon stop");
    ["main@0 anew", "main@1 fork"].iter().for_each(|line| drop(rig.fork_and_wait(line).ok()));
    rig.run("replay main again");
    assert_eq!(["main", "anew", "fork", "again"].map(|branch| rig.run(&format!("cat {branch} rest"))), ["300000"; 4]);
}

#[apply(rootless_scenario)]
fn input_that_is_whole_is_awaited_from_a_slow_client(rig: &Rig) {
    let model = Model::with_commands(&[]);
    rig.run("new first");
    let client = r#"
import http.client, json, os, socket, sys, time
def send(method, route, body):
    call = http.client.HTTPConnection('coppice'); call.sock = socket.socket(socket.AF_UNIX)
    call.sock.connect(os.environ['COPPICE_HOME'] + '/daemon.sock')
    call.request(method, '/v1/' + route, body, {'content-type': 'application/json'})
    return call.getresponse()
run = send('POST', 'run', json.dumps({
    'branch': {'name': 'main', 'dir': ''}, 'from': 'first', 'program': ['sh', '-c', 'cat >got'], 'upstream': sys.argv[1],
    'detach': True, 'has_input': True, 'is_input_whole': True}))
token = json.loads(run.readline())['token']
time.sleep(1.5)
send('PUT', f'input/{token}', 'task').read()
print(json.loads(run.read().splitlines()[-1])['type'])"#;
    rig.write("client.py", client);
    assert_eq!(rig.host(&format!("python3 client.py {}", model.url)), "done");
    rig.run("wait main");
    assert_eq!(rig.run("cat main got"), "task");
}

#[apply(rootless_scenario)]
fn input_that_comes_late_is_replayed_and_a_fork_gets_its_own(rig: &Rig) {
    let model = Model::with_commands(&[]);
    rig.add_program("agent.py");
    rig.write("main.py", "from agent import *\nwork([user('x')])\nprint(sys.stdin.read())");
    let start = |arguments: &[&str]| Running::start(rig.coppice(arguments).stdin(Stdio::piped()));
    let run = start(&["run", "main", "--upstream", &model.url, "--", "python3", "main.py"]);
    model.await_requests(1);
    // A request goes upstream before its step is taken.
    await_that("step 1 is there", || rig.try_run("log main@1").status == 0);
    assert_eq!(run.feed(b"late".to_vec()).finish().ok(), "late");
    rig.run("replay main again");
    assert_eq!(rig.run("attach again"), "late");
    rig.run("fork main@1 fork");
    assert_eq!(start(&["attach", "fork"]).feed(b"other".to_vec()).finish().ok(), "other");
}

#[apply(rootless_scenario)]
fn output_is_whole_across_steps_a_pause_and_a_slow_reader(rig: &Rig) {
    let model = Model::with_commands(&[]);
    let code = "
        import threading
        printer = threading.Thread(target=lambda: [print(n, 'x' * 99) for n in range(100_000)])
        printer.start()
        for _ in range(3):
            work([user('x')])
        printer.join()";
    rig.record_python(&model, "", code).ok();
    let run = format!("coppice run slow --upstream {} -- python3 main.py", model.url);
    let reader =
        "{ read; coppice pause slow; coppice resume slow; } >/dev/null; awk '$1 != NR { exit 1 } END { print NR }'";
    assert_eq!(rig.host(&format!("set -o pipefail; {run} | {{ {reader}; }}")), "99999");
}
