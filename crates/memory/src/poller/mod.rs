//! The one thread of a rank that polls: its control connections, its signals, its GPU's copies, and the C libraries
//! while they wait.
//!
//! Waking a thread in a virtual machine takes 50 to 100 µs. So after any news the thread spins for a while, and then
//! sleeps until a descriptor is readable or it is [woken](Poller::wake). It does not spin while the cores are crowded.

pub(crate) mod sleep;

use std::cell::RefCell;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::{self, AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::ThreadId;
use std::time::{Duration, Instant};

use disagg_core::{Error, Result, error};
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, epoll, eventfd};

use crate::process::{OwningProcess, spawn};

const NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000 };
const NO_WAIT: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };
/// Further descriptors stay readable, and are seen in the next turn.
const EVENTS_IN_A_TURN: usize = 64;
const DOORBELL: u64 = 0;
/// A yield that takes this long has lost the core to a thread with real work.
const SLOW_YIELD: Duration = Duration::from_micros(300);
/// How long the cores then count as crowded. Five ranks on 16 cores move a fifth more over `tcp` for it.
const CROWDED_FOR: Duration = Duration::from_millis(20);

thread_local!(static CURRENT: RefCell<Option<Poller>> = const { RefCell::new(None) });

/// Something that the poller looks after.
pub trait Source: Send + Sync + 'static {
    /// Does the work that is ready. It must not wait for any.
    fn poll(&self, turn: Turn) -> Polled;

    /// Tells another process, if the work comes from one, whether it must make the descriptor readable.
    fn set_sleeping(&self, _sleeps: bool) {}
}

/// What a [`Source`] is told as it is polled.
#[derive(Clone, Copy, Debug)]
pub struct Turn {
    /// Whether its descriptor is readable.
    pub is_readable: bool,
    /// Whether the caller is a [helper](Poller::help). That must leave a mere wake-up unread, for the poller to see.
    pub is_helper: bool,
}

/// When a [`Source`] wants its next turn. The later ones are the more urgent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Polled {
    /// Never.
    Ended,
    /// When its descriptor is readable, or the poller is woken.
    Idle,
    /// Soon: it waits for something that nothing announces, and that may take long.
    Waiting,
    /// Once other threads have had the core: that will not take long.
    Running,
    /// At once: it found work.
    Worked,
}

/// A handle on the thread. Clones share it.
#[derive(Clone)]
pub struct Poller(Arc<Shared>);

struct Shared {
    /// It is replaced and never changed, so that no lock is held while a source is polled.
    sources: Mutex<Arc<[Registered]>>,
    last_token: AtomicU64,
    epoll: OwnedFd,
    doorbell: OwnedFd,
    sleeps: AtomicU64,
    is_closed: AtomicBool,
    epoch: Instant,
    /// Both are in nanoseconds after the epoch.
    spins_until: AtomicU64,
    crowded_until: AtomicU64,
    thread: OnceLock<ThreadId>,
    process: OwningProcess,
}

#[derive(Clone)]
struct Registered {
    source: Arc<dyn Source>,
    token: u64,
    has_descriptor: bool,
}

