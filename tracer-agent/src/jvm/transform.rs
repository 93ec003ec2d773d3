//! Rewrites a class file as the JVM loads it, or loads it again.

use alloc::string::String;
use alloc::vec::Vec;

use super::aims::Declared;
use super::classes::{Vm, is_lambda};
use super::jni::Object;
use super::session::Session;
use super::site::Site;
use super::survey::loader_hash;
use super::threads::Thread;
use crate::classfile::bytecode::{self, INVOKE_SPECIAL};
use crate::classfile::{ABSTRACT, BRIDGE, ClassFile, Hook, NATIVE, Rewriter};
use crate::protocol::{CONSTRUCTOR, Match, Member, Obstacle};

pub struct Loading<'a> {
    pub file: &'a ClassFile<'a>,
    pub loader: Option<Object>,
    /// Present if it has been loaded before.
    pub class: Option<Object>,
}

impl Session {
    pub fn transform(
        &self,
        vm: Vm,
        thread: &Thread,
        loading @ Loading { file, .. }: &Loading,
    ) -> Option<Vec<u8>> {
        let aims = Vec::from_iter(self.survey.aims.iter());
        let methods =
            file.methods.iter().filter(|method| aims.iter().any(|(_, aim)| aim.method == method.name));
        let methods = Vec::from_iter(methods.filter(|method| method.flags & (ABSTRACT | NATIVE) == 0));
        if methods.is_empty() || is_lambda(file.name) {
            return None;
        }
        let declare = |method: &&crate::classfile::Member<'_>| {
            let call = file
                .instructions(method)
                .filter(|_| method.flags & BRIDGE != 0)
                .and_then(|code| bytecode::forwarded_call(code, &file.constants));
            let member = Member {
                name: method.name.into(),
                descriptor: method.descriptor.into(),
                flags: method.flags,
            };
            Declared { member, forwards_to: call.map(|(_, target)| target.descriptor.into()) }
        };
        let (declared, ancestry) =
            (Vec::from_iter(methods.iter().map(declare)), ancestry(vm, thread, loading)?);
        let (mut rewriter, mut sees_hooks) = (Rewriter::new(file, self.hook_class), None);
        for (method, Declared { member, .. }) in methods.iter().zip(&declared) {
            let (mut hooks, mut hooked) = (Vec::<Hook>::new(), Vec::new());
            // Events on one method come in the order of their patterns.
            let mut aims = aims.clone();
            aims.sort_by_key(|(_, aim)| aim.pattern);
            for (number, aim) in aims.into_iter().filter(|(_, aim)| aim.method == method.name) {
                let pattern = &self.survey.patterns[aim.pattern];
                let heirs = match aim.covers(ancestry.iter().map(|name| &**name)) {
                    true => aim.means(pattern, member, &declared).then(Vec::new),
                    false => loading
                        .class
                        .map(|class| self.heirs(vm, number, class, member))
                        .filter(|heirs| !heirs.is_empty()),
                };
                if let Some(heirs) = heirs {
                    let (site, values) = Site::new((number, aim), pattern, (file.name, member), heirs);
                    hooks.push(Hook { moment: pattern.moment, site: self.add_site(site), values });
                    hooked.push((number, aim));
                }
            }
            let outcome = match hooks.is_empty() {
                true => continue,
                false if file.is_intrinsic(method) => Err(Obstacle::Intrinsic),
                false
                    if !*sees_hooks.get_or_insert_with(|| self.is_visible_to(vm, thread, loading.loader)) =>
                {
                    Err(Obstacle::Isolated)
                }
                false => rewriter.add(method, &hooks),
            };
            let calls = bytecode::calls(file.instructions(method).unwrap_or_default(), &file.constants);
            let is_constructor = method.name == CONSTRUCTOR;
            let passes_on = calls.iter().any(|(opcode, target)| {
                *opcode == INVOKE_SPECIAL
                    && target.name == method.name
                    && (target.class == file.name) == is_constructor
            });
            for (number, aim) in hooked {
                if let Err(obstacle) = &outcome {
                    let (pattern, lambda_arity) = (
                        self.survey.patterns[aim.pattern].number,
                        aim.lambda.as_ref().map(|lambda| lambda.arity),
                    );
                    self.tell(Match {
                        pattern,
                        class: file.name.into(),
                        method: member.clone(),
                        lambda_arity,
                        obstacle: Some(obstacle.clone()),
                    });
                } else {
                    let passed_to = ancestry.split_at(1);
                    self.note_hooked(
                        number,
                        file.name,
                        member,
                        if !passes_on {
                            &[]
                        } else if is_constructor {
                            passed_to.0
                        } else {
                            passed_to.1
                        },
                    );
                }
            }
        }
        self.survey
            .ledger
            .lock()
            .examined
            .insert((file.name.into(), loader_hash(vm, loading.loader)), aims.len());
        rewriter.finish()
    }

    fn heirs(&self, vm: Vm, aim: usize, class: Object, method: &Member) -> Vec<super::jni::Weak> {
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

/// The names of the class and of all its supertypes. These are loaded here, as the JVM would do next.
/// If that fails, the class is looked at again when it has been linked.
fn ancestry(vm: Vm, thread: &Thread, Loading { file, loader, class }: &Loading) -> Option<Vec<String>> {
    let names = |class| vm.ancestry(class).into_iter().map(|named| named.name);
    if let Some(class) = class {
        return Some(names(*class).collect());
    }
    // A class that extends itself would lead back here.
    thread.unless_loading(file.name, || {
        let supertypes =
            file.supertypes.iter().map(|name| vm.env.load_class(vm.known.for_name, name, *loader));
        let supertypes: Vec<_> = supertypes.collect::<Option<_>>()?;
        Some([file.name.into()].into_iter().chain(supertypes.into_iter().flat_map(names)).collect())
    })
}
