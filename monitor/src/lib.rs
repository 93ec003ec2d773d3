//! The pltrace spec language, its monitor and its trace formats.
//!
//! Check a [`Spec`] with a [`Monitor`], build a [`StateMachine`] over your own types, or read a [`trace`].
//!
//! ```
//! use pltrace_monitor::{Monitor, Spec};
//!
//! let spec = Spec::parse(r#"
//!     events { open(file); close(file); }
//!     upon (open(file)) { rules { close(file) -> Done; $end -> violation("{file} is still open"); } }"#)?;
//! let mut monitor = Monitor::new(&spec, Vec::new());
//! monitor.send("open", &["notes.txt".into()])?;
//! monitor.finish(pltrace_monitor::Ending::Complete);
//! assert_eq!(monitor.observer()[0].message, "notes.txt is still open");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod check;
mod checkpoint;
mod claims;
mod closeness;
mod compile;
mod diagnostic;
mod engine;
mod event;
mod extraction;
mod intervention;
pub mod limits;
mod model;
mod monitor;
mod observer;
mod partition;
pub mod profile;
mod shortcuts;
mod spec;
mod state_machine;
mod syntax;
pub mod trace;
mod usage;

pub use checkpoint::{CHECKPOINT_VERSION, CheckpointError};
pub use claims::{Claims, Dependencies};
pub use closeness::Closeness;
pub use diagnostic::{Diagnostic, Location, Sources, Span, near_names, plural, quoted_list};
pub use engine::Pending;
pub use event::{Answer, Event, EventId, EventType, Input, Parameter, Stamp, ValueType};
pub use extraction::{Extraction, Read, Step};
pub use intervention::{Call, CallBody, Intervention, Language, Supplied, SystemSide};
pub use monitor::{Ending, Indexing, LimitExceeded, Monitor, Options, SendError, Summary, Verdict};
pub use observer::{Action, Log, Observer, PastEvent, Question, Violation};
pub use pltrace_evaluator::{
    Binary, Comparison, Effect, Evaluator, Object, Printable, Process, Share, Text, Time, Unreadable, Value,
    bytes_from_text, shortcut, text_from_bytes,
};
pub use spec::{BroadRule, Spec, SpecError};
pub use state_machine::{MachineError, MachineMonitor, Match, StateMachine};
pub use syntax::{Bundle, ast};

/// Runs the manual's examples as tests.
#[cfg(doctest)]
#[doc = include_str!("../../docs/library.md")]
struct Manual;
