//! A `foreach` in which some rule omits a key.
//!
//! Its instances are the combinations of compatible keys that events have shown. Such a scope cannot emit,
//! end or write outside itself, so its rules can run one at a time over all instances, with the reports
//! put in order afterwards.

mod binding;
mod replay;
mod seen;
mod shared;

use pltrace_evaluator::{Progress, Time, Value};
use serde::{Deserialize, Serialize};

use self::binding::Binding;
use self::replay::Replayed;
use self::seen::{Age, Seen};
use self::shared::Shared;
use super::host::Occurrence;
use super::instances::{ancestor, may_have_missed_events};
use super::rows::{Key, Row, Rows};
use super::run::{Context, Report, Run, Subject};
use super::table::Table;
use super::timers::Due;
use crate::compile::slicing::Step;
use crate::compile::{CompiledRule, Program};
use crate::model::KeySet;
use crate::{Indexing, PastEvent, Stamp};

#[derive(Serialize, Deserialize)]
pub(super) struct Slices {
    common: Common,
    strategy: Strategy,
}

#[derive(Serialize, Deserialize)]
enum Strategy {
    Shared(Shared),
    Replayed(Box<Replayed>),
}

/// What both strategies keep.
#[derive(Serialize, Deserialize)]
struct Common {
    scope: usize,
    all_keys: KeySet,
    seen: Seen,
    #[serde(skip)]
    reports: Vec<(Age, Report, Stamp)>,
}

/// The enclosing instance.
pub(super) struct Parent<'a> {
    tables: &'a [Table],
    program: &'a Program,
    instance: (usize, Row),
}

impl<'a> Parent<'a> {
    #[inline(always)]
    pub fn new(tables: &'a [Table], program: &'a Program, scope: usize, row: Row) -> Self {
        Self { tables, program, instance: (scope, row) }
    }

    #[inline(always)]
    fn key(&self) -> Key<'a> {
        self.tables[self.instance.0].rows.key(self.instance.1)
    }

    fn state(&self, depth: u8) -> &'a [Value] {
        let (scope, row) = ancestor(self.tables, self.program, self.instance, depth);
        self.tables[scope].rows.values(row)
    }
}

/// One rule about to run.
#[derive(Clone, Copy)]
struct Job<'a> {
    parent: &'a Parent<'a>,
    rule: &'a CompiledRule,
    step: &'a Step,
    shape: u32,
    occurrence: &'a Occurrence<'a>,
    progress: Progress,
}

impl Slices {
    pub fn new(program: &Program, scope: usize, indexing: Indexing) -> Option<Self> {
        let plan = &program.scopes[scope];
        let slicing = plan.slicing.as_ref()?;
        let strategy = match indexing == Indexing::Plain || slicing.needs_replay {
            true => Strategy::Replayed(Replayed::new(plan, indexing).into()),
            false => Strategy::Shared(Shared::new(plan, slicing)),
        };
        let (all_keys, seen) =
            (KeySet::first(plan.layout.keys), Seen::new(&slicing.shown, plan.layout.keys, indexing));
        Some(Self { common: Common { scope, all_keys, seen, reports: Vec::new() }, strategy })
    }

    pub fn reindex(&mut self) {
        self.common.seen.reindex();
        match &mut self.strategy {
            Strategy::Shared(shared) => shared.trees.iter_mut().for_each(|tree| tree.table.reindex()),
            Strategy::Replayed(replayed) => replayed.instances.reindex(),
        }
    }

    /// Follows the start of an enclosing instance.
    pub fn open(&mut self, parent: &Parent, context: &mut Context) {
        if let Strategy::Shared(shared) = &mut self.strategy {
            shared.open(parent.key(), &context.program.scopes[self.common.scope].layout, context.run);
        }
    }

    /// Follows the end of an enclosing instance.
    pub fn close(&mut self, parent: Key, run: &mut Run) {
        self.common.seen.close(parent, run);
        match &mut self.strategy {
            Strategy::Shared(shared) => shared.close(parent, run),
            Strategy::Replayed(replayed) => replayed.close(parent, run),
        }
    }

