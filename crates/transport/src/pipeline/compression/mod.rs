//! Compresses chunks while the network, and not the processors, limits a rank.
//!
//! Each end of a link judges that for itself, since either may be the busy one. The receiver tells the sender whenever
//! its verdict changes, and the sender compresses while both are for it. A chunk that does not fit goes as it is.

mod gauge;
mod misfits;

use std::sync::Arc;
use std::time::{Duration, Instant};

use disagg_core::wire::Chunk;
use parking_lot::Mutex;

use crate::{Carriage, Profile};
use gauge::Gauge;
pub(super) use misfits::Misfits;

/// In bytes a second, for each thread that has a chunk to work on. On an EPYC, one that also encrypts moves about 2 GB/s
/// while it compresses, and on a slower host half of that. A GPU's rank has the same threshold, since its threads compress
/// whenever the model keeps the GPU busy.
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
    gauge: Mutex<Gauge>,
}

/// A chunk between its notice and its credit. If it is dropped before it has [arrived](Self::arrive), it was lost.
pub(super) struct Passage {
    judge: Arc<Judge>,
    wire_bytes: u64,
    held_back: Duration,
    has_arrived: bool,
}

impl Judge {
    /// For a rank that can work on `threads` chunks at once.
    pub fn new(setting: Compression, threads: usize) -> Arc<Self> {
        Arc::new(Self { setting, gauge: Mutex::new(Gauge::new(threads)) })
    }

    pub(super) fn wants_compression(&self, link: &Profile) -> bool {
        let can_compress = link.staging.as_ref().is_some_and(|(_, carriage)| carriage.can_compress());
        can_compress
            && match self.setting {
                Compression::Auto => self.are_links_slow(),
                Compression::Always => true,
                Compression::Off => false,
            }
    }

    fn are_links_slow(&self) -> bool {
        self.gauge.lock().rate_of_a_thread().is_some_and(|rate| rate < SLOW_FOR_A_THREAD)
    }

    /// Starts to time a chunk, if that can tell anything.
    pub(super) fn time(self: &Arc<Self>, chunk: &Chunk, carriage: Carriage) -> Option<Passage> {
        let wire_bytes = chunk.wire_len();
        if self.setting != Compression::Auto || !carriage.can_compress() || wire_bytes < LEAST_TIMED_BYTES {
            return None;
        }
        self.gauge.lock().begin(Instant::now());
        let held_back = Duration::from_micros(chunk.held_back_us.into());
        Some(Passage { judge: self.clone(), wire_bytes, held_back, has_arrived: false })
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
        let arrived_bytes = if self.has_arrived { self.wire_bytes } else { 0 };
        self.judge.gauge.lock().end(Instant::now(), arrived_bytes, self.held_back);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn auto_wants_compression_only_where_the_link_leaves_its_threads_time() {
        // The link's GB/s, the chunks under way at once, and the microseconds for which a cap holds each back.
        for (rate, at_once, held_back_us, expected) in [
            (0.24, 16, 0, true),
            (0.24, 1, 0, true),
            (2.5, 16, 0, true),
            (11.6, 16, 0, false),
            (1.4, 1, 0, false),
            (1.4, 1, 15_000, true),
        ] {
            let judge = Judge::new(Compression::Auto, 8);
            assert!(!judge.are_links_slow());
            let mut now = Instant::now();
            let mut gauge = judge.gauge.lock();
            for _ in 0..32 {
                (0..at_once).for_each(|_| gauge.begin(now));
                now += Duration::from_secs_f64(f64::from(at_once << 21) / rate / 1e9);
                (0..at_once).for_each(|_| gauge.end(now, 1 << 21, Duration::from_micros(held_back_us)));
            }
            drop(gauge);
            assert_eq!(judge.are_links_slow(), expected, "{at_once} at once at {rate} GB/s");
        }
    }
}
