//! What every link must do between real processes. Each transport lists its links in a file of its own.

mod addresses;
mod built_in;
mod data_paths;
mod efa;
mod endurance;
mod healing;
mod nccl;
mod scenarios;
mod stalls;
mod ucx;
mod verbs;

use disagg_testkit::present;
use disagg_tests::{Network, Spec, for_case};
use disagg_transceiver::Path;

/// One way in which two ranks are connected, and what it promises.
struct Link<'a> {
    /// Gives a spec this link's transport, memory, settings and variables.
    configure: &'a (dyn Fn(Spec) -> Spec + Sync),
    transport: &'a str,
    /// Part of what the sender must report.
    lanes: &'a str,
    /// Its fastest.
    path: Path,
    fence: Fence,
}

/// When the pages that a frozen sender was granted return.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Fence {
    /// As soon as it is found silent.
    CutsOff,
    /// Once it has resumed or exited.
    WaitsForSender,
}

impl Link<'_> {
    /// With `DISAGG_TEST_SOAK`, a number of requests, it runs the tests of endurance instead.
    fn check(&self) {
        match std::env::var("DISAGG_TEST_SOAK") {
            Ok(requests) => self.endure(requests.parse().expect("a number of requests")),
            Err(_) => scenarios::ALL.iter().for_each(|(name, scenario)| self.run(name, || scenario(self))),
        }
    }

    fn endure(&self, requests: u64) {
        self.run("a soak", || endurance::soak(self, requests));
        self.run("a mass cancel", || endurance::cancelling_most_of_a_crowd_harms_no_survivor(self));
        self.run("passing peers", || endurance::passing_peers_leave_nothing_behind(self, requests / 100));
        self.run("closed links", || {
            endurance::closed_links_leave_nothing_behind(self, (requests / 100).max(16))
        });
    }

    fn check_many_peers(&self) {
        self.run("many peers", || endurance::sixty_four_peers_fit_the_usual_limits(self));
    }

    /// For a link that can cross between hosts.
    fn check_partition(&self) {
        let Some(network) = present("netns", Network::new()) else { return };
        self.run("a partition", || scenarios::a_partition_ends_like_a_stall_and_heals(self, &network));
    }

    fn run(&self, name: &str, scenario: impl FnOnce()) {
        for_case((name, self.transport, self.lanes, self.path), scenario);
    }
}
