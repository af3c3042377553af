//! Sockets in each state, with bytes on their way.

use coppice_tests::*;

/// `near` is connected to `far`, which `listener` accepted.
fn connection_survives(rig: &Rig, setup: &str, check: &str) {
    let connect = "
        socket.setdefaulttimeout(20)
        listener = socket.create_server(('127.0.0.1', 0))
        near = socket.create_connection(listener.getsockname())
        far = listener.accept()[0]
        rest = lambda end: end.makefile('rb').read()";
    rig.python_survives(&format!("{connect}{setup}"), check);
}

#[apply(scenario)]
fn a_listener_keeps_a_connection_that_it_has_yet_to_accept(rig: &Rig) {
    connection_survives(
        rig,
        "
        early = socket.create_connection(listener.getsockname())",
        "early.send(b'hello'); same(listener.accept()[0].recv(9), b'hello')",
    );
}

#[apply(scenario)]
fn a_request_that_was_sent_before_it_was_accepted_is_kept(rig: &Rig) {
    connection_survives(
        rig,
        "
        early = socket.create_connection(listener.getsockname()); early.send(b'early')",
        "
        late = socket.create_connection(listener.getsockname()); late.send(b'late')
        for client, sent in (early, b'early'), (late, b'late'):
            accepted, address = listener.accept()
            same((accepted.recv(9), address), (sent, client.getsockname()))",
    );
}

#[apply(scenario)]
fn a_connection_keeps_its_addresses_options_and_unread_bytes(rig: &Rig) {
    connection_survives(
        rig,
        "
        near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        near.send(b'question'); far.send(b'answer'); far.recv(3)
        addresses = near.getsockname(), near.getpeername()",
        "
        same((far.getpeername(), far.getsockname()), addresses)
        assert near.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
        near.send(b'?'); near.shutdown(socket.SHUT_WR)
        same((rest(far), near.recv(9)), (b'stion?', b'answer'))",
    );
}

const FILL: &str = "
        data, sent = os.urandom(8 << 20), 0
        while select.select([], [near], [], 0.2)[1]: sent += near.send(data[sent:sent + 65536])";

#[apply(scenario)]
fn unsent_bytes_arrive_in_order(rig: &Rig) {
    connection_survives(rig, FILL, "near.shutdown(socket.SHUT_WR); assert rest(far) == data[:sent]");
}

#[apply(scenario)]
fn a_shutdown_behind_unsent_bytes_arrives_after_them(rig: &Rig) {
    let setup = format!("{FILL}\n        near.shutdown(socket.SHUT_WR)");
    connection_survives(rig, &setup, "assert rest(far) == data[:sent]");
}

#[apply(scenario)]
fn a_half_closed_connection_still_works_the_other_way(rig: &Rig) {
    connection_survives(
        rig,
        "
        near.send(b'request'); near.shutdown(socket.SHUT_WR); far.send(b're')",
        "
        same(rest(far), b'request')
        far.send(b'ply'); far.close()
        same(rest(near), b'reply')",
    );
}

#[apply(scenario)]
fn bytes_from_a_peer_that_has_closed_can_still_be_read(rig: &Rig) {
    connection_survives(
        rig,
        "
        near.send(b'goodbye'); near.close()",
        "same(rest(far), b'goodbye')",
    );
}

#[apply(scenario)]
fn unsent_bytes_of_a_peer_that_has_closed_still_arrive(rig: &Rig) {
    connection_survives(rig, &format!("{FILL}\n        near.close()"), "same(len(rest(far)), sent)");
}

#[apply(scenario)]
fn datagrams_keep_their_boundaries(rig: &Rig) {
    rig.python_survives(
        "
        a, b = socket.socketpair(type=socket.SOCK_DGRAM)
        udp = socket.socket(type=socket.SOCK_DGRAM); udp.bind(('127.0.0.1', 0))
        messages = [b'one', b'', b'three']
        for message in messages: a.send(message); udp.sendto(message, udp.getsockname())",
        "for end in b, udp: same([end.recv(99, socket.MSG_DONTWAIT) for _ in messages], messages)",
    );
}

#[apply(scenario)]
fn a_unix_listener_is_still_reached_by_its_path(rig: &Rig) {
    rig.python_survives(
        "listener = socket.create_server('door', family=socket.AF_UNIX)",
        "
        client = socket.socket(socket.AF_UNIX); client.connect('door'); client.send(b'knock')
        same((listener.accept()[0].recv(9), listener.getsockname()), (b'knock', 'door'))",
    );
}

