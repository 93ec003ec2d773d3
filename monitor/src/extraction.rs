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
    pub(crate) formulas: Vec<Formula>,
    /// There is no filter, and the reads are the arguments.
    pub(crate) is_plain: bool,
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
pub(crate) enum Formula {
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
    /// The read that a parameter is, unless it has to be computed.
    pub fn plain_read(&self, parameter: usize) -> Option<usize> {
        if let Formula::Read(read) = self.formulas[parameter] { Some(read) } else { None }
    }

    /// Turns the reads at the end of `values` into the event's arguments, and returns whether `when` lets it through.
    #[inline(always)]
    pub fn apply(
        &self,
        event: &EventType,
        values: &mut Vec<Value>,
        (spec, stamp): (&Spec, Stamp),
        evaluator: &mut Evaluator,
    ) -> Result<bool, Fault> {
        let start = values.len() - self.reads.len();
        if !self.is_plain && !self.compute(values, start, &Occasion(spec, stamp), evaluator)? {
            return Ok(false);
        }
        for (value, parameter) in values[start..].iter_mut().zip(&event.parameters) {
            if parameter.value_type != ValueType::Any
                && !matches!(
                    (parameter.value_type, &value),
                    (ValueType::Int | ValueType::Number, Value::Int(_))
                )
            {
                *value = parameter
                    .value_type
                    .admit(std::mem::take(value))
                    .unwrap_or(Value::Unreadable(Unreadable::WrongType));
            }
        }
        Ok(true)
    }

    fn compute(
        &self,
        values: &mut Vec<Value>,
        start: usize,
        occasion: &Occasion,
        evaluator: &mut Evaluator,
    ) -> Result<bool, Fault> {
        let reads = start..values.len();
        if let Some((filter, _)) = &self.filter
            && evaluator.compute(filter, &values[start..], occasion)? != true.into()
        {
            return Ok(false);
        }
        for formula in &self.formulas {
            values.push(match formula {
                Formula::Read(position) => values[start + position].clone(),
                Formula::Computed(code) => {
                    evaluator.compute(code, &values[reads.clone()], occasion).unwrap_or_else(unreadable)
                }
            });
        }
        values.drain(reads);
        Ok(true)
    }
}

fn unreadable(fault: Fault) -> Value {
    Value::Unreadable(match fault {
        Fault::Unreadable(reason) => reason,
        Fault::WrongType => Unreadable::WrongType,
        Fault::TextTooLong => Unreadable::TooLong,
        Fault::Overflow | Fault::DivisionByZero => Unreadable::Memory,
    })
}
