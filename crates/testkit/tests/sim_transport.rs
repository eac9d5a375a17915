//! The simulated transport conforms, and obeys its handle.

use std::sync::Arc;
use std::time::Duration;

use disagg_core::planner::{Address, Run};
use disagg_core::session::Path;
use disagg_core::staging::RingShape;
use disagg_core::{ErrorKind, error};
use disagg_memory::{Device, Region};
use disagg_testkit::conformance::{self, Allocator};
use disagg_testkit::sim_transport::SimTransport;
use disagg_testkit::{gpu, oracle};
use disagg_transport::{Inlet, LinkSetup, Outlet, Relay, Transport};

const RUN: [Run; 1] = [Run { from: START, to: START, len: 4 }];
const START: Address = Address { region: 0, offset: 0 };

fn conforms(transport: SimTransport, allocator: Allocator, direct: Option<Path>) {
    if !allocator.device().is_gpu() || gpu().is_some() {
        let facts = conformance::run(Arc::new(transport), allocator);
        assert_eq!((facts.direct, facts.staged), (direct, Path::Staged));
    }
}

#[test]
fn one_sided_mode_conforms_on_the_host() {
    conforms(SimTransport::one_sided(1), Allocator::Heap, Some(Path::Direct));
}

#[test]
fn two_sided_mode_conforms_on_the_host() {
    conforms(SimTransport::two_sided(2), Allocator::Heap, None);
}

#[test]
fn one_sided_mode_conforms_on_a_gpu() {
    conforms(SimTransport::one_sided(3), Allocator::CudaMalloc, Some(Path::Direct));
}

#[test]
fn two_sided_mode_conforms_on_a_gpu() {
    conforms(SimTransport::two_sided(4), Allocator::CudaMalloc, None);
}

/// A link from four ones to four zeros, and the receiver's pools.
async fn link(sim: &SimTransport) -> (Box<dyn Outlet>, Box<dyn Inlet>, Arc<[Region]>) {
    let [from, to] = [1, 0].map(|byte| {
        let region = Region::allocate_private(4).unwrap();
        region.fill(byte).unwrap();
        LinkSetup::new([region].into(), Device::Host, RingShape::new(1, 1, 64))
    });
    let (here, there) = Relay::pair();
    let (outlet, inlet) = tokio::try_join!(sim.outlet(&from, here), sim.inlet(&to, there)).unwrap();
    (outlet, inlet, to.pools)
}

async fn in_time<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(30), future).await.unwrap()
}

#[tokio::test]
async fn a_held_write_lands_when_it_is_released() {
    let sim = SimTransport::one_sided(0);
    let (outlet, _inlet, pools) = in_time(link(&sim)).await;
    sim.hold();
    let release = async {
        sim.holding().await;
        assert_eq!((oracle::read(&pools), sim.operations()), (vec![vec![0; 4]], 0));
        sim.release();
    };
    in_time(async { tokio::join!(outlet.write(&RUN), release) }).await.0.unwrap();
    assert_eq!((oracle::read(&pools), sim.operations()), (vec![vec![1; 4]], 1));
}

#[tokio::test]
async fn a_held_write_fails_behind_the_fence() {
    let sim = SimTransport::one_sided(0);
    let (outlet, inlet, pools) = in_time(link(&sim)).await;
    sim.hold();
    let fence = async {
        sim.holding().await;
        inlet.fence().await;
        sim.release();
    };
    let (written, ()) = in_time(async { tokio::join!(outlet.write(&RUN), fence) }).await;
    assert_eq!(written.unwrap_err().kind(), ErrorKind::PeerLost);
    assert_eq!(oracle::read(&pools), [[0; 4]]);
}

#[tokio::test]
async fn an_injected_error_breaks_one_link() {
    let sim = SimTransport::one_sided(0);
    let (outlet, _inlet, pools) = in_time(link(&sim)).await;
    sim.fail_next(1, error!(Device, "the cable is out"));
    assert_eq!(in_time(outlet.write(&RUN)).await, Err(error!(Device, "the cable is out")));
    assert_eq!(oracle::read(&pools), [[0; 4]]);
    assert!(in_time(outlet.write(&RUN)).await.is_err());
    let (next, _inlet, _) = in_time(link(&sim)).await;
    in_time(next.write(&RUN)).await.unwrap();
}
