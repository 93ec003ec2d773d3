//! Finds the system calls that the agent must know of. They are looked for in the code, since a symbol may be missing.

use std::ops::Range;

use iced_x86::{Code, FlowControl, Instruction};
use object::{Object, ObjectSection, SectionKind};
use pltrace_agent::hooks::family::{CLONE, CLONE3, EXECVE, EXECVEAT, EXIT, FORK, PRCTL, SECCOMP, VFORK};
use pltrace_agent::hooks::layout::Duty;
use pltrace_common::x86_64::RAX;

use super::graph::falls_through;
use super::instructions::{self, written_registers};
use crate::native::elf::Image;

/// How far ahead of its `syscall` the number is looked for.
const SEARCHED_BYTES: u64 = 96;
/// Such functions are given the number. musl's `prctl` is among those that load it early.
const GENERAL: [&str; 2] = ["syscall", "prctl"];

/// Each with the piece of code that it is in.
pub fn watches(image: &Image) -> Vec<(Duty, u64, Range<u64>)> {
    let mut watches = Vec::new();
    for section in image.elf.sections().filter(|section| section.kind() == SectionKind::Text) {
        let (start, bytes) = (section.address(), section.data().unwrap_or_default());
        for call in memchr::memmem::find_iter(bytes, &[0x0F, 0x05]).map(|position| start + position as u64) {
            let general = image.function_around(call).filter(|symbol| GENERAL.contains(&symbol.name));
            let mut earlier = (call.saturating_sub(SEARCHED_BYTES).max(start)..call).rev();
            let found = earlier.find_map(|address| {
                Some((address, number(image, &bytes[(address - start) as usize..], address, call)?))
            });
            let (first, after) = match (found, general) {
                (Some((first, CLONE | CLONE3 | FORK | VFORK)), _) => (first, Some(Duty::AfterClone)),
                (Some((first, EXECVE | EXECVEAT)), _) => (first, Some(Duty::AfterCall)),
                (Some((first, _)), _) => (first, None),
                (None, Some(symbol)) => (symbol.address.0, Some(Duty::AfterCall)),
                (None, None) => continue,
            };
            let piece = image.extent(call).or_else(|| Some(first..end_of_block(image, call)?));
            let is_real = |piece: &Range<u64>| {
                instructions::decode(image, piece)
                    .is_some_and(|code| code.iter().any(|instruction| instruction.ip() == call))
            };
            if let Some(piece) = piece.filter(is_real) {
                watches.push((Duty::BeforeCall, call, piece.clone()));
                watches.extend(after.map(|duty| (duty, call + 2, image.extent(call + 2).unwrap_or(piece))));
            }
        }
    }
    watches
}

/// If a call of interest is loaded into `eax` or `al` at `address`, and is still there at `call`, its number.
fn number(image: &Image, bytes: &[u8], address: u64, call: u64) -> Option<u64> {
    let number = match *bytes {
        [0xB8, low, high, 0, 0, ..] => u16::from_le_bytes([low, high]).into(),
        [0xB0, low, ..] => low.into(),
        _ => return None,
    };
    [CLONE, CLONE3, FORK, VFORK, EXECVE, EXECVEAT, EXIT, PRCTL, SECCOMP].contains(&number).then_some(())?;
    let code = instructions::decode(image, &(address..call + 2))?;
    let [_, between @ .., last] = &code[..] else { return None };
    let keeps = |instruction: &Instruction| {
        matches!(instruction.flow_control(), FlowControl::Next | FlowControl::ConditionalBranch)
            && written_registers(instruction) >> RAX & 1 == 0
    };
    (last.code() == Code::Syscall && between.iter().all(keeps)).then_some(number)
}

/// For hand-written code that has neither a size nor unwind tables.
fn end_of_block(image: &Image, start: u64) -> Option<u64> {
    let code =
        std::iter::successors(instructions::at(image, start), |last| instructions::at(image, last.next_ip()));
    code.take(64).find(|instruction| !falls_through(instruction)).map(|last| last.next_ip())
}
