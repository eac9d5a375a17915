//! The channel's two ends in one thread, with bytes that arrive in random pieces and may be damaged on their way.

use disagg_core::ErrorKind;
use disagg_core::wire::channel::{Capabilities, Party, Preamble, Randomness, Role, Secrets, Terms};
use disagg_testkit::cases::for_each_seed;
use disagg_testkit::channel_end::End;
use fastrand::Rng;

const ADDRESS: &str = "10.0.0.7:7400";

fn seeded_end(party: Party, texts: Vec<String>, seed: u64) -> End {
    let mut random = Rng::with_seed(seed);
    let mut draw = || std::array::from_fn(|_| random.u8(..));
    End::new(party, Randomness { challenge: draw(), ephemeral_keys: [draw(), draw()] }, texts)
}

/// Lets the two talk until neither has more to say. `path` turns all that an end has sent into all that arrives of it.
fn converse(ends: &mut [End; 2], random: &mut Rng, path: impl Fn(usize, &[u8]) -> Vec<u8>) {
    let mut arrived = [0; 2];
    loop {
        let flows = [0, 1].map(|from| path(from, &ends[from].sent));
        let waiting = Vec::from_iter((0..2).filter(|&from| arrived[from] < flows[from].len()));
        let Some(from) = random.choice(waiting) else { return };
        let rest = &flows[from][arrived[from]..];
        let piece = &rest[..random.usize(1..=rest.len())];
        arrived[from] += piece.len();
        ends[1 - from].hear(piece);
    }
}

fn unharmed(_: usize, sent: &[u8]) -> Vec<u8> {
    sent.to_vec()
}

fn party(role: Role, letters: &str) -> Party {
    Party::new(role, ADDRESS, Secrets::new(letters.bytes().map(|letter| [letter; 16])).unwrap(), true)
}

/// Each says one thing.
fn meet(dialler: Party, listener: Party) -> [End; 2] {
    let mut ends =
        [seeded_end(dialler, vec!["ping".into()], 1), seeded_end(listener, vec!["pong".into()], 2)];
    converse(&mut ends, &mut Rng::with_seed(0), unharmed);
    ends
}

#[track_caller]
fn assert_refused(end: &End, kind: ErrorKind, words: &str) {
    let error = end.error.as_ref().expect("a refusal");
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    assert!(end.channel.is_none());
}

/// Two ends that can meet, of unlike releases and settings. The dialler wants encryption if `is_encrypted`.
fn random_ends(seed: u64, is_encrypted: bool) -> ([Party; 2], [End; 2]) {
    let mut random = Rng::with_seed(seed);
    let parties = [Role::Dialler, Role::Listener].map(|role| Party {
        wants_encryption: is_encrypted
            && (seed.is_multiple_of(2) == (role == Role::Dialler) || random.bool()),
        versions: Preamble(2..=random.u16(2..5)),
        capabilities: Capabilities(random.u64(..)),
        ..party(role, ["a", "ab", "ca"][random.usize(..3)])
    });
    let ends = parties.clone().map(|party| {
        let count = random.usize(1..6);
        let texts = (0..count).map(|number| format!("text {number} {}", "x".repeat(random.usize(..200))));
        seeded_end(party, texts.collect(), random.u64(..))
    });
    (parties, ends)
}

fn expected_terms([dialler, listener]: &[Party; 2]) -> Terms {
    Terms {
        version: *dialler.versions.0.end().min(listener.versions.0.end()),
        capabilities: Capabilities(dialler.capabilities.0 & listener.capabilities.0),
        is_encrypted: dialler.wants_encryption || listener.wants_encryption,
    }
}

#[test]
fn unlike_ends_agree_on_what_both_have_and_hear_each_other() {
    for_each_seed(200, |seed| {
        let is_encrypted = seed % 3 > 0;
        let (parties, mut ends) = random_ends(seed, is_encrypted);
        converse(&mut ends, &mut Rng::with_seed(seed), unharmed);
        for (end, other) in ends.iter().zip(ends.iter().rev()) {
            assert_eq!((&end.error, end.terms()), (&None, Some(expected_terms(&parties))));
            assert_eq!(end.heard, other.texts);
            assert_eq!(end.sent.windows(6).any(|window| window == b"text 0"), !is_encrypted);
        }
    });
}

#[test]
fn no_damage_changes_the_terms_or_a_message() {
    let mut failures = 0;
    let mut cases = 0;
    for_each_seed(2000, |seed| {
        let mut random = Rng::with_seed(seed);
        let (parties, mut whole) = random_ends(seed, true);
        converse(&mut whole, &mut random, unharmed);
        let victim = random.usize(..2);
        let sent = &whole[victim].sent;
        let at = random.usize(..sent.len());
        let len = random.usize(1..=(sent.len() - at).min(300));
        let run = &sent[at..at + len];
        let replacement = match random.usize(..5) {
            0 => [&[run[0] ^ (1 << random.u8(..8))], &run[1..]].concat(),
            1 => Vec::new(),
            2 => run.repeat(2),
            3 => [&run[len / 2..], &run[..len / 2]].concat(),
            // The other end's own bytes are reflected.
            _ => whole[1 - victim].sent.iter().skip(at).take(len).copied().collect(),
        };
        let (_, mut ends) = random_ends(seed, true);
        converse(&mut ends, &mut random, |from, sent| match sent.len() {
            so_far if from != victim || so_far <= at => sent.to_vec(),
            so_far => [&sent[..at], &replacement, &sent[so_far.min(at + len)..]].concat(),
        });
        for (end, other) in ends.iter().zip(ends.iter().rev()) {
            assert!(end.terms().is_none_or(|terms| terms == expected_terms(&parties)));
            assert!(other.texts.starts_with(&end.heard));
        }
        cases += 1;
        failures += usize::from(ends.iter().any(|end| end.error.is_some()));
    });
    assert!(cases < 100 || failures > cases / 2, "the damage has missed: {failures} of {cases}");
}

