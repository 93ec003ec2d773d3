//! Keeps writers from a probed file. A probe belongs to an offset, so in new contents it would corrupt the code.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use nix::sys::signal::{SigSet, Signal};

/// While it is held, opening the file for writing waits.
pub struct Lease(Arc<File>);

fn control(file: &File, command: i32, argument: i32) -> i32 {
    // SAFETY: these commands take a number.
    unsafe { libc::fcntl(file.as_raw_fd(), command, argument) }
}

impl Lease {
    /// Fails with `WouldBlock` while the file is open for writing.
    pub fn take(file: &Arc<File>) -> std::io::Result<Self> {
        // A writer is announced by this signal, until the lease has no owner.
        SigSet::from(Signal::SIGIO).thread_block()?;
        if control(file, libc::F_SETLEASE, libc::F_RDLCK) < 0 {
            return Err(std::io::Error::last_os_error());
        }
        control(file, libc::F_SETOWN, 0);
        Ok(Self(file.clone()))
    }

    pub fn is_awaited(&self) -> bool {
        control(&self.0, libc::F_GETLEASE, 0) != libc::F_RDLCK
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        control(&self.0, libc::F_SETLEASE, libc::F_UNLCK);
    }
}
