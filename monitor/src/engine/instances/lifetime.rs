//! Makes, forgets and ends instances.

use super::Scopes;
use crate::compile::Program;
use crate::engine::rows::{Header, Key, Row};
use crate::engine::run::{Context, Run};
use crate::engine::slices::Parent;
use crate::engine::table::Table;

/// A `foreach` keeps this many idle instances, and any for this many events, for the sake of their history.
const KEPT_IDLE: usize = 1 << 16;

/// It keeps more when an idle instance also tells that its state has been written.
const KEPT_IDLE_WHEN_LATE: usize = 1 << 20;

impl Scopes {
    #[inline(always)]
    pub(super) fn create(&mut self, scope: usize, parent: Row, key: Key, context: &mut Context) -> Row {
        let plan = &context.program.scopes[scope];
        if plan.is_forgettable && self.tables[scope].rows.len() > KEPT_IDLE {
            self.forget_idle(scope, context);
        }
        let header = Header { serial: context.run.new_serial(), parent, bound: key.bound };
        let keys = plan.layout.keys;
        let row = self.tables[scope].insert(header, |slot| {
            if slot < keys { key.get(slot) } else { &plan.layout.initial[slot - keys] }
        });
        for &(child, _) in &plan.children {
            if let Some(slices) = &mut self.slices[child] {
                slices.open(&Parent::new(&self.tables, context.program, scope, row), context);
            }
        }
        row
    }

    /// Looks at two rows for each one made, so that memory follows the keys in use without a full scan.
    #[inline(never)]
    fn forget_idle(&mut self, scope: usize, context: &mut Context) {
        let layout = &context.program.scopes[scope].layout;
        for _ in 0..2 {
            let Table { rows, history, .. } = &self.tables[scope];
            let row = self.sweeps[scope];
            self.sweeps[scope] = (row + 1) % rows.end();
            let state = &rows.values(row)[layout.keys..layout.marks.start];
            if rows.header(row).serial != 0
                && (layout.marks.is_empty() || rows.len() > KEPT_IDLE_WHEN_LATE)
                && state.iter().zip(&layout.initial).all(|(value, initial)| value.is_identical(initial))
                && history.last_index(row, context.run.index) + (KEPT_IDLE as u64)
                    < context.run.pending.first().copied().unwrap_or(context.run.index)
            {
                self.end(scope, row, context.program, context.run);
            }
        }
    }

    /// Ends an instance and its inner ones.
    pub(super) fn end(&mut self, scope: usize, row: Row, program: &Program, run: &mut Run) {
        for &(child, lookup) in &program.scopes[scope].children {
            let key = self.tables[scope].rows.key(row);
            if let Some(slices) = &mut self.slices[child] {
                slices.close(key, run);
                continue;
            }
            let mut children = Vec::new();
            self.tables[child].select(lookup, key, &mut children);
            children.into_iter().for_each(|inner| self.end(child, inner, program, run));
        }
        self.tables[scope].remove(row);
        run.instances -= 1;
    }
}
