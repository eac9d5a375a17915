//! An input of the `wire` target: a byte of flags, then steps, each a [`Step`] and perhaps a frame's body.

use disagg_core::agreement::{Ballot, agree};
use disagg_core::session::Direction;
use disagg_core::staging::RingShape;
use disagg_core::wire::{self, Greeting, Hello, LinkOffer, LinkStep, Message};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::greetings::greeting;
use crate::rank::Rank;

/// Precedes each step. MessagePack never uses it as a marker.
pub const SEPARATOR: u8 = 0xc1;
pub const RING: RingShape = RingShape::new(u32::MAX, u32::MAX, u64::MAX);

#[derive(Clone, Copy)]
pub enum Step {
    /// The body as every kind of frame, with no node.
    Decode,
    /// Starts again, with a peer that sends this greeting.
    Greet,
    /// A message, whose actions are answered.
    Hear,
    /// A message, whose actions wait.
    HearOnly,
    RunEngine,
    Cancel,
    Wait,
    BreakLink,
}

const STEPS: [Step; 8] = [
    Step::Decode,
    Step::Greet,
    Step::Hear,
    Step::HearOnly,
    Step::RunEngine,
    Step::Cancel,
    Step::Wait,
    Step::BreakLink,
];

/// The rank that `flags` ask for. Its peer is an honest one, unless `theirs` is given.
pub fn start(flags: u8, theirs: Option<Greeting>) -> Rank {
    let [receives, checksums, direct, striped] = [1, 2, 4, 8].map(|bit| flags & bit != 0);
    let direction = if receives { Direction::Receive } else { Direction::Send };
    // The sender's blocks have 4 tokens, and the receiver's 8.
    let [our_block, their_block] = if receives { [8, 4] } else { [4, 8] };
    let ours = greeting(if striped { "cp2" } else { "tp1" }, our_block, checksums);
    Rank::new(direction, ours, theirs.unwrap_or_else(|| greeting("tp1", their_block, false)), direct)
}

/// Plays an input, and gives the number of requests that succeeded.
pub fn play(input: &[u8]) -> usize {
    let Some((&flags, steps)) = input.split_first() else { return 0 };
    let mut rank = start(flags, None);
    for (&step, body) in steps.split(|&byte| byte == SEPARATOR).filter_map(<[u8]>::split_first) {
        let step = STEPS[usize::from(step) % STEPS.len()];
        match step {
            Step::Decode => decode_as_each(body),
            Step::Greet => {
                let Ok(theirs) = wire::decode(body) else { continue };
                rank.shut_down();
                rank = start(flags, Some(theirs));
            }
            Step::Hear | Step::HearOnly => {
                if let Ok(message) = wire::decode(body) {
                    rank.hear(message);
                }
            }
            Step::RunEngine => rank.run_engine(),
            Step::Cancel => rank.cancel(),
            Step::Wait => rank.wait(),
            Step::BreakLink => rank.break_link(),
        }
        if matches!(step, Step::Hear | Step::RunEngine) {
            rank.answer();
        }
    }
    rank.shut_down();
    rank.successes
}

fn decode_as_each(body: &[u8]) {
    if let Some(ring) = round_trip::<LinkOffer>(body).and_then(|offer| RING.meet(offer.ring).ok()) {
        assert!(ring.stream_of(ring.slots() - 1) < 64);
    }
    if let Some(ballot) = round_trip::<Ballot>(body) {
        assert_eq!(agree(&[ballot.clone(), Ballot::new()], &ballot).len(), ballot.len());
    }
    round_trip::<Hello>(body);
    round_trip::<Greeting>(body);
    round_trip::<LinkStep>(body);
    round_trip::<Message>(body);
}

/// What is accepted once is accepted again.
fn round_trip<T: Serialize + DeserializeOwned>(body: &[u8]) -> Option<T> {
    let again = wire::to_body(&wire::decode::<T>(body).ok()?).ok()?;
    Some(wire::decode(&again).unwrap())
}
