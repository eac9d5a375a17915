//! What must come after the work that is queued on a GPU: slices and grants with no signal, and freeing memory.
//!
//! A thread of ours waits at the [barrier](super::barrier), so that the engine's need not. Each wait is a *round*,
//! which serves all who asked before it began. The thread ends when nobody has asked for another.

use std::any::Any;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use disagg_core::Result;
use disagg_core::request::Signal;
use parking_lot::{Condvar, Mutex};

use super::context::Gpu;
use super::driver::cu;
use crate::process::spawn;

/// A round that takes longer than this has found the GPU busy.
const IDLE_ROUND_TIME: Duration = Duration::from_millis(10);

type Owner = Box<dyn Any + Send + Sync>;

#[derive(Default)]
pub(super) struct Rounds {
    state: Mutex<State>,
    progressed: Condvar,
}

#[derive(Default)]
struct State {
    next: Option<Round>,
    /// When the latest round began, while the thread runs.
    began: Option<Instant>,
    /// What is dropped after the next round.
    owners: Vec<Owner>,
    /// The owners that have not been dropped yet, of this round and the next.
    unfreed: usize,
}

#[derive(Clone, Default)]
struct Round(Arc<OnceLock<Result<()>>>);

impl Signal for Round {
    fn fired(&self) -> Result<bool> {
        match self.0.get() {
            Some(result) => result.clone().map(|()| true),
            None => Ok(false),
        }
    }
}

/// A signal that fires once all that is queued now has ended.
pub(crate) fn queued_work(ordinal: u32) -> Result<Arc<dyn Signal>> {
    let gpu = Gpu::get(ordinal)?;
    gpu.check_no_other_context()?;
    gpu.barrier.check_present()?;
    Ok(Arc::new(join_next_round(gpu, &mut gpu.rounds.state.lock())?))
}

/// Blocks until all that is queued now has ended.
pub(crate) fn wait_for_queued_work(ordinal: u32) -> Result<()> {
    let gpu = Gpu::get(ordinal)?;
    let _current = gpu.enter()?;
    gpu.barrier.wait()
}

/// The barrier may be absent or out of memory. Spoiling a capture is then better than freeing memory under a kernel.
fn wait_by_any_means(gpu: &'static Gpu) -> Result<()> {
    let _current = gpu.enter()?;
    // SAFETY: the call takes nothing, and the GPU is current.
    gpu.barrier.wait().or_else(|_| unsafe { cu!(cuCtxSynchronize()) })
}

/// Tries `attempt` again if it fails while memory is waiting to be freed, which may be all that it lacks.
pub(crate) fn retry_after_frees<T>(ordinal: u32, attempt: impl Fn() -> Result<T>) -> Result<T> {
    let rounds = &Gpu::get(ordinal)?.rounds;
    let had_unfreed = rounds.state.lock().unfreed > 0;
    let result = attempt();
    if result.is_ok() || !had_unfreed {
        return result;
    }
    rounds.progressed.wait_while(&mut rounds.state.lock(), |state| state.unfreed > 0);
    attempt()
}

/// Keeps `owner` until the result has been dropped and all that was queued by then has ended.
pub(crate) fn outliving_queued_work(ordinal: u32, owner: impl Any + Send + Sync) -> Result<Owner> {
    Ok(Box::new(Outliving { gpu: Gpu::get(ordinal)?, owner: Some(Box::new(owner)) }))
}

struct Outliving {
    gpu: &'static Gpu,
    owner: Option<Owner>,
}

impl Drop for Outliving {
    /// On an idle GPU the owner is dropped here, so that the memory is back when this returns.
    fn drop(&mut self) {
        let gpu = self.gpu;
        // In a forked child, or after the driver's own exit, nothing is queued any more.
        if gpu.enter().is_err() {
            return;
        }
        let mut state = gpu.rounds.state.lock();
        let deadline = state.began.unwrap_or_else(Instant::now) + IDLE_ROUND_TIME;
        let Ok(round) = join_next_round(gpu, &mut state) else {
            // Without a thread of ours, only this one can wait.
            drop(state);
            let _ = wait_by_any_means(gpu);
            return;
        };
        gpu.rounds.progressed.wait_while_until(&mut state, |_| round.0.get().is_none(), deadline);
        if round.0.get().is_none() {
            // The thread is still at work, so it will see this.
            state.next.get_or_insert_default();
            state.owners.extend(self.owner.take());
            state.unfreed += 1;
        }
    }
}

fn join_next_round(gpu: &'static Gpu, state: &mut State) -> Result<Round> {
    if state.began.is_none() {
        spawn("disagg-queued", move || run_rounds(gpu))?;
        state.began = Some(Instant::now());
    }
    Ok(state.next.get_or_insert_default().clone())
}

fn run_rounds(gpu: &'static Gpu) {
    let Rounds { state, progressed } = &gpu.rounds;
    loop {
        let mut locked = state.lock();
        let Some(round) = locked.next.take() else {
            locked.began = None;
            return;
        };
        locked.began = Some(Instant::now());
        let owners = std::mem::take(&mut locked.owners);
        drop(locked);

        // If this fails too, the GPU has failed and runs no kernels, so the owners go all the same.
        let _ = round.0.set(wait_by_any_means(gpu));
        let count = owners.len();
        // An engine's destructor must not end the thread on which every later slice depends.
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| drop(owners)));
        state.lock().unfreed -= count;
        progressed.notify_all();
    }
}
