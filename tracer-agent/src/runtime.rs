//! The little that the agent takes from the process's C library, whichever that is.

use alloc::boxed::Box;
use core::ffi::{c_int, c_uint, c_void};

use rustix::thread::Timespec;

type Work = Box<dyn FnOnce() + Send>;
/// Room for any C library's `pthread_attr_t`.
type Attributes = [usize; 16];

unsafe extern "C" {
    fn pthread_attr_init(attributes: *mut Attributes) -> c_int;
    fn pthread_attr_setstacksize(attributes: *mut Attributes, bytes: usize) -> c_int;
    fn pthread_create(
        thread: *mut usize,
        attributes: *const Attributes,
        start: unsafe extern "C" fn(*mut c_void) -> usize,
        work: *mut c_void,
    ) -> c_int;
    fn pthread_detach(thread: usize) -> c_int;
    pub fn pthread_key_create(key: *mut c_uint, destructor: unsafe extern "C" fn(*mut c_void)) -> c_int;
    pub safe fn pthread_getspecific(key: c_uint) -> *mut c_void;
    pub fn pthread_setspecific(key: c_uint, value: *const c_void) -> c_int;
    fn clock_gettime(clock: c_int, time: *mut Timespec) -> c_int;
}

#[inline(always)]
pub fn monotonic_nanos() -> u64 {
    const CLOCK_MONOTONIC: c_int = 1;
    let mut time = Timespec::default();
    // SAFETY: the structure is C's.
    unsafe { clock_gettime(CLOCK_MONOTONIC, &raw mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

#[inline(always)]
pub fn prefetch_for_writing<T>(place: &T) {
    // SAFETY: it is only a hint.
    unsafe { core::arch::asm!("prefetchw [{}]", in(reg) place, options(readonly, nostack, preserves_flags)) }
}

pub fn spawn(work: Work) {
    /// musl's default is too small for Java code.
    const STACK_BYTES: usize = 2 << 20;
    unsafe extern "C" fn start(work: *mut c_void) -> usize {
        // SAFETY: this is the box from below.
        (unsafe { Box::from_raw(work.cast::<Work>()) })();
        0
    }
    let (mut thread, mut attributes, work) = (0, Attributes::default(), Box::into_raw(Box::new(work)));
    // SAFETY: the new thread takes the box over, if there is one.
    unsafe {
        pthread_attr_init(&raw mut attributes);
        pthread_attr_setstacksize(&raw mut attributes, STACK_BYTES);
        match pthread_create(&raw mut thread, &raw const attributes, start, work.cast()) {
            0 => _ = pthread_detach(thread),
            _ => drop(Box::from_raw(work)),
        }
    }
}

pub fn sleep(microseconds: i64) {
    _ = rustix::thread::nanosleep(&Timespec { tv_sec: 0, tv_nsec: 1000 * microseconds });
}

#[cfg(panic = "abort")]
mod standalone {
    use core::alloc::{GlobalAlloc, Layout};

    unsafe extern "C" {
        fn posix_memalign(memory: *mut *mut u8, alignment: usize, bytes: usize) -> i32;
        fn free(memory: *mut u8);
        safe fn abort() -> !;
    }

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
        abort()
    }

    // The precompiled `alloc` names these, though nothing unwinds.
    core::arch::global_asm!(
        ".globl rust_eh_personality, _Unwind_Resume",
        ".hidden rust_eh_personality, _Unwind_Resume",
        "rust_eh_personality: _Unwind_Resume: ud2"
    );
}
