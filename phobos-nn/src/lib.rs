//! Runs language models on Phobos kernels.
