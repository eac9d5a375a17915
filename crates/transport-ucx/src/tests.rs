//! What only a GPU or a card would bring about, forced on host lanes.

use std::sync::OnceLock;

use disagg_core::staging::RingShape;
use disagg_core::{ErrorKind, error};
use disagg_memory::Region;
use disagg_testkit::present;

use super::*;
use crate::active_message::Targets;
use crate::connection::Connection;
use crate::handshake::Address;
use crate::memory::{Key, Operation, Place};
use crate::sys::{Handle, RequestParam};
use crate::worker::Verb;
use crate::worker_task::WorkerTask;

/// A receiver's worker and ring, without its handshake.
struct Scene {
    setup: LinkSetup,
    domain: Arc<Domain>,
    receiver: WorkerTask,
    address: Address,
    key: Key,
}

impl Scene {
    async fn new(transports: &str, alter: impl FnOnce(&mut Api)) -> Option<Self> {
        let pools = [Region::allocate_private(4096).unwrap()].into();
        let setup = LinkSetup::new(pools, Device::Host, RingShape::new(1, 1, 1 << 16));
        let Survey { mut api, found, .. } =
            present("ucx", Ucx::default().transports(transports).choices.survey(Device::Host))?;
        alter(&mut api);
        let domain = Arc::new(Domain::open(api, Scope::of(&setup, true), &found).unwrap());
        let ring = domain.ring(&setup, Device::Host).await.unwrap().1;
        let targets = Arc::<Targets>::default();
        targets.allow([&ring.region]);
        let worker = domain.worker(targets).await.unwrap();
        let (worker, address) = domain.prepare(worker, |worker| worker.address()).await.unwrap();
        let receiver = WorkerTask::start(worker, &domain, true).unwrap();
        let key = ring.key().unwrap();
        receiver.keep(ring);
        Some(Self { setup, domain, receiver, address: address.into(), key })
    }

    async fn connect(&self) -> Connection {
        let worker = self.domain.worker(Arc::default()).await.unwrap();
        Connection::new(&self.domain, worker, self.address.clone(), &Arc::default()).await.unwrap()
    }
}

#[tokio::test]
async fn a_ring_tried_on_a_dead_worker_fails_with_the_first_reason() {
    let Some(scene) = Scene::new("sysv", |_| ()).await else { return };
    let mut connection = scene.connect().await;
    for key in [Key { packed: Vec::new(), ..scene.key.clone() }, scene.key.clone()] {
        let error =
            connection.try_ring(&scene.domain, &scene.setup, Device::Host, Ok(key)).await.err().unwrap();
        assert!(error.to_string().contains("key of 0 bytes"), "{error}");
    }
}

#[tokio::test]
async fn failed_pools_are_a_fallback_only_while_the_ring_still_works() {
    for ring_works in [true, false] {
        let Some(scene) = Scene::new("tcp", |_| ()).await else { return };
        let (here, mut there) = Relay::pair();
        let receive = async {
            there.send(&scene.address).unwrap();
            there.receive::<Lanes>().await.unwrap();
            there.send(&Result::<_>::Ok(&scene.key)).unwrap();
            there.receive::<Result<Lanes>>().await.unwrap().unwrap();
            if !ring_works {
                scene.receiver.close();
                scene.receiver.ended().await;
            }
            there.send(&Result::<()>::Err(error!(Device, "no pools"))).unwrap();
            there.send(&Vec::<Address>::new()).unwrap();
        };
        let worker = scene.domain.worker(Arc::default()).await.unwrap();
        let (outlet, ()) =
            tokio::join!(UcxOutlet::connect(scene.domain.clone(), worker, None, &scene.setup, here), receive);
        assert_eq!(outlet.err().map(|error| error.kind()), (!ring_works).then_some(ErrorKind::Device));
    }
}

#[tokio::test]
async fn a_batch_that_is_read_back_ends_only_with_its_last_byte_in_hand() {
    let Some(scene) = Scene::new("sysv", |_| ()).await else { return };
    let mut task = scene.connect().await.task;
    let key = Arc::new(scene.key.clone());
    let source = scene.domain.allocate(Device::Host, key.len).await.unwrap();
    let scratch = scene.domain.allocate(Device::Host, 4096).await.unwrap();
    task.read_back_into(scratch.clone());
    // Near each end of the allocation, and with more puts than may be open at once.
    for (byte, start, puts, found_at) in [(1, 0, 1, 7), (2, key.len - 8, 1, 4095), (3, 8, 1000, 4095)] {
        source.region.fill(byte).unwrap();
        let put = |at| Operation { ours: Place::new(&source, at), theirs: Place::new(&key, at), len: 8 };
        task.submit(Verb::Put, (0..puts).map(|index| put(start + 8 * index)).collect()).await.unwrap();
        let mut found = [0];
        scratch.region.read(found_at, &mut found).unwrap();
        assert_eq!(found, [byte]);
    }
}

#[tokio::test]
#[allow(unsafe_code)]
async fn an_idle_endpoint_outlives_its_keys() {
    static REAL: OnceLock<Api> = OnceLock::new();
    static CALLS: Mutex<Vec<&str>> = Mutex::new(Vec::new());
    unsafe extern "C" fn destroy(key: Handle) {
        CALLS.lock().push("key");
        // SAFETY: the call is only passed on.
        unsafe { (REAL.wait().ucp_rkey_destroy)(key) }
    }
    unsafe extern "C" fn close(endpoint: Handle, params: *const RequestParam) -> Handle {
        CALLS.lock().push("endpoint");
        // SAFETY: the call is only passed on.
        unsafe { (REAL.wait().ucp_ep_close_nbx)(endpoint, params) }
    }
    let record = |api: &mut Api| {
        REAL.get_or_init(|| *api);
        api.ucp_rkey_destroy = destroy;
        api.ucp_ep_close_nbx = close;
    };
    let Some(scene) = Scene::new("sysv", record).await else { return };
    let mut connection = scene.connect().await;
    connection.try_ring(&scene.domain, &scene.setup, Device::Host, Ok(scene.key.clone())).await.unwrap();
    connection.task.close();
    connection.task.ended().await;
    assert_eq!(*CALLS.lock(), ["key", "endpoint"]);
}

#[test]
fn the_messages_are_as_the_golden_file_has_them() {
    let file = include_str!("../tests/golden/wire-v2.json");
    disagg_testkit::golden::messages::<crate::lanes::Lanes>(file, "lanes");
    disagg_testkit::golden::messages::<crate::memory::Key>(file, "key");
}
