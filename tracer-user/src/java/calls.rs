//! From a spec's system-side bodies to what a JVM's agent is told.

use std::collections::BTreeMap;

use pltrace_agent::classfile::descriptor::{self, BOXES};
use pltrace_agent::protocol::{CONSTRUCTOR, Calls, Match, Term};
use pltrace_monitor::ast::{Expression, ExpressionKind, Pattern};
use pltrace_monitor::{Call, CallBody, Diagnostic, Effect, EventId, Language, Spec, Value, ValueType};

use super::blocks;
use super::listing::declaration;
use super::patterns::{Wanted, end_of_class};
use crate::boundary::Placement;
use crate::target::{Roles, Target};

/// One call that JVMs may have to make.
#[derive(Clone)]
pub struct Ability {
    pub roles: Roles,
    pub term: usize,
    /// The events whose thread may make it.
    pub events: Vec<EventId>,
    pub is_for_servants: bool,
    /// The spec itself says that its component is a JVM.
    pub is_surely_java: bool,
}

#[derive(Clone, Default)]
pub struct Repertoire {
    pub abilities: BTreeMap<u32, Ability>,
    pub calls: Calls,
    /// By call, the term that is to have its block's classes.
    pub blocks: Vec<(u32, usize)>,
    /// For each value that the call at hand is given, which of its method's parameters it is, counted from the last.
    parameters: Vec<Option<usize>>,
}

impl Repertoire {
    pub fn of(spec: &Spec, targets: &[Target], errors: &mut Vec<Diagnostic>) -> Self {
        let mut repertoire = Self::default();
        for placement in Placement::all(spec) {
            let is_java = |event: &&&pltrace_monitor::EventType| {
                event.sources.iter().any(|source| matches!(source.pattern, Pattern::Method(_)))
            };
            let events = Vec::from_iter(
                placement
                    .causes
                    .iter()
                    .filter(is_java)
                    .filter(|cause| placement.may_run_at(cause))
                    .map(|cause| cause.id),
            );
            let (language, roles) = (placement.language(), placement.roles(targets));
            let has_jvm = targets.iter().any(|target| {
                target.role & roles != 0 && (target.is_held || super::hotspot::may_be_machine(target))
            });
            let is_for_servants =
                placement.may_be_remote() && language.map_or(has_jvm, |language| language == Language::Java);
            if is_for_servants
                || !events.is_empty() && (placement.side.component.is_none() || language != Some(Language::C))
            {
                let is_surely_java = language == Some(Language::Java) || !events.is_empty();
                let origins = placement
                    .call
                    .supplied
                    .iter()
                    .map(|supplied| supplied.origin.filter(|(event, _)| events == [*event]));
                repertoire.parameters = origins.map(|origin| parameter_of(spec, origin?)).collect();
                match repertoire.body(placement.number, placement.call) {
                    Ok(term) => {
                        _ = repertoire.abilities.insert(
                            placement.number,
                            Ability { roles, term, events, is_for_servants, is_surely_java },
                        )
                    }
                    Err(error) => errors.extend(is_surely_java.then_some(error)),
                }
                let may_be_object = |supplied: &&pltrace_monitor::Supplied| {
                    matches!(supplied.value_type, ValueType::Any | ValueType::Flag | ValueType::Object)
                };
                repertoire.calls.keeps_objects |=
                    placement.call.supplied.iter().filter(may_be_object).any(|supplied| {
                        supplied.origin.is_none_or(|(event, _)| !placement.may_run_at(spec.event_type(event)))
                    });
            }
        }
        repertoire
    }

    pub fn roles(&self) -> Roles {
        self.abilities.values().fold(0, |roles, ability| roles | ability.roles)
    }

    pub fn serves(&self, roles: Roles) -> bool {
        self.abilities.values().any(|ability| ability.is_for_servants && ability.roles & roles != 0)
    }

    /// See [`Calls::own`].
    pub fn own(&self, spec: &Spec, roles: Roles) -> BTreeMap<u32, (usize, Option<ValueType>)> {
        let own = self
            .abilities
            .iter()
            .filter(|(_, ability)| ability.roles & roles != 0 && !ability.events.is_empty());
        own.map(|(&call, ability)| (call, (ability.term, spec.call(call).result))).collect()
    }

    fn add(&mut self, term: Term) -> usize {
        self.calls.terms.push(term);
        self.calls.terms.len() - 1
    }

    fn body(&mut self, number: u32, call: &Call) -> Result<usize, Diagnostic> {
        let term = match &call.body {
            CallBody::Expression(expression) => return self.term(call, expression),
            &CallBody::Assignment { ref target, operator, ref value } => {
                let target = self.term(call, target)?;
                let Term::Field(holder, field) = self.calls.terms[target].clone() else {
                    return Err(Diagnostic::error(call.span, "only a field can be assigned to")
                        .help("use a `java { }` block"));
                };
                Term::Assign { holder, field, operator, value: self.term(call, value)? }
            }
            CallBody::Block { language: Some(Language::C), .. } => {
                return Err(Diagnostic::error(
                    call.span,
                    "this is C, but its event comes from a Java method",
                ));
            }
            CallBody::Block { .. } => {
                let (class, arguments) = (
                    self.add(Term::Defined(Vec::new())),
                    (0..call.supplied.len()).map(|position| self.add(Term::Supplied(position))).collect(),
                );
                self.blocks.push((number, class));
                Term::Method(class, blocks::METHOD.into(), arguments)
            }
        };
        Ok(self.add(term))
    }

