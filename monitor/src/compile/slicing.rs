//! Plans a sliced scope, so that the engine can keep few of its combinations of keys.
//!
//! Variables fall into *facets*, which no rule that omits a key ever mixes. Each facet is sliced on its own:
//! state per user beside state per file then costs their sum, not their product.

use pltrace_evaluator::{Code, Comparison};

use super::Layout;
use super::possible::Possible;
use crate::model::{Expression, KeySet, Model, Rule, Statement};
use crate::usage::Usage;

pub(crate) struct SlicePlan {
    /// The facet of each slot of a row. Facet zero has no variables.
    pub facet_of: Vec<usize>,
    /// For each facet, the keys of each of its groups.
    pub groups: Vec<Vec<KeySet>>,
    /// The sets of keys that events show together, with the enclosing scopes' keys.
    pub shown: Vec<KeySet>,
    /// For each facet, the keys of the rules that can split its slices.
    pub splitting: Vec<Vec<KeySet>>,
    pub needs_replay: bool,
}

/// How one rule runs in a sliced scope.
pub(crate) struct Step {
    /// The facets whose variables it uses: exactly one, if it omits a key.
    pub facets: Vec<usize>,
    /// The position in [`SlicePlan::shown`] of the keys that it names, if it names any of its scope's own.
    pub shown: Option<usize>,
    pub partial: Option<PartialStep>,
}

pub(crate) struct PartialStep {
    pub group: usize,
    /// The rule's effect on state, with a notice where it would report.
    pub outline: Code,
    pub reports: bool,
}

impl SlicePlan {
    pub fn new(model: &Model, id: usize, layout: &Layout) -> Self {
        let scope = &model.scopes[id];
        let mut facets: Vec<usize> = (1..=scope.variables.len()).collect();
        for rule in scope.rules.iter().filter(|rule| !omitted_keys(model, id, rule).is_empty()) {
            let mixed: Vec<_> = own_variables(model, id, rule).map(|variable| facets[variable]).collect();
            facets.iter_mut().filter(|facet| mixed.contains(facet)).for_each(|facet| *facet = mixed[0]);
        }
        let mut distinct = vec![0];
        for facet in &mut facets {
            distinct.extend((!distinct.contains(facet)).then_some(*facet));
            *facet = distinct.iter().position(|known| known == facet).unwrap_or_default();
        }
        let mut facet_of = [vec![0; layout.keys], facets.clone()].concat();
        facet_of.extend(layout.deadlines.iter().map(|deadline| facets[deadline.clock_slot - layout.keys]));
        facet_of.extend(&facets[..layout.marks.len()]);
        let groups = vec![Vec::new(); distinct.len()];
        Self {
            facet_of,
            splitting: groups.clone(),
            groups,
            shown: Vec::new(),
            needs_replay: rule_needing_replay(model, id).is_some(),
        }
    }

    pub fn add_step(
        &mut self,
        model: &Model,
        id: usize,
        rule: &Rule,
        generate: impl FnOnce(&[Statement]) -> Code,
    ) -> Step {
        let scope = &model.scopes[id];
        let omitted = omitted_keys(model, id, rule);
        let named = scope.all_keys().without(omitted);
        let mut facets: Vec<_> = own_variables(model, id, rule)
            .map(|variable| self.facet_of[scope.keys.len() + variable])
            .collect();
        facets.sort_unstable();
        facets.dedup();
        facets.extend(facets.is_empty().then_some(0));
        let shown = (omitted != scope.own_keys()).then(|| {
            self.shown.extend((!self.shown.contains(&named)).then_some(named));
            self.shown.iter().position(|&known| known == named).unwrap_or_default()
        });
        if shown.is_some() && !Usage::of(&rule.body).writes.is_empty() {
            facets.iter().for_each(|&facet| self.splitting[facet].push(named));
        }
        let partial = (!omitted.is_empty()).then(|| {
            let (groups, outline) = (&mut self.groups[facets[0]], outline(&rule.body, omitted));
            groups.push(named);
            PartialStep {
                group: groups.len() - 1,
                reports: Usage::of(&outline).reports,
                outline: generate(&outline),
            }
        });
        Step { facets, shown, partial }
    }
}

/// A clock event names every key, but reaches a slice whose keys may not all be known.
fn omitted_keys(model: &Model, id: usize, rule: &Rule) -> KeySet {
    let own = model.scopes[id].own_keys();
    if model.is_timer(rule.trigger.event) { own } else { own.without(rule.trigger.keys.named) }
}

