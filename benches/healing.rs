//! What a reset of a link's data connections costs the request that is on it, between two network namespaces.
//!
//! Requests with and without a reset take turns. It needs root.

use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use disagg_testkit::present;
use disagg_tests::{Engine, Network, Spec, aux, connections_of, within};
use disagg_transceiver::{DType, KvSlice, Model, Pages};

/// 256 MiB.
const TOKENS: u32 = 2048;
const ROUNDS: u64 = 21;

fn main() {
    let Some(network) = present("netns", Network::new()) else { return };
    let model = Model::attention(32, 8, 128, DType::Bf16).unwrap();
    let spec = Spec::new(&model, "tp1").over("tcp").block_tokens(32).capacity_tokens(TOKENS);
    let start = |host| {
        let spec = network.place(host, spec.clone().set("streams", 2).set("chunk_bytes", 2 << 20));
        let start_there = || {
            network.move_thread_to(host);
            Engine::alone(&spec, None)
        };
        std::thread::scope(|scope| scope.spawn(start_there).join().unwrap())
    };
    let context = start(0);
    let source = context.prefill(0, TOKENS).pages;
    let rounds = if std::env::args().any(|argument| argument == "--bench") { ROUNDS } else { 1 };
    let mut plain = Vec::new();
    let mut reset = Vec::new();
    for round in 0..rounds {
        // A rank spaces out its links to a peer whose links keep breaking, so each round has a new rank.
        let generation = start(1);
        let pair = Pair { context: &context, generation: &generation, source: &source };
        pair.time(3 * round, None);
        let undisturbed = pair.time(3 * round + 1, None);
        plain.push(undisturbed);
        reset.push(pair.time(3 * round + 2, Some(undisturbed / 2)));
    }
    let mut costs =
        Vec::from_iter(reset.iter().zip(&plain).map(|(reset, plain)| reset.saturating_sub(*plain)));
    for times in [&mut plain, &mut reset, &mut costs] {
        times.sort();
    }
    let median = |times: &[Duration]| times[times.len() / 2];
    println!(
        "256 MiB: {:.1?} undisturbed, {:.1?} with a reset half way. It costs {:.1?} (median), and at most {:.1?}.",
        median(&plain),
        median(&reset),
        median(&costs),
        costs[costs.len() - 1]
    );
}

struct Pair<'a> {
    context: &'a Engine,
    generation: &'a Engine,
    source: &'a Pages,
}

impl Pair<'_> {
    /// Moves the source, checks its bytes, and gives how long it took to arrive.
    fn time(&self, id: u64, reset_after: Option<Duration>) -> Duration {
        let sender = self.context.transceiver();
        let tx = sender.send(&sender.params().with_id(id), self.source).unwrap();
        tx.send(KvSlice::all()).unwrap();
        tx.finish(aux(id));
        self.generation.wipe(disagg_testkit::oracle::MARKER);
        let request = self.generation.allocate(0, TOKENS);
        let data = self.data_connections();
        let start = Instant::now();
        let rx = self.generation.transceiver().receive(tx.params(), request.pages.clone()).unwrap();
        if let Some(pause) = reset_after {
            std::thread::sleep(pause);
            assert!(!rx.status().state.is_final() && !data.is_empty(), "there was nothing to reset");
            data.iter().for_each(|connection| rustix::net::connect_unspec(connection).unwrap());
        }
        drop(data);
        within(rx).unwrap();
        let took = start.elapsed();
        within(&tx).unwrap();
        self.generation.check(&[request]).unwrap();
        took
    }

    /// The receiver's. It sends on its control connection, which therefore wants no delay.
    fn data_connections(&self) -> Vec<TcpStream> {
        let endpoint: SocketAddr =
            self.context.transceiver().params().ctx_info_endpoint.unwrap().parse().unwrap();
        let mut connections = connections_of(std::process::id()).unwrap();
        connections.retain(|found| {
            found.peer_addr().is_ok_and(|peer| peer == endpoint) && !found.nodelay().unwrap()
        });
        connections
    }
}
