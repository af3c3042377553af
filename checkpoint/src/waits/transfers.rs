//! Blocking transfers that a stop cut short, and that go on with the bytes that remain.

use anyhow::Result;
use rustix::fs::OFlags;
use rustix::net::{SocketType, sockopt};

use super::{RESTART_UNLESS_HANDLED, on_detour, with_prelude};
use crate::arch::{self, DetourFrame, FollowUp};
use crate::files;
use crate::freeze::Task;
use crate::inject::Site;

/// An `iovec`: an address and a length.
type Part = [u64; 2];
/// A `msghdr`. Its parts are at index 2, their number at 3, and its control data at 4.
type Header = [u64; 7];

/// If the call that has transferred `done` bytes would have gone on to its end but for the stop, has it do so.
pub fn resume(task: &mut Task, pid: i32, site: &Site, number: i64, done: u64) -> Result<()> {
    let [fd, address, count, ..] = task.registers.arguments();
    if !runs_to_its_end(number, task.registers.arguments()) {
        return Ok(());
    }
    let (list, count) = match number {
        libc::SYS_writev => (address, count),
        libc::SYS_sendmsg | libc::SYS_recvmsg => match task.tracee.read::<Header>(address)? {
            // It may have ended at descriptors that came with the bytes, and the room for more is no longer known.
            [.., control, _, _] if control != 0 && number == libc::SYS_recvmsg => return Ok(()),
            [_, _, list, count, ..] => (list, count),
        },
        _ if done < count && blocks(pid, fd) => {
            on_detour(task, site, |registers, frame| {
                frame.done += done;
                registers.set_argument(1, address + done);
                registers.set_argument(2, count - done);
            })?;
            task.registers.set_result(RESTART_UNLESS_HANDLED);
            return Ok(());
        }
        _ => return Ok(()),
    };
    let mut parts = vec![Part::default(); count.min(libc::UIO_MAXIOV as u64) as usize];
    task.tracee.read_bytes(list, bytemuck::cast_slice_mut(&mut parts))?;
    let Some((unfinished, index)) = first_unfinished(&parts, done).filter(|_| blocks(pid, fd)) else { return Ok(()) };

    // A prelude's one part is in its frame.
    let code = arch::detour_for(task, site)?;
    let is_in_prelude = task.registers.is_on_detour(code) && list == task.registers.sp();
    on_detour(task, site, |_, frame: &mut DetourFrame| {
        frame.done += done;
        frame.operand = if is_in_prelude { unfinished } else { frame.operand };
    })?;
    task.registers.set_result(RESTART_UNLESS_HANDLED);
    if is_in_prelude {
        return Ok(());
    }
    // The program's list mustn't change, and its stack may have no room for a copy. So the rest of the unfinished part
    // goes first, by itself, and then the later parts from where they are listed.
    let later = (list + (index + 1) * size_of::<Part>() as u64, count - index - 1);
    let sequel = if later.1 == 0 { FollowUp::Never } else { FollowUp::AfterAllOf(unfinished[1]) };
    with_prelude(task, site, sequel, |registers, prelude| {
        let first = (registers.sp(), 1);
        prelude.frame.operand = unfinished;
        let [first, later] = match number {
            libc::SYS_writev => [first, later],
            _ => {
                // The address and the control data went with the first bytes.
                prelude.headers = [first, later].map(|(list, count)| [0, 0, list, count, 0, 0, 0]);
                [0, 1].map(|index| (registers.prelude_header(index), registers.arguments()[2]))
            }
        };
        registers.set_argument(1, first.0);
        registers.set_argument(2, first.1);
        prelude.frame.arguments[1..3].copy_from_slice(&[later.0, later.1]);
    })
}

fn runs_to_its_end(number: i64, arguments: [u64; 6]) -> bool {
    let flags = |index: usize| arguments[index] as i32 & (libc::MSG_DONTWAIT | libc::MSG_WAITALL | libc::MSG_PEEK);
    match number {
        libc::SYS_write | libc::SYS_writev => true,
        libc::SYS_sendto => flags(3) & libc::MSG_DONTWAIT == 0,
        libc::SYS_sendmsg => flags(2) & libc::MSG_DONTWAIT == 0,
        libc::SYS_recvfrom => flags(3) == libc::MSG_WAITALL,
        libc::SYS_recvmsg => flags(2) == libc::MSG_WAITALL,
        _ => false,
    }
}

/// Whether the descriptor is a stream that blocks.
fn blocks(pid: i32, fd: u64) -> bool {
    files::borrow(pid, fd as i32).is_ok_and(|file| {
        rustix::fs::fcntl_getfl(&file).is_ok_and(|flags| !flags.contains(OFlags::NONBLOCK))
            && !matches!(sockopt::socket_type(&file), Ok(kind) if kind != SocketType::STREAM)
    })
}

/// What is left of the first part that `done` bytes don't finish, and its place in the list.
fn first_unfinished(parts: &[Part], mut done: u64) -> Option<(Part, u64)> {
    for (index, &[address, length]) in (0..).zip(parts) {
        if done < length {
            return Some(([address + done, length - done], index));
        }
        done -= length;
    }
    None
}
