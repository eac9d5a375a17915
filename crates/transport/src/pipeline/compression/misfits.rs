//! Stops trying to compress a link's chunks while none of them fits, but for a sample.

/// A model's odd buffer of another type spoils fewer chunks in a row.
const PATIENCE: u32 = 8;
const SAMPLE_EVERY: u32 = 32;

#[derive(Default)]
pub struct Misfits {
    in_a_row: u32,
    passed_over: u32,
}

impl Misfits {
    /// Whether the next chunk is worth a try.
    pub fn allow_try(&mut self) -> bool {
        if self.in_a_row < PATIENCE {
            return true;
        }
        self.passed_over = (self.passed_over + 1) % SAMPLE_EVERY;
        self.passed_over == 0
    }

    pub fn note(&mut self, has_fitted: bool) {
        self.in_a_row = if has_fitted { 0 } else { self.in_a_row.saturating_add(1) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn few_chunks_are_tried_while_none_fits_and_all_once_one_does() {
        let mut misfits = Misfits::default();
        let mut tries_among = |chunks: u32, fit: bool| {
            let mut tries = 0;
            for _ in 0..chunks {
                if misfits.allow_try() {
                    misfits.note(fit);
                    tries += 1;
                }
            }
            tries
        };
        assert_eq!(tries_among(7, false), 7);
        assert_eq!(tries_among(100, true), 100);
        assert_eq!(tries_among(8 + 320, false), 8 + 10);
        assert_eq!(tries_among(31 + 100, true), 100);
    }
}
