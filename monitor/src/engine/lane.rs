//! The inner loops: events whose rows exist, and whose rules need nothing but those rows.

use pltrace_evaluator::{Evaluator, Progress, Time, Trail, Value};

use super::history::Entry;
use super::instances::FEW;
use super::rows::{Key, Row};
use super::table::Table;
use crate::Stamp;
use crate::compile::{Lane, TableLane};
use crate::trace::{self, Batch};

/// A lane's code stopped short, or ended an instance.
#[derive(Clone, Copy)]
pub(super) struct Interruption {
    pub row: Row,
    pub progress: Progress,
}

/// A batch, as far as it has been taken.
pub(super) struct Stretch<'a> {
    pub batch: &'a Batch,
    /// By event.
    pub lanes: &'a [Option<Lane>],
    pub guesses: &'a [Row],
    pub next: usize,
}

impl<'a> Stretch<'a> {
    #[inline(always)]
    fn rest(&self) -> impl Iterator<Item = (&'a trace::Entry, &'a Row)> + use<'a> {
        self.batch.entries()[self.next..].iter().zip(self.guesses.get(self.next..).unwrap_or_default())
    }
}

/// What a stretch of events needs of the run.
pub(super) struct Tally<'a> {
    pub index: &'a mut u64,
    pub counts: &'a mut [u64],
    pub evaluator: &'a mut Evaluator,
    pub quiet_until: Time,
}

/// [`run_stretch`] for events with int keys that only take a transition. It calls nothing, so that all that it
/// needs stays in registers; that halves its cost.
#[inline(never)]
pub(super) fn take_transitions(
    table: &mut Table,
    number: u32,
    lanes: &[Option<TableLane>],
    stretch: &mut Stretch,
    tally: &mut Tally,
) {
    let (all_arguments, quiet_until) = (stretch.batch.all_arguments(), tally.quiet_until);
    let (counts, mut index) = (&mut tally.counts[..lanes.len()], *tally.index);
    let mut take = |entry: &trace::Entry, row: Row| {
        let lane = lanes.get(entry.kind as usize)?.as_ref()?;
        if lane.table != number || entry.stamp.time > quiet_until || !table.index.has_facts(row, lane.facts) {
            return None;
        }
        let (values, width) = table.rows.all_values_mut();
        let first = row as usize * width;
        let agrees = |(position, key): (u8, u8)| {
            let pair = (
                all_arguments.get(entry.start + usize::from(position)),
                values.get(first + usize::from(key)),
            );
            matches!(pair, (Some(Value::Int(given)), Some(Value::Int(known))) if given == known)
        };
        if !agrees(lane.keys[0]) || lane.keys[0].1 != lane.keys[1].1 && !agrees(lane.keys[1]) {
            return None;
        }
        let place = table.history.next_place(row, entry.stamp)?;
        lane.transitions.take(values.get_mut(first + lane.transitions.slot as usize)?)?;
        index += 1;
        counts[entry.kind as usize] += 1;
        place.fill(Entry { index, stamp: entry.stamp, shape: lane.shape });
        Some(())
    };
    for (entry, &row) in stretch.rest() {
        if take(entry, row).is_none() {
            break;
        }
    }
    stretch.next += (index - std::mem::replace(tally.index, index)) as usize;
}

/// Takes events for as long as they are for this table, their rows were guessed, and no clock is due.
/// An event that is interrupted has been counted.
#[inline(never)]
pub(super) fn run_stretch(
    table: &mut Table,
    number: usize,
    stretch: &mut Stretch,
    tally: Tally,
) -> Option<Interruption> {
    let Stretch { batch, lanes, .. } = *stretch;
    let Tally { index: counted, counts, evaluator, quiet_until } = tally;
    let mut index = *counted;
    let (all_arguments, mut interruption) = (batch.all_arguments(), None);
    let counts = &mut counts[..lanes.len()];
    for (entry, &row) in stretch.rest() {
        let Some(Some(lane)) = lanes.get(entry.kind as usize) else { break };
        if lane.table != number || entry.stamp.time > quiet_until || !table.index.has_facts(row, lane.facts) {
            break;
        }
        let (arguments, values) = (&all_arguments[entry.start..], table.rows.values_mut(row));
        let is_right = match lane.only_key {
            Some((position, key)) => arguments[position] == values[key],
            None => has_keys(lane, arguments, values),
        };
        if !is_right {
            break;
        }
        index += 1;
        counts[entry.kind as usize] += 1;
        let progress @ Progress { trail, .. } =
            evaluator.run_quickly(&lane.quick, values, arguments, entry.stamp.time);
        if !progress.is_finished() {
            interruption = Some(Interruption { row, progress });
            break;
        }
        table.history.record(
            row,
            Entry { index, stamp: entry.stamp, shape: lane.shape },
            &lane.stored,
            arguments,
        );
        table.wake_if(trail.changed, row);
    }
    stretch.next += (index - std::mem::replace(counted, index)) as usize;
    interruption
}

#[inline(never)]
fn has_keys(lane: &Lane, arguments: &[Value], values: &[Value]) -> bool {
    Key::in_arguments(&lane.keys, arguments).agrees_with(values)
}

/// Runs a lane's code on a row, and on those after it in its group.
#[inline(always)]
pub(super) fn step_from(
    table: &mut Table,
    lane: &Lane,
    mut row: Row,
    (arguments, index, stamp): (&[Value], u64, &Stamp),
    evaluator: &mut Evaluator,
) -> Option<Interruption> {
    let mut reached = 0;
    loop {
        if !table.index.has_facts(row, lane.member_facts) {
            return Some(Interruption { row, progress: Progress::default() });
        }
        let values = table.rows.values_mut(row);
        let trail =
            match lane.transitions.as_ref().and_then(|table| table.take(&mut values[table.slot as usize])) {
                Some(changed) => Trail { changed, ..Trail::default() },
                None => match evaluator.run_quickly(&lane.quick, values, arguments, stamp.time) {
                    progress if progress.is_finished() => progress.trail,
                    progress => return Some(Interruption { row, progress }),
                },
            };
        table.history.record(row, Entry { index, stamp: *stamp, shape: lane.shape }, &lane.stored, arguments);
        table.wake_if(trail.changed, row);
        let (group, member) = (lane.group?, row);
        row = table.index.groups[group].next(member)?;
        reached += 1;
        if reached > FEW && trail.is_inert() {
            table.rest(group, member);
        }
    }
}
