//! Turns a large allocation into a crash. libFuzzer's own `-malloc_limit_mb` needs a sanitizer's hooks.

use std::alloc::System;

use cap::Cap;

#[global_allocator]
static HEAP: Cap<System> = Cap::new(System, usize::MAX);

/// Room for the largest model, which a config of a few bytes can describe.
const BASE_BYTES: usize = 24 << 20;

/// Limits all that is allocated at once, while `input` runs.
pub fn limit_for(input: &[u8]) {
    HEAP.set_limit(BASE_BYTES + 2 * input.len()).expect("earlier inputs have leaked");
}
