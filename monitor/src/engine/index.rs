//! The fast strategy's indexes over [`Rows`]: one by all keys, and groups by some of them.

use super::hashing::KeyHasher;
use super::rows::{Key, Row, Rows};
use super::slots::Slots;
use crate::compile::Lookup;
use crate::model::KeySet;

const NONE: Row = Row::MAX;

#[derive(Default)]
pub(super) struct Index {
    hasher: KeyHasher,
    exact: Slots,
    groups: Vec<Group>,
    /// How many rows are missing from a group that they belong in, summed over the groups.
    resting: usize,
}

/// The rows that agree on some keys, as lists threaded through the rows: no list needs an allocation.
struct Group {
    keys: KeySet,
    heads: Slots,
    links: Vec<Option<Link>>,
}

#[derive(Clone, Copy)]
struct Link {
    previous: Row,
    next: Row,
}

impl Index {
    pub fn add_group(&mut self, rows: &Rows, keys: KeySet) {
        let mut group = Group { keys, heads: Slots::default(), links: Vec::new() };
        rows.live().for_each(|row| group.link(&self.hasher, rows, row));
        self.groups.push(group);
    }

    #[inline(always)]
    pub fn find(&self, rows: &Rows, key: Key) -> Option<Row> {
        self.exact.find(self.hasher.hash(key), |row| {
            key.agrees_with(rows.values(row)) && rows.header(row).bound == key.bound
        })
    }

    /// Starts fetching the entry of `key`, and returns its table and its hash.
    #[inline(always)]
    pub fn prefetch(&self, lookup: Lookup, key: Key) -> (&Slots, u32) {
        let (slots, hash) = (
            if let Lookup::Group(group) = lookup { &self.groups[group].heads } else { &self.exact },
            self.hasher.hash(key),
        );
        slots.prefetch(hash);
        (slots, hash)
    }

    #[inline(always)]
    pub fn prefetch_links(&self, row: Row) {
        self.groups.iter().for_each(|group| super::prefetch(&group.links[row as usize]));
    }

    /// Appends the rows of a group whose keys in that group are exactly `key`.
    #[inline(always)]
    pub fn members(&self, rows: &Rows, group: usize, key: Key, members: &mut Vec<Row>) {
        let group = &self.groups[group];
        let mut row =
            group.heads.find(self.hasher.hash(key), |row| group.has_key(rows, row, key)).unwrap_or(NONE);
        while let Some(Some(link)) = group.links.get(row as usize) {
            members.push(row);
            row = link.next;
        }
    }

    #[inline]
    pub fn insert(&mut self, rows: &Rows, row: Row) {
        self.exact.insert(self.hasher.hash(rows.key(row)), row);
        self.groups.iter_mut().for_each(|group| group.link(&self.hasher, rows, row));
    }

    #[inline]
    pub fn remove(&mut self, rows: &Rows, row: Row) {
        self.exact.remove(self.hasher.hash(rows.key(row)), row);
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

    fn link(&mut self, hasher: &KeyHasher, rows: &Rows, row: Row) {
        if self.links.len() <= row as usize {
            self.links.resize(row as usize + 1, None);
        }
        let key = rows.key(row).on(self.keys);
        let key_hash = hasher.hash(key);
        let link = match self.heads.find(key_hash, |head| self.has_key(rows, head, key)) {
            // Going in behind the head leaves the table alone.
            Some(head) => Link { previous: head, next: std::mem::replace(&mut self.link_of(head).next, row) },
            None => {
                self.heads.insert(key_hash, row);
                Link { previous: NONE, next: NONE }
            }
        };
        if link.next != NONE {
            self.link_of(link.next).previous = row;
        }
        self.links[row as usize] = Some(link);
    }

    /// Returns whether the row was in the group.
    fn unlink(&mut self, hasher: &KeyHasher, rows: &Rows, row: Row) -> bool {
        let Some(Link { previous, next }) = self.links[row as usize].take() else { return false };
        if next != NONE {
            self.link_of(next).previous = previous;
        }
        if previous != NONE {
            self.link_of(previous).next = next;
        } else {
            let hash = hasher.hash(rows.key(row).on(self.keys));
            if next == NONE { self.heads.remove(hash, row) } else { self.heads.replace(hash, row, next) }
        }
        true
    }

    fn link_of(&mut self, row: Row) -> &mut Link {
        self.links[row as usize].as_mut().expect("a list holds only linked rows")
    }
}
