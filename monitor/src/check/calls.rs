//! The built-in functions.

use pltrace_evaluator::{Binary, Unary, Value};
use regex::Regex;

use super::expressions::{binary, unary};
use super::{Check, Checker, Meaning, Reported, Typed};
use crate::model::Expression;
use crate::syntax::ast::{self, Name};
use crate::{Diagnostic, Span, ValueType};

/// Each built-in function, as it is written.
pub(super) const FUNCTIONS: [&str; 12] = [
    "size(map)",
    "len(text)",
    "contains(text, part)",
    "startsWith(text, part)",
    "endsWith(text, part)",
    "matches(text, \"regex\")",
    "elapsed(clock)",
    "abs(number)",
    "min(a, b)",
    "max(a, b)",
    "int(number)",
    "float(number)",
];

pub(super) fn name_of(usage: &str) -> &str {
    usage.split('(').next().unwrap_or(usage)
}

impl Checker<'_> {
    pub(super) fn call(&mut self, name: &Name, arguments: &[ast::Expression], span: Span) -> Check<Typed> {
        match self.meaning(&name.text) {
            Some(Meaning::Routine(routine)) => return self.expand_condition(routine, Some(arguments), span),
            Some(Meaning::Broken) => return Err(Reported),
            _ => {}
        }
        let (expression, value_type) = match (&*name.text, arguments) {
            ("size", [map]) => (Expression::Size(self.map(map)?), ValueType::Int),
            ("len", [text]) => {
                (unary(Unary::Length, self.of_type(text, ValueType::String)?.0), ValueType::Int)
            }
            ("contains", [text, part]) => (self.text_test(Binary::Contains, text, part)?, ValueType::Boolean),
            ("startsWith", [text, part]) => {
                (self.text_test(Binary::StartsWith, text, part)?, ValueType::Boolean)
            }
            ("endsWith", [text, part]) => (self.text_test(Binary::EndsWith, text, part)?, ValueType::Boolean),
            ("matches", [text, regex]) => (self.regex_test(text, regex)?, ValueType::Boolean),
            ("elapsed", [clock]) => (Expression::Elapsed(self.clock(clock)?), ValueType::Float),
            ("abs", [number]) => return self.numeric(Unary::Absolute, number, ValueType::Number),
            ("min", [left, right]) => return self.arithmetic(Binary::Minimum, left, right),
            ("max", [left, right]) => return self.arithmetic(Binary::Maximum, left, right),
            ("int", [number]) => {
                (self.numeric(Unary::ToInt, number, ValueType::Number)?.expression, ValueType::Int)
            }
            ("float", [number]) => {
                (self.numeric(Unary::ToFloat, number, ValueType::Number)?.expression, ValueType::Float)
            }
            _ => return self.bad_call(name, span, "function or condition", &FUNCTIONS),
        };
        Ok(self.typed(expression, value_type))
    }

    /// Reports a call that fits none of `built_ins`.
    pub(super) fn bad_call<T>(
        &mut self,
        name: &Name,
        span: Span,
        what: &str,
        built_ins: &[&str],
    ) -> Check<T> {
        let text = &*name.text;
        if let Some(usage) = built_ins.iter().find(|usage| name_of(usage) == text) {
            let error = Diagnostic::error(span, format!("`{text}` has the wrong number of arguments"));
            return self.fail(error.help(format!("write `{usage}`")));
        }
        let error = Diagnostic::error(name.span, format!("there is no {what} named `{text}`"));
        let error = match text {
            "string" | "address" => error.help("use it in the event's `where` clause"),
            _ if self.events.by_name.contains_key(text) => {
                error.help(format!("to raise the event, write `emit {text}(...)`"))
            }
            _ => error
                .help("declare it in `conditions` or `actions`")
                .suggest(text, self.visible_names().chain(built_ins.iter().map(|usage| name_of(usage)))),
        };
        self.fail_unknown(text, error)
    }

    fn text_test(
        &mut self,
        operator: Binary,
        text: &ast::Expression,
        part: &ast::Expression,
    ) -> Check<Expression> {
        let (text, part) = (self.of_type(text, ValueType::String), self.of_type(part, ValueType::String));
        Ok(binary(operator, text?.0, part?.0))
    }

    fn regex_test(&mut self, text: &ast::Expression, regex: &ast::Expression) -> Check<Expression> {
        let text = self.of_type(text, ValueType::String).map(|(text, _)| Box::new(text));
        let pattern = match self.scalar(regex)?.0 {
            Expression::Constant(Value::Text(pattern)) => pattern,
            // A routine's parameter may be a constant where it is used.
            Expression::Argument(_) if self.rule.trigger.is_none() => "".into(),
            _ => {
                let error = Diagnostic::error(regex.span, "a regular expression must be a constant string");
                return self.fail(error.help("for text that varies, use `contains`"));
            }
        };
        let regexes = &mut self.model.regexes;
        let position = regexes.iter().position(|known| *known.as_str() == *pattern).unwrap_or(regexes.len());
        if position == regexes.len() {
            match Regex::new(&pattern) {
                Ok(compiled) => regexes.push(compiled),
                Err(error) => {
                    let reason = error.to_string();
                    let reason = reason.rsplit("error: ").next().unwrap_or_default();
                    return self.fail(
                        Diagnostic::error(regex.span, "this is not a regular expression").help(reason),
                    );
                }
            }
        }
        Ok(Expression::Matches { text: text?, regex: position as u32 })
    }
}
