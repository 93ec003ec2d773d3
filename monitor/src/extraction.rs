//! How an event's arguments follow from the values that are read in a program. This serves programs whose values
//! have their types only at run time, so that `where` and `when` are expressions like those of rules.

use pltrace_evaluator::{Code, Context, Evaluator, Fault, Surroundings, Unreadable, Value};
use smol_str::SmolStr;

use crate::ast::Name;
use crate::{EventType, Span, Spec, Stamp, ValueType};

#[derive(Clone, Debug, Default)]
pub struct Extraction {
    pub reads: Vec<Read>,
    /// With how many of the first reads it needs.
    pub filter: Option<(Code, usize)>,
    /// By parameter.
    pub formulas: Vec<Formula>,
}

/// A name, and the fields and elements that lead on from it.
#[derive(Clone, Debug)]
pub struct Read {
    pub root: Name,
    pub steps: Vec<Step>,
    pub span: Span,
    /// As much as its uses show.
    pub value_type: ValueType,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    Field(SmolStr),
    Element(u32),
}

#[derive(Clone, Debug)]
pub enum Formula {
    Read(usize),
    Computed(Code),
}

struct Occasion<'a>(&'a Spec, Stamp);

impl Surroundings for Occasion<'_> {
    fn context(&self, name: Context) -> Value {
        match name {
            Context::Pid => self.1.pid.into(),
            Context::Tid => self.1.tid.into(),
            Context::Time => self.1.time.into(),
            Context::Point => 0.into(),
        }
    }

    fn matches(&self, regex: u32, text: &str) -> bool {
        self.0.model.regexes[regex as usize].is_match(text)
    }
}

impl Extraction {
    /// Whether `when` lets the event through.
    pub fn accepts(
        &self,
        read: &[Value],
        spec: &Spec,
        stamp: Stamp,
        evaluator: &mut Evaluator,
    ) -> Result<bool, Fault> {
        let Some((filter, _)) = &self.filter else { return Ok(true) };
        Ok(evaluator.compute(filter, read, &Occasion(spec, stamp))? == true.into())
    }

    #[inline]
    pub fn arguments(
        &self,
        event: &EventType,
        read: &[Value],
        (spec, stamp): (&Spec, Stamp),
        evaluator: &mut Evaluator,
    ) -> impl Iterator<Item = Value> {
        self.formulas.iter().zip(&event.parameters).map(move |(formula, parameter)| {
            let value = match formula {
                Formula::Read(position) => read[*position].clone(),
                Formula::Computed(code) => {
                    evaluator.compute(code, read, &Occasion(spec, stamp)).unwrap_or_else(|fault| {
                        Value::Unreadable(match fault {
                            Fault::Unreadable(reason) => reason,
                            Fault::WrongType => Unreadable::WrongType,
                            Fault::TextTooLong => Unreadable::TooLong,
                            Fault::Overflow | Fault::DivisionByZero => Unreadable::Memory,
                        })
                    })
                }
            };
            parameter.value_type.admit(value).unwrap_or(Value::Unreadable(Unreadable::WrongType))
        })
    }
}
