//! What a kind of program must offer for pltrace to monitor it.

use std::ffi::OsString;
use std::os::fd::BorrowedFd;

use anyhow::{Result, bail};
use clap::ValueEnum;
use pltrace_monitor::ast::Pattern;
use pltrace_monitor::{Diagnostic, EventId, Object, Spec, Time};

use crate::boundary;
use crate::cli::Engine;
use crate::java::Java;
use crate::native::Native;
use crate::order::Lane;
use crate::pool::Pools;
use crate::privileges::Identity;
use crate::relay::SharedRelay;
use crate::report::console;
use crate::target::Target;

/// In the order in which they are attached and drained. An agent's technology comes before the one that relays it.
pub fn all(engine: Engine, run_as: Option<Identity>) -> Vec<Box<dyn Technology>> {
    let relay = SharedRelay::default();
    let (java, native) = (Java::new(engine, relay.clone(), run_as.clone()), Native { engine, relay, run_as });
    match engine {
        Engine::Auto | Engine::Inline => vec![Box::new(java), Box::new(native)],
        Engine::Kernel => vec![Box::new(native)],
    }
}

/// What events go through on their way to pltrace.
#[derive(Clone)]
pub struct Buffers {
    pub bytes: u32,
    pub pools: Pools,
}

pub trait Technology {
    /// Whether patterns of this kind are for it to resolve.
    fn claims(&self, pattern: &Pattern) -> bool;

    /// The variables that a program needs if `run` is to monitor it from its start.
    fn environment(&mut self, _: &Spec) -> Result<Vec<(&'static str, OsString)>> {
        Ok(Vec::new())
    }

    /// Finds the spec's events in the targets, and changes none of their code. Gives nothing if it has no part to play.
    fn resolve(self: Box<Self>, spec: &Spec, targets: &[Target]) -> Result<Option<Box<dyn Resolved>>>;

    /// Gives nothing if the target, or the question, is not for it.
    fn list(&self, target: &Target, query: &Query) -> Result<Option<Vec<Offer>>>;
}

pub trait Resolved {
    fn explain(&self) -> Vec<Explanation>;

    /// Installs the probes, muted.
    fn attach(self: Box<Self>, targets: &[Target], buffers: &Buffers) -> Result<Box<dyn Source>>;
}

/// A stream of events. Dropping it leaves the targets as they were.
pub trait Source {
    /// All of its probes start, or stop, at one instant.
    fn set_enabled(&mut self, enabled: bool) -> Result<()>;

    /// Whether a thread that waits for pltrace must ring the pools' bell.
    fn set_asleep(&self, is_asleep: bool);

    /// Has its next record signal an edge, and returns whether it then needs no regular drain.
    fn doze(&mut self) -> bool {
        false
    }

    /// Each signals an edge when there is something that should not wait for the next regular drain.
    fn wake_descriptors(&self) -> Vec<BorrowedFd<'_>>;

    /// Moves its events into `lane`, and raises the lane's watermark as far as it can. If it `is_hasty`, a thread may be
    /// waiting, so it leaves out whatever takes a system call and can be done a moment later.
    fn drain(&mut self, lane: &mut Lane, is_hasty: bool) -> Result<Condition>;

    /// Whether it knows of a process as one of its targets.
    fn covers(&self, pid: u32) -> bool;

    /// Whether some patterns are in none of the targets, but may be in programs that those start.
    fn awaits_programs(&self) -> bool {
        false
    }

    /// Probes a program that a target has started, and that is held. Returns whether it may start further ones.
    fn adopt(&mut self, _started: &Target) -> Result<bool> {
        Ok(false)
    }

    fn keeps_objects(&self) -> bool {
        false
    }

    /// Lets go of the objects that were last sent before a time, other than those that are stored.
    fn release_objects(&mut self, _before: Time, _stored: &[Object]) {}

    /// Removes the probes, and waits for those that are running. One more drain then gets everything.
    fn detach(&mut self);
}

/// How a source stands after a drain. Of several sources, the greatest counts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Condition {
    /// Every process that it watched has exited.
    Ended,
    Watching,
    /// It has more events ready.
    Behind,
    /// Staying would harm a target.
    MustDetach,
}

