//! A model file as an architecture reads it.
//!
//! Every value is checked as it is read. A tensor that the architecture never asked for would be ignored and
//! give wrong answers, so it is refused.

use std::cell::RefCell;
use std::collections::HashSet;

use phobos_gguf::{FromValue, ModelFile, Tensor, Value};

use crate::graph::Heads;
use crate::{Error, Result};

/// Keeps the product of two sizes far from overflow.
const MAX_SIZE: usize = 1 << 30;
const MAX_HEAD_SIZE: usize = 4096;

pub(super) struct Source<'a> {
    pub file: &'a ModelFile,
    architecture: &'a str,
    /// The names of the tensors that were asked for.
    read: RefCell<HashSet<String>>,
}

/// Settings. Their names leave out the architecture's prefix.
impl<'a> Source<'a> {
    pub fn new(file: &'a ModelFile, architecture: &'a str) -> Self {
        Source { file, architecture, read: RefCell::default() }
    }

    pub fn size(&self, name: &str) -> Result<usize> {
        self.size_up_to(name, MAX_SIZE)
    }

    pub fn size_up_to(&self, name: &str, most: usize) -> Result<usize> {
        let size = self.file.get(&self.key(name))?;
        self.check(name, size, (1..=most).contains(&size), &format!("from 1 to {most}"))
    }

    pub fn size_or(&self, name: &str, default: usize) -> Result<usize> {
        self.optional::<&Value>(name)?.map_or(Ok(default), |_| self.size(name))
    }

    pub fn positive_or(&self, name: &str, default: f32) -> Result<f32> {
        self.optional::<&Value>(name)?.map_or(Ok(default), |_| self.positive(name))
    }

    pub fn positive(&self, name: &str) -> Result<f32> {
        let value: f32 = self.file.get(&self.key(name))?;
        self.check(name, value, value.is_finite() && value > 0.0, "positive")
    }

    /// The blocks that plain decoding runs. Those that draft tokens come last, and are skipped.
    pub fn layers(&self) -> Result<usize> {
        let blocks = self.size("block_count")?;
        let drafting = self.optional("nextn_predict_layers")?.unwrap_or(0);
        let layers = blocks
            - self.check("nextn_predict_layers", drafting, drafting < blocks, "below the block count")?;
        let is_skipped = |name: &&str| {
            let block = name.strip_prefix("blk.").and_then(|rest| rest.split('.').next()?.parse().ok());
            block.is_some_and(|block| (layers..blocks).contains(&block))
        };
        let skipped = self.file.tensors().iter().map(Tensor::name).filter(is_skipped);
        self.read.borrow_mut().extend(skipped.map(String::from));
        Ok(layers)
    }

    pub fn heads(&self) -> Result<Heads> {
        let width = self.size("embedding_length")?;
        let query = self.size("attention.head_count")?;
        let kv = self.size_or("attention.head_count_kv", query)?;
        self.check("attention.head_count_kv", kv, query.is_multiple_of(kv), "a divisor of the head count")?;
        let size = self.size_or("attention.key_length", width / query)?;
        if !(1..=MAX_HEAD_SIZE).contains(&size) {
            return Err(
                self.invalid(format!("the head size is {size}, but must be from 1 to {MAX_HEAD_SIZE}"))
            );
        }
        if self.size_or("attention.value_length", size)? != size {
            return Err(self.unsupported("an `attention.value_length` that differs from the key length"));
        }
        Ok(Heads { query, kv, size })
    }

    /// One flag for each layer, if the file has them.
    pub fn layer_flags(&self, name: &str) -> Result<Option<Vec<bool>>> {
        let Some(flags) = self.optional::<Vec<bool>>(name)? else { return Ok(None) };
        let (count, layers) = (flags.len(), self.layers()?);
        self.check(
            name,
            format!("{count} long"),
            count >= layers,
            &format!("as long as the {layers} layers"),
        )?;
        Ok(Some(flags))
    }

    pub fn unsupported_setting(&self, name: &str) -> Error {
        let value = self.optional::<&Value>(name).ok().flatten().map(Value::to_string).unwrap_or_default();
        self.unsupported(&format!("the setting `{}` = {value}", self.key(name)))
    }

    pub fn is_zero(&self, name: &str) -> bool {
        matches!(self.optional::<f64>(name), Ok(None | Some(0.0)))
            || matches!(self.optional(name), Ok(Some(false)))
    }

    pub fn optional<T: FromValue<'a>>(&self, name: &str) -> Result<Option<T>> {
        Ok(self.file.optional(&self.key(name))?)
    }

    fn key(&self, name: &str) -> String {
        format!("{}.{name}", self.architecture)
    }

    pub fn check<T: std::fmt::Display>(&self, name: &str, value: T, valid: bool, rule: &str) -> Result<T> {
        if valid {
            Ok(value)
        } else {
            Err(self.invalid(format!("`{}` is {value}, but must be {rule}", self.key(name))))
        }
    }
}

/// Tensors.
impl Source<'_> {
    pub fn has(&self, name: &str) -> bool {
        self.file.optional_tensor(name).is_some()
    }

    /// The embedding's rows, which may be more than the tokenizer's tokens.
    pub fn vocab_size(&self) -> Result<usize> {
        Ok(self.file.tensor("token_embd.weight")?.rows())
    }

    /// Sizes of 1 at the end of a shape do not count, since writers differ on them.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let tensor = self.file.tensor(name)?;
        let found = tensor.shape();
        let size = |shape: &[usize], axis: usize| shape.get(axis).copied().unwrap_or(1);
        if (0..found.len().max(shape.len())).any(|axis| size(found, axis) != size(shape, axis)) {
            let cause =
                format!("tensor `{name}` has the shape {found:?}, but the metadata implies {shape:?}");
            return Err(self.invalid(cause));
        }
        self.read.borrow_mut().insert(name.into());
        Ok(tensor)
    }

    pub fn refuse_unread(&self) -> Result<()> {
        let is_unread = |name: &&str| !self.read.borrow().contains(*name);
        let unread = self.file.tensors().iter().map(Tensor::name).find(is_unread);
        unread.map_or(Ok(()), |name| Err(self.unsupported(&format!("the tensor `{name}`"))))
    }

    pub fn invalid(&self, cause: String) -> Error {
        self.file.invalid(cause).into()
    }

    pub fn unsupported(&self, what: &str) -> Error {
        self.file.unsupported(format!("{what} is not supported in a `{}` model", self.architecture)).into()
    }
}
