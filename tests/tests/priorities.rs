//! A request with a higher priority has the link to itself.

use disagg_core::planner::Area;
use disagg_testkit::sim_transport::SimTransport;
use disagg_tests::{Engine, Spec, aux, models, within};
use disagg_transceiver::{KvSlice, RequestParams, SessionState};

const TOKENS: u32 = 60;

/// Checks that the second of two requests arrives with little more than its own chunks let through.
fn overtakes(offered_with: i32, claimed_with: i32) {
    let sim = SimTransport::two_sided(1);
    let spec = Spec::new(&models::attention(4), "tp1").set("streams", 1).set("chunk_bytes", 256);
    let [context, generation] = [(); 2].map(|()| Engine::alone(&spec, Some(&sim)));
    generation.fetch(context.offer(1, TOKENS).params(), TOKENS);
    let chunks = sim.operations();
    assert!(chunks > 20, "{chunks} chunks are too few to tell turns from priority");

    sim.hold();
    let start = |params: RequestParams, claimed_with| {
        let id = params.id().unwrap().0;
        let source = context.allocate(id, TOKENS);
        context.compute(&source, &Area::ALL);
        let tx = context.transceiver().send(&params, &source.pages).unwrap();
        tx.send(KvSlice::all()).unwrap();
        tx.finish(aux(id));
        let claim = tx.params().clone().with_priority(claimed_with);
        let rx = generation.transceiver().receive(&claim, generation.allocate(id, TOKENS).pages).unwrap();
        within(tx.reached(SessionState::Transferring)).unwrap();
        (tx, rx)
    };
    let params = context.transceiver().params();
    let (_plain_tx, plain) = start(params.clone().with_id(2), 0);
    let (_urgent_tx, urgent) = start(params.with_id(3).with_priority(offered_with), claimed_with);
    sim.hold_after(chunks + chunks / 2);
    within(urgent).unwrap();
    assert!(!plain.status().state.is_final());
    sim.release();
    within(plain).unwrap();
}

#[test]
fn the_context_sides_priority_counts_if_the_generation_side_has_none() {
    overtakes(1, 0);
}

#[test]
fn the_generation_sides_priority_counts_if_it_has_one() {
    overtakes(-1, 1);
}

#[test]
fn a_priority_travels_with_the_parameters_and_a_bodys_own_is_not_taken_for_it() {
    let params = RequestParams::default().with_id(1).with_priority(-3);
    assert_eq!(RequestParams::from_json(&params.to_json()), Ok(params));
    assert_eq!(RequestParams::from_json(r#"{"transfer_priority": 2.0, "priority": 9}"#).unwrap().priority, 2);
    for wrong in ["0.5", "4294967296"] {
        let error = RequestParams::from_json(&format!(r#"{{"transfer_priority": {wrong}}}"#)).unwrap_err();
        assert!(error.to_string().contains("transfer_priority"), "{error}");
    }
}
