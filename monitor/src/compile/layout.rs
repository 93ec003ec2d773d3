//! Where each part of an instance lies in its row of values.

use std::ops::Range;

use pltrace_evaluator::{Map, Value};

use crate::model::{Model, ScopeKind};

/// A row holds the keys, the variables, a deadline for each timer, and then any marks.
#[derive(Debug)]
pub(crate) struct Layout {
    pub keys: usize,
    /// The row after the keys, for a new instance.
    pub initial: Vec<Value>,
    pub deadlines: Vec<Deadline>,
    /// One slot for each variable, which tells whether it, or which of its keys, has been written.
    /// Empty unless the variables could have been written before the monitor joined.
    pub marks: Range<usize>,
}

/// A slot that holds the time at which a timer is due, or null.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Deadline {
    pub timer: usize,
    pub slot: usize,
    pub clock_slot: usize,
}

impl Layout {
    pub fn new(model: &Model, id: usize, joined_late: bool) -> Self {
        let scope = &model.scopes[id];
        let keys = scope.keys.len();
        let mut initial: Vec<_> = scope.variables.iter().map(|variable| variable.initial.clone()).collect();
        let timers = model.timers.iter().enumerate().filter(|(_, timer)| timer.clock.scope == id);
        let deadlines: Vec<_> = (keys + initial.len()..)
            .zip(timers)
            .map(|(slot, (timer, declared))| Deadline {
                timer,
                slot,
                clock_slot: keys + declared.clock.index,
            })
            .collect();
        initial.resize(initial.len() + deadlines.len(), Value::Null);
        let first_mark = keys + initial.len();
        if joined_late && !matches!(scope.kind, ScopeKind::Upon(_)) {
            initial.extend(scope.variables.iter().map(|variable| match variable.initial {
                Value::Map(_) => Value::Map(Map::default()),
                _ => false.into(),
            }));
        }
        Self { keys, marks: first_mark..keys + initial.len(), initial, deadlines }
    }

    pub fn width(&self) -> usize {
        self.keys + self.initial.len()
    }

    pub fn mark(&self, variable: usize) -> Option<usize> {
        self.marks.clone().nth(variable)
    }
}
