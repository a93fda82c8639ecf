//! The fields that all dialects share, under the names that OpenAI, llama.cpp and vLLM have for them.

use std::collections::BTreeMap;

use phobos_nn::{GenerateOptions, Model};
use serde_json::Value;

use super::{Field, Result, Scope, Server, new_id, unsupported};
use crate::with::With;
use crate::worker::{Job, Prompt};

const MAX_CHOICES: usize = 128;
const MAX_ALTERNATIVES: usize = 20;
/// llama.cpp's names for the steps that `GenerateOptions` has, in its order.
const SAMPLERS: [&str; 5] = ["penalties", "top_k", "top_p", "min_p", "temperature"];

/// The most tokens in each answer, if the request says.
pub fn max_tokens(request: &Field) -> Result<Option<usize>> {
    let names = ["max_completion_tokens", "max_output_tokens", "max_tokens", "n_predict", "max_new_tokens"];
    names.into_iter().find_map(|name| request.get(name).limit().transpose()).transpose()
}

/// The number of alternatives beside each token, if the request asks for log-probabilities.
pub fn alternatives(request: &Field) -> Result<Option<usize>> {
    let listed = request.any(&["top_logprobs", "n_probs"]).number_up_to(0, MAX_ALTERNATIVES)?;
    let logprobs = request.get("logprobs");
    match logprobs.value {
        Value::Null => Ok(listed.filter(|&count| count > 0)),
        Value::Bool(is_wanted) => Ok(is_wanted.then_some(listed.unwrap_or(0))),
        _ => Ok(logprobs.number_up_to(0, MAX_ALTERNATIVES)?.max(listed)),
    }
}

/// A job with the request's sampling, where it has any, over the server's.
pub fn job(request: &Field, server: &Server, scope: Scope, prompts: Vec<Prompt>) -> Result<Job> {
    unsupported::refuse(request)?;
    let model = &server.model;
    let number = |name| request.get(name).optional();
    // For these, -1 is all of the vocabulary and all of the context.
    let count = |name, all| -> Result<_> {
        let field = request.get(name);
        Ok(field.limit()?.or(field.value.is_number().then_some(all)))
    };
    let options = (server.defaults.clone().with(max_tokens(request)?, GenerateOptions::max_tokens))
        .with(number("temperature")?, GenerateOptions::temperature)
        .with(count("top_k", 0)?, GenerateOptions::top_k)
        .with(number("top_p")?, GenerateOptions::top_p)
        .with(number("min_p")?, GenerateOptions::min_p)
        .with(
            request.any(&["repeat_penalty", "repetition_penalty"]).optional()?,
            GenerateOptions::repeat_penalty,
        )
        .with(number("frequency_penalty")?, GenerateOptions::frequency_penalty)
        .with(number("presence_penalty")?, GenerateOptions::presence_penalty)
        .with(count("repeat_last_n", model.info().context)?, GenerateOptions::penalty_window)
        .with(request.get("ignore_eos").optional()?, GenerateOptions::ignore_eos)
        .with(alternatives(request)?, GenerateOptions::logprobs)
        // A request's number is vLLM's, where the lowest goes first. None may overtake the default, 0.
        .with(request.get("priority").number_up_to(0, i32::MAX as usize)?, |options, rank| {
            options.priority(-(rank as i32))
        });
    let options = stops(request, model)?.into_iter().fold(options, GenerateOptions::stop);
    let biases = logit_biases(&request.get("logit_bias"), model)?;
    let options = biases.into_iter().fold(options, |options, (token, bias)| options.logit_bias(token, bias));

    let max_choices = (MAX_CHOICES / prompts.len()).max(1);
    let choices = request.any(&["n", "n_cmpl"]).number_up_to(1, max_choices)?.unwrap_or(1);
    if request.get("best_of").integer()?.is_some_and(|count| count > choices as i128) {
        return Err(request.get("best_of").unsupported());
    }
    // llama.cpp asks for a random seed with -1, as a signed or an unsigned 32-bit number.
    let seed = request.get("seed").integer()?.filter(|&seed| seed != -1 && seed != u32::MAX.into());
    let shares_prefixes = request.get("cache_prompt").optional()?.unwrap_or(true);
    let hides_reasoning = request.get("include_reasoning").optional()? == Some(false)
        || request.get("reasoning").get("exclude").optional()? == Some(true);
    Ok(Job {
        prompts,
        choices,
        options: with_samplers(options, &request.get("samplers"))?,
        seed: seed.map(|seed| seed as u64).or(server.seed),
        scope: if shares_prefixes { scope } else { scope.narrowed(new_id("")) },
        shows_reasoning: !hides_reasoning,
    })
}

