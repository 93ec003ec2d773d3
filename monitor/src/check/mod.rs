//! Resolves names and checks types: from the syntax tree to the [`Model`].

mod automata;
mod calls;
mod events;
mod expressions;
mod extractions;
mod fields;
mod places;
mod routines;
mod scopes;
mod statements;
mod system_side;
mod triggers;
mod types;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use smol_str::SmolStr;

use self::types::{Scalar, Type, Types};
use crate::model::{Expression, Model, Place, Root, Trigger, VariableId};
use crate::syntax::{Parsed, ast};
use crate::{Diagnostic, EventId, Sources, Span, SystemSide, ValueType, limits};

/// `has_marks` makes the rules say how far they come, for a profile.
pub(crate) fn check(parsed: &Parsed, has_marks: bool) -> (Model, Vec<Diagnostic>) {
    let mut checker = Checker {
        sources: &parsed.sources,
        broken_names: &parsed.broken_names,
        diagnostics: Vec::new(),
        model: Model::default(),
        types: Types::default(),
        events: events::Events::default(),
        scopes: Vec::new(),
        map_keys: HashMap::new(),
        rule: RuleContext::default(),
        frame: Frame::default(),
        call_types: Vec::new(),
        emissions: Vec::new(),
        reads: None,
        has_marks,
        size: 0,
        depth: 0,
    };
    checker.declare_events(&parsed.root);
    checker.scope(&parsed.root, None);
    checker.extractions();
    checker.settle_types();
    checker.settle_reads();
    checker.settle_interventions();
    (checker.model, checker.diagnostics)
}

/// An error that has been reported. What contains it is not checked further.
#[derive(Debug)]
struct Reported;

type Check<T> = Result<T, Reported>;

struct Checker<'a> {
    sources: &'a Sources,
    broken_names: &'a HashSet<SmolStr>,
    diagnostics: Vec<Diagnostic>,
    model: Model,
    types: Types,
    events: events::Events<'a>,
    /// Parallel to the model's scopes.
    scopes: Vec<ScopeNames<'a>>,
    /// The first key seen at each position of each map.
    map_keys: HashMap<(VariableId, usize, usize), Scalar>,
    rule: RuleContext,
    frame: Frame,
    /// By call: those of its result, and of what it is supplied.
    call_types: Vec<(Option<Scalar>, Vec<Scalar>)>,
    /// Each event that a rule emits, after that rule's own.
    emissions: Vec<(EventId, EventId)>,
    /// Present while a Java source is checked.
    reads: Option<extractions::Reads>,
    has_marks: bool,
    size: usize,
    depth: usize,
}

#[derive(Default)]
struct ScopeNames<'a> {
    names: HashMap<SmolStr, Meaning<'a>>,
    key_types: Vec<Scalar>,
    /// The component of the first event that named each key.
    key_components: HashMap<usize, (SmolStr, Vec<Span>)>,
    /// What this scope does that a sliced one may not.
    beyond_slicing: Vec<(Span, &'static str)>,
    /// The first event that leaves out one of this scope's own keys.
    omission: Option<Span>,
}

#[derive(Clone, Copy)]
enum Meaning<'a> {
    Key(usize),
    Variable(VariableId, Type),
    Routine(routines::Routine<'a>),
    /// Its declaration had a mistake.
    Broken,
}

/// The rule being checked.
#[derive(Default)]
struct RuleContext {
    scope: usize,
    name: Arc<str>,
    /// Absent while a condition or an action is checked on its own.
    trigger: Option<Trigger>,
    locals: u32,
    /// The conditions and actions being written out, outermost first.
    expanding: Vec<Span>,
}

/// The names and the restrictions of the body being checked.
#[derive(Default)]
struct Frame {
    scope: usize,
    bindings: Vec<(SmolStr, Binding)>,
    side: Option<SystemSide>,
    /// In a condition, the type of its result.
    result: Option<Scalar>,
}

