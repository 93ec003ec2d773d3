//! The queue of clock deadlines.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use pltrace_evaluator::{Time, Value};
use serde::{Deserialize, Serialize};

use super::rows::{Row, Rows};
use crate::compile::Layout;

/// A deadline as it was when it was queued. The fields' order is the order of delivery.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Due {
    pub at: Time,
    pub scope: u32,
    pub serial: u64,
    /// The position among the scope's deadlines.
    pub deadline: u32,
    pub row: Row,
}

impl Due {
    /// Whether its instance lives, and has not stopped or restarted the clock since.
    pub fn stands(&self, rows: &Rows, layout: &Layout) -> bool {
        let slot = layout.deadlines[self.deadline as usize].slot;
        rows.header(self.row).serial == self.serial && rows.values(self.row)[slot] == Value::Time(self.at)
    }
}

/// Nothing is taken out when a clock stops; such entries are skipped when due, or pruned when they pile up.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Timers {
    /// Deadlines mostly come in order, and then need no heap.
    in_order: VecDeque<Due>,
    out_of_order: BinaryHeap<Reverse<Due>>,
    pruned_length: usize,
    /// Until a later time than this, there is nothing to fire or to prune.
    quiet_until: Option<Time>,
}

impl Timers {
    /// Queues the deadlines of a row that are set and `wanted`, which is given the slot of the clock.
    pub fn schedule(
        &mut self,
        scope: usize,
        rows: &Rows,
        row: Row,
        layout: &Layout,
        wanted: impl Fn(usize) -> bool,
    ) {
        for (deadline, position) in
            layout.deadlines.iter().zip(0..).filter(|(deadline, _)| wanted(deadline.clock_slot))
        {
            if let Value::Time(at) = rows.values(row)[deadline.slot] {
                self.push(Due {
                    at,
                    scope: scope as u32,
                    serial: rows.header(row).serial,
                    deadline: position,
                    row,
                });
            }
        }
    }

    #[inline(always)]
    pub fn is_quiet_until(&self, time: Time) -> bool {
        Some(time) <= self.quiet_until
    }

    #[inline(always)]
    pub fn quiet_until(&self) -> Option<Time> {
        self.quiet_until
    }

    /// Follows the firing of all that was due. If `is_watched`, no time is quiet.
    pub fn settle(&mut self, is_watched: bool) {
        self.quiet_until =
            (!is_watched).then(|| self.next().map_or(Time::from_nanos(i64::MAX), |due| due.at));
    }

    fn is_overgrown(&self) -> bool {
        self.in_order.len() + self.out_of_order.len() > 4 * self.pruned_length + 1024
    }

    fn push(&mut self, due: Due) {
        self.quiet_until = self.quiet_until.min((!self.is_overgrown()).then_some(due.at));
        match self.in_order.back() {
            Some(last) if *last > due => self.out_of_order.push(Reverse(due)),
            _ => self.in_order.push_back(due),
        }
    }

    #[inline(always)]
    pub fn next(&self) -> Option<&Due> {
        self.in_order.front().into_iter().chain(self.out_of_order.peek().map(|Reverse(due)| due)).min()
    }

    #[inline(always)]
    pub fn pop_if(&mut self, wanted: impl Fn(&Due) -> bool) -> Option<Due> {
        let next = *self.next().filter(|due| wanted(due))?;
        self.in_order
            .pop_front_if(|first| *first == next)
            .or_else(|| self.out_of_order.pop().map(|Reverse(due)| due))
    }

    #[inline(always)]
    pub fn prune(&mut self, stands: impl Fn(&Due) -> bool) {
        if self.is_overgrown() {
            let mut standing = Vec::from(std::mem::take(&mut self.in_order));
            standing.extend(self.out_of_order.drain().map(|Reverse(due)| due));
            standing.retain(stands);
            standing.sort();
            standing.dedup();
            self.pruned_length = standing.len();
            self.in_order = standing.into();
        }
    }
}
