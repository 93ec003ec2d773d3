//! Finds the instances that an event concerns, and runs their rules.

mod deaths;
mod lanes;
mod lifetime;
mod lineage;
mod pausing;
mod sliced;

use pltrace_evaluator::{Fault, Progress, Trail, Value};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use self::lineage::InstanceStore;
pub(super) use self::lineage::{ancestor, may_have_missed_events};
pub(super) use self::pausing::Delivery;
use super::host::{Finding, Occurrence};
use super::rows::{Key, Row};
use super::run::{Context, Subject};
use super::slices::Slices;
use super::table::Table;
use super::timers::Due;
use crate::compile::{CompiledRule, Lookup, Program, Route, Selector, Start, Target, Way};
use crate::model::{KeySet, Trigger};
use crate::{Indexing, PastEvent};

/// Up to this many instances, an event reaches them all, so that their histories are complete.
pub(super) const FEW: usize = 16;

#[derive(Serialize, Deserialize)]
pub(super) struct Scopes {
    /// By scope. A sliced scope's is empty.
    tables: Vec<Table>,
    slices: Vec<Option<Slices>>,
    /// By scope, the next row to consider forgetting.
    sweeps: Vec<Row>,
    #[serde(skip)]
    selected: Vec<Row>,
    lingering: deaths::Lingering,
}

impl Scopes {
    pub fn new(context: &mut Context, indexing: Indexing) -> Self {
        let plans = context.program.scopes.iter();
        let mut scopes = Self {
            tables: plans
                .clone()
                .map(|plan| Table::new(plan.layout.width(), plan.history_width, &plan.groups, indexing))
                .collect(),
            slices: plans
                .clone()
                .enumerate()
                .map(|(scope, _)| Slices::new(context.program, scope, indexing))
                .collect(),
            sweeps: vec![0; plans.len()],
            selected: Vec::new(),
            lingering: Default::default(),
        };
        scopes.create(0, 0, Key::in_order(KeySet::default(), &[]), context);
        scopes
    }

    pub fn reindex(&mut self) {
        self.tables.iter_mut().for_each(Table::reindex);
        self.slices.iter_mut().flatten().for_each(Slices::reindex);
    }

    pub fn instances_mut(&mut self, scope: usize) -> &mut Table {
        &mut self.tables[scope]
    }

    #[inline(always)]
    pub fn deliver(&mut self, occurrence: &Occurrence, context: &mut Context) {
        context.program.routes[occurrence.id.index()]
            .iter()
            .for_each(|route| self.deliver_by(route, occurrence, context));
    }

    #[inline(always)]
    fn deliver_by(&mut self, route: &Route, occurrence: &Occurrence, context: &mut Context) {
        match &route.way {
            Way::Direct(lane) => self.deliver_directly(route, lane, occurrence, context),
            Way::Sliced(lanes) => self.deliver_to_known_slices(route, lanes, occurrence, context),
            Way::General => self.deliver_generally(route, occurrence, context),
        }
    }

    #[inline(never)]
    fn deliver_generally(&mut self, route: &Route, occurrence: &Occurrence, context: &mut Context) {
        let accepts = |rule: &CompiledRule| accepts(rule, occurrence.arguments);
        if self.slices[route.scope].is_some() {
            warn_of_unroutable(route, occurrence, context);
            return self.deliver_to_slices(route, accepts, occurrence, context);
        }
        let first_new = context.run.last_serial + 1;
        let selected = self.reach(route, occurrence, context);
        let may_rest = selected.len() > FEW && route.rules.iter().all(accepts);
        for &row in &selected {
            let is_new = self.tables[route.scope].rows.header(row).serial >= first_new;
            let Some((target, is_only_target)) = self.arrive(route, (row, is_new), occurrence, context)
            else {
                continue;
            };
            let applies =
                |rule: &CompiledRule, values: &[Value]| applies(route, rule, values, occurrence.arguments);
            let trail = self.run_rules((route.scope, row), &route.rules, applies, occurrence, context);
            if let (Lookup::Group(group), true) =
                (target.selector.lookup, may_rest && is_only_target && trail.is_inert())
            {
                self.tables[route.scope].rest(group, row);
            }
        }
        self.selected = selected;
    }

    /// Starts the instances that an event starts, and gives those that it reaches, oldest first.
    #[inline(always)]
    fn reach(&mut self, route: &Route, occurrence: &Occurrence, context: &mut Context) -> Vec<Row> {
        let arguments = occurrence.arguments;
        warn_of_unroutable(route, occurrence, context);
        let mut selected = std::mem::take(&mut self.selected);
        let mut started = SmallVec::<[(Row, u32); 2]>::new();
        for start in
            route.starts.iter().filter(|start| unreadable_argument(&start.trigger, arguments).is_none())
        {
            self.start(route.scope, start, arguments, &mut selected, &mut started, context);
        }
        selected.clear();
        let table = &self.tables[route.scope];
        for (position, target) in route.targets.iter().enumerate() {
            if route.rules.iter().any(|rule| rule.target == position && accepts(rule, arguments)) {
                table.select(
                    target.selector.lookup,
                    Key::in_arguments(&target.selector.keys, arguments),
                    &mut selected,
                );
            }
        }
        table.oldest_first(&mut selected);
        started
            .into_iter()
            .for_each(|(row, shape)| self.record(route.scope, row, shape, occurrence, context));
        selected
    }

