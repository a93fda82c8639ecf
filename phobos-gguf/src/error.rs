use std::io;
use std::path::{Path, PathBuf};

/// The result of this crate's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model file was refused. The message is complete: it names the file or tensor, and the cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The file could not be read or written, or there is no memory for it ([`io::ErrorKind::OutOfMemory`]).
    #[error("{}: {cause}", path.display())]
    #[non_exhaustive]
    Io {
        /// The file.
        path: PathBuf,
        /// What the system reported.
        cause: io::Error,
    },
    /// The file is damaged, incomplete or contradicts itself.
    #[error("{}: {cause}", path.display())]
    #[non_exhaustive]
    Invalid {
        /// The file.
        path: PathBuf,
        /// What is wrong, for a person.
        cause: String,
    },
    /// The file may be sound, but uses something that Phobos lacks.
    #[error("{}: {cause}", path.display())]
    #[non_exhaustive]
    Unsupported {
        /// The file.
        path: PathBuf,
        /// What it uses.
        cause: String,
    },
    /// A tensor could not be built or converted.
    #[error("tensor `{name}`: {cause}")]
    #[non_exhaustive]
    Tensor {
        /// The tensor's name.
        name: String,
        /// What is wrong, for a person.
        cause: String,
    },
}

impl Error {
    pub(crate) fn io(path: &Path, cause: io::Error) -> Self {
        Self::Io { path: path.into(), cause }
    }

    /// Names the file in an error about one of its tensors.
    pub(crate) fn in_file(self, path: &Path) -> Self {
        match &self {
            Self::Io { cause, .. } => Self::io(path, io::Error::new(cause.kind(), self.to_string())),
            _ => Self::invalid(path, self),
        }
    }

    pub(crate) fn invalid(path: &Path, cause: impl ToString) -> Self {
        Self::Invalid { path: path.into(), cause: cause.to_string() }
    }

    pub(crate) fn unsupported(path: &Path, cause: impl ToString) -> Self {
        Self::Unsupported { path: path.into(), cause: cause.to_string() }
    }
}
