//! Undoes what C libraries do to the whole process as they start: they catch signals, and set variables.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsString, c_int, c_void};
use std::mem::zeroed;
use std::ptr::{null, null_mut};

use parking_lot::ReentrantMutex;

/// The base addresses of the objects that were loaded at our request.
static OUR_OBJECTS: ReentrantMutex<RefCell<BTreeSet<usize>>> =
    ReentrantMutex::new(RefCell::new(BTreeSet::new()));

/// Runs `start`, and then puts back the environment, this thread's signal stack, and each signal handler that
/// now lies in a library that we loaded. A handler that the engine installs meanwhile stays.
pub fn undisturbed<T>(start: impl FnOnce() -> T) -> T {
    let ours = OUR_OBJECTS.lock();
    let (objects, variables) = (loaded_objects(), variables());
    let (handlers, stack) = (Vec::from_iter((1..=libc::SIGRTMAX()).map(handler)), signal_stack());
    let output = start();

    ours.borrow_mut().extend(loaded_objects().difference(&objects));
    for (signal, before) in (1..).zip(handlers) {
        let now = handler(signal).sa_sigaction;
        if now != before.sa_sigaction && object_at(now).is_some_and(|base| ours.borrow().contains(&base)) {
            // SAFETY: it is the action that the system gave us for this signal.
            unsafe { libc::sigaction(signal, &before, null_mut()) };
        }
    }
    if signal_stack().ss_sp != stack.ss_sp {
        // SAFETY: it is this thread's earlier stack, whose owner has had no chance to free it.
        unsafe { libc::sigaltstack(&stack, null_mut()) };
    }
    restore(&variables);
    output
}

fn variables() -> BTreeMap<OsString, OsString> {
    std::env::vars_os().collect()
}

fn restore(before: &BTreeMap<OsString, OsString>) {
    let now = variables();
    for name in now.keys().chain(before.keys()).filter(|name| now.get(*name) != before.get(*name)) {
        // SAFETY: this races with C code that reads the environment, exactly as the library's own change has
        // just done. Nothing is written if it changed nothing.
        unsafe {
            match before.get(name) {
                Some(value) => std::env::set_var(name, value),
                None => std::env::remove_var(name),
            }
        }
    }
}

fn handler(signal: c_int) -> libc::sigaction {
    // SAFETY: all zeros is a valid value of the C struct, and the call only fills it.
    unsafe {
        let mut action = zeroed();
        libc::sigaction(signal, null(), &mut action);
        action
    }
}

fn signal_stack() -> libc::stack_t {
    // SAFETY: all zeros is a valid value of the C struct, and the call only fills it.
    unsafe {
        let mut stack = zeroed();
        libc::sigaltstack(null(), &mut stack);
        stack
    }
}

fn object_at(address: usize) -> Option<usize> {
    // SAFETY: all zeros is a valid value of the C struct, and the address is only looked up.
    unsafe {
        let mut found: libc::Dl_info = zeroed();
        (libc::dladdr(std::ptr::without_provenance(address), &mut found) != 0).then(|| found.dli_fbase.addr())
    }
}

fn loaded_objects() -> BTreeSet<usize> {
    unsafe extern "C" fn note(object: *mut libc::dl_phdr_info, _: usize, bases: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid record, and the set that it was given below.
        unsafe { (*bases.cast::<BTreeSet<usize>>()).insert((*object).dlpi_addr as usize) };
        0
    }
    let mut bases = BTreeSet::new();
    // SAFETY: the set outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut bases).cast()) };
    bases
}
