//! Rewrites a class file as the JVM loads it, or loads it again.

use alloc::string::String;
use alloc::vec::Vec;

use super::aims::{Aim, Declared};
use super::classes::{Named, Vm, is_lambda, is_off_limits};
use super::jni::{Object, Weak};
use super::lineage::Lineage;
use super::session::Session;
use super::site::Site;
use super::survey::loader_hash;
use super::threads::Thread;
use crate::classfile::bytecode::{self, INVOKE_SPECIAL};
use crate::classfile::{self, ABSTRACT, BRIDGE, ClassFile, Hook, NATIVE, Rewriter};
use crate::protocol::{CONSTRUCTOR, Match, Member, Obstacle};

pub struct Loading<'a> {
    pub file: &'a ClassFile<'a>,
    pub loader: Option<Object>,
    /// Present if it has been loaded before.
    pub class: Option<Object>,
}

/// An aim by its number, with the lineage if it covers the class.
type Bearing<'a> = (usize, &'a Aim, Option<Lineage<'a>>);

impl Session {
    /// A class that cannot be judged yet is left alone, and looked at again when it has been linked.
    pub fn transform(
        &self,
        vm: Vm,
        thread: &Thread,
        loading @ Loading { file, loader, .. }: &Loading,
    ) -> Option<Vec<u8>> {
        let (aims, is_open) =
            (Vec::from_iter(self.survey.aims.iter()), !is_lambda(file.name) && !is_off_limits(file.name));
        let is_named = |method: &&classfile::Member| {
            method.flags & (ABSTRACT | NATIVE) == 0 && aims.iter().any(|(_, aim)| aim.method == method.name)
        };
        let methods = Some(Vec::from_iter(file.methods.iter().filter(is_named)))
            .filter(|methods| is_open && !methods.is_empty())?;
        let (declared, supertypes) = (
            Vec::from_iter(methods.iter().map(|method| declare(file, method))),
            supertypes(vm, thread, loading)?,
        );
        let mut bearings: Vec<Bearing> = Vec::new();
        for &(number, aim) in
            aims.iter().filter(|(_, aim)| methods.iter().any(|method| method.name == aim.method))
        {
            let own =
                Vec::from_iter(declared.iter().filter(|method| method.member.name == aim.method).cloned());
            let lineage =
                || Lineage::of(vm, (aim, &self.survey.patterns[aim.pattern]), (file.name, &own), &supertypes);
            let is_covered =
                aim.covers([file.name].into_iter().chain(supertypes.iter().map(|named| &*named.name)));
            bearings.push((number, aim, if is_covered { Some(lineage()?) } else { None }));
        }
        // Events on one method come in the order of their patterns.
        bearings.sort_by_key(|(_, aim, _)| aim.pattern);

        let (mut rewriter, mut sees_hooks) = (Rewriter::new(file, self.hook_class), None);
        for (method, Declared { member, .. }) in methods.into_iter().zip(&declared) {
            let (hooked, hooks): (Vec<_>, Vec<_>) =
                self.hooks(vm, loading, member, &bearings).into_iter().unzip();
            let outcome = match hooks.is_empty() {
                true => continue,
                false if file.is_intrinsic(method) => Err(Obstacle::Intrinsic),
                false if !*sees_hooks.get_or_insert_with(|| self.is_visible_to(vm, thread, *loader)) => {
                    Err(Obstacle::Isolated)
                }
                false => rewriter.add(method, &hooks),
            };
            for (number, aim) in hooked {
                match outcome.clone() {
                    Ok(()) => {
                        self.note_hooked(number, file.name, member, &passed_to(file, method, &supertypes))
                    }
                    Err(obstacle) => self.tell(Match {
                        obstacle: Some(obstacle),
                        ..self.survey.found(aim, file.name, member)
                    }),
                }
            }
        }
        self.survey.ledger.lock().examined.insert((file.name.into(), loader_hash(vm, *loader)), aims.len());
        rewriter.finish()
    }

