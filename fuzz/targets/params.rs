//! Request parameters: whatever is accepted survives a round trip.
#![no_main]

use disagg_core::request::RequestParams;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    disagg_fuzz::heap::limit_for(input);
    if let Ok(params) = RequestParams::from_json(&String::from_utf8_lossy(input)) {
        assert_eq!(RequestParams::from_json(&params.to_json()), Ok(params));
    }
});
