//! A setting's value, from its text and back.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use disagg_core::wire::channel::Secrets;
use disagg_core::{Result, ensure, error};

use disagg_transport::pipeline::Compression;

use super::{AllowList, Encryption, bind};
use crate::quantity::{self, TimeUnit};

/// `Unit` tells apart settings of one type that are spelt differently.
pub(super) trait Value<Unit = ()>: Sized {
    fn parse(text: &str) -> Result<Self>;
    /// As a file would have it, or `None` if it is not set.
    fn show(&self) -> Option<toml::Value>;
}

pub(super) struct Bytes;
pub(super) struct MbitPerS;

macro_rules! values {
    ($($type:ty $(as $unit:ty)?, $parse:expr, $show:expr;)*) => {$(
        impl Value<$($unit)?> for $type {
            fn parse(text: &str) -> Result<Self> {
                let parse: fn(&str) -> Result<Self> = $parse;
                parse(text)
            }

            fn show(&self) -> Option<toml::Value> {
                let show: fn(&Self) -> toml::Value = $show;
                Some(show(self))
            }
        }
    )*};
}

const BOOLEANS: [(&str, bool); 8] = [
    ("true", true),
    ("false", false),
    ("1", true),
    ("0", false),
    ("yes", true),
    ("no", false),
    ("on", true),
    ("off", false),
];
const ENCRYPTION: [(&str, Encryption); 3] =
    [("auto", Encryption::Auto), ("always", Encryption::Always), ("off", Encryption::Off)];
const COMPRESSION: [(&str, Compression); 3] =
    [("auto", Compression::Auto), ("always", Compression::Always), ("off", Compression::Off)];

values! {
    u32, quantity::count, |count| (*count).into();
    usize, quantity::count, |count| integer(*count);
    u64 as Bytes, quantity::bytes, |bytes| integer(*bytes);
    u64 as MbitPerS, |text| Ok((quantity::bits_per_second(text, 1e6)? / 1e6).round() as u64), |rate| integer(*rate);
    Duration, |text| quantity::time(text, TimeUnit::Milliseconds), milliseconds;
    IpAddr, bind::parse, |ip| ip.to_string().into();
    String, name, |name| name.as_str().into();
    PathBuf, |text| Ok(text.into()), |path| path.display().to_string().into();
    bool, |text| choice(text, &BOOLEANS, "true or false"), |flag| (*flag).into();
    Encryption, |text| choice(text, &ENCRYPTION, "auto, always or off"), |mode| name_of(mode, &ENCRYPTION);
    Compression, |text| choice(text, &COMPRESSION, "auto, always or off"), |mode| name_of(mode, &COMPRESSION);
    RangeInclusive<u16>, ports, |ports| format!("{}-{}", ports.start(), ports.end()).into();
    Vec<String>, |text| Ok(names(text)), |names| names.clone().into();
    AllowList, |text| AllowList::new(items(text)), |list| list.entries().into();
}

impl<Unit, T: Value<Unit>> Value<Unit> for Option<T> {
    fn parse(text: &str) -> Result<Self> {
        if is_auto(text) { Ok(None) } else { T::parse(text).map(Some) }
    }

    fn show(&self) -> Option<toml::Value> {
        self.as_ref()?.show()
    }
}

/// Unlike the others, it is neither shown, nor quoted in an error.
impl Value for Secrets {
    fn parse(text: &str) -> Result<Self> {
        Self::new(items(text))
    }

    fn show(&self) -> Option<toml::Value> {
        (!self.is_empty()).then(|| "(hidden)".into())
    }
}

fn is_auto(text: &str) -> bool {
    text.eq_ignore_ascii_case("auto")
}

fn integer(number: impl TryInto<i64>) -> toml::Value {
    number.try_into().unwrap_or(i64::MAX).into()
}

/// A bare number is whole, so a finer time needs its unit.
fn milliseconds(time: &Duration) -> toml::Value {
    if time.subsec_nanos().is_multiple_of(1_000_000) {
        integer(time.as_millis())
    } else {
        humantime::format_duration(*time).to_string().into()
    }
}

fn name(text: &str) -> Result<String> {
    ensure!(text.bytes().all(|byte| byte.is_ascii_graphic()), Invalid, "{text:?} is not a name or address");
    Ok(text.into())
}

fn names(text: &str) -> Vec<String> {
    if is_auto(text) { Vec::new() } else { items(text).map(String::from).collect() }
}

fn choice<T: Copy>(text: &str, choices: &[(&str, T)], expected: &str) -> Result<T> {
    let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
    found.map(|(_, value)| *value).ok_or_else(|| error!(Invalid, "{text:?} is not {expected}"))
}

fn name_of<T: PartialEq>(value: &T, choices: &[(&str, T)]) -> toml::Value {
    choices.iter().find(|(_, choice)| choice == value).map_or("", |(name, _)| name).into()
}

fn ports(text: &str) -> Result<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first), Ok(last)) => Ok(first..=last),
        _ => Err(error!(Invalid, "{text:?} is not a port, or a range such as \"7400-7499\"")),
    }
}

fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split([',', '\n']).map(str::trim).filter(|item| !item.is_empty())
}
