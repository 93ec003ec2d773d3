//! Has pltrace keep up with a process as it forks, starts programs, loads libraries and restricts itself.

use core::sync::atomic::Ordering::{Acquire, Relaxed};

use pltrace_common::x86_64::{RAX, RDI, RDX, RSI};

use super::layout::{ABANDONED, Duty, Home, LIVE, Registers, UNBORN, may, request};
use super::{Passage, threads};
use crate::pool::{Order, Pool};

pub const CLONE: u64 = 56;
pub const FORK: u64 = 57;
pub const VFORK: u64 = 58;
pub const EXECVE: u64 = 59;
pub const EXIT: u64 = 60;
pub const PRCTL: u64 = 157;
pub const SECCOMP: u64 = 317;
pub const EXECVEAT: u64 = 322;
pub const CLONE3: u64 = 435;

const PR_SET_SECCOMP: u32 = 22;
const CLONE_VM: u64 = 0x100;
const CLONE_VFORK: u64 = 0x4000;

/// The values of a thread's errand.
const FORKING: u8 = 1;
const VFORKING: u8 = 2;
const EXECUTING: u8 = 3;

const SLICE_NANOS: i64 = 10_000_000;

/// A child has its parent's pool until pltrace gives it one of its own. Returns whether that has happened.
#[cold]
pub(super) fn await_adoption(home: &Home, pool: &Pool) -> bool {
    let (life, deadline) =
        (&home.own.life, pool.nanos().saturating_add(pool.control().patience_nanos.load(Relaxed)));
    while life.load(Acquire) == UNBORN {
        if pool.control().has_owner() && pool.nanos() < deadline {
            pool.doze(life, UNBORN, SLICE_NANOS);
        } else if life.compare_exchange(UNBORN, ABANDONED, Relaxed, Relaxed).is_ok() {
            pool.control().count_loss();
        }
    }
    life.load(Acquire) == LIVE
}

/// Whether the system call that is next is of any interest.
#[inline(always)]
pub(super) fn matters(registers: &Registers) -> bool {
    match registers.general[usize::from(RAX)] {
        PRCTL => registers.general[usize::from(RDI)] as u32 == PR_SET_SECCOMP,
        number => matches!(number, CLONE..=EXIT | SECCOMP | EXECVEAT | CLONE3),
    }
}

impl Passage<'_> {
    #[inline(never)]
    pub(super) fn watch(&mut self) {
        match self.site.duty {
            Duty::BeforeCall => self.before_call(),
            Duty::Loaded => _ = self.ask(request::LOADED),
            _ => self.after_call(),
        }
    }

    fn ask(&mut self, kind: u32) -> Option<Order> {
        let words = [RAX, RDI, RSI, RDX].map(|register| self.registers.general[usize::from(register)]);
        self.send(kind, 0, words, super::Then::Wait)
    }

    fn before_call(&mut self) {
        let [number, first] = [RAX, RDI].map(|register| self.registers.general[usize::from(register)]);
        let errand = &self.thread.identity.errand;
        let flags = match number {
            CLONE => first,
            CLONE3 => self.reader().load(first, 8).unwrap_or(CLONE_VM),
            FORK => 0,
            VFORK => CLONE_VM | CLONE_VFORK,
            EXIT => return self.thread.is_last.set(self.thread.identity.guest.get() == 0),
            EXECVE | EXECVEAT => {
                errand.set(EXECUTING);
                self.ask(request::EXECUTING);
                return;
            }
            _ => {
                // Without an answer, any system call could be fatal.
                let allowed = self.ask(request::SANDBOXING).map_or(0, |order| order.value as u32);
                self.home.inherited.allowed.fetch_and(allowed, Relaxed);
                return;
            }
        };
        if flags & CLONE_VM == 0 {
            self.pool.control().forks.fetch_add(1, Relaxed);
            errand.set(FORKING);
        } else {
            errand.set(if flags & CLONE_VFORK == 0 { 0 } else { VFORKING });
        }
    }

    fn after_call(&mut self) {
        let (identity, result) = (self.thread.identity, self.registers.general[usize::from(RAX)] as i64);
        match identity.errand.take() {
            FORKING => {
                let is_settled = result < 0 || self.ask(request::FORKED).is_some();
                self.pool.control().forks.fetch_sub(is_settled.into(), Relaxed);
            }
            EXECUTING if result < 0 => _ = self.ask(request::EXECUTION_FAILED),
            VFORKING if result == 0 && self.may(may::ASK_IDS) => {
                identity.guest.set(threads::ask_id(self.home));
                self.ask(request::VFORKED);
            }
            _ if identity.guest.get() != 0 && threads::ask_id(self.home) == identity.tid.get() => {
                identity.guest.set(0)
            }
            // An earlier thread may have had the same thread pointer.
            _ if self.site.duty == Duty::AfterClone && result == 0 => {
                identity.tid.set(threads::ask_id(self.home))
            }
            _ => {}
        }
    }
}
