//! Finds the key by which events can be dropped so that each instance sees either all of its events or none.

use std::collections::BTreeMap;

use pltrace_evaluator::Effect;

use crate::model::{Model, Rule, Scope, Trigger};
use crate::usage::Usage;
use crate::{Diagnostic, EventId, Sources};

/// By event, the position of the argument that decides, if it is sampled at all.
type Positions = BTreeMap<EventId, Option<usize>>;

/// Trying every combination of more scopes' keys could take too long.
const MAX_TRIES: usize = 100_000;

/// Gives the events to drop by, each with that position.
pub(crate) fn positions(model: &Model, sources: &Sources) -> Result<Vec<(EventId, usize)>, Diagnostic> {
    let acts = |effect: Effect| match effect {
        Effect::Call(call) => model.calls[call as usize].result.is_none(),
        other => matches!(other, Effect::Deny | Effect::Throw),
    };
    if let Some(action) = model.interventions.iter().find(|intervention| acts(intervention.effect)) {
        let message =
            format!("with --sample, `{}` would be left out for most instances", sources.text(action.span));
        return Err(Diagnostic::error(action.span, message));
    }
    let outermost = Vec::from_iter((0..model.scopes.len()).filter(|&id| model.scopes[id].depth == 1));
    if outermost.is_empty() || outermost.iter().all(|&id| model.scopes[id].keys.is_empty()) {
        return Err(Diagnostic::error(
            model.scopes[0].span,
            "--sample chooses instances by key, and this spec has no keys",
        ));
    }
    let mut search = Search { model, tries: 0, first_obstacle: None };
    let found = search.choose(&outermost, &Positions::new());
    let sampled = found.map(|positions| {
        positions.into_iter().filter_map(|(event, position)| Some((event, position?))).collect()
    });
    sampled.ok_or_else(|| {
        let (scope, reason) = search.first_obstacle.unwrap_or((0, "no key suits all of its scopes".into()));
        Diagnostic::error(
            model.scopes[scope].span,
            format!("--sample could cause a false violation, since {reason}"),
        )
    })
}

struct Search<'a> {
    model: &'a Model,
    tries: usize,
    /// With its scope.
    first_obstacle: Option<(usize, String)>,
}

impl<'a> Search<'a> {
    /// With the scopes inside it.
    fn family(&self, id: usize) -> impl Iterator<Item = &'a Scope> + use<'a> {
        let scopes = &self.model.scopes;
        [&scopes[id]].into_iter().chain(scopes[id + 1..].iter().take_while(|inner| inner.depth > 1))
    }

    fn choose(&mut self, scopes: &[usize], known: &Positions) -> Option<Positions> {
        let Some((&id, rest)) = scopes.split_first() else {
            return self.judge(0, self.check_file(known)).map(|()| known.clone());
        };
        let keys = (0..self.model.scopes[id].keys.len()).map(Some);
        // A scope without keys is not sampled, and so needs all of its events.
        keys.chain(self.model.scopes[id].keys.is_empty().then_some(None)).find_map(|key| {
            self.tries += 1;
            (self.tries < MAX_TRIES).then_some(())?;
            let positions = self.judge(id, self.with_key(id, key, known.clone()))?;
            self.choose(rest, &positions)
        })
    }

    fn judge<T>(&mut self, scope: usize, outcome: Result<T, String>) -> Option<T> {
        outcome.map_err(|reason| _ = self.first_obstacle.get_or_insert((scope, reason))).ok()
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
                    "`{}` would be dropped by one key, but also goes to instances with other keys",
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
                        .is_some_and(|(key, position)| passes_key(rule, emitted, key, position))
                };
                let receivers =
                    |scope: &'a Scope| scope.triggers().filter(move |trigger| trigger.event == emitted);
                let inside = self.family(id).flat_map(receivers).filter(|trigger| own(trigger)).count();
                if inside != self.model.scopes.iter().flat_map(receivers).count() {
                    return Err(format!(
                        "rule {} sends `{}` to instances with other keys",
                        rule.name,
                        self.name(emitted)
                    ));
                }
            }
        }
        Ok(positions)
    }

    /// A rule of the file's may miss events if it only judges each by itself.
    fn check_file(&self, positions: &Positions) -> Result<(), String> {
        let is_sampled = |event: &EventId| positions.get(event).is_some_and(Option::is_some);
        let whole = self.model.scopes.iter().filter(|scope| scope.keys.is_empty());
        for rule in whole.flat_map(|scope| &scope.rules) {
            let usage = Usage::of(&rule.body);
            if is_sampled(&rule.trigger.event) && (!usage.writes.is_empty() || usage.spreads) {
                return Err(format!("rule {} must see every `{}`", rule.name, self.name(rule.trigger.event)));
            }
            if let Some(&emitted) = usage.emits.iter().find(|emitted| is_sampled(emitted)) {
                return Err(format!(
                    "rule {} sends `{}` to instances that are left out, too",
                    rule.name,
                    self.name(emitted)
                ));
            }
        }
        Ok(())
    }
}

/// Whether each `emit` of that event has the instance's own key at that position.
fn passes_key(rule: &Rule, emitted: EventId, key: usize, position: usize) -> bool {
    Usage::of(&rule.body)
        .emitted_keys
        .iter()
        .filter(|(event, _)| *event == emitted)
        .all(|(_, keys)| keys[position] == Some(key))
}
