//! The sources of a spec that are native patterns.

use std::path::Path;

use pltrace_monitor::ast::{Name, Pattern, Source};
use pltrace_monitor::{Diagnostic, EventType, Span, Spec};

use super::places::is_source_file;
use crate::target::CodeFile;

#[derive(Clone, Copy)]
pub struct Wanted<'s> {
    pub event: &'s EventType,
    pub source: &'s Source,
}

pub fn is_native(pattern: &Pattern) -> bool {
    !matches!(pattern, Pattern::Method(_) | Pattern::Term)
}

impl<'s> Wanted<'s> {
    /// In the order of their declarations.
    pub fn all(spec: &'s Spec) -> Vec<Self> {
        let all =
            spec.events().flat_map(|event| event.sources.iter().map(move |source| Self { event, source }));
        all.filter(|wanted| is_native(&wanted.source.pattern)).collect()
    }

    /// What it names, and where.
    pub fn subject(self) -> (String, Span) {
        match &self.source.pattern {
            Pattern::Function(pattern) => (pattern.function.text.to_string(), pattern.function.span),
            Pattern::Usdt { provider, probe, .. } => {
                (format!("{}:{}", provider.text, probe.text), probe.span)
            }
            Pattern::Line { file, line, .. } => (format!("{}:{line}", file.text), file.span),
            Pattern::Method(_) | Pattern::Term => (self.event.name.to_string(), self.source.span),
        }
    }

    pub fn error(self, reason: &str) -> Diagnostic {
        let (subject, span) = self.subject();
        Diagnostic::error(span, format!("`{subject}` {reason}"))
    }

    pub fn is_return(self) -> bool {
        matches!(&self.source.pattern, Pattern::Function(pattern) if pattern.returning.is_some())
    }

    /// The program or library that `in` names.
    pub fn library(self) -> Option<&'s Name> {
        self.source.pattern.library().filter(|name| !is_source_file(&name.text))
    }
}

/// Whether `in "wanted"` means this file: by its path, its name, or its name without version or `lib`.
pub fn is_called(path: &Path, wanted: &str) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let starts = |name: &str| {
        let is_version =
            |rest: &str| rest.strip_prefix('-').is_some_and(|version| version.starts_with(char::is_numeric));
        name.strip_prefix(wanted)
            .is_some_and(|rest| rest.is_empty() || rest.starts_with('.') || is_version(rest))
    };
    match wanted.contains('/') {
        true => path.ends_with(wanted.trim_start_matches("./")),
        false => starts(&name) || name.strip_prefix("lib").is_some_and(starts),
    }
}

/// The same, or the file is the one that the path leads to on the host.
pub fn is_file(file: &CodeFile, wanted: &str) -> bool {
    is_called(&file.path, wanted)
        || wanted.contains('/')
            && std::fs::metadata(wanted).is_ok_and(|metadata| file.identity == metadata.into())
}
