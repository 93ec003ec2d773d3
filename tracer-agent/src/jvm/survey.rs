//! Finds the loaded classes that have methods to hook.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::string::String;
use alloc::vec::Vec;

use rustix_futex_sync::Mutex;

use super::aims::{Aim, Declared, Lambda};
use super::classes::{Named, Vm, is_lambda};
use super::jni::{Id, Object, Weak};
use crate::classfile::bytecode::{self, INVOKE_INTERFACE, INVOKE_VIRTUAL};
use crate::classfile::{ABSTRACT, BRIDGE, Constants, NATIVE, PRIVATE, STATIC, descriptor};
use crate::protocol::{Match, Obstacle, Pattern};

/// A method reference can be to another lambda's method. Longer chains than this are not followed.
const MAX_HOPS: usize = 2;

pub struct Survey {
    pub patterns: Vec<Pattern>,
    pub aims: boxcar::Vec<Aim>,
    pub ledger: Mutex<Ledger>,
}

#[derive(Default)]
pub struct Ledger {
    /// By name and the hash of its loader, how many aims there were when a class's file was last seen.
    pub examined: BTreeMap<(String, i32), usize>,
    pub inherited: Vec<Inheritance>,
    /// The lambdas' aims and the inheritances whose classes have been rewritten, by position. Until then, each thread
    /// that comes to need one has them rewritten itself, and so cannot run ahead.
    settled: BTreeSet<Reason>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    Lambda(usize),
    Inheritance(usize),
}

/// A class that an aim covers has a method from one that it does not. That is hooked, for such receivers only.
pub struct Inheritance {
    pub aim: usize,
    pub from: Weak,
    pub descriptor: String,
    /// The class that the aim names.
    pub heir: Weak,
}

#[derive(Default)]
pub struct Findings {
    pub matches: Vec<Match>,
    /// The classes that must be rewritten, each with one of the matches in it.
    pub stale: Vec<(Weak, Match)>,
    pub reasons: BTreeSet<Reason>,
}

impl Survey {
    pub fn new(patterns: Vec<Pattern>) -> Self {
        let aim = |(pattern, Pattern { class, method, .. }): (usize, &Pattern)| Aim {
            pattern,
            class: class.clone(),
            method: method.clone(),
            lambda: None,
        };
        Self { aims: patterns.iter().enumerate().map(aim).collect(), patterns, ledger: Mutex::default() }
    }

    /// Looks at every loaded class for these aims, and then for those of the lambdas that have been found.
    pub fn scan(&self, vm: Vm, mut aims: Vec<usize>, findings: &mut Findings) {
        let mut scanned = Vec::new();
        loop {
            let of_lambdas = findings
                .reasons
                .iter()
                .filter_map(|reason| if let Reason::Lambda(aim) = *reason { Some(aim) } else { None });
            aims.extend(of_lambdas.filter(|aim| !scanned.contains(aim)));
            if aims.is_empty() {
                return;
            }
            vm.env.frame(|| {
                let (loaded, each) = (vm.loaded(), || aims.iter().filter_map(|&aim| self.aims.get(aim)));
                let is_root =
                    |named: &&Named| each().any(|aim| aim.class.is_some() && aim.is_class(&named.name));
                let (roots, takes_any) =
                    (Vec::from_iter(loaded.iter().filter(is_root)), each().any(|aim| aim.class.is_none()));
                let is_candidate = |named: &&Named| {
                    takes_any || roots.iter().any(|root| vm.env.is_subtype(named.class, root.class))
                };
                loaded
                    .iter()
                    .filter(is_candidate)
                    .for_each(|named| self.consider(vm, named.class, |aim| aims.contains(&aim), findings));
            });
            scanned.append(&mut aims);
        }
    }

    pub fn scan_for_all(&self, vm: Vm) -> Findings {
        let mut findings = Findings::default();
        self.scan(vm, (0..self.patterns.len()).collect(), &mut findings);
        findings
    }

    pub fn settle(&self, reasons: BTreeSet<Reason>) {
        self.ledger.lock().settled.extend(reasons);
    }

