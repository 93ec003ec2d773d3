//! The signals that end a live run, and those that only wake it.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

pub struct Signals {
    queue: SignalFd,
    has_said_stop: bool,
}

impl Signals {
    /// It must come before any other thread.
    pub fn new() -> Result<Self> {
        // A blocked signal is queued even if it is ignored, which would defeat `nohup`.
        let survives_hangup =
            procfs::process::Process::myself()?.status()?.sigign >> (Signal::SIGHUP as u32 - 1) & 1 == 1;
        let awaited = SigSet::from_iter(
            [Signal::SIGINT, Signal::SIGTERM, Signal::SIGCHLD]
                .into_iter()
                .chain((!survives_hangup).then_some(Signal::SIGHUP)),
        );
        // A lease can raise the other, and no thread must take that.
        (awaited | Signal::SIGIO).thread_block()?;
        Ok(Self {
            queue: SignalFd::with_flags(&awaited, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?,
            has_said_stop: false,
        })
    }

    pub fn say_stop(&mut self) -> bool {
        self.has_said_stop |=
            self.queue.by_ref().filter(|signal| signal.ssi_signo != Signal::SIGCHLD as u32).count() > 0;
        self.has_said_stop
    }

    /// Until a signal comes, or the other descriptor can be read.
    pub fn wait(&self, other: Option<BorrowedFd>, patience: Duration) {
        let all = [self.as_fd()]
            .into_iter()
            .chain(other)
            .map(|descriptor| PollFd::new(descriptor, PollFlags::POLLIN));
        _ = poll(&mut Vec::from_iter(all), PollTimeout::try_from(patience).unwrap_or(PollTimeout::MAX));
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queue.as_fd()
    }
}
