//! Crowds of requests and of peers, after which a rank must be no larger than before.

use std::ops::Range;
use std::time::{Duration, Instant};

use disagg_tests::Burst::{self, *};
use disagg_tests::{
    ClosedPort, Command, Endings, Engine, Hosting, Instance, Spec, Usage, eventually, models, within,
};
use disagg_transceiver::{ErrorKind, RequestParams};

use super::Link;

const AT_ONCE: u64 = 256;
const CROWD: u64 = 4096;
/// A sender remembers its last 16,384 requests, and the allocator keeps some of what a burst took.
const SLACK_KIB: u64 = 8 << 10;

fn spec(link: &Link, requests: u64) -> Spec {
    let spec = Spec::new(&models::attention(2), "tp1").capacity_tokens(requests as u32 * Burst::MOST_TOKENS);
    // Otherwise each of glibc's arenas keeps a library's large freed buffers, and the size says little of leaks.
    let spec = spec.variable("MALLOC_MMAP_THRESHOLD_", "131072");
    // NCCL's monitor would redial each departed peer for a minute, and its sockets would be counted as ours.
    (link.configure)(spec.variable("NCCL_RAS_ENABLE", "0"))
}

/// Restarts on one port.
fn pinned(spec: Spec, port: &ClosedPort) -> Spec {
    // UCX's workers listen on the next ports of the range.
    spec.set("ports", format!("{}-65535", port.address.port()))
}

fn start(spec: &Spec) -> Instance {
    let [instance] = Instance::start([spec.clone()], &Hosting::Processes);
    instance
}

fn tell(instance: &mut Instance, step: Burst) {
    instance.tell(&Command::Burst(step));
}

/// Takes the answers to `steps` commands, of which the last was `Settle`.
fn endings(instance: &mut Instance, steps: usize) -> Endings {
    (0..steps).map(|_| instance.views().remove(0).endings).last().unwrap()
}

fn requests(context: &RequestParams, ids: impl Iterator<Item = u64>) -> Vec<RequestParams> {
    ids.map(|id| context.clone().with_id(id)).collect()
}

/// Moves some requests, all of which must arrive.
fn exchange(context: &mut Instance, generation: &mut Instance, ids: Range<u64>) {
    let asked = requests(&context.params(), ids.clone());
    [Offer(ids.clone().collect()), Settle].into_iter().for_each(|step| tell(context, step));
    [Receive(asked), Settle].into_iter().for_each(|step| tell(generation, step));
    for ended in [endings(generation, 2), endings(context, 2)] {
        assert_eq!(ended.completed, ids.clone().count(), "{ended:?}");
    }
}

#[track_caller]
fn assert_flat(name: &str, instance: &mut Instance, before: Usage) {
    instance.retire();
    let after = eventually(|| {
        let now = instance.ranks[0].usage();
        let is_flat = now.threads <= before.threads
            && now.descriptors <= before.descriptors
            && now.mappings <= before.mappings
            && now.pinned_kib <= before.pinned_kib;
        if is_flat { Ok(now) } else { Err((before, now)) }
    });
    println!("{name}: from {before:?} to {after:?}");
    assert!(after.private_kib <= before.private_kib + SLACK_KIB, "the {name} rank has grown");
}

