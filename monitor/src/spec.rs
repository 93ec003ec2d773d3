//! A checked spec.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sha2::{Digest, Sha256};
use smol_str::SmolStr;

use crate::compile::slicing::rule_needing_replay;
use crate::model::{Model, Rule, ScopeKind};
use crate::partition::Positions;
use crate::{
    Bundle, Call, Diagnostic, EventId, EventType, Intervention, Location, Share, Sources, Span, check,
    partition, syntax,
};

/// A spec that has been parsed and checked. Cloning it is cheap, and any number of monitors can share it.
#[derive(Clone, Debug)]
pub struct Spec {
    pub(crate) model: Arc<Model>,
    parsed: Arc<syntax::Parsed>,
    warnings: Arc<[Diagnostic]>,
}

/// A rule that does not name all of its scope's keys, and so can go to many instances at once.
#[derive(Clone, Debug)]
pub struct BroadRule<'a> {
    pub name: &'a str,
    pub event: &'a str,
    pub named_keys: Vec<&'a str>,
}

/// Why a spec was refused. Its `Display` shows every mistake with its source line.
#[derive(thiserror::Error)]
pub enum SpecError {
    #[error("cannot read {}: {reason}", path.display())]
    Unreadable { path: PathBuf, reason: std::io::Error },
    #[error("{}", sources.render(diagnostics, false))]
    Mistakes { sources: Sources, diagnostics: Vec<Diagnostic> },
}

/// The same as `Display`, so that `?` in `main` and `unwrap` show the mistakes readably.
impl fmt::Debug for SpecError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\n{self}")
    }
}

