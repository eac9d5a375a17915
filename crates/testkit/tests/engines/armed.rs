//! Copies that a GPU starts by itself, behind an event.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use disagg_core::request::Signal;
use disagg_core::session::Trigger;
use disagg_core::{Halt, Latch, Result};
use disagg_memory::{Copied, CopyEngine, CopyJob, CudaEvent, CudaStream, Poller};

use crate::bench::TIMEOUT;
use crate::{GPU, two_jobs, written};

/// Far longer than it takes to arm a copy, and to run another.
const LAYER_TIME: Duration = Duration::from_secs(1);

fn slow_layer(stream: &CudaStream) -> CudaEvent {
    stream.keep_busy(LAYER_TIME).unwrap();
    stream.record().unwrap()
}

fn submit(engine: &CopyEngine, job: CopyJob) -> mpsc::Receiver<Result<Copied>> {
    let (ended, end) = mpsc::channel();
    engine.submit(job, move |copied| _ = ended.send(copied));
    end
}

/// The engine never hears that the event has fired, so only the GPU can start the job.
fn behind(event: &CudaEvent, job: CopyJob) -> CopyJob {
    job.with_trigger(Some(Trigger { signal: Arc::new(event.clone()), fired: Latch::default() }))
}

fn wait_for(event: &CudaEvent) {
    while !event.fired().unwrap() {
        std::thread::yield_now();
    }
}

/// Arms the first job behind `event`, runs the second, and then stops the first by its `halt`.
fn arm_and_call_off(engine: &CopyEngine, event: &CudaEvent, [armed, plain]: [CopyJob; 2], halt: &Halt) {
    let armed_end = submit(engine, behind(event, armed));
    // By the time that this has ended, the first has been armed.
    assert_eq!(submit(engine, plain).recv_timeout(TIMEOUT), Ok(Ok(Copied::All)));
    halt.set();
    assert_eq!(armed_end.recv_timeout(TIMEOUT), Ok(Ok(Copied::Halted)));
}

#[test]
fn a_copy_on_the_gpu_starts_behind_its_event_and_delays_no_other() {
    let Some(_) = disagg_testkit::gpu() else { return };
    let bench = GPU.lock();
    let (pools, [armed, plain]) = two_jobs(&bench, Default::default());
    let stream = CudaStream::new(0).unwrap();
    let event = slow_layer(&stream);
    let armed_end = submit(&bench.engines[0], behind(&event, armed));
    assert_eq!(submit(&bench.engines[0], plain).recv_timeout(TIMEOUT), Ok(Ok(Copied::All)));
    assert!(armed_end.try_recv().is_err());
    wait_for(&event);
    assert_eq!(armed_end.recv_timeout(TIMEOUT), Ok(Ok(Copied::All)));
    assert_eq!(written(&pools), 8 << 20);
}

#[test]
fn an_armed_copy_on_the_gpu_is_called_off_before_its_event_and_then_writes_nothing() {
    let Some(_) = disagg_testkit::gpu() else { return };
    let bench = GPU.lock();
    let halt = Halt::default();
    let (pools, jobs) = two_jobs(&bench, [halt.clone(), Halt::default()]);
    let stream = CudaStream::new(0).unwrap();
    let event = slow_layer(&stream);
    arm_and_call_off(&bench.engines[0], &event, jobs, &halt);
    assert_eq!(event.fired(), Ok(false));
    wait_for(&event);
    assert_eq!(written(&pools), 4 << 20);
}

#[test]
fn a_gpu_engine_with_a_copy_that_was_called_off_is_freed_without_stopping_its_poller() {
    let Some(_) = disagg_testkit::gpu() else { return };
    let bench = GPU.lock();
    let poller = Poller::start().unwrap();
    let [leaving, staying] =
        [(); 2].map(|()| CopyEngine::polled_by(&poller, bench.device, Default::default()).unwrap());
    let halt = Halt::default();
    let (_pools, jobs) = two_jobs(&bench, [halt.clone(), Halt::default()]);
    let (_same_pools, [later, last]) = two_jobs(&bench, Default::default());
    let stream = CudaStream::new(0).unwrap();
    let event = slow_layer(&stream);
    arm_and_call_off(&leaving, &event, jobs, &halt);
    let freeing = std::thread::spawn(move || drop(leaving));
    for job in [later, last] {
        // By the second, the poller has let go of the other engine.
        std::thread::sleep(LAYER_TIME / 20);
        assert_eq!(submit(&staying, job).recv_timeout(TIMEOUT), Ok(Ok(Copied::All)));
    }
    assert_eq!(event.fired(), Ok(false));
    freeing.join().unwrap();
    poller.close();
}
