use std::collections::{HashMap, HashSet};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn seeded() -> ProptestConfig {
    ProptestConfig {
        cases: 128,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}

fn maps() -> impl Strategy<Value = Linear> {
    prop::collection::vec(0..1u64 << 10, 0..12).prop_map(Linear::from_iter)
}

fn layouts() -> impl Strategy<Value = Layout> {
    (0..3, 1..70u32, 1..140u32, 0..4usize, 0..4u32, 0..2usize).prop_map(
        |(kind, rows, columns, warps, run, axis)| match kind {
            0 => Layout::blocked([rows, columns], warps, 1 << run, axis),
            1 => Layout::outer_product([rows, columns], warps, [1, 1 << run], None),
            _ => Layout::accumulator([rows, columns], warps, (axis == ROWS).then_some(ROWS)),
        },
    )
}

/// How many threads that are not copies hold each element.
fn owners(layout: &Layout) -> HashMap<Index, u32> {
    let mut counts = HashMap::new();
    let threads = (0..1u32 << layout.threads.images().len()).filter(|it| it & !layout.distinct_bits() == 0);
    for thread in threads {
        let held = layout.registers().map(|register| layout.threads.apply(thread.into()) ^ register);
        held.filter(|&at| contains(layout.shape, at)).for_each(|at| *counts.entry(at).or_default() += 1);
    }
    counts
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn composing_is_applying_in_turn(outer in maps(), inner in maps(), input in 0..1u64 << 12) {
        prop_assert_eq!(outer.compose(&inner).apply(input), outer.apply(inner.apply(input)));
    }

    #[test]
    fn the_inverse_finds_an_input_for_every_output(map in maps()) {
        prop_assert_eq!(map.compose(&map.invert()).compose(&map), map);
    }

    #[test]
    fn every_element_has_one_owner(layout in layouts()) {
        for layout in [layout.slice(ROWS), layout.slice(COLUMNS), layout.transposed(), layout] {
            let owners = owners(&layout);
            prop_assert_eq!(owners.len() as u32, layout.shape[ROWS] * layout.shape[COLUMNS]);
            prop_assert!(owners.values().all(|&count| count == 1));
        }
    }

    #[test]
    fn a_run_is_neighbours_in_neighbouring_registers(layout in layouts()) {
        prop_assert!(layout.shape[COLUMNS].is_multiple_of(layout.run()));
        let registers: Vec<_> = layout.registers().collect();
        for run in registers.chunks(layout.run() as usize) {
            prop_assert!(run.iter().zip(run[0]..).all(|(&register, expected)| register == expected));
        }
        prop_assert!(registers.iter().enumerate().all(|(register, &at)| layout.register_of(at) == register));
    }

    #[test]
    fn a_swizzle_fills_its_bytes_and_spreads_rows_over_banks(rows in 3..7u32, columns in 3..9u32, size in 1..3u32) {
        let ([rows, columns], bytes) = ([1 << rows, 1 << columns], 1 << size);
        let map = swizzled([rows, columns], bytes);
        let all = (0..rows).flat_map(|row| (0..columns).map(move |column| index(row, column)));
        let offsets: HashSet<_> = all.map(|at| map.apply(at)).collect();
        prop_assert_eq!(offsets, (0..rows * columns).map(|element| u64::from(element * bytes)).collect());
        for column in (0..columns).step_by((VECTOR_BYTES / bytes) as usize) {
            let banks: HashSet<_> = (0..8).map(|row| map.apply(index(rows - 8 + row, column)) % 128 / 16).collect();
            prop_assert_eq!(banks.len(), 8);
        }
    }
}

#[test]
fn the_accumulator_follows_the_ptx_manual() {
    let layout = Layout::accumulator([16, 8], 0, None);
    for lane in 0..32 {
        for (register, offset) in (0..).zip(layout.registers()) {
            let expected = index(lane / 4 + register / 2 * 8, lane % 4 * 2 + register % 2);
            assert_eq!(layout.threads.apply(lane.into()) ^ offset, expected);
        }
    }
}

#[test]
fn sums_are_the_next_operand_when_warps_have_whole_rows() {
    let scores = Layout::accumulator([64, 32], 2, Some(ROWS));
    assert_eq!(Layout::accumulator([64, 128], 2, Some(ROWS)).fragments(ROWS, 32), scores);
    assert_ne!(Layout::accumulator([64, 128], 2, None).fragments(ROWS, 32), scores);
}
