//! The code of a signal stub on arm64. [`crate::stubs`] says what it is for.

use std::mem::offset_of;

use super::{INSTRUCTION_BYTES, RED_ZONE, SVC, branch, link};
use crate::memory::{Mapping, Maps};
use crate::signals::Action;
use crate::stubs::Header;
use crate::sys::page_size;

pub const BYTES: usize = 416;
const TRAMPOLINE: u64 = size_of::<Header>() as u64;
/// Where a patched call site jumps to, and a diverted thread enters.
pub(super) const STAND_IN: u64 = 176;
/// The last two instructions, which are branches: to the call's own instruction, and to the one after it.
const WAY_TO_CALL: u64 = BYTES as u64 - 2 * INSTRUCTION_BYTES;
const WAY_BACK: u64 = BYTES as u64 - INSTRUCTION_BYTES;
/// The top byte of an `sa_restorer` that holds a wrapped handler.
const WRAPPED: u64 = 0xc0;
const SA_RESTORER: u64 = 0x0400_0000;

/// `mov x8, SYS_rt_sigaction`, which for `w8` lacks the top bit.
const MOV: u32 = 0xd280_0008 | (libc::SYS_rt_sigaction as u32) << 5;

// A wrapped action has the trampoline as its handler, `SA_RESTART` and `SA_RESTORER` set, and the program's handler in
// `sa_restorer`. So the kernel keeps all of the state, through `fork`, `vfork` and `exec`, and the stub writes only to the stack.
std::arch::global_asm!(
    ".pushsection .rodata",
    ".balign 8",
    ".globl coppice_signal_stub",
    ".hidden coppice_signal_stub",
    "coppice_signal_stub:",
    ".Lpass: .quad 0, 0",
    ".Lrestorer: .quad 0",
    // The kernel enters here with the signal's frame at the stack pointer, and `sa_restorer` in x30. This is `bti c`.
    ".Ltrampoline:",
    "    hint 34",
    "    and x16, x30, 0x00ffffffffffffff",
    "    ldr x30, .Lrestorer",
    "    cbnz x30, 2f",
    "    adr x30, .Lsigreturn",
    // A call that is to be made again has pc at its instruction. After a jump to nowhere, pc can't be read.
    "2:  add x13, sp, {saved}",
    "    ldr x9, [x13, {pc}]",
    "    ldur x10, [x13, -8]",
    "    tst x9, 3",
    "    ccmp x9, x10, 4, eq",
    "    b.eq 4f",
    "    ldr w10, [x9]",
    "    mov w11, {svc} & 0xffff",
    "    movk w11, {svc} >> 16, lsl 16",
    "    cmp w10, w11",
    "    b.ne 4f",
    "    mov x10, x0",
    "    mov x11, x1",
    "    mov x12, x2",
    "    ldp x0, x1, [x13]",
    "    ldp x2, x3, [x13, 16]",
    "    ldr x4, .Lpass",
    "    ldr x5, [x13, 64]",
    "    mov x8, {question}",
    "    svc 0",
    "    mov x4, xzr",
    "    cmp x0, 1",
    "    b.ne 3f",
    "    mov x0, -{eintr}",
    "    str x0, [x13]",
    "    add x9, x9, 4",
    "    str x9, [x13, {pc}]",
    "3:  mov x0, x10",
    "    mov x1, x11",
    "    mov x2, x12",
    "4:  br x16",
    // Unwinders know a signal's frame by these two instructions.
    ".Lsigreturn:",
    "    mov x8, {rt_sigreturn}",
    "    svc 0",
    // Stands in for `rt_sigaction`. Like `svc`, it changes only x0.
    ".org coppice_signal_stub + {stand_in}",
    "    sub sp, sp, {frame}",
    "    stp x1, x4, [sp, 32]",
    "    stp x9, x10, [sp, 48]",
    "    mrs x9, nzcv",
    "    stp x11, x9, [sp, 64]",
    "    cbz x1, 3f",
    "    ldp x9, x10, [x1]",
    "    cmp x9, {sig_ign}",
    "    b.ls 3f",
    "    lsr x11, x9, 56",
    "    cbnz x11, 3f",
    "    tbnz x10, {restart_bit}, 3f",
    "    ldp x11, x1, [x1, 16]",
    "    tst x10, {has_restorer}",
    "    csel x11, x11, xzr, ne",
    "    ldr x4, .Lrestorer",
    // Another restorer needs another stub, so the call goes back to its own instruction. x8 says which way out it takes.
    "    sub x8, x11, x4",
    "    cbnz x8, 6f",
    "    orr x9, x9, {wrapped} << 56",
    "    stp x9, x1, [sp, 16]",
    "    adr x9, .Ltrampoline",
    "    orr x10, x10, {has_restorer}",
    "    orr x10, x10, 1 << {restart_bit}",
    "    stp x9, x10, [sp]",
    "    mov x1, sp",
    "3:  ldr x4, .Lpass",
    "    mov x8, {rt_sigaction}",
    "    svc 0",
    "    mov x8, xzr",
    "    cbnz x0, 6f",
    "    cbz x2, 6f",
    "    ldp x10, x9, [x2, 8]",
    "    tbz x10, {restorer_bit}, 6f",
    "    eor x9, x9, {wrapped} << 56",
    "    lsr x11, x9, 56",
    "    cbnz x11, 6f",
    "    ldr x11, [x2]",
    "    cmp x11, {sig_ign}",
    "    b.hi 4f",
    // `SA_RESETHAND` has taken the trampoline away.
    "    mov x9, x11",
    "    adr x11, .Ltrampoline",
    "4:  ldur x11, [x11, -8]",
    "    eor x10, x10, 1 << {restart_bit}",
    "    cbnz x11, 5f",
    "    eor x10, x10, {has_restorer}",
    "5:  stp x9, x10, [x2]",
    "    str x11, [x2, 16]",
    "6:  ldp x11, x9, [sp, 64]",
    "    msr nzcv, x9",
    "    ldp x9, x10, [sp, 48]",
    "    ldp x1, x4, [sp, 32]",
    "    add sp, sp, {frame}",
    "    cbnz x8, 7f",
    "    mov x8, {rt_sigaction}",
    "    b 9f",
    "7:  mov x8, {rt_sigaction}",
    "    b 8f",
    ".org coppice_signal_stub + {way_to_call}",
    "8:  udf 0",
    "9:  udf 0",
    ".popsection",
    saved = const size_of::<libc::siginfo_t>() + offset_of!(libc::ucontext_t, uc_mcontext.regs),
    pc = const offset_of!(libc::mcontext_t, pc) - offset_of!(libc::mcontext_t, regs),
    svc = const SVC,
    question = const libc::SYS_restart_syscall,
    rt_sigaction = const libc::SYS_rt_sigaction,
    rt_sigreturn = const libc::SYS_rt_sigreturn,
    eintr = const libc::EINTR,
    sig_ign = const libc::SIG_IGN,
    restart_bit = const libc::SA_RESTART.trailing_zeros(),
    has_restorer = const SA_RESTORER,
    restorer_bit = const SA_RESTORER.trailing_zeros(),
    wrapped = const WRAPPED,
    frame = const 80 + RED_ZONE,
    stand_in = const STAND_IN,
    way_to_call = const WAY_TO_CALL,
);

