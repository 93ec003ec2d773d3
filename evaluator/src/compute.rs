//! Runs the code of a single expression, such as an event's `when`.

use alloc::vec::Vec;

use crate::arithmetic::readable;
use crate::{Code, Context, Effect, Evaluator, Fault, Host, Op, Outcome, Time, Value, Variable};

/// What an expression can ask for besides its arguments.
pub trait Surroundings {
    fn context(&self, name: Context) -> Value;
    fn matches(&self, regex: u32, text: &str) -> bool;
}

/// For code that [is self-contained](Code::is_self_contained).
impl Surroundings for () {
    fn context(&self, _: Context) -> Value {
        Value::Null
    }

    fn matches(&self, _: u32, _: &str) -> bool {
        false
    }
}

impl Code {
    pub fn is_self_contained(&self) -> bool {
        !self.ops.iter().any(|op| matches!(op, Op::Context { .. } | Op::Matches { .. }))
    }
}

impl Evaluator {
    /// The code reads no state, and logs its result.
    pub fn compute(
        &mut self,
        code: &Code,
        arguments: &[Value],
        surroundings: &impl Surroundings,
    ) -> Result<Value, Fault> {
        let mut host = Stateless { arguments, surroundings, result: Value::Null };
        match self.run(code, 0, &mut host) {
            Outcome::Stopped(fault) => Err(fault),
            _ => readable(&host.result).cloned(),
        }
    }
}

struct Stateless<'a, S> {
    arguments: &'a [Value],
    surroundings: &'a S,
    result: Value,
}

impl<S: Surroundings> Host for Stateless<'_, S> {
    fn argument(&self, position: u32) -> &Value {
        &self.arguments[position as usize]
    }
    fn own(&self, _: u32) -> &Value {
        &self.result
    }
    fn own_mut(&mut self, _: u32) -> &mut Value {
        &mut self.result
    }
    fn outer(&self, _: u8, _: u32) -> &Value {
        &self.result
    }
    fn outer_mut(&mut self, _: u8, _: u32) -> &mut Value {
        &mut self.result
    }
    fn now(&self) -> Time {
        Time::default()
    }
    fn context(&self, name: Context) -> Value {
        self.surroundings.context(name)
    }
    fn matches(&self, regex: u32, text: &str) -> bool {
        self.surroundings.matches(regex, text)
    }
    fn log(&mut self, result: Value) {
        self.result = result;
    }
    fn changed(&mut self) {}
    fn clock_started(&mut self, _: Variable) {}
    fn doubt(&mut self) {}
    fn violation(&mut self, _: u32, _: Value) {}
    fn notice(&mut self) {}
    fn emit(&mut self, _: u32, _: &mut Vec<Value>) {}
    fn effect(&mut self, _: Effect, _: &[Value]) {}
    fn done(&mut self) {}
}
