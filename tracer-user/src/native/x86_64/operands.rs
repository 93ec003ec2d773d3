//! Reads an operand as the GNU assembler writes it, such as `%eax`, `$5` or `-96(%rbp,%rax,8)`.

use pltrace_common::plan::Code;

use crate::native::elf::Address;
use crate::native::fetch::Fetch;
use crate::native::location::Location;

/// The first eight registers by DWARF number, without the letters that give their width.
const STEMS: [&str; 8] = ["a", "d", "c", "b", "si", "di", "bp", "sp"];

/// `symbol` finds a global that the operand names.
pub fn parse(text: &str, symbol: &dyn Fn(&str) -> Option<Address>) -> Option<Location> {
    if let Some(number) = text.strip_prefix("%xmm") {
        return number.parse().ok().map(Location::vector_register);
    }
    if let Some(constant) = text.strip_prefix('$') {
        return sum(constant, symbol).map(Location::Value);
    }
    if text.starts_with('%') {
        return register(text).map(Location::Value);
    }
    let (displacement, registers) =
        text.strip_suffix(')').map_or(Some((text, "")), |text| text.rsplit_once('('))?;
    let (mut address, mut parts) = (sum(displacement, symbol)?, registers.split(','));
    match parts.next() {
        // A symbol's address is then relative to the instruction, and means the same.
        Some("%rip") if address.is_linked() => {}
        None | Some("") => {}
        Some(base) => address = plus(register(base)?, address),
    }
    if let Some(index) = parts.next() {
        let scale = Fetch::Constant(parts.next().map_or(Some(1), number)?);
        address = plus(register(index)?.with(Code::WrappingMultiply, scale), address);
    }
    Some(Location::Memory(address))
}

fn plus(left: Fetch, right: Fetch) -> Fetch {
    match (left, right) {
        (Fetch::Constant(left), Fetch::Constant(right)) => Fetch::Constant(left.wrapping_add(right)),
        (Fetch::Linked(address), Fetch::Constant(offset))
        | (Fetch::Constant(offset), Fetch::Linked(address)) => {
            Fetch::Linked(Address(address.0.wrapping_add(offset)))
        }
        (left, Fetch::Constant(offset)) => left.offset(offset),
        (left, right) => left.with(Code::WrappingAdd, right),
    }
}

fn sum(text: &str, symbol: &dyn Fn(&str) -> Option<Address>) -> Option<Fetch> {
    let signed = text.replace('-', "+-");
    signed.split('+').filter(|term| !term.is_empty()).try_fold(Fetch::Constant(0), |sum, term| {
        Some(plus(sum, number(term).map(Fetch::Constant).or_else(|| symbol(term).map(Fetch::Linked))?))
    })
}

fn number(text: &str) -> Option<u64> {
    match (text.strip_prefix('-'), text.strip_prefix("0x")) {
        (Some(size), _) => number(size).map(u64::wrapping_neg),
        (_, Some(digits)) => u64::from_str_radix(digits, 16).ok(),
        _ => text.parse().ok(),
    }
}

fn register(text: &str) -> Option<Fetch> {
    let name = text.strip_prefix('%')?;
    if let Some(number @ 8..16) =
        name.strip_prefix('r').and_then(|rest| rest.trim_end_matches(['d', 'w', 'b']).parse().ok())
    {
        return Some(Fetch::Register(number));
    }
    let stem = name.trim_start_matches(['r', 'e']).trim_end_matches(['x', 'l', 'h']);
    let whole = Fetch::Register(STEMS.iter().position(|&known| known == stem)? as u8);
    Some(if name.ends_with('h') { whole.extract(8, 8, false) } else { whole })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_operand_is_read() {
        let read = |text| parse(text, &|name| (name == "x").then_some(Address(0x1000)));
        let scaled = Fetch::Register(0).with(Code::WrappingMultiply, Fetch::Constant(8));
        for (text, location) in [
            ("%dil", Location::Value(Fetch::Register(5))),
            ("%r13d", Location::Value(Fetch::Register(13))),
            ("%bh", Location::Value(Fetch::Register(3).extract(8, 8, false))),
            ("$-5", Location::Value(Fetch::Constant(-5i64 as u64))),
            ("(%rsp)", Location::Memory(Fetch::Register(7))),
            ("4+x(%rip)", Location::Memory(Fetch::Linked(Address(0x1004)))),
            ("x-0x10(%rip)", Location::Memory(Fetch::Linked(Address(0xFF0)))),
            (
                "-96(%rbp,%rax,8)",
                Location::Memory(scaled.with(Code::WrappingAdd, Fetch::Register(6).offset(-96i64 as u64))),
            ),
        ] {
            assert_eq!(read(text), Some(location), "{text}");
        }
        for text in ["%fs:8", "8(%rip)", "y(%rip)", "%r16", "(%rax"] {
            assert_eq!(read(text), None, "{text}");
        }
    }
}
