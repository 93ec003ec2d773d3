//! The rows that agree on some keys, as lists threaded through the rows: no list needs an allocation.

use super::hashing::KeyHasher;
use super::rows::{Key, NO_ROW, Row, Rows};
use super::slots::Slots;
use crate::compile::Facts;
use crate::model::KeySet;

pub(super) struct Group {
    keys: KeySet,
    /// The fact that it keeps up to date.
    pub alone: Facts,
    pub heads: Slots,
    links: Vec<Link>,
    /// How many of the rows in its lists lack one of its keys.
    broad: usize,
}

#[derive(Clone, Copy, PartialEq)]
struct Link {
    previous: Row,
    next: Row,
}

/// No list has a loop.
const UNLINKED: Link = Link { previous: 0, next: 0 };
const ALONE: Link = Link { previous: NO_ROW, next: NO_ROW };

impl Group {
    pub fn new(keys: KeySet, alone: Facts) -> Self {
        Self { keys, alone, heads: Slots::default(), links: Vec::new(), broad: 0 }
    }

    /// Whether an event can concern more lists than the one with exactly its keys.
    #[inline(always)]
    pub fn has_broad_rows(&self) -> bool {
        self.broad > 0
    }

    /// The first of the rows whose keys in this group are exactly `key`.
    #[inline(always)]
    pub fn head(&self, hash: u32, rows: &Rows, key: Key) -> Option<Row> {
        self.heads.find(
            hash,
            #[inline(always)]
            |row| key.agrees_with(rows.values(row)) && rows.bound(row).among(self.keys) == key.bound,
        )
    }

    #[inline(always)]
    pub fn next(&self, row: Row) -> Option<Row> {
        Some(self.links[row as usize].next).filter(|&next| next != NO_ROW)
    }

    /// Does nothing to a row that is in the group.
    #[inline(always)]
    pub fn link(&mut self, hasher: KeyHasher, rows: &Rows, facts: &mut [Facts], row: Row) {
        if self.links.len() <= row as usize {
            self.links.resize(row as usize + 1, UNLINKED);
        } else if self.links[row as usize] != UNLINKED {
            return;
        }
        let key = rows.key(row).on(self.keys);
        self.broad += usize::from(key.bound != self.keys);
        let hash = hasher.hash(key);
        let Some(head) = self.head(hash, rows, key) else {
            self.heads.insert(hash, row);
            return self.change(row, facts, |link| *link = ALONE);
        };
        // Going in behind the head leaves the table alone.
        let next = self.links[head as usize].next;
        self.change(row, facts, |link| *link = Link { previous: head, next });
        self.change(head, facts, |link| link.next = row);
        self.change(next, facts, |link| link.previous = row);
    }

    /// Does nothing to a row that is not in the group.
    #[inline(always)]
    pub fn unlink(&mut self, hasher: KeyHasher, rows: &Rows, facts: &mut [Facts], row: Row) {
        let link @ Link { previous, next } = self.links[row as usize];
        if link == UNLINKED {
            return;
        }
        if self.has_broad_rows() {
            self.broad -= usize::from(!rows.bound(row).covers(self.keys));
        }
        self.change(row, facts, |link| *link = UNLINKED);
        self.change(next, facts, |link| link.previous = previous);
        self.change(previous, facts, |link| link.next = next);
        if previous == NO_ROW {
            let hash = hasher.hash(rows.key(row).on(self.keys));
            if next == NO_ROW { self.heads.remove(hash, row) } else { self.heads.replace(hash, row, next) }
        }
    }

    /// `row` may be no row.
    #[inline(always)]
    fn change(&mut self, row: Row, facts: &mut [Facts], change: impl FnOnce(&mut Link)) {
        if let Some(link) = self.links.get_mut(row as usize) {
            change(link);
            facts[row as usize].set(self.alone, *link == ALONE);
        }
    }
}
