//! Finds the classes, methods and fields that a body names.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use pltrace_evaluator::Value;
use rustix_futex_sync::Mutex;

use super::operands::{Operand, Shape};
use super::{Evaluation, Outcome};
use crate::classfile::{BRIDGE, STATIC, descriptor};
use crate::jvm::classes::Vm;
use crate::jvm::jni::{Id, Object, Slot, Strong, Weak};
use crate::jvm::values::{Field, find_field, follow};
use crate::protocol::{Member, Step, is_called};

/// Below the agent's native method.
const HOOKED_DEPTH: usize = 1;

#[derive(Default)]
pub struct Choices {
    class: Mutex<Option<Strong>>,
    fields: boxcar::Vec<Field>,
    methods: boxcar::Vec<Method>,
    letters: boxcar::Vec<(Id, u8)>,
}

/// The one that is meant for receivers of one class, and arguments of these shapes.
struct Method {
    class: Weak,
    /// Each with the primitive type that it takes on the way.
    arguments: Vec<(Shape, u8)>,
    id: Id,
    member: Member,
}

pub fn describe(vm: Vm, thrown: Object) -> String {
    let (class, mut units) = (vm.env.class_of(thrown), Vec::new());
    let text = class
        .and_then(|class| vm.env.method_id(class, c"toString", c"()Ljava/lang/String;", false))
        .and_then(|method| vm.env.get(thrown, method));
    text.map(|text| vm.env.text(text, &mut units, 2000));
    format!("it threw {}", String::from_utf16_lossy(&units))
}

impl Choices {
    pub fn class(&self, vm: Vm, find: impl FnOnce() -> Outcome<Object>) -> Outcome<Object> {
        let mut known = self.class.lock();
        if known.is_none() {
            let class = find()?;
            // Asking for a member initialises the class, if the JVM has seen such a name.
            vm.env.method_id(class, c"<init>", c"()V", false);
            *known = vm.env.strong(class);
        }
        known
            .as_ref()
            .and_then(|class| vm.env.local(class))
            .ok_or_else(|| "there is no memory for a reference".into())
    }

    pub fn read(&self, vm: Vm, (holder, is_class): (Object, bool), step: &Step) -> Outcome<Operand> {
        follow(vm, (holder, "", is_class), step, &self.fields).map(|(slot, _)| Operand::Slot(slot)).map_err(
            |_| match step {
                Step::Field(name) => format!("{} has no field `{name}`", name_of(vm, (holder, is_class))),
                Step::Element(position) => {
                    format!("{} has no element {position}", name_of(vm, (holder, is_class)))
                }
            },
        )
    }

    pub fn invoke(
        &self,
        vm: Vm,
        (holder, is_class): (Object, bool),
        name: &str,
        arguments: &[Operand],
    ) -> Outcome<Operand> {
        let class = if is_class { Some(holder) } else { vm.env.class_of(holder) }
            .ok_or("its receiver has no class")?;
        let is_meant = |method: &&Method| {
            vm.env.is_same(&method.class, class)
                && arguments
                    .iter()
                    .zip(&method.arguments)
                    .all(|(argument, (shape, _))| argument.has_shape(vm, shape))
        };
        let method = match self.methods.iter().map(|(_, method)| method).find(is_meant) {
            Some(method) => method,
            None => &self.methods[self.methods.push(choose(vm, (class, is_class), name, arguments)?)],
        };
        let (types, is_static) =
            (descriptor::parameters(&method.member.descriptor), method.member.flags & STATIC != 0);
        let slots = arguments
            .iter()
            .zip(types)
            .zip(&method.arguments)
            .map(|((argument, wanted), &(_, through))| argument.pass(vm, wanted, through));
        let (slots, result) = (
            slots.collect::<Option<Vec<_>>>().ok_or("a number could not be boxed")?,
            descriptor::letter(descriptor::result(&method.member.descriptor)),
        );
        vm.env
            .invoke(if is_static { class } else { holder }, (method.id, is_static), result, &slots)
            .map(Operand::Slot)
            .map_err(|thrown| describe(vm, thrown))
    }
}