impl Poller {
    /// Starts the thread.
    ///
    /// # Errors
    /// If the system has no thread or descriptor left.
    pub fn start() -> Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(cannot_poll)?;
        let doorbell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(cannot_poll)?;
        epoll::add(&epoll, &doorbell, epoll::EventData::new_u64(DOORBELL), epoll::EventFlags::IN)
            .map_err(cannot_poll)?;
        let shared = Arc::new(Shared {
            sources: Mutex::default(),
            last_token: AtomicU64::new(DOORBELL),
            epoll,
            doorbell,
            sleeps: AtomicU64::new(0),
            is_closed: AtomicBool::new(false),
            epoch: Instant::now(),
            spins_until: AtomicU64::new(0),
            crowded_until: AtomicU64::new(0),
            thread: OnceLock::new(),
            process: OwningProcess::current(),
        });
        let poller = Self(shared.clone());
        spawn("disagg-poll", move || shared.run())?;
        Ok(poller)
    }

    /// That of the rank which this thread works for, if it is one that makes links.
    pub fn current() -> Option<Self> {
        CURRENT.with_borrow(Clone::clone)
    }

    /// Makes it this thread's [`current`](Self::current) one.
    pub fn make_current(&self) {
        CURRENT.set(Some(self.clone()));
    }

    /// Whether the caller is the polling thread, which alone may wait in the GPU's driver.
    pub fn is_this_thread(&self) -> bool {
        self.0.thread.get() == Some(&std::thread::current().id())
    }

    /// Polls `source` until it has [ended](Polled::Ended).
    pub fn add(&self, source: Arc<dyn Source>) {
        self.register(Registered { source, token: self.next_token(), has_descriptor: false });
    }

    /// The same, and wakes for `descriptor` until that is [forgotten](Self::forget).
    ///
    /// # Errors
    /// If the descriptor cannot be watched.
    pub fn add_with_descriptor(&self, source: Arc<dyn Source>, descriptor: BorrowedFd) -> Result<()> {
        let token = self.next_token();
        epoll::add(&self.0.epoll, descriptor, epoll::EventData::new_u64(token), epoll::EventFlags::IN)
            .map_err(cannot_poll)?;
        self.register(Registered { source, token, has_descriptor: true });
        Ok(())
    }

    /// Stops watching a descriptor, which must be done before its source ends.
    pub fn forget(&self, descriptor: BorrowedFd) {
        // The only error is that it has been forgotten already.
        let _ = epoll::delete(&self.0.epoll, descriptor);
    }

    /// Has every source polled soon.
    pub fn wake(&self) {
        if sleep::must_wake(&self.0.sleeps) {
            // If the counter is full, the thread wakes anyway.
            let _ = rustix::io::write(&self.0.doorbell, &1_u64.to_ne_bytes());
        }
    }

    /// Keeps the thread awake for `time` from now on, and no longer, unless other threads need its core.
    pub fn spin_for(&self, time: Duration) {
        self.0.spins_until.store(self.0.now().saturating_add(nanoseconds(time)), Ordering::Relaxed);
        if !time.is_zero() {
            self.wake();
        }
    }

    /// Gives the sources that have a descriptor one turn on this thread.
    pub fn help(&self) {
        if !self.0.process.is_inherited() {
            self.0.turn(&self.0.readable(Some(&NO_WAIT)), true);
        }
    }

    /// Helps until `done`, or until the thread may sleep. So a waiter hears its answer even before the thread has woken.
    pub fn help_until(&self, mut done: impl FnMut() -> bool) {
        while self.0.is_spinning() && !done() {
            self.help();
            if !done() {
                self.0.yield_core();
            }
        }
    }

    /// Has the thread end once every source is idle.
    pub fn close(&self) {
        self.0.is_closed.store(true, Ordering::Relaxed);
        self.wake();
    }

    fn next_token(&self) -> u64 {
        self.0.last_token.fetch_add(1, Ordering::Relaxed) + 1
    }

    fn register(&self, added: Registered) {
        let mut sources = self.0.sources.lock();
        *sources = sources.iter().cloned().chain([added]).collect();
        drop(sources);
        self.wake();
    }
}

impl Shared {
    fn run(&self) {
        self.thread.get_or_init(|| std::thread::current().id());
        let mut readable = Vec::new();
        loop {
            if readable.contains(&DOORBELL) {
                let _ = rustix::io::read(&self.doorbell, &mut [0; 8]);
            }
            let polled = self.turn(&readable, false);
            match polled {
                Polled::Worked => {}
                Polled::Ended | Polled::Idle if self.is_closed.load(Ordering::Relaxed) => break,
                Polled::Running if !self.is_crowded() => self.yield_core(),
                _ if self.is_spinning() => self.yield_core(),
                _ => {
                    readable = self.sleep(polled);
                    continue;
                }
            }
            readable = self.readable(Some(&NO_WAIT));
        }
        let sources = std::mem::take(&mut *self.sources.lock());
        drop(sources);
    }

    /// Gives the most urgent of the sources' answers.
    fn turn(&self, readable: &[u64], is_helper: bool) -> Polled {
        let mut most_urgent = Polled::Idle;
        for Registered { source, token, has_descriptor } in self.sources().iter() {
            if is_helper && !has_descriptor {
                continue;
            }
            let polled = source.poll(Turn { is_readable: readable.contains(token), is_helper });
            if polled == Polled::Ended {
                let mut sources = self.sources.lock();
                *sources = sources.iter().filter(|other| other.token != *token).cloned().collect();
            }
            most_urgent = most_urgent.max(polled);
        }
        most_urgent
    }

    /// Sleeps for as long as `polled` allows, and gives what is readable then.
    fn sleep(&self, polled: Polled) -> Vec<u64> {
        let set_sleeping = |sleeps| {
            sleep::set_flag(&self.sleeps, sleeps);
            // Without this fence a source that is added now could miss both its own flag and the wake-up.
            atomic::fence(Ordering::SeqCst);
            self.sources().iter().for_each(|registered| registered.source.set_sleeping(sleeps));
        };
        let finds_work = || {
            let must_end = polled == Polled::Idle && self.is_closed.load(Ordering::Relaxed);
            self.turn(&[], false) > polled || self.is_spinning() || must_end
        };
        let mut readable = Vec::new();
        sleep::unless_work(set_sleeping, finds_work, || {
            if polled >= Polled::Waiting {
                // epoll's own timeout is in milliseconds. A signal only cuts the nap short.
                let _ = rustix::event::poll(&mut [PollFd::new(&self.epoll, PollFlags::IN)], Some(&NAP));
                readable = self.readable(Some(&NO_WAIT));
            } else {
                readable = self.readable(None);
            }
        });
        readable
    }

