//! Finds the key by which events can be split so that each instance sees either all of its events or none. Sampling keeps
//! one part, and monitors that share a load take one each.

use std::collections::BTreeMap;

use pltrace_evaluator::Effect;

use crate::model::{Model, Scope, Trigger};
use crate::usage::Usage;
use crate::{Diagnostic, EventId, Sources, Span};

/// By event, the position of the argument that decides. One without goes to every part.
pub(crate) type Positions = BTreeMap<EventId, Option<usize>>;

/// Why a spec cannot be split.
type Obstacle = (Span, String);

/// Trying every combination of more scopes' keys could take too long.
const MAX_TRIES: usize = 100_000;

/// `known` has the positions that are not to be chosen.
pub(crate) fn for_sample(
    model: &Model,
    sources: &Sources,
    known: &Positions,
) -> Result<Positions, Diagnostic> {
    let acts = |effect: Effect| match effect {
        Effect::Call(call) => model.calls[call as usize].result.is_none(),
        other => matches!(other, Effect::Deny | Effect::Throw),
    };
    if let Some(action) = model.interventions.iter().find(|intervention| acts(intervention.effect)) {
        let message =
            format!("with --sample, `{}` would be left out for most instances", sources.text(action.span));
        return Err(Diagnostic::error(action.span, message));
    }
    let remembering = model.calls.iter().find(|call| call.has_statics(sources));
    let obstacle =
        remembering.map(|call| (call.label, "all instances share this block's `static` variables".into()));
    obstacle.map_or_else(|| positions(model, known), Err).map_err(|(span, reason)| {
        Diagnostic::error(span, format!("--sample could cause a false violation, since {reason}"))
    })
}

/// An event without the key goes to every monitor, so nothing may come of it that must happen once.
pub(crate) fn for_monitors(model: &Model) -> Result<Positions, Diagnostic> {
    let check = |mut positions: Positions| {
        model.scopes[0].triggers().for_each(|trigger| _ = positions.entry(trigger.event).or_default());
        let is_copied = |event: &EventId| positions.get(event).is_none_or(Option::is_none);
        if let Some(event) = model.events.iter().find(|event| event.blocks && is_copied(&event.id)) {
            return Err((
                event.span,
                format!("`{}` blocks, and has no key to say which should answer", event.name),
            ));
        }
        let whole = model.scopes.iter().filter(|scope| scope.keys.is_empty()).flat_map(|scope| &scope.rules);
        let is_outward = |usage: Usage| usage.reports || usage.asks;
        match whole
            .into_iter()
            .find(|rule| is_copied(&rule.trigger.event) && is_outward(Usage::of(&rule.body)))
        {
            Some(rule) => Err((
                model.events[rule.trigger.event.index()].span,
                format!("each would run rule {}", rule.name),
            )),
            None => Ok(positions),
        }
    };
    positions(model, &Positions::new()).and_then(check).map_err(|(span, reason)| {
        Diagnostic::error(span, format!("several monitors cannot share this spec, since {reason}"))
    })
}

fn positions(model: &Model, known: &Positions) -> Result<Positions, Obstacle> {
    let outermost = Vec::from_iter((0..model.scopes.len()).filter(|&id| model.scopes[id].depth == 1));
    let span = model.scopes[outermost.first().copied().unwrap_or_default()].span;
    if outermost.iter().all(|&id| model.scopes[id].keys.is_empty()) {
        return Err((span, "it has no outermost scope with a key".into()));
    }
    let mut search = Search { model, tries: 0, first_obstacle: None };
    let found = search.choose(&outermost, known);
    found.ok_or_else(|| search.first_obstacle.unwrap_or((span, "no key suits all of its scopes".into())))
}

struct Search<'a> {
    model: &'a Model,
    tries: usize,
    first_obstacle: Option<Obstacle>,
}

impl<'a> Search<'a> {
    /// With the scopes inside it.
    fn family(&self, id: usize) -> impl Iterator<Item = &'a Scope> + use<'a> {
        let scopes = &self.model.scopes;
        [&scopes[id]].into_iter().chain(scopes[id + 1..].iter().take_while(|inner| inner.depth > 1))
    }

