//! Runs a site's fetch plan, as the kernel would, and carries out pltrace's verdict.

use core::sync::atomic::Ordering::Relaxed;

use pltrace_common::interpreter::{FAULTED, Machine, Word, step};
use pltrace_common::plan::{
    BLOCKS, BLOCKS_SIGNALS_TOO, Code, FIRST_RECALLED, FIRST_VALUE, FLAGS, Frame, KEPT_VALUES,
    MAX_STRING_BYTES, MAX_VALUES, Op, SLOTS,
};
use pltrace_common::record::{FEW_VALUES, NULL_STRING, OVERLONG_STRING, STRING, UNREADABLE_STRING};
use pltrace_common::x86_64::{RAX, REGISTERS, RIP};

use super::layout::may;
use super::memory::Reader;
use super::shortcut::Shortcut;
use super::{Passage, Then, calls, entry};
use crate::pool::{Order, Writer, verb};

pub(super) struct Hooked<'p, 'a> {
    pub passage: &'p mut Passage<'a>,
    pub memory: Reader,
    /// A string could not be read.
    lacks_string: bool,
    /// The `to` of the operation at hand, which says whether an event blocks.
    blocks: u8,
    verdict: Order,
    is_diverted: bool,
}

impl Passage<'_> {
    #[inline(always)]
    pub(super) fn reader(&self) -> Reader {
        let (identity, stack) = (self.thread.identity, (&raw const self.registers.next) as u64);
        let tid = if identity.guest.get() == 0 { identity.tid.get() } else { identity.guest.get() };
        Reader::new(if self.may(may::READ_MEMORY) { tid } else { 0 }, stack)
    }

    /// Returns whether the thread is to stop.
    #[inline(always)]
    pub(super) fn run_plan(&mut self) -> bool {
        let (site, identity) = (self.site, self.thread.identity);
        if identity.is_muted.get()
            || identity.pass_once.get() == site.address && identity.pass_once.take() != 0
        {
            return false;
        }
        let mut frame = Frame { slots: [0; SLOTS], faulted: 0, ids: 0, next: site.first_op as u32 };
        frame.slots[..REGISTERS - 1].copy_from_slice(&self.registers.general);
        (frame.slots[usize::from(RIP)], frame.slots[FLAGS]) = (site.address, self.registers.flags);
        let (memory, verdict) = (self.reader(), Order::default());
        let mut machine =
            Hooked { passage: self, memory, lacks_string: false, blocks: 0, verdict, is_diverted: false };
        loop {
            // SAFETY: a plan never leaves its own operations.
            let op = unsafe { &*(site.ops as *const Op).wrapping_add(frame.next as usize) };
            machine.blocks = op.to;
            if !step(op, &mut frame, &mut machine) {
                break;
            }
        }
        let verdict = machine.verdict;
        verdict.verbs != 0 && self.obey(verdict)
    }

    #[cold]
    fn obey(&mut self, Order { verbs, value, .. }: Order) -> bool {
        self.registers.door = self.site.door;
        if verbs & verb::DENY != 0 {
            (self.registers.door, self.registers.next) = (0, entry::leave_function as *const () as u64);
        }
        if verbs & verb::WITH_INTEGER != 0 {
            self.registers.general[usize::from(RAX)] = value;
        }
        if verbs & verb::WITH_FLOAT != 0 {
            self.registers.vectors[0] = [value, 0];
        }
        self.registers.pass_once = self.thread.identity.pass_once.as_ptr() as u64;
        verbs & verb::SUSPEND != 0 && self.may(may::ASK_IDS)
    }
}

impl<'a> Hooked<'_, 'a> {
    #[inline(always)]
    fn send_event<const WORDS: usize>(&mut self, kind: u16, faulted: u32, words: [u64; WORDS]) {
        match self.blocks {
            BLOCKS | BLOCKS_SIGNALS_TOO => self.send_blocking(kind, faulted, words),
            _ => _ = self.passage.send(kind.into(), faulted, words, Then::GoOn),
        }
    }

    #[inline(never)]
    fn send_blocking<const WORDS: usize>(&mut self, kind: u16, faulted: u32, words: [u64; WORDS]) {
        let signals = (self.blocks == BLOCKS_SIGNALS_TOO).then(|| self.passage.hold_signals_off());
        let order = match Shortcut::of(self.passage.pool, kind).filter(|_| faulted == 0 && !self.lacks_string)
        {
            Some(shortcut) => self
                .passage
                .send(kind.into(), faulted, words, Then::TakeShortcut)
                .and_then(|_| self.take_shortcut(shortcut, &words)),
            None => self.passage.send(kind.into(), faulted, words, Then::Wait),
        };
        signals.into_iter().for_each(|before| self.passage.let_signals_in(before));
        if let Some(order) = order {
            // Of several events at one place, the first that is denied gives the value.
            self.verdict = match self.verdict.verbs & verb::DENY {
                0 => Order { verbs: order.verbs | self.verdict.verbs, ..order },
                _ => Order { verbs: order.verbs & verb::SUSPEND | self.verdict.verbs, ..self.verdict },
            };
            self.memory.forget();
        }
    }

    /// A call that was begun in the process's parent is not its own.
    #[inline(always)]
    fn call(&self, function: u32, stack: u64) -> Option<calls::Entry<'a>> {
        let home = self.passage.home;
        home.inherited
            .calls
            .find(function, stack)
            .filter(|entry| entry.values[0].load(Relaxed) == home.own.generation)
    }
}