#[derive(Clone)]
struct Binding {
    value: Typed,
    is_variable: bool,
}

#[derive(Clone)]
struct Typed {
    expression: Expression,
    value_type: Type,
}

impl<'a> Checker<'a> {
    fn fail<T>(&mut self, diagnostic: Diagnostic) -> Check<T> {
        self.diagnostics.push(diagnostic);
        Err(Reported)
    }

    /// Fails for a name that is not declared, quietly if its declaration did not parse.
    fn fail_unknown<T>(&mut self, name: &str, diagnostic: Diagnostic) -> Check<T> {
        if self.broken_names.contains(name) { Err(Reported) } else { self.fail(diagnostic) }
    }

    /// Checks every item, even after one has failed, so that all mistakes are found at once.
    fn each<I, T>(
        &mut self,
        items: impl IntoIterator<Item = I>,
        mut check: impl FnMut(&mut Self, I) -> Check<T>,
    ) -> Check<Vec<T>> {
        let checked: Vec<_> = items.into_iter().map(|item| check(self, item)).collect();
        checked.into_iter().collect()
    }

    /// Counts a node of the model, whose size and depth can exceed the text's as routines are written out.
    fn nested<T>(&mut self, span: Span, check: impl FnOnce(&mut Self) -> Check<T>) -> Check<T> {
        self.size += 1;
        let excess = if self.size == limits::EXPANDED_SIZE {
            format!("has more than {} parts", limits::EXPANDED_SIZE)
        } else if self.size > limits::EXPANDED_SIZE {
            return Err(Reported);
        } else if self.depth > limits::NESTING {
            format!("nests more than {} deep", limits::NESTING)
        } else {
            self.depth += 1;
            let checked = check(self);
            self.depth -= 1;
            return checked;
        };
        let message = format!("with its conditions and actions written out, the spec {excess}");
        self.fail(Diagnostic::error(span, message).help("keep intermediate results in variables"))
    }

    fn typed(&mut self, expression: Expression, value_type: ValueType) -> Typed {
        Typed { expression, value_type: Type::Scalar(self.types.fresh(value_type)) }
    }

    fn new_local(&mut self) -> Root {
        self.rule.locals += 1;
        Root::Local(self.rule.locals - 1)
    }

    fn binding(&self, name: &str) -> Option<&Binding> {
        self.frame.bindings.iter().rev().find(|(bound, _)| bound == name).map(|(_, binding)| binding)
    }

    fn meaning(&self, name: &str) -> Option<Meaning<'a>> {
        self.model
            .enclosing_scopes(self.frame.scope)
            .find_map(|scope| self.scopes[scope].names.get(name).copied())
    }

    fn visible_names(&self) -> impl Iterator<Item = &str> {
        let declared =
            self.model.enclosing_scopes(self.frame.scope).flat_map(|scope| self.scopes[scope].names.keys());
        self.frame.bindings.iter().map(|(name, _)| name).chain(declared).map(SmolStr::as_str)
    }

    fn bind(&mut self, name: &ast::Name, value: Typed, is_variable: bool) {
        self.frame.bindings.push((name.text.clone(), Binding { value, is_variable }));
    }

    fn current_event(&self) -> Option<EventId> {
        self.rule.trigger.as_ref().map(|trigger| trigger.event)
    }

    fn forbid_when_sliced(&mut self, span: Span, what: &'static str) {
        if self.rule.trigger.is_some() {
            self.scopes[self.rule.scope].beyond_slicing.push((span, what));
        }
    }

    /// Checks that the current body may write `place`.
    fn writing(&mut self, place: &Place, span: Span) -> Check<()> {
        match place.root {
            Root::State(_) if self.frame.result.is_some() => {
                return self.fail(
                    Diagnostic::error(span, "a condition cannot change state").help("move this to an action"),
                );
            }
            Root::State(variable) if variable.scope != self.rule.scope => {
                self.forbid_when_sliced(span, "a write to outer state");
            }
            _ => {}
        }
        Ok(())
    }
}