#[test]
fn no_flipped_bit_of_a_handshake_lets_both_ends_through() {
    let parties = || {
        [Role::Dialler, Role::Listener].map(|role| Party { versions: Preamble(2..=3), ..party(role, "a") })
    };
    let ends = || parties().map(|party| seeded_end(party.clone(), Vec::new(), party.role as u64));
    let mut whole = ends();
    converse(&mut whole, &mut Rng::with_seed(0), unharmed);
    assert!(whole.iter().all(|end| end.channel.is_some()));
    for victim in [0, 1] {
        for at in 0..whole[victim].sent.len() {
            let mut ends = ends();
            converse(&mut ends, &mut Rng::with_seed(0), |from, sent| {
                let mut sent = sent.to_vec();
                if let Some(byte) = sent.get_mut(at).filter(|_| from == victim) {
                    // The lowest bit turns `true` into `false`, version 3 into 2, and takes the capability away.
                    *byte ^= 1;
                }
                sent
            });
            assert!(ends[0].channel.is_none(), "byte {at} of end {victim}");
        }
    }
}

#[test]
fn whole_frames_cannot_be_replayed_dropped_or_reordered() {
    for (order, heard) in [([0, 0, 1], 1), ([0, 2, 1], 1), ([1, 0, 2], 0)] {
        let [mut dialler, mut listener] = meet(party(Role::Dialler, "a"), party(Role::Listener, "a"));
        let frames = ["one", "two", "six"].map(|text| {
            let mut frame = Vec::new();
            dialler.channel.as_mut().unwrap().writer.write(&text, &mut frame).unwrap();
            frame
        });
        listener.heard.clear();
        listener.hear(&order.map(|index| frames[index].clone()).concat());
        assert_eq!(listener.heard.len(), heard);
        assert_eq!(listener.error.unwrap().kind(), ErrorKind::Corrupt);
    }
}

#[test]
fn ends_meet_exactly_if_they_share_a_secret_or_neither_has_one() {
    for (dialler, listener, refusal) in [
        ("", "", None),
        ("a", "a", None),
        ("ab", "b", None),
        ("b", "ab", None),
        ("ab", "bc", None),
        ("ab", "cb", None),
        ("a", "b", Some("secrets differ")),
        ("ab", "cd", Some("secrets differ")),
        ("", "a", Some("only one side has")),
        ("a", "", Some("only one side has")),
    ] {
        for end in meet(party(Role::Dialler, dialler), party(Role::Listener, listener)) {
            match refusal {
                None => assert_eq!(end.heard.len(), 1, "{dialler:?} and {listener:?}"),
                Some(words) => assert_refused(&end, ErrorKind::Untrusted, words),
            }
        }
    }
}

#[test]
fn a_proof_cannot_be_replayed_reflected_or_passed_on() {
    let [dialler, listener] = meet(party(Role::Dialler, "a"), party(Role::Listener, "a"));
    let mut later_listener = seeded_end(party(Role::Listener, "a"), Vec::new(), 3);
    later_listener.hear(&dialler.sent);
    assert_refused(&later_listener, ErrorKind::Untrusted, "secrets differ");
    let mut later_dialler = seeded_end(party(Role::Dialler, "a"), Vec::new(), 4);
    later_dialler.hear(&listener.sent);
    assert_refused(&later_dialler, ErrorKind::Untrusted, "secrets differ");

    let mut mirrored = seeded_end(party(Role::Dialler, "a"), Vec::new(), 1);
    mirrored.hear(&dialler.sent);
    assert!(mirrored.error.is_some() && mirrored.channel.is_none());

    let lured = Party { address: "lure:1".into(), ..party(Role::Dialler, "a") };
    for end in meet(lured, party(Role::Listener, "a")) {
        assert_refused(&end, ErrorKind::Untrusted, "was dialled as \"lure:1\"");
    }
}

#[test]
fn a_stranger_who_dials_hears_the_same_whatever_the_secret_is() {
    let answers = ["a", "b"].map(|secret| meet(party(Role::Dialler, "x"), party(Role::Listener, secret)));
    assert_eq!(answers[0][1].sent, answers[1][1].sent);
}

#[test]
fn a_peer_of_the_first_version_is_sent_our_preamble_and_nothing_else() {
    for role in [Role::Dialler, Role::Listener] {
        let mut end = seeded_end(party(role, "a"), Vec::new(), 1);
        end.hear(&Preamble(1..=1).to_bytes());
        assert_refused(&end, ErrorKind::Mismatch, "upgrade disagg on the peer");
        assert_eq!(end.sent, Preamble::OURS.to_bytes());
    }
}
