//! A setting's value, from its text.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use disagg_core::wire::channel::Secrets;
use disagg_core::{Result, error};

use disagg_transport::pipeline::Compression;

use super::{AllowList, Encryption};

/// A TOML value as a variable would spell it, so that both go through one parser.
pub(super) fn as_text(value: &toml::Value) -> String {
    match value {
        toml::Value::String(text) => text.clone(),
        toml::Value::Integer(number) => number.to_string(),
        toml::Value::Float(number) => format!("{number:?}"),
        toml::Value::Boolean(flag) => flag.to_string(),
        toml::Value::Array(items) => items.iter().map(as_text).collect::<Vec<_>>().join(","),
        other => format!("a {}", other.type_str()),
    }
}

pub(super) trait Value: Sized {
    fn parse(text: &str) -> Result<Self>;
}

macro_rules! values {
    ($($type:ty, $expected:expr, $parse:expr;)*) => {$(
        impl Value for $type {
            fn parse(text: &str) -> Result<Self> {
                let parse: fn(&str) -> Option<Self> = $parse;
                parse(text).ok_or_else(|| error!(Invalid, "{text:?} is not {}", $expected))
            }
        }
    )*};
}

values! {
    u32, "a whole number", |text| text.parse().ok();
    u64, "a whole number", |text| text.parse().ok();
    usize, "a whole number", |text| text.parse().ok();
    IpAddr, "an IP address", |text| text.parse().ok();
    Duration, "a whole number of milliseconds", |text| text.parse().ok().map(Duration::from_millis);
    String, "a name or address", |text| text.bytes().all(|byte| byte.is_ascii_graphic()).then(|| text.into());
    PathBuf, "a path", |text| Some(text.into());
    bool, "true or false", |text| match text.to_ascii_lowercase().as_str() {
        "true" | "1" => Some(true),
        "false" | "0" => Some(false),
        _ => None,
    };
    Encryption, "auto, always or off", |text| match text.to_ascii_lowercase().as_str() {
        "auto" => Some(Encryption::Auto),
        "always" => Some(Encryption::Always),
        "off" => Some(Encryption::Off),
        _ => None,
    };
    Compression, "auto, always or off", |text| match text.to_ascii_lowercase().as_str() {
        "auto" => Some(Compression::Auto),
        "always" => Some(Compression::Always),
        "off" => Some(Compression::Off),
        _ => None,
    };
    RangeInclusive<u16>, "a port, or a range such as \"7400-7499\"", |text| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(first.trim().parse().ok()?..=last.trim().parse().ok()?)
    };
    Vec<String>, "a list of names", |text| {
        Some(if text == "auto" { Vec::new() } else { items(text).map(String::from).collect() })
    };
}

impl<T: Value> Value for Option<T> {
    fn parse(text: &str) -> Result<Self> {
        if text == "auto" { Ok(None) } else { T::parse(text).map(Some) }
    }
}

/// Unlike the others, its error does not quote the text.
impl Value for Secrets {
    fn parse(text: &str) -> Result<Self> {
        Self::new(items(text))
    }
}

impl Value for AllowList {
    fn parse(text: &str) -> Result<Self> {
        Self::new(items(text))
    }
}

fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split([',', '\n']).map(str::trim).filter(|item| !item.is_empty())
}
