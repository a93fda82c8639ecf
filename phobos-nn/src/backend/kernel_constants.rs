//! The numbers that the host shares with the GPU's kernels. The build script makes a module of each folder's
//! `constants.ph` under `kernels/`, where they are stated and explained.

#![allow(clippy::needless_return, reason = "a function of `.ph` has to say `return`")]

include!(concat!(env!("OUT_DIR"), "/kernel_constants.rs"));
