//! The workflows, and each way for a peer to give up, die or freeze while bytes are in flight.
//!
//! A survivor refills its pages as soon as they are released, and checks at the end that they stayed so.

use std::time::{Duration, Instant};

use disagg_testkit::oracle::{MARKER, STALE};
use disagg_tests::Command::{self, *};
use disagg_tests::{
    Hosting, Instance, Network, Part, Spec, Traffic, Workflow, assert_error, for_case, models,
};
use disagg_transceiver::{ErrorKind, Layout};

use super::{Fence, Link};

macro_rules! scenarios {
    ($($name:ident),*) => { &[$((stringify!($name), $name)),*] };
}

pub type Scenario = fn(&Link);

pub const ALL: &[(&str, Scenario)] = scenarios![
    every_workflow_verifies_with_long_runs_and_short,
    either_side_can_cancel,
    a_killed_sender_is_reported_and_its_successor_served,
    a_killed_receiver_is_reported_and_its_successor_served,
    a_frozen_sender_holds_pages_only_as_the_fence_says,
    a_frozen_receiver_holds_no_page_of_the_senders,
    a_frozen_receiver_holds_up_only_its_own_request
];

/// 16 MiB: more than rings and sockets hold.
pub const TOKENS: u32 = 1024;
/// Long enough that a busy machine does not look frozen.
pub const SILENCE: Duration = Duration::from_secs(3);
/// All but the last layer's last token, so that the request cannot complete.
const NEARLY_ALL: Part = Part { tokens: 0..TOKENS - 1, last: false, ..Part::OTHER_LAYERS };

/// Runs of 256 KiB, which any link that can writes directly.
pub fn spec(link: &Link, topology: &str) -> Spec {
    let spec = Spec::new(&models::wide(), topology).block_tokens(128).capacity_tokens(TOKENS);
    (link.configure)(spec.set("chunk_bytes", 300_000).set("streams", 2))
}

fn impatient(spec: Spec) -> Spec {
    spec.set("peer_timeout_ms", SILENCE.as_millis())
}

pub fn traffic() -> Traffic {
    Traffic::prompts(&[30, 300, 257])
}

/// Leaves request 1 with the receiver frozen, and the sender pushing what the link has no room for.
fn jam(context: &mut Instance, generation: &mut Instance) {
    context.admit(generation, 1, TOKENS);
    context.run(&Prefill(1, Part::FIRST_LAYER));
    generation.run(&Receive(1));
    generation.wait_for_first_bytes();
    generation.ranks[0].freeze();
    context.run(&Prefill(1, NEARLY_ALL));
}

/// Waits for request 1 to fail. The time counts only where `DISAGG_TEST_DEADLINES` says that the machine is quiet.
#[track_caller]
fn expect_loss(
    survivor: &mut Instance,
    status: fn(Option<usize>) -> Command,
    within: Duration,
    words: &[&str],
) {
    let start = Instant::now();
    let view = survivor.wait_for_error(status, 1).remove(0);
    let took = start.elapsed();
    assert_error(view.error(1), ErrorKind::PeerLost, words);
    assert!(
        took <= within || std::env::var_os("DISAGG_TEST_DEADLINES").is_none(),
        "the report took {took:?}"
    );
}

pub fn refill(generation: &mut Instance) {
    generation.wait_for_release(GenerationStatus, 1);
    generation.run(&Wipe(MARKER));
}

/// Checks the refilled pages, and that the two go on to work together.
pub fn carry_on(mut context: Instance, mut generation: Instance) {
    context.retire();
    generation.run(&Verify);
    generation.retire();
    traffic().run(Workflow::ContextFirst, &mut context, &mut generation);
    context.stop();
    generation.stop();
}

fn every_workflow_verifies_with_long_runs_and_short(link: &Link) {
    let short = spec(link, "tp2").layout(Layout::LayersNhd).block_tokens(12).set("checksums", true);
    for (runs, specs) in
        [("long", [spec(link, "pp2"), spec(link, "tp1")]), ("short", [spec(link, "tp1"), short])]
    {
        let views = for_case(runs, || traffic().run_all_workflows(specs, &Hosting::Processes));
        crate::memory::assert_links(&views, link.transport, link.path);
        assert!(views[0].links.iter().all(|found| found.lanes.contains(link.lanes)), "{:?}", views[0].links);
    }
}

fn either_side_can_cancel(link: &Link) {
    let [mut context, mut generation] =
        Instance::start([spec(link, "tp1"), spec(link, "tp1")], &Hosting::Processes);
    for (id, sender_cancels) in [(1, true), (2, false)] {
        context.admit(&mut generation, id, TOKENS);
        context.run(&Prefill(id, Part::FIRST_LAYER));
        generation.run(&Receive(id));
        generation.wait_for_first_bytes();
        generation.ranks[0].freeze();
        context.run(&Prefill(id, NEARLY_ALL));
        if sender_cancels { &mut context } else { &mut generation }.tell(&Cancel(id));
        generation.ranks[0].resume();
        if sender_cancels { &mut context } else { &mut generation }.views();

        assert_eq!(generation.wait_for_release(GenerationStatus, id)[0].cancelled, [id]);
        generation.run(&Wipe(MARKER));
        assert_eq!(context.wait_for_release(ContextStatus, id)[0].cancelled, [id]);
        context.run(&Wipe(STALE));
        assert_eq!(generation.run(&Verify)[0].links.len(), 1, "a cancel closed the link");
        context.retire();
        generation.retire();
    }
    carry_on(context, generation);
}

