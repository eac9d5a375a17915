//! A sender that knows of no fence goes on putting, and UCX checks no key. Its bytes must land in nobody's memory.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use disagg_core::Result;
use disagg_memory::Region;
use disagg_transport::{Outlet, Payload, Profile, Ring};
use tokio::task::JoinHandle;

use crate::rig::{POOL_BYTES, RING, Rig, SENT, alone, count, with_cma};

/// What the memory's next owner fills it with.
const REUSED: u8 = 0xa1;
/// How long something that must not happen is given to happen.
const GRACE: Duration = Duration::from_millis(200);

fn first_byte(region: &Region) -> u8 {
    let mut byte = [0];
    region.read(0, &mut byte).unwrap();
    byte[0]
}

/// Stops the relay, starts a write, and returns once its first byte has landed.
fn write_in_flight(rig: &Rig, outlet: &Arc<dyn Outlet>) -> JoinHandle<Result<()>> {
    rig.relaying.send_replace(false);
    let write = rig.write(outlet);
    rig.until(|| first_byte(rig.pool()) == SENT);
    write
}

#[test]
fn the_fence_cuts_off_a_write_in_flight_over_tcp_and_shared_memory() {
    for (transports, lanes) in [("tcp", "tcp/lo"), ("posix", "posix/memory"), ("sysv,cma", "sysv/memory")] {
        let Some(rig) = Rig::new(transports) else { return };
        let (outlet, inlet) = rig.connect().unwrap();
        assert_eq!([&*outlet.profile().lanes, &*inlet.profile().lanes], [lanes; 2]);
        let write = write_in_flight(&rig, &outlet);
        rig.wait(inlet.fence());
        assert!(count(rig.pool(), SENT) < POOL_BYTES, "the write was over before the fence");

        rig.pool().fill(REUSED).unwrap();
        let late = rig.write(&outlet);
        rig.within(GRACE, std::future::pending::<()>());
        rig.relaying.send_replace(true);
        assert!([write, late].into_iter().all(|write| rig.wait(write).unwrap().is_err()));
        assert_eq!(count(rig.pool(), REUSED), POOL_BYTES, "a put landed after the fence over {lanes}");
    }
}

#[test]
fn a_write_over_tcp_ends_only_once_the_receiver_has_placed_it() {
    let Some(rig) = Rig::new("tcp") else { return };
    let (outlet, _inlet) = rig.connect().unwrap();
    let write = rig.write_first(&outlet, 100);
    std::thread::sleep(GRACE);
    assert!(!write.is_finished());
    rig.wait(write).unwrap().unwrap();
    assert_eq!(count(rig.pool(), SENT), 100);
}

/// UCX would abort the process here, if it had to answer puts.
#[test]
fn a_receiver_survives_the_bytes_of_a_sender_that_has_reset_its_sockets() {
    let Some(rig) = Rig::new("tcp") else { return };
    let (outlet, inlet) = rig.connect().unwrap();
    let write = write_in_flight(&rig, &outlet);
    outlet.close();
    assert!(rig.without_receiver(write).unwrap().is_err());
    rig.within(GRACE, std::future::pending::<()>());
    rig.wait(inlet.fence());
}

/// An answer that had to wait would be freed by a field that UCX has not set. Here the allocator fills that with
/// what makes UCX follow a wild pointer.
#[test]
fn a_receiver_survives_its_fence_during_a_write_over_shared_memory() {
    alone(&[("MALLOC_PERTURB_", "165"), ("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0")], || {
        let Some(rig) = Rig::new("posix") else { return };
        for turn in 0..40 {
            rig.pool().write(0, &[0]).unwrap();
            let (outlet, inlet) = rig.connect().unwrap();
            let write = write_in_flight(&rig, &outlet);
            let further = turn << 20;
            rig.until(|| byte_at(rig.pool().as_ptr().addr() + further) == Some(SENT));
            rig.wait(inlet.fence());
            rig.relaying.send_replace(true);
            let _ = rig.wait(write).unwrap();
            rig.pool().fill(REUSED).unwrap();
        }
    });
}

