//! The fast strategy's indexes over [`Rows`]: one by all keys, and groups by some of them.

use super::group::Group;
use super::hashing::KeyHasher;
use super::rows::{Key, Row, Rows};
use super::slots::Slots;
use crate::compile::Facts;
use crate::model::KeySet;

#[derive(Default)]
pub(super) struct Index {
    pub hasher: KeyHasher,
    pub exact: Slots,
    pub groups: Vec<Group>,
    /// By row.
    pub facts: Vec<Facts>,
    /// Being alone in a list says nothing while that group also has rows that lack one of its keys.
    in_doubt: Facts,
}

impl Index {
    pub fn add_group(&mut self, rows: &Rows, keys: KeySet) {
        self.groups.push(Group::new(keys, Facts::alone(self.groups.len())));
        rows.live().for_each(|row| self.link(rows, self.groups.len() - 1, row));
    }

    #[inline(always)]
    pub fn find(&self, rows: &Rows, key: Key) -> Option<Row> {
        self.exact.find(
            self.hasher.hash(key),
            #[inline(always)]
            |row| key.agrees_with(rows.values(row)) && rows.bound(row) == key.bound,
        )
    }

    /// `row` may be any number.
    #[inline(always)]
    pub fn has_facts(&self, row: Row, wanted: Facts) -> bool {
        self.facts.get(row as usize).is_some_and(|facts| facts.without(self.in_doubt).include(wanted))
    }

    pub fn learn(&mut self, row: Row, facts: Facts) {
        self.facts[row as usize].set(facts, true);
    }

    #[inline(always)]
    pub fn insert(&mut self, rows: &Rows, row: Row) {
        let new = Facts::LIVE.and(Facts::AWAKE);
        match self.facts.get_mut(row as usize) {
            Some(facts) => *facts = new,
            None => self.facts.push(new),
        }
        self.exact.insert(self.hasher.hash(rows.key(row)), row);
        (0..self.groups.len()).for_each(|group| self.link(rows, group, row));
    }

    #[inline(always)]
    pub fn remove(&mut self, rows: &Rows, row: Row) {
        self.exact.remove(self.hasher.hash(rows.key(row)), row);
        (0..self.groups.len()).for_each(|group| self.rest(rows, group, row));
        self.facts[row as usize] = Facts::NONE;
    }

    #[inline(never)]
    fn link(&mut self, rows: &Rows, group: usize, row: Row) {
        let group = &mut self.groups[group];
        group.link(self.hasher, rows, &mut self.facts, row);
        self.in_doubt.set(group.alone, group.has_broad_rows());
    }

    /// Takes a row out of a group until it is woken.
    #[inline(never)]
    pub fn rest(&mut self, rows: &Rows, group: usize, row: Row) {
        let group = &mut self.groups[group];
        group.unlink(self.hasher, rows, &mut self.facts, row);
        self.in_doubt.set(group.alone, group.has_broad_rows());
        self.facts[row as usize].set(Facts::AWAKE, false);
    }

    #[inline(never)]
    pub fn wake(&mut self, rows: &Rows, row: Row) {
        (0..self.groups.len()).for_each(|group| self.link(rows, group, row));
        self.learn(row, Facts::AWAKE);
    }
}
