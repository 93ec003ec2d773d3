//! Types the expressions of `where` and `when` against a function, and turns them into fetches.

mod access;
mod operators;
mod parameters;

use pltrace_common::plan::{Code, MAX_STRING_BYTES};
use pltrace_monitor::ast::{Expression, ExpressionKind, Name, Prefix};
use pltrace_monitor::{Diagnostic, Span, Value};

pub use self::parameters::{Capture, Captured, Reading};
use super::ctype::CType;
use super::dwarf::{DebugInfo, Definition, Global};
use super::elf::{Address, Image};
use super::fetch::Fetch;
use super::location::Location;

/// What an expression stands for.
#[derive(Clone)]
pub enum Operand<'a> {
    C(Location, CType<'a>),
    /// A whole number in the spec, which has no C type yet.
    Number(i128),
    /// Any other literal.
    Literal(Value),
    Text(Text),
    /// `address(pointer)`: never a string, and an int if the spec wants one.
    Address(Fetch),
}

/// Bytes in the target. A null address is no string at all.
#[derive(Clone, Debug, PartialEq)]
pub struct Text {
    pub address: Fetch,
    pub length: Fetch,
}

impl Text {
    /// A C string, which may fill an array of `room` bytes with no NUL after it.
    pub fn terminated(address: Fetch, room: Option<u64>) -> Self {
        // An array of one or no elements is the old way to write one that runs past the end of its struct.
        let limit = room.filter(|&room| room > 1).unwrap_or(u64::MAX).min(MAX_STRING_BYTES + 1);
        Self { length: address.clone().unary(Code::Measure, 0, limit), address }
    }
}

/// The type of a global that only a symbol tells of.
pub const UNTYPED: &str = "a variable without debug information, which needs a cast";

type Typed<T> = Result<T, Diagnostic>;

#[derive(Clone)]
pub struct Scope<'a, 's, 'i> {
    pub image: &'s Image<'i>,
    pub debug_info: Option<&'a DebugInfo<'a>>,
    pub function: Option<Definition<'a>>,
    pub sources: &'s pltrace_monitor::Sources,
    pub names: Vec<(String, Operand<'a>)>,
}

