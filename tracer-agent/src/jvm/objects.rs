//! Objects by number. The JVM keeps the numbers, holds the objects weakly, and says when one has been collected.

use alloc::collections::btree_map::{BTreeMap, Entry};
use alloc::vec::Vec;
use core::sync::atomic::{AtomicU64, Ordering};

use rustix_futex_sync::Mutex;

use super::jni::{Env, Object, Strong, Weak};
use super::jvmti::Tool;
use crate::protocol::Calls;
use crate::runtime::monotonic_nanos;

/// While pltrace is not reading, further deaths are dropped. That costs it memory, but changes no verdict.
const MAX_UNSENT_DEATHS: usize = 1 << 23;

/// The tag's bit for a string, a boxed number or an enum, which is an object only where the spec says so.
const HAS_VALUE: u64 = 1 << 63;

pub struct Objects {
    next: AtomicU64,
    naming: Mutex<()>,
    /// By number, if calls can be given objects, and whether those are to be kept alive for them.
    handles: Option<(Mutex<BTreeMap<u64, Weak>>, bool)>,
    /// By number, each with when it was last sent.
    kept: Mutex<BTreeMap<u64, (Strong, u64)>>,
    /// The collector takes this lock, so no thread may call the JVM while it has it.
    dead: Mutex<Vec<u64>>,
}

impl Objects {
    pub fn new(first: u64, calls: &Calls, has_denials: bool) -> Self {
        let handles =
            (!calls.terms.is_empty() || has_denials).then(|| (Mutex::default(), calls.keeps_objects));
        Self {
            next: first.into(),
            naming: Mutex::default(),
            handles,
            kept: Mutex::default(),
            dead: Mutex::default(),
        }
    }

    /// Its number, if it has one and no value.
    #[inline(always)]
    pub fn known(tool: Tool, object: Object) -> Option<u64> {
        tool.tag(object).filter(|&tag| tag != 0 && tag & HAS_VALUE == 0)
    }

    pub fn number(&self, tool: Tool, object: Object, has_value: bool) -> Option<u64> {
        let _one_at_a_time = self.naming.lock();
        let mut tag = tool.tag(object)?;
        if tag == 0 {
            tag = self.next.fetch_add(1, Ordering::Relaxed) | if has_value { HAS_VALUE } else { 0 };
            tool.set_tag(object, tag)?;
        }
        Some(tag & !HAS_VALUE)
    }

    /// Follows the sending of an object.
    #[inline(always)]
    pub fn note_sent(&self, env: Env, number: u64, object: Object) {
        let Some((handles, keeps)) = &self.handles else { return };
        if let Entry::Vacant(place) = handles.lock().entry(number) {
            env.weak(object).map(|weak| place.insert(weak));
        }
        if *keeps && !self.touch(number) {
            env.strong(object).map(|strong| self.kept.lock().insert(number, (strong, monotonic_nanos())));
        }
    }

    /// Returns whether it is kept.
    pub fn touch(&self, number: u64) -> bool {
        self.kept.lock().get_mut(&number).map(|(_, sent)| *sent = monotonic_nanos()).is_some()
    }

    pub fn release(&self, before: u64) {
        self.kept.lock().retain(|_, (_, sent)| *sent >= before);
    }

    pub fn find(&self, env: Env, number: u64) -> Option<Object> {
        env.upgrade(self.handles.as_ref()?.0.lock().get(&number)?)
    }

    /// Returns whether it is the first that waits to be sent.
    pub fn note_death(&self, tag: u64) -> bool {
        let mut dead = self.dead.lock();
        if dead.len() < MAX_UNSENT_DEATHS && dead.try_reserve(1).is_ok() {
            dead.push(tag & !HAS_VALUE);
        }
        dead.len() == 1
    }

    pub fn take_deaths(&self) -> Vec<u64> {
        let dead = core::mem::take(&mut *self.dead.lock());
        self.handles
            .iter()
            .for_each(|(handles, _)| dead.iter().for_each(|number| drop(handles.lock().remove(number))));
        dead
    }
}
