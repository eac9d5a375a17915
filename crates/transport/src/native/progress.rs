//! Drives a library that does nothing unless it is polled, without keeping an idle rank awake.
//!
//! Its steps run in a task, and so several libraries on several threads. While one only waits for a card or a GPU,
//! which announce nothing, the rank's [`Poller`] runs its steps instead.

use std::future::pending;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use disagg_core::{Result, error};
use disagg_memory::{Polled, Poller, Source, Turn};
use parking_lot::Mutex;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::Handle;
use tokio::sync::{Notify, oneshot};

/// A step that takes longer would hold up the poller's other sources.
const LONGEST_POLL: Duration = Duration::from_micros(50);

type Step = Box<dyn FnMut() -> Next + Send>;

/// When a library wants its next step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// At once: this one found work.
    Again,
    /// As soon as other threads have had their turn: this one found none, but nothing will announce it.
    Spin,
    /// When its descriptor is readable, when it is [woken](Progress::wake), or after this long.
    Sleep(Option<Duration>),
    /// Never. The step is dropped, with all that it owns.
    Stop,
}

/// What moves a library's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mover {
    /// A card or a GPU, while the steps only post work and collect its ends.
    Hardware,
    /// The steps themselves. They never run on the poller, where all of a rank's copying would share one core.
    Processor,
}

/// A handle on a task that steps a library. The task runs until a step says [`Next::Stop`], or its runtime ends.
#[derive(Clone, Debug, Default)]
pub struct Progress(Arc<Notify>);

impl Progress {
    /// Starts the task on the current runtime. `events` is the descriptor that the library makes readable.
    ///
    /// # Errors
    /// If the descriptor cannot be watched.
    pub fn start(
        &self,
        events: Option<BorrowedFd>,
        mover: Mover,
        step: impl FnMut() -> Next + Send + 'static,
    ) -> Result<()> {
        let watch = |events: BorrowedFd| {
            // SAFETY: an `OwnedFd` keeps its one descriptor open for as long as it lives.
            Ok(unsafe { AsyncFd::register_with_interest(events.try_clone_to_owned()?, Interest::READABLE) }?)
        };
        let events: std::io::Result<_> = events.map(watch).transpose();
        let events = events.map_err(|cause| error!(Device, "cannot watch a library's events: {cause}"))?;
        let woken = self.0.clone();
        let poller = Poller::current().filter(|_| mover == Mover::Hardware);
        let mut step: Step = Box::new(step);
        tokio::spawn(async move {
            loop {
                let mut next = step();
                if let Some(poller) = &poller
                    && next == Next::Spin
                {
                    let Ok(returned) = hand_to_poller(poller, step).await else { return };
                    step = returned.step;
                    next = returned.next;
                }
                match next {
                    Next::Again => tokio::task::yield_now().await,
                    // Either the steps copy, or the link was made without a transceiver and has no poller.
                    Next::Spin => {
                        std::thread::yield_now();
                        tokio::task::yield_now().await;
                    }
                    Next::Sleep(limit) => sleep(&woken, events.as_ref(), limit).await,
                    Next::Stop => return,
                }
            }
        });
        Ok(())
    }

    /// Makes the task step soon. A wake-up that comes during a step is not lost.
    pub fn wake(&self) {
        self.0.notify_one();
    }
}

/// Lets the poller run `step`. It gives the step back once the library wants anything but a quick next one.
fn hand_to_poller(poller: &Poller, step: Step) -> oneshot::Receiver<Returned> {
    let (task, returned) = oneshot::channel();
    let handover = Mutex::new(Some(Handover { step, task }));
    poller.add(Arc::new(PolledLibrary { runtime: Handle::current(), handover }));
    returned
}

/// A library, as a source of the poller.
struct PolledLibrary {
    runtime: Handle,
    /// `None` once the step has been given back.
    handover: Mutex<Option<Handover>>,
}

struct Handover {
    step: Step,
    /// The task that waits to have the step back.
    task: oneshot::Sender<Returned>,
}

/// A step that the poller gives back, with its last answer.
struct Returned {
    step: Step,
    next: Next,
}

impl Source for PolledLibrary {
    fn poll(&self, _: Turn) -> Polled {
        let _runtime = self.runtime.enter();
        let mut handover = self.handover.lock();
        let Some(Handover { mut step, task }) = handover.take() else { return Polled::Ended };
        if task.is_closed() {
            return Polled::Ended;
        }
        let start = Instant::now();
        let polled = match step() {
            Next::Spin => Polled::Running,
            Next::Again if start.elapsed() < LONGEST_POLL => Polled::Worked,
            next => {
                // If the runtime has just ended, the library is dropped here.
                let _ = task.send(Returned { step, next });
                return Polled::Ended;
            }
        };
        *handover = Some(Handover { step, task });
        polled
    }
}

async fn sleep(woken: &Notify, events: Option<&AsyncFd<OwnedFd>>, limit: Option<Duration>) {
    let readable = async {
        match events {
            Some(events) => {
                if let Ok(mut ready) = events.readable().await {
                    ready.clear_ready();
                }
            }
            None => pending().await,
        }
    };
    let timeout = async {
        match limit {
            Some(limit) => tokio::time::sleep(limit).await,
            None => pending().await,
        }
    };
    tokio::select! {
        () = woken.notified() => {}
        () = readable => {}
        () = timeout => {}
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_library_waits_for_a_card_on_the_poller_and_works_and_sleeps_in_its_task() {
        let [task, poll] = ["task", "disagg-poll"];
        assert_eq!(threads_of_the_steps(Mover::Hardware), [task, poll, poll, task, poll, task]);
    }

    #[test]
    fn a_library_that_copies_never_runs_on_the_poller() {
        assert_eq!(threads_of_the_steps(Mover::Processor), ["task"; 6]);
    }

    fn threads_of_the_steps(mover: Mover) -> Vec<String> {
        let poller = Poller::start().unwrap();
        let current = poller.clone();
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        builder.worker_threads(1).thread_name("task").on_thread_start(move || current.make_current());
        let runtime = builder.enable_all().build().unwrap();
        let nap = Next::Sleep(Some(Duration::from_millis(1)));
        let mut answers = [Next::Spin, Next::Spin, Next::Again, Next::Spin, nap, Next::Stop].into_iter();
        let (ran_on, threads) = mpsc::channel();
        let step = move || {
            ran_on.send(std::thread::current().name().unwrap().to_owned()).unwrap();
            std::thread::sleep(LONGEST_POLL);
            answers.next().unwrap()
        };
        runtime.spawn(async move { Progress::default().start(None, mover, step) });
        let threads = Vec::from_iter(threads);
        poller.close();
        threads
    }
}
