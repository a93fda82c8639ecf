//! One sequence of tokens on a model.

use std::fmt;

use crate::backend::{Output, Want};
use crate::engine::{Extension, Sequence};
use crate::error::require;
use crate::reply::Generation;
use crate::{Error, GenerateOptions, Message, Model, Reply, Result};

/// A conversation's place in the model's KV cache: the tokens that the model has read so far.
///
/// A session keeps its model alive, and gives its part of the cache back when dropped. Sessions of one
/// model may be used from different threads, and take turns pass by pass. After an error a session is
/// still usable, and [`Session::tokens`] says how far it got.
pub struct Session {
    pub(crate) model: Model,
    sequence: Sequence,
    pub(crate) output: Output,
    pub(crate) generation: Option<Generation>,
}

/// Generating text.
impl Session {
    /// Starts the assistant's answer to `messages`, which are the whole conversation so far.
    ///
    /// The model reads only what follows the part that the session already holds.
    pub fn chat(&mut self, messages: &[Message], options: &GenerateOptions) -> Result<Reply<'_>> {
        let prompt = self.model.chat_tokens(messages)?;
        self.generate(&prompt, options)
    }

    /// Starts to continue `text`, with no chat template.
    ///
    /// Control markers in it, such as `<|im_end|>`, become control tokens, so it is no place for text
    /// from an untrusted source. The BOS token is added if the model expects one.
    pub fn complete(&mut self, text: &str, options: &GenerateOptions) -> Result<Reply<'_>> {
        let prompt = self.model.raw_tokens(text)?;
        self.generate(&prompt, options)
    }

    /// Starts to continue exactly these tokens, reusing the part that the session already holds.
    pub fn generate(&mut self, prompt: &[u32], options: &GenerateOptions) -> Result<Reply<'_>> {
        self.check(0, prompt)?;
        // The last token is always read again, since its logits are not kept.
        let reusable = &prompt[..prompt.len() - 1];
        let cached = reusable.iter().zip(self.tokens()).take_while(|(new, old)| new == old).count();
        let generation = Generation::new(prompt, cached, options)?;
        self.truncate(cached);
        self.generation = Some(generation);
        Ok(self.reply())
    }

    /// Picks up the latest reply where it was left, for a caller that cannot keep the borrow, such as a
    /// game loop. Any other change to the session discards the reply, and this one is then empty.
    pub fn reply(&mut self) -> Reply<'_> {
        Reply::new(self)
    }
}

/// Working with tokens.
impl Session {
    pub(crate) fn new(model: Model, sequence: Sequence) -> Session {
        Session { model, sequence, output: Output::default(), generation: None }
    }

    /// The model that this session runs on.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The tokens that the model has read.
    pub fn tokens(&self) -> &[u32] {
        self.sequence.tokens()
    }

    /// Appends `tokens`, and returns the likeliest token after them.
    ///
    /// It returns when the device has finished, and the logits stay there, so this is the call to time.
    pub fn feed(&mut self, tokens: &[u32]) -> Result<u32> {
        self.check(self.tokens().len(), tokens)?;
        self.generation = None;
        self.extend(tokens, Want::Greedy)?;
        Ok(self.output.tokens[0])
    }

    /// Appends one token to each session in a shared pass, and returns the likeliest next token of each.
    pub fn feed_each(sessions: &mut [Session], tokens: &[u32]) -> Result<Vec<u32>> {
        require(sessions.len() == tokens.len(), || {
            format!("{} tokens were given for {} sessions", tokens.len(), sessions.len())
        })?;
        let Some(model) = sessions.first().map(|session| session.model.clone()) else {
            return Ok(Vec::new());
        };
        let mut extensions = Vec::with_capacity(sessions.len());
        for (session, tokens) in sessions.iter_mut().zip(tokens.chunks(1)) {
            require(session.model.is(&model), || "sessions that share a pass must share a model".into())?;
            session.check(session.tokens().len(), tokens)?;
            session.generation = None;
            extensions.push(Extension { sequence: &mut session.sequence, tokens, wanted: 1 });
        }
        let (mut output, mut next) = (Output::default(), Vec::with_capacity(tokens.len()));
        for pass in extensions.chunks_mut(model.max_rows()) {
            model.engine().pass(pass, Want::Greedy, &mut output)?;
            next.extend_from_slice(&output.tokens);
        }
        Ok(next)
    }

    /// Appends `tokens`, and returns the logits after each: `tokens.len()` rows of the vocabulary's size.
    ///
    /// A pass takes at most `batch` tokens, and fewer if the device must. With 1, the model takes the
    /// route on which it generates.
    pub fn score(&mut self, tokens: &[u32], batch: usize) -> Result<Vec<f32>> {
        require(batch > 0, || "the batch size must be at least 1".into())?;
        self.check(self.tokens().len(), tokens)?;
        self.generation = None;
        let (mut logits, count) = (Vec::new(), tokens.len() * self.model.info().vocab_size);
        let out_of_memory =
            Error::OutOfHostMemory { needed: (count * size_of::<f32>()) as u64, purpose: "the logits" };
        logits.try_reserve_exact(count).map_err(|_| out_of_memory)?;
        let mut output = Output::default();
        for tokens in tokens.chunks(batch.min(self.model.max_rows())) {
            let extension = Extension { sequence: &mut self.sequence, tokens, wanted: tokens.len() };
            self.model.engine().pass(&mut [extension], Want::Logits, &mut output)?;
            logits.extend_from_slice(&output.logits);
        }
        Ok(logits)
    }

    /// Forgets all but the first `length` tokens.
    pub fn truncate(&mut self, length: usize) {
        self.generation = None;
        self.model.engine().truncate(&mut self.sequence, length);
    }

    /// Forgets every token, and gives the session's part of the KV cache back.
    pub fn clear(&mut self) {
        self.truncate(0);
    }

    /// A second session that has read the same tokens. The two share the cache for those.
    pub fn fork(&self) -> Session {
        Session::new(self.model.clone(), self.model.engine().fork(&self.sequence))
    }

    /// Reads checked `tokens` in as many passes as they need, and leaves the last one's result in `output`.
    pub(crate) fn extend(&mut self, tokens: &[u32], want: Want) -> Result<()> {
        let mut chunks = tokens.chunks(self.model.max_rows()).peekable();
        while let Some(tokens) = chunks.next() {
            let (wanted, want) = if chunks.peek().is_none() { (1, want) } else { (0, Want::Nothing) };
            let extension = Extension { sequence: &mut self.sequence, tokens, wanted };
            self.model.engine().pass(&mut [extension], want, &mut self.output)?;
        }
        Ok(())
    }

    /// Checks that `tokens` can follow `held` others.
    fn check(&self, held: usize, tokens: &[u32]) -> Result<()> {
        let info = self.model.info();
        require(!tokens.is_empty(), || "the input is empty: the model needs at least one token".into())?;
        if held + tokens.len() > info.context {
            return Err(Error::ContextExceeded { needed: held + tokens.len(), context: info.context });
        }
        self.model.check_tokens(tokens)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.clear();
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").field("tokens", &self.tokens().len()).finish_non_exhaustive()
    }
}
