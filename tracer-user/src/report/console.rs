//! What pltrace says of itself, on standard error.

use std::io::Write;

use anstyle::{AnsiColor, Style};
use pltrace_monitor::{Printable, Spec, SpecError};

use crate::technology::Unresolved;

fn say(label: &str, style: Style, message: &str) {
    _ = writeln!(anstream::stderr(), "{style}{label}:{style:#} {}", Printable(message));
}

pub fn note(message: &str) {
    say("pltrace", Style::new().bold(), message);
}

pub fn warning(message: &str) {
    say("warning", AnsiColor::Yellow.on_default().bold(), message);
}

pub fn error(error: &anyhow::Error) {
    let say_error = |message: &str| say("error", AnsiColor::Red.on_default().bold(), message);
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
