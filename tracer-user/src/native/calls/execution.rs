//! Runs a routine, one call at a time.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use pltrace_agent::hooks::layout::{HAS_THROWN, Invocation};
use pltrace_common::interpreter::{combine, extract};
use pltrace_common::plan::{Code, MAX_STRING_BYTES, Op};
use pltrace_monitor::{CallBody, Process, Value, bytes_from_text, text_from_bytes};

use super::{Library, Passing, Routine, Slot, Source, Step, Symbol};
use crate::boundary::c_block;
use crate::inject::Memory;
use crate::native::capture::{Captured, Text};
use crate::native::decode::read;
use crate::native::fetch::Fetch;
use crate::pool::Waiter;
use crate::target::FileIdentity;

pub const THREW: &str = "it threw a C++ exception";

/// Where a library's symbols are in one process.
#[derive(Clone, Default)]
pub struct Linkage {
    pub library: Rc<Library>,
    pub biases: HashMap<FileIdentity, u64>,
    /// By call, where its block is.
    pub blocks: HashMap<u32, u64>,
    pub linked: HashSet<u32>,
    pub pool: u64,
    pub process: Process,
    /// Since the agent was last given its shortcuts.
    pub has_changed: bool,
}

pub struct Execution {
    number: u32,
    routine: Rc<Routine>,
    supplied: Vec<Value>,
    /// By supplied value, where the program itself has it, if it is a string.
    addresses: Vec<Option<u64>>,
    slots: Vec<u64>,
    next: usize,
    /// The slot for the result of the call that is being made.
    awaited: Option<u8>,
    pub cpu_nanos: u64,
}

impl Linkage {
    pub fn address(&self, symbol: Symbol, call: u32) -> Result<u64> {
        let (base, address) = match symbol {
            Symbol::InFile(file, address) => (self.biases.get(&file), address),
            Symbol::InBlock(address) => (self.blocks.get(&call), address),
        };
        Ok(base.context("it needs a file that the process has not loaded")?.wrapping_add(address))
    }

    pub fn errno_location(&self) -> u64 {
        self.library.errno_location.and_then(|symbol| self.address(symbol, 0).ok()).unwrap_or_default()
    }
}

impl Execution {
    pub fn new(
        linkage: &Linkage,
        number: u32,
        supplied: &[Value],
        addresses: Vec<Option<u64>>,
    ) -> Result<Self> {
        let routine = linkage.library.routines.get(&number).context("the program cannot make it")?.clone();
        let first = |slot: &Slot| match *slot {
            Slot::Supplied(position) => {
                let word =
                    addresses[position].or(Passing::Untyped.word(&supplied[position]).map(|(word, _)| word));
                word.with_context(|| {
                    format!(
                        "the {} `{}` is not in the program's memory",
                        supplied[position].type_name(),
                        supplied[position]
                    )
                })
            }
            Slot::Address(symbol) => linkage.address(symbol, number),
            Slot::Result => Ok(0),
        };
        let (slots, next) = (
            routine.slots.iter().map(first).collect::<Result<_>>()?,
            if linkage.linked.contains(&number) { routine.linking_steps } else { 0 },
        );
        Ok(Self {
            number,
            routine,
            supplied: supplied.into(),
            addresses,
            slots,
            next,
            awaited: None,
            cpu_nanos: 0,
        })
    }

    /// Gives the result once there is one.
    pub fn advance(
        &mut self,
        waiter: &mut Waiter,
        memory: &Memory,
        linkage: &mut Linkage,
    ) -> Result<Option<Value>> {
        if let Some(result) = self.awaited.map(usize::from) {
            let Some(reply) = waiter.reply().transpose()? else { return Ok(None) };
            let reply: Invocation =
                bytemuck::try_pod_read_unaligned(&reply).map_err(|_| anyhow!("its reply makes no sense"))?;
            ensure!(reply.cpu_nanos != HAS_THROWN, THREW);
            self.cpu_nanos = self.cpu_nanos.saturating_add(reply.cpu_nanos);
            (self.slots[result], self.slots[result + 1], self.awaited) =
                (reply.integers[0], reply.floats[0], None);
        }
        let routine = self.routine.clone();
        let reader = |slots| Reader { slots, memory, process: linkage.process };
        while let Some(step) = routine.steps.get(self.next) {
            self.next += 1;
            let value_of = |source: &Source| match *source {
                Source::Supplied(position) => Ok((self.supplied[position].clone(), self.addresses[position])),
                Source::Computed(ref captured) => {
                    reader(&self.slots).value(captured).map(|value| (value, None))
                }
            };
            match step {
                Step::Call { function, arguments, result } => {
                    let arguments = arguments
                        .iter()
                        .map(|(source, passing)| Ok((value_of(source)?, *passing)))
                        .collect::<Result<Vec<_>>>()?;
                    let empty = Invocation {
                        function: self.slots[usize::from(*function)],
                        errno_location: linkage.errno_location(),
                        ..Invocation::default()
                    };
                    waiter.call(|offset| pack(empty, &arguments, linkage.pool + offset))?;
                    self.awaited = Some(*result);
                    return Ok(None);
                }
                Step::Store { address, value: (source, passing), change } => {
                    let (mut value, _) = value_of(source)?;
                    if let Some((operator, current)) = change {
                        value = operator.apply(&reader(&self.slots).value(current)?, &value)?;
                        let is_unsigned = matches!(passing, Passing::Integer { is_signed: false, .. });
                        ensure!(!is_unsigned || value.as_int().is_none_or(|whole| whole >= 0), unfit(&value));
                    }
                    let (word, _) = passing.word(&value).with_context(|| unfit(&value))?;
                    memory
                        .store(reader(&self.slots).word(address)?, &word.to_le_bytes()[..passing.bytes()])?;
                }
            }
        }
        let value = match (&routine.result, &routine.call.body, routine.steps.last()) {
            (Some(result), ..) => reader(&self.slots).value(result)?,
            (None, CallBody::Block { .. }, Some(&Step::Call { result, .. })) => c_block::number(
                &routine.call,
                self.slots[usize::from(result)],
                f64::from_bits(self.slots[usize::from(result) + 1]),
            ),
            _ => Value::Null,
        };
        linkage.has_changed |= linkage.linked.insert(self.number) && routine.linking_steps > 0;
        Ok(Some(value))
    }
}

