//! Types and their fields.

use std::rc::Rc;

use gimli::AttributeValue;

use super::{Entry, MAX_HOPS};
use crate::native::ctype::CType;

/// A struct, a class or a union. Its fields are read when they are asked for.
#[derive(Clone, Copy)]
pub struct Record<'a>(Entry<'a>, Option<&'a str>);

pub struct Field<'a> {
    pub name: &'a str,
    pub field_type: CType<'a>,
    pub bit_offset: u64,
    /// Present for a bit-field.
    pub bit_size: Option<u64>,
}

impl<'a> Entry<'a> {
    /// The type of a variable, a parameter or a field, or the result of a function.
    pub fn value_type(self) -> CType<'a> {
        self.type_within(MAX_HOPS)
    }

    fn type_within(self, hops: usize) -> CType<'a> {
        let Some((holder, reference)) = self.inherited(gimli::DW_AT_type) else { return CType::Void };
        let described =
            holder.follow(reference).zip(hops.checked_sub(1)).and_then(|(entry, hops)| entry.as_type(hops));
        described.unwrap_or_else(|| CType::Opaque("a type that pltrace cannot read".into()))
    }

    pub(super) fn as_type(self, hops: usize) -> Option<CType<'a>> {
        let bytes = || u8::try_from(self.number(gimli::DW_AT_byte_size)?).ok();
        if let Some(in_type_unit) = self.reference(gimli::DW_AT_signature) {
            return in_type_unit.as_type(hops.checked_sub(1)?);
        }
        match self.tag() {
            gimli::DW_TAG_base_type => self.base_type(bytes()?),
            gimli::DW_TAG_typedef => match self.type_within(hops) {
                CType::Record(Record(entry, None)) if entry.name().is_none() => {
                    Some(CType::Record(Record(entry, self.name())))
                }
                other => Some(other),
            },
            gimli::DW_TAG_const_type
            | gimli::DW_TAG_volatile_type
            | gimli::DW_TAG_restrict_type
            | gimli::DW_TAG_atomic_type => Some(self.type_within(hops)),
            gimli::DW_TAG_pointer_type
            | gimli::DW_TAG_reference_type
            | gimli::DW_TAG_rvalue_reference_type => Some(self.type_within(hops).pointer()),
            gimli::DW_TAG_enumeration_type => match self.type_within(hops) {
                CType::Void => Some(CType::Int { bytes: bytes()?, is_signed: true }),
                underlying => Some(underlying),
            },
            gimli::DW_TAG_structure_type | gimli::DW_TAG_class_type | gimli::DW_TAG_union_type => {
                Some(CType::Record(Record::new(self, None)))
            }
            gimli::DW_TAG_array_type if self.own(gimli::DW_AT_GNU_vector).is_none() => {
                let length = |range: Self| {
                    range
                        .number(gimli::DW_AT_count)
                        .or_else(|| range.number(gimli::DW_AT_upper_bound)?.checked_add(1))
                };
                let lengths: Vec<_> = self.children_tagged(gimli::DW_TAG_subrange_type).map(length).collect();
                Some(lengths.into_iter().rfold(self.type_within(hops), |element, length| CType::Array {
                    element: Rc::new(element),
                    length,
                }))
            }
            gimli::DW_TAG_subroutine_type => Some(CType::Opaque("function".into())),
            _ => None,
        }
    }

    fn base_type(self, bytes: u8) -> Option<CType<'a>> {
        let AttributeValue::Encoding(encoding) = self.own(gimli::DW_AT_encoding)? else { return None };
        let is_signed = matches!(encoding, gimli::DW_ATE_signed | gimli::DW_ATE_signed_char);
        match encoding {
            _ if self.name() == Some("char") && bytes == 1 => Some(CType::Char { is_signed }),
            gimli::DW_ATE_boolean if bytes == 1 => Some(CType::Boolean),
            gimli::DW_ATE_float if bytes <= 8 || self.name() == Some("long double") => {
                Some(CType::Float { bytes })
            }
            gimli::DW_ATE_unsigned | gimli::DW_ATE_unsigned_char | gimli::DW_ATE_UTF => {
                Some(CType::Int { bytes, is_signed })
            }
            _ => is_signed.then_some(CType::Int { bytes, is_signed }),
        }
    }

    fn bit_offset(self) -> Option<u64> {
        if let Some(bits) = self.number(gimli::DW_AT_data_bit_offset) {
            return Some(bits);
        }
        let start = self
            .own(gimli::DW_AT_data_member_location)
            .map_or(Some(0), |location| location.udata_value())?
            .checked_mul(8)?;
        // Before DWARF 4, a bit-field counts from the high end of its storage unit.
        let Some(from_high_end) = self.own(gimli::DW_AT_bit_offset) else { return Some(start) };
        let unit_bits =
            self.number(gimli::DW_AT_byte_size).or_else(|| self.value_type().size())?.checked_mul(8)?;
        let from_high_end =
            from_high_end.udata_value().map(|bits| bits as i64).or(from_high_end.sdata_value())?;
        start
            .checked_add(unit_bits)?
            .checked_add_signed(from_high_end.checked_neg()?)?
            .checked_sub(self.number(gimli::DW_AT_bit_size)?)
    }
}

