//! Counts, sizes, times and rates as people type them. Settings, the command's flags and Python's arguments all use
//! these.

use std::time::Duration;

use disagg_core::{Result, error};
use parse_size::{ByteSuffix, Config};

/// A number of tokens or other things, such as `4096` or `128K`. K, M and G are powers of 1,024, in either case.
///
/// # Errors
/// If it is no such number, or too large for `T`.
pub fn count<T: TryFrom<u64>>(text: &str) -> Result<T> {
    let count = scaled(text, Config::new().with_binary().with_byte_suffix(ByteSuffix::Deny))
        .ok_or_else(|| error!(Invalid, "{text:?} is not a whole number, such as 4096 or 4K"))?;
    T::try_from(count).map_err(|_| error!(Invalid, "{text:?} is too large"))
}

/// A size, such as `4096` or `2MiB`. As for `dd`, `2M` is `2MiB`, and `2MB` is two million bytes.
///
/// # Errors
/// If it is no such size.
pub fn bytes(text: &str) -> Result<u64> {
    let is_decimal = text.trim().ends_with(['b', 'B']);
    scaled(text, if is_decimal { Config::new() } else { Config::new().with_binary() })
        .ok_or_else(|| error!(Invalid, "{text:?} is not a size, such as 4096 or 2MiB"))
}

/// What a time counts in if it is only a number.
#[derive(Clone, Copy)]
pub enum TimeUnit {
    /// For a flag that ends in `-us`.
    Microseconds,
    /// For a key that ends in `_ms`.
    Milliseconds,
    /// For Python's timeouts.
    Seconds,
}

/// A time, such as `30s`, `1.5min` or `250us`, or a whole number of `unit`.
///
/// # Errors
/// If it is no such time.
pub fn time(text: &str, unit: TimeUnit) -> Result<Duration> {
    let text = text.trim();
    let (plain, name) = match unit {
        TimeUnit::Microseconds => (whole(text).map(Duration::from_micros), "microseconds"),
        TimeUnit::Milliseconds => (whole(text).map(Duration::from_millis), "milliseconds"),
        TimeUnit::Seconds => (whole(text).map(Duration::from_secs), "seconds"),
    };
    // In upper case, `M` would be months.
    plain
        .or_else(|| humantime::parse_duration(&text.to_lowercase()).ok())
        .ok_or_else(|| error!(Invalid, "{text:?} is not a whole number of {name}, or a time such as 30s"))
}

/// A rate in bits a second, from `400Gbit/s`, `400Gbps` or `50GB/s`. A number alone counts in `unit` bits a second.
///
/// # Errors
/// If it is no such rate. `Gb/s` and `GBps` are refused, since people write each for both bits and bytes.
pub fn bits_per_second(text: &str, unit: f64) -> Result<f64> {
    let text = text.trim();
    let parse = || {
        if let Ok(number) = text.replace('_', "").parse::<f64>() {
            return Some(number * unit);
        }
        let decimal = Config::new().with_byte_suffix(ByteSuffix::Deny);
        if let Some(bytes) = text.strip_suffix("B/s") {
            return Some(8.0 * scaled(bytes, decimal)? as f64);
        }
        let lower = text.to_ascii_lowercase();
        let bits = lower.strip_suffix("bit/s").or(lower.strip_suffix("bit")).or(text.strip_suffix("bps"))?;
        Some(scaled(bits, decimal)? as f64)
    };
    parse()
        .filter(|rate| rate.is_finite() && *rate >= 0.0)
        .ok_or_else(|| error!(Invalid, "{text:?} is not a rate, such as 400Gbit/s or 50GB/s"))
}

/// Digits, which underscores may group.
fn whole(text: &str) -> Option<u64> {
    text.replace('_', "").parse().ok()
}

/// Only a number with a multiplier may have a fraction, since any other would be rounded.
fn scaled(text: &str, config: Config) -> Option<u64> {
    let text = text.trim();
    let number = text.trim_end_matches(char::is_alphabetic);
    let has_multiplier = !["", "b", "B"].contains(&&text[number.len()..]);
    let number = number.trim_end();
    let is_readable = whole(number).is_some() || (has_multiplier && number.parse::<f64>().is_ok());
    config.parse_size(text.trim_start_matches('+')).ok().filter(|_| is_readable)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_may_be_in_multiples_of_1024() {
        for (text, expected) in [
            ("0", 0),
            ("+7", 7),
            ("16_384", 16_384),
            ("128K", 131_072),
            (" 128 k ", 131_072),
            ("1.5Ki", 1536),
            ("1M", 1 << 20),
        ] {
            assert_eq!(count::<u32>(text), Ok(expected), "{text}");
        }
        for text in ["", "K", "-1", "1.5", "1,000", "1 2", "4KB", "30s", "4G", "many", "99999999999999999999"]
        {
            assert!(count::<u32>(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_size_is_binary_unless_its_unit_is_decimal() {
        for (text, expected) in [
            ("4096", 4096),
            ("4096B", 4096),
            ("2MiB", 2 << 20),
            ("2 mib", 2 << 20),
            ("2Mi", 2 << 20),
            ("2M", 2 << 20),
            ("0.5MiB", 512 << 10),
            ("2MB", 2_000_000),
        ] {
            assert_eq!(bytes(text), Ok(expected), "{text}");
        }
        for text in ["", "MiB", "1.5", "1.5B", "2,5MiB", "-2MiB", "2Mbit", "16EiB"] {
            assert!(bytes(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_time_without_a_unit_takes_the_one_in_its_name() {
        for (text, micros) in [
            ("0", 0),
            ("5_000", 5_000_000),
            ("30s", 30_000_000),
            ("30 S", 30_000_000),
            ("1.5s", 1_500_000),
            ("2M", 120_000_000),
            ("1min 30s", 90_000_000),
            ("250us", 250),
            ("250µs", 250),
        ] {
            assert_eq!(time(text, TimeUnit::Milliseconds), Ok(Duration::from_micros(micros)), "{text}");
        }
        assert_eq!(time("100", TimeUnit::Microseconds), Ok(Duration::from_micros(100)));
        for text in ["", "s", "1.5", "-1", "-1s", "1,5s", "30K", "0:30", "99999999999999999999h"] {
            assert!(time(text, TimeUnit::Milliseconds).is_err(), "{text}");
        }
    }

    #[test]
    fn a_rate_must_say_whether_it_is_in_bits_or_bytes() {
        for text in ["400000", "4e5", "400Gbit/s", "400 gbit", "400Gbps", "0.4Tbit/s", "50GB/s", "50 GB/s"] {
            assert_eq!(bits_per_second(text, 1e6), Ok(400e9), "{text}");
        }
        for text in ["", "400G", "400Gb/s", "50GBps", "50GB", "-1", "inf", "NaN"] {
            assert!(bits_per_second(text, 1e6).is_err(), "{text}");
        }
    }
}
