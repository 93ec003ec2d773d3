//! Statements and the built-in actions.

use pltrace_evaluator::{Binary, Effect};

use super::types::Type;
use super::{Check, Checker, Meaning, Reported, Typed};
use crate::model::{Assignment, Expression, Root, Site, Statement};
use crate::syntax::ast::{self, EventUse, ExpressionKind, Infix, Name, StatementKind};
use crate::{CallBody, Diagnostic, Span, ValueType};

/// Each built-in action, as it is written.
pub(super) const ACTIONS: [&str; 11] = [
    "violation(\"text\")",
    "log(\"text\")",
    "Done",
    "delete(map, key)",
    "reset(clock)",
    "stop(clock)",
    "deny(value)",
    "throw(\"class\", \"text\")",
    "suspend",
    "signal(\"TERM\")",
    "exec(\"program\", argument, ...)",
];

impl Checker<'_> {
    pub(super) fn statements(&mut self, statements: &[ast::Statement]) -> Check<Vec<Statement>> {
        let outer_bindings = self.frame.bindings.len();
        let checked = self.each(statements, |checker, statement| {
            checker.nested(statement.span, |checker| checker.statement(statement))
        });
        self.frame.bindings.truncate(outer_bindings);
        Ok(checked?.into_iter().flatten().collect())
    }

    fn statement(&mut self, ast::Statement { kind, span }: &ast::Statement) -> Check<Vec<Statement>> {
        let statement = match kind {
            StatementKind::Assign { target, operator, value } if self.is_foreign_place(target) => {
                let body = CallBody::Assignment {
                    target: target.clone(),
                    operator: *operator,
                    value: value.clone(),
                };
                self.tell(body, *span)?
            }
            StatementKind::Assign { target, operator, value } => {
                self.assignment(target, *operator, value, *span)?
            }
            StatementKind::Declare(name, value) => self.declaration(name, value)?,
            StatementKind::If { condition, then, otherwise } => {
                let (condition, then, otherwise) =
                    (self.condition(condition), self.statements(then), self.statements(otherwise));
                Statement::If { condition: condition?, then: then?, otherwise: otherwise? }
            }
            StatementKind::For { names, map, body } => self.map_loop(names, map, body, *span)?,
            StatementKind::Emit(event) => self.emit(event, *span)?,
            StatementKind::Return(value) => self.result(value, *span)?,
            StatementKind::Expression(call) if self.is_foreign(call) => {
                self.tell(CallBody::Expression(call.clone()), *span)?
            }
            StatementKind::Expression(call) => return self.action(call),
        };
        Ok(vec![statement])
    }

    fn assignment(
        &mut self,
        target: &ast::Expression,
        operator: Option<Binary>,
        value: &ast::Expression,
        span: Span,
    ) -> Check<Statement> {
        let checked_target = self.target(target);
        let Ok((place, value_type)) = checked_target else {
            return self.expression(value).and(Err(Reported));
        };
        let value = match operator {
            Some(operator) => {
                let operands = Box::new([target.clone(), value.clone()]);
                &ast::Expression { kind: ExpressionKind::Infix(Infix::Arithmetic(operator), operands), span }
            }
            None => value,
        };
        let mut kind = Assignment::Plain;
        if let ExpressionKind::Infix(Infix::Arithmetic(step @ (Binary::Add | Binary::Subtract)), operands) =
            &value.kind
            && self.sources.text(operands[0].span) == self.sources.text(target.span)
            && let (Root::State(variable), Some(_)) = (place.root, &self.rule.trigger)
        {
            let variable = &mut self.model.scopes[variable.scope].variables[variable.index];
            *(if *step == Binary::Add { &mut variable.counted_up } else { &mut variable.counted_down }) =
                true;
            kind = Assignment::Count;
        }
        Ok(Statement::Assign { place, value: self.assigned(value_type, value)?, kind })
    }

    fn declaration(&mut self, name: &Name, value: &ast::Expression) -> Check<Statement> {
        self.ordinary_name(name)?;
        let checked = self.expression(value).and_then(|typed| match self.as_clock(&typed) {
            Some(_) => self.scalar(value).and(Err(Reported)),
            None => Ok(typed),
        });
        let local = self.new_local();
        let unknown = Type::Scalar(self.types.fresh(ValueType::Any));
        let value_type = checked.as_ref().map_or(unknown, |typed| typed.value_type);
        self.bind(name, Typed { expression: Expression::read(local), value_type }, true);
        Ok(Statement::set(local, checked?.expression))
    }

    fn map_loop(
        &mut self,
        names: &[Name],
        map: &ast::Expression,
        body: &[ast::Statement],
        span: Span,
    ) -> Check<Statement> {
        if names.is_empty() {
            return self.fail(
                Diagnostic::error(span, "the loop needs a name for the key").help("write `for (key in map)`"),
            );
        }
        let (map, outer_bindings) = (self.map(map), self.frame.bindings.len());
        let locals = (self.rule.locals..).take(names.len()).collect();
        for name in names {
            let local = self.new_local();
            let key = self.typed(Expression::read(local), ValueType::Any);
            self.bind(name, key, false);
        }
        let body = self.statements(body);
        self.frame.bindings.truncate(outer_bindings);
        Ok(Statement::For { locals, map: map?, body: body? })
    }

    fn emit(&mut self, event: &EventUse, span: Span) -> Check<Statement> {
        self.acting(span)?;
        let (id, arguments) = self.event_arguments(event)?;
        if !self.model.events[id.index()].is_declared {
            let error = Diagnostic::error(event.span, format!("`{}` cannot be emitted", event.name.text));
            return self.fail(error.help("declare an event of your own"));
        }
        self.model.events[id.index()].is_emitted = true;
        self.emissions.extend(self.current_event().map(|cause| (cause, id)));
        self.forbid_when_sliced(span, "`emit`");
        let arguments = self.each(arguments, |checker, (value, parameter)| {
            checker.assigned(Type::Scalar(parameter), &value)
        })?;
        Ok(Statement::Emit { event: id, arguments })
    }

    fn result(&mut self, value: &ast::Expression, span: Span) -> Check<Statement> {
        let Some(result) = self.frame.result else {
            return self.fail(
                Diagnostic::error(span, "only a condition has a result").help("use `if` to skip actions"),
            );
        };
        let (checked, found) = self.scalar(value)?;
        if !self.types.unify(result, found) {
            return self.converted(result, checked, found, value.span).map(Statement::Return);
        }
        Ok(Statement::Return(checked))
    }

    /// Checks that the current body may have effects.
    pub(super) fn acting(&mut self, span: Span) -> Check<()> {
        match self.frame.result {
            Some(_) => self.fail(
                Diagnostic::error(span, "a condition cannot act").help("move this to the rule's actions"),
            ),
            None => Ok(()),
        }
    }

    fn action(&mut self, call: &ast::Expression) -> Check<Vec<Statement>> {
        let (name, arguments) = match &call.kind {
            ExpressionKind::Name(text) => (Name { text: text.clone(), span: call.span }, None),
            ExpressionKind::Call(name, arguments) => (name.clone(), Some(&arguments[..])),
            other => {
                let compares = matches!(other, ExpressionKind::Infix(Infix::Compare(_), _));
                let error = Diagnostic::error(call.span, "this does nothing")
                    .help("assign it with `:=`, or remove it");
                return self
                    .expression(call)
                    .and_then(|_| self.fail(error.help_if(compares, "to assign, write `:=`")));
            }
        };
        match self.meaning(&name.text) {
            Some(Meaning::Routine(routine)) => self.expand_action(routine, arguments, call.span),
            Some(Meaning::Broken) => Err(Reported),
            _ => Ok(vec![self.built_in_action(&name, arguments.unwrap_or_default(), call.span)?]),
        }
    }

    fn built_in_action(
        &mut self,
        name: &Name,
        arguments: &[ast::Expression],
        span: Span,
    ) -> Check<Statement> {
        let statement = match (&*name.text, arguments) {
            ("delete", [map, keys @ ..]) if !keys.is_empty() => {
                let map = self.map(map)?;
                self.writing(&map, span)?;
                return self.entry(map, keys, span).map(Statement::Delete);
            }
            ("violation", []) => {
                self.violation(span, Expression::Constant("this rule must never fire".into()))
            }
            ("violation", [message]) => {
                let message = self.message(message)?;
                self.violation(span, message)
            }
            ("log", [message]) => Statement::Log(self.message(message)?),
            ("Done", []) => {
                self.forbid_when_sliced(span, "`Done`");
                Statement::Done
            }
            (action @ ("reset" | "stop"), [clock]) => {
                let clock = self.clock(clock)?;
                self.writing(&Root::State(clock).into(), span)?;
                if action == "reset" { Statement::Reset(clock) } else { Statement::Stop(clock) }
            }
            ("deny", [] | [_]) => self.effect(Effect::Deny, name, arguments)?,
            ("throw", [_] | [_, _]) => self.effect(Effect::Throw, name, arguments)?,
            ("suspend", []) => self.effect(Effect::Suspend, name, arguments)?,
            ("signal", [_]) => self.effect(Effect::Signal, name, arguments)?,
            ("exec", [_, ..]) => self.effect(Effect::Exec, name, arguments)?,
            _ => return self.bad_call(name, span, "action", &ACTIONS),
        };
        self.acting(span).map(|()| statement)
    }

    fn message(&mut self, message: &ast::Expression) -> Check<Expression> {
        Ok(match self.printed(message)? {
            formatted @ Expression::Format(_) => formatted,
            other => Expression::Format(vec![other]),
        })
    }

    pub(super) fn violation(&mut self, span: Span, message: Expression) -> Statement {
        self.model.sites.push(Site { rule: self.rule.name.clone(), span });
        Statement::Violation { site: self.model.sites.len() as u32 - 1, message }
    }
}