fn name_of(vm: Vm, (holder, is_class): (Object, bool)) -> String {
    if is_class {
        vm.tool.class_name(holder).replace('/', ".")
    } else {
        Operand::Slot(Slot::Reference(Some(holder))).describe(vm)
    }
}

/// The overload that the arguments fit best.
fn choose(vm: Vm, (class, is_class): (Object, bool), name: &str, arguments: &[Operand]) -> Outcome<Method> {
    let all =
        vm.ancestry(class).into_iter().flat_map(|named| vm.tool.methods(named.class).unwrap_or_default());
    let named = Vec::from_iter(all.filter(|(_, method)| {
        method.name == name && method.flags & BRIDGE == 0 && (!is_class || method.flags & STATIC != 0)
    }));
    let fit = |(id, method): &(Id, Member)| {
        let types = Some(descriptor::parameters(&method.descriptor))
            .filter(|types| types.clone().count() == arguments.len())?;
        let fits = arguments
            .iter()
            .zip(types)
            .map(|(argument, wanted)| argument.fit(vm, wanted))
            .collect::<Option<Vec<_>>>()?;
        Some((fits.iter().map(|(cost, _)| cost).sum::<u32>(), fits, *id, method.clone()))
    };
    let mut fitting = Vec::from_iter(named.iter().filter_map(fit));
    fitting.sort_by_key(|&(cost, ..)| cost);
    let (owner, given) = (
        name_of(vm, (class, true)),
        Vec::from_iter(arguments.iter().map(|argument| argument.describe(vm))).join(", "),
    );
    let Some((cost, fits, id, member)) = fitting.first().cloned() else {
        let hint = if arguments.iter().any(|argument| matches!(argument, Operand::Whole(_))) {
            "; to box a number, cast it to the box that is meant, as in `(Integer) n` or `(Long) n`"
        } else {
            ""
        };
        return Err(match named.is_empty() {
            true => format!("{owner} has no {}method `{name}`", if is_class { "static " } else { "" }),
            false => format!("no method `{name}` of {owner} takes ({given}){hint}"),
        });
    };
    let differs_in_a_whole = |rival: &Member| {
        let types = descriptor::parameters(&rival.descriptor).zip(descriptor::parameters(&member.descriptor));
        arguments
            .iter()
            .zip(types)
            .any(|(argument, (left, right))| matches!(argument, Operand::Whole(_)) && left != right)
    };
    if fitting.iter().any(|(.., rival)| differs_in_a_whole(rival)) {
        return Err(format!(
            "several methods `{name}` of {owner} take ({given}); choose one with a cast, as in `(long) n`"
        ));
    }
    if fitting.iter().any(|(other, _, _, rival)| {
        *other == cost
            && !descriptor::parameters(&rival.descriptor).eq(descriptor::parameters(&member.descriptor))
    }) {
        return Err(format!("several methods `{name}` of {owner} take ({given})"));
    }
    let arguments = arguments
        .iter()
        .zip(fits)
        .map(|(argument, (_, through))| Some((argument.shape(vm)?, through)))
        .collect::<Option<_>>();
    arguments
        .zip(vm.env.weak(class))
        .map(|(arguments, class)| Method { class, arguments, id, member })
        .ok_or_else(|| "there is no memory for a reference".into())
}

pub fn assign(vm: Vm, (holder, is_class): (Object, bool), name: &str, value: Operand) -> Outcome<()> {
    let class = if is_class { Some(holder) } else { vm.env.class_of(holder) };
    let field =
        class.and_then(|class| find_field(vm, class, "", name)).filter(|field| field.is_static || !is_class);
    let field = field.ok_or_else(|| format!("{} has no field `{name}`", name_of(vm, (holder, is_class))))?;
    let owner = vm.env.upgrade(&field.class).ok_or("its class has been unloaded")?;
    const FINAL: u16 = 0x10;
    if vm
        .tool
        .fields(owner)
        .into_iter()
        .flatten()
        .any(|(id, member)| id == field.id && member.flags & FINAL != 0)
    {
        return Err(format!("`{name}` is final"));
    }
    vm.env.set_field(
        if field.is_static { owner } else { holder },
        (field.id, field.is_static),
        value.as_type(vm, &field.descriptor)?,
    );
    Ok(())
}