fn own_variables(model: &Model, id: usize, rule: &Rule) -> impl Iterator<Item = usize> {
    let clock =
        model.timers.iter().filter(|timer| timer.event == rule.trigger.event).map(|timer| timer.clock);
    let variables: Vec<_> = Usage::of(&rule.body).variables().chain(clock).collect();
    variables.into_iter().filter(move |variable| variable.scope == id).map(|variable| variable.index)
}

/// Replaces each report, and any test of an omitted key that only guards reports, by a notice.
fn outline(statements: &[Statement], omitted: KeySet) -> Vec<Statement> {
    let is_independent =
        |expression: &&Expression| Usage::of_expression(expression).keys.among(omitted).is_empty();
    let outline_one = |statement: &Statement| {
        let usage = Usage::of(std::slice::from_ref(statement));
        let only_reports = usage.reports && usage.writes.is_empty() && !usage.steers;
        match statement {
            Statement::If { condition, then, otherwise } if is_independent(&condition) || !only_reports => {
                Statement::If {
                    condition: condition.clone(),
                    then: outline(then, omitted),
                    otherwise: outline(otherwise, omitted),
                }
            }
            Statement::If { condition: Expression::All(conjuncts), otherwise, .. }
                if otherwise.is_empty() =>
            {
                let leading = conjuncts.iter().take_while(is_independent).cloned().collect();
                Statement::when(Expression::All(leading), vec![Statement::Notice])
            }
            _ if only_reports => Statement::Notice,
            Statement::For { locals, map, body } => {
                Statement::For { locals: locals.clone(), map: map.clone(), body: outline(body, omitted) }
            }
            other => other.clone(),
        }
    };
    statements.iter().map(outline_one).collect()
}

/// A rule whose effect on state can depend on a key before any event has shown that key, and the key.
/// The slices of such a scope cannot share state, and must each be replayed from the start of the trace.
pub(crate) fn rule_needing_replay(model: &Model, id: usize) -> Option<(&Rule, usize)> {
    let scope = &model.scopes[id];
    scope.own_keys().iter().find_map(|key| {
        let rules = scope.rules.iter().filter(|rule| omitted_keys(model, id, rule).has(key));
        let outlines: Vec<_> =
            rules.map(|rule| (rule, outline(&rule.body, omitted_keys(model, id, rule)))).collect();
        let mut possible =
            Possible::starting_at(id, scope.variables.iter().map(|variable| &variable.initial));
        possible.find(|possible| {
            let found = outlines.iter().find(|(_, outline)| Keyless { key, possible }.reads_key(outline));
            found.map(|(rule, _)| (*rule, key))
        })
    })
}

/// What the variables can hold in a slice that no event with `key` has changed.
struct Keyless<'a> {
    key: usize,
    possible: &'a mut Possible,
}

impl Keyless<'_> {
    fn reads_key(&mut self, statements: &[Statement]) -> bool {
        statements.iter().any(|statement| {
            let Statement::If { condition, then, otherwise } = statement else {
                let usage = Usage::of(std::slice::from_ref(statement));
                usage.writes.iter().for_each(|(variable, value)| self.possible.write(*variable, value));
                return usage.keys.has(self.key);
            };
            let conjuncts = if let Expression::All(conjuncts) = condition {
                conjuncts
            } else {
                std::slice::from_ref(condition)
            };
            let reads_key = |conjunct: &Expression| Usage::of_expression(conjunct).keys.has(self.key);
            let in_branch = match conjuncts.iter().position(|conjunct| self.possible.is_never_true(conjunct))
            {
                Some(stop) => {
                    conjuncts[..stop].iter().any(|conjunct| reads_key(conjunct) && !cannot_fault(conjunct))
                }
                None => reads_key(condition) || self.reads_key(then),
            };
            in_branch || self.reads_key(otherwise)
        })
    }
}

/// An unknown key reads as null, which a test for equality takes without complaint.
fn cannot_fault(condition: &Expression) -> bool {
    let is_plain = |operand: &Expression| {
        matches!(operand, Expression::Key(_) | Expression::Argument(_) | Expression::Constant(_))
    };
    matches!(condition, Expression::Compare(Comparison::Equal | Comparison::NotEqual, operands) if operands.iter().all(is_plain))
}
