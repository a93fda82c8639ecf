//! The rotated basis in which some files, such as Ternary Bonsai 2's, store their matrices.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use phobos_gguf::{FromValue, ModelFile};

use crate::graph::{DeltaShape, Rotation};
use crate::{Error, Result};

const PREFIX: &str = "prism.hadamard.";
const EMBEDDING: &str = "token_embd.weight";

type Known = HashMap<(usize, Option<DeltaShape>), Arc<Rotation>>;

pub(super) struct Basis<'a> {
    file: &'a ModelFile,
    block: usize,
    /// By width. Without them, every sign is 1.
    signs: Option<HashMap<usize, Vec<f32>>>,
    matrices: HashSet<&'a str>,
    has_embedding: bool,
    regroups_heads: bool,
    known: RefCell<Known>,
}

impl<'a> Basis<'a> {
    /// A file with none of the keys has a basis that rotates nothing.
    pub fn read(file: &'a ModelFile) -> Result<Basis<'a>> {
        let mut basis = Basis {
            file,
            block: 1,
            signs: None,
            matrices: HashSet::new(),
            has_embedding: false,
            regroups_heads: false,
            known: RefCell::default(),
        };
        if file.metadata().any(|(key, _)| key.starts_with(PREFIX)) {
            basis.read_transform()?;
            basis.read_names()?;
        }
        Ok(basis)
    }

    /// What takes the input of the matrix `name` to its basis. `heads` is the input's shape, if it comes
    /// from a delta net.
    pub fn of_matrix(
        &self,
        name: &str,
        width: usize,
        heads: Option<DeltaShape>,
    ) -> Result<Option<Arc<Rotation>>> {
        let moves = |shape: &DeltaShape| shape.key_heads > 1 && shape.value_heads > shape.key_heads;
        let regrouped = heads.filter(|shape| self.regroups_heads && moves(shape));
        self.matrices.contains(name).then(|| self.rotation(name, width, regrouped)).transpose()
    }

    /// The basis of the embedding's rows, and so of a head that is tied to them.
    pub fn of_embedding(&self, width: usize) -> Result<Option<Arc<Rotation>>> {
        self.has_embedding.then(|| self.rotation(EMBEDDING, width, None)).transpose()
    }

    pub fn refuse_if_rotated(&self, name: &str) -> Result<()> {
        if self.matrices.contains(name) { Err(self.unsupported("weight_names", name)) } else { Ok(()) }
    }

    fn rotation(&self, name: &str, width: usize, regrouped: Option<DeltaShape>) -> Result<Arc<Rotation>> {
        if let Some(known) = self.known.borrow().get(&(width, regrouped)) {
            return Ok(known.clone());
        }
        let inputs = format!("{width}, the width of the rotated tensor `{name}`");
        if !width.is_multiple_of(self.block) {
            return Err(self.invalid("block_size", &format!("is {}, and must divide {inputs}", self.block)));
        }
        self.file.check_memory(size_of::<f32>() * width)?;
        let signs =
            self.signs.as_ref().map_or_else(|| Some(vec![1.0; width]), |all| all.get(&width).cloned());
        let signs = signs.ok_or_else(|| self.invalid("sign_widths", &format!("lacks {inputs}")))?;
        let rotation = Arc::new(Rotation { block: self.block, signs, regrouped });
        self.known.borrow_mut().insert((width, regrouped), rotation.clone());
        Ok(rotation)
    }

    fn read_transform(&mut self) -> Result<()> {
        let version: u32 = self.get("version")?;
        if !(1..=2).contains(&version) {
            return Err(self.unsupported("version", &version.to_string()));
        }
        for (key, known) in
            [("transform", "normalized-sylvester-walsh-hadamard"), ("axis", "input-last-dimension")]
        {
            let found: &str = self.get(key)?;
            if found != known {
                return Err(self.unsupported(key, found));
            }
        }
        self.block = self.get("block_size")?;
        if !self.block.is_power_of_two() {
            return Err(self.invalid("block_size", &format!("is {}, but must be a power of two", self.block)));
        }
        self.regroups_heads = self.optional("gdn_v_grouped")?.unwrap_or(false);
        self.signs = match self.get("sign_mode")? {
            "identity" => None,
            "explicit" => Some(self.read_signs()?),
            other => return Err(self.unsupported("sign_mode", other)),
        };
        Ok(())
    }

    fn read_signs(&self) -> Result<HashMap<usize, Vec<f32>>> {
        let (widths, values): (Vec<u32>, Vec<f32>) = (self.get("sign_widths")?, self.get("sign_values")?);
        let total: u64 = widths.iter().map(|&width| u64::from(width)).sum();
        if total != values.len() as u64 || values.iter().any(|sign| sign.abs() != 1.0) {
            return Err(self.invalid("sign_values", &format!("must hold {total} values, each 1 or -1")));
        }
        self.file.check_memory(size_of_val(&*values) + 128 * widths.len())?;
        let mut values = values.into_iter();
        let signs = |width: usize| (width, values.by_ref().take(width).collect());
        Ok(widths.iter().map(|&width| width as usize).map(signs).collect())
    }

    fn read_names(&mut self) -> Result<()> {
        let inverse: &[String] = self.optional("inverse_weight_names")?.unwrap_or_default();
        if let Some(other) = inverse.iter().find(|name| *name != EMBEDDING) {
            return Err(self.unsupported("inverse_weight_names", other));
        }
        self.has_embedding = !inverse.is_empty();
        let is_tied = self.file.optional_tensor("output.weight").is_none();
        if self.optional("tied_output")?.unwrap_or(false) != (is_tied && self.has_embedding) {
            let rule = "must be true exactly when the embedding is rotated and there is no `output.weight`";
            return Err(self.invalid("tied_output", rule));
        }
        let names: &[String] = self.get("weight_names")?;
        self.file.check_memory(64 * names.len())?;
        self.matrices = names.iter().map(String::as_str).collect();
        let is_matrix = |name: &str| match self.file.optional_tensor(name) {
            Some(tensor) => tensor.shape().len() > 1 && !name.ends_with("ssm_conv1d.weight"),
            None => name == "output.weight" && self.has_embedding,
        };
        match self.matrices.iter().filter(|name| !is_matrix(name)).min() {
            Some(name) => {
                Err(self.invalid("weight_names", &format!("lists `{name}`, which is no matrix here")))
            }
            None => Ok(()),
        }
    }

    fn get<T: FromValue<'a>>(&self, key: &str) -> Result<T> {
        Ok(self.file.get(&format!("{PREFIX}{key}"))?)
    }

    fn optional<T: FromValue<'a>>(&self, key: &str) -> Result<Option<T>> {
        Ok(self.file.optional(&format!("{PREFIX}{key}"))?)
    }

    fn invalid(&self, key: &str, cause: &str) -> Error {
        self.file.invalid(format!("`{PREFIX}{key}` {cause}")).into()
    }

    fn unsupported(&self, key: &str, value: &str) -> Error {
        self.file.unsupported(format!("`{value}` is not supported in `{PREFIX}{key}`")).into()
    }
}
