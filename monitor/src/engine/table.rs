//! A scope's instances, found by whichever strategy the monitor was given.

use pltrace_evaluator::Value;
use serde::{Deserialize, Serialize};

use super::history::History;
use super::index::Index;
use super::rows::{Header, Key, Row, Rows};
use crate::Indexing;
use crate::compile::{Facts, Lane, Lookup};
use crate::model::KeySet;

#[derive(Serialize, Deserialize)]
pub(super) struct Table {
    pub rows: Rows,
    pub history: History,
    groups: Vec<KeySet>,
    /// Rows can rest from the groups that it was made with, so only later ones serve other lookups.
    planned_groups: usize,
    /// The plain strategy leaves it empty, and looks at every row.
    #[serde(skip)]
    pub index: Index,
    is_plain: bool,
}

impl Table {
    pub fn new(width: usize, history_width: usize, groups: &[KeySet], indexing: Indexing) -> Self {
        let (index, is_plain) = (Index::default(), indexing == Indexing::Plain);
        let mut table = Self {
            rows: Rows::new(width),
            history: History::new(history_width),

            groups: Vec::new(),
            planned_groups: groups.len(),
            index,
            is_plain,
        };
        groups.iter().for_each(|&keys| _ = table.add_group(keys));
        table
    }

    /// A checkpoint has no index, since each monitor seeds its own hashes.
    pub fn reindex(&mut self) {
        if !self.is_plain {
            self.index.facts = vec![Facts::NONE; self.rows.end() as usize];
            self.rows.live().for_each(|row| self.index.insert(&self.rows, row));
            self.groups.iter().for_each(|&keys| self.index.add_group(&self.rows, keys));
        }
    }

    fn add_group(&mut self, keys: KeySet) -> usize {
        if !self.is_plain {
            self.index.add_group(&self.rows, keys);
        }
        self.groups.push(keys);
        self.groups.len() - 1
    }

    /// The group by `keys`, which is built on first use.
    pub fn group_by(&mut self, keys: KeySet) -> Lookup {
        Lookup::Group(
            (self.planned_groups..self.groups.len())
                .find(|&group| self.groups[group] == keys)
                .unwrap_or_else(|| self.add_group(keys)),
        )
    }

    #[inline(always)]
    pub fn find(&self, key: Key) -> Option<Row> {
        match self.is_plain {
            false => self.index.find(&self.rows, key),
            true => self.scan(KeySet(u32::MAX), key).first().copied(),
        }
    }

    /// The row with all of an event's keys, or the first of the only list that concerns it.
    #[inline(always)]
    pub fn first(&self, lane: &Lane, arguments: &[Value]) -> Option<Row> {
        let key = Key::in_arguments(&lane.keys, arguments);
        match lane.group.map(|group| &self.index.groups[group]) {
            Some(group) if group.has_broad_rows() => None,
            Some(group) => group.head(self.index.hasher.hash(key), &self.rows, key),
            None => self.index.find(&self.rows, key),
        }
    }

    /// Appends the rows that `key` selects, in no particular order.
    #[inline(always)]
    pub fn select(&self, lookup: Lookup, key: Key, selected: &mut Vec<Row>) {
        match (lookup, self.is_plain) {
            (Lookup::Exact, _) => selected.extend(self.find(key)),
            (Lookup::Group(group), false) => {
                let group = &self.index.groups[group];
                let head = group.head(self.index.hasher.hash(key), &self.rows, key);
                selected.extend(std::iter::successors(head, |&row| group.next(row)));
            }
            (Lookup::Group(group), true) => selected.extend(self.scan(self.groups[group], key)),
            (Lookup::All, _) => selected.extend(self.rows.live()),
        }
    }

    /// Whether any of them passes a test.
    pub fn any(&self, lookup: Lookup, key: Key, passes: impl FnMut(Row) -> bool) -> bool {
        let mut selected = Vec::new();
        self.select(lookup, key, &mut selected);
        selected.into_iter().any(passes)
    }

    /// [`Self::select`] for keys that no rule need look up by. `keys` is how many the scope has.
    pub fn select_any(&mut self, key: Key, keys: usize, selected: &mut Vec<Row>) {
        let lookup = if key.bound == KeySet::first(keys) { Lookup::Exact } else { self.group_by(key.bound) };
        self.select(lookup, key, selected);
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

    #[inline(always)]
    pub fn insert<'a>(&mut self, header: Header, value: impl Fn(usize) -> &'a Value) -> Row {
        let row = self.rows.add(header, value);
        self.register(row);
        row
    }

    /// Adds a copy of the header's parent, which is a row of this table, with more keys.
    pub fn insert_copy(&mut self, header: Header, key: Key) -> Row {
        let row = self.rows.add_copy(header, header.parent);
        key.bound.iter().for_each(|slot| self.rows.values_mut(row)[slot].assign(key.get(slot)));
        self.register(row);
        self.history.copy(header.parent, row);
        row
    }

    #[inline(always)]
    fn register(&mut self, row: Row) {
        self.history.clear(row);
        if !self.is_plain {
            self.index.insert(&self.rows, row);
        }
    }

    #[inline(always)]
    pub fn remove(&mut self, row: Row) {
        if !self.is_plain {
            self.index.remove(&self.rows, row);
        }

        self.rows.remove(row);
    }

    /// Keeps a group's event from a row that it cannot affect, until the row changes.
    pub fn rest(&mut self, group: usize, row: Row) {
        if !self.is_plain {
            self.index.rest(&self.rows, group, row);
        }
    }

    /// Must follow every change to a row's state.
    #[inline(always)]
    pub fn wake(&mut self, row: Row) {
        self.wake_if(true, row);
    }

    /// Whether a row has changed is hard to predict, so that is asked last.
    #[inline(always)]
    pub fn wake_if(&mut self, has_changed: bool, row: Row) {
        if !self.index.has_facts(row, Facts::AWAKE) && !self.is_plain && has_changed {
            self.index.wake(&self.rows, row);
        }
    }
}
