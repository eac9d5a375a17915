//! A link without its pipeline, whose ends run only when a test lets them.

use std::sync::Arc;
use std::time::Duration;

use disagg_core::Result;
use disagg_core::planner::{Address, Run};
use disagg_core::staging::RingShape;
use disagg_memory::{Device, Region};
use disagg_transport::{Inlet, LinkSetup, Outlet, Relay, Transport};
use disagg_transport_efa::Efa;
use tokio::runtime::{Builder, Runtime};

pub const RING: RingShape = RingShape::new(1, 1, 4096);
const TIMEOUT: Duration = Duration::from_secs(30);

pub fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

pub fn wait<T>(runtime: &Runtime, future: impl Future<Output = T>) -> T {
    runtime.block_on(async { tokio::time::timeout(TIMEOUT, future).await }).expect("it took too long")
}

/// One pool of zeros, which takes room only where it is touched.
pub fn setup(bytes: u64, ring: RingShape) -> LinkSetup {
    LinkSetup::new(Arc::new([Region::allocate_private(bytes).unwrap()]), Device::Host, ring)
}

pub async fn connect(efas: [&Efa; 2], setups: &[LinkSetup; 2]) -> Result<(Box<dyn Outlet>, Box<dyn Inlet>)> {
    let (here, there) = Relay::pair();
    tokio::try_join!(efas[0].outlet(&setups[0], here), efas[1].inlet(&setups[1], there))
}

pub fn run(from: u64, to: u64, len: u64) -> Run {
    Run { from: Address { region: 0, offset: from }, to: Address { region: 0, offset: to }, len }
}

pub fn read(region: &Region, offset: u64, len: u64) -> Vec<u8> {
    let mut bytes = vec![0; len as usize];
    region.read(offset, &mut bytes).unwrap();
    bytes
}

/// Writes random bytes, and finds them between untouched neighbours as soon as the write returns.
pub async fn check_write(outlet: &dyn Outlet, [from, to]: &[LinkSetup; 2], run: Run) {
    let mut bytes = vec![0; run.len as usize];
    fastrand::fill(&mut bytes);
    from.pools[0].write(run.from.offset, &bytes).unwrap();
    outlet.write(&[run]).await.unwrap();
    assert!(read(&to.pools[0], run.to.offset - 1, run.len + 2) == [&[0], &bytes[..], &[0]].concat());
}

/// Waits for what other threads do, and nothing announces.
pub async fn until(condition: impl Fn() -> bool) {
    while !condition() {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}
