//! Reads a spec and the files that it imports.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::ast::{Item, Name, Scope, ScopeHead};
use super::parser::Parser;
use crate::{Diagnostic, Sources, Span, limits};

#[derive(Debug)]
pub(crate) struct Parsed {
    pub root: Scope,
    pub sources: Sources,
    pub diagnostics: Vec<Diagnostic>,
    /// Names in declarations that did not parse. Their uses are not reported again.
    pub broken_names: HashSet<SmolStr>,
    pub bundle: Bundle,
}

/// The files of a spec as they were read. See [`Spec::bundle`](crate::Spec::bundle).
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Bundle {
    path: PathBuf,
    text: String,
    /// By the path that names a file, the one without links; and by that, its text.
    identities: BTreeMap<PathBuf, PathBuf>,
    texts: BTreeMap<PathBuf, String>,
}

/// What the parsers of a spec's files share.
#[derive(Default)]
pub(super) struct Files {
    pub sources: Sources,
    pub diagnostics: Vec<Diagnostic>,
    pub broken_names: HashSet<SmolStr>,
    /// The open scopes and imports, each with the files that were imported into it.
    pub open: Vec<HashSet<PathBuf>>,
    bytes: usize,
    bundle: Bundle,
}

impl Bundle {
    pub(crate) fn new(path: &Path, text: &str) -> Self {
        Self { path: path.into(), text: text.into(), ..Self::default() }
    }

    fn identity(&mut self, path: &Path) -> io::Result<PathBuf> {
        let identity = self.identities.get(path).cloned().map_or_else(|| path.canonicalize(), Ok)?;
        Ok(self.identities.entry(path.into()).or_insert(identity).clone())
    }

    fn text_of(&mut self, identity: &Path) -> io::Result<String> {
        let text = self.texts.get(identity).cloned().map_or_else(|| read_spec_file(identity), Ok)?;
        Ok(self.texts.entry(identity.into()).or_insert(text).clone())
    }
}

/// It reads only the files that the bundle lacks.
pub(crate) fn parse(mut bundle: Bundle) -> Parsed {
    let (path, text) = (bundle.path.clone(), bundle.text.clone());
    let mut files =
        Files { open: vec![bundle.identity(&path).into_iter().collect()], bundle, ..Files::default() };
    let root = Scope { head: ScopeHead::File, span: Span::default(), items: files.parse_file(&path, &text) };
    let Files { sources, diagnostics, broken_names, bundle, .. } = files;
    Parsed { root, sources, diagnostics, broken_names, bundle }
}

pub(crate) fn read_spec_file(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(limits::SPEC_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > limits::SPEC_BYTES {
        return Err(io::Error::other(too_large()));
    }
    String::from_utf8(bytes).map_err(|_| io::Error::other("it is not UTF-8 text; save it as UTF-8"))
}

fn too_large() -> String {
    format!("a spec with its imports may have at most {} MiB", limits::SPEC_BYTES >> 20)
}

impl Files {
    fn parse_file(&mut self, path: &Path, text: &str) -> Vec<Item> {
        self.bytes += text.len();
        let fits = self.bytes <= limits::SPEC_BYTES;
        let text = if fits { text.trim_start_matches('\u{feff}') } else { "" };
        let text = &text.replace("\r\n", "\n").replace('\r', "\n");
        let origin =
            Span { file: self.sources.add(path.display().to_string(), text.to_owned()), start: 0, end: 0 };
        if !fits {
            self.diagnostics.push(Diagnostic::error(origin, too_large()));
        }
        Parser::new(text, origin, path, self).file()
    }

    /// The items of the file that `importer` names, unless this scope already sees them.
    pub(super) fn import(&mut self, importer: &Path, name: &Name) -> Result<Vec<Item>, Diagnostic> {
        let path = importer.with_file_name(&*name.text);
        let unreadable = |error: io::Error| {
            Diagnostic::error(name.span, format!("cannot import {}: {error}", path.display()))
                .help("the path is taken from the folder of this file")
        };
        let identity = self.bundle.identity(&path).map_err(unreadable)?;
        if self.open.iter().any(|imported| imported.contains(&identity)) || self.bytes > limits::SPEC_BYTES {
            return Ok(Vec::new());
        }
        let text = self.bundle.text_of(&identity).map_err(unreadable)?;
        self.enter(name.span)?;
        self.open.last_mut().into_iter().for_each(|imported| imported.extend([identity.clone()]));
        let items = self.parse_file(&path, &text);
        // An import's own imports belong to the importing scope.
        let imported = self.open.pop().unwrap_or_default();
        self.open.last_mut().into_iter().for_each(|outer| outer.extend(imported.iter().cloned()));
        Ok(items)
    }

    pub(super) fn enter(&mut self, span: Span) -> Result<(), Diagnostic> {
        if self.open.len() > limits::SCOPE_DEPTH {
            return Err(Diagnostic::error(
                span,
                format!("scopes and imports nest more than {} deep", limits::SCOPE_DEPTH),
            ));
        }
        self.open.push(HashSet::new());
        Ok(())
    }
}