fn unfit(value: &Value) -> String {
    format!("the {} {value} does not fit the program's type", value.type_name())
}

/// Lays a call out by the calling convention, for a parcel whose bytes will be at `start`.
fn pack(
    mut invocation: Invocation,
    arguments: &[((Value, Option<u64>), Passing)],
    start: u64,
) -> Result<Vec<u8>> {
    let (mut integers, mut floats, mut stack) =
        (invocation.integers.iter_mut(), invocation.floats.iter_mut(), invocation.stack.iter_mut());
    let mut texts = Vec::new();
    for ((value, address), passing) in arguments {
        let (word, is_float) = match (value, address, passing) {
            (_, Some(address), Passing::Pointer | Passing::Untyped) => (*address, false),
            (Value::Text(text), _, Passing::Pointer | Passing::Untyped) => {
                let address = start + (size_of::<Invocation>() + texts.len()) as u64;
                texts.extend(bytes_from_text(text).into_iter().chain([0]));
                (address, false)
            }
            _ => passing.word(value).with_context(|| unfit(value))?,
        };
        *(if is_float { floats.next() } else { integers.next() })
            .or_else(|| stack.next())
            .context("it has too many arguments")? = word;
    }
    Ok([bytemuck::bytes_of(&invocation), &texts].concat())
}

struct Reader<'a> {
    slots: &'a [u64],
    memory: &'a Memory,
    process: Process,
}

impl Reader<'_> {
    fn word(&self, fetch: &Fetch) -> Result<u64> {
        match *fetch {
            Fetch::Constant(word) => Ok(word),
            Fetch::Register(slot) => Ok(self.slots[usize::from(slot)]),
            Fetch::Unary(Code::Load, ref address, bytes, offset) => {
                let bytes =
                    self.memory.read_all::<u8>(self.word(address)?.wrapping_add(offset), bytes.into())?;
                Ok(bytes.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)))
            }
            Fetch::Unary(code @ (Code::ExtractSigned | Code::ExtractUnsigned), ref word, right, operand) => {
                Ok(extract(&Op { code, right, operand, ..Op::default() }, self.word(word)?))
            }
            Fetch::Unary(Code::RequireSigned, ref word, ..) => Ok(i64::try_from(self.word(word)?)? as u64),
            Fetch::Binary(code, ref operands) => {
                match combine(code, self.word(&operands[0])?, self.word(&operands[1])?) {
                    (word, false) => Ok(word),
                    _ => bail!("an address overflows"),
                }
            }
            _ => bail!("it has a part that only a probe can compute"),
        }
    }

    fn value(&self, captured: &Captured) -> Result<Value> {
        match captured {
            Captured::Constant(value) => Ok(value.clone()),
            Captured::Word(word, reading) => Ok(read(self.word(word)?, *reading, || self.process)),
            Captured::Text(text) | Captured::EntryText(text) => self.text(text),
        }
    }

    fn text(&self, Text { address, length }: &Text) -> Result<Value> {
        let address @ 1.. = self.word(address)? else { return Ok(Value::Null) };
        let (most, is_terminated) = if let &Fetch::Unary(Code::Measure, .., limit) = length {
            (limit, true)
        } else {
            (self.word(length)?, false)
        };
        let mut bytes = vec![0; most.min(MAX_STRING_BYTES + 1) as usize];
        let read = self.memory.read_some(address, &mut bytes);
        let end = memchr::memchr(0, &bytes[..read])
            .filter(|_| is_terminated)
            .or((read == bytes.len()).then_some(read));
        let end = end.with_context(|| format!("cannot read its memory at {address:#x}"))?;
        ensure!(end as u64 <= MAX_STRING_BYTES, "its string is longer than {MAX_STRING_BYTES} bytes");
        Ok(Value::Text(text_from_bytes(&bytes[..end])))
    }
}
