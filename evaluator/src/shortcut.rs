//! What a thread can do about its own blocking event, without the monitor's state.
//!
//! The monitor still runs every rule. It finds the calls' answers ready, and need not be waited for unless the
//! shortcut has come to a [`Move::Wait`].

use alloc::boxed::Box;
use alloc::string::{String, ToString};
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use crate::arithmetic::{readable, truth};
use crate::{Binary, Comparison, Effect, Value};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Shortcut(pub Vec<Move>);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Move {
    If(Term, Vec<Move>, Vec<Move>),
    /// A system-side action, `deny` or `throw`.
    Act(Effect, Vec<Term>),
    Wait,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Term {
    Constant(Value),
    Argument(u32),
    /// Unless it `is_needed`, its rule may turn out to have no instance.
    Ask {
        call: u32,
        arguments: Vec<Term>,
        is_needed: bool,
    },
    Not(Box<Term>),
    All(Vec<Term>),
    Any(Vec<Term>),
    Compare(Comparison, Box<[Term; 2]>),
    Binary(Binary, Box<[Term; 2]>),
    Format(Vec<Term>),
}

/// Carries an effect out, and gives any result of a call. Nothing means that the monitor must take over.
pub type Performer<'a> = dyn FnMut(Effect, &[Value]) -> Option<Value> + 'a;

impl Shortcut {
    /// Returns whether the thread can go on without waiting.
    pub fn take(&self, arguments: &[Value], perform: &mut Performer) -> bool {
        arguments.iter().all(|argument| readable(argument).is_ok())
            && Walk { arguments, perform }.moves(&self.0).is_some()
    }
}

struct Walk<'a, 'p> {
    arguments: &'a [Value],
    perform: &'a mut Performer<'p>,
}

impl Walk<'_, '_> {
    fn moves(&mut self, moves: &[Move]) -> Option<()> {
        moves.iter().try_for_each(|next| match next {
            Move::If(test, then, otherwise) => {
                let holds = self.holds(test)?;
                self.moves(if holds { then } else { otherwise })
            }
            Move::Act(effect, arguments) => self.perform(*effect, arguments).map(drop),
            Move::Wait => None,
        })
    }

    fn values(&mut self, terms: &[Term]) -> Option<Vec<Value>> {
        terms.iter().map(|term| self.value(term)).collect()
    }

    fn perform(&mut self, effect: Effect, arguments: &[Term]) -> Option<Value> {
        let arguments = self.values(arguments)?;
        (self.perform)(effect, &arguments).filter(|result| readable(result).is_ok())
    }

    fn holds(&mut self, test: &Term) -> Option<bool> {
        truth(&self.value(test)?).ok()
    }

    /// Whether one of them is `decisive`. Those after it are skipped.
    fn has(&mut self, tests: &[Term], decisive: bool) -> Option<bool> {
        tests.iter().try_fold(false, |found, test| Some(found || self.holds(test)? == decisive))
    }

    fn value(&mut self, term: &Term) -> Option<Value> {
        Some(match term {
            Term::Constant(value) => value.clone(),
            Term::Argument(position) => self.arguments.get(*position as usize)?.clone(),
            Term::Ask { call, arguments, .. } => self.perform(Effect::Call(*call), arguments)?,
            Term::Not(test) => (!self.holds(test)?).into(),
            Term::All(tests) => (!self.has(tests, false)?).into(),
            Term::Any(tests) => self.has(tests, true)?.into(),
            Term::Compare(comparison, operands) => {
                comparison.apply(&self.value(&operands[0])?, &self.value(&operands[1])?).ok()?.into()
            }
            Term::Binary(operator, operands) => {
                operator.apply(&self.value(&operands[0])?, &self.value(&operands[1])?).ok()?
            }
            Term::Format(parts) => String::from_iter(self.values(parts)?.iter().map(Value::to_string)).into(),
        })
    }
}
