//! Seeds of the `wire` target: a valid frame of each kind, and what two honest ranks say to each other.

use disagg_core::agreement::{Ballot, Subject, Vote};
use disagg_core::error;
use disagg_core::request::RequestParams;
use disagg_core::wire::{self, Hello, LinkFailure, LinkOffer, LinkStep, Message};
use disagg_fuzz::greetings::greeting;
use disagg_fuzz::script::{RING, SEPARATOR, Step, play, start};
use serde::Serialize;

pub fn seeds() -> Vec<Vec<u8>> {
    let mut seeds: Vec<_> = lone_frames().iter().map(|step| [&[0][..], step].concat()).collect();
    for flags in (0..16).step_by(2) {
        seeds.extend(conversation(flags, Some(Step::Cancel)));
        for input in conversation(flags, Some(Step::BreakLink)) {
            assert!(flags >= 8 || play(&input) == 2, "an honest conversation did not outlive its link");
            seeds.push(input);
        }
        for input in conversation(flags, None) {
            assert!(flags >= 8 || play(&input) == 2, "an honest conversation failed");
            if flags % 6 == 0 {
                for topology in ["tp1", "tp2", "pp2", "cp2", "dp2"] {
                    let greet = step(Step::Greet, &greeting(topology, 8 >> (input[0] & 1), false));
                    seeds.push([&input[..1], &greet, &input[1..]].concat());
                }
            }
            seeds.push(input);
        }
    }
    seeds
}

fn step(step: Step, frame: &impl Serialize) -> Vec<u8> {
    [vec![SEPARATOR, step as u8], wire::to_body(frame).unwrap()].concat()
}

fn lone_frames() -> Vec<Vec<u8>> {
    let error = error!(Timeout, "late");
    let transports = vec!["local".into(), "tcp".into()];
    let offer = LinkOffer {
        transports,
        named: true,
        strict: false,
        on_gpu: false,
        direct: true,
        ring: RING,
        timeout_ms: Some(60_000),
        is_narrow: false,
        allows_more_sockets: true,
        failures: vec![LinkFailure { transport: "ucx".into(), reason: error.clone(), card_turn: 1 }],
        is_upgrade: false,
    };
    let vote = Vote { error: Some(error.clone()), delivered: Some(1), ..Vote::default() };
    let subject = |id: u64| Subject::sent(&RequestParams::default().with_id(id)).unwrap();
    vec![
        step(Step::Decode, &Hello::Discover),
        step(Step::Decode, &Hello::Pair(greeting("tp2", 4, true))),
        step(Step::Decode, &offer),
        step(Step::Decode, &LinkStep::Relay(vec![1, 2])),
        step(Step::Decode, &LinkStep::Failed(error.clone())),
        step(Step::Decode, &Ballot::from([(subject(1), vote), (subject(2), Vote::default())])),
        step(Step::Hear, &Message::Credit(1)),
        step(Step::Hear, &Message::Relay(vec![1])),
        step(Step::Hear, &Message::Heartbeat),
        step(Step::Hear, &Message::Closing(error)),
    ]
}

/// What the sender hears, and what the receiver does. One of them takes the step `mishap` on the way.
fn conversation(flags: u8, mishap: Option<Step>) -> [Vec<u8>; 2] {
    let mut inputs = [vec![flags], vec![flags | 1]];
    let mut ranks = [flags, flags | 1].map(|flags| start(flags, None));
    for turn in 0..12 {
        for side in [0, 1] {
            for message in std::mem::take(&mut ranks[1 - side].outbox) {
                inputs[side].extend(step(Step::Hear, &message));
                ranks[side].hear(message);
                ranks[side].answer();
            }
            if let Some(mishap) = mishap
                && turn == 2
                && side == usize::from(flags & 2 == 0)
            {
                inputs[side].extend([SEPARATOR, mishap as u8]);
                if matches!(mishap, Step::Cancel) { ranks[side].cancel() } else { ranks[side].break_link() }
            }
            inputs[side].extend([SEPARATOR, Step::RunEngine as u8]);
            ranks[side].run_engine();
            ranks[side].answer();
        }
    }
    inputs
}
