//! Finds the loaded classes that have methods to hook.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::string::String;
use alloc::vec::Vec;

use rustix_futex_sync::Mutex;

use super::aims::{Aim, Declared, Lambda};
use super::classes::{Named, Vm, is_lambda, is_off_limits};
use super::jni::{Id, Object, Weak};
use super::lineage::{Lineage, declared};
use crate::classfile::bytecode::{INVOKE_INTERFACE, INVOKE_VIRTUAL};
use crate::classfile::{ABSTRACT, NATIVE, PRIVATE, descriptor};
use crate::protocol::{Match, Member, Obstacle, Pattern};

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
            let (own, supertypes) = ancestry.split_first().filter(|(own, _)| !is_off_limits(&own.name))?;
            let covers = |aim: &Aim| aim.covers(ancestry.iter().map(|named| &*named.name));
            for (number, aim) in self.aims.iter().filter(|&(number, aim)| is_wanted(number) && covers(aim)) {
                let (ids, methods): (Vec<_>, Vec<_>) = declared(vm, class, aim)?.into_iter().unzip();
                let lineage =
                    Lineage::of(vm, (aim, &self.patterns[aim.pattern]), (&own.name, &methods), supertypes)?;
                // A lambda that the pattern means is counted itself, and not again for one that refers to it.
                let is_counted = || {
                    aim.lambda.is_some()
                        && self
                            .aims
                            .get(aim.pattern)
                            .is_some_and(|named| named.method == aim.method && covers(named))
                };
                if !is_lambda(&own.name) {
                    let examined = self
                        .ledger
                        .lock()
                        .examined
                        .get(&(own.name.clone(), loader_hash(vm, vm.tool.loader(class))))
                        .copied();
                    let is_stale = examined.is_none_or(|count| count <= number)
                        || findings.reasons.contains(&Reason::Lambda(number));
                    methods
                        .iter()
                        .filter(|method| lineage.means(&method.member))
                        .for_each(|method| self.note(vm, own, method, aim, is_stale, findings));
                } else if !is_counted() {
                    ids.into_iter()
                        .zip(&methods)
                        .for_each(|method| self.follow_lambda(vm, class, method, aim, findings));
                }
                if aim.class.is_some() && aim.covers_subtypes() {
                    self.find_inherited(vm, &ancestry, (number, aim, &lineage), findings);
                }
            }
            Some(())
        });
    }

    pub fn found(&self, aim: &Aim, class: &str, method: &Member) -> Match {
        let (pattern, lambda_arity) =
            (self.patterns[aim.pattern].number, aim.lambda.as_ref().map(|lambda| lambda.arity));
        Match { pattern, class: class.into(), method: method.clone(), lambda_arity, obstacle: None }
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
            obstacle: (member.flags & NATIVE != 0).then_some(Obstacle::Native),
            ..self.found(aim, &class.name, member)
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
        (number, aim, lineage): (usize, &Aim, &Lineage),
        findings: &mut Findings,
    ) {
        let (heirs, mut overridden) =
            (Vec::from_iter(ancestry.iter().filter(|named| aim.is_class(&named.name))), BTreeSet::new());
        for ancestor in ancestry {
            let is_covered = heirs.iter().any(|heir| vm.env.is_subtype(ancestor.class, heir.class));
            // A bridge to a method of the same descriptor only makes that public.
            let hides = |method: &Declared| method.forwards_to.as_ref() != Some(&method.member.descriptor);
            for (_, method) in
                declared(vm, ancestor.class, aim).into_iter().flatten().filter(|(_, method)| hides(method))
            {
                let is_inherited = overridden.insert(method.member.descriptor.clone())
                    && !is_covered
                    && method.member.flags & PRIVATE == 0;
                if is_inherited && lineage.means(&method.member) {
                    let reasons =
                        Vec::from_iter(heirs.iter().filter_map(|heir| {
                            self.inherit(vm, number, ancestor.class, &method, heir.class)
                        }));
                    if reasons.into_iter().filter(|&reason| findings.reasons.insert(reason)).count() > 0 {
                        self.note(vm, ancestor, &method, aim, true, findings);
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
        if hops > MAX_HOPS || !aim.fits(&self.patterns[aim.pattern], member) {
            return;
        }
        let new = vm.forwarded_call(class, id, |opcode, target| {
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
            Aim {
                pattern: aim.pattern,
                class: Some(target.class.into()),
                method: target.name.into(),
                lambda: Some(lambda),
            }
        });
        let Some(new) = new else { return };
        let ledger = self.ledger.lock();
        let known = self.aims.iter().find(|(_, known)| **known == new).map(|(number, _)| number);
        let reason = Reason::Lambda(known.unwrap_or_else(|| self.aims.push(new)));
        findings.reasons.extend((!ledger.settled.contains(&reason)).then_some(reason));
    }
}

pub fn loader_hash(vm: Vm, loader: Option<Object>) -> i32 {
    loader.map_or(0, |loader| vm.tool.identity_hash(loader))
}
