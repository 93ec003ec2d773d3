//! The grammar of expressions, with the precedence of C.

use pltrace_evaluator::{Binary, Comparison, Time, Value};

use super::ast::*;
use super::lexer::{Kind, Token};
use super::parser::{Parse, Parser};
use super::patterns::is_c_type_word;
use crate::{Diagnostic, Span};

/// What a Java body can cast to, beside the types that C has too.
const JAVA_TYPES: [&str; 10] =
    ["byte", "boolean", "Byte", "Short", "Character", "Integer", "Long", "Float", "Double", "Boolean"];

fn infix(text: &str) -> Option<(u8, Infix)> {
    Some(match text {
        "||" => (1, Infix::Or),
        "&&" => (2, Infix::And),
        "|" => (3, Infix::Arithmetic(Binary::BitOr)),
        "^" => (4, Infix::Arithmetic(Binary::BitXor)),
        "&" => (5, Infix::Arithmetic(Binary::BitAnd)),
        "==" => (6, Infix::Compare(Comparison::Equal)),
        "!=" => (6, Infix::Compare(Comparison::NotEqual)),
        "<" => (7, Infix::Compare(Comparison::Less)),
        "<=" => (7, Infix::Compare(Comparison::LessOrEqual)),
        ">" => (7, Infix::Compare(Comparison::Greater)),
        ">=" => (7, Infix::Compare(Comparison::GreaterOrEqual)),
        "in" => (7, Infix::In),
        "<<" => (8, Infix::Arithmetic(Binary::ShiftLeft)),
        ">>" => (8, Infix::Arithmetic(Binary::ShiftRight)),
        "+" => (9, Infix::Arithmetic(Binary::Add)),
        "-" => (9, Infix::Arithmetic(Binary::Subtract)),
        "*" => (10, Infix::Arithmetic(Binary::Multiply)),
        "/" => (10, Infix::Arithmetic(Binary::Divide)),
        "%" => (10, Infix::Arithmetic(Binary::Remainder)),
        _ => return None,
    })
}

