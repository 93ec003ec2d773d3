//! How far rules have run on one instance, and what they have done to it.

#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    /// The position of the operation to go on with.
    pub next: u32,
    pub trail: Trail,
}

impl Progress {
    pub(crate) const FINISHED: u32 = u32::MAX;

    #[inline(always)]
    pub fn is_finished(self) -> bool {
        self.next == Self::FINISHED
    }
}

/// What rules have done to an instance, besides any reports.
#[derive(Clone, Copy, Debug, Default)]
pub struct Trail {
    pub changed: bool,
    /// They read something besides the instance's own state.
    pub consulted: bool,
    pub done: bool,
    /// One of the instance's own.
    pub started_clock: bool,
}

impl Trail {
    /// Whether the same rules would do nothing again, for any event, until the instance changes.
    #[inline(always)]
    pub fn is_inert(self) -> bool {
        !self.changed && !self.consulted && !self.done
    }

    pub fn and(self, other: Self) -> Self {
        Self {
            changed: self.changed | other.changed,
            consulted: self.consulted | other.consulted,
            done: self.done | other.done,
            started_clock: self.started_clock | other.started_clock,
        }
    }
}
