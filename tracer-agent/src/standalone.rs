//! What a shared object needs in place of Rust's standard library.

use core::alloc::{GlobalAlloc, Layout};

unsafe extern "C" {
    fn posix_memalign(memory: *mut *mut u8, alignment: usize, bytes: usize) -> i32;
    fn free(memory: *mut u8);
}

/// Hooks never allocate, so the linker leaves this out of them.
struct Malloc;

#[global_allocator]
static ALLOCATOR: Malloc = Malloc;

// SAFETY: these are C's own guarantees.
unsafe impl GlobalAlloc for Malloc {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let mut memory = core::ptr::null_mut();
        // SAFETY: the alignment is a power of two, and at least a pointer's.
        unsafe { posix_memalign(&raw mut memory, layout.align().max(8), layout.size()) };
        memory
    }

    unsafe fn dealloc(&self, memory: *mut u8, _: Layout) {
        // SAFETY: it came from `alloc`.
        unsafe { free(memory) }
    }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // SAFETY: it only faults.
    unsafe { core::arch::asm!("ud2", options(noreturn)) }
}

// The precompiled `alloc` names these, though nothing unwinds.
core::arch::global_asm!(
    ".globl rust_eh_personality, _Unwind_Resume",
    ".hidden rust_eh_personality, _Unwind_Resume",
    "rust_eh_personality: _Unwind_Resume: ud2"
);
