//! Sessions that go back to an earlier turn, or come back from a file.

use std::fs;

use phobos_gguf::{ModelFile, Tensor, Writer};
use phobos_nn::{Error, Format, GenerateOptions, Model, Session};
use phobos_testkit::reference;
use phobos_testkit::tiny::{END_OF_TURN, Tiny};

use crate::replies::{gpu, small};
use crate::{TOLERANCE, assert_close, cpu, data, some_tokens};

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
        Model::load_with(&path, &cpu().kv_type(Format::Q8_0)).unwrap().restore(&saved).unwrap();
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
        (changed(16), "format 253"),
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

fn saved_bytes(session: &Session) -> Vec<u8> {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    session.save(&path).unwrap();
    fs::read(path).unwrap()
}

#[test]
fn a_file_holds_nothing_of_another_session_or_of_forgotten_text() {
    let split = || gpu().cpu_layers(1);
    let hybrid = || Tiny { layers: 4, ..small("qwen35") };
    for (tiny, target) in [
        (small("llama"), cpu()),
        (small("llama"), cpu().kv_type(Format::F32)),
        (hybrid(), cpu().kv_type(Format::Q8_0)),
        (small("llama"), gpu().kv_type(Format::Q8_0)),
        (hybrid(), split()),
    ] {
        let model = Model::load_with(tiny.save(), &target).unwrap();
        // The same calls around other secrets must give the same files.
        let files = |secret: u32| {
            let mut files = Vec::new();
            // A state that is all pending, one that is stored, and one after a prompt.
            for steps in [&[2][..], &[5, 1], &[9]] {
                let mut other = model.session();
                other.feed(&some_tokens(12, secret)).unwrap();
                other.feed(&some_tokens(8, secret + 1)).unwrap();
                drop(other);
                let mut session = model.session();
                steps.iter().for_each(|&count| _ = session.feed(&some_tokens(count, 9)).unwrap());
                files.push(saved_bytes(&session));
                let length = session.tokens().len();
                session.feed(&some_tokens(3, secret)).unwrap();
                session.truncate(length);
                model.pause().unwrap();
                files.push(saved_bytes(&session));
                model.resume().unwrap();
            }
            files
        };
        assert!(files(1) == files(3), "{} on {target:?}", tiny.architecture);
    }
}

#[test]
fn a_scrubbed_state_goes_on_with_the_same_bits() {
    let model = Model::load_with(small("qwen35").save(), &gpu()).unwrap();
    let (mut session, path) = (model.session(), tempfile::NamedTempFile::new().unwrap().into_temp_path());
    for count in [1, 1, 3, 8, 10, 2] {
        session.feed(&some_tokens(count, 1)).unwrap();
        session.save(&path).unwrap();
        let [restored, original] =
            [model.restore(&path).unwrap(), session.fork()].map(|mut it| it.score(&[7], 1));
        assert!(restored.unwrap() == original.unwrap(), "after {} tokens", session.tokens().len());
    }
}

#[test]
fn a_file_holds_nothing_that_a_reply_wrote_past_its_stop_string() {
    let model = Model::load_with(small("llama").save(), &cpu()).unwrap();
    let mut session = model.session();
    session.generate(&some_tokens(9, 1), &GenerateOptions::new().seed(1)).unwrap().next();
    // Another session's passes take the reply ahead of its reader.
    model.session().score(&some_tokens(5, 2), 1).unwrap();
    let mut alone = model.session();
    alone.feed(session.tokens()).unwrap();
    assert!(saved_bytes(&session) == saved_bytes(&alone));
}

#[test]
fn a_model_that_differs_in_one_weight_or_one_token_is_refused() {
    let (path, saved) = (small("llama").save(), tempfile::NamedTempFile::new().unwrap().into_temp_path());
    let mut session = Model::load_with(&path, &cpu()).unwrap().session();
    session.feed(&some_tokens(20, 1)).unwrap();
    session.save(&saved).unwrap();
    let file = ModelFile::open(&path).unwrap();
    let restore = |changed: &str, edit: fn(&mut Writer)| {
        let mut writer = Writer::new();
        file.metadata().for_each(|(key, value)| _ = writer.set(key, value.clone()));
        edit(&mut writer);
        for tensor in file.tensors() {
            let mut bytes = tensor.bytes().to_vec();
            let at = bytes.len() / 3;
            bytes[at] ^= u8::from(tensor.name() == changed);
            writer.add(Tensor::new(tensor.name(), tensor.shape(), tensor.format(), bytes).unwrap());
        }
        Model::load_with(phobos_testkit::tiny::save(&writer), &cpu()).unwrap().restore(&saved)
    };
    for name in ["blk.1.attn_output.weight", "token_embd.weight"] {
        let message = restore(name, |_| {}).unwrap_err().to_string();
        assert!(message.contains("another model") && message.contains("weights differ"), "{message}");
    }
    let swapped = restore("", |writer| {
        let file = ModelFile::open(small("llama").save()).unwrap();
        let mut tokens = file.get::<&[String]>("tokenizer.ggml.tokens").unwrap().to_vec();
        tokens.swap(97, 98);
        writer.set("tokenizer.ggml.tokens", tokens);
    });
    assert!(swapped.unwrap_err().to_string().contains("vocabularies differ"));
    // A new name or template is no new model.
    let renamed =
        restore("", |writer| _ = writer.set("general.name", "Other").set("tokenizer.chat_template", "x"));
    assert_eq!(reused(&mut renamed.unwrap(), &some_tokens(22, 1)), 20);
}

