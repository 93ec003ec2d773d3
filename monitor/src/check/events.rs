//! Event declarations.

use std::collections::HashMap;

use smol_str::SmolStr;

use super::types::{Scalar, TYPE_NAMES};
use super::{Check, Checker};
use crate::syntax::ast::{self, Item, Pattern};
use crate::{Diagnostic, EventId, EventType, Parameter, Span, ValueType};

/// An argument's position must fit a key pattern's byte.
const MAX_PARAMETERS: usize = 255;

#[derive(Default)]
pub(super) struct Events<'a> {
    pub by_name: HashMap<SmolStr, EventId>,
    pub declarations: HashMap<EventId, &'a ast::Event>,
    pub parameter_types: Vec<Vec<Scalar>>,
    /// By source, through all events.
    pub read_types: Vec<Vec<Scalar>>,
}

impl<'a> Checker<'a> {
    pub(super) fn declare_events(&mut self, root: &'a ast::Scope) {
        for (name, parameters) in [("$end", &[][..]), ("$exit", &[("pid".into(), ValueType::Int)])] {
            let id = self.add_event(name.into(), Span::default(), parameters);
            self.events.by_name.insert(name.into(), id);
        }
        self.declare_events_in(root);
    }

    fn declare_events_in(&mut self, scope: &'a ast::Scope) {
        for item in &scope.items {
            match item {
                Item::Event(event) => _ = self.declare_event(event),
                Item::Scope(inner) => self.declare_events_in(inner),
                _ => {}
            }
        }
    }

    pub(super) fn add_event(
        &mut self,
        name: SmolStr,
        span: Span,
        parameters: &[(SmolStr, ValueType)],
    ) -> EventId {
        let id = EventId(self.model.events.len() as u32);
        self.events
            .parameter_types
            .push(parameters.iter().map(|&(_, declared)| self.types.fresh(declared)).collect());
        let parameters =
            parameters.iter().cloned().map(|(name, value_type)| Parameter { name, value_type, field: None });
        let parameters = parameters.collect();
        self.model.events.push(EventType {
            is_elsewhere: false,
            id,
            name,
            span,
            component: None,
            parameters,
            sources: vec![],
            extractions: vec![],
            is_declared: false,
            is_emitted: false,
            blocks: false,
            may_be_denied: false,
            has_calls: false,
            shortcut: None,
            sample: None,
        });
        id
    }

    fn declare_event(&mut self, event: &'a ast::Event) -> Check<()> {
        let name = &event.name;
        let component = event.component.as_ref().map(|component| component.text.clone());
        self.ordinary_name(name)?;
        if let Some(id) = self.events.by_name.get(&name.text) {
            let first = self.events.declarations[id];
            let same_component = self.model.events[id.index()].component == component;
            if first.spelling == event.spelling && first.is_async == event.is_async && same_component {
                return Ok(());
            }
            let message = format!(
                "`{}` is declared differently at {}",
                name.text,
                self.sources.locate(first.name.span)
            );
            return self.fail(
                Diagnostic::error(name.span, message)
                    .help("event names are global: rename one, or make them alike"),
            );
        }
        if event.parameters.len() > MAX_PARAMETERS {
            return self.fail(Diagnostic::error(
                name.span,
                format!("an event has at most {MAX_PARAMETERS} parameters"),
            ));
        }
        _ = self.distinct_names(event.parameters.iter().map(|parameter| &parameter.name));
        let declared =
            |parameter: &ast::Parameter| (parameter.name.text.clone(), self.parameter_type(parameter));
        let parameters: Vec<_> = event.parameters.iter().map(declared).collect();
        let id = self.add_event(name.text.clone(), name.span, &parameters);
        let declared = &mut self.model.events[id.index()];
        (declared.component, declared.sources, declared.is_declared) =
            (component, event.sources.clone(), true);
        self.events.by_name.insert(name.text.clone(), id);
        self.events.declarations.insert(id, event);
        event.sources.iter().for_each(|source| self.source(event, source));
        Ok(())
    }

