//! Lets an agent's events take the kernel's way, so that they share one ring with those of native code.

use std::cell::RefCell;
use std::rc::Rc;

use pltrace_common::record::FEW_VALUES;
use pltrace_monitor::{Stamp, Value};

use crate::order::Content;
use crate::target::{CodeFile, Roles};

/// It is given a message's words and bytes, and the lane's values. It may correct the stamp.
pub type Reader = Box<dyn FnMut(&mut Stamp, &[u64; FEW_VALUES], &[u8], &mut Vec<Value>) -> Content>;

#[derive(Default)]
pub struct Relay {
    /// The agents whose USDT probes are yet to be installed. That is done at the attach, and at each drain.
    pub libraries: Vec<(CodeFile, Roles)>,
    pub reader: Option<Reader>,
    /// The roles whose exits are reported even without the kernel.
    pub followed: Roles,
}

pub type SharedRelay = Rc<RefCell<Relay>>;
