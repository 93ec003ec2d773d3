//! Compiles a system-side `c { }` block against a program, and links it to that.

use std::collections::BTreeSet;

use pltrace_monitor::{Diagnostic, Span, ValueType};

use super::compile::{Builder, Typed, require_convention};
use super::declarations::Declarations;
use super::{Passing, Slot, Source, Step, Symbol};
use crate::boundary::c_block::{self, Carrier, Parameter};
use crate::native::capture::{Captured, Operand, Reading, Text};
use crate::native::ctype::CType;
use crate::native::fetch::Fetch;
use crate::native::hooks::Loadable;
use crate::native::location::Location;

const ENTRY: &str = "pltrace_block";
/// The block must not assume that the program has the compiler's C library.
const FLAGS: [&str; 8] = [
    "-shared",
    "-fPIC",
    "-nostdlib",
    "-fno-plt",
    "-fno-stack-protector",
    "-U_FORTIFY_SOURCE",
    "-Wl,-z,norelro",
    "-lgcc",
];

impl<'c, 'a: 'c> Builder<'_, 'c, 'a> {
    /// Gives the shared object, and the result unless that is a number.
    pub fn block(&mut self, text: Span) -> Typed<(Vec<u64>, Option<Captured>)> {
        let (compiler, call) = (self.compiler, self.call);
        let (sources, failed) = (compiler.spec.sources(), |error: anyhow::Error| {
            Diagnostic::error(call.span, format!("{error:#}"))
        });
        let words = BTreeSet::from_iter(c_block::words(sources.text(text)));
        let (mut types, mut parameters, mut arguments) = (Declarations::new(&words), Vec::new(), Vec::new());
        for (position, supplied) in call.supplied.iter().enumerate() {
            let name = sources.text(supplied.span);
            let own = compiler.origin_type(supplied.origin).map(|own| {
                if let CType::Array { element, .. } = own { CType::Pointer(element) } else { own }
            });
            let parameter = match own.filter(|own| Passing::of(own).is_some()) {
                Some(own @ CType::Float { .. }) => {
                    Parameter { carrier: Carrier::Real, declaration: types.declare(&own, name) }
                }
                Some(own) => Parameter { carrier: Carrier::Word, declaration: types.declare(&own, name) },
                None => Parameter::of(name, supplied.value_type)
                    .ok_or_else(|| Parameter::untyped(compiler.spec, supplied.span))?,
            };
            arguments.push((
                Source::Supplied(position),
                if parameter.carrier == Carrier::Real { Passing::Float64 } else { Passing::Untyped },
            ));
            parameters.push(parameter);
        }
        let free = words
            .iter()
            .filter(|&&word| call.supplied.iter().all(|supplied| sources.text(supplied.span) != word));
        let names =
            String::from_iter(free.filter_map(|word| self.declaration(word, sources.text(text), &mut types)));
        let source =
            c_block::function(compiler.spec, (call, text), ENTRY, &parameters, &(types.finish() + &names));
        let compiled = c_block::compile(&source, &FLAGS, compiler.run_as)
            .and_then(|(_folder, product)| Ok(std::fs::read(product)?));
        let object: Vec<u64> = bytemuck::pod_collect_to_vec(&compiled.map_err(failed)?);
        let loadable = Loadable::parse(&object).map_err(failed)?;
        for (place, name, addend) in loadable.imports().map_err(failed)? {
            let target = match compiler.function(name) {
                Some(function) => {
                    require_convention(&function)
                        .map_err(|reason| Diagnostic::error(call.span, format!("`{name}` {reason}")))?;
                    Fetch::Register(self.address_of(&function))
                }
                None => match self.global(name, call.span)? {
                    Operand::C(Location::Memory(address), _) => address,
                    _ => return Err(Diagnostic::error(call.span, format!("`{name}` has no address"))),
                },
            };
            let (address, value) = (
                Fetch::Register(self.slot(Slot::Address(Symbol::InBlock(place)))),
                Captured::Word(target.offset(addend as u64), Reading::Object),
            );
            self.steps.push(Step::Store {
                address,
                value: (Source::Computed(value), Passing::Pointer),
                change: None,
            });
        }
        let entry = self.slot(Slot::Address(Symbol::InBlock(loadable.offset_of(ENTRY).map_err(failed)?)));
        let word = Fetch::Register(self.invoke(entry, arguments));
        let result = match call.result {
            Some(ValueType::String) => Some(Captured::Text(Text::terminated(word, None))),
            Some(ValueType::Object) => Some(Captured::Word(word, Reading::Object)),
            _ => None,
        };
        Ok((object, result))
    }

    /// That of a name which the executable's own debug information has. A library's come from its headers.
    fn declaration(&self, name: &str, text: &str, types: &mut Declarations) -> Option<String> {
        let info = self.compiler.info(0)?;
        let is_free = |(start, _): (usize, &str)| {
            !text[..start].trim_end().ends_with(['.', '>']) || text[..start].trim_end().ends_with(" >")
        };
        text.match_indices(name).any(is_free).then_some(())?;
        if let Some(signature) = self
            .compiler
            .function(name)
            .filter(|function| function.file == 0)
            .and_then(|function| function.signature)
        {
            let mut parameters = Vec::from_iter(
                signature.parameters().iter().map(|parameter| types.declare(&parameter.value_type, "")),
            );
            parameters.extend((signature.is_variadic() && !parameters.is_empty()).then(|| "...".into()));
            return Some(format!(
                "extern {}; ",
                types.declare(&signature.result_type(), &format!("{name}({})", parameters.join(", ")))
            ));
        }
        match self.compiler.scope(0).name(name, Span::default()) {
            Ok(Operand::Number(constant)) => Some(format!("enum {{ {name} = {constant} }}; ")),
            Ok(Operand::C(_, value_type)) if !matches!(value_type.innermost(), CType::Opaque(_)) => {
                Some(format!("extern {}; ", types.declare(&value_type, name)))
            }
            _ => info
                .type_named(name)
                .filter(|named| {
                    matches!(named, CType::Record(_) | CType::Pointer(_)) || !name.ends_with("_t")
                })
                .map(|named| format!("typedef {}; ", types.declare(&named, name))),
        }
    }
}
