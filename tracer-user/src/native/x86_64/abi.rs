//! Where the System V x86-64 ABI puts arguments and results (its section 3.2.3).

use pltrace_common::x86_64::{R8, R9, RAX, RCX, RDI, RDX, RSI, RSP};

use crate::native::ctype::CType;
use crate::native::fetch::Fetch;
use crate::native::location::Location;

pub const ARGUMENT_REGISTERS: [u8; 6] = [RDI, RSI, RDX, RCX, R8, R9];
const VECTOR_REGISTERS: u8 = 8;

pub const IN_X87: Location =
    Location::Unavailable("is in an x87 or AVX-512 register, which pltrace cannot read");

const UNKNOWN: Location =
    Location::Unavailable("has, or follows, a type whose place in a call pltrace cannot work out");

/// What eight bytes of a value travel in.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Class {
    Vector,
    Integer,
}

enum Passing {
    /// As a pointer to it.
    Reference,
    Registers(Vec<Class>),
    Memory,
}

/// Each number or pointer in a type: its first bit, its size in bits, and whether it is a float.
fn scalars(value_type: &CType, start: u64, found: &mut Vec<(u64, u64, bool)>, depth: u32) -> Option<()> {
    let depth = depth.checked_sub(1)?;
    match value_type {
        CType::Record(record) => {
            for field in record.fields()? {
                match field.bit_size {
                    // A bit-field counts as an integer wherever it lies.
                    Some(_) => found.push(((start + field.bit_offset) / 8 * 8, 8, false)),
                    None => scalars(&field.field_type, start + field.bit_offset, found, depth)?,
                }
            }
        }
        CType::Array { element, length } => {
            // A value this large goes in memory, whatever its later elements are.
            for position in 0..length.unwrap_or(0).min(17) {
                scalars(element, start + 8 * position * element.size()?, found, depth)?;
            }
        }
        scalar => found.push((start, 8 * scalar.size()?, matches!(scalar, CType::Float { .. }))),
    }
    Some(())
}

/// How a value is passed, and its alignment on the stack.
fn classify(value_type: &CType) -> Option<(Passing, u64)> {
    if matches!(value_type, CType::Record(record) if record.is_passed_by_reference()) {
        return Some((Passing::Reference, 8));
    }
    let (size, mut parts) = (value_type.size()?, Vec::new());
    scalars(value_type, 0, &mut parts, 16)?;
    let alignment = if parts.iter().any(|&(_, bits, _)| bits > 64) { 16 } else { 8 };
    let needs_memory =
        |&(start, bits, is_float): &(u64, u64, bool)| bits == 0 || start % bits != 0 || is_float && bits > 64;
    if size > 16 || parts.iter().any(needs_memory) {
        return Some((Passing::Memory, alignment));
    }
    // An empty class takes no register.
    let size = if parts.is_empty() { 0 } else { size };
    let has_integer = |word: u64| {
        parts
            .iter()
            .any(|&(start, bits, is_float)| !is_float && start < 64 * (word + 1) && start + bits > 64 * word)
    };
    let classes =
        (0..size.div_ceil(8)).map(|word| if has_integer(word) { Class::Integer } else { Class::Vector });
    Some((Passing::Registers(classes.collect()), alignment))
}

fn in_registers(
    value_type: &CType,
    classes: &[Class],
    integers: &mut impl Iterator<Item = u8>,
    vectors: &mut impl Iterator<Item = u8>,
) -> Location {
    let piece = |&class: &Class| match class {
        Class::Integer => {
            integers.next().map_or(UNKNOWN, |register| Location::Value(Fetch::Register(register)))
        }
        Class::Vector => vectors.next().map_or(UNKNOWN, Location::vector_register),
    };
    let mut pieces: Vec<_> = classes.iter().map(piece).collect();
    if matches!(value_type, CType::Record(_)) || pieces.len() != 1 {
        Location::words(pieces)
    } else {
        pieces.remove(0)
    }
}

/// Whether the caller passes, as a hidden first argument, the address for the result.
fn returns_in_memory(result: &CType) -> Option<bool> {
    match result {
        CType::Void | CType::Float { .. } => Some(false),
        // A struct of one `long double` is returned on the x87 stack.
        _ => classify(result).map(|(passing, alignment)| {
            !matches!(passing, Passing::Registers(_)) && (alignment, result.size()) != (16, Some(16))
        }),
    }
}

/// Where each argument is at the function's first instruction.
pub fn arguments(result: &CType, parameters: &[CType]) -> Vec<Location> {
    let hidden = returns_in_memory(result);
    let mut integers = ARGUMENT_REGISTERS.into_iter().skip(hidden.unwrap_or_default().into());
    let (mut vectors, mut stack, mut is_known) = (0..VECTOR_REGISTERS, 0u64, hidden.is_some());
    let locate = |parameter: &CType| {
        let classified = classify(parameter).filter(|_| is_known);
        is_known = classified.is_some();
        let Some((passing, alignment)) = classified else { return UNKNOWN };
        if let Passing::Reference = passing {
            let on_stack = || {
                stack += 8;
                Fetch::Register(RSP).offset(stack).load(8)
            };
            return Location::Memory(integers.next().map_or_else(on_stack, Fetch::Register));
        }
        if let Passing::Registers(classes) = passing {
            let needed_vectors = classes.iter().filter(|&&class| class == Class::Vector).count();
            if needed_vectors <= vectors.len() && classes.len() - needed_vectors <= integers.len() {
                return in_registers(parameter, &classes, &mut integers, &mut vectors);
            }
        }
        let start = stack.next_multiple_of(alignment);
        stack = start + parameter.size().unwrap_or_default().next_multiple_of(8);
        // The return address lies below the arguments.
        Location::Memory(Fetch::Register(RSP).offset(8 + start))
    };
    parameters.iter().map(locate).collect()
}

/// Where the result is when the function returns.
pub fn result(result: &CType) -> Location {
    match (result, returns_in_memory(result), classify(result)) {
        (CType::Void, ..) => Location::Unavailable("does not exist: the function returns nothing"),
        (_, Some(true), _) => Location::Memory(Fetch::Register(RAX)),
        (_, _, Some((Passing::Registers(classes), _))) => {
            in_registers(result, &classes, &mut [RAX, RDX].into_iter(), &mut (0..2))
        }
        (_, Some(false), _) => IN_X87,
        _ => UNKNOWN,
    }
}
