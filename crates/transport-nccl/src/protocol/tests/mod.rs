//! The protocol over make-believe communicators, on a paused clock.

mod fake;

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use disagg_core::ErrorKind;
use disagg_core::staging::RingShape;
use disagg_testkit::conformance::{self, Allocator};
use disagg_transport::{Inlet, Outlet, Payload, Profile, Relay};
use serde_bytes::ByteArray;
use tokio::time::{Instant, sleep};

use super::batch::STALL;
use super::cache::{IDLE_AFTER, RESTING_AFTER, RESTING_BOUND};
use super::peer::{Message, PATIENCE};
use super::*;
use fake::{Fabric, Rank, VERSION};

const RING: RingShape = RingShape::new(2, 2, 64);

struct Link {
    fabric: Arc<Fabric>,
    outlet: Box<dyn Outlet>,
    inlet: Box<dyn Inlet>,
}

fn payload(profile: &Profile, slot: u32, len: u64) -> Payload {
    Payload::in_slot(profile.staging.as_ref().unwrap().0.slot(slot, len).unwrap())
}

impl Link {
    async fn new(from: &Arc<Cache>, to: &Arc<Cache>) -> Self {
        let fabric = Arc::<Fabric>::default();
        let (here, there) = Relay::pair();
        let [from, to] = [from, to].map(|cache| Rank::new(&fabric, cache).parts(RING));
        let (outlet, inlet) = tokio::try_join!(outlet(from, here), inlet(to, there)).unwrap();
        Self { fabric, outlet, inlet }
    }

    async fn alone(bound: usize) -> Self {
        Self::new(&Cache::new(bound), &Cache::new(bound)).await
    }

    async fn send(&self, slot: u32, byte: u8) -> Result<()> {
        let payload = payload(self.outlet.profile(), slot, 8);
        payload.slot().fill(byte)?;
        self.outlet.send(slot, &payload).await
    }

    async fn receive(&self, slot: u32) -> Result<u8> {
        let payload = payload(self.inlet.profile(), slot, 8);
        let mut byte = [0];
        self.inlet.receive(slot, &payload).await?;
        payload.slot().read(7, &mut byte).map(|()| byte[0])
    }

    async fn carry(&self, byte: u8) {
        assert_eq!(tokio::try_join!(self.send(0, byte), self.receive(0)), Ok(((), byte)));
    }

    fn ends(&self) -> usize {
        self.fabric.ends.load(SeqCst)
    }
}

/// On the paused clock this returns when nothing else is left to do.
async fn settle() {
    sleep(PATIENCE / 2).await;
}

#[test]
fn it_conforms() {
    conformance::run(Arc::new(Rank::new(&Arc::default(), &Cache::new(0))), Allocator::Heap);
}

#[tokio::test(start_paused = true)]
async fn chunks_share_kernels_and_reach_their_slots_in_whatever_order_they_are_awaited() {
    let link = Link::alone(1).await;
    tokio::try_join!(link.send(2, 12), link.send(0, 10), link.send(3, 13), link.send(1, 11)).unwrap();
    for slot in 0..4 {
        assert_eq!(link.receive(slot).await, Ok(10 + slot as u8));
    }
    assert_eq!(link.fabric.receives.load(SeqCst), 2);
}

#[tokio::test(start_paused = true)]
async fn no_receive_is_posted_before_the_senders_kernel_runs() {
    let link = Link::alone(1).await;
    link.fabric.queued.send_replace(true);
    let release = async {
        settle().await;
        assert_eq!(link.fabric.receives.load(SeqCst), 0);
        link.fabric.queued.send_replace(false);
    };
    tokio::join!(link.carry(1), release);
}

#[tokio::test(start_paused = true)]
async fn few_communicators_outlast_a_long_rest_and_the_others_come_back() {
    let cache = Cache::new(32);
    let mut links = Vec::new();
    for _ in 0..20 {
        links.push(Link::new(&cache, &Cache::new(32)).await);
    }
    let live = || links.iter().filter(|link| link.ends() > 0).count();
    sleep(RESTING_AFTER / 2).await;
    assert_eq!(live(), 20);
    sleep(RESTING_AFTER).await;
    assert_eq!(live(), RESTING_BOUND);
    for link in &links {
        link.carry(7).await;
    }
}

