//! Functions, their copies inside other functions, and their variables.

use gimli::AttributeValue;

use super::{DebugInfo, Entry};
use crate::native::ctype::CType;
use crate::native::elf::Address;

/// One compiled copy of a function: on its own, or inlined.
#[derive(Clone, Copy, PartialEq)]
pub struct Definition<'a>(pub Entry<'a>);

pub struct Parameter<'a> {
    pub name: Option<&'a str>,
    pub value_type: CType<'a>,
    /// C++ passes it without the source saying so, as it does `this`.
    pub is_implicit: bool,
    /// The entry that says where it is in this copy, unless the copy has dropped it.
    pub copy: Option<Entry<'a>>,
}

impl<'a> DebugInfo<'a> {
    /// The function that has a piece of code starting here. An assembler's says nothing of its arguments.
    pub fn function_at(&'a self, Address(address): Address) -> Option<Definition<'a>> {
        let mut entries = self.index.starting_at(address).filter_map(|id| self.entry(id));
        entries.find(|entry| !entry.is_assembly()).map(Definition)
    }

    /// The inlined copies of the functions that have this name inside their class or namespace, by origin.
    pub fn inlined_copies(&'a self, name: &str) -> Vec<Vec<Definition<'a>>> {
        let copies_of = |origin| {
            self.index.inlined_from(origin).filter_map(|id| self.entry(id)).map(Definition).collect()
        };
        self.index
            .family(name)
            .into_iter()
            .map(copies_of)
            .filter(|copies: &Vec<_>| !copies.is_empty())
            .collect()
    }

    /// Each function that has inlined copies, once for each unit.
    pub fn inlined_functions(&'a self) -> impl Iterator<Item = Definition<'a>> {
        self.index.inlined_origins().filter_map(|id| self.entry(id)).map(Definition)
    }

    /// Whether the source has a function of this name, rather than only another name for one.
    pub fn has_body(&'a self, name: &str) -> bool {
        let mut entries = self.index.named(name).filter_map(|id| self.entry(id));
        entries.any(|entry| {
            entry.tag() == gimli::DW_TAG_subprogram
                && !entry.is_declaration()
                && !entry.is_assembly()
                && entry.name() == Some(name)
        })
    }
}

impl Entry<'_> {
    fn is_assembly(self) -> bool {
        self.language() == Some(gimli::DW_LANG_Mips_Assembler)
    }

    /// The line and the column of its name in the source.
    pub fn position(self) -> (Option<u64>, Option<u64>) {
        let number = |name| self.inherited(name)?.1.udata_value();
        (number(gimli::DW_AT_decl_line), number(gimli::DW_AT_decl_column))
    }
}

impl<'a> Definition<'a> {
    pub fn result_type(self) -> CType<'a> {
        self.0.value_type()
    }

    /// Whether other files can call it, so that it must follow the calling convention.
    pub fn is_external(self) -> bool {
        self.0.inherited(gimli::DW_AT_external).is_some()
    }

    /// Rust has no fixed calling convention, except for a function that C can call by its plain name.
    pub fn follows_rust_convention(self) -> bool {
        self.0.language() == Some(gimli::DW_LANG_Rust) && self.symbol().is_some()
    }

    pub fn is_from_llvm(self) -> bool {
        self.0.root().text(gimli::DW_AT_producer).is_some_and(|producer| producer.contains("clang"))
    }

    /// Whether clang optimised it. LLVM drops unused arguments and results without renaming the function.
    pub fn is_optimised_by_llvm(self) -> bool {
        let names = [gimli::DW_AT_call_all_calls, gimli::DW_AT_GNU_all_call_sites];
        names.into_iter().any(|name| self.0.own(name).is_some()) && self.is_from_llvm()
    }

    /// gcc renames a function whose convention it changes, but not one in which it assumes what its callers pass.
    pub fn may_assume_its_arguments(self) -> bool {
        let flags = self.0.root().text(gimli::DW_AT_producer).unwrap_or_default().split(' ');
        !self.is_external()
            && (self.is_optimised()
                || flags.rev().find(|flag| flag.starts_with("-O")).is_some_and(|level| level != "-O0"))
    }

    /// Whether the compiler may have moved or dropped its code. Unoptimised code keeps all variables on the stack.
    pub fn is_optimised(self) -> bool {
        let host = self.callers().first().copied().unwrap_or(self);
        let is_rust = self.0.language() == Some(gimli::DW_LANG_Rust);
        host.is_optimised_by_llvm()
            || is_rust
                && host
                    .parameters()
                    .iter()
                    .any(|parameter| !parameter.copy.is_some_and(Entry::has_one_location))
    }

    /// Whether it only checks its arguments and calls the real function, as those of `_FORTIFY_SOURCE` do.
    pub fn is_wrapper(self) -> bool {
        self.is_external() && self.0.is_plain_c() && self.0.inherited(gimli::DW_AT_artificial).is_some()
    }

    /// Its mangled name.
    pub fn symbol(self) -> Option<&'a str> {
        self.0.text(gimli::DW_AT_linkage_name)
    }

