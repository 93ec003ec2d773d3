//! The grammar of Java patterns.

use super::ast::{MethodPattern, Name, Parameter, PatternArgument};
use super::lexer::Kind;
use super::parser::{Parse, Parser};
use crate::Diagnostic;

const PRIMITIVES: [&str; 8] = ["boolean", "byte", "char", "short", "int", "long", "float", "double"];

impl Parser<'_> {
    /// A lone word is a value if it is one of the event's `parameters`.
    pub(super) fn method_pattern(&mut self, parameters: &[Parameter]) -> Parse<MethodPattern> {
        let is_parameter = |word: &str| parameters.iter().any(|parameter| parameter.name.text == word);
        let (class, receiver, method) = if self.eat_keyword("new") {
            (Some(self.java_type()?), None, None)
        } else if self.eat("*") {
            self.expect(".")?;
            (None, None, Some(self.java_name()?))
        } else {
            let first = self.java_type()?;
            let class = (self.peek().kind == Kind::Name && self.ahead(1).text == ".").then(|| first.clone());
            let (owner, method) = split_last(&if class.is_some() { self.java_type()? } else { first })?;
            match class {
                Some(_) if owner.text.contains('.') => {
                    let error = Diagnostic::error(owner.span, "a method's pattern starts with its class");
                    return Err(error.help("leave out the return type, as in `shop.Account a.pay(card)`"));
                }
                _ if class.is_some() || is_parameter(&owner.text) || owner.text == "this" => {
                    (class, Some(owner).filter(|name| name.text != "_"), Some(method))
                }
                _ => (Some(owner), None, Some(method)),
            }
        };
        let mut pattern = MethodPattern {
            class,
            receiver,
            method,
            arguments: Vec::new(),
            has_rest: true,
            returning: None,
            throwing: None,
        };
        if self.eat("(") {
            pattern.has_rest = false;
            self.list(")", |parser| {
                if pattern.has_rest {
                    return Err(parser.expected("`)`").help("`...` stands for all further arguments"));
                }
                pattern.has_rest = parser.eat("...") || parser.eat("…") || parser.eat(".") && parser.eat(".");
                if !pattern.has_rest {
                    pattern.arguments.push(parser.java_argument(&is_parameter)?);
                }
                Ok(())
            })?;
        }
        let outcome = if self.eat("uponReturning") {
            &mut pattern.returning
        } else if self.eat("uponThrowing") {
            &mut pattern.throwing
        } else {
            return Ok(pattern);
        };
        *outcome = Some(PatternArgument { name: None, written_type: None, span: self.previous().span });
        if self.eat("(") && !self.eat(")") {
            *outcome = Some(self.java_argument(&is_parameter)?);
            self.expect(")")?;
        }
        Ok(pattern)
    }

    fn java_argument(&mut self, is_parameter: &dyn Fn(&str) -> bool) -> Parse<PatternArgument> {
        self.eat_keyword("final");
        let first = self.java_type().map_err(|error| {
            error.help_if(
                matches!(self.peek().kind, Kind::Number | Kind::String),
                "to select calls by a value, name the argument and add `when (name == value)`",
            )
        })?;
        let is_type = PRIMITIVES.contains(&&*first.text)
            || first.text.contains(['.', '['])
            || first.text.starts_with(char::is_uppercase) && !is_parameter(&first.text);
        let start = first.span;
        let (written_type, name) = match self.peek().kind {
            Kind::Name => (Some(first), Some(self.name("the argument's name")?)),
            _ if is_type => (Some(first), None),
            _ => (None, Some(first)),
        };
        Ok(PatternArgument {
            name: name.filter(|name| name.text != "_"),
            written_type,
            span: self.span_from(start),
        })
    }

    /// Names joined by dots, with `[]` for each dimension. Type arguments are dropped, as they are by the JVM.
    fn java_type(&mut self) -> Parse<Name> {
        let Name { text, span } = self.java_name()?;
        let mut text = text.to_string();
        loop {
            if self.at("<") {
                self.skip_type_arguments()?;
            } else if self.eat(".") {
                text = text + "." + &self.java_name()?.text;
            } else if self.eat("...")
                || self.at("[") && self.ahead(1).text == "]" && self.eat("[") && self.eat("]")
            {
                text += "[]";
            } else {
                return Ok(Name { text: text.into(), span: self.span_from(span) });
            }
        }
    }

    fn skip_type_arguments(&mut self) -> Parse<()> {
        let mut depth = 0;
        loop {
            depth += match self.peek().text {
                "<" => 1,
                ">" => -1,
                ">>" => -2,
                "(" | ")" | "}" | "" => return Err(self.expected("`>`")),
                _ => 0,
            };
            self.advance();
            if depth <= 0 {
                return Ok(());
            }
        }
    }

    /// A `$` starts a token, but not a Java name.
    fn java_name(&mut self) -> Parse<Name> {
        let start = self.name("a name")?.span;
        while self.peek().text.starts_with('$') && !self.peek().after_space {
            self.advance();
        }
        Ok(self.text_of(self.span_from(start)))
    }
}

fn split_last(path: &Name) -> Parse<(Name, Name)> {
    let Some((owner, last)) = path.text.rsplit_once('.') else {
        let error = Diagnostic::error(path.span, "expected a method, as in `shop.Account a.pay(card)`");
        return Err(error);
    };
    let (mut before, mut after) = (path.span, path.span);
    (before.end, after.start) = (path.span.end - last.len() as u32 - 1, path.span.end - last.len() as u32);
    Ok((Name { text: owner.into(), span: before }, Name { text: last.into(), span: after }))
}
