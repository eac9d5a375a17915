//! Whole requests between two transceivers in this process: a tiny one alone, a stream of them, a short one
//! behind a long one, and both beside a busy model. They use the GPU if there is one, and the host.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use criterion::{Criterion, SamplingMode, Throughput};
use disagg_transceiver::{
    Aux, CudaStream, DType, Device, Grant, KvCacheManager, KvSlice, Layout, Model, RequestParams, Result,
    RxSession, SessionState, Settings, Signal, Transceiver, TxSession, wait,
};

/// 16 KiB of a tiny model; 16 MiB and 1 GiB of Llama-3.1-8B.
const TINY: u32 = 16;
const SHORT: u32 = 128;
const LONG: u32 = 8192;
const AT_ONCE: usize = 64;
/// A model's queued kernels: 180 ms in all.
const KERNEL_TIME: Duration = Duration::from_micros(1400);
const KERNELS: usize = 128;
/// More than the driver has hardware queues.
const MANY_STREAMS: usize = 16;

struct Pair {
    caches: [KvCacheManager; 2],
    ranks: [Transceiver; 2],
    next_id: AtomicU64,
}

impl Pair {
    fn new(model: &Model, tokens: u32, device: Device, transport: &str) -> Result<Self> {
        let builder = KvCacheManager::builder(model).layout(Layout::Layers).block_tokens(16).device(device);
        let caches =
            [builder.clone().capacity_tokens(tokens).build()?, builder.capacity_tokens(tokens).build()?];
        for (cache, seed) in caches.iter().zip(1..) {
            cache.shuffle_free_pages(seed);
        }
        let settings = Settings::default().transports(vec![transport.into()]);
        let start =
            |side: usize| Transceiver::builder(&caches[side]).settings(settings.clone()).start_blocking();
        Ok(Self { ranks: [start(0)?, start(1)?], caches, next_id: AtomicU64::new(1) })
    }

    fn offer(&self, tokens: u32) -> Result<TxSession> {
        let params = self.ranks[0].params().with_id(self.next_id.fetch_add(1, Ordering::Relaxed));
        let tx = self.ranks[0].send(&params, &self.caches[0].allocate(tokens)?)?;
        tx.send(KvSlice::all().ready())?;
        tx.finish(Aux::first_token(1));
        Ok(tx)
    }

    fn receive(&self, tx: &TxSession, tokens: u32) -> Result<RxSession> {
        self.receive_by(tx.params(), tokens)
    }

    fn receive_by(&self, params: &RequestParams, tokens: u32) -> Result<RxSession> {
        self.ranks[1].receive(params, Grant::new(self.caches[1].allocate(tokens)?).ready())
    }

    /// One tiny request after another, each from `send` to both outcomes.
    fn round_trips(&self, count: u64) -> Result<Duration> {
        let start = Instant::now();
        for _ in 0..count {
            let tx = self.offer(TINY)?;
            self.receive(&tx, TINY)?.wait()?;
            tx.wait()?;
        }
        Ok(start.elapsed())
    }

    /// Each rank's engine has a thread of its own, and keeps many tiny requests open.
    fn stream(&self, count: u64) -> Result<Duration> {
        let (offered, offers) = mpsc::channel();
        let start = Instant::now();
        std::thread::scope(|scope| {
            let generation = scope.spawn(|| {
                let sessions = offers.into_iter().map(|params| self.receive_by(&params, TINY));
                keep_open(sessions, |rx| rx.wait().map(drop))
            });
            let offer = move |_| self.offer(TINY).inspect(|tx| _ = offered.send(tx.params().clone()));
            keep_open((0..count).map(offer), TxSession::wait)?;
            generation.join().expect("the thread does not panic")
        })?;
        Ok(start.elapsed())
    }

    /// From the receive call to its success, with another request of `ahead` tokens already moving.
    fn latency(&self, tokens: u32, ahead: Option<u32>) -> Result<Duration> {
        let tx = self.offer(tokens)?;
        let ahead = match ahead {
            Some(tokens) => {
                let ahead_tx = self.offer(tokens)?;
                let ahead_rx = self.receive(&ahead_tx, tokens)?;
                wait(ahead_tx.reached(SessionState::Transferring))?;
                Some((ahead_rx, ahead_tx))
            }
            None => None,
        };
        let start = Instant::now();
        self.receive(&tx, tokens)?.wait()?;
        let time = start.elapsed();
        if let Some((_, ahead_tx)) = &ahead {
            ahead_tx.wait()?;
        }
        tx.wait()?;
        Ok(time)
    }

