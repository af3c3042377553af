//! Reads what background jobs print after their command has ended, so that they neither block nor die.

use std::collections::{HashMap, VecDeque};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use anyhow::Result;
use coppice_checkpoint::OutsidePipe;
use coppice_trace::LogFailure;
use parking_lot::Mutex;
use rustix::event::epoll;
use rustix::fs::OFlags;
use rustix::io::Errno;

use crate::recording::Recording;

/// What a process image calls these pipes.
pub const LABEL: &str = "background";
/// How much of the latest output a step keeps.
const KEPT_BYTES: usize = 64 << 10;

/// One sandbox's share.
#[derive(Default)]
struct Tail {
    bytes: VecDeque<u8>,
    omitted: u64,
    /// By descriptor: the pipe's device and inode number.
    pipes: HashMap<u64, (u64, u64)>,
}

type SharedTail = Arc<Mutex<Tail>>;

pub struct Drain {
    epoll: OwnedFd,
    pipes: Mutex<HashMap<u64, (OwnedFd, SharedTail)>>,
}

impl Drain {
    /// Starts a thread that lasts as long as the process.
    pub fn start() -> Result<Arc<Self>> {
        let drain = Arc::new(Self { epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?, pipes: Mutex::default() });
        let reader = drain.clone();
        std::thread::Builder::new().name("drain".into()).spawn(move || {
            let (mut events, mut buffer) = (Vec::with_capacity(64), vec![0; KEPT_BYTES]);
            loop {
                epoll::wait(&reader.epoll, rustix::buffer::spare_capacity(&mut events), None)
                    .or_debug("wait for background output");
                events.drain(..).for_each(|event| reader.read(event.data.u64(), &mut buffer));
            }
        })?;
        Ok(drain)
    }

    fn read(&self, key: u64, buffer: &mut [u8]) {
        let mut pipes = self.pipes.lock();
        let Some((pipe, tail)) = pipes.get(&key) else { return };
        match rustix::io::read(pipe, &mut *buffer) {
            Err(Errno::AGAIN | Errno::INTR) => {}
            Ok(count @ 1..) => {
                let mut tail = tail.lock();
                tail.bytes.extend(&buffer[..count]);
                let excess = tail.bytes.len().saturating_sub(KEPT_BYTES);
                tail.bytes.drain(..excess);
                tail.omitted += excess as u64;
            }
            _ => {
                epoll::delete(&self.epoll, pipe).or_warn("stop watching a pipe");
                tail.lock().pipes.remove(&key);
                pipes.remove(&key);
            }
        }
    }
}

/// The output of one sandbox's background jobs. Each pipe is closed when its last writer has gone.
#[derive(Clone)]
pub struct Background {
    drain: Arc<Drain>,
    tail: SharedTail,
}

impl Background {
    pub fn new(drain: Arc<Drain>) -> Self {
        Self { drain, tail: Arc::default() }
    }

    pub fn add(&self, pipe: OwnedFd) -> Result<()> {
        rustix::fs::fcntl_setfl(&pipe, OFlags::NONBLOCK)?;
        let (key, stat) = (pipe.as_raw_fd() as u64, rustix::fs::fstat(&pipe)?);
        let mut pipes = self.drain.pipes.lock();
        epoll::add(&self.drain.epoll, &pipe, epoll::EventData::new_u64(key), epoll::EventFlags::IN)?;
        self.tail.lock().pipes.insert(key, (stat.st_dev, stat.st_ino));
        pipes.insert(key, (pipe, self.tail.clone()));
        Ok(())
    }

    pub fn pipes(&self) -> Vec<OutsidePipe> {
        let describe =
            |identity: &(u64, u64)| OutsidePipe { label: LABEL.to_owned(), identity: *identity, is_read_outside: true };
        self.tail.lock().pipes.values().map(describe).collect()
    }

    /// What no commit has yet.
    pub fn pending(&self) -> Recording {
        let tail = self.tail.lock();
        Recording { bytes: tail.bytes.clone().into(), omitted: tail.omitted }
    }

    /// Forgets what [`Background::pending`] gave, now that a commit has it.
    pub fn acknowledge(&self, recorded: &Recording) {
        let (mut tail, count) = (self.tail.lock(), recorded.omitted + recorded.bytes.len() as u64);
        let omitted = count.min(tail.omitted);
        tail.omitted -= omitted;
        tail.bytes.drain(..(count - omitted) as usize);
    }
}
