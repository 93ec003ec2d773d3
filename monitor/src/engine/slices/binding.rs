//! Owned values for some of a scope's keys.

use pltrace_evaluator::Value;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::engine::rows::Key;
use crate::model::KeySet;

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Binding {
    pub bound: KeySet,
    /// One for each of the scope's keys. Those that are not bound are null.
    pub values: SmallVec<[Value; 4]>,
}

impl Binding {
    pub fn of(key: Key, all_keys: KeySet) -> Self {
        Self { bound: KeySet::default(), values: all_keys.iter().map(|_| Value::Null).collect() }.joined(key)
    }

    /// Adds the keys that it lacks.
    pub fn joined(mut self, key: Key) -> Self {
        key.bound
            .without(self.bound)
            .iter()
            .for_each(|position| self.values[position] = key.get(position).clone());
        self.bound = self.bound.with(key.bound);
        self
    }

    pub fn key(&self) -> Key<'_> {
        Key::in_order(self.bound, &self.values)
    }
}
