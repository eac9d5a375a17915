//! How the ranks of one instance hear from one another: at start, and whenever they must agree.

mod tcp;

use std::time::Duration;

use disagg_core::{Result, ensure, wire};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use tcp::{GroupListener, TcpGroup};

/// The ranks of one instance, and one collective among them.
///
/// [`TcpGroup`] is built in. An engine can supply its own, over MPI or `torch.distributed`, say. Blocking
/// calls use it on the caller's thread.
pub trait RankGroup: Send + 'static {
    /// This rank's number.
    fn rank(&self) -> u32;

    /// How many ranks there are.
    fn size(&self) -> u32;

    /// Gives every rank each rank's `value`, in order. All must call it equally often.
    ///
    /// # Errors
    /// If a rank has gone, or has not called within `timeout`.
    fn all_gather(&mut self, value: &[u8], timeout: Duration) -> Result<Vec<Vec<u8>>>;
}

/// An instance of one rank.
pub(crate) struct Alone;

impl RankGroup for Alone {
    fn rank(&self) -> u32 {
        0
    }

    fn size(&self) -> u32 {
        1
    }

    fn all_gather(&mut self, value: &[u8], _: Duration) -> Result<Vec<Vec<u8>>> {
        Ok(vec![value.into()])
    }
}

pub(crate) fn gather<T: Serialize + DeserializeOwned>(
    group: &mut dyn RankGroup,
    value: &T,
    timeout: Duration,
) -> Result<Vec<T>> {
    let (values, size) = (group.all_gather(&wire::to_body(value)?, timeout)?, group.size());
    ensure!(
        values.len() == size as usize && group.rank() < size,
        Invalid,
        "a group of {size} ranks gathered {} values",
        values.len()
    );
    values.iter().map(|value| wire::decode(value)).collect()
}
