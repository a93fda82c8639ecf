//! Compiles Phobos kernels to PTX through MLIR, and caches them.
