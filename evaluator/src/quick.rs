//! A shortcut through the commonest operations: those on one instance's ints, booleans and clocks.
//!
//! It needs no [`Host`](crate::Host), and stops at the first operation that it cannot do, from which
//! [`Evaluator::run`](crate::Evaluator::run) goes on.

use alloc::boxed::Box;
use alloc::vec::Vec;

use crate::transitions::Transitions;
use crate::{Binary, Clock, Code, Comparison, Op, Operand, Progress, Time, Trail, Value};

/// Some rules, one after another: a step for each operation of their [`Code`], and one for the end of each.
#[derive(Clone, Debug)]
pub struct Quick {
    steps: Box<[Step]>,
}

#[derive(Clone, Copy, Debug)]
#[repr(u8)]
enum Step {
    Leave,
    Done,
    /// Stops if the instance is done, or a deadline must be queued.
    EndOfRule,
    Jump {
        target: u32,
    },
    JumpOnFlag {
        when: bool,
        slot: u32,
        target: u32,
    },
    /// Any comparison of a variable with a constant. The range may wrap around.
    JumpInRange {
        slot: u32,
        target: u32,
        first: i64,
        span: u64,
    },
    JumpOnComparison {
        when: bool,
        comparison: Comparison,
        target: u32,
        left: Int,
        right: Int,
    },
    Reset {
        slot: u32,
    },
    Deadline {
        slot: u32,
        after: Time,
    },
    SetFlag {
        value: bool,
        slot: u32,
    },
    SetInt {
        slot: u32,
        value: i64,
    },
    Sum {
        subtracts: bool,
        to: Int,
        left: Int,
        right: Int,
    },
}

/// An operand that is likely to be an int.
#[derive(Clone, Copy, Debug)]
enum Int {
    Own(u32),
    Argument(u32),
    Constant(i32),
    Local(u32),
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

impl Step {
    fn of(op: &Op, code: &Code, position: impl Fn(u32) -> u32) -> Option<Self> {
        let constant = |operand| match operand {
            Operand::Constant(index) => code.constants.get(index as usize),
            _ => None,
        };
        let int = |operand| match (operand, constant(operand)) {
            (Operand::Own(slot), _) => Some(Int::Own(slot)),
            (Operand::Argument(position), _) => Some(Int::Argument(position)),
            (Operand::Local(index), _) => Some(Int::Local(index)),
            (_, Some(&Value::Int(int))) => int.try_into().ok().map(Int::Constant),
            _ => None,
        };
        Some(match *op {
            Op::Done => Self::Done,
            Op::Reset { clock: Operand::Own(slot) } => Self::Reset { slot },
            Op::Deadline { to: Operand::Own(slot), after } => Self::Deadline { slot, after },
            Op::Jump { target } => Self::Jump { target: position(target) },
            Op::JumpOn { when, operand: Operand::Own(slot), target } => {
                Self::JumpOnFlag { when, slot, target: position(target) }
            }
            Op::JumpOnComparison { when, comparison, left, right, target } => {
                let target = position(target);
                match (int(left)?, int(right)?) {
                    (Int::Own(slot), Int::Constant(limit)) => {
                        let (first, last) = range(comparison, when, limit.into());
                        Self::JumpInRange { slot, target, first, span: last.wrapping_sub(first) as u64 }
                    }
                    (left, right) => Self::JumpOnComparison { when, comparison, target, left, right },
                }
            }
            Op::Copy { to, from } => match (to, constant(from)) {
                (Operand::Own(slot), Some(&Value::Boolean(value))) => Self::SetFlag { value, slot },
                (Operand::Own(slot), Some(&Value::Int(value))) => Self::SetInt { slot, value },
                _ => Self::Sum { subtracts: false, to: int(to)?, left: int(from)?, right: Int::Constant(0) },
            },
            Op::Binary { operator: operator @ (Binary::Add | Binary::Subtract), to, left, right } => {
                let subtracts = operator == Binary::Subtract;
                Self::Sum { subtracts, to: int(to)?, left: int(left)?, right: int(right)? }
            }
            _ => return None,
        })
    }
}

/// The first and the last int whose comparison with `limit` gives `result`.
fn range(comparison: Comparison, result: bool, limit: i64) -> (i64, i64) {
    let (first, last) = match comparison {
        Comparison::Equal => (limit, limit),
        Comparison::NotEqual => (limit + 1, limit - 1),
        Comparison::Less => (i64::MIN, limit - 1),
        Comparison::LessOrEqual => (i64::MIN, limit),
        Comparison::Greater => (limit + 1, i64::MAX),
        Comparison::GreaterOrEqual => (limit, i64::MAX),
    };
    if result { (first, last) } else { (last.wrapping_add(1), first.wrapping_sub(1)) }
}

struct Values<'a> {
    own: &'a mut [Value],
    arguments: &'a [Value],
    locals: &'a mut Vec<Value>,
    now: Time,
}

