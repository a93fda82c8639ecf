//! The integration tests of this crate, in one binary.

mod ambiguities;
mod debugging;
mod errors;
mod fusion;
mod grids;
mod language;
mod passes;
mod sim;
mod sim_faults;
mod sim_instructions;
mod tiles;
mod views;
