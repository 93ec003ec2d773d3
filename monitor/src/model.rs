//! A checked spec: names are resolved, conditions and actions are written out, and automata are rules.

use std::sync::Arc;

use pltrace_evaluator::{Binary, Comparison, Context, Effect, Time, Unary, Value};
use regex::Regex;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use crate::profile::Piece;
use crate::{Call, EventId, EventType, Intervention, Span};

#[derive(Debug, Default)]
pub(crate) struct Model {
    pub events: Vec<EventType>,
    /// In text order, so a scope comes before its inner scopes. The file's is first.
    pub scopes: Vec<Scope>,
    pub timers: Vec<Timer>,
    pub sites: Vec<Site>,
    pub regexes: Vec<Regex>,
    /// The system-side calls, by their number.
    pub calls: Vec<Call>,
    pub interventions: Vec<Intervention>,
    /// Only if the rules have been given marks for a profile.
    pub pieces: Vec<Piece>,
}

#[derive(Debug)]
pub(crate) struct Scope {
    pub kind: ScopeKind,
    pub span: Span,
    pub parent: Option<usize>,
    pub depth: u8,
    /// The enclosing scopes' keys, then its own.
    pub keys: Vec<SmolStr>,
    pub outer_keys: usize,
    pub variables: Vec<Variable>,
    pub rules: Vec<Rule>,
}

#[derive(Debug)]
pub(crate) enum ScopeKind {
    File,
    Upon(Trigger),
    /// Every rule names every key.
    Foreach,
    /// A `foreach` in which some rule omits a key.
    Sliced,
}

impl Model {
    /// A scope, and then those around it.
    pub fn enclosing_scopes(&self, scope: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(scope), |&scope| self.scopes[scope].parent)
    }

    pub fn is_timer(&self, event: EventId) -> bool {
        self.timers.iter().any(|timer| timer.event == event)
    }
}

impl Scope {
    /// The event that starts it, if any, and those of its rules.
    pub fn triggers(&self) -> impl Iterator<Item = &Trigger> {
        let start = if let ScopeKind::Upon(trigger) = &self.kind { Some(trigger) } else { None };
        start.into_iter().chain(self.rules.iter().map(|rule| &rule.trigger))
    }

    pub fn all_keys(&self) -> KeySet {
        KeySet::first(self.keys.len())
    }

    pub fn own_keys(&self) -> KeySet {
        self.all_keys().without(KeySet::first(self.outer_keys))
    }
}

/// A set of a scope's keys, by position.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct KeySet(pub u32);

impl KeySet {
    pub fn first(count: usize) -> Self {
        Self((1 << count) - 1)
    }

    pub fn only(key: usize) -> Self {
        Self(1 << key)
    }

    pub fn has(self, key: usize) -> bool {
        self.0 >> key & 1 == 1
    }

