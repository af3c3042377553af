//! Joins two TCP connections.

use std::io::{self, ErrorKind, PipeReader, PipeWriter, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};

use coppice_trace::LogFailure;
use rustix::pipe::{SpliceFlags, fcntl_setpipe_size, splice};

const BUFFER_BYTES: usize = 64 << 10;
/// A stream goes through a pipe once it has been this long.
const PIPE_BYTES: usize = 1 << 20;
/// For the whole daemon. A user who has 64 MiB of pipes gets only tiny ones from then on, in every program.
const MAX_PIPES: usize = 16;
static PIPES: AtomicUsize = AtomicUsize::new(0);

/// Moves bytes between sockets without copying them.
struct Pipe(PipeReader, PipeWriter);

impl Pipe {
    fn new() -> Option<Self> {
        let (reader, writer) = (PIPES.load(Ordering::Relaxed) < MAX_PIPES).then(io::pipe)?.ok()?;
        fcntl_setpipe_size(&writer, PIPE_BYTES).or_debug("enlarge a pipe");
        PIPES.fetch_add(1, Ordering::Relaxed);
        Some(Self(reader, writer))
    }

    fn fill(&self, from: &TcpStream, most: usize) -> io::Result<usize> {
        Ok(splice(from, None, &self.1, None, most, SpliceFlags::empty())?)
    }

    fn empty(&self, to: &TcpStream, mut count: usize) -> io::Result<()> {
        while count > 0 {
            count -= rustix::io::retry_on_intr(|| splice(&self.0, None, to, None, count, SpliceFlags::empty()))?;
        }
        Ok(())
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        PIPES.fetch_sub(1, Ordering::Relaxed);
    }
}

fn pass(mut from: &TcpStream, mut to: &TcpStream, most: u64) -> u64 {
    to.set_nodelay(true).or_debug("set TCP_NODELAY");
    let (mut buffer, mut pipe, mut passed) = (vec![0; BUFFER_BYTES], None::<Pipe>, 0);
    let error = loop {
        let read = match &pipe {
            Some(pipe) => pipe.fill(from, (most - passed).clamp(1, PIPE_BYTES as u64) as usize),
            None => from.read(&mut buffer),
        };
        // `splice` stops at urgent data as at the end, and `read` goes past it.
        let count = match read.map(|count| count.min((most - passed) as usize)) {
            Ok(0) if pipe.take().is_some() && passed < most => continue,
            Ok(0) => {
                to.shutdown(Shutdown::Write).or_debug("pass on the end of a stream");
                return passed;
            }
            Ok(count) => count,
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            Err(error) => {
                // A reset, so that what was cut off doesn't look whole.
                rustix::net::connect_unspec(to).or_debug("reset a connection");
                break error;
            }
        };
        let written = match &pipe {
            Some(pipe) => pipe.empty(to, count),
            None => to.write_all(&buffer[..count]),
        };
        if let Err(error) = written {
            break error;
        }
        passed += count as u64;
        if pipe.is_none() && passed >= PIPE_BYTES as u64 && count == BUFFER_BYTES {
            pipe = Pipe::new();
        }
    };
    tracing::debug!("a relayed connection broke: {error}");
    [from, to].iter().for_each(|stream| stream.shutdown(Shutdown::Both).or_debug("close a connection"));
    passed
}

/// Returns when both have ended, with the bytes that the client sent and received. One that sends more than `most`
/// counts as having ended.
pub fn relay(client: &TcpStream, server: &TcpStream, most: u64) -> (u64, u64) {
    std::thread::scope(|scope| {
        let sending = std::thread::Builder::new().spawn_scoped(scope, || pass(client, server, most));
        let Ok(sending) = sending.inspect_err(|error| tracing::warn!("cannot start a thread to relay: {error}")) else {
            return (0, 0);
        };
        let received = pass(server, client, u64::MAX);
        (sending.join().unwrap_or_default(), received)
    })
}
