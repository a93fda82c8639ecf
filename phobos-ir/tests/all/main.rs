//! The integration tests of this crate, in one binary.

mod sim;
mod sim_faults;
mod sim_instructions;