#[test]
fn a_file_of_format_1_gives_its_tokens() {
    let model = Model::load_with(reference("llama.gguf"), &cpu()).unwrap();
    let mut session = model.restore(data("format-1.session")).unwrap();
    let tokens = Vec::from_iter(100..120);
    assert_eq!(session.tokens(), tokens);
    let mut fresh = model.session();
    fresh.feed(&tokens).unwrap();
    assert!(session.score(&[9], 1).unwrap() == fresh.score(&[9], 1).unwrap());
    let other = Model::load_with(small("llama").save(), &cpu()).unwrap();
    assert!(matches!(other.restore(data("format-1.session")), Err(Error::SavedSession { .. })));
}

#[test]
fn a_restore_takes_an_idle_sessions_pages() {
    let model = Model::load_with(small("qwen35").save(), &cpu().context(128)).unwrap();
    let (mut session, path) = (model.session(), tempfile::NamedTempFile::new().unwrap().into_temp_path());
    session.feed(&some_tokens(100, 1)).unwrap();
    session.save(&path).unwrap();
    assert_eq!(reused(&mut model.restore(&path).unwrap(), &some_tokens(102, 1)), 100);
    assert_eq!(reused(&mut session, &some_tokens(102, 1)), 0);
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

#[test]
fn a_model_whose_file_changes_names_it_and_its_sessions_are_still_saved() {
    let original = fs::read(small("qwen35moe").save()).unwrap();
    let other = [&original[..original.len() - 4096], &[7; 4097]].concat();
    let targets = [cpu(), gpu().cpu_layers(1), gpu().expert_cache(1 << 17), gpu()];
    for (index, (target, bytes)) in targets.iter().zip([&other[..], &[], &other, &[]]).enumerate() {
        let folder = tempfile::tempdir().unwrap();
        let [path, saved] = ["model.gguf", "a.session"].map(|name| folder.path().join(name));
        fs::write(&path, &original).unwrap();
        let model = Model::load_with(&path, target).unwrap();
        let mut session = model.session();
        let next = session.feed(&[1, 2]).and_then(|_| session.fork().feed(&[3])).unwrap();

        fs::write(&path, bytes).unwrap();
        let error = if index == 3 {
            // A model that is wholly on the card needs its file only to resume.
            assert_eq!(session.fork().feed(&[3]).unwrap(), next);
            model.pause().and_then(|()| model.resume()).unwrap_err()
        } else {
            session.feed(&[3]).unwrap_err()
        };
        let message = error.to_string();
        assert!(
            matches!(error, Error::File(_)) && message.contains("model.gguf") && message.contains("changed")
        );
        session.save(&saved).unwrap();
        let restored = Model::load_bytes(original.clone(), &cpu()).unwrap().restore(&saved).unwrap();
        assert_eq!(restored.tokens(), [1, 2]);
    }
}

#[cfg(unix)]
#[test]
fn a_save_writes_a_links_target_and_keeps_its_mode() {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let (model, folder) =
        (Model::load_with(small("llama").save(), &cpu()).unwrap(), tempfile::tempdir().unwrap());
    let [link, target] = ["link", "target"].map(|name| folder.path().join(name));
    fs::write(&target, "old").unwrap();
    fs::set_permissions(&target, fs::Permissions::from_mode(0o640)).unwrap();
    symlink("target", &link).unwrap();
    model.session().save(&link).unwrap();
    assert!(link.is_symlink() && model.restore(&target).is_ok());
    assert_eq!(fs::metadata(&target).unwrap().permissions().mode() & 0o777, 0o640);
}
