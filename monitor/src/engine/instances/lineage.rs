//! An instance's place among the instances around it, and their state.

use std::cell::Cell;

use pltrace_evaluator::Value;

use crate::compile::Program;
use crate::engine::host::Store;
use crate::engine::rows::Row;
use crate::engine::run::Run;
use crate::engine::table::Table;
use crate::model::ScopeKind;

/// An instance and those around it, innermost first.
fn lineage<'a>(
    tables: &'a [Table],
    program: &'a Program,
    instance: (usize, Row),
) -> impl Iterator<Item = (usize, Row)> {
    std::iter::successors(Some(instance), |&(scope, row)| {
        Some((program.scopes[scope].parent?, tables[scope].rows.header(row).parent))
    })
}

pub(in crate::engine) fn ancestor(
    tables: &[Table],
    program: &Program,
    instance: (usize, Row),
    depth: u8,
) -> (usize, Row) {
    let is_wanted = |&(scope, _): &(usize, Row)| program.model.scopes[scope].depth == depth;
    lineage(tables, program, instance).find(is_wanted).expect("a rule reads only the scopes around its own")
}

/// Whether events that were lost could have changed what a rule of this instance does.
pub(in crate::engine) fn may_have_missed_events(
    tables: &[Table],
    program: &Program,
    run: &Run,
    instance: (usize, Row),
    reads_state: bool,
) -> bool {
    let shallowest_read = program.scopes[instance.0].shallowest_state_read;
    !run.is_sure()
        && lineage(tables, program, instance).any(|(id, row)| {
            let (scope, unsure) =
                (&program.model.scopes[id], run.unsure_serial_of(id, tables[id].rows.values(row)));
            match scope.kind {
                _ if unsure == 0 => false,
                // It could have ended in the gap, too.
                ScopeKind::Upon(_) => tables[id].rows.header(row).serial <= unsure,
                // These stand for the whole trace, so their state has lived through every gap.
                _ if id == instance.0 => reads_state,
                _ => scope.depth >= shallowest_read,
            }
        })
}

pub(super) struct InstanceStore<'a> {
    pub values: &'a mut [Value],
    pub outer: &'a mut [Table],
    pub program: &'a Program,
    pub scope: usize,
    pub parent: Row,
}

impl InstanceStore<'_> {
    fn ancestor(&self, depth: u8) -> (usize, Row) {
        ancestor(
            self.outer,
            self.program,
            (self.program.scopes[self.scope].parent.unwrap_or_default(), self.parent),
            depth,
        )
    }
}

impl Store for InstanceStore<'_> {
    #[inline(always)]
    fn own(&self, slot: usize, _: &Cell<bool>) -> &Value {
        &self.values[slot]
    }

    #[inline(always)]
    fn own_mut(&mut self, slot: usize) -> &mut Value {
        &mut self.values[slot]
    }

    fn outer(&self, depth: u8, slot: usize) -> &Value {
        let (scope, row) = self.ancestor(depth);
        &self.outer[scope].rows.values(row)[slot]
    }

    fn outer_mut(&mut self, depth: u8, slot: usize) -> &mut Value {
        let (scope, row) = self.ancestor(depth);
        self.outer[scope].wake(row);
        &mut self.outer[scope].rows.values_mut(row)[slot]
    }
}
