//! A loaded NCCL, and whether this host and this process suit it.

use std::ffi::CStr;
use std::path::Path;
use std::{env, fmt};

use disagg_core::{Result, ensure, error};
use disagg_transport::native::{self, LibraryName};
use serde::{Deserialize, Serialize};

use crate::sys::{self, Functions, Status, UniqueId};

/// Older releases keep a pending call's state in its thread, which an abort from another may find gone.
const OLDEST: Version = Version(22_700);
const NAME: LibraryName = LibraryName {
    file: "libnccl.so.2",
    remedy: "install NCCL 2.27 or later (pip: nvidia-nccl-cu13), and name it in nccl_library if the loader does \
             not find it",
};

/// As `ncclGetVersion` gives it.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
pub struct Version(pub i32);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The minor number had one digit until 2.9.
        let major = if self.0 < 10_000 { 1000 } else { 10_000 };
        write!(f, "{}.{}.{}", self.0 / major, self.0 % major / 100, self.0 % 100)
    }
}

/// The loaded library.
#[derive(Clone, Copy, Debug)]
pub struct Library {
    pub version: Version,
    pub functions: Functions,
}

impl Library {
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let mut version = Version(0);
        // SAFETY: the file has NCCL's name, or the user says that it is NCCL. The call gets a valid pointer.
        let functions = unsafe {
            let library = native::Library::load(NAME, path)?;
            library.function::<sys::GetVersion>(c"ncclGetVersion")?(&mut version.0);
            if version < OLDEST {
                return Err(library.too_old(format_args!("is version {version}")));
            }
            Functions::of(&library)?
        };
        ensure!(
            env::var_os("NCCL_COMM_ID").is_none(),
            Unavailable,
            "NCCL_COMM_ID would give every pair the same address; unset it"
        );
        ensure!(
            !is_set_to("NCCL_COMM_BLOCKING", "1"),
            Unavailable,
            "NCCL_COMM_BLOCKING=1 would let a dead peer block a thread for good; unset it"
        );
        Ok(Self { version, functions })
    }

    /// Starts NCCL's listener for one communicator, which ends once both ranks have called it.
    pub fn unique_id(&self) -> Result<UniqueId> {
        let mut id = UniqueId { internal: [0; _] };
        // SAFETY: the pointer is valid.
        self.check("ncclGetUniqueId", unsafe { (self.functions.get_unique_id)(&mut id) })?;
        Ok(id)
    }

    /// Turns the `status` of the call `what` into a result. Work in progress is no error.
    pub fn check(&self, what: &str, status: Status) -> Result<()> {
        if matches!(status, sys::SUCCESS | sys::IN_PROGRESS) {
            return Ok(());
        }
        // SAFETY: it gives a static string for any number.
        let cause = unsafe { CStr::from_ptr((self.functions.get_error_string)(status)) }.to_string_lossy();
        Err(match status {
            sys::REMOTE_ERROR => error!(PeerLost, "{what} failed: {cause}"),
            sys::INVALID_USAGE => {
                error!(
                    Device,
                    "{what} failed: {cause}; its RDMA network may not have started, and ranks that share a GPU each \
                     need their own NCCL_HOSTID"
                )
            }
            _ => error!(Device, "{what} failed: {cause}"),
        })
    }
}

/// Whether NCCL can leave this host by anything but sockets.
pub fn has_rdma() -> bool {
    // EFA takes a plug-in, which the user must name.
    let has_plugin = env::var_os("NCCL_NET").is_some();
    native::rdma_cards().iter().any(|card| !card.is_efa() || has_plugin)
        && !is_set_to("NCCL_NET", "socket")
        && !is_set_to("NCCL_IB_DISABLE", "1")
}

fn is_set_to(variable: &str, value: &str) -> bool {
    env::var_os(variable).is_some_and(|found| found.eq_ignore_ascii_case(value))
}
