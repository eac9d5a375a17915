//! Starts a transceiver's tokio runtimes, and stops them with its other threads.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;
use std::time::{Duration, Instant};

use disagg_core::Result;
use disagg_memory::Poller;
use disagg_memory::process::{Threads, no_thread};
use parking_lot::RwLock;
use tokio::runtime::{Builder, Handle, Runtime};

/// Starts a runtime that stops with `threads`. Its tasks have been dropped by then, and so its links are closed.
pub(crate) fn start_runtime(threads: &Threads, poller: &Poller, name: &str, workers: u32) -> Result<Handle> {
    // One more is for its blocking pool.
    check_room_for(workers + 1)?;
    let enrol = threads.enrolment();
    let poller = poller.clone();
    let mut builder = Builder::new_multi_thread();
    builder
        .worker_threads(workers as usize)
        .thread_name(name)
        .thread_keep_alive(Duration::from_secs(1))
        .on_thread_start(move || {
            enrol();
            poller.make_current();
        })
        .enable_all();
    // Another thread may have taken the room since.
    let built = catch_unwind(AssertUnwindSafe(|| builder.build()));
    let runtime = built.map_err(|_| no_thread("the system refused"))?.map_err(no_thread)?;
    let handle = runtime.handle().clone();
    threads.on_stop(|deadline| stop(runtime, deadline));
    Ok(handle)
}

/// tokio panics if it cannot start a worker, so we first try as many threads ourselves.
fn check_room_for(count: u32) -> Result<()> {
    let gate = RwLock::new(());
    thread::scope(|scope| {
        let closed = gate.write();
        let start = |_| thread::Builder::new().spawn_scoped(scope, || drop(gate.read()));
        let started = Vec::from_iter((0..count).map(start));
        drop(closed);
        for thread in started {
            let _ = thread.map_err(no_thread)?.join();
        }
        Ok(())
    })
}

fn stop(runtime: Runtime, deadline: Instant) {
    // tokio refuses to wait inside another runtime. We are in one only if no thread could be started for this.
    if Handle::try_current().is_ok() {
        runtime.shutdown_background();
    } else {
        runtime.shutdown_timeout(deadline.saturating_duration_since(Instant::now()));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use disagg_transport::drop_aside;

    use super::*;

    fn poller(threads: &Threads) -> Poller {
        let poller = threads.adopt(Poller::start).unwrap();
        let closed = poller.clone();
        threads.on_stop(move |_| closed.close());
        poller
    }

    struct SlowToClose(mpsc::Sender<()>);

    impl Drop for SlowToClose {
        fn drop(&mut self) {
            thread::sleep(Duration::from_millis(50));
            let _ = self.0.send(());
        }
    }

    #[test]
    fn tasks_and_what_they_drop_aside_are_gone_when_the_threads_are_even_inside_another_runtime() {
        let threads = Threads::new().unwrap();
        let (closed, news) = mpsc::channel();
        let (running, is_running) = mpsc::channel();
        for name in ["first", "second"] {
            let link = SlowToClose(closed.clone());
            let ring = SlowToClose(closed.clone());
            let running = running.clone();
            start_runtime(&threads, &poller(&threads), name, 1).unwrap().spawn(async move {
                let _link = link;
                drop_aside((SlowToClose(ring.0.clone()), SlowToClose(ring.0.clone()), ring));
                running.send(()).unwrap();
                std::future::pending::<()>().await
            });
            is_running.recv().unwrap();
        }
        Builder::new_current_thread().build().unwrap().block_on(async { drop(threads) });
        assert_eq!(news.try_iter().count(), 8);
    }

    #[test]
    fn a_thread_that_is_stuck_is_left_behind() {
        let threads = Threads::new().unwrap();
        let (stuck, news) = mpsc::channel();
        let (free, freed) = mpsc::channel();
        start_runtime(&threads, &poller(&threads), "stuck", 1)
            .unwrap()
            .spawn_blocking(move || (stuck.send(()), freed.recv()));
        news.recv().unwrap();
        drop(threads);
        assert_eq!(free.send(()), Ok(()));
    }
}
