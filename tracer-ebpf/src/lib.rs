//! The eBPF programs: one runs fetch plans at probe sites, and three follow the targets' processes.
//!
//! `cargo xtask build-ebpf` builds them. For any other target than eBPF this crate is empty.

#![cfg(target_arch = "bpf")]
#![no_std]
// eBPF has an atomic add, which `core::sync::atomic` does not offer on this target.
#![feature(core_intrinsics)]
#![allow(internal_features)]

mod family;
mod probe;
mod ring;
mod task;

use aya_ebpf::Global;
use pltrace_common::kernel::Settings;

#[unsafe(no_mangle)]
static SETTINGS: Global<Settings> = {
    // SAFETY: the settings are plain numbers.
    Global::new(unsafe { core::mem::zeroed() })
};

/// Reads one of the settings. The verifier knows its value, and drops the code that it rules out.
macro_rules! setting {
    ($($field:ident).+) => {{
        let settings = (&raw const $crate::SETTINGS).cast::<pltrace_common::kernel::Settings>();
        // SAFETY: `Global` is transparent, and nothing writes it once the programs are loaded.
        unsafe { (&raw const (*settings).$($field).+).read_volatile() }
    }};
}
use setting;

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// The verifier refuses this loop, so a program that can panic does not load.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
