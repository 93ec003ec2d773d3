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

#[derive(Clone, Debug, Default)]
struct Filled {
    entries: HashMap<Value, Entry, foldhash::fast::RandomState>,
    insertions: u64,
}

#[derive(Clone, Debug)]
struct Entry {
    inserted: u64,
    value: Value,
}

impl Map {
    pub fn len(&self) -> usize {
        self.0.as_ref().map_or(0, |filled| filled.entries.len())
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline]
    pub fn get(&self, key: &Value) -> Option<&Value> {
        Some(&self.0.as_ref()?.entries.get(key)?.value)
    }

    #[inline]
    pub fn get_mut(&mut self, key: &Value) -> Option<&mut Value> {
        Some(&mut self.0.as_mut()?.entries.get_mut(key)?.value)
    }

    /// The value of `key`, and whether the key is new, in which case the value is null.
    #[inline]
    pub fn entry(&mut self, key: &Value) -> (&mut Value, bool) {
        let filled = &mut **self.0.get_or_insert_default();
        match filled.entries.entry_ref(key) {
            EntryRef::Occupied(entry) => (&mut entry.into_mut().value, false),
            EntryRef::Vacant(entry) => {
                filled.insertions += 1;
                (&mut entry.insert(Entry { inserted: filled.insertions, value: Value::Null }).value, true)
            }
        }
    }

    /// Returns whether the key was there.
    #[inline]
    pub fn remove(&mut self, key: &Value) -> bool {
        let Some(Filled { entries, .. }) = self.0.as_deref_mut() else { return false };
        let removed = entries.remove(key).is_some();
        // Listing the keys walks the whole table, which must not stay at its peak size.
        if entries.capacity() > 64 && entries.len() < entries.capacity() / 16 {
            entries.shrink_to(entries.len() * 2);
        }
        removed
    }

    /// Keys and values, in insertion order.
    pub fn entries(&self) -> Vec<(&Value, &Value)> {
        let mut entries: Vec<_> = self.0.iter().flat_map(|filled| &filled.entries).collect();
        entries.sort_unstable_by_key(|(_, entry)| entry.inserted);
        entries.into_iter().map(|(key, entry)| (key, &entry.value)).collect()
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
