//! Arithmetic and comparisons in the kernel, with the language's exact integers rather than C's.

use pltrace_common::plan::Code;
use pltrace_monitor::ast::{Expression, ExpressionKind, Infix, Prefix};
use pltrace_monitor::{Binary, Comparison, Diagnostic, Span, Value};

use super::{Operand, Scope, Text, Typed, boolean, not_in_kernel, number};
use crate::native::ctype::CType;
use crate::native::fetch::Fetch;
use crate::native::location::Location;

/// The longest string literal that the kernel compares with.
const MAX_LITERAL_BYTES: usize = 256;

pub(super) struct Integer {
    pub word: Fetch,
    may_be_negative: bool,
    /// Its top bit may be part of its size, rather than a sign.
    may_be_large: bool,
}

impl Integer {
    /// As an operand of signed arithmetic. A number too large for that makes the result unreadable.
    pub fn signed(self) -> Fetch {
        if self.may_be_large { self.word.unary(Code::RequireSigned, 0, 0) } else { self.word }
    }

    fn is_negative(&self) -> Fetch {
        self.word.clone().with(Code::LessSigned, Fetch::Constant(0))
    }
}

impl<'a> Scope<'a, '_, '_> {
    pub(super) fn as_integer(&self, operand: &Operand<'a>, span: Span) -> Typed<Option<Integer>> {
        let constant = |value: i128| Integer {
            word: Fetch::Constant(value as u64),
            may_be_negative: value < 0,
            may_be_large: value > i64::MAX.into(),
        };
        Ok(match operand {
            Operand::Number(value) => Some(constant(*value)),
            Operand::Literal(Value::Boolean(value)) => Some(constant((*value).into())),
            Operand::Address(address) => {
                Some(Integer { word: address.clone(), may_be_negative: false, may_be_large: true })
            }
            Operand::C(location, value_type) => match value_type.as_integer() {
                Some(shape @ (bytes, is_signed)) => Some(Integer {
                    word: self.word(location, shape, span)?,
                    may_be_negative: is_signed,
                    may_be_large: bytes == 8 && !is_signed,
                }),
                None => None,
            },
            _ => None,
        })
    }

    pub(super) fn integer(&self, expression: &Expression) -> Typed<Integer> {
        let operand = self.operand(expression)?;
        let mut error = self.wrong_type(expression, &operand, "an integer");
        if matches!(
            operand,
            Operand::C(_, CType::Float { .. }) | Operand::Literal(Value::Float(_) | Value::Time(_))
        ) {
            error = error.help("the kernel has no floating point, so compute this in a rule");
        }
        self.as_integer(&operand, expression.span)?.ok_or(error)
    }

    /// A word that is zero if the expression is false.
    pub(super) fn condition(&self, expression: &Expression) -> Typed<Fetch> {
        match self.as_pointer(&self.operand(expression)?, expression.span)? {
            Some((address, _)) => Ok(address),
            None => Ok(self.integer(expression)?.word),
        }
    }

