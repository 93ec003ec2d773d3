//! Runs system-side bodies, by looking their classes, methods and fields up when they are first used.

pub mod members;
pub mod operands;

use alloc::collections::BTreeMap;
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use pltrace_evaluator::{Value, ValueType};

use self::members::Choices;
use self::operands::{Operand, converted};
use super::classes::Vm;
use super::jni::{Object, Slot};
use super::session::Session;
use super::threads::Scratch;
use super::values::{push_number, push_reference};
use crate::message::Kind;
use crate::protocol::{Calls, Step, Term, TimedReply};

pub type Outcome<T> = Result<T, String>;

pub struct Terms {
    /// Each with what it has turned out to mean.
    all: Vec<(Term, Choices)>,
    /// See [`Calls::own`].
    pub own: BTreeMap<u32, (usize, Option<ValueType>)>,
}

impl Terms {
    pub fn new(calls: Calls) -> Self {
        Self { all: calls.terms.into_iter().map(|term| (term, Choices::default())).collect(), own: calls.own }
    }
}

pub struct Evaluation<'a> {
    pub vm: Vm,
    pub session: &'a Session,
    pub arguments: &'a [Value],
    /// The thread waits in a hook.
    pub is_in_hook: bool,
}

impl Evaluation<'_> {
    pub fn reply(&self, term: usize, wants_identity: bool) -> TimedReply {
        let mut scratch = Scratch::default();
        let mut work = || self.vm.env.frame(|| self.push(term, wants_identity, &mut scratch));
        let (outcome, nanos) = match &self.session.pool {
            Some(pool) => pool.timed(true, work),
            None => (work(), 0),
        };
        (outcome.map(|()| (scratch.message.words, scratch.message.bytes)), nanos)
    }

    /// Adds a term's value to the message.
    pub fn push(&self, term: usize, wants_identity: bool, scratch: &mut Scratch) -> Outcome<()> {
        match self.term(term)? {
            Operand::Slot(Slot::Reference(Some(object))) | Operand::Class(object) => {
                push_reference(self.vm, &self.session.objects, (object, ""), wants_identity, scratch)
            }
            other => match other.number(self.vm) {
                Some((letter, word)) => push_number(scratch, letter, word),
                None => scratch.message.push(Kind::Null, 0),
            },
        }
        Ok(())
    }

    pub fn operand(&self, value: &Value) -> Outcome<Operand> {
        let object = match value {
            Value::Text(text) => self.vm.env.new_string(text).ok_or("there is no memory for a string")?,
            Value::Object(object) => self
                .session
                .objects
                .find(self.vm.env, object.address)
                .ok_or("an object that it was given has been collected")?,
            other => {
                return Operand::of_number(other)
                    .ok_or_else(|| format!("Java has no {} {other}", other.type_name()));
            }
        };
        Ok(Operand::Slot(Slot::Reference(Some(object))))
    }

    /// With whether it is a class, for the sake of its static members.
    fn holder(&self, term: usize, member: &str) -> Outcome<(Object, bool)> {
        match self.term(term)? {
            Operand::Class(class) => Ok((class, true)),
            Operand::Slot(Slot::Reference(Some(object))) => Ok((object, false)),
            other => Err(format!("{} has no `{member}`", other.describe(self.vm))),
        }
    }

    fn term(&self, term: usize) -> Outcome<Operand> {
        let (term, choices) = &self.session.terms.all[term];
        match term {
            Term::Supplied(position) => self.operand(&self.arguments[*position]),
            Term::Class(name) => choices.class(self.vm, || self.find_class(name)).map(Operand::Class),
            Term::OwnClass => self
                .own_class()
                .map(Operand::Class)
                .ok_or_else(|| "no method waits for it, so write the name with its class".into()),
            Term::Defined(files) => choices.class(self.vm, || self.define(files)).map(Operand::Class),
            Term::Field(holder, name) => {
                choices.read(self.vm, self.holder(*holder, name)?, &Step::Field(name.clone()))
            }
            Term::Element(array, position) => {
                let position = self
                    .term(*position)?
                    .number(self.vm)
                    .and_then(|(_, word)| word.try_into().ok())
                    .ok_or("an index is out of range")?;
                choices.read(self.vm, self.holder(*array, "[]")?, &Step::Element(position))
            }
            Term::Method(holder, name, arguments) => {
                let (holder, arguments) = (
                    self.holder(*holder, name)?,
                    arguments.iter().map(|&argument| self.term(argument)).collect::<Outcome<Vec<_>>>()?,
                );
                choices.invoke(self.vm, holder, name, &arguments)
            }
            &Term::Declared(from_last, value) => {
                Ok(match (self.term(value)?, self.own_parameter(from_last, choices)) {
                    (Operand::Whole(whole), Some(letter @ (b'B' | b'C' | b'S' | b'I' | b'J'))) => {
                        Operand::Slot(Slot::Number(letter, whole as u64))
                    }
                    (Operand::Real(real), Some(letter @ (b'F' | b'D'))) => {
                        Operand::Slot(Slot::Number(letter, real.to_bits()))
                    }
                    (other, _) => other,
                })
            }
            &Term::Convert(to, number) => {
                let (from, word) =
                    self.term(number)?.number(self.vm).ok_or("only a number can be cast to a number")?;
                Ok(Operand::Slot(converted(from, word, to)))
            }
            Term::Assign { holder, field, operator, value } => {
                let (holder, mut value) = (self.holder(*holder, field)?, self.term(*value)?);
                if let Some(operator) = operator {
                    let as_value = |operand: Operand| match operand
                        .number(self.vm)
                        .ok_or("only a number can be changed in this way")?
                    {
                        (b'F' | b'D', word) => Ok::<_, &str>(Value::from(f64::from_bits(word))),
                        (_, word) => Ok(Value::Int(word as i64)),
                    };
                    let current = choices.read(self.vm, holder, &Step::Field(field.clone()))?;
                    value = self.operand(
                        &operator
                            .apply(&as_value(current)?, &as_value(value)?)
                            .map_err(|fault| format!("{fault}"))?,
                    )?;
                }
                members::assign(self.vm, holder, field, value).map(|()| value)
            }
        }
    }
}
