//! Finds the rules that reach their instances by one lookup, and gathers what that lookup needs.

use pltrace_evaluator::{Quick, Transitions};

use super::{CompiledRule, Facts, Program, Route, Way};
use crate::model::{KeyPattern, KeySet};

/// How some rules find their rows and run on them, when nothing has to be started or split.
#[derive(Clone)]
pub(crate) struct Lane {
    pub scope: usize,
    /// In a sliced scope, the one facet that the rule uses.
    pub facet: Option<usize>,
    /// The same for all lanes of one scope and facet.
    pub table: usize,
    pub quick: Quick,
    pub transitions: Option<Transitions>,
    pub keys: KeyPattern,
    /// If the event names exactly one key: its position among the arguments, and in the row.
    pub only_key: Option<(usize, usize)>,
    /// The group whose first member is looked up, unless the event names every key.
    pub group: Option<usize>,
    /// What must be known of a row for the event to concern it and no other.
    pub facts: Facts,
    /// The part of that which tells that the event's keys have been seen.
    pub seen: Facts,
    /// What must be known of each member of the group.
    pub member_facts: Facts,
    pub shape: u32,
    /// The arguments that a history keeps.
    pub stored: Box<[usize]>,
}

/// A lane whose rules are a table of transitions, and whose event has one or two keys and nothing else.
#[derive(Clone)]
#[repr(align(64))]
pub(crate) struct TableLane {
    pub table: u32,
    /// Each key's position among the arguments, and in the row. A single key stands twice.
    pub keys: [(u8, u8); 2],
    pub facts: Facts,
    pub shape: u32,
    pub transitions: Transitions,
}

impl TableLane {
    fn of(lane: &Lane) -> Option<Self> {
        let keys: Vec<_> = lane.keys.named.iter().map(|key| (lane.keys.arguments[key], key as u8)).collect();
        (keys.len() <= 2 && lane.stored.is_empty()).then_some(Self {
            table: lane.table as u32,
            keys: [*keys.first()?, *keys.last()?],

            facts: lane.facts.and(Facts::AWAKE),
            shape: lane.shape,
            transitions: lane.transitions.clone()?,
        })
    }
}

impl Program {
    pub(super) fn add_lanes(&mut self) {
        let mut routes = std::mem::take(&mut self.routes);
        for route in routes.iter_mut().flatten() {
            route.rules.iter_mut().for_each(|rule| rule.quick = Quick::new([&rule.code]));
            route.way = self.way(route);
        }
        self.lanes = routes.iter().map(|routes| only_lane(routes).cloned()).collect();
        self.table_lanes = self.lanes.iter().map(|lane| TableLane::of(lane.as_ref()?)).collect();
        self.routes = routes;
    }

    fn way(&self, route: &Route) -> Way {
        let (plan, keys) = (&self.scopes[route.scope], route.first_trigger().keys);
        match &plan.slicing {
            _ if route.triggers().any(|trigger| trigger.filters != [[]] || trigger.keys != keys) => {
                Way::General
            }
            None if keys.named == KeySet::first(plan.layout.keys) => {
                Way::Direct(self.lane(route, &route.rules))
            }
            Some(slicing) if !slicing.needs_replay && plan.parent == Some(0) => {
                Way::Sliced(route.rules.iter().map(|rule| self.slice_lane(route, rule)).collect())
            }
            _ => Way::General,
        }
    }

    fn lane(&self, route: &Route, rules: &[CompiledRule]) -> Lane {
        let keys = route.first_trigger().keys;
        let shape = route.targets.first().map_or_else(|| route.starts[0].shape, |target| target.shape);
        let only_key = keys.named.iter().next().filter(|&key| keys.named == KeySet::only(key));
        let quick = Quick::new(rules.iter().map(|rule| &rule.code));
        Lane {
            scope: route.scope,
            facet: None,
            table: route.scope,
            transitions: quick.transitions(),
            quick,
            keys,
            only_key: only_key.map(|key| (keys.arguments[key].into(), key)),
            group: None,
            facts: Facts::LIVE,
            seen: Facts::LIVE,
            member_facts: Facts::LIVE,
            shape,
            stored: self.shapes[shape as usize].stored.as_slice().into(),
        }
    }

    fn slice_lane(&self, route: &Route, rule: &CompiledRule) -> Option<Lane> {
        let step = rule.step.as_ref()?;
        let [facet] = step.facets[..] else { return None };
        // Reports are made for each instance, so only a slice that is one can run such a rule as it stands.
        let reports = step.partial.as_ref().is_some_and(|partial| partial.reports);
        let member_facts = if reports { Facts::INSTANCE } else { Facts::LIVE };
        let seen = step.shown.map_or(Facts::LIVE, Facts::seen);
        // If all slices but the first bind just these keys, the one that agrees with the event is the only one.
        let splitting = &self.scopes[route.scope].slicing.as_ref()?.splitting[facet];
        let is_exact = step.shown.is_some() && splitting.iter().all(|&keys| keys == rule.trigger.keys.named);
        let group = step.partial.as_ref().filter(|_| !is_exact).map(|partial| partial.group);
        Some(Lane {
            facet: Some(facet),
            table: route.scope + facet * self.scopes.len(),
            group,
            facts: seen.and(member_facts).and(group.map_or(Facts::NONE, Facts::alone)),
            seen,
            member_facts,
            ..self.lane(route, std::slice::from_ref(rule))
        })
    }
}

fn only_lane(routes: &[Route]) -> Option<&Lane> {
    let [route] = routes else { return None };
    match &route.way {
        Way::Direct(lane) => Some(lane),
        Way::Sliced(lanes) if lanes.len() == 1 => lanes[0].as_ref(),
        _ => None,
    }
}
