//! Mistakes in a spec, as data, and the files that they point into.

use std::fmt;
use std::ops::Range;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use pltrace_evaluator::Printable;

/// A range of bytes in one of a spec's files.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Span {
    pub(crate) file: u32,
    pub(crate) start: u32,
    pub(crate) end: u32,
}

impl Span {
    pub(crate) fn to(self, last: Self) -> Self {
        Self { end: last.end.max(self.end), ..self }
    }

    /// What lies between the two.
    pub(crate) fn until(self, next: Self) -> Self {
        Self { start: self.end, end: next.start.max(self.end), ..self }
    }

    fn range(self) -> Range<usize> {
        self.start as usize..self.end as usize
    }
}

/// A place in a spec. It prints as `file:line`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Location<'a> {
    pub file: &'a str,
    pub line: usize,
    pub column: usize,
    /// The whole line.
    pub text: &'a str,
}

impl fmt::Display for Location<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

/// The text of a spec and of everything that it imports.
#[derive(Clone, Debug, Default)]
pub struct Sources {
    files: Vec<File>,
}

#[derive(Clone, Debug)]
struct File {
    name: String,
    text: String,
    line_starts: Vec<usize>,
}

impl Sources {
    pub(crate) fn add(&mut self, name: String, text: String) -> u32 {
        let line_starts = [0].into_iter().chain(text.match_indices('\n').map(|(at, _)| at + 1)).collect();
        self.files.push(File { name, text, line_starts });
        self.files.len() as u32 - 1
    }

    /// The spec's path, then those of its imports.
    pub fn files(&self) -> impl Iterator<Item = &str> {
        self.files.iter().map(|file| &*file.name)
    }

    pub(crate) fn texts(&self) -> impl Iterator<Item = &str> {
        self.files.iter().map(|file| &*file.text)
    }

    pub fn text(&self, span: Span) -> &str {
        &self.files[span.file as usize].text[span.range()]
    }

    pub fn locate(&self, span: Span) -> Location<'_> {
        let file = &self.files[span.file as usize];
        let line = file.line_starts.partition_point(|&start| start <= span.start as usize);
        let rest = &file.text[file.line_starts[line - 1]..];
        let column = rest[..span.start as usize - file.line_starts[line - 1]].chars().count() + 1;
        Location { file: &file.name, line, column, text: rest.lines().next().unwrap_or_default() }
    }

    /// Shows each diagnostic with its source line, a caret and its suggestion.
    pub fn render(&self, diagnostics: &[Diagnostic], coloured: bool) -> String {
        let renderer = if coloured { Renderer::styled() } else { Renderer::plain() };
        let render = |diagnostic: &Diagnostic| {
            let file = &self.files[diagnostic.span.file as usize];
            let level = if diagnostic.is_error { Level::ERROR } else { Level::WARNING };
            let help = diagnostic.help.as_deref().map(|help| Printable(help).to_string());
            let caret = AnnotationKind::Primary.span(diagnostic.span.range()).label(help);
            let snippet = Snippet::source(&file.text).path(&file.name).annotation(caret);
            renderer
                .render(&[level.primary_title(Printable(&diagnostic.message).to_string()).element(snippet)])
        };
        diagnostics.iter().map(render).collect::<Vec<_>>().join("\n\n")
    }
}

/// One mistake, or one warning.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Diagnostic {
    pub span: Span,
    pub message: String,
    pub help: Option<String>,
    pub is_error: bool,
}

impl Diagnostic {
    pub fn error(span: Span, message: impl Into<String>) -> Self {
        Self { span, message: message.into(), help: None, is_error: true }
    }

    pub fn warning(span: Span, message: impl Into<String>) -> Self {
        Self { is_error: false, ..Self::error(span, message) }
    }

    pub fn help(self, help: impl Into<String>) -> Self {
        Self { help: Some(help.into()), ..self }
    }

    pub fn help_if(self, applies: bool, help: &str) -> Self {
        if applies { self.help(help) } else { self }
    }

    /// Suggests the candidates that are near `name`, if any are; otherwise the help stays as it is.
    pub fn suggest<'a>(self, name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Self {
        match near_names(name, candidates).as_slice() {
            [] => self,
            names => self.help(format!("did you mean {}?", quoted_list(names, "or"))),
        }
    }
}

/// Up to three candidates that `name` may be a misspelling or a part of, the likeliest first.
pub fn near_names<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Vec<&'a str> {
    let fold = |text: &str| text.to_lowercase().replace('_', "");
    let wanted = fold(name);
    let tolerance = wanted.len().div_ceil(3).min(3);
    let distance = |candidate: &str| {
        let candidate = fold(candidate);
        let close = (candidate.len().abs_diff(wanted.len()) <= tolerance)
            .then(|| strsim::osa_distance(&wanted, &candidate))
            .filter(|&edits| edits <= tolerance && edits < wanted.len());
        close.or_else(|| (wanted.len() >= 3 && candidate.contains(&wanted)).then_some(candidate.len()))
    };
    let mut near: Vec<_> = candidates
        .into_iter()
        .filter(|&candidate| candidate != name)
        .filter_map(|candidate| Some((distance(candidate)?, candidate)))
        .collect();
    near.sort_unstable();
    near.dedup();
    let best = near.first().map_or(0, |&(distance, _)| distance);
    near.into_iter()
        .take_while(|&(distance, _)| distance <= best + best / 2)
        .take(3)
        .map(|(_, name)| name)
        .collect()
}

/// Writes `` `a`, `b` or `c` ``.
pub fn quoted_list(names: &[impl fmt::Display], conjunction: &str) -> String {
    let quoted: Vec<_> = names.iter().map(|name| format!("`{name}`")).collect();
    match quoted.split_last() {
        Some((last, leading)) if !leading.is_empty() => {
            format!("{} {conjunction} {last}", leading.join(", "))
        }
        _ => quoted.concat(),
    }
}

/// Writes `1 event` or `2 events`.
pub fn plural(count: impl TryInto<u64>, noun: &str) -> String {
    match count.try_into().unwrap_or(u64::MAX) {
        1 => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}
