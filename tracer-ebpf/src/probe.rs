//! Runs a site's fetch plan in the thread that reached it.

use core::ffi::c_void;
use core::mem::MaybeUninit;

use aya_ebpf::bindings::{BPF_ANY, BPF_F_NO_PREALLOC};
use aya_ebpf::helpers::generated::{
    bpf_copy_from_user, bpf_get_attach_cookie, bpf_get_func_ip, bpf_loop, bpf_probe_read_user_str,
};
use aya_ebpf::macros::{map, uprobe};
use aya_ebpf::maps::{Array, HashMap, PerCpuArray};
use aya_ebpf::programs::ProbeContext;
use pltrace_common::interpreter::{FAULTED, Machine, Word, step};
use pltrace_common::kernel::{Call, RETURN_COOKIE, RUNS_MUTED, SITE_BITS};
use pltrace_common::plan::{
    Code, FIRST_RECALLED, FIRST_VALUE, FLAGS, Frame, KEPT_VALUES, MAX_STEPS, MAX_STRING_BYTES, MAX_VALUES, Op,
};
use pltrace_common::record::{
    FEW_VALUES, LOADING, NULL_STRING, OVERLONG_STRING, PATH_BYTES, STRING, UNREADABLE_STRING,
};
use pltrace_common::x86_64::RIP;

use crate::family::{roles, send_program};
use crate::ring::{Priority, Record, count_loss, is_enabled, send};
use crate::setting;
use crate::task::{Task, current_ids};

const PAGE_BYTES: u64 = 4096;

/// With its headers, a record for this much text fills two cache lines.
const SHORT_STRING_BYTES: u64 = 88;

/// The kernel's `MAX_URETPROBE_DEPTH`. It silently skips the returns of deeper calls.
const MAX_DIVERTED_RETURNS: u32 = 64;

/// By link and low address bits, the position of a site's first operation.
#[map]
static SITES: Array<u32> = Array::with_max_entries(1, 0);

#[map]
static OPS: Array<Op> = Array::with_max_entries(1, 0);

/// The calls whose return is awaited.
#[map]
static CALLS: HashMap<Call, Kept> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);

/// Measuring a string copies it. Nothing reads the copy, so threads may scribble over each other's.
#[map]
static DISCARD: PerCpuArray<[u8; MAX_STRING_BYTES as usize + 8]> = PerCpuArray::with_max_entries(1, 0);

type Kept = [u64; KEPT_VALUES];

/// Sleepable, so that reading a page that is not resident waits for it, as the target itself would.
#[uprobe(sleepable)]
fn probe(context: ProbeContext) -> u32 {
    // Only the registers are set: a plan writes every other slot before it reads it.
    let mut storage = MaybeUninit::<Frame>::uninit();
    let (frame, registers) = (storage.as_mut_ptr(), context.regs);
    macro_rules! copy_registers {
        ($($slot:literal $name:ident)*) => { $( (*frame).slots[$slot] = (&raw const (*registers).$name).read_volatile(); )* };
    }
    let has_helper = setting!(offsets.uprobes_dispatch) == 0;
    // SAFETY: `frame` is on this stack, the kernel gave us `registers`, and `run_one` has `bpf_loop`'s signature.
    unsafe {
        copy_registers!(0 rax 1 rdx 2 rcx 3 rbx 4 rsi 5 rdi 6 rbp 7 rsp 8 r8 9 r9 10 r10 11 r11 12 r12 13 r13 14 r14 15 r15 16 rip);
        (*frame).slots[FLAGS] = (&raw const (*registers).eflags).read_volatile();
        let cookie = bpf_get_attach_cookie(registers.cast());
        if cookie & RETURN_COOKIE != 0 {
            (*frame).slots[usize::from(RIP)] = if has_helper {
                bpf_get_func_ip(registers.cast())
            } else {
                Task::current().returning_function()
            };
        }
        let site =
            (cookie as u32) << SITE_BITS | (*frame).slots[usize::from(RIP)] as u32 & ((1 << SITE_BITS) - 1);
        match SITES.get(site) {
            Some(&first) if first & RUNS_MUTED == 0 && !is_enabled() => return 0,
            Some(&first) if first != 0 => ((*frame).faulted, (*frame).next) = (0, first & !RUNS_MUTED),
            _ => {
                count_loss();
                return 0;
            }
        }
        (*frame).ids = current_ids();
        bpf_loop(MAX_STEPS, run_one as *mut c_void, frame.cast(), 0);
    }
    0
}

