//! The runner of calls, which is copied into other processes.

use super::Registers;

pub const CODE_BYTES: usize = 192;

// Position-independent. It makes the calls of a `script::Call` array at x19 without touching the stack. x20 is where a
// failure goes.
std::arch::global_asm!(
    ".pushsection .rodata",
    ".balign 4",
    ".globl coppice_foreign_code",
    ".hidden coppice_foreign_code",
    "coppice_foreign_code:",
    "2:  ldrsw x8, [x19]",
    "    ldp x0, x1, [x19, 8]",
    "    ldp x2, x3, [x19, 24]",
    "    ldp x4, x5, [x19, 40]",
    "    cmp x8, {copy}",
    "    b.eq 4f",
    "    cmp x8, {stop}",
    "    b.eq 6f",
    "    svc 0",
    "    cbnz x0, 3f",
    // A new thread finds its own calls at its stack pointer.
    "    cmp x8, {clone3}",
    "    b.ne 3f",
    "    mov x19, sp",
    "    b 2b",
    "3:  str x0, [x19, 56]",
    "    cmn x0, 4095",
    "    b.lo 5f",
    "    ldr w9, [x19, 4]",
    "    cbnz w9, 5f",
    "    str x19, [x20, 16]",
    "    mov x19, x20",
    "    b 2b",
    // It copies whole pages.
    "4:  ldp x9, x10, [x1], 16",
    "    stp x9, x10, [x0], 16",
    "    subs x2, x2, 16",
    "    b.hi 4b",
    "5:  add x19, x19, 64",
    "    b 2b",
    "6:  mov x8, {gettid}",
    "    svc 0",
    "    mov x8, {tkill}",
    "    svc 0",
    "    udf 0",
    ".org coppice_foreign_code + {code_bytes}",
    ".popsection",
    code_bytes = const CODE_BYTES,
    copy = const crate::script::COPY,
    stop = const crate::script::STOP,
    clone3 = const libc::SYS_clone3,
    gettid = const libc::SYS_gettid,
    tkill = const libc::SYS_tkill,
);

/// Whether a thread has just sent itself the signal that ends a batch.
pub fn has_finished(registers: &Registers, code: u64) -> bool {
    const END: u64 = 32 * super::INSTRUCTION_BYTES;
    registers.ip() == code + END
}

/// Leaves this program for good, to run the calls at `calls`.
///
/// # Safety
/// `code` must be an executable copy of [`crate::arch::code`], and the other two must be arrays of calls.
pub unsafe fn enter(code: u64, calls: u64, on_failure: u64) -> ! {
    // SAFETY: the caller vouches for the addresses. x19 can be overwritten because nothing returns.
    unsafe {
        std::arch::asm!("mov x19, x1", "br x0", in("x0") code, in("x1") calls, in("x20") on_failure, options(noreturn))
    }
}
