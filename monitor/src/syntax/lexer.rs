//! Tokens. There are no keywords: the parser tells them from names by where they stand.

use logos::Logos;

use crate::Span;

#[derive(Logos, Clone, Copy, Debug, PartialEq, Eq)]
#[logos(skip r"[\s\u{feff}]+")]
#[logos(skip(r"//[^\r\n]*", allow_greedy = true))]
#[logos(skip r"/\*[^*]*\*+([^*/][^*]*\*+)*/")]
pub(super) enum Kind {
    #[regex(r"[$_\p{XID_Start}]\p{XID_Continue}*")]
    Name,
    #[regex(r"[0-9][0-9a-zA-Z_]*(\.[0-9][0-9a-zA-Z_]*)?")]
    #[regex(r"[0-9]+(\.[0-9]+)?[eE][-+][0-9]+")]
    Number,
    #[regex(r#""([^"\\\n]|\\[^\n])*""#)]
    String,
    #[regex(r"'([^'\\\n]|\\[^\n])*'")]
    Character,
    #[regex(r"->|:=|\+\+|--|\+=|-=|&&|\|\||==|!=|<=|>=|<<|>>|::|\.\.\.")]
    #[regex(r"[-+*/%&|^~!<>=?:;,.@\\(){}\[\]]")]
    Symbol,
    #[token("/*")]
    UnclosedComment,
    Unknown,
    End,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Token<'a> {
    pub kind: Kind,
    pub text: &'a str,
    pub span: Span,
    pub after_space: bool,
    pub starts_line: bool,
}

/// The text of each token, with whether a space or a comment comes before it.
pub(crate) fn words(text: &str) -> impl Iterator<Item = (&str, bool)> {
    tokenize(text, Span::default()).into_iter().map(|token| (token.text, token.after_space))
}

/// The tokens of `text`, which begins at `origin`. The last is always [`Kind::End`].
pub(super) fn tokenize(text: &str, origin: Span) -> Vec<Token<'_>> {
    let mut tokens = Vec::new();
    let mut previous_end = 0;
    let span = |start: usize, end: usize| Span {
        start: origin.start + start as u32,
        end: origin.start + end as u32,
        ..origin
    };
    for (kind, range) in Kind::lexer(text).spanned() {
        let gap = &text[previous_end..range.start];
        previous_end = range.end;
        let kind = match kind {
            _ if text[range.clone()].starts_with("/*") => Kind::UnclosedComment,
            kind => kind.unwrap_or(Kind::Unknown),
        };
        tokens.push(Token {
            kind,
            span: span(range.start, range.end),
            text: &text[range],
            after_space: !gap.is_empty(),
            starts_line: gap.contains('\n'),
        });
        if kind == Kind::UnclosedComment {
            break;
        }
    }
    let span = span(previous_end, previous_end);
    tokens.push(Token { kind: Kind::End, text: "", span, after_space: true, starts_line: true });
    tokens
}
