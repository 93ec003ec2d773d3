//! The agent for native code: what runs when a thread reaches a hook.
//!
//! A hook can be anywhere: in `malloc`, in a signal handler, or before the C library has started. So this code takes no
//! lock, calls no library, and changes no variables but those in its [`layout::Home`].

mod calls;
mod catching;
mod entry;
pub mod family;
mod invoke;
pub mod layout;
mod machine;
mod memory;
mod servants;
mod shortcut;
mod threads;

use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Acquire, Relaxed};

use pltrace_common::record::{FEW_VALUES, Header};

use self::layout::{Duty, Home, LIVE, Registers, Site, may};
use self::threads::Visit;
use crate::pool::{Chunk, Clock, Envelope, Order, Pool};

/// One thread's pass through one hook.
struct Passage<'a> {
    site: &'a Site,
    home: &'a Home,
    pool: &'a Pool,
    registers: &'a mut Registers,
    thread: &'a Visit<'a>,
    /// The stamp of its records, once the clock has been read.
    nanos: u64,
}

/// What a thread does when it has sent a record.
#[derive(Clone, Copy, PartialEq)]
enum Then {
    GoOn,
    TakeShortcut,
    Wait,
}

#[inline(always)]
fn surroundings(site: &Site) -> (&Home, u32, Pool) {
    // SAFETY: pltrace made the site, and unmaps nothing while a thread is in a hook.
    let home = unsafe { &*(site.home as *const Home) };
    let allowed = home.inherited.allowed.load(Relaxed);
    // SAFETY: the pool follows the home, and pltrace has found the clock.
    let pool = unsafe {
        let clock = core::mem::transmute::<u64, Clock>(home.inherited.clock);
        let start = NonNull::new_unchecked((site.home as usize + size_of::<Home>()) as *mut Chunk);
        Pool::at(start, home.inherited.pool_bytes as usize, clock, allowed & may::SLEEP != 0)
    };
    (home, allowed, pool)
}

/// Most sites only send some registers, and mostly nothing is in the way. If this gives nothing, it has done nothing.
#[inline(always)]
fn pass_plainly(site: &Site, registers: &Registers) -> Option<()> {
    let (home, allowed, pool) = surroundings(site);
    let is_wanted = home.own.roles & site.plain_roles != 0 && home.own.life.load(Acquire) == LIVE;
    (is_wanted && allowed & may::READ_CLOCK != 0 && pool.control().takes_events()).then_some(())?;
    // What follows can overlap with this, which waits for all that comes before it.
    let nanos = pool.nanos();
    threads::visit_plainly(home, |tid, writer| {
        let words: [_; FEW_VALUES] = core::array::from_fn(|word| {
            registers.general[(site.plain_sources >> (16 + 8 * word)) as usize % registers.general.len()]
        });
        writer.write_at_once(
            &pool,
            Header { nanos, tid, kind: site.plain_sources as u16 as u32, ..Header::default() },
            words,
        )
    })
}

/// Returns whether the thread is to stop at the site.
#[inline(never)]
fn pass(site: &Site, registers: &mut Registers) -> bool {
    let (home, allowed, pool) = surroundings(site);
    if site.duty == Duty::Returned {
        home.inherited.calls.end_diversion(registers);
    }
    if !pool.control().has_owner() {
        return false;
    }
    if allowed & may::READ_CLOCK == 0 {
        pool.control().count_loss();
        return false;
    }
    if home.own.life.load(Acquire) != LIVE && !family::await_adoption(home, &pool) {
        return false;
    }
    if site.duty == Duty::BeforeCall && !family::matters(registers) {
        return false;
    }
    threads::visit(home, &pool, |thread| {
        let mut passage = Passage { site, home, pool: &pool, registers, thread, nanos: 0 };
        match site.duty {
            Duty::Plan | Duty::Returned => passage.run_plan(),
            _ => {
                passage.do_duty();
                false
            }
        }
    })
}

impl Passage<'_> {
    #[inline(never)]
    fn do_duty(&mut self) {
        match self.site.duty {
            Duty::Summon => self.summon(),
            Duty::Serve => self.serve(),
            _ => self.watch(),
        }
    }

    #[inline(always)]
    fn may(&self, what: u32) -> bool {
        self.home.inherited.allowed.load(Relaxed) & what != 0
    }

    #[inline(always)]
    fn wrapping(&mut self, kind: u32, detail: u32, words: usize) -> (Header, Envelope) {
        if self.nanos == 0 {
            self.nanos = self.pool.nanos();
        }
        let (depth, is_from_guest) = (self.thread.depth, self.thread.identity.guest.get() != 0);
        (
            Header {
                nanos: self.nanos,
                tid: self.thread.identity.tid.get(),
                kind,
                detail,
                ..Header::default()
            },
            Envelope { words: words as u16, depth, is_from_guest, ..Envelope::default() },
        )
    }

    /// Sends a record. Gives pltrace's last order if it is to wait and gets one, and an empty one for a shortcut.
    #[inline(always)]
    fn send<const WORDS: usize>(
        &mut self,
        kind: u32,
        detail: u32,
        words: [u64; WORDS],
        then: Then,
    ) -> Option<Order> {
        let blocks = then == Then::Wait;
        let mut writer = self.thread.writer.get();
        let body = writer.reserve(self.pool, WORDS);
        self.thread.writer.set(writer);
        body?.iter().zip(words).for_each(|(place, word)| place.store(word, Relaxed));
        let (header, envelope) = self.wrapping(kind, detail, WORDS);
        let order = match blocks {
            true => writer.commit_and_wait(self.pool, header, envelope, &mut |parcel| self.invoke(parcel)),
            false => {
                writer.commit(
                    self.pool,
                    header,
                    Envelope { takes_shortcut: then == Then::TakeShortcut, ..envelope },
                );
                (then == Then::TakeShortcut).then(Order::default)
            }
        };
        self.thread.writer.set(writer);
        self.nanos *= u64::from(!blocks);
        order
    }
}
