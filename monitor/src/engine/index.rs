//! The fast strategy's indexes over [`Rows`]: one by all keys, and groups by some of them.

use std::hash::{BuildHasher, Hash, Hasher};

use foldhash::fast::RandomState;
use hashbrown::HashTable;

use super::rows::{Key, Row, Rows};
use crate::model::KeySet;

const NONE: Row = Row::MAX;

#[derive(Default)]
pub(super) struct Index {
    /// Seeded at random, since keys can come from the monitored program's users.
    hasher: RandomState,
    exact: HashTable<Row>,
    groups: Vec<Group>,
    /// How many rows are missing from a group that they belong in, summed over the groups.
    resting: usize,
}

/// The rows that agree on some keys, as lists threaded through the rows: no list needs an allocation.
struct Group {
    keys: KeySet,
    heads: HashTable<Row>,
    links: Vec<Option<Link>>,
}

#[derive(Clone, Copy)]
struct Link {
    previous: Row,
    next: Row,
}

#[inline(always)]
fn hash(hasher: &RandomState, key: Key) -> u64 {
    let mut state = hasher.build_hasher();
    key.bound.iter().for_each(|position| key.get(position).hash(&mut state));
    state.write_u32(key.bound.0);
    state.finish()
}

impl Index {
    pub fn add_group(&mut self, rows: &Rows, keys: KeySet) {
        let mut group = Group { keys, heads: HashTable::new(), links: Vec::new() };
        rows.live().for_each(|row| group.link(&self.hasher, rows, row));
        self.groups.push(group);
    }

    #[inline(always)]
    pub fn find(&self, rows: &Rows, key: Key) -> Option<Row> {
        let is_match = |&row: &Row| rows.header(row).bound == key.bound && key.agrees_with(rows.values(row));
        self.exact.find(hash(&self.hasher, key), is_match).copied()
    }

    /// Appends the rows of a group whose keys in that group are exactly `key`.
    #[inline]
    pub fn members(&self, rows: &Rows, group: usize, key: Key, members: &mut Vec<Row>) {
        let group = &self.groups[group];
        let head = group.heads.find(hash(&self.hasher, key), |&row| group.has_key(rows, row, key));
        let mut row = head.copied().unwrap_or(NONE);
        while let Some(Some(link)) = group.links.get(row as usize) {
            members.push(row);
            row = link.next;
        }
    }

    #[inline]
    pub fn insert(&mut self, rows: &Rows, row: Row) {
        let hash_of = |&row: &Row| hash(&self.hasher, rows.key(row));
        self.exact.insert_unique(hash_of(&row), row, hash_of);
        self.groups.iter_mut().for_each(|group| group.link(&self.hasher, rows, row));
    }

    #[inline]
    pub fn remove(&mut self, rows: &Rows, row: Row) {
        if let Ok(entry) = self.exact.find_entry(hash(&self.hasher, rows.key(row)), |&other| other == row) {
            entry.remove();
        }
        for group in &mut self.groups {
            self.resting -= usize::from(!group.unlink(&self.hasher, rows, row));
        }
    }

    /// Takes a row out of a group until it is woken.
    pub fn rest(&mut self, rows: &Rows, group: usize, row: Row) {
        self.resting += usize::from(self.groups[group].unlink(&self.hasher, rows, row));
    }

    #[inline(always)]
    pub fn wake(&mut self, rows: &Rows, row: Row) {
        if self.resting > 0 {
            for group in self.groups.iter_mut().filter(|group| group.links[row as usize].is_none()) {
                group.link(&self.hasher, rows, row);
                self.resting -= 1;
            }
        }
    }
}

impl Group {
    #[inline(always)]
    fn has_key(&self, rows: &Rows, row: Row, key: Key) -> bool {
        rows.header(row).bound.among(self.keys) == key.bound && key.agrees_with(rows.values(row))
    }

    fn link(&mut self, hasher: &RandomState, rows: &Rows, row: Row) {
        if self.links.len() <= row as usize {
            self.links.resize(row as usize + 1, None);
        }
        let key = rows.key(row).on(self.keys);
        let key_hash = hash(hasher, key);
        let link = match self.heads.find(key_hash, |&head| self.has_key(rows, head, key)) {
            // Going in behind the head leaves the table alone.
            Some(&head) => {
                Link { previous: head, next: std::mem::replace(&mut self.link_of(head).next, row) }
            }
            None => {
                self.heads.insert_unique(key_hash, row, |&head| hash(hasher, rows.key(head).on(self.keys)));
                Link { previous: NONE, next: NONE }
            }
        };
        if link.next != NONE {
            self.link_of(link.next).previous = row;
        }
        self.links[row as usize] = Some(link);
    }

    /// Returns whether the row was in the group.
    fn unlink(&mut self, hasher: &RandomState, rows: &Rows, row: Row) -> bool {
        let Some(Link { previous, next }) = self.links[row as usize].take() else { return false };
        if next != NONE {
            self.link_of(next).previous = previous;
        }
        if previous != NONE {
            self.link_of(previous).next = next;
        } else if let Ok(mut head) =
            self.heads.find_entry(hash(hasher, rows.key(row).on(self.keys)), |&head| head == row)
        {
            if next == NONE { _ = head.remove() } else { *head.get_mut() = next }
        }
        true
    }

    fn link_of(&mut self, row: Row) -> &mut Link {
        self.links[row as usize].as_mut().expect("a list holds only linked rows")
    }
}
