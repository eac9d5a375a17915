//! What says nothing of its time comes after the work that is queued on the GPU: slices, grants, reads and frees.

use std::process::Command;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use disagg_testkit::gpu;
use disagg_testkit::oracle::MARKER;
use disagg_tests::{PATIENCE, aux, eventually, for_case, models, within};
use disagg_transceiver::{
    CudaEvent, CudaStream, Device, Grant, KvCacheManager, KvSlice, ProgressWord, Region, Role, Signal,
};

use super::gpu::{Bench, LAYERS};

/// Far longer than any call that does not wait for it.
const LONG: Duration = Duration::from_millis(500);

/// Runs the calling test again in a process of its own, and gives the GPU only there. Another test's kernels would be
/// queued work too, and its frees would hold up our launches.
fn gpu_in_own_process() -> Option<Device> {
    const IS_ALONE: &str = "DISAGG_TEST_ALONE";
    let device = gpu()?;
    if std::env::var_os(IS_ALONE).is_some() {
        return Some(device);
    }
    let mut test = Command::new(std::env::current_exe().unwrap());
    let output =
        test.args(["--exact", std::thread::current().name().unwrap()]).env(IS_ALONE, "1").output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains("1 passed"), "{report}");
    None
}

/// Queues a long kernel and then a copy, by a handle that keeps neither region alive, as an engine's kernels do not.
fn copy_late(stream: &CudaStream, from: &Region, to: &Region) -> CudaEvent {
    stream.keep_busy(LONG).unwrap();
    stream.copy_unkept(from, to).unwrap();
    stream.record().unwrap()
}

fn filled(device: Device, len: u64, byte: u8) -> Region {
    let region = Region::allocate(device, len).unwrap();
    region.fill(byte).unwrap();
    region
}

fn first_byte(region: &Region) -> u8 {
    let mut byte = [0];
    region.read(0, &mut byte).unwrap();
    byte[0]
}

#[test]
fn a_slice_with_no_signal_leaves_after_the_kernels_on_the_gpu() {
    let Some(_) = gpu_in_own_process() else { return };
    for transport in ["local", "tcp"] {
        let bench = Bench::new(transport);
        let (tx, rx, destination) = bench.open(1, 80);
        for layer in 0..LAYERS {
            bench.queue_layer(layer).unwrap();
            tx.send(KvSlice::layer(layer)).unwrap();
        }
        within(tx.finish(aux(1))).unwrap();
        within(rx).unwrap();
        for_case(transport, || bench.generation.check(&[destination]).unwrap());
    }
}

#[test]
fn a_grant_with_no_signal_waits_for_the_kernels_on_the_gpu() {
    let Some(device) = gpu_in_own_process() else { return };
    for claims_first in [false, true] {
        let bench = Bench::new("local");
        bench.generation.fetch(bench.context.offer(1, 30).params(), 30);
        let tx = bench.context.offer(2, 80);
        let destination = bench.generation.allocate(2, 80);
        let pool = &bench.generation.cache.regions()[0];
        let markers = filled(device, pool.len(), MARKER);
        let overwritten = copy_late(&bench.stream, &markers, pool);

        let transceiver = bench.generation.transceiver();
        let rx = if claims_first {
            let rx = transceiver.claim(tx.params()).unwrap();
            rx.grant(destination.pages.clone()).unwrap();
            rx
        } else {
            transceiver.receive(tx.params(), destination.pages.clone()).unwrap()
        };
        assert_eq!(overwritten.fired(), Ok(false), "the call itself waited");
        within(tx.ready()).unwrap();
        assert_eq!(overwritten.fired(), Ok(true));
        within(rx).unwrap();
        bench.generation.check(&[destination]).unwrap();
    }
}

#[test]
fn what_is_ready_waits_for_no_kernel_on_the_gpu() {
    let Some(_) = gpu_in_own_process() else { return };
    let bench = Bench::new("local");
    bench.generation.fetch(bench.context.offer(1, 30).params(), 30);
    let tx = bench.offer(2, 80);
    let pages = bench.generation.allocate(2, 80).pages;
    bench.stream.keep_busy(2 * LONG).unwrap();
    let ended = bench.stream.record().unwrap();

    tx.send(KvSlice::all().ready()).unwrap();
    tx.finish(aux(2));
    within(bench.generation.transceiver().receive(tx.params(), Grant::new(pages).ready()).unwrap()).unwrap();
    first_byte(&bench.generation.cache.regions()[0].clone().ready());
    assert_eq!(ended.fired(), Ok(false));
}

