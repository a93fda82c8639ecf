//! The tokens of a text as they are found, up to a limit.

/// Why a text was not encoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum EncodeError {
    /// It has more tokens than the limit.
    #[error("the text has more tokens than the limit")]
    TooLong,
    /// There is no memory for its tokens.
    #[error("out of memory while tokenizing the text")]
    OutOfMemory,
}

impl From<std::collections::TryReserveError> for EncodeError {
    fn from(_: std::collections::TryReserveError) -> Self {
        Self::OutOfMemory
    }
}

pub(super) type Encoded = Result<(), EncodeError>;

pub(super) struct Output {
    pub ids: Vec<u32>,
    pub max_tokens: usize,
}

impl Output {
    pub fn push(&mut self, id: u32) -> Encoded {
        self.ids.try_reserve(1)?;
        self.ids.push(id);
        self.check(0)
    }

    /// Fails if the limit is passed by more than `slack`.
    pub fn check(&self, slack: usize) -> Encoded {
        if self.ids.len().saturating_sub(slack) > self.max_tokens {
            Err(EncodeError::TooLong)
        } else {
            Ok(())
        }
    }
}
