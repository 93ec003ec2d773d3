//! Describes a plan to people: each event's places, how its values are fetched, and what that costs.

use std::collections::BTreeMap;
use std::fmt;

use pltrace_common::plan::Code;
use pltrace_monitor::Printable;

use super::capture::{Captured, Reading, Text};
use super::elf::{Address, Image};
use super::fetch::Fetch;
use super::planner::Request;
use super::tasks::{FRAME, Task, Visit};
use super::x86_64::instructions::{self, GENERAL, is_emulated};
use crate::technology::Explanation;

/// Nanoseconds, as the performance page has them.
const EMULATED: u32 = 1400;
const STEPPED: u32 = 5000;
const TRAMPOLINE: u32 = 1800;
const STRING: u32 = 250;
const HOOK: u32 = 45;
/// A hook asks the kernel for memory that a pointer leads to.
const HOOKED_READ: u32 = 600;
const ROUND_TRIP: u32 = 400;

pub fn of(
    image: &Image,
    requests: &[Request],
    visits: &BTreeMap<(Address, bool), Visit>,
    is_hooked: bool,
) -> Vec<Explanation> {
    let cost = |&(address, is_return): &(Address, bool)| match instructions::at(image, address.0) {
        _ if is_hooked => (HOOK, "by a hook"),
        _ if is_return => (TRAMPOLINE, "the kernel's return probe"),
        Some(instruction) if is_emulated(&instruction) => (EMULATED, "emulated"),
        _ => (STEPPED, "single-stepped"),
    };
    let explain = |request: &Request| {
        let (mut probes, mut costs) = (Vec::new(), [0; 2]);
        for (key, visit) in visits {
            let (nanoseconds, how) = cost(key);
            let is_own = |other: &Request| std::ptr::eq(other, request);
            let mut tasks = visit.entering.iter().chain(&visit.others).filter(|task| is_own(task.request()));
            let purpose = match tasks.next() {
                Some(Task::Return { .. }) => "on return",
                Some(Task::Keep(_)) => "to keep the arguments",
                Some(Task::Remember { .. }) => "to keep a register",
                Some(Task::Enter(_)) => "for the event",
                None if visit.marks.iter().any(|(.., other)| is_own(other)) => {
                    "on each round of a loop to the entry"
                }
                None => continue,
            };
            // A call leaves by only one of its returns.
            let total = &mut costs[usize::from(purpose == "on return")];
            *total = if purpose == "on return" { nanoseconds.max(*total) } else { *total + nanoseconds };
            probes.push(format!("{:#x} {purpose}, {how}", key.0.0));
        }
        let parameters = request.wanted.event.parameters.iter().zip(&request.capture.parameters);
        let strings = request
            .capture
            .parameters
            .iter()
            .filter(|captured| matches!(captured, Captured::Text(_) | Captured::EntryText(_)));
        let extras = match is_hooked {
            true => HOOKED_READ * reads(request) + ROUND_TRIP * u32::from(request.wanted.event.blocks),
            false => STRING * strings.count() as u32,
        };
        let filter = request.capture.filter.iter().map(|filter| ("when".into(), filter.to_string()));
        Explanation {
            event: request.wanted.event.id,
            place: format!("{} in {}", Printable(&request.spot.description), image.name),
            probes,
            values: parameters
                .map(|(parameter, captured)| (parameter.name.to_string(), captured.to_string()))
                .chain(filter)
                .collect(),
            engine: if is_hooked { "inline" } else { "kernel" },
            nanoseconds: costs[0] + costs[1] + extras,
        }
    };
    requests.iter().map(explain).collect()
}

/// How many different pointers it follows.
fn reads(request: &Request) -> u32 {
    let mut pointers = Vec::new();
    let mut note = |part| {
        if let &Fetch::Unary(Code::Load | Code::Measure, ref pointer, ..) = part
            && **pointer != FRAME
            && !pointers.contains(&pointer)
        {
            pointers.push(pointer);
        }
        true
    };
    request.fetches().for_each(|fetch| fetch.walk(&mut note));
    pointers.len() as u32
}

impl fmt::Display for Captured {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Constant(value) => write!(f, "the constant {}", Printable(&value.to_string())),
            Self::Text(text) => text.fmt(f),
            Self::EntryText(text) => write!(f, "{text}, read on entry"),
            Self::Word(word, Reading::Object) => write!(f, "the object at {word}"),
            Self::Word(word, Reading::Boolean) => write!(f, "whether {word} is not zero"),
            Self::Word(word, Reading::Float32 | Reading::Float64) => write!(f, "the float in {word}"),
            Self::Word(word, _) => word.fmt(f),
        }
    }
}

impl fmt::Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.length {
            Fetch::Unary(Code::Measure, ..) => write!(f, "the string at {}", self.address),
            ref length => write!(f, "the {length} bytes at {}", self.address),
        }
    }
}

/// Like C, with `u32[address]` for a load.
impl fmt::Display for Fetch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = |register: u8| format!("{:?}", GENERAL[usize::from(register)]).to_lowercase();
        let plus = |offset: u64| match offset as i64 {
            0 => String::new(),
            offset => format!(" {} {}", if offset < 0 { '-' } else { '+' }, offset.unsigned_abs()),
        };
        match self {
            Self::Constant(value) => (*value as i64).fmt(f),
            Self::Register(register) => f.write_str(&name(*register)),
            Self::Linked(address) => write!(f, "base + {:#x}", address.0),
            Self::OnEntry(value) => write!(f, "on_entry({value})"),
            Self::Entered { register, .. } => write!(f, "on_entry({})", name(*register)),
            Self::Vector { register, .. } => write!(f, "xmm{register}"),
            Self::Slot(slot) => write!(f, "slot{slot}"),
            Self::Flags => f.write_str("flags"),
            Self::Thread => f.write_str("ids"),
            Self::Unary(Code::Load, address, bytes, offset) => {
                write!(f, "u{}[{address}{}]", 8 * bytes, plus(*offset))
            }
            Self::Unary(code @ (Code::ExtractSigned | Code::ExtractUnsigned), word, raised, lowered) => {
                let sign = if *code == Code::ExtractSigned { 'i' } else { 'u' };
                match *lowered as i64 - i64::from(*raised) {
                    0 => write!(f, "{sign}{}({word})", 64 - lowered),
                    shift @ 1.. => write!(f, "{sign}{}({word} >> {shift})", 64 - lowered),
                    shift => write!(f, "({word} << {})", -shift),
                }
            }
            Self::Unary(Code::Measure, text, ..) => write!(f, "strlen({text})"),
            Self::Unary(_, word, ..) => word.fmt(f),
            Self::Binary(code, operands) => match &**operands {
                [left, Self::Constant(offset)] if *code == Code::WrappingAdd => {
                    write!(f, "({left}{})", plus(*offset))
                }
                [left, right] => write!(f, "({left} {} {right})", symbol(*code)),
            },
            Self::Choose(operands) => write!(f, "({} ? {} : {})", operands[0], operands[1], operands[2]),
        }
    }
}

fn symbol(code: Code) -> &'static str {
    match code {
        Code::Add | Code::WrappingAdd => "+",
        Code::Subtract => "-",
        Code::Multiply | Code::WrappingMultiply => "*",
        Code::Divide => "/",
        Code::Remainder => "%",
        Code::ShiftLeft => "<<",
        Code::ShiftRightSigned | Code::ShiftRightUnsigned => ">>",
        Code::And => "&",
        Code::Or => "|",
        Code::Xor => "^",
        Code::Equal => "==",
        _ => "<",
    }
}
