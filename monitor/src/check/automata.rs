//! Turns an automaton into rules on a hidden variable.

use pltrace_evaluator::Value;

use super::{Check, Checker};
use crate::Diagnostic;
use crate::model::{Assignment, Expression, Root, Statement, Test, Trigger};
use crate::syntax::ast::{Automaton, Name, Transition};

/// A checked transition.
struct Step {
    trigger: Trigger,
    condition: Vec<Expression>,
    actions: Vec<Statement>,
}

impl Checker<'_> {
    pub(super) fn automaton(&mut self, automaton: &Automaton, scope: usize) -> Check<()> {
        self.begin_rule(scope, &automaton.name.text);
        let start = self.start_state(automaton);
        let mut states: Vec<&str> = automaton.start.iter().map(|state| &*state.text).collect();
        let mut number = |state| {
            let known = states.iter().position(|&known| known == state);
            Expression::Constant(Value::from(known.unwrap_or_else(|| {
                states.push(state);
                states.len() - 1
            })))
        };
        let current = Root::State(self.add_variable(scope, 0.into()));
        let mut steps = self.each(&automaton.transitions, |checker, transition| {
            let (from, to) = (number(&transition.from.text), number(&transition.to.text));
            checker.transition(automaton, transition, current, [from, to])
        })?;
        start?;
        self.warn_of_stray_states(automaton);
        steps.sort_by_key(|step| step.trigger.event);
        for steps in steps.chunk_by(|left, right| left.trigger.event == right.trigger.event) {
            if steps.iter().all(|step| step.trigger.keys == steps[0].trigger.keys) {
                self.add_one_rule(steps);
            } else {
                self.add_rule_per_step(steps, scope);
            }
        }
        Ok(())
    }

    fn start_state(&mut self, automaton: &Automaton) -> Check<()> {
        match &automaton.start[..] {
            [_] => Ok(()),
            [] => self.fail_unknown(
                "start",
                Diagnostic::error(automaton.name.span, "this automaton has no start state")
                    .help("add `start name;`"),
            ),
            [_, extra, ..] => self
                .fail(Diagnostic::error(extra.span, "an automaton has one start state").help("remove this")),
        }
    }

    fn transition(
        &mut self,
        automaton: &Automaton,
        transition: &Transition,
        current: Root,
        [from, to]: [Expression; 2],
    ) -> Check<Step> {
        let (trigger, written_condition, written_actions) = self.rule_parts(&transition.rule)?;
        let mut condition = vec![Expression::read(current).equals(from)];
        if is_among(&transition.from, &automaton.accepting) {
            let message =
                format!("`{}` is accepting, so this transition is never taken", transition.from.text);
            self.diagnostics.push(
                Diagnostic::warning(transition.rule.span, message)
                    .help("an accepting state stops its automaton"),
            );
            condition.push(Expression::Constant(false.into()));
        }
        condition.extend(trigger.filters[0].iter().map(|test| match test {
            Test::Equals(position, value) => {
                Expression::Argument(*position).equals(Expression::Constant(value.clone()))
            }
            Test::Same(left, right) => Expression::Argument(*left).equals(Expression::Argument(*right)),
        }));
        condition.extend(written_condition);

        let is_bad = is_among(&transition.to, &automaton.bad);
        let mut actions = Vec::new();
        if transition.from.text != transition.to.text {
            let kind = if is_bad { Assignment::Accusing } else { Assignment::Plain };
            actions.push(Statement::Assign { place: current.into(), value: to, kind });
        }
        if is_bad {
            let event = &self.model.events[trigger.event.index()].name;
            let message =
                format!("{event} in state {} leads to {}", transition.from.text, transition.to.text);
            actions.push(self.violation(transition.rule.span, Expression::Constant(message.into())));
        }
        actions.extend(written_actions);
        Ok(Step { trigger, condition, actions })
    }

    /// The transitions on one event, where all reach the same instances.
    fn add_one_rule(&mut self, steps: &[Step]) {
        let mut filters: Vec<_> = steps.iter().map(|step| step.trigger.filters[0].clone()).collect();
        if filters.iter().any(Vec::is_empty) {
            filters = vec![Vec::new()];
        }
        let branch = |step: &Step| {
            Statement::when(
                Expression::All(step.condition.clone()),
                [&step.actions[..], &[Statement::EndRule]].concat(),
            )
        };
        self.add_rule(Trigger { filters, ..steps[0].trigger.clone() }, steps.iter().map(branch).collect());
    }

    /// Where they reach different instances, a flag keeps one instance from taking two.
    fn add_rule_per_step(&mut self, steps: &[Step], scope: usize) {
        let flag = self.add_variable(scope, false.into());
        self.model.scopes[scope].variables[flag.index].is_scratch = true;
        let moved = Root::State(flag);
        let set_moved = |value: bool| Statement::set(moved, Expression::Constant(value.into()));
        for step in steps {
            let unmoved = Expression::Not(Box::new(Expression::read(moved)));
            let condition = Expression::All([&[unmoved][..], &step.condition].concat());
            let actions = [&[set_moved(true)][..], &step.actions].concat();
            self.add_rule(step.trigger.clone(), vec![Statement::when(condition, actions)]);
        }
        steps.iter().for_each(|step| self.add_rule(step.trigger.clone(), vec![set_moved(false)]));
    }

    /// States need no declaration, so a misspelt one would silently switch part of the automaton off.
    fn warn_of_stray_states(&mut self, automaton: &Automaton) {
        let moves =
            || automaton.transitions.iter().filter(|transition| transition.from.text != transition.to.text);
        let entered: Vec<_> =
            moves().map(|transition| &transition.to).chain(&automaton.start).cloned().collect();
        let sources = automaton.transitions.iter().map(|transition| &transition.from);
        let used: Vec<_> = sources.chain(&automaton.bad).chain(&automaton.accepting).cloned().collect();
        let names = |states: &[Name]| states.iter().map(|state| state.text.clone()).collect::<Vec<_>>();
        for state in used.iter().filter(|state| !is_among(state, &entered)) {
            let warning = Diagnostic::warning(state.span, format!("no transition leads to `{}`", state.text));
            self.diagnostics.push(warning.suggest(&state.text, names(&entered).iter().map(|name| &**name)));
        }
        for state in entered.iter().filter(|state| !is_among(state, &used)) {
            let warning = Diagnostic::warning(state.span, format!("no transition leaves `{}`", state.text));
            let warning = warning.help("if that is meant, declare it `accepting`");
            self.diagnostics.push(warning.suggest(&state.text, names(&used).iter().map(|name| &**name)));
        }
    }
}

fn is_among(state: &Name, states: &[Name]) -> bool {
    states.iter().any(|other| other.text == state.text)
}
