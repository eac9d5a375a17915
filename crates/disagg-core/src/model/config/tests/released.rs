//! The built-in shapes, against known sizes and against the models' own files.

use std::path::{Path, PathBuf};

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
        let windowed = bytes(&model, |life| matches!(life, LifeCycle::Window { .. }));
        let state = bytes(&model, |life| life == LifeCycle::PerRequest);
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
    let Some(folder) = released_folder() else { return };
    for (name, stem) in RELEASED.into_iter().filter_map(|(name, stem, _)| Some((name, stem?))) {
        assert_eq!(super::read(released_config(&folder, stem)), Model::named(name, DType::Bf16), "{stem}");
    }
}

/// The file's stem, and the bytes with a bf16 cache: per token, and per request.
const WITHOUT_A_TWIN: [(&str, [u64; 2]); 12] = [
    ("Command-R7B", [131_072, 0]),
    ("DeepSeek-V4-Flash", [50_912, 4 * (21 * 8 * 4 * (512 + 128) + 20 * 128 * 2 * 512)]),
    ("GLM-4.7-FP8", [376_832, 0]),
    ("GLM-5-FP8", [109_824, 0]),
    ("Granite-3.3-8B-FP8", [163_840, 0]),
    ("Kimi-K3", [27_648, 232_316_928]),
    ("Llama-4-Maverick", [196_608, 0]),
    ("MiMo-V2-Flash", [222_720, 0]),
    ("MiniMax-M2", [253_952, 0]),
    ("MiniMax-M3", [137_472, 0]),
    ("Nemotron-Super-49B-v1", [200_704, 0]),
    ("Qwen3.5-397B-A17B", [30_720, 192_061_440]),
];

#[test]
fn each_other_released_config_has_its_models_size_however_it_was_saved() {
    let Some(folder) = released_folder() else { return };
    for (stem, expected) in WITHOUT_A_TWIN {
        let text = released_config(&folder, stem);
        let model = super::read(&text).unwrap_or_else(|error| panic!("{stem}: {error}"));
        assert_eq!(
            [model.bytes_per_token(), bytes(&model, |life| life == LifeCycle::PerRequest)],
            expected,
            "{stem}"
        );
        assert_eq!(super::read(format!("\u{feff}{}", text.replace('\n', "\r\n"))), Ok(model), "{stem}");
    }
}

fn released_folder() -> Option<PathBuf> {
    let folder = std::env::var_os("DISAGG_TEST_MODELS").map(PathBuf::from);
    if folder.is_none() {
        eprintln!("skipped: set DISAGG_TEST_MODELS to a folder of released configs");
    }
    folder
}

fn released_config(folder: &Path, stem: &str) -> String {
    let path = folder.join(format!("{stem}.json"));
    std::fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

fn bytes(model: &Model, counts: fn(LifeCycle) -> bool) -> u64 {
    let buffers = model.buffers().iter().filter(|buffer| counts(buffer.life));
    buffers.map(|buffer| buffer.row_bytes() * u64::from(buffer.heads)).sum()
}
