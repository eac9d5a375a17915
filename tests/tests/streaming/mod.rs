//! Requests that leave in slices, while prefill goes on.

#[cfg(feature = "cuda")]
mod gpu;
#[cfg(feature = "cuda")]
mod queued;
mod signals;

use disagg_testkit::sim_transport::SimTransport;
use disagg_tests::{Engine, Hosting, Slicing, Spec, Traffic, engines, for_case, models, within};
use disagg_transceiver::{Aux, KvSlice};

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

/// Under CP every other chunk has nothing for a rank, which must not count as a gap in what it has received.
#[test]
fn thousands_of_chunks_that_alternate_between_ranks_arrive() {
    const CHUNKS: u32 = 8400;
    let spec = |topology| Spec::new(&models::mla(1), topology).block_tokens(1).capacity_tokens(CHUNKS);
    let context = Engine::alone(&spec("tp1"), None);
    let generation = engines(&spec("cp2"), None);
    let params = context.transceiver().params().with_id(1);
    let session = context.transceiver().send(&params, &context.prefill(1, CHUNKS).pages).unwrap();
    let requests: Vec<_> = generation.iter().map(|rank| rank.allocate(1, CHUNKS)).collect();
    let ranks = || generation.iter().zip(&requests);
    let receiving: Vec<_> = ranks()
        .map(|(rank, request)| rank.transceiver().receive(&params, request.pages.clone()).unwrap())
        .collect();
    within(session.ready()).unwrap();
    (0..CHUNKS).for_each(|token| session.send(KvSlice::chunk(token..token + 1)).unwrap());
    within(session.finish(Aux::default())).unwrap();
    for ((rank, request), session) in ranks().zip(receiving) {
        within(session).unwrap();
        rank.check(std::slice::from_ref(request)).unwrap();
    }
}