    /// A class that is not yet linked is passed over, since the JVM reports it when it is.
    pub fn consider(
        &self,
        vm: Vm,
        class: Object,
        is_wanted: impl Fn(usize) -> bool,
        findings: &mut Findings,
    ) {
        vm.env.frame(|| {
            let ancestry = vm.ancestry(class);
            let names = || ancestry.iter().map(|named| &*named.name);
            for (number, aim) in
                self.aims.iter().filter(|&(number, aim)| is_wanted(number) && aim.covers(names()))
            {
                let Some((own, methods)) =
                    ancestry.first().and_then(|own| Some((own, declared(vm, own.class, aim)?)))
                else {
                    return;
                };
                if is_lambda(&own.name) {
                    methods
                        .0
                        .iter()
                        .zip(&methods.1)
                        .for_each(|(&id, method)| self.follow_lambda(vm, class, (id, method), aim, findings));
                } else {
                    let examined = self
                        .ledger
                        .lock()
                        .examined
                        .get(&(own.name.clone(), loader_hash(vm, vm.tool.loader(class))))
                        .copied();
                    for method in methods
                        .1
                        .iter()
                        .filter(|method| aim.means(&self.patterns[aim.pattern], &method.member, &methods.1))
                    {
                        self.note(
                            vm,
                            own,
                            method,
                            aim,
                            examined.is_none_or(|count| count <= number)
                                || findings.reasons.contains(&Reason::Lambda(number)),
                            findings,
                        );
                    }
                }
                if aim.class.is_some() && aim.covers_subtypes() {
                    self.find_inherited(vm, &ancestry, (number, aim), findings);
                }
            }
        });
    }

    fn note(
        &self,
        vm: Vm,
        class: &Named,
        Declared { member, .. }: &Declared,
        aim: &Aim,
        is_stale: bool,
        findings: &mut Findings,
    ) {
        let found = Match {
            pattern: self.patterns[aim.pattern].number,
            class: class.name.clone(),
            method: member.clone(),
            lambda_arity: aim.lambda.as_ref().map(|lambda| lambda.arity),
            obstacle: (member.flags & NATIVE != 0).then_some(Obstacle::Native),
        };
        let is_listed =
            |(stale, known): &(Weak, Match)| known.class == class.name && vm.env.is_same(stale, class.class);
        if is_stale && member.flags & (NATIVE | ABSTRACT) == 0 && !findings.stale.iter().any(is_listed) {
            findings.stale.extend(vm.env.weak(class.class).map(|class| (class, found.clone())));
        }
        findings.matches.push(found);
    }

    fn find_inherited(
        &self,
        vm: Vm,
        ancestry: &[Named],
        (number, aim): (usize, &Aim),
        findings: &mut Findings,
    ) {
        let heirs = Vec::from_iter(ancestry.iter().filter(|named| aim.is_class(&named.name)));
        let (mut overridden, mut bridges) = (BTreeSet::new(), Vec::new());
        for ancestor in ancestry {
            let Some((_, methods)) = declared(vm, ancestor.class, aim) else { continue };
            let (more, methods): (Vec<_>, Vec<_>) =
                methods.into_iter().partition(|method| method.member.flags & BRIDGE != 0);
            let is_covered = heirs.iter().any(|heir| vm.env.is_subtype(ancestor.class, heir.class));
            // A bridge to a method of the same descriptor only makes that public.
            let hides = |bridge: &&Declared| bridge.forwards_to.as_ref() != Some(&bridge.member.descriptor);
            overridden.extend(more.iter().filter(hides).map(|bridge| bridge.member.descriptor.clone()));
            bridges.extend(more);
            for method in methods
                .iter()
                .filter(|method| overridden.insert(method.member.descriptor.clone()) && !is_covered)
            {
                // A static method is inherited only by the name of the aim's own class.
                let is_reached = method.member.flags & PRIVATE == 0
                    && (method.member.flags & STATIC == 0 || aim.is_class(&ancestry[0].name));
                if is_reached && aim.means(&self.patterns[aim.pattern], &method.member, &bridges) {
                    let reasons = Vec::from_iter(
                        heirs
                            .iter()
                            .filter_map(|heir| self.inherit(vm, number, ancestor.class, method, heir.class)),
                    );
                    if reasons.into_iter().filter(|&reason| findings.reasons.insert(reason)).count() > 0 {
                        self.note(vm, ancestor, method, aim, true, findings);
                    }
                }
            }
        }
    }

