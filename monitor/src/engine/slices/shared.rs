//! The fast strategy: instances share a row for as long as their state is the same.
//!
//! A row is a *slice*. It binds some keys, and stands for every instance that agrees on them and has not gone
//! to one of its children. An event that binds more keys and changes the state splits off a child. So an
//! instance's state is found by starting at the root and always taking the oldest child that it agrees with.

use std::cell::Cell;

use pltrace_evaluator::{Code, Value};
use serde::{Deserialize, Serialize};

use super::binding::Binding;
use super::{Common, Job, Parent, has_findings, remove_under};
use crate::compile::slicing::SlicePlan;
use crate::compile::{Facts, Layout, Lookup, Program, ScopePlan};
use crate::engine::history::DEPTH;
use crate::engine::host::{Finding, Store};
use crate::engine::instances::FEW;
use crate::engine::rows::{Header, Key, NO_ROW, Row};
use crate::engine::run::{Context, Run};
use crate::engine::table::Table;
use crate::engine::timers::Due;
use crate::model::KeySet;
use crate::{Indexing, PastEvent};

#[derive(Serialize, Deserialize)]
pub(super) struct Shared {
    facet_of: Vec<usize>,
    /// By facet.
    pub trees: Vec<Tree>,
    /// What the current rule wrote that does not belong in the slice that it read.
    #[serde(skip)]
    overlay: Vec<(usize, Value)>,
    #[serde(skip)]
    reached: Vec<Row>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Tree {
    pub table: Table,
    /// The sets of keys that its slices bind.
    domains: Vec<KeySet>,
    /// For each group, its keys, and the parts of them that slices bind.
    overlaps: Vec<(KeySet, Vec<KeySet>)>,
    /// The slice that the current rule reads, and whether the rule may write to it.
    current: (Row, bool),
}

impl Shared {
    pub fn new(plan: &ScopePlan, slicing: &SlicePlan) -> Self {
        let tree = |groups: &Vec<KeySet>| Tree {
            table: Table::new(plan.layout.width(), plan.history_width, groups, Indexing::Fast),
            domains: Vec::new(),
            overlaps: groups.iter().map(|&keys| (keys, Vec::new())).collect(),
            current: (0, false),
        };
        Self {
            facet_of: slicing.facet_of.clone(),
            trees: slicing.groups.iter().map(tree).collect(),
            overlay: vec![],
            reached: vec![],
        }
    }

    pub fn open(&mut self, parent: Key, layout: &Layout, run: &mut Run) {
        let binding = Binding::of(parent, KeySet::first(layout.keys));
        for tree in &mut self.trees {
            let header = tree.header(NO_ROW, binding.bound, run);
            tree.table.insert(header, |slot| {
                binding.values.get(slot).unwrap_or_else(|| &layout.initial[slot - layout.keys])
            });
        }
    }

    pub fn close(&mut self, parent: Key, run: &mut Run) {
        self.trees.iter_mut().for_each(|tree| remove_under(&mut tree.table, parent, run));
    }

    pub fn table_of(&self, due: &Due, plan: &ScopePlan) -> &Table {
        &self.trees[self.facet_of[plan.layout.deadlines[due.deadline as usize].slot]].table
    }

    pub fn expire(&mut self, due: &Due, plan: &ScopePlan) {
        let slot = plan.layout.deadlines[due.deadline as usize].slot;
        self.trees[self.facet_of[slot]].table.rows.values_mut(due.row)[slot] = Value::Null;
    }

    #[inline(always)]
    pub fn step(&mut self, common: &mut Common, job: Job, key: Key, context: &mut Context) {
        let Some(partial) = &job.step.partial else { return self.step_instance(common, job, key, context) };
        let (facet, mut reached) = (job.step.facets[0], std::mem::take(&mut self.reached));
        let tree = &self.trees[facet];
        for &overlap in &tree.overlaps[partial.group].1 {
            tree.table.select(Lookup::Group(partial.group), key.on(overlap), &mut reached);
        }
        let are_many = reached.len() > FEW;
        for slice in reached.drain(..) {
            let is_whole = self.step_slice(common, job, key, slice, context);
            if (are_many || !is_whole) && context.run.results.trail().is_inert() {
                self.trees[facet].table.rest(partial.group, slice);
            }
        }
        self.reached = reached;
    }

    /// Runs a rule that names every key.
    #[inline(always)]
    fn step_instance(&mut self, common: &mut Common, job: Job, key: Key, context: &mut Context) {
        for &facet in &job.step.facets {
            let tree = &mut self.trees[facet];
            tree.current = tree
                .table
                .find(key)
                .map_or_else(|| (tree.inherited_owner(key), false), |slice| (slice, true));
        }
        self.evaluate(&job.rule.code, job, key, common.all_keys, context);
        if has_findings(context.run) {
            self.report(common, job, &Binding::of(key, common.all_keys), context);
        }
        self.commit(common, job, key, context);
    }

