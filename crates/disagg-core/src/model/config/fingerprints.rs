//! What a config says of the cache's values, spelt in one way however the file was written.
//!
//! `defaults.json` lists, for each family, the keys that shape those values and the defaults of its config
//! class. Any other key is ignored, and so is whatever the buffers' shapes already show.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde_json::{Map, Value, json};

use super::family::Config;
use super::section::Section;

type Object = Map<String, Value>;

static DEFAULTS: LazyLock<BTreeMap<String, Object>> = LazyLock::new(|| {
    serde_json::from_str(include_str!("defaults.json")).expect("the built-in defaults are valid JSON")
});

/// The other spellings of a key.
const ALIASES: &[(&str, &[&str])] = &[
    ("hidden_size", &["n_embd", "n_embed"]),
    ("num_attention_heads", &["n_head"]),
    ("num_experts", &["num_local_experts", "n_routed_experts"]),
];

/// These count only as a part of the rotary embedding, and only for some of its types.
const LENGTHS: [&str; 2] = ["max_position_embeddings", "original_max_position_embeddings"];

/// Every config of a family gives the same names, so that none goes uncompared.
pub(super) fn read(config: &Config, quantization: String) -> Vec<(&'static str, String)> {
    let defaults = &DEFAULTS[config.family.model_type];
    // transformers loads a Mistral that lists its layers' types as a Ministral, and saves it as one.
    let family = if config.family.model_type == "ministral" { "mistral" } else { config.family.model_type };
    let mut fingerprints = vec![("model_type", family.to_owned()), ("quantization_config", quantization)];
    for key in defaults.keys().map(String::as_str).filter(|key| !LENGTHS.contains(key)) {
        let value = match key {
            "rope_parameters" => rotary(config, defaults),
            "num_hash_layers" => hash_layers(config, defaults),
            _ => setting(config, defaults, key),
        };
        fingerprints.push((key, spell(&value)));
    }
    fingerprints
}

/// How the weights are quantised. The rest of that object is about which modules, and how they were calibrated.
pub(super) fn quantization(top: &Section) -> String {
    let text = top.child("text_config").ok().flatten();
    let mut sections = std::iter::once(top).chain(&text);
    let Some(scheme) = sections.find_map(|section| section.child("quantization_config").ok().flatten())
    else {
        return spell(&Value::Null);
    };
    let keys = ["quant_method", "quant_algo", "format", "bits", "load_in_4bit"];
    let values = keys.map(|key| (key.to_owned(), scheme.value(key).unwrap_or_default()));
    spell(&values.into_iter().filter(|(_, value)| !value.is_null() && *value != false).collect())
}

/// A key's value as the family's config class understands it.
fn setting(config: &Config, defaults: &Object, key: &str) -> Value {
    let aliases = ALIASES.iter().find(|(usual, _)| *usual == key).map_or(&[][..], |(_, aliases)| aliases);
    let written = std::iter::once(&key).chain(aliases).find_map(|spelling| config.value(spelling));
    match written.or_else(|| defaults.get(key).cloned()).unwrap_or_default() {
        // The first Gemma releases wrote this, and meant the approximation.
        value if value == "gelu" && config.family.model_type == "gemma" => json!("gelu_pytorch_tanh"),
        // MiMo's releases write null for no scaling.
        Value::Null if key == "routed_scaling_factor" && config.family.model_type == "mimo_v2_flash" => {
            json!(1)
        }
        // One value stands for the same in every layer.
        Value::Array(mut list) if !list.is_empty() && list.iter().all(|item| *item == list[0]) => {
            list.remove(0)
        }
        value => value,
    }
}

/// How many layers choose their experts by the token's id. A newer file lists each layer's kind instead.
fn hash_layers(config: &Config, defaults: &Object) -> Value {
    match config.value("mlp_layer_types") {
        Some(Value::Array(kinds)) => kinds.iter().filter(|kind| *kind == "hash_moe").count().into(),
        _ => setting(config, defaults, "num_hash_layers"),
    }
}

/// The rotary embedding as `rope_parameters`, whether the file has those or `rope_theta` and `rope_scaling`.
fn rotary(config: &Config, defaults: &Object) -> Value {
    let usual = &defaults["rope_parameters"];
    let scaling = object(config.value("rope_scaling"));
    let parameters = object(config.value("rope_parameters"));
    if usual.get("compress").is_some() {
        return main_and_compressed(config, defaults, parameters, scaling);
    }
    if usual.get("sliding_attention").is_none() {
        let written = if scaling.is_empty() { parameters } else { scaling };
        return one_rotary(config, defaults, written, usual, "rope_theta");
    }
    // Gemma has one for each type of layer, and the older keys scale only that of full attention.
    let sliding = object(parameters.get("sliding_attention").cloned());
    let mut full = object(parameters.get("full_attention").cloned());
    full.extend(scaling);
    json!({
        "full_attention": one_rotary(config, defaults, full, &usual["full_attention"], "rope_theta"),
        "sliding_attention":
            one_rotary(config, defaults, sliding, &usual["sliding_attention"], "rope_local_base_freq"),
    })
}

