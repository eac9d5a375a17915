//! The kinds of stream that a GPU's copy engine has, and which job takes which.

use super::batch::Room;
use crate::CopyJob;
use crate::copy::TO;

/// The longest job that overtakes others.
const SHORT_BYTES: u64 = 32 << 20;

/// What a stream carries.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Traffic {
    /// Short or urgent jobs. Their blocks overtake those that a long one has yet to start.
    Short,
    Long,
    /// Chunks of a ring on the host, which keep a stream waiting for the bus.
    Chunks,
    /// Everything, on at most this many SMs.
    Capped(u32),
}

impl Traffic {
    pub fn of(job: &CopyJob) -> Self {
        if job.packed_on_host().is_some() {
            return Self::Chunks;
        }
        // The short stream overtakes the long one, so a job's size may decide only among those of the usual priority.
        match job.ticket.priority {
            1.. => Self::Short,
            0 if job.bytes() <= SHORT_BYTES => Self::Short,
            _ => Self::Long,
        }
    }

    /// One stream's launches run one after another, with a gap between them that another stream fills.
    pub fn streams(self) -> usize {
        match self {
            Self::Long => 4,
            Self::Chunks => 2,
            // Launches that overlapped would each take the whole cap.
            Self::Short | Self::Capped(_) => 1,
        }
    }

    /// On each stream. The next batch is queued while one runs, so that the GPU never waits for the host.
    pub fn batches_in_flight(self) -> usize {
        if self.streams() == 1 { 2 } else { 1 }
    }

    /// Beside a busy model each launch waits for one of its kernels, so a launch takes many bytes.
    pub fn room(self) -> Room {
        match self {
            Self::Short => Room { bytes: 256 << 20, bounce_bytes: 0, max_sms: None },
            Self::Long => Room { bytes: 4 << 30, bounce_bytes: 0, max_sms: None },
            Self::Chunks => Room { bytes: 32 << 20, bounce_bytes: 32 << 20, max_sms: None },
            Self::Capped(sms) => Room { bytes: 32 << 20, bounce_bytes: 32 << 20, max_sms: Some(sms) },
        }
    }

    /// The room of the first launch after a pause. A short launch needs no upload, so the GPU starts sooner, and is
    /// busy for as long as the host needs to launch the rest on another stream.
    pub fn first_room(self) -> Room {
        if self == Self::Long { Room { bytes: 64 << 20, ..self.room() } } else { self.room() }
    }

    /// A kernel's own word comes sooner than an event's, but costs each of its blocks a fence.
    pub fn announces(self) -> bool {
        self == Self::Short
    }

    pub fn stream_priority(self) -> i32 {
        if matches!(self, Self::Short | Self::Chunks) { -1 } else { 0 }
    }
}

/// Whether a chunk that DMA alone could move is quicker through kernels, on a GPU that starts them at once.
pub(super) fn gains_by_kernel(job: &CopyJob) -> bool {
    job.packed_on_host() == Some(TO) || job.refusal.is_some()
}
