//! The way into the agent and out again, which leaves every register as it was.

use core::mem::offset_of;

use super::layout::{RED_ZONE, Registers, STOP_CALL, STOP_MARK, Site};

/// The upper halves of the vector registers are not saved, since nothing here is compiled to use them.
#[unsafe(naked)]
#[cfg_attr(feature = "hooks", unsafe(no_mangle))]
#[cfg_attr(not(feature = "hooks"), allow(dead_code))]
unsafe extern "C" fn pltrace_enter() {
    core::arch::naked_asm!(
            "pushfq",
            "test byte ptr [rsp + 1], 4",
    "jz 6f",
    "cld",
    "6:",
    "sub rsp, {flags}",
            ".set place, 0",
            ".irp name, rax, rdx, rcx, rbx, rsi, rdi, rbp, rsp, r8, r9, r10, r11, r12, r13, r14, r15",
            "mov [rsp + place], \\name",
            ".set place, place + 8",
            ".endr",
            ".irp number, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
            "movups [rsp + {vectors} + 16 * \\number], xmm\\number",
            ".endr",
            "mov rdi, rsp",
            "mov rbx, rsp",
            "and rsp, -16",
            "call {enter}",
            "mov rsp, rbx",
            ".irp number, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
            "movups xmm\\number, [rsp + {vectors} + 16 * \\number]",
            ".endr",
            "test al, al",
            "jnz 3f",
            "2:",
            // `popfq` is slow, and needed only for the direction flag. The addition restores the overflow flag.
    "test byte ptr [rsp + {flags} + 1], 4",
    "jnz 4f",
    "movzx eax, byte ptr [rsp + {flags} + 1]",
    "and al, 8",
    "add al, 127",
    "mov ah, [rsp + {flags}]",
    "sahf",
    "5:",
    ".set place, 0",
    ".irp name, rax, rdx, rcx, rbx, rsi, rdi, none, none, r8, r9, r10, r11",
    ".ifnc \\name, none",
    "mov \\name, [rsp + place]",
    ".endif",
    ".set place, place + 8",
    ".endr",
    "lea rsp, [rsp + {flags} + 8]",
    "ret {red_zone}",
    "4:",
    "push qword ptr [rsp + {flags}]",
    "popfq",
    "jmp 5b",
    // At the end of this call, pltrace puts the thread back on its site. Only if pltrace has gone does it return.
            "3:",
            "mov eax, {stop_call}",
            "mov edi, {stop_mark}",
            "mov rsi, rsp",
            "syscall",
            "jmp 2b",
            flags = const offset_of!(Registers, flags),
            vectors = const offset_of!(Registers, vectors),
            red_zone = const RED_ZONE,
            stop_call = const STOP_CALL,
            stop_mark = const STOP_MARK,
            enter = sym enter,
        )
}

/// Where a thread goes on if its call is denied.
#[unsafe(naked)]
pub(super) unsafe extern "C" fn leave_function() {
    core::arch::naked_asm!("ret")
}

extern "C" fn enter(registers: &mut Registers) -> bool {
    const DISPLACEMENT: u64 = 3;
    // SAFETY: every hook has this form.
    let site = unsafe {
        let distance = ((registers.next + DISPLACEMENT) as *const i32).read_unaligned();
        &*(registers.next.wrapping_add_signed(distance.into()) as *const Site)
    };
    registers.general[usize::from(pltrace_common::x86_64::RSP)] += size_of::<Registers>() as u64 + RED_ZONE;
    super::pass_plainly(site, registers).is_none() && super::pass(site, registers)
}

// The compiler calls these, and no C library is linked.
#[cfg(all(feature = "hooks", panic = "abort"))]
core::arch::global_asm!(
    ".globl memcpy, memset",
    ".hidden memcpy, memset",
    "memcpy: mov rax, rdi; mov rcx, rdx; rep movsb; ret",
    "memset: mov r8, rdi; mov eax, esi; mov rcx, rdx; rep stosb; mov rax, r8; ret",
);
