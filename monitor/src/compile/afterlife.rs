//! Whether an instance can still matter once the objects that are some of its keys have been collected.
//! No input can name those again, so only the rules that omit them are left.

use pltrace_evaluator::Value;

use super::Layout;
use super::possible::Possible;
use super::routes::starting_triggers;
use crate::model::{KeySet, Model, ScopeKind, Statement, Trigger};
use crate::usage::Usage;

/// What becomes of a scope's instances when one of their keys dies.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Afterlife {
    Silent,
    /// It depends on their state, and on their other keys.
    Depends,
    /// In a sliced scope, even combinations that no row stands for alone can report.
    Endless,
}

#[derive(Clone, Copy)]
pub(crate) struct Remains<'a> {
    pub model: &'a Model,
    pub scope: usize,
    pub layout: &'a Layout,
    pub dead: KeySet,
}

impl Remains<'_> {
    pub fn afterlife(self) -> Afterlife {
        let fresh = [&vec![Value::Null; self.layout.keys], &self.layout.initial[..]].concat();
        match self.model.scopes[self.scope].kind {
            _ if !self.can_matter(None) => Afterlife::Silent,
            ScopeKind::Sliced if self.can_matter(Some(&fresh)) => Afterlife::Endless,
            _ => Afterlife::Depends,
        }
    }

    /// For an instance with this row, or in any state. Its inner instances are not considered.
    pub fn can_matter(self, row: Option<&[Value]>) -> bool {
        let (model, scope) = (self.model, &self.model.scopes[self.scope]);
        // Then the row is not the only state that the instance can be found in.
        let can_restart = match scope.kind {
            ScopeKind::Sliced => {
                scope.triggers().any(|trigger| model.events[trigger.event.index()].is_emitted)
            }
            _ => starting_triggers(model, self.scope).into_iter().any(|trigger| self.can_occur(trigger)),
        };
        let row = row.filter(|_| !can_restart);
        let state = row.into_iter().flat_map(|row| &row[self.layout.keys..][..scope.variables.len()]);
        let is_asleep = |trigger: &Trigger, possible: &Possible| {
            self.layout.deadlines.iter().any(|deadline| {
                let timer = &model.timers[deadline.timer];
                timer.event == trigger.event
                    && possible.is_known(timer.clock)
                    && row.is_some_and(|row| row[deadline.slot] == Value::Null)
            })
        };
        let left = || scope.rules.iter().filter(|rule| self.can_occur(&rule.trigger));
        let found = Possible::starting_at(self.scope, state).find(|possible| {
            left().find(|rule| !is_asleep(&rule.trigger, possible) && self.has_effect(&rule.body, possible))
        });
        found.is_some() || self.can_start_inner_instance()
    }

    fn can_occur(self, trigger: &Trigger) -> bool {
        trigger.keys.named.among(self.dead).is_empty()
            || self.model.events[trigger.event.index()].is_emitted
            || self.model.is_timer(trigger.event)
    }

    fn can_start_inner_instance(self) -> bool {
        let mut inner =
            self.model.scopes.iter().enumerate().filter(|(_, inner)| inner.parent == Some(self.scope));
        inner.any(|(id, inner)| match inner.kind {
            ScopeKind::Sliced => inner.triggers().any(|trigger| self.can_occur(trigger)),
            _ => starting_triggers(self.model, id).into_iter().any(|trigger| self.can_occur(trigger)),
        })
    }

    fn has_effect(self, statements: &[Statement], possible: &mut Possible) -> bool {
        statements.iter().any(|statement| match statement {
            Statement::If { condition, then, otherwise } => {
                !possible.is_never_true(condition) && self.has_effect(then, possible)
                    || self.has_effect(otherwise, possible)
            }
            Statement::Done => false,
            other => {
                let usage = Usage::of(std::slice::from_ref(other));
                usage.writes.iter().for_each(|(variable, value)| possible.write(*variable, value));
                usage.reports
                    || usage.spreads
                    || usage.writes.iter().any(|(variable, _)| variable.scope != self.scope)
            }
        })
    }
}
