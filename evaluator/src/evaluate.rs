//! Runs [`Code`] against a [`Host`], which owns the state and receives the results.

use alloc::string::String;
use alloc::vec::Vec;
use core::fmt::Write;

use serde::{Deserialize, Serialize};

use crate::arithmetic::{readable, truth};
use crate::{
    Binary, Clock, Code, Context, Effect, Fault, MAX_TEXT_BYTES, Map, Op, Operand, Path, Progress, Quick,
    Time, Value, Variable,
};

/// The instance and the event that a rule runs on.
pub trait Host {
    fn argument(&self, position: u32) -> &Value;
    fn own(&self, slot: u32) -> &Value;
    fn own_mut(&mut self, slot: u32) -> &mut Value;
    fn outer(&self, depth: u8, slot: u32) -> &Value;
    fn outer_mut(&mut self, depth: u8, slot: u32) -> &mut Value;
    /// Follows each write that left the instance's own state different.
    fn changed(&mut self);
    fn clock_started(&mut self, clock: Variable);
    fn now(&self) -> Time;
    fn context(&self, name: Context) -> Value;
    fn matches(&self, regex: u32, text: &str) -> bool;
    fn doubt(&mut self);
    fn violation(&mut self, site: u32, message: Value);
    fn log(&mut self, message: Value);
    fn notice(&mut self);
    fn emit(&mut self, event: u32, arguments: &mut Vec<Value>);
    fn effect(&mut self, effect: Effect, arguments: &[Value]);
    fn done(&mut self);
}

#[derive(Debug)]
pub enum Outcome {
    Finished,
    /// The rule waits for an answer. [`Evaluator::resume`] continues it.
    Paused(alloc::boxed::Box<Paused>),
    Stopped(Fault),
}

/// A rule at a call to the outside. It is plain data, so any evaluator can resume it later.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Paused {
    pub call: u32,
    pub arguments: Vec<Value>,
    answer: Variable,
    next: usize,
    locals: Vec<Value>,
}

/// Scratch space, kept between rules so that running one allocates nothing.
#[derive(Debug, Default)]
pub struct Evaluator {
    locals: Vec<Value>,
    gathered: Vec<Value>,
}

impl Evaluator {
    /// Runs a rule from the operation at `next`: zero, or where [`Self::run_quickly`] stopped.
    #[inline(always)]
    pub fn run(&mut self, code: &Code, next: usize, host: &mut impl Host) -> Outcome {
        if self.locals.len() < code.locals as usize {
            self.locals.resize(code.locals as usize, Value::Null);
        }
        Frame { evaluator: self, code, host }.run_from(next).unwrap_or_else(Outcome::Stopped)
    }

    /// Runs as much as needs no host. [`Self::run`] must go on from there, unless it is finished.
    #[inline(always)]
    pub fn run_quickly(
        &mut self,
        quick: &Quick,
        own: &mut [Value],
        arguments: &[Value],
        now: Time,
    ) -> Progress {
        quick.run(own, arguments, now, &mut self.locals)
    }

    #[cold]
    pub fn resume(&mut self, code: &Code, paused: Paused, answer: Value, host: &mut impl Host) -> Outcome {
        self.locals = paused.locals;
        let mut frame = Frame { evaluator: self, code, host };
        if let Err(fault) = readable(&answer) {
            return Outcome::Stopped(fault);
        }
        frame.write(paused.answer, answer);
        frame.run_from(paused.next).unwrap_or_else(Outcome::Stopped)
    }
}

struct Frame<'a, H> {
    evaluator: &'a mut Evaluator,
    code: &'a Code,
    host: &'a mut H,
}

