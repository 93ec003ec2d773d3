//! Types a system-side expression against a program, and turns it into a routine.

use std::cell::OnceCell;
use std::collections::HashMap;

use object::{Object, ObjectSegment};
use pltrace_agent::hooks::layout::UNWINDER_FUNCTIONS;
use pltrace_monitor::ast::{Expression, ExpressionKind, Name, Prefix};
use pltrace_monitor::{
    Binary, Call, CallBody, Diagnostic, EventId, Language, Parameter, Span, Spec, ValueType, plural,
};

use super::{Library, Passing, Routine, Slot, Source, Step, Symbol};
use crate::boundary::Placement;
use crate::native::capture::{Captured, Operand, Scope, UNTYPED};
use crate::native::ctype::CType;
use crate::native::dwarf::{DebugInfo, Definition};
use crate::native::elf::names::{SourceName, qualified};
use crate::native::elf::{Image, Storage};
use crate::native::fetch::Fetch;
use crate::native::location::Location;
use crate::native::search::Files;
use crate::privileges::Identity;
use crate::target::{FileIdentity, Root};

pub(super) type Typed<T> = Result<T, Diagnostic>;

pub struct Compiler<'c, 'a> {
    pub spec: &'c Spec,
    pub files: &'c Files<'c, 'a>,
    pub run_as: Option<&'c Identity>,
    /// By event and position: the file in which a parameter was captured, and its type there.
    pub types: &'c HashMap<(EventId, usize), (FileIdentity, String)>,
    pub root: &'c Root,
    pub storage: &'a Storage,
    pub infos: &'c [OnceCell<Option<DebugInfo<'c>>>],
}

pub(super) struct Function<'c> {
    pub file: usize,
    pub symbol: crate::native::elf::Symbol<'c>,
    pub signature: Option<Definition<'c>>,
}

/// One routine in the making.
pub(super) struct Builder<'b, 'c, 'a> {
    pub compiler: &'b Compiler<'c, 'a>,
    pub call: &'b Call,
    pub slots: Vec<Slot>,
    pub steps: Vec<Step>,
    /// Its names stand for the parts that have been dealt with.
    scope: Scope<'c, 'c, 'a>,
}

