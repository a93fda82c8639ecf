//! Reductions: within a thread, then by shuffles within a warp, then between warps through shared memory.

use std::rc::Rc;

use super::{Lowering, Tile};
use crate::ir::{Binary, Op, Scalar, Shuffle, Value};
use crate::layout::{LANE_BITS, Layout, along, coordinate};

impl Lowering<'_> {
    /// The result is in the slice of the tile's layout, and every thread that holds an element has
    /// the same bits for it.
    pub(super) fn reduce(&mut self, tile: &Tile, how: Binary, axis: usize) -> Tile {
        let element = self.b.ty(tile.values[0]).element;
        // A shuffle moves whole words, and a sum of halves is rounded only once.
        let wide = match element {
            _ if element.bytes() >= 4 => element,
            _ if element.is_float() => Scalar::F32,
            _ => Scalar::I32,
        };
        let widened = tile.map(|value| self.b.convert(value, wide));
        let mut reduced = self.reduce_in_warp(&widened, how, axis);

        // The warps' results are a tile again, with one place along the axis for each.
        let mut shape = reduced.layout.shape;
        let mut threads = reduced.layout.threads.images().to_vec();
        for (bit, &image) in tile.layout.threads.images().iter().enumerate().skip(LANE_BITS) {
            if coordinate(image, axis) != 0 {
                threads[bit] = along(axis, shape[axis]);
                shape[axis] *= 2;
            }
        }
        if shape[axis] > 1 {
            let gathered = Rc::new(Layout::new(shape, reduced.layout.threads.clone()));
            let parts = Tile { layout: Layout::new(shape, threads.into_iter().collect()).into(), ..reduced };
            let parts = self.convert_layout(parts, &gathered);
            reduced = self.reduce_in_warp(&parts, how, axis);
        }
        reduced.map(|value| self.b.convert(value, element))
    }

    fn reduce_in_warp(&mut self, tile: &Tile, how: Binary, axis: usize) -> Tile {
        let layout = Rc::new(tile.layout.slice(axis));
        let identity = self.identity(how, self.b.ty(tile.values[0]).element);
        let mut groups = vec![Vec::new(); layout.registers().len()];
        for index in tile.layout.registers().filter(|&it| coordinate(it, axis) < tile.layout.shape[axis]) {
            groups[layout.register_of(index)].push(self.filled(tile, index, identity));
        }
        let mut values: Vec<_> = groups.iter().map(|group| self.combine(how, group)).collect();
        for (bit, &image) in tile.layout.threads.images()[..LANE_BITS].iter().enumerate() {
            if coordinate(image, axis) != 0 {
                for value in &mut values {
                    let other = self.shuffle_xor(*value, 1 << bit);
                    *value = self.b.binary(how, *value, other);
                }
            }
        }
        Tile { layout, values }
    }

    /// By halves, which keeps both the chain of dependent instructions and the rounding error short.
    fn combine(&mut self, how: Binary, values: &[Value]) -> Value {
        if let [only] = *values {
            return only;
        }
        let (left, right) = values.split_at(values.len() / 2);
        let (left, right) = (self.combine(how, left), self.combine(how, right));
        self.b.binary(how, left, right)
    }

    pub(super) fn shuffle_xor(&mut self, value: Value, distance: i32) -> Value {
        let (element, distance) = (self.b.ty(value).element, self.int(distance));
        let word = if element.bytes() == 4 { element } else { Scalar::U32 };
        let mut words = self.b.reinterpret(&[value], word);
        words.iter_mut().for_each(|it| *it = self.b.emit(Op::Shuffle(Shuffle::Xor), &[*it, distance], word));
        self.b.reinterpret(&words, element)[0]
    }

    fn identity(&mut self, how: Binary, element: Scalar) -> Value {
        let bits = match (how, element.is_float()) {
            (Binary::Min, true) => element.float_bits(f64::INFINITY),
            (Binary::Max, true) => element.float_bits(f64::NEG_INFINITY),
            (Binary::Min, false) => element.limits().1 as u64,
            (Binary::Max, false) => element.limits().0 as u64,
            _ => 0,
        };
        self.b.constant(element, bits)
    }
}
