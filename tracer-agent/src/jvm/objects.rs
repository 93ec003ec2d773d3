//! Objects by number. The JVM keeps the numbers, holds the objects weakly, and says when one has been collected.

use alloc::vec::Vec;
use core::sync::atomic::{AtomicU64, Ordering};

use rustix_futex_sync::Mutex;

use super::jni::Object;
use super::jvmti::Tool;

/// While pltrace is not reading, further deaths are dropped. That costs it memory, but changes no verdict.
const MAX_UNSENT_DEATHS: usize = 1 << 23;

/// The tag's bit for a string, a boxed number or an enum, which is an object only where the spec says so.
const HAS_VALUE: u64 = 1 << 63;

pub struct Objects {
    next: AtomicU64,
    naming: Mutex<()>,
    /// The collector takes this lock, so no thread may call the JVM while it has it.
    dead: Mutex<Vec<u64>>,
}

impl Objects {
    pub fn new(first: u64) -> Self {
        Self { next: first.into(), naming: Mutex::default(), dead: Mutex::default() }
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

    /// Returns whether it is the first that waits to be sent.
    pub fn note_death(&self, tag: u64) -> bool {
        let mut dead = self.dead.lock();
        if dead.len() < MAX_UNSENT_DEATHS && dead.try_reserve(1).is_ok() {
            dead.push(tag & !HAS_VALUE);
        }
        dead.len() == 1
    }

    pub fn take_deaths(&self) -> Vec<u64> {
        core::mem::take(&mut self.dead.lock())
    }
}