/// The write begins the endpoint's wire-up, in which UCX 1.13 aborts. That is a race, so it is repeated.
#[test]
fn a_receiver_survives_senders_that_leave_as_their_first_write_begins() {
    let Some(rig) = Rig::new("tcp") else { return };
    for _ in 0..100 {
        rig.pool().write(0, &[0]).unwrap();
        let (outlet, inlet) = rig.connect().unwrap();
        let write = write_in_flight(&rig, &outlet);
        outlet.close();
        assert!(rig.without_receiver(write).unwrap().is_err());
        rig.within(Duration::from_millis(5), std::future::pending::<()>());
        rig.relaying.send_replace(true);
        rig.wait(inlet.fence());
    }
}

#[test]
fn the_fence_waits_for_a_sender_that_writes_by_cma() {
    with_cma(|| {
        let Some(rig) = Rig::new("sysv,cma") else { return };
        let (outlet, inlet) = rig.connect().unwrap();
        rig.relaying.send_replace(false);
        let mut fence = inlet.fence();
        assert!(rig.within(GRACE, &mut fence).is_none());
        let late = rig.write(&outlet);
        rig.until(|| first_byte(rig.pool()) == SENT);
        assert!(rig.within(Duration::ZERO, &mut fence).is_none());

        outlet.close();
        drop(outlet);
        rig.wait(fence);
        rig.pool().fill(REUSED).unwrap();
        let _ = rig.wait(late);
        assert_eq!(count(rig.pool(), REUSED), POOL_BYTES);
    });
}

fn byte_at(address: usize) -> Option<u8> {
    let mut byte = [0];
    File::open("/proc/self/mem").unwrap().read_exact_at(&mut byte, address as u64).ok().map(|()| byte[0])
}

/// Maps a ring's worth of zeros at `address`, as an allocator might, if that is free.
#[allow(unsafe_code)]
fn inherit(address: usize) -> bool {
    let wanted = std::ptr::without_provenance_mut(address);
    let len = Ring::bytes(RING) as usize;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
    // SAFETY: it replaces no mapping.
    unsafe { libc::mmap(wanted, len, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0) == wanted }
}

/// Drops the receiver without the sender's knowing. It gives the old ring's address, and a chunk for slot 0.
fn abandon(rig: &Rig) -> (Arc<dyn Outlet>, usize, Payload) {
    let (outlet, inlet) = rig.connect().unwrap();
    let slot = |profile: &Profile| profile.staging.as_ref().unwrap().0.slot(0, RING.slot_bytes).unwrap();
    let chunk = slot(outlet.profile());
    let ring = slot(inlet.profile()).as_ptr().addr();
    chunk.fill(SENT).unwrap();
    rig.relaying.send_replace(false);
    (outlet, ring, Payload::in_slot(chunk))
}

#[test]
fn a_late_chunk_misses_a_freed_ring_over_tcp_and_shared_memory() {
    alone(&[], || {
        for transports in ["tcp", "sysv"] {
            let Some(rig) = Rig::new(transports) else { return };
            let (outlet, ring, chunk) = abandon(&rig);
            rig.until(|| inherit(ring));
            assert_ne!(rig.within(GRACE, outlet.send(0, &chunk)), Some(Ok(())));
            assert_eq!(byte_at(ring), Some(0), "a put landed in a freed ring over {transports}");
        }
    });
}

#[test]
fn a_ring_outlives_its_link_until_a_sender_by_cma_has_stopped() {
    with_cma(|| {
        let Some(rig) = Rig::new("sysv,cma") else { return };
        let (outlet, ring, chunk) = abandon(&rig);
        rig.within(GRACE, std::future::pending::<()>());
        assert!(!inherit(ring), "the ring was freed within the sender's reach");
        rig.wait(outlet.send(0, &chunk)).unwrap();
        assert_eq!(byte_at(ring), Some(SENT));
        drop(outlet);
        rig.until(|| inherit(ring));
    });
}
