//! Requests that want more pages, slots or rows than there are.

use super::*;
use crate::backend::PAGE;
use crate::engine::scheduler::MAX_SKIPPED;

const TIGHT: Setup = Setup { context: 1024, sequences: 1, ..ROOMY };

/// A session whose reply runs in whatever passes are made, and has not been read.
fn started(model: &Model, prompt: &[u32], options: &GenerateOptions) -> Session {
    let mut session = model.session();
    drop(session.generate(prompt, options).unwrap());
    model.engine().shared.lock().demand(session.sequence, true);
    session
}

fn computed(session: &Session) -> usize {
    session.model.engine().shared.lock().scheduler.cache[session.sequence].computed
}

fn rows(controls: &Controls) -> usize {
    controls.take_passes().concat().iter().sum()
}

#[test]
fn requests_that_outgrow_the_cache_together_all_finish_with_their_own_text() {
    let slots = [1, 3, 99].map(|max_slots| Setup { max_slots, shares: max_slots == 3, ..TIGHT });
    for setup in slots.into_iter().flat_map(Setup::all) {
        let (model, _) = setup.load();
        let client = |seed: u64| {
            let (mut random, mut session) = (Random(seed), model.session());
            for _ in 0..3 {
                let (prompt, priority) =
                    (talkative(1 + random.below(900), 124, seed), random.below(3) as i32);
                let options = greedy(124).speculate(seed.is_multiple_of(2)).priority(priority);
                let mut reply = session.generate(&prompt, &options).unwrap();
                let text = if seed < 3 { poll_to_end(&mut reply) } else { reply.text().unwrap() };
                assert_eq!(text, expected(&prompt, 124), "{setup:?}");
            }
        };
        thread::scope(|scope| (0..8).for_each(|seed| _ = scope.spawn(move || client(seed))));
    }
}

#[test]
fn preemption_changes_no_sampled_text_or_log_probability() {
    let sampled = GenerateOptions::new().seed(3).temperature(3.0).min_p(0.0).max_tokens(40);
    for (setup, options) in
        TIGHT.all().into_iter().zip([sampled.clone(), sampled.repeat_penalty(1.3).logprobs(2)].iter().cycle())
    {
        let ((model, _), prompt) = (setup.load(), talkative(700, 40, 1));
        let answer = |is_disturbed: bool| {
            let (mut session, mut text) = (model.session(), String::new());
            drop(session.generate(&prompt, options).unwrap());
            while let Some(piece) = session.reply().next() {
                text += &piece.unwrap();
                if is_disturbed {
                    model.session().generate(&[98; 1024], &greedy(0).priority(1)).unwrap().text().unwrap();
                    assert_eq!(computed(&session), 0);
                }
            }
            (text, Vec::from_iter(session.reply().logprobs().iter().map(|entry| format!("{entry:?}"))))
        };
        assert_eq!(answer(true), answer(false), "{setup:?}");
    }
}

#[test]
fn a_request_waits_for_an_older_reply_and_then_takes_its_pages() {
    let (model, controls) = Setup { context: 128, is_recurrent: false, ..TIGHT }.load();
    let prompt = talkative(70, 20, 1);
    let mut older = started(&model, &prompt, &greedy(20));
    assert_eq!(model.session().feed(&[97]).unwrap(), likeliest(&[97]));
    assert_eq!(rows(&controls), 70 + 19 + 1, "nothing is computed twice");
    assert_eq!(older.reply().text().unwrap(), expected(&prompt, 20));
}

#[test]
fn a_reply_that_nobody_reads_gives_way_and_goes_on_later() {
    for setup in TIGHT.all() {
        let ((model, _), prompt) = (setup.load(), talkative(900, 100, 1));
        let mut unread = started(&model, &prompt, &greedy(100));
        model.session().feed(&[97; 1024]).unwrap();
        assert_eq!(unread.reply().text().unwrap(), expected(&prompt, 100), "{setup:?}");
    }
}

#[test]
fn the_least_recently_used_session_loses_only_the_pages_that_are_needed() {
    let (model, controls) = Setup { is_recurrent: false, ..TIGHT }.load();
    let mut sessions = [97, 98].map(|token| (model.session(), [token; 7 * PAGE - 1]));
    sessions.iter_mut().for_each(|(session, tokens)| _ = session.feed(tokens).unwrap());
    sessions[0].0.feed(&[97]).unwrap();
    model.session().feed(&[99; 4 * PAGE]).unwrap();
    assert_eq!(sessions.each_ref().map(|(session, _)| computed(session)), [7 * PAGE, 5 * PAGE]);
    rows(&controls);
    assert_eq!(sessions[1].0.feed(&[98]).unwrap(), likeliest(&[98; 7 * PAGE]));
    assert_eq!(rows(&controls), 2 * PAGE);
}