#[test]
fn a_slice_with_no_signal_spoils_no_capture_on_the_gpu_even_on_the_same_thread() {
    let Some(_) = gpu_in_own_process() else { return };
    let bench = Bench::new("local");
    let (tx, rx, destination) = bench.open(1, 80);
    (0..LAYERS).try_for_each(|layer| bench.queue_layer(layer)).unwrap();
    let capturing = CudaStream::new(0).unwrap();
    let graph = capturing.capture(|| {
        capturing.keep_busy(Duration::ZERO)?;
        tx.send(KvSlice::all())?;
        within(tx.finish(aux(1)))
    });
    graph.unwrap().replay().unwrap();
    within(rx).unwrap();
    bench.generation.check(&[destination]).unwrap();
}

#[test]
fn reads_and_writes_come_after_the_kernels_on_the_gpu() {
    let Some(device) = gpu_in_own_process() else { return };
    let stream = CudaStream::new(0).unwrap();
    let cache = KvCacheManager::builder(&models::wide()).device(device).capacity_tokens(32).build().unwrap();
    let pages = cache.allocate(32).unwrap();
    let pool = &cache.regions()[0];
    let [ones, twos] = [1, 2].map(|byte| filled(device, pool.len(), byte));

    copy_late(&stream, &ones, pool);
    assert_eq!(first_byte(pool), 1);
    copy_late(&stream, &twos, pool);
    let token = cache.read(&pages, 0, &Role::KEY, 0..1).unwrap();
    assert!(token.iter().all(|byte| *byte == 2));

    let threes = vec![3; token.len()];
    let writes: [&dyn Fn() -> _; 4] = [
        &|| cache.write(&pages, 0, &Role::KEY, 0, &threes),
        &|| pool.write(0, &threes),
        &|| pool.fill(3),
        &|| pool.copy_from(&twos),
    ];
    for (index, write) in writes.iter().enumerate() {
        let overwritten = copy_late(&stream, &ones, pool);
        write().unwrap();
        assert_eq!(overwritten.fired(), Ok(true), "write {index}");
    }
}

#[test]
fn memory_that_is_dropped_outlives_the_kernels_on_the_gpu() {
    let Some(device) = gpu_in_own_process() else { return };
    let stream = CudaStream::new(0).unwrap();
    for allocate in [Region::allocate, Region::allocate_plain] {
        let target = filled(device, 1 << 20, 0);
        let source = allocate(device, 1 << 20).unwrap();
        source.fill(7).unwrap();
        let word = ProgressWord::new(device).unwrap();
        let copied = copy_late(&stream, &source, &target);
        drop((source, word));
        assert_eq!(copied.fired(), Ok(false), "dropping it waited");
        assert_eq!(first_byte(&target), 7);
    }
}

#[test]
fn an_engines_memory_is_let_go_once_the_kernels_on_the_gpu_have_ended() {
    struct Owner(Arc<std::sync::OnceLock<CudaEvent>>, mpsc::Sender<bool>);
    impl Drop for Owner {
        fn drop(&mut self) {
            self.1.send(self.0.get().is_some_and(|event| event.fired() == Ok(true))).unwrap();
        }
    }
    let Some(device) = gpu_in_own_process() else { return };
    let stream = CudaStream::new(0).unwrap();
    let memory = filled(device, 4096, 0);
    let last_use = Arc::default();
    let (sender, had_ended) = mpsc::channel();
    let registered = disagg_memory::testing::register(memory, Owner(Arc::clone(&last_use), sender)).unwrap();
    stream.keep_busy(LONG).unwrap();
    last_use.set(stream.record().unwrap()).unwrap();
    drop(registered);
    assert_eq!(had_ended.recv_timeout(PATIENCE), Ok(true));
}

#[test]
fn an_allocation_waits_for_dropped_memory_that_the_gpu_still_uses() {
    let Some(device) = gpu_in_own_process() else { return };
    let stream = CudaStream::new(0).unwrap();
    let most = device.free_bytes().unwrap() / 5 * 3;
    let first = Region::allocate(device, most).unwrap();
    stream.keep_busy(LONG).unwrap();
    drop(first);
    drop(Region::allocate(device, most).unwrap());
    eventually(|| (device.free_bytes().unwrap() > most).then_some(()).ok_or("the memory is not back"));
}
