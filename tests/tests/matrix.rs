//! The matrices of TensorRT-LLM's tests, in every workflow, with ranks as threads on the simulated transport.
//!
//! Where TensorRT-LLM says "TP 2 with attention DP", this says `dp2`.

use disagg_testkit::sim_transport::SimTransport;
use disagg_tests::{Hosting, Spec, Traffic, for_case, models};
use disagg_transceiver::Model;

/// None, one for all layers, and two in turn.
const WINDOWS: [&[u32]; 3] = [&[], &[24], &[256, 24]];

/// A pair is `context>generation`, or one topology for both. The simulated links are of either kind in turn.
fn verify(model: &Model, pairs: &str, traffic: &Traffic) {
    for (index, pair) in (0..).zip(pairs.split(' ')) {
        let (context, generation) = pair.split_once('>').unwrap_or((pair, pair));
        for (seed, windows) in (index..).zip(WINDOWS) {
            let model = models::windowed(model, windows, 0);
            let sim =
                if seed % 2 == 0 { SimTransport::one_sided(seed) } else { SimTransport::two_sided(seed) };
            let specs = [context, generation].map(|topology| Spec::new(&model, topology).over("sim"));
            for_case((pair, windows, model.layers()), || {
                traffic.run_all_workflows(specs, &Hosting::Threads(sim))
            });
        }
    }
}

#[test]
fn equal_topologies_verify() {
    verify(&models::attention(4), "tp1 tp2 pp2 tp2pp2 tp4 pp4 tp4pp2 tp2pp4 tp4pp4", &Traffic::default());
}

#[test]
fn different_topologies_verify() {
    let pairs = "pp2>tp1 tp2>pp2 tp4>tp2pp2 tp4>pp4 tp2pp2>tp4 pp4>tp4 tp4pp2>tp2pp4";
    verify(&models::attention(4), pairs, &Traffic::default());
}

#[test]
fn attention_dp_verifies() {
    let traffic = Traffic::prompts(&[30, 60, 80, 9]);
    verify(&models::attention(4), "dp2 dp4 dp2pp2 dp4pp2 dp2>pp2 dp4>tp2pp2", &traffic);
}

#[test]
fn mla_verifies() {
    let pairs = "tp1 tp2 tp4 tp2pp2 tp4pp2 dp2>tp2 dp4 tp2>pp2 dp4>tp8 tp4>tp8";
    verify(&models::mla(4), pairs, &Traffic::default());
}

#[test]
fn uneven_pipeline_stages_verify() {
    for (model, pairs) in [
        (models::attention(5), "pp2 tp2pp2 pp3 tp2>pp2 pp2>tp2"),
        (models::attention(7), "pp2 tp2pp2 pp3 pp4 tp4>pp4 pp4>tp4 tp2pp2>pp4"),
        (models::mla(5), "pp2 tp2pp2"),
        (models::mla(7), "pp3"),
    ] {
        verify(&model, pairs, &Traffic::default());
    }
}

#[test]
fn prompts_around_the_ends_of_blocks_and_windows_verify() {
    let traffic = Traffic::prompts(&[1, 7, 8, 9, 23, 24, 25, 32, 33]);
    verify(&models::attention(4), "tp1 tp2 pp2 tp2>pp2", &traffic);
    verify(&models::mla(4), "tp1", &traffic);
}

#[test]
fn indexer_caches_on_all_or_some_layers_verify() {
    for layers in [&[0, 1, 2, 3][..], &[0, 3], &[1]] {
        let pairs = "tp1 tp2>tp1 tp1>tp2 pp2>tp1 tp1>pp2 tp2pp2>tp1 tp2>dp2";
        for_case(layers, || verify(&models::indexed(layers), pairs, &Traffic::default()));
    }
}

#[test]
fn the_topologies_of_the_session_tests_verify() {
    verify(&models::attention(4), crate::sessions::ATTENTION_PAIRS, &Traffic::default());
    verify(&models::mla(4), crate::sessions::MLA_PAIRS, &Traffic::default());
}

#[test]
fn mamba_state_verifies() {
    verify(&models::mamba(), "tp4 tp2>tp4 tp4>tp2 tp2", &Traffic::default());
}

#[test]
fn a_prefix_that_generation_has_is_left_alone() {
    verify(&models::attention(4), "tp1 tp2 tp2pp2>tp4", &Traffic::default().cached(&[13, 48, 80]));
}
