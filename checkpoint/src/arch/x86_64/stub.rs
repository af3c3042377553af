//! The code of a signal stub on x86-64. [`crate::stubs`] says what it is for.

use super::RED_ZONE;
use super::registers::SYSCALL_BYTES;
use crate::STUB_PASS;
use crate::memory::Maps;
use crate::signals::Action;
use crate::stubs::Header;

pub const BYTES: usize = 432;
const TRAMPOLINE: u64 = size_of::<Header>() as u64;
/// Where a patched call site jumps to.
const FROM_PATCH: u64 = 160;
/// Where a thread enters that has its return address in rcx.
pub(super) const FROM_DIVERSION: u64 = FROM_PATCH + 7;
/// The top byte of an `sa_restorer` that holds a wrapped handler.
const WRAPPED: u8 = 0xc0;

/// `mov eax, SYS_rt_sigaction` and `syscall`, as glibc, musl and Go have them.
const PATCHABLE: [u8; 7] = [0xb8, libc::SYS_rt_sigaction as u8, 0, 0, 0, 0x0f, 0x05];

// A wrapped action has the trampoline as its handler, `SA_RESTART` set, and the program's handler in `sa_restorer`.
// So the kernel keeps all of the state, through `fork`, `vfork` and `exec`, and the stub writes only to the stack.
std::arch::global_asm!(
    ".pushsection .rodata",
    ".globl coppice_signal_stub",
    ".hidden coppice_signal_stub",
    "coppice_signal_stub:",
    ".Lheader: .quad 0, 0, 0",
    // The kernel enters here with the `ucontext` in rdx, and `sa_restorer` as the return address.
    ".Ltrampoline:",
    "    mov byte ptr [rsp + 7], 0",
    "    pop r11",
    "    push qword ptr [rip + .Lheader + 16]",
    // A call that is to be made again has rip at its instruction, and the address after that in rcx.
    "    mov rax, [rdx + {saved_rip}]",
    "    lea rcx, [rax + 2]",
    "    cmp rcx, [rdx + {saved_rcx}]",
    "    jne 2f",
    "    cmp word ptr [rax], 0x050f",
    "    jne 2f",
    "    push r11",
    "    push rdi",
    "    push rsi",
    "    push rdx",
    "    mov rdi, [rdx + {saved_rdi}]",
    "    mov rsi, [rdx + {saved_rsi}]",
    "    mov r10, [rdx + {saved_r10}]",
    "    mov r9, [rdx + {saved_rax}]",
    "    mov rdx, [rdx + {saved_rdx}]",
    "    movabs r8, {pass}",
    "    mov eax, {question}",
    "    syscall",
    "    xor r8d, r8d",
    "    pop rdx",
    "    pop rsi",
    "    pop rdi",
    "    pop r11",
    "    cmp rax, 1",
    "    jne 2f",
    "    mov qword ptr [rdx + {saved_rax}], -{eintr}",
    "    add qword ptr [rdx + {saved_rip}], 2",
    "2:  xor eax, eax",
    "    jmp r11",
    // Stands in for `rt_sigaction`. Like `syscall`, it changes only rax, rcx and r11.
    ".org coppice_signal_stub + {from_patch}",
    "    mov rcx, [rip + .Lheader + 8]",
    "    lea rsp, [rsp - {red_zone}]",
    "    push rcx",
    "    push rsi",
    "    push r8",
    "    pushfq",
    "    sub rsp, 32",
    "    test rsi, rsi",
    "    jz 3f",
    "    mov rax, [rsi]",
    "    cmp rax, {sig_ign}",
    "    jbe 3f",
    "    cmp byte ptr [rsi + 7], 0",
    "    jne 3f",
    "    mov rcx, [rsi + 8]",
    "    bts rcx, {restart_bit}",
    "    jc 3f",
    "    mov r11, [rsi + 16]",
    "    cmp r11, [rip + .Lheader + 16]",
    "    je 2f",
    // Another restorer needs another stub, so the call goes back to its own instruction.
    "    sub qword ptr [rsp + 56], 2",
    "    mov eax, {rt_sigaction}",
    "    jmp 5f",
    "2:  lea r11, [rip + .Ltrampoline]",
    "    mov [rsp], r11",
    "    mov [rsp + 8], rcx",
    "    mov [rsp + 16], rax",
    "    mov byte ptr [rsp + 23], {wrapped}",
    "    mov rax, [rsi + 24]",
    "    mov [rsp + 24], rax",
    "    mov rsi, rsp",
    "3:  movabs r8, {pass}",
    "    mov eax, {rt_sigaction}",
    "    syscall",
    "    test rax, rax",
    "    jnz 5f",
    "    test rdx, rdx",
    "    jz 5f",
    "    cmp byte ptr [rdx + 23], {wrapped}",
    "    jne 5f",
    "    btr qword ptr [rdx + 8], {restart_bit}",
    "    mov byte ptr [rdx + 23], 0",
    "    mov rcx, [rdx + 16]",
    "    mov r11, [rdx]",
    "    cmp r11, {sig_ign}",
    "    ja 4f",
    // `SA_RESETHAND` has taken the trampoline away.
    "    mov rcx, r11",
    "    lea r11, [rip + .Ltrampoline]",
    "4:  mov [rdx], rcx",
    "    mov r11, [r11 - 8]",
    "    mov [rdx + 16], r11",
    "5:  add rsp, 32",
    "    popfq",
    "    pop r8",
    "    pop rsi",
    "    pop rcx",
    "    lea rsp, [rsp + {red_zone}]",
    "    jmp rcx",
    ".org coppice_signal_stub + {bytes}",
    ".popsection",
    saved_r10 = const saved(libc::REG_R10),
    saved_rdi = const saved(libc::REG_RDI),
    saved_rsi = const saved(libc::REG_RSI),
    saved_rdx = const saved(libc::REG_RDX),
    saved_rax = const saved(libc::REG_RAX),
    saved_rcx = const saved(libc::REG_RCX),
    saved_rip = const saved(libc::REG_RIP),
    pass = const STUB_PASS,
    question = const libc::SYS_restart_syscall,
    rt_sigaction = const libc::SYS_rt_sigaction,
    eintr = const libc::EINTR,
    sig_ign = const libc::SIG_IGN,
    restart_bit = const libc::SA_RESTART.trailing_zeros(),
    wrapped = const WRAPPED,
    red_zone = const RED_ZONE,
    from_patch = const FROM_PATCH,
    bytes = const BYTES,
);