impl<'a> Scope<'a, '_, '_> {
    pub fn operand(&self, Expression { kind, span }: &Expression) -> Typed<Operand<'a>> {
        match kind {
            ExpressionKind::Literal(value) => {
                Ok(value.as_int().map_or_else(|| Operand::Literal(value.clone()), Operand::Number))
            }
            ExpressionKind::Name(name) => self.name(name, *span),
            ExpressionKind::Field(base, field) => self.field(base, field),
            ExpressionKind::Index(base, keys) if keys.len() == 1 => self.element(base, &keys[0]),
            ExpressionKind::Prefix(Prefix::Dereference, pointer) => self.target_of(pointer),
            ExpressionKind::Prefix(Prefix::AddressOf, value) => self.address_of(value),
            ExpressionKind::Prefix(prefix, operand) => self.prefix(*prefix, operand),
            ExpressionKind::Infix(operator, operands) => self.infix(*operator, operands, *span),
            ExpressionKind::Conditional(operands) => self.conditional(operands, *span),
            ExpressionKind::Cast(target, value) => self.cast(target, value),
            ExpressionKind::Call(name, arguments) => self.call(name, arguments, *span),
            _ => Err(not_in_kernel(*span)),
        }
    }

    pub fn name(&self, name: &str, span: Span) -> Typed<Operand<'a>> {
        if let Some((_, operand)) = self.names.iter().find(|(known, _)| *known == name) {
            return Ok(operand.clone());
        }
        if let Some(half) = ["$tid", "$pid"].iter().position(|&known| known == name) {
            return Ok(number(Fetch::Thread.extract(32 * half as u8, 32, false), true));
        }
        match self.debug_info.and_then(|info| info.global(name, self.function.map(|function| function.0))) {
            Some(Global::Constant(constant)) => Ok(Operand::Number(constant)),
            Some(Global::Variable { address, value_type }) => Ok(self.variable(address, value_type)),
            Some(Global::Ambiguous) => Err(Diagnostic::error(
                span,
                format!("several files of {} have a `{name}` of their own", self.image.name),
            )),
            None if let Some(address) = self.image.variable(name) => {
                Ok(self.variable(address, CType::Opaque(UNTYPED.into())))
            }
            None => Err(Diagnostic::error(
                span,
                format!(
                    "`{name}` is neither in the pattern nor a global or an enumerator of {}",
                    self.image.name
                ),
            )
            .help("only an `at` pattern sees locals; thread-locals cannot be read, and macros leave no trace")
            .suggest(name, self.names.iter().map(|(name, _)| &**name).chain(["$pid", "$tid"]))),
        }
    }

    fn variable(&self, address: Address, value_type: CType<'a>) -> Operand<'a> {
        let indirect = self.image.indirect_address(address).map(|entry| Fetch::Linked(entry).load(8));
        Operand::C(Location::Memory(indirect.unwrap_or(Fetch::Linked(address))), value_type)
    }

    fn call(&self, name: &Name, arguments: &[Expression], span: Span) -> Typed<Operand<'a>> {
        match (&*name.text, arguments) {
            ("address", [pointer]) => Ok(Operand::Address(self.pointer(pointer)?.0)),
            ("string", [pointer]) => Ok(Operand::Text(Text::terminated(self.pointer(pointer)?.0, None))),
            ("string", [pointer, length]) => Ok(Operand::Text(Text {
                address: self.pointer(pointer)?.0,
                length: self.integer(length)?.word,
            })),
            ("startsWith", [text, prefix]) => self.starts_with(text, prefix),
            _ => Err(not_in_kernel(span)),
        }
    }

    fn cast(&self, target: &Name, value: &Expression) -> Typed<Operand<'a>> {
        let target_type = CType::parse(&target.text, self.debug_info);
        if let Operand::C(location, CType::Opaque(name)) = self.operand(value)?
            && name == UNTYPED
        {
            return Ok(Operand::C(location, target_type));
        }
        let word = self
            .pointer(value)
            .map(|(address, _)| address)
            .or_else(|_| self.integer(value).map(|integer| integer.word))?;
        match target_type {
            CType::Boolean => Ok(boolean(word.negated().negated())),
            CType::Pointer(_) | CType::Int { bytes: ..=8, .. } | CType::Char { .. } => {
                Ok(Operand::C(Location::Value(word), target_type))
            }
            _ => Err(Diagnostic::error(target.span, format!("cannot cast to `{}`", target.text))
                .help("cast to an integer or a pointer")),
        }
    }

    fn wrong_type(&self, expression: &Expression, operand: &Operand, wanted: &str) -> Diagnostic {
        let found = match operand {
            Operand::C(_, CType::Opaque(name)) if name == UNTYPED => name.clone(),
            Operand::C(_, found) => format!("`{found}`"),
            Operand::Number(_) => "a number".into(),
            Operand::Literal(value) => format!("a {} literal", value.type_name()),
            Operand::Text(_) => "a string".into(),
            Operand::Address(_) => "an address".into(),
        };
        Diagnostic::error(
            expression.span,
            format!("`{}` is {found}, not {wanted}", self.sources.text(expression.span)),
        )
    }
}

fn not_in_kernel(span: Span) -> Diagnostic {
    Diagnostic::error(span, "this cannot be computed where the event happens")
        .help("make its operands parameters of the event, and use it in a rule")
}

fn number<'a>(word: Fetch, is_signed: bool) -> Operand<'a> {
    Operand::C(Location::Value(word), CType::Int { bytes: 8, is_signed })
}

fn boolean<'a>(word: Fetch) -> Operand<'a> {
    Operand::C(Location::Value(word), CType::Boolean)
}
