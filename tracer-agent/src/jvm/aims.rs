//! Which of a class's methods a pattern means.

use alloc::string::String;

use crate::classfile::{BRIDGE, STATIC, SYNTHETIC, descriptor};
use crate::protocol::{CONSTRUCTOR, Member, Moment, Pattern, Root, is_called};

/// Methods to hook for a pattern: those that it names, or those that a lambda of its interface runs.
#[derive(PartialEq)]
pub struct Aim {
    /// By position.
    pub pattern: usize,
    pub class: Option<String>,
    pub method: String,
    pub lambda: Option<Lambda>,
}

/// A lambda's own class cannot be changed, so the hook goes into the method that it calls.
#[derive(PartialEq)]
pub struct Lambda {
    pub descriptor: String,
    /// The interface's arguments are the last so many of that method's, counting its receiver.
    pub arity: usize,
    /// How many other lambdas a call goes through on its way there.
    pub hops: usize,
    pub is_virtual: bool,
    /// The compiler made the method for the lambda, so nothing else calls it.
    pub is_exclusive: bool,
}

#[derive(Clone)]
pub struct Declared {
    pub member: Member,
    /// For a bridge, the descriptor of the method that it calls.
    pub forwards_to: Option<String>,
}

impl Aim {
    pub fn is_class(&self, name: &str) -> bool {
        self.class
            .as_ref()
            .is_none_or(|class| if self.lambda.is_some() { class == name } else { is_called(name, class) })
    }

    pub fn covers_subtypes(&self) -> bool {
        self.lambda.as_ref().map_or(self.method != CONSTRUCTOR, |lambda| lambda.is_virtual)
    }

    /// `ancestry` starts with the class itself.
    pub fn covers<'a>(&self, ancestry: impl Iterator<Item = &'a str>) -> bool {
        ancestry.take(if self.covers_subtypes() { usize::MAX } else { 1 }).any(|name| self.is_class(name))
    }

    pub fn fits(&self, pattern: &Pattern, method: &Member) -> bool {
        if let Some(lambda) = &self.lambda {
            return method.name == self.method && method.descriptor == lambda.descriptor;
        }
        let is = |written: &Option<String>, actual| {
            written.as_ref().is_none_or(|written| is_called(&descriptor::in_source(actual), written))
        };
        let (mut parameters, result) =
            (descriptor::parameters(&method.descriptor), descriptor::result(&method.descriptor));
        let reads = |root| pattern.reads.iter().any(|read| read.root == root);
        let returns = pattern.moment == Moment::Return && self.method != CONSTRUCTOR;
        method.name == self.method
            && pattern.types.iter().all(|written| parameters.next().is_some_and(|actual| is(written, actual)))
            && (pattern.has_rest || parameters.next().is_none())
            && !(method.flags & STATIC != 0 && reads(Root::Receiver))
            && (!returns || is(&pattern.outcome_type, result) && !(result == "V" && reads(Root::Outcome)))
    }

    /// A call through a bridge is seen in the method that it leads to.
    pub fn means(&self, pattern: &Pattern, method: &Member, bridges: &[Declared]) -> bool {
        let leads_here = |bridge: &Declared| {
            bridge.forwards_to.as_ref() == Some(&method.descriptor) && self.fits(pattern, &bridge.member)
        };
        let is_generated =
            method.flags & if self.lambda.is_some() { BRIDGE } else { BRIDGE | SYNTHETIC } != 0;
        method.name == self.method
            && !is_generated
            && (self.fits(pattern, method) || bridges.iter().any(leads_here))
    }
}
