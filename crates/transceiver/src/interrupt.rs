//! Lets a thread break off its own blocking calls, as on Ctrl-C.

use std::cell::Cell;
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use disagg_core::Result;

thread_local!(static HOOK: Cell<Option<Hook>> = const { Cell::new(None) });

/// What a waiting thread calls from time to time, to learn whether it should stop waiting.
struct Hook {
    ask: Box<dyn FnMut() -> Result<()>>,
    every: Duration,
    due: Instant,
    /// An error stays, so that a call that waits in several steps leaves them all.
    answer: Result<()>,
}

/// Runs `call`. While that waits in this crate, on this thread, `ask` is called `every` so often, and an error
/// from it ends the wait.
///
/// A session goes on, and so does a status call's request, which the next call lists. A synchronous receive is
/// cancelled, a shutdown leaks what it has not got back, and a [`TcpGroup`](crate::TcpGroup) that is left in the
/// middle of a collective is broken. A collective call that is left between two of its rounds keeps the other ranks
/// waiting: repeat it, or shut down.
pub fn interruptible<T>(
    every: Duration,
    ask: impl FnMut() -> Result<()> + 'static,
    call: impl FnOnce() -> T,
) -> T {
    struct Restore(Option<Hook>);
    impl Drop for Restore {
        fn drop(&mut self) {
            HOOK.set(self.0.take());
        }
    }
    let every = every.min(Duration::from_secs(3600));
    let _outer = Restore(HOOK.replace(Some(Hook {
        ask: Box::new(ask),
        every,
        due: Instant::now() + every,
        answer: Ok(()),
    })));
    call()
}

/// Blocks for `future`, on any thread.
///
/// # Errors
/// The future's own, or that of an [interruption](interruptible).
pub fn wait<T>(future: impl IntoFuture<Output = Result<T>>) -> Result<T> {
    let mut future = pin!(future.into_future());
    // A caller that has spun until its outcome needs no parker.
    if let Poll::Ready(result) = future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
        return result;
    }
    let (parker, unparker) = parking::pair();
    let waker = Waker::from(unparker);
    loop {
        if let Poll::Ready(result) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return result;
        }
        parker.park_timeout(check()?);
    }
}

/// Gives how long the caller may sleep before it must check again.
pub(crate) fn check() -> Result<Duration> {
    // It is taken out, since `ask` may itself make blocking calls.
    let Some(mut hook) = HOOK.try_with(Cell::take).ok().flatten() else { return Ok(Duration::MAX) };
    if hook.answer.is_ok() && Instant::now() >= hook.due {
        hook.answer = (hook.ask)();
        hook.due = Instant::now() + hook.every;
    }
    let left = hook.answer.clone().map(|()| hook.due.saturating_duration_since(Instant::now()));
    HOOK.set(Some(hook));
    left
}

#[cfg(test)]
mod tests {
    use disagg_core::error;

    use super::*;
    use crate::{Settings, TcpGroup};

    fn interrupted<T>(call: impl FnOnce() -> Result<T>) -> bool {
        let result = interruptible(Duration::from_millis(1), || Err(error!(Cancelled, "by hand")), call);
        result.is_err_and(|error| error.to_string().contains("by hand"))
    }

    #[test]
    fn an_error_ends_a_wait_inside_the_call_alone() {
        assert!(interrupted(|| wait(std::future::pending::<Result<()>>())));
        assert_eq!(check(), Ok(Duration::MAX));
    }

    #[test]
    fn a_group_that_is_forming_can_be_left() {
        let settings = Settings::default();
        let listener = TcpGroup::listen("127.0.0.1:0").unwrap();
        assert!(interrupted(|| TcpGroup::join(listener.address(), 1, 2, &settings)));
        assert!(interrupted(|| listener.accept(2, &settings)));
    }
}
