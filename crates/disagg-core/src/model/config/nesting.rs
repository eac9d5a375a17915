//! Finds the text model in a config, which a multimodal model keeps a level or two down.

use super::family::Config;
use super::section::Section;
use super::table;
use crate::Result;

/// The last three are used by models that bring their own code, and by the Qwen Omni models.
const TEXT_KEYS: [&str; 4] = ["text_config", "llm_config", "language_config", "thinker_config"];
const MAX_DEPTH: usize = 2;

/// Multimodal types whose inner class is fixed. Released files often mislabel the inner config.
const FIXED_TEXT_TYPES: &[(&str, &str)] = &[
    ("deepseek_ocr2", "deepseek_ocr2_text"),
    ("gemma3", "gemma3_text"),
    ("gemma3n", "gemma3n_text"),
    ("gemma4", "gemma4_text"),
    ("gemma4_unified", "gemma4_unified_text"),
    ("llama4", "llama4_text"),
    ("minimax_m3_vl", "minimax_m3_vl_text"),
    ("mistral_large4", "mistral_large4_text"),
    ("qwen2_5_omni", "qwen2_5_omni_thinker"),
    ("qwen2_5_omni_thinker", "qwen2_5_omni_text"),
    ("qwen2_5_vl", "qwen2_5_vl_text"),
    ("qwen2_vl", "qwen2_vl_text"),
    ("qwen3_5", "qwen3_5_text"),
    ("qwen3_5_moe", "qwen3_5_moe_text"),
    ("qwen3_omni_moe", "qwen3_omni_moe_thinker"),
    ("qwen3_omni_moe_thinker", "qwen3_omni_moe_text"),
    ("qwen3_vl", "qwen3_vl_text"),
    ("qwen3_vl_moe", "qwen3_vl_moe_text"),
];

/// Multimodal types that take any text model, listed under the text type that they assume if the config names none.
/// A type that overrides the defaults of the text class, as Voxtral does, must not be listed.
#[rustfmt::skip]
const DEFAULT_TEXT_TYPES: &[(&str, &[&str])] = &[
    ("deepseek_v3", &["kimi_k25"]),
    ("gemma", &["paligemma"]),
    ("gemma3_text", &["shieldgemma2"]),
    ("llama", &[
        "deepseek_vl", "deepseek_vl_hybrid", "idefics3", "janus", "llava", "llava_next", "llava_next_video",
        "perception_lm", "smolvlm", "video_llava", "vipllava",
    ]),
    ("mistral", &["idefics2", "mistral3"]),
    ("nemotron_h", &["nemotron_h_omni"]),
    ("qwen2", &[
        "audioflamingo3", "fast_vlm", "got_ocr2", "internvl", "llava_onevision", "ovis2", "qwen2_audio",
        "video_llama_3",
    ]),
    ("qwen3", &["lighton_ocr", "llava_onevision1_5", "ovis2_5", "qwen3_asr"]),
    ("qwen3_5_text", &["minicpmv4_6", "minicpmv4_7"]),
];

/// Types whose first releases had the text model's keys at the top.
const ONCE_FLAT: [&str; 2] = ["qwen2_vl", "qwen2_5_vl"];

pub(super) fn text_model(mut section: Section<'_>) -> Result<Config<'_>> {
    let mut model_type = section.string("model_type")?.ok_or_else(|| section.missing("model_type"))?;
    for _ in 0..=MAX_DEPTH {
        refuse_inexact(&section, &model_type)?;
        if let Some(family) = table::find(&model_type) {
            return Ok(Config { section, family });
        }
        let fixed = FIXED_TEXT_TYPES.iter().find(|(outer, _)| *outer == model_type).map(|(_, inner)| *inner);
        let assumed = DEFAULT_TEXT_TYPES
            .iter()
            .find(|(_, outer)| outer.contains(&&*model_type))
            .map(|(inner, _)| *inner);
        let known = fixed.or(assumed);
        let key = section.spelling(&TEXT_KEYS);
        let Some(mut inner) = section.child(key)? else {
            match known {
                Some(text_type) if ONCE_FLAT.contains(&&*model_type) => model_type = text_type.to_owned(),
                Some(text_type) if text_type.ends_with("thinker") => {
                    return Err(section.missing("thinker_config"));
                }
                Some(_) => return Err(section.missing(key)),
                None => break,
            }
            continue;
        };
        // An unknown type may bring its own config classes, with other defaults.
        inner.sparse = known.is_some();
        let named = inner.string("model_type")?;
        let text_type = fixed.or(named.as_deref()).or(assumed);
        model_type = text_type.ok_or_else(|| inner.missing("model_type"))?.to_owned();
        section = inner;
    }
    Err(section.unsupported("model_type", "this type is unknown"))
}

fn refuse_inexact(section: &Section, model_type: &str) -> Result<()> {
    const CROSS: &str = "cross-attention caches an image or an encoder's output, not the prompt's tokens";
    for key in ["is_encoder_decoder", "add_cross_attention"] {
        if section.flag(key)? == Some(true) {
            return Err(section.unsupported(key, CROSS));
        }
    }
    let why = match model_type {
        "mllama" | "mllama_text_model" | "idefics" | "t5gemma" | "t5gemma2" => CROSS,
        "qwen4" | "qwen4_text" | "qwen4_moe" | "qwen4_moe_text" | "qwen4_exp" | "qwen4_exp_text" => {
            "this type compresses its indexer's keys in a way that the reader does not know"
        }
        "gemma4_assistant" | "gemma4_unified_assistant" => "this draft model reads its target's cache",
        _ => return Ok(()),
    };
    Err(section.unsupported("model_type", why))
}
