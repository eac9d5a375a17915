//! Starts threads so that a transceiver can join all of its own.

use std::cell::RefCell;
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use disagg_core::{Error, Result, error};
use parking_lot::Mutex;

use super::{Activity, OwningProcess, check_not_forked_amid_work};

/// A link's library may take two seconds to give up on a silent peer. An abort took 1.1 s with NCCL 2.28.
pub(super) const STOP_TIMEOUT: Duration = Duration::from_secs(3);
pub(super) const POLL_INTERVAL: Duration = Duration::from_micros(200);

static GROUPS: Mutex<Vec<Weak<Group>>> = Mutex::new(Vec::new());

thread_local!(static MEMBERSHIP: RefCell<Option<Membership>> = const { RefCell::new(None) });

/// One transceiver's threads. A thread that one of them [spawns](spawn) is one of them too.
///
/// Dropping this tells them to stop and joins them, and so does the process's exit. One that is stuck for three
/// seconds is left behind.
pub struct Threads {
    group: Arc<Group>,
    process: OwningProcess,
}

#[derive(Default)]
struct Group {
    handles: Mutex<Vec<JoinHandle<()>>>,
    stops: Mutex<Vec<Stop>>,
}

type Stop = Box<dyn FnOnce(Instant) + Send>;

struct Membership {
    group: Option<Arc<Group>>,
    _activity: Activity,
}

impl Threads {
    /// None yet.
    ///
    /// # Errors
    /// As for [`Activity::begin`].
    pub fn new() -> Result<Self> {
        let _activity = Activity::begin()?;
        let group = Arc::default();
        let mut groups = GROUPS.lock();
        groups.retain(|other| other.strong_count() > 0);
        groups.push(Arc::downgrade(&group));
        Ok(Self { group, process: OwningProcess::current() })
    }

    /// Runs `start`, and takes over the threads that it spawns.
    pub fn adopt<T>(&self, start: impl FnOnce() -> T) -> T {
        struct Restore(Option<Membership>);
        impl Drop for Restore {
            fn drop(&mut self) {
                MEMBERSHIP.set(self.0.take());
            }
        }
        let _outer = Restore(MEMBERSHIP.replace(Some(Membership::new(Some(self.group.clone())))));
        start()
    }

    /// What a runtime's threads must call as they start. The runtime joins those itself, [on the stop](Self::on_stop).
    pub fn enrolment(&self) -> impl Fn() + Send + Sync + use<> {
        let group = self.group.clone();
        move || MEMBERSHIP.set(Some(Membership::new(Some(group.clone()))))
    }

    /// Adds a call that makes some of the threads end, and may block until the deadline that it is given. The last
    /// that was added runs first.
    pub fn on_stop(&self, stop: impl FnOnce(Instant) + Send + 'static) {
        self.group.stops.lock().push(Box::new(stop));
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        if self.process.is_inherited() {
            return std::mem::forget(self.group.clone());
        }
        let _activity = Activity::new();
        let deadline = Instant::now() + STOP_TIMEOUT;
        self.group.ask_to_stop(deadline);
        while !self.group.join_finished() && Instant::now() < deadline {
            thread::sleep(POLL_INTERVAL);
        }
    }
}

impl Group {
    fn ask_to_stop(self: &Arc<Self>, deadline: Instant) {
        if self.stops.lock().is_empty() {
            return;
        }
        // The caller may be inside the engine's own runtime, where tokio refuses to wait.
        let group = self.clone();
        if spawn_in(Some(self.clone()), "disagg-stop", move || group.run_stops(deadline)).is_err() {
            self.run_stops(deadline);
        }
    }

    fn run_stops(&self, deadline: Instant) {
        let stops = std::mem::take(&mut *self.stops.lock());
        for stop in stops.into_iter().rev() {
            stop(deadline);
        }
    }

    /// Gives whether none is left but the caller.
    fn join_finished(&self) -> bool {
        let mut handles = self.handles.lock();
        let finished = Vec::from_iter(handles.extract_if(.., |handle| handle.is_finished()));
        let is_done = handles.iter().all(|handle| handle.thread().id() == thread::current().id());
        drop(handles);
        for handle in finished {
            // A panic has been reported already.
            let _ = handle.join();
        }
        is_done
    }
}

impl Membership {
    fn new(group: Option<Arc<Group>>) -> Self {
        Self { group, _activity: Activity::new() }
    }
}

pub(super) fn ask_all_to_stop(deadline: Instant) {
    let groups = Vec::from_iter(GROUPS.lock().iter().filter_map(Weak::upgrade));
    for group in groups {
        group.ask_to_stop(deadline);
    }
}

/// Starts a thread, which belongs to the same [`Threads`] as the caller, if any.
///
/// # Errors
/// If the system has no thread left, or this process was forked amid our work. `work` is dropped then.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    check_not_forked_amid_work()?;
    let group = MEMBERSHIP.try_with(|membership| membership.borrow().as_ref()?.group.clone());
    spawn_in(group.ok().flatten(), name, work)
}

fn spawn_in(group: Option<Arc<Group>>, name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let membership = Membership::new(group.clone());
    let run = move || {
        MEMBERSHIP.set(Some(membership));
        work();
    };
    let handle = thread::Builder::new().name(name.into()).spawn(run).map_err(no_thread)?;
    if let Some(group) = group {
        group.handles.lock().push(handle);
        // An ended thread keeps its stack until it is joined.
        group.join_finished();
    }
    Ok(())
}

/// The error for a thread that could not be started.
pub fn no_thread(cause: impl std::fmt::Display) -> Error {
    error!(Device, "cannot start a thread: {cause}; raise the limit on threads or on memory")
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn dropping_them_joins_also_the_threads_that_they_start_as_they_stop() {
        let threads = Threads::new().unwrap();
        let (stop, stopped) = mpsc::channel::<()>();
        let (end, ended) = mpsc::channel();
        let free_slowly = move || {
            thread::sleep(Duration::from_millis(50));
            end.send(()).unwrap();
        };
        let work = move || {
            stopped.recv().unwrap_err();
            spawn("second", free_slowly).unwrap();
        };
        threads.adopt(|| spawn("first", work)).unwrap();
        threads.on_stop(|_| drop(stop));
        drop(threads);
        assert_eq!(ended.try_recv(), Ok(()));
    }

    #[test]
    fn a_thread_that_is_stuck_is_left_behind() {
        let threads = Threads::new().unwrap();
        let (free, freed) = mpsc::channel();
        threads.adopt(|| spawn("stuck", move || freed.recv().unwrap())).unwrap();
        drop(threads);
        assert_eq!(free.send(()), Ok(()));
    }
}
