//! The fence, against a write that has half landed and whose rest waits in the sockets.

use std::sync::Arc;
use std::time::Duration;

use disagg_core::Latch;
use disagg_memory::Region;
use disagg_transport::{Inlet, LinkSetup, Outlet, Relay, Transport};
use disagg_transport_efa::Efa;
use tokio::runtime::Runtime;

use crate::ends::{RING, check_write, connect, read, run, runtime, setup, wait};
use crate::{Shim, provider};

/// More than sockets hold.
const BYTES: u64 = 64 << 20;
/// How long what must not happen is given to happen.
const GRACE: Duration = Duration::from_millis(100);

/// The ends have a runtime each, which runs only when told to. The sender hears nothing once `deaf` is set.
struct Scene {
    outlet: Arc<dyn Outlet>,
    inlet: Box<dyn Inlet>,
    setups: [LinkSetup; 2],
    deaf: Latch,
    sender: Runtime,
    receiver: Runtime,
}

impl Scene {
    fn new(efa: &Efa) -> Self {
        let setups = [(); 2].map(|()| setup(BYTES, RING));
        let (here, mut near) = Relay::pair();
        let (there, mut far) = Relay::pair();
        let sender = runtime();
        let receiver = runtime();
        let deaf = Latch::default();
        let connected = Latch::default();
        let is_deaf = deaf.clone();
        sender.spawn(async move {
            loop {
                let _ = tokio::select! {
                    Some(bytes) = near.receive_bytes() => far.send_bytes(bytes),
                    Some(bytes) = far.receive_bytes() => if is_deaf.is_set() { Ok(()) } else { near.send_bytes(bytes) },
                    else => return,
                };
            }
        });
        let (outlet, inlet) = std::thread::scope(|scope| {
            let inlet = async { tokio::join!(efa.inlet(&setups[1], there), connected.wait()).0 };
            let inlet = scope.spawn(|| wait(&receiver, inlet));
            let outlet = wait(&sender, efa.outlet(&setups[0], here));
            connected.set();
            (outlet.unwrap().into(), inlet.join().unwrap().unwrap())
        });
        Self { outlet, inlet, setups, deaf, sender, receiver }
    }

    fn target(&self) -> &Region {
        &self.setups[1].pools[0]
    }

    fn landed(&self) -> u64 {
        read(self.target(), 0, BYTES).iter().filter(|&&byte| byte != 0).count() as u64
    }

    /// Starts writing the whole pool.
    fn start(&self) -> tokio::task::JoinHandle<disagg_core::Result<()>> {
        self.setups[0].pools[0].fill(1).unwrap();
        let outlet = self.outlet.clone();
        self.sender.spawn(async move { outlet.write(&[run(0, 0, BYTES)]).await })
    }
}

fn let_run(runtime: &Runtime, time: Duration) {
    runtime.block_on(async { tokio::time::sleep(time).await });
}

#[test]
fn on_tcp_the_rest_of_a_half_landed_write_stays_out() {
    let Some(efa) = provider("tcp") else { return };
    let scene = Scene::new(&efa);
    let write = scene.start();
    // One `fi_writemsg` takes 2 MiB, so at any other count the provider holds an address in the pool.
    while scene.landed().is_multiple_of(2 << 20) {
        assert!(!write.is_finished(), "no write was caught half way");
        [&scene.sender, &scene.receiver].into_iter().for_each(|end| let_run(end, GRACE / 10));
    }
    let_run(&scene.sender, GRACE / 10);
    scene.deaf.set();
    wait(&scene.receiver, scene.inlet.fence());
    assert!(scene.landed() < BYTES);

    scene.target().fill(0).unwrap();
    [&scene.receiver, &scene.sender, &scene.receiver].into_iter().for_each(|end| let_run(end, GRACE));
    scene.outlet.close();
    assert!(wait(&scene.sender, write).unwrap().is_err());
    assert_eq!(scene.landed(), 0);
}

#[test]
fn on_cards_the_fence_revokes_the_keys_without_the_sender() {
    let Some(shim) = Shim::build(&["CARDS=2"]) else { return };
    let efa = shim.efa();
    let scene = Scene::new(&efa);
    let write = scene.start();
    let_run(&scene.sender, GRACE / 10);
    scene.deaf.set();
    wait(&scene.receiver, scene.inlet.fence());
    // The sender's ring and pool, on each card.
    assert_eq!(shim.count(c"registered"), 4);
    scene.outlet.close();
    assert!(wait(&scene.sender, write).unwrap().is_err());
}

#[test]
fn one_links_fence_gives_another_new_keys_while_that_goes_on_writing() {
    let Some(shim) = Shim::build(&["CARDS=2"]) else { return };
    let efas = [shim.efa(), shim.efa()];
    let setups = [(); 2].map(|()| setup(1 << 20, RING));
    wait(&runtime(), async {
        let (outlet, _inlet) = connect(efas.each_ref(), &setups).await.unwrap();
        for _ in 0..3 {
            let (_lost_outlet, lost) = connect(efas.each_ref(), &setups).await.unwrap();
            let before = shim.count(c"ever_registered");
            let is_fenced = Latch::default();
            let fence = async {
                lost.fence().await;
                is_fenced.set();
            };
            let writes = async {
                while !is_fenced.is_set() {
                    check_write(&*outlet, &setups, run(0, 1, 500_000)).await;
                }
                check_write(&*outlet, &setups, run(0, 1, 500_000)).await;
            };
            tokio::join!(fence, writes);
            assert_eq!(shim.count(c"ever_registered"), before + 2);
        }
    });
    assert_eq!(shim.count(c"violations"), 0);
}

#[test]
fn a_dropped_receivers_memory_lives_until_its_endpoint_is_closed() {
    let Some(shim) = Shim::build(&["CARDS=1"]) else { return };
    let scene = Scene::new(&shim.efa());
    let write = scene.start();
    let Scene { inlet, sender, receiver, .. } = scene;
    let_run(&sender, GRACE / 10);
    drop(inlet);
    // A ring and a pool at each end.
    assert_eq!(shim.count(c"registered"), 4);
    wait(&receiver, crate::ends::until(|| shim.count(c"registered") == 2));
    assert!(wait(&sender, write).unwrap().is_err());
}