impl Parser<'_> {
    pub fn expression(&mut self) -> Parse<Expression> {
        let depth = self.depth;
        let mut expression = self.operators(0)?;
        if self.eat("?") {
            self.deepen()?;
            let then = self.expression()?;
            self.expect(":")?;
            let (start, otherwise) = (expression.span, self.expression()?);
            expression =
                self.node(start, ExpressionKind::Conditional(Box::new([expression, then, otherwise])));
        }
        self.depth = depth;
        Ok(expression)
    }

    fn node(&self, start: Span, kind: ExpressionKind) -> Expression {
        Expression { kind, span: self.span_from(start) }
    }

    fn operators(&mut self, weaker_than: u8) -> Parse<Expression> {
        let (start, depth) = (self.peek().span, self.depth);
        let mut left = self.prefixed()?;
        self.depth = depth;
        while let Some((strength, operator)) =
            infix(self.peek().text).filter(|&(strength, _)| strength > weaker_than)
        {
            self.advance();
            self.deepen()?;
            let right = self.operators(strength)?;
            left = self.node(start, ExpressionKind::Infix(operator, Box::new([left, right])));
        }
        self.depth = depth;
        Ok(left)
    }

    fn prefixed(&mut self) -> Parse<Expression> {
        let start = self.peek().span;
        self.deepen()?;
        let prefix = match self.peek().text {
            "!" => Prefix::Not,
            "-" => Prefix::Negate,
            "~" => Prefix::BitNot,
            "*" => Prefix::Dereference,
            "&" => Prefix::AddressOf,
            _ => {
                let Some(target) = self.cast() else { return self.postfixed() };
                let operand = self.prefixed()?;
                return Ok(self.node(start, ExpressionKind::Cast(target, Box::new(operand))));
            }
        };
        self.advance();
        let operand = self.prefixed()?;
        Ok(self.node(start, ExpressionKind::Prefix(prefix, Box::new(operand))))
    }

    /// Takes `(type)`, if what is in the brackets can be nothing else.
    fn cast(&mut self) -> Option<Name> {
        let inside = self.at("(").then(|| &self.tokens[self.position + 1..])?;
        let length = inside.iter().position(|token| token.kind != Kind::Name && token.text != "*")?;
        let (first, last) = (inside[0], inside[length.checked_sub(1)?]);
        let operand_follows = inside
            .get(length + 1)
            .is_some_and(|next| matches!(next.kind, Kind::Name | Kind::Number) || next.text == "(");
        let is_type = last.text == "*"
            || (is_c_type_word(first.text) || JAVA_TYPES.contains(&first.text)) && operand_follows;
        if inside[length].text != ")" || first.kind != Kind::Name || !is_type {
            return None;
        }
        self.position += length + 2;
        Some(self.text_of(first.span.to(last.span)))
    }

    fn postfixed(&mut self) -> Parse<Expression> {
        let start = self.peek().span;
        let mut base = self.primary()?;
        loop {
            let is_tight = !self.peek().after_space && !self.ahead(1).after_space;
            let may_have_fields = !matches!(base.kind, ExpressionKind::Literal(_));
            let kind = if self.eat("[") {
                ExpressionKind::Index(Box::new(base), self.list("]", Self::expression)?)
            } else if self.at(".")
                || self.at("->") && may_have_fields && (is_tight || !self.arrow_ends_expression)
            {
                self.advance();
                let field = self.name("a field's name")?;
                match self.eat("(") {
                    true => {
                        ExpressionKind::MethodCall(Box::new(base), field, self.list(")", Self::expression)?)
                    }
                    false => ExpressionKind::Field(Box::new(base), field),
                }
            } else {
                return Ok(base);
            };
            self.deepen()?;
            base = self.node(start, kind);
        }
    }

    pub fn primary(&mut self) -> Parse<Expression> {
        let token = self.peek();
        let kind = match (token.kind, token.text) {
            (Kind::Number, _) => ExpressionKind::Literal(number(self.advance())?),
            (Kind::String, _) => ExpressionKind::Literal(self.string("a string")?.text.as_str().into()),
            (Kind::Character, _) => ExpressionKind::Literal(character(self.advance())?),
            (Kind::Name, "true" | "false") => ExpressionKind::Literal((self.advance().text == "true").into()),
            (Kind::Name, "null" | "NULL") => {
                self.advance();
                ExpressionKind::Literal(Value::Null)
            }
            (Kind::Name, _) => self.name_or_call()?,
            _ if self.eat("(") => match <[_; 1]>::try_from(self.list(")", Self::expression)?) {
                Ok([inner]) => inner.kind,
                Err(items) => ExpressionKind::Tuple(items),
            },
            _ => return Err(self.expected("a value")),
        };
        Ok(self.node(token.span, kind))
    }

    fn name_or_call(&mut self) -> Parse<ExpressionKind> {
        let mut name = self.name("a name")?;
        while self.eat("::") {
            let inner = self.name("a name")?;
            name = Name {
                text: format!("{}::{}", name.text, inner.text).into(),
                span: name.span.to(inner.span),
            };
        }
        if !self.eat("(") {
            return Ok(ExpressionKind::Name(name.text));
        }
        let is_message = matches!(&*name.text, "violation" | "log" | "throw" | "exec");
        let arguments = self.list(")", |parser| match parser.peek().kind {
            Kind::String if is_message && matches!(parser.ahead(1).text, ")" | ",") => parser.template(),
            _ => parser.expression(),
        })?;
        Ok(ExpressionKind::Call(name, arguments))
    }

    pub fn string(&mut self, what: &str) -> Parse<Name> {
        if self.peek().kind != Kind::String {
            return Err(self.expected(what));
        }
        let token = self.advance();
        Ok(Name { text: unescape(unquoted(token)).into(), span: token.span })
    }

    /// A message: `{expression}` is replaced, and `{{` and `}}` are braces.
    fn template(&mut self) -> Parse<Expression> {
        let token = self.advance();
        let text = unquoted(token);
        let literal = |text: &str| Expression {
            kind: ExpressionKind::Literal(unescape(&text.replace("{{", "{").replace("}}", "}")).into()),
            span: token.span,
        };
        let (mut parts, mut literal_start, mut at) = (Vec::new(), 0, 0);
        while let Some(open) = text[at..].find('{').map(|distance| at + distance) {
            if text[open..].starts_with("{{") {
                at = open + 2;
                continue;
            }
            let start = token.span.start + 1 + open as u32;
            let Some(close) = text[open..].find('}').map(|distance| open + distance) else {
                let brace = Span { start, end: start + 1, ..token.span };
                return Err(
                    Diagnostic::error(brace, "this `{` is never closed").help("write `{{` for a brace")
                );
            };
            parts.push(literal(&text[literal_start..open]));
            parts.push(self.embedded(&text[open + 1..close], Span { start: start + 1, ..token.span })?);
            (literal_start, at) = (close + 1, close + 1);
        }
        parts.push(literal(&text[literal_start..]));
        Ok(Expression { kind: ExpressionKind::Template(parts), span: token.span })
    }

    fn embedded(&mut self, text: &str, origin: Span) -> Parse<Expression> {
        // A string inside a message has escaped quotes. These replacements keep every offset.
        let mut opens = false;
        let mut unescaped = String::new();
        for (position, piece) in text.split("\\\"").enumerate() {
            if position > 0 {
                opens = !opens;
                unescaped += if opens { " \"" } else { "\" " };
            }
            unescaped += piece;
        }
        let mut parser = Parser::new(&unescaped, origin, self.path, self.files);
        parser.depth = self.depth;
        let expression = parser.expression();
        let expression = expression
            .map_err(|error| error.help("put a value between the braces, or write `{{` for a brace"))?;
        if parser.peek().kind == Kind::End { Ok(expression) } else { Err(parser.expected("`}`")) }
    }
}

