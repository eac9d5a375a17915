//! Seeds of the `channel` target: a network that delivers everything, in pieces of several sizes.

use disagg_fuzz::network::{Step, play, step};

pub fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for flags in 0..16 {
        for piece in [16, 255] {
            let turn = [step(Step::Deliver, 0, piece), step(Step::Deliver, 1, piece)].concat();
            let input = [vec![flags], turn.repeat(1024 / usize::from(piece))].concat();
            assert_eq!(play(&input), if flags < 8 { 6 } else { 0 }, "an honest network");
            seeds.push(input);
        }
    }
    seeds
}
