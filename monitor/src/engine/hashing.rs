//! Hashes keys. The seeds are random, since keys can come from the monitored program's users.

use std::hash::{BuildHasher, Hash, Hasher};

use foldhash::SharedSeed;
use foldhash::fast::SeedableRandomState;
use pltrace_evaluator::Value;

use super::rows::Key;
use crate::model::KeySet;

#[derive(Clone, Copy)]
pub(super) struct KeyHasher {
    seeds: [u64; 2],
}

impl Default for KeyHasher {
    fn default() -> Self {
        let random = std::hash::RandomState::new();
        Self { seeds: [0, 1].map(|number| random.hash_one(number) | 1) }
    }
}

impl KeyHasher {
    #[inline(always)]
    pub fn hash(self, key: Key) -> u32 {
        let mut state = self.start();
        for position in key.bound.iter() {
            state = state.with(key.get(position));
        }
        state.end(key.bound)
    }

    #[inline(always)]
    pub fn hash_one(self, bound: KeySet, value: &Value) -> u32 {
        self.start().with(value).end(bound)
    }

    #[inline(always)]
    fn start(self) -> State {
        State { hash: self.seeds[0], multiplier: self.seeds[1] }
    }
}

/// foldhash's own mixing step, without the buffering that doubles its cost on one or two words.
#[derive(Clone, Copy)]
struct State {
    hash: u64,
    multiplier: u64,
}

impl State {
    #[inline(always)]
    fn with(mut self, value: &Value) -> Self {
        match value {
            Value::Int(int) => self.write_i64(*int),
            _ => self.hash = self.finish_with(value),
        }
        self
    }

    #[inline(never)]
    fn finish_with(mut self, value: &Value) -> u64 {
        value.hash(&mut self);
        self.hash
    }

    #[inline(always)]
    fn end(mut self, bound: KeySet) -> u32 {
        self.write_u64(bound.0.into());
        self.hash as u32
    }
}

impl Hasher for State {
    #[inline(always)]
    fn write_u64(&mut self, word: u64) {
        let product = u128::from(self.hash ^ word) * u128::from(self.multiplier);
        self.hash = product as u64 ^ (product >> 64) as u64;
    }

    #[inline(always)]
    fn write_u32(&mut self, word: u32) {
        self.write_u64(word.into());
    }

    #[inline(never)]
    fn write(&mut self, bytes: &[u8]) {
        let seeded = SeedableRandomState::with_seed(self.multiplier, SharedSeed::global_random());
        self.write_u64(seeded.hash_one(bytes));
    }

    fn finish(&self) -> u64 {
        self.hash
    }
}
