//! The `disagg` command.
#![forbid(unsafe_code)]

mod bench;
mod doctor;
mod links;
mod output;
mod plan;
mod shape;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use disagg_transceiver::{Error, ErrorKind, Result};

/// Moves an LLM request's KV cache from prefill ranks to decode ranks.
#[derive(Parser)]
#[command(name = "disagg", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Also log how each link is chosen
    #[arg(short, long, global = true)]
    verbose: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Start one process per rank, move requests between them, and check every byte
    Bench(bench::Arguments),
    /// Explain who would send what to whom, without moving anything
    Plan(plan::Arguments),
    /// Say which libraries, devices and transports work here, and how to mend those that do not
    Doctor(doctor::Arguments),
    #[command(hide = true)]
    BenchRank(bench::RankArguments),
}

fn main() -> ExitCode {
    let Arguments { command, verbose } = Arguments::parse();
    let level = if verbose { tracing::Level::DEBUG } else { tracing::Level::WARN };
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_max_level(level)
        .with_target(false)
        .without_time()
        .init();
    let result = match command {
        Command::Bench(arguments) => return bench::run(&arguments, verbose),
        Command::Plan(arguments) => plan::run(&arguments),
        Command::Doctor(arguments) => doctor::run(&arguments, verbose),
        Command::BenchRank(arguments) => return bench::run_rank(&arguments),
    };
    conclude(result).into()
}

/// Prints the error, if there is one, and gives the exit status.
fn conclude(result: Result<()>) -> u8 {
    let Err(error) = result else { return 0 };
    eprintln!("error: {error}");
    if matches!(error.kind(), ErrorKind::Invalid | ErrorKind::Mismatch | ErrorKind::Exhausted) {
        2
    } else {
        1
    }
}

/// Bad input: exit status 2.
fn invalid(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Invalid, message)
}

/// A failed run: exit status 1.
fn failed(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Device, message)
}
