//! Constants that lie in global memory, and tensors that are reached through a table of addresses.

use super::value::{Scope, Ty, Val};
use super::views::View;
use super::{Elaborator, Result};
use crate::Diagnostic;
use crate::contract::TENSOR_ALIGNMENT;
use crate::ir::{Address, Base, Constant, Kernel, Scalar, Type, Value, walk};
use crate::syntax::ast::{Expr, Subscript};

impl<'p> Elaborator<'p, '_> {
    /// `const NAME: tensor<element>[dims] = value`. The lists may nest in any way.
    pub(super) fn constant_tensor(
        &mut self,
        element: &'p Expr,
        dims: &'p [Expr],
        value: &'p Expr,
        scope: &Scope<'p>,
    ) -> Result<Val<'p>> {
        let element = self.eval_element(element, scope)?;
        let shape = self.each(dims, |this, dim| this.eval_count(dim, scope, 1, i32::MAX as usize))?;
        let items = self.eval(value, scope)?;
        self.at(value.span, |this| this.add_constant(element, shape, &items).map(Val::Constant))
    }

    fn add_constant(&mut self, element: Scalar, shape: Vec<usize>, items: &Val<'p>) -> Result<usize> {
        let (leaves, wanted) = (self.leaves(items)?, shape.iter().copied().fold(1, usize::saturating_mul));
        if leaves.len() != wanted {
            return self
                .fail(format!("the shape {shape:?} needs {wanted} numbers, and here are {}", leaves.len()));
        }
        let mut bytes = Vec::new();
        for leaf in &leaves {
            let value = self.coerce_run(leaf, element)?;
            let Some(bits) = self.ir.kernel.values[value].constant else {
                return self.fail("this is not known at compile time");
            };
            bytes.extend(&bits.to_le_bytes()[..element.bytes() as usize]);
        }
        self.spend(self.ir.kernel.constants.len())?;
        let (constant, known) = (Constant { element, shape, bytes }, &mut self.ir.kernel.constants);
        Ok(known.iter().position(|other| *other == constant).unwrap_or_else(|| {
            known.push(constant);
            known.len() - 1
        }))
    }

    pub(super) fn constant_view(&mut self, index: usize) -> Result<View> {
        let Constant { element, shape, .. } = &self.ir.kernel.constants[index];
        let (element, sizes): (_, Vec<_>) =
            (*element, shape.iter().map(|&size| Val::Int(size as i128)).collect());
        let origin = self.ir.address(Base::Constant(index));
        self.dense_view(origin, element, &sizes)
    }

    /// An item of a long vector of constants, which is put in memory for that.
    pub(super) fn look_up(&mut self, vector: &Val<'p>, index: Value) -> Result<Val<'p>> {
        let key = vector.parts().unwrap_or_default().as_ptr();
        let constant = match self.tabulated.get(&key) {
            Some(&(_, constant)) => constant,
            None => self.tabulate(vector)?,
        };
        self.tabulated.insert(key, (vector.clone(), constant));
        let view = self.constant_view(constant)?;
        let item = self.index_view(&view, 0, index);
        self.load_run(&item, None)
    }

    fn tabulate(&mut self, vector: &Val<'p>) -> Result<usize> {
        let (mut ty, mut shape) = (self.type_of(vector), Vec::new());
        while let Ty::Vec(item, length) = ty {
            shape.push(length);
            ty = Ty::clone(&item);
        }
        let varies = |this: &Self, leaf: &Val| match *leaf {
            Val::Run(value) => this.ir.kernel.values[value].constant.is_none(),
            _ => matches!(leaf, Val::Slot(_) | Val::View(_)),
        };
        match ty {
            Ty::Run(Type { element, shape: None }) if !self.any_leaf(vector, varies)? => {
                self.add_constant(element, shape, vector)
            }
            _ => self.fail(
                "registers cannot be indexed at run time, and this vector is too long to search; unroll the \
                 loop with `for<unroll>`, or keep the items in a `shared` tensor",
            ),
        }
    }

    /// `table[index, rest..]`
    pub(super) fn subscript_table(
        &mut self,
        [addresses, entry]: &[View; 2],
        subscripts: &'p [Subscript],
        scope: &Scope<'p>,
    ) -> Result<Val<'p>> {
        let Some((first @ Subscript::Index(_), rest)) = subscripts.split_first() else {
            return self
                .fail("a table's tensors lie apart, so its first subscript is one index and no slice");
        };
        let Val::View(listed) = self.subscript_view(addresses, std::slice::from_ref(first), scope)? else {
            return self.fail("a table's first subscript is an index");
        };
        // An index outside the table gives a null address, and masks the tensor's tiles.
        let (inside, (_, index)) = (self.indices_are_inside(&listed), &listed.indexed[0]);
        let (zero, null) = (self.ir.int(Scalar::I32, 0), self.ir.int(Scalar::I64, 0));
        let index = self.ir.select(inside, *index, zero);
        let address = self.index_view(addresses, 0, index);
        let address = self.load_run(&address, None).and_then(|address| self.materialize(&address))?;
        self.ir.kernel.values[address].zero_bits = TENSOR_ALIGNMENT.ilog2() as u8;
        let origin = Address { offset: self.ir.select(inside, address, null), ..entry.origin };
        self.subscript_view(&View { origin, indexed: listed.indexed.clone(), ..entry.clone() }, rest, scope)
    }

    /// The value of the `table` parameter of this index.
    pub(super) fn table(&mut self, index: usize, element: Scalar, sizes: &[Val<'p>]) -> Result<Val<'p>> {
        let Some((count, shape)) = sizes.split_first() else {
            return self.fail("a table's first dimension counts its tensors, as in `table<f32>[LAYERS, N]`");
        };
        let [addresses, entry] = [Base::Tensor(index), Base::Entry(index)].map(|base| self.ir.address(base));
        let addresses = self.dense_view(addresses, Scalar::I64, std::slice::from_ref(count))?;
        Ok(Val::Table([addresses, self.dense_view(entry, element, shape)?].into()))
    }
}

pub(super) fn refuse_writes(kernel: &Kernel) -> Result<()> {
    let mut first = None;
    walk(&kernel.body, &mut |inst| {
        first = first.or(matches!(inst.op.written(), Some(Base::Constant(_))).then_some(inst.span));
    });
    first.map_or(Ok(()), |span| {
        Err(Diagnostic::new(span, "a `const` cannot be written; copy it to a `shared` tensor first"))
    })
}
