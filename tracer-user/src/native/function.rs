//! Finds the compiled copies of a function, and where each has its arguments.

use std::collections::{BTreeMap, HashSet};

use pltrace_monitor::ast::{FunctionPattern, PatternArgument};
use pltrace_monitor::{Diagnostic, plural};

use super::ctype::CType;
use super::dwarf::{DebugInfo, Definition, FunctionIndex};
use super::image::{Address, Image, Symbol};
use super::location::Location;
use super::x86_64::{abi, entry};

/// One compiled copy of a function.
pub struct Function<'a> {
    pub entry: Address,
    pub definition: Option<Definition<'a>>,
    /// The compiler made this copy for some callers, and may have changed how it is called.
    is_specialised: bool,
}

pub struct Signature<'a> {
    pub arguments: Vec<(Location, CType<'a>)>,
    pub result: (Location, CType<'a>),
}

/// The symbols at which calls of a function enter.
pub fn entries<'i, 'a>(image: &'i Image<'a>, name: &'i str) -> impl Iterator<Item = &'i Symbol<'a>> {
    image.functions().iter().filter(move |symbol| {
        symbol.name.starts_with(name) && symbol.source_name() == name && !symbol.name.contains(".cold")
    })
}

/// Indexes the named functions, and whatever shares an address with one.
pub fn index<'a>(
    image: &Image,
    info: &'a DebugInfo<'a>,
    names: &[&str],
) -> anyhow::Result<FunctionIndex<'a>> {
    let addresses: HashSet<_> =
        names.iter().flat_map(|name| entries(image, name)).map(|symbol| symbol.address).collect();
    let aliases = image
        .functions()
        .iter()
        .filter(|symbol| addresses.contains(&symbol.address))
        .map(Symbol::source_name);
    FunctionIndex::new(info, &names.iter().copied().chain(aliases).collect(), &addresses)
}

/// Every copy of the function, or the reason why probing them would not see each call exactly once.
pub fn find<'a>(
    image: &Image,
    index: &FunctionIndex<'a>,
    pattern: &FunctionPattern,
    warnings: &mut Vec<Diagnostic>,
) -> Result<Vec<Function<'a>>, Diagnostic> {
    let (name, file) = (&*pattern.function.text, &image.name);
    let refuse =
        |reason: String, help: &str| Err(Diagnostic::error(pattern.function.span, reason).help(help));
    let mut symbols: BTreeMap<_, _> = entries(image, name).map(|symbol| (symbol.address, symbol)).collect();
    let known_as = symbols.keys().filter_map(|&address| index.at(address)?.name()).chain([name]);
    let inlined = known_as.map(|name| index.inlined_copies(name)).max().unwrap_or_default();
    if inlined > 0 || symbols.values().any(|symbol| symbol.name.contains(".part")) {
        let places = if inlined > 0 { format!("at {}", plural(inlined, "place")) } else { "in part".into() };
        let reason = format!("`{name}` is inlined {places} in {file}, where its calls cannot be seen");
        if !image.offers_to_programs(name) {
            return refuse(reason, "probe a function that calls it, or mark it `__attribute__((noinline))`");
        }
        warnings.push(
            Diagnostic::warning(pattern.function.span, reason).help("calls from other files are all seen"),
        );
        symbols.retain(|_, symbol| !symbol.name.contains('.') || symbol.name.contains('@'));
    }
    let mut functions = Vec::new();
    for (&entry, symbol) in &symbols {
        if symbol.is_indirect {
            return refuse(
                format!("`{name}` in {file} is an IFUNC, whose code is chosen at load time"),
                "probe a function that calls it",
            );
        }
        let (definition, others) =
            (index.at(entry), image.functions().iter().filter(|other| other.address == entry));
        let mut bodies = others.map(Symbol::source_name).filter(|other| index.has_body(other));
        if let Some(first) = bodies.next()
            && let Some(second) = bodies.find(|&other| other != first)
        {
            let reason = format!(
                "`{first}` and `{second}` were merged into one function in {file}, so their calls cannot be told apart"
            );
            return refuse(reason, "build with -fno-ipa-icf");
        }
        let is_renamed =
            [".isra", ".constprop", ".specialized"].iter().any(|suffix| symbol.name.contains(suffix));
        functions.push(Function {
            entry,
            definition,
            is_specialised: is_renamed || definition.is_some_and(Definition::has_own_convention),
        });
    }
    Ok(functions)
}