    /// Puts an event in an instance's history. Gives the way in which it reaches that, and whether there is no other.
    #[inline(always)]
    fn arrive<'r>(
        &mut self,
        route: &'r Route,
        (row, is_new): (Row, bool),
        occurrence: &Occurrence,
        context: &Context,
    ) -> Option<(&'r Target, bool)> {
        let values = self.tables[route.scope].rows.values(row);
        let mut reached =
            route.targets.iter().filter(|target| agrees(route, target, values, occurrence.arguments));
        let (target, is_only_target) = (reached.next()?, reached.next().is_none());
        if !is_new {
            self.record(route.scope, row, target.shape, occurrence, context);
        }
        Some((target, is_only_target))
    }

    /// Starts an instance under each enclosing one that agrees with the event and lacks it.
    fn start(
        &mut self,
        scope: usize,
        start: &Start,
        arguments: &[Value],
        parents: &mut Vec<Row>,
        started: &mut SmallVec<[(Row, u32); 2]>,
        context: &mut Context,
    ) {
        let plan = &context.program.scopes[scope];
        let (Some(outer), true) = (plan.parent, start.trigger.accepts(arguments)) else { return };
        let (outer_keys, named) =
            (context.program.scopes[outer].layout.keys, Key::in_arguments(&start.trigger.keys, arguments));
        for &parent in select(&self.tables[outer], &start.parents, arguments, parents) {
            let inherited = self.tables[outer].rows.values(parent)[..outer_keys].iter();
            let keys: SmallVec<[Value; 4]> =
                inherited.chain((outer_keys..plan.layout.keys).map(|key| named.get(key))).cloned().collect();
            let key = Key::in_order(KeySet::first(keys.len()), &keys);
            if self.tables[scope].find(key).is_none() {
                started.push((self.create(scope, parent, key, context), start.shape));
            }
        }
    }

    #[inline(always)]
    fn record(&mut self, scope: usize, row: Row, shape: u32, occurrence: &Occurrence, context: &Context) {
        let entry = context.run.entry(occurrence, shape);
        self.tables[scope].history.record(
            row,
            entry,
            &context.program.shapes[shape as usize].stored,
            occurrence.arguments,
        );
    }

    #[inline(always)]
    fn run_rules(
        &mut self,
        (scope, row): (usize, Row),
        rules: &[CompiledRule],
        applies: impl Fn(&CompiledRule, &[Value]) -> bool,
        occurrence: &Occurrence,
        context: &mut Context,
    ) -> Trail {
        let mut trail = Trail::default();
        for rule in rules {
            let values = self.tables[scope].rows.values_mut(row);
            if !applies(rule, values) {
                continue;
            }
            let mut progress = context.run.evaluator.run_quickly(
                &rule.quick,
                values,
                occurrence.arguments,
                occurrence.stamp.time,
            );
            if (progress.next as usize) < rule.code.ops.len() {
                progress.trail = self.finish_rule((scope, row), rule, progress, occurrence, context);
            }
            trail = trail.and(progress.trail);
            if trail.done {
                break;
            }
        }
        self.conclude((scope, row), trail, context);
        trail
    }

    /// Follows an instance's rules.
    #[inline(always)]
    fn conclude(&mut self, (scope, row): (usize, Row), trail: Trail, context: &mut Context) {
        if trail.done {
            return self.end(scope, row, context.program, context.run);
        }
        self.tables[scope].wake_if(trail.changed, row);
        if trail.started_clock {
            context.run.timers.schedule(
                scope,
                &self.tables[scope].rows,
                row,
                &context.program.scopes[scope].layout,
                |_| true,
            );
        }
    }

    #[inline(never)]
    fn finish_rule(
        &mut self,
        (scope, row): (usize, Row),
        rule: &CompiledRule,
        progress: Progress,
        occurrence: &Occurrence,
        context: &mut Context,
    ) -> Trail {
        let (outer, inner) = self.tables.split_at_mut(scope);
        let (parent, program) = (inner[0].rows.header(row).parent, context.program);
        let store = InstanceStore { values: inner[0].rows.values_mut(row), outer, program, scope, parent };
        context.evaluate(&rule.code, progress, occurrence, store);
        if !context.run.results.findings.is_empty() {
            self.act_on_findings(scope, row, rule, occurrence, context);
        }
        context.run.results.trail()
    }

    #[inline(never)]
    fn act_on_findings(
        &mut self,
        scope: usize,
        row: Row,
        rule: &CompiledRule,
        occurrence: &Occurrence,
        context: &mut Context,
    ) {
        let (program, table, now) = (context.program, &self.tables[scope], context.run.index);
        let (latest, event) =
            (now.max(context.run.overtaken_by), &program.model.events[occurrence.id.index()]);
        let keys = &table.rows.values(row)[..program.scopes[scope].layout.keys];
        let may_have_missed_events =
            may_have_missed_events(&self.tables, program, context.run, (scope, row), rule.reads_state);
        let subject = Subject {
            scope,
            keys,
            may_have_missed_events,
            history: &|| {
                // Later events may have overtaken this one, and even have pushed it out.
                let mut history = table.history.events(row, program, keys, latest);
                history.retain(|past| past.index <= now);
                history.sort_by_key(|past| past.index);
                let is_there =
                    history.last().is_some_and(|past| past.index == now && past.name == event.name);
                history.extend(
                    (!is_there).then(|| PastEvent::new(event, occurrence.arguments, now, occurrence.stamp)),
                );
                history
            },
        };
        let mut findings = std::mem::take(&mut context.run.results.findings);
        for (finding, doubted) in findings.drain(..) {
            if let Finding::OuterClockStarted { depth, slot } = finding {
                let (scope, row) = ancestor(&self.tables, program, (scope, row), depth);
                let (rows, layout) = (&self.tables[scope].rows, &program.scopes[scope].layout);
                context.run.timers.schedule(scope, rows, row, layout, |clock| clock == slot as usize);
            } else if let Some(report) = context.report(finding, doubted, rule, occurrence, &subject) {
                context.publish(report, occurrence.stamp);
            }
        }
        context.run.results.findings = findings;
    }

    /// Every value that an instance holds, other than as a key.
    pub fn visit_state(&self, program: &Program, visit: &mut dyn FnMut(&Value)) {
        for (scope, plan) in program.scopes.iter().enumerate() {
            let facets = (0..).map_while(|facet| self.slices[scope].as_ref()?.table(facet));
            for Table { rows, .. } in facets.chain([&self.tables[scope]]) {
                rows.live()
                    .flat_map(|row| rows.values(row).iter().skip(plan.layout.keys))
                    .for_each(&mut *visit);
            }
        }
    }

    pub fn stands(&self, due: &Due, program: &Program) -> bool {
        let scope = due.scope as usize;
        match &self.slices[scope] {
            Some(slices) => slices.stands(due, program),
            None => due.stands(&self.tables[scope].rows, &program.scopes[scope].layout),
        }
    }

    /// Clears a deadline that is due, and returns its instance's keys.
    pub fn expire(&mut self, due: &Due, program: &Program) -> SmallVec<[Value; 3]> {
        let layout = &program.scopes[due.scope as usize].layout;
        let values = self.tables[due.scope as usize].rows.values_mut(due.row);
        values[layout.deadlines[due.deadline as usize].slot] = Value::Null;
        values[..layout.keys].iter().cloned().collect()
    }
}