impl Values<'_> {
    /// Returns the position of the next step. If it returns nothing, it has written nothing.
    #[inline(always)]
    fn take(&mut self, step: &Step, next: usize, trail: &mut Trail) -> Option<usize> {
        let jump_if = |jumps: bool, target: u32| Some(if jumps { target as usize } else { next });
        match *step {
            Step::Leave => return None,
            Step::Done => trail.done = true,
            Step::Reset { slot } => {
                self.set_from_now(slot, Value::Clock(Clock::Running { since: self.now }), trail)?
            }
            Step::Deadline { slot, after } => {
                self.set_from_now(
                    slot,
                    Time::from_nanos(self.now.nanos.checked_add(after.nanos)?).into(),
                    trail,
                )?;
                trail.started_clock = true;
            }
            Step::EndOfRule => return (!trail.done && !trail.started_clock).then_some(next),
            Step::Jump { target } => return jump_if(true, target),
            Step::JumpOnFlag { when, slot, target } => return jump_if(*self.flag(slot)? == when, target),
            Step::JumpInRange { slot, target, first, span } => {
                return jump_if(self.place(Int::Own(slot))?.wrapping_sub(first) as u64 <= span, target);
            }
            Step::JumpOnComparison { when, comparison, target, left, right } => {
                let order = self.read(left, trail)?.cmp(&self.read(right, trail)?);
                return jump_if(comparison.accepts(order) == when, target);
            }
            Step::SetFlag { value, slot } => {
                trail.changed |= core::mem::replace(self.flag(slot)?, value) != value
            }
            Step::SetInt { slot, value } => self.write(Int::Own(slot), value, trail)?,
            Step::Sum { subtracts, to, left, right } => {
                let (left, right) = (self.read(left, trail)?, self.read(right, trail)?);
                self.write(
                    to,
                    if subtracts { left.checked_sub(right) } else { left.checked_add(right) }?,
                    trail,
                )?;
            }
        }
        Some(next)
    }

    #[inline(always)]
    fn set_from_now(&mut self, slot: u32, value: Value, trail: &mut Trail) -> Option<()> {
        self.own.get_mut(slot as usize)?.set(value);
        (trail.changed, trail.consulted) = (true, true);
        Some(())
    }

    #[inline(always)]
    fn flag(&mut self, slot: u32) -> Option<&mut bool> {
        if let Value::Boolean(flag) = self.own.get_mut(slot as usize)? { Some(flag) } else { None }
    }

    #[inline(always)]
    fn place(&mut self, variable: Int) -> Option<&mut i64> {
        let value = match variable {
            Int::Own(slot) => self.own.get_mut(slot as usize)?,
            Int::Local(index) => self.locals.get_mut(index as usize)?,
            Int::Argument(_) | Int::Constant(_) => return None,
        };
        if let Value::Int(int) = value { Some(int) } else { None }
    }

    #[inline(always)]
    fn read(&mut self, operand: Int, trail: &mut Trail) -> Option<i64> {
        match operand {
            Int::Constant(int) => Some(int.into()),
            Int::Argument(position) => {
                trail.consulted = true;
                if let Value::Int(int) = self.arguments.get(position as usize)? { Some(*int) } else { None }
            }
            _ => self.place(operand).copied(),
        }
    }

    #[inline(always)]
    fn write(&mut self, to: Int, value: i64, trail: &mut Trail) -> Option<()> {
        let previous = core::mem::replace(self.place(to)?, value);
        trail.changed |= previous != value && matches!(to, Int::Own(_));
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_holds_exactly_the_ints_that_compare_so() {
        use Comparison::*;
        for comparison in [Equal, NotEqual, Less, LessOrEqual, Greater, GreaterOrEqual] {
            for (result, int) in [false, true]
                .into_iter()
                .flat_map(|result| [i64::MIN, -8, -7, -6, 0, i64::MAX].map(|int| (result, int)))
            {
                let (first, last) = range(comparison, result, -7);
                let is_inside = int.wrapping_sub(first) as u64 <= last.wrapping_sub(first) as u64;
                assert_eq!(is_inside, comparison.accepts(int.cmp(&-7)) == result, "{int} {comparison:?}");
            }
        }
    }
}
