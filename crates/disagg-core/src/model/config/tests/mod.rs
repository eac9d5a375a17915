//! Small configs in, caches or refusals out.

mod families;
mod identity;
mod refusals;
mod released;

use crate::model::{Buffer, DType, LifeCycle, Model, Role};
use crate::{ErrorKind, Result};

/// Four layers of eight query heads of 16. A later key replaces one of these.
fn small(model_type: &str, keys: &str) -> String {
    let comma = if keys.is_empty() { "" } else { "," };
    format!(
        r#"{{"model_type": "{model_type}", "num_hidden_layers": 4, "num_attention_heads": 8,
            "hidden_size": 128 {comma} {keys}}}"#
    )
}

fn read(config: impl AsRef<[u8]>) -> Result<Model> {
    Model::from_config_json(config.as_ref(), DType::Bf16)
}

/// The layers, with equal neighbours counted: `2 * 8x16/512 | -` is two layers of eight heads of 16 in
/// a window of 512, then one with no cache. `%` marks chunks. Keys show no role, and values show only if they differ.
fn outline(model: &Model) -> String {
    let buffer = |buffer: &Buffer| {
        let Buffer { role, heads, values, life, .. } = buffer;
        let name = if *role == Role::KEY { String::new() } else { format!("{role} ") };
        match life {
            LifeCycle::Full => format!("{name}{heads}x{values}"),
            LifeCycle::Window { tokens, .. } => format!("{name}{heads}x{values}/{tokens}"),
            LifeCycle::Chunked { tokens } => format!("{name}{heads}x{values}%{tokens}"),
            LifeCycle::Compressed { tokens } => format!("{name}{heads}x{values}:{tokens}"),
            LifeCycle::PerRequest => format!("{name}[{heads}x{values}]"),
        }
    };
    let layer = |layer| {
        let of = |role| model.buffer(layer, &role).map(|found| Buffer { role: Role::KEY, ..found.clone() });
        let is_shown = |buffer: &&Buffer| buffer.role != Role::VALUE || of(Role::KEY) != of(Role::VALUE);
        assert_eq!(of(Role::KEY).is_some(), of(Role::VALUE).is_some());
        let buffers = model.buffers().iter().filter(|buffer| buffer.layer == layer).filter(is_shown);
        let line = buffers.map(buffer).collect::<Vec<_>>().join(" ");
        if line.is_empty() { "-".to_owned() } else { line }
    };
    let layers: Vec<_> = model.layers().map(layer).collect();
    let run =
        |run: &[String]| if run.len() == 1 { run[0].clone() } else { format!("{} * {}", run.len(), run[0]) };
    layers.chunk_by(|a, b| a == b).map(run).collect::<Vec<_>>().join(" | ")
}

#[track_caller]
fn assert_reads(config: &str, expected: &str) {
    assert_eq!(read(config).map(|model| outline(&model)).as_deref(), Ok(expected), "{config}");
}

#[track_caller]
fn assert_refused(config: &str, expected: &str) {
    let error = read(config).map(|model| outline(&model)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid);
    assert!(error.to_string().contains(expected), "{expected:?} is not in: {error}");
}

#[test]
fn a_config_reads_the_same_however_it_was_saved() {
    let text = small("llama", r#""_name_or_path": "modèle""#);
    let utf16 = || "\u{feff}".encode_utf16().chain(text.encode_utf16());
    for bytes in [
        format!("\u{feff}{text}").into_bytes(),
        text.replace('\n', "\r\n").into_bytes(),
        utf16().flat_map(u16::to_le_bytes).collect(),
        utf16().flat_map(u16::to_be_bytes).collect(),
        text.chars().map(|latin1| latin1 as u8).collect(),
        small("llama", r#""limits": [-Infinity, Infinity, NaN]"#).into_bytes(),
        small("llama", r#""model_max_length": 1000000000000000019884624838656"#).into_bytes(),
    ] {
        assert_eq!(read(&bytes).unwrap(), read(small("llama", "")).unwrap(), "{}", bytes.escape_ascii());
    }
}

#[test]
fn the_callers_element_type_overrides_the_files() {
    let config = small("llama", r#""torch_dtype": "float32""#);
    assert_eq!(
        Model::from_config_json(config.as_bytes(), DType::Fp8).unwrap().buffers(),
        Model::attention(4, 8, 16, DType::Fp8).unwrap().buffers()
    );
}

#[test]
fn recurrent_layers_are_not_quantised_with_the_keys() {
    use DType::{Bf16, Fp8, Fp16, Fp32, Nvfp4};
    let types = |model: &Model| {
        [Role::KEY, Role::conv("x"), Role::SSM_STATE].map(|role| model.buffer(0, &role).unwrap().dtype)
    };
    let config = |keys| {
        let sizes = r#""mamba_n_heads": 4, "mamba_n_groups": 2, "mamba_d_state": 10, "mamba_d_conv": 4"#;
        small("falcon_h1", &format!("{sizes}, {keys}"))
    };
    for (keys, dtype, expected) in [
        (r#""dtype": null"#, Fp8, [Fp8, Bf16, Bf16]),
        (r#""torch_dtype": "float16""#, Nvfp4, [Nvfp4, Fp16, Fp16]),
        (r#""dtype": "float32""#, Bf16, [Bf16, Bf16, Bf16]),
        (r#""mamba_ssm_dtype": "float32""#, Bf16, [Bf16, Bf16, Fp32]),
        (r#""mamba_ssm_cache_dtype": "float32""#, Fp8, [Fp8, Bf16, Fp32]),
        (r#""mamba_ssm_cache_dtype": "auto""#, Fp16, [Fp16, Fp16, Fp16]),
    ] {
        let model = Model::from_config_json(config(keys).as_bytes(), dtype).unwrap();
        assert_eq!(types(&model), expected, "{keys}");
        assert_eq!(types(&model.with_state_dtype(Fp16).unwrap()), [expected[0], expected[1], Fp16]);
    }
    assert_refused(&config(r#""mamba_ssm_dtype": "int8""#), r#"`mamba_ssm_dtype` is "int8""#);
}
