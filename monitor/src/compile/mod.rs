//! From the [`Model`] to what the engine runs: code for each rule, and a route for each event.

mod generate;
mod layout;
mod routes;
pub(crate) mod slicing;

use std::sync::Arc;

use pltrace_evaluator::{Code, Value};

pub(crate) use self::layout::Layout;
use crate::EventId;
use crate::model::{KeyPattern, KeySet, Model, Test, Trigger};

pub(crate) struct Program {
    pub model: Arc<Model>,
    pub scopes: Vec<ScopePlan>,
    /// By event, then in scope order.
    pub routes: Vec<Vec<Route>>,
    pub shapes: Vec<Shape>,
}

pub(crate) struct ScopePlan {
    pub parent: Option<usize>,
    pub layout: Layout,
    /// The key sets by which instances are grouped, besides all of their keys.
    pub groups: Vec<KeySet>,
    /// The groups that serve one event only.
    pub private_groups: Vec<usize>,
    /// Each inner scope, and how to find its instances from one of this scope's.
    pub children: Vec<(usize, Lookup)>,
    /// The most arguments that one event has beyond the keys.
    pub history_width: usize,
    /// An instance in its initial state cannot be told from one that does not exist yet.
    pub is_forgettable: bool,
    /// The depth of the outermost scope whose state the rules here read.
    pub shallowest_state_read: u8,
    pub slicing: Option<slicing::SlicePlan>,
}

/// How to find the instances that agree on some keys.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Lookup {
    Exact,
    Group(usize),
    All,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Selector {
    pub keys: KeyPattern,
    pub lookup: Lookup,
}

/// What one event does in one scope.
pub(crate) struct Route {
    pub scope: usize,
    pub starts: Vec<Start>,
    /// One for each way in which the rules name keys.
    pub targets: Vec<Target>,
    pub rules: Vec<CompiledRule>,
    /// Everything here names all keys in one way and takes any arguments, so one lookup is enough.
    pub is_direct: bool,
    /// No pattern here has a literal or repeats a name.
    pub takes_any_arguments: bool,
}

pub(crate) struct Start {
    pub trigger: Trigger,
    pub parents: Selector,
    pub shape: u32,
}

pub(crate) struct Target {
    /// In a sliced scope, the selector has only the enclosing scopes' part of these.
    pub keys: KeyPattern,
    pub selector: Selector,
    pub shape: u32,
}

pub(crate) struct CompiledRule {
    pub name: Arc<str>,
    pub trigger: Trigger,
    /// The position of its [`Target`] in the route.
    pub target: usize,
    pub code: Code,
    pub reads_state: bool,
    /// If it is cut short, later verdicts may differ.
    pub has_consequences: bool,
    pub step: Option<slicing::Step>,
}

/// How an event is kept in a history: keys are known from the instance, so only the rest is stored.
#[derive(PartialEq)]
pub(crate) struct Shape {
    pub event: EventId,
    pub keys: KeyPattern,
    pub stored: Vec<usize>,
}

impl Program {
    /// With `joined_late`, rules also track which state has been written since the monitor started.
    pub fn new(model: Arc<Model>, joined_late: bool) -> Self {
        let plan = |scope: usize| ScopePlan {
            parent: model.scopes[scope].parent,
            layout: Layout::new(&model, scope, joined_late),
            groups: Vec::new(),
            private_groups: Vec::new(),
            children: Vec::new(),
            history_width: 0,
            is_forgettable: false,
            shallowest_state_read: 0,
            slicing: None,
        };
        let scopes = (0..model.scopes.len()).map(plan).collect();
        let routes = model.events.iter().map(|_| Vec::new()).collect();
        let mut program = Self { model: model.clone(), scopes, routes, shapes: Vec::new() };
        (0..model.scopes.len()).for_each(|scope| program.add_routes(&model, scope));
        program
    }
}

impl Trigger {
    /// Whether the arguments match the pattern's literals and repeated names.
    #[inline(always)]
    pub(crate) fn accepts(&self, arguments: &[Value]) -> bool {
        let passes = |test: &Test| match test {
            Test::Equals(position, value) => arguments[*position as usize] == *value,
            Test::Same(left, right) => arguments[*left as usize] == arguments[*right as usize],
        };
        self.filters.iter().any(|tests| tests.iter().all(passes))
    }

    /// The positions of the arguments that decide where the event goes.
    pub(crate) fn deciding_arguments(&self) -> impl Iterator<Item = usize> {
        let tested = self.filters.iter().flatten().flat_map(|test| match *test {
            Test::Equals(position, _) => [position; 2],
            Test::Same(left, right) => [left, right],
        });
        self.keys
            .named
            .iter()
            .map(|key| self.keys.arguments[key].into())
            .chain(tested.map(|position| position as usize))
    }
}
