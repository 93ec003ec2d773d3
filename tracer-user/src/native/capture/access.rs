//! Follows pointers, fields and array elements.

use pltrace_common::plan::Code;
use pltrace_monitor::ast::{Expression, Name};
use pltrace_monitor::{Diagnostic, Span, Value, quoted_list};

use super::{Operand, Scope, Text, Typed};
use crate::native::ctype::CType;
use crate::native::fetch::Fetch;
use crate::native::location::Location;

/// A struct with no more fields than this has them listed when a name is not among them.
const LISTED_FIELDS: usize = 12;

impl<'a> Scope<'a, '_, '_> {
    /// The bits of a number or a pointer, extended to a word as its type says.
    pub(super) fn word(
        &self,
        location: &Location,
        (bytes, is_signed): (u8, bool),
        span: Span,
    ) -> Typed<Fetch> {
        let raw = match location {
            Location::Value(word) => word.clone(),
            Location::Memory(address) => address.clone().load(bytes),
            Location::Pieces(pieces)
                if pieces.first().is_some_and(|(bits, _)| bits.end >= 8 * u64::from(bytes)) =>
            {
                return self.word(&pieces[0].1, (bytes, is_signed), span);
            }
            Location::Pieces(_) => return Err(self.unavailable("lies in several registers", span)),
            Location::Unavailable(reason) => return Err(self.unavailable(reason, span)),
        };
        Ok(raw.extract(0, 8 * bytes, is_signed))
    }

    pub(super) fn unavailable(&self, reason: &str, span: Span) -> Diagnostic {
        Diagnostic::error(span, format!("`{}` {reason}", self.sources.text(span)))
    }

    /// The address that an operand holds, and the type there. An array stands for its first element's.
    pub(super) fn as_pointer(&self, operand: &Operand<'a>, span: Span) -> Typed<Option<(Fetch, CType<'a>)>> {
        Ok(match operand {
            Operand::C(location, CType::Pointer(target)) => {
                Some((self.word(location, (8, false), span)?, (**target).clone()))
            }
            Operand::C(Location::Memory(address), CType::Array { element, .. }) => {
                Some((address.clone(), (**element).clone()))
            }
            Operand::Address(address) | Operand::Text(Text { address, .. }) => {
                Some((address.clone(), CType::Void))
            }
            Operand::Literal(Value::Null) => Some((Fetch::Constant(0), CType::Void)),
            _ => None,
        })
    }

    pub(super) fn pointer(&self, expression: &Expression) -> Typed<(Fetch, CType<'a>)> {
        let operand = self.operand(expression)?;
        self.as_pointer(&operand, expression.span)?
            .ok_or_else(|| self.wrong_type(expression, &operand, "a pointer"))
    }

    pub(super) fn as_text(&self, operand: &Operand<'a>, span: Span) -> Typed<Option<Text>> {
        let room = match operand {
            Operand::Text(text) => return Ok(Some(text.clone())),
            Operand::C(_, CType::Array { length, .. }) => *length,
            Operand::C(location, CType::Record(record)) if record.is_string_slice() => {
                let fields = record.fields().unwrap_or_default();
                let [address, length] = ["data_ptr", "length"].map(|name| {
                    let field = fields.iter().find(|field| field.name == name);
                    let place = field.map_or_else(Location::optimised_out, |field| {
                        part(location.clone(), field.bit_offset, None, &field.field_type)
                    });
                    self.word(&place, (8, false), span)
                });
                return Ok(Some(Text { address: address?, length: length? }));
            }
            _ => None,
        };
        let characters =
            self.as_pointer(operand, span)?.filter(|(_, target)| matches!(target, CType::Char { .. }));
        Ok(characters.map(|(address, _)| Text::terminated(address, room)))
    }

