//! Named conditions and actions, which are written out wherever they are used.

use super::types::Type;
use super::{Binding, Check, Checker, Frame, Typed};
use crate::model::{Expression, Statement};
use crate::syntax::ast::{self, Body, ExpressionKind, StatementKind};
use crate::{Diagnostic, Span, ValueType, plural};

#[derive(Clone, Copy)]
pub(super) struct Routine<'a> {
    pub declaration: &'a ast::Routine,
    pub scope: usize,
    pub is_condition: bool,
}

impl<'a> Checker<'a> {
    /// Finds the mistakes in a routine, even if no rule uses it.
    pub(super) fn routine_alone(&mut self, routine: Routine<'a>) {
        let declaration = routine.declaration;
        self.begin_rule(routine.scope, &declaration.name.text);
        _ = self.distinct_names(declaration.parameters.iter().map(|parameter| &parameter.name));
        let arguments =
            declaration.parameters.iter().map(|_| self.typed(Expression::Argument(0), ValueType::Any));
        let arguments = arguments.collect();
        _ = self.body(routine, arguments, declaration.name.span);
    }

    pub(super) fn expand_condition(
        &mut self,
        routine: Routine<'a>,
        arguments: Option<&[ast::Expression]>,
        span: Span,
    ) -> Check<Typed> {
        if !routine.is_condition {
            let message = format!("`{}` is an action, so it has no value", routine.declaration.name.text);
            return self.fail(
                Diagnostic::error(span, message)
                    .help("declare it in `conditions`, or use it after the arrow"),
            );
        }
        let (mut statements, value_type) = self.expand(routine, arguments, span)?;
        let expression = match &mut statements[..] {
            [Statement::Return(result)] => std::mem::replace(result, Expression::All(Vec::new())),
            _ => Expression::Block(statements),
        };
        Ok(Typed { expression, value_type })
    }

    pub(super) fn expand_action(
        &mut self,
        routine: Routine<'a>,
        arguments: Option<&[ast::Expression]>,
        span: Span,
    ) -> Check<Vec<Statement>> {
        if routine.is_condition {
            let message =
                format!("`{}` is a condition, so it does nothing here", routine.declaration.name.text);
            return self
                .fail(Diagnostic::error(span, message).help("put it after the rule's `\\`, or in an `if`"));
        }
        self.acting(span)?;
        Ok(self.expand(routine, arguments, span)?.0)
    }

    fn expand(
        &mut self,
        routine: Routine<'a>,
        arguments: Option<&[ast::Expression]>,
        span: Span,
    ) -> Check<(Vec<Statement>, Type)> {
        let ast::Routine { name, parameters, .. } = routine.declaration;
        let names = || parameters.iter().map(|parameter| parameter.name.text.clone());
        let implied: Vec<_> =
            names().map(|name| ast::Expression { kind: ExpressionKind::Name(name), span }).collect();
        let arguments = arguments.unwrap_or(&implied);
        if arguments.len() != parameters.len() {
            let message = format!(
                "`{}` has {}, but this gives {}",
                name.text,
                plural(parameters.len(), "parameter"),
                arguments.len()
            );
            let help =
                format!("it is declared as `{}({})`", name.text, names().collect::<Vec<_>>().join(", "));
            return self.fail(Diagnostic::error(span, message).help(help));
        }
        let mut statements = Vec::new();
        let arguments = self.each(parameters.iter().zip(arguments), |checker, (parameter, argument)| {
            let value = checker.argument(parameter, argument)?;
            Ok(checker.fixed(value, &mut statements))
        })?;
        let (body, value_type) = self.body(routine, arguments, span)?;
        statements.extend(body);
        Ok((statements, value_type))
    }

    fn argument(&mut self, parameter: &ast::Parameter, argument: &ast::Expression) -> Check<Typed> {
        match &parameter.declared_type {
            Some(declared) if declared.base.text != "clock" => {
                let value_type = self.declared_type(declared)?;
                Ok(Typed { expression: self.assigned(value_type, argument)?, value_type })
            }
            _ => self.expression(argument),
        }
    }

    /// Scalars are passed by value; maps and clocks stay the caller's own.
    fn fixed(&mut self, mut value: Typed, statements: &mut Vec<Statement>) -> Typed {
        let is_clock = self.as_clock(&value).is_some();
        let mut settle = |expression: &mut Expression| {
            if !matches!(expression, Expression::Constant(_) | Expression::Argument(_) | Expression::Key(_)) {
                let local = self.new_local();
                statements
                    .push(Statement::set(local, std::mem::replace(expression, Expression::read(local))));
            }
        };
        match (&mut value.expression, value.value_type) {
            (Expression::Read { place, .. }, Type::Map { .. }) => place.keys.iter_mut().for_each(settle),
            _ if is_clock => {}
            (expression, _) => settle(expression),
        }
        value
    }

    fn body(
        &mut self,
        routine: Routine<'a>,
        arguments: Vec<Typed>,
        span: Span,
    ) -> Check<(Vec<Statement>, Type)> {
        let ast::Routine { name, parameters, side, body } = routine.declaration;
        if self.rule.expanding.contains(&name.span) {
            let error = Diagnostic::error(span, format!("`{}` uses itself", name.text));
            return self
                .fail(error.help("conditions and actions cannot recurse; use `for`, or `emit` an event"));
        }
        let names = parameters.iter().map(|parameter| parameter.name.text.clone());
        let bindings =
            names.zip(arguments.iter().cloned().map(|value| Binding { value, is_variable: false })).collect();
        let result_type = self.types.fresh(ValueType::Any);
        let result = routine.is_condition.then_some(result_type);
        let inner = Frame { scope: routine.scope, bindings, side: side.clone(), result };
        let outer = std::mem::replace(&mut self.frame, inner);
        self.rule.expanding.push(name.span);
        let statements = match body {
            &Body::Foreign { language, whole, text } => {
                let arguments =
                    parameters.iter().map(|parameter| parameter.name.span).zip(arguments).collect();
                self.foreign_block((language, text), whole, arguments).map(|block| vec![block])
            }
            Body::Statements(statements) if routine.is_condition => self.condition_body(name, statements),
            Body::Statements(statements) => self.statements(statements),
        };
        self.rule.expanding.pop();
        self.frame = outer;
        Ok((statements?, Type::Scalar(result_type)))
    }

    /// A condition's last expression is its result.
    fn condition_body(&mut self, name: &ast::Name, statements: &[ast::Statement]) -> Check<Vec<Statement>> {
        let mut statements = statements.to_vec();
        if let Some(ast::Statement { kind, .. }) = statements.last_mut()
            && let StatementKind::Expression(result) = kind
        {
            *kind = StatementKind::Return(result.clone());
        }
        let checked = self.statements(&statements)?;
        if !always_returns(&checked) {
            let error = Diagnostic::error(name.span, format!("`{}` can end without a result", name.text));
            return self.fail(error.help("end its body with an expression"));
        }
        Ok(checked)
    }
}

fn always_returns(statements: &[Statement]) -> bool {
    match statements.last() {
        Some(Statement::If { then, otherwise, .. }) => always_returns(then) && always_returns(otherwise),
        last => matches!(last, Some(Statement::Return(_))),
    }
}
