//! A hash table of rows, whose keys stay in the rows.
//!
//! Unlike a general table, it has each entry's hash beside it in one word. So a lookup touches one cache line,
//! that line can be fetched ahead, and growing never reads a row.

use super::rows::{NO_ROW, Row};

const EMPTY: u64 = u64::MAX;

/// Linear probing, at most half full. An entry is a hash in its high half and a row in its low.
pub(super) struct Slots {
    entries: Box<[u64]>,
    len: usize,
}

impl Default for Slots {
    fn default() -> Self {
        Self { entries: [EMPTY; 8].into(), len: 0 }
    }
}

fn entry(hash: u32, row: Row) -> u64 {
    u64::from(hash) << 32 | u64::from(row)
}

impl Slots {
    #[inline(always)]
    fn wrap(&self, position: usize) -> usize {
        position & (self.entries.len() - 1)
    }

    #[inline(always)]
    fn home(&self, entry: u64) -> usize {
        self.wrap((entry >> 32) as usize)
    }

    #[inline(always)]
    pub fn find(&self, hash: u32, is_match: impl Fn(Row) -> bool) -> Option<Row> {
        let mut position = hash as usize;
        loop {
            match self.entries[self.wrap(position)] {
                EMPTY => return None,
                entry if (entry >> 32) as u32 == hash && is_match(entry as Row) => return Some(entry as Row),
                _ => position += 1,
            }
        }
    }

    pub fn view(&self) -> SlotsView<'_> {
        SlotsView { entries: &self.entries, mask: self.entries.len() - 1 }
    }

    /// The position of `wanted` among the entries that `near` could be among.
    #[inline(always)]
    fn position_of(&self, wanted: u64, near: u64) -> usize {
        let mut position = self.home(near);
        while self.entries[position] != wanted {
            position = self.wrap(position + 1);
        }
        position
    }

    #[inline]
    pub fn insert(&mut self, hash: u32, row: Row) {
        self.len += 1;
        if 2 * self.len > self.entries.len() {
            self.grow();
        }
        self.place(entry(hash, row));
    }

    #[inline(always)]
    fn place(&mut self, entry: u64) {
        self.entries[self.position_of(EMPTY, entry)] = entry;
    }

    #[cold]
    fn grow(&mut self) {
        let larger = vec![EMPTY; 2 * self.entries.len()].into();
        std::mem::replace(&mut self.entries, larger)
            .into_iter()
            .filter(|&entry| entry != EMPTY)
            .for_each(|entry| self.place(entry));
    }

    /// `row` must be in the table.
    pub fn replace(&mut self, hash: u32, row: Row, replacement: Row) {
        self.entries[self.position_of(entry(hash, row), entry(hash, row))] = entry(hash, replacement);
    }

    /// `row` must be in the table. Later entries move back into the hole, so no tombstones pile up.
    #[inline]
    pub fn remove(&mut self, hash: u32, row: Row) {
        let mut hole = self.position_of(entry(hash, row), entry(hash, row));
        let mut position = self.wrap(hole + 1);
        while self.entries[position] != EMPTY {
            let from_home = self.wrap(position.wrapping_sub(self.home(self.entries[position])));
            if from_home >= self.wrap(position.wrapping_sub(hole)) {
                (self.entries[hole], hole) = (self.entries[position], position);
            }
            position = self.wrap(position + 1);
        }
        self.entries[hole] = EMPTY;
        self.len -= 1;
    }
}

/// What guessing needs, with one pointer less to follow.
#[derive(Clone, Copy)]
pub(super) struct SlotsView<'a> {
    entries: &'a [u64],
    mask: usize,
}

impl SlotsView<'_> {
    #[inline(always)]
    pub fn prefetch(self, hash: u32) {
        super::guess::prefetch(self.entries, hash as usize & self.mask);
    }

    /// The row of the entry with this hash if that is near its home, else nearly always none.
    /// It takes no branch on what it loads, so the processor can have many guesses in flight.
    #[inline(always)]
    pub fn guess(self, hash: u32) -> Row {
        let home = (hash as usize & self.mask).min(self.mask - 3);
        let Some(&[first, second, third, fourth]) = self.entries.get(home..home + 4) else { return NO_ROW };
        let wanted = entry(hash, 0);
        (first ^ wanted).min(second ^ wanted).min((third ^ wanted).min(fourth ^ wanted)).min(NO_ROW.into())
            as Row
    }
}
