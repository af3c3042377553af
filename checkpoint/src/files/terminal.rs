//! Pseudo-terminals, with their settings and the bytes on their way in either direction.
//!
//! A terminal's queues can't be peeked at, so a capture reads them out and writes them back, just as a restore does.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result, ensure};
use coppice_trace::{Meta, disk};
use rustix::fs::OFlags;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::Collector;
use crate::family::ProcessIds;
use crate::obstacle;
use crate::proc::{self, Stat};
use crate::sys::{self, Termios};

const MASTER_DEVICE: (u32, u32) = (5, 2);
const CONTROLLING_DEVICE: (u32, u32) = (5, 0);
const SLAVE_MAJOR: u32 = 136;
/// Beyond the line discipline's buffer, input waits unprocessed where it can't be told from processed input.
const MAX_INPUT: u64 = 4000;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum End {
    Master(u32),
    Slave(u32),
    /// A slave whose master was closed.
    HungUp,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Terminal {
    settings: Termios,
    size: [u16; 4],
    is_locked: bool,
    is_in_packet_mode: bool,
    meta: Meta,
    /// What the slave has yet to read: whole lines, and then the rest.
    lines: Vec<ByteBuf>,
    typed: ByteBuf,
    output: ByteBuf,
    #[serde(deserialize_with = "coppice_trace::codec::since::<3, _, _>")]
    is_exclusive: bool,
}

/// The number of the terminal with this device number, as `stat` and `TIOCGDEV` encode it.
fn number_of(device: u64) -> Option<u32> {
    (rustix::fs::major(device) == SLAVE_MAJOR).then(|| rustix::fs::minor(device))
}

pub fn is_terminal(device: (u32, u32)) -> bool {
    device == MASTER_DEVICE || device == CONTROLLING_DEVICE || device.0 == SLAVE_MAJOR
}

/// A session's terminal, as its leader holds it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Controlling {
    number: u32,
    /// None if every process of that group has ended.
    foreground: Option<i32>,
}

impl Controlling {
    pub fn capture(init: i32, kin: &ProcessIds, stat: &Stat) -> Result<Option<Self>> {
        let Some(number) = number_of(stat.field(7)?).filter(|_| kin.session == kin.pid) else { return Ok(None) };
        let on_host: i32 = stat.field(8)?;
        let is_in_front =
            |process: &proc::Running| Stat::read(process.host_pid).is_ok_and(|its| its.field(5).ok() == Some(on_host));
        let foreground = proc::running(init).into_iter().find(is_in_front).map(|process| process.group);
        Ok(Some(Self { number, foreground }))
    }

    /// Makes it the controlling terminal of the session's leader, before that forks.
    pub fn acquire(&self, terminals: &Terminals) -> Result<()> {
        Ok(rustix::process::ioctl_tiocsctty(terminals.slave(self.number)?)?)
    }

    /// Takes it from a process of the session that had none, once that process has forked.
    pub fn leave(&self, terminals: &Terminals) -> Result<()> {
        Ok(sys::ioctl(terminals.slave(self.number)?, sys::LEAVE_TERMINAL, 0).map(drop)?)
    }

    /// Sets the foreground group, once every group exists.
    pub fn hand_to_foreground(&self, terminals: &Terminals) -> Result<()> {
        let slave = terminals.slave(self.number)?;
        Ok(self
            .foreground
            .into_iter()
            .try_for_each(|group| sys::ioctl(slave, sys::SET_FOREGROUND_GROUP, group).map(drop))?)
    }
}

impl End {
    pub fn capture(fd: &OwnedFd, device: (u32, u32)) -> Result<Self> {
        let number = match sys::ioctl(fd, sys::TERMINAL_DEVICE, 0) {
            Err(error) if error.raw_os_error() == Some(libc::EIO) => return Ok(Self::HungUp),
            device => number_of(device?.into()).ok_or_else(|| obstacle::held("a terminal from outside the sandbox"))?,
        };
        Ok(if device == MASTER_DEVICE { Self::Master(number) } else { Self::Slave(number) })
    }
}

/// Does something with a descriptor that a stopped process shares, without blocking.
fn without_blocking<T>(fd: BorrowedFd, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let flags = rustix::fs::fcntl_getfl(fd)?;
    rustix::fs::fcntl_setfl(fd, flags | OFlags::NONBLOCK)?;
    let result = work();
    rustix::fs::fcntl_setfl(fd, flags)?;
    result
}

