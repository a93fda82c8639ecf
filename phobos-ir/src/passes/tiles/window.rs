//! Loads and stores of tiles, through a window on a strided matrix.
//!
//! Accesses are as wide as the layout's runs. Where only the launch can tell whether the matrix is aligned
//! for that, the block tests it and takes a wide route or a narrow one.

use std::rc::Rc;

use super::emit::runs;
use super::scratch::Scratch;
use super::{Lowering, Tile};
use crate::ir::{
    Access, Address, Base, Binary, Compare, Context, Footprint, Local, Op, Pattern, Place, Scalar, TileView,
    Usage, Value,
};
use crate::layout::{COLUMNS, Index, Layout, ROWS, VECTOR_BYTES, coordinate};

/// The narrowest `CopyAsync`, in bytes.
const MIN_COPY: u32 = 4;

/// A [`TileView`] with its args.
#[derive(Clone, Copy)]
pub(super) struct Window {
    view: TileView,
    element: Scalar,
    offset: Value,
    strides: [Value; 2],
    first: [Value; 2],
    extents: [Value; 2],
}

impl Window {
    pub fn new(view: TileView, args: &[Value], element: Scalar) -> Window {
        let pair = |at: usize| [args[at], args[at + 1]];
        Window { view, element, offset: args[0], strides: pair(1), first: pair(3), extents: pair(5) }
    }
}

/// What decides which thread reaches an element: the matrix, the window's position, and the layout.
pub(super) type PatternKey = (Place, Scalar, Vec<Option<Value>>, Rc<Layout>);

/// A window as one thread sees it, in one layout.
#[derive(Clone, Copy)]
struct Cursor {
    window: Window,
    /// Of the thread's first register.
    address: Address,
    /// That register's row and column in the matrix.
    position: [Value; 2],
}

/// The widths of an access, in elements.
struct Widths {
    narrow: u32,
    wide: u32,
    /// Whether the wide one may be used.
    aligned: Value,
}

