//! The Hugging Face config reader: whatever is accepted is a model that a peer would accept too.
#![no_main]

use disagg_core::model::{DType, Model};
use disagg_core::wire;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    disagg_fuzz::heap::limit_for(input);
    // The length chooses the type, so that an input stays a plain config file.
    let dtype = [DType::Bf16, DType::Fp32, DType::Nvfp4][input.len() % 3];
    if let Ok(model) = Model::from_config_json(input, dtype) {
        assert!(model.bytes_per_token() < 1 << 62);
        assert_eq!(wire::decode(&wire::to_body(&model).unwrap()), Ok(model));
    }
});
