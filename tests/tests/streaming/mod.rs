//! Requests that leave in slices, while prefill goes on.

#[cfg(feature = "cuda")]
mod gpu;
mod signals;

use disagg_testkit::sim_transport::SimTransport;
use disagg_tests::{Hosting, Slicing, Spec, Traffic, for_case, models};

const SLICINGS: [Slicing; 4] = [
    Slicing { chunk_tokens: Some(16), by_layer: false },
    Slicing { chunk_tokens: Some(13), by_layer: false },
    Slicing { chunk_tokens: None, by_layer: true },
    Slicing { chunk_tokens: Some(21), by_layer: true },
];

/// Pages are allocated chunk by chunk, and those that leave a window are given up on the way.
#[test]
fn slices_by_chunk_by_layer_or_both_arrive_in_unlike_topologies() {
    let windowed = models::windowed(&models::attention(4), &[256, 24], 4);
    for (model, context, generation) in [
        (&windowed, "tp2pp2", "tp4"),
        (&windowed, "dp2", "pp2cp2"),
        (&models::mamba(), "pp2", "tp2"),
        (&models::indexed(&[0, 3]), "tp2cp2", "pp3"),
    ] {
        for (seed, slicing) in (0..).zip(SLICINGS) {
            let specs = [Spec::new(model, context), Spec::new(model, generation).block_tokens(12)];
            let traffic = Traffic::default().cached(&[0, 25]).sliced(slicing);
            let hosting = Hosting::Threads(SimTransport::one_sided(seed));
            for_case((context, generation, slicing), || traffic.run_all_workflows(specs, &hosting));
        }
    }
}

#[test]
fn slices_arrive_between_processes() {
    for transport in ["local", "tcp"] {
        let specs = ["pp2", "tp2"].map(|topology| Spec::new(&models::wide(), topology).over(transport));
        for_case(transport, || {
            Traffic::default().sliced(SLICINGS[3]).run_all_workflows(specs, &Hosting::Processes)
        });
    }
}
