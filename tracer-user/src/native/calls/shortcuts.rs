//! Turns events' shortcuts into operations for the agent of one process. Whatever those cannot do is left to pltrace.

use std::collections::BTreeMap;

use pltrace_agent::hooks::layout::{Invocation, SHORTCUT_ANSWERS};
use pltrace_common::plan::{Code, END, FIRST_SCRATCH, FIRST_VALUE, IF_FAULTED, IF_NONZERO, IF_ZERO, Op};
use pltrace_monitor::shortcut::{Move, Term};
use pltrace_monitor::{
    Binary, CallBody, Comparison, Effect, EventId, Process, Value, ValueType, bytes_from_text,
};

use super::{Linkage, Passing, Routine, Slot, Source, Step};
use crate::native::capture::{Captured, Reading};
use crate::native::decode::{Layout, Part, read};
use crate::native::denial::Denial;
use crate::native::elf::Address;
use crate::native::fetch::{Assembler, Fetch};
use crate::native::x86_64::entry::EntrySite;

const ALWAYS: u8 = IF_ZERO | IF_NONZERO | IF_FAULTED;
const SIGNED: Reading = Reading::Int { is_signed: true };
/// What functions return is kept after the answers.
const FIRST_RESULT: usize = FIRST_VALUE + SHORTCUT_ANSWERS;

/// By their place in a report: the call, and how to read its result if it has one.
pub type Answers = Vec<(u32, Option<Reading>)>;

#[derive(Default)]
pub struct Shortcuts {
    /// By kind of record, its first operation.
    firsts: Vec<u64>,
    ops: Vec<Op>,
    texts: Vec<u8>,
    /// The operations whose operand is a position in `texts`.
    text_ops: Vec<usize>,
    pub answers: BTreeMap<u32, Answers>,
}

/// A word, and what it stands for. With no reading, it is the address of a string.
type Operand = (Fetch, Option<Reading>);

struct Lowering<'a> {
    linkage: &'a Linkage,
    assembler: Assembler<'a>,
    texts: &'a mut Vec<u8>,
    text_ops: &'a mut Vec<usize>,
    event: EventId,
    denial: Denial,
    arguments: Vec<Option<Operand>>,
    answers: Answers,
    /// The jumps to where the thread waits.
    waits: Vec<usize>,
    /// The first slot after the answers that is not in use.
    free: usize,
}

impl Shortcuts {
    pub fn new(layouts: &[Layout], linkage: &Linkage) -> Self {
        let (mut all, entered) = (Self::default(), BTreeMap::new());
        for (kind, layout) in layouts.iter().enumerate() {
            // Nothing tells the agent whether a string from the call's entry could be read.
            let &Layout::Event {
                id,
                denial,
                shortcut: Some(ref shortcut),
                ref parts,
                ref addresses,
                call: None,
                ..
            } = layout
            else {
                continue;
            };
            if parts.iter().any(|part| matches!(part, Part::Constant(Value::Unreadable(_)))) {
                continue;
            }
            let argument = |(position, part): (usize, &Part)| match *part {
                Part::Constant(ref value) => number(value),
                Part::Word(word, Op { code, right, operand, .. }, reading) => {
                    typed(Fetch::Slot(word as u8).unary(code, right, operand), reading)
                }
                _ => addresses
                    .iter()
                    .find(|&&(other, _)| other == position)
                    .map(|&(_, word)| (Fetch::Slot(word as u8), None)),
            };
            let first = all.ops.len();
            let mut lowering = Lowering {
                linkage,
                assembler: Assembler {
                    ops: &mut all.ops,
                    site: EntrySite::first(Address(0)),
                    recalled: &[],
                    entered: &entered,
                },
                texts: &mut all.texts,
                text_ops: &mut all.text_ops,
                event: id,
                denial,
                arguments: parts.iter().enumerate().map(argument).collect(),
                answers: Vec::new(),
                waits: Vec::new(),
                free: FIRST_RESULT,
            };
            if let Some(answers) = lowering.whole(&shortcut.0) {
                all.firsts.resize(kind, END.into());
                all.firsts.push(first as u64);
                all.answers.insert(kind as u32, answers);
            }
        }
        all
    }

