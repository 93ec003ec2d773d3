//! The implementations of an IFUNC: a function whose code the loader chooses, as it does for `strlen`.

use std::collections::BTreeSet;

use iced_x86::{FlowControl, OpKind};

use crate::native::elf::{Address, Image};
use crate::native::x86_64::flow::Flow;

/// Every function whose address the chooser takes. Only the chosen one ever runs, so all can be probed.
/// None if it may also choose what it learns from other code.
pub fn implementations(image: &Image, chooser: Address) -> Option<BTreeSet<Address>> {
    let (flow, mut found) = (Flow::of(image, chooser), BTreeSet::new());
    for instruction in flow.graph.instructions.values() {
        // A call that ends the code is the stack protector's, and does not return.
        let returns = flow.graph.instructions.contains_key(&instruction.next_ip());
        if returns && matches!(instruction.flow_control(), FlowControl::Call | FlowControl::IndirectCall) {
            let callees = image.functions_at(Address(instruction.near_branch_target()));
            callees.iter().find(|callee| callee.name == "__cpu_indicator_init")?;
        }
        let immediates = (0..instruction.op_count()).filter(|&operand| {
            matches!(
                instruction.op_kind(operand),
                OpKind::Immediate32 | OpKind::Immediate32to64 | OpKind::Immediate64
            )
        });
        found.extend(
            immediates
                .map(|operand| Address(instruction.immediate(operand)))
                .filter(|_| image.has_fixed_addresses()),
        );
        if instruction.is_ip_rel_memory_operand() {
            let address = Address(instruction.ip_rel_memory_address());
            found.insert(
                image
                    .table_entries()
                    .find(|&(entry, _)| entry == address)
                    .map_or(address, |(_, target)| target),
            );
        }
    }
    found.retain(|address| {
        image.has_code_at(address.0)
            && image.extent(address.0).is_some_and(|extent| extent.start == address.0)
    });
    Some(found).filter(|found| !found.is_empty() && !flow.has_unknown_exit)
}
