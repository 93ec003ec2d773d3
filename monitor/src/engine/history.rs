//! Each instance's last events, in as few words as they need: writing them is most of an event's cache misses.
//!
//! An entry is a mark, then a word for each of its first arguments, then the time and the ids if any entry has had them.

use pltrace_evaluator::{Time, Value};
use serde::{Deserialize, Serialize};

use super::rows::Row;
use crate::compile::Program;
use crate::{PastEvent, Stamp};

pub(super) const DEPTH: usize = 8;

/// A mark has the shape, then a bit for each argument that is an int in its own word, then the low bits of the index.
const SHAPE_BITS: usize = 23;
const PACKED: usize = 2;
const INDEX_SHIFT: usize = SHAPE_BITS + PACKED;

/// A ring for each row. It is stored by position in the ring, so rows with few events cost little.
#[derive(Serialize, Deserialize)]
pub(super) struct History {
    /// The most arguments that an entry has.
    width: usize,
    stride: usize,
    /// For each of a stamp's two words, the bits that entries have no room for.
    unkept: [u64; 2],
    /// How many events each row has had; once the ring is full, it counts from `DEPTH` to twice that.
    counts: Vec<u8>,
    layers: [Layer; DEPTH],
}

#[derive(Default, Serialize, Deserialize)]
struct Layer {
    words: Vec<u64>,
    /// Those that are not in words. It grows only when there is one.
    arguments: Vec<Value>,
}

#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub index: u64,
    pub stamp: Stamp,
    pub shape: u32,
}

pub(super) struct Place<'a> {
    words: &'a mut [u64],
    count: &'a mut u8,
    unkept: [u64; 2],
}

#[inline(always)]
fn words_of(stamp: Stamp) -> [u64; 2] {
    [stamp.time.nanos as u64, u64::from(stamp.pid) | u64::from(stamp.tid) << 32]
}

/// The latest index up to `now` that ends in the mark's bits. It is right unless the entry is 500 billion events old.
fn index_of(mark: u64, now: u64) -> u64 {
    now - ((now << INDEX_SHIFT).wrapping_sub(mark >> INDEX_SHIFT << INDEX_SHIFT) >> INDEX_SHIFT)
}

impl<'a> Place<'a> {
    /// Returns the entry's words. The time is the last, and the ids come before it.
    #[inline(always)]
    pub fn fill(self, Entry { index, stamp, shape }: Entry) -> &'a mut [u64] {
        *self.count = ((*self.count + 1) | (*self.count & DEPTH as u8)) % (2 * DEPTH as u8);
        let [time, ids] = words_of(stamp);
        match (&mut *self.words, self.unkept) {
            ([.., second_last, last], [_, 0]) => (*second_last, *last) = (ids, time),
            ([.., last], [0, _]) => *last = time,
            _ => {}
        }
        self.words.iter_mut().take(1).for_each(|mark| *mark = index << INDEX_SHIFT | u64::from(shape));
        self.words
    }
}

impl History {
    pub fn new(width: usize) -> Self {
        Self {
            width,
            stride: 1 + width.min(PACKED),
            unkept: [u64::MAX; 2],
            counts: Vec::new(),
            layers: Default::default(),
        }
    }

    #[inline]
    pub fn clear(&mut self, row: Row) {
        match self.counts.get_mut(row as usize) {
            Some(count) => *count = 0,
            None => self.counts.resize(row as usize + 1, 0),
        }
    }

    #[inline(always)]
    pub fn record(&mut self, row: Row, entry: Entry, stored: &[usize], arguments: &[Value]) {
        let words = match self.next_place(row, entry.stamp) {
            Some(place) => place.fill(entry),
            None => self.record_in_new_room(row, entry),
        };
        match (stored, words) {
            ([], _) => {}
            (&[only], [mark, word, ..]) if let Value::Int(int) = arguments[only] => {
                (*mark, *word) = (*mark | 1 << SHAPE_BITS, int as u64)
            }
            (&[first, second], [mark, one, other, ..])
                if let (&Value::Int(first), &Value::Int(second)) =
                    (&arguments[first], &arguments[second]) =>
            {
                (*mark, *one, *other) = (*mark | 3 << SHAPE_BITS, first as u64, second as u64)
            }
            _ => self.store(row, stored, arguments),
        }
    }

    /// Adds the arguments of a row's last entry.
    #[inline(never)]
    fn store(&mut self, row: Row, stored: &[usize], arguments: &[Value]) {
        let layer = &mut self.layers[(usize::from(self.counts[row as usize]) + DEPTH - 1) % DEPTH];
        for (number, &position) in stored.iter().enumerate() {
            match (&arguments[position], &mut layer.words[row as usize * self.stride..]) {
                (&Value::Int(int), words) if number < PACKED => {
                    (words[0], words[1 + number]) = (words[0] | 1 << (SHAPE_BITS + number), int as u64)
                }
                (other, _) => layer.arguments_mut(row, self.width)[number].assign(other),
            }
        }
    }