    /// For a parcel whose bytes will be at `start`.
    pub fn contents(&self, start: u64) -> Vec<u8> {
        let (mut ops, firsts) = (self.ops.clone(), [&[self.firsts.len() as u64], &self.firsts[..]].concat());
        let texts = start + (size_of_val(&firsts[..]) + size_of_val(&ops[..])) as u64;
        self.text_ops.iter().for_each(|&op| ops[op].operand += texts);
        [bytemuck::cast_slice(&firsts), bytemuck::cast_slice(&ops), &self.texts].concat()
    }
}

fn number(value: &Value) -> Option<Operand> {
    let (word, reading) = match *value {
        Value::Int(whole) => (whole as u64, SIGNED),
        Value::Boolean(flag) => (flag.into(), Reading::Boolean),
        Value::Null => (0, Reading::Object),
        _ => return None,
    };
    Some((Fetch::Constant(word), Some(reading)))
}

fn typed(word: Fetch, reading: Reading) -> Option<Operand> {
    match reading {
        Reading::Boolean => Some((word.negated().negated(), Some(reading))),
        Reading::Int { .. } | Reading::Object => Some((word, Some(reading))),
        _ => None,
    }
}

/// Faulted if it is too large.
fn signed((word, reading): Operand) -> Option<Fetch> {
    match reading? {
        SIGNED => Some(word),
        Reading::Int { .. } => Some(word.unary(Code::RequireSigned, 0, 0)),
        _ => None,
    }
}

