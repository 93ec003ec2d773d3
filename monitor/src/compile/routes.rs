//! Works out, for each event, which instances it starts and reaches, and the indexes that this needs.

use pltrace_evaluator::Quick;

use super::generate::generate;
use super::slicing::SlicePlan;
use super::{CompiledRule, Lookup, Program, Route, Selector, Shape, Start, Target, Way};
use crate::EventId;
use crate::model::{KeySet, Model, Rule, ScopeKind, Trigger};
use crate::usage::Usage;

impl Program {
    pub(super) fn add_routes(&mut self, model: &Model, id: usize) {
        let scope = &model.scopes[id];
        if let Some(parent) = scope.parent {
            let lookup = match KeySet::first(scope.outer_keys) {
                outer if outer.is_empty() => Lookup::All,
                outer => self.shared_lookup(id, outer),
            };
            self.scopes[parent].children.push((id, lookup));
        }
        for trigger in starting_triggers(model, id) {
            self.add_start(
                model,
                id,
                &Trigger { keys: trigger.keys.on(scope.all_keys()), ..trigger.clone() },
            );
        }
        if matches!(scope.kind, ScopeKind::Sliced) {
            self.scopes[id].slicing = Some(SlicePlan::new(model, id, &self.scopes[id].layout));
        }
        scope.rules.iter().for_each(|rule| self.add_rule(model, id, rule));

        let routes = || self.routes.iter().flatten().filter(|route| route.scope == id);
        let only_by_all_keys =
            routes().flat_map(|route| &route.targets).all(|target| target.selector.lookup == Lookup::Exact);
        let has_inner_scopes = model.scopes.iter().any(|inner| inner.parent == Some(id));
        let reads = scope.rules.iter().flat_map(|rule| Usage::of(&rule.body).reads);
        let plan = &mut self.scopes[id];
        plan.shallowest_state_read =
            reads.map(|variable| model.scopes[variable.scope].depth).fold(scope.depth, u8::min);
        plan.is_forgettable = matches!(scope.kind, ScopeKind::Foreach)
            && only_by_all_keys
            && !has_inner_scopes
            && plan.layout.deadlines.is_empty();
    }

    fn route(&mut self, scope: usize, event: EventId) -> &mut Route {
        let routes = &mut self.routes[event.index()];
        if routes.last().is_none_or(|route| route.scope != scope) {
            routes.push(Route { scope, starts: vec![], targets: vec![], rules: vec![], way: Way::General });
        }
        routes.last_mut().expect("a route was just added")
    }

    fn add_start(&mut self, model: &Model, id: usize, trigger: &Trigger) {
        if self.route(id, trigger.event).starts.iter().all(|start| start.trigger != *trigger) {
            let (parents, shape) = (self.parent_selector(model, id, trigger), self.shape(model, id, trigger));
            self.route(id, trigger.event).starts.push(Start { trigger: trigger.clone(), parents, shape });
        }
    }

    /// How to find the instances of the enclosing scope that agree with an event.
    fn parent_selector(&mut self, model: &Model, id: usize, trigger: &Trigger) -> Selector {
        let keys = trigger.keys.on(KeySet::first(model.scopes[id].outer_keys));
        Selector { keys, lookup: self.shared_lookup(model.scopes[id].parent.unwrap_or(id), keys.named) }
    }

    fn add_rule(&mut self, model: &Model, id: usize, rule: &Rule) {
        let trigger = &rule.trigger;
        let known =
            self.route(id, trigger.event).targets.iter().position(|target| target.keys == trigger.keys);
        let target = known.unwrap_or_else(|| {
            let target = Target {
                keys: trigger.keys,
                selector: self.selector(model, id, trigger),
                shape: self.shape(model, id, trigger),
            };
            let targets = &mut self.route(id, trigger.event).targets;
            targets.push(target);
            targets.len() - 1
        });
        let step = self.scopes[id].slicing.take().map(|mut plan| {
            let step =
                plan.add_step(model, id, rule, |body| generate(model, &self.scopes, id, body, rule.locals));
            self.scopes[id].slicing = Some(plan);
            step
        });
        let usage = Usage::of(&rule.body);
        let compiled = CompiledRule {
            name: rule.name.clone(),
            trigger: trigger.clone(),
            target,
            code: generate(model, &self.scopes, id, &rule.body, rule.locals),
            quick: Quick::none(),
            reads_state: !usage.reads.is_empty(),
            asks: usage.asks,
            has_consequences: !usage.writes.is_empty() || usage.spreads,
            step,
        };
        self.route(id, trigger.event).rules.push(compiled);
    }

    /// In a sliced scope, this selects the enclosing instances; the slices have indexes of their own.
    fn selector(&mut self, model: &Model, id: usize, trigger: &Trigger) -> Selector {
        let plan = &mut self.scopes[id];
        let lookup = match trigger.keys.named {
            _ if plan.slicing.is_some() => return self.parent_selector(model, id, trigger),
            named if named == model.scopes[id].all_keys() => Lookup::Exact,
            _ if trigger.event == EventId::END => Lookup::All,
            // Each event has a group of its own, which the instances that it cannot affect may leave.
            named => {
                plan.groups.push(named);
                plan.private_groups.push(plan.groups.len() - 1);
                Lookup::Group(plan.groups.len() - 1)
            }
        };
        Selector { keys: trigger.keys, lookup }
    }

    /// A lookup that always finds every instance that agrees on `keys`.
    fn shared_lookup(&mut self, scope: usize, keys: KeySet) -> Lookup {
        let plan = &mut self.scopes[scope];
        if keys == KeySet::first(plan.layout.keys) {
            return Lookup::Exact;
        }
        let known = (0..plan.groups.len())
            .find(|group| plan.groups[*group] == keys && !plan.private_groups.contains(group));
        Lookup::Group(known.unwrap_or_else(|| {
            plan.groups.push(keys);
            plan.groups.len() - 1
        }))
    }

    fn shape(&mut self, model: &Model, id: usize, &Trigger { event, keys, .. }: &Trigger) -> u32 {
        let is_key =
            |position: &usize| keys.named.iter().any(|key| usize::from(keys.arguments[key]) == *position);
        let stored: Vec<_> =
            (0..model.events[event.index()].parameters.len()).filter(|position| !is_key(position)).collect();
        self.scopes[id].history_width = self.scopes[id].history_width.max(stored.len());
        self.shapes.push(Shape { event, keys, stored });
        self.shapes.len() as u32 - 1
    }
}

/// The events that start an instance. For a `foreach`, that is any that shows all of its keys, even inside.
pub(super) fn starting_triggers(model: &Model, id: usize) -> Vec<&Trigger> {
    let scope = &model.scopes[id];
    match &scope.kind {
        ScopeKind::File | ScopeKind::Sliced => Vec::new(),
        ScopeKind::Upon(trigger) => vec![trigger],
        ScopeKind::Foreach => {
            let inner = model.scopes[id + 1..].iter().take_while(|inner| inner.depth > scope.depth);
            let triggers = [scope].into_iter().chain(inner).flat_map(crate::model::Scope::triggers);
            let from_outside = triggers.filter(|trigger| !model.is_timer(trigger.event));
            from_outside.filter(|trigger| trigger.keys.named.covers(scope.own_keys())).collect()
        }
    }
}
