//! The hosts that a monitor knows, and how an event's stamp names one.

use std::cell::RefCell;
use std::rc::Rc;

use pltrace_monitor::{Stamp, Time};
use serde::{Deserialize, Serialize};

use super::wire::Plays;

/// Linux has no id of more bits.
const ID_BITS: u32 = 22;
const ID: u32 = (1 << ID_BITS) - 1;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Peer {
    pub name: String,
    pub standing: Standing,
    pub plays: Plays,
    pub patience: Time,
    pub keeps_objects: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Standing {
    /// The others' events wait for its watermark.
    Present,
    /// Its events are being missed.
    Silent,
    #[default]
    Gone,
}

/// By number. Zero is no host.
#[derive(Clone, Default)]
pub struct Roster(pub Rc<RefCell<Vec<Peer>>>);

/// It fits in a stamp's two ids, which a spec that spans hosts cannot read.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Origin {
    pub host: u16,
    pub pid: u32,
    pub tid: u32,
    /// See [`Monitor::doubt_order`](pltrace_monitor::Monitor::doubt_order).
    pub is_unordered: bool,
}

impl Peer {
    pub fn plays(&self, component: Option<&str>) -> bool {
        component
            .zip(self.plays.as_ref())
            .is_none_or(|(component, own)| own.iter().any(|own| own == component))
    }
}

impl Roster {
    pub fn get(&self, host: u16) -> Option<Peer> {
        self.0.borrow().get(usize::from(host)).filter(|_| host != 0).cloned()
    }
}

impl Origin {
    #[inline(always)]
    pub fn at(self, time: Time) -> Stamp {
        let ([low, high], fit) =
            (self.host.to_le_bytes().map(u32::from), |id: u32| if id > ID { 0 } else { id });
        Stamp {
            time,
            pid: fit(self.pid) | low << ID_BITS,
            tid: fit(self.tid) | high << ID_BITS | u32::from(self.is_unordered) << 31,
        }
    }

    #[inline(always)]
    pub fn of(Stamp { pid, tid, .. }: Stamp) -> Self {
        let host = u16::from_le_bytes([pid, tid].map(|id| (id >> ID_BITS) as u8));
        Self { host, pid: pid & ID, tid: tid & ID, is_unordered: tid >> 31 == 1 }
    }
}

#[test]
fn an_origin_survives_its_stamp() {
    for origin in [
        Origin { host: u16::MAX, pid: ID, tid: ID, is_unordered: false },
        Origin { host: 256, pid: 1, tid: 0, is_unordered: true },
    ] {
        assert_eq!(Origin::of(origin.at(Time::default())), origin);
    }
}