    fn term(&mut self, call: &Call, expression: &Expression) -> Result<usize, Diagnostic> {
        let term = match &expression.kind {
            _ if let Some(position) =
                call.supplied.iter().position(|supplied| supplied.span == expression.span) =>
            {
                Term::Supplied(position)
            }
            ExpressionKind::Name(name) => Term::Field(self.add(Term::OwnClass), name.to_string()),
            ExpressionKind::Call(name, arguments) => {
                Term::Method(self.add(Term::OwnClass), name.text.to_string(), self.terms(call, arguments)?)
            }
            ExpressionKind::Field(holder, name) => {
                Term::Field(self.holder(call, holder)?, name.text.to_string())
            }
            ExpressionKind::MethodCall(holder, name, arguments) => {
                Term::Method(self.holder(call, holder)?, name.text.to_string(), self.terms(call, arguments)?)
            }
            ExpressionKind::Index(array, keys) if keys.len() == 1 => {
                Term::Element(self.term(call, array)?, self.term(call, &keys[0])?)
            }
            ExpressionKind::Cast(written, value) => {
                let is_meant = |&&(class, letter): &&(&str, u8)| {
                    class.rsplit('/').next() == Some(&written.text)
                        || descriptor::in_source(&char::from(letter).to_string()) == written.text
                };
                let Some(&(_, letter)) = BOXES.iter().find(is_meant) else { return self.term(call, value) };
                Term::Convert(letter, self.term(call, value)?)
            }
            _ => {
                return Err(Diagnostic::error(
                    expression.span,
                    "this is not Java that pltrace can run by itself",
                )
                .help("put it in a `java { }` block"));
            }
        };
        Ok(self.add(term))
    }

    fn terms(&mut self, call: &Call, expressions: &[Expression]) -> Result<Vec<usize>, Diagnostic> {
        expressions.iter().map(|expression| self.argument(call, expression)).collect()
    }

    /// A number has the type that it would have in Java, if that is known, since this chooses among overloads.
    fn argument(&mut self, call: &Call, expression: &Expression) -> Result<usize, Diagnostic> {
        let (term, supplied) = (
            self.term(call, expression)?,
            call.supplied.iter().position(|supplied| supplied.span == expression.span),
        );
        Ok(match (&expression.kind, supplied.and_then(|position| self.parameters[position])) {
            (ExpressionKind::Literal(Value::Int(whole)), _) => {
                self.add(Term::Convert(if i32::try_from(*whole).is_ok() { b'I' } else { b'J' }, term))
            }
            (_, Some(from_last)) => self.add(Term::Declared(from_last, term)),
            _ => term,
        })
    }

    /// What comes before a dot may be a class.
    fn holder(&mut self, call: &Call, expression: &Expression) -> Result<usize, Diagnostic> {
        let path = std::iter::successors(Some(expression), |part| {
            if let ExpressionKind::Field(base, _) = &part.kind { Some(&**base) } else { None }
        });
        let name = |part: &'_ Expression| match &part.kind {
            _ if call.supplied.iter().any(|supplied| supplied.span == part.span) => None,
            ExpressionKind::Name(name) => Some(name.clone()),
            ExpressionKind::Field(_, name) => Some(name.text.clone()),
            _ => None,
        };
        let names = path.map(name).collect::<Option<Vec<_>>>().unwrap_or_default();
        let names = Vec::from_iter(names.iter().rev().map(|name| &**name));
        // A lone name in capitals is a constant.
        let is_constant = matches!(names[..], [only] if only.len() > 4 && !only.contains(char::is_lowercase));
        match end_of_class(&names).filter(|last| last + 1 == names.len() && !is_constant) {
            Some(_) => Ok(self.add(Term::Class(names.join(".")))),
            None => self.term(call, expression),
        }
    }
}

/// Counted from the last, which a lambda's body has in common with its interface's method.
fn parameter_of(spec: &Spec, (event, position): (EventId, usize)) -> Option<usize> {
    let (event, mut found) = (spec.event_type(event), None);
    for source in &event.sources {
        let (Pattern::Method(written), name) = (&source.pattern, &event.parameters[position].name) else {
            return None;
        };
        let is_plain = !written.has_rest && source.bindings.iter().all(|(bound, _)| bound.text != *name);
        let own = written
            .arguments
            .iter()
            .rev()
            .position(|argument| argument.name.as_ref().is_some_and(|own| own.text == *name))?;
        (is_plain && *found.get_or_insert(own) == own).then_some(())?;
    }
    found
}

/// The `deny`s that cannot be carried out in a method that a pattern has matched.
pub fn impossible_denials(spec: &Spec, wanted: &Wanted, found: &Match) -> Vec<Diagnostic> {
    let result = descriptor::result(&found.method.descriptor);
    let denials = spec.interventions().iter().filter(|intervention| {
        intervention.effect == Effect::Deny && intervention.causes.contains(&wanted.event)
    });
    let check = |intervention: &pltrace_monitor::Intervention| {
        let reason = match (descriptor::letter(result), &intervention.arguments[..]) {
            _ if found.method.name == CONSTRUCTOR => "is a constructor, which can only `throw`".into(),
            (b'V', []) => return None,
            (b'V', _) => "returns nothing, so write `deny()`".into(),
            (b'L', [_])
            | (_, [None])
            | (b'Z', [Some(Value::Boolean(_))])
            | (b'F' | b'D', [Some(Value::Float(_))]) => return None,
            (letter, [Some(Value::Int(_))]) if letter != b'Z' => return None,
            _ => format!("returns {}, so `deny` needs such a value", descriptor::in_source(result)),
        };
        let method = pltrace_monitor::Printable(&declaration(&found.class, &found.method, true)).to_string();
        Some(Diagnostic::error(intervention.span, format!("`{method}` {reason}")))
    };
    denials.filter_map(check).collect()
}
