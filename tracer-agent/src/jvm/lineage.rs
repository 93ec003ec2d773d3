//! What the supertypes of a class say about which of its methods an aim means.

use alloc::collections::BTreeSet;
use alloc::string::String;
use alloc::vec::Vec;

use super::aims::{Aim, Declared};
use super::classes::{Named, Vm};
use super::jni::{Id, Object};
use crate::classfile::{BRIDGE, PRIVATE, STATIC, descriptor};
use crate::protocol::{Member, Pattern};

pub struct Lineage<'a> {
    aim: &'a Aim,
    pattern: &'a Pattern,
    /// Those of the class and of its supertypes.
    bridges: Vec<Declared>,
    /// The parameters of the methods that override one of the aim's class. Absent if any method will do.
    overriding: Option<BTreeSet<String>>,
}

/// A class's methods of the aim's name, once it is linked.
pub fn declared(vm: Vm, class: Object, aim: &Aim) -> Option<Vec<(Id, Declared)>> {
    let declare = |(id, member): (Id, Member)| {
        let forwarded = || vm.forwarded_call(class, id, |_, target| target.descriptor.into());
        (id, Declared { forwards_to: (member.flags & BRIDGE != 0).then(forwarded).flatten(), member })
    };
    Some(
        vm.tool
            .methods(class)?
            .into_iter()
            .filter(|(_, member)| member.name == aim.method)
            .map(declare)
            .collect(),
    )
}

fn parameters(method: &str) -> String {
    descriptor::parameters(method).collect()
}

impl<'a> Lineage<'a> {
    /// `own` are the class's methods. This fails while a supertype that matters is not yet linked.
    pub fn of(
        vm: Vm,
        (aim, pattern): (&'a Aim, &'a Pattern),
        (class, own): (&str, &[Declared]),
        supertypes: &[Named],
    ) -> Option<Self> {
        let mut bridges = Vec::from_iter(own.iter().filter(|method| method.forwards_to.is_some()).cloned());
        if aim.is_class(class) || aim.lambda.is_some() {
            return Some(Self { aim, pattern, bridges, overriding: None });
        }
        let (named, mut overriding) =
            (Vec::from_iter(supertypes.iter().filter(|named| aim.is_class(&named.name))), BTreeSet::new());
        for supertype in supertypes {
            let is_above = named.iter().any(|named| vm.env.is_subtype(named.class, supertype.class));
            for (_, method) in declared(vm, supertype.class, aim)? {
                overriding.extend(
                    (is_above && method.member.flags & (PRIVATE | STATIC) == 0)
                        .then(|| parameters(&method.member.descriptor)),
                );
                bridges.extend(method.forwards_to.is_some().then_some(method));
            }
        }
        let overrides = |bridge: &&Declared| overriding.contains(&parameters(&bridge.member.descriptor));
        let through_bridges = Vec::from_iter(
            bridges
                .iter()
                .filter(overrides)
                .flat_map(|bridge| &bridge.forwards_to)
                .map(|target| parameters(target)),
        );
        overriding.extend(through_bridges);
        Some(Self { aim, pattern, bridges, overriding: Some(overriding) })
    }

    pub fn means(&self, method: &Member) -> bool {
        let overrides = |known: &BTreeSet<String>| {
            method.flags & (PRIVATE | STATIC) == 0 && known.contains(&parameters(&method.descriptor))
        };
        self.aim.means(self.pattern, method, &self.bridges) && self.overriding.as_ref().is_none_or(overrides)
    }
}
