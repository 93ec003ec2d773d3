//! The parts of a spec that reach into the monitored program.

use pltrace_evaluator::Effect;

use super::calls::{FUNCTIONS, name_of};
use super::statements::ACTIONS;
use super::{Check, Checker, Typed};
use crate::model::{Expression, Statement};
use crate::syntax::ast::{self, ExpressionKind, Name, Prefix};
use crate::{Diagnostic, EventId, Intervention, Span, ValueType};

impl Checker<'_> {
    /// Whether only the program can evaluate this. In a system-side body, unknown names are the program's.
    pub(super) fn is_foreign(&self, expression: &ast::Expression) -> bool {
        let is_unknown = |name: &str| {
            let is_built_in =
                name.starts_with('$') || FUNCTIONS.iter().chain(&ACTIONS).any(|usage| name_of(usage) == name);
            !is_built_in && self.binding(name).is_none() && self.meaning(name).is_none()
        };
        self.frame.is_system_side
            && match &expression.kind {
                ExpressionKind::Name(name) | ExpressionKind::Call(Name { text: name, .. }, _) => {
                    is_unknown(name)
                }
                ExpressionKind::Field(base, _) | ExpressionKind::Index(base, _) => self.is_foreign(base),
                ExpressionKind::Prefix(prefix, _) => {
                    matches!(prefix, Prefix::Dereference | Prefix::AddressOf)
                }
                ExpressionKind::MethodCall(..) | ExpressionKind::Cast(..) => true,
                _ => false,
            }
    }

    /// The values that the monitor supplies to a foreign expression, from left to right.
    fn supplied(&mut self, expression: &ast::Expression, values: &mut Vec<Expression>) -> Check<()> {
        let operands: Vec<&ast::Expression> = match &expression.kind {
            _ if !self.is_foreign(expression) => {
                return self.scalar(expression).map(|(value, _)| values.push(value));
            }
            ExpressionKind::Call(_, arguments) => arguments.iter().collect(),
            ExpressionKind::MethodCall(base, _, rest) | ExpressionKind::Index(base, rest) => {
                [&**base].into_iter().chain(rest).collect()
            }
            ExpressionKind::Field(base, _)
            | ExpressionKind::Prefix(_, base)
            | ExpressionKind::Cast(_, base) => vec![base],
            _ => Vec::new(),
        };
        self.each(operands, |checker, operand| checker.supplied(operand, values)).map(drop)
    }

    pub(super) fn ask(&mut self, expression: &ast::Expression) -> Check<Typed> {
        let mut arguments = Vec::new();
        self.supplied(expression, &mut arguments)?;
        let call = self.add_call(expression.span);
        Ok(self.typed(Expression::Ask { call, arguments }, ValueType::Any))
    }

    /// A foreign call or assignment whose result is not used.
    pub(super) fn tell(&mut self, parts: &[&ast::Expression], span: Span) -> Check<Statement> {
        self.acting(span)?;
        let mut arguments = Vec::new();
        self.each(parts, |checker, part| checker.supplied(part, &mut arguments))?;
        Ok(Statement::Effect { effect: Effect::Call(self.add_call(span)), arguments })
    }

    pub(super) fn foreign_block(&mut self, block: Span, arguments: Vec<Typed>) -> Statement {
        let (call, arguments) =
            (self.add_call(block), arguments.into_iter().map(|typed| typed.expression).collect());
        match self.frame.result {
            Some(_) => Statement::Return(Expression::Ask { call, arguments }),
            None => Statement::Effect { effect: Effect::Call(call), arguments },
        }
    }

    fn add_call(&mut self, span: Span) -> u32 {
        self.intervene(span, "a call into the program".into());
        self.model.calls.push(span);
        self.model.calls.len() as u32 - 1
    }

    fn intervene(&mut self, span: Span, what: String) {
        if self.rule.trigger.is_some() {
            self.model.interventions.push(Intervention { span, what });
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
        self.intervene(name.span, format!("`{}`", name.text));
        Ok(Statement::Effect { effect, arguments })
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