#[tokio::test(start_paused = true)]
async fn either_ends_cache_evicts_the_least_recently_used_at_both() {
    for bounds in [[2, 9], [9, 2], [2, 2]] {
        let [from, to] = bounds.map(Cache::new);
        let first = Link::new(&from, &to).await;
        let second = Link::new(&from, &to).await;
        settle().await;
        first.carry(1).await;
        settle().await;
        let third = Link::new(&from, &to).await;
        settle().await;
        assert_eq!([&first, &second, &third].map(Link::ends), [2, 0, 2]);
        second.carry(2).await;
        settle().await;
        assert_eq!([&first, &second, &third].map(Link::ends), [0, 2, 2]);
    }
}

#[tokio::test(start_paused = true)]
async fn full_caches_neither_wait_for_each_other_nor_take_a_communicator_in_use() {
    let [a, b] = [1, 1].map(Cache::new);
    let links = [Link::new(&a, &b).await, Link::new(&b, &a).await];
    for byte in 0..20 {
        tokio::join!(links[0].carry(byte), links[1].carry(byte), sleep(IDLE_AFTER / 2));
    }
    assert_eq!(links.each_ref().map(|link| link.fabric.joins.load(SeqCst)), [2, 2]);
    settle().await;
    assert!(links[0].ends() + links[1].ends() <= 2);
}

#[tokio::test(start_paused = true)]
async fn a_chunk_that_crosses_an_eviction_arrives() {
    for bounds in [[0, 1], [1, 0], [0, 0]] {
        let link = Link::new(&Cache::new(bounds[0]), &Cache::new(bounds[1])).await;
        for step in 0..60 {
            // The send does not wait for the receive, which the eviction must.
            link.fabric.delay_ms.store(u64::from(step % 3) * 400, SeqCst);
            link.carry(step).await;
            sleep(IDLE_AFTER + Duration::from_millis((step % 5).into()) - Duration::from_millis(2)).await;
        }
        assert!(link.fabric.joins.load(SeqCst) > 10);
        assert_eq!(link.fabric.receives.load(SeqCst), 60, "an eviction lost a chunk");
    }
}

#[tokio::test(start_paused = true)]
async fn a_kernel_that_never_runs_fails_both_ends_and_is_aborted() {
    let link = Link::alone(1).await;
    let start = Instant::now();
    link.fabric.queued.send_replace(true);
    let (sent, received) = tokio::join!(link.send(0, 1), link.receive(0));
    assert_eq!([sent.unwrap_err().kind(), received.unwrap_err().kind()], [ErrorKind::Timeout; 2]);
    assert!(start.elapsed() >= PATIENCE * MAX_TRIES);
    assert_eq!((link.ends(), link.send(1, 1).await.unwrap_err().kind()), (0, ErrorKind::Timeout));
}

#[tokio::test(start_paused = true)]
async fn a_stalled_kernel_is_aborted_in_a_second_and_its_stale_bytes_never_land() {
    let link = Link::alone(1).await;
    let start = Instant::now();
    link.fabric.hangs.store(1, SeqCst);
    link.carry(7).await;
    assert_eq!((start.elapsed().as_secs(), link.fabric.joins.load(SeqCst)), (STALL.as_secs(), 4));
}

#[tokio::test(start_paused = true)]
async fn chunks_that_were_sent_but_not_received_go_again_exactly_once() {
    let link = Link::alone(1).await;
    link.carry(1).await;
    link.fabric.faults.store(MAX_TRIES as usize - 1, SeqCst);
    tokio::try_join!(link.send(2, 12), link.send(0, 10), link.send(3, 13), link.send(1, 11)).unwrap();
    for slot in 0..4 {
        assert_eq!(link.receive(slot).await, Ok(10 + slot as u8));
    }
    link.carry(2).await;
}

