//! Finds an event by the name that a trace gives it.

use std::hash::BuildHasher;

use foldhash::fast::FixedState;
use hashbrown::HashTable;
use pltrace_evaluator::{Printable, text_from_bytes};

use super::Batch;
use super::forms::Forms;
use crate::{EventType, Input, Spec};

pub(super) struct Names {
    pub spec: Spec,
    /// Only the spec's own names go in, so a fixed seed is safe.
    events: HashTable<EventType>,
    pub forms: Forms,
    /// Declared names that the trace has not yet spelt in another letter case.
    unmistaken: Vec<String>,
}

#[inline(always)]
fn hash(name: &[u8]) -> u64 {
    FixedState::default().hash_one(name)
}

impl Names {
    pub fn new(spec: &Spec) -> Self {
        let mut events = HashTable::new();
        for event in spec.inputs() {
            events.insert_unique(hash(event.name.as_bytes()), event.clone(), |event: &EventType| {
                hash(event.name.as_bytes())
            });
        }
        Self {
            forms: Forms::new(spec.inputs()),
            spec: spec.clone(),
            events,
            unmistaken: spec.events().map(|event| event.name.to_string()).collect(),
        }
    }

    pub fn find(&self, name: &[u8]) -> Option<&EventType> {
        self.events.find(hash(name), |event| event.name.as_bytes() == name)
    }

    /// Adds an event that the spec does not declare.
    pub fn skip(&mut self, name: &[u8], batch: &mut Batch) {
        self.warn_of_case(name, batch);
        batch.push(Input::Undeclared(batch.time));
    }

    pub fn warn_of_case(&mut self, name: &[u8], batch: &mut Batch) {
        if let Some(position) = self
            .unmistaken
            .iter()
            .position(|declared| declared.as_bytes().eq_ignore_ascii_case(name.trim_ascii()))
        {
            let (found, declared) = (text_from_bytes(name), self.unmistaken.swap_remove(position));
            batch.warn(format!(
                "the trace's `{}` events are skipped: the spec spells it `{declared}`",
                Printable(&found)
            ));
        }
    }
}

/// The position of the field or column called `name`: exactly if there is one, else in any letter case.
pub(super) fn position_of<'a>(
    name: &str,
    mut labels: impl Iterator<Item = &'a [u8]> + Clone,
) -> Option<usize> {
    let exact = labels.clone().position(|label| label == name.as_bytes());
    exact.or_else(|| labels.position(|label| label.trim_ascii().eq_ignore_ascii_case(name.as_bytes())))
}
