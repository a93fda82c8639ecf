//! Stands in for `guide.rs` in a build without llguidance.
#![allow(dead_code, reason = "nothing reads a grammar")]

use phobos_gguf::Tokenizer;

use super::Grammar;
use crate::engine::TokenFilter;
use crate::text::chat::Parser;
use crate::{Error, Result};

pub(crate) struct Guides;

impl Guides {
    pub fn new(_: usize) -> Guides {
        Guides
    }

    pub fn start(&self, _: &Tokenizer, _: &Grammar, _: Option<&Parser>) -> Result<Guide> {
        Err(Error::Unsupported(
            "a constraint, a strict tool or a forced call needs a build with the `constraints` feature"
                .into(),
        ))
    }
}

pub(crate) enum Guide {}

impl TokenFilter for Guide {
    fn choose(&mut self, _: &mut [f32], _: &mut dyn FnMut(&[f32]) -> u32) -> Result<u32> {
        match *self {}
    }
}