    pub(super) fn target_of(&self, pointer: &Expression) -> Typed<Operand<'a>> {
        let (address, target) = self.pointer(pointer)?;
        Ok(Operand::C(Location::Memory(address), target))
    }

    pub(super) fn address_of(&self, value: &Expression) -> Typed<Operand<'a>> {
        match self.operand(value)? {
            Operand::C(Location::Memory(address), value_type) => {
                Ok(Operand::C(Location::Value(address), value_type.pointer()))
            }
            _ => Err(self.unavailable("is not in memory, so it has no address", value.span)),
        }
    }

    /// The address `steps` elements on from a pointer.
    pub(super) fn stepped(&self, pointer: &Expression, steps: Fetch) -> Typed<(Fetch, CType<'a>)> {
        let (address, target) = self.pointer(pointer)?;
        let size = target.size().ok_or_else(|| {
            self.unavailable("points to something of unknown size; cast it first", pointer.span)
        })?;
        let distance = match steps {
            Fetch::Constant(steps) => Fetch::Constant(steps.wrapping_mul(size)),
            steps => steps.with(Code::Multiply, Fetch::Constant(size)),
        };
        Ok((address.with(Code::WrappingAdd, distance), target))
    }

    pub(super) fn element(&self, base: &Expression, index: &Expression) -> Typed<Operand<'a>> {
        if let (Operand::C(_, CType::Array { length: Some(length @ 2..), .. }), Operand::Number(position)) =
            (self.operand(base)?, self.operand(index)?)
            && !(0..length.into()).contains(&position)
        {
            return Err(self.unavailable(&format!("has only {length} elements"), base.span));
        }
        let (address, element) = self.stepped(base, self.integer(index)?.signed())?;
        Ok(Operand::C(Location::Memory(address), element))
    }

    /// `.` and `->` are alike: a pointer is followed either way.
    pub(super) fn field(&self, base: &Expression, name: &Name) -> Typed<Operand<'a>> {
        let operand = self.operand(base)?;
        let (location, base_type) = match (self.as_pointer(&operand, base.span)?, &operand) {
            (Some((address, target)), _) => (Location::Memory(address), target),
            (None, Operand::C(location, base_type)) => (location.clone(), base_type.clone()),
            _ => return Err(self.wrong_type(base, &operand, "a struct")),
        };
        let unknown = || {
            Diagnostic::error(
                name.span,
                format!("{} has no debug information that defines `{base_type}`", self.image.name),
            )
        };
        let fields = match &base_type {
            CType::Record(record) => record.fields().ok_or_else(unknown)?,
            CType::Opaque(_) => return Err(unknown().help("build it with -g, or install its debug package")),
            _ => {
                return Err(self
                    .wrong_type(base, &operand, "a struct")
                    .help("cast a pointer as in `((struct name *) p)->field`"));
            }
        };
        let Some(field) = fields.iter().find(|field| field.name == name.text) else {
            let names: Vec<_> = fields.iter().map(|field| field.name).collect();
            let mut error =
                Diagnostic::error(name.span, format!("`{base_type}` has no field `{}`", name.text));
            error.help = (1..=LISTED_FIELDS)
                .contains(&names.len())
                .then(|| format!("it has {}", quoted_list(&names, "and")));
            return Err(error.suggest(&name.text, names));
        };
        Ok(Operand::C(
            part(location, field.bit_offset, field.bit_size, &field.field_type),
            field.field_type.clone(),
        ))
    }
}

/// Where a field of a struct is.
fn part(whole: Location, start: u64, bit_size: Option<u64>, field_type: &CType) -> Location {
    let is_signed = field_type.as_integer().is_some_and(|(_, is_signed)| is_signed);
    let bits = bit_size.or(field_type.size().map(|bytes| 8 * bytes)).unwrap_or_default();
    let split = Location::Unavailable("lies across two words");
    match whole {
        Location::Memory(address) if bit_size.is_none() => Location::Memory(address.offset(start / 8)),
        Location::Memory(address) if (1..=64 - start % 8).contains(&bits) => {
            let word = address.offset(start / 8).load((start % 8 + bits).div_ceil(8) as u8);
            Location::Value(word.extract((start % 8) as u8, bits as u8, is_signed))
        }
        Location::Value(word) if bits > 0 && start + bits <= 64 => {
            Location::Value(word.extract(start as u8, bits as u8, is_signed))
        }
        Location::Pieces(pieces) => {
            let wanted = start..start + bits;
            let mut overlapping = pieces
                .into_iter()
                .filter(|(piece, _)| piece.start < wanted.end && piece.end > start)
                .peekable();
            match overlapping.next_if(|(piece, _)| piece.start <= start && piece.end >= wanted.end) {
                Some((piece, place)) => part(place, start - piece.start, bit_size, field_type),
                None if overlapping.peek().is_none_or(|(piece, _)| piece.start < start) => split,
                None => Location::Pieces(
                    overlapping
                        .map(|(piece, place)| (piece.start - start..piece.end - start, place))
                        .collect(),
                ),
            }
        }
        Location::Unavailable(_) => whole,
        _ => split,
    }
}