    /// Returns nothing if that is settled.
    fn inherit(&self, vm: Vm, aim: usize, from: Object, method: &Declared, heir: Object) -> Option<Reason> {
        let (ledger, descriptor) = (&mut *self.ledger.lock(), method.member.descriptor.clone());
        let position = ledger.inherited.iter().position(|known| {
            (known.aim, &known.descriptor) == (aim, &descriptor)
                && vm.env.is_same(&known.from, from)
                && vm.env.is_same(&known.heir, heir)
        });
        if position.is_none() {
            ledger.inherited.push(Inheritance {
                aim,
                from: vm.env.weak(from)?,
                descriptor,
                heir: vm.env.weak(heir)?,
            });
        }
        Some(Reason::Inheritance(position.unwrap_or(ledger.inherited.len() - 1)))
            .filter(|reason| !ledger.settled.contains(reason))
    }

    fn follow_lambda(
        &self,
        vm: Vm,
        class: Object,
        (id, Declared { member, .. }): (Id, &Declared),
        aim: &Aim,
        findings: &mut Findings,
    ) {
        let hops = aim.lambda.as_ref().map_or(0, |lambda| lambda.hops + 1);
        let Some((count, bytes)) = vm
            .tool
            .constants(class)
            .filter(|_| hops <= MAX_HOPS && aim.fits(&self.patterns[aim.pattern], member))
        else {
            return;
        };
        let target = Constants::parse(count, &bytes)
            .and_then(|constants| bytecode::forwarded_call(&vm.tool.instructions(id), &constants));
        let Some((opcode, target)) = target else { return };
        let is_body = target.name.starts_with("lambda$");
        let lambda = Lambda {
            descriptor: target.descriptor.into(),
            arity: aim
                .lambda
                .as_ref()
                .map_or(descriptor::parameters(&member.descriptor).count(), |outer| outer.arity),
            hops,
            is_virtual: matches!(opcode, INVOKE_VIRTUAL | INVOKE_INTERFACE) && !is_body,
            is_exclusive: is_body && hops == 0,
        };
        let new = Aim {
            pattern: aim.pattern,
            class: Some(target.class.into()),
            method: target.name.into(),
            lambda: Some(lambda),
        };
        let ledger = self.ledger.lock();
        let known = self.aims.iter().find(|(_, known)| **known == new).map(|(number, _)| number);
        let reason = Reason::Lambda(known.unwrap_or_else(|| self.aims.push(new)));
        findings.reasons.extend((!ledger.settled.contains(&reason)).then_some(reason));
    }
}

pub fn loader_hash(vm: Vm, loader: Option<Object>) -> i32 {
    loader.map_or(0, |loader| vm.tool.identity_hash(loader))
}

/// A class's methods of the aim's name.
fn declared(vm: Vm, class: Object, aim: &Aim) -> Option<(Vec<Id>, Vec<Declared>)> {
    let forwarded = |id| {
        let (count, bytes) = vm.tool.constants(class)?;
        Some(
            bytecode::forwarded_call(&vm.tool.instructions(id), &Constants::parse(count, &bytes)?)?
                .1
                .descriptor
                .into(),
        )
    };
    let named = vm.tool.methods(class)?.into_iter().filter(|(_, member)| member.name == aim.method);
    Some(
        named
            .map(|(id, member)| {
                (
                    id,
                    Declared {
                        forwards_to: (member.flags & BRIDGE != 0).then(|| forwarded(id)).flatten(),
                        member,
                    },
                )
            })
            .unzip(),
    )
}