    pub fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub fn among(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub fn covers(self, other: Self) -> bool {
        other.without(self).is_empty()
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    #[inline(always)]
    pub fn iter(self) -> impl Iterator<Item = usize> {
        let mut rest = self.0;
        std::iter::from_fn(move || {
            let key = (rest != 0).then_some(rest.trailing_zeros() as usize);
            rest &= rest.wrapping_sub(1);
            key
        })
    }
}

#[derive(Debug)]
pub(crate) struct Variable {
    pub initial: Value,
    /// A variable that is counted both up and down says nothing until it has been set.
    pub counted_up: bool,
    pub counted_down: bool,
    /// It holds its initial value between events, so it is known even when the monitor joins late.
    pub is_scratch: bool,
}

impl Variable {
    pub fn new(initial: Value) -> Self {
        Self { initial, counted_up: false, counted_down: false, is_scratch: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct VariableId {
    pub scope: usize,
    pub index: usize,
}

/// `clock@after`. Its event carries the keys of the clock's instance.
#[derive(Debug)]
pub(crate) struct Timer {
    pub clock: VariableId,
    pub after: Time,
    pub event: EventId,
}

/// A place that can report a violation.
#[derive(Debug)]
pub(crate) struct Site {
    pub rule: Arc<str>,
    pub span: Span,
}

/// An event as a rule names it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Trigger {
    pub event: EventId,
    pub keys: KeyPattern,
    /// The arguments must pass every test of one of these.
    pub filters: Vec<Vec<Test>>,
}

/// Which argument each key must equal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct KeyPattern {
    pub named: KeySet,
    pub arguments: [u8; crate::limits::KEYS],
}

impl KeyPattern {
    /// The part of it that concerns `keys`.
    pub fn on(self, keys: KeySet) -> Self {
        let named = self.named.among(keys);
        Self {
            named,
            arguments: std::array::from_fn(|key| if named.has(key) { self.arguments[key] } else { 0 }),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Test {
    Equals(u32, Value),
    Same(u32, u32),
}

#[derive(Debug)]
pub(crate) struct Rule {
    pub name: Arc<str>,
    pub trigger: Trigger,
    pub body: Vec<Statement>,
    pub locals: u32,
}

#[derive(Clone, Debug)]
pub(crate) struct Place {
    pub root: Root,
    pub keys: Vec<Expression>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Root {
    Local(u32),
    State(VariableId),
}

impl From<Root> for Place {
    fn from(root: Root) -> Self {
        Self { root, keys: Vec::new() }
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Expression {
    Constant(Value),
    Argument(u32),
    Key(usize),
    Context(Context),
    Read {
        place: Place,
        absent: Value,
    },
    Has(Place),
    Size(Place),
    Elapsed(VariableId),
    Unary(Unary, Box<Expression>),
    Binary(Binary, Box<[Expression; 2]>),
    Compare(Comparison, Box<[Expression; 2]>),
    Not(Box<Expression>),
    All(Vec<Expression>),
    Any(Vec<Expression>),
    Conditional(Box<[Expression; 3]>),
    Tuple(Vec<Expression>),
    Format(Vec<Expression>),
    Matches {
        text: Box<Expression>,
        regex: u32,
    },
    Ask {
        call: u32,
        arguments: Vec<Expression>,
    },
    /// A condition's body, up to its [`Statement::Return`].
    Block(Vec<Statement>),
}

impl Expression {
    pub fn read(root: Root) -> Self {
        Self::Read { place: root.into(), absent: Value::Null }
    }

    pub fn equals(self, other: Self) -> Self {
        Self::Compare(Comparison::Equal, Box::new([self, other]))
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Statement {
    Assign {
        place: Place,
        value: Expression,
        kind: Assignment,
    },
    Delete(Place),
    If {
        condition: Expression,
        then: Vec<Statement>,
        otherwise: Vec<Statement>,
    },
    /// Several locals take a key such as that of `m[a, b]` apart.
    For {
        locals: Vec<u32>,
        map: Place,
        body: Vec<Statement>,
    },
    Reset(VariableId),
    Stop(VariableId),
    Violation {
        site: u32,
        message: Expression,
    },
    Log(Expression),
    /// Stands for reports that need keys which are not known yet.
    Notice,
    Emit {
        event: EventId,
        arguments: Vec<Expression>,
    },
    Effect {
        effect: Effect,
        arguments: Vec<Expression>,
    },
    Done,
    Return(Expression),
    EndRule,
}

/// What a write shows about a variable whose earlier value was never seen.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Assignment {
    Plain,
    /// `x++`, `x := x - n` and the like.
    Count,
    /// Entering a bad state, which is no more certain than the state before it.
    Accusing,
}

impl Statement {
    pub fn set(root: Root, value: Expression) -> Self {
        Self::Assign { place: root.into(), value, kind: Assignment::Plain }
    }

    pub fn when(condition: Expression, then: Vec<Statement>) -> Self {
        Self::If { condition, then, otherwise: Vec::new() }
    }
}
