//! Takes one step.

use alloc::vec::Vec;

use super::step::{Int, MapEntry, Small, Step};
use crate::arithmetic::readable;
use crate::{Clock, Map, Time, Trail, Value};

pub(super) struct Values<'a> {
    pub own: &'a mut [Value],
    pub arguments: &'a [Value],
    pub locals: &'a mut Vec<Value>,
    pub now: Time,
}

impl Values<'_> {
    /// Returns the position of the next step. If it returns nothing, it has written nothing.
    #[inline(always)]
    pub fn take(&mut self, step: &Step, next: usize, trail: &mut Trail) -> Option<usize> {
        let jump_if = |jumps: bool, target: u32| Some(if jumps { target as usize } else { next });
        match *step {
            Step::Leave => return None,
            Step::Done => trail.done = true,
            Step::JumpOnLocal { when, index, target } => {
                let Value::Boolean(flag) = self.locals.get(index as usize)? else { return None };
                return jump_if(*flag == when, target);
            }
            Step::Get { entry, to, absent } => {
                let (map, key) = entry.open(self.own, self.arguments, trail)?;
                let absent = match absent {
                    Small::False => &Value::Boolean(false),
                    Small::Zero => &Value::Int(0),
                };
                self.locals.get_mut(to as usize)?.assign(map.get(key).unwrap_or(absent));
            }
            Step::Has { entry, to } => {
                let (map, key) = entry.open(self.own, self.arguments, trail)?;
                self.locals.get_mut(to as usize)?.set(map.get(key).is_some().into());
            }
            Step::SetEntryToFlag { value, entry } => self.set_entry(entry, value.into(), trail)?,
            Step::SetEntryToInt { entry, from } => {
                let value = self.read(from, trail)?;
                self.set_entry(entry, value.into(), trail)?;
            }
            Step::Delete { entry } => {
                let (map, key) = entry.open(self.own, self.arguments, trail)?;
                trail.changed |= map.remove(key);
            }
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
    fn set_entry(&mut self, entry: MapEntry, value: Value, trail: &mut Trail) -> Option<()> {
        let (map, key) = entry.open(self.own, self.arguments, trail)?;
        let (place, _) = map.entry(key);
        trail.changed |= !place.is_identical(&value);
        place.set(value);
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
        match to {
            Int::Local(index) => self.locals.get_mut(index as usize)?.set(value.into()),
            _ => trail.changed |= core::mem::replace(self.place(to)?, value) != value,
        }
        Some(())
    }
}

impl MapEntry {
    #[inline(always)]
    fn open<'a>(
        self,
        own: &'a mut [Value],
        arguments: &'a [Value],
        trail: &mut Trail,
    ) -> Option<(&'a mut Map, &'a Value)> {
        let Value::Map(map) = own.get_mut(self.slot as usize)? else { return None };
        trail.consulted = true;
        Some((map, readable(arguments.get(self.key as usize)?).ok()?))
    }
}
