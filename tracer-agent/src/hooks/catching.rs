//! Catches the C++ exceptions that leave a call of pltrace's. The unwinder would otherwise end the program, since it
//! knows nothing of the agent's frames. So it is told of one, for as long as any such call lasts.

use core::ffi::{c_int, c_void};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU32, AtomicU64};

use super::invoke::call;
use super::layout::{Catching, Invocation, UNWINDER_FUNCTIONS};

/// pltrace writes these, in a program that has them.
#[cfg_attr(feature = "hooks", unsafe(export_name = "pltrace_unwinder"))]
static UNWINDER: [AtomicU64; UNWINDER_FUNCTIONS.len()] = [const { AtomicU64::new(0) }; _];

const REGISTER: usize = 0;
const DEREGISTER: usize = 1;
const SET_REGISTER: usize = 2;
const BEGIN_CATCH: usize = 3;
const END_CATCH: usize = 4;

/// In `rdx` when a call comes back with its exception in `rax`.
const THROWN: u64 = 0x7468_726f_776e_91c4;
const IS_LOCKED: u32 = 1 << 31;
/// A child can inherit the lock from a thread that it does not have.
const MAX_SPINS: u32 = 1 << 26;
/// No less than the code of [`call`] has.
const CALL_BYTES: u64 = 512;

extern "C" fn personality(_: c_int, actions: c_int, _: u64, exception: u64, context: *mut c_void) -> c_int {
    const SEARCH_PHASE: c_int = 1;
    const FORCE_UNWIND: c_int = 8;
    const HANDLER_FOUND: c_int = 6;
    const INSTALL_CONTEXT: c_int = 7;
    const CONTINUE_UNWIND: c_int = 8;
    if actions & (SEARCH_PHASE | FORCE_UNWIND) != 0 {
        return if actions & FORCE_UNWIND == 0 { HANDLER_FOUND } else { CONTINUE_UNWIND };
    }
    // SAFETY: that is `_Unwind_SetGR`.
    let set = unsafe {
        core::mem::transmute::<u64, extern "C" fn(*mut c_void, c_int, u64)>(
            UNWINDER[SET_REGISTER].load(Relaxed),
        )
    };
    (set(context, 0, exception), set(context, 1, THROWN), INSTALL_CONTEXT).2
}

/// An `.eh_frame` section for [`call`]: its frame is at `rbp + 16`, has that personality, and is the last.
fn table() -> [u64; 9] {
    let (personality, code) = (personality as *const () as u64, call as *const () as u64);
    let common = [
        28,
        u64::from_le_bytes(*b"\x01zP\0\x01\x78\x10\x09"),
        personality << 8,
        personality >> 56 | 0x1007_1006_0c00,
    ];
    [common[0], common[1], common[2], common[3], 28 | 36 << 32, code, CALL_BYTES, 0, 0]
}

/// # Safety
/// The function must take these arguments.
unsafe fn ask(function: usize, [first, second]: [u64; 2]) {
    let (function, integers) = (UNWINDER[function].load(Relaxed), [first, second, 0, 0, 0, 0]);
    // SAFETY: the caller has promised that.
    unsafe { call(&mut Invocation { function, integers, ..Invocation::default() }) }
}

/// Adds to the count of calls. `on_edge` runs if that leaves zero or comes to it.
fn count(calls: &AtomicU32, change: i32, on_edge: impl FnOnce()) -> Option<()> {
    let before =
        (0..MAX_SPINS).map(|_| calls.fetch_or(IS_LOCKED, Acquire)).find(|before| before & IS_LOCKED == 0)?;
    let after = before.wrapping_add_signed(change);
    (before == 0 || after == 0).then(on_edge);
    calls.store(after, Release);
    Some(())
}

impl Catching {
    /// Returns whether it threw.
    ///
    /// # Safety
    /// The function must take these arguments.
    pub(super) unsafe fn call(&self, invocation: &mut Invocation) -> bool {
        let places = [self.table.as_ptr() as u64, self.registration.as_ptr() as u64];
        // SAFETY: each of the unwinder's functions is given what it takes, and the table outlasts its registration.
        unsafe {
            let register = || {
                self.table.iter().zip(table()).for_each(|(place, word)| place.store(word, Relaxed));
                ask(REGISTER, places);
            };
            let is_guarded =
                UNWINDER[END_CATCH].load(Relaxed) != 0 && count(&self.calls, 1, register).is_some();
            call(invocation);
            let [exception, mark, ..] = invocation.integers;
            if is_guarded && mark == THROWN {
                ask(BEGIN_CATCH, [exception, 0]);
                ask(END_CATCH, [0; 2]);
            }
            is_guarded && (count(&self.calls, -1, || ask(DEREGISTER, places)), mark == THROWN).1
        }
    }
}
