//! The part of `nccl.h` that we call.

use std::ffi::{c_char, c_int, c_uint, c_void};

use disagg_core::Result;
use disagg_transport::native::Library;

pub type Status = c_int;
pub const SUCCESS: Status = 0;
pub const INVALID_USAGE: Status = 5;
pub const REMOTE_ERROR: Status = 6;
pub const IN_PROGRESS: Status = 7;

pub const UINT8: c_int = 1;
pub const UNDEFINED: c_int = c_int::MIN;
pub const CONFIG_MAGIC: c_uint = 0xcafe_beef;
/// The release whose `ncclConfig_t` ended where [`Config`] does. Later ones give the rest their defaults.
pub const CONFIG_VERSION: c_uint = 21_700;

pub type Comm = *mut c_void;
pub type Stream = *mut c_void;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId {
    pub internal: [u8; 128],
}

#[repr(C)]
pub struct Config {
    pub size: usize,
    pub magic: c_uint,
    pub version: c_uint,
    pub blocking: c_int,
    pub cga_cluster_size: c_int,
    pub min_ctas: c_int,
    pub max_ctas: c_int,
    pub net_name: *const c_char,
}

pub type GetVersion = unsafe extern "C" fn(*mut c_int) -> Status;
/// `ncclSend` and `ncclRecv`: the buffer, the count, the element type and the peer's rank come first.
pub type Transfer = unsafe extern "C" fn(*mut c_void, usize, c_int, c_int, Comm, Stream) -> Status;

#[derive(Clone, Copy, Debug)]
pub struct Functions {
    pub get_unique_id: unsafe extern "C" fn(*mut UniqueId) -> Status,
    pub comm_init_rank_config: unsafe extern "C" fn(*mut Comm, c_int, UniqueId, c_int, *mut Config) -> Status,
    pub comm_get_async_error: unsafe extern "C" fn(Comm, *mut Status) -> Status,
    pub comm_abort: unsafe extern "C" fn(Comm) -> Status,
    pub group_start: unsafe extern "C" fn() -> Status,
    pub group_end: unsafe extern "C" fn() -> Status,
    pub send: Transfer,
    pub recv: Transfer,
    pub get_error_string: unsafe extern "C" fn(Status) -> *const c_char,
}

impl Functions {
    /// # Safety
    /// `library` must be NCCL.
    pub unsafe fn of(library: &Library) -> Result<Self> {
        // SAFETY: each field has the signature of the function that it is named for.
        unsafe {
            Ok(Self {
                get_unique_id: library.function(c"ncclGetUniqueId")?,
                comm_init_rank_config: library.function(c"ncclCommInitRankConfig")?,
                comm_get_async_error: library.function(c"ncclCommGetAsyncError")?,
                comm_abort: library.function(c"ncclCommAbort")?,
                group_start: library.function(c"ncclGroupStart")?,
                group_end: library.function(c"ncclGroupEnd")?,
                send: library.function(c"ncclSend")?,
                recv: library.function(c"ncclRecv")?,
                get_error_string: library.function(c"ncclGetErrorString")?,
            })
        }
    }
}

#[cfg(test)]
mod tests {
    use disagg_testkit::abi::{self, fact};
    use disagg_testkit::layout;

    use super::*;

    #[test]
    fn the_bindings_match_the_header() {
        let constants = vec![
            fact("ncclSuccess", SUCCESS),
            fact("ncclInvalidUsage", INVALID_USAGE),
            fact("ncclRemoteError", REMOTE_ERROR),
            fact("ncclInProgress", IN_PROGRESS),
            fact("ncclUint8", UINT8),
            fact("NCCL_CONFIG_UNDEF_INT", UNDEFINED),
            fact("NCCL_VERSION(2, 17, 0)", CONFIG_VERSION),
            fact("sizeof(ncclResult_t)", size_of::<Status>()),
            fact("sizeof(ncclDataType_t)", size_of::<c_int>()),
            fact("offsetof(ncclConfig_t, splitShare)", size_of::<Config>()),
        ];
        let config = layout!(prefix "ncclConfig_t" = Config {
            size, magic, version, blocking,
            cga_cluster_size = "cgaClusterSize", min_ctas = "minCTAs", max_ctas = "maxCTAs", net_name = "netName",
        });
        let id = layout!("ncclUniqueId" = UniqueId { internal });
        abi::check("nccl", &["nccl.h"], &[constants, config, id].concat());
    }
}