    fn hooks<'a>(
        &self,
        vm: Vm,
        loading: &Loading,
        method: &Member,
        bearings: &[Bearing<'a>],
    ) -> Vec<((usize, &'a Aim), Hook)> {
        let mut hooks: Vec<((usize, &Aim), Hook)> = Vec::new();
        for &(number, aim, ref lineage) in bearings.iter().filter(|(_, aim, _)| aim.method == method.name) {
            let heirs = match lineage {
                Some(lineage) => lineage.means(method).then(Vec::new),
                None => loading
                    .class
                    .map(|class| self.heirs(vm, number, class, method))
                    .filter(|heirs| !heirs.is_empty()),
            };
            // A reference to a method that the pattern means is counted there, with its receiver.
            if let Some(heirs) =
                heirs.filter(|_| hooks.iter().all(|((earlier, _), _)| *earlier != aim.pattern))
            {
                let pattern = &self.survey.patterns[aim.pattern];
                let (site, values) = Site::new((number, aim), pattern, (loading.file.name, method), heirs);
                hooks.push((
                    (number, aim),
                    Hook {
                        moment: pattern.moment,
                        site: self.add_site(site),
                        may_deny: pattern.may_be_denied,
                        values,
                    },
                ));
            }
        }
        hooks
    }

    fn heirs(&self, vm: Vm, aim: usize, class: Object, method: &Member) -> Vec<Weak> {
        let ledger = self.survey.ledger.lock();
        let own = ledger.inherited.iter().filter(|known| {
            (known.aim, &known.descriptor) == (aim, &method.descriptor) && vm.env.is_same(&known.from, class)
        });
        own.filter_map(|known| vm.env.weak(vm.env.upgrade(&known.heir)?)).collect()
    }

    /// The JVM remembers the answer, so the program's own call will not ask the loader again.
    fn is_visible_to(&self, vm: Vm, thread: &Thread, loader: Option<Object>) -> bool {
        loader.is_none()
            || thread.muted(|| vm.env.load_class(vm.known.for_name, self.hook_class, loader).is_some())
    }
}

fn declare<'a>(file: &ClassFile<'a>, method: &classfile::Member<'a>) -> Declared {
    let code = file.instructions(method).filter(|_| method.flags & BRIDGE != 0);
    let call = code.and_then(|code| bytecode::forwarded_call(code, &file.constants));
    Declared { member: method.into(), forwards_to: call.map(|(_, target)| target.descriptor.into()) }
}

/// The classes to whose method of the same name this one may pass its call on.
fn passed_to<'a>(file: &ClassFile<'a>, method: &classfile::Member<'a>, supertypes: &[Named]) -> Vec<String> {
    let (calls, is_constructor) = (
        bytecode::calls(file.instructions(method).unwrap_or_default(), &file.constants),
        method.name == CONSTRUCTOR,
    );
    let passes_on = calls.iter().any(|(opcode, target)| {
        *opcode == INVOKE_SPECIAL
            && target.name == method.name
            && (target.class == file.name) == is_constructor
    });
    match (passes_on, is_constructor) {
        (false, _) => Vec::new(),
        (true, true) => Vec::from([file.name.into()]),
        (true, false) => supertypes.iter().map(|named| named.name.clone()).collect(),
    }
}

/// All of them. For a new class they are loaded here, as the JVM would do next.
fn supertypes(vm: Vm, thread: &Thread, Loading { file, loader, class }: &Loading) -> Option<Vec<Named>> {
    if let Some(class) = class {
        return Some(vm.ancestry(*class).into_iter().skip(1).collect());
    }
    // A class that extends itself would lead back here.
    thread.unless_loading(file.name, || {
        let direct: Option<Vec<_>> =
            file.supertypes.iter().map(|name| vm.env.load_class(vm.known.for_name, name, *loader)).collect();
        Some(direct?.into_iter().flat_map(|class| vm.ancestry(class)).collect())
    })
}