/// One item for each read. In canonical mode an empty one is an end of file that was typed.
fn read_out(fd: BorrowedFd, is_canonical: bool) -> Result<Vec<Vec<u8>>> {
    without_blocking(fd, || {
        let (mut reads, mut buffer) = (Vec::new(), [0; 4096]);
        loop {
            match rustix::io::read(fd, &mut buffer) {
                Ok(count) if count > 0 || is_canonical => reads.push(buffer[..count].to_vec()),
                Ok(_) | Err(Errno::AGAIN | Errno::IO) => return Ok(reads),
                Err(errno) => return Err(errno.into()),
            }
        }
    })
}

fn write_in(fd: BorrowedFd, mut bytes: &[u8]) -> Result<()> {
    without_blocking(fd, || {
        let mut tries = 0;
        while !bytes.is_empty() {
            match rustix::io::write(fd, bytes) {
                // A kernel worker makes room, by moving bytes on to the other end.
                Err(Errno::AGAIN) if tries < 1000 => {
                    tries += 1;
                    std::thread::sleep(std::time::Duration::from_micros(100));
                }
                written => bytes = &bytes[written.context("refilling a terminal")?..],
            }
        }
        Ok(())
    })
}

impl Terminal {
    /// `slave` is one of the sandbox's, if it has any open.
    pub fn capture(all: &Collector, number: u32, master: BorrowedFd, slave: Option<BorrowedFd>) -> Result<Self> {
        let stat = disk::stat(&all.namespaces.root, format!("dev/pts/{number}").as_ref())?
            .context("a terminal has no device")?;
        let mut terminal = Self {
            settings: sys::ioctl(master, sys::GET_TERMIOS, Termios::default())?,
            size: sys::ioctl(master, sys::GET_WINDOW_SIZE, [0; 4])?,
            is_locked: sys::ioctl(master, sys::GET_TERMINAL_LOCK, 0)? != 0,
            is_in_packet_mode: sys::ioctl(master, sys::GET_PACKET_MODE, 0)? != 0,
            meta: all.around.ids.meta_inside(disk::basic_meta(&stat)),
            lines: Vec::new(),
            typed: ByteBuf::new(),
            output: ByteBuf::new(),
            is_exclusive: slave.map_or(Ok(0), |slave| sys::ioctl(slave, sys::GET_EXCLUSIVE, 0))? != 0,
        };
        for end in slave.into_iter().chain([master]) {
            ensure!(
                sys::ioctl(end, sys::GET_DISCIPLINE, 0)? == 0,
                obstacle::held("a terminal with another line discipline")
            );
        }
        let reopened = match slave {
            None if rustix::io::ioctl_fionread(master)? == 0 => return Ok(terminal),
            None => Some(open_slave(master, OFlags::RDWR | OFlags::CLOEXEC)?),
            Some(_) => None,
        };
        let slave = slave.or(reopened.as_ref().map(AsFd::as_fd)).context("a terminal has no slave")?;
        ensure!(
            rustix::io::ioctl_fionread(slave)? < MAX_INPUT,
            obstacle::passing("held a terminal with a full input queue")
        );

        // Nothing could be written back to it.
        let is_stopped = !is_writable(slave)? && rustix::io::ioctl_fionread(master)? < MAX_INPUT;
        ensure!(!is_stopped, obstacle::passing("held a terminal whose output was stopped"));

        let is_canonical = terminal.settings.local & libc::ICANON != 0;
        if is_canonical {
            terminal.lines = read_out(slave, true)?.into_iter().map(ByteBuf::from).collect();
            // Only outside canonical mode does a line that is still being typed come out.
            sys::ioctl(
                master,
                sys::SET_TERMIOS,
                Termios { local: terminal.settings.local & !libc::ICANON, ..terminal.settings },
            )?;
        }
        terminal.typed = read_out(slave, false)?.concat().into();
        sys::ioctl(master, sys::SET_PACKET_MODE, 0)?;
        terminal.output = read_out(master, false)?.concat().into();
        terminal.refill(master, slave).map(|()| terminal)
    }

