//! One end of a two-rank communicator, with its stream. One thread drives it, and another may abort it.

use std::ffi::{CStr, c_int};
use std::ptr::{null, null_mut, with_exposed_provenance_mut};
use std::sync::Once;
use std::thread;
use std::time::{Duration, Instant};

use disagg_core::request::Signal;
use disagg_core::{Result, ensure, error};
use disagg_memory::{CudaStream, Device, ProgressWord, Region, process};
use parking_lot::Mutex;

use crate::library::Library;
use crate::sys::{self, Config, UniqueId};

/// The most SMs that a link's kernel occupies. Over sockets NCCL takes two, for 2.7 GB/s; one gave 1.8.
const MAX_CTAS: c_int = 4;
/// The limit for a communicator's first kernel. Each end launches its own without knowing whether the other's runs,
/// so those kernels may wait for each other in a cycle.
const FIRST_KERNEL: Duration = Duration::from_secs(5);
/// A wait spins for this long, and then looks once in each `NAP`.
const SPIN: Duration = Duration::from_millis(5);
const NAP: Duration = Duration::from_micros(200);

/// Its value is the end's rank.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Sender = 0,
    Receiver = 1,
}

/// Memory that a kernel sends or receives, at the address by which the GPU knows it.
struct Buffer {
    address: u64,
    len: usize,
}

/// One `ncclSend` or `ncclRecv`.
struct Call {
    function: sys::Transfer,
    buffer: Buffer,
    peer: c_int,
}

enum State {
    New,
    Live(sys::Comm),
    Aborted,
}

// SAFETY: any thread may use a communicator, one at a time.
unsafe impl Send for State {}

/// Every call needs the GPU [entered](Device::enter).
pub struct Communicator {
    library: Library,
    role: Role,
    device: Device,
    /// Held in NCCL's calls only. While a kernel runs those make no CUDA call, so an abort always gets it.
    state: Mutex<State>,
    /// Dropping it waits for its kernel, so it comes before the memory that the kernel touches.
    stream: CudaStream,
    buffers: Mutex<Vec<Region>>,
    /// A sender's kernel starts by copying `launched` to `running`, which shows the host that it runs.
    launched: ProgressWord,
    running: ProgressWord,
}

impl Communicator {
    pub fn new(library: Library, gpu: u32, role: Role) -> Result<Self> {
        let device = Device::Cuda(gpu);
        Ok(Self {
            library,
            role,
            device,
            state: Mutex::new(State::New),
            stream: CudaStream::new(gpu)?,
            buffers: Mutex::default(),
            launched: ProgressWord::new(device)?,
            running: ProgressWord::new(device)?,
        })
    }

    /// Meets the other end. NCCL connects and allocates on the first transfer, with both ends inside their
    /// calls, so that is done here too, with one word.
    pub fn join(&self, id: UniqueId, network: Option<&'static CStr>) -> Result<()> {
        self.initialise(id, network)?;
        let met = self.wait_until_settled();
        // NCCL has added its exit handlers by now, and a process crashes if they run during an abort.
        static PRECEDED: Once = Once::new();
        PRECEDED.call_once(process::precede_exit_handlers);
        met?;
        let word = self.buffer_of(&self.launched)?;
        // SAFETY: the word outlives the stream.
        unsafe { self.launch([word].into_iter())? };
        self.finish(FIRST_KERNEL)
    }

    /// Sends or receives `buffers` in one kernel. A sender calls `on_start` once that is on the SMs.
    /// After an error the communicator is fit only to be aborted.
    pub fn transfer(&self, buffers: Vec<Region>, on_start: impl FnOnce()) -> Result<()> {
        let mut kept = self.buffers.lock();
        kept.extend(buffers);
        let buffer = |region: &Region| Buffer {
            address: region.as_ptr().expose_provenance() as u64,
            len: region.len() as usize,
        };
        // SAFETY: the buffers are kept until the kernel has ended, or else until the stream has drained.
        unsafe { self.launch(kept.iter().map(buffer))? };
        if self.role == Role::Sender {
            // No CUDA call here: another thread's `cudaFree` may hold the driver until this very kernel ends.
            self.wait(|_| Ok(self.running.value() == self.launched.value()))?;
            on_start();
        }
        self.finish(Duration::MAX)?;
        kept.clear();
        Ok(())
    }

    /// Stops the kernel and NCCL's threads without the peer's help, and frees what NCCL holds. If the two ends
    /// have not met yet, NCCL keeps a little for good.
    pub fn abort(&self) {
        let state = std::mem::replace(&mut *self.state.lock(), State::Aborted);
        if let State::Live(comm) = state {
            // SAFETY: it is live, and nobody else has it any more.
            unsafe { (self.library.functions.comm_abort)(comm) };
        }
    }

