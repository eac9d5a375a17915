//! The few functions that libfabric exports, each in the version whose structs we declare.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;

use disagg_core::{Error, Result, ensure, error};
use disagg_transport::native::{Library, LibraryName};

use crate::sys::{NEWEST_API, OLDEST_API, fi_fabric_attr, fi_info, fid_fabric};

const NAME: LibraryName = LibraryName {
    file: "libfabric.so.1",
    remedy: "install libfabric 1.17 or later (Debian: libfabric1; on AWS: the EFA installer)",
};

/// What `ibv_is_fork_initialized` says where the kernel needs help with a fork, and nobody has asked for it.
const IBV_FORK_DISABLED: c_int = 0;

type GetInfo =
    unsafe extern "C" fn(u32, *const c_char, *const c_char, u64, *const fi_info, *mut *mut fi_info) -> c_int;

/// The loaded library.
#[derive(Clone, Copy, Debug)]
pub struct Api {
    version: u32,
    pub(super) getinfo: GetInfo,
    pub(super) dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    pub(super) freeinfo: unsafe extern "C" fn(*mut fi_info),
    pub(super) fabric: unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int,
    strerror: unsafe extern "C" fn(c_int) -> *const c_char,
    /// From the `libibverbs` that it is linked with, if any.
    fork_status: Option<unsafe extern "C" fn() -> c_int>,
}

impl Api {
    pub fn load(path: Option<&Path>) -> Result<Self> {
        // SAFETY: the user vouches for the file, and the signatures are those of these symbol versions.
        unsafe {
            let library = Library::load(NAME, path)?;
            let version = library.versioned::<unsafe extern "C" fn() -> u32>(c"fi_version", c"FABRIC_1.0")?();
            if version < OLDEST_API {
                return Err(library.too_old(format_args!("is version {}", spell(version))));
            }
            Ok(Self {
                version,
                getinfo: library.versioned(c"fi_getinfo", c"FABRIC_1.3")?,
                dupinfo: library.versioned(c"fi_dupinfo", c"FABRIC_1.3")?,
                freeinfo: library.versioned(c"fi_freeinfo", c"FABRIC_1.3")?,
                fabric: library.versioned(c"fi_fabric", c"FABRIC_1.1")?,
                strerror: library.versioned(c"fi_strerror", c"FABRIC_1.0")?,
                fork_status: library.function(c"ibv_is_fork_initialized").ok(),
            })
        }
    }

    /// The library's own version.
    pub fn version(&self) -> String {
        spell(self.version)
    }

    pub fn is_at_least(&self, major: u32, minor: u32) -> bool {
        self.version >= major << 16 | minor
    }

    /// Once EFA's provider has opened a domain, it aborts the process at any `fork` that the kernel cannot make
    /// safe. We cannot call `ibv_fork_init` for it: only the variable also keeps it off huge pages.
    pub fn check_fork_is_safe(&self) -> Result<()> {
        // SAFETY: it takes nothing.
        let is_disabled = self.fork_status.is_some_and(|status| unsafe { status() } == IBV_FORK_DISABLED);
        // Older versions act on the variable only as they open a domain.
        let is_requested = std::env::var("FI_EFA_FORK_SAFE")
            .is_ok_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_ascii_lowercase()));
        ensure!(
            !is_disabled || is_requested,
            Device,
            "on this kernel EFA would abort the process at its next fork; use Linux 5.13 or later, or start the \
             process with FI_EFA_FORK_SAFE=1"
        );
        Ok(())
    }

    /// The version whose behaviour we ask for.
    pub(super) fn level(&self) -> u32 {
        self.version.min(NEWEST_API)
    }

    /// A call's result, unless that is negative.
    pub(super) fn check(&self, call: &str, result: c_int) -> Result<c_int> {
        if result < 0 { Err(self.error(call, result)) } else { Ok(result) }
    }

    pub(super) fn error(&self, call: &str, code: c_int) -> Error {
        // SAFETY: it takes any number, and gives a static string.
        let reason = unsafe { text((self.strerror)(code.saturating_abs())) };
        error!(Device, "{call} failed: {reason} (FI_LOG_LEVEL=warn says more)")
    }
}

fn spell(version: u32) -> String {
    format!("{}.{}", version >> 16, version & 0xffff)
}

/// # Safety
/// `string` must be null, or end with a zero.
pub(super) unsafe fn text(string: *const c_char) -> String {
    if string.is_null() {
        return String::new();
    }
    // SAFETY: the caller promises that it ends with a zero.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().into()
}
