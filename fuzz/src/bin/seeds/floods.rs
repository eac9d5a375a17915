//! Whole frames of one cheap value, which mutation never reaches. The `wire` target plays each once.

use disagg_core::wire::MAX_FRAME_BYTES;
use disagg_fuzz::script::{SEPARATOR, Step};

const CLAIM: &[u8] = b"\x81\xa9to_sender\x92\x93\x01\x00\x01\x81\xa5claim\x81\xa5grant\x81\xa6blocks";
const AUX: &[u8] = b"\x81\xabto_receiver\x92\x93\x01\x00\x01\x81\xa3aux\x91";
const MEMBER: &[u8] = b"\x93\xa0\x95\x91\x00\x81\x00\x92\x00\x01\x81\x00\x92\x00\x01\x92\x00\x01\x00\x01";
const ARRAY: u8 = 0xdd;
const BYTES: u8 = 0xc6;

pub fn seeds() -> Vec<Vec<u8>> {
    vec![
        flood(CLAIM, ARRAY, b"\x90"),
        flood(&[CLAIM, b"\x91"].concat(), BYTES, b"\x00"),
        flood(AUX, BYTES, b"\x01"),
        flood(b"\x81\xa6roster\x92\x01", ARRAY, MEMBER),
        flood(b"\x81\xa5cache\x81\xacregion_bytes", ARRAY, b"\x01"),
        flood(b"\x81\xaatransports", ARRAY, b"\xa0"),
        // As a variant's name, which a refusal would quote.
        flood(b"", BYTES, b"\xff"),
    ]
}

fn flood(start: &[u8], marker: u8, item: &[u8]) -> Vec<u8> {
    let count = (MAX_FRAME_BYTES - 256) / item.len() / 256 * 256;
    let len = (count as u32).to_be_bytes();
    assert!(!len.contains(&SEPARATOR));
    [&[0, SEPARATOR, Step::Decode as u8], start, &[marker], &len, &item.repeat(count)].concat()
}