/// Where a `ucontext` has a register.
const fn saved(register: i32) -> usize {
    std::mem::offset_of!(libc::ucontext_t, uc_mcontext.gregs) + 8 * register as usize
}

// SAFETY: the assembly above defines this symbol as exactly that many read-only bytes.
unsafe extern "C" {
    safe static coppice_signal_stub: [u8; BYTES];
}

/// The bytes of a stub for this address.
pub fn code(header: Header, _: u64) -> Option<[u8; BYTES]> {
    let mut code = coppice_signal_stub;
    code[..TRAMPOLINE as usize].copy_from_slice(bytemuck::bytes_of(&header));
    Some(code)
}

/// Whether a call can be diverted to a stub that was made for another call site.
pub const SERVES_ANY_SITE: bool = true;

/// The hint with which to map a stub for a call site.
pub fn place_near(_: &Maps, site: u64) -> u64 {
    // Left to itself, the kernel puts it among the libraries. A program's own code lies far below those.
    const LIBRARIES: u64 = 0x7000_0000_0000;
    const LOWEST: u64 = 1 << 20;
    if site >= LIBRARIES { 0 } else { site.saturating_sub(1 << 30).max(LOWEST) & !0xfff }
}

/// What the header of an action's stub must name.
pub fn restorer([_, _, restorer, _]: Action) -> u64 {
    restorer
}

/// The action that the stub at this address would give the kernel for the program's.
pub fn wrapped(action: Action, stub: u64) -> Action {
    let ([handler, flags, _, mask], restart) = (action, libc::SA_RESTART as u64);
    if handler <= libc::SIG_IGN as u64 || handler >> 56 != 0 || flags & restart != 0 {
        return action;
    }
    [stub + TRAMPOLINE, flags | restart, u64::from(WRAPPED) << 56 | handler, mask]
}

/// Whether these bytes, which end at a call site, can be made to jump to a stub.
pub fn is_patchable(bytes: [u8; 8]) -> bool {
    bytes.ends_with(&PATCHABLE)
}

/// The same bytes with that jump, unless the stub is out of reach. It replaces the `mov` alone, so a thread that is in
/// the system call, or is to make it again, finds that where it was.
pub fn patched(mut bytes: [u8; 8], site: u64, stub: u64) -> Option<[u8; 8]> {
    const JUMP: u8 = 0xe9;
    let distance = i32::try_from((stub + FROM_PATCH).wrapping_sub(site - SYSCALL_BYTES) as i64).ok()?;
    bytes[1] = JUMP;
    bytes[2..6].copy_from_slice(&distance.to_le_bytes());
    Some(bytes)
}