    pub(super) fn prefix(&self, prefix: Prefix, operand: &Expression) -> Typed<Operand<'a>> {
        let (operator, left) = match prefix {
            Prefix::Not => return Ok(boolean(self.condition(operand)?.negated())),
            Prefix::Negate => (Binary::Subtract, 0),
            _ => (Binary::BitXor, -1),
        };
        let left = Expression { kind: ExpressionKind::Literal(left.into()), span: operand.span };
        self.arithmetic(operator, &left, operand, operand.span)
    }

    pub(super) fn infix(
        &self,
        operator: Infix,
        [left, right]: &[Expression; 2],
        span: Span,
    ) -> Typed<Operand<'a>> {
        let truth = |expression| self.condition(expression).map(|word| word.negated().negated());
        match operator {
            Infix::And => Ok(boolean(self.condition(left)?.choose(truth(right)?, Fetch::Constant(0)))),
            Infix::Or => Ok(boolean(self.condition(left)?.choose(Fetch::Constant(1), truth(right)?))),
            Infix::Compare(comparison) => self.compare(comparison, left, right).map(boolean),
            Infix::Arithmetic(operator) => self.arithmetic(operator, left, right, span),
            Infix::In => Err(not_in_kernel(span)),
        }
    }

    fn arithmetic(
        &self,
        operator: Binary,
        left: &Expression,
        right: &Expression,
        span: Span,
    ) -> Typed<Operand<'a>> {
        match (self.operand(left)?, self.operand(right)?) {
            (Operand::Number(left), Operand::Number(right)) => {
                let [left, right] = [left, right].map(|number| Value::from_wide(number).unwrap_or_default());
                let result = operator
                    .apply(&left, &right)
                    .map_err(|fault| Diagnostic::error(span, format!("this has no value: {fault}")))?;
                return Ok(Operand::Number(result.as_int().unwrap_or_default()));
            }
            (Operand::C(_, CType::Pointer(_) | CType::Array { .. }), _)
                if matches!(operator, Binary::Add | Binary::Subtract) =>
            {
                let steps = self.integer(right)?.signed();
                let (address, target) = self.stepped(
                    left,
                    if operator == Binary::Add {
                        steps
                    } else {
                        Fetch::Constant(0).with(Code::Subtract, steps)
                    },
                )?;
                return Ok(Operand::C(Location::Value(address), target.pointer()));
            }
            _ => {}
        }
        let (left, right) = (self.integer(left)?, self.integer(right)?);
        let (any_negative, all_negative) =
            (left.may_be_negative || right.may_be_negative, left.may_be_negative && right.may_be_negative);
        let (code, is_unsigned) = match operator {
            Binary::BitAnd => (Code::And, !all_negative),
            Binary::BitOr => (Code::Or, !any_negative),
            Binary::BitXor => (Code::Xor, !any_negative),
            Binary::ShiftRight if left.may_be_negative => (Code::ShiftRightSigned, false),
            Binary::ShiftRight => (Code::ShiftRightUnsigned, true),
            Binary::ShiftLeft => (Code::ShiftLeft, false),
            Binary::Add => (Code::Add, false),
            Binary::Subtract => (Code::Subtract, false),
            Binary::Multiply => (Code::Multiply, false),
            Binary::Divide => (Code::Divide, false),
            Binary::Remainder => (Code::Remainder, false),
            _ => return Err(not_in_kernel(span)),
        };
        let (left, right) =
            if is_unsigned { (left.word, right.word) } else { (left.signed(), right.signed()) };
        Ok(number(left.with(code, right), !is_unsigned))
    }

    fn compare(&self, comparison: Comparison, left: &Expression, right: &Expression) -> Typed<Fetch> {
        let is_equality = matches!(comparison, Comparison::Equal | Comparison::NotEqual);
        let holds = match (self.operand(left)?, self.operand(right)?) {
            (_, Operand::Literal(Value::Text(literal))) if is_equality => {
                self.has_text(left, &literal, true, right.span)?
            }
            (Operand::Literal(Value::Text(literal)), _) if is_equality => {
                self.has_text(right, &literal, true, left.span)?
            }
            (first, second)
                if self.as_text(&first, left.span)?.and(self.as_text(&second, right.span)?).is_some() =>
            {
                return Err(not_in_kernel(right.span).help(
                    "compare two strings in a rule, or their pointers with `address(a) == address(b)`",
                ));
            }
            _ => {
                let (left, right) = (self.comparable(left)?, self.comparable(right)?);
                match comparison {
                    Comparison::Equal | Comparison::NotEqual => ordered(Code::Equal, left, right),
                    Comparison::Less | Comparison::GreaterOrEqual => ordered(Code::LessSigned, left, right),
                    Comparison::Greater | Comparison::LessOrEqual => ordered(Code::LessSigned, right, left),
                }
            }
        };
        Ok(if matches!(comparison, Comparison::Equal | Comparison::Less | Comparison::Greater) {
            holds
        } else {
            holds.negated()
        })
    }

    fn comparable(&self, expression: &Expression) -> Typed<Integer> {
        match self.as_pointer(&self.operand(expression)?, expression.span)? {
            Some((word, _)) => Ok(Integer { word, may_be_negative: false, may_be_large: true }),
            None => self.integer(expression),
        }
    }

    pub(super) fn starts_with(&self, text: &Expression, prefix: &Expression) -> Typed<Operand<'a>> {
        match self.operand(prefix)? {
            Operand::Literal(Value::Text(literal)) => {
                self.has_text(text, &literal, false, prefix.span).map(boolean)
            }
            other => Err(self.wrong_type(prefix, &other, "a string literal")),
        }
    }

    /// Whether a string is `literal`, or with `is_whole` false, starts with it.
    fn has_text(&self, expression: &Expression, literal: &str, is_whole: bool, span: Span) -> Typed<Fetch> {
        if literal.len() > MAX_LITERAL_BYTES {
            return Err(Diagnostic::error(
                span,
                format!("the kernel compares at most {MAX_LITERAL_BYTES} bytes"),
            )
            .help("compare this in a rule"));
        }
        let operand = self.operand(expression)?;
        let text = self
            .as_text(&operand, expression.span)?
            .ok_or_else(|| self.wrong_type(expression, &operand, "a string"))?;
        let (Text { address, length }, is_argument) =
            text.on_entry(&operand).map_or((text, false), |original| (original, true));
        let wanted = Fetch::Constant(literal.len() as u64);
        let length = match length {
            // One byte past the literal is enough to tell.
            Fetch::Unary(Code::Measure, start, _, limit) => {
                start.unary(Code::Measure, 0, limit.min(literal.len() as u64 + 1))
            }
            given => given,
        };
        let fits = if is_whole {
            length.with(Code::Equal, wanted)
        } else {
            length.with(Code::LessUnsigned, wanted).negated()
        };
        let chunk_matches = |(chunk, position): (&[u8], u64)| {
            let word = chunk.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
            address
                .clone()
                .offset(8 * position)
                .load(chunk.len() as u8)
                .with(Code::Equal, Fetch::Constant(word))
        };
        let tests = [fits].into_iter().chain(literal.as_bytes().chunks(8).zip(0..).map(chunk_matches));
        let all = tests.fold(address.clone(), |so_far, test| so_far.choose(test, Fetch::Constant(0)));
        Ok(if is_argument { Fetch::OnEntry(Box::new(all)) } else { all })
    }

    pub(super) fn conditional(
        &self,
        [condition, then, otherwise]: &[Expression; 3],
        span: Span,
    ) -> Typed<Operand<'a>> {
        let condition = self.condition(condition)?;
        let (first, second) = (self.operand(then)?, self.operand(otherwise)?);
        if let (Some((then, then_type)), Some((otherwise, otherwise_type))) =
            (self.as_pointer(&first, span)?, self.as_pointer(&second, span)?)
        {
            if matches!((&first, &second), (Operand::Text(_), _) | (_, Operand::Text(_))) {
                return Err(not_in_kernel(span)
                    .help("choose the pointer and the length, as in `string(c ? p : q, c ? m : n)`"));
            }
            let target = if matches!(then_type, CType::Void) { otherwise_type } else { then_type };
            return Ok(Operand::C(Location::Value(condition.choose(then, otherwise)), target.pointer()));
        }
        let (then, otherwise) = (self.integer(then)?, self.integer(otherwise)?);
        let is_signed = then.may_be_negative || otherwise.may_be_negative;
        let (then, otherwise) =
            if is_signed { (then.signed(), otherwise.signed()) } else { (then.word, otherwise.word) };
        Ok(number(condition.choose(then, otherwise), is_signed))
    }
}

/// Applies [`Code::Equal`] or [`Code::LessSigned`] to the numbers' values, whatever their signedness.
fn ordered(code: Code, left: Integer, right: Integer) -> Fetch {
    let unsigned_code = if code == Code::Equal { code } else { Code::LessUnsigned };
    let unsigned = left.word.clone().with(unsigned_code, right.word.clone());
    match (left.may_be_large || right.may_be_large, left.may_be_negative, right.may_be_negative) {
        (false, ..) => left.word.with(code, right.word),
        (true, true, _) => left.is_negative().choose(Fetch::Constant((code != Code::Equal).into()), unsigned),
        (true, _, true) => right.is_negative().choose(Fetch::Constant(0), unsigned),
        _ => unsigned,
    }
}
