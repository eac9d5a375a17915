//! Parsers for flags, which add a range to the library's way of reading numbers.

use std::ops::RangeInclusive;
use std::time::Duration;

use disagg_transceiver::Result;
use disagg_transceiver::quantity::{self, TimeUnit};

use crate::invalid;

pub fn count(text: &str) -> Result<u32> {
    quantity::count(text)
}

pub fn count_within(range: RangeInclusive<u32>) -> impl Fn(&str) -> Result<u32> + Clone {
    move |text| {
        let count = count(text)?;
        if range.contains(&count) {
            Ok(count)
        } else {
            Err(invalid(format!("it must be {} to {}", range.start(), range.end())))
        }
    }
}

pub fn layer_time(text: &str) -> Result<Duration> {
    let time = quantity::time(text, TimeUnit::Microseconds)?;
    let range = Duration::from_micros(1)..=Duration::from_secs(1);
    if range.contains(&time) { Ok(time) } else { Err(invalid("it must be 1us to 1s")) }
}

pub fn gb_per_s(text: &str) -> Result<f64> {
    const BITS_IN_A_GB: f64 = 8e9;
    let rate = quantity::bits_per_second(text, BITS_IN_A_GB)? / BITS_IN_A_GB;
    if rate.is_normal() { Ok(rate) } else { Err(invalid("it must be above 0")) }
}

pub fn endpoint(text: &str) -> Result<String> {
    match text.rsplit_once(':') {
        Some((host, port)) if !host.is_empty() && !host.contains('/') && port.parse::<u16>().is_ok() => {
            Ok(text.into())
        }
        _ => Err(invalid("it must be a host and a port, as in 10.0.0.7:7400")),
    }
}
