//! From `.ph` text to a syntax tree.

pub(crate) mod ast;
mod expressions;
pub(crate) mod hints;
mod lexer;
mod parser;

pub(crate) use parser::parse;