#[tokio::test(start_paused = true)]
async fn a_lasting_fault_fails_the_link_with_its_cause() {
    let link = Link::alone(1).await;
    link.fabric.faults.store(MAX_TRIES as usize, SeqCst);
    let error = tokio::join!(link.send(0, 1), link.receive(0)).1.unwrap_err();
    assert!(error.to_string().contains("the network is down"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn a_receivers_count_of_more_than_was_sent_is_an_error() {
    let fabric = Arc::<Fabric>::default();
    let (here, mut there) = Relay::pair();
    there.send(&Message::Hello(VERSION)).unwrap();
    let outlet = outlet(Rank::new(&fabric, &Cache::new(0)).parts(RING), here).await.unwrap();
    while !matches!(there.receive().await.unwrap(), Message::Close) {}
    there.send(&Message::Closed { landed: 1 }).unwrap();
    let sent = outlet.send(0, &payload(outlet.profile(), 0, 8)).await;
    assert_eq!(sent.unwrap_err().kind(), ErrorKind::Protocol);
}

#[tokio::test(start_paused = true)]
async fn dropping_one_end_aborts_both_at_once() {
    let link = Link::alone(1).await;
    let start = Instant::now();
    link.fabric.queued.send_replace(true);
    let Link { fabric, outlet, inlet } = link;
    let drop_after = Duration::from_secs(1);
    let payload = payload(outlet.profile(), 0, 8);
    let (sent, ()) = tokio::join!(outlet.send(0, &payload), async move {
        sleep(drop_after).await;
        drop(inlet);
    });
    assert_eq!((sent.unwrap_err().kind(), start.elapsed()), (ErrorKind::PeerLost, drop_after));
    assert_eq!(fabric.ends.load(SeqCst), 0);
}

#[tokio::test(start_paused = true)]
async fn ends_with_different_releases_make_no_communicator() {
    let fabric = Arc::<Fabric>::default();
    let (here, there) = Relay::pair();
    there.send(&Message::Hello(Version(22_705))).unwrap();
    let error = outlet(Rank::new(&fabric, &Cache::new(1)).parts(RING), here).await.err().unwrap();
    assert!(error.kind() == ErrorKind::Mismatch && error.to_string().contains("2.27.5"), "{error}");
    assert_eq!(fabric.joins.load(SeqCst), 0);
}

#[tokio::test(start_paused = true)]
async fn a_senders_bad_word_is_an_error_and_posts_no_receive() {
    let batches = [vec![], vec![(4, 8)], vec![(u32::MAX, 8)], vec![(0, 0)], vec![(0, 65)], vec![(0, 8); 5]];
    let open = || Message::Open(ByteArray::new([0; 128]));
    let batch = |chunks, failed_tries| Message::Batch(Batch { chunks, failed_tries });
    let others = [batch(vec![(0, 8)], u32::MAX), open(), Message::Sent, Message::Evict];
    for bad in batches.map(|chunks| batch(chunks, 0)).into_iter().chain(others) {
        let fabric = Arc::<Fabric>::default();
        let (here, there) = Relay::pair();
        let rank = Rank::new(&fabric, &Cache::new(1));
        let _sender = rank.join(rank.unique_id().await.unwrap(), Role::Sender).await.unwrap();
        [Message::Hello(VERSION), open(), bad].iter().for_each(|message| there.send(message).unwrap());
        let inlet = inlet(rank.parts(RING), here).await.unwrap();
        let error = inlet.receive(0, &payload(inlet.profile(), 0, 8)).await.unwrap_err();
        assert_eq!((error.kind(), fabric.receives.load(SeqCst)), (ErrorKind::Protocol, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_chunk_of_another_length_than_its_notice_is_an_error() {
    let link = Link::alone(1).await;
    link.send(0, 1).await.unwrap();
    let received = link.inlet.receive(0, &payload(link.inlet.profile(), 0, 9)).await;
    assert_eq!(received.unwrap_err().kind(), ErrorKind::Protocol);
}
