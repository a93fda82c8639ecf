//! The Phobos kernel language: syntax, checks, IR, passes and simulator.