    #[cold]
    fn record_in_new_room(&mut self, row: Row, entry: Entry) -> &mut [u64] {
        // Ids need the time's word too.
        let [time, ids] = words_of(entry.stamp);
        for (part, is_needed) in [time | ids != 0, ids != 0].into_iter().enumerate() {
            if is_needed && std::mem::take(&mut self.unkept[part]) != 0 {
                let (stride, place) = (self.stride, self.stride - part);
                let widened = |words: &[u64]| [&words[..place], &[0], &words[place..]].concat();
                self.layers
                    .iter_mut()
                    .for_each(|layer| layer.words = layer.words.chunks(stride).flat_map(widened).collect());
                self.stride += 1;
            }
        }
        let (layer, stride) = (usize::from(self.counts[row as usize]) % DEPTH, self.stride);
        let words = &mut self.layers[layer].words;
        words.resize(words.len().max((row as usize + 1).next_multiple_of(64) * stride), 0);
        self.next_place(row, entry.stamp).expect("there is room now").fill(entry)
    }

    /// The place for a row's next event, unless that needs more memory.
    #[inline(always)]
    pub fn next_place(&mut self, row: Row, stamp: Stamp) -> Option<Place<'_>> {
        let ([time, ids], start) = (words_of(stamp), row as usize * self.stride);
        let count = self
            .counts
            .get_mut(row as usize)
            .filter(|_| time & self.unkept[0] | ids & self.unkept[1] == 0)?;
        let words = self.layers[usize::from(*count) % DEPTH].words.get_mut(start..start + self.stride)?;
        Some(Place { words, count, unkept: self.unkept })
    }

    #[inline(always)]
    pub fn prefetch_count(&self, row: Row) {
        super::guess::prefetch(&self.counts, row as usize);
    }

    #[inline(always)]
    pub fn prefetch_place(&self, row: Row) {
        let layer =
            &self.layers[self.counts.get(row as usize).map_or(0, |&count| usize::from(count) % DEPTH)];
        super::guess::prefetch(&layer.words, row as usize * self.stride);
        super::guess::prefetch(&layer.arguments, row as usize * self.width);
    }

    /// The layers that hold a row's events, oldest first.
    fn layers_of(&self, row: Row) -> impl DoubleEndedIterator<Item = usize> + use<> {
        let count = usize::from(self.counts[row as usize]);
        (count.saturating_sub(DEPTH)..count).map(|position| position % DEPTH)
    }

    fn words(&self, layer: usize, row: Row) -> &[u64] {
        &self.layers[layer].words[row as usize * self.stride..][..self.stride]
    }

    /// `now` is the present index, here and below.
    pub fn last_index(&self, row: Row, now: u64) -> u64 {
        self.layers_of(row).next_back().map_or(0, |layer| index_of(self.words(layer, row)[0], now))
    }

    /// `to` has no events yet.
    pub fn copy(&mut self, from: Row, to: Row) {
        let (stride, width) = (self.stride, self.width);
        for layer in self.layers_of(from) {
            let (layer, [from_start, to_start]) =
                (&mut self.layers[layer], [from, to].map(|row| row as usize * stride));
            layer.words.resize(layer.words.len().max(to_start + stride), 0);
            layer.words.copy_within(from_start..from_start + stride, to_start);
            if let Some(stored) =
                layer.arguments.get(from as usize * width..(from as usize + 1) * width).map(<[_]>::to_vec)
            {
                layer.arguments_mut(to, width).clone_from_slice(&stored);
            }
        }
        self.counts[to as usize] = self.counts[from as usize];
    }

    pub fn events(&self, row: Row, program: &Program, keys: &[Value], now: u64) -> Vec<PastEvent> {
        let event = |layer: usize| {
            let words = self.words(layer, row);
            let shape = &program.shapes[words[0] as usize % (1 << SHAPE_BITS)];
            let event = &program.model.events[shape.event.index()];
            let mut arguments = vec![Value::Null; event.parameters.len()];
            shape
                .keys
                .named
                .iter()
                .for_each(|key| arguments[usize::from(shape.keys.arguments[key])] = keys[key].clone());
            for (number, &position) in shape.stored.iter().enumerate() {
                arguments[position] = match number < PACKED && words[0] >> (SHAPE_BITS + number) & 1 == 1 {
                    true => Value::Int(words[1 + number] as i64),
                    false => self.layers[layer].arguments[row as usize * self.width + number].clone(),
                };
            }
            let [time, ids] =
                [0, 1].map(|part| if self.unkept[part] == 0 { words[self.stride - 1 - part] } else { 0 });
            let stamp =
                Stamp { time: Time::from_nanos(time as i64), pid: ids as u32, tid: (ids >> 32) as u32 };
            PastEvent::new(event, &arguments, index_of(words[0], now), stamp)
        };
        self.layers_of(row).map(event).collect()
    }
}

impl Layer {
    #[inline(always)]
    fn arguments_mut(&mut self, row: Row, width: usize) -> &mut [Value] {
        let end = (row as usize + 1) * width;
        if self.arguments.len() < end {
            self.arguments.resize(end, Value::Null);
        }
        &mut self.arguments[end - width..end]
    }
}
