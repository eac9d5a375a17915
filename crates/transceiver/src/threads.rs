//! The threads that a transceiver owns.

use std::thread;
use std::time::{Duration, Instant};

use disagg_core::error;
use tokio::runtime::{Builder, Handle, Runtime};

/// A link's library may take two seconds to give up on a silent peer.
const STOP_TIMEOUT: Duration = Duration::from_secs(3);

/// A transceiver's tokio runtimes. They may be dropped anywhere, also inside the engine's own.
///
/// That waits for their tasks to be dropped. The process may exit next, and a C library crashes it if its exit
/// handlers run while a task is still closing a link.
#[derive(Default)]
pub(crate) struct Runtimes(Vec<Runtime>);

impl Runtimes {
    pub fn start(&mut self, name: &str, threads: u32) -> disagg_core::Result<Handle> {
        let runtime = Builder::new_multi_thread()
            .worker_threads(threads as usize)
            .thread_name(name)
            .thread_keep_alive(Duration::from_secs(1))
            .enable_all()
            .build()
            .map_err(no_thread)?;
        Ok(self.0.push_mut(runtime).handle().clone())
    }
}

impl Drop for Runtimes {
    fn drop(&mut self) {
        let deadline = Instant::now() + STOP_TIMEOUT;
        let stop =
            |runtime: Runtime| runtime.shutdown_timeout(deadline.saturating_duration_since(Instant::now()));
        // tokio refuses to wait on a thread that belongs to a runtime.
        thread::scope(|scope| {
            let stopper = thread::Builder::new().spawn_scoped(scope, || self.0.drain(..).for_each(stop));
            let _ = stopper.map(thread::ScopedJoinHandle::join);
        });
        // Any are left only if that thread could not start.
        self.0.drain(..).for_each(Runtime::shutdown_background);
    }
}

pub(crate) fn no_thread(cause: std::io::Error) -> disagg_core::Error {
    error!(Device, "cannot start a thread: {cause}")
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    struct SlowToClose(mpsc::Sender<()>);

    impl Drop for SlowToClose {
        fn drop(&mut self) {
            thread::sleep(Duration::from_millis(50));
            let _ = self.0.send(());
        }
    }

    #[test]
    fn every_task_has_been_dropped_when_the_runtimes_have_even_inside_another_runtime() {
        let (mut runtimes, (closed, news)) = (Runtimes::default(), mpsc::channel());
        for name in ["first", "second"] {
            let link = SlowToClose(closed.clone());
            runtimes.start(name, 1).unwrap().spawn(async move {
                let _link = link;
                std::future::pending::<()>().await
            });
        }
        Builder::new_current_thread().build().unwrap().block_on(async { drop(runtimes) });
        assert_eq!(news.try_iter().count(), 2);
    }

    #[test]
    fn a_thread_that_is_stuck_is_left_behind() {
        let (mut runtimes, (stuck, news), (free, freed)) =
            (Runtimes::default(), mpsc::channel(), mpsc::channel());
        runtimes.start("stuck", 1).unwrap().spawn_blocking(move || (stuck.send(()), freed.recv()));
        news.recv().unwrap();
        drop(runtimes);
        assert_eq!(free.send(()), Ok(()));
    }
}