impl<'c, 'a: 'c> Compiler<'c, 'a> {
    pub(super) fn info(&self, file: usize) -> Option<&'c DebugInfo<'c>> {
        let (file_of, image) = self.files[file];
        self.infos[file]
            .get_or_init(|| DebugInfo::load(image, &file_of.path, self.root, self.storage).ok().flatten())
            .as_ref()
    }

    pub(super) fn scope(&self, file: usize) -> Scope<'c, 'c, 'a> {
        Scope {
            image: self.files[file].1,
            debug_info: self.info(file),
            function: None,
            sources: self.spec.sources(),
            names: Vec::new(),
        }
    }

    pub(super) fn symbol(&self, file: usize, address: u64) -> Symbol {
        Symbol::InFile(self.files[file].0.identity, address)
    }

    /// As the dynamic loader would find it, or else one that is not exported.
    fn function_symbol(&self, name: &str) -> Option<(usize, crate::native::elf::Symbol<'c>)> {
        [false, true].into_iter().find_map(|is_loose| self.only_symbol(&SourceName::new(name), is_loose))
    }

    /// If it `is_loose`, namespaces may have been left out.
    fn only_symbol(
        &self,
        name: &SourceName,
        is_loose: bool,
    ) -> Option<(usize, crate::native::elf::Symbol<'c>)> {
        let own = |(file, (_, image)): (usize, &(_, &'c Image<'a>))| {
            let is_meant = |symbol: &&crate::native::elf::Symbol| {
                symbol.old_version.is_none()
                    && !symbol.name.contains('.')
                    && name.match_symbol(symbol).is_some_and(|found| name.is_exactly(&found) || is_loose)
            };
            Vec::from_iter(image.functions().iter().filter(is_meant).map(move |&symbol| (file, symbol)))
        };
        let found = Vec::from_iter(self.files.iter().enumerate().flat_map(own));
        let &(file, symbol) =
            found.iter().find(|(file, symbol)| *file == 0 || symbol.is_exported).or(found.first())?;
        found
            .iter()
            .all(|(other, twin)| *other != file || twin.address == symbol.address)
            .then_some((file, symbol))
    }

    pub(super) fn function(&self, name: &str) -> Option<Function<'c>> {
        let (file, symbol) = self.function_symbol(name)?;
        let defined = || self.info(file)?.function_at(symbol.address).filter(|_| !symbol.is_indirect);
        // The caller's own declaration saves reading the C library's debug information.
        let signature = if file == 0 {
            defined()
        } else {
            self.info(0).and_then(|info| info.declaration(name)).or_else(defined)
        };
        Some(Function { file, symbol, signature })
    }

    pub(super) fn global(&self, name: &str, span: Span) -> Typed<(usize, Operand<'c>)> {
        let owner = (0..self.files.len())
            .find(|&file| self.files[file].1.variable(name).is_some())
            .unwrap_or_default();
        let error = |error: Diagnostic| match error.message.contains("neither in the pattern") {
            true => Diagnostic::error(
                span,
                format!("`{name}` is neither in the spec nor a name that {} has", self.files[0].1.name),
            )
            .help("thread-locals cannot be read, and macros leave no trace"),
            false => error,
        };
        self.scope(owner).name(name, span).map(|operand| (owner, operand)).map_err(error)
    }

    /// That which the value had in the program, if it is a parameter of a native event.
    pub(super) fn origin_type(&self, origin: Option<(EventId, usize)>) -> Option<CType<'c>> {
        let (identity, written) = self.types.get(&origin?)?;
        Some(CType::parse(
            written,
            self.files
                .iter()
                .position(|(file, _)| file.identity == *identity)
                .and_then(|file| self.info(file)),
        ))
    }

    /// `serves` says for each placement whether the agent's own threads are to make it.
    pub fn library(
        &self,
        placements: &[(&Placement, Vec<EventId>, bool)],
    ) -> (Library, Vec<(u32, Diagnostic)>) {
        let plain =
            |name| self.function_symbol(name).map(|(file, symbol)| self.symbol(file, symbol.address.0));
        let anchor = |(file, image): &(&crate::target::CodeFile, &Image)| {
            let code = image.elf.segments().find(|segment| segment.permissions().executable())?;
            Some((file.identity, (code.address(), code.file_range().0)))
        };
        let mut library = Library {
            anchors: self.files.iter().filter_map(anchor).collect(),
            errno_location: plain("__errno_location"),
            unwinder: UNWINDER_FUNCTIONS.into_iter().map(plain).collect::<Option<_>>().unwrap_or_default(),
            ..Library::default()
        };
        let mut errors = Vec::new();
        for &(placement, ref events, is_for_servants) in placements {
            let threading = plain("pthread_create").zip(plain("pthread_detach")).map(Into::into);
            let routine = match threading {
                None if is_for_servants => Err(Diagnostic::error(
                    placement.call.span,
                    format!(
                        "this needs a thread of its own in {}, which has no `pthread_create`",
                        self.files[0].1.name
                    ),
                )),
                _ if library.unwinder.is_empty() && plain("__cxa_throw").is_some() => Err(Diagnostic::error(
                    placement.call.span,
                    format!(
                        "this could throw, and {} has no unwinder with which pltrace could catch that",
                        self.files[0].1.name
                    ),
                )
                .help("link it with libgcc's")),
                _ => self.routine(placement.call),
            };
            match routine {
                Ok(routine) => {
                    library.threading = library.threading.or(threading.filter(|_| is_for_servants));
                    library.serves_in_each_process |= is_for_servants && placement.side.component.is_none();
                    library.routines.insert(
                        placement.number,
                        Routine { events: events.clone(), is_for_servants, ..routine }.into(),
                    );
                }
                Err(error) => errors.push((placement.number, error)),
            }
        }
        (library, errors)
    }

    fn routine(&self, call: &Call) -> Typed<Routine> {
        let mut builder =
            Builder { compiler: self, call, slots: Vec::new(), steps: Vec::new(), scope: self.scope(0) };
        let (mut block, mut linking_steps) = (None, 0);
        let result = match &call.body {
            CallBody::Expression(expression) => {
                let lowered = builder.lower(expression, None)?;
                call.result.map(|wanted| builder.capture(&lowered, wanted)).transpose()?
            }
            CallBody::Assignment { target, operator, value } => {
                builder.assign(target, *operator, value).map(|()| None)?
            }
            CallBody::Block { language: Some(Language::Java), .. } => {
                return Err(Diagnostic::error(
                    call.span,
                    format!("this is Java, but {} is native code", self.files[0].1.name),
                ));
            }
            &CallBody::Block { text, .. } => {
                let result;
                (block, result) = builder.block(text).map(|(object, result)| (Some(object), result))?;
                linking_steps = builder.steps.len() - 1;
                result
            }
        };
        let Builder { slots, steps, .. } = builder;
        match slots.len() <= u8::MAX.into() {
            true => Ok(Routine {
                call: call.clone(),
                events: Vec::new(),
                is_for_servants: false,
                block,
                slots,
                steps,
                linking_steps,
                result,
            }),
            false => Err(Diagnostic::error(call.span, "this uses too many of the program's names")),
        }
    }
}

