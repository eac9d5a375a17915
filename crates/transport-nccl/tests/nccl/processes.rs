//! What a link must not do to the rest of its process: the engine, and the other links.

use std::thread;
use std::time::Duration;

use disagg_tests::Command::*;
use disagg_tests::{Hosting, Instance, Memory, Part, Spec, Traffic, Workflow, models};

use crate::engine::Engine;
use crate::gpu_with_nccl;

/// 64 MiB.
const TOKENS: u32 = 4096;

/// A chunk is more than NCCL buffers, so a sender's kernel spins until the receiver's runs.
fn spec(topology: &str) -> Spec {
    let spec = Spec::new(&models::wide(), topology).block_tokens(128).capacity_tokens(2 * TOKENS);
    let spec = spec.over("nccl").memory(Memory::Gpu).set("chunk_bytes", 8 << 20).set("streams", 2);
    spec.variable("NCCL_SET_THREAD_NAME", "1")
}

fn traffic() -> Traffic {
    Traffic::prompts(&[TOKENS, 300, 2000])
}

/// Leaves the sender's kernel spinning on a frozen receiver.
fn jam(id: u64, context: &mut Instance, generation: &mut Instance) {
    context.admit(generation, id, TOKENS);
    context.run(&Prefill(id, Part::FIRST_LAYER));
    generation.run(&Receive(id));
    generation.wait_for_first_bytes();
    generation.ranks[0].freeze();
    context.run(&Prefill(id, Part::OTHER_LAYERS));
}

/// Links are made, used and aborted while both instances' collectives run.
fn works_beside_engines(hardware_queues: &str) {
    let Some(_) = gpu_with_nccl() else { return };
    let spec = |topology| spec(topology).variable("CUDA_DEVICE_MAX_CONNECTIONS", hardware_queues);
    let engines = [Engine::new(), Engine::new()];
    let specs = [engines[0].inside(spec("tp2")), engines[1].inside(spec("pp2")), spec("tp1")];
    let [mut context, mut generation, mut doomed] = Instance::start(specs, &Hosting::Processes);
    engines.iter().for_each(Engine::expect_progress);
    traffic().run(Workflow::ContextFirst, &mut context, &mut generation);
    engines.iter().for_each(Engine::expect_progress);

    jam(1, &mut context, &mut doomed);
    doomed.ranks[0].kill();
    context.wait_for_error(ContextStatus, 1);
    context.give_up(1);
    context.retire();
    traffic().run(Workflow::GenerationFirst, &mut context, &mut generation);
    engines.iter().for_each(Engine::expect_progress);
    engines.iter().for_each(Engine::stop);
    context.stop();
    generation.stop();
}

#[test]
fn links_work_beside_an_engines_collectives_on_the_gpu() {
    works_beside_engines("8");
}

#[test]
fn links_work_beside_collectives_in_the_gpus_only_hardware_queue() {
    works_beside_engines("1");
}

/// Making a link and aborting one both wait for every kernel on the GPU, so the frozen link's must not stay.
#[test]
fn a_frozen_peer_does_not_keep_the_gpu_from_others_and_is_served_when_it_resumes() {
    let Some(_) = gpu_with_nccl() else { return };
    let [mut context, mut frozen, mut dead, mut healthy] =
        Instance::start([(); 4].map(|()| spec("tp1")), &Hosting::Processes);
    traffic().run(Workflow::ContextFirst, &mut context, &mut dead);
    jam(1, &mut context, &mut frozen);
    dead.ranks[0].kill();
    context.until(&Look, |view| view.links.len() == 1);

    for id in 2..12 {
        context.admit(&mut healthy, id, 128);
        context.run(&Prefill(id, Part::ALL));
        healthy.run(&Receive(id));
        assert_eq!(healthy.wait_for_release(GenerationStatus, id)[0].completed, [id]);
        context.wait_for_release(ContextStatus, id);
        healthy.retire();
    }
    frozen.ranks[0].resume();
    assert_eq!(frozen.wait_for_release(GenerationStatus, 1)[0].completed, [1]);
    frozen.run(&Verify);
    context.wait_for_release(ContextStatus, 1);
    [context, frozen, healthy].into_iter().for_each(Instance::stop);
}

#[test]
fn a_working_link_does_not_spoil_a_graph_capture_on_the_gpu() {
    let Some(_) = gpu_with_nccl() else { return };
    let [mut context, mut generation] = Instance::start([spec("tp1"), spec("tp1")], &Hosting::Processes);
    traffic().run(Workflow::ContextFirst, &mut context, &mut generation);
    context.run(&BeginCapture);
    generation.run(&BeginCapture);
    traffic().run(Workflow::ContextFirst, &mut context, &mut generation);
    context.run(&EndCapture);
    generation.run(&EndCapture);
    context.stop();
    generation.stop();
}

#[test]
fn a_receive_on_the_gpu_outlives_a_frozen_sender() {
    let Some(_) = gpu_with_nccl() else { return };
    let [mut context, mut generation] = Instance::start([spec("tp1"), spec("tp1")], &Hosting::Processes);
    jam(1, &mut context, &mut generation);
    context.ranks[0].freeze();
    generation.ranks[0].resume();
    // Only time makes the receiver give up its kernel.
    thread::sleep(Duration::from_secs(2));
    context.ranks[0].resume();
    assert_eq!(generation.wait_for_release(GenerationStatus, 1)[0].completed, [1]);
    generation.run(&Verify);
    context.wait_for_release(ContextStatus, 1);
    [context, generation].into_iter().for_each(Instance::stop);
}
