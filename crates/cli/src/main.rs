//! The `disagg` command, as a program of its own.
#![forbid(unsafe_code)]

use std::process::ExitCode;

fn main() -> ExitCode {
    disagg_cli::log::start(std::io::stderr);
    let program = std::env::current_exe().unwrap_or_else(|_| "disagg".into());
    disagg_cli::run(vec![program.into()], std::env::args_os().skip(1)).into()
}