impl<H: Host> Frame<'_, H> {
    /// The operations of nearly every rule. The others are kept out of line, so that this stays small.
    #[inline(always)]
    fn run_from(&mut self, mut next: usize) -> Result<Outcome, Fault> {
        while let Some(op) = self.code.ops.get(next) {
            next += 1;
            match *op {
                Op::Copy { to, from } => match *self.read(from) {
                    Value::Int(int) => self.write(to, Value::Int(int)),
                    Value::Boolean(boolean) => self.write(to, Value::Boolean(boolean)),
                    ref other => self.write_any(to, readable(other)?.clone()),
                },
                Op::Binary { operator, to, left, right } => {
                    let result = operator.apply(self.read(left), self.read(right))?;
                    self.write(to, result);
                }
                Op::Jump { target } => next = target as usize,
                Op::JumpOn { when, operand, target } => {
                    if truth(self.read(operand))? == when {
                        next = target as usize;
                    }
                }
                Op::JumpOnComparison { when, comparison, left, right, target } => {
                    if comparison.apply(self.read(left), self.read(right))? == when {
                        next = target as usize;
                    }
                }
                Op::Done => self.host.done(),
                Op::Ask { to, call, ref arguments } => return self.pause(to, call, arguments, next),
                _ => next = self.run_uncommon(op)?.map_or(next, |target| target as usize),
            }
        }
        Ok(Outcome::Finished)
    }

    /// Returns the target if the operation jumps.
    #[inline(never)]
    fn run_uncommon(&mut self, op: &Op) -> Result<Option<u32>, Fault> {
        match *op {
            Op::Unary { operator, to, operand } => self.write(to, operator.apply(self.read(operand))?),
            Op::Context { to, name } => self.write(to, self.host.context(name)),
            Op::Tuple { to, ref items } => self.build_tuple(to, items)?,
            Op::Item { to, tuple, position, of } => match self.read(tuple) {
                Value::Tuple(items) if items.len() == of as usize => {
                    self.write(to, items[position as usize].clone())
                }
                _ => return Err(Fault::WrongType),
            },
            Op::Format { to, ref parts } => self.write(to, self.format(parts)?),
            Op::Matches { to, text, regex } => {
                let text = self.read(text);
                let matches = self.host.matches(regex, text.as_str().ok_or_else(|| Fault::of(&[text]))?);
                self.write(to, matches.into());
            }
            Op::Get { to, ref path, absent } => {
                self.write(to, self.find(path)?.unwrap_or(self.read(absent)).clone())
            }
            Op::Has { to, ref path } => self.write(to, self.find(path)?.is_some().into()),
            Op::Size { to, ref path } => self.write(to, self.find_map(path)?.map_or(0, Map::len).into()),
            Op::Set { ref path, from } => self.set(path, readable(self.read(from))?.clone())?,
            Op::Delete { ref path } => self.delete(path)?,
            Op::Keys { to, ref path } => {
                let entries = self.find_map(path)?.map(Map::entries).unwrap_or_default();
                self.write(to, Value::Tuple(entries.into_iter().map(|(key, _)| key.clone()).collect()));
            }
            Op::Next { to, keys, cursor, target } => {
                let (Value::Tuple(keys), &Value::Int(position)) = (self.read(keys), self.read(cursor)) else {
                    return Err(Fault::WrongType);
                };
                let Some(key) = keys.get(position as usize).cloned() else { return Ok(Some(target)) };
                self.write(to, key);
                self.write(cursor, Value::Int(position + 1));
            }
            Op::Reset { clock } => {
                self.write(clock, Value::Clock(Clock::Running { since: self.host.now() }));
                self.host.clock_started(clock);
            }
            Op::Deadline { to, after } => {
                self.write(to, Binary::Add.apply(&self.host.now().into(), &after.into())?)
            }
            Op::Stop { clock } => {
                self.write(clock, Value::Clock(Clock::Stopped { elapsed: self.elapsed(clock)? }))
            }
            Op::Elapsed { to, clock } => self.write(to, self.elapsed(clock)?.into()),
            Op::Doubt => self.host.doubt(),
            Op::Violation { site, message } => self.host.violation(site, self.read(message).clone()),
            Op::Log { message } => self.host.log(self.read(message).clone()),
            Op::Notice => self.host.notice(),
            Op::Emit { event, ref arguments } => {
                self.gather(arguments)?;
                self.host.emit(event, &mut self.evaluator.gathered);
            }
            Op::Effect { effect, ref arguments } => {
                self.gather(arguments)?;
                self.host.effect(effect, &self.evaluator.gathered);
            }
            _ => unreachable!("{op:?} is a common operation"),
        }
        Ok(None)
    }

    #[inline(always)]
    fn read(&self, operand: Operand) -> &Value {
        match operand {
            Operand::Constant(index) => &self.code.constants[index as usize],
            Operand::Argument(position) => self.host.argument(position),
            Operand::Local(index) => &self.evaluator.locals[index as usize],
            Operand::Own(slot) => self.host.own(slot),
            Operand::Outer { depth, slot } => self.host.outer(depth, slot),
        }
    }

    #[inline(always)]
    fn write(&mut self, to: Variable, value: Value) {
        match (to, &value) {
            (Operand::Own(slot), Value::Int(_) | Value::Boolean(_)) => {
                if !self.host.own(slot).is_identical(&value) {
                    self.host.own_mut(slot).assign(&value);
                    self.host.changed();
                }
            }
            (Operand::Local(index), Value::Int(_) | Value::Boolean(_)) => {
                self.evaluator.locals[index as usize].assign(&value);
            }
            _ => return self.write_any(to, value),
        }
        // Plain values own nothing, and this saves the call that would find that out.
        core::mem::forget(value);
    }

    fn write_any(&mut self, to: Variable, value: Value) {
        if let Operand::Own(slot) = to {
            if self.host.own(slot).is_identical(&value) {
                return;
            }
            self.host.changed();
        }
        variable(&mut self.evaluator.locals, self.host, to).set(value);
    }

    fn gather(&mut self, operands: &[Operand]) -> Result<(), Fault> {
        self.evaluator.gathered.clear();
        for &operand in operands {
            let value = readable(self.read(operand))?.clone();
            self.evaluator.gathered.push(value);
        }
        Ok(())
    }

    fn build_tuple(&mut self, to: Variable, items: &[Operand]) -> Result<(), Fault> {
        self.gather(items)?;
        let Evaluator { locals, gathered } = self.evaluator;
        match variable(locals, self.host, to) {
            // Reusing the last tuple saves an allocation for every `m[a, b]`.
            Value::Tuple(tuple) if tuple.len() == items.len() => tuple.swap_with_slice(gathered),
            other => *other = Value::Tuple(gathered.drain(..).collect()),
        }
        Ok(())
    }

    fn format(&self, parts: &[Operand]) -> Result<Value, Fault> {
        let mut text = String::new();
        for &part in parts {
            if write!(text, "{}", readable(self.read(part))?).is_err() || text.len() > MAX_TEXT_BYTES {
                return Err(Fault::TextTooLong);
            }
        }
        Ok(text.into())
    }

    fn find(&self, path: &Path) -> Result<Option<&Value>, Fault> {
        let mut found = Some(self.read(path.root));
        for &key in &path.keys {
            let key = readable(self.read(key))?;
            found = match found {
                Some(Value::Map(map)) => map.get(key),
                _ => None,
            };
        }
        Ok(found)
    }

    fn find_map(&self, path: &Path) -> Result<Option<&Map>, Fault> {
        match self.find(path)? {
            Some(Value::Map(map)) => Ok(Some(map)),
            Some(_) => Err(Fault::WrongType),
            None => Ok(None),
        }
    }

    fn set(&mut self, path: &Path, value: Value) -> Result<(), Fault> {
        self.gather(&path.keys)?;
        let Evaluator { locals, gathered } = self.evaluator;
        let (mut place, mut is_new) = (variable(locals, self.host, path.root), false);
        for key in gathered.iter() {
            if is_new {
                *place = Value::Map(Map::default());
            }
            let Value::Map(map) = place else { return Err(Fault::WrongType) };
            (place, is_new) = map.entry(key);
        }
        if is_new || !place.is_identical(&value) {
            *place = value;
            self.note_change(path.root);
        }
        Ok(())
    }

    fn delete(&mut self, path: &Path) -> Result<(), Fault> {
        self.gather(&path.keys)?;
        let Evaluator { locals, gathered } = self.evaluator;
        let (last, leading) = gathered.split_last().ok_or(Fault::WrongType)?;
        let parent =
            leading.iter().try_fold(variable(locals, self.host, path.root), |place, key| match place {
                Value::Map(map) => map.get_mut(key),
                _ => None,
            });
        if let Some(Value::Map(map)) = parent
            && map.remove(last)
        {
            self.note_change(path.root);
        }
        Ok(())
    }

    fn note_change(&mut self, variable: Variable) {
        if matches!(variable, Operand::Own(_)) {
            self.host.changed();
        }
    }

    fn elapsed(&self, clock: Operand) -> Result<Time, Fault> {
        match *self.read(clock) {
            Value::Clock(Clock::Stopped { elapsed }) => Ok(elapsed),
            Value::Clock(Clock::Running { since }) => {
                self.host.now().nanos.checked_sub(since.nanos).map(Time::from_nanos).ok_or(Fault::Overflow)
            }
            _ => Err(Fault::WrongType),
        }
    }

    #[cold]
    fn pause(
        &mut self,
        answer: Variable,
        call: u32,
        arguments: &[Operand],
        next: usize,
    ) -> Result<Outcome, Fault> {
        self.gather(arguments)?;
        let Evaluator { locals, gathered } = core::mem::take(self.evaluator);
        Ok(Outcome::Paused(Paused { call, arguments: gathered, answer, next, locals }.into()))
    }
}

fn variable<'a>(locals: &'a mut [Value], host: &'a mut impl Host, variable: Variable) -> &'a mut Value {
    match variable {
        Operand::Local(index) => &mut locals[index as usize],
        Operand::Own(slot) => host.own_mut(slot),
        Operand::Outer { depth, slot } => host.outer_mut(depth, slot),
        Operand::Constant(_) | Operand::Argument(_) => {
            unreachable!("the compiler never writes to {variable:?}")
        }
    }
}
