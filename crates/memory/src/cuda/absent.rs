//! Takes the place of the `cuda` module when that feature is off: every GPU is an error that says so.

use std::any::Any;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use disagg_core::planner::View;
use disagg_core::request::Signal;
use disagg_core::{Halt, Result, error};

use crate::share::{CudaBacking, Files};
use crate::task::Done;
use crate::{CopyJob, Poller, Region};

macro_rules! unavailable {
    ($(fn $name:ident($($input:ty),*) -> $output:ty;)*) => {$(
        pub(crate) fn $name($(_: $input),*) -> Result<$output> {
            Err(error!(Unavailable, "this build has no GPU support; enable the `cuda` feature"))
        }
    )*};
}

unavailable! {
    fn device_count() -> u32;
    fn free_bytes(u32) -> u64;
    fn enter(u32) -> Current;
    fn pci_address(u32) -> String;
    fn is_under_mps(u32) -> bool;
    fn flush_remote_writes(u32) -> ();
    fn queued_work(u32) -> Arc<dyn Signal>;
    fn wait_for_queued_work(u32) -> ();
    fn outliving_queued_work(u32, Arc<dyn Any + Send + Sync>) -> Box<dyn Any + Send + Sync>;
    fn allocate(u32, u64) -> Region;
    fn allocate_plain(u32, u64) -> Region;
    fn allocation_end(u32, u64) -> u64;
    fn dma_buf(u32, Range<u64>) -> OwnedFd;
    fn check_on_device(u32, Range<u64>) -> ();
    fn fill(u32, &Region, u8) -> ();
    fn pin(u32, &Region) -> (Region, u64);
    fn export(u32, &Region) -> (CudaBacking, u64, Files);
    fn import(u32, &CudaBacking, &mut dyn FnMut() -> Result<OwnedFd>) -> Region;
}

pub(crate) unsafe fn copy(_: u32, _: u64, _: u64, _: usize) -> Result<()> {
    device_count().map(drop)
}

pub(crate) fn retry_after_frees<T>(_: u32, attempt: impl Fn() -> Result<T>) -> Result<T> {
    attempt()
}

/// Like the real guard, it stays on its thread.
pub(crate) type Current = std::marker::PhantomData<*const ()>;

pub(crate) enum GpuCopier {}

impl GpuCopier {
    unavailable! {
        fn new(u32, Option<u32>, &Poller) -> Self;
    }

    pub fn submit(&self, _: CopyJob, _: Done) {
        match *self {}
    }

    pub fn warm_up(&self) {
        match *self {}
    }

    pub fn launch_early(&self) {
        match *self {}
    }
}

pub(crate) enum Checksummer {}

impl Checksummer {
    unavailable! {
        fn new(u32) -> Self;
    }

    pub unsafe fn run(&self, _: &[Region], _: &View, _: &Halt) -> Result<Vec<u32>> {
        match *self {}
    }
}
