//! The code and the frames of a detour.
//!
//! A jump to a computed address spoils a register, and a system call must spoil none. So each call site has a detour of
//! its own, near enough to go back with a plain branch. That also keeps it out of the vDSO, where Go can take no signal.

use std::mem::offset_of;

use anyhow::{Context, Result};
use bytemuck::{Pod, Zeroable};

use super::{INSTRUCTION_BYTES, RED_ZONE, Registers, link, stub};
use crate::arch::FollowUp;
use crate::freeze::Task;
use crate::inject::Site;
use crate::memory::Maps;
use crate::stubs::pages;

const BYTES: usize = 128;
const DETOURS_IN_A_PAGE: usize = 32;
/// Where the branch to the call site is.
const WAY_BACK: u64 = 12 * INSTRUCTION_BYTES;
/// The stack that a frame takes. Nothing below the stack pointer is safe from signals, so above each frame is room for the
/// headers of a prelude to its call.
const STRIDE: u64 = (size_of::<DetourFrame>() + size_of::<Headers>()) as u64 + RED_ZONE;

const AFTER_TRANSFER: u64 = 1;
const AFTER_POLL: u64 = 2;

type Headers = [[u64; 7]; 2];

/// Lets a system call be made again with other arguments, and then puts the original ones back.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct DetourFrame {
    /// Room for a `timespec`, `iovec` or `pollfd` that an argument can point to.
    pub operand: [u64; 2],
    /// Bytes already transferred, which are added to the result.
    pub done: u64,
    pub arguments: [u64; 4],
    number: u64,
    /// In a prelude: when its sequel is made, and after how many bytes.
    sequel: u64,
    expected: u64,
}

/// A second frame below a detour's, for a call that is made first, with all that follows up to the headers.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Prelude {
    pub frame: DetourFrame,
    timeout: [u64; 2],
    unused: [u64; 14],
    sequel_frame: DetourFrame,
    /// Room for a `msghdr` for each call.
    pub headers: Headers,
}

impl Prelude {
    /// How far below the frame of its sequel it starts.
    pub const DEPTH: u64 = STRIDE;
}

const _: () = assert!(offset_of!(Prelude, sequel_frame) as u64 == STRIDE && STRIDE.is_multiple_of(16));

// Stored threads are in this code, so it can't change. It leaves the flags alone, and works with x8.
std::arch::global_asm!(
    ".pushsection .rodata",
    ".balign 4",
    ".globl coppice_detour",
    ".hidden coppice_detour",
    "coppice_detour:",
    "2:  svc 0",
    "3:  ldr x8, [sp, {done}]",
    "    cbz x8, 5f",
    "    tbz x0, 63, 4f",
    "    mov x0, xzr",
    "4:  add x0, x0, x8",
    "5:  ldp x1, x2, [sp, {arguments} + 8]",
    "    ldr x3, [sp, {arguments} + 24]",
    "    ldr x8, [sp, {sequel}]",
    "    cbnz x8, 6f",
    "    ldr x8, [sp, {number}]",
    "    add sp, sp, {stride}",
    ".org coppice_detour + {way_back}",
    "    udf 0",
    "6:  tbnz x8, {poll_bit}, 8f",
    "    ldr x8, [sp, {expected}]",
    "    eor x8, x8, x0",
    "    cbnz x8, 9f",
    "    ldr x8, [sp, {stride} + {done}]",
    "    add x8, x8, x0",
    "    str x8, [sp, {stride} + {done}]",
    "7:  ldr x0, [sp, {arguments}]",
    "    ldr x8, [sp, {number}]",
    "    add sp, sp, {stride}",
    "    b 2b",
    "8:  tbnz x0, 63, 9f",
    "    cbnz x0, 7b",
    "    mov x0, -{again}",
    "9:  add sp, sp, {stride}",
    "    b 3b",
    ".org coppice_detour + {bytes}",
    ".popsection",
    done = const offset_of!(DetourFrame, done),
    arguments = const offset_of!(DetourFrame, arguments),
    number = const offset_of!(DetourFrame, number),
    sequel = const offset_of!(DetourFrame, sequel),
    expected = const offset_of!(DetourFrame, expected),
    stride = const STRIDE,
    way_back = const WAY_BACK,
    poll_bit = const AFTER_POLL.trailing_zeros(),
    again = const libc::EAGAIN,
    bytes = const BYTES,
);

