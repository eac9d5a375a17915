//! Keeps every call that may block off the runtime's threads.
//!
//! A communicator has two threads. The worker makes its calls, and may be stuck in the driver behind a `cudaFree`
//! that waits for our kernel. So the abort that ends that kernel comes from the other, its keeper.
//!
//! The worker also waits for its own kernels. The rank's poller cannot, since such a `cudaFree` may hold that up too.

use std::ffi::CStr;
use std::sync::mpsc;
use std::thread;

use disagg_core::Result;
use disagg_memory::process::{self, no_thread};
use disagg_memory::{Device, Region};
use disagg_transport::{async_trait, blocking};
use tokio::sync::mpsc::Receiver;
use tokio::sync::oneshot;

use crate::communicator::{Communicator, Role, aborted};
use crate::library::Library;
use crate::protocol::{Backend, Pipe};
use crate::sys::UniqueId;

const WORKER: &str = "disagg-nccl";
const KEEPER: &str = "disagg-nccl-end";

/// NCCL on one GPU.
#[derive(Clone, Copy)]
pub struct Gpu {
    pub library: Library,
    pub ordinal: u32,
    /// The only one of its networks that NCCL may use, unless `NCCL_NET` names another.
    pub network: Option<&'static CStr>,
}

struct Threads {
    /// It holds one job at most, since each is waited for.
    jobs: mpsc::Sender<Job>,
    /// Dropping it wakes the keeper.
    alive: mpsc::Sender<()>,
    /// Whether the worker has joined. It closes when the keeper ends.
    reports: Receiver<Result<()>>,
}

struct Job {
    buffers: Vec<Region>,
    started: oneshot::Sender<()>,
    ended: oneshot::Sender<Result<()>>,
}

#[async_trait]
impl Backend for Gpu {
    async fn unique_id(&self) -> Result<UniqueId> {
        let library = self.library;
        blocking(move || library.unique_id()).await
    }

    async fn join(&self, id: UniqueId, role: Role) -> Result<Box<dyn Pipe>> {
        let (jobs, queue) = mpsc::channel();
        let (alive, dropped) = mpsc::channel();
        let gpu = *self;
        let (report, reports) = tokio::sync::mpsc::channel(1);
        let keep = move || {
            let join_and_serve = |communicator: &Communicator| {
                let _entered = gpu.device().enter()?;
                communicator.join(id, gpu.network)?;
                let _ = report.try_send(Ok(()));
                serve(communicator, queue);
                Ok(())
            };
            let work = |communicator: &Communicator| {
                if let Err(error) = join_and_serve(communicator) {
                    let _ = report.try_send(Err(error));
                }
            };
            if let Err(error) = gpu.keep(role, work, dropped) {
                let _ = report.try_send(Err(error));
            }
        };
        let mut threads = Threads { jobs, alive, reports };
        process::spawn(KEEPER, keep)?;
        threads.reports.recv().await.ok_or_else(aborted)??;
        Ok(Box::new(threads))
    }
}

impl Gpu {
    fn device(self) -> Device {
        Device::Cuda(self.ordinal)
    }

    /// The keeper's job: runs `work` on the worker's thread with a new communicator, and aborts that once the sender
    /// of `dropped` is dropped.
    fn keep(
        self,
        role: Role,
        work: impl FnOnce(&Communicator) + Send,
        dropped: mpsc::Receiver<()>,
    ) -> Result<()> {
        let _entered = self.device().enter()?;
        let communicator = Communicator::new(self.library, self.ordinal, role)?;
        thread::scope(|scope| {
            let worker = thread::Builder::new().name(WORKER.into());
            worker.spawn_scoped(scope, || work(&communicator)).map_err(no_thread)?;
            _ = dropped.recv();
            communicator.abort();
            Ok(())
        })
    }
}

fn serve(communicator: &Communicator, queue: mpsc::Receiver<Job>) {
    for Job { buffers, started, ended } in queue {
        let result = communicator.transfer(buffers, || _ = started.send(()));
        let _ = ended.send(result);
    }
}

#[async_trait]
impl Pipe for Threads {
    async fn transfer(&mut self, buffers: Vec<Region>, started: oneshot::Sender<()>) -> Result<()> {
        let (ended, end) = oneshot::channel();
        self.jobs.send(Job { buffers, started, ended }).map_err(|_| aborted())?;
        end.await.map_err(|_| aborted())?
    }

    async fn abort(self: Box<Self>) -> Result<()> {
        let Self { jobs, alive, mut reports } = *self;
        drop((jobs, alive));
        reports.recv().await.unwrap_or(Ok(()))
    }
}
