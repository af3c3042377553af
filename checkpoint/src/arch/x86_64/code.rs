//! The code that is copied into other processes: the detour, and the runner of calls.

use super::{RED_ZONE, Registers};

// Stored threads are at these offsets, and at that of the detour's `syscall`, so none of them may change.
pub(super) const AFTER_TRANSFER: u64 = 32;
pub(super) const AFTER_POLL: u64 = 50;
pub(super) const DETOUR_BYTES: u64 = 64;
pub const CODE_BYTES: usize = 192;

// Position-independent, and copied into other processes. The detour comes first, with the two ends of a prelude. The runner
// then makes the calls of a `script::Call` array at rbx without touching the stack. r12 is where a failure goes.
std::arch::global_asm!(
    ".pushsection .rodata",
    ".globl coppice_foreign_code",
    ".hidden coppice_foreign_code",
    "coppice_foreign_code:",
    "7:  syscall",
    "8:  mov rcx, [rsp + 16]",
    "    jrcxz 3f",
    "    test rax, rax",
    "    jns 2f",
    "    xor eax, eax",
    "2:  add rax, rcx",
    "3:  lea rsp, [rsp + 24]",
    "    pop rdi",
    "    pop rsi",
    "    pop rdx",
    "    pop r10",
    "    ret {red_zone}",
    ".org coppice_foreign_code + {after_transfer}",
    "    cmp eax, [rsp - 16]",
    "    jne 8b",
    "    add [rsp + 16], rax",
    "9:  mov eax, [rsp - 8]",
    "    jmp 7b",
    ".org coppice_foreign_code + {after_poll}",
    "    test eax, eax",
    "    jg 9b",
    "    js 8b",
    "    sub rax, {again}",
    "    jmp 8b",
    ".org coppice_foreign_code + {detour_bytes}",
    "2:  mov eax, [rbx]",
    "    mov rdi, [rbx + 8]",
    "    mov rsi, [rbx + 16]",
    "    mov rdx, [rbx + 24]",
    "    mov r10, [rbx + 32]",
    "    mov r8, [rbx + 40]",
    "    mov r9, [rbx + 48]",
    "    cmp eax, {copy}",
    "    je 4f",
    "    cmp eax, {stop}",
    "    je 6f",
    "    syscall",
    "    test rax, rax",
    "    jnz 3f",
    // A new thread finds its own calls at its stack pointer.
    "    cmp dword ptr [rbx], {clone3}",
    "    jne 3f",
    "    mov rbx, rsp",
    "    jmp 2b",
    "3:  mov [rbx + 56], rax",
    "    cmp rax, -4095",
    "    jb 5f",
    "    cmp dword ptr [rbx + 4], 0",
    "    jne 5f",
    "    mov [r12 + 16], rbx",
    "    mov rbx, r12",
    "    jmp 2b",
    "4:  mov rcx, rdx",
    "    cld",
    "    rep movsb",
    "5:  add rbx, 64",
    "    jmp 2b",
    "6:  mov eax, {gettid}",
    "    syscall",
    "    mov edi, eax",
    "    mov eax, {tkill}",
    "    syscall",
    "    ud2",
    ".org coppice_foreign_code + {code_bytes}",
    ".popsection",
    red_zone = const RED_ZONE,
    after_transfer = const AFTER_TRANSFER,
    after_poll = const AFTER_POLL,
    again = const libc::EAGAIN,
    detour_bytes = const DETOUR_BYTES,
    code_bytes = const CODE_BYTES,
    copy = const crate::script::COPY,
    stop = const crate::script::STOP,
    clone3 = const libc::SYS_clone3,
    gettid = const libc::SYS_gettid,
    tkill = const libc::SYS_tkill,
);

/// Whether a thread has just sent itself the signal that ends a batch.
pub fn has_finished(registers: &Registers, code: u64) -> bool {
    registers.syscall() == Some(libc::SYS_tkill) && (code..code + CODE_BYTES as u64).contains(&registers.ip())
}

/// Leaves this program for good, to run the calls at `calls`.
///
/// # Safety
/// `code` must be an executable copy of [`crate::arch::code`], and the other two must be arrays of calls.
pub unsafe fn enter(code: u64, calls: u64, on_failure: u64) -> ! {
    // SAFETY: the caller vouches for the addresses. rbx can be overwritten because nothing returns.
    unsafe {
        std::arch::asm!(
            "mov rbx, rsi", "jmp rax",
            in("rax") code + DETOUR_BYTES, in("rsi") calls, in("r12") on_failure, options(noreturn)
        )
    }
}
