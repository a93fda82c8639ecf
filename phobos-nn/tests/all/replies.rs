//! Sampling, feedback and speculation, on real backends.

use phobos_nn::{Device, GenerateOptions, LoadOptions, Model, Session};
use phobos_testkit::tiny::Tiny;

use crate::{cpu, gpus, some_tokens};

pub fn small(architecture: &'static str) -> Tiny {
    Tiny { width: 64, hidden: 64, heads: 2, kv_heads: 1, delta_value_heads: 2, ..Tiny::of(architecture) }
}

/// The card, or else the simulator's richest chip.
pub fn gpu() -> LoadOptions {
    LoadOptions::new().device(gpus().pop().unwrap()).context(256).sequences(12)
}

fn walk(session: &mut Session, prompt: &[u32], options: &GenerateOptions) -> Vec<u32> {
    session.generate(prompt, options).unwrap().text().unwrap();
    session.tokens()[prompt.len()..].to_vec()
}

#[test]
fn the_device_draws_the_tokens_that_the_host_would() {
    let on_card = matches!(gpus()[0], Device::Cuda(_));
    let words = vec![b"w".to_vec(); if on_card { 248_060 } else { 1100 }];
    let model = Model::load_with(Tiny { layers: 1, words, ..small("llama") }.save(), &gpu()).unwrap();
    let all = GenerateOptions::new().temperature(1.0).top_k(0).top_p(1.0).min_p(0.0);
    let settings = [
        GenerateOptions::new(),
        all.clone().top_k(3).temperature(5.0),
        all.clone().top_k(1000).top_p(0.3),
        all.clone().top_p(0.002).temperature(3.0),
        all.clone().min_p(0.5).top_p(0.9),
        all.clone().temperature(1e-30),
        all.clone().temperature(0.0),
        // Among 248,320 tokens of like weight, rounding alone would often pick a neighbour.
        if on_card { all.temperature(0.1) } else { all },
    ];
    let options =
        |index: usize| settings[index].clone().seed(index as u64).max_tokens(if on_card { 30 } else { 5 });
    // One pass samples for them all, each in its own way. Log-probabilities make the host do it.
    let walks = |on_host: fn(usize) -> bool| {
        let mut sessions = settings.each_ref().map(|_| model.session());
        for (index, session) in sessions.iter_mut().enumerate() {
            let options = if on_host(index) { options(index).logprobs(0) } else { options(index) };
            session.generate(&[index as u32], &options).unwrap().next();
        }
        sessions.map(|mut session| session.reply().text().map(|_| session.tokens().to_vec()).unwrap())
    };
    let on_device = walks(|_| false);
    assert_eq!(on_device, walks(|_| true));
    assert_eq!(on_device, walks(|index| index % 2 == 0));
}

#[test]
fn feedback_and_speculation_give_the_tokens_of_plain_passes() {
    for (architecture, target) in
        ["llama", "qwen35"].into_iter().flat_map(|name| [(name, cpu()), (name, gpu())])
    {
        let model = Model::load_with(small(architecture).save(), &target).unwrap();
        let options = GenerateOptions::new().temperature(0.0).max_tokens(25);
        let prompt = some_tokens(6, 1);
        let mut plain = model.session();
        let mut next = plain.feed(&prompt[..5]).and_then(|_| plain.feed(&prompt[5..])).unwrap();
        let steps = walk(&mut model.session(), &prompt, &options);
        for &token in &steps {
            assert_eq!(token, next, "{architecture} on {target:?}");
            next = plain.feed(&[token]).unwrap();
        }

        // Random weights repeat a few tokens now and then, so some guesses are right and some are wrong.
        let options = options.max_tokens(40);
        let source = [&prompt[..], &steps[..12], &[7, 7], &steps[12..]].concat();
        let [without, with] = [false, true].map(|speculates| {
            let mut session = model.session();
            let tokens =
                walk(&mut session, &[&source, &prompt[..]].concat(), &options.clone().speculate(speculates));
            (session.reply().usage(), tokens, session.score(&[1], 1).unwrap())
        });
        let case = format!("{architecture} on {target:?}: {:?} {:?}", with.0, with.1);
        assert!(without.1 == with.1 && without.2 == with.2, "{case}");
        assert!((1..with.0.drafted_tokens).contains(&with.0.accepted_tokens), "{case}");
    }
}

#[test]
fn two_threads_answer_as_they_would_alone_while_a_third_loads() {
    let path = Tiny { layers: 1, ..small("llama") }.save();
    let model = Model::load_with(&path, &gpu()).unwrap();
    // Passes stay within eight rows, where a row's bits do not depend on the others.
    let answer = |model: &Model, seed: u32| {
        let options = GenerateOptions::new().seed(seed.into()).max_tokens(8);
        walk(&mut model.session(), &some_tokens(3, seed), &options)
    };
    let together = std::thread::scope(|scope| {
        let threads = [
            scope.spawn(|| answer(&model, 1)),
            scope.spawn(|| answer(&model, 2)),
            scope.spawn(|| answer(&Model::load_with(&path, &gpu()).unwrap(), 3)),
        ];
        threads.map(|thread| thread.join().unwrap())
    });
    assert_eq!(together, [1, 2, 3].map(|seed| answer(&model, seed)));
}
