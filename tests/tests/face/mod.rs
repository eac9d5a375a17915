//! The blocking calls, and the agreement between ranks that lies under them.

mod agreement;
mod namesakes;
mod release;
mod retries;
mod scheduling;
mod synchronous;

use disagg_testkit::sim_transport::SimTransport;
use disagg_tests::{Hosting, Instance, Spec, View, models};

fn spec(topology: &str) -> Spec {
    Spec::new(&models::attention(4), topology)
}

fn start(context: Spec, generation: Spec) -> (Instance, Instance, SimTransport) {
    let sim = SimTransport::one_sided(0);
    let [context, generation] = Instance::start([context, generation], &Hosting::Threads(sim.clone()));
    (context, generation, sim)
}

/// Asserts what every rank has listed as completed, failed, cancelled and released.
#[track_caller]
fn assert_listed(views: &[View], expected: [&[u64]; 4]) {
    views.iter().for_each(|view| assert_eq!(view.listed(), expected));
}
