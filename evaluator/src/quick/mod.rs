//! A shortcut through the commonest operations: those on one instance's ints, booleans, clocks and flat maps.
//!
//! It needs no [`Host`](crate::Host), and stops at the first operation that it cannot do, from which
//! [`Evaluator::run`](crate::Evaluator::run) goes on.

mod step;
mod take;
mod transitions;

use alloc::boxed::Box;
use alloc::vec::Vec;

use self::step::Step;
use self::take::Values;
pub use self::transitions::Transitions;
use crate::{Code, Op, Progress, Time, Trail, Value};

/// Some rules, one after another: a step for each operation of their [`Code`], and one for the end of each.
#[derive(Clone, Debug)]
pub struct Quick {
    steps: Box<[Step]>,
}

impl Quick {
    pub fn new<'a>(rules: impl IntoIterator<Item = &'a Code>) -> Self {
        let (mut steps, mut can_stop) = (Vec::new(), false);
        for code in rules {
            can_stop = code.ops.iter().any(|op| matches!(op, Op::Done | Op::Deadline { .. }));
            let first = steps.len() as u32;
            let position = |op: u32| first + op.min(code.ops.len() as u32);
            steps.extend(code.ops.iter().map(|op| Step::of(op, code, position).unwrap_or(Step::Leave)));
            steps.push(Step::EndOfRule);
        }
        // Running off the end is quicker than a step.
        steps.pop_if(|_| !can_stop);
        Self { steps: steps.into() }
    }

    /// Leaves everything to the evaluator.
    pub fn none() -> Self {
        Self { steps: Box::new([Step::Leave]) }
    }

    /// The table for the first variable that the rules use, if that is an int or a boolean.
    pub fn transitions(&self) -> Option<Transitions> {
        let (slot, is_flag) = match *self.steps.first()? {
            Step::JumpOnFlag { slot, .. } | Step::SetFlag { slot, .. } => (slot, true),
            Step::JumpInRange { slot, .. } | Step::SetInt { slot, .. } => (slot, false),
            _ => return None,
        };
        // Every other variable is null, so a step that uses one stops.
        let mut own = alloc::vec![Value::Null; slot as usize + 1];
        Some(Transitions::new(slot, is_flag, |value| {
            own[slot as usize] = value;
            let progress = self.run(&mut own, &[], Time::default(), &mut Vec::new());
            (progress.is_finished() && !progress.trail.consulted).then(|| own[slot as usize].clone())
        }))
    }

    #[inline(always)]
    pub(crate) fn run(
        &self,
        own: &mut [Value],
        arguments: &[Value],
        now: Time,
        locals: &mut Vec<Value>,
    ) -> Progress {
        let (mut values, mut next, mut trail) = (Values { own, arguments, locals, now }, 0, Trail::default());
        while let Some(step) = self.steps.get(next) {
            match values.take(step, next + 1, &mut trail) {
                Some(following) => next = following,
                None => return Progress { next: next as u32, trail },
            }
        }
        Progress { next: Progress::FINISHED, trail }
    }
}
