//! Fields of OpenAI, llama.cpp, vLLM and their peers that would change the answer in a way that Phobos lacks.
//!
//! Many clients send every field that they know, so a value that asks for nothing is taken. A field that only tunes
//! one of these, as `mirostat_tau` does, is not listed.

use serde_json::json;

use super::{Field, Result};

pub fn refuse(request: &Field) -> Result<()> {
    let mut members = request.members()?;
    members
        .find(|(name, field)| !is_neutral(name, field))
        .map_or(Ok(()), |(_, field)| Err(field.unsupported()))
}

fn is_neutral(name: &str, field: &Field) -> bool {
    let (value, number) = (field.value, field.value.as_f64());
    let is_off = field.is_empty() || value == false || number == Some(0.0);
    match name {
        _ if value.is_null() => true,

        // Samplers.
        "typical_p" | "typ_p" | "typical" | "tfs_z" | "tfs" | "length_penalty" | "guidance_scale"
        | "num_beams" => number == Some(1.0),
        "mirostat"
        | "mirostat_mode"
        | "dry_multiplier"
        | "xtc_probability"
        | "dynatemp_range"
        | "top_a"
        | "dynamic_temperature"
        | "smoothing_factor"
        | "epsilon_cutoff"
        | "eta_cutoff"
        | "penalty_alpha"
        | "no_repeat_ngram_size"
        | "use_beam_search"
        | "watermarking"
        | "repetition_detection" => is_off,
        "top_n_sigma" | "nsigma" => number.is_some_and(|number| number <= 0.0),
        "adaptive_target" => number.is_some_and(|number| number < 0.0),
        "min_keep" => is_off || number == Some(1.0),

        // Which tokens may come, and when the answer ends.
        "min_tokens"
        | "min_length"
        | "allowed_token_ids"
        | "bad_words"
        | "banned_strings"
        | "banned_tokens"
        | "ban_eos_token"
        | "n_indent"
        | "stop_regex"
        | "grammar_lazy"
        | "guided_whitespace_pattern"
        | "structural_tag"
        | "logits_processors" => is_off,
        "t_max_predict_ms" => number.is_some_and(|number| number <= 0.0),
        "thinking_token_budget"
        | "thinking_budget_tokens"
        | "thinking_budget"
        | "reasoning_budget"
        | "reasoning_budget_tokens" => number.is_some_and(|number| number < 0.0),

        // The prompt, and the model.
        "chat_template"
        | "system"
        | "system_prompt"
        | "truncate_prompt_tokens"
        | "prompt_embeds"
        | "image_data"
        | "functions"
        | "conversation"
        | "context_management"
        | "moderation" => is_off,
        "function_call" => value == "none" || value == "auto",
        "lora" => value
            .as_array()
            .is_some_and(|adapters| adapters.iter().all(|it| it["scale"].as_f64() == Some(0.0))),

        // What the answer holds.
        "echo"
        | "include_stop_str_in_output"
        | "post_sampling_probs"
        | "logprob_token_ids"
        | "return_token_ids"
        | "return_tokens_as_token_ids"
        | "background"
        | "audio" => is_off,
        "skip_special_tokens" => value == true,
        "reasoning_format" => value == "auto" || value == "deepseek",
        "modalities" => is_off || *value == json!(["text"]),
        "prompt_logprobs" | "web_search_options" => false,

        _ => true,
    }
}
