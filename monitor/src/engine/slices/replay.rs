//! The plain strategy, which is the definition: every instance has a row, and a new one replays the trace.

use std::cell::Cell;

use pltrace_evaluator::{Code, Progress, Time, Value};
use serde::{Deserialize, Serialize};

use super::binding::Binding;
use super::{Common, Job, Parent, has_findings, remove_under};
use crate::compile::ScopePlan;
use crate::engine::host::{Finding, Occurrence, Store};
use crate::engine::rows::{Header, Key, Row};
use crate::engine::run::{Context, Run};
use crate::engine::table::Table;
use crate::{EventId, Indexing, Stamp};

#[derive(Serialize, Deserialize)]
pub(super) struct Replayed {
    pub instances: Table,
    past: Vec<Past>,
}

#[derive(Serialize, Deserialize)]
struct Past {
    /// It concerns the instances that agree with this.
    binding: Binding,
    /// The enclosing instances' state at the time, by depth.
    outer: Vec<Vec<Value>>,
    what: Happening,
}

#[derive(Serialize, Deserialize)]
enum Happening {
    Rule {
        code: Code,
        id: EventId,
        arguments: Vec<Value>,
        stamp: Stamp,
        index: u64,
        point: u64,
        shape: u32,
    },
    /// Every deadline before this time and scope has fired.
    Reached(Time, u32),
}

impl Replayed {
    pub fn new(plan: &ScopePlan, indexing: Indexing) -> Self {
        Self {
            instances: Table::new(plan.layout.width(), plan.history_width, &[], indexing),
            past: Vec::new(),
        }
    }

    pub fn close(&mut self, parent: Key, run: &mut Run) {
        remove_under(&mut self.instances, parent, run);
        run.instances -= self.past.extract_if(.., |past| parent.agrees_with(&past.binding.values)).count();
    }

    /// The past counts against the limit on instances, since it too takes memory.
    fn remember(&mut self, parent: &Parent, binding: Binding, what: Happening, run: &mut Run) {
        run.new_serial();
        self.past.push(Past {
            binding,
            outer: outer_state(parent).into_iter().map(<[Value]>::to_vec).collect(),
            what,
        });
    }

    pub fn note_time(&mut self, parent: &Parent, (time, scope): (Time, u32), run: &mut Run) {
        self.remember(
            parent,
            Binding::of(parent.key(), parent.key().bound),
            Happening::Reached(time, scope),
            run,
        );
    }

    /// Starts the instances that a newly seen key completes.
    pub fn add_combinations(&mut self, common: &mut Common, key: Key, context: &mut Context) {
        let layout = &context.program.scopes[common.scope].layout;
        for Binding { bound, values } in
            common.seen.completions(Binding::of(key, common.all_keys), context.run)
        {
            if self.instances.find(Key::in_order(bound, &values)).is_none() && !context.run.is_overrun {
                let header = Header { serial: context.run.new_serial(), parent: 0, bound };
                let row = self.instances.insert(header, |slot| {
                    values.get(slot).unwrap_or_else(|| &layout.initial[slot - layout.keys])
                });
                self.replay(common.scope, row, context);
                context.run.timers.schedule(common.scope, &self.instances.rows, row, layout, |_| true);
            }
        }
    }

    fn replay(&mut self, scope: usize, row: Row, context: &mut Context) {
        let now = (context.run.index, context.run.point);
        for Past { binding, outer, what } in &self.past {
            if !binding.key().agrees_with(self.instances.rows.values(row)) {
                continue;
            }
            let outer: Vec<_> = outer.iter().map(Vec::as_slice).collect();
            match what {
                Happening::Rule { code, id, arguments, stamp, index, point, shape } => {
                    (context.run.index, context.run.point) = (*index, *point);
                    let occurrence = Occurrence { id: *id, arguments, stamp: *stamp, is_doubtful: false };
                    run_rule(&mut self.instances, row, (code, *shape), &occurrence, &outer, context);
                }
                Happening::Reached(time, before) => {
                    replay_timers(&mut self.instances, (scope, row), (*time, *before), &outer, context)
                }
            }
            // Nothing is reported for the past, but a rule that stopped short has left the state in doubt.
            let findings = context.run.results.findings.drain(..);
            context.run.faults +=
                findings.filter(|(finding, _)| matches!(finding, Finding::Fault(_))).count() as u64;
        }
        (context.run.index, context.run.point) = now;
    }

