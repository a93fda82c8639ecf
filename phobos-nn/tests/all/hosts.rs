//! Life inside another program: its files, its limits and its changes of mind.

use std::fs;
use std::task::Poll;

use phobos_ir::Chip;
use phobos_ir::device::Device as _;
use phobos_ir::sim::Simulator;
use phobos_nn::{Error, Format, GenerateOptions, LoadCanceller, LoadOptions, Model, Result, Stage};
use phobos_testkit::tiny::Tiny;

use crate::replies::{gpu, small};
use crate::{cpu, some_tokens};

/// A buffer's bytes from some place on.
struct Tail(Vec<u8>, usize);

impl AsRef<[u8]> for Tail {
    fn as_ref(&self) -> &[u8] {
        &self.0[self.1..]
    }
}

fn one_layer() -> Tiny {
    Tiny { layers: 1, ..small("llama") }
}

#[test]
fn a_model_in_a_pack_or_at_an_odd_address_gives_the_same_logits() {
    let (path, pack) = (one_layer().save(), tempfile::NamedTempFile::new().unwrap());
    let plain = fs::read(&path).unwrap();
    let size = plain.len() as u64;
    for (target, offsets) in [(cpu(), &[13, 4100][..]), (gpu(), &[13])] {
        let logits = |model: Result<Model>| model.unwrap().session().score(&some_tokens(2, 1), 2).unwrap();
        let expected = logits(Model::load_with(&path, &target));
        for &offset in offsets {
            let packed = [&vec![0xAB; offset][..], &plain, b"more"].concat();
            fs::write(&pack, &packed).unwrap();
            assert!(logits(Model::load_part(&pack, offset as u64, size, &target)) == expected);
            assert!(logits(Model::load_bytes(Tail(packed, offset), &target)) == expected);
        }
    }
    fs::write(&pack, [&[0; 13][..], &plain].concat()).unwrap();
    Model::load_part(&pack, 13, u64::MAX, &cpu()).unwrap();
    for (offset, length, cause) in
        [(12, size, "not a GGUF"), (13, size / 2, "cut off"), (u64::MAX, 1, "past the file's end")]
    {
        let message = Model::load_part(&pack, offset, length, &cpu()).unwrap_err().to_string();
        assert!(message.contains(cause) && message.contains(pack.path().to_str().unwrap()), "{message}");
    }
    assert!(Model::load_bytes([], &cpu()).unwrap_err().to_string().starts_with("<buffer>"));
}

#[test]
fn a_load_is_cancelled_at_any_stage_and_leaves_nothing_on_the_card() {
    let (path, card) = (one_layer().save(), Simulator::new(Chip::SM_75));
    let free = card.free_bytes().unwrap();
    for stage in [Stage::Quantizing, Stage::CompilingKernels, Stage::LoadingWeights] {
        let canceller = LoadCanceller::new();
        let options =
            LoadOptions::new().simulator(card.clone()).quantize(Format::Q8_0).cancelled_by(&canceller);
        let options = options.progress(move |step| {
            if step.stage == stage {
                // Only the kernels that were under way may still be reported.
                assert!(step.done < step.total || stage == Stage::CompilingKernels, "{step:?}");
                canceller.cancel();
            }
        });
        let load = Model::load_with(&path, &options);
        assert!(matches!(load, Err(Error::Cancelled)), "{stage}: {load:?}");
        assert_eq!(card.free_bytes().unwrap(), free);
    }
}

#[test]
fn a_waiter_does_a_sessions_work_without_the_session() {
    let model = Model::load_with(one_layer().save(), &cpu().sequences(2)).unwrap();
    let (mut session, tokens) = (model.session(), some_tokens(5, 1));
    let (likeliest, logits) =
        (model.session().feed(&tokens).unwrap(), model.session().score(&tokens, 5).unwrap());
    for wants_logits in [false, true] {
        session.clear();
        let feed = session.start_feed(&tokens, wants_logits).unwrap();
        session.waiter().wait().unwrap();
        let fed = session.finish_feed(feed).unwrap().unwrap();
        assert!(if wants_logits { fed.logits == logits } else { fed.likeliest == likeliest });
        assert_eq!(session.tokens(), tokens);
    }
    let unfinished = session.start_feed(&[1], false).unwrap();
    assert!(matches!(session.finish_feed(unfinished), Err(Error::Cancelled)));
    let replaced = session.start_feed(&[1], false).unwrap();
    let options = GenerateOptions::new().seed(1).max_tokens(9);
    drop(session.generate(&tokens, &options).unwrap());
    assert!(session.finish_feed(replaced).unwrap().is_none() && tokens.starts_with(session.tokens()));

    model.pause().unwrap();
    assert!(matches!(session.waiter().wait(), Err(Error::Paused)));
    model.resume().unwrap();
    let mut text = String::new();
    loop {
        match session.reply().try_next() {
            Poll::Pending => session.waiter().wait().unwrap(),
            Poll::Ready(Some(piece)) => text += &piece.unwrap(),
            Poll::Ready(None) => break,
        }
    }
    assert_eq!(text, model.session().generate(&tokens, &options).unwrap().text().unwrap());
}

#[cfg(target_os = "linux")]
#[test]
fn the_child_of_a_fork_is_refused_its_parents_model() {
    if !crate::is_alone() {
        return;
    }
    let model = Model::load_with(one_layer().save(), &cpu()).unwrap();
    let mut session = model.session();
    _ = session.generate(&[1], &GenerateOptions::new()).unwrap().poll();
    // SAFETY: the child uses only the model and the allocator, which glibc keeps usable.
    let child = unsafe { libc::fork() };
    if child == 0 {
        // SAFETY: it only ends a child that hangs.
        unsafe { libc::alarm(120) };
        let refused = |result: Result<()>| matches!(result, Err(Error::Unsupported(_)));
        let all_refused = matches!(session.reply().poll(), Poll::Ready(Some(Err(Error::Unsupported(_)))))
            && refused(session.feed(&[1]).map(drop))
            && refused(session.save("unwritten"))
            && refused(model.pause());
        drop((session, model));
        // SAFETY: it ends the child without the test harness's help.
        unsafe { libc::_exit((!all_refused).into()) };
    }
    let mut status = -1;
    // SAFETY: the system writes one integer.
    unsafe { libc::waitpid(child, &mut status, 0) };
    assert_eq!(status, 0);
    session.feed(&[1]).unwrap();
}

#[test]
fn a_context_of_one_token_works() {
    let mut session = Model::load_with(one_layer().save(), &cpu().context(1)).unwrap().session();
    assert!(matches!(session.feed(&[1, 2]), Err(Error::ContextExceeded { needed: 2, context: 1, .. })));
    let mut reply = session.generate(&[1], &GenerateOptions::new()).unwrap();
    assert_eq!(reply.text().map(|_| reply.usage().generated_tokens).unwrap(), 1);
}
