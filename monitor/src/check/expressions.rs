//! Names and operators.

use pltrace_evaluator::{Binary, Comparison, Context, Unary, Value};

use super::types::{Scalar, Type, is_numeric, type_of};
use super::{Check, Checker, Meaning, Reported, Typed};
use crate::model::{Expression, Root};
use crate::syntax::ast::{self, ExpressionKind, Infix, Prefix};
use crate::{Diagnostic, Span, ValueType};

const CONTEXT: [(&str, Context, ValueType); 4] = [
    ("$pid", Context::Pid, ValueType::Int),
    ("$tid", Context::Tid, ValueType::Int),
    ("$time", Context::Time, ValueType::Float),
    ("$point", Context::Point, ValueType::Int),
];

impl Checker<'_> {
    pub(super) fn expression(&mut self, expression: &ast::Expression) -> Check<Typed> {
        self.nested(expression.span, |checker| match checker.is_foreign(expression) {
            true => checker.ask(expression),
            false => checker.read(expression).unwrap_or_else(|| checker.own_expression(expression)),
        })
    }

    fn own_expression(
        &mut self,
        expression @ ast::Expression { kind, span }: &ast::Expression,
    ) -> Check<Typed> {
        match kind {
            ExpressionKind::Literal(value) => {
                Ok(self.typed(Expression::Constant(value.clone()), type_of(value)))
            }
            ExpressionKind::Template(parts) => {
                let parts = self.each(parts, Self::printed)?;
                Ok(self.typed(Expression::Format(parts), ValueType::String))
            }
            ExpressionKind::Name(name) => self.name(name, *span),
            ExpressionKind::Prefix(prefix, operand) => self.prefix(*prefix, operand, *span),
            ExpressionKind::Infix(operator, operands) => self.infix(*operator, operands, *span),
            ExpressionKind::Conditional(operands) => self.conditional(operands, *span),
            ExpressionKind::Field(..) => self.field(expression),
            ExpressionKind::Index(..) if self.is_field_path(expression) => self.field(expression),
            ExpressionKind::Index(base, keys) => self.index(base, keys, *span),
            ExpressionKind::Call(name, arguments) => self.call(name, arguments, *span),
            ExpressionKind::Tuple(items) => {
                let items = self.each(items, |checker, item| Ok(checker.scalar(item)?.0))?;
                Ok(self.typed(Expression::Tuple(items), ValueType::Any))
            }
            ExpressionKind::MethodCall(_, method, _) => self.fail(
                Diagnostic::error(method.span, "only a system-side body can call the program's methods")
                    .help("put it in a condition or an action inside `systemSide { }`"),
            ),
            ExpressionKind::Cast(..) => self.fail(
                Diagnostic::error(*span, "C casts belong in `where` and `when`")
                    .help("convert with `int(x)` or `float(x)`"),
            ),
        }
    }

    /// An expression that is neither a map nor a clock.
    pub(super) fn scalar(&mut self, expression: &ast::Expression) -> Check<(Expression, Scalar)> {
        let typed = self.expression(expression)?;
        let help = match typed.value_type {
            Type::Scalar(scalar) if self.types.of(scalar) != ValueType::Clock => {
                return Ok((typed.expression, scalar));
            }
            Type::Scalar(_) => "read a clock with `elapsed(clock)`",
            Type::Map { .. } => "use `map[key]`, `key in map` or `size(map)`",
        };
        let message =
            format!("expected a single value, but this is {}", typed.value_type.described(&mut self.types));
        self.fail(Diagnostic::error(expression.span, message).help(help))
    }

    /// A part of a message, which may be a whole map.
    pub(super) fn printed(&mut self, expression: &ast::Expression) -> Check<Expression> {
        let typed = self.expression(expression)?;
        Ok(match self.as_clock(&typed) {
            Some(clock) => Expression::Elapsed(clock),
            None => typed.expression,
        })
    }

    pub(super) fn of_type(
        &mut self,
        expression: &ast::Expression,
        wanted: ValueType,
    ) -> Check<(Expression, Scalar)> {
        let (checked, scalar) = self.scalar(expression)?;
        self.require(scalar, wanted, expression.span)?;
        Ok((checked, scalar))
    }

    pub(super) fn require(&mut self, scalar: Scalar, wanted: ValueType, span: Span) -> Check<()> {
        if self.types.narrow(scalar, wanted) {
            return Ok(());
        }
        let found = self.types.of(scalar);
        let help = match (wanted, found) {
            (ValueType::Flag | ValueType::Boolean, _) => {
                "compare it with something, as in `x != 0` or `s != \"\"`"
            }
            (ValueType::Int, ValueType::Float) => {
                "times are floats too; use a `float`, or round with `int(x)`"
            }
            (ValueType::String, _) => "make a string of it with `\"\" + x`",
            _ => "use another value, or change the declared type",
        };
        let message = format!("expected {}, but this is {}", wanted.described(), found.described());
        self.fail(Diagnostic::error(span, message).help(help))
    }

    pub(super) fn condition(&mut self, expression: &ast::Expression) -> Check<Expression> {
        Ok(self.of_type(expression, ValueType::Flag)?.0)
    }

    pub(super) fn comparable(&mut self, left: Scalar, right: Scalar, span: Span) -> Check<()> {
        if self.types.relate(left, right) {
            return Ok(());
        }
        let (left, right) = (self.types.of(left), self.types.of(right));
        let error =
            Diagnostic::error(span, format!("{} and {} never match", left.described(), right.described()));
        let has_object = left == ValueType::Object || right == ValueType::Object;
        self.fail(
            error
                .help("use values of one type")
                .help_if(has_object, "an object equals only an object or `null`"),
        )
    }

    fn name(&mut self, name: &str, span: Span) -> Check<Typed> {
        if let Some(binding) = self.binding(name) {
            return Ok(binding.value.clone());
        }
        match self.meaning(name) {
            Some(Meaning::Key(key)) => {
                let value_type = Type::Scalar(self.scopes[self.frame.scope].key_types[key]);
                Ok(Typed { expression: Expression::Key(key), value_type })
            }
            Some(Meaning::Variable(variable, value_type)) => {
                Ok(Typed { expression: Expression::read(Root::State(variable)), value_type })
            }
            Some(Meaning::Routine(routine)) => self.expand_condition(routine, None, span),
            Some(Meaning::Broken) => Err(Reported),
            None => match CONTEXT.iter().find(|(known, ..)| *known == name) {
                Some(&(_, context, value_type)) => Ok(self.typed(Expression::Context(context), value_type)),
                None => {
                    let error = Diagnostic::error(span, format!("`{name}` is not declared"))
                        .help("declare it in `state`, or name it among the event's arguments")
                        .suggest(
                            name,
                            self.visible_names()
                                .chain(CONTEXT.map(|(name, ..)| name))
                                .chain(["true", "false"]),
                        );
                    self.fail_unknown(name, error)
                }
            },
        }
    }

    fn prefix(&mut self, prefix: Prefix, operand: &ast::Expression, span: Span) -> Check<Typed> {
        match prefix {
            Prefix::Not => {
                let operand = self.condition(operand)?;
                Ok(self.typed(Expression::Not(Box::new(operand)), ValueType::Boolean))
            }
            Prefix::Negate => self.numeric(Unary::Negate, operand, ValueType::Number),
            Prefix::BitNot => self.numeric(Unary::BitNot, operand, ValueType::Int),
            Prefix::Dereference | Prefix::AddressOf => self.fail(
                Diagnostic::error(span, "a rule cannot follow a pointer")
                    .help("capture the value in the event: `where { name := *pointer; }`"),
            ),
        }
    }

    /// An operator whose result has the type of its operand.
    pub(super) fn numeric(
        &mut self,
        operator: Unary,
        operand: &ast::Expression,
        wanted: ValueType,
    ) -> Check<Typed> {
        let (operand, scalar) = self.of_type(operand, wanted)?;
        Ok(Typed { expression: unary(operator, operand), value_type: Type::Scalar(scalar) })
    }

    fn infix(&mut self, operator: Infix, operands: &[ast::Expression; 2], span: Span) -> Check<Typed> {
        let [left, right] = operands;
        let condition = match operator {
            Infix::Arithmetic(operator) => return self.arithmetic(operator, left, right),
            Infix::In => self.membership(left, right)?,
            Infix::Compare(comparison) => {
                let (left, right) = (self.scalar(left), self.scalar(right));
                let ((left, left_type), (right, right_type)) = (left?, right?);
                self.comparable(left_type, right_type, span)?;
                if !matches!(comparison, Comparison::Equal | Comparison::NotEqual) {
                    self.number_or_string(left_type, operands[0].span)?;
                }
                Expression::Compare(comparison, Box::new([left, right]))
            }
            Infix::And | Infix::Or => {
                let operands = self.each(operands, Self::condition)?.into_iter();
                let flat = operands.flat_map(|operand| match (operator, operand) {
                    (Infix::And, Expression::All(inner)) | (Infix::Or, Expression::Any(inner)) => inner,
                    (_, operand) => vec![operand],
                });
                if operator == Infix::And {
                    Expression::All(flat.collect())
                } else {
                    Expression::Any(flat.collect())
                }
            }
        };
        Ok(self.typed(condition, ValueType::Boolean))
    }

    fn number_or_string(&mut self, scalar: Scalar, span: Span) -> Check<()> {
        match self.types.of(scalar) {
            ValueType::Any => self.types.expect_number(scalar),
            ValueType::String => {}
            _ => self.require(scalar, ValueType::Number, span)?,
        }
        Ok(())
    }

    pub(super) fn arithmetic(
        &mut self,
        operator: Binary,
        left: &ast::Expression,
        right: &ast::Expression,
    ) -> Check<Typed> {
        let spans = [left.span, right.span];
        let (left, right) = (self.scalar(left), self.scalar(right));
        let ((left, left_type), (right, right_type)) = (left?, right?);
        let (scalars, found) =
            ([left_type, right_type], [self.types.of(left_type), self.types.of(right_type)]);
        let expression = binary(operator, left, right);
        let wanted = match operator {
            Binary::Add if found.contains(&ValueType::String) => {
                return Ok(self.typed(expression, ValueType::String));
            }
            Binary::Add if found == [ValueType::Any; 2] => {
                self.types.unify(left_type, right_type);
                self.types.expect_number(left_type);
                return Ok(Typed { expression, value_type: Type::Scalar(left_type) });
            }
            Binary::BitAnd | Binary::BitOr | Binary::BitXor | Binary::ShiftLeft | Binary::ShiftRight => {
                ValueType::Int
            }
            _ => ValueType::Number,
        };
        self.each(scalars.into_iter().zip(spans), |checker, (scalar, span)| {
            checker.require(scalar, wanted, span)
        })?;
        Ok(Typed { expression, value_type: Type::Scalar(self.wider(left_type, right_type)) })
    }

    /// The type of two numbers combined. If it must later be an int, so must an operand whose type is open.
    fn wider(&mut self, left: Scalar, right: Scalar) -> Scalar {
        match (self.types.of(left), self.types.of(right)) {
            (ValueType::Float, _) | (_, ValueType::Int) => left,
            (_, ValueType::Float) | (ValueType::Int, _) => right,
            _ => {
                self.types.unify(left, right);
                left
            }
        }
    }

    fn conditional(
        &mut self,
        [condition, then, otherwise]: &[ast::Expression; 3],
        span: Span,
    ) -> Check<Typed> {
        let (condition, then, otherwise) =
            (self.condition(condition), self.scalar(then), self.scalar(otherwise));
        let (condition, (then, then_type), (otherwise, otherwise_type)) = (condition?, then?, otherwise?);
        self.comparable(then_type, otherwise_type, span)?;
        let scalar = if is_numeric(self.types.of(then_type)) {
            self.wider(then_type, otherwise_type)
        } else {
            then_type
        };
        let mut chosen = Expression::Conditional(Box::new([condition, then, otherwise]));
        if self.types.of(scalar) == ValueType::Float {
            chosen = unary(Unary::ToFloat, chosen);
        }
        Ok(Typed { expression: chosen, value_type: Type::Scalar(scalar) })
    }

    /// Checks a value that is stored in, or passed as, something of type `target`.
    pub(super) fn assigned(&mut self, target: Type, value: &ast::Expression) -> Check<Expression> {
        let Type::Scalar(scalar) = target else {
            let typed = self.expression(value)?;
            let (wanted, found) =
                (target.described(&mut self.types), typed.value_type.described(&mut self.types));
            if wanted == found {
                return Ok(typed.expression);
            }
            let error = Diagnostic::error(value.span, format!("expected {wanted}, but this is {found}"));
            return self.fail(error.help("to set one entry, write `map[key] := value`"));
        };
        let (checked, found) = self.scalar(value)?;
        self.converted(scalar, checked, found, value.span)
    }

    pub(super) fn converted(
        &mut self,
        target: Scalar,
        value: Expression,
        found: Scalar,
        span: Span,
    ) -> Check<Expression> {
        match self.types.of(target) {
            wanted @ (ValueType::Int | ValueType::Float | ValueType::Boolean)
                if matches!(value, Expression::Constant(Value::Null)) =>
            {
                self.fail(
                    Diagnostic::error(span, format!("{} cannot be null", wanted.described()))
                        .help("use 0 or `false`"),
                )
            }
            ValueType::Clock => self.fail(
                Diagnostic::error(span, "a clock cannot be set").help("use `reset(clock)` or `stop(clock)`"),
            ),
            ValueType::Float => {
                self.require(found, ValueType::Number, span).map(|()| unary(Unary::ToFloat, value))
            }
            ValueType::Any | ValueType::Flag | ValueType::Number => {
                self.comparable(target, found, span).map(|()| value)
            }
            wanted => self.require(found, wanted, span).map(|()| value),
        }
    }
}

/// Constants are folded, so that `-1` and `2 * 30s` can stand where a literal must.
pub(super) fn unary(operator: Unary, operand: Expression) -> Expression {
    let folded = if let Expression::Constant(value) = &operand { operator.apply(value).ok() } else { None };
    folded.map_or_else(|| Expression::Unary(operator, Box::new(operand)), Expression::Constant)
}

pub(super) fn binary(operator: Binary, left: Expression, right: Expression) -> Expression {
    let folded = match (&left, &right) {
        (Expression::Constant(left), Expression::Constant(right)) => operator.apply(left, right).ok(),
        _ => None,
    };
    folded.map_or_else(|| Expression::Binary(operator, Box::new([left, right])), Expression::Constant)
}
