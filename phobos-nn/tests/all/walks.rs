//! A real model, against the greedy walks that transformers took with it.

use phobos_nn::{Format, GenerateOptions, Message, Model, Role};
use phobos_testkit::needs;
use phobos_testkit::reference;
use serde_json::{Value, from_value};

use crate::{cpu, targets};

/// Below this gap between the two best logits, an f16 KV cache may change which one wins.
const NEAR_TIE: f64 = 0.02;

#[test]
fn smollm2_follows_the_reference_walks() {
    let Some(folder) = needs::real_model() else { return };
    let recorded: Value =
        serde_json::from_slice(&std::fs::read(reference("smollm2-walks.json")).unwrap()).unwrap();
    for target in targets().iter().filter(|target| target.fast) {
        let model = target.load(&folder);
        for walk in recorded["walks"].as_array().unwrap() {
            let messages: Vec<Message> = walk["messages"].as_array().unwrap().iter().map(message).collect();
            let [prompt, ids] =
                ["prompt_ids", "ids"].map(|key| from_value::<Vec<u32>>(walk[key].clone()).unwrap());
            let gaps: Vec<f64> = from_value(walk["gaps"].clone()).unwrap();
            assert_eq!(model.chat_tokens(&messages).unwrap(), prompt);
            assert_eq!(model.detokenize(&prompt).unwrap(), walk["prompt"]);

            let (mut session, mut unread, mut all_agree) = (model.session(), &prompt[..], true);
            for (step, (expected, gap)) in ids.iter().zip(gaps).enumerate() {
                let agrees = session.feed(unread).unwrap() == *expected;
                assert!(agrees || gap <= NEAR_TIE, "step {step} of {messages:?}, {:?}", target.options);
                all_agree &= agrees;
                unread = std::slice::from_ref(expected);
            }
            if all_agree {
                session.clear();
                let options = GenerateOptions::new().temperature(0.0).max_tokens(ids.len());
                assert_eq!(session.chat(&messages, &options).unwrap().text().unwrap(), walk["text"]);
            }
        }
    }
}

#[test]
fn a_q8_0_cache_barely_changes_smollm2() {
    let Some(folder) = needs::real_model() else { return };
    let recorded: Value =
        serde_json::from_slice(&std::fs::read(reference("smollm2-walks.json")).unwrap()).unwrap();
    let ids = |key: &str| from_value::<Vec<u32>>(recorded["walks"][1][key].clone()).unwrap();
    let tokens = [ids("prompt_ids"), ids("ids")].concat();
    let [exact, rounded] = [Format::F16, Format::Q8_0].map(|format| {
        let model = Model::load_with(&folder, &cpu().kv_type(format)).unwrap();
        let logits = model.session().score(&tokens, tokens.len()).unwrap();
        logits.chunks(model.info().vocab_size).flat_map(log_softmax).collect::<Vec<f64>>()
    });
    let total: f64 = exact.iter().zip(&rounded).map(|(p, q)| p.exp() * (p - q)).sum();
    let divergence = total / tokens.len() as f64;
    assert!(divergence > 0.0 && divergence < 0.01, "{divergence}");
}

fn log_softmax(logits: &[f32]) -> impl Iterator<Item = f64> {
    let total: f64 = logits.iter().map(|&logit| f64::from(logit).exp()).sum();
    logits.iter().map(move |&logit| f64::from(logit) - total.ln())
}

fn message(message: &Value) -> Message {
    let role = match message["role"].as_str().unwrap() {
        "system" => Role::System,
        "user" => Role::User,
        _ => Role::Assistant,
    };
    Message::new(role, message["content"].as_str().unwrap())
}