impl Lowering<'_> {
    /// The window on the whole of a variable that lives in shared memory.
    pub(super) fn home(&mut self, local: Local) -> Option<Window> {
        let info = &self.b.kernel.locals[local];
        let (home, element, [rows, columns]) = (info.home?, info.ty.element, info.ty.shape?);
        let view =
            TileView { place: Place { base: Base::Shared(home), displacement: 0 }, masked: [false; 2] };
        let args =
            [0, columns * element.bytes(), element.bytes(), 0, 0, rows, columns].map(|arg| self.int(arg));
        Some(Window::new(view, &args, element))
    }

    pub(super) fn touch_window(&mut self, window: Window, layout: &Rc<Layout>, usage: Usage) {
        let pattern = self.pattern(window, layout);
        let footprint = Footprint { base: window.view.place.base, usage, managed: true, pattern };
        self.b.effect(Op::Touch(vec![footprint]), &[]);
    }

    fn pattern(&mut self, window: Window, layout: &Rc<Layout>) -> Option<Pattern> {
        // A copy reads what its owner writes, so only a layout without copies keeps to its own elements.
        let owner = self.is_owner(layout);
        self.b.known(owner)?;
        // Windows that start at multiples of their size are the same or apart, wherever they start.
        let off_grid = [ROWS, COLUMNS].into_iter().map(|axis| {
            let zero_bits = self.b.kernel.values[window.first[axis]].zero_bits.min(31);
            (!(1u32 << zero_bits).is_multiple_of(layout.shape[axis])).then_some(window.first[axis])
        });
        let position: Vec<_> = [window.offset, window.strides[ROWS], window.strides[COLUMNS]]
            .map(Some)
            .into_iter()
            .chain(off_grid)
            .collect();
        let lasting =
            position.iter().flatten().all(|&it| self.plan.is_outside_loops(it) || self.b.known(it).is_some());
        let (key, next) =
            ((window.view.place, window.element, position, layout.clone()), self.patterns.len() as u32);
        Some(Pattern { id: *self.patterns.entry(key).or_insert(next), lasting })
    }

    pub(super) fn load(&mut self, window: Window, layout: Rc<Layout>) -> Tile {
        let (cursor, Widths { narrow, wide, aligned }) = self.open(window, &layout);
        let route = |width| {
            let layout = &layout;
            move |this: &mut Self| this.load_runs(cursor, layout, width)
        };
        Tile { values: self.choose(aligned, route(wide), route(narrow)), layout }
    }

    /// The same, with a route of its own for a tile that lies wholly in the matrix.
    pub(super) fn load_seldom_masked(&mut self, window: Window, layout: Rc<Layout>) -> Tile {
        let (mut inside, zero) = (self.truth(true), self.int(0));
        for axis in [ROWS, COLUMNS].into_iter().filter(|&axis| window.view.masked[axis]) {
            let last = self.b.binary_int(Binary::Sub, window.extents[axis], layout.shape[axis].into());
            for (how, bound) in [(Compare::Ge, zero), (Compare::Le, last)] {
                let holds = self.b.compare(how, window.first[axis], bound);
                inside = self.b.binary(Binary::And, inside, holds);
            }
        }
        let route = |masked| {
            let (window, layout) =
                (Window { view: TileView { masked, ..window.view }, ..window }, layout.clone());
            move |this: &mut Self| this.load(window, layout).values
        };
        Tile { values: self.choose(inside, route([false; 2]), route(window.view.masked)), layout }
    }

    /// Has neighbouring lanes trade parts of their fragments, until each can store 16 bytes at once.
    pub(super) fn lengthen_runs(&mut self, mut tile: Tile) -> Tile {
        let element = self.b.ty(tile.values[0]).element;
        while let run = tile.layout.run()
            && (4..VECTOR_BYTES).contains(&(run * element.bytes()))
            && let Some((lane_bit, layout)) = tile.layout.with_longer_runs()
        {
            let (thread, zero) = (self.b.context(Context::Thread), self.int(0));
            let bit = self.b.binary_int(Binary::And, thread, 1 << lane_bit);
            let is_odd = self.b.compare(Compare::Ne, bit, zero);
            let mut values = Vec::new();
            for (_, index) in runs(&layout, 2 * run) {
                let [near, far] = [index, index | layout.threads.images()[lane_bit]].map(|at| {
                    let part = &tile.values[tile.layout.register_of(at)..][..run as usize];
                    self.b.reinterpret(part, Scalar::U32)
                });
                let (mut low, mut high) = (Vec::new(), Vec::new());
                for (near, far) in near.into_iter().zip(far) {
                    let given = self.b.select(is_odd, near, far);
                    let taken = self.shuffle_xor(given, 1 << lane_bit);
                    low.push(self.b.select(is_odd, taken, near));
                    high.push(self.b.select(is_odd, far, taken));
                }
                values.extend(self.b.reinterpret(&[low, high].concat(), element));
            }
            tile = Tile { layout: layout.into(), values };
        }
        tile
    }

    pub(super) fn store(&mut self, window: Window, tile: &Tile) {
        let layout = &*tile.layout;
        self.write_by_width(window, layout, |this, cursor, width| {
            for (register, index) in runs(layout, width) {
                let (address, inside) = this.locate(cursor, index);
                let within = this.is_within(layout, index, layout.shape);
                let wanted = this.b.binary(Binary::And, within, inside);
                let (values, bytes) =
                    (&tile.values[register..][..width as usize], width * window.element.bytes());
                this.when(wanted, |this| this.b.store(address, values, bytes, Access::Plain));
            }
        });
    }

    /// Starts copying a tile of a tensor to shared memory. What is too narrow for that is copied at once.
    pub(super) fn copy_async(&mut self, window: Window, layout: &Rc<Layout>, to: &Scratch) {
        self.write_by_width(window, layout, |this, cursor, width| {
            let bytes = width * window.element.bytes();
            if bytes < MIN_COPY {
                let values = this.load_runs(cursor, layout, width);
                return this.write_runs(to, &Tile { layout: layout.clone(), values });
            }
            let targets = this.spread(to, &layout.threads);
            for (_, index) in runs(layout, width) {
                let (target, (source, inside)) = (this.reach(&targets, index), this.locate(cursor, index));
                let mut args = vec![target.offset, source.offset];
                args.extend(this.b.known(inside).is_none_or(|is| is == 0).then_some(inside));
                let copy = Op::CopyAsync { to: target.place, from: source.place, bytes };
                let within = this.is_within(layout, index, layout.shape);
                this.when(within, |this| this.b.effect(copy, &args));
            }
        });
    }

    /// Has the owners of a layout's elements run `write`, with the width that the window allows.
    fn write_by_width(&mut self, window: Window, layout: &Layout, write: impl Fn(&mut Self, Cursor, u32)) {
        let (cursor, Widths { narrow, wide, aligned }) = self.open(window, layout);
        let route = |width| {
            let write = &write;
            move |this: &mut Self| {
                write(this, cursor, width);
                Vec::new()
            }
        };
        let owner = self.is_owner(layout);
        self.when(owner, |this| drop(this.choose(aligned, route(wide), route(narrow))));
    }

    fn load_runs(&mut self, cursor: Cursor, layout: &Layout, width: u32) -> Vec<Value> {
        let (element, count) = (cursor.window.element, width as usize);
        let mut values = Vec::new();
        for (_, index) in runs(layout, width) {
            let (address, inside) = self.locate(cursor, index);
            let within = self.is_within(layout, index, layout.shape);
            let wanted = self.b.binary(Binary::And, within, inside);
            let load = |this: &mut Self| {
                this.b.load(address, element, count, width * element.bytes(), Access::Plain)
            };
            values.extend(self.or_zeros(wanted, (element, count), load));
        }
        values
    }

    fn open(&mut self, window: Window, layout: &Layout) -> (Cursor, Widths) {
        let corner = self.offset_by(
            Address { place: window.view.place, offset: window.offset },
            &window,
            window.first,
        );
        let own = self.position(layout);
        let position = [ROWS, COLUMNS].map(|axis| self.b.binary(Binary::Add, window.first[axis], own[axis]));
        let cursor = Cursor { window, address: self.offset_by(corner, &window, own), position };
        (cursor, self.widths(&window, corner, layout))
    }

    fn offset_by(&mut self, address: Address, window: &Window, [rows, columns]: [Value; 2]) -> Address {
        let address = self.b.advance(address, rows, window.strides[ROWS]);
        self.b.advance(address, columns, window.strides[COLUMNS])
    }

    /// The address of a register, and whether it lies in the matrix.
    fn locate(&mut self, Cursor { window, address, position }: Cursor, index: Index) -> (Address, Value) {
        let distance = [ROWS, COLUMNS].map(|axis| self.int(coordinate(index, axis)));
        let mut inside = self.truth(true);
        for axis in [ROWS, COLUMNS].into_iter().filter(|&axis| window.view.masked[axis]) {
            // Without its sign, a position before the matrix is past it.
            let at = self.b.binary(Binary::Add, position[axis], distance[axis]);
            let [at, extent] = [at, window.extents[axis]].map(|value| self.b.convert(value, Scalar::U32));
            let fits = self.b.compare(Compare::Lt, at, extent);
            inside = self.b.binary(Binary::And, inside, fits);
        }
        (self.offset_by(address, &window, distance), inside)
    }

    fn widths(&mut self, window: &Window, corner: Address, layout: &Layout) -> Widths {
        let size = window.element.bytes();
        let base = self.b.address(corner.place.base);
        let contiguous =
            self.b.known(window.strides[COLUMNS]) == Some(size.into()) && window.element != Scalar::Bool;
        let most = if contiguous {
            (layout.run() * size).min(self.b.alignment(base)).min(VECTOR_BYTES)
        } else {
            size
        };

        // What a run's bytes must divide, each with the bytes that one unit of it stands for.
        let mut terms = vec![(self.b.binary_int(Binary::Add, corner.offset, corner.place.displacement), 1)];
        if layout.shape[ROWS] > 1 {
            terms.push((window.strides[ROWS], 1));
        }
        if window.view.masked[COLUMNS] {
            terms.extend([(window.first[COLUMNS], size), (window.extents[COLUMNS], size)]);
        }
        let values = &self.b.kernel.values;
        let sure = |&(value, unit): &(Value, u32)| (unit << values[value].zero_bits.min(4)).max(size);
        let narrow = terms.iter().map(sure).fold(most, u32::min);
        let wide =
            terms.iter().filter(|term| values[term.0].constant.is_some()).map(sure).fold(most, u32::min);
        terms.retain(|term| sure(term) < wide);

        let zero = self.int(0);
        let mut excess = zero;
        for (value, unit) in terms {
            let value = self.b.convert(value, Scalar::I32);
            let low_bits = self.b.binary_int(Binary::And, value, (wide / unit - 1).into());
            excess = self.b.binary(Binary::Or, excess, low_bits);
        }
        let elements = |bytes: u32| (bytes / size).max(1);
        Widths {
            narrow: elements(narrow),
            wide: elements(wide),
            aligned: self.b.compare(Compare::Eq, excess, zero),
        }
    }
}
