//! Any bytes as a saved session. They get a valid checksum, or nothing would reach the records.

use std::fs;
use std::io::Write;
use std::sync::{LazyLock, Mutex};

use phobos_nn::{Device, Error, GenerateOptions, LoadOptions, Model};
use phobos_testkit::tiny::{END_OF_TURN, Tiny};
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

const CHECKSUM_BYTES: usize = 32;

type Logits = Vec<f32>;

/// A model without recurrent state and one with it, each with its logits for a sound session. Tests take
/// turns with them, since a check counts the pages that all sessions hold.
static MODELS: LazyLock<Mutex<[(Model, Logits); 2]>> = LazyLock::new(|| {
    Mutex::new(["llama", "qwen35"].map(|architecture| {
        let sizes = Tiny { width: 4, hidden: 4, kv_heads: 1, head_size: 2, ..Tiny::of(architecture) };
        let file = fs::read(Tiny { delta_head_size: 2, ..sizes }.save()).unwrap();
        let options = LoadOptions::new().device(Device::Cpu).threads(1).context(100).sequences(2);
        let model = Model::load_bytes(file, &options).unwrap();
        let logits = sound_logits(&model);
        (model, logits)
    }))
});

fn sound_logits(model: &Model) -> Logits {
    model.session().score(&[1, 2], 2).unwrap()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let (path, mut seeds) = (NamedTempFile::new().unwrap().into_temp_path(), Vec::new());
    for (model, _) in MODELS.lock().unwrap().iter() {
        let mut session = model.session();
        for turn in [0, 3, 66] {
            if turn > 0 {
                let prompt = [vec![7; turn], vec![END_OF_TURN, 8]].concat();
                session
                    .generate(&prompt, &GenerateOptions::new().seed(1).max_tokens(2))
                    .unwrap()
                    .text()
                    .unwrap();
            }
            session.save(&path).unwrap();
            let mut saved = fs::read(&path).unwrap();
            saved.truncate(saved.len() - CHECKSUM_BYTES);
            seeds.push(saved);
        }
    }
    seeds
}

pub fn check(input: &[u8]) {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(&[input, &Sha256::digest(input)].concat()).unwrap();
    for (model, logits) in MODELS.lock().unwrap().iter() {
        match model.restore(&file) {
            Ok(mut session) => {
                let half = session.tokens().len() / 2;
                let further = session.fork().feed(&[1]);
                session.truncate(half);
                for result in [further, session.feed(&[1])] {
                    let is_fair =
                        matches!(result, Ok(_) | Err(Error::InvalidLogits | Error::ContextExceeded { .. }));
                    assert!(is_fair, "{result:?}");
                }
            }
            Err(Error::SavedSession { cause, .. }) if cause.contains("another model") => continue,
            Err(Error::SavedSession { .. } | Error::ContextExceeded { .. }) => {}
            Err(error) => panic!("{error:?}"),
        }
        assert_eq!(model.cache_use().held, 0);
        assert!(sound_logits(model) == *logits);
    }
}
