//! Both ends in this process. Two ranks share a GPU only under different `NCCL_HOSTID`s, and NCCL reads that once.
//! So each end has a copy of the library, which is first used under its own.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::{env, fs};

use disagg_core::session::Path;
use disagg_core::staging::RingShape;
use disagg_core::{ErrorKind, Result};
use disagg_memory::{Device, Region};
use disagg_testkit::conformance::{self, Allocator};
use disagg_tests::{assert_error, eventually, within};
use disagg_transport::native::{Library, LibraryName};
use disagg_transport::{Inlet, LinkSetup, Outlet, Payload, Profile, Relay, Transport, async_trait};
use disagg_transport_nccl::Nccl;
use tokio::runtime::Runtime;
use tokio::sync::{Mutex, MutexGuard};

use crate::gpu_with_nccl;
use crate::loading::process_state;

const GPU: Device = Device::Cuda(0);
const RING: RingShape = RingShape::new(1, 1, 16 << 20);

struct TwoHosts {
    ends: [Nccl; 2],
    /// The tests count the process's threads, so they take turns.
    _turn: MutexGuard<'static, ()>,
}

impl TwoHosts {
    fn new(bounds: [usize; 2]) -> Option<Self> {
        static COPIES: OnceLock<[PathBuf; 2]> = OnceLock::new();
        static TURN: Mutex<()> = Mutex::const_new(());
        gpu_with_nccl()?;
        let turn = TURN.blocking_lock();
        let copies = COPIES.get_or_init(|| ["sender", "receiver"].map(copy_for_host));
        let end =
            |end: usize| Nccl::default().library(Some(copies[end].clone())).max_communicators(bounds[end]);
        Some(Self { ends: [0, 1].map(end), _turn: turn })
    }

    fn link(&self, runtime: &Runtime) -> Link {
        let (here, there) = Relay::pair();
        let setup = setup();
        let ends = runtime
            .block_on(async { tokio::try_join!(self.outlet(&setup, here), self.inlet(&setup, there)) });
        let (outlet, inlet) = ends.unwrap();
        Link { outlet, inlet }
    }
}

#[async_trait]
impl Transport for TwoHosts {
    fn name(&self) -> &str {
        "nccl"
    }

    async fn outlet(&self, setup: &LinkSetup, relay: Relay) -> Result<Box<dyn Outlet>> {
        self.ends[0].outlet(setup, relay).await
    }

    async fn inlet(&self, setup: &LinkSetup, relay: Relay) -> Result<Box<dyn Inlet>> {
        self.ends[1].inlet(setup, relay).await
    }
}

/// The file is gone on return, but the loader still knows its path.
fn copy_for_host(host: &str) -> PathBuf {
    type CommInitAll = unsafe extern "C" fn(*mut usize, i32, *const i32) -> i32;
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let original = maps.split_whitespace().find(|word| word.contains("/libnccl.so")).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let copy = folder.path().join(host);
    let mut comm = 0;
    fs::copy(original, &copy).unwrap();
    let _entered = GPU.enter().unwrap();
    // SAFETY: no other thread is in NCCL, or in other C code that reads the environment. The file is NCCL, the
    // signatures are those of `nccl.h`, and the pointers are valid.
    unsafe {
        let nccl = Library::load(LibraryName { file: "libnccl.so.2", remedy: "" }, Some(&copy)).unwrap();
        env::set_var("NCCL_HOSTID", host);
        assert_eq!(nccl.function::<CommInitAll>(c"ncclCommInitAll").unwrap()(&mut comm, 1, &0), 0);
        assert_eq!(nccl.function::<unsafe extern "C" fn(usize) -> i32>(c"ncclCommDestroy").unwrap()(comm), 0);
        env::remove_var("NCCL_HOSTID");
    }
    copy
}

fn setup() -> LinkSetup {
    LinkSetup::new([Region::allocate(GPU, 1).unwrap()].into(), GPU, RING)
}

struct Link {
    outlet: Box<dyn Outlet>,
    inlet: Box<dyn Inlet>,
}

impl Link {
    fn carry(&self, byte: u8) {
        let slot = |profile: &Profile| profile.staging.as_ref().unwrap().0.region().clone();
        let [from, to] = [self.outlet.profile(), self.inlet.profile()].map(slot).map(Payload::in_slot);
        from.slot().fill(byte).unwrap();
        within(async { tokio::try_join!(self.outlet.send(0, &from), self.inlet.receive(0, &to)) }).unwrap();
        let mut bytes = vec![0; RING.slot_bytes as usize];
        to.slot().read(0, &mut bytes).unwrap();
        assert!(bytes.iter().all(|&found| found == byte));
    }
}

fn entries(folder: &str) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).unwrap().flatten().map(|entry| entry.path())
}

/// Each end of a communicator has one thread of this name, until NCCL has freed it.
#[track_caller]
fn expect_ends(count: usize) {
    eventually(|| {
        let names = entries("/proc/self/task").filter_map(|task| fs::read_to_string(task.join("comm")).ok());
        let found = names.filter(|name| name == "disagg-nccl-end\n").count();
        (found == count).then_some(()).ok_or(found)
    });
}

#[test]
fn gpu_memory_is_staged_on_the_gpu() {
    let Some(hosts) = TwoHosts::new([32; 2]) else { return };
    let facts = conformance::run(Arc::new(hosts), Allocator::CudaMalloc);
    assert_eq!((facts.direct, facts.staged), (None, Path::Staged));
}

#[test]
fn an_evicted_communicator_is_freed_on_the_gpu_and_made_again() {
    let Some(hosts) = TwoHosts::new([32, 0]) else { return };
    let runtime = Runtime::new().unwrap();
    let before = process_state();
    let link = hosts.link(&runtime);
    let descriptors_after = |byte| {
        link.carry(byte);
        expect_ends(0);
        entries("/proc/self/fd").count()
    };
    let first = descriptors_after(1);
    assert!(descriptors_after(2).min(descriptors_after(3)) <= first);
    assert_eq!(process_state(), before);
}

#[test]
fn an_end_whose_peer_never_joins_lets_go_of_the_gpu() {
    let Some(hosts) = TwoHosts::new([32; 2]) else { return };
    let runtime = Runtime::new().unwrap();
    let setup = setup();
    expect_ends(0);
    let (here, mut there) = Relay::pair();
    let abandon = async move {
        for _step in ["whether it has RDMA", "its hello"] {
            let message = there.receive_bytes().await.unwrap();
            there.send_bytes(message).unwrap();
        }
        there.receive_bytes().await.unwrap();
        tokio::task::spawn_blocking(|| expect_ends(1)).await.unwrap();
        // Nothing shows that NCCL has begun to wait for the peer.
        tokio::time::sleep(std::time::Duration::from_millis(300)).await;
    };
    let (outlet, ()) = runtime.block_on(async { tokio::join!(hosts.outlet(&setup, here), abandon) });
    assert_eq!(outlet.err().unwrap().kind(), ErrorKind::PeerLost);
    expect_ends(0);
    hosts.link(&runtime).carry(1);
}

#[test]
fn two_ranks_of_one_host_on_one_gpu_fail_in_the_handshake() {
    let Some(hosts) = TwoHosts::new([32; 2]) else { return };
    let nccl = &hosts.ends[0];
    let setup = setup();
    let (here, there) = Relay::pair();
    let ends = within(async { tokio::try_join!(nccl.outlet(&setup, here), nccl.inlet(&setup, there)) });
    assert_error(&ends.err().unwrap(), ErrorKind::Device, &["NCCL_HOSTID"]);
    expect_ends(0);
}