/// As the body of `bpf_loop`, the interpreter is verified once rather than once for each step.
#[inline(never)]
extern "C" fn run_one(_: u64, frame: &mut Frame) -> u64 {
    let mut thread = CurrentThread { ids: frame.ids };
    let goes_on = OPS.get(frame.next).is_some_and(|op| step(op, frame, &mut thread));
    (!goes_on).into()
}

struct CurrentThread {
    ids: u64,
}

/// # Safety
/// `to` must have room for `bytes`.
#[inline(always)]
unsafe fn copy_from_target(to: *mut u8, bytes: u64, address: u64) -> bool {
    // SAFETY: the helper checks the source.
    unsafe { bpf_copy_from_user(to.cast(), bytes as u32, address as *const _) == 0 }
}

/// Hides a value's origin from the optimiser, so that a bounds check on it stays where the verifier needs it.
#[inline(always)]
fn opaque(value: &u64) -> u64 {
    // SAFETY: it is a reference.
    unsafe { (&raw const *value).read_volatile() }
}

/// From what the string helper returns. Older kernels count no NUL in an empty string.
#[inline(always)]
fn length(with_nul: i64) -> u64 {
    (with_nul as u64).saturating_sub(1)
}

impl CurrentThread {
    #[inline(always)]
    fn call(&self, function: u32, stack: u64) -> Call {
        Call { stack, pid: (self.ids >> 32) as u32, function }
    }
}

impl Machine for CurrentThread {
    #[inline(always)]
    fn load(&mut self, address: u64, bytes: u8) -> Word {
        let mut value = 0u64;
        // SAFETY: at most eight bytes are copied.
        let copied =
            bytes <= 8 && unsafe { copy_from_target((&raw mut value).cast(), bytes.into(), address) };
        (value, !copied)
    }

    #[inline(always)]
    fn measure(&mut self, address: u64, limit: u64) -> Word {
        let (Some(discard), limit) = (DISCARD.get_ptr_mut(0), limit.min(MAX_STRING_BYTES + 1)) else {
            return FAULTED;
        };
        let mut untouched = address;
        for _ in 0..MAX_STRING_BYTES / PAGE_BYTES + 3 {
            // SAFETY: the buffer is larger than the limit, and the helper checks the source.
            let with_nul =
                unsafe { bpf_probe_read_user_str(discard.cast(), limit as u32 + 1, address as *const _) };
            if with_nul >= 0 {
                return (length(with_nul), false);
            }
            // That helper cannot wait for a page, but this one can. The string may end on any page.
            if untouched >= address.wrapping_add(limit) {
                return (limit, false);
            }
            if self.load(untouched, 1).1 {
                break;
            }
            untouched = (untouched | (PAGE_BYTES - 1)).wrapping_add(1);
        }
        FAULTED
    }

    #[inline(always)]
    fn thread(&mut self) -> u64 {
        self.ids
    }

    #[inline(always)]
    fn uses(&self, code: Code) -> bool {
        setting!(codes) >> code as u8 & 1 == 1
    }

    #[inline(always)]
    fn emit_few(&mut self, kind: u16, word: impl Fn(usize) -> Word) {
        send(kind.into(), self.ids, 8 * FEW_VALUES, Priority::Event, |body| {
            (0..FEW_VALUES).fold(0, |faulted, position| {
                let (value, is_faulted) = word(position);
                // SAFETY: the record has room for these values.
                unsafe { body.cast::<u64>().add(position).write(value) };
                faulted | u32::from(is_faulted) << position
            })
        });
    }

