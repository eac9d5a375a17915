//! An input of the `channel` target: a byte of flags, then what the network between two ends does, step by step.
//!
//! A step is a byte that holds a [`Step`] and the end whose bytes it takes, and then a count.

use disagg_core::wire::channel::{Party, Randomness, Role, Secrets, Terms};
use disagg_testkit::channel_end::End;

/// What each end says once its channel is open.
const TEXTS: [&str; 3] = ["first", "second", "third"];

#[derive(Clone, Copy)]
pub enum Step {
    /// That many bytes arrive.
    Deliver,
    /// They arrive, and will come again.
    Repeat,
    /// They go back to their sender.
    Reflect,
    /// They wait until the others have gone.
    Postpone,
    Drop,
    /// The next byte has the count's bits flipped.
    Flip,
    /// That many bytes of the input arrive.
    Forge,
}

const STEPS: [Step; 7] =
    [Step::Deliver, Step::Repeat, Step::Reflect, Step::Postpone, Step::Drop, Step::Flip, Step::Forge];

/// The bytes of one step.
pub fn step(step: Step, sender: u8, count: u8) -> [u8; 2] {
    [(step as u8) << 1 | sender, count]
}

/// Plays an input, and gives the number of texts that were heard.
pub fn play(input: &[u8]) -> usize {
    let Some((&flags, mut steps)) = input.split_first() else { return 0 };
    let [dialler_encrypts, listener_encrypts, is_rotating, secrets_differ] =
        [1, 2, 4, 8].map(|bit| flags & bit != 0);
    let dialler_secrets: &[u8] = if is_rotating { b"ba" } else { b"a" };
    let listener_secrets = if secrets_differ { b"c" } else { b"a" };
    let mut ends = [
        end(Role::Dialler, dialler_secrets, dialler_encrypts),
        end(Role::Listener, listener_secrets, listener_encrypts),
    ];
    // Each end's `sent` is what the network still holds of its bytes.
    while let Some((&[kind, count], rest)) = steps.split_first_chunk() {
        steps = rest;
        let [dialler, listener] = &mut ends;
        let (sender, receiver) = if kind & 1 == 0 { (dialler, listener) } else { (listener, dialler) };
        let len = sender.sent.len().min(count.into());
        match STEPS[usize::from(kind >> 1) % STEPS.len()] {
            Step::Deliver => receiver.hear(sender.sent.drain(..len).as_slice()),
            Step::Repeat => receiver.hear(&sender.sent[..len]),
            Step::Reflect => sender.hear(&sender.sent.clone()[..len]),
            Step::Postpone => sender.sent.rotate_left(len),
            Step::Drop => _ = sender.sent.drain(..len),
            Step::Flip => sender.sent.iter_mut().take(1).for_each(|byte| *byte ^= count),
            Step::Forge => {
                let (forged, rest) = steps.split_at(steps.len().min(count.into()));
                steps = rest;
                receiver.hear(forged);
            }
        }
    }
    let expected = Terms { is_encrypted: dialler_encrypts || listener_encrypts, ..Terms::default() };
    for end in &ends {
        let Some(channel) = &end.channel else { continue };
        assert!(!secrets_differ && channel.terms == expected);
        assert!(!expected.is_encrypted || end.texts.starts_with(&end.heard));
    }
    ends.iter().map(|end| end.heard.len()).sum()
}

fn end(role: Role, letters: &[u8], wants_encryption: bool) -> End {
    let secrets = Secrets::new(letters.iter().map(|&letter| [letter; 16])).unwrap();
    let bytes = |number: u8| [4 * role as u8 + number; 32];
    let randomness = Randomness { challenge: bytes(1), ephemeral_keys: [bytes(2), bytes(3)] };
    End::new(
        Party::new(role, "peer:1", secrets, wants_encryption),
        randomness,
        TEXTS.map(String::from).into(),
    )
}
