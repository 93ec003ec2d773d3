//! Stops a process's threads, and has one make system calls, in such a way that pltrace can die at any moment.

mod memory;
mod remote;
mod seccomp;
mod stopped;
mod tracee;

pub use self::memory::Memory;
pub use self::remote::{Remote, Vdso};
pub use self::seccomp::Sandbox;
pub use self::stopped::Stopped;
pub use self::tracee::{Stop, Tracee, may_restart, restarted};
