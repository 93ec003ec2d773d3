//! What is known of a row, in few enough bits that those of all rows stay in the processor's cache.

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Facts(u16);

impl Facts {
    pub const NONE: Self = Self(0);
    pub const LIVE: Self = Self(1);
    /// It binds every key.
    pub const INSTANCE: Self = Self(2);
    /// It rests from no group.
    pub const AWAKE: Self = Self(4);
    /// No row has this.
    const UNKNOWABLE: Self = Self(8);

    /// Its values for one of the sets of keys that events show have been seen.
    pub fn seen(shown: usize) -> Self {
        if shown < 5 { Self(0x10 << shown) } else { Self::UNKNOWABLE }
    }

    /// No other row is in its list in a group.
    pub fn alone(group: usize) -> Self {
        if group < 7 { Self(0x200 << group) } else { Self::UNKNOWABLE }
    }

    /// Both, as a lane may require.
    pub const fn and(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    #[inline(always)]
    pub fn set(&mut self, facts: Self, hold: bool) {
        self.0 = if hold { self.0 | facts.0 & !Self::UNKNOWABLE.0 } else { self.0 & !facts.0 };
    }

    #[inline(always)]
    pub fn include(self, other: Self) -> bool {
        other.0 & !self.0 == 0
    }

    #[inline(always)]
    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}