// SAFETY: the assembly above defines this symbol as exactly that many read-only bytes.
unsafe extern "C" {
    safe static coppice_detour: [u8; BYTES];
}

fn is_detour(code: &[u8; BYTES]) -> bool {
    code.starts_with(&coppice_detour[..WAY_BACK as usize])
}

/// The address of a detour for the thread's call. The process is given one if it has none.
pub fn detour_for(task: &mut Task, site: &Site) -> Result<u64> {
    let (tracee, call_site) = (task.tracee, task.registers.ip());
    if tracee.read(call_site - INSTRUCTION_BYTES).is_ok_and(|code| is_detour(&code)) {
        return Ok(call_site - INSTRUCTION_BYTES);
    }
    let code_for = |address| {
        let mut code = coppice_detour;
        link(&mut code, address, WAY_BACK, call_site).map(|()| code)
    };
    let (maps, mut free) = (Maps::read(tracee.0)?, None);
    for page in pages::candidates(&maps) {
        let slots: [[u8; BYTES]; DETOURS_IN_A_PAGE] = tracee.read(page)?;
        for (address, slot) in (page..).step_by(BYTES).zip(slots).filter(|_| is_detour(&slots[0])) {
            match code_for(address) {
                Some(code) if code == slot => return Ok(address),
                Some(_) if slot == [0; BYTES] => free = free.or(Some(address)),
                _ => {}
            }
        }
    }
    let address = free.map_or_else(|| pages::map(task, stub::place_near(&maps, call_site), site.pass), Ok)?;
    pages::write(tracee, address, &code_for(address).context("it has no room near its code")?)?;
    Ok(address)
}

impl Registers {
    /// Whether the thread is in a system call that it made from the detour in `code`.
    pub fn is_on_detour(&self, code: u64) -> bool {
        self.ip() == code + INSTRUCTION_BYTES
    }

    /// Moves an interrupted system call to the detour. The returned frame belongs at the new stack pointer.
    pub fn take_detour(&mut self, code: u64) -> DetourFrame {
        let [a, b, c, d, ..] = self.arguments();
        self.push(STRIDE);
        self.set_ip(code + INSTRUCTION_BYTES);
        DetourFrame { arguments: [a, b, c, d], number: self.number() as u64, ..DetourFrame::zeroed() }
    }

    /// Of a thread on the detour: makes its call the sequel of another. The prelude belongs at the new stack pointer.
    pub fn take_prelude(&mut self, code: u64, sequel: FollowUp, prelude: &mut Prelude) {
        let (sequel, expected) = match sequel {
            FollowUp::AfterAllOf(bytes) => (AFTER_TRANSFER, bytes),
            // No call transfers that many.
            FollowUp::Never => (AFTER_TRANSFER, i64::MAX as u64),
            FollowUp::WhenReady => (AFTER_POLL, 0),
        };
        prelude.frame = DetourFrame { sequel, expected, ..self.take_detour(code) };
    }

    /// Makes the prelude that was just taken wait for one `pollfd`.
    pub fn poll(&mut self, prelude: &mut Prelude, pollfd: u64, milliseconds: u64) {
        prelude.frame.operand[0] = pollfd;
        prelude.timeout = [milliseconds / 1000, milliseconds % 1000 * 1_000_000];
        self.set_syscall(libc::SYS_ppoll);
        let timeout = self.sp() + offset_of!(Prelude, timeout) as u64;
        [self.sp(), 1, timeout, 0].into_iter().enumerate().for_each(|(index, it)| self.set_argument(index, it));
    }

    /// The address of one of the headers of the prelude that was just taken.
    pub fn prelude_header(&self, index: usize) -> u64 {
        self.sp() + (offset_of!(Prelude, headers) + index * size_of::<[u64; 7]>()) as u64
    }
}
