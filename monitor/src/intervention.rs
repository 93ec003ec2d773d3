//! The parts of a spec that act on the monitored program, or run outside the monitor.

use pltrace_evaluator::{Binary, Effect, Value};
use smol_str::SmolStr;

use crate::syntax::ast::Expression;
use crate::syntax::words;
use crate::{EventId, Sources, Span, ValueType};

/// One use of `deny`, `exec` or the like, or of a [`Call`].
#[derive(Clone, Debug)]
pub struct Intervention {
    pub span: Span,
    pub effect: Effect,
    /// Those that are constants have their value.
    pub arguments: Vec<Option<Value>>,
    /// The event of its rule, and then every event that can lead to that one through `emit`.
    pub causes: Vec<EventId>,
}

/// Code that only the program, or a compiler, can make sense of.
#[derive(Clone, Debug)]
pub struct Call {
    pub span: Span,
    /// What recordings call it: the same, or for a block the name of its condition or action.
    pub label: Span,
    pub body: CallBody,
    /// Absent for a monitor-side block.
    pub side: Option<SystemSide>,
    /// The values that the monitor gives it, in order.
    pub supplied: Vec<Supplied>,
    /// Absent if its result is not used.
    pub result: Option<ValueType>,
    /// See [`Spec::for_components`](crate::Spec::for_components).
    pub is_elsewhere: bool,
}

impl Call {
    /// Whether it is a block that keeps variables from one call to the next.
    pub fn has_statics(&self, sources: &Sources) -> bool {
        let CallBody::Block { text, .. } = self.body else { return false };
        let words = Vec::from_iter([""].into_iter().chain(words(sources.text(text)).map(|(word, _)| word)));
        words
            .array_windows()
            .any(|&[before, word, after]| word == "static" && before != "import" && after != "const")
    }
}

#[derive(Clone, Debug)]
pub enum CallBody {
    Expression(Expression),
    Assignment {
        target: Expression,
        operator: Option<Binary>,
        value: Expression,
    },
    /// `text` is what lies between the braces. With no language, it is that of the component.
    Block {
        language: Option<Language>,
        text: Span,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Language {
    C,
    Java,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SystemSide {
    /// Absent for the process that raised the event.
    pub component: Option<SmolStr>,
    pub is_thread_safe: bool,
}

#[derive(Clone, Debug)]
pub struct Supplied {
    /// The part of the expression that it stands for, or a block's name for it.
    pub span: Span,
    pub value_type: ValueType,
    /// The event and the position of the parameter that it is, if it is one.
    pub origin: Option<(EventId, usize)>,
}