    fn choose(&mut self, scopes: &[usize], known: &Positions) -> Option<Positions> {
        let Some((&id, rest)) = scopes.split_first() else {
            return self.judge(self.check_file(known)).map(|()| known.clone());
        };
        let keys = (0..self.model.scopes[id].keys.len()).map(Some);
        // A scope without keys is not split, and so needs all of its events.
        keys.chain(self.model.scopes[id].keys.is_empty().then_some(None)).find_map(|key| {
            self.tries += 1;
            (self.tries < MAX_TRIES).then_some(())?;
            let positions = self.judge(
                self.with_key(id, key, known.clone()).map_err(|reason| (self.model.scopes[id].span, reason)),
            )?;
            self.choose(rest, &positions)
        })
    }

    fn judge<T>(&mut self, outcome: Result<T, Obstacle>) -> Option<T> {
        outcome.map_err(|obstacle| _ = self.first_obstacle.get_or_insert(obstacle)).ok()
    }

    fn name(&self, event: EventId) -> &str {
        &self.model.events[event.index()].name
    }

    fn with_key(&self, id: usize, key: Option<usize>, mut positions: Positions) -> Result<Positions, String> {
        let position = |Trigger { keys, .. }: &Trigger| {
            key.filter(|&key| keys.named.has(key)).map(|key| keys.arguments[key].into())
        };
        for trigger in
            self.family(id).flat_map(Scope::triggers).filter(|trigger| !self.model.is_timer(trigger.event))
        {
            if *positions.entry(trigger.event).or_insert(position(trigger)) != position(trigger) {
                return Err(format!(
                    "`{}` would be split by one key, but also goes to instances with other keys",
                    self.name(trigger.event)
                ));
            }
        }
        for rule in self.family(id).flat_map(|scope| &scope.rules).filter(|_| key.is_some()) {
            let usage = Usage::of(&rule.body);
            if usage.writes.iter().any(|(variable, _)| variable.scope == 0) {
                return Err(format!(
                    "rule {} changes the file's state, which all instances share",
                    rule.name
                ));
            }
            for &emitted in &usage.emits {
                let own = |trigger: &Trigger| {
                    key.zip(position(trigger))
                        .is_some_and(|(key, position)| passes_key(&usage, emitted, key, position))
                };
                let receivers =
                    |scope: &'a Scope| scope.triggers().filter(move |trigger| trigger.event == emitted);
                let inside = self.family(id).flat_map(receivers).filter(|trigger| own(trigger)).count();
                if inside != self.model.scopes.iter().flat_map(receivers).count() {
                    return Err(format!(
                        "rule {} sends `{}` to another scope, or to instances with other keys",
                        rule.name,
                        self.name(emitted)
                    ));
                }
            }
        }
        Ok(positions)
    }

    /// A rule of the file's may miss events if it only judges each by itself.
    fn check_file(&self, positions: &Positions) -> Result<(), Obstacle> {
        let is_split = |event: &EventId| positions.get(event).is_some_and(Option::is_some);
        let whole = self.model.scopes.iter().filter(|scope| scope.keys.is_empty());
        for rule in whole.flat_map(|scope| &scope.rules) {
            let (usage, span) = (Usage::of(&rule.body), self.model.events[rule.trigger.event.index()].span);
            if is_split(&rule.trigger.event) && (!usage.writes.is_empty() || usage.spreads) {
                return Err((
                    span,
                    format!("rule {} must see every `{}`", rule.name, self.name(rule.trigger.event)),
                ));
            }
            if let Some(&emitted) = usage.emits.iter().find(|emitted| is_split(emitted)) {
                return Err((
                    span,
                    format!("rule {} sends `{}` to instances with any key", rule.name, self.name(emitted)),
                ));
            }
        }
        Ok(())
    }
}

/// Whether each `emit` of that event has the instance's own key at that position.
fn passes_key(usage: &Usage, emitted: EventId, key: usize, position: usize) -> bool {
    usage
        .emitted_keys
        .iter()
        .filter(|(event, _)| *event == emitted)
        .all(|(_, keys)| keys[position] == Some(key))
}
