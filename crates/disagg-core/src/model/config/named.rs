//! Built-in shapes of well-known models, for benchmarks and first tries.

use crate::model::{DType, Model};
use crate::{Result, error};

/// Written as configs, so that a built-in model and its file go through the same rules and have one identity.
const SHAPES: [(&str, &str); 12] = [
    ("gpt2", r#"{"model_type": "gpt2", "n_layer": 12, "n_head": 12, "n_embd": 768}"#),
    (
        "smollm2-135m",
        r#"{"model_type": "llama", "num_hidden_layers": 30, "num_attention_heads": 9,
            "num_key_value_heads": 3, "head_dim": 64, "hidden_size": 576, "intermediate_size": 1536,
            "vocab_size": 49152, "rms_norm_eps": 1e-5, "rope_theta": 1e5}"#,
    ),
    (
        "llama-3.1-8b",
        r#"{"model_type": "llama", "num_hidden_layers": 32, "num_attention_heads": 32,
            "num_key_value_heads": 8, "head_dim": 128, "hidden_size": 4096, "intermediate_size": 14336,
            "vocab_size": 128256, "rms_norm_eps": 1e-5, "rope_theta": 5e5,
            "rope_scaling": {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
            "original_max_position_embeddings": 8192}}"#,
    ),
    (
        "llama-3.1-70b",
        r#"{"model_type": "llama", "num_hidden_layers": 80, "num_attention_heads": 64,
            "num_key_value_heads": 8, "head_dim": 128, "hidden_size": 8192, "intermediate_size": 28672,
            "vocab_size": 128256, "rms_norm_eps": 1e-5, "rope_theta": 5e5,
            "rope_scaling": {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
            "original_max_position_embeddings": 8192}}"#,
    ),
    (
        "qwen2.5-7b",
        r#"{"model_type": "qwen2", "num_hidden_layers": 28, "num_attention_heads": 28,
            "num_key_value_heads": 4, "head_dim": 128, "hidden_size": 3584, "intermediate_size": 18944,
            "vocab_size": 152064, "rope_theta": 1e6}"#,
    ),
    (
        "qwen3-32b",
        r#"{"model_type": "qwen3", "num_hidden_layers": 64, "num_attention_heads": 64,
            "num_key_value_heads": 8, "head_dim": 128, "hidden_size": 5120, "intermediate_size": 25600,
            "rope_theta": 1e6}"#,
    ),
    (
        "qwen3-next-80b",
        r#"{"model_type": "qwen3_next", "num_hidden_layers": 48, "full_attention_interval": 4,
            "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256,
            "linear_num_key_heads": 16, "linear_key_head_dim": 128,
            "linear_num_value_heads": 32, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4,
            "intermediate_size": 5120, "rope_theta": 1e7}"#,
    ),
    (
        "deepseek-v3",
        r#"{"model_type": "deepseek_v3", "num_hidden_layers": 61, "kv_lora_rank": 512,
            "qk_rope_head_dim": 64, "quantization_config": {"quant_method": "fp8"},
            "rope_scaling": {"rope_type": "yarn", "factor": 40, "mscale": 1, "mscale_all_dim": 1,
            "original_max_position_embeddings": 4096}}"#,
    ),
    (
        "deepseek-v3.2",
        r#"{"model_type": "deepseek_v32", "num_hidden_layers": 61, "kv_lora_rank": 512,
            "qk_rope_head_dim": 64, "index_head_dim": 128,
            "rope_scaling": {"rope_type": "yarn", "factor": 40, "mscale": 1, "mscale_all_dim": 1,
            "original_max_position_embeddings": 4096}}"#,
    ),
    (
        "gpt-oss-20b",
        r#"{"model_type": "gpt_oss", "num_hidden_layers": 24, "num_attention_heads": 64,
            "num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128, "num_local_experts": 32,
            "quantization_config": {"quant_method": "mxfp4"}}"#,
    ),
    (
        "gemma-3-27b",
        r#"{"model_type": "gemma3_text", "num_hidden_layers": 62, "num_attention_heads": 32,
            "num_key_value_heads": 16, "head_dim": 128, "sliding_window": 1024, "hidden_size": 5376,
            "intermediate_size": 21504, "query_pre_attn_scalar": 168,
            "rope_scaling": {"rope_type": "linear", "factor": 8}}"#,
    ),
    (
        "nemotron-h-56b",
        concat!(
            r#"{"model_type": "nemotron_h", "num_attention_heads": 64, "num_key_value_heads": 8,
                "head_dim": 128, "mamba_num_heads": 256, "mamba_head_dim": 64, "n_groups": 8,
                "ssm_state_size": 256, "conv_kernel": 4, "hidden_size": 8192, "intermediate_size": 32768,
                "hybrid_override_pattern": ""#,
            "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-",
            "M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-",
            r#""}"#,
        ),
    ),
];

impl Model {
    /// The cache of a well-known model, by one of the [`names`](Self::names), in any case. It has the
    /// [`identity`](Self::identity) of that model's config.
    ///
    /// # Errors
    /// [`Invalid`](crate::ErrorKind::Invalid), listing the names, if `name` is not one of them.
    pub fn named(name: &str, dtype: DType) -> Result<Self> {
        let Some((_, config)) = SHAPES.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)) else {
            let names = Self::names().collect::<Vec<_>>().join(", ");
            return Err(error!(Invalid, "unknown model {name:?}; use one of {names}"));
        };
        Self::from_config_json(config.as_bytes(), dtype)
    }

    /// The names that [`named`](Self::named) knows.
    pub fn names() -> impl Iterator<Item = &'static str> {
        SHAPES.into_iter().map(|(name, _)| name)
    }
}
