//! The cursor over tokens that every part of the grammar uses, and recovery from mistakes.

use std::path::Path;

use super::ast::Name;
use super::files::Files;
use super::lexer::{Kind, Token, tokenize};
use crate::{Diagnostic, Span, limits};

pub(super) type Parse<T> = Result<T, Diagnostic>;

pub(super) struct Parser<'a> {
    pub tokens: Vec<Token<'a>>,
    pub position: usize,
    pub path: &'a Path,
    pub files: &'a mut Files,
    pub depth: usize,
    /// In a rule's condition, `->` with a space beside it ends the condition.
    pub arrow_ends_expression: bool,
}

impl<'a> Parser<'a> {
    pub fn new(text: &'a str, origin: Span, path: &'a Path, files: &'a mut Files) -> Self {
        Self {
            tokens: tokenize(text, origin),
            position: 0,
            path,
            files,
            depth: 0,
            arrow_ends_expression: false,
        }
    }

    pub fn peek(&self) -> Token<'a> {
        self.ahead(0)
    }

    pub fn ahead(&self, distance: usize) -> Token<'a> {
        self.tokens[(self.position + distance).min(self.tokens.len() - 1)]
    }

    pub fn previous(&self) -> Token<'a> {
        self.tokens[self.position.saturating_sub(1)]
    }

    pub fn advance(&mut self) -> Token<'a> {
        let token = self.peek();
        self.position += usize::from(token.kind != Kind::End);
        token
    }

    pub fn at(&self, text: &str) -> bool {
        self.peek().text == text
    }

    pub fn at_block_end(&self) -> bool {
        self.at("}") || self.peek().kind == Kind::End
    }

    /// Whether `word` is here as a keyword before a name, rather than as a name itself.
    pub fn at_keyword(&self, word: &str) -> bool {
        self.at(word) && self.ahead(1).kind == Kind::Name
    }

    pub fn eat(&mut self, text: &str) -> bool {
        let found = self.at(text);
        self.position += usize::from(found);
        found
    }

    pub fn eat_keyword(&mut self, word: &str) -> bool {
        self.at_keyword(word) && self.eat(word)
    }

    pub fn expect(&mut self, text: &str) -> Parse<Span> {
        if self.at(text) { Ok(self.advance().span) } else { Err(self.expected(&format!("`{text}`"))) }
    }

    pub fn name(&mut self, what: &str) -> Parse<Name> {
        if self.peek().kind != Kind::Name {
            return Err(self.expected(what));
        }
        let token = self.advance();
        Ok(Name { text: token.text.into(), span: token.span })
    }

    pub fn span_from(&self, start: Span) -> Span {
        start.to(self.previous().span)
    }

    pub fn expected(&self, what: &str) -> Diagnostic {
        let token = self.peek();
        let error = |message: String| Diagnostic::error(token.span, message);
        match token.kind {
            Kind::End => error(format!("expected {what}, but the text ends")).help(format!("add {what}")),
            Kind::UnclosedComment => error("this comment never ends".into()).help("close it with `*/`"),
            Kind::Unknown if token.text.starts_with('"') => {
                error("this string never ends".into()).help("close it with `\"` on the same line")
            }
            _ => error(format!("expected {what}, found `{}`", token.text)).help(match token.text {
                "“" | "”" | "‘" | "’" => "use a straight quote: `\"`".into(),
                "#" => "comments start with `//`".into(),
                "→" => "write `->`".into(),
                "++" | "--" => format!("write it after the variable: `n{}`", token.text),
                "=" if !token.after_space && "*/%&|^".contains(self.previous().text) => {
                    "write it out, as in `n := n * 2`".into()
                }
                "=" => "compare with `==`, assign with `:=`".into(),
                _ => format!("put {what} here"),
            }),
        }
    }

    pub fn report(&mut self, diagnostic: Diagnostic) {
        self.files.diagnostics.push(diagnostic);
    }

    /// A `;` that is missing at the end of a line is reported, and the parse goes on as if it were there.
    pub fn end_of_item(&mut self) -> Parse<()> {
        if self.eat(";") || self.at("}") || self.previous().text == "}" {
            return Ok(());
        }
        if !self.peek().starts_line {
            return Err(self.expected("`;`"));
        }
        self.report(Diagnostic::error(self.previous().span, "expected `;` after this").help("add `;`"));
        Ok(())
    }

    /// Items between brackets, separated by commas. The opening bracket has been taken.
    pub fn list<T>(&mut self, close: &str, mut item: impl FnMut(&mut Self) -> Parse<T>) -> Parse<Vec<T>> {
        let outside = std::mem::replace(&mut self.arrow_ends_expression, false);
        let mut items = Vec::new();
        while !self.eat(close) {
            items.push(item(self)?);
            if !self.eat(",") && !self.at(close) {
                return Err(self.expected(&format!("`,` or `{close}`")));
            }
        }
        self.arrow_ends_expression = outside;
        Ok(items)
    }

    /// A braced block. A mistake in one item is reported, and the parse goes on with the next.
    pub fn block(&mut self, mut item: impl FnMut(&mut Self) -> Parse<()>) -> Parse<()> {
        let open = self.expect("{")?;
        while !self.at_block_end() {
            self.recovering(&mut item);
        }
        if !self.eat("}") {
            self.report(
                Diagnostic::error(open, "this `{` is never closed").help("add a `}` where the block ends"),
            );
        }
        Ok(())
    }

    pub fn recovering(&mut self, item: impl FnOnce(&mut Self) -> Parse<()>) {
        let (start, depth) = (self.position, self.depth);
        if self.eat(";") {
            return;
        }
        let Err(diagnostic) = item(self) else { return };
        self.report(diagnostic);
        let failed_at = std::mem::replace(&mut self.position, start);
        (self.depth, self.arrow_ends_expression) = (depth, false);
        self.skip_item(failed_at);
    }

    /// Moves from the start of an item to its end, which is not before `failed_at`.
    fn skip_item(&mut self, failed_at: usize) {
        let mut open_braces = 0usize;
        loop {
            let token = self.advance();
            match token.text {
                "{" => open_braces += 1,
                "}" => open_braces = open_braces.saturating_sub(1),
                name if token.kind == Kind::Name => self.files.broken_names.extend([name.into()]),
                _ => {}
            }
            let continues = matches!(self.peek().text, "where" | "when" | "|" | "else" | ",");
            let ends_item = token.text == ";" || token.text == "}" && !continues || self.at("}");
            if self.peek().kind == Kind::End || open_braces == 0 && ends_item && self.position >= failed_at {
                return;
            }
        }
    }

    /// Takes everything up to the `}` that closes the current block, and returns its span.
    pub fn skip_to_closing_brace(&mut self) -> Parse<Span> {
        let (start, mut open_braces) = (self.peek().span, 0);
        while open_braces > 0 || !self.at("}") {
            match self.peek().text {
                "{" => open_braces += 1,
                "}" => open_braces -= 1,
                _ if self.peek().kind == Kind::End => return Err(self.expected("`}`")),
                _ => {}
            }
            self.advance();
        }
        Ok(self.span_from(start))
    }

    /// Counts one more level of the tree being built, so that no later pass can run out of stack.
    pub fn deepen(&mut self) -> Parse<()> {
        self.depth += 1;
        if self.depth > limits::NESTING {
            let message = format!("this nests more than {} deep", limits::NESTING);
            return Err(Diagnostic::error(self.peek().span, message).help("split it into several rules"));
        }
        Ok(())
    }
}
