//! Data connections that die or are reset, while the control connection lives.

use std::net::{Shutdown, SocketAddr, TcpStream};

use disagg_testkit::oracle::MARKER;
use disagg_testkit::present;
use disagg_tests::Command::*;
use disagg_tests::{Hosting, Instance, Part, Workflow, concurrently, eventually};
use socket2::{SockFilter, SockRef};

use super::Link;
use super::scenarios::{SILENCE, Scenario, TOKENS, carry_on, spec, traffic};

/// The program `return 0` of a socket's filter.
const DROP_EVERYTHING: SockFilter = SockFilter::new(6, 0, 0, 0);

/// Two ranks that have moved requests, and copies of the receiver's data sockets.
struct Pair {
    context: Instance,
    generation: Instance,
    data: Vec<TcpStream>,
    /// The local ends of the connections that the receiver has inherited from the C libraries of other tests.
    inherited: Vec<SocketAddr>,
}

impl Link<'_> {
    /// For a link whose data goes over TCP.
    pub(super) fn check_data_paths(&self) {
        let scenarios: [(&str, Scenario); 4] = [
            ("dead in a request", a_dead_path_is_replaced_and_its_request_completes),
            (
                "one stream dead while idle",
                one_dead_stream_of_an_idle_link_is_found_before_a_request_meets_it,
            ),
            ("reset while idle", a_reset_of_an_idle_link_is_mended_before_the_next_request),
            ("reset in a request", a_reset_path_is_replaced_and_its_request_completes),
        ];
        concurrently(scenarios, |(name, scenario)| self.run(name, || scenario(self)));
    }
}

impl Pair {
    /// Only the side that is named has a deadline short enough to pass.
    fn start(link: &Link, impatient: Option<usize>) -> Option<Self> {
        let mut specs = [spec(link, "tp1"), spec(link, "tp1")];
        if let Some(side) = impatient {
            specs[side] = specs[side].clone().set("transfer_timeout_ms", 4 * SILENCE.as_millis());
        }
        let [mut context, mut generation] = Instance::start(specs, &Hosting::Processes);
        let inherited = present("pidfd", generation.ranks[0].connections())?;
        let inherited = inherited.into_iter().filter_map(|socket| socket.local_addr().ok()).collect();
        traffic().run(Workflow::ContextFirst, &mut context, &mut generation);
        generation.run(&Wipe(MARKER));
        let mut pair = Self { context, generation, data: Vec::new(), inherited };
        pair.data = pair.data_sockets()?;
        assert!(pair.data.len() >= 2, "{:?}", pair.data);
        Some(pair)
    }

    /// Those that are connected.
    fn data_sockets(&mut self) -> Option<Vec<TcpStream>> {
        let endpoint: SocketAddr = self.context.params().ctx_info_endpoint.unwrap().parse().unwrap();
        let mut sockets = present("pidfd", self.generation.ranks[0].connections())?;
        sockets.retain(|socket| socket.local_addr().is_ok_and(|ours| !self.inherited.contains(&ours)));
        // The control connection is the one to the rank's port on which the receiver sends, and so wants no delay.
        sockets.retain(|socket| {
            socket.peer_addr().is_ok_and(|peer| peer != endpoint || !socket.nodelay().unwrap())
        });
        Some(sockets)
    }

    fn silence(&mut self, count: usize) {
        for socket in self.data.drain(..).take(count) {
            SockRef::from(&socket).attach_filter(&[DROP_EVERYTHING]).unwrap();
        }
    }

    fn reset(&mut self) {
        for socket in self.data.drain(..) {
            rustix::net::connect_unspec(&socket).unwrap();
            // A reset that arrives also leaves a socket readable. This call does that, and then fails.
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    /// Request 1 must succeed on both sides, with the right bytes.
    fn complete(mut self) {
        let views = [
            self.generation.wait_for_release(GenerationStatus, 1).remove(0),
            self.context.wait_for_release(ContextStatus, 1).remove(0),
        ];
        for view in views {
            assert!(view.completed.contains(&1), "{:?}", view.requests[&1].error);
        }
        carry_on(self.context, self.generation);
    }

    fn wait_until_closed(&mut self) {
        for side in [&mut self.context, &mut self.generation] {
            side.until(&Look, |view| view.links.is_empty());
        }
    }
}

fn a_dead_path_is_replaced_and_its_request_completes(link: &Link) {
    concurrently([0, 1], |impatient| {
        let Some(mut pair) = Pair::start(link, Some(impatient)) else { return };
        pair.context.admit(&mut pair.generation, 1, TOKENS);
        pair.context.run(&Prefill(1, Part::ALL));
        pair.silence(usize::MAX);
        pair.generation.run(&Receive(1));
        pair.complete();
    });
}

fn one_dead_stream_of_an_idle_link_is_found_before_a_request_meets_it(link: &Link) {
    let Some(mut pair) = Pair::start(link, Some(0)) else { return };
    pair.silence(1);
    pair.wait_until_closed();
    carry_on(pair.context, pair.generation);
}

fn a_reset_of_an_idle_link_is_mended_before_the_next_request(link: &Link) {
    let Some(mut pair) = Pair::start(link, None) else { return };
    let connections = pair.data.len();
    pair.reset();
    // libfabric tells us nothing. The next probe makes it connect again, or else fails and closes the link.
    let has_reconnected = link.transport == "efa"
        && eventually(|| {
            let is_closed = pair.generation.run(&Look)[0].links.is_empty();
            let found = pair.data_sockets().unwrap().len();
            if is_closed || found == connections { Ok(!is_closed) } else { Err(found) }
        });
    if !has_reconnected {
        pair.wait_until_closed();
    }
    carry_on(pair.context, pair.generation);
}

fn a_reset_path_is_replaced_and_its_request_completes(link: &Link) {
    let Some(mut pair) = Pair::start(link, Some(0)) else { return };
    pair.context.admit(&mut pair.generation, 1, TOKENS);
    pair.context.run(&Prefill(1, Part::FIRST_LAYER));
    pair.generation.run(&Receive(1));
    pair.generation.wait_for_first_bytes();
    pair.data.iter().for_each(|socket| SockRef::from(socket).attach_filter(&[DROP_EVERYTHING]).unwrap());
    pair.context.run(&Prefill(1, Part::OTHER_LAYERS));
    pair.reset();
    pair.complete();
}
