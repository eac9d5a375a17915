//! Reads a model's cache from its Hugging Face `config.json`, as transformers 5.27 understands it.

mod attention;
mod compressed;
mod family;
mod fingerprints;
mod latent;
mod linear;
mod mamba;
mod named;
mod nesting;
mod recurrent;
mod section;
mod table;
#[cfg(test)]
mod tests;
mod uneven;
mod windows;

use self::section::Section;
use super::{DType, Model};
use crate::{Result, ensure};

/// Most files are a few KiB, but a quantised release may list every tensor of every expert.
const MAX_FILE_BYTES: usize = 16 << 20;

impl Model {
    /// Reads a Hugging Face `config.json`. Every buffer of tokens takes `dtype`, whatever the file says.
    ///
    /// Recurrent layers are not quantised with those. They take `dtype` if it has 16 bits or more, and otherwise the
    /// file's own. The state itself takes `mamba_ssm_dtype` or `mamba_ssm_cache_dtype` if the file has one;
    /// [`with_state_dtype`](Self::with_state_dtype) changes it.
    ///
    /// It knows most decoder-only types, alone or as the text model of a multimodal one. Draft layers are left
    /// out, since they are optional: see [`with_draft`](Self::with_draft). A convolution state has one column fewer than its kernel.
    ///
    /// A key that real files omit, such as `num_key_value_heads`, `head_dim` or `sliding_window`, takes
    /// the default of the family's config class. A size that transformers always writes, such as
    /// `num_hidden_layers` or `kv_lora_rank`, must be there, except in the `text_config` of a known
    /// multimodal type, which is saved as its difference from the defaults.
    ///
    /// The keys that shape the cache's values become the model's [fingerprints](Self::with_fingerprints): its
    /// family, rotary embedding, vocabulary, widths, norms, experts and quantisation. How the file spells them
    /// does not count. A config cannot tell a fine-tune from its base, so add a fingerprint of the weights.
    ///
    /// The text is UTF-8, or UTF-16 with a byte-order mark. Bare `Infinity` and `NaN` are allowed.
    ///
    /// # Errors
    /// [`Invalid`](crate::ErrorKind::Invalid), naming the key, if one is missing or out of range, or if
    /// the `model_type` is unknown or its cache cannot be described exactly. Also if the file is not
    /// JSON, exceeds 16 MiB, or describes a model beyond the limits of [`new`](Self::new).
    pub fn from_config_json(bytes: &[u8], dtype: DType) -> Result<Self> {
        ensure!(
            bytes.len() <= MAX_FILE_BYTES,
            Invalid,
            "a model config has at most {} MiB; is this the model's config.json?",
            MAX_FILE_BYTES >> 20
        );
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        let top = Section::parse(&text)?;
        let quantization = fingerprints::quantization(&top);
        let config = nesting::text_model(top)?;
        config.model(dtype)?.with_fingerprints(fingerprints::read(&config, quantization))
    }
}
