//! Mistakes that would give wrong bytes are refused at the default settings, and the programs next to them run.

mod drafts;
mod ids;
mod pages;
mod tensors;

use disagg_tests::{Engine, Spec, models};

const TOKENS: u32 = 32;

fn spec(topology: &str) -> Spec {
    Spec::new(&models::attention(2), topology)
}

fn ranks<const COUNT: usize>() -> [Engine; COUNT] {
    [(); COUNT].map(|()| Engine::alone(&spec("tp1"), None))
}
