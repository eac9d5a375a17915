//! Which changes to a config make it another model's, and which do not.

use super::{read, small};
use crate::model::{DType, Model};

/// A small config, with the keys that its family cannot do without.
fn config_of(family: &str, keys: &str) -> String {
    let needed = if family == "deepseek_v4" {
        r#""index_head_dim": 128, "head_dim": 512, "sliding_window": 128, "#
    } else {
        ""
    };
    small(family, format!("{needed}{keys}").trim_end_matches(", "))
}

fn identity(config: &str) -> String {
    read(config).unwrap().identity().to_owned()
}

#[test]
fn a_change_to_the_caches_values_is_refused_by_its_key() {
    let yarn = |factor| format!(r#""rope_scaling": {{"type": "yarn", "factor": {factor}}}"#);
    let dynamic = |length| {
        format!(r#""rope_scaling": {{"type": "dynamic", "factor": 2}}, "max_position_embeddings": {length}"#)
    };
    let awq = |bits| format!(r#""quantization_config": {{"quant_method": "awq", "bits": {bits}}}"#);
    for (family, ours, theirs, expected) in [
        ("llama", "", r#""model_type": "qwen2", "num_key_value_heads": 8"#, "model_type is llama and qwen2"),
        ("llama", "", r#""vocab_size": 32001"#, "vocab_size is 32000 and 32001"),
        ("llama", "", r#""hidden_size": 256, "head_dim": 16"#, "hidden_size is 128 and 256"),
        ("llama", "", r#""intermediate_size": 64"#, "intermediate_size is 11008 and 64"),
        ("llama", "", r#""rms_norm_eps": 1e-5"#, "rms_norm_eps is 0.000001 and 0.00001"),
        ("llama", "", r#""rms_norm_eps": NaN"#, "rms_norm_eps is 0.000001 and NaN"),
        ("llama", "", r#""attention_bias": true"#, "attention_bias is false and true"),
        ("llama", "", r#""rope_theta": 5e5"#, "rope_theta: 500000"),
        ("llama", "", r#""partial_rotary_factor": 0.5"#, "partial_rotary_factor: 0.5"),
        ("llama", &yarn(2), &yarn(4), "factor: 4"),
        ("llama", &dynamic(100), &dynamic(200), "max_position_embeddings: 200"),
        ("llama", "", &awq(4), "quantization_config is none and {bits: 4, quant_method: awq}"),
        ("llama", &awq(4), &awq(8), "bits: 8"),
        ("mixtral", "", r#""num_local_experts": 4"#, "num_experts is 8 and 4"),
        ("gemma3_text", "", r#""rope_local_base_freq": 7"#, "rope_parameters is"),
        ("deepseek_v4", "", r#""qk_rope_head_dim": 256"#, "partial_rotary_factor: 0.5"),
        ("deepseek_v4", "", r#""rope_parameters": {"compress": {"rope_theta": 5e5}}"#, "rope_theta: 500000"),
        ("deepseek_v4", "", r#""num_hash_layers": 0"#, "num_hash_layers is 3 and 0"),
        ("gpt2", "", r#""scale_attn_weights": false"#, "scale_attn_weights is true and false"),
    ] {
        let [a, b] = [ours, theirs].map(|keys| read(config_of(family, keys)).unwrap());
        assert_ne!(a.identity(), b.identity(), "{theirs}");
        let error = a.check_same(&b, ["A", "B"]).unwrap_err().to_string();
        assert!(error.contains(expected), "{expected:?} is not in: {error}");
    }
}

#[test]
fn another_spelling_of_one_model_keeps_its_identity() {
    for (family, ours, theirs) in [
        ("deepseek_v4", r#""num_hash_layers": 1"#, r#""mlp_layer_types": ["hash_moe", "moe"]"#),
        (
            "deepseek_v4",
            r#""compress_rope_theta": 7, "qk_rope_head_dim": 64, "rope_scaling": {"type": "yarn", "factor": 2}"#,
            r#""rope_parameters": {"main": {"rope_theta": 1e4, "partial_rotary_factor": 0.125},
                "compress": {"rope_theta": 7, "rope_type": "yarn", "factor": 2, "attention_factor": 1.0}}"#,
        ),
        ("llama", "", r#""_name_or_path": "/a", "transformers_version": "5", "architectures": ["A"]"#),
        (
            "llama",
            "",
            r#""dtype": "float16", "eos_token_id": [1, 2], "use_cache": false, "attention_dropout": 1"#,
        ),
        ("llama", "", r#""max_position_embeddings": 99, "quantization_config": null"#),
        ("llama", "", r#""rope_theta": 1e4, "rope_scaling": null, "hidden_act": "silu", "head_dim": 16"#),
        ("llama", r#""rms_norm_eps": 1e-5"#, r#""rms_norm_eps": 0.000009999999747378752"#),
        (
            "llama",
            r#""rope_theta": 1e6"#,
            r#""rope_parameters": {"rope_type": "default", "rope_theta": 1000000}"#,
        ),
        (
            "llama",
            r#""rope_theta": 5, "rope_scaling": {"type": "yarn", "factor": 4}, "max_position_embeddings": 64"#,
            r#""rope_parameters": {"factor": 4.0, "rope_theta": 5.0, "beta_fast": 32.0, "rope_type": "yarn",
                "original_max_position_embeddings": 64}"#,
        ),
        (
            "llama",
            r#""quantization_config": {"quant_method": "fp8"}"#,
            r#""quantization_config": {"modules_to_not_convert": null, "quant_method": "fp8"}"#,
        ),
        ("mixtral", r#""num_local_experts": 4"#, r#""num_experts": 4"#),
        (
            "gemma3_text",
            r#""rope_local_base_freq": 7, "rope_scaling": {"rope_type": "linear", "factor": 8}"#,
            r#""rope_parameters": {"sliding_attention": {"rope_type": "default", "rope_theta": 7},
                "full_attention": {"rope_type": "linear", "factor": 8, "rope_theta": 1e6}}"#,
        ),
    ] {
        assert_eq!(identity(&config_of(family, ours)), identity(&config_of(family, theirs)), "{theirs}");
    }
}

#[test]
fn a_text_model_keeps_its_identity_inside_a_multimodal_one() {
    let fp8 = r#""quantization_config": {"quant_method": "fp8"}"#;
    let nested = |inner, outer| {
        format!(r#"{{"model_type": "llava", {outer}, "text_config": {}}}"#, small("llama", inner))
    };
    assert_eq!(identity(&nested("", r#""vision_config": {}"#)), identity(&small("llama", "")));
    assert_eq!(identity(&nested("", fp8)), identity(&small("llama", fp8)));
    assert_eq!(identity(&nested(fp8, r#""vision_config": {}"#)), identity(&small("llama", fp8)));
}

#[test]
fn a_model_described_by_hand_matches_a_config_of_its_shape() {
    let read = read(small("llama", "")).unwrap();
    let by_hand = |heads| Model::attention(4, heads, 16, DType::Bf16).unwrap();
    assert_eq!(by_hand(8).identity(), "");
    assert_eq!(read.check_same(&by_hand(8), ["A", "B"]), Ok(()));
    assert!(read.check_same(&by_hand(4), ["A", "B"]).is_err());
}
