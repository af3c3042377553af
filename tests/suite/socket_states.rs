//! The rarer states of sockets. A step that is complete must bring each back.

use coppice_tests::*;

#[apply(scenario)]
fn multicast_members_keep_their_groups_sources_and_unread_datagrams(rig: &Rig) {
    rig.python_survives(
        "
        from socket import *
        LO, (GROUP, LEFT, PICKY) = inet_aton('127.0.0.1'), (f'239.255.77.{n}' for n in (1, 2, 3))
        def member(address, port=0):
            s = socket(type=SOCK_DGRAM); s.setsockopt(SOL_SOCKET, SO_REUSEADDR, 1); s.bind((address, port)); s.setblocking(False)
            return s
        def drain(s):
            try: return [s.recv(9)] + drain(s)
            except BlockingIOError: return []
        bound = member(GROUP); port = bound.getsockname()[1]; wide = member('', port); wide.setsockopt(IPPROTO_IP, 49, 0)
        for s, group in (bound, GROUP), (wide, GROUP), (wide, LEFT): s.setsockopt(IPPROTO_IP, IP_ADD_MEMBERSHIP, inet_aton(group) + LO)
        wide.setsockopt(IPPROTO_IP, IP_DROP_MEMBERSHIP, inet_aton(LEFT) + LO)
        wide.setsockopt(IPPROTO_IP, 39, inet_aton(PICKY) + LO + inet_aton('127.0.0.9'))
        def sender(address):
            s = member(address); s.setsockopt(IPPROTO_IP, IP_MULTICAST_IF, struct.pack('8xi', 1)); return s
        usual, chosen = sender('127.0.0.1'), sender('127.0.0.9')
        usual.sendto(b'early', (GROUP, port))
        six = socket(AF_INET6, SOCK_DGRAM); six.setsockopt(IPPROTO_IPV6, IPV6_JOIN_GROUP, inet_pton(AF_INET6, 'ff02::77') + struct.pack('i', 1))",
        "
        for s, text, group in (usual, b'group', GROUP), (usual, b'left', LEFT), (usual, b'wrong', PICKY), (chosen, b'right', PICKY):
            s.sendto(text, (group, port))
        time.sleep(.1)
        same((drain(bound), drain(wide)), ([b'early', b'group'], [b'early', b'group', b'right']))
        assert 'ff020000000000000000000000000077' in open('/proc/net/igmp6').read()",
    );
}

#[apply(scenario)]
fn connections_of_each_spelling_are_kept(rig: &Rig) {
    rig.python_survives(
        "
        from socket import *
        pairs, listeners = [], []
        for bound, *targets in ('::', '::', '::1', '::ffff:127.0.0.1', '127.0.0.1'), ('::1', '::1'), ('0.0.0.0', '0.0.0.0', '::ffff:127.0.0.2'):
            family = lambda address: AF_INET6 if ':' in address else AF_INET
            listener = socket(family(bound)); listener.bind((bound, 0)); listener.listen(); listeners.append(listener)
            for is_accepted in True, False:
                for target in targets:
                    client = socket(family(target)); client.connect((target, listener.getsockname()[1])); client.send(b'x')
                    pairs.append((client, listener.accept()[0] if is_accepted else listener))
        itself = socket(); itself.bind(('127.0.0.1', 0)); itself.connect(itself.getsockname()); itself.send(b'x'); pairs.append((itself, itself))
        describe = lambda s: (s.getsockname(), s.family == AF_INET6 and s.getsockopt(IPPROTO_IPV6, IPV6_V6ONLY))
        before = [(describe(a), a.getpeername(), describe(b)) for a, b in pairs]",
        "
        for (a, b), was in zip(pairs, before):
            same((describe(a), a.getpeername(), describe(b)), was)
            b = b.accept()[0] if b in listeners else b
            same(b.recv(9), b'x'); b.send(b'y'); same(a.recv(9), b'y')",
    );
}

#[apply(scenario)]
fn sockets_that_share_a_port_each_keep_what_waits_for_them(rig: &Rig) {
    rig.python_survives(
        "
        from socket import *
        def sharing(kind, address):
            s = socket(AF_INET6 if ':' in address else AF_INET, kind); s.setsockopt(SOL_SOCKET, SO_REUSEPORT, 1)
            s.bind((address, 7000)); s.setblocking(False)
            if kind == SOCK_STREAM: s.listen()
            return s
        def pending(s):
            try: return [s.accept()[1][1] if s.type == SOCK_STREAM else s.recvfrom(9)[1][1]] + pending(s)
            except BlockingIOError: return []
        def queued(s):
            return s.getsockopt(IPPROTO_TCP, TCP_INFO, 28)[24] if s.type == SOCK_STREAM else s.getsockopt(SOL_SOCKET, 55, 4) != bytes(4)
        servers = [sharing(kind, address) for kind in (SOCK_STREAM, SOCK_DGRAM) for address in ('127.0.0.1', '', '127.0.0.1', '', '127.0.0.1', '::')]
        clients = []
        for kind in SOCK_STREAM, SOCK_DGRAM:
            for address in ['127.0.0.1', '127.0.0.2', '::1'] * 6:
                c = socket(AF_INET6 if ':' in address else AF_INET, kind); c.connect((address, 7000)); c.send(b'x'); clients.append(c)
        late = [sharing(SOCK_STREAM, '127.0.0.3') for _ in range(2)]; late[0].setsockopt(SOL_SOCKET, SO_REUSEPORT, 0)
        before = list(map(queued, servers))",
        "
        same(list(map(queued, servers)), before)
        same(sorted(sum(map(pending, servers), [])), sorted(c.getsockname()[1] for c in clients))
        same([s.getsockopt(SOL_SOCKET, SO_REUSEPORT) for s in late], [0, 1])",
    );
}