/// Two context ranks and two generation ranks all deal with each other. The second of each is killed in turn, in
/// the midst of a wave, and restarted on its port.
pub fn soak(link: &Link, count: u64) {
    let ports = [(); 2].map(|()| ClosedPort::reserve());
    let specs = [0, 1, 2, 3].map(|at| match at % 2 {
        0 => spec(link, AT_ONCE),
        _ => pinned(spec(link, AT_ONCE), &ports[at / 2]),
    });
    let mut ranks = Instance::start(specs.clone(), &Hosting::Processes);
    let waves = count.div_ceil(AT_ONCE);
    let period = (waves / 4).clamp(2, 10);
    let mut baseline = None;
    let mut totals = [0; 4];
    for wave in 0..waves {
        let ids = wave * AT_ONCE..(wave + 1) * AT_ONCE;
        let parties = |id: u64| [id as usize % 2, 2 + id as usize / 2 % 2];
        let victim = (wave % period == 1 && wave + 1 < waves).then_some(1 + 2 * (wave / period % 2) as usize);
        // Some cancels come too late, so twice as many are tried as the tenth that should take effect.
        let is_cancelled = |id: u64| id % 5 == 3;
        let is_doomed = |id: u64| victim.is_some_and(|victim| parties(id).contains(&victim));
        let contexts = [0, 1].map(|at| ranks[at].params());
        for (at, rank) in ranks.iter_mut().enumerate() {
            let ours = || ids.clone().filter(|&id| parties(id).contains(&at));
            let asked = ours().map(|id| contexts[parties(id)[0]].clone().with_id(id));
            tell(rank, if at < 2 { Offer(ours().collect()) } else { Receive(asked.collect()) });
            tell(
                rank,
                Cancel(ours().filter(|&id| is_cancelled(id) && (id / 20 % 4 == 0) == (at < 2)).collect()),
            );
        }
        if let Some(victim) = victim {
            ranks[0].views();
            ranks[victim].ranks[0].kill();
            totals[3] += 1;
        }
        for (at, rank) in ranks.iter_mut().enumerate().filter(|(at, _)| Some(*at) != victim) {
            // A router would give up the requests of a generation rank that has died.
            tell(rank, Cancel(ids.clone().filter(|&id| at < 2 && is_doomed(id)).collect()));
            tell(rank, Settle);
        }
        for (at, rank) in ranks.iter_mut().enumerate().filter(|(at, _)| Some(*at) != victim) {
            let ended = endings(rank, if at == 0 && victim.is_some() { 3 } else { 4 });
            assert!(ended.cancelled.iter().all(|&id| is_cancelled(id) || is_doomed(id)), "{ended:?}");
            assert!(
                ended.failed.iter().all(|(&id, error)| is_doomed(id) && error.kind() == ErrorKind::PeerLost),
                "{ended:?}"
            );
            let counts = [ended.completed, ended.cancelled.len(), ended.failed.len()];
            totals.iter_mut().zip(counts).filter(|_| at >= 2).for_each(|(total, count)| *total += count);
        }
        victim.inspect(|&victim| ranks[victim] = start(&specs[victim]));
        if victim.is_none() && wave >= waves / 4 {
            baseline.get_or_insert_with(|| [0, 2].map(|at| ranks[at].ranks[0].usage()));
        }
    }
    let [completed, cancelled, failed, restarts] = totals;
    println!(
        "{} {:?}: {completed} completed, {cancelled} cancelled, {failed} failed, {restarts} restarts",
        link.transport, link.path
    );
    assert!(restarts > 0 && cancelled > 0);
    let [context, generation] = baseline.expect("a wave without a restart");
    assert_flat("context", &mut ranks[0], context);
    assert_flat("generation", &mut ranks[2], generation);
    ranks.into_iter().for_each(Instance::stop);
}

pub fn cancelling_most_of_a_crowd_harms_no_survivor(link: &Link) {
    let [mut context, mut generation] =
        Instance::start([spec(link, CROWD), spec(link, CROWD)], &Hosting::Processes);
    exchange(&mut context, &mut generation, CROWD..CROWD + 1);
    let asked = requests(&context.params(), 0..CROWD);
    let doomed = (0..CROWD).filter(|id| id % 10 != 0);
    context.run(&Command::Burst(Offer((0..CROWD).collect())));
    // The sender starts on the first grants while the cancels are still on their way.
    context.ranks[0].freeze();
    generation.run(&Command::Burst(Receive(asked)));
    generation.run(&Command::Burst(Cancel(doomed.collect())));
    context.ranks[0].resume();
    tell(&mut generation, Settle);
    tell(&mut context, Settle);
    for ended in [endings(&mut generation, 1), endings(&mut context, 1)] {
        assert!(
            ended.failed.is_empty() && ended.cancelled.iter().all(|id| id % 10 != 0),
            "{:?}",
            ended.failed
        );
        assert_eq!(ended.completed as u64, CROWD.div_ceil(10));
    }
    assert_eq!(generation.run(&Command::Look)[0].links.len(), 1, "the link was closed");
    context.stop();
    generation.stop();
}