#[inline(always)]
fn word(value: Option<u64>) -> Word {
    value.map_or(FAULTED, |value| (value, false))
}

impl Machine for Hooked<'_, '_> {
    #[inline(always)]
    fn uses(&self, _: Code) -> bool {
        true
    }

    #[inline(always)]
    fn load(&mut self, address: u64, bytes: u8) -> Word {
        word(self.memory.load(address, bytes))
    }

    #[inline(always)]
    fn measure(&mut self, address: u64, limit: u64) -> Word {
        word(self.memory.measure(address, limit))
    }

    #[inline(always)]
    fn thread(&mut self) -> u64 {
        let (identity, pid) = (self.passage.thread.identity, self.passage.home.own.pid);
        match identity.guest.get() {
            0 => u64::from(pid) << 32 | u64::from(identity.tid.get()),
            guest => u64::from(guest) << 32 | u64::from(guest),
        }
    }

    #[inline(always)]
    fn vector(&mut self, register: u8, half: u8) -> Word {
        word(
            self.passage
                .registers
                .vectors
                .get(usize::from(register))
                .map(|vector| vector[usize::from(half % 2)]),
        )
    }

    /// Measuring leaves a short string at hand, so that is no slower.
    #[inline(always)]
    fn send_short_string(&mut self, _: u8, _: u64, _: u64) -> bool {
        false
    }

    #[inline(never)]
    fn send_string(&mut self, number: u8, (address, is_astray): Word, (length, is_unmeasured): Word) -> bool {
        let excuse = match () {
            () if address == 0 && !is_astray => Some(NULL_STRING),
            () if is_astray || is_unmeasured => Some(UNREADABLE_STRING),
            () => (length > MAX_STRING_BYTES).then_some(OVERLONG_STRING),
        };
        let words = if excuse.is_some() { 0 } else { length.div_ceil(8) as usize };
        let (pool, mut writer) = (self.passage.pool, self.passage.thread.writer.get());
        let body = writer.reserve(pool, words);
        if let Some(body) = body {
            let mut copy = || match self.memory.at_hand(address, length) {
                Some(bytes) => (Writer::fill(body, bytes), true).1,
                // SAFETY: the body has that much room.
                None => unsafe { self.memory.copy(body.as_ptr().cast_mut().cast(), address, length) },
            };
            let detail = excuse.unwrap_or_else(|| if copy() { length as u32 } else { UNREADABLE_STRING });
            self.lacks_string |= matches!(detail, UNREADABLE_STRING | OVERLONG_STRING);
            let (header, envelope) = self.passage.wrapping(STRING + u32::from(number), detail, words);
            writer.commit(pool, header, envelope);
        }
        self.passage.thread.writer.set(writer);
        body.is_some()
    }

    #[inline(never)]
    fn emit(&mut self, frame: &Frame, kind: u16) {
        let words: [_; MAX_VALUES] = core::array::from_fn(|position| frame.slots[FIRST_VALUE + position]);
        self.send_event(kind, (frame.faulted >> FIRST_VALUE) as u32, words);
    }

    #[inline(always)]
    fn emit_few(&mut self, kind: u16, word: impl Fn(usize) -> Word) {
        let words: [_; FEW_VALUES] = core::array::from_fn(word);
        let faulted = words.iter().rfold(0, |faulted, word| faulted << 1 | u32::from(word.1));
        self.send_event(kind, faulted, words.map(|word| word.0));
    }

    #[inline(never)]
    fn keep(&mut self, frame: &Frame, function: u32, stack: u64, uses_trampoline: bool) {
        let (home, hook) = (self.passage.home, self.passage.site.diversion);
        let mut keep = || {
            let [generation, kept @ ..] = home.inherited.calls.find_or_add(function, stack)?.values;
            generation.store(home.own.generation, Relaxed);
            kept.iter()
                .zip(&frame.slots[FIRST_VALUE..])
                .for_each(|(place, &value)| place.store(value, Relaxed));
            let diverts = uses_trampoline && !core::mem::replace(&mut self.is_diverted, true);
            if diverts { home.inherited.calls.divert(stack, hook) } else { Some(()) }
        };
        // A call that is denied has no return.
        if self.verdict.verbs & verb::DENY == 0 && keep().is_none() {
            self.passage.pool.control().count_loss();
        }
    }

    #[inline(always)]
    fn recall(&mut self, frame: &mut Frame, function: u32, stack: u64) -> bool {
        let Some(entry) = self.call(function, stack) else { return false };
        (0..KEPT_VALUES)
            .for_each(|kept| frame.slots[FIRST_RECALLED + kept] = entry.values[1 + kept].load(Relaxed));
        entry.remove();
        true
    }

    #[inline(always)]
    fn forget(&mut self, function: u32, stack: u64) -> bool {
        self.call(function, stack).map(calls::Entry::remove).is_some()
    }

    #[inline(always)]
    fn peek(&mut self, function: u32, stack: u64) -> Word {
        word(self.call(function, stack).map(|entry| entry.values[1].load(Relaxed)))
    }

    #[inline(always)]
    fn plays(&mut self, roles: u64) -> bool {
        self.passage.pool.control().is_enabled.load(Relaxed) != 0 && self.passage.home.own.roles & roles != 0
    }

    fn send_path(&mut self, _: u64, _: u64) {}
}
