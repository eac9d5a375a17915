//! The awaitable sessions on their own: either order of arrival, and both directions at once.

use disagg_core::planner::Area;
use disagg_testkit::oracle::MARKER;
use disagg_testkit::sim_transport::SimTransport;
use disagg_tests::{Engine, Spec, aux, engines, eventually, for_case, models, within};
use disagg_transceiver::{KvSlice, Model, Path, SessionState};

/// Those of TensorRT-LLM's session-level tests.
pub const ATTENTION_PAIRS: &str =
    "tp1 tp1>pp2 pp2>tp1 pp2 pp2>tp2 tp2>pp2 tp4>tp2pp2 pp4>tp2pp2 dp2 dp2>pp2 pp4>dp2pp2";
pub const MLA_PAIRS: &str = "tp2>dp2 dp2>tp2";

const PROMPT: u32 = 45;

fn last_group(ranks: &[Engine]) -> Vec<&Engine> {
    ranks.iter().filter(|rank| Some(rank.dp_rank()) == ranks.last().map(Engine::dp_rank)).collect()
}

fn transfer(id: u64, context: &[&Engine], generation: &[&Engine], sender_leads: bool) {
    let mut params = context[0].transceiver().params().with_id(id);
    params.ctx_dp_rank = Some(context[0].dp_rank());
    let offer = || Vec::from_iter(context.iter().map(|rank| rank.offer(id, PROMPT)));
    let early = sender_leads.then(offer);
    let requests: Vec<_> = generation.iter().map(|rank| rank.allocate(id, PROMPT)).collect();
    let mut receiving = Vec::new();
    for (rank, request) in generation.iter().zip(&requests) {
        rank.wipe(MARKER);
        receiving.push(rank.transceiver().receive(&params, request.pages.clone()).unwrap());
    }
    let sending = early.unwrap_or_else(|| {
        receiving.iter().for_each(|session| within(session.reached(SessionState::Ready)).unwrap());
        for rank in context {
            eventually(|| (rank.transceiver().census().unoffered == 1).then_some(()).ok_or("no claim"));
        }
        offer()
    });
    for ((rank, request), session) in generation.iter().zip(requests).zip(receiving) {
        assert_eq!(within(session).unwrap().aux, aux(id));
        rank.check(&[request]).unwrap();
    }
    sending.iter().for_each(|session| within(session).unwrap());
}

fn verify(model: &Model, pairs: &str) {
    for (seed, pair) in (0..).zip(pairs.split(' ')) {
        let sim = SimTransport::one_sided(seed);
        let topologies = pair.split_once('>').unwrap_or((pair, pair));
        let [context, generation] =
            <[_; 2]>::from(topologies).map(|topology| engines(&Spec::new(model, topology), Some(&sim)));
        for (id, sender_leads) in [(1, true), (2, false)] {
            for_case((pair, sender_leads), || {
                transfer(id, &last_group(&context), &last_group(&generation), sender_leads)
            });
        }
        context.iter().chain(&generation).for_each(Engine::wait_until_idle);
    }
}

#[test]
fn the_sides_may_arrive_in_either_order() {
    verify(&models::attention(4), ATTENTION_PAIRS);
    verify(&models::mla(4), MLA_PAIRS);
}

#[test]
fn windows_of_any_length_arrive_in_either_order() {
    for case @ (windows, sinks) in [(&[1][..], 0), (&[8], 0), (&[PROMPT], 0), (&[256, 24], 0), (&[13, 24], 9)]
    {
        for_case(case, || verify(&models::windowed(&models::attention(4), windows, sinks), "tp1 tp2>pp2"));
    }
}

#[test]
fn one_transceiver_sends_and_receives_at_once() {
    for (transport, path) in [("local", Path::Mapped), ("tcp", Path::Staged)] {
        let peers = [(); 2].map(|()| Engine::alone(&Spec::new(&models::wide(), "tp1").over(transport), None));
        let mut open = Vec::new();
        for (id, from, to) in [(1, &peers[0], &peers[1]), (2, &peers[1], &peers[0])] {
            let source = from.allocate(id, 80);
            let destination = to.allocate(id, 80);
            let tx =
                from.transceiver().send(&from.transceiver().params().with_id(id), &source.pages).unwrap();
            let rx = to.transceiver().receive(tx.params(), destination.pages.clone()).unwrap();
            from.compute(&source, &Area::ALL);
            tx.send(KvSlice::chunk(0..40)).unwrap();
            within(rx.reached(SessionState::Transferring)).unwrap();
            open.push((source, destination, tx, rx));
        }
        for (source, _, tx, _) in &open {
            tx.send(KvSlice::chunk(40..80)).unwrap();
            tx.finish(aux(source.id));
        }
        for (source, _, tx, rx) in &open {
            assert_eq!(within(rx.received()).unwrap().aux, aux(source.id));
            within(tx).unwrap();
            assert_eq!(
                (rx.status().path, rx.status().bytes),
                (Some(path), 80 * models::wide().bytes_per_token())
            );
        }
        peers[0].check(&[open[0].0.clone(), open[1].1.clone()]).unwrap();
        peers[1].check(&[open[1].0.clone(), open[0].1.clone()]).unwrap();
        drop(open);
        peers.iter().for_each(Engine::wait_until_idle);
    }
}
