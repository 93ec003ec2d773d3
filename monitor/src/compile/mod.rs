//! From the [`Model`] to what the engine runs: code for each rule, and a route for each event.

mod afterlife;
mod facts;
mod generate;
mod lanes;
mod layout;
mod possible;
mod routes;
pub(crate) mod slicing;

use std::sync::Arc;

use pltrace_evaluator::{Code, Quick, Value};

pub(crate) use self::afterlife::{Afterlife, Remains};
pub(crate) use self::facts::Facts;
pub(crate) use self::generate::generate_value;
pub(crate) use self::lanes::{Lane, TableLane};
pub(crate) use self::layout::Layout;
use crate::model::{KeyPattern, KeySet, Model, Test, Trigger};
use crate::{EventId, Indexing, Options};

pub(crate) struct Program {
    pub model: Arc<Model>,
    pub scopes: Vec<ScopePlan>,
    /// By event, then in scope order.
    pub routes: Vec<Vec<Route>>,
    /// By event, the lane that does all of its work, if there is one.
    pub lanes: Vec<Option<Lane>>,
    pub table_lanes: Vec<Option<TableLane>>,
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
    /// By key. The plain strategy has none, and frees nothing.
    pub afterlives: Vec<Afterlife>,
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
    pub way: Way,
}

pub(crate) enum Way {
    General,
    /// Everything here names all keys in one way and takes any arguments, so one lookup is enough.
    Direct(Lane),
    /// In a sliced scope, every rule names the same keys in one way and takes any arguments. By rule.
    Sliced(Vec<Option<Lane>>),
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
    pub quick: Quick,
    pub reads_state: bool,
    pub asks: bool,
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
    pub fn new(model: Arc<Model>, options: &Options) -> Self {
        let plan = |scope: usize| ScopePlan {
            parent: model.scopes[scope].parent,
            layout: Layout::new(&model, scope, options.joined_late),
            groups: Vec::new(),
            private_groups: Vec::new(),
            children: Vec::new(),
            history_width: 0,
            is_forgettable: false,
            shallowest_state_read: 0,
            slicing: None,
            afterlives: Vec::new(),
        };
        let scopes = (0..model.scopes.len()).map(plan).collect();
        let routes = model.events.iter().map(|_| Vec::new()).collect();
        let mut program = Self {
            model: model.clone(),
            scopes,
            routes,
            lanes: Vec::new(),
            table_lanes: Vec::new(),
            shapes: Vec::new(),
        };
        (0..model.scopes.len()).for_each(|scope| program.add_routes(&model, scope));
        // The plain strategy takes no shortcut, so that it can vouch for them all.
        if options.indexing == Indexing::Fast {
            program.add_lanes();
            for (scope, ScopePlan { layout, afterlives, .. }) in program.scopes.iter_mut().enumerate() {
                let of = |key| Remains { model: &model, scope, layout, dead: KeySet::only(key) }.afterlife();
                *afterlives = (0..layout.keys).map(of).collect();
            }
        }
        program
    }
}

impl Route {
    fn triggers(&self) -> impl Iterator<Item = &Trigger> {
        let starts = self.starts.iter().map(|start| &start.trigger);
        starts.chain(self.rules.iter().map(|rule| &rule.trigger))
    }

    pub fn first_trigger(&self) -> &Trigger {
        self.triggers().next().expect("a route is made for a start or a rule")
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
