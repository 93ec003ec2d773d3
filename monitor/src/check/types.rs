//! Types, and their inference for the parameters that have none.

use pltrace_evaluator::{Clock, Map, Time, Value};

use crate::ValueType;

/// A set of values that must have one type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Scalar(usize);

#[derive(Clone, Copy, Debug)]
pub(super) enum Type {
    Scalar(Scalar),
    Map { element: ValueType, depth: u32 },
}

impl Type {
    pub fn described(self, types: &mut Types) -> String {
        match self {
            Self::Scalar(scalar) => types.of(scalar).described().into(),
            Self::Map { element, depth } => {
                let name = element.described().split(' ').next_back().unwrap_or_default();
                format!("a map (`{name}{}`)", "[]".repeat(depth as usize))
            }
        }
    }
}

pub(super) const TYPE_NAMES: [(&str, ValueType); 7] = [
    ("int", ValueType::Int),
    ("integer", ValueType::Int),
    ("float", ValueType::Float),
    ("boolean", ValueType::Boolean),
    ("string", ValueType::String),
    ("object", ValueType::Object),
    ("clock", ValueType::Clock),
];

/// What state starts as, and what an absent key reads as.
pub(super) fn zero(element: ValueType, map_depth: u32) -> Value {
    match element {
        _ if map_depth > 0 => Value::Map(Map::default()),
        ValueType::Int => 0.into(),
        ValueType::Float => 0.0.into(),
        ValueType::Boolean => false.into(),
        ValueType::String => "".into(),
        ValueType::Clock => Value::Clock(Clock::Stopped { elapsed: Time::default() }),
        _ => Value::Null,
    }
}

pub(super) fn type_of(value: &Value) -> ValueType {
    match value {
        Value::Boolean(_) => ValueType::Boolean,
        Value::Int(_) | Value::LargeInt(_) => ValueType::Int,
        Value::Float(_) | Value::Time(_) => ValueType::Float,
        Value::Text(_) => ValueType::String,
        _ => ValueType::Any,
    }
}

pub(super) fn is_numeric(value_type: ValueType) -> bool {
    matches!(value_type, ValueType::Number | ValueType::Int | ValueType::Float)
}

/// The most general type that satisfies both.
fn meet(left: ValueType, right: ValueType) -> Option<ValueType> {
    let includes = |general, special| match general {
        ValueType::Any => true,
        ValueType::Flag => {
            matches!(special, ValueType::Boolean | ValueType::Int | ValueType::Number | ValueType::Object)
        }
        ValueType::Number => is_numeric(special),
        _ => false,
    };
    if left == right || includes(left, right) { Some(right) } else { includes(right, left).then_some(left) }
}

/// A union-find of scalars.
#[derive(Default)]
pub(super) struct Types {
    parents: Vec<usize>,
    types: Vec<ValueType>,
    /// Operands of `<` and `+`, which are numbers unless something shows them to be strings.
    likely_numbers: Vec<Scalar>,
    /// Keys of one map, which have one type unless something shows otherwise.
    likely_alike: Vec<(Scalar, Scalar)>,
}

impl Types {
    pub fn fresh(&mut self, value_type: ValueType) -> Scalar {
        self.parents.push(self.parents.len());
        self.types.push(value_type);
        Scalar(self.parents.len() - 1)
    }

    fn root(&mut self, Scalar(mut node): Scalar) -> usize {
        while self.parents[node] != node {
            self.parents[node] = self.parents[self.parents[node]];
            node = self.parents[node];
        }
        node
    }

    pub fn of(&mut self, scalar: Scalar) -> ValueType {
        let root = self.root(scalar);
        self.types[root]
    }

    /// Returns false, and changes nothing, if the scalar cannot have this type.
    pub fn narrow(&mut self, scalar: Scalar, value_type: ValueType) -> bool {
        let root = self.root(scalar);
        meet(self.types[root], value_type).map(|narrowed| self.types[root] = narrowed).is_some()
    }

    pub fn unify(&mut self, left: Scalar, right: Scalar) -> bool {
        let (right_type, right_root, left_root) = (self.of(right), self.root(right), self.root(left));
        let fits = self.narrow(left, right_type);
        if fits {
            self.parents[right_root] = left_root;
        }
        fits
    }

    /// Makes two scalars comparable. An int and a float are, so numbers keep their own types.
    pub fn relate(&mut self, left: Scalar, right: Scalar) -> bool {
        if is_numeric(self.of(left)) || is_numeric(self.of(right)) {
            return self.narrow(left, ValueType::Number) && self.narrow(right, ValueType::Number);
        }
        self.unify(left, right)
    }

    pub fn expect_number(&mut self, scalar: Scalar) {
        self.likely_numbers.push(scalar);
    }

    pub fn expect_alike(&mut self, left: Scalar, right: Scalar) {
        self.likely_alike.push((left, right));
    }

    /// Applies the expectations that nothing has contradicted.
    pub fn settle(&mut self) {
        for (left, right) in std::mem::take(&mut self.likely_alike) {
            let is_text_or_open = |value_type| matches!(value_type, ValueType::Any | ValueType::String);
            if is_text_or_open(self.of(left)) && is_text_or_open(self.of(right)) {
                self.unify(left, right);
            }
        }
        for scalar in std::mem::take(&mut self.likely_numbers) {
            self.narrow(scalar, ValueType::Number);
        }
    }
}
