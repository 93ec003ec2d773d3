//! Where a function that has code of its own has its arguments and its result.

use std::cell::LazyCell;

use pltrace_monitor::ast::{FunctionPattern, PatternArgument};
use pltrace_monitor::{Diagnostic, plural};

use super::function::Copy;
use super::{Alternatives, Finder, Place, Spot, SpotKind};
use crate::native::calls::Passing;
use crate::native::capture::Operand;
use crate::native::ctype::CType;
use crate::native::denial::Denial;
use crate::native::dwarf::{Definition, Entry, Parameter};
use crate::native::elf::names;
use crate::native::fetch::Fetch;
use crate::native::location::Location;
use crate::native::x86_64::flow::Flow;
use crate::native::x86_64::prologue::Prologue;
use crate::native::x86_64::{abi, entry};

/// A struct argument up to this size keeps its value until the function returns.
const MAX_KEPT_STRUCT_BYTES: u64 = 4096;

const DROPPED_RESULT: Location = Location::Unavailable(
    "may have been optimised out, since the compiler knows every caller; export the function, or in C make it non-static",
);

impl<'a> Finder<'a, '_> {
    pub(super) fn out_of_line(
        &self,
        pattern: &FunctionPattern,
        copy: &Copy<'a>,
    ) -> Result<Alternatives<'a>, Diagnostic> {
        let parameters = self.parameters(pattern, copy.definition)?;
        let result_type = match (copy.definition, &pattern.returning) {
            (Some(definition), _) => definition.result_type(),
            (_, Some(result)) if result.name.is_some() => {
                self.written(result).ok_or_else(|| self.needs_types(pattern, None))?
            }
            (_, result) => result.as_ref().and_then(|result| self.written(result)).unwrap_or(CType::Void),
        };
        let is_rust = copy.definition.is_some_and(Definition::follows_rust_convention);
        let is_specialised =
            copy.symbol.has_suffix(&["isra", "constprop", "specialized", "argprom", "argelim"])
                || copy.definition.is_some_and(Definition::has_own_convention);
        let result = match copy.definition {
            _ if is_rust
                && result_type.as_integer().is_none()
                && !matches!(result_type, CType::Pointer(_) | CType::Void) =>
            {
                Location::Unavailable("has no fixed place in Rust's calling convention")
            }
            Some(definition) if !definition.is_external() && definition.is_optimised() => DROPPED_RESULT,
            _ if is_specialised => DROPPED_RESULT,
            _ => abi::result(&result_type),
        };
        let types: Vec<_> = parameters.iter().map(|parameter| parameter.value_type.clone()).collect();
        let usual = abi::arguments(&result_type, &types)
            .into_iter()
            .map(|usual| Some(usual).filter(|_| !is_rust && !is_specialised));
        let prologue = LazyCell::new(|| Prologue::of(&Flow::of(self.image, copy.entry).graph));
        let locations = parameters
            .iter()
            .zip(usual)
            .map(|(parameter, usual)| self.on_entry(copy, &parameters, parameter, usual, &prologue));
        let mut names = self.bind(pattern, &parameters, locations.collect());
        names.extend(
            pattern.returning.iter().filter_map(|argument| self.name(argument, result.clone(), &result_type)),
        );
        let denial = match copy.definition {
            _ if pattern.returning.is_some() => {
                Denial::Impossible("the call has run by the time that it returns")
            }
            Some(_) => Denial::of(&result_type, &result),
            None => Denial::Value(Passing::Untyped),
        };
        let suffix = copy.symbol.name.find('.').map_or("", |start| &copy.symbol.name[start..]);
        let description = format!("the entry of {}{suffix}", names::in_full(copy.symbol.name));
        let spot = Spot {
            address: copy.entry,
            kind: SpotKind::Entry { loops: copy.loops.clone(), denial },
            description,
        };
        Ok(vec![Place { spot, function: copy.definition, names }])
    }

    /// The declared ones, and then those that the pattern gives a type for.
    pub(super) fn parameters(
        &self,
        pattern: &FunctionPattern,
        definition: Option<Definition<'a>>,
    ) -> Result<Vec<Parameter<'a>>, Diagnostic> {
        let mut parameters = definition.map(Definition::parameters).unwrap_or_default();
        let declared: Vec<_> = parameters
            .iter()
            .filter(|parameter| !parameter.is_implicit)
            .map(|parameter| parameter.value_type.to_string())
            .collect();
        if let Some(extra) = pattern
            .arguments
            .get(declared.len())
            .filter(|_| definition.is_some_and(|definition| !definition.is_variadic()))
        {
            let message = format!(
                "`{}({})` has only {}",
                pattern.function.text,
                declared.join(", "),
                plural(declared.len(), "parameter")
            );
            return Err(Diagnostic::error(extra.span, message));
        }
        // What comes after the last named argument cannot move it, and so needs no type.
        let needed =
            pattern.arguments.iter().rposition(|argument| argument.name.is_some()).map_or(0, |last| last + 1);
        for argument in pattern.arguments.iter().take(needed).skip(declared.len()) {
            let value_type = self.written(argument).ok_or_else(|| self.needs_types(pattern, definition))?;
            parameters.push(Parameter { name: None, value_type, is_implicit: false, copy: None });
        }
        Ok(parameters)
    }

    fn written(&self, argument: &PatternArgument) -> Option<CType<'a>> {
        argument.written_type.as_ref().map(|written| CType::parse(&written.text, self.info))
    }

    /// A written type says how to read the value; the declared one has said where it is.
    fn name(
        &self,
        argument: &PatternArgument,
        location: Location,
        declared: &CType<'a>,
    ) -> Option<(String, Operand<'a>)> {
        Some((
            argument.name.as_ref()?.text.to_string(),
            Operand::C(location, self.written(argument).unwrap_or_else(|| declared.clone())),
        ))
    }

    /// Gives the pattern's arguments, and `this`, their values.
    pub(super) fn bind(
        &self,
        pattern: &FunctionPattern,
        parameters: &[Parameter<'a>],
        locations: Vec<Location>,
    ) -> Vec<(String, Operand<'a>)> {
        let mut arguments = pattern.arguments.iter();
        let bind = |(parameter, location): (&Parameter<'a>, Location)| {
            let location = if pattern.returning.is_some() {
                as_on_entry(location, &parameter.value_type)
            } else {
                location
            };
            match parameter.is_implicit {
                true => Some((
                    parameter.name.unwrap_or("this").to_owned(),
                    Operand::C(location, parameter.value_type.clone()),
                )),
                false => self.name(arguments.next()?, location, &parameter.value_type),
            }
        };
        parameters.iter().zip(locations).filter_map(bind).collect()
    }

    /// Chooses between the calling convention's place for an argument, if that holds, and the debug information's.
    fn on_entry(
        &self,
        copy: &Copy<'a>,
        all: &[Parameter<'a>],
        parameter: &Parameter<'a>,
        usual: Option<Location>,
        prologue: &LazyCell<Prologue, impl FnOnce() -> Prologue>,
    ) -> Location {
        let Some(definition) =
            copy.definition.filter(|_| parameter.copy.is_some() || parameter.name.is_some())
        else {
            return usual.unwrap_or_else(Location::optimised_out);
        };
        let at = |address| {
            parameter.copy.map_or_else(Location::optimised_out, |entry| {
                entry.location(&self.point(definition, copy.entry, address, 0))
            })
        };
        let untouched = entry::untouched(self.image, copy.entry);
        let described = Some(at(*untouched.end()))
            .filter(Location::is_available)
            .unwrap_or_else(|| at(*untouched.start()));
        // One place for the whole function says nothing of its first instructions, unless callers fill it.
        let is_too_early =
            parameter.copy.is_some_and(Entry::has_one_location) && !is_filled_by_callers(&described);
        let stored = || {
            prologue.on_entry(at(prologue.end), parameter.value_type.size()?).filter(Location::is_available)
        };
        let described =
            if is_too_early { stored().unwrap_or_else(Location::optimised_out) } else { described };
        // An optimiser changes how a function is called only to drop or split an argument, which leaves that without a place.
        let is_whole = all.iter().all(|parameter| parameter.copy.is_some_and(Entry::has_location));
        let callers_comply =
            is_too_early || is_whole || definition.is_external() && !definition.is_optimised_by_llvm();
        match (usual, described) {
            // An attribute can change it too, without renaming the function.
            (None, described)
            | (
                Some(Location::Value(_) | Location::Memory(_)),
                described @ Location::Value(Fetch::Register(_) | Fetch::Constant(_) | Fetch::Linked(_)),
            ) => described,
            (Some(_), described) if !callers_comply => described,
            (Some(usual), _) => usual,
        }
    }

    fn needs_types(&self, pattern: &FunctionPattern, definition: Option<Definition>) -> Diagnostic {
        let typed = |argument: &PatternArgument| {
            let written = argument.written_type.as_ref().map_or("<type>", |written| &written.text);
            format!(
                "{written}{}{}",
                if written.ends_with('*') { "" } else { " " },
                argument.name.as_ref().map_or("_", |name| &name.text)
            )
        };
        let (name, file) = (&pattern.function.text, &self.image.name);
        let arguments: Vec<_> = pattern.arguments.iter().map(typed).collect();
        let returning = pattern
            .returning
            .as_ref()
            .map(|result| format!(" uponReturning({})", typed(result)))
            .unwrap_or_default();
        let message = match (definition, self.info.and_then(|info| info.missing.first())) {
            (Some(_), _) => format!("the types of `{name}`'s variable arguments are not known"),
            (None, Some(missing)) => format!(
                "{file} has no debug information for `{name}`, and {missing} is missing or of another build"
            ),
            (None, None) => format!("{file} has no debug information for `{name}`"),
        };
        let help = format!(
            "build it with -g, or give the C types, such as `int`, `char *` or `void *`, in the pattern: `{name}({}){returning}`",
            arguments.join(", ")
        );
        Diagnostic::error(pattern.function.span, message).help(help)
    }
}

fn is_filled_by_callers(location: &Location) -> bool {
    match location {
        Location::Value(Fetch::Register(register)) => abi::ARGUMENT_REGISTERS.contains(register),
        Location::Value(Fetch::Vector { register, .. }) => *register < 8,
        Location::Value(fetch) => fetch.is_fixed(),
        Location::Pieces(pieces) => pieces.iter().all(|(_, piece)| is_filled_by_callers(piece)),
        _ => false,
    }
}

/// An argument as its function's return sees it. The function may overwrite one on the stack.
fn as_on_entry(location: Location, value_type: &CType) -> Location {
    let copied = match (location, value_type) {
        (Location::Memory(address), CType::Record(_)) => {
            let words = value_type.size().unwrap_or_default().min(MAX_KEPT_STRUCT_BYTES).div_ceil(8);
            Location::words((0..words).map(|word| Location::Value(address.clone().offset(8 * word).load(8))))
        }
        (location, _) => {
            location.map_whole(|word| word, value_type.size().map_or(8, |bytes| bytes.clamp(1, 8) as u8))
        }
    };
    copied.map(&mut |word| Fetch::OnEntry(Box::new(word)))
}
