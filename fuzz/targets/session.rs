#![no_main]

phobos_fuzz::fuzzer!(phobos_fuzz_checks::session);
