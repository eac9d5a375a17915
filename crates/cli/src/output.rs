//! Prints results: JSON for scripts, and tables for people.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;
use std::sync::OnceLock;

use disagg_transceiver::Result;
use serde::Serialize;

static RESERVED_STDOUT: OnceLock<File> = OnceLock::new();

/// Keeps stdout for [`print()`]. Whatever else this process writes there goes to stderr from now on.
pub fn reserve_stdout() -> Result<()> {
    let stdout = std::io::stdout().as_fd().try_clone_to_owned().map_err(crate::failed)?;
    RESERVED_STDOUT.get_or_init(|| stdout.into());
    rustix::stdio::dup2_stdout(std::io::stderr()).map_err(crate::failed)
}

/// A reader that has seen enough and closed the pipe is no failure.
pub fn print(text: &str) -> Result<()> {
    let written = match RESERVED_STDOUT.get() {
        Some(mut reserved) => writeln!(reserved, "{text}"),
        None => writeln!(std::io::stdout(), "{text}"),
    };
    match written {
        Err(cause) if cause.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(crate::failed(format!("cannot write the result: {cause}")))
        }
        _ => Ok(()),
    }
}

/// To stderr. Unlike `eprintln!`, it does not panic on a closed pipe.
pub fn print_aside(text: &str) {
    let _ = writeln!(std::io::stderr(), "{text}");
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    print(&serde_json::to_string(value).map_err(crate::failed)?)
}

/// Right-aligned columns under their headings.
pub fn table<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows = Vec::from_iter(std::iter::once(headings.map(String::from)).chain(rows));
    columns(&rows, |cell, width| format!("{cell:>width$}"))
}

/// Left-aligned columns without headings.
pub fn list<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    columns(&Vec::from_iter(rows), |cell, width| format!("{cell:width$}"))
}

fn columns<const N: usize>(rows: &[[String; N]], pad: impl Fn(&str, usize) -> String) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        let cells = Vec::from_iter(row.iter().zip(widths).map(|(cell, width)| pad(cell, width)));
        cells.join("   ").trim_end().to_owned()
    };
    Vec::from_iter(rows.iter().map(line)).join("\n")
}

/// As in `1 request` and `2 requests`.
pub fn counted(count: u32, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn percent(share: f64) -> String {
    let percent = 100.0 * share;
    if percent >= 10.0 { format!("{percent:.0}%") } else { format!("{}%", figure(percent)) }
}

pub fn size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    let amount = bytes as f64 / (1_u64 << (10 * power)) as f64;
    let unit = ["B", "KiB", "MiB", "GiB", "TiB"][power as usize];
    if amount.fract() == 0.0 { format!("{amount} {unit}") } else { format!("{} {unit}", figure(amount)) }
}

pub fn time(milliseconds: f64) -> String {
    match milliseconds {
        ..1.0 => format!("{} µs", figure(milliseconds * 1e3)),
        ..1e3 => format!("{} ms", figure(milliseconds)),
        _ => format!("{} s", figure(milliseconds / 1e3)),
    }
}

/// Three significant digits, or all before the point.
pub fn figure(value: f64) -> String {
    let decimals = if value.is_normal() { (2.0 - value.log10().floor()).max(0.0) as usize } else { 0 };
    format!("{value:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_take_the_unit_that_fits() {
        assert_eq!(
            [0, 512, 1 << 30, 204_472_320, 1500].map(size),
            ["0 B", "512 B", "1 GiB", "195 MiB", "1.46 KiB"]
        );
        assert_eq!([0.0184, 12.34, 2500.0].map(time), ["18.4 µs", "12.3 ms", "2.50 s"]);
    }

    #[test]
    fn a_small_figure_keeps_its_digits() {
        assert_eq!(
            [1234.5, 26.24, 0.2, 0.001_234, 0.0].map(figure),
            ["1234", "26.2", "0.200", "0.00123", "0"]
        );
        assert_eq!([1.32, 0.79, 0.000_42].map(percent), ["132%", "79%", "0.0420%"]);
    }
}