impl Lowering<'_> {
    /// Gives nothing if the thread would wait at once.
    fn whole(&mut self, moves: &[Move]) -> Option<Answers> {
        let first = self.assembler.ops.len();
        self.moves(moves);
        let is_useless = self.waits.first() == Some(&first);
        self.assembler.push(Code::Stop, 0, 0, 0, 1);
        self.waits.iter().for_each(|&jump| self.assembler.land(jump));
        self.assembler.push(Code::Stop, 0, 0, 0, 0);
        (!is_useless).then(|| self.answers.clone())
    }

    fn moves(&mut self, moves: &[Move]) {
        for next in moves {
            let (ops, answers) = (self.assembler.ops.len(), self.answers.len());
            if self.one_move(next).is_none() {
                self.assembler.ops.truncate(ops);
                self.answers.truncate(answers);
                [&mut self.waits, self.text_ops].into_iter().for_each(|list| list.retain(|&op| op < ops));
                return self.waits.push(self.assembler.jump(0, ALWAYS));
            }
        }
    }

    fn one_move(&mut self, next: &Move) -> Option<()> {
        match *next {
            Move::If(ref test, ref then, ref otherwise) => {
                let if_false = self.jumps(test, false)?;
                self.moves(then);
                let past = self.assembler.jump(0, ALWAYS);
                if_false.into_iter().for_each(|jump| self.assembler.land(jump));
                self.moves(otherwise);
                self.assembler.land(past);
            }
            Move::Act(Effect::Call(call), ref arguments) => _ = self.call(call, arguments)?,
            Move::Act(Effect::Deny, ref arguments) => {
                let value = match &arguments[..] {
                    [] => None,
                    [Term::Constant(value)] => Some(value),
                    _ => return None,
                };
                let (verbs, word) = self.denial.order(value).ok()?;
                self.assembler.compute(&Fetch::Constant(word), FIRST_SCRATCH).ok()?;
                self.assembler.push(Code::Deny, 0, FIRST_SCRATCH, 0, verbs);
            }
            _ => return None,
        }
        Some(())
    }

    /// The thread waits if that fails.
    fn compute(&mut self, word: &Fetch, slot: usize) -> Option<()> {
        self.assembler.compute(word, slot).ok()?;
        self.waits.push(self.assembler.jump(slot, IF_FAULTED));
        Some(())
    }

    /// Gives the jumps that are taken if the test is as `wanted`.
    fn jumps(&mut self, test: &Term, wanted: bool) -> Option<Vec<usize>> {
        let (tests, decisive) = match test {
            Term::Not(inner) => return self.jumps(inner, !wanted),
            Term::All(tests) => (tests, false),
            Term::Any(tests) => (tests, true),
            _ => {
                let (word, _) = self.term(test).filter(|(_, reading)| reading.is_some())?;
                self.compute(&word, FIRST_SCRATCH)?;
                return Some(vec![
                    self.assembler.jump(FIRST_SCRATCH, if wanted { IF_NONZERO } else { IF_ZERO }),
                ]);
            }
        };
        let decided =
            tests.iter().map(|test| self.jumps(test, decisive)).collect::<Option<Vec<_>>>()?.concat();
        if wanted == decisive {
            return Some(decided);
        }
        let undecided = self.assembler.jump(0, ALWAYS);
        decided.into_iter().for_each(|jump| self.assembler.land(jump));
        Some(vec![undecided])
    }

    fn term(&mut self, term: &Term) -> Option<Operand> {
        match term {
            Term::Constant(Value::Text(text)) => {
                let slot = self.spare_slot()?;
                self.text_ops.push(self.assembler.push(Code::Constant, slot, 0, 0, self.texts.len() as u64));
                self.texts.extend(bytes_from_text(text).into_iter().chain([0]));
                Some((Fetch::Slot(slot as u8), None))
            }
            Term::Constant(value) => number(value),
            Term::Argument(position) => self.arguments[*position as usize].clone(),
            // Only an instance shows that the program's function can be given these arguments.
            Term::Ask { call, arguments, is_needed: true } => self.call(*call, arguments),
            Term::Compare(comparison, operands) => {
                let (left, right) = (self.kept(&operands[0])?, self.term(&operands[1])?);
                let is_equality = matches!(comparison, Comparison::Equal | Comparison::NotEqual);
                let (left, right) = match left.1? {
                    reading if is_equality && right.1 == Some(reading) => (left.0, right.0),
                    _ => (signed(left)?, signed(right)?),
                };
                let word = match comparison {
                    Comparison::Equal => left.with(Code::Equal, right),
                    Comparison::NotEqual => left.with(Code::Equal, right).negated(),
                    Comparison::Less => left.with(Code::LessSigned, right),
                    Comparison::GreaterOrEqual => left.with(Code::LessSigned, right).negated(),
                    Comparison::Greater => right.with(Code::LessSigned, left),
                    Comparison::LessOrEqual => right.with(Code::LessSigned, left).negated(),
                };
                Some((word, Some(Reading::Boolean)))
            }
            Term::Binary(operator, operands) => {
                let code = match operator {
                    Binary::Add => Code::Add,
                    Binary::Subtract => Code::Subtract,
                    Binary::Multiply => Code::Multiply,
                    Binary::Divide => Code::Divide,
                    Binary::Remainder => Code::Remainder,
                    Binary::BitAnd => Code::And,
                    _ => return None,
                };
                let left = self.kept(&operands[0])?;
                Some((signed(left)?.with(code, signed(self.term(&operands[1])?)?), Some(SIGNED)))
            }
            _ => None,
        }
    }

    fn spare_slot(&mut self) -> Option<usize> {
        self.free += 1;
        (self.free <= FIRST_SCRATCH).then_some(self.free - 1)
    }

    /// The same, but any fault in it shows now, and not after the calls that follow.
    fn kept(&mut self, term: &Term) -> Option<Operand> {
        let operand = self.term(term)?;
        self.compute(&operand.0, FIRST_SCRATCH).map(|()| operand)
    }

    fn call(&mut self, call: u32, arguments: &[Term]) -> Option<Operand> {
        let (linkage, free) = (self.linkage, self.free);
        let routine =
            linkage.library.routines.get(&call).filter(|routine| routine.events.contains(&self.event))?;
        (routine.linking_steps == 0 || linkage.linked.contains(&call)).then_some(())?;
        let supplied = arguments.iter().map(|argument| self.kept(argument)).collect::<Option<Vec<_>>>()?;
        let first = |slot: &Slot| match *slot {
            Slot::Supplied(position) => Some(supplied[position].0.clone()),
            Slot::Address(symbol) => linkage.address(symbol, call).ok().map(Fetch::Constant),
            Slot::Result => None,
        };
        let (mut slots, mut last) = (Vec::from_iter(routine.slots.iter().map(first)), Fetch::Constant(0));
        for step in &routine.steps[routine.linking_steps..] {
            let Step::Call { function, arguments, result } = step else { return None };
            (arguments.len() <= Invocation::default().integers.len()).then_some(())?;
            for (position, (source, passing)) in arguments.iter().enumerate() {
                let operand = match source {
                    Source::Supplied(position) => supplied[*position].clone(),
                    Source::Computed(captured) => placed(captured, &slots)?,
                };
                self.compute(&passed(operand, *passing)?, FIRST_SCRATCH)?;
                self.assembler.push(Code::Pass, 0, FIRST_SCRATCH, position, 0);
            }
            let slot = self.spare_slot()?;
            self.compute(slots[usize::from(*function)].as_ref()?, FIRST_SCRATCH)?;
            self.assembler.push(
                Code::Invoke,
                slot,
                FIRST_SCRATCH,
                self.answers.len(),
                linkage.errno_location(),
            );
            last = Fetch::Slot(slot as u8);
            slots[usize::from(*result)] = Some(last.clone());
        }
        let ((word, reading), answer) = (outcome(routine, &slots, last)?, FIRST_VALUE + self.answers.len());
        (answer < FIRST_RESULT).then_some(())?;
        self.compute(&word, answer)?;
        self.answers.push((call, reading));
        self.free = free;
        Some((Fetch::Slot(answer as u8), reading))
    }
}

