//! Gives each of an event's parameters its value, in the type that the spec wants.

use pltrace_monitor::ast::{Expression, ExpressionKind, Source};
use pltrace_monitor::{Diagnostic, EventType, Parameter, Span, Value, ValueType};

use super::{Operand, Scope, Text, Typed};
use crate::native::ctype::CType;
use crate::native::fetch::Fetch;
use crate::native::location::Location;

/// All that one source of an event takes from a call.
pub struct Capture {
    pub parameters: Vec<Captured>,
    /// By parameter, its C type as it is written.
    pub types: Vec<Option<String>>,
    /// The event is dropped if this is zero.
    pub filter: Option<Fetch>,
}

pub enum Captured {
    Constant(Value),
    Word(Fetch, Reading),
    Text(Text),
    /// A string that is read when the function is entered, for the event of its return.
    EntryText(Text),
}

/// What a word means.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reading {
    Int { is_signed: bool },
    IntAsFloat { is_signed: bool },
    Boolean,
    Object,
    Float32,
    Float64,
}

impl Text {
    /// If `operand` is a string argument of a call that is returning, the string as it was on entry.
    /// The function may have changed or freed it since; `string(argument)` reads it as it is now.
    pub(super) fn on_entry(&self, operand: &Operand) -> Option<Self> {
        match (operand, &self.address) {
            (Operand::C(_, CType::Record(_)), Fetch::OnEntry(address)) => {
                let Fetch::OnEntry(length) = &self.length else { return None };
                Some(Self { address: (**address).clone(), length: (**length).clone() })
            }
            (Operand::C(..), Fetch::OnEntry(address)) => Some(Self::terminated((**address).clone(), None)),
            _ => None,
        }
    }
}

impl<'a, 's> Scope<'a, 's, '_> {
    pub fn capture(&self, event: &'s EventType, source: &Source) -> Result<Capture, Vec<Diagnostic>> {
        // A field's path starts at one of the event's parameters, not at one of the pattern's names.
        let mut of_event = Scope { names: Vec::new(), ..self.clone() };
        let (mut parameters, mut errors) = (Vec::new(), Vec::new());
        for parameter in &event.parameters {
            let bound = source
                .bindings
                .iter()
                .find(|(name, _)| name.text == parameter.name)
                .map(|(_, expression)| expression);
            let in_pattern = Expression {
                kind: ExpressionKind::Name(parameter.name.clone()),
                span: name_span(source, parameter),
            };
            let (scope, expression) = match &parameter.field {
                Some(_) if !errors.is_empty() => continue,
                Some(field) => (&of_event, field),
                None => (self, bound.unwrap_or(&in_pattern)),
            };
            let captured = scope
                .operand(expression)
                .and_then(|operand| Ok((self.convert(&operand, parameter, expression)?, operand)));
            match captured {
                Ok((captured, operand)) => {
                    parameters.push(captured);
                    of_event.names.push((parameter.name.to_string(), operand));
                }
                Err(error) => errors.push(error),
            }
        }
        let filter = source
            .filter
            .as_ref()
            .and_then(|filter| self.condition(filter).map_err(|error| errors.push(error)).ok());
        let written = |(_, operand): &(_, Operand)| match operand {
            Operand::C(_, CType::Array { element, .. }) => Some(format!("{element} *")),
            Operand::C(Location::Memory(_), record @ CType::Record(_)) => Some(format!("{record} *")),
            Operand::C(_, value_type) => Some(value_type.to_string()),
            _ => None,
        };
        let types = of_event.names.iter().map(written).collect();
        if errors.is_empty() { Ok(Capture { parameters, types, filter }) } else { Err(errors) }
    }

    pub fn convert(
        &self,
        operand: &Operand<'a>,
        parameter: &Parameter,
        expression: &Expression,
    ) -> Typed<Captured> {
        let (wanted, span) = (parameter.value_type, expression.span);
        let mismatch = || {
            self.wrong_type(
                expression,
                operand,
                &format!("{}, as the spec uses `{}`", wanted.described(), parameter.name),
            )
        };
        let constant = |value: Value| wanted.admit(value).map(Captured::Constant).ok_or_else(mismatch);
        let is_numeric = matches!(wanted, ValueType::Int | ValueType::Number | ValueType::Float);
        match operand {
            Operand::C(Location::Unavailable(reason), _) => return Err(self.unavailable(reason, span)),
            Operand::Literal(value) => return constant(value.clone()),
            Operand::Number(number) if wanted != ValueType::Boolean => {
                return constant(Value::from_wide(*number).unwrap_or_default());
            }
            Operand::C(location, CType::Float { bytes: bytes @ (4 | 8) }) => {
                let reading = if *bytes == 4 { Reading::Float32 } else { Reading::Float64 };
                let word = self.word(location, (*bytes, false), span)?;
                return wanted.admit(0.5.into()).map(|_| Captured::Word(word, reading)).ok_or_else(mismatch);
            }
            // A struct in memory is known by its address.
            Operand::C(Location::Memory(address), CType::Record(record))
                if !record.is_string_slice() && matches!(wanted, ValueType::Any | ValueType::Object) =>
            {
                return Ok(Captured::Word(address.clone(), Reading::Object));
            }
            _ => {}
        }
        if let (Some(text), ValueType::Any | ValueType::Flag | ValueType::String) =
            (self.as_text(operand, span)?, wanted)
        {
            return Ok(text.on_entry(operand).map_or(Captured::Text(text), Captured::EntryText));
        }
        if let Some((address, _)) = self
            .as_pointer(operand, span)?
            .filter(|_| !(is_numeric && matches!(operand, Operand::Address(_))))
        {
            return match wanted {
                ValueType::Any | ValueType::Flag | ValueType::Object => {
                    Ok(Captured::Word(address, Reading::Object))
                }
                ValueType::Boolean => Ok(Captured::Word(address, Reading::Boolean)),
                ValueType::String => {
                    Err(mismatch()
                        .help("read it with `string(pointer)` or `string(pointer, length)` in `where`"))
                }
                _ => {
                    Err(mismatch()
                        .help("compare a pointer with `null`, or take `address(pointer)` in `where`"))
                }
            };
        }
        let unsupported = || {
            self.wrong_type(expression, operand, "a value that an event can carry")
                .help("take the parts that you need in `where`")
        };
        let word = self.as_integer(operand, span)?.ok_or_else(unsupported)?.word;
        let is_signed = matches!(operand, Operand::C(_, value_type) if value_type.as_integer().is_some_and(|(_, is_signed)| is_signed));
        let reading = match wanted {
            ValueType::Boolean => Reading::Boolean,
            ValueType::Any | ValueType::Flag if matches!(operand, Operand::C(_, CType::Boolean)) => {
                Reading::Boolean
            }
            ValueType::Any | ValueType::Flag | ValueType::Number | ValueType::Int => {
                Reading::Int { is_signed }
            }
            ValueType::Float => Reading::IntAsFloat { is_signed },
            ValueType::Object => Reading::Object,
            ValueType::String | ValueType::Clock => return Err(mismatch()),
        };
        Ok(Captured::Word(word, reading))
    }
}

/// Where the pattern names a parameter.
fn name_span(source: &Source, parameter: &Parameter) -> Span {
    let mut names = source.pattern.arguments().filter_map(|argument| argument.name.as_ref());
    names.find(|name| name.text == parameter.name).map_or(source.span, |name| name.span)
}