fn unquoted(token: Token<'_>) -> &str {
    &token.text[1..token.text.len() - 1]
}

/// An unknown escape stays as written, so that a regular expression needs no doubled backslashes.
fn unescape(text: &str) -> String {
    let mut unescaped = String::new();
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        match (character == '\\').then(|| characters.next()).flatten() {
            None => unescaped.push(character),
            Some('n') => unescaped.push('\n'),
            Some('r') => unescaped.push('\r'),
            Some('t') => unescaped.push('\t'),
            Some('0') => unescaped.push('\0'),
            Some(plain @ ('"' | '\'' | '\\')) => unescaped.push(plain),
            Some(other) => unescaped.extend(['\\', other]),
        }
    }
    unescaped
}

fn character(token: Token<'_>) -> Parse<Value> {
    match unescape(unquoted(token)).chars().collect::<Vec<_>>()[..] {
        [character] => Ok(u32::from(character).into()),
        _ => Err(Diagnostic::error(token.span, "single quotes hold one character, which is an int")
            .help(format!("write a string as \"{}\"", unquoted(token)))),
    }
}

fn number(token: Token<'_>) -> Parse<Value> {
    let text = token.text.replace('_', "");
    let error = |message: &str| Diagnostic::error(token.span, format!("`{}` {message}", token.text));
    let (digits, radix) = match text.get(..2) {
        Some("0x" | "0X") => (&text[2..], 16),
        Some("0b") => (&text[2..], 2),
        Some("0o") => (&text[2..], 8),
        _ => (&text[..], 10),
    };
    if !digits.is_empty() && digits.chars().all(|digit| digit.is_digit(radix)) {
        if radix == 10 && digits.len() > 1 && digits.starts_with('0') {
            let plain = &digits[1..];
            return Err(error("could be octal or decimal").help(format!("write `0o{plain}` or `{plain}`")));
        }
        let int = u64::from_str_radix(digits, radix);
        return int
            .map(Value::from)
            .map_err(|_| error("does not fit in 64 bits").help("write it as a float"));
    }
    let float = text.parse().ok().filter(|float: &f64| float.is_finite()).map(Value::Float);
    float.or_else(|| Time::parse_duration(&text).map(Value::Time)).ok_or_else(|| {
        error("is not a number or a duration").help("durations end in `ns`, `us`, `ms`, `s`, `m`, `h` or `d`")
    })
}
