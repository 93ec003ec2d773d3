//! Finds how much of a blocking event's rules its own thread can see to, with the same outcome.

use pltrace_evaluator::shortcut::{Move, Shortcut, Term};
use pltrace_evaluator::{Comparison, Effect};

use crate::model::{Expression, Model, Rule, Scope, ScopeKind, Statement, Test, Trigger};
use crate::usage::Usage;
use crate::{Dependencies, EventType};

pub(crate) fn add_to(model: &mut Model) {
    if model.events.iter().any(|event| event.blocks) {
        let dependencies = Dependencies::of_model(model);
        let shortcuts = Vec::from_iter(model.events.iter().map(|event| find(model, event, &dependencies)));
        model.events.iter_mut().zip(shortcuts).for_each(|(event, shortcut)| event.shortcut = shortcut);
    }
}

/// How often the monitor will come to a statement.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Reach {
    Once,
    /// The same, but lost events could make its rule suspect, and then it would not act.
    OnceInDoubt,
    AtMostOnce,
    Unknown,
}

struct Finder<'a> {
    model: &'a Model,
    event: &'a EventType,
    trigger: &'a Trigger,
    reach: Reach,
    /// Whether no other event's calls must come in order with its questions, and with its actions.
    may_call: [bool; 2],
}

fn find(model: &Model, event: &EventType, dependencies: &Dependencies) -> Option<Shortcut> {
    let ends = |rule: &Rule| Usage::of(&rule.body).ends;
    if !event.blocks || event.is_emitted || model.scopes[0].rules.iter().any(ends) {
        return None;
    }
    let is_ordered_with = |needs_action: bool| {
        model.interventions.iter().any(|intervention| {
            let Effect::Call(call) = intervention.effect else { return false };
            let call = &model.calls[call as usize];
            call.side.is_some()
                && (call.result.is_none() || !needs_action)
                && intervention.causes.iter().any(|&cause| dependencies.may_conflict(event.id, cause))
        })
    };
    let (may_call, mut moves) = ([!is_ordered_with(true), !is_ordered_with(false)], Vec::new());
    for scope in &model.scopes {
        let mut may_have_ended = false;
        for rule in scope.rules.iter().filter(|rule| rule.trigger.event == event.id) {
            let least = if may_have_ended { Reach::AtMostOnce } else { Reach::Once };
            let reach = reach(model, scope, rule).max(least);
            moves.extend(Finder { model, event, trigger: &rule.trigger, reach, may_call }.rule(rule));
            may_have_ended |= ends(rule);
        }
    }
    (!matches!(moves.first(), None | Some(Move::Wait))).then_some(Shortcut(moves))
}

fn reach(model: &Model, scope: &Scope, rule: &Rule) -> Reach {
    let mut lineage = std::iter::successors(Some(scope), |scope| Some(&model.scopes[scope.parent?]));
    let reads_file =
        || scope.rules.iter().flat_map(|rule| Usage::of(&rule.body).reads).any(|read| read.scope == 0);
    match scope.kind {
        _ if rule.trigger.keys.named != scope.all_keys() => Reach::Unknown,
        _ if lineage.any(|scope| matches!(scope.kind, ScopeKind::Sliced)) => Reach::Unknown,
        ScopeKind::Upon(_) => Reach::AtMostOnce,
        _ if scope.depth > 1 => Reach::AtMostOnce,
        _ if !Usage::of(&rule.body).reads.is_empty() || scope.depth == 1 && reads_file() => {
            Reach::OnceInDoubt
        }
        _ => Reach::Once,
    }
}