/// DeepSeek-V4 has one for its compressed layers and one for the others. An older file scales only the first.
fn main_and_compressed(config: &Config, defaults: &Object, parameters: Object, scaling: Object) -> Value {
    let usual = &defaults["rope_parameters"];
    let written = if scaling.is_empty() { parameters } else { scaling };
    let main = object(written.get("main").cloned());
    let mut compress = object(written.get("compress").cloned());
    if compress.is_empty() {
        compress = written;
        compress.retain(|key, _| key != "rope_theta" && key != "partial_rotary_factor");
    }
    // transformers adds this as it loads a file.
    compress.retain(|key, value| key != "attention_factor" || spell(value) != "1");
    json!({
        "main": one_rotary(config, defaults, main, &usual["main"], "rope_theta"),
        "compress": one_rotary(config, defaults, compress, &usual["compress"], "compress_rope_theta"),
    })
}

/// Completes what is `written` from the config's other keys, and from the family's `usual` parameters.
fn one_rotary(config: &Config, defaults: &Object, written: Object, usual: &Value, base_key: &str) -> Value {
    let mut rope = written;
    if rope.is_empty() {
        rope = object(Some(usual.clone()));
        rope.retain(|key, _| key != "rope_theta" && key != "partial_rotary_factor");
    }
    rope.retain(|key, value| !value.is_null() && key != "max_position_embeddings");
    let rotated_key = match config.family.model_type {
        "minimax_m2" => Some("rotary_dim"),
        "deepseek_v4" if config.value("partial_rotary_factor").is_none_or(|factor| factor.is_null()) => {
            Some("qk_rope_head_dim")
        }
        _ => None,
    };
    if let Some(key) = rotated_key
        && let (Ok(Some(rotated)), Ok(head_size)) = (config.positive(key), config.head_size())
    {
        rope.entry("partial_rotary_factor").or_insert(json!(f64::from(rotated) / f64::from(head_size)));
    }
    for (key, outer_key) in [("rope_theta", base_key), ("partial_rotary_factor", "partial_rotary_factor")] {
        let outer = config.value(outer_key).filter(|value| !value.is_null());
        rope.entry(key).or_insert(outer.unwrap_or_else(|| usual[key].clone()));
    }

    let old_type = rope.remove("type");
    let written_type =
        rope.remove("rope_type").or(old_type).map_or_else(|| "default".to_owned(), |name| spell(&name));
    let is_phi3 = matches!(config.family.model_type, "phi3" | "phi4_multimodal");
    let rope_type = match written_type.as_str() {
        "mrope" => "default",
        "su" | "yarn" if is_phi3 => "longrope",
        other => other,
    };
    let [longest, original] = LENGTHS.map(|key| setting(config, defaults, key));
    let scales_by_length = matches!(rope_type, "llama3" | "yarn" | "longrope");
    if !scales_by_length {
        rope.remove(LENGTHS[1]);
    } else if original.is_null() {
        rope.entry(LENGTHS[1]).or_insert(longest.clone());
    } else {
        rope.insert(LENGTHS[1].to_owned(), original);
    }
    if rope_type == "dynamic" || (scales_by_length && !rope.contains_key("factor")) {
        rope.insert(LENGTHS[0].to_owned(), longest);
    }
    rope.insert("rope_type".to_owned(), rope_type.into());

    let implied = json!({"partial_rotary_factor": 1, "beta_fast": 32, "beta_slow": 1, "truncate": true});
    rope.retain(|key, value| !value.is_null() && spell(value) != spell(&implied[key]));
    Value::Object(rope)
}

fn object(value: Option<Value>) -> Object {
    match value {
        Some(Value::Object(object)) => object,
        _ => Object::new(),
    }
}

/// One spelling for each value: keys are sorted, and `1e6` is `1000000`.
fn spell(value: &Value) -> String {
    match value {
        Value::Null => "none".to_owned(),
        Value::Bool(flag) => flag.to_string(),
        Value::String(text) => text.clone(),
        Value::Number(number) => {
            let number = number.as_f64().unwrap_or(f64::NAN);
            // Models compute with single precision at most, and writers differ in the digits beyond it.
            if number.fract() == 0.0 { number.to_string() } else { (number as f32).to_string() }
        }
        Value::Array(list) => format!("[{}]", list.iter().map(spell).collect::<Vec<_>>().join(", ")),
        Value::Object(object) => {
            let mut entries: Vec<_> =
                object.iter().map(|(key, value)| format!("{key}: {}", spell(value))).collect();
            entries.sort();
            format!("{{{}}}", entries.join(", "))
        }
    }
}

#[cfg(test)]
#[test]
fn every_family_has_its_defaults() {
    let mut families: Vec<_> = super::table::FAMILIES.iter().map(|family| family.model_type).collect();
    families.sort_unstable();
    assert_eq!(DEFAULTS.keys().collect::<Vec<_>>(), families);
}
