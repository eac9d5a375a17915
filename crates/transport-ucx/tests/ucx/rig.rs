//! One link whose receiver runs only when a test lets it, and whose relay a test can hold up.

use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use disagg_core::Result;
use disagg_core::planner::Run;
use disagg_core::staging::RingShape;
use disagg_memory::{Device, Region};
use disagg_testkit::present;
use disagg_transport::{Inlet, LinkSetup, Outlet, Relay, Transport};
use disagg_transport_ucx::Ucx;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::watch;
use tokio::task::JoinHandle;

/// More than sockets and queues hold.
pub const POOL_BYTES: u64 = 64 << 20;
pub const RING: RingShape = RingShape::new(2, 2, 1 << 20);
pub const SENT: u8 = 0x5e;
const TIMEOUT: Duration = Duration::from_secs(30);

pub struct Rig {
    pub setups: [LinkSetup; 2],
    /// Whether relays pass their messages on.
    pub relaying: watch::Sender<bool>,
    ucx: Arc<Ucx>,
    sender: Runtime,
    receiver: Runtime,
}

impl Rig {
    pub fn new(transports: &str) -> Option<Self> {
        let ucx = Arc::new(Ucx::default().transports(transports));
        present("ucx", ucx.probe(Device::Host))?;
        let setups = [SENT, 0].map(|byte| {
            let pool = Region::allocate_private(POOL_BYTES).unwrap();
            pool.fill(byte).unwrap();
            LinkSetup::new([pool].into(), Device::Host, RING)
        });
        let sender = Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
        let receiver = Builder::new_current_thread().enable_all().build().unwrap();
        Some(Self { setups, relaying: watch::Sender::new(true), ucx, sender, receiver })
    }

    pub fn connect(&self) -> Result<(Arc<dyn Outlet>, Box<dyn Inlet>)> {
        let (here, mut near) = Relay::pair();
        let (there, mut far) = Relay::pair();
        let mut relaying = self.relaying.subscribe();
        self.sender.spawn(async move {
            loop {
                let (bytes, to) = tokio::select! {
                    bytes = near.receive_bytes() => (bytes, &far),
                    bytes = far.receive_bytes() => (bytes, &near),
                };
                let _ = relaying.wait_for(|&open| open).await;
                let Some(Ok(())) = bytes.map(|bytes| to.send_bytes(bytes)) else { return };
            }
        });
        let ucx = self.ucx.clone();
        let setup = self.setups[0].clone();
        let outlet = self.sender.spawn(async move { ucx.outlet(&setup, here).await });
        let (outlet, inlet) =
            self.wait(async { tokio::join!(outlet, self.ucx.inlet(&self.setups[1], there)) });
        let inlet = inlet?;
        Ok((outlet.unwrap()?.into(), inlet))
    }

    /// The receiver's pool.
    pub fn pool(&self) -> &Region {
        &self.setups[1].pools[0]
    }

    /// Starts to write all of it.
    pub fn write(&self, outlet: &Arc<dyn Outlet>) -> JoinHandle<Result<()>> {
        self.write_first(outlet, POOL_BYTES)
    }

    pub fn write_first(&self, outlet: &Arc<dyn Outlet>, len: u64) -> JoinHandle<Result<()>> {
        let outlet = outlet.clone();
        self.sender.spawn(async move { outlet.write(&[Run { len, ..Run::default() }]).await })
    }

    pub fn without_receiver<T>(&self, future: impl Future<Output = T>) -> T {
        self.sender.block_on(async { tokio::time::timeout(TIMEOUT, future).await }).expect("it timed out")
    }

    /// Runs the receiver meanwhile.
    pub fn wait<T>(&self, future: impl Future<Output = T>) -> T {
        self.within(TIMEOUT, future).expect("it timed out")
    }

    pub fn within<T>(&self, limit: Duration, future: impl Future<Output = T>) -> Option<T> {
        self.receiver.block_on(async { tokio::time::timeout(limit, future).await.ok() })
    }

    /// Looks between each two steps of the receiver.
    #[track_caller]
    pub fn until(&self, mut condition: impl FnMut() -> bool) {
        let start = Instant::now();
        while !condition() {
            assert!(start.elapsed() < TIMEOUT, "it timed out");
            self.wait(tokio::task::yield_now());
        }
    }
}

pub fn count(region: &Region, byte: u8) -> u64 {
    let mut bytes = vec![0; region.len() as usize];
    region.read(0, &mut bytes).unwrap();
    bytes.iter().filter(|&&found| found == byte).count() as u64
}

/// Runs the calling test again in a process of its own, which has these variables and calls `test`.
pub fn alone(variables: &[(&str, &str)], test: impl FnOnce()) {
    if std::env::var_os("DISAGG_TEST_ALONE").is_some() {
        return test();
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["--exact", std::thread::current().name().unwrap()]).env("DISAGG_TEST_ALONE", "1");
    let output =
        child.envs(variables.iter().copied()).stderr(std::process::Stdio::inherit()).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains(" 1 passed"), "{report}");
}

/// In peer-error mode, puts take `cma` only where a user asks for it, and only from UCX 1.16 on.
pub fn with_cma(test: impl FnOnce()) {
    alone(&[("UCX_CMA_MEMORY_INVALIDATE", "y")], || {
        let Some(found) = present("ucx", Ucx::default().probe(Device::Host)) else { return };
        let is_old = ["1.14.", "1.15."].iter().any(|version| found.contains(version));
        if present("cma", if is_old { Err("this UCX puts nothing by cma") } else { Ok(()) }).is_some() {
            test();
        }
    });
}
