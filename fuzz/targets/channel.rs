//! Whatever the network can do to a channel's bytes, from its first to its frames.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    disagg_fuzz::heap::limit_for(input);
    disagg_fuzz::network::play(input);
});
