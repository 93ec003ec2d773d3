//! Decides by the stack whether a call is one that a pattern means. Only the sites that need to, do.

use super::aims::Aim;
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
    /// Whether the pattern means its method, and whether that calls the very method that the site's aim names.
    Lambda {
        is_meant: bool,
        calls_aim: bool,
    },
    Other,
}

impl Session {
    pub fn is_call_of_its_own(&self, vm: Vm, site: &Site) -> bool {
        let Some(aim) = self.survey.aims.get(site.aim) else { return false };
        let kind = |method: Id| {
            let known = site.callers.lock().get(&method).copied();
            known.unwrap_or_else(|| {
                let kind = vm.env.frame(|| self.classify(vm, site, aim, method)).unwrap_or(Caller::Other);
                *site.callers.lock().entry(method).or_insert(kind)
            })
        };
        let callers = (CALLER_DEPTH..)
            .map_while(|depth| vm.tool.frame(depth))
            .map(|(method, offset)| (kind(method), method, offset));
        let mut callers = callers.filter(|&(kind, ..)| kind != Caller::Bridge);
        match &aim.lambda {
            Some(lambda) => (0..=lambda.hops).all(|hop| {
                matches!(callers.next(), Some((Caller::Lambda { is_meant, calls_aim }, ..))
                    if (calls_aim || hop > 0) && (is_meant || hop < lambda.hops))
            }),
            None => !callers.next().is_some_and(|(kind, method, offset)| {
                kind == Caller::Overrider
                    && bytecode::passes_on(&vm.tool.instructions(method), &aim.method, offset)
            }),
        }
    }

    fn classify(&self, vm: Vm, site: &Site, aim: &Aim, id: Id) -> Option<Caller> {
        let (method, class) = (vm.tool.method(id)?, vm.named(vm.tool.declaring_class(id)?));
        if is_lambda(&class.name) {
            // A pattern's own aim has the pattern's position.
            let (named, ancestry) = (self.survey.aims.get(aim.pattern)?, vm.ancestry(class.class));
            let is_meant = named.fits(&self.survey.patterns[aim.pattern], &method)
                && named.covers(ancestry.iter().map(|named| &*named.name));
            let calls_aim = vm.forwarded_call(class.class, id, |_, target| {
                aim.is_class(target.class)
                    && target.name == aim.method
                    && aim.lambda.as_ref().is_some_and(|lambda| lambda.descriptor == target.descriptor)
            })?;
            return Some(Caller::Lambda { is_meant, calls_aim });
        }
        if method.name == aim.method && method.flags & BRIDGE != 0 {
            return Some(Caller::Bridge);
        }
        let is_related =
            method.name == aim.method && (class.name == site.class) == (aim.method == CONSTRUCTOR);
        (is_related && self.is_hooked(site.aim, class.name, method.descriptor)).then_some(Caller::Overrider)
    }
}
