//! Maps, clocks, and what can be assigned to.

use super::types::{Type, zero};
use super::{Check, Checker, Typed};
use crate::model::{Expression, Place, Root, VariableId};
use crate::syntax::ast::{self, ExpressionKind};
use crate::{Diagnostic, Span, ValueType};

impl Checker<'_> {
    pub(super) fn index(
        &mut self,
        base: &ast::Expression,
        keys: &[ast::Expression],
        span: Span,
    ) -> Check<Typed> {
        let checked = self.expression(base)?;
        if self.is_unknown_argument(&checked) {
            return Ok(checked);
        }
        let (map, element, depth) = self.as_map(checked, base.span)?;
        let expression =
            Expression::Read { place: self.entry(map, keys, span)?, absent: zero(element, depth - 1) };
        Ok(match depth {
            1 => self.typed(expression, element),
            _ => Typed { expression, value_type: Type::Map { element, depth: depth - 1 } },
        })
    }

    /// Whether this is a parameter of a routine that is being checked on its own, and so could be a map.
    fn is_unknown_argument(&self, value: &Typed) -> bool {
        self.rule.trigger.is_none() && matches!(value.expression, Expression::Argument(_))
    }

    pub(super) fn map(&mut self, expression: &ast::Expression) -> Check<Place> {
        let checked = self.expression(expression)?;
        if self.is_unknown_argument(&checked) {
            return Ok(self.new_local().into());
        }
        Ok(self.as_map(checked, expression.span)?.0)
    }

    fn as_map(&mut self, value: Typed, span: Span) -> Check<(Place, ValueType, u32)> {
        if let (Expression::Read { place, .. }, Type::Map { element, depth }) =
            (value.expression, value.value_type)
        {
            return Ok((place, element, depth));
        }
        let message = format!("expected a map, but this is {}", value.value_type.described(&mut self.types));
        self.fail(Diagnostic::error(span, message).help("a map is declared with `[]`, as in `int[] counts;`"))
    }

    /// The entry of `map` for one key, or for the several of `m[a, b]`.
    pub(super) fn entry(&mut self, mut map: Place, keys: &[ast::Expression], span: Span) -> Check<Place> {
        let mut checked = self.each(keys.iter().enumerate(), |checker, (position, key)| {
            let (key, scalar) = checker.scalar(key)?;
            if let (Root::State(variable), false) = (map.root, matches!(key, Expression::Constant(_))) {
                let first = *checker.map_keys.entry((variable, map.keys.len(), position)).or_insert(scalar);
                checker.types.expect_alike(first, scalar);
            }
            Ok(key)
        })?;
        map.keys.push(match checked.len() {
            0 => return self.fail(Diagnostic::error(span, "the key is missing").help("write `map[key]`")),
            1 => checked.remove(0),
            _ => Expression::Tuple(checked),
        });
        Ok(map)
    }

    pub(super) fn membership(&mut self, key: &ast::Expression, map: &ast::Expression) -> Check<Expression> {
        let keys =
            if let ExpressionKind::Tuple(items) = &key.kind { items } else { std::slice::from_ref(key) };
        let map = self.map(map)?;
        self.entry(map, keys, key.span).map(Expression::Has)
    }

    pub(super) fn as_clock(&mut self, value: &Typed) -> Option<VariableId> {
        match (&value.expression, value.value_type) {
            (
                Expression::Read { place: Place { root: Root::State(variable), .. }, .. },
                Type::Scalar(scalar),
            ) => (self.types.of(scalar) == ValueType::Clock).then_some(*variable),
            _ => None,
        }
    }

    pub(super) fn clock(&mut self, expression: &ast::Expression) -> Check<VariableId> {
        let checked = self.expression(expression)?;
        if self.is_unknown_argument(&checked) {
            return Ok(VariableId { scope: self.rule.scope, index: 0 });
        }
        self.as_clock(&checked).map(Ok).unwrap_or_else(|| {
            let message =
                format!("expected a clock, but this is {}", checked.value_type.described(&mut self.types));
            self.fail(Diagnostic::error(expression.span, message).help("declare one: `state { clock c; }`"))
        })
    }

    /// The left side of an assignment.
    pub(super) fn target(&mut self, expression: &ast::Expression) -> Check<(Place, Type)> {
        let checked = self.expression(expression)?;
        let is_fixed = match &expression.kind {
            ExpressionKind::Name(name) => self.binding(name).is_some_and(|binding| !binding.is_variable),
            _ if self.is_unknown_argument(&checked) => {
                return Ok((self.new_local().into(), checked.value_type));
            }
            _ => false,
        };
        match checked.expression {
            Expression::Read { place, .. } if !is_fixed => {
                self.writing(&place, expression.span)?;
                Ok((place, checked.value_type))
            }
            _ => self.fail(
                Diagnostic::error(
                    expression.span,
                    format!("`{}` cannot be assigned to", self.sources.text(expression.span)),
                )
                .help("keys and arguments are fixed; assign to state, or to a `var`, with a name of its own"),
            ),
        }
    }
}
