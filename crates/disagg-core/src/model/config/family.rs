//! The text model types: how each lays out its layers, and the defaults of its config class.

use std::ops::Deref;

use super::section::Section;
use super::{attention, latent, recurrent};
use crate::Result;
use crate::model::{DType, MAX_HEADS, MAX_LAYERS, Model};

type Reader = fn(&Config, DType) -> Result<Model>;

pub(super) struct Family {
    pub model_type: &'static str,
    read: Reader,
    layers: u32,
    hidden_size: u32,
    heads: u32,
    kv_heads: Option<u32>,
    head_dim: Option<u32>,
    window: Option<u32>,
}

/// In the table: the class derives the value from others, or has none.
const NO: u32 = 0;

#[rustfmt::skip]
pub(super) static FAMILIES: &[Family] = &[
    //                                                      layers hidden heads kv head_dim window
    row("llama",               attention::full,             [32, 4096,  32, NO,  NO,    NO]),
    row("llama4_text",         attention::full,             [48, 5120,  40,  8, 128,    NO]),
    row("mistral",             attention::sliding,          [32, 4096,  32,  8,  NO,  4096]),
    row("mixtral",             attention::sliding,          [32, 4096,  32,  8,  NO,    NO]),
    row("ministral",           attention::sliding,          [32, 4096,  32,  8,  NO,  4096]),
    row("ministral3",          attention::sliding,          [34, 4096,  32,  8, 128,    NO]),
    row("mistral4",            latent::mistral4,            [36, 4096,  32, NO,  NO,    NO]),
    row("mistral_large4_text", latent::mistral_large4,      [72, 6144,  64, NO,  NO,    NO]),
    row("qwen2",               attention::qwen,             [32, 4096,  32, 32,  NO,  4096]),
    row("qwen2_moe",           attention::qwen2_moe,        [24, 2048,  16, 16,  NO,  4096]),
    row("qwen2_vl_text",       attention::qwen2_vl,         [80, 8192,  64,  8,  NO,  4096]),
    row("qwen2_5_vl_text",     attention::qwen2_vl,         [80, 8192,  64,  8,  NO,  4096]),
    row("qwen2_5_omni_text",   attention::qwen,             [28, 3584,  28,  4,  NO, 32768]),
    row("qwen3",               attention::qwen,             [32, 4096,  32, 32, 128,  4096]),
    row("qwen3_moe",           attention::qwen3_moe,        [24, 2048,  32,  4,  NO,  4096]),
    row("qwen3_vl_text",       attention::full,             [32, 4096,  32, 32, 128,    NO]),
    row("qwen3_vl_moe_text",   attention::full,             [24, 2048,  16, 16,  NO,    NO]),
    row("qwen3_omni_moe_text", attention::full,             [28, 2048,  28,  4,  NO,    NO]),
    row("qwen3_next",          recurrent::qwen3_next,       [48, 2048,  16,  2, 256,    NO]),
    row("qwen3_5_text",        recurrent::qwen3_next,       [32, 4096,  16,  4, 256,    NO]),
    row("qwen3_5_moe_text",    recurrent::qwen3_next,       [40, 2048,  16,  2, 256,    NO]),
    row("phi",                 attention::full,             [24, 2048,  32, NO,  NO,    NO]),
    row("phi3",                attention::sliding,          [32, 3072,  32, NO,  NO,    NO]),
    row("phimoe",              attention::sliding,          [32, 4096,  32,  8,  NO,    NO]),
    row("phi4_multimodal",     attention::sliding,          [32, 3072,  32,  8,  NO,    NO]),
    row("gemma",               attention::full,             [28, 3072,  16, 16, 256,    NO]),
    row("gemma2",              attention::alternating,      [26, 2304,   8,  4, 256,  4096]),
    row("vaultgemma",          attention::alternating,      [26, 2304,   8,  4, 256,  4096]),
    row("gemma3_text",         attention::gemma3,           [26, 2304,   8,  4, 256,  4096]),
    row("gemma3n_text",        attention::gemma3n,          [35, 2048,   8,  2, 256,   512]),
    row("gemma4_text",         attention::gemma4,           [30, 2304,   8,  4, 256,   512]),
    row("gemma4_unified_text", attention::gemma4,           [30, 2304,   8,  4, 256,  1024]),
    row("recurrent_gemma",     recurrent::recurrent_gemma,  [26, 2560,  10, NO,  NO,  2048]),
    row("falcon",              attention::falcon,           [32, 4544,  71, NO,  NO,    NO]),
    row("falcon_h1",           recurrent::falcon_h1,        [32, 4096,  32,  8,  NO,    NO]),
    row("falcon_mamba",        recurrent::falcon_mamba,     [32,  768,  NO, NO,  NO,    NO]),
    row("gpt2",                attention::gpt2,             [12,  768,  12, NO,  NO,    NO]),
    row("gpt_oss",             attention::alternating,      [36, 2880,  64,  8,  64,   128]),
    row("deepseek_v2",         latent::deepseek,            [32, 4096,  32, NO,  NO,    NO]),
    row("deepseek_v3",         latent::deepseek,            [61, 7168, 128, NO,  NO,    NO]),
    row("deepseek_v32",        latent::deepseek_v32,        [61, 7168, 128, NO,  NO,    NO]),
    row("deepseek_ocr2_text",  attention::full,             [32, 4096,  32, NO,  NO,    NO]),
    row("nemotron_h",          recurrent::nemotron_h,       [NO, 4096,  32,  8, 128,    NO]),
];

