//! Sessions in files.
//!
//! The records are the digests of the model's
//! samples and of the layout, the tokens, the digests of the vocabulary and of the weights, and the engine's own,
//! which mean something only under the same layout and weights. A model whose file has changed cannot name
//! its weights, and stops after the vocabulary.
//!
//! Format 1 is the same up to the tokens. It does not say which weights computed its cache, so that is not read.

use std::path::Path;

use crate::api::identity::vocabulary_digest;
use crate::engine::records::{Reader, Writer, refusal};
use crate::error::contain;
use crate::{Error, Model, Result, Session, host};

impl Session {
    /// Writes the session's tokens and its part of the cache to a file, whole or not at all, for
    /// [`Model::restore`]. The model's other sessions wait meanwhile. The file holds nothing of theirs, or of
    /// text that this one has forgotten.
    ///
    /// A model's first save or restore also reads all its weights, to tell it from every other model.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let (path, identity) = (path.as_ref(), self.model.identity());
        contain(|| {
            self.model.check_process()?;
            host::require_margin(0, "saving a session")?;
            Writer::write(path, |writer| {
                writer.record(&identity.samples)?;
                writer.record(&identity.layout)?;
                writer.numbers(&self.tokens)?;
                writer.record(&vocabulary_digest(self.model.tokenizer()))?;
                match identity.weights() {
                    Ok(weights) => {
                        writer.record(&weights)?;
                        self.model.engine().save(self.sequence, self.tokens.len(), writer)?;
                    }
                    // The conversation is still worth keeping.
                    Err(error) => log::warn!("{}: only the tokens are saved, since {error}", path.display()),
                }
                Ok(())
            })
        })
    }
}

impl Model {
    /// A new session from a file that [`Session::save`] wrote with the same model.
    ///
    /// If that was on another kind of device, with other options for the cache or in another version of
    /// Phobos, only the tokens are restored, and the model reads them again when it needs them.
    pub fn restore(&self, path: impl AsRef<Path>) -> Result<Session> {
        let (path, identity) = (path.as_ref(), self.identity());
        contain(|| {
            self.check_process()?;
            let mut reader = Reader::open(path).map_err(|error| refusal(path, error))?;
            let same = |record: Vec<u8>, digest: &[u8], part: &str| {
                let cause = || {
                    format!("it was saved with another model than {}: the {part} differ", self.info().name)
                };
                if record == digest { Ok(()) } else { Err(refusal(path, cause())) }
            };
            same(reader.record()?, &identity.samples, "weights")?;
            let (layout, tokens) = (reader.record()?, reader.numbers()?);
            if reader.version >= 2 {
                same(reader.record()?, &vocabulary_digest(self.tokenizer()), "vocabularies")?;
            }
            let has_cache = reader.version >= 2 && reader.has_more();
            if has_cache {
                same(reader.record()?, &identity.weights()?, "weights")?;
            }
            reader.expect(self.check_tokens(&tokens).is_ok())?;
            if tokens.len() > self.info().context {
                return Err(Error::ContextExceeded { needed: tokens.len(), context: self.info().context });
            }
            let mut session = self.session();
            let cache = (has_cache && layout == identity.layout).then_some(&mut reader);
            self.engine().restore(session.sequence, &tokens, cache).map_err(|error| match error {
                // A backend does not know where the bytes that it refuses came from.
                Error::InvalidArgument(cause) => refusal(path, cause),
                error => error,
            })?;
            session.tokens = tokens;
            Ok(session)
        })
    }
}
