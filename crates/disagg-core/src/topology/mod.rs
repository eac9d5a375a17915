//! Which part of the model each rank holds, and the ranks that make up an instance.

mod holding;
mod parallelism;
mod roster;

pub use holding::{Holding, Split};
pub use parallelism::{Rank, Topology};
pub use roster::{InstanceId, MAX_RANKS, Member, RankId, Roster};
