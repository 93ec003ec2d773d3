//! The agent's USDT probes, at which the kernel takes a message.

use crate::message::Message;

macro_rules! probe {
    ($name:literal, $operands:literal, $($register:tt = $value:expr),*) => {
        // SAFETY: the instruction does nothing, and the rest is a note in the format of `sys/sdt.h`.
        unsafe {
            core::arch::asm!(
                "2: nop",
                ".pushsection .note.stapsdt, \"\", @note",
                ".balign 4",
                ".4byte 8, 4f - 3f, 3",
                ".asciz \"stapsdt\"",
                "3: .8byte 2b, 0, 0",
                concat!(".asciz \"pltrace\", \"", $name, "\", \"", $operands, "\""),
                "4: .balign 4",
                ".popsection",
                $(in($register) $value,)*
                options(att_syntax, readonly, nostack, preserves_flags)
            )
        }
    };
}

#[inline(never)]
pub fn fire(Message { words, bytes, .. }: &Message) {
    let [first, second, third, fourth] = *words;
    if bytes.is_empty() {
        probe!(
            "event",
            "8@%rdi 8@%rsi 8@%rdx 8@%rcx",
            "rdi" = first,
            "rsi" = second,
            "rdx" = third,
            "rcx" = fourth
        );
    } else {
        probe!(
            "long_event",
            "8@%rdi 8@%rsi 8@%rdx 8@%rcx 8@%r8 8@%r9",
            "rdi" = first,
            "rsi" = second,
            "rdx" = third,
            "rcx" = fourth,
            "r8" = bytes.as_ptr(),
            "r9" = bytes.len()
        );
    }
}
