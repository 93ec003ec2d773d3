//! The parts of a spec that reach into the monitored program.

use std::collections::HashMap;

use pltrace_evaluator::Effect;

use super::calls::{FUNCTIONS, name_of};
use super::statements::ACTIONS;
use super::types::{Scalar, Type};
use super::{Check, Checker, Typed};
use crate::model::{Expression, Statement};
use crate::syntax::ast::{self, ExpressionKind, Name, Prefix};
use crate::{Call, CallBody, Diagnostic, EventId, Intervention, Language, Span, Supplied, ValueType};

/// What the monitor gives a call: each value with its type, and the text that it stands for.
type Supply = Vec<(Expression, Scalar, Span)>;

impl Checker<'_> {
    /// Whether only the program can evaluate this. In a system-side body, unknown names are the program's.
    pub(super) fn is_foreign(&self, expression: &ast::Expression) -> bool {
        let is_unknown = |name: &str| {
            let is_built_in =
                name.starts_with('$') || FUNCTIONS.iter().chain(&ACTIONS).any(|usage| name_of(usage) == name);
            !is_built_in && self.binding(name).is_none() && self.meaning(name).is_none()
        };
        self.frame.side.is_some()
            && match &expression.kind {
                ExpressionKind::Name(name) | ExpressionKind::Call(Name { text: name, .. }, _) => {
                    is_unknown(name)
                }
                ExpressionKind::Field(base, _) | ExpressionKind::Index(base, _) => {
                    self.is_foreign(base) || self.is_field_path(expression) && self.runs_on_own_thread()
                }
                ExpressionKind::Prefix(prefix, _) => {
                    matches!(prefix, Prefix::Dereference | Prefix::AddressOf)
                }
                ExpressionKind::MethodCall(..) | ExpressionKind::Cast(..) => true,
                _ => false,
            }
    }

    /// Whether the system-side body at hand runs while its event's thread waits. Only then can it follow the arguments.
    fn runs_on_own_thread(&self) -> bool {
        let (Some(side), Some(id)) = (&self.frame.side, self.current_event()) else { return false };
        let event = &self.model.events[id.index()];
        !event.sources.is_empty()
            && self.events.declarations.get(&id).is_some_and(|declaration| !declaration.is_async)
            && (side.component.is_none() || side.component == event.component)
    }

    /// The same for what is assigned to. A field is always the program's.
    pub(super) fn is_foreign_place(&self, place: &ast::Expression) -> bool {
        self.is_foreign(place) || self.frame.side.is_some() && self.is_field_path(place)
    }

    /// The values that the monitor supplies to a foreign expression, from left to right.
    fn supply(&mut self, expression: &ast::Expression, is_place: bool, supply: &mut Supply) -> Check<()> {
        let operands: Vec<&ast::Expression> = match &expression.kind {
            _ if !(self.is_foreign(expression) || is_place && self.is_field_path(expression)) => {
                return self
                    .scalar(expression)
                    .map(|(value, scalar)| supply.push((value, scalar, expression.span)));
            }
            ExpressionKind::Call(_, arguments) => arguments.iter().collect(),
            ExpressionKind::MethodCall(base, _, rest) | ExpressionKind::Index(base, rest) => {
                [&**base].into_iter().chain(rest).collect()
            }
            ExpressionKind::Field(base, _) => return self.supply(base, is_place, supply),
            ExpressionKind::Prefix(Prefix::AddressOf, base) => return self.supply(base, true, supply),
            ExpressionKind::Prefix(_, base) | ExpressionKind::Cast(_, base) => vec![base],
            _ => Vec::new(),
        };
        self.each(operands, |checker, operand| checker.supply(operand, false, supply)).map(drop)
    }

    pub(super) fn ask(&mut self, expression: &ast::Expression) -> Check<Typed> {
        let (mut supply, result) = (Vec::new(), self.types.fresh(ValueType::Any));
        self.supply(expression, false, &mut supply)?;
        let (call, arguments) =
            self.add_call(CallBody::Expression(expression.clone()), expression.span, supply, Some(result));
        Ok(Typed { expression: Expression::Ask { call, arguments }, value_type: Type::Scalar(result) })
    }

    /// A foreign call or assignment whose result is not used.
    pub(super) fn tell(&mut self, body: CallBody, span: Span) -> Check<Statement> {
        self.acting(span)?;
        let mut supply = Vec::new();
        match &body {
            CallBody::Assignment { target, value, .. } => {
                self.supply(target, true, &mut supply).and(self.supply(value, false, &mut supply))?
            }
            CallBody::Expression(call) => self.supply(call, false, &mut supply)?,
            CallBody::Block { .. } => {}
        }
        let (call, arguments) = self.add_call(body, span, supply, None);
        Ok(Statement::Effect { effect: Effect::Call(call), arguments })
    }

    /// `arguments` have the names of their parameters.
    pub(super) fn foreign_block(
        &mut self,
        (language, text): (Option<Language>, Span),
        span: Span,
        arguments: Vec<(Span, Typed)>,
    ) -> Check<Statement> {
        if language == Some(Language::Java) && self.frame.side.is_none() {
            let error = Diagnostic::error(span, "the monitor has no JVM to run this in");
            return self.fail(error.help("wrap it in `systemSide { }`"));
        }
        let supply = self.each(arguments, |checker, (name, typed)| match typed.value_type {
            Type::Scalar(scalar) if checker.as_clock(&typed).is_none() => {
                Ok((typed.expression, scalar, name))
            }
            _ => checker.fail(Diagnostic::error(name, "a block cannot be given a map or a clock")),
        })?;
        let (call, arguments) =
            self.add_call(CallBody::Block { language, text }, span, supply, self.frame.result);
        Ok(match self.frame.result {
            Some(_) => Statement::Return(Expression::Ask { call, arguments }),
            None => Statement::Effect { effect: Effect::Call(call), arguments },
        })
    }

    fn add_call(
        &mut self,
        body: CallBody,
        span: Span,
        supply: Supply,
        result: Option<Scalar>,
    ) -> (u32, Vec<Expression>) {
        let origin = |value: &Expression| match (value, self.rule.trigger.as_ref()?) {
            (&Expression::Argument(position), trigger) => Some((trigger.event, position as usize)),
            (&Expression::Key(key), trigger) if trigger.keys.named.has(key) => {
                Some((trigger.event, trigger.keys.arguments[key].into()))
            }
            _ => None,
        };
        let supplied = supply.iter().map(|(value, _, span)| Supplied {
            span: *span,
            value_type: ValueType::Any,
            origin: origin(value),
        });
        let label = self
            .rule
            .expanding
            .last()
            .filter(|_| matches!(body, CallBody::Block { .. }))
            .map_or(span, |&name| name);
        let call = Call {
            is_elsewhere: false,
            span,
            label,
            body,
            side: self.frame.side.clone(),
            supplied: supplied.collect(),
            result: None,
        };
        let (number, (arguments, types)) = (
            self.model.calls.len() as u32,
            supply.into_iter().map(|(value, scalar, _)| (value, scalar)).unzip::<_, _, Vec<_>, _>(),
        );
        self.model.calls.push(call);
        self.call_types.push((result, types));
        self.intervene(span, Effect::Call(number), &arguments);
        (number, arguments)
    }

    fn intervene(&mut self, span: Span, effect: Effect, arguments: &[Expression]) {
        let constant = |argument: &Expression| {
            if let Expression::Constant(value) = argument { Some(value.clone()) } else { None }
        };
        if let Some(event) = self.current_event() {
            let arguments = arguments.iter().map(constant).collect();
            self.model.interventions.push(Intervention { span, effect, arguments, causes: vec![event] });
        }
    }

    pub(super) fn effect(
        &mut self,
        effect: Effect,
        name: &Name,
        arguments: &[ast::Expression],
    ) -> Check<Statement> {
        let arguments = self.each(arguments, |checker, argument| Ok(checker.scalar(argument)?.0))?;
        if let (Effect::Deny | Effect::Throw | Effect::Suspend, Some(event)) = (effect, self.current_event())
        {
            self.require_blocking(event, name)?;
        }
        self.intervene(name.span, effect, &arguments);
        Ok(Statement::Effect { effect, arguments })
    }

    /// Gives the calls their types, and finds the events that block.
    pub(super) fn settle_interventions(&mut self) {
        for (call, (result, supplied)) in self.model.calls.iter_mut().zip(&self.call_types) {
            call.result = result.map(|result| self.types.of(result));
            call.supplied
                .iter_mut()
                .zip(supplied)
                .for_each(|(value, &scalar)| value.value_type = self.types.of(scalar));
        }
        self.emissions.sort();
        self.emissions.dedup();
        let mut known = HashMap::new();
        for mut intervention in std::mem::take(&mut self.model.interventions) {
            let (event, span) = (intervention.causes[0], intervention.span);
            intervention.causes =
                known.entry(event).or_insert_with(|| causes_of(event, &self.emissions)).clone();
            let (holds, enforces) = match intervention.effect {
                Effect::Call(call) => (self.model.calls[call as usize].side.is_some(), false),
                Effect::Signal | Effect::Exec => (false, false),
                Effect::Deny | Effect::Throw | Effect::Suspend => (true, true),
            };
            for &cause in intervention.causes.iter().filter(|_| holds) {
                let declaration = self.events.declarations.get(&cause);
                self.model.events[cause.index()].blocks |=
                    declaration.is_some_and(|declaration| !declaration.is_async);
                self.model.events[cause.index()].has_calls |= !enforces;
                self.model.events[cause.index()].may_be_denied |=
                    matches!(intervention.effect, Effect::Deny | Effect::Throw);
                if enforces {
                    _ = self.require_blocking(cause, &Name { text: self.sources.text(span).into(), span });
                }
            }
            self.model.interventions.push(intervention);
        }
    }

    fn require_blocking(&mut self, event: EventId, action: &Name) -> Check<()> {
        let (reason, help) = match self.events.declarations.get(&event) {
            Some(declaration) if !declaration.is_async => return Ok(()),
            Some(_) => ("is `async`", "remove `async` from the event"),
            None => ("comes from no call", "set a flag here, and act at the next call"),
        };
        let event = &self.model.events[event.index()].name;
        let message = format!("`{}` needs a call that waits, but `{event}` {reason}", action.text);
        self.fail(Diagnostic::error(action.span, message).help(help))
    }
}

/// The event, and those that can lead to it.
fn causes_of(event: EventId, emissions: &[(EventId, EventId)]) -> Vec<EventId> {
    let (mut causes, mut next) = (vec![event], 0);
    while let Some(&emitted) = causes.get(next) {
        let direct = emissions.iter().filter(|&&(cause, other)| other == emitted && !causes.contains(&cause));
        causes.extend(direct.map(|&(cause, _)| cause).collect::<Vec<_>>());
        next += 1;
    }
    causes
}
