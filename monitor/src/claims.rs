//! Which events can overtake each other without changing a verdict: those of which neither changes what the other uses.

use std::collections::HashSet;

use pltrace_evaluator::{Effect, Value};
use smallvec::SmallVec;

use crate::model::{KeyPattern, KeySet, Model, ScopeKind, VariableId};
use crate::usage::Usage;
use crate::{Call, Event, EventId, EventType, Spec};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Resource {
    /// Which instances a scope has.
    Instances(usize),
    Variable(VariableId),
    /// What a scope's system-side calls find in the program. A thread that waits for its action keeps that in order itself.
    Program(usize),
}

/// What an event may touch, in the instances that agree with it on some keys.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Touch {
    pub resource: Resource,
    pub keys: KeyPattern,
    pub writes: bool,
}

impl Resource {
    pub fn scope(self) -> usize {
        let (Self::Instances(scope) | Self::Program(scope) | Self::Variable(VariableId { scope, .. })) = self;
        scope
    }
}

impl Touch {
    /// By event, all that it can touch, itself or through the events that it emits and the clocks that it starts.
    pub fn all(model: &Model) -> Vec<Vec<Self>> {
        let of_event = |event: &EventType| {
            let mut touches = Vec::new();
            collect(model, (event.id, event.blocks), None, &mut HashSet::new(), &mut touches);
            touches
        };
        model.events.iter().map(of_event).collect()
    }

    pub fn may_clash(&self, other: &Self) -> bool {
        self.resource == other.resource && (self.writes || other.writes)
    }
}

/// What each of a spec's events can touch.
pub struct Dependencies {
    touches: Vec<Vec<Touch>>,
    timers: Vec<EventId>,
}

/// What some events may touch.
#[derive(Default)]
pub struct Claims(Vec<Claim>);

#[derive(Clone, PartialEq)]
struct Claim {
    resource: Resource,
    named: KeySet,
    /// By key. Those that are not named are null.
    values: SmallVec<[Value; 2]>,
    writes: bool,
}

impl Dependencies {
    pub fn of(spec: &Spec) -> Self {
        Self::of_model(&spec.model)
    }

    pub(crate) fn of_model(model: &Model) -> Self {
        let mut touches = Touch::all(model);
        // A sliced scope's instances share their rows, so one cannot wait while another goes on.
        for touch in touches.iter_mut().flatten() {
            let scope = &model.scopes[touch.resource.scope()];
            if let ScopeKind::Sliced = scope.kind {
                touch.keys = touch.keys.on(KeySet::first(scope.outer_keys));
            }
        }
        Self { touches, timers: model.timers.iter().map(|timer| timer.event).collect() }
    }

    pub fn of_event(&self, event: &Event) -> Claims {
        let claim = |&Touch { resource, keys: KeyPattern { named, arguments }, writes }: &Touch| {
            let value = |key| {
                if named.has(key) {
                    event.arguments[usize::from(arguments[key])].clone()
                } else {
                    Value::Null
                }
            };
            Claim {
                resource,
                named,
                values: (0..named.iter().last().map_or(0, |last| last + 1)).map(value).collect(),
                writes,
            }
        };
        Claims(self.touches[event.id.index()].iter().map(claim).collect())
    }

    /// Whether their claims conflict for some arguments.
    pub(crate) fn may_conflict(&self, left: EventId, right: EventId) -> bool {
        self.touches[left.index()]
            .iter()
            .any(|left| self.touches[right.index()].iter().any(|right| left.may_clash(right)))
    }

    /// Those of any clock that fires.
    pub fn of_time(&self) -> Claims {
        let claim = |&Touch { resource, writes, .. }: &Touch| Claim {
            resource,
            named: KeySet::default(),
            values: SmallVec::new(),
            writes,
        };
        Claims(self.timers.iter().flat_map(|timer| &self.touches[timer.index()]).map(claim).collect())
    }
}

/// `known` is what the first event says of the keys, if this is a later one.
fn collect(
    model: &Model,
    (event, is_awaited): (EventId, bool),
    known: Option<KeyPattern>,
    seen: &mut HashSet<EventId>,
    touches: &mut Vec<Touch>,
) {
    let mut later = Vec::new();
    for (id, scope) in model.scopes.iter().enumerate() {
        let is_sliced = matches!(scope.kind, ScopeKind::Sliced);
        let mut touch = |resource: Resource, keys: KeyPattern, writes| {
            let keys = known.unwrap_or(keys).on(model.scopes[resource.scope()].all_keys());
            let touch = Touch { resource, keys, writes };
            touches.extend((!touches.contains(&touch)).then_some(touch));
        };
        for trigger in scope.triggers().filter(|trigger| trigger.event == event) {
            let starts = matches!(&scope.kind, ScopeKind::Upon(start) if start.event == event);
            touch(Resource::Instances(id), trigger.keys, starts || is_sliced);
            // An inner `upon`, or a rule that omits a key, finds the instances that a `foreach` has started.
            for outer in model.enclosing_scopes(id) {
                let is_visited = matches!(model.scopes[outer].kind, ScopeKind::Foreach)
                    && !trigger.keys.named.covers(model.scopes[outer].all_keys());
                touch(Resource::Instances(outer), trigger.keys, is_visited);
            }
        }
        for rule in scope.rules.iter().filter(|rule| rule.trigger.event == event) {
            let (usage, keys) = (Usage::of(&rule.body), rule.trigger.keys);
            touch(Resource::Instances(id), keys, usage.ends);
            for &effect in &usage.effects {
                if let Effect::Call(call) = effect
                    && let Call { side: Some(_), result, .. } = &model.calls[call as usize]
                {
                    touch(Resource::Program(id), keys, result.is_none() && !is_awaited);
                }
            }
            usage.reads.iter().for_each(|&variable| touch(Resource::Variable(variable), keys, false));
            for &(variable, _) in &usage.writes {
                touch(Resource::Variable(variable), keys, true);
                // A clock's event carries the keys of its instance.
                let own = known.unwrap_or(keys).on(model.scopes[variable.scope].all_keys());
                later.extend(
                    model
                        .timers
                        .iter()
                        .filter(|timer| timer.clock == variable)
                        .map(|timer| (timer.event, own)),
                );
            }
            later.extend(usage.emits.into_iter().map(|emitted| (emitted, KeyPattern::default())));
        }
    }
    for (event, keys) in later {
        // Beyond the first step the keys are given up, so that each event is looked at only once.
        let keys = if known.is_none() { keys } else { KeyPattern::default() };
        if !keys.named.is_empty() || seen.insert(event) {
            collect(model, (event, is_awaited && !model.is_timer(event)), Some(keys), seen, touches);
        }
    }
}

impl Claims {
    pub fn conflict(&self, other: &Self) -> bool {
        let clash = |left: &Claim, right: &Claim| {
            let differs = |key: usize| left.values[key] != right.values[key];
            left.resource == right.resource
                && (left.writes || right.writes)
                && !left.named.among(right.named).iter().any(differs)
        };
        self.0.iter().any(|left| other.0.iter().any(|right| clash(left, right)))
    }

    pub fn add(&mut self, other: &Self) {
        other.0.iter().for_each(|claim| self.0.extend((!self.0.contains(claim)).then(|| claim.clone())));
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
