//! Any bytes, as a group of values and as a compressed one.
#![no_main]

use disagg_core::wire::compression::{GROUP_BYTES, compress, expand};

/// A short input is repeated, which makes groups that fit likely.
fn filled<const LEN: usize>(input: &[u8]) -> [u8; LEN] {
    std::array::from_fn(|at| input.get(at % input.len().max(1)).copied().unwrap_or_default())
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut expanded = [0; GROUP_BYTES];
    let mut compressed = filled(input);
    let _ = expand(&compressed, &mut expanded);
    for group in [expanded, filled(input)] {
        if compress(&group, &mut compressed) {
            expand(&compressed, &mut expanded).expect("it was compressed here");
            assert_eq!(expanded, group);
        }
    }
});
