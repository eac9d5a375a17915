//! Blocks one thread until the work that is queued on a GPU, on whatever stream, has ended.
//!
//! The calls that are meant for this, `cuCtxRecordEvent` and `cuCtxSynchronize`, invalidate every graph capture in the
//! context, on any thread and in any mode, and no call tells whether there is one. But the driver also waits before
//! it takes away what a kernel might be using, and that leaves captures alone. On an H200 with driver 580:
//!
//! | Call | Waits for | Other threads' launches |
//! |---|---|---|
//! | Unloading an empty module | What is queued at the call, in the primary context and its green contexts | Go on |
//! | `cuMemFree`, or loading a module | The same | Wait too |
//!
//! So empty modules are loaded in advance, and each wait unloads one. NVIDIA does not promise that either call
//! waits, so each is tried behind a kernel of ours before it is trusted.

use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::time::{Duration, Instant};

use cudarc::driver::sys;
use disagg_core::{Result, error};
use parking_lot::Mutex;

use super::context::Kernel;
use super::driver::{self, Status, cu};

const EMPTY_PTX: &str = ".version 7.0\n.target sm_75\n.address_size 64\n\0";
/// An idle GPU loads as many in 10 ms, and they take none of its memory.
const MODULES: usize = 1024;
/// On a busy GPU each load waits for kernels, so fewer are loaded.
const LOADING_TIME: Duration = Duration::from_millis(20);
/// A call that does not wait returns in microseconds.
const TRIAL_TIME: Duration = Duration::from_millis(2);
/// A call that does not wait can pass one trial, if its thread happens to be preempted.
const TRIALS: usize = 3;

pub(super) enum Barrier {
    Unloading(EmptyModules),
    Freeing,
    Absent,
}

impl Barrier {
    /// The first way that waits on this driver.
    ///
    /// # Safety
    /// The GPU must be current, `stream` be one of its streams, and `keep_busy` that kernel.
    pub unsafe fn find(stream: sys::CUstream, keep_busy: Kernel) -> Self {
        let unloading = EmptyModules::new().map(Self::Unloading);
        for barrier in unloading.into_iter().chain([Self::Freeing]) {
            // SAFETY: the caller's promise.
            if (0..TRIALS).all(|_| unsafe { barrier.passes_trial(stream, keep_busy) } == Ok(true)) {
                return barrier;
            }
        }
        Self::Absent
    }

    unsafe fn passes_trial(&self, stream: sys::CUstream, keep_busy: Kernel) -> Result<bool> {
        // SAFETY: the handles are live, and the kernel takes one number and touches no memory.
        unsafe {
            keep_busy.launch(stream, 1, 1, [TRIAL_TIME.as_nanos() as u64])?;
            self.wait()?;
            Ok(driver::cuStreamQuery(stream) == Status::SUCCESS)
        }
    }

    pub fn check_present(&self) -> Result<()> {
        match self {
            Self::Absent => Err(error!(Unavailable, "this driver has no safe way to wait for all streams")),
            _ => Ok(()),
        }
    }

    /// The GPU must be current.
    pub fn wait(&self) -> Result<()> {
        match self {
            // SAFETY: the module is ours, has no kernels, and is not used again.
            Self::Unloading(modules) => unsafe { cu!(cuModuleUnload(modules.take()?)) },
            Self::Freeing => {
                let mut byte = 0;
                // SAFETY: the pointer is valid, and nothing else knows of the allocation.
                unsafe {
                    cu!(cuMemAlloc_v2(&mut byte, 1))?;
                    cu!(cuMemFree_v2(byte))
                }
            }
            Self::Absent => self.check_present(),
        }
    }
}

pub(super) struct EmptyModules {
    /// Compiled once, since loading PTX takes 6 ms where the driver has no cache.
    image: Vec<u8>,
    loaded: Mutex<Vec<usize>>,
}

impl EmptyModules {
    fn new() -> Result<Self> {
        let modules = Self { image: compile(EMPTY_PTX)?, loaded: Mutex::default() };
        modules.load(&mut modules.loaded.lock())?;
        Ok(modules)
    }

    fn take(&self) -> Result<sys::CUmodule> {
        let mut loaded = self.loaded.lock();
        loop {
            if let Some(module) = loaded.pop() {
                return Ok(with_exposed_provenance_mut(module));
            }
            self.load(&mut loaded)?;
        }
    }

    fn load(&self, loaded: &mut Vec<usize>) -> Result<()> {
        loaded.push(self.load_one()?);
        // The first has waited for the queue, however long that was.
        let deadline = Instant::now() + LOADING_TIME;
        while loaded.len() < MODULES && Instant::now() < deadline {
            loaded.push(self.load_one()?);
        }
        Ok(())
    }

    fn load_one(&self) -> Result<usize> {
        let mut module = null_mut();
        // SAFETY: the pointer is valid, and the image is the driver's own.
        unsafe { cu!(cuModuleLoadData(&mut module, self.image.as_ptr().cast()))? };
        Ok(module.expose_provenance())
    }
}

fn compile(ptx: &str) -> Result<Vec<u8>> {
    let mut link = null_mut();
    // SAFETY: the pointer is valid, and there are no options.
    unsafe { cu!(cuLinkCreate_v2(0, null_mut(), null_mut(), &mut link))? };
    let complete = || {
        let kind = sys::CUjitInputType::CU_JIT_INPUT_PTX;
        let text = ptx.as_ptr().cast_mut().cast();
        let mut image = null_mut();
        let mut len = 0;
        // SAFETY: the driver only reads the text. The image that it gives lives as long as the link.
        unsafe {
            cu!(cuLinkAddData_v2(link, kind, text, ptx.len(), c"empty".as_ptr(), 0, null_mut(), null_mut()))?;
            cu!(cuLinkComplete(link, &mut image, &mut len))?;
            Ok(std::slice::from_raw_parts(image.cast::<u8>(), len).to_vec())
        }
    };
    let image = complete();
    // SAFETY: the link is ours, and is not used again.
    unsafe { driver::cuLinkDestroy(link) };
    image
}
