//! `disagg._native`: the transceiver's types, wrapped one for one. The doc comments are Python's docstrings.
//!
//! The transceiver's threads never take the GIL, so they neither wait for the engine nor hold up its exit. What
//! they drop, PyO3 releases on the next call from Python.
#![allow(unsafe_code)]

mod arguments;
mod cache;
mod command;
mod convert;
mod dlpack;
mod doorbell;
mod group;
mod kv_cache_transceiver;
mod log;
mod model;
mod repr;
mod request;
mod session;
mod settings;
mod signal;
mod transceiver;
mod unforked;
mod waiting;

use pyo3::prelude::*;

#[pymodule]
#[pyo3(name = "_native")]
mod native {
    #[pymodule_export]
    use crate::{
        cache::{BufferTensor, KvCache, KvCacheManager, Pages},
        command::run_command,
        convert::remedy,
        dlpack::Tensor,
        doorbell::Doorbell,
        group::TcpGroup,
        kv_cache_transceiver::{KvCacheTransceiver, Request, TransferStatus},
        log::divert_log,
        model::{Buffer, Holding, Model},
        request::{Aux, Grant, KvSlice, RequestParams},
        session::{Received, Receiver, RxSession, Session, Status, TxSession},
        settings::Settings,
        signal::{ProgressWord, Signal},
        transceiver::{Transceiver, shut_all_down},
        waiting::Pending,
    };

    #[pymodule_export]
    #[allow(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(_module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        crate::log::start();
        Ok(())
    }
}
