//! What a caller may ask of a reply.

use serde_json::Value as Json;

use crate::engine::{SamplingParams, Settings};
use crate::error::require;
use crate::text::chat::variables::{CONTINUE, EFFORT, GENERATION_PROMPT, THINKING};
use crate::text::options::TextOptions;
use crate::{Constraint, Result, Tool, ToolChoice};

const MAX_LOGPROBS: usize = 256;
const MAX_STOPS: usize = 256;
const MAX_STOP_BYTES: usize = 1024;

/// How a reply is sampled and when it ends. The call that starts the reply checks the values.
///
/// The steps apply in this order: logit biases, penalties, the constraint, top-k, top-p, min-p, temperature. A penalty,
/// filter or temperature that is not set comes from the model's file (`general.sampling.*`), and only then from the
/// default that its setter names.
#[derive(Clone, Debug)]
#[must_use]
pub struct GenerateOptions {
    pub(crate) sampling: SamplingParams,
    pub(crate) text: TextOptions,
    pub(crate) max_tokens: usize,
    pub(crate) room_for_reply: Option<usize>,
}

impl Default for GenerateOptions {
    fn default() -> Self {
        GenerateOptions {
            sampling: SamplingParams::default(),
            text: TextOptions::default(),
            max_tokens: usize::MAX,
            room_for_reply: None,
        }
    }
}

impl GenerateOptions {
    /// The defaults, which each setter names.
    pub fn new() -> Self {
        Self::default()
    }

    /// Divides the logits; 0 always takes the likeliest token. The default is 0.8.
    pub fn temperature(mut self, temperature: f32) -> Self {
        self.sampling.settings.temperature = Some(temperature);
        self
    }

    /// Keeps the `k` likeliest tokens; 0 keeps all. The default is 40.
    pub fn top_k(mut self, k: usize) -> Self {
        self.sampling.settings.top_k = Some(k);
        self
    }

    /// Keeps the fewest likeliest tokens whose probabilities sum to `p`; 1 keeps all. The default is 0.95.
    pub fn top_p(mut self, p: f32) -> Self {
        self.sampling.settings.top_p = Some(p);
        self
    }

    /// Keeps the tokens at least `p` times as likely as the likeliest; 0 keeps all. The default is 0.05.
    pub fn min_p(mut self, p: f32) -> Self {
        self.sampling.settings.min_p = Some(p);
        self
    }

    /// Divides a recent token's logit, or multiplies it if negative. The default, 1, changes nothing.
    pub fn repeat_penalty(mut self, penalty: f32) -> Self {
        self.sampling.settings.repeat_penalty = Some(penalty);
        self
    }

    /// Subtracted from a recent token's logit for each time that it appeared. The default is 0.
    pub fn frequency_penalty(mut self, penalty: f32) -> Self {
        self.sampling.settings.frequency_penalty = Some(penalty);
        self
    }

    /// Subtracted once from a recent token's logit. The default is 0.
    pub fn presence_penalty(mut self, penalty: f32) -> Self {
        self.sampling.settings.presence_penalty = Some(penalty);
        self
    }

    /// How many of the last tokens, of prompt and reply alike, count as recent. The default is 64.
    pub fn penalty_window(mut self, tokens: usize) -> Self {
        self.sampling.settings.penalty_window = Some(tokens);
        self
    }

    /// Adds `bias` to the logit of `token`, which negative infinity bans. Call it once for each token.
    pub fn logit_bias(mut self, token: u32, bias: f32) -> Self {
        self.sampling.biases.push((token, bias));
        self
    }

    /// Makes sampling repeatable. By default every reply draws a new seed.
    pub fn seed(mut self, seed: u64) -> Self {
        self.sampling.seed = Some(seed);
        self
    }

    /// Notes each token's log-probability, and those of the `alternatives` likeliest tokens in its place, up
    /// to 256, for [`Reply::logprobs`](crate::Reply::logprobs). Off by default.
    pub fn logprobs(mut self, alternatives: usize) -> Self {
        self.sampling.logprobs = Some(alternatives);
        self.text.aligns_tokens = true;
        self
    }

    /// Where the reply repeats earlier text, checks up to seven guessed tokens in each pass. The reply is
    /// the same, and comes sooner if it quotes or edits its prompt. Off by default.
    pub fn speculate(mut self, enabled: bool) -> Self {
        self.sampling.speculate = enabled;
        self
    }

    /// A reply goes before those of a lower priority, for the device's time and for room in the KV cache, so that
    /// a character's line overtakes a prompt that is read in the background. The default is 0.
    pub fn priority(mut self, priority: i32) -> Self {
        self.sampling.priority = priority;
        self
    }

