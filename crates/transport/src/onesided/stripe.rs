//! Deals a write's runs out to the rails or workers of a link.

use disagg_core::planner::{Address, Run};

/// What is left of `run` after its first `len` bytes.
pub fn rest_of(run: Run, len: u64) -> Run {
    let skip = |address: Address| Address { offset: address.offset + len, ..address };
    Run { from: skip(run.from), to: skip(run.to), len: run.len - len }
}

/// Cuts `runs` into at most `most_parts` parts of about equal size, and into fewer if they would have less than
/// `least_bytes` each. No part, and no run of one, is empty.
pub fn stripe(runs: &[Run], most_parts: usize, least_bytes: u64) -> Vec<Vec<Run>> {
    let total: u64 = runs.iter().map(|run| run.len).sum();
    let share = total.div_ceil((total / least_bytes).clamp(1, most_parts as u64));
    let mut parts = Vec::new();
    let mut part = Vec::new();
    let mut room = share;
    for mut run in runs.iter().copied() {
        while run.len > 0 {
            let len = run.len.min(room);
            part.push(Run { len, ..run });
            run = rest_of(run, len);
            room -= len;
            if room == 0 {
                parts.push(std::mem::take(&mut part));
                room = share;
            }
        }
    }
    if !part.is_empty() {
        parts.push(part);
    }
    parts
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEAST_SHARE: u64 = 2 << 20;

    #[test]
    fn the_parts_cover_every_byte_once_and_are_equally_large() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let rails = random.usize(1..=16);
            let longest = 1 << random.u32(0..26);
            let run = |region| {
                let [from, to] = [(); 2].map(|()| Address { region, offset: random.u64(..1 << 40) });
                Run { from, to, len: random.u64(0..=longest) }
            };
            let runs = Vec::from_iter((0..rails * 7 % 23).map(run));
            let parts = stripe(&runs, rails, LEAST_SHARE);

            let mut pieces = parts.iter().flatten();
            for mut run in runs.iter().copied() {
                while run.len > 0 {
                    let piece = pieces.next().expect("a byte is left out");
                    assert!(
                        (piece.from, piece.to) == (run.from, run.to) && (1..=run.len).contains(&piece.len)
                    );
                    run = rest_of(run, piece.len);
                }
            }
            assert_eq!(pieces.next(), None);

            let sizes = Vec::from_iter(parts.iter().map(|part| part.iter().map(|run| run.len).sum::<u64>()));
            let total: u64 = sizes.iter().sum();
            assert_eq!(parts.len() as u64, (total / LEAST_SHARE).clamp(total.min(1), rails as u64));
            assert!(sizes.iter().all(|size| sizes[0] - size < rails as u64), "{sizes:?}");
        }
    }
}
