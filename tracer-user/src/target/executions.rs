//! Holds each `exec` of the files of `--exe` until pltrace has seen to it. The kernel lets them all go if pltrace dies.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Context, Result};
use nix::sys::fanotify::{
    EventFFlags, Fanotify, FanotifyResponse, InitFlags, MarkFlags, MaskFlags, Response,
};

use super::{CodeFile, FileIdentity};

pub struct Executions(Fanotify);

impl Executions {
    pub fn new() -> Result<Self> {
        let flags = InitFlags::FAN_CLASS_CONTENT
            | InitFlags::FAN_CLOEXEC
            | InitFlags::FAN_NONBLOCK
            | InitFlags::FAN_REPORT_TID
            | InitFlags::FAN_UNLIMITED_QUEUE;
        let group = Fanotify::init(flags, EventFFlags::O_RDONLY | EventFFlags::O_CLOEXEC);
        Ok(Self(group.context("holding each new process of a file needs fanotify, and CAP_SYS_ADMIN")?))
    }

    pub fn add(&self, file: &CodeFile) -> Result<()> {
        let marked =
            self.0.mark(MarkFlags::FAN_MARK_ADD, MaskFlags::FAN_OPEN_EXEC_PERM, &*file.file, None::<&str>);
        marked.with_context(|| format!("cannot watch for executions of {}", file.name()))
    }

    /// `follow` is given each thread that is held, and the file that it is about to run.
    pub fn serve(&self, mut follow: impl FnMut(u32, Option<FileIdentity>)) {
        for event in std::iter::from_fn(|| self.0.read_events().ok()).flatten() {
            let file =
                event.fd().and_then(|file| File::from(file.try_clone_to_owned().ok()?).metadata().ok());
            // The pid of a process outside pltrace's namespace is zero.
            (event.pid() > 0).then(|| follow(event.pid() as u32, file.map(Into::into)));
            event.fd().map(|file| self.0.write_response(FanotifyResponse::new(file, Response::FAN_ALLOW)));
        }
    }
}

impl AsFd for Executions {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