#[apply(scenario)]
fn addresses_that_the_machine_lacks_and_addresses_without_a_port_are_kept(rig: &Rig) {
    rig.python_survives(
        "
        from socket import *
        FREEBIND, NO_PORT, sockets = 15, 24, []
        for kind in SOCK_STREAM, SOCK_DGRAM:
            for address, option, stays in (a + (stays,) for a in (('192.0.2.1', FREEBIND), ('2001:db8::1', FREEBIND), ('127.0.0.7', NO_PORT)) for stays in (0, 1)):
                s = socket(AF_INET6 if ':' in address else AF_INET, kind); s.setsockopt(IPPROTO_IP, option, 1); s.bind((address, 0))
                s.setsockopt(IPPROTO_IP, option, stays); sockets.append((s, option))
        sockets[0][0].listen()
        describe = lambda: [(s.getsockname(), s.getsockopt(IPPROTO_IP, option)) for s, option in sockets]
        before = describe()",
        "same(describe(), before)",
    );
}

#[apply(scenario)]
fn a_filter_still_cuts_datagrams_and_a_shutdown_still_holds(rig: &Rig) {
    rig.python_survives(
        "
        import ctypes
        from socket import *
        def pair():
            a, b = socket(type=SOCK_DGRAM), socket(type=SOCK_DGRAM)
            b.bind(('127.0.0.1', 0)); a.connect(b.getsockname()); b.connect(a.getsockname()); return a, b
        (a, b), (mute, deaf) = pair(), pair()
        a.send(b'before the filter')
        program = ctypes.create_string_buffer(struct.pack('HBBI', 6, 0, 0, 8 + 3))
        b.setsockopt(SOL_SOCKET, 26, struct.pack('HP', 1, ctypes.addressof(program))); b.setsockopt(SOL_SOCKET, 44, 1)
        mute.shutdown(SHUT_WR); deaf.shutdown(SHUT_RD)",
        "
        a.send(b'after it'); same([b.recv(99), b.recv(99), deaf.recv(9)], [b'before the filter', b'aft', b''])
        try: mute.send(b'x'); assert False
        except BrokenPipeError: pass",
    );
}

#[apply(scenario)]
fn a_unix_socket_keeps_its_name_wherever_its_file_has_gone(rig: &Rig) {
    rig.python_survives(
        "
        from socket import *
        def listening(path):
            s = socket(AF_UNIX); s.bind(path); s.listen(); c = socket(AF_UNIX); c.connect(path); return s, c, s.accept()[0]
        os.mkdir('dir')
        deleted, moved, closed, abstract = map(listening, [os.getcwd() + '/deleted', 'dir/temporary', './closed', '\\0closed'])
        os.unlink('deleted'); os.rename('dir/temporary', 'final'); closed[0].close(); abstract[0].close()
        datagrams, sender = socket(AF_UNIX, SOCK_DGRAM), socket(AF_UNIX, SOCK_DGRAM)
        datagrams.bind('dir/gone'); datagrams.setsockopt(SOL_SOCKET, SO_PASSCRED, 1); sender.connect('dir/gone'); os.unlink('dir/gone')
        other = child(lambda: (sender.send(b'mine'), signal.pause())); select.select([datagrams], [], [])
        names = lambda: [(c.getpeername(), a.getsockname()) for _, c, a in (deleted, moved, closed, abstract)] + [sender.getpeername()]
        before, listing = names(), sorted(os.listdir())",
        "
        same((names(), sorted(os.listdir()), os.listdir('dir')), (before, listing, []))
        socket(AF_UNIX).connect('final'); moved[0].accept()
        same(datagrams.recvmsg(9, 99)[:2], (b'mine', [(SOL_SOCKET, SCM_CREDENTIALS, struct.pack('3i', other, os.getuid(), os.getgid()))]))",
    );
}

/// Whatever history its sockets have had, a step is either refused or restored as it was.
#[apply(rootless_scenario)]
fn sockets_with_a_random_history_are_kept_or_refused(rig: &Rig) {
    rig.add_program("shuffle_sockets.py");
    let seeds = std::env::var("COPPICE_TEST_SEEDS").map_or(18, |count| count.parse().unwrap());
    let (mut refused, mut wrong) = (Vec::new(), Vec::new());
    for seed in 0..seeds {
        rig.run("new main");
        rig.try_exec("main", &format!("coproc python3 shuffle_sockets.py {seed}; read -ru $COPROC")).ok();
        let forked = rig.try_run("fork main copy");
        if forked.stderr.contains("the last complete step") {
            refused.push(forked.stderr);
        } else if forked.status != 0 {
            wrong.push(format!("seed {seed}: {}", forked.stderr));
        } else {
            let describe = |branch| rig.try_exec(branch, "echo >&${COPROC[1]}; wait; cat described").ok();
            let (ours, theirs) = (describe("main"), describe("copy"));
            let [ours, theirs] = [ours, theirs].map(|text| text + "\nthe end");
            let difference = ours.lines().zip(theirs.lines()).find(|(ours, theirs)| ours != theirs);
            wrong.extend(difference.map(|(ours, theirs)| format!("seed {seed}: {ours}\n became {theirs}")));
            rig.run("discard copy");
        }
        rig.run("discard main");
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    assert!(refused.len() < seeds / 2, "{refused:#?}");
}
