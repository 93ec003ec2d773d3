//! From the text of a spec to its syntax tree.

pub mod ast;
mod blocks;
mod expressions;
mod files;
mod lexer;
mod methods;
mod parser;
mod patterns;
mod statements;

pub use files::Bundle;
pub(crate) use files::{Parsed, parse, read_spec_file};
pub(crate) use lexer::words;