    /// Writes the queues, which were processed once already, and then puts the settings in force.
    fn refill(&self, master: BorrowedFd, slave: BorrowedFd) -> Result<()> {
        let verbatim = Termios { input: 0, output: 0, local: self.settings.local & libc::ICANON, ..self.settings };
        sys::ioctl(master, sys::SET_TERMIOS, verbatim)?;
        let mut input = Vec::new();
        for line in &self.lines {
            input.extend(
                line.iter().chain(
                    line.last().is_none_or(|last| *last != b'\n').then_some(&self.settings.characters[libc::VEOF]),
                ),
            );
        }
        input.extend(self.typed.iter());
        let written = write_in(master, &input).and_then(|()| write_in(slave, &self.output));
        if !input.is_empty() {
            // Polling waits for the kernel's worker to take the input in, which it must do under these settings.
            rustix::event::poll(
                &mut [rustix::event::PollFd::new(&slave, rustix::event::PollFlags::IN)],
                Some(&Default::default()),
            )?;
        }
        sys::ioctl(master, sys::SET_TERMIOS, self.settings)?;
        sys::ioctl(master, sys::SET_PACKET_MODE, self.is_in_packet_mode.into())?;
        written
    }
}

fn is_writable(fd: BorrowedFd) -> Result<bool> {
    let mut polled = [rustix::event::PollFd::new(&fd, rustix::event::PollFlags::OUT)];
    Ok(rustix::event::poll(&mut polled, Some(&Default::default()))? > 0)
}

fn open_master() -> Result<OwnedFd> {
    let master = super::open("/dev/ptmx", OFlags::RDWR)?;
    sys::ioctl(&master, sys::SET_TERMINAL_LOCK, 0)?;
    Ok(master)
}

fn open_slave(master: impl AsFd, access: OFlags) -> Result<OwnedFd> {
    use rustix::pty::OpenptFlags;
    let flags = OpenptFlags::from_bits_retain(access.bits()) | OpenptFlags::NOCTTY;
    Ok(rustix::pty::ioctl_tiocgptpeer(master, flags)?)
}

/// The restored terminals by number, each with its master and a slave. They are made before any process, since a
/// controlling terminal is passed on by `fork`.
pub struct Terminals(BTreeMap<u32, (OwnedFd, Option<OwnedFd>)>);

impl Terminals {
    pub fn restore(terminals: &BTreeMap<u32, Terminal>) -> Result<Self> {
        // The kernel gives out the lowest free number.
        let count = terminals.last_key_value().map_or(0, |(last, _)| last + 1);
        let masters = (0..count).map(|number| Ok((number, open_master()?))).collect::<Result<Vec<_>>>()?;
        let mut restored = BTreeMap::new();
        for (number, master, terminal) in
            masters.into_iter().filter_map(|(number, master)| Some((number, master, terminals.get(&number)?)))
        {
            let slave = (!terminal.is_locked).then(|| open_slave(&master, OFlags::RDWR)).transpose()?;
            if let Some(slave) = &slave {
                terminal.refill(master.as_fd(), slave.as_fd())?;
                disk::write_meta(slave, &terminal.meta)?;
            }
            sys::ioctl(&master, sys::SET_TERMIOS, terminal.settings)?;
            sys::ioctl(&master, sys::SET_WINDOW_SIZE, terminal.size)?;
            sys::ioctl(&master, sys::SET_TERMINAL_LOCK, terminal.is_locked.into())?;
            restored.insert(number, (master, slave));
        }
        Ok(Self(restored))
    }

    pub fn open(&self, end: End, flags: OFlags) -> Result<OwnedFd> {
        let master = |number| self.0.get(&number).map(|(master, _)| master).context("a terminal has no master");
        match end {
            End::Master(number) => Ok(master(number)?.try_clone()?),
            End::Slave(number) => open_slave(master(number)?, flags & OFlags::RWMODE),
            End::HungUp => open_slave(open_master()?, flags & OFlags::RWMODE),
        }
    }

    /// Sets `TIOCEXCL` again, once every description is open, since it keeps further ones from being opened.
    pub fn make_exclusive(&self, terminals: &BTreeMap<u32, Terminal>) -> Result<()> {
        let mut exclusive = terminals.iter().filter(|(_, terminal)| terminal.is_exclusive);
        exclusive.try_for_each(|(number, _)| Ok(rustix::termios::ioctl_tiocexcl(self.slave(*number)?)?))
    }

    fn slave(&self, number: u32) -> Result<&OwnedFd> {
        self.0.get(&number).and_then(|(_, slave)| slave.as_ref()).context("a controlling terminal is missing")
    }
}
