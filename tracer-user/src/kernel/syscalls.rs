//! The two system calls that aya does not offer in the form that is needed.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use aya_obj::generated::{
    PERF_FLAG_FD_CLOEXEC, bpf_attach_type, bpf_attr, bpf_cmd, perf_event_attr, perf_event_sample_format,
    perf_type_id,
};

/// Where a probe fires.
#[derive(Clone, Copy)]
pub enum Reach {
    Everywhere,
    /// In the process of this thread.
    Process(u32),
    /// There, and in that thread's descendants.
    Descendants(u32),
}

pub fn open_probe(id: u64, reach: Reach) -> io::Result<OwnedFd> {
    // A probe's program runs on every processor, whichever its event is for.
    let (thread, processor) = match reach {
        Reach::Everywhere => (-1, 0),
        Reach::Process(thread) | Reach::Descendants(thread) => (thread as i32, -1),
    };
    // SAFETY: the structure is plain numbers.
    let mut attributes: perf_event_attr = unsafe { std::mem::zeroed() };
    attributes.size = size_of::<perf_event_attr>() as u32;
    (attributes.type_, attributes.config) = (perf_type_id::PERF_TYPE_TRACEPOINT as u32, id);
    if let Reach::Descendants(_) = reach {
        attributes.set_inherit(1);
        // This stops the kernel from swapping a parent's and a child's events when it switches between them.
        // After a swap, the exit of one would silence the probe in the other.
        attributes.sample_type = perf_event_sample_format::PERF_SAMPLE_READ as u64
            | perf_event_sample_format::PERF_SAMPLE_TID as u64;
    }
    // SAFETY: the attributes outlive the call.
    descriptor(unsafe {
        libc::syscall(
            libc::SYS_perf_event_open,
            &raw const attributes,
            thread,
            processor,
            -1,
            libc::c_ulong::from(PERF_FLAG_FD_CLOEXEC),
        )
    })
}

/// Runs `program` wherever the probe fires, with `cookie` for it to read.
pub fn link(program: BorrowedFd, probe: BorrowedFd, cookie: u64) -> io::Result<OwnedFd> {
    // SAFETY: the union is plain numbers.
    let mut attributes: bpf_attr = unsafe { std::mem::zeroed() };
    attributes.link_create.__bindgen_anon_1.prog_fd = program.as_raw_fd() as u32;
    attributes.link_create.__bindgen_anon_2.target_fd = probe.as_raw_fd() as u32;
    attributes.link_create.attach_type = bpf_attach_type::BPF_PERF_EVENT as u32;
    attributes.link_create.__bindgen_anon_3.perf_event.bpf_cookie = cookie;
    // SAFETY: the attributes outlive the call.
    descriptor(unsafe {
        libc::syscall(
            libc::SYS_bpf,
            bpf_cmd::BPF_LINK_CREATE as u32,
            &raw const attributes,
            size_of::<bpf_attr>(),
        )
    })
}

fn descriptor(result: libc::c_long) -> io::Result<OwnedFd> {
    if result < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the kernel has just made this descriptor, for us alone.
    Ok(unsafe { OwnedFd::from_raw_fd(result as i32) })
}
