//! Events as rules, scope heads and `emit` name them.

use pltrace_evaluator::{Time, Value};

use super::types::{Scalar, Type};
use super::{Check, Checker, Meaning, Typed};
use crate::model::{Expression, KeyPattern, KeySet, ScopeKind, Test, Timer, Trigger};
use crate::syntax::ast::{self, EventForm, EventUse, ExpressionKind};
use crate::{Diagnostic, EventId, Span, ValueType, near_names, plural};

impl Checker<'_> {
    pub(super) fn rule_trigger(&mut self, event: &EventUse) -> Check<Trigger> {
        if let EventForm::Deadline(after) = &event.form {
            return self.deadline(event, after);
        }
        let trigger = self.trigger(event)?;
        if trigger.event != EventId::END {
            let is_foreach = matches!(self.model.scopes[self.rule.scope].kind, ScopeKind::Foreach);
            self.note_omissions(&trigger, event.span, is_foreach);
        }
        Ok(trigger)
    }

    pub(super) fn starting_trigger(&mut self, event: &EventUse) -> Check<Trigger> {
        if matches!(event.form, EventForm::Deadline(_)) {
            let error = Diagnostic::error(event.span, "a clock cannot start an instance");
            return self.fail(error.help("emit an event from a rule on the clock, and start on that"));
        }
        let trigger = self.trigger(event)?;
        self.note_omissions(&trigger, event.span, true);
        Ok(trigger)
    }

    /// An event that can start an instance must name the keys of every `foreach` around it: an instance
    /// of that `foreach` would otherwise have to remember events from before its key was seen.
    fn note_omissions(&mut self, trigger: &Trigger, span: Span, starts_instances: bool) {
        let scopes: Vec<_> =
            self.model.enclosing_scopes(self.rule.scope).filter(|_| starts_instances).collect();
        for scope in scopes {
            if !trigger.keys.named.covers(self.model.scopes[scope].own_keys()) {
                self.scopes[scope].omission.get_or_insert(span);
            }
        }
    }

    /// The names among an event's arguments, which an `upon` makes its keys.
    pub(super) fn names_in(&self, event: &EventUse) -> Vec<ast::Name> {
        let name = |argument: ast::Expression| match argument.kind {
            ExpressionKind::Name(text) if text != "_" => Some(ast::Name { text, span: argument.span }),
            _ => None,
        };
        self.written_arguments(event).into_iter().filter_map(name).collect()
    }

    /// An event without brackets has the names of its declaration as its arguments.
    fn written_arguments(&self, event: &EventUse) -> Vec<ast::Expression> {
        let named = |name| ast::Expression { kind: ExpressionKind::Name(name), span: event.span };
        match (&event.form, self.events.by_name.get(&event.name.text)) {
            (EventForm::Arguments(arguments), _) => arguments.clone(),
            (EventForm::Bare, Some(&id)) => self.declared_parameters(id).into_iter().map(named).collect(),
            _ => Vec::new(),
        }
    }

    /// The event that is meant, and each argument with its parameter's type.
    pub(super) fn event_arguments(
        &mut self,
        event: &EventUse,
    ) -> Check<(EventId, Vec<(ast::Expression, Scalar)>)> {
        let name = &event.name.text;
        let Some(&id) = self.events.by_name.get(name) else {
            let error = Diagnostic::error(event.name.span, format!("event `{name}` is not declared"))
                .help(format!("declare it: `events {{ {name}(...); }}`"))
                .suggest(name, self.events.by_name.keys().map(|name| &**name));
            return self.fail_unknown(name, error);
        };
        let (arguments, parameters) = (self.written_arguments(event), self.declared_parameters(id));
        if arguments.len() != parameters.len() {
            let message = format!(
                "`{name}` has {}, but this gives {}",
                plural(parameters.len(), "parameter"),
                arguments.len()
            );
            let help =
                format!("it is declared as `{name}({})`; `_` matches any value", parameters.join(", "));
            return self.fail(Diagnostic::error(event.span, message).help(help));
        }
        Ok((id, arguments.into_iter().zip(self.events.parameter_types[id.index()].iter().copied()).collect()))
    }

    fn trigger(&mut self, event: &EventUse) -> Check<Trigger> {
        let (id, arguments) = self.event_arguments(event)?;
        let (mut keys, mut tests) = (KeyPattern::default(), Vec::new());
        self.each(arguments.iter().zip(0..), |checker, ((argument, parameter), position)| {
            let ExpressionKind::Name(text) = &argument.kind else {
                return checker
                    .literal(argument, *parameter)
                    .map(|value| tests.push(Test::Equals(position, value)));
            };
            let name = ast::Name { text: text.clone(), span: argument.span };
            let key = checker.model.scopes[checker.rule.scope].keys.iter().position(|key| key == text);
            let earlier = arguments[..position as usize].iter().position(
                |(earlier, _)| matches!(&earlier.kind, ExpressionKind::Name(earlier) if earlier == text),
            );
            match (earlier, key) {
                _ if text == "_" => {}
                (Some(earlier), _) => {
                    checker.agree(&name, arguments[earlier].1, *parameter)?;
                    tests.push(Test::Same(earlier as u32, position));
                }
                (None, Some(key)) => {
                    checker.agree(&name, checker.scopes[checker.rule.scope].key_types[key], *parameter)?;
                    checker.note_component(key, id, argument.span);
                    keys.named = keys.named.with(KeySet::only(key));
                    keys.arguments[key] = position as u8;
                }
                (None, None) => {
                    checker.ordinary_name(&name)?;
                    checker.warn_of_unintended_binding(
                        &name,
                        &arguments,
                        matches!(event.form, EventForm::Bare),
                    );
                    let value = Typed {
                        expression: Expression::Argument(position),
                        value_type: Type::Scalar(*parameter),
                    };
                    checker.bind(&name, value, false);
                }
            }
            Ok(())
        })?;
        Ok(Trigger { event: id, keys, filters: vec![tests] })
    }

    /// Any name that is not a key binds a value, so a slip here would quietly change what a rule means.
    fn warn_of_unintended_binding(
        &mut self,
        name: &ast::Name,
        arguments: &[(ast::Expression, Scalar)],
        is_implied: bool,
    ) {
        let is_given = |key: &str| {
            arguments
                .iter()
                .any(|(argument, _)| matches!(&argument.kind, ExpressionKind::Name(given) if given == key))
        };
        let missing =
            self.model.scopes[self.rule.scope].keys.iter().map(|key| &**key).filter(|key| !is_given(key));
        let is_misspelling = |key: &&str| key.len().abs_diff(name.text.len()) <= 1;
        if let Some(key) = near_names(&name.text, missing).into_iter().find(is_misspelling) {
            let message = format!("`{}` is not a key, so this rule goes to every `{key}`", name.text);
            self.diagnostics
                .push(Diagnostic::warning(name.span, message).help(format!("did you mean `{key}`?")));
        } else if is_implied && matches!(self.meaning(&name.text), Some(Meaning::Variable(..))) {
            let message =
                format!("the event's parameter `{}` hides the variable of that name here", name.text);
            self.diagnostics
                .push(Diagnostic::warning(name.span, message).help("write the event's arguments out"));
        }
    }

    fn agree(&mut self, name: &ast::Name, elsewhere: Scalar, here: Scalar) -> Check<()> {
        if self.types.unify(elsewhere, here) {
            return Ok(());
        }
        let (elsewhere, here) = (self.types.of(elsewhere).described(), self.types.of(here).described());
        let error = Diagnostic::error(
            name.span,
            format!("`{}` is {elsewhere}, but this parameter is {here}", name.text),
        );
        self.fail(error.help("check the order of the arguments"))
    }

    fn note_component(&mut self, key: usize, event: EventId, span: Span) {
        let Some(component) = self.model.events[event.index()].component.clone() else { return };
        let owner = self
            .model
            .enclosing_scopes(self.rule.scope)
            .find(|&scope| self.model.scopes[scope].own_keys().has(key));
        let components = &mut self.scopes[owner.unwrap_or(self.rule.scope)].key_components;
        let (first, elsewhere) = components.entry(key).or_insert((component.clone(), Vec::new()));
        elsewhere.extend((*first != component).then_some(span));
    }

    fn literal(&mut self, argument: &ast::Expression, parameter: Scalar) -> Check<Value> {
        let (Expression::Constant(value), scalar) = self.scalar(argument)? else {
            let error =
                Diagnostic::error(argument.span, "an event's argument here is a name, a literal or `_`");
            return self.fail(error.help("name the argument, and compare it in the rule's condition"));
        };
        self.comparable(parameter, scalar, argument.span)?;
        Ok(value)
    }

    fn deadline(&mut self, event: &EventUse, after: &ast::Expression) -> Check<Trigger> {
        let clock = self.clock(&ast::Expression {
            kind: ExpressionKind::Name(event.name.text.clone()),
            span: event.name.span,
        })?;
        let duration = match self.scalar(after)?.0 {
            Expression::Constant(Value::Time(time)) => Some(time),
            Expression::Constant(number) => number.as_float().and_then(Time::from_float),
            _ => None,
        };
        let Some(duration) = duration.filter(|duration| duration.nanos >= 0) else {
            let error = Diagnostic::error(after.span, "a deadline is a constant duration");
            return self.fail(error.help("write one such as `5s` or `250ms`"));
        };
        let owner_keys = self.model.scopes[clock.scope].keys.clone();
        let known = self.model.timers.iter().find(|timer| timer.clock == clock && timer.after == duration);
        let id = known.map(|timer| timer.event).unwrap_or_else(|| {
            let parameters: Vec<_> = owner_keys.iter().map(|key| (key.clone(), ValueType::Any)).collect();
            let event = self.add_event(self.sources.text(event.span).into(), event.span, &parameters);
            self.model.timers.push(Timer { clock, after: duration, event });
            event
        });
        let named = KeySet::first(owner_keys.len());
        let arguments = std::array::from_fn(|key| if named.has(key) { key as u8 } else { 0 });
        Ok(Trigger { event: id, keys: KeyPattern { named, arguments }, filters: vec![Vec::new()] })
    }
}