// SAFETY: the assembly above defines this symbol as exactly that many read-only bytes.
unsafe extern "C" {
    safe static coppice_signal_stub: [u8; BYTES];
}

/// The bytes of a stub for this address, unless its call site is out of reach from there.
pub fn code(header: Header, address: u64) -> Option<[u8; BYTES]> {
    let mut code = coppice_signal_stub;
    code[..TRAMPOLINE as usize].copy_from_slice(bytemuck::bytes_of(&header));
    link(&mut code, address, WAY_TO_CALL, header.site - INSTRUCTION_BYTES)?;
    link(&mut code, address, WAY_BACK, header.site).map(|()| code)
}

/// Whether a call can be diverted to a stub that was made for another call site.
pub const SERVES_ANY_SITE: bool = false;

/// The hint with which to map code that branches to a call site: a free page beside some mapping.
pub fn place_near(maps: &Maps, site: u64) -> u64 {
    const LOWEST: u64 = 64 << 10;
    let starts = std::iter::once(LOWEST).chain(maps.0.iter().map(|mapping| mapping.range.end));
    let gaps = starts.zip(&maps.0).filter(|(start, next)| *start < next.range.start);
    // The heap grows upwards and the stack downwards, so the top of a gap is in the way of nothing but the stack.
    let ends =
        |(start, next): (u64, &Mapping)| [(next.is_named("[stack]"), next.range.start - page_size()), (true, start)];
    let near = gaps
        .flat_map(ends)
        .filter(|(_, page)| [*page, page + page_size()].iter().all(|end| branch(*end, site).is_some()));
    near.min_by_key(|(is_in_the_way, page)| (*is_in_the_way, page.abs_diff(site))).map_or(0, |(_, page)| page)
}

/// What the header of an action's stub must name. Without its flag the field is not even set.
pub fn restorer([_, flags, restorer, _]: Action) -> u64 {
    if flags & SA_RESTORER == 0 { 0 } else { restorer }
}

/// The action that the stub at this address would give the kernel for the program's.
pub fn wrapped(action: Action, stub: u64) -> Action {
    let ([handler, flags, _, mask], restart) = (action, libc::SA_RESTART as u64);
    if handler <= libc::SIG_IGN as u64 || handler >> 56 != 0 || flags & restart != 0 {
        return action;
    }
    [stub + TRAMPOLINE, flags | restart | SA_RESTORER, WRAPPED << 56 | handler, mask]
}

/// Whether these bytes, which end at a call site, can be made to jump to a stub.
pub fn is_patchable(bytes: [u8; 8]) -> bool {
    let [first, second]: [u32; 2] = bytemuck::cast(bytes);
    (first | 1 << 31, second) == (MOV, SVC)
}

/// The same bytes with that jump, unless the stub is out of reach. It replaces the `mov` alone, so a thread that is in
/// the system call, or is to make it again, finds that where it was.
pub fn patched(mut bytes: [u8; 8], site: u64, stub: u64) -> Option<[u8; 8]> {
    link(&mut bytes, site - 2 * INSTRUCTION_BYTES, 0, stub + STAND_IN).map(|()| bytes)
}
