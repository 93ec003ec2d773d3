//! What rules do for each small value of one variable, where that alone decides: an automaton or a flag.

use crate::Value;

const STATES: usize = 32;
const UNKNOWN: u8 = u8::MAX;

#[derive(Clone, Debug)]
pub struct Transitions {
    /// The variable's place in its row.
    pub slot: u32,
    /// The variable is a boolean.
    is_flag: bool,
    next: [u8; STATES],
}

impl Transitions {
    /// `outcome` gives the variable's next value, if the rules need nothing else and do nothing else.
    pub(crate) fn new(slot: u32, is_flag: bool, mut outcome: impl FnMut(Value) -> Option<Value>) -> Self {
        let next = |state: usize| match outcome(if is_flag { (state > 0).into() } else { state.into() }) {
            Some(Value::Int(int)) => int.try_into().unwrap_or(UNKNOWN),
            Some(Value::Boolean(boolean)) => boolean.into(),
            _ => UNKNOWN,
        };
        Self { slot, is_flag, next: core::array::from_fn(next) }
    }

    /// Takes the transition if it is known, and returns whether that changed the variable.
    /// No branch depends on which one it is.
    #[inline(always)]
    pub fn take(&self, variable: &mut Value) -> Option<bool> {
        let next = |state: usize| self.next.get(state).copied().filter(|&next| next != UNKNOWN);
        if self.is_flag {
            let Value::Boolean(boolean) = variable else { return None };
            let next = next((*boolean).into())? & 1 == 1;
            Some(core::mem::replace(boolean, next) != next)
        } else {
            let Value::Int(int) = variable else { return None };
            let next = next(*int as usize)?.into();
            Some(core::mem::replace(int, next) != next)
        }
    }
}
