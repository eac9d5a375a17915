//! The compression of bf16 values, on groups that are made value by value.

use disagg_core::wire::compression::{COMPRESSED_GROUP_BYTES, GROUP_BYTES, compress, compressed_len, expand};
use disagg_testkit::cases::for_each_seed;

fn group_of(values: impl IntoIterator<Item = u16>) -> [u8; GROUP_BYTES] {
    Vec::from_iter(values.into_iter().flat_map(u16::to_le_bytes)).try_into().unwrap()
}

/// `None` if it does not fit.
fn round_trip(group: &[u8; GROUP_BYTES]) -> Option<[u8; GROUP_BYTES]> {
    let mut compressed = [0xEE; COMPRESSED_GROUP_BYTES];
    let mut expanded = [0xEE; GROUP_BYTES];
    compress(group, &mut compressed).then(|| {
        expand(&compressed, &mut expanded).unwrap();
        expanded
    })
}

#[test]
fn every_bit_pattern_survives_among_its_like_and_among_ones() {
    for first in (0..=u16::MAX).step_by(1024) {
        let group = group_of(first..=first + 1023);
        assert_eq!(round_trip(&group), Some(group), "from {first:#x}");
    }
    // Few enough of them fit whether they escape themselves or not. The larger ones make the ones escape instead.
    for first in (0..=u16::MAX).step_by(16) {
        let group = group_of((0..1024).map(|at| if at % 64 == 0 { first + at / 64 } else { 0x3F80 }));
        let exponent = first >> 7 & 0xFF;
        assert_eq!(round_trip(&group), (exponent < 127 + 15).then_some(group), "from {first:#x}");
    }
}

#[test]
fn a_group_fits_with_up_to_31_exponents_far_below_its_largest() {
    for_each_seed(300, |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        let largest = random.u16(15..=255);
        let far = random.usize(0..40);
        let mut exponents = vec![largest];
        exponents.extend((0..far).map(|_| random.u16(..=largest - 15)));
        exponents.resize_with(1024, || random.u16(largest - 14..=largest));
        random.shuffle(&mut exponents);
        let group = group_of(exponents.into_iter().map(|exponent| exponent << 7 | random.u16(..) & 0x807F));
        assert_eq!(round_trip(&group), (far <= 31).then_some(group), "{far} far below {largest}");
    });
}

#[test]
fn any_bytes_expand_or_are_refused() {
    for_each_seed(300, |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        let escapes = random.usize(0..64);
        let mut compressed = [0; COMPRESSED_GROUP_BYTES].map(|_| random.u8(..));
        for (at, pair) in compressed[1024..1536].iter_mut().enumerate() {
            *pair = random.u8(..15) << 4 | if at < escapes { 15 } else { random.u8(..15) };
        }
        assert_eq!(expand(&compressed, &mut [0; GROUP_BYTES]).is_ok(), escapes <= 31);
    });
}

#[test]
fn the_format_is_the_documented_one() {
    let mut values = [0x3F80; 1024];
    // -2.5, a zero, and a quarter.
    (values[0], values[1], values[513]) = (0xC020, 0, 0x3E80);
    values[1023] = 0x0101;
    let mut compressed = [0xEE; COMPRESSED_GROUP_BYTES];
    assert!(compress(&group_of(values), &mut compressed));
    let mut expected = [vec![0; 1024], vec![0x11; 512], vec![128, 0, 2], vec![0; 29]].concat();
    (expected[0], expected[1023]) = (0xA0, 1);
    (expected[1024], expected[1025], expected[1535]) = (0x10, 0x3F, 0xF1);
    assert_eq!(compressed[..], expected);
    assert_eq!([0, 2047, 2048, 2049, 2 << 20].map(compressed_len), [0, 2047, 1568, 1569, 1568 << 10]);
}
