//! The keys that events have shown, from which the instances and their ages follow.

use std::collections::HashSet;

use pltrace_evaluator::Value;
use serde::{Deserialize, Serialize};

use super::binding::Binding;
use super::remove_under;
use crate::Indexing;
use crate::engine::rows::{Header, Key};
use crate::engine::run::Run;
use crate::engine::table::Table;
use crate::model::KeySet;

/// When a combination became complete, then when each of its parts up to then was first seen.
pub(super) type Age = (u64, Vec<u64>);

#[derive(Serialize, Deserialize)]
pub(super) struct Seen {
    all_keys: KeySet,
    /// One table for each set of keys that events show together.
    tables: Vec<(KeySet, Table)>,
}

impl Seen {
    pub fn new(shown: &[KeySet], keys: usize, indexing: Indexing) -> Self {
        let tables = shown.iter().map(|&together| (together, Table::new(keys, 0, &[], indexing))).collect();
        Self { all_keys: KeySet::first(keys), tables }
    }

    pub fn reindex(&mut self) {
        self.tables.iter_mut().for_each(|(_, table)| table.reindex());
    }

    /// Returns whether the key is new.
    #[inline(always)]
    pub fn add(&mut self, shown: usize, key: Key, run: &mut Run) -> bool {
        let is_new = self.tables[shown].1.find(key).is_none() && !self.is_combination(key);
        if is_new {
            let table = &mut self.tables[shown].1;
            let header = Header { serial: run.new_serial(), parent: 0, bound: key.bound };
            table.insert(header, |slot| if key.bound.has(slot) { key.get(slot) } else { &Value::Null });
        }
        is_new
    }

    /// Whether it is an instance that its parts have made already. Keeping those would cost their product.
    fn is_combination(&self, key: Key) -> bool {
        let parts = self.tables.iter().filter(|(keys, _)| *keys != key.bound);
        let known = parts.filter(|(keys, table)| table.find(key.on(*keys)).is_some());
        key.bound == self.all_keys
            && known.fold(KeySet::default(), |covered, (keys, _)| covered.with(*keys)) == key.bound
    }

    pub fn close(&mut self, parent: Key, run: &mut Run) {
        let having = self.tables.iter_mut().filter(|(keys, _)| keys.covers(parent.bound));
        having.for_each(|(_, table)| remove_under(table, parent, run));
    }

    /// Every instance that agrees with `partial`. Past the limit on instances, the run is stopped instead.
    pub fn completions(&mut self, partial: Binding, run: &mut Run) -> Vec<Binding> {
        let (mut complete, mut open, mut known, mut rows) =
            (Vec::new(), vec![partial], HashSet::new(), Vec::new());
        while let Some(binding) = open.pop() {
            if known.len() > run.max_instances {
                run.overrun();
                return Vec::new();
            }
            let Some(missing) = self.all_keys.without(binding.bound).iter().next() else {
                complete.push(binding);
                continue;
            };
            for (keys, table) in self.tables.iter_mut().filter(|(keys, _)| keys.has(missing)) {
                let shared = binding.key().on(*keys);
                let lookup = table.group_by(shared.bound);
                table.select(lookup, shared, &mut rows);
                table.oldest_first(&mut rows);
                let joined = rows.drain(..).rev().map(|row| binding.clone().joined(table.rows.key(row)));
                open.extend(joined.filter(|joined| known.insert(joined.clone())));
            }
        }
        complete
    }

    pub fn age(&self, instance: Key) -> Age {
        let first_seen = |(keys, table): &(KeySet, Table)| {
            Some((table.rows.header(table.find(instance.on(*keys))?).serial, *keys))
        };
        let mut parts: Vec<_> = self.tables.iter().filter_map(first_seen).collect();
        parts.sort_unstable_by_key(|&(serial, _)| serial);
        let (mut covered, mut serials) = (KeySet::default(), Vec::new());
        for (serial, keys) in parts {
            if covered != self.all_keys {
                covered = covered.with(keys);
                serials.push(serial);
            }
        }
        (serials.last().copied().unwrap_or_default(), serials)
    }
}