    /// Drops every combination with `key`, unless a slice with it `is_needed`. Returns false only then.
    pub fn drop_unless(&mut self, key: Key, is_needed: impl Fn(&Rows, Row) -> bool, run: &mut Run) -> bool {
        let Strategy::Shared(shared) = &mut self.strategy else { return true };
        let is_kept = shared.trees.iter_mut().any(|tree| {
            let lookup = tree.table.group_by(key.bound);
            tree.table.any(lookup, key, |row| is_needed(&tree.table.rows, row))
        });
        if !is_kept {
            self.close(key, run);
        }
        !is_kept
    }

    /// Notes the keys that an event shows to a rule.
    #[inline(always)]
    pub fn see(
        &mut self,
        parent: &Parent,
        rule: &CompiledRule,
        occurrence: &Occurrence,
        context: &mut Context,
    ) {
        let Some(shown) = rule.step.as_ref().and_then(|step| step.shown) else { return };
        let mut storage = None;
        let key = self.common.event_key(parent, rule, occurrence, &mut storage);
        if self.common.seen.add(shown, key, context.run)
            && let Strategy::Replayed(replayed) = &mut self.strategy
        {
            replayed.add_combinations(&mut self.common, key, context);
        }
    }

    pub fn step(
        &mut self,
        parent: &Parent,
        rule: &CompiledRule,
        shape: u32,
        occurrence: &Occurrence,
        context: &mut Context,
    ) {
        let Some(step) = &rule.step else { return };
        let mut storage = None;
        let key = self.common.event_key(parent, rule, occurrence, &mut storage);
        let job = Job { parent, rule, step, shape, occurrence, progress: Progress::default() };
        match &mut self.strategy {
            Strategy::Shared(shared) => shared.step(&mut self.common, job, key, context),
            Strategy::Replayed(replayed) => replayed.step(&mut self.common, job, key, context),
        }
    }

    /// Goes on with a rule that began on one slice, which binds all of the event's keys.
    pub fn finish_step(
        &mut self,
        parent: &Parent,
        (rule, shape): (&CompiledRule, u32),
        (slice, progress): (Row, Progress),
        occurrence: &Occurrence,
        context: &mut Context,
    ) {
        let (Some(step), Strategy::Shared(shared)) = (&rule.step, &mut self.strategy) else { return };
        let key = Key::in_arguments(&rule.trigger.keys, occurrence.arguments);
        let job = Job { parent, rule, step, shape, occurrence, progress };
        match step.partial {
            Some(_) => _ = shared.step_slice(&mut self.common, job, key, slice, context),
            None => shared.step(&mut self.common, job, key, context),
        }
    }

    pub fn is_replayed(&self) -> bool {
        matches!(self.strategy, Strategy::Replayed(_))
    }

    /// The slices of a facet, if instances share them.
    pub fn table(&self, facet: usize) -> Option<&Table> {
        if let Strategy::Shared(shared) = &self.strategy { Some(&shared.trees[facet].table) } else { None }
    }

    #[inline(always)]
    pub fn table_mut(&mut self, facet: usize) -> Option<&mut Table> {
        if let Strategy::Shared(shared) = &mut self.strategy {
            Some(&mut shared.trees[facet].table)
        } else {
            None
        }
    }

    fn table_of(&self, due: &Due, program: &Program) -> &Table {
        match &self.strategy {
            Strategy::Shared(shared) => shared.table_of(due, &program.scopes[self.common.scope]),
            Strategy::Replayed(replayed) => &replayed.instances,
        }
    }

    pub fn stands(&self, due: &Due, program: &Program) -> bool {
        due.stands(&self.table_of(due, program).rows, &program.scopes[self.common.scope].layout)
    }