    /// A request's latency while a model's kernels fill the GPU. They have ended by the time that it returns.
    fn busy_latency(&self, tokens: u32, model: &[CudaStream]) -> Result<Duration> {
        for stream in model.iter().cycle().take(KERNELS) {
            stream.fill_gpu(KERNEL_TIME)?;
        }
        // The request must not meet the start of a kernel each time.
        std::thread::sleep(
            KERNEL_TIME + KERNEL_TIME * (self.next_id.load(Ordering::Relaxed) % 10) as u32 / 10,
        );
        let time = self.latency(tokens, None)?;
        for stream in model {
            let end = stream.record()?;
            while !end.fired()? {
                std::thread::sleep(KERNEL_TIME);
            }
        }
        Ok(time)
    }
}

/// Waits for the oldest session whenever `AT_ONCE` are open, and at the end for all.
fn keep_open<S>(sessions: impl Iterator<Item = Result<S>>, wait: impl Fn(&S) -> Result<()>) -> Result<()> {
    let mut open = VecDeque::new();
    for session in sessions {
        open.push_back(session?);
        if open.len() == AT_ONCE
            && let Some(oldest) = open.pop_front()
        {
            wait(&oldest)?;
        }
    }
    open.iter().try_for_each(wait)
}

fn measure(criterion: &mut Criterion, device: Device, transport: &str) -> Result<()> {
    let link = format!("{}-{transport}", if device.is_gpu() { "gpu" } else { "host" });
    let pair =
        Pair::new(&Model::attention(2, 1, 128, DType::Bf16)?, 4 * TINY * AT_ONCE as u32, device, transport)?;
    let mut group = criterion.benchmark_group(format!("tiny/{link}"));
    group.throughput(Throughput::Elements(1)).bench_function("round-trip", |bencher| {
        bencher.iter_custom(|count| pair.round_trips(count).expect("the requests arrive"));
    });
    group.bench_function("stream", |bencher| {
        bencher.iter_custom(|count| pair.stream(count).expect("the requests arrive"));
    });
    group.finish();

    let pair = Pair::new(&Model::named("llama-3.1-8b", DType::Bf16)?, 2 * (LONG + SHORT), device, transport)?;
    let mut group = criterion.benchmark_group(format!("queueing/{link}"));
    for (name, tokens, ahead) in
        [("long", LONG, None), ("short", SHORT, None), ("short-behind-long", SHORT, Some(LONG))]
    {
        group.sampling_mode(SamplingMode::Flat).sample_size(10).bench_function(name, |bencher| {
            let once = |_| pair.latency(tokens, ahead).expect("the requests arrive");
            bencher.iter_custom(|count| (0..count).map(once).sum());
        });
    }
    let Device::Cuda(ordinal) = device else { return Ok(()) };
    for (name, tokens, streams) in [
        ("long-beside-a-model", LONG, 1),
        ("short-beside-a-model", SHORT, 1),
        ("short-beside-many-streams", SHORT, MANY_STREAMS),
    ] {
        let model: Vec<_> = (0..streams).map(|_| CudaStream::new(ordinal)).collect::<Result<_>>()?;
        group.bench_function(name, |bencher| {
            let once = |_| pair.busy_latency(tokens, &model).expect("the requests arrive");
            bencher.iter_custom(|count| (0..count).map(once).sum());
        });
    }
    Ok(())
}

fn main() -> Result<()> {
    let mut criterion = Criterion::default().configure_from_args();
    let has_gpu = Device::gpu_count().is_ok();
    let devices = if has_gpu { vec![Device::Cuda(0), Device::Host] } else { vec![Device::Host] };
    for device in devices {
        for transport in ["local", "tcp"] {
            measure(&mut criterion, device, transport)?;
        }
    }
    criterion.final_summary();
    Ok(())
}
