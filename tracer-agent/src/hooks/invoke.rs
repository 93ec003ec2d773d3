//! Calls one of the program's functions for pltrace, and leaves the thread as it was.

use core::sync::atomic::Ordering::Relaxed;

use super::Passage;
use super::layout::{Duty, HAS_THROWN, Invocation, may};
use super::memory::system_call;
use crate::pool::Chunk;

const SIGPROCMASK: u64 = 14;
const SIG_BLOCK: u64 = 0;
const SIG_SETMASK: u64 = 2;
/// `SIGILL`, `SIGTRAP`, `SIGBUS`, `SIGFPE`, `SIGSEGV` and `SIGSYS`. The kernel kills a thread that raises one while it is blocked.
const FAULTS: u64 = 1 << 3 | 1 << 4 | 1 << 6 | 1 << 7 | 1 << 10 | 1 << 30;

/// 32 to 34, with which C libraries reach every thread, as for `setuid`.
const LIBRARY_SIGNALS: u64 = 7 << 31;

/// x87, SSE, AVX and AVX-512.
const SAVED_STATE: u32 = 0xE7;
const SAVED_BYTES: usize = 2688;

impl Passage<'_> {
    #[inline(never)]
    pub(super) fn invoke(&self, parcel: &Chunk) {
        let [length, words @ ..] = &parcel.words;
        let is_servant = self.site.duty == Duty::Serve;
        if is_servant && self.home.own.idle_servants.fetch_sub(1, Relaxed) == 1 {
            self.summon();
        }
        // SAFETY: only pltrace and this process can write to the parcel, and pltrace has typed the call.
        unsafe { self.call_muted(&mut *words.as_ptr().cast_mut().cast()) };
        length.store(size_of::<Invocation>() as u64, Relaxed);
        self.home.own.idle_servants.fetch_add(is_servant.into(), Relaxed);
    }

    /// Signals must wait meanwhile, since the events of their handlers would be muted too.
    ///
    /// # Safety
    /// The function must take these arguments.
    pub(super) unsafe fn call_muted(&self, invocation: &mut Invocation) {
        let was_muted = self.thread.identity.is_muted.replace(true);
        // SAFETY: that is the C library's `__errno_location`, which only computes an address. The caller vouches for the rest.
        let work = || unsafe {
            let locate =
                core::mem::transmute::<u64, Option<extern "C" fn() -> *mut i32>>(invocation.errno_location);
            let errno = locate.map(|locate| locate()).map(|place| (place, *place));
            let has_thrown = self.home.inherited.catching.call(invocation);
            errno.into_iter().for_each(|(place, value)| *place = value);
            has_thrown
        };
        let (has_thrown, nanos) = self.pool.timed(self.may(may::TIME_CALLS), work);
        invocation.cpu_nanos = if has_thrown { HAS_THROWN } else { nanos };
        self.thread.identity.is_muted.set(was_muted);
    }

    /// Gives what [`Self::let_signals_in`] needs.
    pub(super) fn hold_signals_off(&self) -> u64 {
        self.mask(SIG_BLOCK, !(FAULTS | LIBRARY_SIGNALS))
    }

    pub(super) fn let_signals_in(&self, before: u64) {
        self.mask(SIG_SETMASK, before);
    }

    fn mask(&self, how: u64, signals: u64) -> u64 {
        let mut before = 0u64;
        let arguments = [how, (&raw const signals) as u64, (&raw mut before) as u64, 8, 0, 0];
        // SAFETY: it writes only to `before`.
        self.may(may::MASK_SIGNALS).then(|| unsafe { system_call(SIGPROCMASK, arguments) });
        before
    }
}

#[unsafe(naked)]
pub(super) unsafe extern "C" fn call(invocation: &mut Invocation) {
    core::arch::naked_asm!(
        "push rbp",
        "mov rbp, rsp",
        "push rbx",
        "mov rbx, rdi",
        "sub rsp, {saved_bytes}",
        "and rsp, -64",
        // The area's header must be zeros.
        "xor eax, eax",
        "lea rdi, [rsp + 512]",
        "mov ecx, 8",
        "rep stosq",
        "mov eax, {saved_state}",
        "xor edx, edx",
        "xsave64 [rsp]",
        "emms",
        ".irp number, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0",
        "push qword ptr [rbx + {stack} + 8 * \\number]",
        ".endr",
        ".irp number, 0, 1, 2, 3, 4, 5, 6, 7",
        "movq xmm\\number, qword ptr [rbx + {floats} + 8 * \\number]",
        ".endr",
        ".set place, {integers}",
        ".irp name, rdi, rsi, rdx, rcx, r8, r9",
        "mov \\name, [rbx + place]",
        ".set place, place + 8",
        ".endr",
        // A variadic function is told how many vector registers may be in use.
        "mov eax, 8",
        "call [rbx + {function}]",
        "mov [rbx + {integers}], rax",
    "mov [rbx + {integers} + 8], rdx",
        "movq qword ptr [rbx + {floats}], xmm0",
        "add rsp, 80",
        "mov eax, {saved_state}",
        "xor edx, edx",
        "xrstor64 [rsp]",
        "mov rbx, [rbp - 8]",
        "leave",
        "ret",
        saved_bytes = const SAVED_BYTES,
        saved_state = const SAVED_STATE,
        function = const core::mem::offset_of!(Invocation, function),
        integers = const core::mem::offset_of!(Invocation, integers),
        floats = const core::mem::offset_of!(Invocation, floats),
        stack = const core::mem::offset_of!(Invocation, stack),
    )
}
