//! Sees to a blocking event on its own thread, as far as pltrace has said how.

use core::sync::atomic::Ordering::{Acquire, Relaxed};

use pltrace_common::interpreter::step;
use pltrace_common::plan::{Code, END, FIRST_VALUE, Frame, Op, SLOTS};

use super::Then;
use super::layout::{HAS_ENFORCED, HAS_THROWN, Invocation, SHORTCUT_ANSWERS};
use super::machine::Hooked;
use crate::pool::{Order, Pool, REPORTING};

#[derive(Clone, Copy)]
pub(super) struct Shortcut {
    ops: *const Op,
    first: u32,
}

impl Shortcut {
    /// The chunk starts with how many kinds of record there are, and the position of each one's first operation.
    pub fn of(pool: &Pool, kind: u16) -> Option<Self> {
        let chunk = pool.chunks().get((pool.control().shortcuts.load(Acquire) as usize).checked_sub(1)?)?;
        let [_, kinds, rest @ ..] = &chunk.words;
        let (firsts, ops) = rest.split_at_checked(kinds.load(Relaxed) as usize)?;
        let first = firsts.get(usize::from(kind))?.load(Relaxed) as u32;
        (first != END).then_some(Self { ops: ops.as_ptr().cast(), first })
    }
}

impl Hooked<'_, '_> {
    /// The first slots have the event's words, and the values are the calls' results. It ends at a `Stop`, whose operand
    /// is one if the thread need not wait.
    #[inline(never)]
    pub(super) fn take_shortcut(
        &mut self,
        Shortcut { ops, first }: Shortcut,
        words: &[u64],
    ) -> Option<Order> {
        let faulted = ((1 << SHORTCUT_ANSWERS) - 1) << FIRST_VALUE;
        let mut frame = Frame { slots: [0; SLOTS], faulted, ids: 0, next: first };
        frame.slots.iter_mut().zip(words).for_each(|(slot, &word)| *slot = word);
        let (mut invocation, mut denial, mut report) =
            (Invocation::default(), None, [0u64; 2 * SHORTCUT_ANSWERS]);
        let goes_on = loop {
            // SAFETY: a shortcut never leaves its own operations.
            let op = unsafe { &*ops.wrapping_add(frame.next as usize) };
            let left = frame.slots.get(usize::from(op.left)).copied().unwrap_or_default();
            match op.code {
                Code::Pass => invocation
                    .integers
                    .iter_mut()
                    .skip(op.right.into())
                    .take(1)
                    .for_each(|place| *place = left),
                Code::Invoke => {
                    (invocation.function, invocation.errno_location) = (left, op.operand);
                    // SAFETY: pltrace has typed the call.
                    unsafe { self.passage.call_muted(&mut invocation) };
                    frame
                        .slots
                        .iter_mut()
                        .skip(op.to.into())
                        .take(1)
                        .for_each(|slot| *slot = invocation.integers[0]);
                    frame.faulted &= !(1 << op.to);
                    let nanos = &mut report[SHORTCUT_ANSWERS + op.right as usize % SHORTCUT_ANSWERS];
                    *nanos = nanos.saturating_add(invocation.cpu_nanos);
                    self.memory.forget();
                    self.passage.nanos = 0;
                    if invocation.cpu_nanos == HAS_THROWN {
                        break false;
                    }
                }
                Code::Deny => {
                    _ = denial.get_or_insert(Order { verbs: op.operand, value: left, parcel: None })
                }
                _ if step(op, &mut frame, self) => continue,
                _ => break op.operand == 1,
            }
            frame.next += 1;
        };
        (0..SHORTCUT_ANSWERS).for_each(|answer| report[answer] = frame.slots[FIRST_VALUE + answer]);
        let detail =
            (frame.faulted >> FIRST_VALUE) as u16 as u32 | if denial.is_some() { HAS_ENFORCED } else { 0 };
        let order =
            self.passage.send(REPORTING, detail, report, if goes_on { Then::GoOn } else { Then::Wait });
        if goes_on { denial } else { order }
    }
}