    /// Runs a rule that omits a key, for the instances of one slice that agree with the event.
    /// Returns whether that was all of them.
    #[inline(always)]
    pub fn step_slice(
        &mut self,
        common: &mut Common,
        job: Job,
        key: Key,
        slice: Row,
        context: &mut Context,
    ) -> bool {
        let Some(partial) = &job.step.partial else { return false };
        let tree = &mut self.trees[job.step.facets[0]];
        let bound = tree.table.rows.header(slice).bound;
        let (is_whole, is_instance) = (bound.covers(key.bound), bound.with(key.bound) == common.all_keys);
        // A report is made for each instance from the state as it was, so such a rule must not write yet.
        tree.current = (slice, is_whole && (is_instance || !partial.reports));
        self.evaluate(
            if is_instance { &job.rule.code } else { &partial.outline },
            job,
            key,
            common.all_keys,
            context,
        );
        let results = &context.run.results;
        if results.findings.is_empty() && (is_whole || !results.changed) {
            self.commit(common, job, key, context);
        } else {
            self.settle(common, job, key, slice, context);
        }
        is_whole
    }

    /// The rest of [`Self::step_slice`], for a rule that reports or splits the slice.
    #[inline(never)]
    fn settle(&mut self, common: &mut Common, job: Job, key: Key, slice: Row, context: &mut Context) {
        let facet = job.step.facets[0];
        let tree = &self.trees[facet];
        if !has_findings(context.run) && key.bound.covers(tree.table.rows.header(slice).bound) {
            // The usual split, for which the event's keys are the whole binding.
            return if tree.owner(key) == slice {
                self.commit(common, job, key, context)
            };
        }
        let binding = Binding::of(key, common.all_keys).joined(self.trees[facet].table.rows.key(slice));
        if self.trees[facet].owner(binding.key()) != slice {
            // All of these instances left the slice earlier.
            return context.run.results.findings.clear();
        }
        if has_findings(context.run) && binding.bound == common.all_keys {
            self.report(common, job, &binding, context);
        } else if has_findings(context.run) {
            let (overlay, changed) = (std::mem::take(&mut self.overlay), context.run.results.changed);
            for (finding, _) in std::mem::take(&mut context.run.results.findings) {
                if let Finding::Fault(fault) = finding {
                    context.fault(&job.rule.name, fault, job.rule.has_consequences, job.occurrence);
                }
            }
            self.report_each(common, job, binding.clone(), slice, context);
            (self.overlay, context.run.results.changed) = (overlay, changed);
            context.run.results.consulted.set(true);
        }
        self.commit(common, job, binding.key(), context);
    }

    /// Runs a rule, for its reports alone, on each instance of `slice` that agrees with `binding`.
    fn report_each(
        &mut self,
        common: &mut Common,
        job: Job,
        binding: Binding,
        slice: Row,
        context: &mut Context,
    ) {
        if job.step.partial.as_ref().is_some_and(|partial| partial.reports) {
            for instance in common.seen.completions(binding, context.run) {
                if self.trees[job.step.facets[0]].owner(instance.key()) == slice {
                    self.evaluate(&job.rule.code, job, instance.key(), common.all_keys, context);
                    self.report(common, job, &instance, context);
                }
            }
        }
    }

    #[inline(always)]
    fn evaluate(&mut self, code: &Code, job: Job, key: Key, all_keys: KeySet, context: &mut Context) {
        self.overlay.clear();
        let Self { facet_of, trees, overlay, .. } = self;
        let store = SliceStore {
            facet_of,
            trees,
            overlay,
            key,
            all_keys,
            main_facet: job.step.facets[0],
            parent: job.parent,
        };
        context.evaluate(code, job.progress, job.occurrence, store);
    }

    fn report(&self, common: &mut Common, job: Job, instance: &Binding, context: &mut Context) {
        let (program, index) = (context.program, context.run.index);
        common.gather_reports(
            job,
            &instance.values,
            &|| self.history(job, instance, program, index),
            context,
        );
    }

    fn history(&self, job: Job, instance: &Binding, program: &Program, index: u64) -> Vec<PastEvent> {
        let of_tree = |tree: &Tree| {
            tree.table.history.events(tree.owner(instance.key()), program, &instance.values, index)
        };
        let mut events: Vec<_> = self.trees.iter().flat_map(of_tree).collect();
        events.sort_by_key(|event| event.index);
        let event = &program.model.events[job.occurrence.id.index()];
        let arguments =
            if program.model.is_timer(event.id) { &instance.values } else { job.occurrence.arguments };
        events.push(PastEvent::new(event, arguments, index, job.occurrence.stamp));
        events.dedup();
        events.split_off(events.len().saturating_sub(DEPTH))
    }

