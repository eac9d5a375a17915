//! A place where a test holds operations back.

use tokio::sync::watch;

/// Lets a set number of operations pass. It starts open.
#[derive(Debug)]
pub(crate) struct Gate {
    state: watch::Sender<State>,
}

#[derive(Clone, Copy, Debug, Default)]
struct State {
    /// How many more may pass; `None` for all.
    allowed: Option<usize>,
    waiting: usize,
    passed: usize,
}

impl Default for Gate {
    fn default() -> Self {
        Self { state: watch::Sender::new(State::default()) }
    }
}

impl Gate {
    /// Lets `count` more pass, and holds the rest.
    pub fn hold_after(&self, count: usize) {
        self.state.send_modify(|state| state.allowed = Some(count));
    }

    pub fn open(&self) {
        self.state.send_modify(|state| state.allowed = None);
    }

    /// How many have passed.
    pub fn passed(&self) -> usize {
        self.state.borrow().passed
    }

    /// Resolves once an operation is being held.
    pub async fn holding(&self) {
        let _ = self.state.subscribe().wait_for(|state| state.allowed == Some(0) && state.waiting > 0).await;
    }

    pub async fn pass(&self) {
        let mut changes = self.state.subscribe();
        let waiting = Waiting::new(self);
        let try_to_pass = |state: &mut State| {
            let passes = state.allowed != Some(0);
            if passes {
                state.allowed = state.allowed.map(|count| count - 1);
                state.passed += 1;
                state.waiting -= 1;
            }
            passes
        };
        while !self.state.send_if_modified(try_to_pass) {
            let _ = changes.changed().await;
        }
        // Passing has counted us out already, in the same step that may have closed the gate.
        std::mem::forget(waiting);
    }
}

/// Counts an operation as waiting until its future is dropped.
struct Waiting<'a> {
    gate: &'a Gate,
}

impl<'a> Waiting<'a> {
    fn new(gate: &'a Gate) -> Self {
        gate.state.send_modify(|state| state.waiting += 1);
        Self { gate }
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.gate.state.send_modify(|state| state.waiting -= 1);
    }
}
