//! What the agent can learn about loaded classes without running any Java code.

use alloc::ffi::CString;
use alloc::string::String;
use alloc::vec::Vec;

use rustix_futex_sync::OnceLock;

use super::jni::{Env, Id, Object, Slot};
use super::jvmti::Tool;
use crate::classfile::descriptor::BOXES;
use crate::classfile::{Constants, INTERFACE, MethodName, bytecode};
use crate::protocol::{Class, is_called};

/// The JDK's own classes and members that the agent uses. Finding them is the only change that it cannot undo.
pub struct Known {
    pub string: Object,
    pub number: Object,
    /// These come with the field that holds the name, or the value.
    pub enumeration: (Object, Id),
    pub boxes: Vec<(Object, Id, u8)>,
    pub thread_number: Id,
    pub for_name: (Object, Id),
    /// JVMTI's own function refuses a class that is not yet linked, and the public method would load classes.
    interfaces: Id,
}

impl Known {
    pub fn get(env: Env) -> Option<&'static Self> {
        static KNOWN: OnceLock<Option<Known>> = OnceLock::new();
        KNOWN.get_or_init(|| env.frame(|| Self::find(env))).as_ref()
    }

    fn find(env: Env) -> Option<Self> {
        let find = |name| env.global(env.find_class(name)?);
        let a_box = |&(name, letter)| {
            let class = find(name)?;
            Some((class, env.field_id(class, c"value", &CString::new([letter]).ok()?)?, letter))
        };
        let (class, enumeration) = (find("java/lang/Class")?, find("java/lang/Enum")?);
        Some(Self {
            string: find("java/lang/String")?,
            number: find("java/lang/Number")?,
            enumeration: (enumeration, env.field_id(enumeration, c"name", c"Ljava/lang/String;")?),
            boxes: BOXES.iter().map(a_box).collect::<Option<_>>()?,
            thread_number: env.field_id(env.find_class("java/lang/Thread")?, c"tid", c"J")?,
            for_name: (
                class,
                env.method_id(
                    class,
                    c"forName",
                    c"(Ljava/lang/String;ZLjava/lang/ClassLoader;)Ljava/lang/Class;",
                    true,
                )?,
            ),
            interfaces: env.method_id(class, c"getInterfaces0", c"()[Ljava/lang/Class;", false)?,
        })
    }
}

/// The JVM, as one thread reaches it.
#[derive(Clone, Copy)]
pub struct Vm {
    pub env: Env,
    pub tool: Tool,
    pub known: &'static Known,
}

#[derive(Clone)]
pub struct Named {
    pub class: Object,
    pub name: String,
}

pub fn is_lambda(class: &str) -> bool {
    class.contains("$$Lambda")
}

/// These run while a virtual thread is being mounted, when a look at the stack would wait for ever.
pub fn is_off_limits(class: &str) -> bool {
    class.starts_with("java/lang/VirtualThread$") || class.starts_with("jdk/internal/vm/")
}

impl Vm {
    pub fn named(self, class: Object) -> Named {
        Named { class, name: self.tool.class_name(class) }
    }

    /// Without the arrays.
    pub fn loaded(self) -> Vec<Named> {
        let all = self.tool.loaded_classes().into_iter().map(|class| self.named(class));
        all.filter(|named| !named.name.starts_with('[')).collect()
    }

    pub fn superclasses(self, class: Object) -> impl Iterator<Item = Named> {
        core::iter::successors(Some(class), move |&class| self.env.superclass(class))
            .map(move |class| self.named(class))
    }

    /// The class and its superclasses, and then all of their interfaces.
    pub fn ancestry(self, class: Object) -> Vec<Named> {
        let (mut ancestry, mut next) = (Vec::from_iter(self.superclasses(class)), 0);
        while let Some(interfaces) =
            ancestry.get(next).map(|named| self.env.get(named.class, self.known.interfaces))
        {
            let each = |array| {
                (0..self.env.length(array)).map(move |position| self.env.element(array, position, b'L'))
            };
            for element in interfaces.into_iter().flat_map(each) {
                let Slot::Reference(Some(interface)) = element else { continue };
                let named = self.named(interface);
                ancestry.extend(ancestry.iter().all(|known| known.name != named.name).then_some(named));
            }
            next += 1;
        }
        ancestry
    }

    /// Gives `look` the opcode and the target of the call that a bridge, or a lambda's method, exists to make.
    pub fn forwarded_call<T>(
        self,
        class: Object,
        method: Id,
        look: impl FnOnce(u8, MethodName) -> T,
    ) -> Option<T> {
        let (count, bytes) = self.tool.constants(class)?;
        let (opcode, target) =
            bytecode::forwarded_call(&self.tool.instructions(method), &Constants::parse(count, &bytes)?)?;
        Some(look(opcode, target))
    }

    /// The classes that a spec can mean by a name, with their supertypes and subtypes.
    pub fn family(self, written: &str) -> Vec<Named> {
        let mut loaded = self.loaded();
        let meant: Vec<_> =
            loaded.iter().filter(|named| is_called(&named.name, written)).map(|named| named.class).collect();
        loaded.retain(|named| {
            meant.iter().any(|&meant| {
                self.env.is_subtype(named.class, meant) || self.env.is_subtype(meant, named.class)
            })
        });
        loaded
    }

    pub fn describe(self, Named { class, name }: Named, with_members: bool) -> Class {
        let loader = self
            .tool
            .loader(class)
            .and_then(|loader| self.env.class_of(loader))
            .map(|class| self.tool.class_name(class));
        let is_platform = loader.is_none_or(|loader| {
            loader.ends_with("$PlatformClassLoader") || loader.ends_with("$ExtClassLoader")
        });
        let members =
            with_members.then(|| Some([self.tool.fields(class)?, self.tool.methods(class)?])).flatten();
        let members = members
            .map(|members| members.map(|members| members.into_iter().map(|(_, member)| member).collect()));
        Class { name, is_interface: self.tool.class_flags(class) & INTERFACE != 0, is_platform, members }
    }
}
