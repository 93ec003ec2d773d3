//! The agent's own threads, which make the calls that other components' events ask for. They take no signals.

use core::sync::atomic::Ordering::{Relaxed, Release};

use bytemuck::Zeroable;

use super::Passage;
use super::layout::{Duty, Home, Invocation, Registers, Site, Threading};
use crate::pool::SERVING;

const MAX_SERVANTS: u32 = 32;

impl Passage<'_> {
    /// Starts one. It counts as being in a hook from now on, so that its code stays mapped.
    pub(super) fn summon(&self) {
        let own = &self.home.own;
        if own.servants.fetch_add(1, Relaxed) >= MAX_SERVANTS {
            return;
        }
        own.strangers.fetch_add(1, Relaxed);
        own.idle_servants.fetch_add(1, Relaxed);
        // SAFETY: pltrace has put these beside the site, and found the functions.
        unsafe {
            let (Threading { create, detach, errno_location }, mut thread) =
                (*(self.site.ops as *const Threading), 0u64);
            let integers = [(&raw mut thread) as u64, 0, start as *const () as u64, self.site.address, 0, 0];
            let mut invocation =
                Invocation { function: create, errno_location, integers, ..Invocation::default() };
            // The new thread inherits the mask, and so is never given the program's signals.
            let signals = self.hold_signals_off();
            self.call_muted(&mut invocation);
            if invocation.integers[0] as i32 == 0 {
                (invocation.function, invocation.integers[0]) = (detach, thread);
                self.call_muted(&mut invocation);
            } else {
                own.idle_servants.fetch_sub(1, Relaxed);
                own.strangers.fetch_sub(1, Relaxed);
            }
            self.let_signals_in(signals);
        }
    }

    pub(super) fn serve(&mut self) {
        self.send(SERVING, 0, [], super::Then::Wait);
    }
}

/// Such a site's address is its own.
extern "C" fn start(summons: &Site) -> usize {
    super::pass(&Site { duty: Duty::Serve, ..*summons }, &mut Registers::zeroed());
    // SAFETY: it is mapped for as long as this thread is counted.
    unsafe { &*(summons.home as *const Home) }.own.strangers.fetch_sub(1, Release);
    0
}