impl Spec {
    /// Reads a spec, and what it imports.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, SpecError> {
        let path = path.as_ref();
        let text = syntax::read_spec_file(path)
            .map_err(|reason| SpecError::Unreadable { path: path.into(), reason })?;
        Self::parse_as(path, &text)
    }

    /// Checks the text of a spec. Imports are taken from the current folder.
    pub fn parse(text: &str) -> Result<Self, SpecError> {
        Self::parse_as("spec", text)
    }

    /// Checks the text of a spec as if it had been read from `path`.
    pub fn parse_as(path: impl AsRef<Path>, text: &str) -> Result<Self, SpecError> {
        Self::from_bundle(Bundle::new(path.as_ref(), text))
    }

    /// Its files as they were read, from which another process can have the same spec whatever becomes of them.
    pub fn bundle(&self) -> &Bundle {
        &self.parsed.bundle
    }

    pub fn from_bundle(bundle: Bundle) -> Result<Self, SpecError> {
        let parsed = syntax::parse(bundle);
        let (mut model, mut diagnostics) = check::check(&parsed, false);
        diagnostics.extend(parsed.diagnostics.clone());
        let has_errors = diagnostics.iter().any(|diagnostic| diagnostic.is_error);
        if !has_errors {
            diagnostics.extend(replay_warnings(&model));
            crate::shortcuts::add_to(&mut model);
        }
        // A routine is checked wherever it is used, so one mistake in it can be found many times.
        diagnostics.sort();
        diagnostics.dedup_by_key(|diagnostic| diagnostic.span);
        if has_errors {
            return Err(SpecError::Mistakes { sources: parsed.sources, diagnostics });
        }
        Ok(Self { model: model.into(), parsed: parsed.into(), warnings: diagnostics.into() })
    }

    /// The same spec with each event's [`EventType::sample`] set. It is refused if dropping those could accuse.
    pub fn sampled(&self, share: Share) -> Result<Self, SpecError> {
        self.sampled_by(share, &Positions::new()).map_err(|error| self.refuse(error))
    }

    pub(crate) fn sampled_by(&self, share: Share, known: &Positions) -> Result<Self, Diagnostic> {
        let positions = partition::for_sample(&self.model, self.sources(), known)?;
        Ok(self.changed(|model| {
            for (event, position) in positions {
                model.events[event.index()].sample = position.map(|position| (position, share));
            }
        }))
    }

    /// The share of its instances that it keeps, if it has been [sampled](Self::sampled).
    pub fn sample(&self) -> Option<Share> {
        self.inputs().find_map(|event| Some(event.sample?.1))
    }

    /// How monitors can split the events between them: by the argument at this position, or with none, by giving each
    /// a copy. An event that no rule uses is left out.
    pub fn partition(&self) -> Result<BTreeMap<EventId, Option<usize>>, Diagnostic> {
        partition::for_monitors(&self.model)
    }

    /// The spec as a host with only these components probes it. The others' events lose their patterns, and those and
    /// their calls are marked as elsewhere.
    pub fn for_components(&self, own: &[&str]) -> Self {
        let is_other =
            |component: &Option<SmolStr>| component.as_deref().is_some_and(|name| !own.contains(&name));
        self.changed(|model| {
            for event in model.events.iter_mut().filter(|event| is_other(&event.component)) {
                event.is_elsewhere = !std::mem::take(&mut event.sources).is_empty();
                event.extractions.clear();
            }
            for call in &mut model.calls {
                call.is_elsewhere = call.side.as_ref().is_some_and(|side| is_other(&side.component));
            }
        })
    }

    fn changed(&self, change: impl FnOnce(&mut Model)) -> Self {
        let mut model = self.checked_again(false);
        model.events.iter_mut().zip(&self.model.events).for_each(|(event, old)| event.sample = old.sample);
        crate::shortcuts::add_to(&mut model);
        change(&mut model);
        Self { model: model.into(), ..self.clone() }
    }

    /// The error that shows one mistake in this spec.
    pub fn refuse(&self, mistake: Diagnostic) -> SpecError {
        SpecError::Mistakes { sources: self.sources().clone(), diagnostics: vec![mistake] }
    }

    /// The same for two specs that differ only in their comments, their layout and where they lie.
    pub fn fingerprint(&self) -> [u8; 32] {
        let mut hash = Sha256::new();
        for (word, after_space) in self.sources().texts().flat_map(syntax::words) {
            // Only an arrow means something else with a space before it.
            hash.update([0, u8::from(after_space && word == "->")]);
            hash.update(word);
        }
        hash.finalize().into()
    }

    /// One of `$pid`, `$tid` and `$exit` that it uses, whose numbers mean something only on one host.
    pub fn process_id_used(&self) -> Option<&'static str> {
        let is_used =
            |name: &&str| self.sources().texts().flat_map(syntax::words).any(|(word, _)| word.contains(name));
        ["$pid", "$tid", "$exit"].into_iter().find(is_used)
    }

    /// The declared event with this [index](EventId::index).
    pub fn input(&self, index: usize) -> Option<&EventType> {
        self.model.events.get(index).filter(|event| event.is_declared)
    }

    pub(crate) fn with_marks(&self) -> Self {
        Self { model: self.checked_again(true).into(), ..self.clone() }
    }

    fn checked_again(&self, has_marks: bool) -> Model {
        check::check(&self.parsed, has_marks).0
    }

    /// The declared events, in text order.
    pub fn events(&self) -> impl Iterator<Item = &EventType> + Clone {
        self.model.events.iter().filter(|event| event.is_declared)
    }

    /// The event that a trace would call `name`: a declared one, or `$exit`.
    pub fn event(&self, name: &str) -> Option<&EventType> {
        self.inputs().find(|event| event.name == name)
    }

    pub(crate) fn inputs(&self) -> impl Iterator<Item = &EventType> + Clone {
        self.events().chain([self.event_type(EventId::EXIT)])
    }

    pub fn event_type(&self, id: EventId) -> &EventType {
        &self.model.events[id.index()]
    }

    /// Whether any rule or scope responds to the event.
    pub fn uses(&self, event: EventId) -> bool {
        self.model.scopes.iter().flat_map(|scope| scope.triggers()).any(|trigger| trigger.event == event)
    }

    pub fn has_clocks(&self) -> bool {
        !self.model.timers.is_empty()
    }

    /// What is legal in the spec, but probably not what was meant.
    pub fn warnings(&self) -> &[Diagnostic] {
        &self.warnings
    }

    pub fn interventions(&self) -> &[Intervention] {
        &self.model.interventions
    }

    /// One of those that an [`Effect::Call`](crate::Effect::Call) or a [`Question`](crate::Question) names.
    pub fn call(&self, number: u32) -> &Call {
        &self.model.calls[number as usize]
    }

    pub fn broad_rules(&self) -> impl Iterator<Item = BroadRule<'_>> {
        self.model.scopes.iter().flat_map(move |scope| {
            let is_broad = |rule: &&Rule| {
                rule.trigger.keys.named != scope.all_keys() && rule.trigger.event != EventId::END
            };
            scope.rules.iter().filter(is_broad).map(move |rule| BroadRule {
                name: &rule.name,
                event: &self.event_type(rule.trigger.event).name,
                named_keys: rule.trigger.keys.named.iter().map(|key| &*scope.keys[key]).collect(),
            })
        })
    }

    pub fn sources(&self) -> &Sources {
        &self.parsed.sources
    }

    pub fn locate(&self, span: Span) -> Location<'_> {
        self.sources().locate(span)
    }

    /// See [`Call::label`].
    pub fn call_text(&self, call: u32) -> &str {
        self.sources().text(self.call(call).label)
    }
}

fn replay_warnings(model: &Model) -> impl Iterator<Item = Diagnostic> {
    let sliced = model.scopes.iter().enumerate().filter(|(_, scope)| matches!(scope.kind, ScopeKind::Sliced));
    sliced.filter_map(|(id, scope)| {
        let (rule, key) = rule_needing_replay(model, id)?;
        let (rule, key) = (&rule.name, &scope.keys[key]);
        let message = format!("this scope keeps the whole trace and every combination of keys, because rule {rule} uses `{key}` before any event has shown it");
        Some(Diagnostic::warning(scope.span, message).help(format!("first test a variable that only events with `{key}` set")))
    })
}