#[test]
fn a_session_keeps_a_prefix_that_a_running_fork_shares() {
    let (model, _) = Setup { is_recurrent: false, ..TIGHT }.load();
    let (mut base, mut other) = (model.session(), model.session());
    base.feed(&[97; 8 * PAGE]).unwrap();
    let mut fork = base.fork();
    other.feed(&[98; 8 * PAGE]).unwrap();
    fork.feed(&[99; PAGE]).unwrap();
    assert_eq!([&base, &other].map(computed), [8 * PAGE, 7 * PAGE]);
}

#[test]
fn later_requests_do_not_starve_one_that_needs_most_of_the_cache() {
    for setup in (Setup { shares: true, ..TIGHT }).all() {
        let ((model, _), long) = (setup.load(), talkative(900, 5, 1));
        let short = |seed| (started(&model, &talkative(70, 20, seed), &greedy(20)), seed);
        let mut clients = std::collections::VecDeque::from_iter((0..6).map(short));
        let mut large = started(&model, &long, &greedy(5));
        let mut served = 0;
        while model.engine().shared.lock().scheduler.job(large.sequence).unwrap().output.is_empty() {
            let (mut session, seed) = clients.pop_front().unwrap();
            assert_eq!(session.reply().text().unwrap(), expected(&talkative(70, 20, seed), 20));
            clients.push_back(short(seed + 6));
            served += 1;
            assert!(served <= 12, "{setup:?}");
        }
        assert_eq!(large.reply().text().unwrap(), expected(&long, 5));
    }
}

#[test]
fn a_short_prompt_shares_the_passes_of_a_long_one() {
    let ((model, controls), short) = (Setup { snapshots: 0, ..ROOMY }.load(), talkative(10, 3, 1));
    let mut long = started(&model, &[97; 4000], &greedy(0));
    assert_eq!(model.session().generate(&short, &greedy(3)).unwrap().text().unwrap(), expected(&short, 3));
    assert_eq!(controls.take_passes()[..3], [[MAX_ROWS - 10, 10], [1, MAX_ROWS - 1], [1, MAX_ROWS - 1]]);

    // However many short ones there are, the oldest has half of each pass.
    let _short = [98, 99, 100].map(|token| started(&model, &[token; 200], &greedy(0)));
    long.reply().text().unwrap();
    assert!(controls.take_passes()[1..20].iter().all(|pass| pass[0] >= MAX_ROWS / 2));
}

#[test]
fn a_higher_priority_overtakes_for_rows_without_starving_the_rest() {
    let ((model, controls), line) = (Setup { snapshots: 0, ..ROOMY }.load(), talkative(30, 150, 1));
    let background = started(&model, &[97; 4000], &greedy(0));
    let mut session = model.session();
    assert_eq!(
        session.generate(&line, &greedy(150).priority(1)).unwrap().text().unwrap(),
        expected(&line, 150)
    );
    let passes = controls.take_passes();
    assert_eq!(passes[..3], [[MAX_ROWS], [30 - MAX_ROWS], [1]]);
    let shared = Vec::from_iter((0..151).filter(|&pass| passes[pass].len() > 1));
    assert_eq!(shared, [MAX_SKIPPED, 2 * MAX_SKIPPED + 1]);
    assert!(computed(&background) >= 2 * (MAX_ROWS - 1));
}

#[test]
fn a_higher_priority_preempts_an_older_prompt() {
    for setup in (Setup { max_slots: 1, snapshots: 0, ..TIGHT }).all() {
        let ((model, controls), long, line) = (setup.load(), talkative(1000, 5, 1), talkative(100, 5, 2));
        let mut background = started(&model, &long, &greedy(5).priority(-1));
        let shared = &model.engine().shared;
        drop(
            shared
                .drive_until(shared.lock(), |state| state.scheduler.cache[background.sequence].computed > 0),
        );
        assert_eq!(model.session().generate(&line, &greedy(5)).unwrap().text().unwrap(), expected(&line, 5));
        assert!(rows(&controls) <= 104 + 3 * MAX_ROWS, "{setup:?}");
        assert_eq!(background.reply().text().unwrap(), expected(&long, 5));
    }
}

#[test]
fn a_device_with_no_room_for_one_state_fails_the_request() {
    let (model, _) = Setup { max_slots: 0, ..TIGHT }.load();
    assert!(matches!(model.session().feed(&[97]), Err(Error::OutOfDeviceMemory { .. })));
}