    fn initialise(&self, id: UniqueId, network: Option<&'static CStr>) -> Result<()> {
        let mut state = self.state.lock();
        let State::New = *state else { return Err(aborted()) };
        let mut config = Config {
            size: size_of::<Config>(),
            magic: sys::CONFIG_MAGIC,
            version: sys::CONFIG_VERSION,
            blocking: 0,
            cga_cluster_size: sys::UNDEFINED,
            min_ctas: 1,
            max_ctas: MAX_CTAS,
            net_name: network.map_or(null(), CStr::as_ptr),
        };
        let mut comm = null_mut();
        let init = self.library.functions.comm_init_rank_config;
        // SAFETY: both pointers are valid, and NCCL is done with them when it returns.
        let status = unsafe { init(&mut comm, 2, id, self.role as c_int, &mut config) };
        if !comm.is_null() {
            *state = State::Live(comm);
        }
        self.library.check("ncclCommInitRankConfig", status)
    }

    fn buffer_of(&self, word: &ProgressWord) -> Result<Buffer> {
        Ok(Buffer { address: word.address(self.device)?, len: size_of::<u64>() })
    }

    /// Launches one kernel that sends or receives all `buffers`.
    ///
    /// # Safety
    /// The GPU must reach each buffer until the kernel has ended.
    unsafe fn launch(&self, buffers: impl Iterator<Item = Buffer>) -> Result<()> {
        let nccl = &self.library.functions;
        let rank = self.role as c_int;
        let mut calls = Vec::new();
        if self.role == Role::Sender {
            // A send to our own rank copies `launched` to `running`.
            self.launched.bump();
            calls.push(Call { function: nccl.send, buffer: self.buffer_of(&self.launched)?, peer: rank });
            calls.push(Call { function: nccl.recv, buffer: self.buffer_of(&self.running)?, peer: rank });
        }
        let function = if self.role == Role::Sender { nccl.send } else { nccl.recv };
        calls.extend(buffers.map(|buffer| Call { function, buffer, peer: 1 - rank }));

        let state = self.state.lock();
        let State::Live(comm) = *state else { return Err(aborted()) };
        // SAFETY: the communicator is live and ours, the words outlive the stream, and the rest is the caller's
        // promise. A group belongs to its thread, and this one is ended whatever fails inside it.
        unsafe {
            self.library.check("ncclGroupStart", (nccl.group_start)())?;
            let queued = calls.into_iter().try_for_each(|Call { function, buffer, peer }| {
                let start = with_exposed_provenance_mut(buffer.address as usize);
                let status = function(start, buffer.len, sys::UINT8, peer, comm, self.stream.as_raw());
                self.library.check("ncclSend or ncclRecv", status)
            });
            queued.and(self.library.check("ncclGroupEnd", (nccl.group_end)()))
        }
    }

    /// Waits for up to `limit` until the kernel has ended.
    fn finish(&self, limit: Duration) -> Result<()> {
        // NCCL launches from a thread of its own, so until then an event would come before the kernel.
        self.wait_until_settled()?;
        let end = self.stream.record()?;
        let start = Instant::now();
        self.wait(|_| {
            let fired = end.fired()?;
            ensure!(
                fired || start.elapsed() < limit,
                Timeout,
                "the other end's NCCL kernel did not run within {limit:?}"
            );
            Ok(fired)
        })?;
        // A kernel also ends when it gives up, so look for an error once more.
        self.is_settled()?;
        Ok(())
    }

    /// Waits until NCCL's last call has completed.
    fn wait_until_settled(&self) -> Result<()> {
        self.wait(Ok)
    }

    /// Polls for asynchronous errors until `done`, which is told whether NCCL's last call has completed.
    fn wait(&self, done: impl Fn(bool) -> Result<bool>) -> Result<()> {
        let start = Instant::now();
        while !done(self.is_settled()?)? {
            if start.elapsed() < SPIN { thread::yield_now() } else { thread::sleep(NAP) }
        }
        Ok(())
    }

    /// Whether NCCL's last call has completed. It fails if NCCL has met an asynchronous error.
    fn is_settled(&self) -> Result<bool> {
        let state = self.state.lock();
        let State::Live(comm) = *state else { return Err(aborted()) };
        let mut status = sys::SUCCESS;
        // SAFETY: the communicator is live and ours, and the pointer is valid.
        let asked = unsafe { (self.library.functions.comm_get_async_error)(comm, &mut status) };
        self.library.check("ncclCommGetAsyncError", asked)?;
        self.library.check("the NCCL communicator", status)?;
        Ok(status == sys::SUCCESS)
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.abort();
    }
}

pub fn aborted() -> disagg_core::Error {
    error!(Device, "the NCCL communicator was aborted")
}