impl<'c, 'a: 'c> Builder<'_, 'c, 'a> {
    pub fn slot(&mut self, slot: Slot) -> u8 {
        let known = self.slots.iter().position(|known| *known == slot && slot != Slot::Result);
        known.unwrap_or_else(|| {
            self.slots.push(slot);
            self.slots.len() - 1
        }) as u8
    }

    /// Adds a call, and gives the first slot of its result.
    pub fn invoke(&mut self, function: u8, arguments: Vec<(Source, Passing)>) -> u8 {
        let (result, _) = (self.slot(Slot::Result), self.slot(Slot::Result));
        self.steps.push(Step::Call { function, arguments, result });
        result
    }

    /// The slot with a function's address. An IFUNC is asked for that.
    pub fn address_of(&mut self, function: &Function) -> u8 {
        let slot = self.slot(Slot::Address(self.compiler.symbol(function.file, function.symbol.address.0)));
        if function.symbol.is_indirect { self.invoke(slot, Vec::new()) } else { slot }
    }

    /// A global, with its file's addresses in slots.
    pub fn global(&mut self, name: &str, span: Span) -> Typed<Operand<'c>> {
        let (file, operand) = self.compiler.global(name, span)?;
        let Operand::C(location, value_type) = operand else { return Ok(operand) };
        let mut rebase = |fetch: &Fetch| match *fetch {
            Fetch::Linked(address) => {
                Fetch::Register(self.slot(Slot::Address(self.compiler.symbol(file, address.0))))
            }
            ref other => other.clone(),
        };
        let location = location.map(&mut |fetch| match fetch {
            Fetch::Unary(code, entry, bytes, offset) => rebase(&entry).unary(code, bytes, offset),
            direct => rebase(&direct),
        });
        Ok(Operand::C(location, value_type))
    }

    fn named(&mut self, operand: Operand<'c>, span: Span) -> Expression {
        let name = format!("#{}", self.scope.names.len());
        self.scope.names.push((name.clone(), operand));
        Expression { kind: ExpressionKind::Name(name.into()), span }
    }

    fn supplied(&self, expression: &Expression) -> Option<usize> {
        self.call.supplied.iter().position(|supplied| supplied.span == expression.span)
    }

    /// Makes the calls in it steps, and leaves what `where` could compute. `cast` is the type that it is cast to.
    fn lower(
        &mut self,
        expression @ Expression { kind, span }: &Expression,
        cast: Option<&Name>,
    ) -> Typed<Expression> {
        let (position, compiler) = (self.supplied(expression), self.compiler);
        let mut inner = |expression: &Expression, cast| self.lower(expression, cast).map(Box::new);
        let kind = match kind {
            _ if let Some(position) = position => {
                let supplied = &self.call.supplied[position];
                let guessed = if supplied.value_type == ValueType::Int
                    || cast.is_some_and(|cast| !cast.text.contains('*'))
                    || matches!(kind, ExpressionKind::Literal(_) | ExpressionKind::Infix(..))
                {
                    CType::Int { bytes: 8, is_signed: true }
                } else {
                    CType::Void.pointer()
                };
                let value_type = self
                    .compiler
                    .origin_type(supplied.origin)
                    .filter(|known| Passing::of(known).is_some())
                    .unwrap_or(guessed);
                let word = Fetch::Register(self.slot(Slot::Supplied(position)));
                return Ok(self.named(Operand::C(Location::Value(word), value_type), *span));
            }
            ExpressionKind::Name(name)
                if name == "errno"
                    && let Some(locate) = compiler.function("__errno_location") =>
            {
                let function = self.address_of(&locate);
                let place = Location::Memory(Fetch::Register(self.invoke(function, Vec::new())));
                return Ok(self.named(Operand::C(place, CType::Int { bytes: 4, is_signed: true }), *span));
            }
            ExpressionKind::Name(name) => {
                return self.global(name, *span).map(|operand| self.named(operand, *span));
            }
            ExpressionKind::Call(name, arguments) => {
                return self.call(name, arguments, cast).map(|operand| self.named(operand, *span));
            }
            ExpressionKind::Field(base, field) => ExpressionKind::Field(inner(base, None)?, field.clone()),
            ExpressionKind::Index(base, keys) if keys.len() == 1 => {
                let long = Name { text: "long".into(), span: *span };
                let base = inner(base, None)?;
                let key = self.lower(&keys[0], Some(&long))?;
                ExpressionKind::Index(base, vec![key])
            }
            ExpressionKind::Prefix(prefix @ (Prefix::Dereference | Prefix::AddressOf), base) => {
                ExpressionKind::Prefix(*prefix, inner(base, None)?)
            }
            ExpressionKind::Cast(target, value)
                if matches!(value.kind, ExpressionKind::Call(..))
                    && matches!(&*target.text, "double" | "float") =>
            {
                return self.lower(value, Some(target));
            }
            ExpressionKind::Cast(target, value) => {
                ExpressionKind::Cast(target.clone(), inner(value, Some(target))?)
            }
            ExpressionKind::MethodCall(_, method, _) => {
                return Err(Diagnostic::error(*span, "pltrace cannot tell which class's method this is")
                    .help(format!(
                        "write `Class::{}(object, ...)`, which calls that very one",
                        method.text
                    )));
            }
            _ => {
                return Err(Diagnostic::error(*span, "this is not C that pltrace can run by itself")
                    .help("put it in a `c { }` block"));
            }
        };
        Ok(Expression { kind, span: *span })
    }

    fn capture(&self, lowered: &Expression, value_type: ValueType) -> Typed<Captured> {
        let parameter =
            Parameter { name: self.scope.sources.text(lowered.span).into(), value_type, field: None };
        self.scope.convert(&self.scope.operand(lowered)?, &parameter, lowered)
    }

    fn argument(
        &mut self,
        expression: &Expression,
        declared: Option<&CType<'c>>,
    ) -> Typed<(Source, Passing)> {
        let unfit = |given: &dyn std::fmt::Display| {
            Diagnostic::error(
                expression.span,
                format!("this is {given}, but `{}` is needed", declared.unwrap_or(&CType::Void)),
            )
        };
        let passing = declared.map_or(Some(Passing::Untyped), Passing::of);
        let passing = passing.ok_or_else(|| {
            Diagnostic::error(expression.span, "only a number or a pointer can be passed")
                .help("use a `c { }` block")
        })?;
        let (source, given) = match (self.supplied(expression), &expression.kind) {
            (Some(_), ExpressionKind::Literal(value))
                if passing.word(value).is_none()
                    && !(value.type_name() == "string"
                        && matches!(passing, Passing::Pointer | Passing::Untyped)) =>
            {
                return Err(unfit(&format!("the {} {value}", value.type_name())));
            }
            (Some(position), _) => {
                (Source::Supplied(position), self.compiler.origin_type(self.call.supplied[position].origin))
            }
            (None, _) => {
                let lowered = self.lower(expression, None)?;
                let given =
                    if let Operand::C(_, given) = self.scope.operand(&lowered)? { Some(given) } else { None };
                let is_pointer = matches!(given, Some(CType::Pointer(_) | CType::Array { .. }));
                (
                    Source::Computed(
                        self.capture(&lowered, if is_pointer { ValueType::Object } else { ValueType::Any })?,
                    ),
                    given,
                )
            }
        };
        match given.as_ref().zip(declared) {
            Some((given, declared)) if !fits(given, declared) => Err(unfit(&format!("`{given}`"))),
            _ => Ok((source, passing)),
        }
    }

    fn call(&mut self, name: &Name, arguments: &[Expression], cast: Option<&Name>) -> Typed<Operand<'c>> {
        let refuse = |reason: String| Diagnostic::error(name.span, format!("`{}` {reason}", name.text));
        let function = self.compiler.function(&name.text).ok_or_else(|| {
            let program = self.compiler.files[0].1;
            refuse(format!(
                "is neither in the spec nor the one function of that name in {} or its libraries",
                program.name
            ))
            .help("a function that is always inlined, or a macro, has no code to call")
            .suggest(
                &name.text,
                Vec::from_iter(program.functions().iter().map(|symbol| qualified(symbol.name)))
                    .iter()
                    .map(|name| &**name),
            )
        })?;
        require_convention(&function).map_err(refuse)?;
        let declared = Vec::from_iter(
            function
                .signature
                .iter()
                .flat_map(|signature| signature.parameters())
                .map(|parameter| parameter.value_type),
        );
        if arguments.len() < declared.len()
            || arguments.len() > declared.len()
                && function.signature.is_some_and(|signature| !signature.is_variadic())
        {
            return Err(refuse(format!(
                "has {}, but this gives {}",
                plural(declared.len(), "parameter"),
                arguments.len()
            )));
        }
        let arguments = arguments
            .iter()
            .enumerate()
            .map(|(position, argument)| self.argument(argument, declared.get(position)))
            .collect::<Typed<_>>()?;
        let written = cast.map(|cast| CType::parse(&cast.text, self.scope.debug_info));
        let result_type = function
            .signature
            .map(Definition::result_type)
            .or(written)
            .unwrap_or(CType::Opaque(UNTYPED.into()));
        let address = self.address_of(&function);
        let result = self.invoke(address, arguments);
        let location = match (&result_type, Passing::of(&result_type)) {
            (CType::Void, _) => Location::Unavailable("returns nothing"),
            (CType::Opaque(_), _) if function.signature.is_none() => {
                Location::Unavailable("has no debug information; cast its result, as in `(int) f(x)`")
            }
            (_, None) => {
                return Err(
                    refuse("returns neither a number nor a pointer".into()).help("use a `c { }` block")
                );
            }
            (_, Some(passing)) => Location::Value(Fetch::Register(
                result.wrapping_add(matches!(passing, Passing::Float32 | Passing::Float64).into()),
            )),
        };
        Ok(Operand::C(location, result_type))
    }

    fn assign(&mut self, target: &Expression, operator: Option<Binary>, value: &Expression) -> Typed<()> {
        let place = self.lower(target, None)?;
        let Operand::C(Location::Memory(address), declared) = self.scope.operand(&place)? else {
            return Err(Diagnostic::error(
                target.span,
                "only a variable or a whole field can be assigned to",
            )
            .help("use a `c { }` block"));
        };
        let change =
            operator.map(|operator| Ok((operator, self.capture(&place, ValueType::Number)?))).transpose()?;
        let value = self.argument(value, Some(&declared))?;
        self.steps.push(Step::Store { address, value, change });
        Ok(())
    }
}

/// A pointer to one struct is none to another, and a number is no pointer.
fn fits(given: &CType, declared: &CType) -> bool {
    match (given, declared) {
        (CType::Pointer(given), CType::Pointer(declared)) => match (&**given, &**declared) {
            (CType::Record(_), CType::Record(_)) => given.to_string() == declared.to_string(),
            _ => true,
        },
        (CType::Array { .. } | CType::Record(_), _) | (_, CType::Boolean) => true,
        _ => matches!(given, CType::Pointer(_)) == matches!(declared, CType::Pointer(_)),
    }
}

/// Fails with the reason why calling it could go wrong.
pub(super) fn require_convention(function: &Function) -> Result<(), String> {
    match function.signature {
        Some(signature) if signature.follows_rust_convention() => {
            Err("has Rust's calling convention, which is not fixed".into())
        }
        Some(signature) if signature.has_own_convention() || signature.may_assume_its_arguments() => {
            Err("is static and optimised, so the compiler may have fitted it to the callers that it knew"
                .into())
        }
        _ => Ok(()),
    }
}
