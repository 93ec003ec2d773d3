//! What a kind of program must offer for pltrace to monitor it.

use std::os::fd::BorrowedFd;

use anyhow::Result;
use pltrace_monitor::ast::Pattern;
use pltrace_monitor::{Diagnostic, Spec};

use crate::order::Lane;
use crate::report::console;
use crate::target::Target;

pub trait Technology {
    /// Whether patterns of this kind are for it to resolve.
    fn claims(&self, pattern: &Pattern) -> bool;

    /// Finds the spec's events in the targets, without touching them.
    fn resolve(&self, spec: &Spec, targets: &[Target]) -> Result<Box<dyn Resolved>>;
}

pub trait Resolved {
    /// Installs the probes, muted.
    fn attach(self: Box<Self>, targets: &[Target], buffer_bytes: u32) -> Result<Box<dyn Source>>;
}

/// A stream of events. Dropping it leaves the targets as they were.
pub trait Source {
    /// All of its probes start, or stop, at one instant.
    fn set_enabled(&mut self, enabled: bool) -> Result<()>;

    /// Signals an edge when it has so many events that it should not wait for the next regular drain.
    fn wake_descriptor(&self) -> BorrowedFd<'_>;

    /// Moves its events into `lane`, and raises the lane's watermark as far as it can.
    fn drain(&mut self, lane: &mut Lane) -> Result<()>;

    /// Whether a process that it watches was alive at the last drain.
    fn has_targets(&self) -> bool;

    /// Removes the probes, and waits for those that are running. One more drain then gets everything.
    fn detach(&mut self);
}

/// The places where a spec does not fit its targets.
#[derive(Debug)]
pub struct Unresolved(pub Vec<String>);

impl Unresolved {
    /// Fails if there are errors, and else shows the warnings.
    pub fn check(spec: &Spec, mut diagnostics: Vec<Diagnostic>) -> Result<(), Self> {
        diagnostics.sort();
        diagnostics.dedup();
        let line = |Diagnostic { span, message, help, .. }: &Diagnostic| {
            let place = spec.locate(*span);
            format!(
                "{place}:{}: {message}{}",
                place.column,
                help.as_ref().map(|help| format!("; {help}")).unwrap_or_default()
            )
        };
        let errors: Vec<_> = diagnostics.iter().filter(|diagnostic| diagnostic.is_error).map(line).collect();
        if !errors.is_empty() {
            return Err(Self(errors));
        }
        diagnostics.iter().for_each(|warning| console::warning(&line(warning)));
        Ok(())
    }
}

impl std::fmt::Display for Unresolved {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0.join("\n"))
    }
}

impl std::error::Error for Unresolved {}
