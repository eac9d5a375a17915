//! The built-in shapes, against known sizes and against the models' own files.

use std::path::PathBuf;

use crate::model::{DType, LifeCycle, Model};

/// The name, the file's stem, and the bytes in bf16: per token, of those in windows, and per request.
const RELEASED: [(&str, Option<&str>, [u64; 3]); 12] = [
    ("gpt2", Some("gpt2"), [36_864, 0, 0]),
    ("smollm2-135m", Some("SmolLM2-135M-Instruct"), [23_040, 0, 0]),
    ("llama-3.1-8b", Some("Llama-3.1-8B"), [131_072, 0, 0]),
    ("llama-3.1-70b", None, [327_680, 0, 0]),
    ("qwen2.5-7b", Some("Qwen2.5-7B-Instruct"), [57_344, 0, 0]),
    ("qwen3-32b", Some("Qwen3-32B"), [262_144, 0, 0]),
    ("qwen3-next-80b", Some("Qwen3-Next-80B-A3B-Thinking"), [24_576, 0, 39_518_208]),
    ("deepseek-v3", Some("DeepSeek-V3.1"), [70_272, 0, 0]),
    ("deepseek-v3.2", Some("DeepSeek-V3.2-NVFP4"), [85_888, 0, 0]),
    ("gpt-oss-20b", Some("gpt-oss-20b"), [49_152, 24_576, 0]),
    ("gemma-3-27b", Some("Gemma-3-27B"), [507_904, 425_984, 0]),
    ("nemotron-h-56b", Some("Nemotron-H-56B-Base-8K"), [40_960, 0, 459_620_352]),
];

#[test]
fn every_built_in_shape_has_its_models_size() {
    assert!(Model::names().eq(RELEASED.map(|(name, ..)| name)));
    for (name, _, expected) in RELEASED {
        let model = Model::named(name, DType::Bf16).unwrap();
        let bytes = |counts: fn(LifeCycle) -> bool| {
            let buffers = model.buffers().iter().filter(|buffer| counts(buffer.life));
            buffers.map(|buffer| buffer.row_bytes() * u64::from(buffer.heads)).sum()
        };
        let windowed = bytes(|life| matches!(life, LifeCycle::Window { .. }));
        let state = bytes(|life| life == LifeCycle::PerRequest);
        assert_eq!([model.bytes_per_token(), windowed, state], expected, "{name}");
    }
}

#[test]
fn a_name_matches_in_any_case_and_a_wrong_one_lists_them_all() {
    assert_eq!(Model::named("GPT2", DType::Fp16).unwrap(), Model::named("gpt2", DType::Fp16).unwrap());
    let error = Model::named("gpt-5", DType::Fp16).unwrap_err().to_string();
    assert!(Model::names().all(|name| error.contains(name)), "{error}");
}

#[test]
fn each_released_config_equals_its_built_in_twin() {
    let Some(folder) = std::env::var_os("DISAGG_TEST_MODELS").map(PathBuf::from) else {
        return eprintln!("skipped: set DISAGG_TEST_MODELS to a folder of released configs");
    };
    for (name, stem) in RELEASED.into_iter().filter_map(|(name, stem, _)| Some((name, stem?))) {
        let path = folder.join(format!("{stem}.json"));
        let bytes = std::fs::read(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
        assert_eq!(super::read(bytes), Model::named(name, DType::Bf16), "{stem}");
    }
}
