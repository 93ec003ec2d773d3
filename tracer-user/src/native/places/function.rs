//! Finds every compiled copy of a function, so that each call in the source passes exactly one.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use pltrace_monitor::ast::FunctionPattern;
use pltrace_monitor::{Diagnostic, quoted_list};

use super::{Alternatives, Finder, indirect};
use crate::native::ctype::CType;
use crate::native::dwarf::Definition;
use crate::native::elf::names::{self, SourceName};
use crate::native::elf::{Address, Symbol};
use crate::native::x86_64::flow::Flow;
use crate::native::x86_64::instructions;

/// A copy that has code of its own.
pub(super) struct Copy<'a> {
    pub symbol: Symbol<'a>,
    pub entry: Address,
    pub definition: Option<Definition<'a>>,
    /// The jumps that lead to its entry without being calls.
    pub loops: Vec<Address>,
}

/// Whether `in` names a source file, which tells static functions of one name apart.
pub fn is_source_file(name: &str) -> bool {
    let extension = Path::new(name).extension().and_then(|extension| extension.to_str());
    extension.is_some_and(|extension| ["c", "h", "cc", "cpp", "cxx", "hh", "hpp", "rs"].contains(&extension))
}

/// A thunk, and the destructor that `delete` calls, go on to the function itself.
fn only_forwards(symbol: &str) -> bool {
    symbol.starts_with("_ZT") || symbol.starts_with("_Z") && symbol.contains("D0Ev")
}

/// Whether a constructor or destructor can leave its work to `part`: its form for a base class, or gcc's shared one.
fn is_whole_of(whole: &str, part: &str) -> bool {
    let same = whole.bytes().zip(part.bytes()).take_while(|(left, right)| left == right).count();
    let kinds = [whole, part].map(|symbol| symbol.as_bytes().get(same.wrapping_sub(1)..=same));
    matches!(kinds, [Some([b'C' | b'D', outer @ (b'1' | b'2')]), Some([_, inner @ (b'2' | b'4')])] if outer < inner)
        && whole[same + 1..] == part[same + 1..]
}

