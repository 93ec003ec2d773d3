//! The JVM's instructions, as far as pltrace must tell them apart.

use alloc::vec::Vec;

use super::descriptor::BOXES;
use super::{Constants, MethodName, Reader};
use crate::protocol::CONSTRUCTOR;

pub(super) const TABLE_SWITCH: u8 = 170;
pub(super) const LOOKUP_SWITCH: u8 = 171;
pub const INVOKE_VIRTUAL: u8 = 182;
pub const INVOKE_SPECIAL: u8 = 183;
pub const INVOKE_STATIC: u8 = 184;
pub const INVOKE_INTERFACE: u8 = 185;
const NEW: u8 = 187;
pub(super) const WIDE: u8 = 196;

/// Each instruction with its offset, unless the code is malformed.
pub fn decode(code: &[u8]) -> Option<Vec<(usize, &[u8])>> {
    let (mut instructions, mut at) = (Vec::new(), 0);
    while let Some(&opcode) = code.get(at) {
        let length = match opcode {
            16 | 18 | 21..=25 | 54..=58 | 169 | 188 => 2,
            17 | 19 | 20 | 132 | 153..=168 | 178..=INVOKE_STATIC | NEW | 189 | 192 | 193 | 198 | 199 => 3,
            197 => 4,
            INVOKE_INTERFACE | 186 | 200 | 201 => 5,
            WIDE if *code.get(at + 1)? == 132 => 6,
            WIDE => 4,
            TABLE_SWITCH | LOOKUP_SWITCH => {
                let start = (at + 1).next_multiple_of(4);
                let mut table = Reader(code.get(start + 4..)?);
                let words = match (opcode, table.u32()?) {
                    (LOOKUP_SWITCH, pairs) => 2 + 2 * pairs as usize,
                    (_, low) => 4 + table.u32()?.wrapping_sub(low) as usize,
                };
                start - at + 4 * words
            }
            202.. => return None,
            _ => 1,
        };
        instructions.push((at, code.get(at..at + length)?));
        at += length;
    }
    Some(instructions)
}

pub(super) fn is_return(instruction: &[u8]) -> bool {
    matches!(instruction, [172..=177])
}

/// The calls that name a method, each with its opcode.
pub fn calls<'a>(code: &[u8], constants: &Constants<'a>) -> Vec<(u8, MethodName<'a>)> {
    let call = |(_, instruction): (usize, &[u8])| match *instruction {
        [opcode @ INVOKE_VIRTUAL..=INVOKE_INTERFACE, high, low, ..] => {
            Some((opcode, constants.method(u16::from_be_bytes([high, low]))?))
        }
        _ => None,
    };
    decode(code).into_iter().flatten().filter_map(call).collect()
}

/// The call that a bridge, or the method of a lambda's class, exists to make. Any others box or unbox.
pub fn forwarded_call<'a>(code: &[u8], constants: &Constants<'a>) -> Option<(u8, MethodName<'a>)> {
    let calls = calls(code, constants);
    let converts = |method: &MethodName| {
        (method.name == "valueOf" || method.name.ends_with("Value"))
            && (method.class == "java/lang/Number" || BOXES.iter().any(|(class, _)| method.class == *class))
    };
    calls.iter().find(|(_, method)| !converts(method)).or(calls.first()).copied()
}

/// Whether the method called `name` passes its own call on at this offset: by `super.name()`, or `this()`.
pub fn passes_on(code: &[u8], name: &str, offset: usize) -> bool {
    if name != CONSTRUCTOR {
        return code.get(offset) == Some(&INVOKE_SPECIAL);
    }
    // Until then, each constructor that is called belongs to a `new`.
    let mut unfinished = 0;
    let first = decode(code).into_iter().flatten().find(|(_, instruction)| {
        unfinished += i32::from(instruction[0] == NEW) - i32::from(instruction[0] == INVOKE_SPECIAL);
        unfinished < 0
    });
    first.is_some_and(|(at, _)| at == offset)
}
