//! Guesses the rows of a batch's events and starts to fetch them, so that their cache misses overlap.

use pltrace_evaluator::Value;

use super::hashing::KeyHasher;
use super::rows::{Key, Row};
use super::slots::SlotsView;
use super::table::Table;
use crate::compile::Lane;
use crate::model::KeySet;
use crate::trace::Batch;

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
}

impl<'a> Guesser<'a> {
    pub fn new(lane: &'a Lane, table: &'a Table) -> Self {
        let (values, width) = table.rows.all_values();
        Self {
            lane,
            table,
            only_key: lane.only_key.map_or(u32::MAX as usize, |(position, _)| position),
            bound: lane.keys.named,
            hasher: table.index.hasher,
            slots: lane.group.map_or(&table.index.exact, |group| &table.index.groups[group].heads).view(),
            values,
            width,
        }
    }

    #[inline(never)]
    fn hash_keys(&self, arguments: &[Value]) -> u32 {
        self.hasher.hash(Key::in_arguments(&self.lane.keys, arguments))
    }
}

/// `guessers` are by event.
pub(super) fn guess_rows(batch: &Batch, guessers: &[Option<Guesser>], guesses: &mut [Row]) {
    hash(batch, guessers, guesses);
    look_up(batch, guessers, guesses);
    if guessers.iter().flatten().any(|guesser| guesser.table.rows.len() > SMALL_TABLE) {
        fetch_the_rest(batch, guessers, guesses);
    }
}

#[inline(never)]
fn hash(batch: &Batch, guessers: &[Option<Guesser>], hashes: &mut [u32]) {
    let arguments = batch.all_arguments();
    for (entry, hash) in batch.entries().iter().zip(hashes) {
        let Some(Some(guesser)) = guessers.get(entry.kind as usize) else { continue };
        *hash = match arguments.get(entry.start + guesser.only_key) {
            Some(value) => guesser.hasher.hash_one(guesser.bound, value),
            None => guesser.hash_keys(&arguments[entry.start..]),
        };
        guesser.slots.prefetch(*hash);
    }
}

/// Replaces each hash by a row.
#[inline(never)]
fn look_up(batch: &Batch, guessers: &[Option<Guesser>], guesses: &mut [u32]) {
    for (entry, guess) in batch.entries().iter().zip(guesses) {
        let Some(Some(guesser)) = guessers.get(entry.kind as usize) else { continue };
        *guess = guesser.slots.guess(*guess);
        let start = *guess as usize * guesser.width;
        if let Some(row @ [first, ..]) = guesser.values.get(start..start + guesser.width) {
            prefetch(std::slice::from_ref(first), 0);
            prefetch(row, row.len() - 1);
        }
    }
}

#[inline(never)]
fn fetch_the_rest(batch: &Batch, guessers: &[Option<Guesser>], guesses: &[Row]) {
    for (entry, &row) in batch.entries().iter().zip(guesses) {
        let Some(Some(Guesser { table, .. })) = guessers.get(entry.kind as usize) else {
            continue;
        };

        prefetch(&table.index.facts, row as usize);
        table.history.prefetch(row);
    }
}

#[inline(always)]
pub(super) fn prefetch<T>(items: &[T], position: usize) {
    #[cfg(target_arch = "x86_64")]
    items.get(position).into_iter().for_each(safe_arch::prefetch_t0);
}
