//! Runs thread IR on the host, and reports the faults that a card would hide.