fn token(field: &Field, model: &Model) -> Result<u32> {
    let token = field.number_up_to(0, model.info().vocab_size - 1)?;
    token.map(|token| token as u32).ok_or_else(|| field.invalid("it is missing"))
}

fn stops(request: &Field, model: &Model) -> Result<Vec<String>> {
    let stop = request.any(&["stop", "stop_sequences"]);
    let mut stops: Vec<String> =
        if stop.value.is_string() { vec![stop.required()?] } else { stop.optional()?.unwrap_or_default() };
    stops.retain(|stop| !stop.is_empty());
    for field in request.get("stop_token_ids").items()? {
        // A marker's text stands for its token. An ordinary token's text would also match inside other tokens.
        let token = token(&field, model)?;
        let is_marker = |text: &&str| !text.is_empty() && model.tokenize(text) != [token];
        let marker = str::from_utf8(model.token_bytes(token)).ok().filter(is_marker);
        stops.push(marker.ok_or_else(|| field.unsupported())?.into());
    }
    Ok(stops)
}

/// From OpenAI's object or llama.cpp's list of pairs. In llama.cpp, a text stands for each of its tokens, and
/// `false` bans them.
fn logit_biases(field: &Field, model: &Model) -> Result<BTreeMap<u32, f32>> {
    let mut biases = BTreeMap::new();
    let mut add = |tokens: Vec<u32>, bias: &Field| -> Result<()> {
        let bias: f32 = if bias.value == false { f32::NEG_INFINITY } else { bias.required()? };
        tokens.into_iter().for_each(|token| *biases.entry(token).or_default() += bias);
        Ok(())
    };
    if field.value.is_array() {
        for pair in field.items()? {
            let [key, bias] = <[Field; 2]>::try_from(Vec::from_iter(pair.items()?))
                .map_err(|_| pair.invalid("it must be a token and its bias"))?;
            match key.value {
                Value::String(text) => add(model.tokenize(text), &bias)?,
                _ => add(vec![token(&key, model)?], &bias)?,
            }
        }
    } else {
        for (key, bias) in field.members()? {
            match key.parse::<i128>() {
                Ok(token) if (0..model.info().vocab_size as i128).contains(&token) => {
                    add(vec![token as u32], &bias)?
                }
                Ok(_) => return Err(bias.invalid("the token is outside the model's vocabulary")),
                Err(_) => add(model.tokenize(key), &bias)?,
            }
        }
    }
    Ok(biases)
}

/// Turns off the steps that llama.cpp's list leaves out. Those that only llama.cpp has are off, or were refused.
fn with_samplers(options: GenerateOptions, field: &Field) -> Result<GenerateOptions> {
    if field.is_empty() {
        return Ok(options);
    }
    let names: Vec<&str> = field.required()?;
    let steps =
        Vec::from_iter(names.iter().filter_map(|name| SAMPLERS.iter().position(|known| known == name)));
    if !steps.is_sorted() {
        return Err(field.unsupported());
    }
    Ok(SAMPLERS.into_iter().filter(|name| !names.contains(name)).fold(options, |options, name| match name {
        "penalties" => options.penalty_window(0),
        "top_k" => options.top_k(0),
        "top_p" => options.top_p(1.0),
        "min_p" => options.min_p(0.0),
        _ => options.temperature(1.0),
    }))
}