impl<'a> Record<'a> {
    /// An unnamed one goes by `alias`, the name of its typedef.
    pub(super) fn new(entry: Entry<'a>, alias: Option<&'a str>) -> Self {
        Self(entry, alias)
    }

    /// Whether it is Rust's `&str`.
    pub fn is_string_slice(self) -> bool {
        self.0.language() == Some(gimli::DW_LANG_Rust) && matches!(self.0.name(), Some("&str" | "&mut str"))
    }

    pub fn name(self) -> String {
        if let Some(name) =
            self.1.or(self.0.name().filter(|_| self.0.language() == Some(gimli::DW_LANG_Rust)))
        {
            return name.into();
        }
        let keyword = if self.0.tag() == gimli::DW_TAG_union_type { "union" } else { "struct" };
        self.0.name().map_or_else(|| format!("unnamed {keyword}"), |name| format!("{keyword} {name}"))
    }

    /// A unit that only points to a struct declares it, and another may define it.
    fn definition(self) -> Option<Entry<'a>> {
        if self.0.is_declaration() {
            self.0.info.record_named(self.0.name()?, Some(self.0))
        } else {
            Some(self.0)
        }
    }

    pub fn size(self) -> Option<u64> {
        self.definition()?.number(gimli::DW_AT_byte_size)
    }

    /// Whether C++ passes it by a hidden pointer, because copying or destroying it runs code.
    pub fn is_passed_by_reference(self) -> bool {
        self.is_passed_by_reference_within(MAX_HOPS)
    }

    fn is_passed_by_reference_within(self, hops: usize) -> bool {
        let (Some(definition), Some(hops)) = (self.definition(), hops.checked_sub(1)) else { return false };
        if let Some(AttributeValue::CallingConvention(convention)) =
            definition.own(gimli::DW_AT_calling_convention)
        {
            return convention == gimli::DW_CC_pass_by_reference;
        }
        let class = definition.name().and_then(|name| name.split('<').next());
        let is_own_reference = |parameter: Entry<'a>| {
            let is_reference = parameter.reference(gimli::DW_AT_type).is_some_and(|declared| {
                matches!(declared.tag(), gimli::DW_TAG_reference_type | gimli::DW_TAG_rvalue_reference_type)
            });
            is_reference
                && matches!(parameter.value_type(), CType::Pointer(target) if matches!(*target, CType::Record(record) if record.definition() == Some(definition)))
        };
        let (mut can_be_copied, mut has_deleted_copy) = (false, false);
        for child in definition.children() {
            let is_virtual = child.own(gimli::DW_AT_virtuality).is_some();
            let runs_code = match child.tag() {
                gimli::DW_TAG_subprogram => {
                    let parameters: Vec<_> = child.children_tagged(gimli::DW_TAG_formal_parameter).collect();
                    let copies = child.name() == class
                        && matches!(parameters[..], [_, other] if is_own_reference(other));
                    let is_deleted = child.own(gimli::DW_AT_deleted).is_some();
                    can_be_copied |= copies && !is_deleted;
                    has_deleted_copy |= copies && is_deleted;
                    let is_written = !is_deleted
                        && child.own(gimli::DW_AT_artificial).is_none()
                        && child.number(gimli::DW_AT_defaulted) != Some(1);
                    is_written && (copies || child.name().is_some_and(|name| name.starts_with('~')))
                }
                gimli::DW_TAG_member | gimli::DW_TAG_inheritance if !child.is_declaration() => {
                    matches!(child.value_type().innermost(), CType::Record(inner) if inner.is_passed_by_reference_within(hops))
                }
                _ => false,
            };
            if is_virtual || runs_code {
                return true;
            }
        }
        has_deleted_copy && !can_be_copied
    }

    /// With those of its unnamed members and base classes. None if no unit defines it.
    pub fn fields(self) -> Option<Vec<Field<'a>>> {
        self.fields_within(MAX_HOPS)
    }

    fn fields_within(self, hops: usize) -> Option<Vec<Field<'a>>> {
        let mut fields = Vec::new();
        let is_field = |child: &Entry| {
            matches!(child.tag(), gimli::DW_TAG_member | gimli::DW_TAG_inheritance) && !child.is_declaration()
        };
        for member in self.definition()?.children().into_iter().filter(is_field) {
            match (member.name(), member.value_type(), member.bit_offset()) {
                (Some(name), field_type, Some(bit_offset)) => {
                    fields.push(Field {
                        name,
                        field_type,
                        bit_offset,
                        bit_size: member.number(gimli::DW_AT_bit_size),
                    });
                }
                (None, CType::Record(inner), Some(start)) => {
                    let inner = inner.fields_within(hops.checked_sub(1)?)?.into_iter();
                    fields.extend(
                        inner.map(|field| Field {
                            bit_offset: field.bit_offset.saturating_add(start),
                            ..field
                        }),
                    );
                }
                _ => {}
            }
        }
        Some(fields)
    }
}
