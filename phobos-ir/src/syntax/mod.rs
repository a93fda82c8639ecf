//! From `.ph` text to a syntax tree.

pub(crate) mod ast;
mod expressions;
pub(crate) mod hints;
mod lexer;
mod outline;
mod parser;

pub(crate) use outline::{Node, outline};
pub(crate) use parser::parse;
