//! The phobos command.
