//! Stands in for a model that keeps the context rank's GPU busy.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use disagg_transceiver::{CudaEvent, CudaStream, Result, Signal};

use crate::failed;

/// About that of a product of two bf16 matrices of 8192 × 8192 on an H100.
const KERNEL_TIME: Duration = Duration::from_micros(1400);
/// An engine queues a whole step ahead, and a transfer must not wait for all of that.
const QUEUED_KERNELS: usize = 128;

pub struct BusyModel(CudaStream);

impl BusyModel {
    pub fn new(ordinal: u32) -> Result<Self> {
        CudaStream::new(ordinal).map(Self)
    }

    /// Runs `work` while the model's kernels follow one another.
    pub fn beside<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut queued = VecDeque::new();
        self.top_up(&mut queued)?;
        let is_done = AtomicBool::new(false);
        thread::scope(|scope| {
            let feeder = scope.spawn(|| {
                while !is_done.load(Ordering::Relaxed) {
                    thread::sleep(10 * KERNEL_TIME);
                    self.top_up(&mut queued)?;
                }
                self.wait_until_idle()
            });
            let output = work();
            is_done.store(true, Ordering::Relaxed);
            feeder.join().map_err(|_| failed("the model's thread panicked"))??;
            output
        })
    }

    fn top_up(&self, queued: &mut VecDeque<CudaEvent>) -> Result<()> {
        while queued.front().map(Signal::fired).transpose()? == Some(true) {
            queued.pop_front();
        }
        while queued.len() < QUEUED_KERNELS {
            self.0.fill_gpu(KERNEL_TIME)?;
            queued.push_back(self.0.record()?);
        }
        Ok(())
    }

    fn wait_until_idle(&self) -> Result<()> {
        let end = self.0.record()?;
        while !end.fired()? {
            thread::sleep(KERNEL_TIME);
        }
        Ok(())
    }
}