    #[inline(always)]
    fn emit(&mut self, frame: &Frame, kind: u16) {
        send(kind.into(), self.ids, 8 * MAX_VALUES, Priority::Event, |body| {
            // SAFETY: the record has room for all values.
            (0..MAX_VALUES).for_each(|position| unsafe {
                body.cast::<u64>().add(position).write(opaque(&frame.slots[FIRST_VALUE + position]))
            });
            (frame.faulted >> FIRST_VALUE) as u32
        });
    }

    #[inline(always)]
    fn send_short_string(&mut self, number: u8, address: u64, limit: u64) -> bool {
        let (ids, most) = (self.ids, limit.min(SHORT_STRING_BYTES - 1));
        let Some(mut record) = Record::reserve(SHORT_STRING_BYTES as usize, Priority::Event) else {
            return false;
        };
        // SAFETY: the record has that much room, and the helper checks the source.
        let with_nul =
            unsafe { bpf_probe_read_user_str(record.body().cast(), most as u32 + 1, address as *const _) };
        let is_whole = with_nul >= 0 && (with_nul as u64 <= most || most == limit);
        if is_whole {
            record.submit(STRING + u32::from(number), ids, length(with_nul) as u32)
        } else {
            record.discard()
        }
        is_whole
    }

    #[inline(always)]
    fn send_string(
        &mut self,
        number: u8,
        (address, address_is_faulted): Word,
        (length, length_is_faulted): Word,
    ) -> bool {
        let room = opaque(
            &[SHORT_STRING_BYTES, 1024].into_iter().find(|&room| length <= room).unwrap_or(MAX_STRING_BYTES),
        );
        send(STRING + u32::from(number), self.ids, room as usize, Priority::Event, |body| {
            match opaque(&length) {
                _ if address == 0 && !address_is_faulted => NULL_STRING,
                _ if address_is_faulted || length_is_faulted => UNREADABLE_STRING,
                length if length > room => OVERLONG_STRING,
                // SAFETY: the record has that much room.
                length if unsafe { copy_from_target(body, length, address) } => length as u32,
                _ => UNREADABLE_STRING,
            }
        })
    }

    #[inline(always)]
    fn keep(&mut self, frame: &Frame, function: u32, stack: u64, uses_trampoline: bool) {
        let Some(kept) = frame.slots[FIRST_VALUE..].first_chunk::<KEPT_VALUES>() else { return };
        let is_too_deep = uses_trampoline && Task::current().diverted_returns() >= MAX_DIVERTED_RETURNS;
        if is_too_deep || CALLS.insert(self.call(function, stack), kept, BPF_ANY.into()).is_err() {
            count_loss();
        }
    }

    #[inline(always)]
    fn recall(&mut self, frame: &mut Frame, function: u32, stack: u64) -> bool {
        let call = self.call(function, stack);
        let Some(kept) = CALLS.get_ptr(call) else { return false };
        for position in 0..KEPT_VALUES {
            // SAFETY: only the thread that runs on this frame touches its entry.
            frame.slots[FIRST_RECALLED + position] = unsafe { (*kept)[position] };
        }
        _ = CALLS.remove(call);
        true
    }

    #[inline(always)]
    fn forget(&mut self, function: u32, stack: u64) -> bool {
        CALLS.remove(self.call(function, stack)).is_ok()
    }

    #[inline(always)]
    fn peek(&mut self, function: u32, stack: u64) -> Word {
        // SAFETY: only the thread that runs on this frame touches its entry.
        CALLS.get_ptr(self.call(function, stack)).map_or(FAULTED, |kept| (unsafe { (*kept)[0] }, false))
    }

    #[inline(always)]
    fn plays(&mut self, wanted: u64) -> bool {
        is_enabled() && roles(self.ids) & wanted != 0
    }

    #[inline(always)]
    fn send_path(&mut self, address: u64, wanted: u64) {
        let ids = self.ids;
        // Reading a byte first waits for its page.
        if roles(ids) & wanted != 0 && !self.load(address, 1).1 {
            send_program(LOADING, ids, [roles(ids), 0, 0], |to| {
                // SAFETY: the path has that much room, and the helper checks the source.
                unsafe { bpf_probe_read_user_str(to, PATH_BYTES as u32, address as *const _) };
                0
            });
        }
    }
}
