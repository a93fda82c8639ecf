//! Runs Phobos kernels on NVIDIA cards, with the driver loaded at run time.