    pub fn key_of(&self, due: &Due, program: &Program) -> Key<'_> {
        self.table_of(due, program).rows.key(due.row)
    }

    pub fn fire(&mut self, parent: &Parent, due: &Due, context: &mut Context) {
        let (program, scope) = (context.program, self.common.scope);
        let binding = Binding::of(self.key_of(due, program), self.common.all_keys);
        let deadline = program.scopes[scope].layout.deadlines[due.deadline as usize];
        match &mut self.strategy {
            Strategy::Shared(shared) => shared.expire(due, &program.scopes[scope]),
            Strategy::Replayed(replayed) => {
                replayed.instances.rows.values_mut(due.row)[deadline.slot] = Value::Null
            }
        }
        let id = program.model.timers[deadline.timer].event;
        let occurrence = &Occurrence {
            id,
            arguments: &binding.values,
            stamp: Stamp { time: due.at, ..Stamp::default() },
            is_doubtful: false,
        };
        for route in &program.routes[id.index()] {
            for (rule, step) in route.rules.iter().filter_map(|rule| Some((rule, rule.step.as_ref()?))) {
                let job = Job {
                    parent,
                    rule,
                    step,
                    shape: route.targets[rule.target].shape,
                    occurrence,
                    progress: Progress::default(),
                };
                match &mut self.strategy {
                    Strategy::Shared(shared) => {
                        _ = shared.step_slice(&mut self.common, job, binding.key(), due.row, context)
                    }
                    Strategy::Replayed(replayed) => {
                        replayed.step_instance(&mut self.common, job, due.row, context)
                    }
                }
            }
        }
    }

    pub fn note_time<'a>(
        &mut self,
        parents: impl Iterator<Item = Parent<'a>>,
        reached: (Time, u32),
        run: &mut Run,
    ) {
        if let Strategy::Replayed(replayed) = &mut self.strategy {
            parents.for_each(|parent| replayed.note_time(&parent, reached, run));
        }
    }

    /// Sends the reports gathered so far, from the oldest instance to the newest.
    #[inline(always)]
    pub fn publish(&mut self, context: &mut Context) {
        let reports = &mut self.common.reports;
        if !reports.is_empty() {
            reports.sort_by(|left, right| left.0.cmp(&right.0));
            reports.drain(..).for_each(|(_, report, stamp)| context.publish(report, stamp));
        }
    }
}

impl Common {
    /// The keys that an event names, with those of the enclosing instance.
    #[inline(always)]
    fn event_key<'a>(
        &self,
        parent: &Parent,
        rule: &'a CompiledRule,
        occurrence: &'a Occurrence,
        storage: &'a mut Option<Binding>,
    ) -> Key<'a> {
        let named = Key::in_arguments(&rule.trigger.keys, occurrence.arguments);
        if named.bound.covers(parent.key().bound) {
            return named;
        }
        storage.insert(Binding::of(named, self.all_keys).joined(parent.key())).key()
    }

    /// Takes the findings of a rule that ran for an instance with all of its keys.
    #[cold]
    fn gather_reports(
        &mut self,
        job: Job,
        keys: &[Value],
        history: &dyn Fn() -> Vec<PastEvent>,
        context: &mut Context,
    ) {
        let Parent { tables, program, instance } = *job.parent;
        // After a gap, even which combinations exist is uncertain, but no rule can see that.
        let may_have_missed_events = context.run.unsure_serial_of(self.scope, keys) > 0
            && job.rule.reads_state
            || may_have_missed_events(tables, program, context.run, instance, false);
        let subject = Subject { scope: self.scope, keys, may_have_missed_events, history };
        let findings = std::mem::take(&mut context.run.results.findings);
        for (finding, doubted) in findings {
            if let Some(report) = context.report(finding, doubted, job.rule, job.occurrence, &subject) {
                self.reports.push((
                    self.seen.age(Key::in_order(self.all_keys, keys)),
                    report,
                    job.occurrence.stamp,
                ));
            }
        }
    }
}

fn has_findings(run: &Run) -> bool {
    !run.results.findings.is_empty()
}

/// Removes the rows of `table` that have some keys, such as those of an enclosing instance.
fn remove_under(table: &mut Table, parent: Key, run: &mut Run) {
    let (lookup, mut rows) = (table.group_by(parent.bound), Vec::new());
    table.select(lookup, parent, &mut rows);
    run.instances -= rows.len();
    rows.into_iter().for_each(|row| table.remove(row));
}
