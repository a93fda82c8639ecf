//! The C interface of Phobos.