#[apply(scenario)]
fn a_netlink_socket_keeps_its_address_and_groups(rig: &Rig) {
    let setup = "
        route = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)
        route.bind((0, 0b10001))
        address = route.getsockname()";
    let check = "
        same(route.getsockname(), address)
        route.send(struct.pack('IHH12x', 20, 18, 0x301))
        assert b'lo\\0' in route.recv(9999)";
    rig.python_survives(setup, check);
}

#[apply(scenario)]
fn a_server_that_is_always_behind_its_clients_is_captured(rig: &Rig) {
    let program = "import os, socket, time\n\
        listener = socket.socket(socket.AF_UNIX); listener.bind('s'); listener.listen()\n\
        if os.fork():\n  \
            while 1: time.sleep(.002); listener.accept()[0].recv(1)\n\
        if os.fork(): os._exit(0)\n\
        listener.close(); os.fork(); os.fork(); open('ready', 'w')\n\
        while 1: client = socket.socket(socket.AF_UNIX); client.connect('s'); client.send(b'x'); client.recv(1)";
    rig.write("busy.py", program);
    rig.run("new main");
    rig.exec("main", &format!("python3 busy.py & {}", eventually("[ -e ready ]")));
    (0..10).for_each(|_| assert_eq!(rig.try_exec("main", ":").stderr, ""));
    rig.in_every_copy(|branch| assert_eq!(rig.exec(branch, "sleep .1; pgrep -c -r RS python3"), "5"));
}

/// The kernel makes an interrupted `connect` again even if it had got through, and a restored socket would refuse that.
#[apply(scenario)]
fn a_connect_that_a_step_interrupts_succeeds(rig: &Rig) {
    rig.compile("cc", "connects.c", "connects");
    rig.run("new main");
    rig.exec("main", "for _ in 1 2 3; do ./connects 2>>errors & done");
    for round in 0..6 {
        rig.exec("main", ":");
        rig.run(&format!("fork main fork-{round}"));
        assert_eq!(rig.exec(&format!("fork-{round}"), "touch enough; wait; cat errors"), "");
    }
    assert_eq!(rig.exec("main", "touch enough; wait; cat errors"), "");
}

/// One has been reaped, one is a zombie, and one led a session that lives on.
#[apply(scenario)]
fn a_unix_socket_names_peers_and_senders_that_have_ended(rig: &Rig) {
    let setup = "
        listener, inbox = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        listener.bind('\\0calls'); listener.listen(); inbox.bind('\\0mail')
        inbox.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        def visit(leads):
            socket.socket(socket.AF_UNIX).connect('\\0calls')
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b'hello', '\\0mail')
            if leads: os.setsid(); child()
        pids, accepted = [], []
        for leads, keep in ((False, 0), (False, os.WNOWAIT), (True, 0)):
            pids.append(child(lambda: visit(leads)))
            os.waitid(os.P_PID, pids[-1], os.WEXITED | keep)
            accepted.append(listener.accept()[0])";
    let check = "
        same([end.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED) for end in accepted], pids)
        same([struct.unpack('3i', inbox.recvmsg(9, 64)[1][0][2])[0] for _ in pids], pids)
        same([os.path.exists(f'/proc/{pid}') for pid in pids], [False, True, False])";
    rig.python_survives(setup, check);
}

#[apply(scenario)]
fn a_unix_socket_names_the_same_peer(rig: &Rig) {
    let setup = "
        peer = lambda end: struct.unpack('3i', end.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        own = (os.getpid(), os.getuid(), os.getgid())
        ids = (1234, 5678) if os.getuid() == 0 else own[1:]
        listener, gone = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
        for each, name in ((listener, '\\0stays'), (gone, '\\0gone')): each.bind(name); each.listen()
        pair, (connected, tell) = socket.socketpair(), os.pipe()
        def connect():
            listener.close(); gone.close(); os.setgid(ids[1]); os.setuid(ids[0])
            ends = [socket.socket(socket.AF_UNIX) for _ in range(3)]
            for end, name in zip(ends, ('\\0gone', '\\0stays', '\\0stays')): end.connect(name)
            os.write(tell, b'.')
            ends[1].recv(1)
            return [peer(end) for end in ends] != [own] * 3
        client = child(connect)
        os.read(connected, 1)
        accepted = [gone.accept()[0], listener.accept()[0]]
        gone.close()";
    let check = "
        same([peer(end) for end in [*accepted, listener.accept()[0]]], [(client, *ids)] * 3)
        same([peer(end) for end in pair], [own] * 2)
        accepted[1].send(b'.')
        same(os.waitpid(client, 0)[1], 0)";
    rig.python_survives(setup, check);
}
