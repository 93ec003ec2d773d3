//! The language's map: constant-time changes, and keys in insertion order on request.

use alloc::boxed::Box;
use alloc::vec::Vec;

use hashbrown::HashMap;
use hashbrown::hash_map::EntryRef;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::Value;

/// An empty map allocates nothing, so that starting an instance stays cheap.
#[derive(Clone, Debug, Default)]
pub struct Map(Option<Box<Filled>>);

/// Up to this many keys, looking at each beats hashing, and needs no memory beyond the box.
const FEW: usize = 4;

#[derive(Clone, Debug)]
enum Filled {
    /// The first so many are in use, in insertion order.
    Few(usize, [(Value, Value); FEW]),
    Many(Many),
}

#[derive(Clone, Debug, Default)]
struct Many {
    entries: HashMap<Value, Entry, foldhash::fast::RandomState>,
    insertions: u64,
}

#[derive(Clone, Debug)]
struct Entry {
    inserted: u64,
    value: Value,
}

#[inline(always)]
fn position(pairs: &[(Value, Value); FEW], used: usize, key: &Value) -> Option<usize> {
    pairs.iter().take(used).position(|(known, _)| known == key)
}

impl Map {
    pub fn len(&self) -> usize {
        match self.0.as_deref() {
            None => 0,
            Some(Filled::Few(used, _)) => *used,
            Some(Filled::Many(many)) => many.entries.len(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline]
    pub fn get(&self, key: &Value) -> Option<&Value> {
        match self.0.as_deref()? {
            Filled::Few(used, pairs) => Some(&pairs[position(pairs, *used, key)?].1),
            Filled::Many(many) => Some(&many.entries.get(key)?.value),
        }
    }

    #[inline]
    pub fn get_mut(&mut self, key: &Value) -> Option<&mut Value> {
        match self.0.as_deref_mut()? {
            Filled::Few(used, pairs) => Some(&mut pairs[position(pairs, *used, key)?].1),
            Filled::Many(many) => Some(&mut many.entries.get_mut(key)?.value),
        }
    }

    /// The value of `key`, and whether the key is new, in which case the value is null.
    #[inline]
    pub fn entry(&mut self, key: &Value) -> (&mut Value, bool) {
        let filled = &mut **self.0.get_or_insert_with(|| Box::new(Filled::Few(0, Default::default())));
        if let Filled::Few(FEW, pairs) = filled
            && position(pairs, FEW, key).is_none()
        {
            let mut many = Many::default();
            core::mem::take(pairs).into_iter().for_each(|(key, value)| *many.entry(&key).0 = value);
            *filled = Filled::Many(many);
        }
        match filled {
            Filled::Many(many) => many.entry(key),
            Filled::Few(used, pairs) => match position(pairs, *used, key) {
                Some(known) => (&mut pairs[known].1, false),
                None => {
                    let (place, value) = &mut pairs[core::mem::replace(used, *used + 1)];
                    place.assign(key);
                    (value, true)
                }
            },
        }
    }

    /// Returns whether the key was there.
    #[inline]
    pub fn remove(&mut self, key: &Value) -> bool {
        match self.0.as_deref_mut() {
            None => false,
            Some(Filled::Many(many)) => many.remove(key),
            Some(Filled::Few(used, pairs)) => {
                let Some(known) = position(pairs, *used, key) else { return false };
                pairs[known].0.set(Value::Null);
                pairs[known].1.set(Value::Null);
                (known + 1..*used).for_each(|later| pairs.swap(later - 1, later));
                *used -= 1;
                true
            }
        }
    }

    /// Keys and values, in insertion order.
    pub fn entries(&self) -> Vec<(&Value, &Value)> {
        match self.0.as_deref() {
            None => Vec::new(),
            Some(Filled::Few(used, pairs)) => {
                pairs[..*used].iter().map(|(key, value)| (key, value)).collect()
            }
            Some(Filled::Many(many)) => {
                let mut entries = Vec::from_iter(&many.entries);
                entries.sort_unstable_by_key(|(_, entry)| entry.inserted);
                entries.into_iter().map(|(key, entry)| (key, &entry.value)).collect()
            }
        }
    }
}

impl Many {
    #[inline]
    fn entry(&mut self, key: &Value) -> (&mut Value, bool) {
        match self.entries.entry_ref(key) {
            EntryRef::Occupied(entry) => (&mut entry.into_mut().value, false),
            EntryRef::Vacant(entry) => {
                self.insertions += 1;
                (&mut entry.insert(Entry { inserted: self.insertions, value: Value::Null }).value, true)
            }
        }
    }

    #[inline]
    fn remove(&mut self, key: &Value) -> bool {
        let removed = self.entries.remove(key).is_some();
        // Listing the keys walks the whole table, which must not stay at its peak size.
        if self.entries.capacity() > 64 && self.entries.len() < self.entries.capacity() / 16 {
            self.entries.shrink_to(self.entries.len() * 2);
        }
        removed
    }
}

impl PartialEq for Map {
    fn eq(&self, other: &Self) -> bool {
        self.len() == other.len() && self.entries() == other.entries()
    }
}

impl Serialize for Map {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.entries().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Map {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut map = Self::default();
        for (key, value) in Vec::<(Value, Value)>::deserialize(deserializer)? {
            *map.entry(&key).0 = value;
        }
        Ok(map)
    }
}
