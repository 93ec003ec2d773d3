//! What the running kernel can do, by its version.

use anyhow::{Result, ensure};
use aya::util::KernelVersion;

use crate::target::{Roles, Target};

/// The oldest that is tested. Uprobes can wait for a page from 6.0 on.
pub const OLDEST_KERNEL: KernelVersion = KernelVersion::new(6, 1, 0);

#[derive(Clone, Copy)]
pub struct Abilities {
    pub version: KernelVersion,
}

impl Abilities {
    pub fn current() -> Result<Self> {
        Ok(Self { version: KernelVersion::current()? })
    }

    fn is_at_least(self, minor: u8, patch: u16) -> bool {
        self.version >= KernelVersion::new(6, minor, patch)
    }

    pub fn require(self) -> Result<()> {
        ensure!(
            self.version >= OLDEST_KERNEL,
            "probing needs Linux {OLDEST_KERNEL} or later, but this is {}",
            self.version
        );
        Ok(())
    }

    /// Whether a probe can be inherited. Older kernels swap such events between a parent and its child.
    pub fn spares_other_processes(self) -> bool {
        self.is_at_least(12, 0)
    }

    pub fn roles_probed_everywhere(self, targets: &[Target]) -> Roles {
        let everywhere =
            targets.iter().filter(|target| target.process.is_none() || !self.spares_other_processes());
        everywhere.fold(0, |roles, target| roles | target.role)
    }

    /// The return trampoline makes a system call from 6.11 on, which seccomp lets through from 6.12.14 and 6.13.3.
    pub fn filters_return_probes(self) -> bool {
        self.is_at_least(11, 0) && !self.is_at_least(12, 14)
            || self.is_at_least(13, 0) && !self.is_at_least(13, 3)
    }

    /// Older kernels open the file with a lock held that ptrace needs.
    pub fn holds_executions(self) -> bool {
        self.is_at_least(8, 0)
    }

    pub(super) fn names_returning_function(self) -> bool {
        self.is_at_least(6, 0)
    }
}
