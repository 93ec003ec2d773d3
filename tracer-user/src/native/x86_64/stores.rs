//! The stores that follow a place inside a function. An optimiser can put a store off until the next call, or merge
//! it with a later one, so memory that they write may not yet hold what the source has put there.

use std::ops::Range;

use iced_x86::{FlowControl, InstructionInfoFactory, Register};
use pltrace_common::plan::Code;
use pltrace_common::x86_64::RSP;

use super::graph::Graph;
use super::instructions::{number, writes};
use crate::native::fetch::Fetch;

#[derive(Clone, Default)]
pub struct PendingStores {
    globals: Vec<Range<u64>>,
    /// By their distance from a pointer. Any two pointers are taken to be equal.
    fields: Vec<Range<u64>>,
    /// A bit for each register that points into the frame, whose contents the debug information vouches for.
    frame: u32,
}

impl PendingStores {
    pub fn after(graph: &Graph, start: u64, frame: Option<&Fetch>) -> Self {
        let mut stores = Self { frame: frame.map_or(0, Fetch::registers) | 1 << RSP, ..Self::default() };
        let is_call = |address| {
            let kind = graph.instructions.get(&address).map(|instruction| instruction.flow_control());
            matches!(kind, Some(FlowControl::Call | FlowControl::IndirectCall))
        };
        let (reached, mut factory) =
            (graph.forward([start], |address| !is_call(address)), InstructionInfoFactory::new());
        for instruction in reached.iter().filter_map(|address| graph.instructions.get(address)) {
            for used in factory.info(instruction).used_memory().iter().filter(|used| writes(used.access())) {
                let bytes =
                    used.displacement()..used.displacement().saturating_add(used.memory_size().size() as u64);
                match number(used.base()) {
                    _ if used.base() == Register::None => stores.globals.push(bytes),
                    Some(base) if stores.frame >> base & 1 == 1 => {}
                    _ => stores.fields.push(bytes),
                }
            }
        }
        stores
    }

    pub fn could_change(&self, fetch: &Fetch) -> bool {
        let mut overlaps = false;
        fetch.walk(&mut |part| {
            if let Fetch::Unary(Code::Load, base, bytes, offset) = part {
                let (written, start) = match **base {
                    Fetch::Linked(address) => (&self.globals[..], address.0.wrapping_add(*offset)),
                    Fetch::Register(register) if self.frame >> register & 1 == 1 => (&[][..], 0),
                    _ => (&self.fields[..], *offset),
                };
                overlaps |= written
                    .iter()
                    .any(|store| store.start < start.saturating_add((*bytes).into()) && start < store.end);
            }
            true
        });
        overlaps
    }
}