impl Evaluation<'_> {
    pub(super) fn own_class(&self) -> Option<Object> {
        self.vm.tool.declaring_class(self.vm.tool.frame(HOOKED_DEPTH).filter(|_| self.is_in_hook)?.0)
    }

    /// That of the waiting method, else of an object that the body is given, else the application's.
    fn loader(&self) -> Option<Object> {
        let Vm { env, tool, .. } = self.vm;
        let of_argument = |value: &Value| {
            if let Value::Object(object) = value {
                env.class_of(self.session.objects.find(env, object.address)?)
            } else {
                None
            }
        };
        let of_application = || {
            let class = env.find_class("java/lang/ClassLoader")?;
            let method = env.method_id(class, c"getSystemClassLoader", c"()Ljava/lang/ClassLoader;", true)?;
            if let Ok(Slot::Reference(loader)) = env.invoke(class, (method, true), b'L', &[]) {
                loader
            } else {
                None
            }
        };
        self.own_class()
            .into_iter()
            .chain(self.arguments.iter().filter_map(of_argument))
            .find_map(|class| tool.loader(class))
            .or_else(of_application)
    }

    /// As Java would in the waiting method, or else the one loaded class that can be meant.
    pub fn find_class(&self, written: &str) -> Outcome<Object> {
        let (vm, loader) = (self.vm, self.loader());
        let package = self
            .own_class()
            .and_then(|class| Some(format!("{}.", vm.tool.class_name(class).rsplit_once('/')?.0)));
        let mut prefixes = package.into_iter().chain(["", "java.lang."].map(String::from));
        if let Some(class) = prefixes
            .find_map(|prefix| vm.env.load_class(vm.known.for_name, &format!("{prefix}{written}"), loader))
        {
            return Ok(class);
        }
        match Vec::from_iter(vm.loaded().into_iter().filter(|named| is_called(&named.name, written)))[..] {
            [ref only] => Ok(only.class),
            [] => Err(format!("the JVM has no class `{written}`; write it with its package")),
            _ => Err(format!("the JVM has several classes `{written}`; write it with its package")),
        }
    }

    /// A spec has it as its name.
    pub fn enum_constant(&self, wanted: &str, name: &str) -> Option<Object> {
        let class = self.find_class(&descriptor::class_name(wanted).replace('/', ".")).ok()?;
        self.vm.superclasses(class).any(|named| named.name == "java/lang/Enum").then_some(())?;
        let constant = Choices::default().read(self.vm, (class, true), &Step::Field(name.into()));
        if let Ok(Operand::Slot(Slot::Reference(constant))) = constant { constant } else { None }
    }

    /// The letter of one of the waiting method's parameters, counted from the last.
    pub(super) fn own_parameter(&self, from_last: usize, choices: &Choices) -> Option<u8> {
        let (method, _) = self.vm.tool.frame(HOOKED_DEPTH).filter(|_| self.is_in_hook)?;
        let known =
            choices.letters.iter().find_map(|(_, &(other, letter))| (other == method).then_some(letter));
        known.or_else(|| {
            let member = self.vm.tool.method(method)?;
            let letter = descriptor::letter(
                Vec::from_iter(descriptor::parameters(&member.descriptor)).iter().nth_back(from_last)?,
            );
            Some((choices.letters.push((method, letter)), letter).1)
        })
    }

    pub(super) fn define(&self, files: &[Vec<u8>]) -> Outcome<Object> {
        let loader = self.loader();
        let define = |_, file: &Vec<u8>| {
            self.vm.env.define_in(loader, file).map_err(|thrown| describe(self.vm, thrown))
        };
        files.iter().try_fold(None, define)?.ok_or_else(|| "its block has no class".into())
    }
}
