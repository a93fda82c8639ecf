//! Sessions that go back to an earlier turn, or come back from a file.

use std::fs;

use phobos_nn::{Error, GenerateOptions, Model, Session};

use crate::replies::{gpu, small};
use crate::tiny::{END_OF_TURN, Tiny};
use crate::{TOLERANCE, assert_close, cpu, some_tokens};

/// Reads the prompt, checks that the logits after it are a new session's, and says how much was reused.
#[track_caller]
fn reused(session: &mut Session, prompt: &[u32]) -> usize {
    let mut reply = session.generate(prompt, &GenerateOptions::new().max_tokens(0)).unwrap();
    let cached = reply.text().map(|_| reply.usage().cached_tokens).unwrap();
    let mut cold = session.model().session();
    let expected = cold.feed(prompt).and_then(|_| cold.score(&[9], 1)).unwrap();
    let case = session.model().device().description.clone();
    assert_close(&session.score(&[9], 1).unwrap(), &expected, expected.len(), TOLERANCE, &case);
    cached
}

#[test]
fn a_restored_session_computes_only_what_is_new() {
    let folder = tempfile::tempdir().unwrap();
    let saved = folder.path().join("模型 é.session");
    for (architecture, target) in [("llama", cpu()), ("qwen35", cpu()), ("qwen35", gpu())] {
        let path = small(architecture).save();
        let mut session = Model::load_with(&path, &target).unwrap().session();
        let first_turn = [some_tokens(66, 1), vec![END_OF_TURN]].concat();
        let mut reply =
            session.generate(&[&first_turn[..], &[1, 2]].concat(), &GenerateOptions::new().seed(1)).unwrap();
        // On a GPU the next pass is in flight by now, and must be taken back later.
        reply.nth(2).unwrap().unwrap();
        session.save(&saved).unwrap();
        session.reply().cancel();
        let longer = [session.tokens(), &[3, 4]].concat();
        assert_eq!(reused(&mut session, &longer), longer.len() - 2, "{architecture} on {target:?}");

        let model = Model::load_with(&path, &target).unwrap();
        let mut other = model.session();
        other.feed(&[5]).unwrap();
        let mut restored = model.restore(&saved).unwrap();
        assert_eq!(restored.tokens(), &longer[..longer.len() - 2]);
        assert_eq!(reused(&mut restored.fork(), &longer), longer.len() - 2, "{architecture} on {target:?}");
        assert_eq!(reused(&mut restored, &[&first_turn[..], &[6, 7]].concat()), first_turn.len());
    }
}

#[test]
fn a_file_for_another_layout_gives_its_tokens_and_any_other_is_refused() {
    let (path, folder) = (small("qwen35").save(), tempfile::tempdir().unwrap());
    let (model, saved) = (Model::load_with(&path, &cpu()).unwrap(), folder.path().join("a.session"));
    model.session().save(&saved).unwrap();
    assert_eq!(model.restore(&saved).unwrap().tokens(), [0; 0]);
    let mut session = model.session();
    session.feed(&some_tokens(20, 1)).unwrap();
    session.save(&saved).unwrap();

    let mut restored =
        Model::load_with(&path, &cpu().kv_type(phobos_nn::Format::Q8_0)).unwrap().restore(&saved).unwrap();
    assert_eq!(restored.tokens(), session.tokens());
    assert_eq!(reused(&mut restored, &some_tokens(22, 1)), 0);
    let short = Model::load_with(&path, &cpu().context(8)).unwrap();
    assert!(matches!(short.restore(&saved), Err(Error::ContextExceeded { needed: 20, .. })));

    let refusal = |model: &Model, words: &str| {
        let message = model.restore(&saved).unwrap_err().to_string();
        assert!(message.contains("a.session") && message.contains(words), "{message}");
    };
    refusal(
        &Model::load_with(Tiny { hidden: 32, ..small("qwen35") }.save(), &cpu()).unwrap(),
        "another model",
    );
    let whole = fs::read(&saved).unwrap();
    let changed = |at: usize| [&whole[..at], &[!whole[at]], &whole[at + 1..]].concat();
    for (bytes, words) in [
        (Vec::new(), "not a saved session"),
        (changed(0), "not a saved session"),
        (changed(16), "format 254"),
        (changed(whole.len() / 2), "damaged"),
        (whole[..whole.len() - 1].to_vec(), "cut off"),
    ] {
        fs::write(&saved, bytes).unwrap();
        refusal(&model, words);
    }
    assert!(
        session.save(folder.path().join("absent/b.session")).unwrap_err().to_string().contains("b.session")
    );
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}

#[test]
fn a_cancelled_reply_leaves_nothing_to_the_next() {
    let path = small("qwen35").save();
    for target in [cpu(), gpu()] {
        let [used, fresh] = [(); 2].map(|()| Model::load_with(&path, &target).unwrap());
        let mut session = used.session();
        let mut reply = session.generate(&some_tokens(5, 1), &GenerateOptions::new().seed(1)).unwrap();
        reply.next().unwrap().unwrap();
        reply.cancel();
        session.clear();
        let tokens = some_tokens(4, 2);
        assert!(
            session.score(&tokens, 2).unwrap() == fresh.session().score(&tokens, 2).unwrap(),
            "{target:?}"
        );
    }
}

#[test]
fn a_rewritten_turn_costs_only_itself_across_sessions_and_side_requests() {
    let turn = |length, seed| [some_tokens(length, seed), vec![END_OF_TURN]].concat();
    for target in [cpu().context(64).sequences(6), gpu()] {
        let path = small("qwen35").save();
        let [model, cold] =
            [target.share_prefixes(true), cpu()].map(|options| Model::load_with(&path, &options).unwrap());
        let request = |prompt: &[u32]| {
            let mut session = model.session();
            let mut reply = session.generate(prompt, &GenerateOptions::new().seed(1).max_tokens(20)).unwrap();
            // On a GPU the next pass is in flight when the session goes.
            let cached = reply.nth(1).map(|_| reply.usage().cached_tokens).unwrap();
            (cached, session)
        };
        let (user, call) = (turn(9, 1), turn(3, 2));
        request(&[&user[..], &call, &[1]].concat());
        request(&turn(2, 3));
        let (cached, mut session) = request(&[&user[..], &turn(2, 4), &[1]].concat());
        assert_eq!(cached, user.len());
        let expected = cold.session().score(&[session.tokens(), &[9]].concat(), 64).unwrap();
        let width = cold.info().vocab_size;
        assert_close(
            &session.score(&[9], 1).unwrap(),
            &expected[expected.len() - width..],
            width,
            TOLERANCE,
            "",
        );
    }
}
