//! Element types of cached values.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Error, Result, error};

/// The element type of a buffer. Both sides must use the same one: values are never converted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum DType {
    /// bfloat16.
    Bf16,
    /// IEEE half precision.
    Fp16,
    /// IEEE single precision.
    Fp32,
    /// 8-bit floats, E4M3.
    Fp8,
    /// 8-bit floats, E5M2.
    Fp8E5m2,
    /// 4-bit floats with one [`Fp8`](Self::Fp8) scale per 16 values, kept in a buffer of their own.
    Nvfp4,
    /// Bytes whose meaning is the engine's, such as rows that pack values and scales together.
    Byte,
    /// FlashMLA's row for a latent vector: 8-bit floats, an fp32 scale for each 128 of them, and the last 64 values, the
    /// rotary ones, in bf16. An indexer's keys become [`Fp8`](Self::Fp8), with such scales in a buffer of their own.
    Fp8DsMla,
}

/// The values at the end of an [`Fp8DsMla`](DType::Fp8DsMla) row that are not quantised.
pub(super) const ROTARY_VALUES: u32 = 64;
pub(super) const VALUES_PER_FP32_SCALE: u32 = 128;

impl DType {
    const NAMES: [(Self, &str); 8] = [
        (Self::Bf16, "bf16"),
        (Self::Fp16, "fp16"),
        (Self::Fp32, "fp32"),
        (Self::Fp8, "fp8"),
        (Self::Fp8E5m2, "fp8_e5m2"),
        (Self::Nvfp4, "nvfp4"),
        (Self::Byte, "byte"),
        (Self::Fp8DsMla, "fp8_ds_mla"),
    ];

    /// What PyTorch, NumPy, safetensors, vLLM and SGLang call them.
    const ALIASES: [(Self, &str); 15] = [
        (Self::Bf16, "bfloat16"),
        (Self::Fp16, "float16"),
        (Self::Fp16, "f16"),
        (Self::Fp16, "half"),
        (Self::Fp32, "float32"),
        (Self::Fp32, "f32"),
        (Self::Fp32, "float"),
        (Self::Fp8, "fp8_e4m3"),
        (Self::Fp8, "fp8_e4m3fn"),
        (Self::Fp8, "float8_e4m3"),
        (Self::Fp8, "float8_e4m3fn"),
        (Self::Fp8, "f8_e4m3"),
        (Self::Fp8E5m2, "float8_e5m2"),
        (Self::Fp8E5m2, "f8_e5m2"),
        (Self::Byte, "uint8"),
    ];

    /// The width of one value.
    pub fn bits(self) -> u32 {
        match self {
            Self::Fp32 => 32,
            Self::Bf16 | Self::Fp16 => 16,
            Self::Fp8 | Self::Fp8E5m2 | Self::Byte | Self::Fp8DsMla => 8,
            Self::Nvfp4 => 4,
        }
    }

    pub(super) fn row_bytes(self, values: u32) -> u64 {
        if self != Self::Fp8DsMla {
            return u64::from(values) * u64::from(self.bits()) / 8;
        }
        let quantised = values.saturating_sub(ROTARY_VALUES);
        u64::from(quantised) + 4 * u64::from(quantised / VALUES_PER_FP32_SCALE) + 2 * u64::from(ROTARY_VALUES)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::NAMES.iter().find(|(dtype, _)| dtype == self).map_or("", |(_, name)| name))
    }
}

/// Reads its own name, or another library's such as `bfloat16`, `fp8_e4m3` or `torch.float16`, in any case.
impl FromStr for DType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let spelt = text.trim().to_ascii_lowercase().replace('-', "_");
        let spelt = spelt.strip_prefix("torch.").unwrap_or(&spelt);
        let found = Self::NAMES.iter().chain(&Self::ALIASES).find(|(_, name)| *name == spelt);
        found.map(|(dtype, _)| *dtype).ok_or_else(|| {
            let names = Self::NAMES.map(|(_, name)| name).join(", ");
            error!(Invalid, "unknown element type {text:?}; use one of {names}")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_libraries_names_are_read_but_not_those_of_other_formats() {
        for (dtype, names) in [
            (DType::Bf16, "bf16 BF16 bfloat16 torch.bfloat16"),
            (DType::Fp16, "fp16 Float16 half"),
            (DType::Fp8, "fp8 fp8_e4m3 FP8-E4M3 torch.float8_e4m3fn"),
            (DType::Fp8E5m2, "fp8_e5m2 float8_e5m2"),
        ] {
            for name in names.split(' ') {
                assert_eq!(name.parse(), Ok(dtype), "{name}");
            }
        }
        for name in ["", "auto", "torch.", "float8_e4m3fnuz", "mxfp4", "float64", "int8"] {
            assert!(name.parse::<DType>().is_err(), "{name}");
        }
    }
}