/// One place at which an event is seen.
#[derive(Clone)]
pub struct Explanation {
    pub event: EventId,
    pub place: String,
    pub probes: Vec<String>,
    /// How each parameter is fetched.
    pub values: Vec<(String, String)>,
    pub engine: &'static str,
    /// What each occurrence is expected to cost the target.
    pub nanoseconds: u32,
}

/// Something that a pattern, or a `where`, can name.
#[derive(Clone)]
pub struct Offer {
    pub file: String,
    pub kind: OfferKind,
    pub name: String,
    pub declaration: String,
    pub note: String,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum OfferKind {
    #[value(name = "functions")]
    Function,
    #[value(name = "structs")]
    Struct,
    #[value(name = "probes", alias = "usdt")]
    Probe,
    #[value(name = "methods")]
    Method,
    #[value(name = "fields")]
    Field,
}

/// An empty list allows everything.
pub struct Query {
    /// In lower case.
    pub filters: Vec<String>,
    pub kinds: Vec<OfferKind>,
    pub library: Option<String>,
}

impl Query {
    pub fn has_filter(&self) -> bool {
        !self.filters.is_empty()
    }

    pub fn wants(&self, kind: OfferKind) -> bool {
        self.kinds.is_empty() || self.kinds.contains(&kind)
    }

    /// A filter is part of the name, or with `*` or `?`, a pattern for all of it.
    pub fn matches(&self, name: &str) -> bool {
        let name = name.to_lowercase();
        let fits = |filter: &String| {
            if filter.contains(['*', '?']) {
                wildmatch::WildMatch::new(filter).matches(&name)
            } else {
                name.contains(filter)
            }
        };
        !self.has_filter() || self.filters.iter().any(fits)
    }
}

/// Finds every event of the spec that has a pattern.
pub fn resolve(
    technologies: Vec<Box<dyn Technology>>,
    spec: &Spec,
    targets: &[Target],
) -> Result<Vec<Box<dyn Resolved>>> {
    require_support(&technologies, spec, targets)?;
    technologies.into_iter().filter_map(|technology| technology.resolve(spec, targets).transpose()).collect()
}

/// Refuses the parts of a spec that no technology can serve.
fn require_support(technologies: &[Box<dyn Technology>], spec: &Spec, targets: &[Target]) -> Result<()> {
    let sources = || spec.events().flat_map(|event| &event.sources);
    let unclaimed =
        sources().filter(|source| !technologies.iter().any(|technology| technology.claims(&source.pattern)));
    let unclaimed = unclaimed.map(|source| {
        let (message, help) = match source.pattern {
            Pattern::Term => (
                "pltrace cannot take events from Erlang",
                "it probes native and Java programs, and checks any event in a trace",
            ),
            _ => {
                ("a Java method needs the agent, which `--engine kernel` never loads", "leave the option out")
            }
        };
        Diagnostic::error(source.span, message).help(help)
    });
    Unresolved::check(spec, unclaimed.chain(boundary::mistakes(spec, targets)).collect())?;
    if sources().next().is_none() && !spec.events().any(|event| event.is_elsewhere) {
        bail!(
            "no event of the spec has a pattern, so there is nothing to probe; give one as in `send(to) = {{ send_mail(to) }}`"
        );
    }
    Ok(())
}

/// On one line, with its place in the spec.
pub fn describe(spec: &Spec, Diagnostic { span, message, help, .. }: &Diagnostic) -> String {
    let place = spec.locate(*span);
    format!(
        "{place}:{}: {message}{}",
        place.column,
        help.as_ref().map(|help| format!("; {help}")).unwrap_or_default()
    )
}

/// The places where a spec does not fit its targets.
#[derive(Debug)]
pub struct Unresolved(pub Vec<String>);

impl Unresolved {
    /// Fails if there are errors, and else shows the warnings.
    pub fn check(spec: &Spec, mut diagnostics: Vec<Diagnostic>) -> Result<(), Self> {
        diagnostics.sort();
        diagnostics.dedup();
        let line = |diagnostic| describe(spec, diagnostic);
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
