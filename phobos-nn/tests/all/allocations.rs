//! Counts the calling thread's allocations. The simulator makes its own, so it is left out.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use phobos_nn::{GenerateOptions, Session};
use phobos_testkit::tiny::Tiny;

use crate::{some_tokens, targets};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: both calls go to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn allocations_in(work: impl FnOnce()) -> usize {
    let before = ALLOCATIONS.get();
    work();
    ALLOCATIONS.get() - before
}

#[test]
fn a_decode_step_allocates_nothing_but_the_text_that_it_returns() {
    let path = Tiny { words: vec![b"word".to_vec(); 2000], ..Tiny::default() }.save();
    for target in targets().into_iter().filter(|target| target.fast) {
        let model = target.load(&path);
        let steps = |count: usize| {
            let (mut sessions, tokens) = ([model.session(), model.session()], some_tokens(2 * count, 1));
            allocations_in(|| _ = Session::feed_steps(&mut sessions, &tokens).unwrap())
        };
        let [_warm_up, few, many] = [200, 20, 200].map(steps);
        assert_eq!(few, many, "{:?}", target.options);

        let mut session = model.session();
        let options = GenerateOptions::new().seed(1).speculate(true);
        let mut reply = session.generate(&[1], &options).unwrap();
        reply.nth(10);
        let (memory, mut pieces) = (model.memory(), Vec::with_capacity(100));
        let allocations = allocations_in(|| pieces.extend(reply.take(100).map(Result::unwrap)));
        assert_eq!((pieces.len(), model.memory()), (100, memory), "{:?}", target.options);
        // Mending a broken character takes a few more, and so does each doubling of the reply's whole message.
        let broken = pieces.iter().filter(|piece| !piece.is_ascii()).count();
        assert!(allocations <= 100 + 4 * broken + 4 && broken < 20, "{:?}: {allocations}", target.options);
    }
}