/// Half of them send and half receive; half are killed and half shut down. All use one port.
pub fn passing_peers_leave_nothing_behind(link: &Link, peers: u64) {
    let port = ClosedPort::reserve();
    let mut resident = start(&spec(link, 4));
    let passing = pinned(spec(link, 4), &port);
    let mut baseline = None;
    for number in 0..peers.max(8) {
        let mut peer = start(&passing);
        let ids = 4 * number..4 * number + 4;
        if number % 2 == 0 {
            exchange(&mut resident, &mut peer, ids)
        } else {
            exchange(&mut peer, &mut resident, ids)
        }
        if number / 2 % 2 == 0 {
            peer.ranks[0].kill()
        } else {
            peer.stop()
        }
        resident.until(&Command::Look, |view| view.links.is_empty());
        if number == 3 {
            baseline = Some(resident.ranks[0].usage());
        }
    }
    assert_flat("resident", &mut resident, baseline.unwrap());
    resident.stop();
}

/// A rank with the default rings of an eight-core host receives from 64 peers, or sends to them.
pub fn sixty_four_peers_fit_the_usual_limits(link: &Link) {
    const PEERS: u64 = 64;
    let spec = spec(link, PEERS).set("streams", 8).set("chunk_bytes", 2 << 20);
    for sends in [false, true] {
        let mut rank = start(&spec.clone().descriptor_limit(1024));
        let before = rank.ranks[0].usage();
        let began = Instant::now();
        let peers = Vec::from_iter((0..PEERS).map(|_| Engine::alone(&spec, None)));
        if sends {
            let params = rank.params();
            rank.run(&Command::Burst(Offer((0..PEERS).collect())));
            for (id, peer) in (0..).zip(&peers) {
                peer.fetch(&params.clone().with_id(id), Burst::tokens(id));
            }
        } else {
            let offers =
                Vec::from_iter((0..).zip(&peers).map(|(id, peer)| peer.offer(id, Burst::tokens(id))));
            for offer in &offers {
                rank.run(&Command::Burst(Receive(vec![offer.params().clone()])));
                within(offer).unwrap();
            }
        }
        let view = rank.run(&Command::Burst(Settle)).remove(0);
        assert_eq!((view.endings.completed as u64, view.fallbacks), (PEERS, 0));
        // On an emulated host, the first heavy links have been closed before the last are made.
        let may_have_closed = link.transport == "efa" && began.elapsed() > Duration::from_secs(20);
        assert!(view.links.len() as u64 == PEERS || may_have_closed, "{} links are left", view.links.len());
        let resident = |usage: Usage| usage.private_kib + usage.shared_kib;
        let added_mib = |after| resident(after).saturating_sub(resident(before)) >> 10;
        // NCCL's communicators and libfabric's heavy links are given back only after a rest.
        let rested = Instant::now() + Duration::from_secs(30);
        while added_mib(rank.ranks[0].usage()) >= 1024 && Instant::now() < rested {
            std::thread::sleep(Duration::from_secs(1));
        }
        let after = rank.ranks[0].usage();
        let added_mib = added_mib(after);
        let descriptors = after.descriptors - before.descriptors;
        let pinned_mib = after.pinned_kib >> 10;
        println!(
            "{}, sends {sends}: {added_mib} MiB, {pinned_mib} pinned, {descriptors} descriptors",
            link.transport
        );
        assert!(added_mib < 1024, "64 peers take {added_mib} MiB");
        drop(peers);
        rank.stop();
    }
}

/// Two ranks that both stay make and close one link after another.
pub fn closed_links_leave_nothing_behind(link: &Link, links: u64) {
    let [mut context, mut generation] = [(); 2].map(|()| start(&spec(link, 4)));
    let endpoint = context.params().ctx_info_endpoint.unwrap();
    let mut baseline = None;
    for number in 0..links {
        exchange(&mut context, &mut generation, number..number + 1);
        generation.run(&Command::Evict(endpoint.clone()));
        context.until(&Command::Look, |view| view.links.is_empty());
        if number == 7 {
            baseline = Some([&context, &generation].map(|side| side.ranks[0].usage()));
        }
    }
    let [context_before, generation_before] = baseline.expect("more than eight links");
    assert_flat("context", &mut context, context_before);
    assert_flat("generation", &mut generation, generation_before);
    context.stop();
    generation.stop();
}
