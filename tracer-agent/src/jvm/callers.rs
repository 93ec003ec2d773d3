//! Decides by the stack whether a call is one that a pattern means. Only the sites that need to, do.

use super::classes::{Vm, is_lambda};
use super::jni::Id;
use super::session::Session;
use super::site::Site;
use crate::classfile::{BRIDGE, bytecode};
use crate::protocol::CONSTRUCTOR;

/// Below the agent's native method and the hooked one.
const CALLER_DEPTH: usize = 2;

#[derive(Clone, Copy, PartialEq)]
pub enum Caller {
    Bridge,
    /// It has been counted itself, and may be passing its call on.
    Overrider,
    /// The method of a lambda that the pattern means.
    Lambda,
    Other,
}

impl Session {
    pub fn is_call_of_its_own(&self, vm: Vm, site: &Site) -> bool {
        let Some(aim) = self.survey.aims.get(site.aim) else { return false };
        let kind = |method: Id| {
            let known = site.callers.lock().get(&method).copied();
            known.unwrap_or_else(|| {
                let kind = vm.env.frame(|| self.classify(vm, site, method)).unwrap_or(Caller::Other);
                *site.callers.lock().entry(method).or_insert(kind)
            })
        };
        let callers = (CALLER_DEPTH..)
            .map_while(|depth| vm.tool.frame(depth))
            .map(|(method, offset)| (kind(method), method, offset));
        let mut callers = callers.filter(|&(kind, ..)| kind != Caller::Bridge);
        match &aim.lambda {
            Some(lambda) => callers.nth(lambda.hops).is_some_and(|(kind, ..)| kind == Caller::Lambda),
            None => !callers.next().is_some_and(|(kind, method, offset)| {
                kind == Caller::Overrider
                    && bytecode::passes_on(&vm.tool.instructions(method), &aim.method, offset)
            }),
        }
    }

    fn classify(&self, vm: Vm, site: &Site, id: Id) -> Option<Caller> {
        let (aim, method, class) =
            (self.survey.aims.get(site.aim)?, vm.tool.method(id)?, vm.named(vm.tool.declaring_class(id)?));
        if is_lambda(&class.name) {
            // A pattern's own aim has the pattern's position.
            let named = self.survey.aims.get(aim.pattern)?;
            let is_meant = named.fits(&self.survey.patterns[aim.pattern], &method)
                && named.covers(vm.ancestry(class.class).iter().map(|named| &*named.name));
            return is_meant.then_some(Caller::Lambda);
        }
        if method.name == aim.method && method.flags & BRIDGE != 0 {
            return Some(Caller::Bridge);
        }
        let is_related =
            method.name == aim.method && (class.name == site.class) == (aim.method == CONSTRUCTOR);
        (is_related && self.is_hooked(site.aim, class.name, method.descriptor)).then_some(Caller::Overrider)
    }
}