    pub fn step(&mut self, common: &mut Common, job: Job, key: Key, context: &mut Context) {
        let (lookup, mut rows) = (self.instances.group_by(key.bound), Vec::new());
        self.instances.select(lookup, key, &mut rows);
        rows.into_iter().for_each(|row| self.step_instance(common, job, row, context));
        let Occurrence { id, arguments, stamp, .. } = *job.occurrence;
        let (code, index, point) = (job.rule.code.clone(), context.run.index, context.run.point);
        if key.bound != common.all_keys && job.rule.has_consequences {
            let what = Happening::Rule {
                code,
                id,
                arguments: arguments.to_vec(),
                stamp,
                index,
                point,
                shape: job.shape,
            };
            self.remember(job.parent, Binding::of(key, common.all_keys), what, context.run);
        }
    }

    pub fn step_instance(&mut self, common: &mut Common, job: Job, row: Row, context: &mut Context) {
        let (program, layout) = (context.program, &context.program.scopes[common.scope].layout);
        run_rule(
            &mut self.instances,
            row,
            (&job.rule.code, job.shape),
            job.occurrence,
            &outer_state(job.parent),
            context,
        );
        let Table { rows, history, .. } = &self.instances;
        if has_findings(context.run) {
            let keys = &rows.values(row)[..layout.keys];
            let now = context.run.index;
            common.gather_reports(job, keys, &|| history.events(row, program, keys, now), context);
        }
        context.run.results.findings.clear();
        context.run.timers.schedule(common.scope, rows, row, layout, |_| context.run.results.changed);
    }
}

fn outer_state<'a>(parent: &Parent<'a>) -> Vec<&'a [Value]> {
    (0..=parent.program.model.scopes[parent.instance.0].depth).map(|depth| parent.state(depth)).collect()
}

fn run_rule(
    table: &mut Table,
    row: Row,
    (code, shape): (&Code, u32),
    occurrence: &Occurrence,
    outer: &[&[Value]],
    context: &mut Context,
) {
    table.history.record(
        row,
        context.run.entry(occurrence, shape),
        &context.program.shapes[shape as usize].stored,
        occurrence.arguments,
    );
    context.evaluate(
        code,
        Progress::default(),
        occurrence,
        ReplayStore { values: table.rows.values_mut(row), outer },
    );
}

fn replay_timers(
    table: &mut Table,
    (scope, row): (usize, Row),
    reached: (Time, u32),
    outer: &[&[Value]],
    context: &mut Context,
) {
    let program = context.program;
    let layout = &program.scopes[scope].layout;
    loop {
        let values = table.rows.values_mut(row);
        let set = layout.deadlines.iter().filter_map(|deadline| match values[deadline.slot] {
            Value::Time(time) if (time, scope as u32) < reached => Some((time, deadline)),
            _ => None,
        });
        let Some((time, deadline)) = set.min_by_key(|&(time, _)| time) else { return };
        values[deadline.slot] = Value::Null;
        let (id, keys) = (program.model.timers[deadline.timer].event, values[..layout.keys].to_vec());
        let occurrence = Occurrence {
            id,
            arguments: &keys,
            stamp: Stamp { time, ..Stamp::default() },
            is_doubtful: false,
        };
        for route in &program.routes[id.index()] {
            for rule in &route.rules {
                run_rule(
                    table,
                    row,
                    (&rule.code, route.targets[rule.target].shape),
                    &occurrence,
                    outer,
                    context,
                );
            }
        }
    }
}

struct ReplayStore<'a> {
    values: &'a mut [Value],
    outer: &'a [&'a [Value]],
}

impl Store for ReplayStore<'_> {
    fn own(&self, slot: usize, _: &Cell<bool>) -> &Value {
        &self.values[slot]
    }

    fn own_mut(&mut self, slot: usize) -> &mut Value {
        &mut self.values[slot]
    }

    fn outer(&self, depth: u8, slot: usize) -> &Value {
        &self.outer[usize::from(depth)][slot]
    }

    fn outer_mut(&mut self, _: u8, _: usize) -> &mut Value {
        unreachable!("the checker refuses writes to outer state in a sliced scope")
    }
}
