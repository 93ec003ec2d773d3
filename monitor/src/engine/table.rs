//! A scope's instances, found by whichever strategy the monitor was given.

use pltrace_evaluator::Value;

use super::history::History;
use super::index::Index;
use super::rows::{Header, Key, Row, Rows};
use super::slots::Slots;
use crate::Indexing;
use crate::compile::Lookup;
use crate::model::KeySet;

pub(super) struct Table {
    pub rows: Rows,
    pub history: History,
    groups: Vec<KeySet>,
    /// The plain strategy has none, and looks at every row.
    index: Option<Index>,
}

/// A lookup that is about to be made: its hash table and its hash.
pub(super) struct Hint<'a> {
    table: &'a Table,
    entry: Option<(&'a Slots, u32)>,
}

impl Hint<'_> {
    #[inline(always)]
    pub fn prefetch_row(&self) {
        // The first entry with the hash is nearly always the right one.
        if let Some(row) = self.entry.and_then(|(slots, hash)| slots.find(hash, |_| true)) {
            self.table.rows.prefetch(row);
            self.table.history.prefetch(row);
            self.table.index.iter().for_each(|index| index.prefetch_links(row));
        }
    }
}

impl Table {
    pub fn new(width: usize, history_width: usize, groups: &[KeySet], indexing: Indexing) -> Self {
        let index = (indexing == Indexing::Fast).then(Index::default);
        let mut table =
            Self { rows: Rows::new(width), history: History::new(history_width), groups: Vec::new(), index };
        groups.iter().for_each(|&keys| _ = table.add_group(keys));
        table
    }

    fn add_group(&mut self, keys: KeySet) -> usize {
        self.index.iter_mut().for_each(|index| index.add_group(&self.rows, keys));
        self.groups.push(keys);
        self.groups.len() - 1
    }

    /// The group by `keys`, which is built on first use.
    pub fn group_by(&mut self, keys: KeySet) -> Lookup {
        Lookup::Group(
            self.groups.iter().position(|&known| known == keys).unwrap_or_else(|| self.add_group(keys)),
        )
    }

    #[inline(always)]
    pub fn find(&self, key: Key) -> Option<Row> {
        match &self.index {
            Some(index) => index.find(&self.rows, key),
            None => self.scan(KeySet(u32::MAX), key).first().copied(),
        }
    }

    /// The first of two steps that bring a key's row into the cache. [`Hint::prefetch_row`] is the second.
    #[inline(always)]
    pub fn prefetch_entry(&self, lookup: Lookup, key: Key) -> Hint<'_> {
        Hint { table: self, entry: self.index.as_ref().map(|index| index.prefetch(lookup, key)) }
    }

    /// Appends the rows that `key` selects, in no particular order.
    #[inline(always)]
    pub fn select(&self, lookup: Lookup, key: Key, selected: &mut Vec<Row>) {
        match (lookup, &self.index) {
            (Lookup::Exact, _) => selected.extend(self.find(key)),
            (Lookup::Group(group), Some(index)) => index.members(&self.rows, group, key, selected),
            (Lookup::Group(group), None) => selected.extend(self.scan(self.groups[group], key)),
            (Lookup::All, _) => selected.extend(self.rows.live()),
        }
    }

    #[cold]
    fn scan(&self, keys: KeySet, key: Key) -> Vec<Row> {
        let rows = &self.rows;
        rows.live()
            .filter(move |&row| {
                rows.header(row).bound.among(keys) == key.bound && key.agrees_with(rows.values(row))
            })
            .collect()
    }

    #[inline(always)]
    pub fn oldest_first(&self, rows: &mut Vec<Row>) {
        if rows.len() > 1 {
            rows.sort_unstable_by_key(|&row| self.rows.header(row).serial);
            rows.dedup();
        }
    }

    #[inline]
    pub fn insert<'a>(&mut self, header: Header, value: impl Fn(usize) -> &'a Value) -> Row {
        let row = self.rows.add(header, value);
        self.history.clear(row);
        if let Some(index) = &mut self.index {
            index.insert(&self.rows, row);
        }
        row
    }

    #[inline]
    pub fn remove(&mut self, row: Row) {
        if let Some(index) = &mut self.index {
            index.remove(&self.rows, row);
        }
        self.rows.remove(row);
    }

    /// Keeps a group's event from a row that it cannot affect, until the row changes.
    pub fn rest(&mut self, group: usize, row: Row) {
        self.index.iter_mut().for_each(|index| index.rest(&self.rows, group, row));
    }

    /// Must follow every change to a row's state.
    #[inline(always)]
    pub fn wake(&mut self, row: Row) {
        if let Some(index) = &mut self.index {
            index.wake(&self.rows, row);
        }
    }
}