    fn parameter_type(&mut self, parameter: &ast::Parameter) -> ValueType {
        let Some(declared) = &parameter.declared_type else { return ValueType::Any };
        match self.base_type(declared) {
            Ok(base) if base != ValueType::Clock && declared.map_depth == 0 => return base,
            Ok(_) => self.diagnostics.push(
                Diagnostic::error(declared.base.span, "an event cannot carry a map or a clock")
                    .help("keep it in `state`"),
            ),
            Err(_) => {}
        }
        ValueType::Any
    }

    pub(super) fn base_type(&mut self, declared: &ast::Type) -> Check<ValueType> {
        let name = &declared.base;
        if let Some(&(_, value_type)) = TYPE_NAMES.iter().find(|(known, _)| name.text == *known) {
            return Ok(value_type);
        }
        let error = Diagnostic::error(name.span, format!("`{}` is not a type", name.text));
        self.fail(match &*name.text {
            "long" | "short" | "unsigned" | "size_t" => error.help("`int` holds every 64-bit value"),
            "double" | "time" | "duration" => error.help("use `float`"),
            other => error
                .help("the types are `int`, `float`, `boolean`, `string`, `object` and `clock`")
                .suggest(other, TYPE_NAMES.map(|(name, _)| name)),
        })
    }

    /// Checks that a source gives each parameter one value.
    fn source(&mut self, event: &ast::Event, source: &ast::Source) {
        let parameters = || event.parameters.iter().map(|parameter| &*parameter.name.text);
        _ = self.distinct_names(source.bindings.iter().map(|(name, _)| name));
        for (name, _) in
            source.bindings.iter().filter(|(name, _)| !parameters().any(|known| name.text == known))
        {
            let message = format!("`{}` is not a parameter of `{}`", name.text, event.name.text);
            let error = Diagnostic::error(name.span, message).help("add it to the event's parameters");
            self.diagnostics.push(error.suggest(&name.text, parameters()));
        }
        let receiver = match &source.pattern {
            Pattern::Function(_) | Pattern::Usdt { .. } => None,
            Pattern::Method(method) => method.receiver.as_ref(),
            Pattern::Line { .. } | Pattern::Term => return,
        };
        let named =
            || source.pattern.arguments().filter_map(|argument| argument.name.as_ref()).chain(receiver);
        _ = self.distinct_names(named());
        let given: Vec<_> =
            named().chain(source.bindings.iter().map(|(name, _)| name)).map(|name| &*name.text).collect();
        for name in event
            .parameters
            .iter()
            .map(|parameter| &parameter.name)
            .filter(|name| !given.contains(&&*name.text))
        {
            let help = format!("name it in the pattern, or add `where {{ {} := ...; }}`", name.text);
            let error = Diagnostic::error(name.span, format!("the pattern gives `{}` no value", name.text))
                .help(help);
            let spare = given.iter().copied().filter(|&given| !parameters().any(|known| known == given));
            self.diagnostics.push(error.suggest(&name.text, spare));
        }
    }

    pub(super) fn declared_parameters(&self, id: EventId) -> Vec<SmolStr> {
        let parameters = self.model.events[id.index()].parameters.iter();
        parameters
            .filter(|parameter| parameter.field.is_none())
            .map(|parameter| parameter.name.clone())
            .collect()
    }

    pub(super) fn settle_types(&mut self) {
        self.types.settle();
        for (event, types) in self.model.events.iter_mut().zip(&self.events.parameter_types) {
            for (parameter, &scalar) in event.parameters.iter_mut().zip(types) {
                parameter.value_type = self.types.of(scalar);
            }
        }
        for (names, scope) in self.scopes.iter().zip(&self.model.scopes) {
            for (&key, (component, elsewhere)) in &names.key_components {
                if let (ValueType::Object, Some(&span)) =
                    (self.types.of(names.key_types[key]), elsewhere.first())
                {
                    let message = format!(
                        "key `{}` is an object of `{component}`, which no other component can name",
                        scope.keys[key]
                    );
                    self.diagnostics
                        .push(Diagnostic::error(span, message).help("use an id that both components know"));
                }
            }
        }
    }
}