/// `last` is what its last function returned.
fn outcome(routine: &Routine, slots: &[Option<Fetch>], last: Fetch) -> Option<Operand> {
    let operand = match (&routine.result, routine.call.result, &routine.call.body) {
        (_, None, _) => return Some((last, None)),
        (Some(result), ..) => placed(result, slots)?,
        (None, Some(ValueType::Flag | ValueType::Boolean), CallBody::Block { .. }) => {
            typed(last, Reading::Boolean)?
        }
        _ => return None,
    };
    let sample = read(1, operand.1?, Process::default);
    routine
        .call
        .result?
        .admit(sample.clone())
        .filter(|admitted| admitted.is_identical(&sample))
        .map(|_| operand)
}

/// With what is in a routine's slots in their place.
fn placed(captured: &Captured, slots: &[Option<Fetch>]) -> Option<Operand> {
    fn place(fetch: &Fetch, slots: &[Option<Fetch>]) -> Option<Fetch> {
        match *fetch {
            Fetch::Constant(_) => Some(fetch.clone()),
            Fetch::Register(slot) => slots[usize::from(slot)].clone(),
            Fetch::Unary(code, ref word, right, operand) => {
                Some(place(word, slots)?.unary(code, right, operand))
            }
            Fetch::Binary(code, ref words) => {
                Some(place(&words[0], slots)?.with(code, place(&words[1], slots)?))
            }
            _ => None,
        }
    }
    match captured {
        Captured::Constant(value) => number(value),
        Captured::Word(word, reading) => typed(place(word, slots)?, *reading),
        Captured::Text(_) | Captured::EntryText(_) => None,
    }
}

/// Faulted unless it plainly fits.
fn passed((word, reading): Operand, passing: Passing) -> Option<Fetch> {
    match (passing, reading) {
        (Passing::Untyped, _)
        | (Passing::Pointer, None | Some(Reading::Object))
        | (Passing::Boolean | Passing::Integer { .. }, Some(Reading::Boolean)) => Some(word),
        (Passing::Integer { bytes, is_signed }, Some(Reading::Int { is_signed: was_signed })) => {
            let word = if is_signed == was_signed { word } else { word.unary(Code::RequireSigned, 0, 0) };
            let fits = word.clone().extract(0, 8 * bytes, is_signed).with(Code::Equal, word.clone());
            Some(fits.choose(word, Fetch::Constant(u64::MAX).unary(Code::RequireSigned, 0, 0)))
        }
        _ => None,
    }
}