impl<'a> Finder<'a, '_> {
    pub(super) fn function(
        &mut self,
        pattern: &FunctionPattern,
    ) -> Result<Vec<Alternatives<'a>>, Diagnostic> {
        let (symbols, mut inlined) = self.named(pattern)?;
        let mut copies = self.copies(pattern, &symbols)?;
        for definition in copies.iter().filter_map(|copy| copy.definition) {
            // The source may know it by another name than its symbol.
            let groups = self
                .info
                .zip(definition.0.name())
                .map(|(info, name)| info.inlined_copies(name))
                .unwrap_or_default();
            let fresh: Vec<_> = groups
                .into_iter()
                .filter(|group| group[0].has_same_source(definition) && !inlined.contains(group))
                .collect();
            inlined.extend(fresh);
        }
        let lies_in_its_whole = |copy: &Definition| {
            let caller = copy.callers().last().and_then(|caller| caller.symbol());
            caller.zip(copy.symbol()).is_some_and(|(caller, own)| is_whole_of(caller, own))
        };
        let is_seen_in_its_part = |copy: &Definition| {
            let mut parts = copies
                .iter()
                .filter(|part| copy.symbol().is_some_and(|whole| is_whole_of(whole, part.symbol.name)));
            parts.any(|part| {
                let mut code = copy
                    .0
                    .ranges()
                    .into_iter()
                    .flat_map(|range| instructions::decode(self.image, &range))
                    .flatten();
                code.any(|instruction| instruction.near_branch_target() == part.entry.0)
            })
        };
        inlined
            .iter_mut()
            .for_each(|group| group.retain(|copy| !lies_in_its_whole(copy) && !is_seen_in_its_part(copy)));
        inlined.retain(|group| !group.is_empty());
        self.narrow(pattern, &mut copies, &mut inlined)?;
        let is_exported = symbols.iter().any(|symbol| symbol.is_exported) && !self.image.is_program();
        let is_split = symbols
            .iter()
            .any(|symbol| symbol.has_suffix(&["part"]) && self.definition_at(symbol.address).is_none());
        let mut places =
            match is_split {
                true => Err("is inlined in part, and without debug information those calls cannot be found"
                    .to_owned()),
                false => self.inlined(pattern, &inlined.concat())?,
            }
            .or_else(|reason| {
                let message = format!("`{}` in {} {reason}", pattern.function.text, self.image.name);
                if !is_exported {
                    let help =
                        "probe a function that calls it, or mark it `noinline` (in Rust, `#[inline(never)]`)";
                    return Err(Diagnostic::error(pattern.function.span, message).help(help));
                }
                self.warnings.push(
                    Diagnostic::warning(pattern.function.span, message)
                        .help("calls from other files are all seen"),
                );
                copies.retain(|copy| copy.symbol.is_exported);
                Ok(Vec::new())
            })?;
        copies.iter().try_for_each(|copy| self.out_of_line(pattern, copy).map(|found| places.push(found)))?;
        Ok(places)
    }

    pub(super) fn definition_at(&self, address: Address) -> Option<Definition<'a>> {
        self.info?.function_at(address)
    }

    pub(super) fn function_name(&self, address: u64) -> String {
        self.image
            .function_around(address)
            .map_or("a function without a name".into(), |symbol| names::qualified(symbol.name).into())
    }

    /// The symbols and the inlined copies of the one function that the pattern names.
    fn named(
        &self,
        pattern: &FunctionPattern,
    ) -> Result<(Vec<Symbol<'a>>, Vec<Vec<Definition<'a>>>), Diagnostic> {
        let name = SourceName::new(&pattern.function.text);
        let symbols = self
            .image
            .functions()
            .iter()
            .filter_map(|symbol| Some((name.match_symbol(symbol)?.into_owned(), *symbol)));
        let symbols: Vec<_> = symbols.filter(|(_, symbol)| !only_forwards(symbol.name)).collect();
        let groups = self.info.map(|info| info.inlined_copies(name.last())).unwrap_or_default();
        let groups = groups
            .into_iter()
            .filter(|group| !group[0].symbol().map_or(group[0].is_wrapper(), only_forwards))
            .map(|group| (group[0].0.qualified_name(), group));
        let groups: Vec<_> = groups.filter(|(qualified, _)| name.fits(qualified)).collect();
        let mut meant: Vec<_> = symbols
            .iter()
            .map(|(name, _)| name.clone())
            .chain(groups.iter().map(|(name, _)| name.clone()))
            .collect();
        meant.sort_by_key(|qualified| (!name.is_exactly(qualified), qualified.clone()));
        meant.dedup();
        if meant.len() > 1 && !name.is_exactly(&meant[0]) {
            meant.truncate(5);
            let message = format!("`{}` could mean {}", pattern.function.text, quoted_list(&meant, "or"));
            return Err(Diagnostic::error(pattern.function.span, message)
                .help("write it with its class or namespace"));
        }
        let is_meant = |qualified: &String| meant.first() == Some(qualified);
        Ok((
            symbols
                .into_iter()
                .filter(|(qualified, _)| is_meant(qualified))
                .map(|(_, symbol)| symbol)
                .collect(),
            groups.into_iter().filter(|(qualified, _)| is_meant(qualified)).map(|(_, group)| group).collect(),
        ))
    }

    fn copies(&self, pattern: &FunctionPattern, symbols: &[Symbol<'a>]) -> Result<Vec<Copy<'a>>, Diagnostic> {
        let refuse = |reason: &str, help: &str| {
            Diagnostic::error(
                pattern.function.span,
                format!("`{}` in {} {reason}", pattern.function.text, self.image.name),
            )
            .help(help)
        };
        let is_linked_to = |symbol: &&Symbol| {
            let is_imported = |version| {
                self.neighbours
                    .iter()
                    .any(|file| file.imported_versions(symbol.name).any(|asked| asked == Some(version)))
            };
            symbol.old_version.is_none_or(is_imported)
                || symbols.iter().all(|other| other.old_version.is_some())
        };
        let mut entries = BTreeMap::new();
        for symbol in symbols
            .iter()
            .filter(|symbol| !symbol.has_suffix(&["cold", "part", "resolver"]))
            .filter(is_linked_to)
        {
            let addresses = match symbol.is_indirect {
                false => BTreeSet::from([symbol.address]),
                true => indirect::implementations(self.image, symbol.address).ok_or_else(|| {
                    refuse(
                        "is an IFUNC that can choose code outside its file",
                        "probe a function that calls it",
                    )
                })?,
            };
            if let Some(other) = self.sharing_code_with(symbol, &addresses) {
                let reason = format!("was merged with `{other}`, so their calls cannot be told apart");
                return Err(refuse(
                    &reason,
                    "probe a function that calls it, or build with -fno-ipa-icf and without --icf",
                ));
            }
            addresses.into_iter().for_each(|entry| _ = entries.entry(entry).or_insert(*symbol));
        }
        let flows: BTreeMap<_, _> =
            entries.keys().map(|&entry| (entry, Flow::of(self.image, entry))).collect();
        // An old version that calls the new one is seen there.
        let passes_on =
            |entry: &Address| flows.keys().any(|other| other != entry && flows[entry].goes_to(other.0));
        entries.retain(|entry, symbol| symbol.old_version.is_none() || !passes_on(entry));
        let parts = entries.clone();
        entries.retain(|entry, whole| {
            !parts
                .iter()
                .any(|(other, part)| is_whole_of(whole.name, part.name) && flows[entry].goes_to(other.0))
        });
        let copy = |(&entry, &symbol): (&Address, &Symbol<'a>)| {
            let within = flows.iter().filter(|(other, _)| **other == entry || symbol.is_indirect);
            let loops = within.flat_map(|(_, flow)| flow.graph.jumps_to(entry.0)).map(Address);
            let definition = self.definition_at(entry);
            let is_call = |jump: &Address| {
                let end = instructions::at(self.image, jump.0).map_or(0, |jump| jump.next_ip());
                definition.is_some_and(|definition| definition.has_tail_call_at(jump.0..end))
            };
            let loops = loops.filter(|jump| !is_call(jump));
            Copy { symbol, entry, definition, loops: loops.collect() }
        };
        Ok(entries.iter().map(copy).collect())
    }

    /// Another function of the source whose calls run the same code.
    fn sharing_code_with(&self, symbol: &Symbol, entries: &BTreeSet<Address>) -> Option<String> {
        if symbol.is_indirect {
            let own: Vec<_> =
                self.image.functions_at(symbol.address).iter().map(|alias| alias.name).collect();
            let mut others = self
                .image
                .functions()
                .iter()
                .filter(|other| other.is_indirect && other.is_exported && !own.contains(&other.name));
            let shares = |other: &&Symbol| {
                indirect::implementations(self.image, other.address)
                    .is_some_and(|code| !code.is_disjoint(entries))
            };
            return others.find(shares).map(|other| other.name.into());
        }
        let has_body = |other: &&Symbol| {
            other.name != names::in_full(other.name) && !other.name.contains('.')
                || self.info.is_some_and(|info| info.has_body(&names::qualified(other.name)))
        };
        let mut bodies: Vec<_> = self
            .image
            .functions_at(symbol.address)
            .iter()
            .filter(has_body)
            .map(|other| names::qualified(other.name))
            .collect();
        bodies.sort();
        bodies.dedup();
        let own = names::qualified(symbol.name);
        bodies.iter().find(|other| **other != own).filter(|_| bodies.len() > 1).map(|other| other.to_string())
    }

    /// Keeps the functions of the source file that `in` names, and the overloads that the arguments fit.
    fn narrow(
        &self,
        pattern: &FunctionPattern,
        copies: &mut Vec<Copy<'a>>,
        inlined: &mut Vec<Vec<Definition<'a>>>,
    ) -> Result<(), Diagnostic> {
        let symbols = copies
            .iter()
            .map(|copy| copy.symbol.name)
            .chain(inlined.iter().filter_map(|group| group[0].symbol()));
        let overloads: BTreeSet<_> =
            symbols.filter(|symbol| symbol.starts_with("_Z")).map(names::in_full).collect();
        let mut keep = |is_meant: &dyn Fn(Option<Definition<'a>>) -> bool| {
            let has_any = copies.iter().any(|copy| is_meant(copy.definition))
                || inlined.iter().any(|group| is_meant(Some(group[0])));
            copies.retain(|copy| is_meant(copy.definition));
            inlined.retain(|group| is_meant(Some(group[0])));
            has_any
        };
        if let Some(file) = pattern.library.as_ref().filter(|file| is_source_file(&file.text))
            && !keep(&|definition| {
                definition
                    .and_then(|definition| definition.0.source_file())
                    .is_some_and(|path| path.ends_with(&*file.text))
            })
        {
            return Ok(());
        }
        let fits = |definition: Option<Definition<'a>>| {
            let Some(declared) = definition.map(Definition::parameters) else {
                return pattern.arguments.is_empty();
            };
            let mut declared = declared.iter().filter(|parameter| !parameter.is_implicit);
            pattern.arguments.iter().all(|argument| {
                let written = argument
                    .written_type
                    .as_ref()
                    .map(|written| CType::parse(&written.text, self.info).to_string());
                declared.next().is_some_and(|parameter| {
                    written.is_none_or(|written| written == parameter.value_type.to_string())
                })
            })
        };
        if overloads.len() > 1 && !keep(&fits) {
            let listed: Vec<_> = overloads.iter().take(5).collect();
            let message = format!("the arguments fit none of {}", quoted_list(&listed, "and"));
            return Err(Diagnostic::error(pattern.function.span, message)
                .help("without debug information, give the symbol that `pltrace list` shows"));
        }
        Ok(())
    }
}