    /// The tokens of the readable descriptors. A signal ends the wait with none.
    fn readable(&self, timeout: Option<&Timespec>) -> Vec<u64> {
        let mut events = [MaybeUninit::uninit(); EVENTS_IN_A_TURN];
        match epoll::wait(&self.epoll, &mut events, timeout) {
            Ok((events, _)) => events.iter().map(|event| event.data.u64()).collect(),
            Err(_) => Vec::new(),
        }
    }

    fn sources(&self) -> Arc<[Registered]> {
        self.sources.lock().clone()
    }

    fn is_spinning(&self) -> bool {
        self.now() < self.spins_until.load(Ordering::Relaxed) && !self.is_crowded()
    }

    /// On a crowded core a thread that yields waits out the other's whole turn, while one that wakes runs at once.
    fn is_crowded(&self) -> bool {
        self.now() < self.crowded_until.load(Ordering::Relaxed)
    }

    fn yield_core(&self) {
        let before = self.now();
        std::thread::yield_now();
        let after = self.now();
        if after - before > nanoseconds(SLOW_YIELD) {
            self.crowded_until.store(after.saturating_add(nanoseconds(CROWDED_FOR)), Ordering::Relaxed);
        }
    }

    fn now(&self) -> u64 {
        nanoseconds(self.epoch.elapsed())
    }
}

fn nanoseconds(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}

fn cannot_poll(cause: rustix::io::Errno) -> Error {
    error!(Device, "cannot poll for events: {cause}; raise the limit on open files")
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixStream;
    use std::sync::mpsc;

    use super::*;

    const PATIENCE: Duration = Duration::from_secs(60);

    struct Call<F>(F);

    impl<F: Fn(Turn) -> Polled + Send + Sync + 'static> Source for Call<F> {
        fn poll(&self, turn: Turn) -> Polled {
            self.0(turn)
        }
    }

    #[test]
    fn on_crowded_cores_nobody_spins_and_running_work_is_still_polled() {
        let poller = Poller::start().unwrap();
        poller.0.crowded_until.store(u64::MAX, Ordering::Relaxed);
        poller.spin_for(PATIENCE);
        poller.help_until(|| panic!("a waiter spins"));

        let (polled, turns) = mpsc::channel();
        let shared = poller.0.clone();
        poller.add(Arc::new(Call(move |_| match polled.send(shared.sleeps.load(Ordering::Relaxed) != 0) {
            Ok(()) => Polled::Running,
            Err(_) => Polled::Ended,
        })));
        // The thread polls once more as it falls asleep, so every second turn finds its flag set.
        let turns_before_a_nap = (0..100).filter(|_| turns.recv_timeout(PATIENCE).unwrap()).count();
        assert!(turns_before_a_nap >= 40, "{turns_before_a_nap}");
        poller.close();
    }

    #[test]
    fn neither_a_wake_up_nor_a_readable_descriptor_is_ever_missed() {
        let poller = Poller::start().unwrap();
        let (mut ours, theirs) = UnixStream::pair().unwrap();
        let (seen, news) = mpsc::channel();
        let has_work = Arc::new(AtomicBool::new(false));
        let work = has_work.clone();
        let socket = theirs.try_clone().unwrap();
        let source = Call(move |turn: Turn| {
            if work.swap(false, Ordering::Relaxed) || (turn.is_readable && (&socket).read(&mut [0]).is_ok()) {
                seen.send(()).unwrap();
            }
            Polled::Idle
        });
        poller.add_with_descriptor(Arc::new(source), theirs.as_fd()).unwrap();
        for round in 0..10_000 {
            if round % 2 == 0 {
                has_work.store(true, Ordering::Relaxed);
                poller.wake();
            } else {
                ours.write_all(&[0]).unwrap();
            }
            news.recv_timeout(PATIENCE).unwrap();
        }
        poller.close();
        assert_eq!(news.recv_timeout(PATIENCE), Err(mpsc::RecvTimeoutError::Disconnected));
    }

    #[test]
    fn a_closed_poller_goes_on_until_what_waits_has_ended() {
        let poller = Poller::start().unwrap();
        let (seen, news) = mpsc::channel();
        let turns = AtomicU64::new(0);
        poller.add(Arc::new(Call(move |_| {
            seen.send(()).unwrap();
            if turns.fetch_add(1, Ordering::Relaxed) < 99 { Polled::Waiting } else { Polled::Ended }
        })));
        poller.close();
        assert_eq!(std::iter::from_fn(|| news.recv_timeout(PATIENCE).ok()).count(), 100);
    }
}