/// The rows that agree with an event, oldest first.
#[inline(never)]
fn select<'a>(
    table: &Table,
    selector: &Selector,
    arguments: &[Value],
    selected: &'a mut Vec<Row>,
) -> &'a [Row] {
    selected.clear();
    table.select(selector.lookup, Key::in_arguments(&selector.keys, arguments), selected);
    table.oldest_first(selected);
    selected
}

#[inline(always)]
fn accepts(rule: &CompiledRule, arguments: &[Value]) -> bool {
    unreadable_argument(&rule.trigger, arguments).is_none() && rule.trigger.accepts(arguments)
}

#[inline(always)]
fn agrees(route: &Route, target: &Target, values: &[Value], arguments: &[Value]) -> bool {
    route.targets.len() == 1 || Key::in_arguments(&target.selector.keys, arguments).agrees_with(values)
}

#[inline(always)]
fn applies(route: &Route, rule: &CompiledRule, values: &[Value], arguments: &[Value]) -> bool {
    accepts(rule, arguments) && agrees(route, &route.targets[rule.target], values, arguments)
}

fn unreadable_argument(trigger: &Trigger, arguments: &[Value]) -> Option<Fault> {
    let reason = |argument: &Value| {
        if let Value::Unreadable(reason) = argument { Some(Fault::Unreadable(*reason)) } else { None }
    };
    arguments.iter().find_map(reason)?;
    trigger.deciding_arguments().find_map(|position| reason(&arguments[position]))
}

fn warn_of_unroutable(route: &Route, occurrence: &Occurrence, context: &mut Context) {
    for rule in &route.rules {
        if let Some(fault) = unreadable_argument(&rule.trigger, occurrence.arguments) {
            context.fault(&rule.name, fault, rule.has_consequences, occurrence);
        }
    }
    if let Some(fault) =
        route.starts.iter().find_map(|start| unreadable_argument(&start.trigger, occurrence.arguments))
    {
        let scope = context.spec.locate(context.program.model.scopes[route.scope].span);
        context.fault(&scope.to_string().into(), fault, false, occurrence);
    }
}
