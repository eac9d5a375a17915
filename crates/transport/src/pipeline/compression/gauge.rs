//! Measures how fast a rank's chunks cross, for each thread that could work on one of those under way.

use std::time::{Duration, Instant};

/// A chunk counts for less the more bytes have followed it, and for about a third after this many.
const MEMORY_BYTES: f64 = (128 << 20) as f64;
/// A ring's chunks cross side by side, so the first to arrive have taken the time of them all.
const LEAST_BYTES: f64 = (24 << 20) as f64;

pub(super) struct Gauge {
    threads: usize,
    under_way: usize,
    /// When `under_way` last changed.
    changed: Instant,
    /// Of all threads together, since the last chunk ended.
    recent_seconds: f64,
    bytes: f64,
    seconds: f64,
}

impl Gauge {
    pub fn new(threads: usize) -> Self {
        Self { threads, under_way: 0, changed: Instant::now(), recent_seconds: 0.0, bytes: 0.0, seconds: 0.0 }
    }

    pub fn begin(&mut self, now: Instant) {
        self.count_until(now);
        self.under_way += 1;
    }

    /// `held_back` is how long the chunk had waited before it began.
    pub fn end(&mut self, now: Instant, arrived_bytes: u64, held_back: Duration) {
        self.count_until(now);
        self.under_way -= 1;
        let seconds = std::mem::take(&mut self.recent_seconds) + held_back.as_secs_f64();
        // The time of a link that has failed says nothing of the others' rate.
        if arrived_bytes > 0 {
            let kept = (-(arrived_bytes as f64) / MEMORY_BYTES).exp();
            self.bytes = self.bytes * kept + arrived_bytes as f64;
            self.seconds = self.seconds * kept + seconds;
        }
    }

    /// In bytes a second, once enough have crossed to tell.
    pub fn rate_of_a_thread(&self) -> Option<f64> {
        (self.bytes >= LEAST_BYTES).then(|| self.bytes / self.seconds)
    }

    fn count_until(&mut self, now: Instant) {
        let elapsed = now.duration_since(self.changed).as_secs_f64();
        self.recent_seconds += elapsed * self.under_way.min(self.threads) as f64;
        self.changed = now;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CHUNK: u64 = 2 << 20;

    /// Eight chunks at a time cross at that rate together, with an idle second after each eight.
    fn cross(gauge: &mut Gauge, now: &mut Instant, bursts: u32, rate: f64) {
        for _ in 0..bursts {
            (0..8).for_each(|_| gauge.begin(*now));
            *now += Duration::from_secs_f64((8 * CHUNK) as f64 / rate);
            (0..8).for_each(|_| gauge.end(*now, CHUNK, Duration::ZERO));
            *now += Duration::from_secs(1);
        }
    }

    #[test]
    fn it_follows_the_links_rate_and_counts_neither_idle_time_nor_lost_chunks() {
        let mut gauge = Gauge::new(4);
        let mut now = Instant::now();
        cross(&mut gauge, &mut now, 1, 1e10);
        assert_eq!(gauge.rate_of_a_thread(), None);
        for (bursts, rate) in [(1, 1e10), (40, 2.5e8), (80, 1e10)] {
            cross(&mut gauge, &mut now, bursts, rate);
            gauge.begin(now);
            now += Duration::from_secs(60);
            gauge.end(now, 0, Duration::ZERO);
            let measured = 4.0 * gauge.rate_of_a_thread().unwrap();
            assert!((0.9..1.1).contains(&(measured / rate)), "{measured} for {rate}");
        }
    }
}