    /// Makes what a rule wrote the state of the instances that agree with `key`, splitting slices as needed.
    #[inline(always)]
    fn commit(&mut self, common: &Common, job: Job, key: Key, context: &mut Context) {
        context.run.results.findings.clear();
        let (changed, plan) = (context.run.results.changed, &context.program.scopes[common.scope]);
        for &facet in &job.step.facets {
            let (mut slice, is_written) = self.trees[facet].current;
            if changed && !is_written {
                slice = self.write_overlay(facet, key, common.all_keys, context.run);
            }
            let table = &mut self.trees[facet].table;
            if is_written || table.rows.header(slice).bound.covers(key.bound) {
                let (entry, shape) = (
                    context.run.entry(job.occurrence, job.shape),
                    &context.program.shapes[job.shape as usize],
                );
                table.history.record(slice, entry, &shape.stored, job.occurrence.arguments);
            }
            if changed {
                table.wake(slice);
                context.run.timers.schedule(common.scope, &table.rows, slice, &plan.layout, |clock| {
                    self.facet_of[clock] == facet
                });
            }
        }
    }

    /// Returns the slice that has the facet's new state.
    #[inline(never)]
    fn write_overlay(&mut self, facet: usize, key: Key, all_keys: KeySet, run: &mut Run) -> Row {
        let tree = &mut self.trees[facet];
        let mut slice = tree.current.0;
        let written = self.overlay.iter().filter(|(slot, _)| self.facet_of[*slot] == facet);
        let values = tree.table.rows.values(slice);
        if written.clone().all(|(slot, value)| values[*slot].is_identical(value)) {
            return slice;
        }
        if !tree.table.rows.header(slice).bound.covers(key.bound) {
            slice = tree.split(slice, key, all_keys, run);
        }
        written.for_each(|(slot, value)| tree.table.rows.values_mut(slice)[*slot] = value.clone());
        slice
    }
}

impl Tree {
    /// Makes a child that has `parent`'s state and history, and also binds `key`.
    fn split(&mut self, parent: Row, key: Key, all_keys: KeySet, run: &mut Run) -> Row {
        let bound = self.table.rows.header(parent).bound.with(key.bound);
        let header = self.header(parent, bound, run);
        let slice = self.table.insert_copy(header, key);
        if bound == all_keys {
            self.table.index.learn(slice, Facts::INSTANCE);
        }
        slice
    }

    /// For a slice that is about to be added.
    fn header(&mut self, parent: Row, bound: KeySet, run: &mut Run) -> Header {
        if !self.domains.contains(&bound) {
            self.domains.push(bound);
            for (keys, overlaps) in &mut self.overlaps {
                let overlap = keys.among(bound);
                overlaps.extend((!overlaps.contains(&overlap)).then_some(overlap));
            }
        }
        Header { serial: run.new_serial(), parent, bound }
    }

    /// The slice that holds the state of the instances that agree with `key`, unless later keys split them.
    fn owner(&self, key: Key) -> Row {
        self.table.find(key).unwrap_or_else(|| self.inherited_owner(key))
    }

    /// [`Self::owner`] where no slice binds exactly `key`.
    fn inherited_owner(&self, key: Key) -> Row {
        let below = self.domains.iter().filter(|&&domain| domain != key.bound && key.bound.covers(domain));
        let mut candidates: smallvec::SmallVec<[Row; 8]> =
            below.filter_map(|&domain| self.table.find(key.on(domain))).collect();
        candidates.sort_unstable_by_key(|&slice| self.table.rows.header(slice).serial);
        candidates.into_iter().fold(NO_ROW, |owner, slice| {
            if self.table.rows.header(slice).parent == owner { slice } else { owner }
        })
    }
}

struct SliceStore<'a> {
    facet_of: &'a [usize],
    trees: &'a mut [Tree],
    overlay: &'a mut Vec<(usize, Value)>,
    key: Key<'a>,
    all_keys: KeySet,
    main_facet: usize,
    parent: &'a Parent<'a>,
}

impl Store for SliceStore<'_> {
    #[inline(always)]
    fn own(&self, slot: usize, consulted: &Cell<bool>) -> &Value {
        let is_key = slot < crate::limits::KEYS && self.all_keys.has(slot);
        let Tree { table, current: (slice, _), .. } =
            &self.trees[if is_key { self.main_facet } else { self.facet_of[slot] }];
        if is_key && self.key.bound.without(table.rows.header(*slice).bound).has(slot) {
            consulted.set(true);
            return self.key.get(slot);
        }
        self.overlay
            .iter()
            .find(|(written, _)| *written == slot)
            .map_or_else(|| &table.rows.values(*slice)[slot], |(_, value)| value)
    }

    #[inline(always)]
    fn own_mut(&mut self, slot: usize) -> &mut Value {
        let Tree { table, current: (slice, may_write), .. } = &mut self.trees[self.facet_of[slot]];
        let value = &mut table.rows.values_mut(*slice)[slot];
        if *may_write {
            return value;
        }
        let position = self.overlay.iter().position(|(written, _)| *written == slot).unwrap_or_else(|| {
            self.overlay.push((slot, value.clone()));
            self.overlay.len() - 1
        });
        &mut self.overlay[position].1
    }

    fn outer(&self, depth: u8, slot: usize) -> &Value {
        &self.parent.state(depth)[slot]
    }

    fn outer_mut(&mut self, _: u8, _: usize) -> &mut Value {
        unreachable!("the checker refuses writes to outer state in a sliced scope")
    }
}
