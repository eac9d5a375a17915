//! Reads a model's `config.json`, and refuses the variants that the forward pass would get wrong.

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::store::KvShape;

#[derive(Debug)]
pub(crate) struct Config {
    pub kv: KvShape,
    pub heads: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub vocabulary: usize,
    pub max_tokens: usize,
    pub norm_epsilon: f64,
    pub rope_theta: f64,
    pub tied_embeddings: bool,
    pub end_tokens: Vec<u32>,
}

impl Config {
    pub fn parse(text: &str) -> Result<Self> {
        let json: Value = serde_json::from_str(text)?;
        let implemented = [
            ("/model_type", json!("llama")),
            ("/hidden_act", json!("silu")),
            ("/attention_bias", json!(false)),
            ("/mlp_bias", json!(false)),
            ("/rope_interleaved", json!(false)),
            ("/rope_scaling", Value::Null),
            ("/rope_parameters/rope_type", json!("default")),
            ("/partial_rotary_factor", json!(1.0)),
            ("/sliding_window", Value::Null),
            ("/quantization_config", Value::Null),
        ];
        for (key, only) in implemented {
            if let Some(found) = json.pointer(key).filter(|found| !found.is_null()) {
                ensure!(*found == only, "{} is {found}, but this engine implements only {only}", &key[1..]);
            }
        }

        let size = |key: &str, default: Option<usize>| {
            let size = optional(&json, key)?.or(default).filter(|&size| size > 0);
            size.with_context(|| format!("{key} is missing or zero"))
        };
        let hidden = size("hidden_size", None)?;
        let heads = size("num_attention_heads", None)?;
        let kv = KvShape {
            layers: size("num_hidden_layers", None)?,
            kv_heads: size("num_key_value_heads", Some(heads))?,
            head_size: size("head_dim", Some(hidden / heads))?,
        };
        ensure!(heads.is_multiple_of(kv.kv_heads), "{heads} heads cannot share {} KV heads", kv.kv_heads);
        ensure!(kv.head_size.is_multiple_of(2), "RoPE needs an even head size, not {}", kv.head_size);

        // Newer checkpoints keep the base under `rope_parameters`.
        let rope_theta = optional(&json["rope_parameters"], "rope_theta")?.or(optional(&json, "rope_theta")?);
        let end_tokens = match &json["eos_token_id"] {
            Value::Array(_) => optional(&json, "eos_token_id")?.unwrap_or_default(),
            _ => Vec::from_iter(optional::<u32>(&json, "eos_token_id")?),
        };
        Ok(Self {
            kv,
            heads,
            hidden,
            intermediate: size("intermediate_size", None)?,
            vocabulary: size("vocab_size", None)?,
            max_tokens: size("max_position_embeddings", Some(2048))?,
            norm_epsilon: optional(&json, "rms_norm_eps")?.unwrap_or(1e-6),
            rope_theta: rope_theta.unwrap_or(10_000.0),
            tied_embeddings: optional(&json, "tie_word_embeddings")?.unwrap_or(false),
            end_tokens,
        })
    }
}

fn optional<T: DeserializeOwned>(json: &Value, key: &str) -> Result<Option<T>> {
    serde_json::from_value(json[key].clone()).with_context(|| format!("cannot read {key}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_with(key: &str, value: Value) -> Result<Config> {
        let mut json = json!({
            "model_type": "llama", "hidden_size": 32, "intermediate_size": 64, "vocab_size": 100,
            "num_hidden_layers": 2, "num_attention_heads": 4,
        });
        json[key] = value;
        Config::parse(&json.to_string())
    }

    #[test]
    fn old_and_new_spellings_are_both_read() {
        let plain = parse_with("rope_scaling", Value::Null).unwrap();
        assert_eq!(plain.kv, KvShape { layers: 2, kv_heads: 4, head_size: 8 });
        assert_eq!(parse_with("rope_theta", json!(5)).unwrap().rope_theta, 5.0);
        assert_eq!(parse_with("rope_parameters", json!({"rope_theta": 5})).unwrap().rope_theta, 5.0);
        assert_eq!(parse_with("eos_token_id", json!(2)).unwrap().end_tokens, [2]);
        assert_eq!(parse_with("eos_token_id", json!([2, 3])).unwrap().end_tokens, [2, 3]);
    }

    #[test]
    fn a_variant_that_is_not_implemented_is_refused_by_name() {
        let cases = [
            ("model_type", json!("qwen2"), "model_type is \"qwen2\""),
            ("rope_scaling", json!({"rope_type": "llama3"}), "rope_scaling is"),
            ("rope_parameters", json!({"rope_type": "yarn"}), "rope_type is \"yarn\""),
            ("attention_bias", json!(true), "attention_bias is true"),
            ("num_attention_heads", json!(0), "num_attention_heads is missing or zero"),
            ("num_key_value_heads", json!(3), "cannot share 3 KV heads"),
            ("head_dim", json!(7), "even head size"),
        ];
        for (key, value, expected) in cases {
            let error = parse_with(key, value).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