impl Finder<'_> {
    fn rule(mut self, rule: &Rule) -> Vec<Move> {
        let moves = self.statements(&rule.body);
        let equal = |left, right| Term::Compare(Comparison::Equal, Box::new([Term::Argument(left), right]));
        let test = |test: &Test| match *test {
            Test::Equals(position, ref value) => equal(position, Term::Constant(value.clone())),
            Test::Same(left, right) => equal(left, Term::Argument(right)),
        };
        let filters = &rule.trigger.filters;
        if moves.is_empty() || filters.iter().any(Vec::is_empty) {
            return moves;
        }

        let accepts =
            Term::Any(filters.iter().map(|tests| Term::All(tests.iter().map(test).collect())).collect());
        vec![Move::If(accepts, moves, Vec::new())]
    }

    /// Whether the thread must still be there when the monitor gets to this.
    fn needs_thread(&self, usage: &Usage) -> bool {
        let intervenes =
            |event| self.model.interventions.iter().any(|intervention| intervention.causes.contains(event));
        usage.emits.iter().any(intervenes)
            || usage.effects.iter().any(|effect| match *effect {
                Effect::Call(call) => self.model.calls[call as usize].side.is_some(),
                _ => true,
            })
    }

    fn statements(&mut self, statements: &[Statement]) -> Vec<Move> {
        statements.iter().filter_map(|statement| self.statement(statement)).collect()
    }

    fn statement(&mut self, statement: &Statement) -> Option<Move> {
        if !self.needs_thread(&Usage::of(std::slice::from_ref(statement))) {
            self.reach = self.reach.max(if cannot_stop(statement) { Reach::Once } else { Reach::AtMostOnce });
            return None;
        }
        Some(self.locally(statement).unwrap_or(Move::Wait))
    }

    fn locally(&mut self, statement: &Statement) -> Option<Move> {
        match statement {
            Statement::If { condition, then, otherwise } => {
                let tests = if let Expression::All(tests) = condition {
                    tests
                } else {
                    std::slice::from_ref(condition)
                };
                let front = Vec::from_iter(tests.iter().map_while(|test| self.term(test)));
                if front.is_empty() {
                    return None;
                }
                let rest = Statement::If {
                    condition: Expression::All(tests[front.len()..].into()),
                    then: then.clone(),
                    otherwise: otherwise.clone(),
                };
                let then = match front.len() == tests.len() {
                    true => self.statements(then),
                    false => self.statements(&[rest]),
                };
                Some(Move::If(Term::All(front), then, self.statements(otherwise)))
            }
            &Statement::Effect { effect, ref arguments } if self.reach == Reach::Once => {
                let is_own = match effect {
                    Effect::Call(call) => self.may_call[1] && self.is_own(call),
                    other => matches!(other, Effect::Deny | Effect::Throw),
                };
                Some(Move::Act(effect, self.terms(arguments).filter(|_| is_own)?))
            }
            _ => None,
        }
    }

    fn is_own(&self, call: u32) -> bool {
        self.model.calls[call as usize].side.as_ref().is_some_and(|side| {
            side.component.as_ref().zip(self.event.component.as_ref()).is_none_or(|(own, other)| own == other)
        })
    }

    fn terms(&self, expressions: &[Expression]) -> Option<Vec<Term>> {
        expressions.iter().map(|expression| self.term(expression)).collect()
    }

    fn term(&self, expression: &Expression) -> Option<Term> {
        let pair = |[left, right]: &[Expression; 2]| Some(Box::new([self.term(left)?, self.term(right)?]));
        Some(match *expression {
            Expression::Constant(ref value) => Term::Constant(value.clone()),
            Expression::Argument(position) => Term::Argument(position),
            Expression::Key(key) if self.trigger.keys.named.has(key) => {
                Term::Argument(self.trigger.keys.arguments[key].into())
            }
            Expression::Ask { call, ref arguments }
                if self.reach < Reach::Unknown && self.may_call[0] && self.is_own(call) =>
            {
                Term::Ask {
                    call,
                    arguments: self.terms(arguments)?,
                    is_needed: self.reach < Reach::AtMostOnce,
                }
            }
            Expression::Not(ref test) => Term::Not(self.term(test)?.into()),
            Expression::All(ref tests) => Term::All(self.terms(tests)?),
            Expression::Any(ref tests) => Term::Any(self.terms(tests)?),
            Expression::Format(ref parts) => Term::Format(self.terms(parts)?),
            Expression::Compare(comparison, ref operands) => Term::Compare(comparison, pair(operands)?),
            Expression::Binary(operator, ref operands) => Term::Binary(operator, pair(operands)?),
            _ => return None,
        })
    }
}

/// Whether its rule is sure to go on after it, if the event's arguments could all be read.
fn cannot_stop(statement: &Statement) -> bool {
    fn is_plain(value: &Expression) -> bool {
        match value {
            Expression::Format(parts) => parts.iter().all(is_plain),
            other => matches!(
                other,
                Expression::Constant(_)
                    | Expression::Argument(_)
                    | Expression::Key(_)
                    | Expression::Context(_)
            ),
        }
    }
    match statement {
        Statement::Violation { message, .. } | Statement::Log(message) => is_plain(message),
        Statement::Assign { place, value, .. } => place.keys.is_empty() && is_plain(value),
        other => matches!(other, Statement::Reset(_) | Statement::Stop(_)),
    }
}