    /// Whether the compiler says that a jump of it is a call.
    pub fn has_tail_call_at(self, jump: std::ops::Range<u64>) -> bool {
        let address = |entry: Entry<'a>, name| entry.unit().attr_address(entry.own(name)?).ok()?;
        self.0.children().into_iter().any(|child| match child.tag() {
            gimli::DW_TAG_call_site => {
                address(child, gimli::DW_AT_call_pc) == Some(jump.start)
                    || address(child, gimli::DW_AT_call_return_pc) == Some(jump.end)
            }
            gimli::DW_TAG_GNU_call_site => address(child, gimli::DW_AT_low_pc) == Some(jump.end),
            gimli::DW_TAG_lexical_block | gimli::DW_TAG_inlined_subroutine => {
                Self(child).has_tail_call_at(jump.clone())
            }
            _ => false,
        })
    }

    /// Whether the compiler says that it changed how the function is called or what it returns.
    pub fn has_own_convention(self) -> bool {
        let convention = self.0.inherited(gimli::DW_AT_calling_convention);
        convention.is_some_and(|(_, convention)| {
            convention != AttributeValue::CallingConvention(gimli::DW_CC_normal)
        })
    }

    /// The entry that lists the parameters as the source has them. A copy may drop or reorder them.
    fn source(self) -> Entry<'a> {
        self.0.origins().take_while(|entry| !entry.is_declaration()).last().unwrap_or(self.0)
    }

    pub fn has_same_source(self, other: Self) -> bool {
        self.source() == other.source()
    }

    /// In the source's order.
    pub fn parameters(self) -> Vec<Parameter<'a>> {
        let listed = |function: Entry<'a>| {
            let unpacked = |child: Entry<'a>| {
                if child.tag() == gimli::DW_TAG_GNU_formal_parameter_pack {
                    child.children()
                } else {
                    vec![child]
                }
            };
            function
                .children()
                .into_iter()
                .flat_map(unpacked)
                .filter(|child| child.tag() == gimli::DW_TAG_formal_parameter)
        };
        let copies: Vec<_> = listed(self.0).collect();
        let describe = |parameter: Entry<'a>| Parameter {
            name: parameter.name(),
            value_type: parameter.value_type(),
            is_implicit: parameter.own(gimli::DW_AT_artificial).is_some(),
            copy: copies.iter().copied().find(|copy| copy.origins().any(|origin| origin == parameter)),
        };
        // gcc lists what only some variants of a destructor take, and no caller in the source passes.
        let is_passed = |parameter: &Parameter| {
            parameter.copy.is_some() || !parameter.is_implicit || parameter.name == Some("this")
        };
        listed(self.source()).map(describe).filter(is_passed).collect()
    }

    pub fn is_variadic(self) -> bool {
        self.source().children_tagged(gimli::DW_TAG_unspecified_parameters).next().is_some()
    }

    /// Where gcc marked the entry of an inlined copy: the address and the view.
    pub fn marked_entry(self) -> Option<(u64, u64)> {
        let address = self.0.unit().attr_address(self.0.own(gimli::DW_AT_entry_pc)?).ok()??;
        Some((address, self.0.number(gimli::DW_AT_GNU_entry_view).unwrap_or_default()))
    }

    /// The functions that an inlined copy lies in, from the one that has the frame inwards.
    pub fn callers(self) -> Vec<Self> {
        let ancestors = self.0.ancestors();
        let outermost = ancestors
            .iter()
            .rposition(|entry| entry.tag() == gimli::DW_TAG_subprogram)
            .unwrap_or(ancestors.len());
        ancestors[outermost..]
            .iter()
            .filter(|entry| entry.tag() != gimli::DW_TAG_lexical_block)
            .copied()
            .map(Self)
            .collect()
    }

    /// Whether this inlined copy is only the part that gcc split off and then put back, and so no call.
    pub fn is_rejoined_part(self) -> bool {
        let call = (self.0.number(gimli::DW_AT_call_line), self.0.number(gimli::DW_AT_call_column));
        call == self.0.position() && self.callers().last().is_some_and(|caller| caller.has_same_source(self))
    }

    /// The copies inlined into it that have, or begin at, this address, outermost first.
    pub fn inlined_at(self, address: u64) -> Vec<Self> {
        let (mut found, mut open) = (Vec::new(), self.0.children());
        while let Some(entry) = open.pop() {
            let is_copy = entry.tag() == gimli::DW_TAG_inlined_subroutine;
            if is_copy
                && (entry.covers(address)
                    || Self(entry).marked_entry().is_some_and(|(start, _)| start == address))
            {
                found.push(Self(entry));
            }
            if is_copy || entry.tag() == gimli::DW_TAG_lexical_block {
                open.extend(entry.children());
            }
        }
        found
    }

    /// Its parameters and variables: those in scope at this address from the innermost block outwards, then the rest.
    pub fn variables(self, address: u64) -> [Vec<Entry<'a>>; 2] {
        let (mut variables, mut open) = ([Vec::new(), Vec::new()], vec![(self.0, true)]);
        while let Some((block, is_in_scope)) = open.pop() {
            for child in block.children() {
                match child.tag() {
                    gimli::DW_TAG_variable | gimli::DW_TAG_formal_parameter if !child.is_declaration() => {
                        variables[usize::from(!is_in_scope)].push(child)
                    }
                    gimli::DW_TAG_lexical_block => open.push((child, is_in_scope && child.covers(address))),
                    _ => {}
                }
            }
        }
        variables[0].reverse();
        variables
    }
}
