//! What pltrace says of itself, on standard error.

use std::io::Write;
use std::sync::OnceLock;

use anstream::ColorChoice;
use anstyle::{AnsiColor, Style};
use libsystemd::logging::{Priority, connected_to_journal, journal_send};
use pltrace_monitor::{Printable, Spec, SpecError};

use crate::technology::Unresolved;

/// Set in the service's processes.
static SERVICE: OnceLock<Service> = OnceLock::new();

struct Service {
    spec: Option<String>,
    has_journal: bool,
}

#[derive(Clone, Copy)]
pub struct Level(pub &'static str, Style, Priority);

const NOTE: Level = Level("pltrace", Style::new().bold(), Priority::Info);
pub const LOG: Level = Level("log", Style::new().dimmed(), Priority::Info);
pub const WARNING: Level = Level("warning", AnsiColor::Yellow.on_default().bold(), Priority::Warning);
pub const SUSPECT: Level = Level("suspect", WARNING.1, Priority::Warning);
const ERROR: Level = Level("error", AnsiColor::Red.on_default().bold(), Priority::Error);
pub const VIOLATION: Level = Level("violation", ERROR.1, Priority::Error);

/// From here on, messages name the spec, and go to the journal with their fields if standard error does.
pub fn speak_as_service(spec: Option<&str>) {
    SERVICE.get_or_init(|| Service { spec: spec.map(String::from), has_journal: connected_to_journal() });
}

pub fn say(Level(label, style, priority): Level, message: &str, fields: &[(&str, &str)]) {
    let spec = SERVICE.get().and_then(|service| service.spec.as_deref());
    let message =
        format!("{}{}", spec.map(|spec| format!("{spec}: ")).unwrap_or_default(), Printable(message));
    let send = || {
        let kind = Some(label).filter(|&label| label != NOTE.0);
        let own = [("SYSLOG_IDENTIFIER", Some("pltrace")), ("PLTRACE_KIND", kind), ("PLTRACE_SPEC", spec)];
        let own = own.into_iter().filter_map(|(name, value)| Some((name, value?)));
        let line = kind.map_or(message.clone(), |kind| format!("{kind}: {message}"));
        journal_send(priority, &line, own.chain(fields.iter().copied()))
    };
    if !SERVICE.get().is_some_and(|service| service.has_journal && send().is_ok()) {
        // In one write, since the service's processes share the stream.
        let style = if anstream::AutoStream::choice(&std::io::stderr()) == ColorChoice::Never {
            Style::new()
        } else {
            style
        };
        _ = std::io::stderr().write_all(format!("{style}{label}:{style:#} {message}\n").as_bytes());
    }
}

pub fn note(message: &str) {
    say(NOTE, message, &[]);
}

pub fn warning(message: &str) {
    say(WARNING, message, &[]);
}

pub fn error(error: &anyhow::Error) {
    let say_error = |message: &str| say(ERROR, message, &[]);
    if let Some(SpecError::Mistakes { sources, diagnostics }) = error.downcast_ref() {
        _ = writeln!(anstream::stderr(), "{}", sources.render(diagnostics, true));
    } else if let Some(Unresolved(lines)) = error.downcast_ref() {
        lines.iter().for_each(|line| say_error(line));
    } else {
        say_error(&format!("{error:#}"));
    }
}

pub fn spec_warnings(spec: &Spec) {
    if !spec.warnings().is_empty() {
        _ = writeln!(anstream::stderr(), "{}\n", spec.sources().render(spec.warnings(), true));
    }
}

/// Shows what the eBPF programs send through aya-log.
pub fn show_probe_diagnostics() {
    struct ProbeLog;

    impl log::Log for ProbeLog {
        fn enabled(&self, metadata: &log::Metadata) -> bool {
            metadata.target().starts_with("pltrace")
        }

        fn log(&self, record: &log::Record) {
            if self.enabled(record.metadata()) {
                note(&record.args().to_string());
            }
        }

        fn flush(&self) {}
    }

    if log::set_logger(&ProbeLog).is_ok() {
        log::set_max_level(log::LevelFilter::Warn);
    }
}
