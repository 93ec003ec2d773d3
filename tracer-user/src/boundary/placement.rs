//! Where each system-side call runs: on the thread whose event waits for it, or on one of an agent's own.

use std::collections::BTreeMap;

use pltrace_monitor::ast::Pattern;
use pltrace_monitor::{
    Call, CallBody, Diagnostic, Effect, EventType, Intervention, Language, Spec, SystemSide,
};

use super::commands::signal_named;
use crate::target::{Roles, Target};

pub struct Placement<'s> {
    pub number: u32,
    pub call: &'s Call,
    pub side: &'s SystemSide,
    /// The events that can set it off, other than those that only rules emit.
    pub causes: Vec<&'s EventType>,
    spec: &'s Spec,
}

impl<'s> Placement<'s> {
    pub fn all(spec: &'s Spec) -> Vec<Self> {
        let mut all = BTreeMap::new();
        for Intervention { effect, causes, .. } in spec.interventions() {
            if let &Effect::Call(number) = effect
                && let call @ Call { side: Some(side), is_elsewhere: false, .. } = spec.call(number)
            {
                let causes = causes
                    .iter()
                    .map(|&cause| spec.event_type(cause))
                    .filter(|event| !event.is_declared || !event.sources.is_empty() || event.is_elsewhere);
                // Without a component, it runs where its event does.
                let (here, elsewhere): (Vec<_>, Vec<_>) =
                    causes.partition(|event| !event.is_elsewhere || side.component.is_some());
                if !here.is_empty() || elsewhere.is_empty() {
                    all.insert(number, Self { number, call, side, causes: here, spec });
                }
            }
        }
        all.into_values().collect()
    }

    /// Whether the thread that raises this event can be the one to make the call.
    pub fn may_run_at(&self, event: &EventType) -> bool {
        let components = self.side.component.as_ref().zip(event.component.as_ref());
        event.blocks
            && components.is_none_or(|(own, other)| own == other)
            && self.causes.iter().any(|cause| cause.id == event.id)
    }

    /// Whether some event that sets it off has no thread that could.
    pub fn is_remote(&self) -> bool {
        self.causes.iter().any(|cause| !self.may_run_at(cause))
    }

    pub fn may_be_remote(&self) -> bool {
        self.is_remote()
            || self.side.component.is_some() && self.causes.iter().any(|cause| cause.component.is_none())
    }

    /// Those of the processes that may have to make it.
    pub fn roles(&self, targets: &[Target]) -> Roles {
        let of_cause = |cause: &&EventType| {
            Target::roles_playing(self.side.component.as_deref().or(cause.component.as_deref()), targets)
        };
        self.causes.iter().map(of_cause).fold(0, |all, roles| all | roles)
    }

    /// That of its component, as far as the spec tells.
    pub fn language(&self) -> Option<Language> {
        if let CallBody::Block { language: language @ Some(_), .. } = self.call.body {
            return language;
        }
        let is_of_component = |event: &&EventType| match &self.side.component {
            Some(_) => event.component == self.side.component,
            None => self.causes.iter().any(|cause| cause.id == event.id),
        };
        let patterns = self
            .spec
            .events()
            .filter(is_of_component)
            .flat_map(|event| &event.sources)
            .map(|source| &source.pattern);
        // A JVM's USDT probes are native, so one Java pattern decides.
        patterns
            .map(|pattern| matches!(pattern, Pattern::Method(_)))
            .max()
            .map(|is_java| if is_java { Language::Java } else { Language::C })
    }
}

/// Those that show only when a spec is to run live.
pub fn mistakes(spec: &Spec, targets: &[Target]) -> Vec<Diagnostic> {
    let is_open_to_all = targets.iter().any(|target| target.process.is_none() && target.admission.is_open());
    let unplayed = Placement::all(spec).into_iter().filter_map(|placement| {
        let is_unplayed =
            !targets.is_empty() && placement.roles(targets) == 0 && !placement.causes.is_empty();
        let name = placement.side.component.as_ref().filter(|_| is_unplayed)?;
        let error = Diagnostic::error(placement.call.span, format!("no target plays the component `{name}`"));
        Some(error.help(format!("add `--pid {name}=PID` or `--exe {name}=PATH`")))
    });
    let mut mistakes = Vec::from_iter(unplayed.chain(mistakes_of_all(spec, is_open_to_all)));
    mistakes.sort_by_key(|mistake| mistake.span);
    mistakes.dedup_by_key(|mistake| mistake.span);
    mistakes
}

/// Those that do not depend on the targets, but for whether any local user can start one.
pub fn mistakes_of_all(spec: &Spec, is_open_to_all: bool) -> Vec<Diagnostic> {
    let needs_user = |span, what: &str| {
        let error =
            Diagnostic::error(span, format!("any local user could set off {what}, by starting the program"));
        is_open_to_all
            .then(|| error.help("say whose processes count, with --user, or with `user` in a configuration"))
    };
    let of_action = |Intervention { span, effect, arguments, causes }: &Intervention| {
        let mut own = causes
            .iter()
            .map(|&cause| spec.event_type(cause))
            .filter(|cause| !cause.is_declared || !cause.sources.is_empty());
        match (*effect, &arguments[..]) {
            (Effect::Signal, [Some(name)]) => {
                Some(Diagnostic::error(*span, signal_named(name).err()?.to_string()))
            }
            (Effect::Exec, _) => needs_user(*span, "`exec`"),
            (Effect::Call(call), _) => match spec.call(call) {
                call @ Call { side: None, .. } if call.has_statics(spec.sources()) => {
                    let message = "a monitor-side block runs in any of several workers, so its `static` variables would not last";
                    Some(Diagnostic::error(call.label, message).help("keep them in `state`"))
                }
                Call { side: Some(SystemSide { component: component @ Some(_), .. }), span, .. }
                    if own.any(|cause| cause.component != *component) =>
                {
                    needs_user(*span, "a call into another component")
                }
                _ => None,
            },
            _ => None,
        }
    };
    spec.interventions().iter().filter_map(of_action).collect()
}
