//! Compresses chunks while the network, and not the processors, limits a rank.
//!
//! Each end of a link judges that for itself, since either may be the busy one. The receiver tells the sender whenever
//! its verdict changes, and the sender compresses while both are for it. A chunk that does not fit goes as it is.

mod gauge;
pub(super) mod slot;

use std::sync::Arc;
use std::time::Instant;

use disagg_core::wire::Chunk;
use parking_lot::Mutex;

use crate::Carriage;
use gauge::Gauge;

/// With all else that it does for a chunk, one thread compresses or expands at about twice this many bytes a second.
const SLOW_FOR_A_THREAD: f64 = 0.4e9;
/// A shorter chunk's time is mostly the link's delay, and says nothing of its rate.
const LEAST_TIMED_BYTES: u64 = 64 << 10;

/// When one end of a `tcp` link wants a bf16 cache compressed, without loss. It is compressed while both do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Compression {
    /// While the rank's links are so slow that it pays off.
    #[default]
    Auto,
    /// At any speed.
    Always,
    /// Never.
    Off,
}

/// Says whether a rank wants compression. All its links share one, since they share its threads.
pub struct Judge {
    setting: Compression,
    /// In bytes a second.
    slow_rate: f64,
    gauge: Mutex<Gauge>,
}

/// A chunk between its notice and its credit. If it is dropped before it has [arrived](Self::arrive), it was lost.
pub(super) struct Passage {
    judge: Arc<Judge>,
    wire_bytes: u64,
    has_arrived: bool,
}

impl Judge {
    /// For a rank that moves chunks on `threads` threads.
    pub fn new(setting: Compression, threads: u32) -> Arc<Self> {
        let slow_rate = SLOW_FOR_A_THREAD * f64::from(threads);
        Arc::new(Self { setting, slow_rate, gauge: Mutex::default() })
    }

    pub(super) fn wants_compression(&self) -> bool {
        match self.setting {
            Compression::Auto => self.gauge.lock().rate().is_some_and(|rate| rate < self.slow_rate),
            Compression::Always => true,
            Compression::Off => false,
        }
    }

    /// Starts to time a chunk, if that can tell anything.
    pub(super) fn time(self: &Arc<Self>, chunk: &Chunk, carriage: Carriage) -> Option<Passage> {
        let wire_bytes = chunk.wire_len();
        if self.setting != Compression::Auto || !carriage.can_compress() || wire_bytes < LEAST_TIMED_BYTES {
            return None;
        }
        self.gauge.lock().begin(Instant::now());
        Some(Passage { judge: self.clone(), wire_bytes, has_arrived: false })
    }
}

impl Carriage {
    /// Only these links always have their ring on the host, and let the receiver see how long a chunk takes.
    pub(super) fn can_compress(self) -> bool {
        matches!(self, Self::InPlace { .. })
    }
}

impl Passage {
    pub fn arrive(mut self) {
        self.has_arrived = true;
    }
}

impl Drop for Passage {
    fn drop(&mut self) {
        self.judge.gauge.lock().end(Instant::now(), if self.has_arrived { self.wire_bytes } else { 0 });
    }
}
