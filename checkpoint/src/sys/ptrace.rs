use std::io::{self, IoSlice, IoSliceMut};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use nix::sys::signal::{SaFlags, SigAction, SigEvent, SigHandler, SigSet, SigevNotify, Signal, sigaction};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::time::ClockId;
use nix::unistd::{Pid, gettid};

use super::checked;

pub type Siginfo = [u64; 16];

/// A thread that this thread traces, by its id on the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tracee(pub i32);

pub enum Stop {
    /// Stopped at our request, or by job control with this signal.
    Interrupted {
        by_job_control: Option<i32>,
    },
    /// About to receive this signal.
    Signal(i32),
    Gone,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct RseqArea {
    pub address: u64,
    pub size: u32,
    pub signature: u32,
    flags: [u32; 2],
}

impl Tracee {
    /// Only for requests that take neither argument as a pointer into this process.
    fn command(self, request: libc::c_uint, address: u64, data: u64) -> io::Result<()> {
        // SAFETY: the callers below make only requests that touch no memory of ours.
        checked(unsafe { libc::ptrace(request, self.0, address, data) }).map(drop)
    }

    /// Only for requests whose last argument points to a `T`.
    fn exchange<T: Pod>(self, request: libc::c_uint, address: usize, mut value: T) -> io::Result<T> {
        // SAFETY: the callers below pass the type that the request reads or fills, and any bytes are a valid `T`.
        checked(unsafe { libc::ptrace(request, self.0, address, &raw mut value) }).map(|_| value)
    }

    pub fn seize(self) -> io::Result<()> {
        self.command(libc::PTRACE_SEIZE, 0, 0)
    }

    pub fn interrupt(self) -> io::Result<()> {
        self.command(libc::PTRACE_INTERRUPT, 0, 0)
    }

    pub fn resume(self, signal: i32) -> io::Result<()> {
        self.command(libc::PTRACE_CONT, 0, signal as u64)
    }

    /// Resumes it until it enters or leaves a system call, where it stops with `SIGTRAP`.
    pub fn resume_until_call(self) -> io::Result<()> {
        self.command(libc::PTRACE_SYSCALL, 0, 0)
    }

    pub fn detach(self) -> io::Result<()> {
        self.command(libc::PTRACE_DETACH, 0, 0)
    }

    /// Writes a word even where the mapping is read-only.
    pub fn poke(self, address: u64, word: u64) -> io::Result<()> {
        self.command(libc::PTRACE_POKEDATA, address, word)
    }

    /// `None` if a [`Ticker`] ended the wait first.
    pub fn wait(self) -> Option<Stop> {
        let mut status = 0;
        // SAFETY: `status` outlives the call.
        match unsafe { libc::waitpid(self.0, &mut status, libc::__WALL) } {
            -1 if io::Error::last_os_error().kind() == io::ErrorKind::Interrupted => None,
            found if found < 0 || !libc::WIFSTOPPED(status) => Some(Stop::Gone),
            _ if status >> 16 == libc::PTRACE_EVENT_STOP => {
                let by_job_control = Some(libc::WSTOPSIG(status)).filter(|signal| *signal != libc::SIGTRAP);
                Some(Stop::Interrupted { by_job_control })
            }
            _ => Some(Stop::Signal(libc::WSTOPSIG(status))),
        }
    }

    pub fn signal_mask(self) -> io::Result<u64> {
        self.exchange(libc::PTRACE_GETSIGMASK, size_of::<u64>(), 0)
    }

    pub fn set_signal_mask(self, mask: u64) -> io::Result<()> {
        self.exchange(libc::PTRACE_SETSIGMASK, size_of::<u64>(), mask).map(drop)
    }

    pub fn rseq(self) -> io::Result<RseqArea> {
        const PTRACE_GET_RSEQ_CONFIGURATION: libc::c_uint = 0x420f;
        self.exchange(PTRACE_GET_RSEQ_CONFIGURATION, size_of::<RseqArea>(), RseqArea::zeroed())
    }

