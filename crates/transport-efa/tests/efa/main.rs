//! The `efa` transport on the libfabric that the loader finds, alone and behind a shim that plays EFA.
//!
//! GPU tests need `--features disagg-testkit/cuda`, and those on `shm` a libfabric that is built with CUDA.

mod cards;
mod conformance;
mod ends;
mod fence;
mod loading;
mod shim;

use std::ffi::CStr;
use std::sync::atomic::{AtomicI64, Ordering};

use disagg_memory::Device;
use disagg_testkit::present;
use disagg_transport::Transport;
use disagg_transport::native::{Library, LibraryName};
use disagg_transport_efa::Efa;

use shim::Shim;

fn provider(name: &str) -> Option<Efa> {
    let efa = Efa::default().provider(Some(name.into()));
    present("libfabric", efa.probe(Device::Host)).map(|_| efa)
}

impl Shim {
    fn efa(&self) -> Efa {
        Efa::default().library(Some(self.path()))
    }

    fn count(&self, counter: &CStr) -> i64 {
        self.counts::<1>(counter)[0]
    }

    #[allow(unsafe_code)]
    fn counts<const N: usize>(&self, counters: &CStr) -> [i64; N] {
        // SAFETY: it is our own library, which stays loaded, and the symbol is at least `N` atomic longs.
        let counters: &[AtomicI64; N] = unsafe {
            let library = Library::load(LibraryName { file: "shim.so", remedy: "" }, Some(&self.path()));
            library.unwrap().function(counters).unwrap()
        };
        counters.each_ref().map(|counter| counter.load(Ordering::Relaxed))
    }
}
