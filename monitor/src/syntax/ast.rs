//! The syntax tree. A technology reads an event's [`Source`]s from it; the rest is for the checker.

use pltrace_evaluator::{Binary, Comparison, Value};
use smol_str::SmolStr;

use crate::{Language, Span, SystemSide};

#[derive(Clone, Debug)]
pub struct Name {
    pub text: SmolStr,
    pub span: Span,
}

/// Where an event comes from in a running program.
#[derive(Clone, Debug)]
pub struct Source {
    pub pattern: Pattern,
    pub span: Span,
    /// The `where` clause.
    pub bindings: Vec<(Name, Expression)>,
    /// The `when` clause.
    pub filter: Option<Expression>,
}

#[derive(Clone, Debug)]
pub enum Pattern {
    Function(FunctionPattern),
    Line {
        file: Name,
        line: u64,
        library: Option<Name>,
    },
    Usdt {
        provider: Name,
        probe: Name,
        arguments: Vec<PatternArgument>,
        library: Option<Name>,
    },
    Method(MethodPattern),
    /// An Erlang message or call. Its text is at the source's span.
    Term,
}

impl Pattern {
    /// The file that `in` names.
    pub fn library(&self) -> Option<&Name> {
        match self {
            Self::Function(FunctionPattern { library, .. })
            | Self::Line { library, .. }
            | Self::Usdt { library, .. } => library.as_ref(),
            Self::Method(_) | Self::Term => None,
        }
    }

    /// With the result, if the event is a return.
    pub fn arguments(&self) -> impl Iterator<Item = &PatternArgument> {
        let (arguments, result) = match self {
            Self::Function(function) => (&function.arguments[..], function.returning.as_ref()),
            Self::Usdt { arguments, .. } => (&arguments[..], None),
            Self::Method(method) => {
                (&method.arguments[..], method.returning.as_ref().or(method.throwing.as_ref()))
            }
            _ => (&[][..], None),
        };
        arguments.iter().chain(result)
    }
}

#[derive(Clone, Debug)]
pub struct FunctionPattern {
    pub function: Name,
    pub arguments: Vec<PatternArgument>,
    pub library: Option<Name>,
    /// Present if the event is the function's return.
    pub returning: Option<PatternArgument>,
}

/// A Java method or constructor.
#[derive(Clone, Debug)]
pub struct MethodPattern {
    /// Absent for any class.
    pub class: Option<Name>,
    pub receiver: Option<Name>,
    /// Absent for a constructor.
    pub method: Option<Name>,
    pub arguments: Vec<PatternArgument>,
    /// It ends in `...`.
    pub has_rest: bool,
    pub returning: Option<PatternArgument>,
    pub throwing: Option<PatternArgument>,
}

#[derive(Clone, Debug)]
pub struct PatternArgument {
    /// Absent for `_`, and for a bare type.
    pub name: Option<Name>,
    /// The C type as written, or the Java type without its type arguments.
    pub written_type: Option<Name>,
    pub span: Span,
}

#[derive(Clone, Debug)]
pub struct Expression {
    pub kind: ExpressionKind,
    pub span: Span,
}

#[derive(Clone, Debug)]
pub enum ExpressionKind {
    Literal(Value),
    /// A string with `{expressions}` in it, as its parts in order.
    Template(Vec<Expression>),
    /// Includes `_` and the `$` names.
    Name(SmolStr),
    Prefix(Prefix, Box<Expression>),
    Infix(Infix, Box<[Expression; 2]>),
    Conditional(Box<[Expression; 3]>),
    /// `base.field` and `base->field` alike.
    Field(Box<Expression>, Name),
    Index(Box<Expression>, Vec<Expression>),
    Call(Name, Vec<Expression>),
    MethodCall(Box<Expression>, Name, Vec<Expression>),
    Tuple(Vec<Expression>),
    Cast(Name, Box<Expression>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prefix {
    Not,
    Negate,
    BitNot,
    Dereference,
    AddressOf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Infix {
    And,
    Or,
    In,
    Compare(Comparison),
    Arithmetic(Binary),
}

#[derive(Clone, Debug)]
pub(crate) struct Scope {
    pub head: ScopeHead,
    pub span: Span,
    pub items: Vec<Item>,
}

#[derive(Clone, Debug)]
pub(crate) enum ScopeHead {
    File,
    Upon(EventUse),
    Foreach(Vec<Name>),
}

#[derive(Clone, Debug)]
pub(crate) enum Item {
    Variable(Variable),
    Event(Event),
    Condition(Routine),
    Action(Routine),
    Rule(Rule),
    Automaton(Automaton),
    Scope(Scope),
}

#[derive(Clone, Debug)]
pub(crate) struct Type {
    pub base: Name,
    /// The number of `[]` after the base.
    pub map_depth: u32,
}

#[derive(Clone, Debug)]
pub(crate) struct Variable {
    pub name: Name,
    pub declared_type: Type,
    pub initial: Option<Expression>,
}

#[derive(Clone, Debug)]
pub(crate) struct Parameter {
    pub name: Name,
    pub declared_type: Option<Type>,
}

#[derive(Clone, Debug)]
pub(crate) struct Event {
    pub name: Name,
    pub component: Option<Name>,
    pub is_async: bool,
    pub parameters: Vec<Parameter>,
    pub sources: Vec<Source>,
    /// The declaration's tokens, to tell whether a second declaration is the same.
    pub spelling: String,
}

/// A named condition or action.
#[derive(Clone, Debug)]
pub(crate) struct Routine {
    pub name: Name,
    pub parameters: Vec<Parameter>,
    pub side: Option<SystemSide>,
    pub body: Body,
}

#[derive(Clone, Debug)]
pub(crate) enum Body {
    Statements(Vec<Statement>),
    /// A `c { }` or `java { }` block.
    Foreign {
        language: Option<Language>,
        whole: Span,
        text: Span,
    },
}

#[derive(Clone, Debug)]
pub(crate) struct EventUse {
    pub name: Name,
    pub form: EventForm,
    pub span: Span,
}

#[derive(Clone, Debug)]
pub(crate) enum EventForm {
    Bare,
    Arguments(Vec<Expression>),
    /// `clock@duration`.
    Deadline(Expression),
}

#[derive(Clone, Debug)]
pub(crate) struct Rule {
    pub name: Option<Name>,
    pub event: EventUse,
    pub condition: Option<Expression>,
    pub actions: Vec<Statement>,
    pub span: Span,
}

#[derive(Clone, Debug)]
pub(crate) struct Automaton {
    pub name: Name,
    pub start: Vec<Name>,
    pub bad: Vec<Name>,
    pub accepting: Vec<Name>,
    pub transitions: Vec<Transition>,
}

#[derive(Clone, Debug)]
pub(crate) struct Transition {
    pub from: Name,
    pub to: Name,
    pub rule: Rule,
}

#[derive(Clone, Debug)]
pub(crate) struct Statement {
    pub kind: StatementKind,
    pub span: Span,
}

#[derive(Clone, Debug)]
pub(crate) enum StatementKind {
    /// `x++` and `x += e` have the operator; `x := e` has none.
    Assign {
        target: Expression,
        operator: Option<Binary>,
        value: Expression,
    },
    Declare(Name, Expression),
    If {
        condition: Expression,
        then: Vec<Statement>,
        otherwise: Vec<Statement>,
    },
    For {
        names: Vec<Name>,
        map: Expression,
        body: Vec<Statement>,
    },
    Emit(EventUse),
    Return(Expression),
    /// A call, an action's bare name, or a condition's result.
    Expression(Expression),
}
