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

pub fn monotonic_nanos() -> u64 {
    crate::pool::read_clock(clock_gettime)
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