    /// Reads the registers that an ELF note's type names. Returns how many bytes the kernel used.
    pub fn register_set(self, set: u32, bytes: &mut [u8]) -> io::Result<usize> {
        let mut buffer = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
        // SAFETY: the kernel stays within `iov_len` bytes of a buffer that outlives the call.
        checked(unsafe { libc::ptrace(libc::PTRACE_GETREGSET, self.0, set as usize, &raw mut buffer) })?;
        Ok(buffer.iov_len)
    }

    pub fn set_register_set(self, set: u32, bytes: &[u8]) -> io::Result<()> {
        let mut buffer = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
        // SAFETY: the kernel only reads the buffer, and stays within `iov_len` bytes.
        checked(unsafe { libc::ptrace(libc::PTRACE_SETREGSET, self.0, set as usize, &raw mut buffer) }).map(drop)
    }

    /// The queued signals of the thread or, with `shared`, of its whole process.
    pub fn queued_signals(self, shared: bool) -> io::Result<Vec<Siginfo>> {
        let mut queued = Vec::new();
        loop {
            let mut batch = [Siginfo::default(); 16];
            let request = libc::ptrace_peeksiginfo_args { off: queued.len() as u64, flags: shared.into(), nr: 16 };
            // SAFETY: `batch` has room for the `nr` entries asked for.
            let count = checked(unsafe { libc::ptrace(libc::PTRACE_PEEKSIGINFO, self.0, &request, &raw mut batch) })?;
            if count == 0 {
                return Ok(queued);
            }
            queued.extend(&batch[..count as usize]);
        }
    }

    pub fn read_bytes(self, address: u64, bytes: &mut [u8]) -> io::Result<()> {
        let remote = RemoteIoVec { base: address as usize, len: bytes.len() };
        whole(process_vm_readv(Pid::from_raw(self.0), &mut [IoSliceMut::new(bytes)], &[remote])?, remote.len)
    }

    pub fn read<T: Pod>(self, address: u64) -> io::Result<T> {
        let mut value = T::zeroed();
        self.read_bytes(address, bytemuck::bytes_of_mut(&mut value)).map(|()| value)
    }

    pub fn write_bytes(self, address: u64, bytes: &[u8]) -> io::Result<()> {
        self.write_parts(&[(address, bytes)])
    }

    /// Writes each part's bytes to its address.
    pub fn write_parts(self, parts: &[(u64, &[u8])]) -> io::Result<()> {
        parts.chunks(libc::UIO_MAXIOV as usize).try_for_each(|parts| {
            let sides = |&(base, bytes)| (IoSlice::new(bytes), RemoteIoVec { base: base as usize, len: bytes.len() });
            let (local, remote): (Vec<_>, Vec<_>) = parts.iter().map(sides).unzip();
            whole(process_vm_writev(Pid::from_raw(self.0), &local, &remote)?, remote.iter().map(|part| part.len).sum())
        })
    }
}

/// Interrupts this thread's waits at intervals, since `waitpid` has no timeout.
pub struct Ticker {
    _timer: Timer,
}

impl Ticker {
    pub fn start(interval: Duration) -> io::Result<Self> {
        extern "C" fn do_nothing(_: libc::c_int) {}
        let action = SigAction::new(SigHandler::Handler(do_nothing), SaFlags::empty(), SigSet::empty());
        // SAFETY: the handler does nothing, and nothing else in this program uses the signal.
        unsafe { sigaction(Signal::SIGURG, &action) }?;
        let notify = SigevNotify::SigevThreadId { signal: Signal::SIGURG, thread_id: gettid().as_raw(), si_value: 0 };
        let mut timer = Timer::new(ClockId::CLOCK_MONOTONIC, SigEvent::new(notify))?;
        timer.set(Expiration::Interval(interval.into()), TimerSetTimeFlags::empty())?;
        Ok(Self { _timer: timer })
    }
}

fn whole(moved: usize, wanted: usize) -> io::Result<()> {
    if moved == wanted { Ok(()) } else { Err(io::Error::from_raw_os_error(libc::EFAULT)) }
}
