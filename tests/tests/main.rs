//! End-to-end tests through the public API. Those with `gpu` in their names skip where there is none.
#![forbid(unsafe_code)]

mod endless;
mod face;
mod failures;
mod fallbacks;
mod golden;
mod guards;
mod links;
mod matrix;
mod memory;
mod operations;
mod priorities;
mod processes;
mod random;
mod sessions;
mod settings;
mod shapes;
mod streaming;
mod two_gpus;

#[test]
#[ignore = "the entry point of the other tests' child processes"]
fn a_rank_in_a_process_of_its_own() {
    disagg_tests::serve_parent();
}
