//! Delivers an event in such a way that it can be put aside whenever a rule asks the program.

use pltrace_evaluator::{Outcome, Paused, Trail, Value};

use super::lineage::InstanceStore;
use super::{Scopes, applies};
use crate::compile::Route;
use crate::engine::host::{Finding, Occurrence, RuleHost};
use crate::engine::rows::Row;
use crate::engine::run::{Context, Run};

/// How far an event has come.
#[derive(Default)]
pub(in crate::engine) struct Delivery {
    route: usize,
    /// The instances that it has yet to finish with on that route, the next one last. Each has its serial.
    rows: Vec<(Row, u64)>,
    first_new: u64,
    /// In that instance: the rule at hand, and what the rules have done so far.
    rule: usize,
    trail: Trail,
    is_doubted: bool,
}

impl Scopes {
    /// Goes on until the event is done or a rule asks. `answer` is for the rule that asked last.
    pub(in crate::engine) fn proceed(
        &mut self,
        delivery: &mut Delivery,
        mut answer: Option<(Paused, Value)>,
        occurrence: &Occurrence,
        context: &mut Context,
    ) -> Option<Paused> {
        while let Some(route) = context.program.routes[occurrence.id.index()].get(delivery.route) {
            // Slices share their state, so none can be left in the middle of a step.
            if self.slices[route.scope].is_some() || !route.rules.iter().any(|rule| rule.asks) {
                self.deliver_by(route, occurrence, context);
            } else if answer.is_none() {
                delivery.first_new = context.run.last_serial + 1;
                let selected = self.reach(route, occurrence, context);
                delivery.rows.extend(
                    selected.iter().rev().map(|&row| (row, self.tables[route.scope].rows.header(row).serial)),
                );
                self.selected = selected;
            }
            while let Some(&(row, serial)) = delivery.rows.last() {
                let answer = answer.take();
                // An instance that cannot report may have been freed meanwhile.
                let is_reached = self.tables[route.scope].rows.header(row).serial == serial
                    && (answer.is_some()
                        || self
                            .arrive(route, (row, serial >= delivery.first_new), occurrence, context)
                            .is_some());
                if is_reached
                    && let Some(paused) = self.proceed_in((route, row), delivery, answer, occurrence, context)
                {
                    return Some(paused);
                }
                delivery.rows.pop();
                (delivery.rule, delivery.trail) = Default::default();
            }
            delivery.route += 1;
        }
        None
    }

    fn proceed_in(
        &mut self,
        (route, row): (&Route, Row),
        delivery: &mut Delivery,
        mut answer: Option<(Paused, Value)>,
        occurrence: &Occurrence,
        context: &mut Context,
    ) -> Option<Paused> {
        let (scope, program) = (route.scope, context.program);
        while let Some(rule) =
            route.rules.get(delivery.rule).filter(|_| answer.is_some() || !delivery.trail.done)
        {
            let (outer, inner) = self.tables.split_at_mut(scope);
            let (parent, values) = (inner[0].rows.header(row).parent, inner[0].rows.values_mut(row));
            if applies(route, rule, values, occurrence.arguments) {
                let (store, Run { results, evaluator, point, .. }) =
                    (InstanceStore { values, outer, program, scope, parent }, &mut *context.run);
                results.begin(delivery.trail);
                results.doubted = answer.is_some() && delivery.is_doubted;
                let mut host =
                    RuleHost { store, occurrence, point: *point, regexes: &program.model.regexes, results };
                let outcome = match answer.take() {
                    Some((paused, value)) => evaluator.resume(&rule.code, paused, value, &mut host),
                    None => evaluator.run(&rule.code, 0, &mut host),
                };
                if let Outcome::Stopped(fault) = outcome {
                    results.find(Finding::Fault(fault));
                }
                (delivery.trail, delivery.is_doubted) = (results.trail(), results.doubted);
                // An action that comes before a question must be done before it.
                if !results.findings.is_empty() {
                    self.act_on_findings(scope, row, rule, occurrence, context);
                }
                if let Outcome::Paused(paused) = outcome {
                    return Some(*paused);
                }
            }
            delivery.rule += 1;
        }
        self.conclude((scope, row), delivery.trail, context);
        None
    }
}
