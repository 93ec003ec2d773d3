//! Fields of an event's arguments, such as `card.owner->ids[0]`. Each becomes one more argument of the event.

use pltrace_evaluator::Value;
use smol_str::SmolStr;

use super::types::Type;
use super::{Check, Checker, Typed};
use crate::model::Expression;
use crate::syntax::ast::{self, ExpressionKind};
use crate::{Diagnostic, Parameter, ValueType};

/// If an expression is a field or a fixed element of another: that one, and how the step is written.
fn step(expression: &ast::Expression) -> Option<(&ast::Expression, String)> {
    match &expression.kind {
        ExpressionKind::Field(base, field) => Some((base, format!(".{}", field.text))),
        ExpressionKind::Index(base, keys) => match keys[..] {
            [ast::Expression { kind: ExpressionKind::Literal(Value::Int(position)), .. }] => {
                Some((base, format!("[{position}]")))
            }
            _ => None,
        },
        _ => None,
    }
}

/// Where a path starts, and how the rest of it is written.
fn split(path: &ast::Expression) -> (&ast::Expression, String) {
    step(path).map_or((path, String::new()), |(base, last)| {
        let (root, steps) = split(base);
        (root, steps + &last)
    })
}

/// The same path from another start.
pub(super) fn rerooted(path: &ast::Expression, root: ast::Expression) -> ast::Expression {
    let kind = match (&path.kind, step(path)) {
        (ExpressionKind::Field(base, field), _) => {
            ExpressionKind::Field(rerooted(base, root).into(), field.clone())
        }
        (ExpressionKind::Index(base, keys), Some(_)) => {
            ExpressionKind::Index(rerooted(base, root).into(), keys.clone())
        }
        _ => root.kind,
    };
    ast::Expression { kind, span: path.span }
}

impl Checker<'_> {
    /// Whether `base[...]` reads from an argument, rather than from a map.
    pub(super) fn is_field_path(&self, expression: &ast::Expression) -> bool {
        let (root, steps) = split(expression);
        let is_argument = |name| {
            self.binding(name)
                .is_some_and(|binding| matches!(binding.value.expression, Expression::Argument(_)))
        };
        steps.contains('.')
            || !steps.is_empty() && matches!(&root.kind, ExpressionKind::Name(name) if is_argument(name))
    }

    pub(super) fn field(&mut self, path: &ast::Expression) -> Check<Typed> {
        let (root, steps) = split(path);
        let root = self.expression(root)?;
        let Some(trigger) = &self.rule.trigger else {
            return Ok(self.typed(Expression::Argument(0), ValueType::Any));
        };
        let (event, keys) = (&mut self.model.events[trigger.event.index()], trigger.keys);
        let base = match root.expression {
            Expression::Argument(position) => &event.parameters[position as usize],
            Expression::Key(key) if keys.named.has(key) && event.is_declared => {
                &event.parameters[usize::from(keys.arguments[key])]
            }
            _ => {
                let error = Diagnostic::error(
                    path.span,
                    "fields are read when an event happens, so only its arguments have any",
                );
                return self.fail(error.help("store the field itself in state, in an earlier rule"));
            }
        };
        let name = SmolStr::new(format!("{}{steps}", base.name));
        let start = base
            .field
            .clone()
            .unwrap_or(ast::Expression { kind: ExpressionKind::Name(base.name.clone()), span: path.span });
        let types = &mut self.events.parameter_types[event.id.index()];
        let position =
            event.parameters.iter().position(|parameter| parameter.name == name).unwrap_or_else(|| {
                event.parameters.push(Parameter {
                    name,
                    value_type: ValueType::Any,
                    field: Some(rerooted(path, start)),
                });
                types.push(self.types.fresh(ValueType::Any));
                types.len() - 1
            });
        Ok(Typed {
            expression: Expression::Argument(position as u32),
            value_type: Type::Scalar(types[position]),
        })
    }
}