impl<'a> Function<'a> {
    pub fn signature(
        &self,
        image: &Image,
        info: Option<&'a DebugInfo<'a>>,
        pattern: &FunctionPattern,
    ) -> Result<Signature<'a>, Diagnostic> {
        let written = |argument: &PatternArgument| {
            argument.written_type.as_ref().map(|written| CType::parse(&written.text, info))
        };
        let declared = self
            .definition
            .map(|definition| definition.parameters(&entry::untouched(image, self.entry)))
            .unwrap_or_default();
        if let Some(extra) = pattern
            .arguments
            .get(declared.len())
            .filter(|_| self.definition.is_some_and(|definition| !definition.is_variadic()))
        {
            let types: Vec<_> = declared.iter().map(|(declared, _)| declared.to_string()).collect();
            let message = format!(
                "`{}({})` has only {}",
                pattern.function.text,
                types.join(", "),
                plural(types.len(), "parameter")
            );
            return Err(Diagnostic::error(extra.span, message));
        }
        // What comes after the last named argument cannot move it, and so needs no type.
        let needed =
            pattern.arguments.iter().rposition(|argument| argument.name.is_some()).map_or(0, |last| last + 1);
        let untyped = || self.needs_types(image, pattern);
        let mut types: Vec<_> = declared.iter().map(|(declared, _)| declared.clone()).collect();
        for argument in pattern.arguments.iter().take(needed).skip(types.len()) {
            types.push(written(argument).ok_or_else(untyped)?);
        }
        let returning = pattern.returning.as_ref();
        let result_type = match self.definition.map(Definition::result_type).or_else(|| written(returning?)) {
            Some(known) => known,
            None if returning.is_some_and(|result| result.name.is_some()) => return Err(untyped()),
            None => CType::Void,
        };

        let conventional = abi::arguments(&result_type, &types);
        let mut described = declared.into_iter().map(|(_, location)| location);
        let locations: Vec<_> =
            conventional.into_iter().map(|usual| self.location(usual, described.next().flatten())).collect();
        // A written type says how to read the value; the declared one has said where it is.
        let read_as = |declared: CType<'a>, argument: Option<&PatternArgument>| {
            argument.and_then(written).unwrap_or(declared)
        };
        let types = types
            .into_iter()
            .enumerate()
            .map(|(position, declared)| read_as(declared, pattern.arguments.get(position)));
        let may_drop_result = self
            .definition
            .is_some_and(|definition| !definition.is_external() && definition.is_optimised_by_llvm());
        let result = match self.is_specialised || may_drop_result {
            true => Location::Unavailable(
                "may have been optimised out, since the compiler knows every caller; make the function non-static",
            ),
            false => abi::result(&result_type),
        };
        Ok(Signature {
            arguments: locations.into_iter().zip(types).collect(),
            result: (result, read_as(result_type, returning)),
        })
    }

    /// Chooses between the calling convention's place for an argument and the debug information's.
    fn location(&self, usual: Location, described: Option<Location>) -> Location {
        let callers_comply = self
            .definition
            .is_none_or(|definition| definition.is_external() && !definition.is_optimised_by_llvm());
        match described {
            _ if self.is_specialised => described.unwrap_or_else(Location::optimised_out),
            Some(unavailable @ Location::Unavailable(_)) if !callers_comply => unavailable,
            // An attribute, or the optimiser, can change how a function is called without renaming it.
            Some(Location::Value(word)) if !matches!(usual, Location::Pieces(_)) => Location::Value(word),
            _ => usual,
        }
    }

    fn needs_types(&self, image: &Image, pattern: &FunctionPattern) -> Diagnostic {
        let typed = |argument: &PatternArgument| {
            let written = argument.written_type.as_ref().map_or("<type>", |written| &written.text);
            format!(
                "{written}{}{}",
                if written.ends_with('*') { "" } else { " " },
                argument.name.as_ref().map_or("_", |name| &name.text)
            )
        };
        let name = &pattern.function.text;
        let arguments: Vec<_> = pattern.arguments.iter().map(typed).collect();
        let returning = pattern
            .returning
            .as_ref()
            .map(|result| format!(" uponReturning({})", typed(result)))
            .unwrap_or_default();
        let message = match self.definition {
            Some(_) => format!("the types of `{name}`'s variable arguments are not known"),
            None => format!("{} has no debug information for `{name}`", image.name),
        };
        let help = format!(
            "give the C types, such as `int`, `char *` or `void *`, in the pattern: `{name}({}){returning}`",
            arguments.join(", ")
        );
        Diagnostic::error(pattern.function.span, message).help(help)
    }
}