fn a_killed_sender_is_reported_and_its_successor_served(link: &Link) {
    let [mut doomed, mut generation, successor] =
        Instance::start([(); 3].map(|()| spec(link, "tp1")), &Hosting::Processes);
    jam(&mut doomed, &mut generation);
    doomed.ranks[0].kill();
    generation.ranks[0].resume();
    expect_loss(&mut generation, GenerationStatus, Duration::from_secs(1), &["context rank 0"]);
    refill(&mut generation);
    carry_on(successor, generation);
}

fn a_killed_receiver_is_reported_and_its_successor_served(link: &Link) {
    let [mut context, mut doomed, successor] =
        Instance::start([(); 3].map(|()| spec(link, "tp1")), &Hosting::Processes);
    jam(&mut context, &mut doomed);
    doomed.ranks[0].kill();
    expect_loss(&mut context, ContextStatus, Duration::from_secs(1), &["generation rank 0"]);
    context.give_up(1);
    carry_on(context, successor);
}

fn a_frozen_sender_holds_pages_only_as_the_fence_says(link: &Link) {
    let [mut context, mut generation] =
        Instance::start([spec(link, "tp1"), impatient(spec(link, "tp1"))], &Hosting::Processes);
    jam(&mut context, &mut generation);
    context.ranks[0].freeze();
    generation.ranks[0].resume();
    expect_loss(
        &mut generation,
        GenerationStatus,
        SILENCE + Duration::from_secs(1),
        &["context rank 0", "silent"],
    );
    if link.fence == Fence::WaitsForSender {
        for _ in 0..20 {
            let view = generation.run(&GenerationStatus(Some(0))).remove(0);
            assert_eq!((view.used_pages, view.quarantined_pages, view.released.len()), (8, 8, 0));
        }
        context.ranks[0].resume();
    }
    refill(&mut generation);
    context.ranks[0].resume();
    context.wait_for_error(ContextStatus, 1);
    context.give_up(1);
    carry_on(context, generation);
}

fn a_frozen_receiver_holds_no_page_of_the_senders(link: &Link) {
    let [mut context, mut generation] =
        Instance::start([impatient(spec(link, "tp1")), spec(link, "tp1")], &Hosting::Processes);
    jam(&mut context, &mut generation);
    expect_loss(
        &mut context,
        ContextStatus,
        SILENCE + Duration::from_secs(1),
        &["generation rank 0", "silent"],
    );
    context.give_up(1);
    context.run(&Wipe(STALE));
    generation.ranks[0].resume();
    refill(&mut generation);
    carry_on(context, generation);
}

fn a_frozen_receiver_holds_up_only_its_own_request(link: &Link) {
    let specs = [spec(link, "tp1").capacity_tokens(2 * TOKENS), spec(link, "tp1"), spec(link, "tp1")];
    let [mut context, mut frozen, mut healthy] = Instance::start(specs, &Hosting::Processes);
    jam(&mut context, &mut frozen);
    context.admit(&mut healthy, 2, TOKENS);
    context.run(&Prefill(2, Part::ALL));
    healthy.run(&ReceiveSync(2));
    healthy.run(&Verify);
    assert_eq!(context.wait_for_release(ContextStatus, 2)[0].listed(), [&[2][..], &[], &[], &[2]]);
    frozen.ranks[0].resume();
    context.give_up(1);
    refill(&mut frozen);
    healthy.stop();
    carry_on(context, frozen);
}

pub fn a_partition_ends_like_a_stall_and_heals(link: &Link, network: &Network) {
    let specs = [0, 1].map(|host| network.place(host, impatient(spec(link, "tp1"))));
    let [mut context, mut generation] = Instance::start(specs, &Hosting::Processes);
    jam(&mut context, &mut generation);
    network.partition();
    generation.ranks[0].resume();
    let view = generation.run(&Look).remove(0);
    assert_eq!((&*view.links[0].transport, view.fallbacks), (link.transport, 0));
    let within = SILENCE + Duration::from_secs(1);
    expect_loss(&mut generation, GenerationStatus, within, &["context rank 0 (192.0.2.1:", "silent"]);
    expect_loss(&mut context, ContextStatus, within, &["generation rank 0 (192.0.2.2:", "silent"]);
    context.give_up(1);
    refill(&mut generation);
    network.heal();
    // What the sender's kernel still had to say arrives during the next requests, whose check covers every page.
    carry_on(context, generation);
}
