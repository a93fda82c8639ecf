//! Sessions that share a model and its KV cache.

use phobos_nn::{FinishReason, GenerateOptions, Message, Model, Session};
use phobos_testkit::tiny::Tiny;

use crate::{TOLERANCE, assert_close, cpu, some_tokens, targets};

fn small() -> Tiny {
    Tiny { width: 64, hidden: 64, heads: 2, kv_heads: 1, ..Tiny::default() }
}

fn holding(model: &Model, tokens: &[u32]) -> Session {
    let mut session = model.session();
    session.feed(tokens).unwrap();
    session
}

/// Checks that `session` goes on as a new one would that had read its tokens alone.
#[track_caller]
fn assert_intact(session: &mut Session) {
    let expected = holding(session.model(), session.tokens()).score(&[9], 1).unwrap();
    let case = session.model().device().description.clone();
    assert_close(&session.score(&[9], 1).unwrap(), &expected, expected.len(), TOLERANCE, &case);
}

#[test]
fn sessions_in_one_pass_keep_apart() {
    let path = small().save();
    for target in targets() {
        let model = target.load(&path);
        let mut sessions = [3, 63, 70].map(|length| holding(&model, &some_tokens(length, length as u32)));
        for step in 0..2 {
            let tokens = some_tokens(3, step + 1);
            let alone =
                sessions.iter().zip(&tokens).map(|(session, &token)| session.fork().feed(&[token]).unwrap());
            let alone: Vec<u32> = alone.collect();
            assert_eq!(Session::feed_each(&mut sessions, &tokens).unwrap(), alone);
        }
        sessions.iter_mut().for_each(assert_intact);
    }
}

#[test]
fn feeding_returns_the_largest_logit() {
    let (path, tokens) = (small().save(), some_tokens(5, 1));
    for target in targets() {
        let model = target.load(&path);
        let logits = model.session().score(&tokens, 5).unwrap();
        let last = &logits[4 * model.info().vocab_size..];
        let best = last[model.session().feed(&tokens).unwrap() as usize];
        assert!(last.iter().all(|&logit| logit <= best), "{:?}", target.options);
    }
}

#[test]
fn a_fork_and_its_origin_go_their_own_ways() {
    let path = small().save();
    for target in targets() {
        let mut origin = holding(&target.load(&path), &some_tokens(70, 1));
        let (mut longer, mut shorter) = (origin.fork(), origin.fork());
        longer.feed(&some_tokens(5, 2)).unwrap();
        shorter.truncate(10);
        shorter.feed(&some_tokens(5, 3)).unwrap();
        origin.feed(&some_tokens(5, 4)).unwrap();
        [origin, longer, shorter].iter_mut().for_each(assert_intact);
    }
}

#[test]
fn sessions_on_other_threads_answer_as_they_would_alone() {
    let model = Model::load_with(small().save(), &cpu()).unwrap();
    let answer = |seed: u32| {
        let options = GenerateOptions::new().seed(seed.into()).max_tokens(30);
        model.session().generate(&some_tokens(50, seed), &options).unwrap().text().unwrap()
    };
    let together = std::thread::scope(|scope| {
        [1, 2, 3].map(|seed| scope.spawn(move || answer(seed))).map(|thread| thread.join().unwrap())
    });
    assert_eq!(together, [1, 2, 3].map(answer));
}

#[test]
fn an_idle_session_gives_way_and_computes_the_same_afterwards() {
    let [tight, roomy] =
        [1, 2].map(|count| Model::load_with(small().save(), &cpu().context(128).sequences(count)).unwrap());
    let logits = |model: &Model| {
        let mut sessions = [1, 2].map(|seed| holding(model, &some_tokens(100, seed)));
        [0, 1, 0].map(|index| sessions[index].score(&[7, 8], 2).unwrap())
    };
    assert!(logits(&tight) == logits(&roomy));
}

#[test]
fn a_new_turn_reuses_the_conversation_so_far() {
    let model = Model::load_with(small().save(), &cpu()).unwrap();
    let options = GenerateOptions::new().temperature(0.0).max_tokens(8);
    let (mut session, mut messages) = (model.session(), vec![Message::user("Hello")]);
    let mut reply = session.chat(&messages, &options).unwrap();
    let answer = reply.text().unwrap();
    let first = reply.usage();
    assert_eq!((first.cached_tokens, first.generated_tokens), (0, 8));

    let mut again = session.chat(&messages, &options).unwrap();
    assert_eq!((again.text().unwrap(), again.usage().cached_tokens), (answer, first.prompt_tokens - 1));

    messages.extend([Message::assistant("Hi"), Message::user("More")]);
    let mut reply = session.chat(&messages, &options).unwrap();
    assert_eq!(reply.usage().cached_tokens, first.prompt_tokens);
    assert_eq!(reply.text().unwrap(), model.session().chat(&messages, &options).unwrap().text().unwrap());
}

#[test]
fn a_reply_can_be_left_and_picked_up() {
    let mut session = Model::load_with(small().save(), &cpu()).unwrap().session();
    let options = GenerateOptions::new().seed(1).max_tokens(12);
    let whole = session.complete("Once", &options).unwrap().text().unwrap();
    let start = session.complete("Once", &options).unwrap().next().unwrap().unwrap();
    assert_eq!(start + &session.reply().text().unwrap(), whole);
    assert_eq!(session.reply().finish_reason(), Some(FinishReason::Length));

    let _ = session.complete("Once", &options).unwrap();
    session.clear();
    assert!(session.reply().next().is_none());

    assert_eq!(session.complete("Once", &options.max_tokens(0)).unwrap().text().unwrap(), "");
    assert_eq!(session.tokens(), session.model().tokenize("Once"));
}

#[test]
fn bad_input_is_refused_and_changes_nothing() {
    let model = Model::load_with(small().save(), &cpu().context(8)).unwrap();
    let stranger = Model::load_with(small().save(), &cpu()).unwrap();
    let mut session = holding(&model, &[1, 2]);
    let options = GenerateOptions::new();
    for (error, expected) in [
        (session.feed(&[]).unwrap_err(), "empty"),
        (session.feed(&[1, 260]).unwrap_err(), "token 260 is outside"),
        (session.feed(&[1; 7]).unwrap_err(), "(9 tokens) exceeds the available context size (8 tokens)"),
        (session.score(&[1], 0).unwrap_err(), "batch size"),
        (session.complete("", &options).unwrap_err(), "empty"),
        (session.complete("too long a text", &options).unwrap_err(), "(15 tokens) exceeds"),
        (
            session.complete("a text that is far too long", &options).unwrap_err(),
            "(at least 17 tokens) exceeds",
        ),
        (session.complete("a", &options.clone().top_p(2.0)).unwrap_err(), "top-p"),
        (session.chat(&[], &options).unwrap_err(), "at least one message"),
        (Session::feed_each(&mut [model.session()], &[1, 2]).unwrap_err(), "2 tokens"),
        (
            Session::feed_each(&mut [model.session(), stranger.session()], &[1, 2]).unwrap_err(),
            "share a model",
        ),
        (model.detokenize(&[260]).unwrap_err(), "token 260"),
    ] {
        assert!(error.to_string().contains(expected), "{error}");
    }
    assert_eq!(session.tokens(), [1, 2]);
}
