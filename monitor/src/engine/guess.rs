//! Guesses the rows of a batch's events and starts to fetch them, so that their cache misses overlap.

use pltrace_evaluator::Value;

use super::hashing::KeyHasher;
use super::rows::{Key, Row};
use super::slots::SlotsView;
use super::table::Table;
use crate::compile::Lane;
use crate::model::KeySet;
use crate::trace::{Batch, Entry};

/// Up to this many rows, only their values are worth fetching ahead.
const SMALL_TABLE: usize = 1 << 15;

/// Guesses for one kind of event.
pub(super) struct Guesser<'a> {
    lane: &'a Lane,
    table: &'a Table,
    /// The position of the only key among the arguments, or one far beyond them.
    only_key: usize,
    bound: KeySet,
    hasher: KeyHasher,
    slots: SlotsView<'a>,
    values: &'a [Value],
    width: usize,
    last_slot: usize,
}

/// `guessers` are by event.
pub(super) fn guess_rows(batch: &Batch, guessers: &[Option<Guesser>], guesses: &mut [Row]) {
    let arguments = batch.all_arguments();
    pass(batch, guessers, guesses, |guesser, entry, _| {
        let hash = guesser.hash(entry, arguments);
        guesser.slots.prefetch(hash);
        hash
    });
    if guessers.iter().flatten().all(|guesser| guesser.table.rows.len() <= SMALL_TABLE) {
        return pass(batch, guessers, guesses, |guesser, _, hash| guesser.row(hash));
    }
    pass(batch, guessers, guesses, |guesser, _, hash| {
        let row = guesser.row(hash);
        prefetch(&guesser.table.index.facts, row as usize);
        guesser.table.history.prefetch_count(row);
        row
    });
    pass(batch, guessers, guesses, |guesser, _, row| {
        guesser.table.history.prefetch_place(row);
        row
    });
}

#[inline(never)]
fn pass(
    batch: &Batch,
    guessers: &[Option<Guesser>],
    numbers: &mut [u32],
    step: impl Fn(&Guesser, &Entry, u32) -> u32,
) {
    for (entry, number) in batch.entries().iter().zip(numbers) {
        if let Some(Some(guesser)) = guessers.get(entry.kind as usize) {
            *number = step(guesser, entry, *number);
        }
    }
}

impl<'a> Guesser<'a> {
    pub fn new(lane: &'a Lane, table: &'a Table) -> Self {
        let ((values, width), index) = (table.rows.all_values(), &table.index);
        Self {
            lane,
            table,
            only_key: lane.only_key.map_or(u32::MAX as usize, |(position, _)| position),
            bound: lane.keys.named,
            hasher: index.hasher,
            slots: lane.group.map_or(&index.exact, |group| &index.groups[group].heads).view(),
            values,
            width,
            last_slot: width.saturating_sub(1),
        }
    }

    #[inline(always)]
    fn hash(&self, entry: &Entry, arguments: &[Value]) -> u32 {
        match arguments.get(entry.start + self.only_key) {
            Some(key @ Value::Int(_)) => self.hasher.hash_one(self.bound, key),
            _ => self.hash_any(&arguments[entry.start..]),
        }
    }

    #[inline(never)]
    fn hash_any(&self, arguments: &[Value]) -> u32 {
        self.hasher.hash(Key::in_arguments(&self.lane.keys, arguments))
    }

    #[inline(always)]
    fn row(&self, hash: u32) -> Row {
        let row = self.slots.guess(hash);
        let start = row as usize * self.width;
        prefetch(self.values, start);
        prefetch(self.values, start + self.last_slot);
        row
    }
}

#[inline(always)]
pub(super) fn prefetch<T>(items: &[T], position: usize) {
    #[cfg(target_arch = "x86_64")]
    items.get(position).into_iter().for_each(safe_arch::prefetch_t0);
}
