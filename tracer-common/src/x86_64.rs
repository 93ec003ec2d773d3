//! The registers of x86-64, by their DWARF numbers, which are also their slots in a plan.

pub const RAX: u8 = 0;
pub const RDX: u8 = 1;
pub const RCX: u8 = 2;
pub const RSI: u8 = 4;
pub const RDI: u8 = 5;
pub const RSP: u8 = 7;
pub const R8: u8 = 8;
pub const R9: u8 = 9;
/// The address of the probe, even on a return through the kernel's trampoline.
pub const RIP: u8 = 16;

pub const REGISTERS: usize = 17;
