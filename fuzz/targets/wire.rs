//! Every frame that a peer can send, and what real nodes make of it.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    disagg_fuzz::heap::limit_for(input);
    disagg_fuzz::script::play(input);
});
