//! Prompts that start from what other sessions have read.

use super::*;

const SHARING: Setup = Setup { shares: true, ..ROOMY };

/// As a server does: a session for each request.
fn request(model: &Model, turns: &[Vec<u32>]) -> usize {
    ask(&mut model.session(), turns)
}

#[test]
fn no_answer_is_wrong_and_the_prefix_cache_gives_way_to_a_full_context() {
    let tight = Setup { context: 448, sequences: 1, max_slots: 4, snapshots: 3, ..SHARING };
    for setup in tight.all().into_iter().chain(SHARING.all()) {
        let (model, controls) = setup.load();
        controls.failing_pass.store(300, SeqCst);
        wander_on_threads(&model, |error| matches!(error, Error::Device(_)));
        assert_eq!(model.cache_use().held, 0, "{setup:?}");
        model.session().feed(&[48; 448]).unwrap();
    }
}

#[test]
fn each_request_reads_only_its_new_turns_across_side_requests() {
    for setup in (Setup { snapshots: 6, ..SHARING }).all() {
        let ((model, controls), mut random) = (setup.load(), Random(1));
        let mut turns = vec![turn(&mut random, 299)];
        assert_eq!(request(&model, &turns), 0);
        for round in 0..30 {
            request(&model, &[vec![48 + round], turn(&mut random, 20)]);
            let held = turns.concat().len();
            turns.extend([turn(&mut random, 19), turn(&mut random, 49)]);
            assert!(request(&model, &turns) >= held, "{setup:?}, round {round}");
        }
        assert!(controls.slots.load(SeqCst) <= 1 + 6);
    }
}

#[test]
fn the_long_turns_of_old_conversations_do_not_displace_the_latest_short_one() {
    for setup in SHARING.all() {
        let ((model, _), mut random) = (setup.load(), Random(1));
        for first in 0..setup.snapshots as u32 {
            request(&model, &[vec![48 + first], turn(&mut random, 999)]);
        }
        let mut turns = vec![turn(&mut random, 499)];
        request(&model, &turns);
        for round in 0..10 {
            let held = turns.concat().len();
            turns.extend([turn(&mut random, 4), turn(&mut random, 9)]);
            assert!(request(&model, &turns) >= held, "{setup:?}, round {round}");
        }
    }
}

#[test]
fn a_living_session_lends_its_prefix_and_keeps_it() {
    for setup in SHARING.all() {
        let ((model, _), mut random) = (setup.load(), Random(1));
        let (mut first, system) = (model.session(), turn(&mut random, 127));
        let turns = [system.clone(), turn(&mut random, 9)];
        ask(&mut first, &turns);
        assert_eq!(request(&model, &[system, vec![48, END_OF_TURN]]), 128);
        let used = model.cache_use();
        assert_eq!((used.capacity, used.held, used.reusable), (8 * 4096, 192, 64), "{setup:?}");
        assert!(ask(&mut first, &turns) >= 138);
    }
}

#[test]
fn a_short_request_takes_only_the_end_of_a_cached_prefix() {
    let ((model, _), mut random) =
        (Setup { is_recurrent: false, context: 512, sequences: 1, ..SHARING }.load(), Random(1));
    let long = [turn(&mut random, 499)];
    request(&model, &long);
    request(&model, &[vec![48; 100]]);
    assert_eq!(request(&model, &long), 512 - 128);
}

#[test]
fn unless_asked_nothing_is_shared_or_kept() {
    let ((model, _), turns) = (ROOMY.load(), [turn(&mut Random(1), 99)]);
    let mut first = model.session();
    assert_eq!([ask(&mut first, &turns), request(&model, &turns), request(&model, &turns)], [0; 3]);
    assert_eq!((model.cache_use().held, model.cache_use().reusable), (128, 0));
}

#[test]
fn only_sessions_with_the_same_salt_share_a_prefix() {
    for setup in SHARING.all() {
        let ((model, _), secret) = (setup.load(), [turn(&mut Random(1), 99)]);
        let salted = |salt: &str| {
            let mut session = model.session();
            session.set_cache_salt(salt);
            session
        };
        let mut living = salted("alice");
        assert_eq!(ask(&mut living, &secret), 0);
        // Neither a living session nor a dropped one lends to another salt, or to none.
        assert_eq!(["bob", "carol", ""].map(|salt| ask(&mut salted(salt), &secret)), [0; 3], "{setup:?}");
        let mut fork = living.fork();
        drop(living);
        fork.clear();
        assert!(ask(&mut fork, &secret) >= 100, "{setup:?}");
        // Nor does one salt's prefix displace an equal one of another, which would tell that it was sent.
        assert!(["bob", "carol", ""].iter().all(|salt| ask(&mut salted(salt), &secret) >= 100), "{setup:?}");
    }
}
