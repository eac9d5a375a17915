//! A text model's sizes, as its config class reads them.

use std::ops::Deref;

use super::section::Section;
use crate::Result;
use crate::model::{DType, MAX_HEADS, MAX_LAYERS, Model};

pub(super) type Reader = fn(&Config, DType) -> Result<Model>;

/// A row of the [table](super::table).
pub(super) struct Family {
    pub model_type: &'static str,
    pub read: Reader,
    /// Its own names for the layers, the hidden size and the heads.
    pub spelling: Option<[&'static str; 3]>,
    pub layers: u32,
    pub hidden_size: u32,
    pub heads: u32,
    pub kv_heads: u32,
    pub head_dim: u32,
    pub window: u32,
}

/// In place of a default: the class derives the value from others, or has none.
pub(super) const NO: u32 = 0;
/// In place of a default: the class always derives the value, though a file may carry one.
pub(super) const FIXED: u32 = u32::MAX;

impl Family {
    pub const fn spelt(self, spelling: [&'static str; 3]) -> Self {
        Self { spelling: Some(spelling), ..self }
    }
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
        self.size_up_to(self.size_keys()[0], self.family.layers, MAX_LAYERS)
    }

    pub fn heads(&self) -> Result<u32> {
        self.size_up_to(self.size_keys()[2], self.family.heads, MAX_HEADS)
    }

    pub fn hidden_size(&self) -> Result<u32> {
        self.size(self.size_keys()[1], self.family.hidden_size)
    }

    pub fn kv_heads(&self) -> Result<u32> {
        self.kv_heads_under("num_key_value_heads")
    }

    pub fn kv_heads_under(&self, key: &str) -> Result<u32> {
        let heads = self.heads()?;
        let kv_heads = self.optional(key, self.family.kv_heads)?.unwrap_or(heads);
        if !heads.is_multiple_of(kv_heads) {
            return Err(self.wrong(key, format_args!("{heads} query heads cannot share {kv_heads} KV heads")));
        }
        Ok(kv_heads)
    }

    pub fn head_size(&self) -> Result<u32> {
        match self.optional("head_dim", self.family.head_dim)? {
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
            return Err(self.wrong(self.size_keys()[1], why));
        }
        Ok(hidden_size / heads)
    }

    pub fn window(&self) -> Result<Option<u32>> {
        self.window_under("sliding_window")
    }

    pub fn window_under(&self, key: &str) -> Result<Option<u32>> {
        self.optional(key, self.family.window)
    }

    fn optional(&self, key: &str, default: u32) -> Result<Option<u32>> {
        match default {
            FIXED => Ok(None),
            NO => self.setting(key, None),
            default => self.setting(key, Some(default)),
        }
    }

    /// The keys of the layers, the hidden size and the heads. The usual name wins over a family's own.
    fn size_keys(&self) -> [&'static str; 3] {
        const USUAL: [&str; 3] = ["num_hidden_layers", "hidden_size", "num_attention_heads"];
        let [layers, hidden_size, heads] = USUAL;
        match self.family.spelling {
            Some(own) => {
                std::array::from_fn(|size| if self.has(USUAL[size]) { USUAL[size] } else { own[size] })
            }
            // Only its first releases used short names.
            None if self.family.model_type == "falcon" => [
                self.spelling(&[layers, "n_layer"]),
                if self.has("n_embed") { "n_embed" } else { hidden_size },
                self.spelling(&[heads, "n_head"]),
            ],
            None => USUAL,
        }
    }
}
