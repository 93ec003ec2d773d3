//! All that depends on the processor: the calling convention, and what its instructions do.

pub mod abi;
mod arrivals;
pub mod detour;
mod doors;
pub mod entry;
pub mod flow;
pub mod graph;
pub mod instructions;
pub mod operands;
pub mod prologue;
pub mod stores;
pub mod system_calls;
