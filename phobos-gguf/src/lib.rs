//! Model files, block formats and tokenizers for Phobos.
