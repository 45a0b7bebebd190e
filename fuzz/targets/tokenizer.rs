#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| preheat_fuzz::tokenizer(bytes));
