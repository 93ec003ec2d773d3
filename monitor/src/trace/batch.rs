//! A run of inputs, kept in two flat arrays.

use pltrace_evaluator::{Time, Value};

use crate::{Event, EventId, Input, Stamp};

/// Enough for [`Monitor::expect`](crate::Monitor::expect) to overlap cache misses, few enough to stay in cache.
const CAPACITY: usize = 256;

#[derive(Default)]
pub struct Batch {
    entries: Vec<Entry>,
    /// Reused from batch to batch; only the first `used` belong to this one.
    arguments: Vec<Value>,
    used: usize,
    warnings: Vec<String>,
    /// The time of the last input. One without a stamp keeps it.
    pub(super) time: Time,
}

enum Entry {
    Event { id: EventId, arguments: [u32; 2], stamp: Stamp },
    Other(Input<'static>),
}

impl Batch {
    #[inline]
    pub fn inputs(&self) -> impl Iterator<Item = Input<'_>> {
        self.entries.iter().map(|entry| match *entry {
            Entry::Event { id, arguments: [start, end], stamp } => {
                Input::Event(Event { id, arguments: &self.arguments[start as usize..end as usize], stamp })
            }
            Entry::Other(input) => input,
        })
    }

    /// What the reader noticed that may make the verdict differ from the one intended.
    pub fn warnings(&self) -> impl Iterator<Item = &str> {
        self.warnings.iter().map(String::as_str)
    }

    pub(super) fn clear(&mut self) {
        self.entries.clear();
        self.warnings.clear();
        self.used = 0;
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.warnings.is_empty()
    }

    #[inline(always)]
    pub(super) fn has_room(&self) -> bool {
        self.entries.len() < CAPACITY
    }

    /// The places for the next event's arguments.
    #[inline(always)]
    pub(super) fn arguments(&mut self, count: usize) -> &mut [Value] {
        if self.arguments.len() < self.used + count {
            self.arguments.resize(self.used + count, Value::Null);
        }
        &mut self.arguments[self.used..][..count]
    }

    /// Adds the event whose `count` arguments have been filled in.
    #[inline(always)]
    pub(super) fn push_event(&mut self, id: EventId, count: usize, [pid, tid]: [u32; 2]) {
        let arguments = [self.used as u32, (self.used + count) as u32];
        self.entries.push(Entry::Event { id, arguments, stamp: Stamp { time: self.time, pid, tid } });
        self.used += count;
    }

    pub(super) fn push(&mut self, input: Input<'static>) {
        self.entries.push(Entry::Other(input));
    }

    pub(super) fn warn(&mut self, warning: String) {
        self.warnings.push(warning);
    }
}
