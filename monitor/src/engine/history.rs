//! Each instance's last events.

use pltrace_evaluator::Value;

use super::rows::Row;
use crate::compile::Program;
use crate::{PastEvent, Stamp};

pub(super) const DEPTH: usize = 8;

/// A ring for each row. It is stored by position in the ring, so rows with few events cost little.
pub(super) struct History {
    width: usize,
    /// How many events each row has had; once the ring is full, it counts from `DEPTH` to twice that.
    counts: Vec<u8>,
    layers: [Layer; DEPTH],
}

#[derive(Default)]
struct Layer {
    entries: Vec<Entry>,
    arguments: Vec<Value>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Entry {
    pub index: u64,
    pub stamp: Stamp,
    pub shape: u32,
}

pub(super) struct Place<'a> {
    entry: &'a mut Entry,
    count: &'a mut u8,
}

impl Place<'_> {
    #[inline(always)]
    pub fn fill(self, entry: Entry) {
        *self.count = ((*self.count + 1) | (*self.count & DEPTH as u8)) % (2 * DEPTH as u8);
        *self.entry = entry;
    }
}

impl History {
    pub fn new(width: usize) -> Self {
        Self { width, counts: Vec::new(), layers: Default::default() }
    }

    #[inline]
    pub fn clear(&mut self, row: Row) {
        match self.counts.get_mut(row as usize) {
            Some(count) => *count = 0,
            None => self.counts.resize(row as usize + 1, 0),
        }
    }

    #[inline(always)]
    pub fn record(&mut self, row: Row, entry: Entry, stored: &[usize], arguments: &[Value]) {
        let layer = self.push(row, entry);
        if !stored.is_empty() {
            self.store(layer, row, stored, arguments);
        }
    }

    #[inline(never)]
    fn store(&mut self, layer: usize, row: Row, stored: &[usize], arguments: &[Value]) {
        let places = &mut self.layers[layer % DEPTH].arguments[row as usize * self.width..];
        for (place, &position) in places.iter_mut().zip(stored) {
            place.assign(&arguments[position]);
        }
    }

    /// Returns the entry's layer.
    #[inline(always)]
    fn push(&mut self, row: Row, entry: Entry) -> usize {
        let layer = usize::from(self.counts[row as usize]) % DEPTH;
        if self.layers[layer].entries.len() <= row as usize {
            self.layers[layer].grow(row as usize + 1, self.width);
        }
        self.next_place(row).into_iter().for_each(|place| place.fill(entry));
        layer
    }

    /// The place for a row's next event, unless that needs more memory.
    #[inline(always)]
    pub fn next_place(&mut self, row: Row) -> Option<Place<'_>> {
        let count = self.counts.get_mut(row as usize)?;
        Some(Place { entry: self.layers[usize::from(*count) % DEPTH].entries.get_mut(row as usize)?, count })
    }

    #[inline(always)]
    pub fn prefetch_count(&self, row: Row) {
        super::guess::prefetch(&self.counts, row as usize);
    }

    #[inline(always)]
    pub fn prefetch_place(&self, row: Row) {
        let layer =
            &self.layers[self.counts.get(row as usize).map_or(0, |&count| usize::from(count) % DEPTH)];
        super::guess::prefetch(&layer.entries, row as usize);
        if self.width > 0 {
            super::guess::prefetch(&layer.arguments, row as usize * self.width);
        }
    }

    /// The layers that hold a row's events, oldest first.
    fn layers_of(&self, row: Row) -> impl DoubleEndedIterator<Item = usize> + use<> {
        let count = usize::from(self.counts[row as usize]);
        (count.saturating_sub(DEPTH)..count).map(|position| position % DEPTH)
    }

    pub fn last_index(&self, row: Row) -> u64 {
        self.layers_of(row).next_back().map_or(0, |layer| self.layers[layer].entries[row as usize].index)
    }

    pub fn copy(&mut self, from: Row, to: Row) {
        for layer in self.layers_of(from) {
            let Layer { entries, arguments } = &self.layers[layer];
            let (entry, stored) =
                (entries[from as usize], arguments[from as usize * self.width..][..self.width].to_vec());
            let layer = self.push(to, entry);
            self.layers[layer].arguments[to as usize * self.width..][..self.width].clone_from_slice(&stored);
        }
    }

    pub fn events(&self, row: Row, program: &Program, keys: &[Value]) -> Vec<PastEvent> {
        let event = |layer: usize| {
            let entry = self.layers[layer].entries[row as usize];
            let shape = &program.shapes[entry.shape as usize];
            let event = &program.model.events[shape.event.index()];
            let mut arguments = vec![Value::Null; event.parameters.len()];
            shape
                .keys
                .named
                .iter()
                .for_each(|key| arguments[usize::from(shape.keys.arguments[key])] = keys[key].clone());
            let stored = &self.layers[layer].arguments[row as usize * self.width..];
            shape
                .stored
                .iter()
                .zip(stored)
                .for_each(|(&position, value)| arguments[position] = value.clone());
            PastEvent::new(event, &arguments, entry.index, entry.stamp)
        };
        self.layers_of(row).map(event).collect()
    }
}

impl Layer {
    #[cold]
    fn grow(&mut self, rows: usize, width: usize) {
        let rows = rows.next_multiple_of(64);
        self.entries.resize(rows, Entry::default());
        self.arguments.resize(rows * width, Value::Null);
    }
}