const fn row(model_type: &'static str, read: Reader, defaults: [u32; 6]) -> Family {
    const fn given(value: u32) -> Option<u32> {
        if value == NO { None } else { Some(value) }
    }
    let [layers, hidden_size, heads, kv_heads, head_dim, window] = defaults;
    let kv_heads = given(kv_heads);
    let head_dim = given(head_dim);
    let window = given(window);
    Family { model_type, read, layers, hidden_size, heads, kv_heads, head_dim, window }
}

pub(super) fn find(model_type: &str) -> Option<&'static Family> {
    // Releases that bring their own code, under another name, for a cache that transformers knows.
    let model_type = match model_type {
        "kimi_k2" => "deepseek_v3",
        "phi3_v" | "phi4mm" => "phi3",
        "RefinedWeb" | "RefinedWebModel" => "falcon",
        other => other,
    };
    FAMILIES.iter().find(|family| family.model_type == model_type)
}

/// A text model's keys, with its class's defaults behind them.
pub(super) struct Config<'a> {
    pub section: Section<'a>,
    pub family: &'static Family,
}

impl<'a> Deref for Config<'a> {
    type Target = Section<'a>;

    fn deref(&self) -> &Section<'a> {
        &self.section
    }
}

impl Config<'_> {
    pub fn model(&self, dtype: DType) -> Result<Model> {
        let overridden = self.child("per_layer_config")?.is_some_and(|layers| layers.keys().next().is_some());
        if overridden && !self.family.model_type.starts_with("gemma4") {
            return Err(self.unsupported("per_layer_config", "only Gemma 4 is known to vary by layer"));
        }
        (self.family.read)(self, dtype)
    }

    pub fn layers(&self) -> Result<u32> {
        self.size_up_to(self.key(["num_hidden_layers", "n_layer"]), self.family.layers, MAX_LAYERS)
    }

    pub fn heads(&self) -> Result<u32> {
        self.size_up_to(self.key(["num_attention_heads", "n_head"]), self.family.heads, MAX_HEADS)
    }

    pub fn hidden_size(&self) -> Result<u32> {
        self.size(self.hidden_size_key(), self.family.hidden_size)
    }

    pub fn kv_heads(&self) -> Result<u32> {
        self.kv_heads_under("num_key_value_heads")
    }

    pub fn kv_heads_under(&self, key: &str) -> Result<u32> {
        let heads = self.heads()?;
        let kv_heads = self.setting(key, self.family.kv_heads)?.unwrap_or(heads);
        if !heads.is_multiple_of(kv_heads) {
            return Err(self.wrong(key, format_args!("{heads} query heads cannot share {kv_heads} KV heads")));
        }
        Ok(kv_heads)
    }

    pub fn head_size(&self) -> Result<u32> {
        // These never read `head_dim`, though a file may carry one.
        if matches!(self.family.model_type, "qwen2_vl_text" | "qwen2_5_vl_text" | "deepseek_ocr2_text") {
            return self.hidden_per_head();
        }
        match self.setting("head_dim", self.family.head_dim)? {
            Some(head_size) => Ok(head_size),
            None => self.hidden_per_head(),
        }
    }

    pub fn hidden_per_head(&self) -> Result<u32> {
        let hidden_size = self.hidden_size()?;
        let heads = self.heads()?;
        if !hidden_size.is_multiple_of(heads) {
            let why =
                format_args!("{heads} heads do not divide {hidden_size}, so it does not give `head_dim`");
            return Err(self.wrong(self.hidden_size_key(), why));
        }
        Ok(hidden_size / heads)
    }

    pub fn window(&self) -> Result<Option<u32>> {
        self.window_under("sliding_window")
    }

    pub fn window_under(&self, key: &str) -> Result<Option<u32>> {
        self.setting(key, self.family.window)
    }

    fn hidden_size_key(&self) -> &'static str {
        match self.family.model_type {
            "falcon" if self.has("n_embed") => "n_embed",
            "falcon" => "hidden_size",
            _ => self.key(["hidden_size", "n_embd"]),
        }
    }

    /// GPT-2 and the first Falcon releases use short names. The usual name wins over them.
    fn key(&self, [usual, short]: [&'static str; 2]) -> &'static str {
        match self.family.model_type {
            "gpt2" if !self.has(usual) => short,
            "falcon" => self.spelling(&[usual, short]),
            _ => usual,
        }
    }
}
