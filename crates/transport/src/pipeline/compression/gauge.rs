//! Measures how fast a rank's chunks cross, during the time in which any is under way.

use std::time::Instant;

/// A chunk counts for less the more bytes have followed it, and for about a third after this many.
const MEMORY_BYTES: f64 = (128 << 20) as f64;
/// A ring's chunks cross side by side, so the first to arrive have taken the time of them all.
const LEAST_BYTES: f64 = (24 << 20) as f64;

#[derive(Default)]
pub(super) struct Gauge {
    under_way: usize,
    /// Up to when the time has been counted, while a chunk is under way.
    counted_until: Option<Instant>,
    bytes: f64,
    seconds: f64,
}

impl Gauge {
    pub fn begin(&mut self, now: Instant) {
        self.under_way += 1;
        self.counted_until.get_or_insert(now);
    }

    pub fn end(&mut self, now: Instant, arrived_bytes: u64) {
        let elapsed = self.counted_until.map_or(0.0, |since| now.duration_since(since).as_secs_f64());
        self.under_way -= 1;
        self.counted_until = (self.under_way > 0).then_some(now);
        // The time of a link that has failed says nothing of the others' rate.
        if arrived_bytes > 0 {
            let kept = (-(arrived_bytes as f64) / MEMORY_BYTES).exp();
            self.bytes = self.bytes * kept + arrived_bytes as f64;
            self.seconds = self.seconds * kept + elapsed;
        }
    }

    /// In bytes a second, once enough have crossed to tell.
    pub fn rate(&self) -> Option<f64> {
        (self.bytes >= LEAST_BYTES).then(|| self.bytes / self.seconds)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const CHUNK: u64 = 2 << 20;

    /// Eight chunks at a time cross at that rate together, with an idle second after each eight.
    fn cross(gauge: &mut Gauge, now: &mut Instant, bursts: u32, rate: f64) {
        for _ in 0..bursts {
            (0..8).for_each(|_| gauge.begin(*now));
            *now += Duration::from_secs_f64((8 * CHUNK) as f64 / rate);
            (0..8).for_each(|_| gauge.end(*now, CHUNK));
            *now += Duration::from_secs(1);
        }
    }

    #[test]
    fn it_follows_the_links_rate_and_counts_neither_idle_time_nor_lost_chunks() {
        let mut gauge = Gauge::default();
        let mut now = Instant::now();
        cross(&mut gauge, &mut now, 1, 1e10);
        assert_eq!(gauge.rate(), None);
        for (bursts, rate) in [(1, 1e10), (40, 2.5e8), (80, 1e10)] {
            cross(&mut gauge, &mut now, bursts, rate);
            gauge.begin(now);
            now += Duration::from_secs(60);
            gauge.end(now, 0);
            let measured = gauge.rate().unwrap();
            assert!((0.9..1.1).contains(&(measured / rate)), "{measured} for {rate}");
        }
    }
}
