//! The grammar of an event's sources.

use super::ast::*;
use super::lexer::Kind;
use super::parser::{Parse, Parser};
use crate::{Diagnostic, Span};

/// Whether `word` can only be part of a C type, never the name of an argument.
pub(super) fn is_c_type_word(word: &str) -> bool {
    const WORDS: [&str; 15] = [
        "void", "char", "short", "int", "long", "float", "double", "signed", "unsigned", "const", "volatile",
        "struct", "union", "enum", "bool",
    ];
    WORDS.contains(&word) || word.ends_with("_t")
}

impl Parser<'_> {
    pub fn source(&mut self, parameters: &[Parameter]) -> Parse<Source> {
        self.expect("{")
            .map_err(|error| error.help("a pattern stands in braces: `{ function(argument) }`"))?;
        let start = self.peek().span;
        let pattern = self.pattern(parameters)?;
        let mut source = Source { pattern, span: self.span_from(start), bindings: Vec::new(), filter: None };
        self.eat(";");
        self.expect("}").map_err(|error| {
            error.suggest(self.peek().text, ["uponReturning", "uponThrowing", "in"]).help_if(
                self.at("where") || self.at("when"),
                "`where` and `when` come after the pattern's closing brace",
            )
        })?;
        loop {
            // Both words are also free for the next event's name.
            if self.at("where") && self.ahead(1).text == "{" {
                self.position += 2;
                self.bindings(&mut source.bindings)?;
            } else if source.filter.is_none() && self.ahead(1).text == "(" && self.eat("when") {
                self.advance();
                source.filter = Some(self.expression()?);
                self.expect(")")?;
            } else {
                return Ok(source);
            }
        }
    }

    fn bindings(&mut self, bindings: &mut Vec<(Name, Expression)>) -> Parse<()> {
        while !self.eat("}") {
            let name = self.name("a parameter's name")?;
            self.expect(":=")?;
            bindings.push((name, self.expression()?));
            if !self.eat(",") {
                self.end_of_item()?;
            }
        }
        Ok(())
    }

    fn pattern(&mut self, parameters: &[Parameter]) -> Parse<Pattern> {
        let (first, second) = (self.peek(), self.ahead(1));
        let rest = self.tokens[self.position..].iter();
        let mut head: Vec<_> =
            rest.take_while(|token| !matches!(token.text, "(" | "{" | "}" | "")).copied().collect();
        let after = [0, 1, 2].map(|distance| self.ahead(head.len() + distance));
        if head.last().is_some_and(|last| last.text == "operator")
            && after.map(|token| token.text) == ["(", ")", "("]
        {
            head.extend(&after[..2]);
        }
        let has = |text: &str| head.iter().any(|token| token.text == text);
        match first.text {
            "at" if second.kind == Kind::String => self.line_pattern(),
            "usdt" if second.kind == Kind::Name => self.usdt_pattern(),
            "send" | "receive" | "spawn" | "exit" if second.text != "(" => self.term_pattern(),
            _ if has(":") => self.term_pattern(),
            _ if has(".") || self.at_keyword("new") => self.method_pattern(parameters).map(Pattern::Method),
            _ => match head[..] {
                [] => Err(self.expected("a function's name")),
                [.., before, name]
                    if name.kind == Kind::Name && before.text != "::" && before.text != "~" =>
                {
                    Err(Diagnostic::error(
                        first.span.to(before.span),
                        "a pattern starts with the function's name",
                    )
                    .help("give a return type as `uponReturning(int result)`"))
                }
                [.., last] => {
                    self.position += head.len();
                    self.function_pattern(self.text_of(first.span.to(last.span))).map(Pattern::Function)
                }
            },
        }
    }

    fn term_pattern(&mut self) -> Parse<Pattern> {
        self.skip_to_closing_brace().map(|_| Pattern::Term)
    }

    fn line_pattern(&mut self) -> Parse<Pattern> {
        self.advance();
        let file = self.string("a source file")?;
        self.expect(":")?;
        let line = self.peek().text.parse().map_err(|_| self.expected("a line number"))?;
        self.advance();
        Ok(Pattern::Line { file, line, library: self.library()? })
    }

    fn usdt_pattern(&mut self) -> Parse<Pattern> {
        self.advance();
        let provider = self.name("the provider's name")?;
        self.expect(":")?;
        Ok(Pattern::Usdt {
            provider,
            probe: self.name("the probe's name")?,
            arguments: self.pattern_arguments()?,
            library: self.library()?,
        })
    }

    fn library(&mut self) -> Parse<Option<Name>> {
        self.eat("in").then(|| self.string("the library's name in quotes")).transpose()
    }

    fn function_pattern(&mut self, function: Name) -> Parse<FunctionPattern> {
        let mut pattern = FunctionPattern {
            function,
            arguments: self.pattern_arguments()?,
            library: None,
            returning: None,
        };
        loop {
            if pattern.library.is_none() && self.at("in") {
                pattern.library = self.library()?;
            } else if pattern.returning.is_none() && self.eat("uponReturning") {
                let unnamed = PatternArgument { name: None, written_type: None, span: self.previous().span };
                let mut results = self.pattern_arguments()?.into_iter();
                pattern.returning = Some(results.next().unwrap_or(unnamed));
                if let Some(extra) = results.next() {
                    return Err(
                        Diagnostic::error(extra.span, "a function returns one value").help("remove this")
                    );
                }
            } else {
                return Ok(pattern);
            }
        }
    }

    fn pattern_arguments(&mut self) -> Parse<Vec<PatternArgument>> {
        if !self.eat("(") {
            return Ok(Vec::new());
        }
        let arguments = self.list(")", |parser| {
            let is_filler = parser.at("...") || parser.at("void");
            if is_filler && parser.ahead(1).text == ")" {
                parser.advance();
                return Ok(None);
            }
            parser.pattern_argument().map(Some)
        })?;
        Ok(arguments.into_iter().flatten().collect())
    }

    fn pattern_argument(&mut self) -> Parse<PatternArgument> {
        let first = self.position;
        let start = self.name("an argument's name or `_`").map_err(|error| {
            error.help_if(
                matches!(self.peek().kind, Kind::Number | Kind::String),
                "to select calls by a value, name the argument and add `when (name == value)`",
            )
        })?;
        while self.peek().kind == Kind::Name || ["*", "&", "&&", "::"].iter().any(|symbol| self.at(symbol)) {
            self.advance();
        }
        let span = self.span_from(start.span);
        let (last, before) = (self.previous(), self.tokens[first..self.position - 1].last());
        let ends_a_type = last.kind != Kind::Name || before.is_some_and(|before| before.text == "::");
        if ends_a_type || is_c_type_word(last.text) && before.is_none_or(|before| before.text != "*") {
            return Ok(PatternArgument { name: None, written_type: Some(self.text_of(span)), span });
        }
        Ok(PatternArgument {
            name: (last.text != "_").then(|| self.text_of(last.span)),
            written_type: before.map(|before| self.text_of(start.span.to(before.span))),
            span,
        })
    }

    pub fn text_of(&self, span: Span) -> Name {
        Name { text: self.files.sources.text(span).into(), span }
    }
}