    /// Ends the reply after this many tokens; with 0 the model only reads the prompt. By default the
    /// context is the limit.
    pub fn max_tokens(mut self, tokens: usize) -> Self {
        self.max_tokens = tokens;
        self
    }

    /// Goes on past the tokens that end a turn, which stay hidden, so that a benchmark gets as many tokens as it
    /// asks for. Off by default.
    pub fn ignore_eos(mut self, enabled: bool) -> Self {
        self.sampling.ignores_eos = enabled;
        self
    }

    /// Adds a string that ends the reply and is left out of it. It may spell control markers, such as
    /// `<|im_start|>user`. There may be 256, of 1 to 1,024 bytes.
    pub fn stop(mut self, text: impl Into<String>) -> Self {
        self.text.stops.push(text.into());
        self
    }

    /// Offers the model a tool in [`Session::chat`](crate::Session::chat). Call it once for each.
    pub fn tool(mut self, tool: Tool) -> Self {
        self.text.tools.push(tool);
        self
    }

    /// Whether the model may, must or must not call a tool. The default is [`ToolChoice::Auto`].
    pub fn tool_choice(mut self, choice: ToolChoice) -> Self {
        self.text.tool_choice = choice;
        self
    }

    /// Whether a reply may go on after its first call to a tool, as it may by default.
    pub fn parallel_calls(mut self, enabled: bool) -> Self {
        self.text.parallel_calls = enabled;
        self
    }

    /// Holds the answer to a form, which it has in full if the model itself ends the reply. Thinking stays
    /// free, and the model may call a tool instead. It needs the `constraints` feature.
    pub fn constraint(mut self, constraint: Constraint) -> Self {
        self.text.constraint = Some(constraint);
        self
    }

    /// In a chat, leaves out the oldest turns until the context has `room` for so many tokens of reply. System
    /// messages and the last turn stay. By default, a conversation that does not fit is an error.
    pub fn drop_oldest_turns(mut self, room: usize) -> Self {
        self.room_for_reply = Some(room);
        self
    }

    /// Asks the model to think before it answers in a chat, or not to. By default its template decides, and
    /// a template with no such switch ignores this.
    pub fn thinking(self, enabled: bool) -> Self {
        self.template_variable(THINKING, &enabled.to_string())
    }

    /// Tells a template that reads it how hard the model should think: `none`, `minimal`, `low`, `medium`, `high`,
    /// `xhigh` or `max`. A level that the template refuses becomes the nearest that it takes. `none` also turns
    /// [thinking](Self::thinking) off, unless that is set.
    pub fn reasoning_effort(self, effort: &str) -> Self {
        self.template_variable(EFFORT, &Json::from(effort).to_string())
    }

    /// Whether the model goes on with a last message that is the assistant's, or starts a turn after it. By default
    /// it goes on, unless that message has calls. The reply holds only what the model adds.
    pub fn continue_final_message(self, enabled: bool) -> Self {
        self.template_variable(CONTINUE, &enabled.to_string())
    }

    /// Whether the template opens a new turn for the assistant. By default it does, unless the last message is
    /// [continued](Self::continue_final_message).
    pub fn add_generation_prompt(self, enabled: bool) -> Self {
        self.template_variable(GENERATION_PROMPT, &enabled.to_string())
    }

    /// Gives the chat template a variable, such as `preserve_thinking`, whose value is the JSON text `json`. Its
    /// strings stay plain text. `messages`, `tools`, `bos_token` and `eos_token` cannot be replaced.
    pub fn template_variable(mut self, name: &str, json: &str) -> Self {
        self.text.variables.push((name.into(), json.into()));
        self
    }

    /// With the settings of a model's file wherever these have none.
    pub(crate) fn or(&self, defaults: &Settings) -> Self {
        let mut options = self.clone();
        options.sampling.settings = self.sampling.settings.or(defaults);
        options
    }

    pub(crate) fn check(&self, vocab_size: usize) -> Result<()> {
        self.sampling.settings.check()?;
        for &(token, bias) in &self.sampling.biases {
            require((token as usize) < vocab_size, || {
                format!("the logit bias names token {token}, outside the model's vocabulary of {vocab_size}")
            })?;
            require(bias < f32::INFINITY, || format!("a logit bias must be finite or -inf, not {bias}"))?;
        }
        require(self.sampling.logprobs.unwrap_or(0) <= MAX_LOGPROBS, || {
            format!("log-probabilities may list at most {MAX_LOGPROBS} alternatives")
        })?;
        require(self.text.stops.len() <= MAX_STOPS, || {
            format!("there may be at most {MAX_STOPS} stop strings")
        })?;
        require(self.text.stops.iter().all(|stop| (1..=MAX_STOP_BYTES).contains(&stop.len())), || {
            format!("a stop string must be from 1 to {MAX_STOP_BYTES} bytes long")
        })
    }
}
