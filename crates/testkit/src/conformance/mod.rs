//! The suite that every [`Transport`] must pass. It drives the real pipeline, with both ends in this process.
//!
//! ```no_run
//! # use std::sync::Arc;
//! # use disagg_testkit::sim_transport::SimTransport;
//! use disagg_testkit::conformance::{self, Allocator, Path};
//!
//! # let transport = SimTransport::one_sided(1);
//! let facts = conformance::run(Arc::new(transport), Allocator::Heap);
//! assert_eq!(facts.direct, Some(Path::Direct));
//! ```

mod delivery;
mod link;
mod rig;
mod stopping;
mod wire;

use std::sync::Arc;

pub use disagg_core::session::{LinkFacts, Path};
pub use disagg_memory::testing::Allocator;
use disagg_transport::Transport;

use rig::Rig;

macro_rules! checks {
    ($($module:ident::$name:ident),* $(,)?) => {
        [$((stringify!($name), $module::$name as fn(&Rig))),*]
    };
}

/// Checks `transport` over loopback, between two caches from `allocator`, and gives the paths that it took.
///
/// Call it from a plain test, outside any runtime. Each check is printed as it starts.
///
/// # Panics
/// At the first check that fails, or that waits for 30 seconds; and if `allocator` has no memory to give. The
/// GPU allocators need a GPU and this crate's `cuda` feature.
pub fn run(transport: Arc<dyn Transport>, allocator: Allocator) -> LinkFacts {
    let rig = Rig::new(transport, allocator);
    for (name, check) in checks![
        delivery::random_cases_pass_through_tiny_rings,
        delivery::operations_follow_bytes_and_not_fragments,
        delivery::any_number_of_chunks_finishes_without_later_traffic,
        delivery::many_writes_run_at_once,
        delivery::a_large_write_does_not_starve_a_small_one,
        delivery::bad_notices_and_credits_are_errors,
        stopping::a_write_halted_from_the_start_touches_nothing,
        stopping::a_halted_sender_lets_go_of_its_pages,
        stopping::a_halted_direct_write_is_waited_for,
        stopping::a_halted_receiver_lets_go_of_its_pages,
        stopping::dropping_either_end_leaves_nothing_waiting,
        stopping::a_chunk_that_was_never_sent_is_not_received,
        stopping::nothing_lands_after_the_fence,
    ] {
        println!("checking: {}", name.replace('_', " "));
        check(&rig);
    }
    rig.connect(rig::SMALL_RING, true).facts.clone()
}
