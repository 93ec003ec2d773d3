//! Instances as rows of one flat array, and keys as views of values.

use pltrace_evaluator::Value;
use serde::{Deserialize, Serialize};

use crate::limits;
use crate::model::{KeyPattern, KeySet};

/// The position of a row. It is reused after the row is removed.
pub(super) type Row = u32;

pub(super) const NO_ROW: Row = Row::MAX;

const IN_ORDER: [u8; limits::KEYS] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];

/// Values for some of a scope's keys, wherever they lie.
#[derive(Clone, Copy)]
pub(super) struct Key<'a> {
    pub bound: KeySet,
    positions: &'a [u8; limits::KEYS],
    values: &'a [Value],
}

impl<'a> Key<'a> {
    #[inline(always)]
    pub fn in_arguments(pattern: &'a KeyPattern, arguments: &'a [Value]) -> Self {
        Self { bound: pattern.named, positions: &pattern.arguments, values: arguments }
    }

    #[inline(always)]
    pub fn in_order(bound: KeySet, values: &'a [Value]) -> Self {
        Self { bound, positions: &IN_ORDER, values }
    }

    #[inline(always)]
    pub fn get(self, key: usize) -> &'a Value {
        &self.values[usize::from(self.positions[key % limits::KEYS])]
    }

    #[inline(always)]
    pub fn on(self, keys: KeySet) -> Self {
        Self { bound: self.bound.among(keys), ..self }
    }

    /// Whether each of its values is the one in `row`.
    #[inline(always)]
    pub fn agrees_with(self, row: &[Value]) -> bool {
        // Unlike `all`, a plain loop is always inlined.
        for key in self.bound.iter() {
            if *self.get(key) != row[key] {
                return false;
            }
        }
        true
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Header {
    /// Orders rows by age. Zero marks a free row.
    pub serial: u64,
    pub parent: Row,
    /// In a slice, only some keys may be known; the others are null.
    pub bound: KeySet,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Rows {
    /// Being narrow, it cannot overflow with a row, and that saves checks.
    width: u32,
    values: Vec<Value>,
    headers: Vec<Header>,
    free: Vec<Row>,
    /// Every key that any row binds, and those that all do.
    bound_by_any: KeySet,
    bound_by_all: KeySet,
}

impl Rows {
    pub fn new(width: usize) -> Self {
        Self {
            width: width as u32,
            values: Vec::new(),
            headers: Vec::new(),
            free: Vec::new(),
            bound_by_any: KeySet::default(),
            bound_by_all: KeySet(u32::MAX),
        }
    }

    #[inline(always)]
    fn width(&self) -> usize {
        self.width as usize
    }

    /// `value` gives each slot's value.
    #[inline(always)]
    pub fn add<'a>(&mut self, header: Header, value: impl Fn(usize) -> &'a Value) -> Row {
        let row = self.allocate(header);
        for (slot, place) in self.values_mut(row).iter_mut().enumerate() {
            place.assign(value(slot));
        }
        row
    }

    pub fn add_copy(&mut self, header: Header, original: Row) -> Row {
        let (row, width) = (self.allocate(header), self.width());
        let ranges = [row, original].map(|row| row as usize * width..(row as usize + 1) * width);
        let [places, values] = self.values.get_disjoint_mut(ranges).expect("a new row is not the original");
        places.iter_mut().zip(values).for_each(|(place, value)| place.assign(value));
        row
    }

    #[inline(always)]
    fn allocate(&mut self, header: Header) -> Row {
        self.bound_by_any = self.bound_by_any.with(header.bound);
        self.bound_by_all = self.bound_by_all.among(header.bound);
        let Some(row) = self.free.pop() else {
            self.values.resize_with(self.values.len() + self.width(), Value::default);
            self.headers.push(header);
            return self.headers.len() as Row - 1;
        };
        self.headers[row as usize] = header;
        row
    }

    #[inline(always)]
    pub fn remove(&mut self, row: Row) {
        self.values_mut(row)
            .iter_mut()
            .filter(|value| value.owns_memory())
            .for_each(|value| *value = Value::Null);
        self.headers[row as usize].serial = 0;
        self.free.push(row);
    }

    #[inline(always)]
    pub fn values(&self, row: Row) -> &[Value] {
        let start = row as usize * self.width();
        &self.values[start..start + self.width()]
    }

    #[inline(always)]
    pub fn values_mut(&mut self, row: Row) -> &mut [Value] {
        let start = row as usize * self.width();
        &mut self.values[start..start + self.width as usize]
    }

    #[inline(always)]
    pub fn header(&self, row: Row) -> Header {
        self.headers[row as usize]
    }

    /// It saves a cache miss where all rows bind the same keys.
    #[inline(always)]
    pub fn bound(&self, row: Row) -> KeySet {
        if self.bound_by_any == self.bound_by_all { self.bound_by_all } else { self.header(row).bound }
    }

    #[inline(always)]
    pub fn key(&self, row: Row) -> Key<'_> {
        Key::in_order(self.bound(row), self.values(row))
    }

    /// All rows' values, and how many each has.
    pub fn all_values(&self) -> (&[Value], usize) {
        (&self.values, self.width())
    }

    #[inline(always)]
    pub fn all_values_mut(&mut self) -> (&mut [Value], usize) {
        (&mut self.values, self.width as usize)
    }

    pub fn live(&self) -> impl Iterator<Item = Row> {
        (0..self.end()).filter(|&row| self.header(row).serial != 0)
    }

    pub fn len(&self) -> usize {
        self.headers.len() - self.free.len()
    }

    /// One past the last row, live or free.
    pub fn end(&self) -> Row {
        self.headers.len() as Row
    }
}
