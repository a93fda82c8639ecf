#![no_main]

phobos_fuzz::fuzzer!(phobos_codegen::fuzzing);
