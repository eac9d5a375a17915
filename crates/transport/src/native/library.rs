//! A C library that is loaded at run time, so that building needs no headers and a host without it still starts.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use disagg_core::{Error, Result, ensure, error};
use disagg_memory::process::{self, Activity, OwningProcess};
use parking_lot::Mutex;

use super::signals::keeping_signal_handlers_from;

/// The process that first loaded each library. A library's threads, locks and open devices do not survive a fork.
static LOADED_IN: Mutex<BTreeMap<&str, OwningProcess>> = Mutex::new(BTreeMap::new());

/// How to find a library, and what to tell a user who lacks it.
#[derive(Clone, Copy, Debug)]
pub struct LibraryName {
    /// Its soname.
    pub file: &'static str,
    /// What to do, such as `install libfabric 1.17 or later (Debian: libfabric1)`.
    pub remedy: &'static str,
}

/// A loaded library. It is never unloaded, since its threads and exit handlers may outlive us.
#[derive(Debug)]
pub struct Library {
    name: LibraryName,
    handle: usize,
}

impl Library {
    /// Loads the file at `path`. Without one, the copy that the process already has comes before a search.
    ///
    /// # Safety
    /// The file must be that library: its initialisers run.
    ///
    /// # Errors
    /// [`Unavailable`](disagg_core::ErrorKind::Unavailable), with the loader's reason and the remedy.
    /// [`Invalid`](disagg_core::ErrorKind::Invalid) in a child that was forked after it was loaded.
    pub unsafe fn load(name: LibraryName, path: Option<&Path>) -> Result<Self> {
        let file = CString::new(path.unwrap_or(Path::new(name.file)).as_os_str().as_bytes())
            .map_err(|_| error!(Invalid, "the path of {} has a zero byte", name.file))?;
        let _activity = Activity::begin()?;
        let is_inherited = LOADED_IN.lock().get(name.file).is_some_and(|process| process.is_inherited());
        ensure!(
            !is_inherited,
            Invalid,
            "{} was loaded before this process was forked, and does not survive that; fork before the first \
             transceiver starts, or start a new program instead (in Python, multiprocessing's \"spawn\")",
            name.file
        );
        let library = keeping_signal_handlers_from(path, || {
            // SAFETY: the name ends with a zero, and the caller vouches for the file. The loader's message is
            // this thread's own, and is copied before the next call.
            unsafe {
                let handle = libc::dlopen(file.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL);
                if !handle.is_null() {
                    return Ok(Self { name, handle: handle.expose_provenance() });
                }
                let reason = libc::dlerror();
                let reason = if reason.is_null() { &file } else { CStr::from_ptr(reason) };
                Err(error!(Unavailable, "{}; {}", reason.to_string_lossy(), name.remedy))
            }
        })?;
        LOADED_IN.lock().entry(name.file).or_insert_with(|| {
            process::precede_exit_handlers();
            OwningProcess::current()
        });
        Ok(library)
    }

    /// A function, in its default version.
    ///
    /// # Safety
    /// `F` must be a pointer to a function of that signature.
    ///
    /// # Errors
    /// If the library lacks it.
    pub unsafe fn function<F: Copy>(&self, name: &CStr) -> Result<F> {
        // SAFETY: the handle stays open, and the rest is the caller's promise.
        unsafe { self.cast(name, libc::dlsym(self.handle(), name.as_ptr())) }
    }

    /// A function in one version of the library's ABI.
    ///
    /// # Safety
    /// As for [`function`](Self::function).
    ///
    /// # Errors
    /// If the library lacks it.
    pub unsafe fn versioned<F: Copy>(&self, name: &CStr, version: &CStr) -> Result<F> {
        // SAFETY: the handle stays open, and the rest is the caller's promise.
        unsafe { self.cast(name, libc::dlvsym(self.handle(), name.as_ptr(), version.as_ptr())) }
    }

    /// The error for a library that is too old. `finding` says how, as in `is version 1.9`.
    pub fn too_old(&self, finding: impl std::fmt::Display) -> Error {
        error!(Unavailable, "{} {finding}; {}", self.name.file, self.name.remedy)
    }

    fn handle(&self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.handle)
    }

    unsafe fn cast<F: Copy>(&self, name: &CStr, address: *mut c_void) -> Result<F> {
        const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
        if address.is_null() {
            return Err(self.too_old(format_args!("has no {}", name.to_string_lossy())));
        }
        // SAFETY: the caller says that `F` is this function's pointer type.
        Ok(unsafe { std::mem::transmute_copy(&address) })
    }
}
