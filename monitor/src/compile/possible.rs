//! The values that variables can come to hold, as far as constants show.

use std::collections::HashMap;

use pltrace_evaluator::{Comparison, Value};

use crate::model::{Expression, Place, Root, VariableId};

#[derive(Default)]
pub(super) struct Possible {
    /// A variable that is absent can hold anything.
    values: HashMap<VariableId, Vec<Value>, foldhash::fast::FixedState>,
    grew: bool,
}

impl Possible {
    /// From the values of a scope's variables.
    pub fn starting_at<'a>(scope: usize, state: impl Iterator<Item = &'a Value>) -> Self {
        let values =
            state.enumerate().map(|(index, value)| (VariableId { scope, index }, vec![value.clone()]));
        Self { values: values.collect(), grew: false }
    }

    /// Repeats `search` for as long as it finds nothing, and adds to what is possible.
    pub fn find<T>(&mut self, mut search: impl FnMut(&mut Self) -> Option<T>) -> Option<T> {
        loop {
            let found = search(self);
            if found.is_some() || !std::mem::take(&mut self.grew) {
                return found;
            }
        }
    }

    pub fn is_known(&self, variable: VariableId) -> bool {
        self.values.contains_key(&variable)
    }

    pub fn write(&mut self, variable: VariableId, value: &Option<Value>) {
        match (self.values.get_mut(&variable), value) {
            (None, _) => return,
            (Some(values), Some(value)) if values.contains(value) => return,
            (Some(values), Some(value)) => values.push(value.clone()),
            (Some(_), None) => drop(self.values.remove(&variable)),
        }
        self.grew = true;
    }

    pub fn is_never_true(&self, condition: &Expression) -> bool {
        let never = |operand: &Expression, comparison: Comparison, other: &Value| match operand {
            Expression::Read { place: Place { root: Root::State(variable), keys }, .. }
                if keys.is_empty() =>
            {
                self.values.get(variable).is_some_and(|values| {
                    values.iter().all(|value| comparison.apply(value, other) == Ok(false))
                })
            }
            _ => false,
        };
        match condition {
            Expression::Constant(value) => *value == false.into(),
            Expression::All(conjuncts) => conjuncts.iter().any(|conjunct| self.is_never_true(conjunct)),
            Expression::Not(operand) => never(operand, Comparison::NotEqual, &true.into()),
            Expression::Compare(comparison, operands) => {
                matches!(&operands[1], Expression::Constant(value) if never(&operands[0], *comparison, value))
            }
            operand => never(operand, Comparison::NotEqual, &false.into()),
        }
    }
}
