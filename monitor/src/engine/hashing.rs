//! Hashes keys. The seeds are random, since keys can come from the monitored program's users.

use std::hash::{BuildHasher, Hash, Hasher};

use foldhash::fast::RandomState;

use super::rows::Key;

pub(super) struct KeyHasher {
    for_text: RandomState,
    seeds: [u64; 2],
}

impl Default for KeyHasher {
    fn default() -> Self {
        let random = std::hash::RandomState::new();
        Self { for_text: RandomState::default(), seeds: [0, 1].map(|number| random.hash_one(number) | 1) }
    }
}

impl KeyHasher {
    #[inline(always)]
    pub fn hash(&self, key: Key) -> u32 {
        let mut state = State { hasher: self, hash: self.seeds[0] };
        for position in key.bound.iter() {
            key.get(position).hash(&mut state);
        }
        state.write_u64(key.bound.0.into());
        state.hash as u32
    }
}

/// foldhash's own mixing step, without the buffering that doubles its cost on one or two words.
struct State<'a> {
    hasher: &'a KeyHasher,
    hash: u64,
}

impl Hasher for State<'_> {
    #[inline(always)]
    fn write_u64(&mut self, word: u64) {
        let product = u128::from(self.hash ^ word) * u128::from(self.hasher.seeds[1]);
        self.hash = product as u64 ^ (product >> 64) as u64;
    }

    #[inline(always)]
    fn write_u8(&mut self, byte: u8) {
        self.write_u64(byte.into());
    }

    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        self.write_u64(self.hasher.for_text.hash_one(bytes));
    }

    fn finish(&self) -> u64 {
        self.hash
    }
}
